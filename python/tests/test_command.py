"""The `phdfs` command that the package brings."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli

import phdfs

COMMAND = [sys.executable, "-m", "phdfs"]


def run(*arguments, **options):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **options)


def test_it_stores_and_reads_an_epoch(tmp_path, new_path):
    (tmp_path / "größe 1").write_text("one")
    assert run("put", tmp_path, new_path).returncode == 0
    assert run("cat", f"{new_path}/größe 1").stdout == "one"
    assert json.loads(run("epoch", new_path, "--json").stdout)["files"] == 1
    missing = run("cat", f"{new_path}/none")
    assert missing.returncode == 1
    assert "does not exist" in missing.stderr
    assert run("no-such-command").returncode == 2


def test_it_has_the_commands_of_the_binary():
    def names(text):
        return re.findall(r"^  ([a-z]+)  ", text, re.MULTILINE)

    assert names(run("--help").stdout) == names(cli("--help").stdout)
    assert "doctor" in names(run("--help").stdout)
    assert run("put", "--help").stdout == cli("put", "--help").stdout
    assert run("--version").stdout == f"phdfs {phdfs.__version__}\n"


@pytest.mark.parametrize(
    "line",
    [
        "demo",
        "dev --dir cluster --datanodes 2",
        "init --dir prod --namenodes a --datanodes b",
        "namenode --config config.toml",
        "datanode --config config.toml",
        "admin restore saved --namenode-config config.toml",
        "admin backup saved --namenode-config config.toml",
    ],
)
def test_a_server_command_says_how_to_get_the_full_binary(line, tmp_path):
    refused = run(*line.split(), cwd=tmp_path)
    assert refused.returncode == 1
    assert "cargo install" in refused.stderr
    assert not list(tmp_path.iterdir())


def test_it_needs_no_rocksdb():
    assert b"rocksdb" not in Path(phdfs._native.__file__).read_bytes()


def test_ctrl_c_ends_a_command_that_waits(store):
    path = store({"large": bytes(4 << 20)})
    with subprocess.Popen([*COMMAND, "cat", f"{path}/large"], stdout=subprocess.PIPE) as cat:
        cat.stdout.read(1)
        cat.send_signal(signal.SIGINT)
        assert cat.wait(60) == -signal.SIGINT
