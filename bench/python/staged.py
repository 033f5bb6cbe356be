"""Part of the `staging` suite: a shuffled epoch from a staged copy, local files and LMDB.

It gives each reader's undecoded samples a second, in each round.
"""

import argparse
import json
import random
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import lmdb
import torch

import phdfs.torch

BATCH_SIZE = 256


class Files(torch.utils.data.Dataset[bytes]):
    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> bytes:
        with open(self.paths[index], "rb") as file:
            return file.read()


def write(binary: Path, folder: Path, samples: int, size: int) -> list[str]:
    noise, keys = random.Random(0), [f"{n % 100:02}/{n:07}.bin" for n in range(samples)]
    for key in keys[:100]:
        (folder / "files" / key).parent.mkdir(parents=True)
    database = lmdb.open(str(folder / "lmdb"), map_size=samples * (size + 8192) + (1 << 20))
    with database, database.begin(write=True) as transaction:
        for key in sorted(keys):
            contents = noise.randbytes(size)
            (folder / "files" / key).write_bytes(contents)
            transaction.put(key.encode(), contents, append=True)
    pack = [binary, "pack", folder / "files", folder / "staged"]
    subprocess.run(pack, check=True, stdout=subprocess.DEVNULL)
    return keys


def measure(folder: Path, keys: list[str], size: int, rounds: int) -> dict[str, list[float]]:
    samples = len(keys)
    paths, encoded = [str(folder / "files" / key) for key in keys], [key.encode() for key in keys]

    def shuffled(seed: int) -> list[int]:
        indices: list[int] = torch.randperm(samples, generator=torch.manual_seed(seed)).tolist()
        return indices

    def from_files(seed: int) -> Iterator[bytes]:
        for index in shuffled(seed):
            with open(paths[index], "rb") as file:
                yield file.read()

    def from_lmdb(seed: int) -> Iterator[bytes]:
        database = lmdb.open(str(folder / "lmdb"), readonly=True, lock=False)
        with database, database.begin() as transaction:
            for index in shuffled(seed):
                yield transaction.get(encoded[index])

    def from_files_in_batches(_: int) -> Iterator[bytes]:
        batches = torch.utils.data.DataLoader(Files(paths), BATCH_SIZE, shuffle=True)
        return (data for batch in batches for data in batch)

    def from_staged(seed: int) -> Iterator[bytes]:
        dataset = phdfs.Dataset(f"file://{folder}/staged")
        batches = phdfs.torch.DataLoader(dataset, BATCH_SIZE, shuffle=True, seed=seed)
        return (data for batch in batches for data in batch["data"])

    # All run in this process from a warm page cache, and opening counts. The first two are bare
    # loops that are given their list of names, and only phdfs checks checksums.
    readers: dict[str, Callable[[int], Iterable[bytes]]] = {
        "local files": from_files,
        "LMDB": from_lmdb,
        "local files, torch loader": from_files_in_batches,
        "staged, phdfs loader": from_staged,
    }
    rates: dict[str, list[float]] = {name: [] for name in readers}
    for seed in range(rounds + 1):
        for name, reader in readers.items():
            began = time.perf_counter()
            if sum(map(len, reader(seed))) != samples * size:
                raise RuntimeError(f"{name} lost samples")
            # The first round only warms up.
            if seed:
                rates[name].append(samples / (time.perf_counter() - began))
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the phdfs that packs the copy")
    parser.add_argument("folder", type=Path, help="an empty directory for the files")
    parser.add_argument("--samples", type=int, required=True)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--rounds", type=int, required=True)
    turn = parser.parse_args()
    written = write(turn.binary, turn.folder, turn.samples, turn.size)
    print(json.dumps(measure(turn.folder, written, turn.size, turn.rounds)))
