"""What datasets and joins have in common.

A sample is always handed out by `__getitem__`, so that a subclass's is honoured. Whoever has
fetched it ahead leaves it in `READY` for the length of that call.
"""

import contextlib
import operator
import random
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
# By the `id` of the source, and the index.
Fetched = Mapping[tuple[int, int], Sample | BaseException]

READY: ContextVar[Fetched] = ContextVar("READY", default=MappingProxyType({}))


@contextlib.contextmanager
def ready(samples: Fetched) -> Iterator[None]:
    token = READY.set(samples)
    try:
        yield
    finally:
        READY.reset(token)


def whole(name: str, number: Any) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"`{name}` must be a whole number, and is {number!r}") from None


def order_name(shuffle: bool | str | None) -> str:
    if isinstance(shuffle, str):
        return _native.shuffle_name(shuffle)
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


@dataclass(frozen=True, kw_only=True)
class Partition:
    """The place in a job that a staged copy was made for."""

    # Each rank's node.
    rank_nodes: list[int]
    node: int
    # The samples of all nodes together.
    total: int


class Keys(Sequence[str]):
    """The samples' keys, which stay in the memory that processes share until one is asked for."""

    def __init__(self, source: "Source") -> None:
        self._source = source

    def __len__(self) -> int:
        return len(self._source._table)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        key, found = self._source._table.key, range(len(self))[index]
        return key(found) if isinstance(found, int) else list(map(key, found))

    def __iter__(self) -> Iterator[str]:
        return map(self._source._table.key, range(len(self)))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._source._table.find(key) is not None

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        found = self._source._table.find(value)
        if found is None:
            raise ValueError(f"there is no sample with the key {value!r}")
        if found in range(len(self))[start:stop]:
            return found
        return super().index(value, start, len(self) if stop is None else stop)

    def __repr__(self) -> str:
        return f"<{len(self)} keys, from {self[:3]}>"


class Source:
    """Samples by index, at versions that do not change."""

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

    def _adopt(self, table: _native.Table) -> _native.Table:
        opened = zip(self._specs, table.opened(), strict=True)
        self._specs = [
            replace(spec, path=path if spec.config else spec.path, version=at)
            for spec, (path, at) in opened
        ]
        self._opened, self._derived = table, {}
        if self._views:
            # A worker drops a batch that it cannot pickle, and its loader then waits for ever.
            ForkingPickler.register(memoryview, lambda view: (bytes, (view.tobytes(),)))
        return table

    @property
    def _table(self) -> _native.Table:
        return self._adopt(self._open()) if self._opened is None else self._opened

    def _move_to(self, versions: Iterable[int]) -> None:
        specs = [replace(s, version=at) for s, at in zip(self._specs, versions, strict=True)]
        if specs != self._specs:
            self._specs = specs
            self._adopt(self._open())

    def _derive(self, name: str, make: Callable[[], Any]) -> Any:
        """Keeps a value until the version changes, and out of pickles."""
        if name not in self._derived:
            value = make()
            self._derived[name] = value
        return self._derived[name]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None, "_derived": {}}

    def __len__(self) -> int:
        return len(self._table)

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
        sizes: Sequence[int] = self._derive("sizes", lambda: array("Q", self._table.sizes()))
        return sizes

    @property
    def dropped_samples(self) -> int:
        """The number of samples that `drop_incomplete` left out."""
        return self._table.dropped_samples()

    @property
    def staged_partition(self) -> Partition | None:
        """The node layout, if these are only one node's samples."""
        found = self._table.partition()
        return found and Partition(rank_nodes=found[0], node=found[1], total=found[2])

    def _want(self, index: int, seed: int | None = None) -> Wanted:
        table, select = self._table, self._select
        if select is None:
            return table, index, None
        # Each list of a sample gets the same random numbers, so that frames and masks stay in step.
        seed = random.getrandbits(64) if seed is None else seed
        return (
            table,
            index,
            lambda names: list(select(table.key(index), names, random.Random(seed))),
        )

    def _fetch(self, indices: Sequence[int]) -> Fetched:
        batch = _native.Lookahead(0)
        batch.push([self._want(index) for index in indices])
        return dict(zip([(id(self), index) for index in indices], batch.pop(), strict=True))

    def _sample(self, index: int) -> Sample:
        index, count = operator.index(index), len(self._table)
        if not -count <= index < count:
            raise IndexError(f"there is no sample {index} among {count}")
        index %= count
        sample = READY.get().get((id(self), index)) or self._fetch([index])[id(self), index]
        if isinstance(sample, BaseException):
            raise sample
        return dict(sample)

    def __getitem__(self, index: int) -> Any:
        sample = self._sample(index)
        return sample if self.transform is None else self.transform(sample)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """`[self[index] for index in indices]`, with one fetch for all."""
        known = READY.get()
        wanted = {own for own in map(self._own_index, indices) if own is not None}
        missing = [index for index in sorted(wanted) if (id(self), index) not in known]
        with ready({**known, **self._fetch(missing)}):
            return [self[index] for index in indices]

    def _own_index(self, index: Any) -> int | None:
        """The sample that `self[index]` will read, unless a subclass numbers them its own way."""
        count = len(self._table)
        try:
            return range(count)[operator.index(index)] if len(self) == count else None
        except (TypeError, IndexError):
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
        tail: str = "pad",
        timeout: float = 600.0,
    ) -> list[_native.Consumer]:
        """Fetches an epoch once for several consumers, one for each argument in `fields`.

        Each iterates over the same batches: lists of samples that hold `key` and the fields it
        asked for. At most `depth` batches are held, so a consumer that far ahead of another waits,
        for up to `timeout` seconds. One that is closed or dropped holds back nobody.
        """
        self._check_is_plain("consumers")
        shuffle = order_name(shuffle)
        planner = _native.Planner(len(self), batch_size, tail, False).with_partition(self._table)
        if shuffle.startswith("piles"):
            planner = planner.with_piles(array("Q", self._table.piles()))
        steps = planner.steps(shuffle, seed, epoch, (rank, world_size), (0, []))
        wants = [[names] if isinstance(names, str) else list(names) for names in fields]
        return _native.Consumer._start(self._table, steps, depth, wants, timeout)

    def _is_plain(self) -> bool:
        """Whether samples come as they were fetched, with none of the caller's code run."""
        return self.transform is None and type(self).__getitem__ is Source.__getitem__

    def _check_is_plain(self, user: str) -> None:
        if not self._is_plain() or self._select is not None:
            raise ValueError(
                f"{user} would bypass the `transform`, `select` or `__getitem__` of {self!r}"
            )
