"""What datasets, joins, rows and windows have in common: samples that come from the store."""

import operator
import random
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

from . import _native
from ._batchable import READY, Place, Sample, fetch, holding
from ._checks import bounded, listed
from ._samples import Samples

Select = Callable[[str, list[str], random.Random], Iterable[str]]
Wanted = tuple[_native.Table, int, Callable[[list[str]], list[str]] | None]

MAX_CONSUMERS = 1024
IMMUTABLE = frozenset([str, bytes, memoryview, int, float, bool, type(None)])

# While a sample is made for `with_table`: its source's `id`, its row, and the columns to add.
COLUMNS: ContextVar[tuple[int, int, Sample] | None] = ContextVar("COLUMNS", default=None)


def order_name(shuffle: bool | str | None) -> str:
    if isinstance(shuffle, str):
        return _native.shuffle_name(bounded(shuffle))
    return "global" if shuffle else "none"


@dataclass(frozen=True)
class Spec:
    """All it takes to open a dataset again, in another process or at another version."""

    # A staged copy has none.
    config: str | None
    path: str
    version: int | None
    fields: list[str] | None
    include: list[str]
    exclude: list[str]
    # Each ends in a NUL. A forked worker would copy the pages of a list by counting references.
    keys: str | None = field(repr=False)
    drop_incomplete: bool
    # Set in a pickle, so that the process which loads it needs no namenode.
    handover: bytes | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Partition:
    """The place in a job that a staged copy was made for."""

    # Each rank's node.
    rank_nodes: list[int]
    node: int
    # The samples of all nodes together.
    total: int
    # Whether they were dealt evenly. In a copy that phdfs 0.1.0 staged, a node has one run of keys.
    is_dealt: bool = True


def _copied(item: Any) -> Any:
    """A sample's item, with nothing in it that a change would share with the original."""
    kind = type(item)
    if kind in IMMUTABLE:
        return item
    if kind is dict:
        return {name: _copied(member) for name, member in item.items()}
    if kind is list:
        return item[:] if IMMUTABLE.issuperset(map(type, item)) else list(map(_copied, item))
    return item.copy()


