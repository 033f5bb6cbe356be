"""Torch's default collation, taught about views and absent fields."""

from collections.abc import Sequence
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


def with_absent_fields(samples: list[Any]) -> Any:
    """`default_collate`, which fails on just the batches whose first sample lacks a field."""
    if samples[0] is None:  # No field but a whole sample, as from a transform with no `return`.
        return default_collate(samples)
    return collate(samples, collate_fn_map={type(None): _after_absent, **default_collate_fn_map})
