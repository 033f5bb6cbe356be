import errno
import itertools
import pickle
import random
import subprocess

import fsspec
import pandas
import pyarrow.dataset
import pyarrow.parquet
import pytest
from fsspec.tests import abstract

from phdfs._paths import LocalFiles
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


def named(text):
    """Each file holds its name, or what follows `=`."""
    pairs = (entry.partition("=") for entry in text.split())
    return {name: (data or name).encode() for name, _, data in pairs}


def contents(fs, path):
    return {name.removeprefix(f"{path}/"): fs.cat(name) for name in fs.find(path)}


def below(path, names):
    return f"{path}/{names}" if isinstance(names, str) else [f"{path}/{name}" for name in names]


@pytest.mark.parametrize(
    ("before", "source", "target", "maxdepth", "after"),
    [
        ("a[1] a1", "a[1]", "d/", None, "d/a[1]=a[1] a1"),
        ("d/f d/s/x", "d/*/", "e/", None, "d/f e/s/x=d/s/x"),
        ("d/s/y e/y", "d/*", "e/", None, "e/s/y=d/s/y e/y"),
        ("d/x d/s/y e/x e/y", ["d"], "e/", None, "e/d/x=d/x e/d/s/y=d/s/y e/x e/y"),
        ("d/f d/s/y e/f", "d", "e", 1, "e/d/f=d/f d/s/y e/f"),
        ("d/f e/g", "d/", "e", None, "e/f=d/f e/g"),
        ("d/f", ["d"], ["new"], None, "new/f=d/f"),
        ("a b", "a", "b", None, "b=a"),
    ],
)
def test_a_move_touches_only_what_it_names(store, fs, before, source, target, maxdepth, after):
    path = store(named(before))
    fs.mv(below(path, source), below(path, target), recursive=True, maxdepth=maxdepth)
    assert contents(fs, path) == named(after)


def test_a_refused_move_changes_nothing(store, fs):
    files = named("a b d/x e/x")
    path = store(files)
    for source, target, error in [
        (["e/x", "d/x"], "e/", ValueError),
        (["a", "b"], ["a", "a"], ValueError),
        (["a", "b"], ["c"], ValueError),
        (["a", "typo"], ["b", "c"], FileNotFoundError),
        (["a", "typo"], "d/", FileNotFoundError),
        ("d", "a", FileExistsError),
        ("d", "d/new/d", ValueError),
    ]:
        with pytest.raises(error):
            fs.mv(below(path, source), below(path, target), recursive=True)
    assert contents(fs, path) == files
    assert not fs.exists(f"{path}/d/new")


def test_a_removal_touches_only_what_it_names(store, fs):
    path = store(named("a[1] a1 run[1]/x run1/x what? whats d/f d/s/x"))
    for name in ["a[1]", "run[1]", "what?", "d/*/"]:
        fs.rm(f"{path}/{name}", recursive=True)
    for remove in [fs.rm, fs.rm_file]:
        with pytest.raises(NotADirectoryError):
            remove(f"{path}/a1/")
    with pytest.raises(TypeError):
        fs.pipe(f"{path}/a1")
    assert contents(fs, path) == named("a1 run1/x whats d/f")


def test_a_transaction_outlives_a_write_that_was_cut_short(store, fs):
    path = store(named("a"))
    with fs.transaction:
        with pytest.raises(KeyError), fs.open(f"{path}/a", "wb") as file:
            file.write(b"half")
            raise KeyError
        fs.pipe(f"{path}/b", b"b")
    assert contents(fs, path) == named("a b")


BRACKETED = "take[1].wav take1.wav run[1]/a.txt run[1]/s/b.txt run1/a.txt"


