"""A loader's seed, and the generators that it is used on."""

import contextlib
import random
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from .. import _native
from ._ranks import Ranks

try:
    import numpy
except ImportError:
    numpy = None  # type: ignore[assignment]

T = TypeVar("T")


class Seed:
    """The caller's seed, or else one that is drawn from torch's generator and agreed between ranks.

    It is drawn when the loader is made, so that using the loader leaves the generator alone.
    Torch's own loader draws when it is first used, so scripts may seed torch in between, as Hugging
    Face's `Trainer` does. That later seed then decides.
    """

    def __init__(self, given: int | None, generator: torch.Generator | None, ranks: Ranks) -> None:
        self.is_given = self._is_final = given is not None
        self._ranks = ranks
        self._has_generator = generator is not None
        self._torch_seed = None if self.is_given or self._has_generator else torch.initial_seed()
        if given is None:
            number = torch.empty((), dtype=torch.int64, device=getattr(generator, "device", "cpu"))
            given = int(number.random_(generator=generator))
        self._value = given

    def __getstate__(self) -> dict[str, Any]:
        # Another process has another torch seed.
        self._follow_torch()
        return vars(self)

    def _follow_torch(self) -> None:
        if self._torch_seed not in (None, torch.initial_seed()):
            name = zlib.crc32(self._ranks.name.encode())
            self._value = _native.sample_seed(torch.initial_seed(), name, 0)
        self._torch_seed = None

    def get(self, *, is_shared_out: bool = False) -> int:
        """`is_shared_out` says that someone else deals this loader's batches to the ranks."""
        self._follow_torch()
        ranks = self._ranks
        if not self._is_final and ranks.can_talk() and (is_shared_out or not ranks.is_unprepared()):
            self.set(int(ranks.take_from_first("seed", str(self._value))))
        if not self._is_final and not self._has_generator and ranks.is_cut_off():
            return 0
        return self._value

    def set(self, value: int) -> None:
        self._value, self._is_final, self._torch_seed = value, True, None

    def warn_if_not_agreed(self) -> None:
        if not self._is_final and not self._has_generator and self._ranks.is_cut_off():
            warnings.warn(
                "Ranks with no process group cannot agree on a random seed, so it is 0 in every "
                "run. Give all ranks the same `seed`.",
                stacklevel=4,
            )


def seed_generators(seed: int) -> None:
    random.seed(seed)
    # The CPU's only. It takes the seed's low half, and would otherwise repeat NumPy's numbers.
    torch.default_generator.manual_seed(seed)
    if numpy is not None:
        numpy.random.seed(seed >> 32)


def _generator_states() -> contextlib.ExitStack:
    """Closing the result puts the generators back as they are now."""
    stack = contextlib.ExitStack()
    stack.callback(random.setstate, random.getstate())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    if numpy is not None:
        stack.callback(numpy.random.set_state, numpy.random.get_state())
    return stack


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    with _generator_states():
        yield


def seeded(items: Iterable[T], seed: int) -> Iterator[T]:
    """Iterates as if the global generators were seeded with `seed` and used by nothing else."""
    with generators_kept():
        seed_generators(seed)
        iterator = iter(items)
        own_states = _generator_states()
    while True:
        with generators_kept():
            own_states.close()
            try:
                item = next(iterator)
            except StopIteration:
                return
            own_states = _generator_states()
        yield item
