"""Windows over files of tokens. Slicing the arrays themselves is the oracle."""

import io

import numpy
import pytest
import torch
from support import cli

import phdfs
from phdfs.torch import DataLoader

TOKENS = numpy.random.default_rng(0).integers(0, 1 << 16, 5_000_000, "uint16")


def npy(array):
    numpy.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.fixture(scope="module")
def large(store):
    return store({"tokens.npy": npy(TOKENS)})


@pytest.mark.parametrize("stride", [None, 3, 11])
def test_windows_are_slices_of_each_file(store, stride):
    arrays = {"a.bin": TOKENS[:50], "b/c.NPY": TOKENS[50:86], "d.bin": TOKENS[:7]}
    files = {name: array.tobytes() for name, array in arrays.items()}
    path = store(files | {"b/c.NPY": npy(arrays["b/c.NPY"].reshape(4, 9)), "meta.json": b"{}" * 99})
    expected = [
        (f"{name}:{start}", array[start : start + 8].tolist())
        for name, array in arrays.items()
        for start in range(0, len(array) - 7, stride or 8)
    ]
    windows = phdfs.Windows(path, 8, numpy.uint16, stride)
    assert [(one["key"], one["data"].tolist()) for one in windows] == expected
    assert windows[expected[2][0]]["data"].flags.writeable and "a.bin:1" not in windows.keys


def test_one_file_of_any_name_is_read_after_its_header(store):
    path = store({"val.tok": b"head" + TOKENS[:8].tobytes()})
    for windows in (
        phdfs.Windows(f"{path}/val.tok", 4, torch.uint16, header_bytes=4),
        phdfs.Windows(path, 4, "uint16", header_bytes=4, include="*.tok"),
    ):
        assert [one["data"].tolist() for one in windows] == TOKENS[:8].reshape(2, 4).tolist()


def test_a_shuffled_epoch_fetches_little_more_than_it_uses(large, fetched):
    seen = {}
    for batch in DataLoader(phdfs.Windows(large, 2049, "uint16"), 100, True):
        assert batch["data"].dtype == torch.uint16
        seen |= dict(zip(batch["key"], batch["data"].numpy(), strict=True))
    starts = [int(key.partition(":")[2]) for key in seen]
    assert sorted(starts) == list(range(0, len(TOKENS) - 2048, 2049)) != starts
    for start, window in zip(starts, seen.values(), strict=True):
        assert (window == TOKENS[start : start + 2049]).all()
    assert fetched() < 1.01 * len(seen) * 2 * 2049


def test_a_staged_copy_and_a_spawned_worker_give_the_same_windows(large, tmp_path):
    assert cli("stage", large, tmp_path / "copy").returncode == 0
    staged = phdfs.Windows(f"file://{tmp_path}/copy", 1000, "uint16")
    loader = DataLoader(staged, 500, num_workers=1, multiprocessing_context="spawn")
    assert (torch.cat([batch["data"] for batch in loader]).numpy().ravel() == TOKENS).all()


def test_a_state_is_refused_for_windows_that_are_cut_otherwise(large):
    state = DataLoader(phdfs.Windows(large, 1000, "uint16")).state_dict()
    with pytest.raises(ValueError, match="other data"):
        DataLoader(phdfs.Windows(large, 999, "uint16", 1000)).load_state_dict(state)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.npy", npy(TOKENS[:20].astype("int32")), "its dtype is <i4, and not <u2"),
        ("a.npy", npy(TOKENS[:20])[:-2], "its size is not that in its header"),
        ("a.npy", npy(numpy.asfortranarray(TOKENS[:20].reshape(4, 5))), "Fortran order"),
        ("a.npy", b"x" * 200, "does not start as a .npy"),
        ("a.bin", b"x" * 21, "not a whole number"),
        ("a.bin", b"x" * 6, "no .bin or .npy file of 4 tokens"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_file_that_would_be_misread_is_refused(store, name, contents, message):
    with pytest.raises(ValueError, match=message):
        phdfs.Windows(store({name: contents}), 4, "uint16")


def test_an_open_file_fetches_scattered_reads_alone_and_a_run_ahead(fs, large, fetched):
    whole = npy(TOKENS)
    with fs.open(f"{large}/tokens.npy") as file:
        for start in range(9_000_000, 0, -900_000):
            file.seek(start)
            assert file.read(4096) == whole[start : start + 4096]
        assert fetched() == 10 * 4096
        requests = phdfs.stats()["datanode_requests"]
        file.seek(0)
        assert b"".join(iter(lambda: file.read(4096), b"")) == whole
        assert phdfs.stats()["datanode_requests"] - requests < 30
