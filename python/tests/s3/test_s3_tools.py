"""Real tools, with nothing set but the endpoint and the keys."""

import os
import random
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow
import pyarrow.dataset
import pyarrow.fs
import pytest
from s3_support import MIB, keys, phdfs, rows

ODD_NAMES = ["a b", "a+b", "100%", "%2F", "é/日本語", "q?x=1&y#z", "'\"<>", "~!$(),;=@"]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """Real source files, odd names, an empty file, and one that every tool sends in parts."""
    root = tmp_path_factory.mktemp("s3") / "tree"
    shutil.copytree(Path(__file__).parents[3] / "client/src", root)
    (root / "é").mkdir()
    for name in ODD_NAMES:
        (root / name).write_text(name)
    (root / "empty").touch()
    (root / "large").write_bytes(random.Random(0).randbytes(53 * MIB))
    return root


@pytest.fixture
def run(url, admin_key, tmp_path):
    key, secret = admin_key["access_key"], admin_key["secret_key"]
    settings = os.environ | {
        "HOME": str(tmp_path),
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_ENDPOINT_URL": url,
        "S3_ENDPOINT_URL": url,
        "RCLONE_CONFIG_S3_TYPE": "s3",
        "RCLONE_CONFIG_S3_PROVIDER": "Other",
        "RCLONE_CONFIG_S3_ENDPOINT": url,
        "RCLONE_CONFIG_S3_ACCESS_KEY_ID": key,
        "RCLONE_CONFIG_S3_SECRET_ACCESS_KEY": secret,
    }
    settings.pop("PYTHONPATH", None)

    def run(*command):
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def sync(tool, source, target):
    """The command that makes `target` like `source`, where a string is a bucket."""
    source, target = (
        f"s3://{one}/" if isinstance(one, str) else f"{one}/" for one in [source, target]
    )
    return {
        "aws": ["aws", "s3", "sync", source, target],
        "rclone": ["rclone", "sync", source.replace("://", ":"), target.replace("://", ":")],
        "s5cmd": ["s5cmd", "sync", source + "*" * source.startswith("s3:"), target],
    }[tool]


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def version(bucket):
    return rows("log", f"/{bucket}")[0]["version"]


@pytest.mark.parametrize(("up", "down"), [("aws", "rclone"), ("rclone", "s5cmd"), ("s5cmd", "aws")])
def test_a_tree_goes_up_with_one_tool_and_comes_back_with_another(
    run, s3, tree, bucket, tmp_path, up, down
):
    run(*sync(up, tree, bucket))
    before = version(bucket)
    run(*sync(up, tree, bucket))
    assert version(bucket) == before, "the second sync changed something"
    run(*sync(down, bucket, tmp_path / "back"))
    assert contents(tmp_path / "back") == contents(tree)
    removals = {
        "aws": ["aws", "s3", "rm", "--recursive", f"s3://{bucket}"],
        "rclone": ["rclone", "delete", f"s3:{bucket}"],
        "s5cmd": ["s5cmd", "rm", f"s3://{bucket}/*"],
    }
    run(*removals[up])
    assert phdfs("ls", f"/{bucket}") == b""


def test_tools_take_a_dataset_that_phdfs_stored_for_their_own(run, tree, new_path, tmp_path):
    bucket = new_path[1:]
    phdfs("put", tree, new_path)
    assert run(*sync("aws", tree, bucket)) == ""
    run("rclone", "check", tree, f"s3:{bucket}")
    run("aws", "s3", "mb", f"s3://{bucket}-copy")
    run(*sync("aws", bucket, f"{bucket}-copy"))
    run("rclone", "moveto", f"s3:{bucket}-copy/a+b", f"s3:{bucket}-copy/moved")
    run("rclone", "moveto", f"s3:{bucket}-copy/moved", f"s3:{bucket}-copy/a+b")
    run(*sync("rclone", f"{bucket}-copy", tmp_path / "back"))
    assert contents(tmp_path / "back") == contents(tree)


def test_boto3_transfers_a_large_file_over_tls(other, tree, bucket, tmp_path):
    other.upload_file(str(tree / "large"), bucket, "large")
    other.download_file(bucket, "large", str(tmp_path / "large"))
    assert (tmp_path / "large").read_bytes() == (tree / "large").read_bytes()


def test_pyarrow_and_duckdb_read_each_others_parquet(run, s3, url, admin_key, bucket):
    key, secret = admin_key["access_key"], admin_key["secret_key"]
    arrow = pyarrow.fs.S3FileSystem(endpoint_override=url, access_key=key, secret_key=secret)
    table = pyarrow.table({"id": range(200_000), "label": ["a b", "c+d"] * 100_000})
    split = {"format": "parquet", "filesystem": arrow}
    pyarrow.dataset.write_dataset(
        table, f"{bucket}/in", partitioning=["label"], partitioning_flavor="hive", **split
    )

    # DuckDB asks for a bucket as a host name. It must find its extension without a download.
    extensions = Path(shutil.which("duckdb")).resolve().parents[1] / "duckdb/extensions"
    script = f"""
        set autoinstall_known_extensions = false; set extension_directory = '{extensions}';
        load httpfs;
        create secret (type s3, key_id '{key}', secret '{secret}',
            endpoint 'localhost:{urlsplit(url).port}', use_ssl false);
        copy (select label, sum(id)::bigint as total
            from 's3://{bucket}/in/**/*.parquet' group by 1 order by 1)
            to 's3://{bucket}/out.parquet';
    """
    # conda-forge builds the extension itself, so it lacks DuckDB's signature.
    run("duckdb", "-unsigned", "-bail", "-c", script)
    totals = pyarrow.dataset.dataset(f"{bucket}/out.parquet", **split).to_table().to_pydict()
    assert totals == {"label": ["a b", "c+d"], "total": [9_999_900_000, 10_000_000_000]}
    arrow.delete_dir(f"{bucket}/in")
    assert keys(s3, bucket) == ["out.parquet"]
