"""An open fsspec file, and the rule for when what was written to it replaces the stored one.

Writes are kept on this machine until the file is closed. But a file is also closed when an
exception leaves a `with` block around it, or around a wrapper such as `fsspec.open`'s, and when it
is garbage collected. Neither says that its contents are whole, so neither replaces anything.
"""

import contextlib
import dis
import functools
import io
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from fsspec.caching import ReadAheadCache, register_cache
from fsspec.compression import compr
from fsspec.spec import AbstractBufferedFile

PART_BYTES = 4 << 20
SPOOL_BYTES = 64 << 20

_EXIT_WITH_EXCEPTION = dis.opmap["WITH_EXCEPT_START"]


def parts_of(file: Any) -> Iterator[bytes]:
    return iter(functools.partial(file.read, PART_BYTES), b"")


def _failing_blocks() -> int:
    """How many `with` blocks on this thread's stack an exception is leaving just now.

    Wrappers do not pass the exception on to `close`. `sys.exception()` cannot tell either, as it is
    also set in an `except` clause, where a script may well finish a file and mean to keep it.
    """
    if sys.exception() is None:
        return 0
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(frame.f_code.co_code[frame.f_lasti] == _EXIT_WITH_EXCEPTION for frame in frames)


class _Wrappable:
    """A stream that stays open when only a wrapper around it is garbage collected."""

    _is_wrapper_dropped = False

    def _dealloc_warn(self, _: object) -> None:
        """`io`'s text and buffer wrappers call this just before their finalizers close us."""
        self._is_wrapper_dropped = True

    def _is_close_meant(self) -> bool:
        is_dropped, self._is_wrapper_dropped = self._is_wrapper_dropped, False
        return not is_dropped


class GrowingCache(ReadAheadCache):  # type: ignore[misc]
    """Reads ahead as far as the reader has come without a jump, up to the block size.

    fsspec's own reads a block ahead of every read, so a scattered 4 KiB would cost 5 MiB.
    """

    name = "phdfs"

    def __init__(self, blocksize: int, fetcher: Any, size: int) -> None:
        super().__init__(0, fetcher, size)
        self._most, self._run = blocksize, range(0)

    def _fetch(self, start: int, end: int) -> bytes:
        first = self._run.start if self._run.start <= start <= self._run.stop else start
        self.blocksize, self._run = min(4 * (start - first), self._most), range(first, end)
        data: bytes = super()._fetch(start, end)
        return data


register_cache(GrowingCache, clobber=True)


class File(_Wrappable, AbstractBufferedFile):  # type: ignore[misc]
    """A file that is read by ranges, or that appears whole when it is closed."""

    def __init__(self, fs: Any, path: str, mode: str, **options: Any) -> None:
        if mode != "rb":
            self._spool = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115
        self._may_replace = mode != "xb"
        self._failing_blocks_at_open = _failing_blocks()
        super().__init__(fs, path, mode, **{"cache_type": GrowingCache.name, **options})

    def _fetch_range(self, start: int, end: int) -> bytes:
        data: bytes = self.fs._store.read_range(self.path, start, end)
        now = self.fs.info(self.path)
        has_hashes = now["blake3"] and self.details["blake3"]
        identity = ["blake3"] if has_hashes else ["size", "crc32c", "mtime"]
        if any(now[name] != self.details[name] for name in identity):
            raise OSError(f"{self.path} was replaced while it was being read")
        return data

    def _upload_chunk(self, final: bool = False) -> None:
        try:
            self._spool.write(self.buffer.getvalue())
        except BaseException:
            # Some of the bytes may be in it, so the file can never be whole.
            self.discard()
            raise
        if final and self.autocommit:
            self._store()

    def _store(self) -> None:
        with self._spool as spool:
            spool.seek(0)
            mode = "overwrite" if self._may_replace else "create"
            self.fs._write([(self.path, parts_of(spool))], mode)

    def commit(self) -> None:
        super().close()
        # A transaction commits its discarded files too.
        if not self._spool.closed:
            self._store()

    def discard(self) -> None:
        self.closed = True
        with contextlib.suppress(OSError):
            self._spool.close()

    def close(self) -> None:
        if not self._is_close_meant():
            return
        if self.writable() and _failing_blocks() > self._failing_blocks_at_open:
            self.discard()
        super().close()

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None and self.writable():
            self.discard()
        self.close()

    def __del__(self) -> None:
        """The writer may not have finished, so the file is stored only if that loses nothing."""
        if self.closed or self.mode == "rb":
            return
        outcome, self._may_replace = "was stored as it stood", False
        if sys.is_finalizing() and hasattr(sys, "last_value"):
            outcome = "was not stored, as the program ended with an exception"
        elif self.fs.exists(self.path):
            outcome = "may be incomplete, and so has not replaced the stored file"
        else:
            super().close()
        self.discard()
        message = f"{self.path} was never closed. It {outcome}. Write it in a `with` block."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


class Compressed(_Wrappable, io.BufferedIOBase):
    """Compresses into a `File`. Unlike the compressors themselves, it closes that file too."""

    def __init__(self, file: File, compression: str) -> None:
        self._file = file
        self._stream = compr[compression](file, mode="w")

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> Any:
        return self._stream.write(data)

    def tell(self) -> Any:
        return self._stream.tell()

    def close(self) -> None:
        if self._is_close_meant() and not self.closed:
            with self._file:
                super().close()
                self._stream.close()

    def __del__(self) -> None:
        """Ends the compressed stream, and leaves the rest to the file's own finalizer."""
        if not self._file.closed:
            self._file._dealloc_warn(self)
            self._stream.close()
