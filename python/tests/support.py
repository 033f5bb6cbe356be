"""What tests share with the workers and jobs that they start."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy
import torch

import phdfs

JOBS = Path(__file__).parent / "jobs"


def key_of(index):
    return f"{index:04}"


def data_of(index):
    return bytes([index % 256]) * (100 + index)


def index_of(sample):
    index = int(sample["key"])
    assert sample["data"] == data_of(index)
    return index


def indexed(path, **options):
    """A dataset whose samples are the numbers that they were stored with."""
    return phdfs.Dataset(path, transform=index_of, **options)


def with_noise(sample):
    return index_of(sample), random.random(), numpy.random.rand(), torch.rand(()).item()


def listed(batches):
    return [batch.tolist() for batch in batches]


def flat(lists):
    return [item for one in lists for item in one]


def steps(ranks):
    """From each rank's batches, the samples of each step."""
    return [sorted(flat(step)) for step in zip(*ranks, strict=True)]


def job_environment():
    return os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(JOBS.parent), *sys.path]),
    }


def run_job(job, argument, out):
    """Runs a script of `jobs`, and gives what it has seen."""
    command = [sys.executable, JOBS / job, out, json.dumps(argument)]
    subprocess.run(command, env=job_environment(), cwd=out, check=True)
    return json.loads((out / "seen.json").read_text())


def cli(*arguments):
    return subprocess.run(["phdfs", *map(str, arguments)], capture_output=True, text=True)


def wait_until(what, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.01)


@contextlib.contextmanager
def datanodes_frozen(cluster):
    processes = [int(file.read_text()) for file in cluster.glob("datanode-*/pid")]
    assert processes
    try:
        for process in processes:
            os.kill(process, signal.SIGSTOP)
        yield
    finally:
        for process in processes:
            os.kill(process, signal.SIGCONT)
