"""Finding classes and images among a dataset's files, in the order that torchvision would."""

import functools
import os
import posixpath
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import Any

from .. import _native
from .._checks import brief, listed
from .._source import Spec

# No file has this name, so a glob that matches it in a directory matches all that is there.
ANY_NAME = "\0" * 8


class Folder:
    """The files below an opened directory. A file's `row` is its index in `files`."""

    def __init__(self, root: str | os.PathLike[str], spec: Spec, files: _native.Table) -> None:
        self.files = files
        self._spec = spec
        self.path, self.version = files.opened()[0]
        dataset, _, self._top = self.path[1:].partition("/")
        self._dataset = f"/{dataset}"
        # A script may build paths from the root as it wrote it, or take them from `samples`.
        self._spellings = [(os.fspath(root).rstrip("/"), self._top), (self._dataset, "")]

    def path_of(self, row: int) -> str:
        return f"{self._dataset}/{self.files.key(row)}"

    def _key_of(self, path: str | os.PathLike[str]) -> str:
        path = os.fspath(path)
        for start, key in self._spellings:
            if f"{path}/".startswith(f"{start}/"):
                return posixpath.normpath(f"/{key}{path.removeprefix(start)}").lstrip("/")
        raise self._missing(path)

    def row_of(self, path: str | os.PathLike[str]) -> int:
        row = self.files.find(self._key_of(path))
        if row is None:
            raise self._missing(os.fspath(path))
        return row

    def _missing(self, path: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"{brief(path)} is not among the files that were opened in {self.path}; to put two "
            "folders together, add their datasets"
        )

    @functools.cached_property
    def _listing(self) -> _native.Listing:
        return _native.Listing(self.files, self._top)

    @functools.cached_property
    def _dirs_within(self) -> dict[str, list[str]]:
        """For each directory, those at and below it that hold files, in sorted order."""
        within = defaultdict(list)
        for directory in self._listing.dirs():
            for above in PurePosixPath("/", directory, "file").parents:
                within[str(above)[1:]].append(directory)
        return dict(within)

    def class_names(self, directory: str | os.PathLike[str]) -> list[str]:
        """The directories in `directory`, except macOS's own and those that the filter excludes.

        One that is only left without images stays, or the later classes would get other indices.
        """
        parent = self._key_of(directory)
        dirs = [key for key in self.files.dirs() if key and posixpath.dirname(key) == parent]
        probes = [f"{key[len(self._top) :].lstrip('/')}/{ANY_NAME}" for key in dirs]
        is_kept = _native.Table.accepts([], self._spec.exclude, probes)
        is_included = _native.Table.accepts(self._spec.include, [], probes)
        names = [
            posixpath.basename(key)
            for key, kept, included in zip(dirs, is_kept, is_included, strict=True)
            if key in self._dirs_within or (kept and (included or not any(is_included)))
        ]
        return sorted(name for name in names if not _native.is_macos_file(name))

    def images(
        self,
        directory: str | os.PathLike[str],
        class_to_idx: dict[str, Any],
        extensions: str | Iterable[str] | None,
        is_valid_file: Callable[[str], bool] | None,
        allow_empty: bool,
    ) -> list[tuple["array[int]", Any]]:
        """For each class in sorted order, the rows of its images and its target."""
        if not class_to_idx:
            raise ValueError("`class_to_idx` needs at least one class")
        if (extensions is None) == (is_valid_file is None):
            raise ValueError("give one of `extensions` and `is_valid_file`")
        endings = None if extensions is None else listed(extensions)
        found = {}
        for name in sorted(class_to_idx):
            dirs = self._dirs_within.get(self._key_of(os.path.join(directory, name)), [])
            rows = array("I", self._listing.rows(dirs, endings))
            if is_valid_file is not None:
                rows = array("I", (row for row in rows if is_valid_file(self.path_of(row))))
            found[name] = rows
        if not allow_empty and (empty := [name for name, rows in found.items() if not rows]):
            raise FileNotFoundError(
                f"{self.path} has no images of the classes {empty}; see allow_empty"
            )
        return [(rows, class_to_idx[name]) for name, rows in found.items()]
