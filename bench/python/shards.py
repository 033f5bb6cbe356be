"""Packs a workload as shards or chunks, shuffled as all peers advise.

As windows, each file is so many tokens of 16 bits.
"""

import argparse
import random
from pathlib import Path

import numpy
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


def tokens(workload: Workload, number: int) -> numpy.ndarray:
    return numpy.frombuffer(workload.read(number), "uint16")


def windows_for_litdata(workload: Workload, order: list[int], target: Path, each: int) -> None:
    from litdata.streaming import Cache, TokensLoader

    length = len(tokens(workload, 0))
    chunks = Cache(str(target), chunk_size=each * length, item_loader=TokensLoader(length))
    for index, number in enumerate(order):
        chunks[index] = tokens(workload, number)
    chunks.done()
    chunks.merge()


def windows_for_streaming(workload: Workload, order: list[int], target: Path, each: int) -> None:
    from streaming import MDSWriter

    # Bytes, as MosaicML's own text datasets have them.
    limit = each * (len(workload.read(0)) + 8) + 1000
    with MDSWriter(out=str(target), columns={"tokens": "bytes"}, size_limit=limit) as shards:
        for number in order:
            shards.write({"tokens": workload.read(number)})


def as_parquet(workload: Workload, order: list[int], target: Path, each: int) -> None:
    import pyarrow.parquet

    for start in range(0, len(order), each):
        numbers = order[start : start + each]
        table = pyarrow.table({"number": numbers, "data": list(map(workload.read, numbers))})
        pyarrow.parquet.write_table(table, target / f"{start // each:04}.parquet")


def as_bin(workload: Workload, order: list[int], target: Path, each: int) -> None:
    for start in range(0, len(order), each):
        contents = b"".join(map(workload.read, order[start : start + each]))
        (target / f"{start // each:04}.bin").write_bytes(contents)


FORMATS = {
    "streaming": for_streaming,
    "webdataset": for_webdataset,
    "litdata": for_litdata,
    "streaming-windows": windows_for_streaming,
    "litdata-windows": windows_for_litdata,
    "parquet": as_parquet,
    "bin": as_bin,
}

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
