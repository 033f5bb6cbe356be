"""The image, a control plane, and a cluster that was started by the manual's commands."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from control_plane import ControlPlane, run, wait_for
from kubelet import Kubelet
from network import Network

REPOSITORY = Path(__file__).parent.parent
MANUAL = (REPOSITORY / "docs/recipes/kubernetes.md").read_text()
SCRATCH = Path("/run/test")
LOGS = SCRATCH / "logs"
NAMENODES = [f"phdfs-namenode-{number}" for number in (1, 2, 3)]
DATANODES = [f"phdfs-datanode-{number}" for number in (1, 2, 3)]


def commands(heading):
    """The blocks of commands in one section of the manual."""
    section = re.split(r"\n#+ ", MANUAL.split(f"# {heading}\n")[1])[0]
    blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    assert blocks
    return blocks


class Image:
    def __init__(self, folder):
        archive, layout = folder / "image.tar", folder / "layout"
        layout.mkdir(parents=True)
        binary = os.environ["PHDFS_BINARY"]
        run(REPOSITORY / "scripts/image", "--binary", binary, "--output", archive)
        run("tar", "-xf", archive, "-C", layout)

        def blob(descriptor):
            return json.loads(
                (layout / "blobs" / descriptor["digest"].replace(":", "/")).read_text()
            )

        [manifest] = json.loads((layout / "index.json").read_text())["manifests"]
        self.tag = manifest["annotations"]["org.opencontainers.image.ref.name"]
        self.config = blob(blob(manifest)["config"])["config"]
        self.root = folder / "root"
        run("umoci", "raw", "unpack", "--image", f"{layout}:{self.tag}", self.root)


class Cluster:
    """An admin's shell, and what stands in for the machines."""

    def __init__(self, api, kubelet):
        self.api, self.kubelet, self.folder = api, kubelet, SCRATCH / "admin"
        self.folder.mkdir()
        for name in ["deploy", "docs"]:
            (self.folder / name).symlink_to(REPOSITORY / name)

    def sh(self, script):
        """Runs commands, with the manual's functions, and gives what they print."""
        functions = "\n".join(re.findall(r"^\w+\(\) \{.*\}$", MANUAL, re.MULTILINE))
        print(script)
        with open(SCRATCH / "stdout", "w+") as stdout:
            shell = subprocess.Popen(
                ["bash", "-euo", "pipefail", "-c", f"{functions}\n{script}"],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
            )
            try:
                self.wait_for(lambda: shell.poll() is not None, "the commands", 180)
            finally:
                shell.kill()
                stdout.seek(0)
                print(printed := stdout.read())
        assert shell.returncode == 0
        return printed

    def follow(self, heading):
        return self.sh("".join(commands(heading)))

    def admin(self, command):
        return json.loads(self.sh(f"inside {command} --json"))

    def addresses(self, names=NAMENODES + DATANODES):
        pods = self.kubelet.pods()
        return {name: pods[name].address for name in names}

    def await_return(self, old):
        """Waits until those pods are ready at other addresses, and Kubernetes knows it."""

        def are_back():
            pods = self.kubelet.pods()
            return all(
                name in pods and pods[name].address != address and pods[name].is_ready
                for name, address in old.items()
            )

        self.wait_for(are_back, f"{list(old)} at new addresses")
        self.sh(f"kubectl wait --for=condition=ready pod {' '.join(old)}")

    def read_epoch(self):
        epoch = self.admin("epoch /manual")
        assert epoch["failed"] == 0
        assert epoch["files"] == self.admin("du -s /manual")["files"] > 20
        return epoch["files"]

    def wait_for(self, condition, what, seconds=120):
        def unless_broken():
            assert not self.kubelet.faults, self.kubelet.faults[0]
            self.api.check()
            return condition()

        return wait_for(unless_broken, what, seconds)


@pytest.fixture(scope="session")
def machine():
    assert os.getpid() == 1, "run scripts/test-kubernetes, which makes the namespaces"
    os.umask(0o022)
    # runc goes without cgroups where it cannot make them, and then leaves none behind.
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, target, kind, *_ = line.split()
        if kind in ("cgroup", "cgroup2"):
            run("mount", "--no-mtab", "-o", "remount,bind,ro", target)
    run("mount", "--no-mtab", "-t", "tmpfs", "tmpfs", "/run")
    for name in ["logs", "bin", "tmp"]:
        (SCRATCH / name).mkdir(parents=True)
    # Outside the pods, no name resolves.
    (SCRATCH / "nsswitch.conf").write_text("hosts: files\n")
    run("mount", "--no-mtab", "--bind", SCRATCH / "nsswitch.conf", "/etc/nsswitch.conf")
    (SCRATCH / "bin/phdfs").symlink_to(os.environ["PHDFS_BINARY"])
    (SCRATCH / "bin/kubectl").symlink_to(REPOSITORY / "kubernetes/kubectl")
    os.environ["PATH"] = f"{SCRATCH}/bin:{os.environ['PATH']}"
    os.environ.update(HOME=str(SCRATCH), TMPDIR=str(SCRATCH / "tmp"), IMAGE="example.test/phdfs")
    os.environ["GOGC"] = "400"  # Kubernetes and Helm then need less of the processor.
    return Network()


@pytest.fixture(scope="session")
def api(machine):
    api = ControlPlane(SCRATCH / "control-plane", LOGS)
    os.environ["KUBECONFIG"] = str(api.kubeconfig)
    yield api
    api.stop()


@pytest.fixture(scope="session")
def image(machine):
    return Image(SCRATCH / "image")


@pytest.fixture(scope="session")
def started_cluster(machine, api, image):
    kubelet = Kubelet(api, machine, image, SCRATCH / "pods", LOGS)
    try:
        cluster = Cluster(api, kubelet)
        cluster.follow("Start a cluster")
        yield cluster
    finally:
        kubelet.stop()


@pytest.fixture
def cluster(started_cluster):
    """The tests share it, and each leaves it sound."""
    yield started_cluster
    assert not started_cluster.kubelet.faults, started_cluster.kubelet.faults[0]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for log in sorted(LOGS.glob("phdfs-*")):
            report.sections.append((log.name, log.read_text()[-2000:]))
    return report
