"""Datasets whose manifests are too large to be fetched when they are opened."""

import re
import tracemalloc

import pytest

import phdfs
from phdfs.torch import DataLoader, ImageFolder

COUNT = 30_000
KEYS = [f"class{n // 300:03}/{n:05}.JPEG" for n in range(COUNT)]


@pytest.fixture(scope="module")
def large():
    with phdfs.Writer("/paged") as writer:
        for key in KEYS:
            writer.write(key, key.encode())
    return "/paged"


@pytest.fixture
def new_machine(cluster, tmp_path):
    """With so small a budget, any manifest counts as large."""
    config = cluster / "client.toml"
    changed = config.with_name(f"{tmp_path.name}.toml")
    others = re.sub("(?m)^manifest_dir.*", "", config.read_text())
    changed.write_text(f'memory_budget = "1MiB"\nmanifest_dir = "{tmp_path}"\n{others}')
    return changed


def fetched_share(manifests):
    (pack,) = manifests.glob("*.pages")
    return pack.stat().st_blocks * 512 / pack.stat().st_size


def test_one_sample_takes_one_page(large, new_machine, tmp_path):
    dataset = phdfs.Dataset(large, config=new_machine)
    assert len(dataset) == COUNT and fetched_share(tmp_path) == 0
    assert dataset[KEYS[-1]] == dataset[-1] == {"key": KEYS[-1], "data": KEYS[-1].encode()}
    assert 0 < fetched_share(tmp_path) < 0.6
    assert list(dataset.keys) == KEYS


@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (1, "spawn")])
def test_an_epoch_fetches_pages_as_it_goes(large, new_machine, workers, start):
    dataset = phdfs.Dataset(large, config=new_machine)
    options = {"num_workers": workers, "multiprocessing_context": start}
    keys = []
    for batch in DataLoader(dataset, 1000, shuffle=True, **options):
        assert list(batch["data"]) == [key.encode() for key in batch["key"]]
        keys += batch["key"]
    assert sorted(keys) == KEYS


def test_an_image_folder_makes_no_object_for_each_sample(large, new_machine):
    tracemalloc.start()
    try:
        images = ImageFolder(large, loader=lambda file: file.read(), config=new_machine)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The smallest object and the pointer to it take 36 bytes.
    assert peak < 30 * COUNT
    assert images[COUNT - 1] == (KEYS[-1].encode(), 99)