@pytest.mark.parametrize("call", ["copy", "get", "put"])
@pytest.mark.parametrize(
    ("source", "target", "after"),
    [
        ("take[1].wav", "out/copy", "copy=take[1].wav"),
        ("take[1].wav", "out/", "take[1].wav"),
        (["take[1].wav"], "out/", "take[1].wav"),
        ("take[12].wav", "out/", "take1.wav"),
        ("run[1]", "out/", "run[1]/a.txt run[1]/s/b.txt"),
        ("run[1]/", "out/", "a.txt=run[1]/a.txt s/b.txt=run[1]/s/b.txt"),
        ("run[1]/*.txt", "out/", "a.txt=run[1]/a.txt"),
    ],
)
def test_a_name_that_exists_is_no_glob_in_a_copy(store, fs, tmp_path, call, source, target, after):
    path, local = store(named(BRACKETED)), fsspec.filesystem("file", auto_mkdir=True)
    local.pipe({f"{tmp_path}/{name}": data for name, data in named(BRACKETED).items()})
    target_fs, to = (LocalFiles(), tmp_path) if call == "get" else (fs, path)
    source = below(tmp_path if call == "put" else path, source)
    getattr(fs, call)(source, below(to, target), recursive=True)
    assert contents(target_fs, f"{to}/out") == named(after)


def test_a_name_that_exists_is_no_glob_in_a_search_or_a_move(store, fs):
    path = store(named(f"{BRACKETED} run1/*"))
    assert fs.glob(f"{path}/take[1].wav") == [f"{path}/take[1].wav"]
    assert fs.glob(f"{path}/run1/*") == below(path, ["run1/*", "run1/a.txt"])
    with fsspec.open_files([f"phdfs:/{path}/take[1].wav"]) as (file,):
        assert file.read() == b"take[1].wav"
    fs.mv(f"{path}/run[1]/*.txt", f"{path}/out/")
    assert contents(fs, f"{path}/out") == named("a.txt=run[1]/a.txt")


def test_a_copy_that_would_lose_a_file_is_refused(store, fs):
    path = store(named("a/x b/x"))
    for sources, error in [(["a/x", "b/x"], ValueError), (["a/x", "typo"], FileNotFoundError)]:
        with pytest.raises(error):
            fs.copy(below(path, sources), f"{path}/out/", recursive=True)
    assert contents(fs, path) == named("a/x b/x")


def test_a_url_or_a_staged_copy_is_no_local_folder(store, fs, tmp_path, monkeypatch):
    path = store(named("a"))
    monkeypatch.chdir(tmp_path)
    for call in [
        lambda: fs.get(path, "s3://bucket/copy", recursive=True),
        lambda: fs.get([f"{path}/a"], ["phdfs://other/a"]),
        lambda: fs.get_file(f"{path}/a", "s3://bucket/a"),
    ]:
        with pytest.raises(ValueError, match="it is a URL"):
            call()
    assert not list(tmp_path.iterdir())
    fs.get(f"{path}/a", f"file://{tmp_path}/a")
    assert (tmp_path / "a").read_bytes() == b"a"

    subprocess.run(["phdfs", "stage", path, tmp_path / "staged"], check=True)
    with pytest.raises(ValueError, match="it is a staged copy"):
        fs.put(f"file://{tmp_path}/staged", f"{path}/again", recursive=True)
    assert contents(fs, path) == named("a")


def test_what_does_not_exist_can_still_be_passed_over(store, fs):
    path = store(named("a"))
    assert list(fs.walk(f"{path}/none")) == fs.glob(f"{path}/none/*") == []
    assert fs.get_mapper(path).getitems(["a", "none"], on_error="omit") == {"a": b"a"}
    assert fs.cat(below(path, ["a", "none"]), on_error="omit") == {f"{path}/a": b"a"}


def test_a_replacement_with_the_same_size_and_checksum_is_noticed(store, fs):
    # Whatever ends in its own CRC32C has one and the same.
    first = store(named("a b"))
    sealed = [
        name.encode() + fs.info(f"{first}/{name}")["crc32c"].to_bytes(4, "little") for name in "ab"
    ]
    path = store({"chunk": sealed[0]}) + "/chunk"
    with fs.open(path, cache_type="none") as file:
        file.read(1)
        fs.pipe(path, sealed[1])
        assert fs.info(path)["crc32c"] == file.details["crc32c"]
        with pytest.raises(OSError, match="was replaced"):
            file.read()
