"""Changing a dataset in one step, seeing what has changed, and going back."""

import os
import warnings
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from . import _native
from ._config import ConfigPath, config_path

Location = str | os.PathLike[str]


class Difference(NamedTuple):
    """A file, by its path from the top of the trees, and `"added"`, `"removed"` or `"changed"`."""

    path: str
    change: str


class LogEntry(NamedTuple):
    """A command, and the version that it made."""

    version: int
    time: datetime
    user: str
    summary: str


def _history(config: ConfigPath) -> _native.History:
    return _native.History(config_path(config))


def _location(path: Location) -> str:
    """A `pathlib.Path` is always on this machine."""
    return path if isinstance(path, str) else f"file://{os.path.abspath(os.path.expanduser(path))}"


def _patterns(patterns: str | Iterable[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def counts_of(report: tuple[dict[str, int], list[str]]) -> dict[str, int]:
    for warning in report[1]:
        warnings.warn(warning, stacklevel=3)
    return report[0]


def sync(
    source: Location,
    dest: Location,
    *,
    delete: bool = False,
    checksum: bool = False,
    dry_run: bool = False,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    fields: Mapping[str, str] | None = None,
    config: ConfigPath = None,
) -> dict[str, int]:
    """Makes `dest` like `source`, as `phdfs sync` does.

    It counts `files`, `bytes`, `already_there`, `deleted` and `excluded`. If a file fails, it
    raises once the others are copied.
    """
    declared = [f"{name}={pattern}" for name, pattern in (fields or {}).items()]
    patterns = [_patterns(include), _patterns(exclude), declared]
    flags = [bool(delete), bool(checksum), bool(dry_run)]
    return counts_of(_history(config).sync(_location(source), _location(dest), flags, patterns))


def diff(
    a: Location, b: Location, *, checksum: bool = False, config: ConfigPath = None
) -> list[Difference]:
    """The files in which `b` differs from `a`, as `phdfs diff` lists them."""
    return [Difference(*row) for row in _history(config).diff(_location(a), _location(b), checksum)]


def copy(
    source: str, dest: str, *, keys: Iterable[str] | None = None, config: ConfigPath = None
) -> dict[str, int]:
    """Copies the stored `source` to the path `dest`: all of it, or the samples with `keys`."""
    chosen = None if keys is None else _patterns(keys)
    return counts_of(_history(config).copy([(source, dest)], chosen))


def restore(path: str, version: int | None = None, *, config: ConfigPath = None) -> dict[str, int]:
    """Makes a dataset, or a path in it, what it was in `/dataset@snapshot` or in `version`."""
    return counts_of(_history(config).restore(path, version))


def undelete(path: str, *, config: ConfigPath = None) -> dict[str, int]:
    """Brings back a deleted dataset, or what was last deleted at or below `path`."""
    return counts_of(_history(config).undelete(path))


def log(dataset: str, *, config: ConfigPath = None) -> list[LogEntry]:
    """The commands that have changed a dataset, the newest first."""
    return [
        LogEntry(version, datetime.fromtimestamp(time, UTC), user, summary)
        for version, time, user, summary in _history(config).log(dataset)
    ]


def create_snapshot(dataset: str, name: str, *, config: ConfigPath = None) -> int:
    """Keeps a dataset as it is now, to be read as `/dataset@name`, and gives that version."""
    return _history(config).create_snapshot(dataset, name)


def delete_snapshot(dataset: str, name: str, *, config: ConfigPath = None) -> None:
    """Deletes a snapshot. Readers that have it open are not disturbed."""
    _history(config).delete_snapshot(dataset, name)


def snapshots(dataset: str, *, config: ConfigPath = None) -> dict[str, int]:
    """The version of each of a dataset's snapshots."""
    return dict(_history(config).snapshots(dataset))
