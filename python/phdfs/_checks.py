"""Checking a caller's arguments."""

import operator
import reprlib
from collections.abc import Iterable
from typing import Any

# Far above the longest path, which bounds what a key, a name or a pattern can usefully be.
MAX_TEXT_CHARACTERS = 1 << 16


def brief(value: object) -> str:
    """A `repr` that is fit for a message, however large the value."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 300
    return shortener.repr(value)


def bounded(text: str) -> str:
    """Refuses an absurd path, key, name or pattern before any work is done on it."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(
            f"invalid argument {brief(text)}: it has {len(text)} characters, and a path, key, "
            f"name or pattern may have {MAX_TEXT_CHARACTERS}"
        )
    return text


def listed(texts: str | Iterable[str]) -> list[str]:
    return list(map(bounded, [texts] if isinstance(texts, str) else texts))


def whole(name: str, number: Any) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise TypeError(f"`{name}` must be a whole number, and is {brief(number)}") from None


def counted(name: str, number: Any, least: int = 0, bits: int = 63) -> int:
    """A whole number that is at least `least` and fits so many `bits`."""
    if not least <= (checked := whole(name, number)) < 1 << bits:
        kind = "be positive" if least else "not be negative"
        raise ValueError(f"invalid {name} {brief(number)}: it must fit {bits} bits and {kind}")
    return checked
