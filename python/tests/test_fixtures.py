"""A state that a released version saved resumes on the batches that it would have given then."""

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
]


def with_noise(sample):
    assert sample["image"].startswith(f"{sample['key']}.jpg".encode())
    return [sample["key"], random.random()]


def loader(version, settings, **options):
    dataset = phdfs.Dataset(f"file://{version}/staged", transform=with_noise)
    return DataLoader(dataset, 2, collate_fn=list, **settings, **options)


def write(version):
    with open(version / "loader.jsonl", "w") as file:
        for settings in SETTINGS:
            own = loader(version, settings, seed=7)
            own.set_epoch(1)
            batches = iter(own)
            list(itertools.islice(batches, 2))
            case = {"settings": settings, "state": own.state_dict(), "rest": list(batches)}
            print(json.dumps(case), file=file)


@pytest.mark.parametrize("version", sorted(FIXTURES.glob("*/")), ids=lambda path: path.name)
def test_an_old_state_resumes_with_the_same_samples_and_noise(version):
    if version.name == Path(os.environ.get("PHDFS_WRITE_FIXTURES", "")).name:
        write(version)
    for case in map(json.loads, (version / "loader.jsonl").read_text().splitlines()):
        resumed = loader(version, case["settings"])
        resumed.load_state_dict(case["state"])
        assert list(resumed) == case["rest"] != []
