"""Starts the ranks of a job as torchrun does, but by forking, so that imports are paid for once."""

import contextlib
import multiprocessing
import os
import signal
import socket
import time
from multiprocessing.connection import wait

DEADLINE_SECONDS = 600


def _enter(function, arguments, rank, world, port):
    os.setpgrp()
    if world > 1:
        variables = dict(
            RANK=rank,
            LOCAL_RANK=rank,
            WORLD_SIZE=world,
            LOCAL_WORLD_SIZE=world,
            GROUP_RANK=0,
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=port,
            TORCHELASTIC_RUN_ID="test",
        )
        os.environ.update({name: str(value) for name, value in variables.items()})
    function(rank, world, *arguments)


def launch(function, world, *arguments):
    """Runs `function(rank, world, *arguments)` on each rank, and gives the exit codes.

    Each rank leads a process group, which holds its workers too. If one fails, all are killed.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_enter, args=(function, arguments, rank, world, port))
        for rank in range(world)
    ]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + DEADLINE_SECONDS
    while running := [rank for rank in ranks if rank.is_alive()]:
        if any(rank.exitcode for rank in ranks) or time.monotonic() > deadline:
            for rank in running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(rank.pid, signal.SIGKILL)
        wait([rank.sentinel for rank in running], timeout=1)
    return [rank.exitcode for rank in ranks]
