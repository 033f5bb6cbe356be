import itertools
import os
import signal
import subprocess

import pytest
from support import data_of, key_of

import phdfs
from phdfs.filesystem import FileSystem

_names = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def cluster(tmp_path_factory):
    """The directory of a running `phdfs dev`."""
    folder = tmp_path_factory.mktemp("cluster") / "dev"
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    command = ["phdfs", "dev", "--dir", folder, "--datanodes", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as dev:
        try:
            assert dev.stdout.readline(), "the cluster did not start"
            os.environ["PHDFS_CONFIG"] = str(folder / "client.toml")
            yield folder
        finally:
            dev.send_signal(signal.SIGINT)


@pytest.fixture(scope="session")
def fs(cluster):
    return FileSystem()


@pytest.fixture(scope="session")
def store(fs):
    """Stores files in a new dataset, and gives its path."""

    def store(files):
        path = f"/ds{next(_names)}"
        fs.pipe({f"{path}/{name}": data for name, data in files.items()})
        return path

    return store


@pytest.fixture
def new_path():
    """The path of a dataset that does not exist yet."""
    return f"/ds{next(_names)}"


@pytest.fixture(scope="session")
def numbered(store):
    """Stores a new dataset of `count` samples whose keys and contents tell their indices."""
    return lambda count: store({key_of(index): data_of(index) for index in range(count)})


@pytest.fixture(scope="session")
def hundred(numbered):
    return numbered(100)


@pytest.fixture
def fetched():
    """Gives the bytes that this process has fetched since the test began."""
    before = phdfs.stats()["fetched_bytes"]
    return lambda: phdfs.stats()["fetched_bytes"] - before
