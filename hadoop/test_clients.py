import random
import subprocess

import fsspec
import hdfs
import pytest

ODD_NAME = "a b+c%20d&e=f;g#h é猫"


def write_tree(root):
    noise = random.Random(0)
    for name, size in {ODD_NAME: 10, "empty": 0, "sub/dir/large": (5 << 20) + 1}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(noise.randbytes(size))
    return root


def assert_same_tree(a, b):
    subprocess.run(["diff", "-r", a, b], check=True)


def test_hadoop_fs(gateway, java, tmp_path):
    def fs(*arguments, status=0):
        """What the `hadoop` script runs for `hadoop fs`."""
        said = java("org.apache.hadoop.fs.FsShell", "-fs", gateway, *arguments)
        assert said.returncode == status, said.stderr
        return said.stderr if status else said.stdout

    source = write_tree(tmp_path / "source")
    fs("-mkdir", "-p", "/shell/in")
    fs("-put", source, "/shell/in")
    fs("-mv", "/shell/in/source", "/shell")
    subprocess.run(["phdfs", "get", "/shell/source", tmp_path / "native"], check=True)
    assert_same_tree(source, tmp_path / "native")
    fs("-get", "/shell/source", tmp_path / "back")
    assert_same_tree(source, tmp_path / "back")

    rows = [line.split(maxsplit=7) for line in fs("-ls", "-R", "/shell/source").splitlines()]
    assert (rows[0][0], rows[0][4], rows[0][7]) == ("-rw-r--r--", "10", f"/shell/source/{ODD_NAME}")
    assert len(rows) == 5
    assert fs("-count", "/shell").split()[:3] == ["5", "3", str((5 << 20) + 11)]
    (tmp_path / "more").write_text("more")
    fs("-appendToFile", tmp_path / "more", tmp_path / "more", "/shell/source/empty")
    assert fs("-cat", "/shell/source/empty") == "moremore"
    fs("-rm", "-r", "/shell/source")
    assert "No such file or directory" in fs("-cat", "/shell/source/empty", status=1)


def test_the_hdfs_package(gateway, tmp_path):
    client = hdfs.InsecureClient(gateway.replace("webhdfs", "http"), user="someone")
    source = write_tree(tmp_path / "source")
    client.makedirs("/package")
    client.upload("/package/in", str(source), n_threads=3)
    client.rename("/package/in", "/package/tree")
    client.download("/package/tree", str(tmp_path / "back"), n_threads=3)
    assert_same_tree(source, tmp_path / "back")
    assert client.list("/package/tree") == [ODD_NAME, "empty", "sub"]
    assert client.content("/package")["fileCount"] == 3

    client.write("/package/note", b"first")
    with pytest.raises(hdfs.HdfsError, match="already exists"):
        client.write("/package/note", b"second")
    client.write("/package/note", iter([b"0123", b"4567"]), overwrite=True, permission="600")
    with client.read("/package/note", offset=2, length=3) as reader:
        assert reader.read() == b"234"
    assert client.status("/package/note")["permission"] == "600"
    client.write("/package/note", b"89", append=True)
    with client.read("/package/note") as reader:
        assert reader.read() == b"0123456789"
    with pytest.raises(hdfs.HdfsError, match="not empty"):
        client.delete("/package")
    assert client.delete("/package", recursive=True)
    assert client.status("/package", strict=False) is None


@pytest.mark.parametrize("size", [0, 5, 4 << 20, (9 << 20) + 1])
def test_fsspec_stores_and_reads_the_right_bytes(gateway, size):
    data = random.Random(size).randbytes(size)
    with fsspec.open(f"{gateway}/fsspec/file", "wb") as file:
        for start in range(0, size, 1 << 20):
            file.write(data[start : start + (1 << 20)])
    assert subprocess.check_output(["phdfs", "cat", "/fsspec/file"]) == data
    with fsspec.open(f"{gateway}/fsspec/file", "rb") as file:
        assert file.read() == data
