"""Making batches, in a worker or in the training process.

Torch's own loader runs the workers, and deals them tasks in turn. So it is known which batches
each will get, and every task announces some of that worker's later ones. The worker fetches them
ahead, straight from the datanodes, within its share of the memory budget.
"""

import contextlib
import itertools
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate, default_convert, get_worker_info

from .. import _native
from .._batchable import READY, Batchable, Place, holding
from . import _tree
from ._collate import emptied, with_absent_fields
from ._direct import Direct
from ._schedule import Batch
from ._seed import SampleSeeder, generators_kept, seed_generators
from ._skip import Replacer

# Announcements start few and grow by this, so that the first batch does not wait for many others.
# Meanwhile a job fetches 1 + this times what it uses. More would starve some of the ranks that
# start together on a store that could feed them all.
GROWTH_BATCHES = 1
# In `piles` order a request is a run of neighbours only once a whole window of piles is announced.
PILES_GROWTH_BATCHES = 16


class Task(NamedTuple):
    run: int
    seed: int
    epoch: int
    step: int
    is_last: bool
    announced: list[Batch]


@dataclass
class Outcome:
    """What comes with a batch."""

    step: int
    is_last: bool
    seconds_for_storage: float
    samples: int
    skipped: list[str]


def tasks(
    batches: Iterator[Batch], run: int, seed: int, epoch: int, workers: int, depth: int, growth: int
) -> Iterator[Task]:
    """Keeps each worker told of up to `depth` batches beyond the one that it is to make."""
    news: list[list[Batch]] = [[] for _ in range(workers)]
    known = 0
    for step in itertools.count():
        ahead = min(depth, 1 + step // workers * growth)
        for batch in itertools.islice(batches, step + workers * ahead + 1 - known):
            news[known % workers].append(batch)
            known += 1
        if step == known:
            return
        announced, news[step % workers] = news[step % workers], []
        yield Task(run, seed, epoch, step, step + 1 == known, announced)


def unchanged(result: Any) -> Any:
    return result


class BatchBuilder(torch.utils.data.Dataset[Any]):
    """The dataset that torch's loader sees. Its indices are tasks."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        is_batched: bool,
        budget_bytes: int,
        is_by_piles: bool,
        init: Callable[[int], None] | None,
        replacer: Replacer | None,
    ) -> None:
        self._given, self._dataset = dataset, _tree.indexed(dataset)
        self._replacer = replacer
        self._collate = with_absent_fields if collate is default_collate else collate
        self._is_batched = is_batched
        self._is_by_piles = is_by_piles
        # The client keeps idle buffers, up to a third as much again.
        self._budget_bytes = budget_bytes * 3 // 4
        self._init = init
        self._run: int | None = None

    def start_worker(self, number: int) -> None:
        _native.limit_memory(self._budget_bytes)
        object.__setattr__(get_worker_info(), "dataset", self._given)
        if self._init is not None:
            self._init(number)

    def __getitem__(self, task: Task) -> tuple[Outcome, Any]:
        if task.run != self._run:
            self._start_run(task.run)
        for batch in task.announced:
            self._announce(task, batch)
        batch, places = self._announced.popleft()
        self._skipped: dict[int, list[str]] = {}
        made = self._next_batch(task, batch, places)
        skipped = list(itertools.chain(*self._skipped.values()))
        return Outcome(
            task.step, task.is_last, self._lookahead.waited, len(batch[0]), skipped
        ), made

    def _start_run(self, run: int) -> None:
        self._run = run
        self._lookahead = _native.Lookahead(self._budget_bytes, self._is_by_piles)
        # Each batch with its samples' places, unless it went the direct way.
        self._announced: deque[tuple[Batch, list[Place | None] | None]] = deque()
        self._seeder = SampleSeeder()
        self._is_plain = _tree.is_plain(self._dataset)
        self._has_own_batching = self._is_batched and _tree.has_own_batching(self._dataset)
        self._direct = None if _tree.has_own_batching(self._dataset) else Direct.of(self._dataset)

    def _next_batch(self, task: Task, batch: Batch, places: list[Place | None] | None) -> Any:
        is_default = self._is_batched and self._collate is with_absent_fields
        if places is None and batch[0] and is_default and self._direct and self._direct.has_columns:
            return self._direct.collated(self._lookahead.pop_columns())
        samples = self._lookahead.pop()
        if not batch[0]:
            return self._empty_batch()
        is_whole = places is None or (self._is_plain and len(samples) == len(batch[0]))
        if is_whole and self._collate in (with_absent_fields, default_convert):
            return self._finish(self._checked(samples))

        with contextlib.nullcontext() if get_worker_info() else generators_kept():
            seed_generators(_native.sample_seed(task.seed, task.epoch, min(batch[1], default=0)))
            made = self._checked(samples) if is_whole else self._make(task, batch, places, samples)
            return self._finish(made)

    def _announce(self, task: Task, batch: Batch) -> None:
        indices, positions = batch
        if self._direct is not None:
            # Indices that are not plain numbers take the slower way, which reports them.
            with contextlib.suppress(TypeError, OverflowError, IndexError):
                self._direct.announce(self._lookahead, indices)
                self._announced.append((batch, None))
                return
        if isinstance(indices, array):
            batch = list(indices), positions
        places = [_tree.locate(self._dataset, index) for index in indices]
        # Another seed than the transform's, so that what is selected says nothing of what follows.
        seeds = [_native.sample_seed(task.seed, task.epoch, at) + 1 for at in positions]
        wanted = zip(places, seeds, strict=True)
        self._lookahead.push([place[0]._want(place[1], seed) for place, seed in wanted if place])
        self._announced.append((batch, places))

    @staticmethod
    def _checked(samples: list[Any]) -> list[Any]:
        for sample in samples:
            if isinstance(sample, BaseException):
                raise sample
        return samples

    def _make(self, task: Task, batch: Batch, places: Any, samples: list[Any]) -> Any:
        fetched = iter(samples)
        each = [{(id(at[0]), at[1]): next(fetched)} if at else {} for at in places]
        dataset, (indices, positions) = self._dataset, batch
        if self._has_own_batching and self._replacer is None:
            with holding(READY, {place: sample for one in each for place, sample in one.items()}):
                return dataset.__getitems__(indices)
        item = dataset._item if isinstance(dataset, Batchable) else dataset.__getitem__
        item = self._batch_of_one if self._has_own_batching else item
        seeds = [_native.sample_seed(task.seed, task.epoch, at) for at in positions]

        def make(at: int) -> Any:
            READY.set(each[at])
            if self._replacer is None:
                return item(indices[at])
            sample, self._skipped[at] = self._replacer.make(item, indices, at, seeds[at])
            return sample

        with holding(READY, {}):
            return self._seeder.make_all(make, seeds)

    def _batch_of_one(self, index: Any) -> Any:
        return self._dataset.__getitems__([index])[0]

    def _empty_batch(self) -> Any:
        """For a rank that has no sample in a step, but must take part in it."""
        with generators_kept():
            return emptied(self._finish([self._any_sample()]), self._collate is with_absent_fields)

    def _any_sample(self) -> Any:
        if self._replacer is None:
            return self._dataset[0]
        with holding(READY, {}):
            return self._replacer.make(self._dataset.__getitem__, [0], 0, 0)[0]

    def _finish(self, samples: Any) -> Any:
        return self._collate(samples if self._is_batched else samples[0])
