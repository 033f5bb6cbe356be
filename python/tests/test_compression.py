"""Compressed datasets give what uncompressed ones do."""

import json

import numpy
import pytest
from support import cli, flat

import phdfs
from phdfs.torch import DataLoader

TOKENS = numpy.random.default_rng(0).integers(0, 20, 3_000_000, "uint16")
RECORDS = [{"id": n, "text": f"a caption that says what picture {n} shows"} for n in range(30_000)]


def is_compressed(path):
    row = json.loads(cli("du", "-s", path, "--json").stdout.splitlines()[0])
    return row["stored_size"] < row["size"] * 0.7


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_reads_a_cluster_and_a_staged_copy(new_path, tmp_path, fs, workers):
    files = {f"{one['id']:05}": json.dumps(one).encode() * 3 for one in RECORDS[:2000]}
    with phdfs.Writer(new_path, compress=True) as writer:
        for name, data in files.items():
            writer.write(name, data)
    assert is_compressed(new_path) and cli("stage", new_path, tmp_path).returncode == 0
    for path in [new_path, f"file://{tmp_path}"]:
        dataset = phdfs.Dataset(path)
        assert dataset[7]["data"] == files["00007"]
        loader = DataLoader(dataset, 64, shuffle=True, num_workers=workers, collate_fn=list)
        assert {one["key"]: one["data"] for one in flat(loader)} == files
    assert fs.cat_file(f"{new_path}/00009", 5, 30) == files["00009"][5:30]


def test_windows_fetch_only_their_frames(new_path, fetched):
    with phdfs.Writer(new_path, compress=True) as writer:
        writer.write("tokens.bin", TOKENS)
    windows = phdfs.Windows(new_path, 1000, numpy.uint16)
    # The second lies in two pieces.
    for index in [1500, 2097]:
        assert (windows[index]["data"] == TOKENS[1000 * index :][:1000]).all()
    assert is_compressed(new_path) and fetched() < 200_000
    for one in flat(DataLoader(windows, 100, shuffle=True, collate_fn=list)):
        assert (one["data"] == TOKENS[int(one["key"].split(":")[1]) :][:1000]).all()


def test_rows_in_order_share_their_frames(new_path, tmp_path, fetched):
    (source := tmp_path / "a.jsonl").write_text("".join(json.dumps(r) + "\n" for r in RECORDS))
    assert cli("import", "--rows", "--compress", source, new_path).returncode == 0
    rows = phdfs.Rows(new_path)
    assert is_compressed(new_path) and rows[29_999] == RECORDS[-1]
    assert flat(DataLoader(rows, 1000, collate_fn=list)) == RECORDS
    assert fetched() < source.stat().st_size / 2
    shuffled = flat(DataLoader(rows, 500, shuffle=True, collate_fn=list))
    assert sorted(shuffled, key=lambda row: row["id"]) == RECORDS
