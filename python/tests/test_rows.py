"""Importing and reading rows. What pyarrow and `json` read is the oracle."""

import bz2
import datetime
import decimal
import gzip
import json
import lzma
import math
import pickle
import random

import pyarrow
import pyarrow.parquet
import pytest
import torch
from support import cli, flat

import phdfs
from phdfs.torch import DataLoader

OBJECTS = [
    {"id": 1, "text": 'a "b",\nç😀', "score": 0.1, "tags": ["x", None], "meta": {"n": {"m": []}}},
    {"id": -(2**63), "text": "", "score": None, "tags": [], "meta": {}, "late": 2**64 - 1},
]
JSONL = "".join(json.dumps(one) + "\n" for one in OBJECTS)
TABLE = [
    {"id": 1, "text": 'a "b",;\t\nç', "score": 0.5, "zip": "007", "ok": True},
    {"id": -2, "text": "plain", "score": None, "zip": "12", "ok": False},
    {"id": 3, "text": "", "score": 2.0, "zip": "1", "ok": None},
]
CSV = 'id|text|score|zip|ok\n1|"a ""b"",;\t\nç"|0.5|007|true\n-2|plain||12|FALSE\n3||2|1|\n'
COMMAS = CSV.replace("|", ",")


@pytest.fixture
def imported(tmp_path, new_path):
    """Imports files, and gives how that went."""

    def imported(files, *options):
        for name, contents in files.items():
            (tmp_path / name).write_bytes(contents.encode() if type(contents) is str else contents)
        return cli("import", "--rows", *(tmp_path / name for name in files), new_path, *options)

    return imported


@pytest.fixture
def rows(imported, new_path):
    def rows(files, **options):
        outcome = imported(files)
        assert outcome.returncode == 0, outcome.stderr
        return phdfs.Rows(new_path, **options)

    return rows


