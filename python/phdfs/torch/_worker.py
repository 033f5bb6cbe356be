"""Making batches, in a worker or in the training process.

Torch's own loader runs the workers, and deals them tasks in turn. So it is known which batches
each will get, and every task announces some of that worker's later ones. The worker fetches them
ahead, straight from the datanodes, within its share of the memory budget.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate, default_convert, get_worker_info

from .. import _native
from .._source import READY, Source, ready
from . import _tree
from ._collate import emptied, with_absent_fields
from ._schedule import Batch
from ._seed import SampleSeeder, generators_kept, seed_generators

# Announcements start few and grow by this, so that the first batch does not wait for many others.
# Meanwhile a job fetches 1 + this times what it uses. More would starve some of the ranks that
# start together on a store that could feed them all.
GROWTH_BATCHES = 1


class Task(NamedTuple):
    run: int
    seed: int
    epoch: int
    step: int
    is_last: bool
    announced: list[Batch]


def tasks(
    batches: Iterator[Batch], run: int, seed: int, epoch: int, workers: int, depth: int
) -> Iterator[Task]:
    """Keeps each worker told of up to `depth` batches beyond the one that it is to make."""
    news: list[list[Batch]] = [[] for _ in range(workers)]
    known = 0
    for step in itertools.count():
        ahead = min(depth, 1 + step // workers * GROWTH_BATCHES)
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
    ) -> None:
        self._dataset = dataset
        self._collate = with_absent_fields if collate is default_collate else collate
        self._is_batched = is_batched
        self._is_by_piles = is_by_piles
        # The client keeps idle buffers, up to a third as much again.
        self._budget_bytes = budget_bytes * 3 // 4
        self._init = init
        self._run: int | None = None

    def start_worker(self, number: int) -> None:
        _native.limit_memory(self._budget_bytes)
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._init is not None:
            self._init(number)

    def __getitem__(self, task: Task) -> tuple[int, bool, float, Any]:
        """The step, whether it is the last, the seconds waited for storage, and the batch."""
        if task.run != self._run:
            self._run = task.run
            self._lookahead = _native.Lookahead(self._budget_bytes, self._is_by_piles)
            self._announced: deque[tuple[Batch, list[tuple[Source, int] | None] | None]] = deque()
            self._seeder = SampleSeeder()
            self._is_plain = _tree.is_plain(self._dataset)
            self._has_own_batching = self._is_batched and _tree.has_own_batching(self._dataset)
        for batch in task.announced:
            self._announce(task, batch)

        batch, places = self._announced.popleft()
        if places is None and batch[0] and self._collates_natively():
            columns = self._lookahead.pop_columns(self._dataset._table)
            return task.step, task.is_last, self._lookahead.waited, columns
        samples = self._lookahead.pop()
        waited = self._lookahead.waited
        if not batch[0]:
            return task.step, task.is_last, waited, self._empty_batch()
        is_whole = self._is_plain and len(samples) == len(batch[0])
        if is_whole and self._collate in (with_absent_fields, default_convert):
            return task.step, task.is_last, waited, self._finish(self._checked(samples))

        with contextlib.nullcontext() if get_worker_info() else generators_kept():
            seed_generators(_native.sample_seed(task.seed, task.epoch, min(batch[1], default=0)))
            made = self._checked(samples) if is_whole else self._make(task, batch, places, samples)
            return task.step, task.is_last, waited, self._finish(made)

    def _collates_natively(self) -> bool:
        """Whether the batch is just a list for each item, which needs no dict for each sample."""
        is_default = self._is_batched and self._collate is with_absent_fields
        return is_default and not self._dataset._table.has_lists()

    def _announce(self, task: Task, batch: Batch) -> None:
        dataset, (indices, positions) = self._dataset, batch
        if self._is_plain and isinstance(dataset, Source) and dataset._select is None:
            # Indices that are not plain numbers take the slower way, which reports them.
            with contextlib.suppress(TypeError, OverflowError, IndexError):
                self._lookahead.push_samples(dataset._table, indices)
                self._announced.append((batch, None))
                return
        places = [_tree.locate(dataset, index) for index in indices]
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
        if self._has_own_batching:
            with ready({place: sample for one in each for place, sample in one.items()}):
                return self._dataset.__getitems__(batch[0])
        dataset, (indices, positions) = self._dataset, batch
        item = dataset._item if isinstance(dataset, Source) else dataset.__getitem__

        def make(at: int) -> Any:
            READY.set(each[at])
            return item(indices[at])

        seeds = [_native.sample_seed(task.seed, task.epoch, at) for at in positions]
        with ready({}):
            return self._seeder.make_all(make, seeds)

    def _empty_batch(self) -> Any:
        """For a rank that has no sample in a step, but must take part in it."""
        with generators_kept():
            return emptied(self._finish([self._dataset[0]]), self._collate is with_absent_fields)

    def _finish(self, samples: Any) -> Any:
        return self._collate(samples if self._is_batched else samples[0])
