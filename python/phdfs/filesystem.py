"""The fsspec filesystem. `phdfs://ds/dir/file` names the file `/ds/dir/file`."""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any

import fsspec
from fsspec.callbacks import DEFAULT_CALLBACK, Callback
from fsspec.core import get_compression
from fsspec.utils import stringify_path

from . import _moves, _native
from ._checks import bounded, brief
from ._config import ConfigPath, config_path
from ._file import Compressed, File, parts_of
from ._paths import LiteralPaths, LocalFiles, check_local, check_not_staged, copied_paths

__all__ = ["FileSystem"]

# These tell of a path. Any other error may hide files that exist, and is never passed over.
WRONG_PATH = FileNotFoundError, NotADirectoryError, IsADirectoryError

Info = dict[str, Any]
Upload = tuple[str, Iterable[bytes]]


def _info(entry: tuple[str, bool, int, float, int, int | None, str | None]) -> Info:
    name, is_dir, size, mtime, mode, crc32c, blake3 = entry
    kind = "directory" if is_dir else "file"
    return dict(
        name=name, type=kind, size=size, mtime=mtime, mode=mode, crc32c=crc32c, blake3=blake3
    )


class FileSystem(LiteralPaths):
    """A cluster's files. `config` is the client's, by default the one `PHDFS_CONFIG` names.

    Each write closes a block, so store many files with one `put` or one `pipe` of a dict.
    """

    protocol = "phdfs"
    root_marker = "/"
    # Instances cost nothing, and a cached one would outlive a change of PHDFS_CONFIG.
    cachable = False

    def __init__(self, config: ConfigPath = None, **options: Any) -> None:
        super().__init__(**options)
        self._store = _native.Store(config_path(config))
        self._history = _native.History(config_path(config))

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        # One spelling for each path, or a move could copy a file onto itself and then delete it.
        path = bounded(stringify_path(path))
        return str(PurePosixPath("/", path.removeprefix("phdfs://").lstrip("/")))

    def info(self, path: str, **_: Any) -> Info:
        return _info(self._store.stat(self._strip_protocol(path)))

    def _kind(self, path: str) -> str | None:
        # The base class would report a cluster that cannot be reached as a missing file.
        try:
            return str(self.info(path)["type"])
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self, path: str, **_: Any) -> bool:
        return self._kind(path) is not None

    def isdir(self, path: str) -> bool:
        return self._kind(path) == "directory"

    def isfile(self, path: str) -> bool:
        return self._kind(path) == "file"

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        entries = self._store.entries(self._strip_protocol(path), False)
        return [_info(entry) if detail else entry[0] for entry in entries]

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **options: Any,
    ) -> Any:
        if maxdepth is not None or not self.isdir(path):
            return super().find(path, maxdepth, withdirs, detail, **options)
        path = self._strip_protocol(path)
        entries = sorted([self._store.stat(path), *self._store.entries(path, True)])
        found = {entry[0]: _info(entry) for entry in entries if withdirs or not entry[1]}
        return found if detail else list(found)

    def walk(
        self,
        path: str,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: str | Callable[[OSError], None] = "omit",
        **options: Any,
    ) -> Iterator[Any]:
        """`on_error` is for a directory that does not exist. Any other failure is raised."""

        def handle(error: OSError) -> None:
            if on_error == "raise" or not isinstance(error, WRONG_PATH):
                raise error
            if callable(on_error):
                on_error(error)

        yield from super().walk(path, maxdepth, topdown, handle, **options)

    def mkdir(self, path: str, create_parents: bool = True, **_: Any) -> None:
        if create_parents:
            self.makedirs(path)
        else:
            self._store.mkdir(self._strip_protocol(path), False)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        path = self._strip_protocol(path)
        if not self.isdir(path):
            self._store.mkdir(path, True)
        elif not exist_ok:
            raise FileExistsError(f"{path} already exists")

    def rmdir(self, path: str) -> None:
        self._store.remove_dir(self._strip_protocol(path))

    def rm_file(self, path: str) -> None:
        self._store.remove(self._as_typed(path), False)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        is_whole = maxdepth is None
        found = self.expand_path(path, recursive=recursive and not is_whole, maxdepth=maxdepth)
        for one in reversed(found):
            if is_whole or not self.isdir(one):
                self._store.remove(one, recursive)
            elif not self.ls(one):
                self.rmdir(one)

    def mv(
        self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **_: Any
    ) -> None:
        """Takes one step, whatever the size, for one path to a new name in the same dataset."""
        if isinstance(path1, str) and isinstance(path2, str) and not path2.endswith("/"):
            source, target = self._strip_protocol([path1, path2])
            is_whole = source.split("/")[1] == target.split("/")[1] and maxdepth is None
            if is_whole and self.exists(source) and not self.exists(target):
                if target.startswith(f"{source}/"):
                    raise ValueError(f"cannot move {source} into itself, to {target}")
                self.makedirs(self._parent(target), exist_ok=True)
                self._store.rename(source, target)
                return
        moves = _moves.plan(self, path1, path2, recursive, maxdepth)
        self._copy((move.source, move.target) for move in moves)
        for move in reversed(moves):
            if not move.is_dir:
                self.rm_file(move.source)
            elif not self.ls(move.source):
                self.rmdir(move.source)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        path = self._strip_protocol(path)
        if start is None and end is None:
            return self._store.read_many([path])[0]
        start, end, _step = slice(start, end).indices(self.size(path))
        return self._store.read_range(path, start, end)

    def cat(
        self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any
    ) -> Any:
        if isinstance(path, list) and on_error == "raise" and not (recursive or options):
            paths = self.expand_path(path)
            return dict(zip(paths, self._store.read_many(paths), strict=True))
        if on_error == "raise":
            return super().cat(path, recursive, on_error, **options)
        paths = self.expand_path(path, recursive)
        if not isinstance(path, list) and paths == [self._strip_protocol(path)]:
            return self.cat_file(path, **options)
        found: dict[str, bytes | OSError] = {}
        for one in paths:
            # No other error is returned, since a mapper would take it for a missing key.
            try:
                found[one] = self.cat_file(one, **options)
            except WRONG_PATH as error:
                if on_error == "return":
                    found[one] = error
        return found

    def _write(self, uploads: Iterable[Upload], mode: str = "overwrite") -> None:
        by_dataset: dict[str, list[Upload]] = defaultdict(list)
        for path, parts in uploads:
            path = self._strip_protocol(path)
            if mode == "create" and self.exists(path):
                raise FileExistsError(f"{path} already exists")
            dataset, _, inner = path[1:].partition("/")
            if not inner:
                raise ValueError(f"invalid path {brief(path)}: a file must be inside a dataset")
            by_dataset[dataset].append((inner, parts))
        for dataset, files in by_dataset.items():
            self._store.write(f"/{dataset}", files, mode != "create")

    def pipe_file(self, path: str, value: Any, mode: str = "overwrite", **_: Any) -> None:
        self.pipe({path: value}, mode=mode)

    def pipe(self, path: Any, value: Any = None, mode: str = "overwrite", **_: Any) -> None:
        files = path if isinstance(path, Mapping) else {path: value}
        if any(data is None for data in files.values()):
            raise TypeError("`pipe` needs the bytes to write")
        if self._intrans:
            for one, data in files.items():
                super().pipe_file(one, data, mode)
        else:
            self._write([(one, parts_of(io.BytesIO(data))) for one, data in files.items()], mode)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        check_local(lpath)
        check_not_staged(lpath)
        sources, targets = copied_paths(LocalFiles(), lpath, self, rpath, recursive, maxdepth)
        uploads: list[Upload] = []
        super().put(sources, targets, callback=callback, uploads=uploads, **options)
        self._write(uploads, options.get("mode", "overwrite"))

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Callback = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        check_local(lpath)
        sources, targets = copied_paths(self, rpath, LocalFiles(), lpath, recursive, maxdepth)
        super().get(sources, targets, callback=callback, **options)

    def get_file(self, rpath: str, lpath: Any = None, *args: Any, **options: Any) -> None:
        check_local(lpath)
        super().get_file(rpath, lpath, *args, **options)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        **options: Any,
    ) -> None:
        sources, targets = copied_paths(self, path1, self, path2, recursive, maxdepth)
        self._copy(zip(sources, targets, strict=True), on_error or "raise")

    def _copy(self, pairs: Iterable[tuple[str, str]], on_error: str = "raise") -> None:
        """Copies files in one step. A directory is only made, since its files come by name."""
        files = []
        for source, target in (self._strip_protocol(list(pair)) for pair in pairs):
            kind = self.info(source)["type"] if on_error == "raise" else self._kind(source)
            if kind == "directory":
                self.makedirs(target, exist_ok=True)
            elif kind and source != target:
                files.append((source, target))
        self._history.copy(files, None)

    def put_file(
        self,
        lpath: str,
        rpath: str,
        *args: Any,
        uploads: list[Upload] | None = None,
        **options: Any,
    ) -> None:
        def parts() -> Iterator[bytes]:
            with open(lpath, "rb") as file:
                yield from parts_of(file)

        if self._intrans or os.path.isdir(lpath):
            super().put_file(lpath, rpath, *args, **options)
        elif uploads is None:
            self._write([(rpath, parts())], options.get("mode", "overwrite"))
        else:
            uploads.append((rpath, parts()))

    def cp_file(self, path1: str, path2: str, **_: Any) -> None:
        self._copy([(path1, path2)])

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: dict[str, Any] | None = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        if mode not in ("wb", "xb"):
            return super().open(path, mode, block_size, cache_options, compression, **options)
        compression = get_compression(self._strip_protocol(path), compression)
        file = super().open(path, mode, block_size, cache_options, **options)
        return file if compression is None else Compressed(file, compression)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> File:
        if mode not in ("rb", "wb", "xb"):
            why = "files are written whole"
            raise ValueError(f"cannot open {path} with the mode {brief(mode)}: {why}")
        kind = self._kind(path)
        if kind == "directory":
            raise IsADirectoryError(f"{path} is a directory")
        if kind and mode == "xb":
            raise FileExistsError(f"{path} already exists")
        return File(self, path, mode, **options)


fsspec.register_implementation("phdfs", FileSystem, clobber=True)