class Source(Samples):
    """Samples by index, at versions that do not change.

    `_table` has the samples in index order, for whatever concerns them all. One sample is fetched
    as a *row* of `_rows`. The two differ only where a script can change what an index stands for.
    """

    def __init__(
        self,
        specs: list[Spec],
        transform: Callable[[Any], Any] | None,
        select: Select | None,
        views: bool,
    ) -> None:
        self.transform = transform
        self._select = select
        self._views = views
        self._specs = specs
        self._opened: _native.Table | None = None
        self._derived: dict[str, Any] = {}

    def _open(self) -> _native.Table:
        raise NotImplementedError

    def _reopen(self) -> _native.Table:
        self._derived = {}
        return self._adopt(self._open())

    def _adopt(self, table: _native.Table) -> _native.Table:
        opened = zip(self._specs, table.opened(), strict=True)
        self._specs = [
            replace(spec, path=path if spec.config else spec.path, version=at, handover=None)
            for spec, (path, at) in opened
        ]
        self._opened = table
        if self._views:
            # A worker drops a batch that it cannot pickle, and its loader then waits for ever.
            ForkingPickler.register(memoryview, lambda view: (bytes, (view.tobytes(),)))
        return table

    @property
    def _table(self) -> _native.Table:
        return self._reopen() if self._opened is None else self._opened

    @property
    def _rows(self) -> _native.Table:
        return self._table

    def _count(self) -> int:
        return len(self._table)

    def _row(self, index: int) -> int:
        return index

    def _key(self, index: int) -> str:
        return self._rows.key(self._row(index))

    def _move_to(self, versions: Iterable[int]) -> None:
        specs = [replace(s, version=at) for s, at in zip(self._specs, versions, strict=True)]
        if specs != self._specs:
            self._specs = specs
            self._reopen()

    def _derive(self, name: str, make: Callable[[], Any]) -> Any:
        """Keeps a value until the version changes, and out of pickles."""
        if name not in self._derived:
            self._derived[name] = make()
        return self._derived[name]

    def __getstate__(self) -> dict[str, Any]:
        specs = self._specs
        if self._opened is not None:
            handovers = zip(specs, self._opened.handovers(), strict=True)
            specs = [replace(spec, handover=handover) for spec, handover in handovers]
        return {**vars(self), "_specs": specs, "_opened": None, "_derived": {}}

    def _find(self, key: str) -> int | None:
        return self._table.find(key)

    def _find_all(self, keys: Sequence[str]) -> Sequence[int]:
        return array("q", self._table.find_all(keys))

    def _origin(self) -> tuple[_native.Table, None]:
        return self._table, None

    def _item_names(self) -> list[str]:
        return self._rows.item_names()

    @property
    def sizes(self) -> Sequence[int]:
        """The bytes that are fetched for each sample, in index order."""
        table = self._table
        sizes: Sequence[int] = self._derive("sizes", lambda: array("Q", table.sizes()))
        return sizes

    @property
    def dropped_samples(self) -> int:
        """The number of samples that `drop_incomplete` left out."""
        return self._table.dropped_samples()

    @property
    def staged_partition(self) -> Partition | None:
        """The node layout, if these are only one node's samples."""
        found = self._table.partition()
        if found is None:
            return None
        return Partition(rank_nodes=found[0], node=found[1], total=found[2], is_dealt=found[3])

    def _name_sample(self, error: Exception, key: str) -> None:
        """Says which sample the caller's code failed on. Torch passes notes on from its workers."""
        note = f"in the sample {key!r} of {self!r}"
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)

    def _want(self, row: int, seed: int | None = None) -> Wanted:
        table, select = self._rows, self._select
        if select is None:
            return table, row, None
        # Each list of a sample gets the same random numbers, so that frames and masks stay in step.
        seed = random.getrandbits(64) if seed is None else seed

        def pick(names: list[str]) -> list[str]:
            try:
                return list(select(table.key(row), names, random.Random(seed)))
            except Exception as error:
                self._name_sample(error, table.key(row))
                raise

        return table, row, pick

    def _sample(self, index: int | str) -> Sample:
        return self._sample_in_row(self._row(self._index(index)))

    def _sample_in_row(self, row: int) -> Sample:
        name = id(self), row
        sample = READY.get().get(name) or fetch([(self, row)])[name]
        if isinstance(sample, BaseException):
            raise sample
        # The caller's code may change it, and the same sample may be made again.
        own = {name: _copied(item) for name, item in sample.items()}
        added = COLUMNS.get()
        return own | added[2] if added and added[:2] == name else own

    def _with_columns(self, index: int, columns: Sample) -> Any:
        if not columns:
            return self._item(index)
        with holding(COLUMNS, (id(self), self._row(index), columns)):
            return self._item(index)

    def __getitem__(self, index: int | str | slice) -> Any:
        """The sample at an index or with a key, or a dataset of a slice of the samples."""
        if isinstance(index, slice):
            return self._slice(index)
        index = self._index(index)
        sample = self._sample_in_row(self._row(index))
        if self.transform is None:
            return sample
        try:
            return self.transform(sample)
        except Exception as error:
            self._name_sample(error, self._key(index))
            raise

    def _place(self, index: Any) -> Place | None:
        count = self._count()
        # A subclass may number samples its own way.
        if len(self) != count:
            return None
        try:
            return self, self._row(range(count)[operator.index(index)])
        except (TypeError, IndexError, FileNotFoundError):
            return None

    def consumers(
        self,
        *fields: str | Iterable[str],
        batch_size: int = 1,
        depth: int = 8,
        shuffle: bool | str = False,
        seed: int = 0,
        epoch: int = 0,
        rank: int = 0,
        world_size: int = 1,
        tail: str | None = None,
        timeout: float = 600.0,
    ) -> list[_native.Consumer]:
        """Fetches an epoch once for several consumers, one for each argument in `fields`.

        Each iterates over the same batches: lists of samples that hold `key` and the fields it
        asked for. At most `depth` batches are held, so a consumer that far ahead of another waits,
        for up to `timeout` seconds. One that is closed or dropped holds back nobody.
        """
        self._check_is_plain("consumers")
        if len(fields) > MAX_CONSUMERS:
            raise ValueError(f"there are {len(fields)} consumers, and the limit is {MAX_CONSUMERS}")
        shuffle = order_name(shuffle)
        tail = tail or ("even" if shuffle == "none" else "pad")
        planner = _native.Planner(len(self), batch_size, bounded(tail), False)
        planner = planner.with_partition(self._table)
        if _native.keeps_piles_together(shuffle):
            planner = planner.with_piles_of(self._table)
        steps = planner.steps(shuffle, seed, epoch, (rank, world_size), (0, []))
        wants = list(map(listed, fields))
        return _native.Consumer._start(self._table, steps, depth, wants, timeout)

    def _is_raw(self) -> bool:
        return self.transform is None and type(self).__getitem__ is Source.__getitem__

    def _check_is_plain(self, user: str) -> None:
        if not self._is_raw() or self._select is not None:
            raise ValueError(
                f"{user} would bypass the `transform`, `select` or `__getitem__` of {self!r}"
            )
