"""A user's table, held once for all of a loader's workers.

It is written in Arrow's format to a temporary file, which each process maps. A forked worker
inherits the mapping, and a spawned one is sent the file's descriptor.
"""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any

import pyarrow

from ._checks import brief

# Keys become Python objects this many at a time.
KEYS_AT_ONCE = 1 << 16


def _is_text_or_integer(kind: Any) -> bool:
    types = pyarrow.types
    kind = kind.value_type if types.is_dictionary(kind) else kind
    tests = types.is_string, types.is_large_string, types.is_string_view, types.is_integer
    return any(test(kind) for test in (*tests, types.is_null))


def _checked(table: Any, on: str) -> Any:
    if isinstance(table, str | os.PathLike):
        raise TypeError(f"`with_table` needs a table, such as pandas.read_parquet({brief(table)})")
    try:
        table = pyarrow.table(table)
    except (TypeError, ValueError, AttributeError) as error:
        raise TypeError(
            f"`with_table` needs a data frame or a dict of lists, and pyarrow made no table of "
            f"this {type(table).__name__}: {error}"
        ) from error
    # Pandas adds a filtered frame's row numbers.
    names = [name for name in table.column_names if name == on or "__index_level_" not in name]
    if len(set(names)) < len(names):
        raise ValueError(f"two of the table's columns have the same name: {brief(names)}")
    if on not in names:
        raise ValueError(f"the table has no column {on!r} of keys: give `on` one of {brief(names)}")
    keys = table[on]
    if not _is_text_or_integer(keys.type):
        raise TypeError(
            f"the column {on!r} has the type {keys.type}, and keys are text or integers"
        )
    if keys.null_count:
        raise ValueError(f"{keys.null_count} of the table's rows have no {on!r}")
    for at, column in enumerate(table.columns):
        # Arrow takes a NaN of pandas for a missing value, which no tensor can hold.
        if column.null_count and column.type in (pyarrow.float32(), pyarrow.float64()):
            table = table.set_column(at, table.field(at), column.fill_null(math.nan))
    # The file format takes one dictionary for each column.
    return table.select(names).unify_dictionaries()


class Columns:
    def __init__(self, table: Any, on: str) -> None:
        table = _checked(table, on)
        with tempfile.TemporaryFile() as file:
            with pyarrow.ipc.new_file(file, table.schema) as writer:
                writer.write_table(table)
            file.flush()
            self._map(os.dup(file.fileno()), on)

    def _map(self, descriptor: int, on: str) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._descriptor, self._on = descriptor, on
        mapped = pyarrow.py_buffer(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ))
        self._table = pyarrow.ipc.open_file(mapped).read_all()
        # Those that are added to a sample, which has its key already.
        self.names: list[str] = [name for name in self._table.column_names if name != on]
        self._columns = [(name, self._table[name]) for name in self.names]

    def __getstate__(self) -> tuple[Any, str]:
        # Any other pickle may outlive this process.
        return DupFd(self._descriptor) if get_spawning_popen() else self._table, self._on

    def __setstate__(self, state: tuple[Any, str]) -> None:
        if isinstance(state[0], pyarrow.Table):
            Columns.__init__(self, *state)
        else:
            self._map(state[0].detach(), state[1])

    def keys(self) -> Iterator[list[str]]:
        for start in range(0, len(self._table), KEYS_AT_ONCE):
            yield list(map(str, self._table[self._on].slice(start, KEYS_AT_ONCE).to_pylist()))

    def values(self) -> Iterator[list[Any]]:
        for _, column in self._columns:
            for start in range(0, len(column), KEYS_AT_ONCE):
                yield column.slice(start, KEYS_AT_ONCE).to_pylist()

    def key(self, row: int) -> str:
        return str(self._table[self._on][row].as_py())

    def row(self, row: int) -> dict[str, Any]:
        return {name: column[row].as_py() for name, column in self._columns}
