"""Undecoded samples a second: from a cluster in `global` order, and from a local tar."""

import argparse
import io
import json
import random
import statistics
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import webdataset
from cluster import running

import phdfs.torch

BATCH_SIZE = 256


def write_tar(path: Path, samples: int, size: int) -> None:
    noise = random.Random(0)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for number in range(samples):
            member = tarfile.TarInfo(f"{number % 100:02}/{number:07}.bin")
            member.size = size
            archive.addfile(member, io.BytesIO(noise.randbytes(size)))


def measure(folder: Path, samples: int, size: int, rounds: int) -> None:
    tar = folder / "samples.tar"
    write_tar(tar, samples, size)
    subprocess.run(["phdfs", "import", tar, "/samples"], check=True, stdout=subprocess.DEVNULL)

    def ours(loader: type, seed: int) -> Iterable[bytes]:
        options = {"seed": seed} if loader is phdfs.torch.DataLoader else {}
        batches = loader(phdfs.Dataset("/samples"), BATCH_SIZE, shuffle=True, **options)
        return (data for batch in batches for data in batch["data"])

    # All run in this process, and opening counts. WebDataset neither shuffles nor makes batches.
    readers: dict[str, Callable[[int], Iterable[bytes]]] = {
        "webdataset": lambda _: (
            s["bin"] for s in webdataset.WebDataset(str(tar), shardshuffle=False)
        ),
        "phdfs loader": lambda seed: ours(phdfs.torch.DataLoader, seed),
        "torch loader": lambda seed: ours(torch.utils.data.DataLoader, seed),
    }
    rates: dict[str, list[float]] = {name: [] for name in readers}
    for seed in range(rounds):
        for name, reader in readers.items():
            began = time.perf_counter()
            if sum(map(len, reader(seed))) != samples * size:
                raise RuntimeError(f"{name} lost samples")
            rates[name].append(samples / (time.perf_counter() - began))
    for name, own in rates.items():
        median = statistics.median(own)
        ratio = round(median / statistics.median(rates["webdataset"]), 2)
        rounded = [round(rate) for rate in own]
        print(json.dumps(dict(reader=name, median=round(median), ratio=ratio, rounds=rounded)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, running(Path(scratch) / "cluster"):
        measure(Path(scratch), arguments.samples, arguments.size, arguments.rounds)
