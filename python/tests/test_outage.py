"""With a cluster of its own, whose namenode is killed."""

import contextlib
import copy
import os
import re
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest
import torch
from support import data_of, flat, index_of, key_of, listed

import phdfs
from phdfs.filesystem import FileSystem
from phdfs.torch import DataLoader, ImageFolder

READERS = ["admin", "user"]
COUNT = 12


@contextlib.contextmanager
def own_cluster(folder):
    command = ["phdfs", "dev", "--dir", folder, "--datanodes", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as dev:
        try:
            assert dev.stdout.readline(), "the cluster did not start"
            yield folder / "client.toml"
        finally:
            dev.send_signal(signal.SIGINT)


def impatient(config, manifests):
    """The same config, but one that soon gives up, and has a manifest cache of its own."""
    changed = config.with_name("impatient.toml")
    others = re.sub("(?m)^manifest_dir.*", "", config.read_text())
    changed.write_text(f'timeout = "2s"\nmanifest_dir = "{manifests}"\n{others}')
    return changed


def number_in(file):
    return file.read()[0]


def index_in_join(sample):
    return index_of({"key": sample["key"][-4:], "data": sample["again"]})


@pytest.fixture(scope="module")
def outage(tmp_path_factory):
    """Datasets that have been through an epoch, after which the namenode has died."""
    folder = tmp_path_factory.mktemp("outage")
    with own_cluster(folder / "dev") as admin:
        FileSystem(admin).pipe({f"/ds/{n % 2}/{key_of(n)}": data_of(n) for n in range(COUNT)})
        for command in ["admin user add alice", "access allow /ds alice"]:
            subprocess.run(["phdfs", "--config", admin, *command.split()], cwd=folder, check=True)
        datasets, manifests = {}, folder / "manifests"
        for reader, config in zip(READERS, [admin, folder / "alice/client.toml"], strict=True):
            config = impatient(config, manifests)
            images = ImageFolder("/ds", loader=number_in, is_valid_file=bool, config=config)
            both = dict.fromkeys(["data", "again"], phdfs.Dataset("/ds/1", config=config))
            datasets[reader] = images, phdfs.Join(both, transform=index_in_join)
            assert len(list(DataLoader(images, 4, num_workers=1))) == 3
        os.kill(int((folder / "dev/namenode-1/pid").read_text()), signal.SIGKILL)
        hasty = config.with_name("hasty.toml")
        hasty.write_text(config.read_text().replace('"2s"', '"50ms"'))
        yield SimpleNamespace(datasets=datasets, manifests=manifests, fs=FileSystem(hasty))


class Numbers(torch.utils.data.ConcatDataset):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample[0] if isinstance(sample, tuple) else sample


EPOCH = [*range(0, COUNT, 2), *range(1, COUNT, 2), *range(1, COUNT, 2)]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_new_workers_of_admins_and_users_need_no_namenode(outage, method):
    shutil.rmtree(outage.manifests, ignore_errors=True)
    datasets = Numbers(flat(outage.datasets[reader] for reader in READERS))
    loader = DataLoader(datasets, 4, num_workers=1, multiprocessing_context=method)
    assert flat(listed(loader)) == EPOCH * len(READERS)


def test_torchs_own_workers_and_copies_need_none_either(outage):
    datasets = Numbers(map(copy.deepcopy, outage.datasets["user"]))
    assert flat(listed(torch.utils.data.DataLoader(datasets, 4, num_workers=1))) == EPOCH


def test_fsspec_never_takes_an_outage_for_an_absence(outage, tmp_path):
    fs, paths = outage.fs, ["/ds/0/0000", "/ds/1/0001"]
    for call in [
        lambda: list(fs.walk("/ds")),
        lambda: fs.find("/ds"),
        lambda: fs.find("/ds", maxdepth=1),
        lambda: fs.glob("/ds/*"),
        lambda: fs.du("/ds"),
        lambda: fs.exists("/ds"),
        lambda: fs.isdir("/ds"),
        lambda: fs.isfile("/ds"),
        lambda: fs.cat(paths, on_error="omit"),
        lambda: fs.get_mapper("/ds").getitems(["0/0000", "1/0001"], on_error="omit"),
        lambda: fs.get("/ds", str(tmp_path), recursive=True),
    ]:
        with pytest.raises(ConnectionError):
            call()


def test_a_walk_that_loses_the_namenode_halfway_raises(tmp_path):
    with own_cluster(tmp_path / "dev") as config:
        fs = FileSystem(impatient(config, tmp_path / "manifests"))
        fs.pipe({"/ds/a/1": b"", "/ds/b/1": b""})
        walk = fs.walk("/ds")
        assert next(walk) == ("/ds", ["a", "b"], [])
        os.kill(int((tmp_path / "dev/namenode-1/pid").read_text()), signal.SIGKILL)
        with pytest.raises(ConnectionError):
            list(walk)
