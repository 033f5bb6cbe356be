"""A cluster on loopback, for the length of a measurement."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def running(folder: Path) -> Iterator[None]:
    """Runs the `phdfs` on the PATH, and points PHDFS_CONFIG at it."""
    command = ["phdfs", "dev", "--dir", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as dev:
        try:
            if not (dev.stdout and dev.stdout.readline()):
                raise RuntimeError("the cluster did not start")
            os.environ["PHDFS_CONFIG"] = str(folder / "client.toml")
            yield
        finally:
            dev.send_signal(signal.SIGINT)
