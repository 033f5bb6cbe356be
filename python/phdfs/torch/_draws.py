"""Epochs that do not take each sample once: a mix, a number of steps, and weighted draws."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .. import _native
from .._checks import brief


class SampleWeights:
    def __init__(self, weights: Any, samples: int) -> None:
        import numpy

        weights = weights.detach().cpu().double() if hasattr(weights, "detach") else weights
        try:
            values = numpy.asarray(weights, dtype=numpy.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"`weights` must be a number for each sample: {brief(weights)}"
            ) from error
        if values.shape != (samples,):
            raise ValueError(
                f"invalid weights: their shape is {values.shape}, for {samples} samples"
            )
        self._bytes = values.tobytes()
        self.digest = f"{self.native.digest():016x}"

    @functools.cached_property
    def native(self) -> _native.Weights:
        return _native.Weights(self._bytes)

    def __getstate__(self) -> dict[str, Any]:
        return {"_bytes": self._bytes, "digest": self.digest}


class Count(NamedTuple):
    """Where one source stood when the weights were last set."""

    weight: float
    drawn: int = 0
    owed: float = 0.0


@dataclass(frozen=True)
class MixProgress:
    """Ties a loader's epochs to its mix's positions, which count from the last change of weights.

    An epoch starts where the batches of the one before ended, also if that was left early or its
    tail was dropped. One that the caller has jumped over counts as whole.
    """

    counts: Mapping[str, Count]
    epoch: int = 0
    # The mix's position at the start of `epoch`. It is negative if the weights changed later in it.
    offset: int = 0
    # The samples consumed in that epoch, unless it has not begun.
    reached: int | None = None

    @classmethod
    def start(cls, weights: Mapping[str, float]) -> "MixProgress":
        return cls({name: Count(weight) for name, weight in weights.items()})

    @property
    def weights(self) -> dict[str, float]:
        return {name: count.weight for name, count in self.counts.items()}

    def order(self, lengths: Mapping[str, int]) -> _native.Mix:
        return _native.Mix([(name, lengths[name], *self.counts[name]) for name in lengths])

    def at(self, epoch: int, cursor: int, whole: int) -> "MixProgress":
        """The same for a place in `epoch`, where a whole epoch consumes `whole` samples."""
        offset = self.offset + (epoch - self.epoch) * whole
        if epoch > self.epoch and self.reached is not None:
            offset += self.reached - whole
        if offset + cursor < 0:
            # Earlier weights are not kept, so going back beyond a change takes the present ones.
            return replace(self.start(self.weights), epoch=epoch, offset=epoch * whole)
        return MixProgress(self.counts, epoch, offset)

    def reweighted(
        self, cursor: int, weights: Mapping[str, float], lengths: Mapping[str, int]
    ) -> "MixProgress":
        """With `weights` from `cursor` on."""
        if weights == self.weights:
            return self
        reached = self.order(lengths).counts_at(self.offset + cursor)
        counts = {n: Count(weights[n], *own) for n, own in zip(lengths, reached, strict=True)}
        return MixProgress(counts, self.epoch, -cursor, self.reached)
