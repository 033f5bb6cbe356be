"""What an fsspec `mv` moves where.

The base class moves by `copy`, which drops directories from the target's paths for some lists and
globs, and so replaces files that were never named.
"""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from fsspec.utils import stringify_path

if TYPE_CHECKING:
    from .filesystem import FileSystem


class Move(NamedTuple):
    source: str
    target: str
    is_dir: bool


def plan(
    fs: "FileSystem", sources: Any, target: Any, recursive: bool, maxdepth: int | None
) -> list[Move]:
    """Each file and directory that changes its place, parents first. It raises before any does."""
    many = isinstance(sources, list | tuple)
    sources = list(map(stringify_path, sources if many else [sources]))
    if isinstance(target, list | tuple):
        if len(sources) != len(target):
            raise ValueError(f"cannot move {len(sources)} paths to {len(target)} targets")
        pairs = list(zip(sources, map(stringify_path, target), strict=True))
    else:
        pairs = [(source, stringify_path(target) + "/" * many) for source in sources]
    moves = sorted({move for pair in pairs for move in _moves(fs, *pair, recursive, maxdepth)})

    leaving = {move.source for move in moves if move.source != move.target}
    taken: dict[str, bool] = {}
    for source, to, is_dir in moves:
        # Directories merge.
        is_clash = to in taken and not (is_dir and taken[to])
        if is_clash or not leaving.isdisjoint([to, *map(str, PurePosixPath(to).parents)]):
            raise ValueError(f"cannot move {source} to {to}: that is part of the move")
        if fs._kind(to) == ("file" if is_dir else "directory"):
            raise FileExistsError(f"cannot move {source} to {to}: only one is a directory")
        taken[to] = is_dir
    return [move for move in moves if move.source != move.target]


def _moves(
    fs: "FileSystem", source: str, target: str, recursive: bool, maxdepth: int | None
) -> Iterator[Move]:
    name, to = map(PurePosixPath, fs._strip_protocol([source, target]))
    if fs._is_glob(source):
        base = fs._literal_start(name)
    else:
        base, is_dir = name, fs.info(source)["type"] == "directory"
        if is_dir and not recursive and name != to:
            raise IsADirectoryError(f"{name} is a directory")
        # As in `cp`, a directory that is written with a slash stands for what it holds.
        is_into = name != to and (target.endswith("/") or fs.isdir(target))
        if is_into and not source.endswith("/"):
            to /= name.name
    for path in fs.expand_path(source, recursive, maxdepth):
        is_dir = fs.isdir(path)
        if recursive or not is_dir:
            yield Move(path, str(to / PurePosixPath(path).relative_to(base)), is_dir)
