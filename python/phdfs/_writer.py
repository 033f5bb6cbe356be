"""Storing many files from a script."""

import contextlib
import os
import re
import threading
import warnings
from types import TracebackType
from typing import Any, Self

from . import _native
from ._config import ConfigPath, config_path
from ._history import counts_of

# Files are handed to the client once this much has gathered, since each call gives up the GIL.
BATCH_BYTES = 1 << 20
BATCH_FILES = 1024


def _as_bytes(name: str, data: Any) -> bytes:
    if isinstance(data, str):
        return data.encode()
    with contextlib.suppress(TypeError):
        # An array of objects holds only their addresses.
        if "O" not in re.sub(":[^:]*:", "", (view := memoryview(data)).format):
            return view.tobytes()
    raise TypeError(
        f"the data of {name!r} must be bytes, text or a NumPy array of numbers, and this "
        f"{type(data).__name__} is not"
    )


class Writer:
    """Packs files below `path`, whose dataset is created. They appear together, or not at all.

    They appear when the `with` block ends without an error, or at `close()`. Any number of
    processes can each have a writer to the same path, and threads can share one.

    Args:
        overwrite: Replace files that are stored with other contents, where that is an error.
        replication: That of a new dataset.
        compress: Compress files with zstd, or stop that. The dataset remembers it, and by default
            the writer does as the dataset says.
    """

    def __init__(
        self,
        path: str,
        *,
        overwrite: bool = False,
        replication: int | None = None,
        compress: bool | None = None,
        config: ConfigPath = None,
    ) -> None:
        self._native = _native.Writer(config_path(config), path, overwrite, replication, compress)
        self._batch: list[tuple[str, bytes]] = []
        self._batch_bytes = 0
        self._lock = threading.Lock()
        # The process in which it is open.
        self._process: int | None = os.getpid()
        self._counts: dict[str, int] | None = None

    def write(self, name: str | os.PathLike[str], data: Any) -> None:
        """Adds a file. Text is stored as UTF-8, and an array as its bytes with no header."""
        name = os.fspath(name)
        data = data if type(data) is bytes else _as_bytes(name, data)
        with self._lock:
            if self._process != os.getpid():
                raise ValueError("the writer is closed, or was made by another process")
            self._batch.append((name, data))
            self._batch_bytes += len(data)
            if self._batch_bytes >= BATCH_BYTES or len(self._batch) >= BATCH_FILES:
                self._hand_over()

    def _hand_over(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        try:
            self._native.add(batch)
        except BaseException:
            self._drop()
            raise

    def _drop(self) -> None:
        self._process = None
        # What was sent is dropped in time even if the cluster cannot be told now.
        with contextlib.suppress(OSError):
            self._native.abort()

    def close(self) -> dict[str, int]:
        """Makes all the files appear, and counts them as `sync` does."""
        with self._lock:
            if self._counts is None:
                self._hand_over()
                self._process = None
                self._counts = counts_of(self._native.finish())
            return self._counts

    def abort(self) -> None:
        """Drops all the files."""
        with self._lock:
            self._drop()
            self._counts = self._counts or {}

    def __del__(self) -> None:
        if vars(self).get("_process") == os.getpid():
            self._drop()
            warnings.warn("a phdfs.Writer was never closed, so it stored nothing", stacklevel=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self.abort()
