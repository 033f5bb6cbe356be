import errno
import itertools
import pickle
import random

import pandas
import pyarrow.dataset
import pyarrow.parquet
import pytest
from fsspec.tests import abstract

from phdfs.filesystem import FileSystem

_names = itertools.count()


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self):
        return FileSystem()

    @pytest.fixture
    def fs_path(self):
        return f"/abstract{next(_names)}"


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


def test_pandas_and_pyarrow_write_and_read(fs):
    frame = pandas.DataFrame({"n": range(1000), "part": [n % 3 for n in range(1000)]})
    frame.to_csv("phdfs://tables/frame.csv.gz", index=False)
    frame.to_parquet("phdfs://tables/frame.parquet")
    assert pandas.read_csv("phdfs://tables/frame.csv.gz").equals(frame)
    assert pandas.read_parquet("phdfs:///tables/frame.parquet").equals(frame)

    table = pyarrow.Table.from_pandas(frame)
    pyarrow.parquet.write_to_dataset(table, "/tables/parts", ["part"], filesystem=fs)
    parts = pyarrow.dataset.dataset("/tables/parts", filesystem=fs, partitioning="hive")
    found = parts.to_table(filter=pyarrow.dataset.field("part") == 1)
    assert found["n"].to_pylist() == list(range(1, 1000, 3))


def test_a_large_file_is_written_in_parts_and_read_by_ranges(fs):
    data = random.Random(0).randbytes(9 << 20)
    with fs.open("/large/file", "wb", block_size=1 << 20) as file:
        for start in range(0, len(data), 700_000):
            file.write(data[start : start + 700_000])
        assert not fs.exists("/large/file")
    with pickle.loads(pickle.dumps(fs)).open("/large/file", block_size=1000) as file:
        file.seek((4 << 20) - 5)
        assert file.read(10) == data[(4 << 20) - 5 :][:10]
        assert (fs.cat_file("/large/file", -7, -2), fs.cat("/large/file")) == (data[-7:-2], data)
        fs.pipe("/large/file", data[::-1])
        with pytest.raises(OSError, match="was replaced while it was being read"):
            file.read()


def test_a_write_cut_short_replaces_nothing(fs):
    fs.pipe("/kept/file", b"old")
    with pytest.raises(KeyError), fs.open("/kept/file", "wb") as file:
        file.write(b"half")
        raise KeyError
    with pytest.raises(KeyError), fs.transaction:
        fs.pipe("/kept/file", b"new")
        raise KeyError
    assert fs.cat(["/kept/file"]) == {"/kept/file": b"old"}


def test_moving_and_deleting_take_only_what_was_named(store, fs):
    path = store({"a/1": b"1", "a/b/2": b"2", "ab": b"3"})
    fs.mv(f"{path}/a", f"{path}/x/y", recursive=True)
    fs.mv(f"{path}/ab", "/elsewhere/ab")
    assert fs.find(path) == [f"{path}/x/y/1", f"{path}/x/y/b/2"]
    assert fs.cat("/elsewhere/ab") == b"3"
    with pytest.raises(IsADirectoryError):
        fs.rm(f"{path}/x")
    with pytest.raises(OSError, match="not empty") as refused:
        fs.rmdir(f"{path}/x")
    assert refused.value.errno == errno.ENOTEMPTY
    fs.rm(f"{path}/x/y", recursive=True, maxdepth=1)
    assert fs.find(path) == [f"{path}/x/y/b/2"]
    fs.rm(path, recursive=True)
    assert path not in fs.ls("/", detail=False)


def test_a_move_never_deletes_what_it_has_copied(store, fs):
    files = {"a/1": b"1", "b/1": b"2", "c": b"3"}
    path = store(files)

    def found():
        return {name.removeprefix(f"{path}/"): fs.cat(name) for name in fs.find(path)}

    fs.mv(f"{path}/c", f"phdfs:/{path}/c")
    fs.mv(f"{path}/a/1", f"{path}/a/")
    fs.mv(f"{path}/a/*", f"{path}/a")
    fs.mv(f"{path}/a", path, recursive=True)
    for source, target in [
        (f"{path}/a", f"{path}/a/inner/"),
        (f"{path}/*", f"{path}/b/"),
        ([f"{path}/a/1", f"{path}/b/1"], f"{path}/flat/"),
    ]:
        with pytest.raises(ValueError, match="part of the move"):
            fs.mv(source, target, recursive=True)
    with pytest.raises(IsADirectoryError):
        fs.mv(f"{path}/a", f"{path}/b")
    assert found() == files
    fs.mv(f"{path}/*", f"{path}/new/", recursive=True)
    assert found() == {f"new/{name}": data for name, data in files.items()}
    assert fs.ls(path, detail=False) == [f"{path}/new"]


def test_a_move_between_two_spellings_of_a_path_keeps_it(store, fs):
    files = {"d/x": b"X", "d/y": b"Y"}
    path = store(files)
    dirs = [f"{path}/d", f"{path}//d", f"{path}/./d", f"{path}/d/.", f"/.{path}/d", f"/{path}/d"]
    for one, other in itertools.product(dirs, repeat=2):
        fs.mv(f"{one}/x", f"{other}/x")
        fs.mv([f"{one}/x"], [f"{other}/x"])
        fs.mv(f"{one}/x", f"{other}/")
        fs.mv(f"{one}/*", other)
        assert fs.cat(f"{path}/*/*") == {f"{path}/{name}": files[name] for name in files}
    with pytest.raises(FileNotFoundError):
        fs.mv(f"{path}/d/z", f"{path}/d/")
