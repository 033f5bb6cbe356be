"""`phdfs.Writer`, and the functions that sync, compare and go back."""

import json
import multiprocessing
import subprocess

import numpy
import pytest

import phdfs


def write_rank(path, rank):
    with phdfs.Writer(path) as writer:
        for number in range(1500):
            writer.write(f"all/{number % 3}/{rank}-{number}", numpy.full(4, rank, "int32"))


def blocks(path):
    command = ["phdfs", "dataset", "info", path, "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["blocks"]


def test_each_ranks_files_appear_in_one_version(new_path):
    with multiprocessing.get_context("fork").Pool(4) as ranks:
        ranks.starmap(write_rank, [(new_path, rank) for rank in range(4)])
    assert [entry.version for entry in phdfs.log(new_path)] == [4, 3, 2, 1]
    assert [len(phdfs.Dataset(new_path, version=v)) for v in (1, 3, 4)] == [1500, 4500, 6000]
    assert phdfs.Dataset(new_path)["all/2/3-5"]["data"] == numpy.full(4, 3, "int32").tobytes()


def test_a_writer_that_fails_shows_nothing(fs, new_path):
    with pytest.raises(ZeroDivisionError), phdfs.Writer(new_path) as writer:
        writer.write("large", bytes(2 << 20))
        with pytest.raises(ValueError, match="is incomplete"):
            phdfs.Dataset(new_path)
        1 / 0  # noqa: B018
    assert not fs.exists(new_path)

    fs.pipe({f"{new_path}/a": b"old", f"{new_path}/d/x": b""})
    for name, error in [("a", FileExistsError), ("d", IsADirectoryError), ("../b", ValueError)]:
        with pytest.raises(error), phdfs.Writer(new_path) as writer:
            writer.write("fine", "text")
            writer.write(name, b"new")
        with pytest.raises(ValueError, match="closed"):
            writer.write("late", b"")
    assert fs.find(new_path) == [f"{new_path}/a", f"{new_path}/d/x"]
    with phdfs.Writer(new_path, overwrite=True) as writer:
        writer.write("a", "né")
        with pytest.raises(TypeError, match="array of numbers"):
            writer.write("objects", numpy.array([{}]))
    assert fs.cat(f"{new_path}/a") == "né".encode()


def test_sync_diff_snapshots_and_going_back(tmp_path, new_path):
    for name in "a.x", "b.x", "c.log":
        (tmp_path / name).write_text(name)
    assert phdfs.sync(tmp_path, new_path, exclude="*.log", fields={"x": "{}.x"})["files"] == 2
    assert phdfs.snapshots(new_path) == {}
    version = phdfs.create_snapshot(new_path, "v1")
    (tmp_path / "a.x").unlink()
    assert phdfs.diff(new_path, tmp_path) == [("a.x", "removed"), ("c.log", "added")]
    assert phdfs.sync(tmp_path, new_path, delete=True)["deleted"] == 1
    assert phdfs.undelete(new_path)["files"] == 1
    assert phdfs.restore(f"{new_path}@v1")["deleted"] == 1
    assert (phdfs.diff(f"{new_path}@v1", new_path), phdfs.snapshots(new_path)) == (
        [],
        {"v1": version},
    )
    phdfs.delete_snapshot(new_path, "v1")
    phdfs.copy(new_path, f"{new_path}-some", keys=["b"])
    assert list(phdfs.Dataset(f"{new_path}-some")) == [{"key": "b", "x": b"b.x"}]


def test_fsspec_copies_many_files_into_one_block_or_none(fs, numbered, new_path):
    path = numbered(30)
    fs.cp(path, new_path, recursive=True)
    fs.cp(f"{path}/", f"{new_path}/again", recursive=True)
    fs.cp(f"{new_path}/again", f"{new_path}/third", recursive=True)
    assert (len(fs.find(new_path)), blocks(new_path)) == (90, 2)


def test_the_version_is_the_commands():
    said = subprocess.run(["phdfs", "--version"], check=True, capture_output=True, text=True)
    assert said.stdout.split() == ["phdfs", phdfs.__version__]
