"""One turn of the `loaders` suite: a shuffled first epoch of undecoded samples, opening included.

Each batch is checked in the process that makes it, where a job would decode it. So no contestant
pays for sending contents from a worker to the training process.
"""

import argparse
import importlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable

import numpy
import torch
from clock import Clock, drop_caches
from workload import Workload

BATCH_SIZE, WINDOW_TOKENS, MIXED_SOURCES = 256, 2048, 100
# What WebDataset's documentation shuffles: this many shards, and then this many samples.
SHARD_BUFFER, SAMPLE_BUFFER = 100, 1000


def from_phdfs(workload: Workload, turn: argparse.Namespace) -> Iterable[list[int]]:
    import phdfs.torch

    check = workload.check_samples if turn.workers else None
    loader = phdfs.torch.DataLoader(
        phdfs.Dataset(turn.source),
        BATCH_SIZE,
        shuffle=turn.shuffle,
        seed=turn.seed,
        num_workers=turn.workers,
        collate_fn=check,
    )
    return loader if check else map(workload.check_columns, loader)


def from_phdfs_rows(workload: Workload, turn: argparse.Namespace) -> Iterable[list[int]]:
    import phdfs.torch

    if turn.loader == "phdfs-mix":
        paths = [f"{turn.source}/{number:04}.parquet.rows" for number in range(MIXED_SOURCES)]
        rows = phdfs.Mix({path: phdfs.Rows(path) for path in paths})
    else:
        rows = phdfs.Rows(turn.source)
    loader = phdfs.torch.DataLoader(rows, BATCH_SIZE, True, seed=turn.seed)
    return (workload.check(zip(b["number"].tolist(), b["data"], strict=True)) for b in loader)


def from_phdfs_windows(workload: Workload, turn: argparse.Namespace) -> Iterable[list[int]]:
    import phdfs.torch

    windows = phdfs.Windows(turn.source, WINDOW_TOKENS, "uint16")
    loader = phdfs.torch.DataLoader(windows, BATCH_SIZE, True, seed=turn.seed)
    return (workload.check_windows(batch["data"].numpy()) for batch in loader)


def from_streaming(workload: Workload, turn: argparse.Namespace) -> Iterable[list[int]]:
    import streaming

    def check(samples: list[dict]) -> list[int]:
        if turn.has_windows:
            windows = [numpy.frombuffer(sample["tokens"], "uint16") for sample in samples]
            return workload.check_windows(windows)
        return workload.check([(sample["number"], sample["data"]) for sample in samples])

    os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]
    dataset = streaming.StreamingDataset(
        remote=turn.source,
        local=turn.cache,
        shuffle=True,
        shuffle_seed=turn.seed,
        batch_size=BATCH_SIZE,
    )
    # Or its forked workers would share the connection that fetched the index, and mix their bytes.
    dataset.streams[0]._downloader.clean_up()
    return torch.utils.data.DataLoader(
        dataset, BATCH_SIZE, num_workers=turn.workers, collate_fn=check
    )


def from_webdataset(workload: Workload, turn: argparse.Namespace) -> Iterable[list[int]]:
    import webdataset

    def check(samples: list[dict]) -> list[int]:
        return workload.check([(int(sample["__key__"]), sample["jpg"]) for sample in samples])

    shards = webdataset.WebDataset(turn.source, shardshuffle=SHARD_BUFFER, seed=turn.seed)
    batches = shards.shuffle(SAMPLE_BUFFER).batched(BATCH_SIZE, collation_fn=check)
    return torch.utils.data.DataLoader(
        batches, batch_size=None, num_workers=turn.workers, collate_fn=list
    )


def from_litdata(workload: Workload, turn: argparse.Namespace) -> Iterable[list[int]]:
    import litdata

    # Its fast client, obstore, would refuse a server without TLS, and LitData has no option for it.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    dataset = litdata.StreamingDataset(
        turn.source,
        cache_dir=turn.cache,
        shuffle=True,
        seed=turn.seed,
        batch_decode=turn.batch_decode,
        item_loader=litdata.TokensLoader(WINDOW_TOKENS) if turn.has_windows else None,
        storage_options={"endpoint_url": os.environ["AWS_ENDPOINT_URL"]},
    )
    check = workload.check_windows if turn.has_windows else workload.check
    return litdata.StreamingDataLoader(
        dataset, batch_size=BATCH_SIZE, num_workers=turn.workers, collate_fn=check
    )


# Each with the module that is imported before the clock starts.
LOADERS = {
    "phdfs": ("phdfs.torch", from_phdfs),
    "webdataset": ("webdataset", from_webdataset),
    "streaming": ("streaming", from_streaming),
    "litdata": ("litdata", from_litdata),
    "phdfs-rows": ("phdfs.torch", from_phdfs_rows),
    "phdfs-mix": ("phdfs.torch", from_phdfs_rows),
    "phdfs-windows": ("phdfs.torch", from_phdfs_windows),
    "streaming-windows": ("streaming", from_streaming),
    "litdata-windows": ("litdata", from_litdata),
}


def measure(workload: Workload, turn: argparse.Namespace) -> dict[str, float]:
    module, make_loader = LOADERS[turn.loader]
    importlib.import_module(module)
    turn.has_windows = turn.loader.endswith("-windows")
    if turn.forget and os.path.exists(turn.forget):
        shutil.rmtree(turn.forget)
    if turn.cold:
        drop_caches()
    with tempfile.TemporaryDirectory(dir=turn.scratch) as turn.cache:
        clock, numbers = Clock(), []
        batches = make_loader(workload, turn)
        open_seconds = clock.read()["seconds"]
        for batch in batches:
            numbers += batch
            # Stopping the workers is not timed.
            if len(numbers) == len(workload):
                measured = clock.read()
    (workload.expect_each_window_once if turn.has_windows else workload.expect_each_once)(numbers)
    measured |= {
        "files": len(workload),
        "bytes": workload.total_bytes,
        "open_seconds": open_seconds,
    }
    if module == "phdfs.torch":
        measured["fetched_bytes"] = importlib.import_module("phdfs").stats()["fetched_bytes"]
    return measured


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loader", choices=LOADERS)
    parser.add_argument("workload")
    parser.add_argument("source", help="a dataset, the URLs of shards, or the URL of chunks")
    parser.add_argument("--files", type=int, help="how many of the files the source holds")
    parser.add_argument("--scratch", help="where a peer's empty cache is made")
    parser.add_argument("--forget", help="the directory of phdfs's manifests, to be emptied first")
    parser.add_argument("--cold", action="store_true", help="drop the page cache after the imports")
    parser.add_argument("--shuffle", default="global", help="phdfs's order")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--batch-decode", default="auto", help="LitData's option of that name")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(json.dumps(measure(Workload(arguments.workload, arguments.files), arguments)))
