"""`on_error="skip"`: another sample takes the place of one on which the caller's code fails."""

import errno
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._batchable import READY, fetch
from .._checks import brief
from .._mix import Pool
from . import _tree
from ._draws import SampleWeights

# So many in a row mean that the fault is not the samples'.
MAX_ATTEMPTS = 16
# However few samples a pass has had, it may skip this many.
ALWAYS_ALLOWED = 10


def _is_sample_at_fault(error: Exception) -> bool:
    """Whether another try would fail as well. Trouble with the store or the machine is raised."""
    if isinstance(error, ConnectionError | TimeoutError | PermissionError | MemoryError):
        return False
    is_fetched = any(error is outcome for outcome in READY.get().values())
    return not is_fetched and getattr(error, "errno", None) != errno.EIO


@dataclass
class Replacer:
    """Picks among the samples that the loader itself could have given there."""

    dataset: Any
    weights: SampleWeights | None
    # The caller's sampler may keep clear of some samples, so only those of the batch are safe.
    has_sampler: bool

    def _other(self, indices: Sequence[Any], at: int, attempt: int, key: int) -> Any:
        if self.has_sampler:
            return indices[(at + attempt) % len(indices)]
        if self.weights is not None:
            return self.weights.native.draw(key)
        is_pool = isinstance(self.dataset, Pool)
        among = self.dataset.source_of(indices[at])[1] if is_pool else range(len(self.dataset))
        return among[key % len(among)]

    def _name(self, index: Any) -> str:
        place = _tree.locate(self.dataset, index)
        return f"{place[0]._rows.key(place[1])!r} of {place[0]!r}" if place else brief(index)

    def make(
        self, item: Callable[[Any], Any], indices: Sequence[Any], at: int, seed: int
    ) -> tuple[Any, list[str]]:
        """The sample `indices[at]`, which is in `READY`, or another; and those that failed."""
        index, skipped = indices[at], list[str]()
        while True:
            try:
                return item(index), skipped
            except Exception as error:
                if not _is_sample_at_fault(error):
                    raise
                if self.has_sampler and len(skipped) + 1 == len(indices):
                    error.add_note(
                        "Under a sampler only another sample of the batch can take its place, and "
                        "none is sound."
                    )
                    raise
                if len(skipped) == MAX_ATTEMPTS:
                    error.add_note(f"So did the {MAX_ATTEMPTS} samples before it in its place.")
                    raise
                skipped.append(f"{self._name(index)}: {type(error).__name__}: {error!s:.300}")
            key = _native.sample_seed(seed, 0, len(skipped))
            index = self._other(indices, at, len(skipped), key)
            place = _tree.locate(self.dataset, index)
            READY.set(fetch([place] if place else [], key))


@dataclass
class Skips:
    """What one rank has skipped in one pass."""

    max_share: float
    samples: int = 0
    skipped: int = 0

    def note(self, samples: int, skipped: list[str]) -> None:
        self.samples += samples
        for name in skipped:
            self.skipped += 1
            if self.skipped > max(ALWAYS_ALLOWED, self.max_share * self.samples):
                raise ValueError(
                    f"{self.skipped} samples have failed among this rank's {self.samples}, and "
                    f"`max_error_share` is {self.max_share}. The last was {name}"
                )
            warnings.warn(f"skipped the sample {name}", stacklevel=3)
