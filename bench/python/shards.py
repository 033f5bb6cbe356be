"""Packs a workload as a peer's shards or chunks, shuffled as all advise."""

import argparse
import random
from pathlib import Path

from workload import Workload


def for_webdataset(workload: Workload, order: list[int], target: Path, each: int) -> None:
    import webdataset

    pattern = str(target / "%04d.tar")
    # A whole number, since a fraction would give each member a second header to parse.
    with webdataset.ShardWriter(pattern, maxcount=each, verbose=0, mtime=0) as shards:
        for number in order:
            shards.write({"__key__": str(number), "jpg": workload.read(number)})


def for_litdata(workload: Workload, order: list[int], target: Path, each: int) -> None:
    from litdata.streaming import Cache

    # The writer behind `litdata.optimize`.
    chunks = Cache(str(target), chunk_size=each)
    for index, number in enumerate(order):
        chunks[index] = number, workload.read(number)
    chunks.done()
    chunks.merge()


def for_streaming(workload: Workload, order: list[int], target: Path, each: int) -> None:
    from streaming import MDSWriter

    # Room for each sample's number, length and offset, and for the shard's own header.
    limit = each * (workload.total_bytes // len(workload) + 16) + 1000
    columns = {"number": "int", "data": "bytes"}
    with MDSWriter(out=str(target), columns=columns, size_limit=limit) as shards:
        for number in order:
            shards.write({"number": number, "data": workload.read(number)})


FORMATS = {"streaming": for_streaming, "webdataset": for_webdataset, "litdata": for_litdata}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("workload")
    parser.add_argument("target", type=Path)
    parser.add_argument("shards", type=int)
    parser.add_argument("each", type=int, help="the files in a shard")
    arguments = parser.parse_args()
    files = Workload(arguments.workload, arguments.shards * arguments.each)
    shuffled = random.Random(0).sample(range(len(files)), len(files))
    arguments.target.mkdir(parents=True, exist_ok=True)
    FORMATS[arguments.format](files, shuffled, arguments.target, arguments.each)
