"""Reading whole files from HDFS through hdfs-native. As a script, it warms up the servers."""

import argparse
import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hdfs_native

WARMING_FILES, THREADS = 8000, 8


@functools.cache
def _connect(root: str, _process: int) -> tuple[hdfs_native.Client, str]:
    address, _, folder = root.removeprefix("hdfs://").partition("/")
    return hdfs_native.Client(f"hdfs://{address}"), folder


def read(root: str, path: str) -> bytes:
    """`root` is `hdfs://HOST:PORT/DIR`. Each process keeps a client, and so its connections."""
    client, folder = _connect(root, os.getpid())
    return client.read(f"/{folder}/{path}").read()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="a local copy, with a directory for each class")
    parser.add_argument("root", help="hdfs://HOST:PORT/DIR")
    arguments = parser.parse_args()
    paths = [f"{file.parent.name}/{file.name}" for file in arguments.tree.glob("*/*")]
    chosen = random.choices(paths, k=WARMING_FILES)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda path: len(read(arguments.root, path)), chosen))
