"""A released version's states and seeds give the samples that they gave then."""

import itertools
import json
import os
import random
from pathlib import Path

import pytest

import phdfs
from phdfs.torch import DataLoader

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
RANKS = {"rank": 1, "world_size": 2}
SETTINGS = [
    {"shuffle": False, "tail": "exact"},
    {"shuffle": "global", "tail": "pad", **RANKS},
    {"shuffle": "piles:2", "tail": "drop", **RANKS},
    {"shuffle": "global", "balance": "regroup", **RANKS},
    {"shuffle": "global", "balance": "nearest", "speeds": [1.0, 1.01], **RANKS},
    {"shuffle": "global", "copy": "partition", "rank": 1, "world_size": 3},
    {"sampler": [9, 3, 4, 0, 7, 1, 8]},
]


def with_noise(sample):
    assert sample["image"].startswith(f"{sample['key']}.jpg".encode())
    return [sample["key"], random.random()]


def loader(version, settings, **options):
    options |= settings
    copy = version / options.pop("copy", "staged")
    dataset = phdfs.Dataset(f"file://{copy}", transform=with_noise)
    return DataLoader(dataset, 2, collate_fn=list, **options)


def draws():
    """Two epochs of each kind of scheduler, by turns at random and among equal sizes."""
    drawn = []
    for partition in (False, True):
        samples = phdfs.scheduler([1, 2] * 8, [0, 1], seed=7, partition=partition)
        for epoch in range(2):
            for rank in (0, 1) * 4:
                drawn += [samples.rand(rank)[0], samples.getitem(rank, 2)[0]]
            samples.on_epoch_end(epoch)
    return drawn


def write(version):
    (version / "draws.json").write_text(f"{draws()}\n")
    with open(version / "loader.jsonl", "w") as file:
        for settings in SETTINGS:
            own = loader(version, settings, seed=7)
            own.set_epoch(1)
            batches = iter(own)
            list(itertools.islice(batches, 2))
            case = {"settings": settings, "state": own.state_dict(), "rest": list(batches)}
            print(json.dumps(case), file=file)


@pytest.fixture(params=sorted(FIXTURES.glob("*/")), ids=lambda path: path.name, scope="module")
def version(request):
    if request.param.name == Path(os.environ.get("PHDFS_WRITE_FIXTURES", "")).name:
        write(request.param)
    return request.param


def test_a_seed_gives_a_scheduler_the_draws_that_it_gave(version):
    assert draws() == json.loads((version / "draws.json").read_text())


def test_an_old_state_resumes_with_the_same_samples_and_noise(version):
    for case in map(json.loads, (version / "loader.jsonl").read_text().splitlines()):
        resumed = loader(version, case["settings"])
        resumed.load_state_dict(case["state"])
        assert list(resumed) == case["rest"] != []
