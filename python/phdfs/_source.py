"""What datasets and joins have in common.

A sample is always handed out by `__getitem__`, so that a subclass's is honoured. Whoever has
fetched it ahead leaves it in `READY` for the length of that call.
"""

import contextlib
import operator
import random
import reprlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from multiprocessing.reduction import ForkingPickler
from types import MappingProxyType
from typing import Any, overload

from . import _native

Sample = dict[str, Any]
Select = Callable[[str, list[str], random.Random], Iterable[str]]
Wanted = tuple[_native.Table, int, Callable[[list[str]], list[str]] | None]
# By the `id` of the source, and the sample's row.
Fetched = Mapping[tuple[int, int], Sample | BaseException]

# Far above the longest path, which bounds what a key, a name or a pattern can usefully be.
MAX_TEXT_CHARACTERS = 1 << 16
MAX_CONSUMERS = 1024

READY: ContextVar[Fetched] = ContextVar("READY", default=MappingProxyType({}))


@contextlib.contextmanager
def ready(samples: Fetched) -> Iterator[None]:
    token = READY.set(samples)
    try:
        yield
    finally:
        READY.reset(token)


def brief(value: object) -> str:
    """A `repr` that is fit for a message, however large the value."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 300
    return shortener.repr(value)


def bounded(text: str) -> str:
    """Refuses an absurd path, key, name or pattern before any work is done on it."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(
            f"invalid argument {brief(text)}: it has {len(text)} characters, and a path, key, "
            f"name or pattern may have {MAX_TEXT_CHARACTERS}"
        )
    return text


def listed(texts: str | Iterable[str]) -> list[str]:
    return list(map(bounded, [texts] if isinstance(texts, str) else texts))


def whole(name: str, number: Any) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"`{name}` must be a whole number, and is {brief(number)}") from None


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


class Keys(Sequence[str]):
    """The samples' keys, which stay in the memory that processes share until one is asked for."""

    def __init__(self, source: "Source") -> None:
        self._source = source

    def __len__(self) -> int:
        return self._source._count()

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        key, found = self._source._key, range(len(self))[index]
        return key(found) if isinstance(found, int) else list(map(key, found))

    def __iter__(self) -> Iterator[str]:
        return map(self._source._key, range(len(self)))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._source._table.find(key) is not None

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        found = self._source._table.find(value)
        if found is None:
            raise ValueError(f"there is no sample with the key {brief(value)}")
        if found in range(len(self))[start:stop]:
            return found
        return super().index(value, start, len(self) if stop is None else stop)

    def __repr__(self) -> str:
        return f"<{len(self)} keys, from {self[:3]}>"


class Source:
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

    def __len__(self) -> int:
        return self._count()

    def __add__(self, other: Any) -> Any:
        """A `ConcatDataset`, as with torch's own datasets."""
        from torch.utils.data import ConcatDataset

        parts: list[Any] = [self, other]
        return ConcatDataset(parts)

    @property
    def keys(self) -> Keys:
        """The samples' keys, in index order."""
        return Keys(self)

    @property
    def sizes(self) -> Sequence[int]:
        """The bytes in each sample's files, in index order."""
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

    def _item(self, index: Any) -> Any:
        """`self[index]`, with the sample named if a subclass's `__getitem__` fails."""
        try:
            return self[index]
        except Exception as error:
            if (row := self._own_index(index)) is not None:
                self._name_sample(error, self._rows.key(row))
            raise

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

    def _fetch(self, rows: Sequence[int]) -> Fetched:
        # With a smaller budget, the batch would be cut into several requests to each datanode.
        batch = _native.Lookahead(self._rows.memory_budget())
        batch.push([self._want(row) for row in rows])
        return dict(zip([(id(self), row) for row in rows], batch.pop(), strict=True))

    def _sample(self, index: int) -> Sample:
        index, count = operator.index(index), self._count()
        if not -count <= index < count:
            raise IndexError(f"there is no sample {index} among {count}")
        return self._sample_in_row(self._row(index % count))

    def _sample_in_row(self, row: int) -> Sample:
        sample = READY.get().get((id(self), row)) or self._fetch([row])[id(self), row]
        if isinstance(sample, BaseException):
            raise sample
        # The caller's code may change it, and the same sample may be made again.
        return {name: item[:] if type(item) is list else item for name, item in sample.items()}

    def __getitem__(self, index: int) -> Any:
        sample = self._sample(index)
        if self.transform is None:
            return sample
        key = sample["key"]
        try:
            return self.transform(sample)
        except Exception as error:
            self._name_sample(error, key)
            raise

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """`[self[index] for index in indices]`, with one fetch for all."""
        known = READY.get()
        wanted = {own for own in map(self._own_index, indices) if own is not None}
        missing = [row for row in sorted(wanted) if (id(self), row) not in known]
        with ready({**known, **self._fetch(missing)}):
            return [self._item(index) for index in indices]

    def _own_index(self, index: Any) -> int | None:
        """The row that `self[index]` will read, unless a subclass numbers samples its own way."""
        count = self._count()
        try:
            return self._row(range(count)[operator.index(index)]) if len(self) == count else None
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
            planner = planner.with_piles(array("Q", self._table.piles()))
        steps = planner.steps(shuffle, seed, epoch, (rank, world_size), (0, []))
        wants = list(map(listed, fields))
        return _native.Consumer._start(self._table, steps, depth, wants, timeout)

    def _is_plain(self) -> bool:
        """Whether samples come as they were fetched, with none of the caller's code run."""
        return self.transform is None and type(self).__getitem__ is Source.__getitem__

    def _check_is_plain(self, user: str) -> None:
        if not self._is_plain() or self._select is not None:
            raise ValueError(
                f"{user} would bypass the `transform`, `select` or `__getitem__` of {self!r}"
            )
