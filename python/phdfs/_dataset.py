"""Map-style datasets."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _native
from ._batchable import READY, Sample
from ._checks import bounded, counted, listed
from ._config import STAGED, ConfigPath, config_path, store_path
from ._source import Select, Source, Spec

Texts = str | Iterable[str]


def _field_texts(fields: Mapping[str, Texts] | Texts) -> list[str]:
    if isinstance(fields, Mapping):
        return [f"{name}={pattern}" for name in listed(fields) for pattern in listed(fields[name])]
    return listed(fields)


def _joined_keys(keys: Texts) -> str:
    keys = listed(keys)
    joined = "\0".join([*keys, ""])
    if joined.count("\0") != len(keys):
        raise ValueError("a key cannot hold a NUL character")
    return joined


class Stored(Source):
    """The samples of one path."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        fields: Mapping[str, Texts] | Texts | None = None,
        keys: Texts | None = None,
        include: Texts = (),
        exclude: Texts = (),
        drop_incomplete: bool = False,
        select: Select | None = None,
        transform: Callable[[Sample], Any] | None = None,
        views: bool = False,
        version: int | None = None,
        config: ConfigPath = None,
    ) -> None:
        path = store_path(bounded(os.fspath(path)))
        spec = Spec(
            config=None if path.startswith(STAGED) else config_path(config),
            path=path,
            version=None if version is None else counted("version", version, bits=64),
            fields=None if fields is None else _field_texts(fields),
            include=listed(include),
            exclude=listed(exclude),
            keys=None if keys is None else _joined_keys(keys),
            drop_incomplete=drop_incomplete,
        )
        super().__init__([spec], transform, select, views)
        try:
            table = self._reopen()
        except FileNotFoundError as error:
            if os.path.isdir(path):
                error.add_note(f"{path} was looked for in the cluster. `phdfs put` stores it.")
            raise
        if lacking := table.missing_files():
            warnings.warn(f"{path} lacks files that could not be packed: {lacking}", stacklevel=2)

    def _open(self) -> _native.Table:
        return _native.Table.open(self._specs[0], self._views)

    @property
    def path(self) -> str:
        """The path that was opened."""
        return self._specs[0].path

    @property
    def version(self) -> int:
        """The version that is being read."""
        return self._rows.opened()[0][1]

    def __repr__(self) -> str:
        spec = self._specs[0]
        return f"{type(self).__name__}({spec.path!r}, version={spec.version})"


class Dataset(Stored):
    """A dataset, a snapshot (`/ds@name`) or a directory of either, as it was when opened.

    A sample is a dict of `key` and `data`, or of `key` and one item for each field. Indices follow
    the bytewise order of the keys.

    Args:
        path: What to open. `file://DIR` is a staged copy, which needs no cluster or config.
        fields: Patterns that join files into samples, such as `{"image": "{}.jpg"}`, in place of
            those that the dataset remembers. With `{}`, each file is a sample.
        keys: Only these samples, in this order.
        include: Only the files that match one of these globs.
        exclude: None of the files that match one of these globs.
        drop_incomplete: Leave out samples that lack a required field. `dropped_samples` counts
            them.
        select: `select(key, names, rng)` gives those of a list field's `names` to fetch.
        transform: Applied to each whole sample.
        views: Give contents as read-only `memoryview`s of the buffers they arrived in.
        version: An earlier version, which a pin or snapshot must still keep.
        config: The client's config file. By default, the one that `PHDFS_CONFIG` names.
    """

    def read(self, path: str) -> Any:
        """The contents of the file at `path`, below the dataset. It need not be in a sample."""
        row = None if self._rows.has_fields() else self._rows.find(path)
        if row is not None and (id(self), row) in READY.get():
            return self._sample_in_row(row)["data"]
        return self.read_many([path])[0]

    def read_many(self, paths: Iterable[str]) -> list[Any]:
        """The contents of many files, far faster than one at a time."""
        return self._rows.read_many(listed(paths))


class Join(Source):
    """Named datasets, joined by key. The first decides which samples there are, and their order.

    A source with at most one field gives a sample one item, named as the source is. One with more
    gives an item `source.field` for each. A key that a later source lacks is an error, unless
    `drop_incomplete` is set. The other arguments are those of `Dataset`.
    """

    def __init__(
        self,
        sources: Mapping[str, Dataset],
        *,
        drop_incomplete: bool = False,
        select: Select | None = None,
        transform: Callable[[Sample], Any] | None = None,
        views: bool = False,
    ) -> None:
        if not isinstance(sources, Mapping):
            raise TypeError('a join needs named sources, as in {"image": dataset}')
        for name, source in sources.items():
            if not isinstance(source, Dataset):
                raise TypeError(f"the source {name!r} is not a phdfs.Dataset")
            source._check_is_plain("a join")
        super().__init__([s._specs[0] for s in sources.values()], transform, select, views)
        self._names = listed(sources)
        self._drop_incomplete = drop_incomplete
        self._adopt(self._join(source._table for source in sources.values()))

    def _join(self, tables: Iterable[_native.Table]) -> _native.Table:
        named = list(zip(self._names, tables, strict=True))
        return _native.Table.join(named, self._drop_incomplete, self._views)

    def _open(self) -> _native.Table:
        return self._join(_native.Table.open(spec, False) for spec in self._specs)

    def __repr__(self) -> str:
        paths = {name: spec.path for name, spec in zip(self._names, self._specs, strict=True)}
        return f"{type(self).__name__}({paths})"
