"""Runs the whole Fashion-MNIST example: on local files, on a cluster, and killed and resumed."""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from cluster import running

EXAMPLES = Path(__file__).parents[2] / "python/examples"
RUNS = ["local", "cluster", "resumed"]


def launch(*arguments: str | Path) -> subprocess.Popen[bytes]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = ["torchrun", *ranks, EXAMPLES / "fashion_mnist.py", *arguments]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE)


def family(process: int) -> list[int]:
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return [process, *(member for child in children for member in family(int(child)))]


def kill_in_mid_epoch(checkpoint: Path) -> None:
    checkpoint.unlink(missing_ok=True)
    with launch("phdfs://fashion", "--checkpoint", checkpoint) as job:
        while not checkpoint.exists():
            if job.poll() is not None:
                raise RuntimeError("the job ended without a checkpoint")
            time.sleep(0.1)
        # Some steps past the checkpoint, which the next job has to take again.
        time.sleep(1)
        for process in family(job.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)


def measure(run: str, folder: Path) -> None:
    arguments: list[str | Path] = [folder / "files" if run == "local" else "phdfs://fashion"]
    if run == "resumed":
        kill_in_mid_epoch(folder / "run.pt")
        arguments += ["--checkpoint", folder / "run.pt"]
    began = time.perf_counter()
    report = json.loads(launch(*arguments).communicate()[0])
    print(json.dumps({"run": run, **report, "seconds": round(time.perf_counter() - began)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the files and the cluster between calls")
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=RUNS)
    options = parser.parse_args()
    folder = options.folder.absolute()
    with running(folder / "cluster"):
        if not (folder / "files").exists():
            subprocess.run(
                [sys.executable, EXAMPLES / "fashion_mnist_files.py", folder / "files"], check=True
            )
            subprocess.run(["phdfs", "put", folder / "files", "/fashion"], check=True)
        for run in options.runs:
            measure(run, folder)
