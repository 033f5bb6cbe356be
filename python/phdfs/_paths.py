"""Which paths an argument of an fsspec call stands for.

fsspec takes any path with `*`, `?` or `[` for a glob, so that `take[1].wav` means `take1.wav`. Here
a path that exists stands for itself, in the cluster and on the local side of a transfer.
"""

import glob
import os
import re
from pathlib import PurePosixPath
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractFileSystem
from fsspec.utils import other_paths, stringify_path

from ._checks import brief


class LiteralPaths(AbstractFileSystem):  # type: ignore[misc]
    """A filesystem in which the start of a path is no glob for as far as it exists."""

    def _is_glob(self, path: str) -> bool:
        return glob.has_magic(path) and not self.exists(path)

    def _literal_start(self, pattern: PurePosixPath) -> PurePosixPath:
        """All of `pattern` before its first wildcard."""
        start = PurePosixPath("/")
        for name in pattern.parts[1:]:
            # A file that is called `*` must not hide the others in its directory.
            if glob.has_magic(name) and ("*" in name or not self.exists(str(start / name))):
                break
            start /= name
        return start

    def glob(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        pattern = PurePosixPath(self._strip_protocol(path))
        start = self._literal_start(pattern)
        escaped = PurePosixPath(glob.escape(str(start)), pattern.relative_to(start))
        slash = "/" * stringify_path(path).endswith("/")
        if start == pattern:
            found = {str(start): self.info(str(start))} if self.exists(str(start)) else {}
            return found if options.get("detail") else list(found)
        return super().glob(f"{escaped}{slash}", maxdepth, **options)

    def expand_path(
        self, path: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> list[str]:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        found: set[str] = set()
        for typed in map(stringify_path, [path] if isinstance(path, str | os.PathLike) else path):
            if self._is_glob(typed):
                roots, depth = self.glob(typed, maxdepth), maxdepth and maxdepth - 1
            else:
                roots, depth = [self._as_typed(typed)], maxdepth
            for root in roots:
                below = self.find(root, depth, True) if recursive and depth != 0 else [root]
                if not below:
                    raise FileNotFoundError(f"{root} does not exist")
                found.update(below)
        if not found:
            raise FileNotFoundError(f"nothing matches {brief(path)}")
        return sorted(found)

    def _as_typed(self, path: str) -> str:
        """The path's one spelling, unless it was typed as a directory and is a file."""
        if stringify_path(path).endswith(("/", "/.")) and self.isfile(path):
            raise NotADirectoryError(f"{self._strip_protocol(path)} is not a directory")
        return str(self._strip_protocol(path))


class LocalFiles(LiteralPaths, LocalFileSystem):  # type: ignore[misc]
    """The local side of `get` and `put`."""

    def walk(self, path: str, *args: Any, **options: Any) -> Any:
        # By default a directory that cannot be read would be left out of a `put` without a word.
        return super().walk(path, *args, **{**options, "on_error": "raise"})


def _each(paths: Any) -> list[str]:
    listed = paths if isinstance(paths, list | tuple) else [paths]
    return [stringify_path(path) for path in listed if isinstance(path, str | os.PathLike)]


def check_local(paths: Any) -> None:
    """Refuses a URL as a local path. fsspec would take `s3://b` for a directory called `s3:`."""
    for path in _each(paths):
        if re.match("(?!(file|local)://)[A-Za-z0-9+-]+://", path):
            why = "it is a URL, and this takes a path on this machine"
            raise ValueError(f"invalid path {brief(path)}: {why}")


def check_not_staged(paths: Any) -> None:
    """Refuses a staged copy as a source, since nobody means to store the files it is made of."""
    for path in map(LocalFiles._strip_protocol, _each(paths)):
        if all(os.path.isfile(f"{path}/phdfs.{part}") for part in ("json", "data")):
            raise ValueError(
                f"invalid source {brief(path)}: it is a staged copy, and not a folder of files; "
                "`phdfs mount file://DIR` shows its files as a folder"
            )


def copied_paths(
    source_fs: LiteralPaths,
    source: Any,
    target_fs: LiteralPaths,
    target: Any,
    recursive: bool,
    maxdepth: int | None,
) -> tuple[list[Any], list[Any]]:
    """What a `copy`, `get` or `put` takes, and where fsspec would put each."""
    if isinstance(source, list) and isinstance(target, list):
        sources, targets = source, target
    else:
        is_one = isinstance(source, str)
        sources = source_fs.expand_path(source, recursive, maxdepth)
        if is_one and (not recursive or maxdepth is not None):
            sources = [path for path in sources if not source_fs.isdir(path)]
        if not sources:
            return [], []
        if isinstance(target, list | tuple):
            targets = list(target)
        elif hasattr(target, "write"):
            targets = [target]
        else:
            is_dir = stringify_path(target).endswith("/") or target_fs.isdir(target)
            if is_one and source_fs._is_glob(source):
                keeps_name = len(sources) == 1
            else:
                # As in `cp`, a directory that is written with a slash stands for what it holds.
                keeps_name = is_one and is_dir and not source.endswith("/")
            target = target_fs._strip_protocol(target)
            targets = other_paths(sources, target, exists=keeps_name, flatten=not is_one)
    if len(sources) != len(targets):
        raise ValueError(f"cannot copy {len(sources)} paths to {len(targets)} targets")
    first: dict[Any, Any] = {}
    for path, to in zip(sources, targets, strict=True):
        if first.setdefault(to, path) != path and not source_fs.isdir(path):
            raise ValueError(f"cannot copy both {first[to]} and {path} to {to}")
    return sources, targets
