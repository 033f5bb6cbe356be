"""Samples that have keys, and choosing some of them: by a slice, a table or a split."""

import functools
import hashlib
import itertools
import warnings
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast, overload

from . import _native
from ._batchable import Batchable, Place, Sample, checked_index
from ._checks import brief, counted

if TYPE_CHECKING:
    from ._columns import Columns

Transform = Callable[[Any], Any]


class Keys(Sequence[str]):
    """The samples' keys, which stay in the memory that processes share until one is asked for."""

    def __init__(self, source: "Samples") -> None:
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
        return isinstance(key, str) and self._source._find(key) is not None

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        found = self._source._find(value)
        if found is None:
            raise ValueError(f"there is no sample with the key {brief(value)}")
        if found in range(len(self))[start:stop]:
            return found
        return super().index(value, start, len(self) if stop is None else stop)

    def __repr__(self) -> str:
        return f"<{len(self)} keys, from {self[:3]}>"


class Samples(Batchable):
    """What datasets, joins, rows, windows and choices among any of them have in common."""

    # The splits that it has come from.
    _splits = 0

    def _count(self) -> int:
        """Its length, whatever a subclass says."""
        raise NotImplementedError

    def _key(self, index: int) -> str:
        raise NotImplementedError

    def _find(self, key: str) -> int | None:
        found = self._find_all([key])[0]
        return None if found < 0 else found

    def _find_all(self, keys: Sequence[str]) -> Sequence[int]:
        """The first index of each key, or -1."""
        raise NotImplementedError

    def _origin(self) -> tuple[_native.Table, Sequence[int] | None]:
        """The table that has the samples, and their numbers in it unless they are all."""
        raise NotImplementedError

    def _item_names(self) -> list[str]:
        """The items of a sample, before any transform."""
        raise NotImplementedError

    def _is_raw(self) -> bool:
        """Whether samples have just those items, since none of the caller's code is run on them."""
        raise NotImplementedError

    def _with_columns(self, index: int, columns: Sample) -> Any:
        """`self[index]`, of a sample to which `columns` are added before it is transformed."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self._count()

    def _index(self, index: Any) -> int:
        """The number from 0 that an index or a key stands for."""
        if not isinstance(index, str):
            return checked_index(index, self._count())
        if (found := self._find(index)) is None:
            raise KeyError(f"{self!r} has no sample with the key {brief(index)}")
        return found

    def _slice(self, part: slice) -> "View":
        return View(self, functools.partial(_sliced, part), f"[{part.start}:{part.stop}]")

    def _check_numbering(self) -> None:
        if len(self) != self._count():
            raise ValueError(f"{self!r} numbers its samples its own way, so they have no keys")

    @property
    def keys(self) -> Keys:
        """The samples' keys, in index order."""
        return Keys(self)

    def with_table(
        self,
        table: Any,
        on: str = "key",
        *,
        transform: Transform | None = None,
        drop_incomplete: bool = False,
    ) -> "View":
        """The samples that the column `on` of `table` names, in its order, with its other columns.

        Args:
            table: From pandas, Polars, DuckDB or pyarrow, or anything else that `pyarrow.table`
                takes.
            on: The column of keys. A key may come more than once.
            transform: Applied to each sample after the dataset's own, which also sees the columns.
            drop_incomplete: Leave out the rows whose key names no sample, where that is an error.
        """
        from ._columns import Columns

        self._check_numbering()
        columns = Columns(table, on)
        if taken := sorted(set(columns.names) & set(self._item_names())):
            raise ValueError(
                f"the samples of {self!r} have {taken[0]!r} already: rename or drop that column"
            )
        choose = functools.partial(_named, columns, drop_incomplete)
        return View(self, choose, ".with_table(...)", columns=columns, transform=transform)

    @overload
    def split(self, shares: Mapping[str, float], seed: int = 0) -> "dict[str, View]": ...
    @overload
    def split(self, shares: Sequence[float], seed: int = 0) -> "list[View]": ...
    def split(self, shares: Any, seed: int = 0) -> Any:
        """Divides the samples by chance, as in `train, val = dataset.split([0.9, 0.1])`.

        Its key and `seed` alone decide a sample's side, so it stays there when the dataset grows.
        Named shares give a dict.
        """
        if isinstance(shares, Mapping):
            return dict(zip(shares, self.split(list(shares.values()), seed), strict=True))
        if isinstance(shares, int | float):
            raise TypeError("`split` needs a share for each side, such as [0.9, 0.1]")
        self._check_numbering()
        shares, seed = list(shares), counted("seed", seed, bits=64)
        sides = [
            View(self, functools.partial(_side, shares, seed, at), f".split(...)[{at}]", indices)
            for at, indices in enumerate(_sides(shares, seed, self))
        ]
        for side, share in zip(sides, shares, strict=True):
            side._splits += 1
            if share and not len(side):
                warnings.warn(f"{side!r} has none of the {len(self)} samples", stacklevel=2)
        return sides


def _sliced(part: slice, samples: Samples) -> Sequence[int]:
    return range(len(samples))[part]


def _sides(shares: list[float], seed: int, samples: Samples) -> list[Sequence[int]]:
    table, among = samples._origin()
    packed = None if among is None else array("q", among).tobytes()
    return [array("q", side) for side in table.split(shares, seed, samples._splits, packed)]


