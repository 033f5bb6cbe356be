"""Datasets whose samples can be fetched ahead of being asked for.

A sample is always handed out by `__getitem__`, so that a subclass's is honoured. Whoever has
fetched it ahead leaves it in `READY` for the length of that call.
"""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native

if TYPE_CHECKING:
    from ._source import Source

T = TypeVar("T")
Sample = dict[str, Any]
# A source, and a sample's row in it.
Place = tuple["Source", int]
# By the `id` of the source, and the sample's row.
Fetched = Mapping[tuple[int, int], Sample | BaseException]

READY: ContextVar[Fetched] = ContextVar("READY", default=MappingProxyType({}))


@contextlib.contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def fetch(places: Sequence[Place], seed: int | None = None) -> Fetched:
    """Fetches samples together. `seed` is for a source's `select`."""
    if not places:
        return {}
    # With a smaller budget, the batch would be cut into several requests to each datanode.
    batch = _native.Lookahead(places[0][0]._rows.memory_budget())
    batch.push([source._want(row, seed) for source, row in places])
    return dict(zip([(id(source), row) for source, row in places], batch.pop(), strict=True))


def checked_index(index: Any, count: int) -> int:
    """`index` as a number from 0, where a negative one counts from the end."""
    number = operator.index(index)
    if not -count <= number < count:
        raise IndexError(f"there is no sample {number} among {count}")
    return number % count


class Batchable:
    """A map-style dataset that can tell which stored sample an index will read."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError

    def _place(self, index: Any) -> Place | None:
        """What `self[index]` will read. If that is unknown, it is left to do so."""
        raise NotImplementedError

    def _parts(self) -> Sequence[Any]:
        """The datasets that it reads from."""
        return []

    def _item(self, index: Any) -> Any:
        """`self[index]`, with the sample named if the caller's code fails on it."""
        try:
            return self[index]
        except Exception as error:
            if place := self._place(index):
                place[0]._name_sample(error, place[0]._rows.key(place[1]))
            raise

    def __getitems__(self, indices: Iterable[Any]) -> list[Any]:
        """`[self[index] for index in indices]`, with one fetch for all."""
        indices, known = list(indices), READY.get()
        wanted = {(id(at[0]), at[1]): at for at in map(self._place, indices) if at}
        missing = [wanted[name] for name in sorted(wanted) if name not in known]
        with holding(READY, {**known, **fetch(missing)}):
            return [self._item(index) for index in indices]

    def __add__(self, other: Any) -> Any:
        """A `ConcatDataset`, as with torch's own datasets."""
        from torch.utils.data import ConcatDataset

        parts: list[Any] = [self, other]
        return ConcatDataset(parts)
