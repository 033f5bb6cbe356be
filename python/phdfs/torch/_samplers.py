"""The caller's own sampler: whether it is one rank's share already, and sharing it out if not.

A sampler such as `WeightedRandomSampler` knows no ranks, and must be shared out. But a plain list,
or the very same sampler over a `Subset`, may be what the script has already chosen for this rank,
and sharing that out again would lose samples. So the ranks compare what their samplers give under
equal random numbers, and share it out only if it is the same on all.
"""

import contextlib
import hashlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sized
from numbers import Integral
from typing import Any

import torch
from torch.utils import data

from .. import _native
from . import _tree
from ._ranks import Ranks, job_size
from ._seed import seeded

RANK_ATTRIBUTES = "rank", "num_replicas", "world_size", "process_index"
RANDOM = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
# These choose among all of a dataset's samples, whichever rank they are on.
OVER_ALL_SAMPLES = data.RandomSampler, data.SequentialSampler, data.WeightedRandomSampler
# The indices or batches that ranks compare.
COMPARED_ITEMS = 256


class Sampler:
    """The batches that a loader's `sampler` or `batch_sampler` gives this rank."""

    def __init__(self, loader: data.DataLoader[Any], ranks: Ranks) -> None:
        batches = loader.batch_sampler
        self._dataset, self._ranks = loader.dataset, ranks
        self._is_batched = batches is not None
        self._source: Any = loader.sampler if batches is None else batches
        # Torch's own batching is done after sharing out. Other batches are dealt whole.
        self._is_dealt_by_index = type(batches) is data.BatchSampler
        self.parts: list[Any] = [self._source, getattr(batches, "sampler", None)]
        self.knows_ranks = any(hasattr(one, name) for one in self.parts for name in RANK_ATTRIBUTES)
        self._is_random = any(isinstance(one, RANDOM) for one in self.parts)
        # What can be read only once cannot be compared or repeated.
        self._is_given = self.knows_ranks or any(isinstance(one, Iterator) for one in self.parts)
        # Equal indices mean other samples in each node's partition.
        self._is_given |= ranks.has_partition
        self._is_split: bool | None = None
        self._is_published = False
        # Early, so that a rank that looks at a batch alone need not wait for the others.
        if not self._is_given and ranks.can_talk() and not ranks.is_unprepared():
            self._publish()

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(one, "generator", None) for one in self.parts)
        return [one for one in found if isinstance(one, torch.Generator)]

    def _publish(self) -> None:
        items = self._source.sampler if self._is_dealt_by_index else self._source
        with contextlib.ExitStack() as stack:
            for generator in self._generators():
                stack.callback(generator.set_state, generator.get_state())
            # One item at a time would swap the generators' states for each.
            (first,) = seeded(
                map(lambda it: list(itertools.islice(it, COMPARED_ITEMS)), [items]), 0
            )
        samples = _tree.fingerprint(self._dataset) if isinstance(self._dataset, Sized) else None
        described = first, operator.length_hint(items), samples
        self._ranks.publish("sampler", hashlib.sha256(repr(described).encode()).hexdigest())
        self._is_published = True

    @property
    def is_split(self) -> bool:
        """Whether the loader shares the sampler out. It may wait for the other ranks to make it."""
        if self._is_given or self._ranks.get(required=False)[1] == 1:
            return False
        if self._is_split is None and self._ranks.can_talk():
            if not self._is_published:
                self._publish()
            self._is_split = len(set(self._ranks.collect("sampler"))) == 1
        if self._is_split is not None:
            return self._is_split
        is_over_all = any(isinstance(one, OVER_ALL_SAMPLES) for one in self.parts)
        return is_over_all and not _tree.has_subset(self._dataset)

    @is_split.setter
    def is_split(self, is_split: bool) -> None:
        self._is_split = is_split

    def _is_seeded(self) -> bool:
        """Whether the sampler's random numbers come from the loader's seed and the epoch. They
        must on ranks that share out one draw, and elsewhere it makes resuming exact."""
        if any(type(one).__name__ == "DistributedSamplerWrapper" for one in self.parts):
            return True  # Lightning shares out the draw.
        if self._is_given:
            return False
        return job_size() == 1 or self.is_split or self._is_seeded_by_rank()

    def _is_seeded_by_rank(self) -> bool:
        """Whether it is not shared out, but must draw the same on tensor-parallel peers.

        A sampler of another kind that differs between ranks may be dealing out one draw itself.
        """
        ranks = self._ranks
        if self.is_split or not ranks.can_talk() or ranks.is_unprepared():
            return False
        return self._is_random or ranks.get()[1] == 1

    @property
    def is_shuffled(self) -> bool:
        """Whether its order is known to be random, and decided by the loader's seed and epoch."""
        return self._is_random and self._is_seeded() and self.repeats_itself()

    def repeats_itself(self) -> bool:
        """False if a resumed epoch is known to draw other samples."""
        return (
            not self._is_random or self.is_split or (self._is_seeded() and not self._generators())
        )

    @property
    def epoch(self) -> int | None:
        """It is not the loader's if the caller numbers epochs another way, or never sets them."""
        epochs = (getattr(one, "epoch", None) for one in self.parts)
        return next((int(epoch) for epoch in epochs if isinstance(epoch, Integral)), None)

    def set_epoch(self, epoch: int) -> None:
        for one in self.parts:
            if hasattr(one, "set_epoch"):
                one.set_epoch(epoch)

    def steps(self) -> int:
        """The batches that this rank takes in an epoch."""
        if not self.is_split:
            return len(self._source)
        world = self._ranks.get()[1]
        if not self._is_dealt_by_index:
            return -(-len(self._source) // world)
        count, size = len(self._source.sampler), int(self._source.batch_size)
        if self._source.drop_last or (size == 1 and not self._is_random and count > world):
            return count // (size * world)
        return -(-count // (size * world))

    def batches(self, seed: int) -> Iterator[list[Any]]:
        if not self._is_given and self._is_seeded_by_rank():
            seed = _native.sample_seed(seed, self._ranks.get()[0], 0)
        batches = self._own_batches(seed)
        return seeded(batches, seed) if self._is_seeded() else batches

    def _own_batches(self, seed: int) -> Iterator[list[Any]]:
        source = self._source
        if not self.is_split:
            yield from (list(item) if self._is_batched else [item] for item in source)
            return
        for generator in self._generators():
            generator.manual_seed(seed)
        rank, world = self._ranks.get()
        if self._is_dealt_by_index:
            tail = "drop" if source.drop_last else "pad" if self._is_random else "even"
            steps = _steps(source.sampler, source.batch_size, world, tail)
            yield from (step[rank::world] for step in steps)
        elif self._is_batched:
            steps = _steps(map(list, source), 1, world, "pad" if self._is_random else "short")
            yield from (_spread(step, world)[rank] for step in steps)
        else:
            yield from ([step[rank]] for step in _steps(source, 1, world, "pad"))


def _steps(items: Iterable[Any], size: int, world: int, tail: str) -> Iterator[list[Any]]:
    """Cuts a stream, which may never end, into steps of `size` items for each rank.

    The tails are the loader's. Under any other, the last step is left short.
    """
    stream, full = iter(items), size * world
    step = list(itertools.islice(stream, full))
    padding = itertools.cycle(step[:world])
    while step and (len(step) == full or tail != "drop"):
        following = list(itertools.islice(stream, full))
        if tail == "even" and 0 < len(following) < world:
            joined = step + following
            cut = len(joined) - world if size > 1 else len(joined)
            step, following = joined[:cut], joined[cut:]
        if tail == "pad":
            step += itertools.islice(padding, -len(step) % world)
        yield step
        step = following


def _spread(batches: list[list[Any]], world: int) -> list[list[Any]]:
    """Halves the largest batches until each rank has one. No two batches are ever mixed."""
    while len(batches) < world:
        largest = max(batches, key=len)
        half = (len(largest) + 1) // 2
        batches.append(largest[half:])
        del largest[half:]
    return batches
