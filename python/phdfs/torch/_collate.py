"""Torch's default collation, taught about views, absent fields and empty batches."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate, collate_str_fn, default_collate_fn_map

# Torch would take a view for a sequence of numbers, and collate it byte by byte.
default_collate_fn_map.setdefault(memoryview, collate_str_fn)


def _after_absent(column: Sequence[Any], **_: Any) -> Sequence[Any]:
    """Torch goes by a column's first value. This is what it does if a later one is `None`."""
    for value in column:
        if not isinstance(value, bytes | memoryview | str | None):
            raise TypeError(
                f"a field is None in one sample and {type(value).__name__} in another: fill it in "
                "the `transform`, or give a `collate_fn`"
            )
    return column


def collate_column(column: list[Any]) -> Any:
    """One item of each of a batch's samples."""
    return collate(column, collate_fn_map={type(None): _after_absent, **default_collate_fn_map})


def with_absent_fields(samples: list[Any]) -> Any:
    """`default_collate`, which fails on just the batches whose first sample lacks a field."""
    if samples[0] is None:  # No field but a whole sample, as from a transform with no `return`.
        return default_collate(samples)
    return collate_column(samples)


def emptied(batch: Any, is_default: bool) -> Any:
    """A collated batch of one sample, without the sample. Collation itself needs at least one.

    Torch's default collation turns a sample's own sequences into lists of columns. In the result
    of another, a list of one item is taken for a list of samples.
    """
    if getattr(batch, "ndim", 0):
        return batch[:0]
    if isinstance(batch, Mapping):
        return {name: emptied(column, is_default) for name, column in batch.items()}
    if not isinstance(batch, list | tuple):
        return batch
    if len(batch) == 1 and (
        not is_default or isinstance(batch[0], str | bytes | memoryview | None)
    ):
        return batch[:0]
    return getattr(batch, "_make", type(batch))(emptied(column, is_default) for column in batch)
