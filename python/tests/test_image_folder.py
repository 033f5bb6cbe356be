import io
import pickle
import subprocess

import numpy
import pytest
import torch
import torchvision
from PIL import Image

from phdfs.torch import DataLoader, ImageFolder

# Bytewise order of whole paths would put all of these differently.
NAMES = ["a/z.png", "a/b/1.JPG", "a/b-c/1.bmp", "a/b/c/1.webp", "a-b/1.png", "B/10.png", "B/9.png"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root, noise = tmp_path_factory.mktemp("images"), numpy.random.default_rng(0)
    for name, mode in zip(NAMES, ["L", "RGB", "RGB", "RGB", "RGBA", "P", "RGB"], strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = noise.integers(256, size=(6, 6, 3), dtype="uint8")
        Image.fromarray(pixels).convert(mode).save(root / name)
    (root / "empty").mkdir()
    (root / "a/notes.txt").write_text("not an image")
    (root / "top.png").write_text("in no class")
    subprocess.run(["phdfs", "put", root, "/images/train"], check=True)
    return root


def test_classes_indices_and_tensors_are_those_of_torchvision(tree):
    options = dict(transform=torchvision.transforms.ToTensor(), allow_empty=True)
    theirs = torchvision.datasets.ImageFolder(tree, **options)
    ours = pickle.loads(pickle.dumps(ImageFolder("/images/train/", **options)))
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    assert ours.targets == theirs.targets
    assert ours.imgs == [(p.replace(str(tree), "/images/train"), c) for p, c in theirs.imgs]
    batches = list(DataLoader(ours, 3, num_workers=2))
    torch.testing.assert_close(
        batches, list(torch.utils.data.DataLoader(theirs, 3)), rtol=0, atol=0
    )


def test_an_empty_class_and_a_broken_image_are_named(tree, store):
    with pytest.raises(FileNotFoundError, match="empty"):
        ImageFolder("/images/train")
    with pytest.raises(OSError, match=r"cat/1\.png"):
        ImageFolder(store({"cat/1.png": b"broken"}))[0]


def test_a_loaded_state_brings_back_the_classes_of_its_version(store, fs):
    path = store({"cat/1.png": b"c", "dog/1.png": b"d"})
    state = DataLoader(ImageFolder(path)).state_dict()
    fs.pipe(f"{path}/ant/1.png", b"a")
    dataset = ImageFolder(path, loader=io.BytesIO.read)
    assert dataset.targets == [0, 1, 2]
    DataLoader(dataset).load_state_dict(state)
    assert (dataset.classes, dataset.targets) == (["cat", "dog"], [0, 1])
    assert list(dataset) == [(b"c", 0), (b"d", 1)]