def _side(shares: list[float], seed: int, side: int, samples: Samples) -> Sequence[int]:
    return _sides(shares, seed, samples)[side]


def _named(columns: "Columns", drops: bool, samples: Samples) -> Sequence[int]:
    """The index that each row names, or -1."""
    if isinstance(samples, View) and samples._repeats_keys():
        raise ValueError(
            f"some keys name several samples of {samples!r}: join the tables before `with_table`"
        )
    found = array("q")
    for keys in columns.keys():  # noqa: SIM118
        found.extend(samples._find_all(keys))
    if (missing := found.count(-1)) and (not drops or missing == len(found)):
        row = found.index(-1)
        example = f", and are like {samples._key(0)!r}" if samples._count() else ""
        raise FileNotFoundError(
            f"{samples!r} has no sample with the key {brief(columns.key(row))} of row {row} "
            f"({missing} of {len(found)} rows name none); keys start below the dataset's "
            f"name{example}"
        )
    return found


class View(Samples):
    """Some of a dataset's samples. They are chosen again if it moves to another version."""

    def __init__(
        self,
        base: Samples,
        choose: Callable[[Samples], Sequence[int]],
        description: str,
        chosen: Sequence[int] | None = None,
        *,
        columns: "Columns | None" = None,
        transform: Transform | None = None,
    ) -> None:
        self.transform = transform
        self._base, self._choose, self._description = base, choose, description
        self._columns, self._splits = columns, base._splits
        self._choose_again(chosen)

    def _choose_again(self, chosen: Sequence[int] | None = None) -> None:
        self._indices = self._choose(self._base) if chosen is None else chosen
        # Each sample's row in the table.
        self._rows: Sequence[int] = range(len(self._indices))
        self._dropped = 0 if self._columns is None else self._indices.count(-1)
        if self._dropped:
            is_found = [index >= 0 for index in self._indices]
            self._rows = array("q", itertools.compress(self._rows, is_found))
            self._indices = array("q", itertools.compress(self._indices, is_found))
        for name in "_positions", "_digest":
            vars(self).pop(name, None)

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        """The first index of each sample of the origin's table."""
        numbers = self._origin()[1] or []
        return dict(zip(reversed(numbers), reversed(range(len(numbers))), strict=True))

    def _repeats_keys(self) -> bool:
        return len(set(self._origin()[1])) < self._count()

    @functools.cached_property
    def _digest(self) -> bytes:
        indices = self._indices
        described = indices if isinstance(indices, array) else repr(indices).encode()
        digest = hashlib.sha256(described)
        # Rows with the same key are told apart only by their columns.
        if self._columns is not None and self._repeats_keys():
            for values in self._columns.values():
                digest.update(repr(values).encode())
        return digest.digest()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_positions"}

    def _parts(self) -> Sequence[Any]:
        return [self._base]

    def _count(self) -> int:
        return len(self._indices)

    def _key(self, index: int) -> str:
        return self._base._key(self._indices[index])

    def _origin(self) -> tuple[_native.Table, Sequence[int]]:
        table, among = self._base._origin()
        own = self._indices
        return table, own if among is None else array("q", map(among.__getitem__, own))

    def _source(self) -> Samples:
        return self._base._source() if isinstance(self._base, View) else self._base

    def _find_all(self, keys: Sequence[str]) -> Sequence[int]:
        return [self._positions.get(number, -1) for number in self._source()._find_all(keys)]

    def _item_names(self) -> list[str]:
        return self._base._item_names() + (self._columns.names if self._columns else [])

    def _place(self, index: Any) -> Place | None:
        try:
            return self._base._place(self._indices[index])
        except (TypeError, IndexError):
            return None

    def _is_raw(self) -> bool:
        return self.transform is None and self._base._is_raw()

    def _is_plain(self) -> bool:
        """Whether it hands on its base's samples as they are."""
        return self.transform is None and not (self._columns and self._columns.names)

    def _with_columns(self, index: int, columns: Sample) -> Any:
        if self._columns is not None:
            columns = self._columns.row(self._rows[index]) | columns
        sample = self._base._with_columns(self._indices[index], columns)
        return sample if self.transform is None else self.transform(sample)

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return self._slice(index)
        return self._with_columns(self._index(index), {})

    @property
    def sizes(self) -> Sequence[int]:
        """The bytes that are fetched for each sample, in index order."""
        table, numbers = self._origin()
        return array("Q", map(table.size, numbers))

    @property
    def indices(self) -> Sequence[int]:
        """Each sample's index in the dataset that it was chosen from."""
        return self._indices[:]

    @property
    def targets(self) -> list[Any]:
        """Each sample's class index, if it was chosen from an `ImageFolder`."""
        return list(map(cast(Any, self._base).targets.__getitem__, self._indices))

    @property
    def classes(self) -> list[str]:
        """The classes of the `ImageFolder` that it was chosen from."""
        return list(cast(Any, self._base).classes)

    @property
    def dropped_samples(self) -> int:
        """The number of the table's rows that `drop_incomplete` left out."""
        return self._dropped

    def __repr__(self) -> str:
        return f"{self._base!r}{self._description}"
