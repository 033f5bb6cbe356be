"""Choosing samples by a table, a key, a slice or a split."""

import pickle
import re
from pathlib import Path

import duckdb
import numpy
import pandas
import polars
import pyarrow
import pytest
import torch
from support import data_of, flat, index_of, indexed, key_of, listed

import phdfs
from phdfs.torch import DataLoader

COLUMNS = {"name": ["0009", "0002", "0009", "0050"], "score": [0.5, 1.5, 2.5, 0.0]}
TABLES = {
    "pandas": lambda: pandas.DataFrame(COLUMNS).sample(frac=1).sort_index().query("score > 0"),
    "its index": lambda: pandas.DataFrame(COLUMNS).set_index("name").iloc[:3],
    "categories": lambda: pandas.DataFrame(COLUMNS).astype({"name": "category"}).iloc[[0, 1, 2]],
    "polars": lambda: polars.DataFrame(COLUMNS).filter(polars.col("score") > 0),
    "duckdb": lambda: duckdb.from_arrow(pyarrow.table(COLUMNS)).filter("score > 0"),
    "pyarrow": lambda: pyarrow.table(COLUMNS).slice(0, 3),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_the_samples_that_it_names_with_its_columns(hundred, kind):
    chosen = phdfs.Dataset(hundred).with_table(TABLES[kind](), on="name")
    rows = (9, 0.5), (2, 1.5), (9, 2.5)
    expected = [{"key": key_of(n), "data": data_of(n), "score": score} for n, score in rows]
    assert list(chosen) == expected == list(pickle.loads(pickle.dumps(chosen)))
    assert flat(DataLoader(chosen, 2, collate_fn=list)) == expected
    assert flat(torch.utils.data.DataLoader(chosen, 3, collate_fn=list)) == expected
    assert (chosen["0002"], list(chosen.keys)) == (expected[1], COLUMNS["name"][:3])


def test_a_transform_and_a_subclass_see_the_columns_and_only_the_chosen_is_fetched(
    hundred, fetched
):
    class Own(phdfs.Dataset):
        def __getitem__(self, index):
            return index, super().__getitem__(index)

    dataset = Own(hundred, transform=lambda sample: sample["score"] + sample["more"])
    chosen = dataset.with_table(COLUMNS, "name")[1:]
    chosen = chosen.with_table({"key": ["0050", "0009"], "more": [10, 20]}, transform=list)
    assert flat(DataLoader(chosen, 2, collate_fn=list)) == [[50, 10.0], [9, 22.5]]
    assert fetched() == len(data_of(50) + data_of(9))


def test_a_table_that_does_not_fit_is_refused(hundred):
    dataset = phdfs.Dataset(hundred)
    with pytest.raises(FileNotFoundError, match=r"'7' of row 1 .*like '0000'"):
        dataset.with_table({"key": ["0001", "7"]})
    kept = dataset.with_table({"key": ["7", "0001"], "n": [0, 1]}, drop_incomplete=True)
    assert ([sample["n"] for sample in kept], kept.dropped_samples) == ([1], 1)
    for table, why in [
        ({"id": ["0001"]}, "no column 'key'"),
        ({"key": ["0001", None]}, "have no 'key'"),
        ({"key": ["0001"], "data": [1]}, "'data' already"),
    ]:
        with pytest.raises(ValueError, match=why):
            dataset.with_table(table)


def private_mib(_):
    return (
        int(re.findall(r"Anonymous:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]) >> 10
    )


def test_a_spawned_worker_gets_no_copy_of_the_columns(hundred):
    def used(width):
        cells = pyarrow.FixedSizeListArray.from_arrays(numpy.zeros(1000 * width), width)
        chosen = phdfs.Dataset(hundred).with_table({"key": ["0001"] * 1000, "cells": cells})
        options = dict(num_workers=1, multiprocessing_context="spawn", collate_fn=private_mib)
        return next(iter(DataLoader(chosen, **options)))

    # The second table has 200 MB.
    assert used(25_000) - used(1) < 40


def test_keys_and_slices_index_a_dataset(hundred):
    dataset = indexed(hundred)
    assert (dataset["0042"], list(dataset[90:95]), list(dataset[::-30][1:])) == (
        42,
        [90, 91, 92, 93, 94],
        [69, 39, 9],
    )
    assert list(dataset[10:12].sizes) == [110, 111] and "0009" not in dataset[10:].keys
    with pytest.raises(KeyError, match="0042"):
        dataset[:10]["0042"]
    (batch,) = DataLoader(phdfs.Dataset(hundred)[50:][::20], 5)
    assert batch["key"] == ["0050", "0070", "0090"]


def test_a_split_keeps_each_sample_on_its_side_when_the_dataset_grows(fs, numbered):
    path = numbered(400)
    train, val = map(set, indexed(path).split([0.75, 0.25], seed=1))
    assert train | val == set(range(400)) and not train & val and 70 < len(val) < 130
    assert set(indexed(path).split([3, 1], seed=2)[1]) != val
    assert set(indexed(path)[:50].split([3, 1], seed=1)[1]) == {n for n in val if n < 50}

    batches = iter(first := DataLoader(indexed(path).split([3, 1], 1)[1], 10, True))
    next(batches), next(batches)
    state, rest = first.state_dict(), listed(batches)
    fs.pipe({f"{path}/{key_of(n)}": data_of(n) for n in range(400, 500)})
    sides = phdfs.Dataset(path, transform=index_of).split({"train": 3, "val": 1}, seed=1)
    assert {n for n in sides["val"] if n < 400} == val < set(sides["val"])
    (second := DataLoader(sides["val"], 10, True)).load_state_dict(state)
    assert listed(second) == rest


def test_a_side_is_split_afresh_and_an_empty_one_is_pointed_out(hundred):
    dataset = phdfs.Dataset(hundred)
    for half in dataset.split([1, 1]):
        assert all(len(quarter) > 10 for quarter in half[:].split([1, 1]))
        assert [dataset.keys[index] for index in half.indices] == list(half.keys)
    with pytest.warns(UserWarning, match="none of the 100"):
        dataset.split([1, 1e-9])


def test_rows_with_the_same_key_are_not_taken_for_each_other(hundred):
    def captioned(captions):
        dataset = phdfs.Dataset(hundred)
        return dataset.with_table({"key": [dataset.keys[0]] * 2, "caption": captions})

    view = captioned(["a", "b"])
    with pytest.raises(ValueError, match="several samples"):
        view.with_table({"key": view.keys[:1], "more": [1]})
    next(iter(loader := DataLoader(view)))
    DataLoader(captioned(["a", "b"])).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="other"):
        DataLoader(captioned(["b", "a"])).load_state_dict(loader.state_dict())


def test_a_missing_float_is_nan(hundred):
    dataset = phdfs.Dataset(hundred)
    view = dataset.with_table({"key": dataset.keys[:2], "score": [1.0, None]})
    assert next(iter(DataLoader(view, 2)))["score"].isnan().tolist() == [False, True]
