"""The fast way to a batch, for datasets on whose samples none of the caller's code is run."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from .._mix import Pool
from .._rows import Rows, Windows
from .._samples import View
from .._source import Source
from ._collate import collate_column


def _is_direct(source: Any) -> bool:
    is_raw = isinstance(source, Source) and source._is_raw() and source._select is None
    return is_raw and len(source) == source._count()


def _kind(source: Source) -> object:
    """What sources must have in common for their samples to share columns."""
    cut = (source._cut[0], source._cut[2]) if isinstance(source, Windows) else None
    return isinstance(source, Rows), cut, source._views, source._item_names()


@dataclass
class Direct:
    """Sources laid end to end, and the views that the loader's indices go through to reach them."""

    tables: _native.Concat
    views: list[View]
    sources: list[Source]
    # Whether a batch can be a column for each item, with no dict for each sample.
    has_columns: bool

    @classmethod
    def of(cls, dataset: Any) -> "Direct | None":
        views = []
        while isinstance(dataset, View) and dataset._is_plain():
            views.append(dataset)
            dataset = dataset._base
        is_pool = isinstance(dataset, Pool) and dataset.transform is None
        sources = dataset.sources if is_pool else [dataset]
        if not all(map(_is_direct, sources)):
            return None
        tables = [source._table for source in sources]
        label, names = (dataset.label, dataset.names) if is_pool else (None, [])
        is_alike = all(_kind(source) == _kind(sources[0]) for source in sources)
        has_columns = is_alike and not any(table.has_lists() for table in tables)
        return cls(_native.Concat(tables, label, names), views, sources, has_columns)

    def announce(self, lookahead: _native.Lookahead, indices: Sequence[Any]) -> None:
        for view in self.views:
            indices = list(map(view._indices.__getitem__, indices))
        lookahead.push_samples(self.tables, array("Q", indices).tobytes())

    def collated(self, columns: dict[str, Any]) -> dict[str, Any]:
        """What torch's default collation would make of the same samples."""
        if isinstance(self.sources[0], Windows):
            columns["data"] = torch.from_numpy(columns["data"].reshape(len(columns["key"]), -1))
        elif isinstance(self.sources[0], Rows):
            return {name: _collated(name, column) for name, column in columns.items()}
        return columns


def _collated(name: str, column: list[Any]) -> Any:
    try:
        return collate_column(column)
    except Exception as error:
        error.add_note(f"in the column {name!r}; choose `columns`, or give a `collate_fn`")
        raise
