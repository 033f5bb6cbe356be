"""Stands in for the scheduler and the kubelet: runs the API server's pods from the image, by runc.

It takes from each pod its command, environment, user, mounts, read-only root, probes, stop hook and
grace period. It probes sooner and more often than it is asked to, and applies no resources, seccomp
profile or affinity. A container that ends unasked is not restarted: that fails the test.
"""

import base64
import itertools
import json
import os
import re
import socket
import subprocess
import threading
import time
import traceback
import urllib.request
from pathlib import Path

from control_plane import HOST, NAMESPACE, Refusal, run
from network import RESOLV_CONF

RUNC = ("runc", "--root=/run/runc", "--rootless=true")
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
NODE = "stand-in"


class Files:
    """A Secret's or ConfigMap's volume. Its files are links, which all change at once."""

    def __init__(self, folder: Path, mode, group):
        self.folder, self.mode, self.group = folder, mode, group
        self.contents, self.versions = None, itertools.count()

    def update(self, contents):
        if contents in (None, self.contents):
            return
        version = self.folder / f"..{next(self.versions)}"
        version.mkdir()
        for name, data in contents.items():
            (version / name).write_bytes(data)
            os.chown(version / name, 0, self.group)
            (version / name).chmod(self.mode)
        (self.folder / "..new").symlink_to(version.name)
        (self.folder / "..new").rename(self.folder / "..data")
        for name in contents.keys() - (self.contents or {}).keys():
            (self.folder / name).symlink_to(f"..data/{name}")
        self.contents = contents


class Pod:
    def __init__(self, kubelet, pod, sources):
        self.metadata, self.spec = pod["metadata"], pod["spec"]
        [self.container] = self.spec["containers"]
        self.name, self.uid = self.metadata["name"], self.metadata["uid"]
        self.id = f"{self.name}.{self.uid[:8]}"
        self.folder, self.log = kubelet.folder / self.id, kubelet.logs / self.id
        self.folder.mkdir()
        self.address = kubelet.network.attach(self.id)
        self.is_started = self.is_ready = self.is_stopping = self.is_crashed = False
        self.status, self.files = None, {}

        group, volumes = self.spec["securityContext"]["fsGroup"], {}
        for volume in self.spec["volumes"]:
            name = volume["name"]
            is_claim = "persistentVolumeClaim" in volume
            folder = volumes[name] = (
                kubelet.folder / sources[name] if is_claim else self.folder / name
            )
            folder.mkdir(exist_ok=True)
            os.chown(folder, 0, group)
            folder.chmod(0o2775)
            if source := volume.get("secret") or volume.get("configMap"):
                self.files[name] = Files(folder, source["defaultMode"], group)
        self.update(sources)
        config = self._runtime_config(kubelet.image, volumes)
        (self.folder / "config.json").write_text(json.dumps(config))
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(
                [*RUNC, "run", "--no-new-keyring", f"--bundle={self.folder}", self.id],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        threading.Thread(target=self._keep_probing, daemon=True).start()

    def update(self, sources):
        for name, files in self.files.items():
            files.update(sources[name])

    def _field(self, path):
        if annotation := re.fullmatch(r"metadata\.annotations\['(.*)'\]", path):
            return self.metadata["annotations"][annotation[1]]
        if label := re.fullmatch(r"metadata\.labels\['(.*)'\]", path):
            return self.metadata["labels"][label[1]]
        return self.metadata[path.removeprefix("metadata.")]

    def _runtime_config(self, image, volumes):
        container, env = self.container, {}
        security = self.spec["securityContext"] | container["securityContext"]

        def expand(text):
            return re.sub(
                r"\$\$|\$\((\w+)\)", lambda at: env.get(at[1], at[0]) if at[1] else "$", text
            )

        for variable in container["env"]:
            env[variable["name"]] = (
                self._field(variable["valueFrom"]["fieldRef"]["fieldPath"])
                if "valueFrom" in variable
                else expand(variable.get("value", ""))
            )
        args = [expand(word) for word in container.get("command", []) + container.get("args", [])]
        if "command" not in container:
            args = image.config["Entrypoint"] + (args or image.config["Cmd"])
        env = dict(pair.split("=", 1) for pair in image.config["Env"]) | env

        def bind(source, target, is_read_only):
            options = ["bind", "ro" if is_read_only else "rw"]
            return {"destination": target, "source": str(source), "options": options}

        hostname = self.spec.get("hostname", self.name)
        (self.folder / "resolv.conf").write_text(RESOLV_CONF)
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} {hostname}\n")
        mounts = [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]},
            *(bind(self.folder / name, f"/etc/{name}", True) for name in ["resolv.conf", "hosts"]),
        ]
        for mount in container["volumeMounts"]:
            mounts.append(bind(volumes[mount["name"]], mount["mountPath"], mount.get("readOnly")))
        assert security["capabilities"] == {"drop": ["ALL"]}
        return {
            "ociVersion": "1.0.2",
            "root": {"path": str(image.root), "readonly": security["readOnlyRootFilesystem"]},
            "hostname": hostname,
            "mounts": mounts,
            "process": {
                "args": args,
                "env": [f"{name}={value}" for name, value in env.items()],
                "cwd": container.get("workingDir", "/"),
                "user": {"uid": security["runAsUser"], "gid": security["runAsGroup"]},
                "capabilities": {},
                "noNewPrivileges": not security["allowPrivilegeEscalation"],
            },
            "linux": {
                "namespaces": [
                    *({"type": kind} for kind in ["pid", "ipc", "uts", "mount"]),
                    {"type": "network", "path": f"/run/netns/{self.id}"},
                ]
            },
        }

    def port(self, name):
        [port] = [port for port in self.container["ports"] if port["name"] == name]
        return port["containerPort"]

    def get(self, path, port="http"):
        url = f"http://{self.address}:{self.port(port)}{path}"
        with urllib.request.urlopen(url, timeout=10) as reply:
            return reply.read().decode()

    def passes(self, kind):
        probe = self.container.get(kind, {})
        try:
            if "httpGet" in probe:
                self.get(probe["httpGet"]["path"], probe["httpGet"]["port"])
            elif probe:
                address = (self.address, self.port(probe["tcpSocket"]["port"]))
                socket.create_connection(address, timeout=10).close()
            else:
                return Path("/run/runc", self.id, "state.json").exists()
        except OSError:
            return False
        return True

    def _keep_probing(self):
        while self.process.poll() is None and not self.is_crashed:
            self.is_started = self.is_started or self.passes("startupProbe")
            self.is_ready = self.is_started and self.passes("readinessProbe")
            time.sleep(1 if self.is_ready else 0.1)

    def exec(self, *command):
        return run(*RUNC, "exec", self.id, *command)

    def signal(self, name):
        subprocess.run([*RUNC, "kill", self.id, name], capture_output=True)

    def stop(self):
        deadline = time.monotonic() + self.spec["terminationGracePeriodSeconds"]
        try:
            if hook := self.container.get("lifecycle", {}).get("preStop"):
                self.exec(*hook["exec"]["command"])
            self.signal("TERM")
            self.process.wait(deadline - time.monotonic())
        finally:
            self.signal("KILL")


