"""One turn of the `accelerators` suite: how many emulated accelerators storage keeps 90% busy.

An accelerator is a process that takes a batch and then sleeps for a step. Each reads its own random
choice of files. All warm up and then start together with nothing fetched ahead, so
the wait for the first batch counts, and no buffer hides a shortfall. The least busy one decides.
Both contestants fetch and check on other threads than the one that steps.
"""

import argparse
import gc
import json
import multiprocessing
import random
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier

import hdfs
from workload import Workload

import phdfs.torch

# MLPerf Storage's ResNet-50 on an H100.
BATCH_SIZE, STEP_SECONDS = 400, 0.224
WARM_UP_STEPS, STEPS = 1, 40
BUSY_SHARE = 0.9
# For both contestants.
BATCHES_AHEAD = 4
TIMEOUT_SECONDS = 120


def from_phdfs(turn: argparse.Namespace, order: list[int]) -> Iterable[list[int]]:
    dataset = phdfs.Dataset(turn.source, views=True)
    batch_bytes = BATCH_SIZE * turn.workload.total_bytes // len(turn.workload)
    loader = phdfs.torch.DataLoader(
        dataset,
        BATCH_SIZE,
        sampler=order,
        collate_fn=turn.workload.check_samples,
        # A quarter of it goes to idle buffers.
        memory_budget=BATCHES_AHEAD * batch_bytes * 4 // 3,
    )

    def batches() -> Iterator[list[int]]:
        with ThreadPoolExecutor(1) as pool:
            checked = iter(loader)
            coming = pool.submit(next, checked, None)
            while (batch := coming.result()) is not None:
                coming = pool.submit(next, checked, None)
                yield batch

    return batches()


def from_hdfs(turn: argparse.Namespace, order: list[int]) -> Iterable[list[int]]:
    def read(numbers: list[int]) -> list[int]:
        paths = turn.workload.paths
        return turn.workload.check((at, hdfs.read(turn.source, paths[at])) for at in numbers)

    def batches() -> Iterator[list[int]]:
        # The threads share each batch, so that the next one wanted is the first to be whole.
        part, ahead = BATCH_SIZE // turn.threads, deque()
        parts = deque(order[at : at + part] for at in range(0, len(order), part))
        with ThreadPoolExecutor(turn.threads) as pool:
            while parts or ahead:
                while parts and len(ahead) < BATCHES_AHEAD * turn.threads:
                    ahead.append(pool.submit(read, parts.popleft()))
                yield [number for _ in range(turn.threads) for number in ahead.popleft().result()]

    return batches()


def accelerate(turn: argparse.Namespace, seed: int, together: Barrier, shares: SimpleQueue) -> None:
    try:
        count = (WARM_UP_STEPS + STEPS) * BATCH_SIZE
        chosen = random.Random(seed).choices(range(len(turn.workload)), k=count)
        order, others = chosen[: STEPS * BATCH_SIZE], chosen[STEPS * BATCH_SIZE :]
        load = from_hdfs if turn.source.startswith("hdfs://") else from_phdfs
        list(load(turn, others))
        batches = load(turn, order)
        together.wait()
        began, arrived = time.perf_counter(), []
        for batch in batches:
            arrived += batch
            time.sleep(STEP_SECONDS)
            # Sleeping too long for want of a processor does not count as busy.
            seconds = time.perf_counter() - began
        if arrived != order:
            raise RuntimeError("other files arrived than were asked for")
        shares.put(STEPS * STEP_SECONDS / seconds)
        # Ending a process takes processor time from those that are still at work.
        together.wait()
    except BaseException:
        together.abort()
        raise


def least_busy(turn: argparse.Namespace, count: int) -> float:
    # Or each child's collector would copy all the pages of the modules that it inherits.
    gc.freeze()
    forking = multiprocessing.get_context("fork")
    together, shares = forking.Barrier(count, timeout=TIMEOUT_SECONDS), forking.SimpleQueue()
    seeds = range(turn.seed << 16, (turn.seed << 16) + count)
    all_of = [forking.Process(target=accelerate, args=(turn, s, together, shares)) for s in seeds]
    for process in all_of:
        process.start()
    for process in all_of:
        process.join()
    if any(process.exitcode for process in all_of):
        sys.exit("an accelerator failed")
    return min(shares.get() for _ in all_of)


def search(turn: argparse.Namespace) -> dict[str, object]:
    """Narrows down until a count was kept busy and one more was not."""
    kept, starved, count, tried = 0, sys.maxsize, turn.first, {}
    while kept + 1 < starved:
        count = min(max(count, kept + 1), starved - 1)
        tried[count] = busy = least_busy(turn, count)
        if busy < BUSY_SHARE:
            starved, count = count, max(int(count * busy / BUSY_SHARE), (kept + count) // 2)
        else:
            kept, count = count, min(count + count // 4, (count + starved) // 2)
    return {"accelerators": kept, "tried": tried}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Workload)
    parser.add_argument("source", help="a dataset, or hdfs://HOST:PORT/DIR")
    parser.add_argument("--first", type=int, default=8, help="the count that is tried first")
    parser.add_argument("--threads", type=int, default=2, choices=[1, 2, 4, 8, 16], help="for HDFS")
    parser.add_argument("--seed", type=int, default=0)
    print(json.dumps(search(parser.parse_args())))
