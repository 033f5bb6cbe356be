"""Samples that are parts of files: the rows of tables, and windows of tokens."""

import functools
import os
from collections.abc import Callable
from typing import Any

from . import _native
from ._batchable import Sample
from ._checks import counted, listed
from ._config import ConfigPath
from ._dataset import Stored, Texts


class Rows(Stored):
    """The rows that `phdfs import --rows` stored at or below `path`, file after file.

    A sample is a dict of its columns. Its key is its file's path, `:`, and its number in that file.

    Args:
        columns: Only these. A large column that is not among them is not fetched.

    The other arguments are those of `Dataset`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        columns: Texts | None = None,
        *,
        include: Texts = (),
        exclude: Texts = (),
        transform: Callable[[Sample], Any] | None = None,
        version: int | None = None,
        config: ConfigPath = None,
    ) -> None:
        self._chosen_columns = None if columns is None else listed(columns)
        options: dict[str, Any] = dict(include=include, exclude=exclude, version=version)
        super().__init__(path, fields={}, transform=transform, config=config, **options)

    def _open(self) -> _native.Table:
        return super()._open().rows(self._chosen_columns)

    @property
    def columns(self) -> list[str]:
        """The names of a sample's items."""
        return self._item_names()


def _numpy_type(dtype: Any) -> Any:
    import numpy

    # Torch's types are spelt as NumPy's are.
    found = numpy.dtype(str(dtype).removeprefix("torch.") if "torch." in repr(dtype) else dtype)
    if dtype is None or not found.isnative:
        raise ValueError(f"invalid dtype {dtype}: give that of the tokens, in this machine's order")
    return found


class Windows(Stored):
    """Windows of `length` tokens over the `.bin` and `.npy` files at or below `path`.

    A sample is a dict of `key` and `data`, a NumPy array. The key is the file's path, `:`, and the
    number of tokens before the window. No window spans two files.

    Args:
        dtype: That of the tokens, such as `"uint16"`. A `.npy` file must have the same.
        stride: The tokens from the start of one window to that of the next. By default, `length`.
        header_bytes: What to pass over at the start of each file that is not a `.npy`.
        include: Only the files that match one of these globs, whatever their extension.

    The other arguments are those of `Dataset`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        length: int,
        dtype: Any,
        stride: int | None = None,
        *,
        header_bytes: int = 0,
        include: Texts = (),
        exclude: Texts = (),
        transform: Callable[[Sample], Any] | None = None,
        version: int | None = None,
        config: ConfigPath = None,
    ) -> None:
        self._cut = (
            counted("length", length, 1, bits=32),
            counted("stride", length if stride is None else stride, 1, bits=32),
            _numpy_type(dtype).str,
            counted("header_bytes", header_bytes),
        )
        options: dict[str, Any] = dict(include=include, exclude=exclude, version=version)
        super().__init__(path, fields={}, transform=transform, config=config, **options)

    def _open(self) -> _native.Table:
        import numpy

        make_array = functools.partial(numpy.frombuffer, dtype=numpy.dtype(self._cut[2]))
        return super()._open().windows(self._cut, bool(self._specs[0].include), make_array)
