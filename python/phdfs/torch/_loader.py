"""The loader, and one pass over it."""

import itertools
import os
import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils import data

from .. import _native
from .._source import order_name, whole
from . import _frameworks, _tree, _worker
from ._ranks import Ranks
from ._schedule import GIVEN, Run, Schedule

T = TypeVar("T")

# However small the samples, a worker is told of no more than this many ahead.
MAX_ANNOUNCED_SAMPLES = 32_768
MIN_ANNOUNCED_BATCHES = 4
MEASURED_SAMPLES = 256

_runs = itertools.count()


@dataclass
class Waits:
    seconds: float = 0.0
    for_batches: float = 0.0
    for_storage: float = 0.0


class DataLoader(data.DataLoader[T]):
    """Torch's loader, which also prefetches, gives each rank its share, and resumes exactly.

    It takes torch's arguments, and these:

    Args:
        shuffle: `False` for index order, `True` for `"global"`, or an order's name.
        seed: With the epoch, decides the order and seeds the transforms. Give all ranks the same.
        tail: `"pad"`, `"exact"`, or `"drop"`, which is what `drop_last` means.
        balance: `"regroup"` or `"nearest"`, to give the ranks of a step equal work.
        sizes: What each sample costs, for `balance`. By default, its bytes.
        speeds: Each rank's speed, for `balance="nearest"`.
        rank: With `world_size`, in place of those of `torch.distributed`.
        memory_budget: The bytes that all workers together may fetch ahead.
    """

    # For Accelerate, whose `save_state` keeps the state of a loader that has the first.
    use_stateful_dataloader = True
    end_of_dataloader = False
    remainder = -1

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | str | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        *args: Any,
        seed: int = 0,
        tail: str | None = None,
        balance: str | None = None,
        sizes: Sequence[float] | None = None,
        speeds: Iterable[float] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        memory_budget: int | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(dataset, data.IterableDataset):
            raise TypeError("this loader needs a map-style dataset, whose order it can know")
        if isinstance(dataset, str | os.PathLike):
            raise TypeError(f"this loader needs a dataset, such as phdfs.Dataset({dataset!r})")
        order, is_given = order_name(shuffle), sampler is not None or batch_sampler is not None
        # Torch refuses a sampler beside `shuffle`.
        is_clash = is_given and order != "none"
        super().__init__(dataset, batch_size, is_clash, sampler, batch_sampler, *args, **kwargs)
        if not getattr(self, "in_order", True):
            raise ValueError("`in_order=False` would let the workers change the order")
        if balance not in (None, "regroup", "nearest"):
            raise ValueError(f'invalid balance {balance!r}: use "regroup" or "nearest"')
        if sizes is not None and balance is None:
            raise ValueError("`sizes` needs `balance`")
        if self.drop_last and tail not in (None, "drop"):
            raise ValueError(f"`drop_last` contradicts tail={tail!r}")
        if not 0 <= whole("seed", seed) < 1 << 64:
            raise ValueError(f"invalid seed {seed}: it must fit 64 bits and not be negative")
        if isinstance(memory_budget, str) or (memory_budget is not None and memory_budget <= 0):
            raise ValueError(
                f"invalid memory_budget {memory_budget!r}: it must be positive, in bytes"
            )
        samplers = [self.sampler, self.batch_sampler, getattr(batch_sampler, "sampler", None)]
        # To predict, Lightning makes the loader again around its own sampler.
        is_remade = any(isinstance(one, _frameworks.RankSampler) for one in samplers)
        if is_given and (tail or balance) and not is_remade:
            raise ValueError("a sampler is taken as given, so `tail` and `balance` cannot apply")

        if self.generator is not None and order != "none" and not seed:
            warnings.warn("`generator` has no effect on the order: give `seed`.", stacklevel=2)

        order, tail = GIVEN if is_given else order, tail or ("drop" if self.drop_last else "pad")
        _native.Planner(0, 1, tail, False)
        # These are the same on all nodes, wherever each has staged its copy.
        opened = [path for source in _tree.sources(dataset) for path, _ in source._table.opened()]
        paths = [re.sub("^(/[^/@]*)@[^/]*", r"\1", path) for path in opened]
        ranks = Ranks(rank, world_size, f"{paths}/{self.batch_size}/{order}/{tail}/{balance}")
        size = self.batch_size or 1
        self._schedule = Schedule(dataset, ranks, size, order, int(seed), tail, balance, sizes, [])
        self._schedule.set_speeds(() if speeds is None else speeds)
        if is_given:
            self._schedule.samplers = samplers
            is_batched = self.batch_sampler is not None
            self._schedule.given = self.batch_sampler if is_batched else _Singly(self.sampler)
        else:
            self._show_own_samplers()
        self._memory_budget = memory_budget
        self._waits = Waits()
        self._is_under_accelerate = False
        self._idle_engines: list[Engine] = []
        self._warn_of_hidden_sources()

    def _show_own_samplers(self) -> None:
        # Torch forbids setting these once it has made its own.
        sampler = vars(self)["sampler"] = _frameworks.RankSampler(self._schedule)
        if self.batch_size is not None:
            batches = _frameworks.RankBatchSampler(sampler, self.batch_size, self.drop_last)
            batches.is_in_loader = True
            vars(self)["batch_sampler"] = batches

    def _warn_of_hidden_sources(self) -> None:
        seen = set(map(id, _tree.nodes(self.dataset)))
        if hidden := [source for source in _tree.sources(self.dataset) if id(source) not in seen]:
            warnings.warn(
                f"{hidden[0]!r} is inside a wrapper, so it cannot be prefetched. Subclass it, or "
                "give it a `transform`.",
                stacklevel=3,
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle_engines": []}

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` asks this, and would otherwise build a loader of torch's."""
        schedule = self._schedule
        keeps = schedule.given is None or _frameworks.is_shared_out(schedule.samplers)
        self._is_under_accelerate = schedule.is_padding_last = keeps and "accelerate" in sys.modules
        return keeps

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    @property
    def seed(self) -> int:
        """The seed, which `load_state_dict` restores."""
        return self._schedule.seed

    @property
    def epoch(self) -> int:
        """The epoch under way. It advances when its last batch is handed over."""
        return self._schedule.start.epoch

    @property
    def speeds(self) -> list[float]:
        """Each rank's speed, or nothing if they are alike. Set it on all ranks between passes."""
        return list(self._schedule.speeds)

    @speeds.setter
    def speeds(self, speeds: Iterable[float]) -> None:
        self._schedule.set_speeds(speeds)
        Ranks.changes += 1

    @property
    def wait_share(self) -> float:
        """The share of the latest pass's time that the caller spent waiting for batches."""
        return self._waits.for_batches / (self._waits.seconds or 1.0)

    @property
    def storage_share(self) -> float:
        """The part of `wait_share` that went to storage, and not to transforms or workers."""
        return self._waits.for_storage / (self._waits.seconds or 1.0)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch. A loaded position in that epoch is kept."""
        self._schedule.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Where the job stands after the batches handed over. It is the same on all ranks."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from `state`, on the version of the data that it names."""
        self._schedule.load_state_dict(state)

    def __len__(self) -> int:
        """The steps that this rank takes in a whole epoch."""
        return len(self._schedule) if self._schedule.given is None else super().__len__()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._schedule.check()
        batches = Batches(self)
        if self._is_under_accelerate:
            return _frameworks.under_accelerate(self, batches)
        return batches


class _Singly:
    def __init__(self, sampler: Iterable[Any]) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[list[Any]]:
        return ([index] for index in self._sampler)


class _Tasks:
    tasks: Iterator[_worker.Task]

    def __iter__(self) -> Iterator[_worker.Task]:
        return self.tasks


class Engine:
    """A loader of torch's, and so a set of workers, that makes one pass's batches at a time."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.tables = tables = [source._table for source in _tree.sources(loader.dataset)]
        self._workers = max(loader.num_workers, 1)
        budget = loader._memory_budget or max((t.memory_budget() for t in tables), default=0)
        budget = int(budget) // self._workers

        sizes = [
            table.size(at)
            for table in tables
            for at in range(0, len(table), len(table) // MEASURED_SAMPLES + 1)
        ]
        samples = min(budget * len(sizes) // (sum(sizes) + 1), MAX_ANNOUNCED_SAMPLES)
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        # Batches of unknown size are taken to be ordinary ones.
        batch_size = batch_size or (1 if loader.batch_sampler is None else 64)
        self._depth = max(samples // batch_size, MIN_ANNOUNCED_BATCHES)

        is_batched = loader.batch_sampler is not None
        init = loader.worker_init_fn
        maker = _worker.Maker(loader.dataset, loader.collate_fn, is_batched, budget, init)
        self._sampler = _Tasks()
        self._loader = data.DataLoader(
            maker,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_worker.unchanged,
            worker_init_fn=maker.start_worker,
            # Torch draws the workers' seeds from this, and otherwise from the caller's generator.
            generator=loader.generator or torch.Generator().manual_seed(loader.seed),
            num_workers=loader.num_workers,
            multiprocessing_context=loader.multiprocessing_context,
            persistent_workers=loader.persistent_workers,
            prefetch_factor=loader.prefetch_factor,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
        )

    def start(self, run: Run, seed: int) -> Iterator[Any]:
        self._sampler.tasks = _worker.tasks(
            run.batches, next(_runs), seed, run.start.epoch, self._workers, self._depth
        )
        return iter(self._loader)


class Batches(Iterator[Any]):
    """One pass. It starts at the first `next`, since Lightning sets the epoch after `iter`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.is_done = False
        self._loader = loader
        self._schedule = loader._schedule
        self._run: Run | None = None
        self._interrupted = self._schedule.run
        self._engine: Engine | None = None
        self._results: Iterator[Any] = iter(())
        self._waits = Waits()

    def __len__(self) -> int:
        return len(self._loader)

    def _begin(self) -> Run:
        run, idle = self._schedule.begin(), self._loader._idle_engines
        if not run.start.is_over:
            tables = [source._table for source in _tree.sources(self._loader.dataset)]
            idle[:] = [engine for engine in idle if engine.tables == tables]
            self._engine = idle.pop() if idle else Engine(self._loader)
            self._results = self._engine.start(run, self._schedule.seed)
        return run

    def __next__(self) -> Any:
        if self.is_done:
            raise StopIteration
        asked = time.perf_counter()
        if self._run is None:
            self._began, self._run = asked, self._begin()
        run, waits = self._run, self._waits
        try:
            step, is_last, for_storage, batch = next(self._results)
        except StopIteration:
            self._finish(run)
            raise
        if step == 1:
            # This is no stray look at one batch, so all ranks must have loaded the same state.
            self._schedule.ranks.agree("running", self._schedule.describe)
        # Only the end of a pass is surely no look. A rank may take one step less than the job.
        if is_last and run.steps is not None and run.steps.global_len() > 2:
            began = f"began in epoch {run.start.epoch} at sample {run.start.position}"
            self._schedule.ranks.agree("first pass", lambda: began)
        self._schedule.handed_over(run, step + 1)
        # A rank that has no sample in the job's last step must not call the epoch over before it.
        if is_last and (run.steps is None or step + 1 == run.steps.global_len()):
            self._finish(run)

        now = time.perf_counter()
        waits.seconds = now - self._began
        waits.for_batches += now - asked
        waits.for_storage += min(for_storage, now - asked)
        self._loader._waits = waits
        return batch

    def last_samples(self) -> int:
        """The samples in the job's last step, padding aside, or -1 if that is unknown."""
        steps = self._run.steps if self._run else None
        return -1 if steps is None else steps.last_samples()

    def _finish(self, run: Run) -> None:
        self.is_done = True
        self._schedule.finish(run)
        self._release()

    def _release(self) -> None:
        if self._run:
            self._run.is_open = False
        if self._engine and self._loader.persistent_workers:
            self._loader._idle_engines.append(self._engine)
        self._engine, self._results = None, iter(())

    def __del__(self) -> None:
        self._release()
        # After a look at one batch in the middle of a pass, that pass says where the job stands.
        run, other = self._run, self._interrupted
        if run and run.handed == 1 and self._schedule.run is run and other and other.is_open:
            self._schedule.handed_over(other, other.handed)
