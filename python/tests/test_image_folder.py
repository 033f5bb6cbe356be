import copy
import io
import os
import pickle
import subprocess
import sys
import traceback

import numpy
import pytest
import torch
import torchvision
from PIL import Image

import phdfs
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


def test_a_subclass_can_load_a_path_of_samples_with_no_second_fetch(tree, fetched):
    def numbered(base, root):
        class Numbered(base):
            def __getitem__(self, index):
                path, target = self.samples[index]
                return self.transform(self.loader(path)), target, index

        return Numbered(root, torchvision.transforms.ToTensor(), allow_empty=True)

    ours = numbered(ImageFolder, "/images/train")
    before = fetched()
    batches = list(DataLoader(ours, 3))
    assert fetched() - before == sum(ours.sizes)
    expected = torch.utils.data.DataLoader(numbered(torchvision.datasets.ImageFolder, tree), 3)
    torch.testing.assert_close(batches, list(expected), rtol=0, atol=0)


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


PETS = [f"{kind}/{number}.png" for kind in ("cat", "dog", "eel") for number in range(3)]


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    """A local folder and its stored copy. Each image's pixel is its number."""
    root = tmp_path_factory.mktemp("pets")
    for number, name in enumerate(PETS):
        (root / name).parent.mkdir(exist_ok=True)
        Image.new("L", (1, 1), number).save(root / name)
    subprocess.run(["phdfs", "put", root, "/pets/train"], check=True)
    return root, "/pets/train"


def pixel(image):
    return image.getpixel((0, 0))[0]


def as_it_is(base):
    return base


def with_own_classes(base):
    class Chosen(base):
        def find_classes(self, directory):
            classes = super().find_classes(directory)[0][:0:-1]
            return classes, {name: 10 * index for index, name in enumerate(classes)}

    return Chosen


def with_own_samples(base):
    class Thinned(base):
        @staticmethod
        def make_dataset(directory, class_to_idx, **options):
            extra = os.path.join(directory, "cat", "1.png"), 7
            return [*base.make_dataset(directory, class_to_idx, **options)[::-2], extra]

    return Thinned


def relabel(images):
    images.samples[0] = images.samples[0][0], 2
    images.imgs[1] = images.imgs[8]


def assign_samples(images):
    kept = []
    images.samples = kept
    kept += [sample for sample in images.imgs if sample[1] != 1]


def reorder(images):
    images.samples.reverse()
    del images.samples[4]
    images.samples += images.samples[:2]


def change_the_others(images):
    images.targets[0] = 5
    images.imgs = images.imgs[:2]
    images.class_to_idx["cat"] = 9


def change_a_copy(images):
    other = copy.copy(images)
    other.samples, other.targets = other.samples[:1], [3]


@pytest.mark.parametrize(
    ("subclass", "change"),
    [
        (with_own_classes, len),
        (with_own_samples, len),
        *((as_it_is, one) for one in [relabel, assign_samples, reorder, change_the_others]),
        (as_it_is, change_a_copy),
    ],
)
def test_subclasses_and_edits_do_what_they_do_in_torchvision(pets, subclass, change):
    def run(base, root, loader):
        images = subclass(base)(root, pixel)
        assert len(list(loader(images, 4))) > 1
        change(images)
        # As a spawned worker gets it.
        copied = copy.deepcopy(images)
        batches = [torch.stack(batch).tolist() for batch in loader(copied, 4, num_workers=1)]
        lists = [
            [(os.path.relpath(path, root), target) for path, target in one]
            for one in (copied.samples, copied.imgs)
        ]
        return batches, list(images), images[-1], lists, copied.targets, copied.class_to_idx

    theirs = run(torchvision.datasets.ImageFolder, pets[0], torch.utils.data.DataLoader)
    assert run(ImageFolder, pets[1], DataLoader) == theirs
    assert run(ImageFolder, pets[1], torch.utils.data.DataLoader) == theirs


def test_edited_samples_are_prefetched_and_are_what_keys_orders_and_states_mean(pets):
    images = ImageFolder(pets[1], pixel)
    state = DataLoader(images).state_dict()
    images.samples.reverse()
    assert list(images.keys) == [f"train/{name}" for name in reversed(PETS)]
    with pytest.raises(ValueError, match="other data"):
        DataLoader(images).load_state_dict(state)
    del images.samples[:3]
    assert len(images.sizes) == 6
    before = phdfs.stats()["datanode_requests"]
    ((pixels, _),) = DataLoader(images, 9, "piles")
    assert sorted(pixels.tolist()) == list(range(6))
    assert phdfs.stats()["datanode_requests"] - before <= 2
    images.samples.append(("/pets/val/cat/0.png", 0))
    with pytest.raises(FileNotFoundError, match=r"/pets/val/cat/0\.png"):
        images[-1]


def test_a_state_of_another_version_does_not_undo_edits(store, fs):
    path = store({"cat/1.png": b"c", "dog/1.png": b"d"})
    state = DataLoader(ImageFolder(path)).state_dict()
    fs.pipe(f"{path}/cat/2.png", b"c")
    images = ImageFolder(path)
    images.samples[0] = images.samples[0][0], 1
    with pytest.raises(ValueError, match="changes to `samples`"):
        DataLoader(images).load_state_dict(state)
    assert [target for _, target in images.samples] == [1, 0, 1]


def test_no_object_is_kept_for_a_sample_until_a_list_is_asked_for(store):
    path = store({f"{number % 2}/{number}.png": b"" for number in range(3000)})
    ImageFolder(path)
    before = sys.getallocatedblocks()
    images = ImageFolder(path, loader=io.BytesIO.read)
    assert (len(images), images[2999]) == (3000, (b"", 1))
    assert sys.getallocatedblocks() - before < 500


@pytest.mark.parametrize(
    "options",
    [
        *({"exclude": pattern} for pattern in ["dog", "dog/", "/dog/*", "dog/**"]),
        {"include": ["cat/", "e*/**"]},
    ],
)
def test_a_folder_that_is_left_out_is_no_class(pets, options):
    images = ImageFolder(pets[1], **options)
    assert (images.classes, images.targets) == (["cat", "eel"], [0, 0, 0, 1, 1, 1])


def test_a_class_that_is_only_left_without_images_keeps_its_index(pets):
    with pytest.raises(FileNotFoundError, match="dog"):
        ImageFolder(pets[1], exclude="dog/*.png")
    images = ImageFolder(pets[1], keys=["train/eel/1.png", "train/eel/0.png"], allow_empty=True)
    assert images.samples == [(f"/pets/train/eel/{number}.png", 2) for number in range(2)]


def test_what_macos_leaves_behind_is_no_image_and_no_class(store):
    litter = ["cat/._1.png", "cat/.DS_Store", "__MACOSX/cat/._1.png", "cat/__MACOSX/2.png"]
    path = store(dict.fromkeys(["cat/1.png", *litter], b""))
    for images in (ImageFolder(path), ImageFolder(path, is_valid_file=bool)):
        assert (images.classes, images.samples) == (["cat"], [(f"{path}/cat/1.png", 0)])


@pytest.mark.parametrize("step", ["loader", "transform", "target_transform"])
def test_a_step_that_fails_in_a_worker_names_its_image(pets, step):
    images = ImageFolder(pets[1], **{step: lambda _: 1 / 0})
    with pytest.raises(ZeroDivisionError, match=r"train/cat/0\.png") as caught:
        list(DataLoader(images, num_workers=1))
    # A worker that is left to the cycle collector takes seconds to stop.
    traceback.clear_frames(caught.tb)
