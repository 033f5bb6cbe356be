"""When what was written to an fsspec file replaces the stored one."""

import contextlib
import gc
import gzip
import io
import subprocess
import sys

import fsspec
import pandas
import pytest

WAYS = {
    "fsspec.open": lambda fs, path, mode, how: fsspec.open(f"phdfs:/{path}", mode, compression=how),
    "fs.open": lambda fs, path, mode, how: fs.open(path, mode, compression=how),
}
KINDS = [("wb", None), ("wt", None), ("wb", "gzip"), ("wt", "gzip"), ("wt", "xz"), ("wb", "zip")]


def write(file, text):
    file.write(text if isinstance(file, io.TextIOBase) else text.encode())


@pytest.fixture
def path(store):
    return store({"file": b"old"}) + "/file"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("mode", "compression"), KINDS)
def test_only_a_block_that_ends_well_replaces_the_file(fs, path, way, mode, compression):
    with pytest.raises(KeyError), WAYS[way](fs, path, mode, compression) as file:
        write(file, "half")
        raise KeyError
    del file
    assert fs.cat(path) == b"old"
    with WAYS[way](fs, path, mode, compression) as file:
        write(file, "new")
    with fs.open(path, compression=compression) as stored:
        assert stored.read() == b"new"


def test_a_failure_inside_other_wrappers_keeps_the_old_file(fs, path):
    class Unprintable:
        def __str__(self):
            raise KeyError

    with pytest.raises(KeyError):
        pandas.DataFrame({"a": [1, Unprintable()]}).to_csv(f"phdfs:/{path}", chunksize=1)
    with pytest.raises(KeyError), fsspec.open_files([f"phdfs:/{path}"], "wt"):
        raise KeyError
    with pytest.raises(KeyError), contextlib.ExitStack() as stack:
        stack.enter_context(io.TextIOWrapper(fs.open(path, "wb"))).write("half")
        raise KeyError
    assert fs.cat(path) == b"old"


def test_a_file_that_is_finished_because_of_an_error_is_stored(fs, path):
    file = fs.open(path, "wt")
    try:
        raise KeyError
    except KeyError:
        file.write("caught")
        file.close()
    assert fs.cat(path) == b"caught"

    class Checkpoint(contextlib.AbstractContextManager):
        def __exit__(self, *_):
            with fsspec.open(f"phdfs:/{path}", "wt") as file:
                file.write("on the way out")

    with pytest.raises(KeyError), Checkpoint():
        raise KeyError
    assert fs.cat(path) == b"on the way out"


@pytest.mark.parametrize(("mode", "compression"), KINDS[:4])
def test_a_dropped_file_replaces_nothing_and_says_so(fs, path, mode, compression):
    with pytest.warns(RuntimeWarning, match="never closed.*has not replaced"):
        write(fs.open(path, mode, compression=compression), "half")
    assert fs.cat(path) == b"old"
    with pytest.warns(RuntimeWarning, match="never closed.*was stored"):
        write(fs.open(f"{path}2", mode, compression=compression), "new")
    assert (gzip.decompress if compression else bytes)(fs.cat(f"{path}2")) == b"new"


def test_a_dropped_wrapper_leaves_the_file_to_its_block(fs, path):
    with fs.open(path, "wb") as file:
        io.TextIOWrapper(file, write_through=True).write("new")
        gc.collect()
    assert fs.cat(path) == b"new"


def test_files_that_are_open_when_a_program_fails_are_not_stored(fs, path):
    script = f"""
import phdfs.filesystem
fs = phdfs.filesystem.FileSystem()
files = [fs.open("{path}", "wt"), fs.open("{path}2", "wb")]
files[0].write("half"), files[1].write(b"half")
raise KeyError
"""
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "KeyError" in failed.stderr
    assert fs.cat(f"{path}*") == {path: b"old"}
