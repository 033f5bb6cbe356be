import multiprocessing
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import datanodes_frozen, flat, index_of, indexed, listed, wait_until

import phdfs
from phdfs.torch import DataLoader


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_start_while_the_parent_is_prefetching(hundred, cluster, method):
    plain = phdfs.Dataset(hundred)
    loader = DataLoader(indexed(hundred), 10, num_workers=1, multiprocessing_context=method)
    others = set(multiprocessing.active_children())
    with ThreadPoolExecutor() as threads:
        with datanodes_frozen(cluster):
            (parent,) = plain.consumers("data", depth=50)
            batches = threads.submit(listed, loader)
            wait_until("the worker starts", lambda: set(multiprocessing.active_children()) - others)
        assert flat(batches.result()) == list(map(index_of, flat(parent))) == list(range(100))


def test_forks_amid_heavy_fetching_never_hang(store):
    dataset = phdfs.Dataset(store({f"{n}": bytes([n]) * 50_000 for n in range(200)}))
    for number in range(10):
        (parent,) = dataset.consumers("data", depth=200)
        child = os.fork()
        if child == 0:
            try:
                del parent
                os._exit(dataset.read(f"{number}")[0])
            finally:
                os._exit(255)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == number
        assert len(list(parent)) == 200


def test_many_children_of_one_connected_parent_reach_the_namenode_together(hundred):
    phdfs.Dataset(hundred)
    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(48)

    def open_again():
        together.wait()
        assert len(phdfs.Dataset(hundred)) == 100

    children = [fork.Process(target=open_again) for _ in range(together.parties)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert {child.exitcode for child in children} == {0}


def private_bytes(_=None):
    return (
        int(re.search(r"Private_Dirty:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])
        << 10
    )


def test_a_workers_memory_does_not_grow_with_a_million_names(store):
    names = [f"{'long/' * 10}{n}" for n in range(2)]
    dataset = phdfs.Dataset(store(dict.fromkeys(names, b"")), keys=names * 500_000)

    def grown(samples):
        before = private_bytes()
        return sum(map(len, dataset.keys)), private_bytes() - before

    characters, growth = next(
        iter(DataLoader(dataset, 1000, True, num_workers=1, collate_fn=grown))
    )
    assert characters > 50_000_000
    assert growth < 2_000_000


WAITER = """
import signal, sys, threading, time, phdfs
# As on a terminal, even if the tests were started in the background with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
dataset = phdfs.Dataset(sys.argv[1])
print("opened", flush=True)
input()

def watch(main=threading.get_ident()):
    while sys._current_frames()[main].f_code.co_name != "fetch":
        time.sleep(0.01)
    print("another thread ran", flush=True)

threading.Thread(target=watch, daemon=True).start()
dataset[0]
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_wait_frees_the_gil_can_be_stopped_and_blocks_no_later_job(numbered, cluster, stop):
    path, pipes = numbered(5), dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", WAITER, path], text=True, **pipes) as job:
        assert job.stdout.readline() == "opened\n"
        with datanodes_frozen(cluster):
            print(file=job.stdin, flush=True)
            assert job.stdout.readline() == "another thread ran\n"
            job.send_signal(stop)
            errors = job.stderr.read()
    assert job.returncode == -stop
    assert errors.endswith("KeyboardInterrupt\n") == (stop == signal.SIGINT)
    assert "ConnectionError" not in errors
    assert list(indexed(path)) == list(range(5))