class Kubelet:
    def __init__(self, api, network, image, folder: Path, logs: Path):
        self.api, self.network, self.image = api, network, image
        self.folder, self.logs = folder, logs
        folder.mkdir()
        self.running, self.ended = {}, set()
        self.held = set()  # The names of pods that are not to be started.
        self.faults = []
        self.is_stopped = False
        api.call("POST", "/api/v1/nodes", {"metadata": {"name": NODE}})
        self.thread = threading.Thread(target=self._keep_syncing, daemon=True)
        self.thread.start()

    def pods(self):
        return {pod.name: pod for pod in list(self.running.values())}

    def crash(self, name):
        """As when its machine loses power: its peers are told nothing."""
        pod = self.pods()[name]
        pod.is_crashed = True
        self.network.unplug(pod.address)
        pod.signal("KILL")

    def stop(self):
        self.is_stopped = True
        self.thread.join()
        for pod in self.running.values():
            pod.signal("KILL")
            pod.process.wait()

    def _keep_syncing(self):
        while not self.is_stopped:
            try:
                self._sync()
            except Exception:
                self.faults.append(traceback.format_exc())
                return
            time.sleep(0.15)

    def _sync(self):
        pods = self.api.all("pods")
        kinds = ["secrets", "configmaps", "persistentvolumeclaims"]
        objects = [self.api.all(kind) for kind in kinds]
        for pod in pods.values():
            try:
                self._sync_pod(pod, self._sources(pod, *objects))
            except Refusal as error:
                if error.status not in (404, 409):  # It has changed since it was listed.
                    raise
        slices = self.api.all("endpointslices", "apis/discovery.k8s.io/v1")
        self.network.publish(self.api.all("services"), slices)

    @staticmethod
    def _sources(pod, secrets, config_maps, claims):
        """For each volume, its files or its claim's id, or None if that does not exist."""
        sources = {}
        for volume in pod["spec"]["volumes"]:
            source = None
            if "secret" in volume:
                if found := secrets.get(volume["secret"]["secretName"]):
                    source = {name: base64.b64decode(text) for name, text in found["data"].items()}
            elif "configMap" in volume:
                if found := config_maps.get(volume["configMap"]["name"]):
                    source = {name: text.encode() for name, text in found["data"].items()}
            elif "persistentVolumeClaim" in volume:
                found = claims.get(volume["persistentVolumeClaim"]["claimName"])
                if found and "deletionTimestamp" not in found["metadata"]:
                    source = found["metadata"]["uid"]
            else:
                source = volume["emptyDir"]
            sources[volume["name"]] = source
        return sources

    def _sync_pod(self, listed, sources):
        name, uid = listed["metadata"]["name"], listed["metadata"]["uid"]
        path, is_deleted = f"{PODS}/{name}", "deletionTimestamp" in listed["metadata"]
        if uid not in self.running:
            if is_deleted:
                options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
                self.api.call("DELETE", path, options)
            elif uid not in self.ended and name not in self.held and None not in sources.values():
                binding = {"metadata": {"name": name, "uid": uid}, "target": {"name": NODE}}
                self.api.call("POST", f"{path}/binding", binding)
                self.running[uid] = Pod(self, listed, sources)
            return

        pod = self.running[uid]
        pod.update(sources)
        exit_code = pod.process.poll()
        if is_deleted and not pod.is_stopping and not pod.is_crashed:
            pod.is_stopping = True
            threading.Thread(target=pod.stop, daemon=True).start()
        is_ready = pod.is_ready and exit_code is None
        status = {
            "phase": {None: "Running", 0: "Succeeded"}.get(exit_code, "Failed"),
            "hostIP": HOST,
            "podIP": pod.address,
            "podIPs": [{"ip": pod.address}],
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
        }
        if status != pod.status:
            self.api.call("PATCH", f"{path}/status", {"status": status})
            pod.status = status
        if exit_code is not None:
            may_end = pod.is_stopping or pod.spec["restartPolicy"] == "Never"
            if not pod.is_crashed and (exit_code != 0 or not may_end):
                self.faults.append(f"{name} exited with {exit_code}:\n{pod.log.read_text()}")
            self.network.detach(pod.id)
            self.ended.add(uid)
            del self.running[uid]
