import pickle
import random
import subprocess
import sys
import traceback

import pytest
import torch
from support import data_of, flat, index_of, indexed, key_of, listed
from torch.utils.data import DataLoader

import phdfs

PAIRS = {"image": ["i/{}.jpg", "i/{}.png"], "label": "l/{}.txt"}


def test_the_package_imports_without_torch_numpy_or_fsspec(hundred):
    script = f"""
import sys
sys.modules.update(torch=None, numpy=None, fsspec=None)
import phdfs
print(phdfs.Dataset({hundred!r})[3]["key"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0003\n"


def test_indices_follow_bytewise_key_order(store):
    names = ["é", "a/b", "a.b", "Z", "a0", "10", "9"]
    dataset = phdfs.Dataset(store({name: name.encode() for name in names} | {"none": b""}))
    assert list(dataset.keys) == ["10", "9", "Z", "a.b", "a/b", "a0", "none", "é"]
    assert dataset[4] == {"key": "a/b", "data": b"a/b"}
    assert dataset[-2] == {"key": "none", "data": b""}
    assert list(dataset.sizes) == [2, 1, 1, 3, 3, 2, 0, 2]
    assert (dataset.keys[1:3], dataset.keys.index("a0"), "b" in dataset.keys) == (["9", "Z"], 5, 0)
    assert (dataset.read("Z"), dataset.read_many(["é", "9"])) == (b"Z", ["é".encode(), b"9"])
    with pytest.raises(IndexError, match="no sample 8 among 8"):
        dataset[8]
    with pytest.raises(FileNotFoundError, match="/nothing"):
        dataset.read("nothing")


def test_a_directory_a_snapshot_keys_and_globs_choose_samples(store, fs):
    path = store({name: b"old" for name in ["a/1.jpg", "a/2.txt", "a/raw/3.jpg", "b/4.jpg"]})
    subprocess.run(["phdfs", "snapshot", "create", path, "v1"], check=True)
    fs.pipe({f"{path}/a/1.jpg": b"new", f"{path}/a/5.jpg": b"new"})

    def keys(path, **options):
        return list(phdfs.Dataset(path, **options).keys)

    assert keys(f"{path}@v1/a") == ["a/1.jpg", "a/2.txt", "a/raw/3.jpg"]
    assert phdfs.Dataset(f"{path}@v1")[0]["data"] == b"old"
    assert keys(f"phdfs:/{path}/a", include="*.jpg", exclude=["raw/"]) == ["a/1.jpg", "a/5.jpg"]
    assert keys(path, keys=["b/4.jpg", "a/1.jpg"]) == ["b/4.jpg", "a/1.jpg"]
    assert keys(path, keys=[]) == []
    with pytest.raises(FileNotFoundError, match=r"no sample with the key \"1\.jpg\""):
        keys(f"{path}/a", keys=["1.jpg"])


def test_fields_make_samples_and_a_missing_one_is_named_or_counted(store):
    path = store(
        {"i/a.jpg": b"A", "l/a.txt": b"a", "i/b.png": b"B", "i/c.png": b"C", "l/c.txt": b"c"}
    )
    with pytest.raises(ValueError, match='sample "b" has no file for its field "label"'):
        phdfs.Dataset(path, fields=PAIRS)
    complete = phdfs.Dataset(path, fields=PAIRS, drop_incomplete=True)
    assert (len(complete), complete.dropped_samples) == (2, 1)
    assert complete[1] == {"key": "c", "image": b"C", "label": b"c"}
    optional = phdfs.Dataset(path, fields=["image=i/{}.png|i/{}.jpg", "label?=l/{}.txt"])
    assert optional[1] == {"key": "b", "image": b"B", "label": None}


def test_select_picks_frames_before_they_are_fetched(store, fetched):
    path = store({f"v/{n}.{kind}": b"%03d" % n for n in range(300) for kind in ("jpg", "png")})
    fields = {"frames": "{}/*.jpg", "masks": "{}/*.png"}

    def select(key, names, rng):
        assert (key, names[10][:5]) == ("v", "v/10.")
        return rng.sample(names, 16)

    sample = phdfs.Dataset(path, fields=fields, select=select)[0]
    assert len(set(sample["frames"])) == 16
    assert sample["frames"] == sample["masks"]
    assert fetched() == 2 * 16 * 3
    with pytest.raises(ValueError, match='"other": it is not among the frames of "v"'):
        phdfs.Dataset(path, fields=fields, select=lambda *_: ["other"])[0]


def test_views_are_read_only_and_outlive_their_dataset(hundred):
    view = phdfs.Dataset(hundred, views=True)[7]["data"]
    assert isinstance(view, memoryview)
    assert view.readonly
    assert view == data_of(7)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_stock_loader_works_with_any_sampler(hundred, workers):
    order = random.Random(0).choices(range(100), k=60)
    loader = DataLoader(indexed(hundred), 8, sampler=torch.tensor(order), num_workers=workers)
    assert flat(listed(loader)) == order


class Doubled(phdfs.Dataset):
    def __getitem__(self, index):
        return 2 * index_of(super().__getitem__(index))


class Repeated(phdfs.Dataset):
    def __len__(self):
        return 2 * super().__len__()

    def __getitem__(self, index):
        return index_of(super().__getitem__(index // 2))


class ByPath(phdfs.Dataset):
    def __getitem__(self, index):
        return self.read(self.keys[index])[0]


@pytest.mark.parametrize("loader", [DataLoader, phdfs.torch.DataLoader])
def test_a_subclass_is_honoured_and_still_fetches_by_the_batch(hundred, loader):
    before = phdfs.stats()["datanode_requests"]
    assert flat(listed(loader(Doubled(hundred), 50))) == list(range(0, 200, 2))
    assert flat(listed(loader(ByPath(hundred), 50))) == list(range(100))
    assert phdfs.stats()["datanode_requests"] - before <= 8
    assert flat(listed(loader(Repeated(hundred), 50))) == [index // 2 for index in range(200)]


def test_a_pickle_reads_the_version_that_was_opened(numbered, fs):
    path = numbered(3)
    pickled = pickle.dumps(indexed(path, keys=[key_of(2), key_of(0)]))
    fs.rm(f"{path}/{key_of(2)}")
    assert list(pickle.loads(pickled)) == [2, 0]


def test_a_missing_config_is_named(monkeypatch):
    monkeypatch.delenv("PHDFS_CONFIG")
    with pytest.raises(ValueError, match="PHDFS_CONFIG"):
        phdfs.Dataset("/ds")


def test_usual_slips_are_named(hundred, tmp_path):
    with pytest.raises(FileNotFoundError, match="looked for in the cluster"):
        phdfs.Dataset(tmp_path)
    with pytest.raises(TypeError, match="`version` must be a whole number"):
        phdfs.Dataset(hundred, version="v1")
    with pytest.raises(ValueError, match="invalid version -1"):
        phdfs.Dataset(hundred, version=-1)
    with pytest.raises(ValueError, match="match none of the files"):
        phdfs.Dataset(hundred, fields={"image": "{}.typo"})
    with pytest.raises(TypeError, match="named sources"):
        phdfs.Join([phdfs.Dataset(hundred)])


def test_an_extension_matches_in_any_case(store):
    path = store({"a.jpg": b"a", "b.JPG": b"b", "b.Txt": b"label"})
    dataset = phdfs.Dataset(path, fields={"image": "{}.jpg", "label?": "{}.txt"})
    assert list(dataset.keys) == ["a", "b"]
    assert dataset[1] == {"key": "b", "image": b"b", "label": b"label"}


def test_remembered_fields_that_match_nothing_are_named(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").touch()
    subprocess.run(["phdfs", "put", tmp_path, "/unmatched", "--field", "image={}.jpg"], check=True)
    for path in ["/unmatched", "/unmatched/notes"]:
        with pytest.raises(ValueError, match=r"image=\{\}\.jpg: they match none"):
            phdfs.Dataset(path)
    assert subprocess.run(["phdfs", "epoch", "/unmatched"]).returncode == 1
    assert len(phdfs.Dataset("/unmatched", fields={})) == 1


def inverse(sample):
    return 1 / int(sample.pop("data"))


@pytest.mark.parametrize("loader", [DataLoader, phdfs.torch.DataLoader])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_failing_transform_or_select_names_its_sample(store, loader, workers):
    path = store({"one/1": b"1", "zero/1": b"0"})
    with pytest.raises(ZeroDivisionError, match=f"sample 'zero/1' of Dataset\\('{path}'") as one:
        list(loader(phdfs.Dataset(path, transform=inverse), 2, num_workers=workers))
    clips = phdfs.Dataset(path, fields="frames={}/*", select=lambda _, names, rng: [names[1]])
    with pytest.raises(IndexError, match="sample 'one'") as other:
        list(loader(clips, 2, num_workers=workers))
    # Workers that are left to the cycle collector take seconds to stop.
    for caught in (one, other):
        traceback.clear_frames(caught.tb)


@pytest.mark.parametrize("loader", [DataLoader, phdfs.torch.DataLoader])
def test_a_failing_subclass_names_its_sample(store, loader):
    with pytest.raises(ValueError, match="sample 'no number'"):
        list(loader(Doubled(store({"no number": b""})), 2))


def test_unshuffled_consumers_repeat_nothing(hundred):
    dataset = phdfs.Dataset(hundred)
    ranks = [dataset.consumers("data", batch_size=8, rank=at, world_size=3)[0] for at in range(3)]
    assert sorted(map(index_of, flat(flat(ranks)))) == list(range(100))


def test_a_huge_timeout_is_as_good_as_none(hundred):
    dataset = phdfs.Dataset(hundred)
    for timeout in [1e9, sys.maxsize, 1e19]:
        (batches,) = dataset.consumers("data", batch_size=100, timeout=timeout)
        assert len(next(batches)) == 100
    with pytest.raises(ValueError, match="invalid timeout"):
        dataset.consumers("data", timeout=1e300)


def test_a_huge_argument_is_refused_and_not_repeated(hundred, fs):
    huge, dataset = "k/" * 100_000_000, phdfs.Dataset(hundred)
    for call in [
        phdfs.Dataset,
        *(
            lambda text, name=name: phdfs.Dataset(hundred, **{name: text})
            for name in ["keys", "fields", "include", "exclude", "version"]
        ),
        dataset.read,
        dataset.keys.index,
        dataset.consumers,
        fs.cat,
        fs.glob,
        fs.open,
        fs.exists,
    ]:
        with pytest.raises((ValueError, TypeError)) as refused:
            call(huge)
        assert "k/k/" in str(refused.value)
        assert len(str(refused.value)) < 1000
