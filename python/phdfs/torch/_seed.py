"""A loader's seed, and the generators that it is used on."""

import contextlib
import pickle
import random
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from .. import _native
from ._ranks import Ranks

try:
    import numpy
except ImportError:
    numpy = None  # type: ignore[assignment]

T = TypeVar("T")

# A generator that none of this many samples has drawn from counts as unused.
WATCHED_SAMPLES = 256
# For fewer samples, checking that a generator was left alone costs more than seeding it for each.
MIN_UNSEEDED_SAMPLES = 16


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


class GlobalGenerator(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]

    def snapshot(self) -> bytes:
        return pickle.dumps(self.get_state())


# The CPU's only. It takes the seed's low half, so NumPy's gets the high half.
TORCH = GlobalGenerator(
    torch.default_generator.manual_seed, torch.get_rng_state, torch.set_rng_state
)
GENERATORS = [TORCH, GlobalGenerator(random.seed, random.getstate, random.setstate)]
if numpy is not None:
    GENERATORS.append(
        GlobalGenerator(
            lambda seed: numpy.random.seed(seed >> 32),
            numpy.random.get_state,
            numpy.random.set_state,
        )
    )


def seed_generators(seed: int) -> None:
    for generator in GENERATORS:
        generator.seed(seed)


class SampleSeeder:
    """Makes samples as if all global generators were seeded before each, at a part of the cost.

    Python's and NumPy's are slow to seed, and most transforms never draw from them. So one that the
    first samples have left alone is only checked after each batch. If it has been drawn from after
    all, that batch is made again, and the generator is seeded for every sample from then on.
    """

    def __init__(self) -> None:
        self._unused = GENERATORS[1:]
        self._watched = 0

    def make_all(self, make: Callable[[int], T], seeds: Sequence[int]) -> list[T]:
        """`make(0)`, `make(1)` and so on, one for each seed."""
        made: list[T] = []
        # The last sample is always seeded in full, since collation draws on from there.
        while self._may_skip(len(seeds) - 1) and not made:
            used = [generator for generator in GENERATORS if generator not in self._unused]
            with self._watching():
                for at, seed in enumerate(seeds[:-1]):
                    for generator in used:
                        generator.seed(seed)
                    made.append(make(at))
            if len(used) + len(self._unused) < len(GENERATORS):
                made.clear()
        for at in range(len(made), len(seeds)):
            seed_generators(seeds[at])
            self._watched += 1
            with self._watching() if self._watched <= WATCHED_SAMPLES else contextlib.nullcontext():
                made.append(make(at))
        return made

    def _may_skip(self, samples: int) -> bool:
        is_known = self._watched >= WATCHED_SAMPLES
        return is_known and bool(self._unused) and samples >= MIN_UNSEEDED_SAMPLES

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        before = [(generator, generator.snapshot()) for generator in self._unused]
        yield
        self._unused = [generator for generator, state in before if generator.snapshot() == state]


def _generator_states() -> contextlib.ExitStack:
    """Closing the result puts the generators back as they are now."""
    stack = contextlib.ExitStack()
    for generator in GENERATORS:
        stack.callback(generator.set_state, generator.get_state())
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