def parquet(table, **options):
    pyarrow.parquet.write_table(table, sink := pyarrow.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


def test_jsonl_gives_the_same_rows_however_it_was_saved(rows):
    clean = JSONL.encode()
    files = {
        "a.jsonl": clean,
        "b.jsonl.gz": gzip.compress(clean[:50]) + gzip.compress(clean[50:]),
        "c.json.xz": lzma.compress(clean),
        "d.NDJSON.bz2": bz2.compress(clean),
        "e.jsonl.zst": pyarrow.compress(clean, "zstd", asbytes=True),
        "f.jsonl": "\ufeff\r\n" + JSONL.replace("\n", " \r\n\r\n").rstrip(),
        "g.jsonl": JSONL.encode("utf-16"),
        "part-0000": clean,
    }
    assert list(rows(files)) == [{"late": None} | one for one in OBJECTS] * len(files)


def test_pythons_nan_is_read(rows):
    assert math.isnan(rows({"a.jsonl": json.dumps({"x": math.nan})})[0]["x"])


SAVED_AS = {
    "commas": COMMAS,
    "bars": CSV,
    "tabs": CSV.replace("|", "\t"),
    "semicolons and decimal commas": CSV.replace("|", ";").replace("0.5", "0,5"),
    "Windows": "\ufeff" + COMMAS.replace("\n", "\r\n"),
    "old Mac": COMMAS.replace("\n", "\r"),
    "UTF-16": CSV.replace("|", "\t").encode("utf-16"),
    "empty rows": "\n,,,,\n" + COMMAS.replace("\n-2", "\n\n,,,,\n-2") + "\n\n",
    "a title": "Reviews\n" + COMMAS,
    "a padded title": "Reviews,,,,\n,,,,\n" + COMMAS,
    "a title with a comma": "Reviews, 2026\n\n" + COMMAS,
    "Excel's hint": "sep=;\n" + CSV.replace("|", ";"),
    "spaces in the header": COMMAS.replace("id,text", "id, text ", 1),
    "an empty last column": COMMAS.replace("ok\n", "ok,\n").replace("true\n", "true,\n"),
    "a repeated header": COMMAS.replace("\n3", "\nid,text,score,zip,ok\n3"),
    "no last line break": COMMAS.rstrip(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_csv_gives_the_same_rows_however_it_was_saved(rows, way):
    found = list(rows({"t.csv": SAVED_AS[way]}))
    assert repr(found) == repr(TABLE)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("text\nplain\na, b\nc\n", [{"text": "plain"}, {"text": "a, b"}, {"text": "c"}]),
        ('a\tb\n"Hi" he said\t1\n"no\t2\n', [{"a": '"Hi" he said', "b": 1}, {"a": '"no', "b": 2}]),
        (",x\n0,1e3\n", [{"Unnamed: 0": 0, "x": 1000.0}]),
        ("a,b\n18446744073709551616,1\n", [{"a": "18446744073709551616", "b": 1}]),
    ],
)
def test_unusual_tables_keep_what_they_hold(rows, text, expected):
    assert repr(list(rows({"t.csv": text}))) == repr(expected)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("t.jsonl", '{"a": 1}\n\n{"a": }\n', "line 3: it is not JSON"),
        ("t.jsonl", '{"a": 1}\n7\n', "line 2: it is not a JSON object"),
        ("t.json", '[\n{"a": 1}]', "line 1: it starts a JSON array"),
        ("t.jsonl", b'{"a": "\xe9"}', "line 1: it is not UTF-8"),
        ("t.jsonl", '{"a": 99999999999999999999}', "line 1: an integer does not fit"),
        ("t.jsonl.gz", gzip.compress(JSONL.encode() * 99)[:-9], "truncated"),
        ("t.csv", 'a,b\n1,"x\ny"\n1,2,3\n', "line 4: it has 3 cells"),
        ("t.csv", "a,b\n1,2,3\n4,5,6\n", "line 2: it has 3 cells"),
        ("t.csv", 'a,b\n1,2\n3,"x\n4,5\n', "line 3: a quote is never closed"),
        ("t.csv", 'a,b\n1,"x\n2,"y"\n', "line 2: text follows a closing quote"),
        ("t.csv", b"a,b\n1,\xe9\n", "line 2: it is not UTF-8"),
        ("t.csv", "a,a\n1,2\n", "line 1: two columns are named"),
        ("t.csv", "a,b;c\n1,2;3\n", "either ',' or ';'"),
        ("t.parquet", parquet(pyarrow.table({"a": [1]}))[:-20], "not a whole Parquet file"),
        ("t.txt", "words", "not JSONL or Parquet"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_malformed_file_is_named_with_its_line_and_stores_nothing(
    imported, fs, new_path, name, contents, message
):
    outcome = imported({name: contents, "good.jsonl": JSONL})
    assert outcome.returncode == 1 and name in outcome.stderr and message in outcome.stderr
    assert fs.ls(new_path, detail=False) == [f"{new_path}/good.jsonl.rows"]


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip", "brotli", "lz4", "none"])
def test_parquet_gives_what_pyarrow_reads(rows, compression):
    columns = {
        "image": [{"bytes": b"\x89PNG" * n, "path": f"{n}.png"} for n in range(3)],
        "tokens": [[1, 70_000], [], None],
        "nested": [[[0.5], []], [None], [[1.5, None]]],
        "small": pyarrow.array([1, -1, None], "int8"),
        "large": pyarrow.array([2**64 - 1, 0, 1], "uint64"),
        "single": pyarrow.array([0.1, 0, 1], "float32"),
        "class": pyarrow.array(["a", "b", "a"]).dictionary_encode(),
        "ok": [True, False, None],
    }
    table = pyarrow.table(columns)
    files = {"t.parquet": parquet(table, compression=compression, row_group_size=2)}
    assert list(rows(files)) == table.to_pylist()


def test_times_and_decimals_become_text_and_media_without_bytes_are_pointed_out(imported, new_path):
    moment = datetime.datetime(2026, 1, 2, 3, 4, 5, 678, datetime.UTC)
    columns = {
        unit: pyarrow.array([moment], pyarrow.timestamp(unit, "UTC")) for unit in ("us", "ns")
    }
    columns |= {"day": [moment.date()], "price": [decimal.Decimal("-0.10")]}
    columns["audio"] = [{"bytes": None, "path": "/home/a.wav"}]
    outcome = imported({"t.parquet": parquet(pyarrow.table(columns))})
    assert 'only the path of its "audio"' in outcome.stderr
    row = phdfs.Rows(new_path, ["us", "ns", "day", "price"])[0]
    assert list(row.values()) == [moment.isoformat()] * 2 + ["2026-01-02", "-0.10"]


def test_importing_again_stores_nothing_twice_and_replaces_only_when_told(imported, new_path):
    assert json.loads(imported({"a.jsonl": JSONL}, "--json").stdout)["rows"] == 2
    assert json.loads(imported({"a.jsonl": JSONL}, "--json").stdout)["already_there"] == 1
    assert imported({"a.jsonl": JSONL * 2}).returncode == 1 and len(phdfs.Rows(new_path)) == 2
    assert imported({"a.jsonl": JSONL * 2}, "--overwrite").returncode == 0
    assert len(phdfs.Rows(new_path)) == 4


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Rows with a large column between two small ones, in several piles."""
    rng, file = random.Random(0), tmp_path_factory.mktemp("rows") / "t.parquet"
    table = [{"n": n, "image": rng.randbytes(9000), "label": str(n % 7)} for n in range(1200)]
    file.write_bytes(parquet(pyarrow.Table.from_pylist(table)))
    assert cli("import", "--rows", file, "/pictures").returncode == 0
    return table


def test_a_large_column_is_fetched_only_if_it_is_chosen(pictures, fetched):
    labels = phdfs.Rows("/pictures", ["label", "n"])
    batches = list(DataLoader(labels, 100, True))
    assert sorted(flat(batch["n"].tolist() for batch in batches)) == list(range(1200))
    assert list(batches[0]) == labels.columns == ["label", "n"] and fetched() < 30 * 1200
    with pytest.raises(ValueError, match=r'column "Label".*"n", "image", "label"'):
        phdfs.Rows("/pictures", "Label")


@pytest.mark.parametrize("shuffle", ["global", "piles"])
def test_a_shuffled_epoch_has_each_row_once_in_workers_too(pictures, shuffle):
    loader = DataLoader(phdfs.Rows("/pictures"), 64, shuffle, num_workers=2, collate_fn=list)
    assert sorted(flat(loader), key=lambda row: row["n"]) == pictures


def test_rows_have_keys_and_are_read_from_a_pickle_a_damaged_cache_and_a_copy(pictures, tmp_path):
    rows = phdfs.Rows("/pictures")
    assert (rows.keys[7], rows["t.parquet.rows:7"]) == ("t.parquet.rows:7", pictures[7])
    assert "t.parquet.rows:1200" not in rows.keys
    cached = list(tmp_path.parent.glob("**/*.ranges"))
    assert cached
    for file in cached:
        (draft := file.with_name("draft")).write_bytes(b"?" + file.read_bytes()[1:])
        draft.replace(file)
    assert pickle.loads(pickle.dumps(rows))[0] == pictures[0]
    assert cli("stage", "/pictures", tmp_path / "copy").returncode == 0
    assert list(phdfs.Rows(f"file://{tmp_path}/copy")) == pictures


def test_a_batch_is_what_torchs_collation_makes(rows):
    text = "".join(json.dumps({"n": n, "x": n / 2, "t": [n, 1], "s": "a"}) + "\n" for n in range(4))
    dataset = rows({"a.jsonl": text})
    assert repr(list(DataLoader(dataset, 3))) == repr(list(torch.utils.data.DataLoader(dataset, 3)))


def test_files_that_hold_no_rows_are_refused(store):
    with pytest.raises(ValueError, match="import --rows"):
        phdfs.Rows(store({"a.jsonl": b"{}"}))
    with pytest.raises(ValueError, match=r"a\.rows.*not a whole file of rows"):
        phdfs.Rows(store({"a.rows": b"x" * 99}))


@pytest.mark.parametrize(
    ("texts", "values", "warning"),
    [
        (["a;x\n1;1.234\n2;12,5\n"], ["1.234", "12,5"], '"12,5" in line 3'),
        (["a,x\n1,1\n2,2\n3,#DIV/0!\n"], ["1", "2", "#DIV/0!"], "in line 4"),
        (["a,x\n1,007\n", "a,x\n2,9\n"], ["007", 9], "text in an earlier table"),
        (["a,x\n1,NA\n,\n2,-inf\n"], [None, -math.inf], "first in line 3"),
        (['a\tx\n1\t"b\n2\tc"\n'], ["b\n2\tc"], "may hold other rows"),
    ],
)
def test_what_a_table_may_not_have_meant_is_pointed_out(imported, new_path, texts, values, warning):
    assert warning in imported({f"{at}.csv": text for at, text in enumerate(texts)}).stderr
    assert [row["x"] for row in phdfs.Rows(new_path)] == values
