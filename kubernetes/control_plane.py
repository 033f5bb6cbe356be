"""A real etcd, kube-apiserver and kube-controller-manager, in the test's own network namespace."""

import http.client
import json
import secrets
import ssl
import subprocess
import threading
import time
from pathlib import Path

HOST = "10.244.0.1"
NAMESPACE = "phdfs"
CONTROLLERS = (
    "deployment,disruption,endpointslice,garbagecollector,job,pvc-protection,replicaset,"
    "serviceaccount,statefulset"
)


def run(*command, stdin=None, cwd=None):
    """Gives what the command prints. It must succeed."""
    ran = subprocess.run(
        [str(word) for word in command], input=stdin or "", cwd=cwd, text=True, capture_output=True
    )
    assert ran.returncode == 0, f"{ran.args}\n{ran.stdout}{ran.stderr}"
    return ran.stdout


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return outcome


class Refusal(Exception):
    def __init__(self, status, reply):
        super().__init__(status, reply)
        self.status = status


class ControlPlane:
    def __init__(self, folder: Path, logs: Path):
        self.folder, self.logs, self.processes = folder, logs, []
        self.token = secrets.token_hex()
        self.kubeconfig = folder / "kubeconfig"
        folder.mkdir()
        (folder / "tokens").write_text(f"{self.token},test,test,system:masters\n")
        run(
            *("openssl", "req", "-x509", "-nodes", "-subj", "/CN=api"),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-addext", f"subjectAltName=IP:{HOST}", "-keyout", "key.pem", "-out", "api.pem"),
            cwd=folder,
        )
        tls = ssl.create_default_context(cafile=folder / "api.pem")
        self.connection = http.client.HTTPSConnection(HOST, 6443, timeout=60, context=tls)
        self.lock = threading.Lock()
        cluster = {
            "server": f"https://{HOST}:6443",
            "certificate-authority": str(folder / "api.pem"),
        }
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))
        self.kubeconfig.chmod(0o600)
        self._start("etcd", "--data-dir=etcd")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            "--service-cluster-ip-range=10.245.0.0/24",
            "--tls-cert-file=api.pem",
            "--tls-private-key-file=key.pem",
            "--token-auth-file=tokens",
            "--service-account-issuer=test",
            "--service-account-key-file=api.pem",
            "--service-account-signing-key-file=key.pem",
        )

        def is_ready():
            self.check()
            try:
                return self.call("GET", "/readyz") == b"ok"
            except (OSError, Refusal):
                return False

        wait_for(is_ready, "kube-apiserver")
        self._start(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={CONTROLLERS}",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=200",
        )

    def _start(self, *command):
        with open(self.logs / command[0], "w") as log:
            self.processes.append(
                subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
            )

    def check(self):
        for process in self.processes:
            assert process.poll() is None, (self.logs / process.args[0]).read_text()[-3000:]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        with self.lock:
            try:
                self.connection.request(method, path, body and json.dumps(body), headers)
                reply = self.connection.getresponse()
                data = reply.read()
            except OSError:
                self.connection.close()
                raise
        if reply.status >= 300:
            raise Refusal(reply.status, data)
        return data

    def all(self, kind, group="api/v1"):
        """The namespace's objects of one kind, by name."""
        items = json.loads(self.call("GET", f"/{group}/namespaces/{NAMESPACE}/{kind}"))["items"]
        return {item["metadata"]["name"]: item for item in items}
