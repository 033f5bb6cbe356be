import itertools
import json
import os
import subprocess
import sys

import pytest
import torch
from PIL import Image
from support import flat, index_of, indexed, listed

import phdfs
from phdfs.torch import DataLoader, ImageFolder

GROUPS = [0, 0, 1]


def stage(path, folder, *options):
    subprocess.run(["phdfs", "stage", path, folder, *options], check=True)
    return f"file://{folder}"


def stage_nodes(path, folder):
    """Each rank's address."""
    layout = ["--rank-nodes", ",".join(map(str, GROUPS))]
    return [stage(path, folder / f"{node}", "--node", f"{node}", *layout) for node in GROUPS]


@pytest.mark.parametrize("method", [None, "fork", "spawn"])
def test_a_copy_needs_no_config_and_resumes_the_clusters_order(
    hundred, tmp_path, monkeypatch, method
):
    stored = DataLoader(indexed(hundred), 8, "piles", seed=5)
    expected, state = listed(stored), stored.state_dict() | {"epoch": 0, "position": 16}
    stage(hundred, tmp_path / "a b%20")
    monkeypatch.delenv("PHDFS_CONFIG")
    monkeypatch.chdir(tmp_path)
    workers = dict(num_workers=1, multiprocessing_context=method) if method else {}
    loader = DataLoader(indexed("file://a b%20"), 8, "piles", **workers)
    monkeypatch.chdir("/")
    loader.load_state_dict(state)
    assert listed(loader) == expected[2:]


def test_partitions_take_equal_steps_and_share_one_state(hundred, tmp_path):
    urls = stage_nodes(hundred, tmp_path)

    def loaders(**options):
        return [
            DataLoader(indexed(url), 11, True, seed=0, rank=rank, world_size=3, **options)
            for rank, url in enumerate(urls)
        ]

    seen = list(map(listed, loaders()))
    assert [list(map(len, batches)) for batches in seen] == [[11, 11, 11, 1]] * 3
    large, small = set(flat(seen[0] + seen[1])), set(flat(seen[2]))
    assert (len(large), len(small), large | small) == (66, 34, set(range(100)))

    first = loaders()
    for loader in first:
        list(itertools.islice(loader, 2))
    assert first[0].state_dict() == first[2].state_dict()
    assert first[0]._schedule.describe() == first[2]._schedule.describe()
    for loader, batches in zip(loaders(), seen, strict=True):
        loader.load_state_dict(first[0].state_dict())
        assert listed(loader) == batches[2:]
    with pytest.raises(ValueError, match="saved in mid-epoch"):
        DataLoader(indexed(hundred), 11, True).load_state_dict(first[0].state_dict())
    in_runs = first[0].state_dict()
    del in_runs["settings"]["dealt"]
    with pytest.raises(ValueError, match="saved in mid-epoch"):
        loaders()[0].load_state_dict(in_runs)
    regrouped = flat(flat(map(listed, loaders(balance="regroup"))))
    assert sorted(regrouped) == sorted(flat(flat(seen)))


def test_a_partition_refuses_whatever_would_make_steps_unequal(hundred, tmp_path):
    own = phdfs.Dataset(stage_nodes(hundred, tmp_path)[2])
    assert own.staged_partition == phdfs.Partition(rank_nodes=GROUPS, node=1, total=100)
    for ranks in (dict(), dict(rank=0, world_size=3), dict(rank=2, world_size=4)):
        with pytest.raises(ValueError, match=r"node 1, for ranks \[2\] of 3"):
            list(DataLoader(own, 4, **ranks))
    with pytest.raises(ValueError, match="other nodes cannot count"):
        list(DataLoader(torch.utils.data.Subset(own, [1, 2]), rank=2, world_size=3))

    scheduler = phdfs.PartitionedDataset(own, GROUPS)
    assert index_of(own[scheduler.getitem(2, 0)[0]]) == min(map(index_of, own))
    with pytest.raises(ValueError, match="not on node 1"):
        scheduler.rand(0)
    with pytest.raises(ValueError, match="groups="):
        phdfs.PartitionedDataset(own, [0, 1])


def test_image_folder_has_a_share_of_each_class_on_every_node(tmp_path):
    for number in range(9):
        folder = tmp_path / f"tree/train/{'abc'[number // 3]}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), number).save(folder / f"{number}.png")
    (tmp_path / "tree/train/notes.txt").write_text("not an image")
    subprocess.run(["phdfs", "pack", tmp_path / "tree", tmp_path / "packed"], check=True)
    assert ImageFolder(f"file://{tmp_path}/packed/train").targets == [0, 0, 0, 1, 1, 1, 2, 2, 2]

    subprocess.run(["phdfs", "put", tmp_path / "tree", "/staged-images"], check=True)
    targets = []
    for rank, url in enumerate(stage_nodes("/staged-images/train", tmp_path)):
        images = ImageFolder(url, transform=lambda image: image.getpixel((0, 0))[0])
        assert images.classes == ["a", "b", "c"]
        ((pixels, classes),) = DataLoader(images, 9, rank=rank, world_size=3)
        assert (pixels // 3).tolist() == classes.tolist()
        targets.append(classes.tolist())
    assert sorted(targets[0] + targets[1]) == [0, 0, 1, 1, 2, 2]
    assert targets[2] == [0, 1, 2]
    del images.samples[0]
    with pytest.raises(ValueError, match="other nodes cannot count"):
        list(DataLoader(images, 9, rank=2, world_size=3))


FILL_IN_A_FORKED_CHILD = """
import json, os, sys, phdfs
dataset = phdfs.Dataset(sys.argv[1])
if os.fork() == 0:
    dataset.read_many(dataset.keys)
    os._exit(0)
os.wait()
dataset.read_many(dataset.keys)
print(json.dumps(phdfs.stats()))
"""


def test_a_forked_worker_fills_the_node_cache_for_its_parent(hundred, tmp_path):
    env = os.environ | {"PHDFS_NODE_CACHE_DIR": str(tmp_path), "PHDFS_NODE_CACHE_SIZE": "1 MiB"}
    command = [sys.executable, "-c", FILL_IN_A_FORKED_CHILD, hundred]
    stats = json.loads(subprocess.check_output(command, env=env))
    assert (stats["fetched_bytes"], stats["node_cache_bytes"]) == (0, sum(range(100, 200)))


def test_a_copy_that_lacks_files_warns(tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/file").write_text("here")
    (tmp_path / "tree/link").symlink_to("nowhere")
    assert subprocess.run(["phdfs", "pack", tmp_path / "tree", tmp_path / "packed"]).returncode
    with pytest.warns(match="could not be packed: 1"):
        assert list(phdfs.Dataset(f"file://{tmp_path}/packed").keys) == ["file"]
