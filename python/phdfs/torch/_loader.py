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
from .._checks import bounded, brief, counted
from .._mix import Mix
from .._source import order_name
from . import _frameworks, _tree, _worker
from ._draws import SampleWeights
from ._mixing import Mixing
from ._ranks import Ranks
from ._samplers import Sampler
from ._schedule import GIVEN, Batch, Pass, Schedule
from ._seed import Seed
from ._skip import Replacer, Skips

T = TypeVar("T")

# However small the samples, a worker is told of no more than this many ahead.
MAX_ANNOUNCED_SAMPLES = 32_768
MIN_ANNOUNCED_BATCHES = 4
MEASURED_SAMPLES = 256
# Torch starts all workers, and queues all their tasks, before the first batch.
MAX_WORKERS = 1024
MAX_PREFETCH_FACTOR = 65_536

_runs = itertools.count()


@dataclass
class Waits:
    seconds: float = 0.0
    for_batches: float = 0.0
    for_storage: float = 0.0


def _check_draws(dataset: Any, has_sampler: bool, has_weights: bool, has_steps: bool) -> None:
    """Refuses what would decide an epoch's samples twice, or give the same ones in each epoch."""
    is_mix = isinstance(dataset, Mix)
    if has_sampler and (is_mix or has_weights or has_steps):
        raise ValueError(
            "a sampler is taken as given, so a mix, `weights` and `steps` cannot apply"
        )
    if is_mix and has_weights:
        raise ValueError("`weights` are for each sample. Give the mix those of its sources.")
    if is_mix and type(dataset).__getitem__ is not Mix.__getitem__:
        raise TypeError("the loader would bypass this mix's `__getitem__`: give it a `transform`")
    if any(isinstance(node, Mix) and node is not dataset for node in _tree.all_nodes(dataset)):
        raise ValueError(
            "a mix inside another dataset would give the same samples in every epoch: give the "
            "loader the mix itself, and split or wrap its sources"
        )


class DataLoader(data.DataLoader[T]):
    """Torch's loader, which also prefetches, gives each rank its share, and resumes exactly.

    It takes torch's arguments, and these:

    Args:
        shuffle: `False` for index order, `True` for `"global"`, or an order's name.
        seed: With the epoch, decides the order and seeds the transforms. By default it is drawn
            from `generator` or torch's own, and agreed between ranks.
        tail: `"pad"`, `"even"`, `"exact"`, or `"drop"`, which is what `drop_last` means. By
            default a shuffled loader pads, and an unshuffled one is `"even"` and repeats nothing.
        balance: `"regroup"` or `"nearest"`, to give the ranks of a step equal work.
        sizes: What each sample costs, for `balance`. By default, its bytes.
        speeds: Each rank's speed, for `balance="nearest"`.
        weights: One for each sample. An epoch then draws samples in proportion to them.
        steps: The steps of an epoch, in place of those that the dataset's length gives.
        on_error: With `"skip"`, another sample takes the place of one that fails to decode.
        max_error_share: The share of a pass's samples that may be skipped.
        rank: With `world_size`, in place of those of `torch.distributed`.
        group: The process group, or dimension of a device mesh, that shares out the data.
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
        seed: int | None = None,
        tail: str | None = None,
        balance: str | None = None,
        sizes: Sequence[float] | None = None,
        speeds: Iterable[float] | None = None,
        weights: Any = None,
        steps: int | None = None,
        on_error: str = "raise",
        max_error_share: float = 0.01,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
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
            raise ValueError(f'invalid balance {brief(balance)}: use "regroup" or "nearest"')
        if sizes is not None and balance is None:
            raise ValueError("`sizes` needs `balance`")
        tail = tail and bounded(tail)
        if self.drop_last and tail not in (None, "drop"):
            raise ValueError(f"`drop_last` contradicts tail={tail!r}")
        if tail == "even" and self.batch_size is None and not is_given:
            raise ValueError('tail="even" needs a `batch_size`')
        seed = None if seed is None else counted("seed", seed, bits=64)
        steps = None if steps is None else counted("steps", steps, 1, bits=38)
        if on_error not in ("raise", "skip"):
            raise ValueError(f'invalid on_error {brief(on_error)}: use "raise" or "skip"')
        if not 0 <= max_error_share <= 1:
            raise ValueError(f"invalid max_error_share {max_error_share}: it must be from 0 to 1")
        _check_draws(dataset, is_given, weights is not None, steps is not None)
        is_mix = isinstance(dataset, Mix)
        if is_mix and self.collate_fn is data.default_collate:
            dataset._check_items_alike()
        if order == "none" and (is_mix or weights is not None):
            order = "global"
        self._check_sizes(memory_budget)
        # To predict, Lightning makes the loader again around its own sampler.
        is_remade = isinstance(getattr(batch_sampler, "sampler", sampler), _frameworks.RankSampler)
        if is_given and (tail or balance) and not is_remade:
            raise ValueError("a sampler is taken as given, so `tail` and `balance` cannot apply")

        order, tail = GIVEN if is_given else order, tail or ("drop" if self.drop_last else None)
        # These are the same on all nodes, wherever each has staged its copy.
        opened = [path for source in _tree.sources(dataset) for path, _ in source._table.opened()]
        paths = [re.sub("^(/[^/@]*)@[^/]*", r"\1", path) for path in opened]
        ranks = Ranks(
            rank, world_size, group, f"{paths}/{self.batch_size}/{order}/{tail}/{balance}"
        )
        ranks.has_partition = any(source.staged_partition for source in _tree.sources(dataset))
        # Planning no samples checks the tail, the batch size and the ranks.
        planner = _native.Planner(0, self.batch_size or 1, tail or "pad", False)
        planner.steps("none", 0, 0, ranks.get(required=False), (0, []))
        self._schedule = Schedule(
            dataset=dataset,
            ranks=ranks,
            batch_size=self.batch_size,
            asked_shuffle=order,
            seed=Seed(seed, self.generator, ranks),
            tail=tail,
            balance=balance,
            sizes=sizes,
            sampler=Sampler(self, ranks) if is_given else None,
            epoch_steps=steps,
            weights=None if weights is None else SampleWeights(weights, len(dataset)),
            mixing=Mixing(dataset) if is_mix or (steps and weights is None) else None,
        )
        self._schedule.set_speeds(() if speeds is None else speeds)
        if not is_given:
            self._show_own_samplers()
        # Lightning makes a loader again from the public entries of its `__dict__`.
        vars(self)["seed"], self.memory_budget = seed, memory_budget
        self.on_error, self.max_error_share = on_error, max_error_share
        self._waits, self._skipped = Waits(), 0
        # Set once Accelerate has prepared the loader: where batches go, or `False` for nowhere.
        self._device: Any = None
        self._idle_engines: list[Engine] = []
        self._warn_of_hidden_sources()

    def _check_sizes(self, memory_budget: int | None) -> None:
        if memory_budget is not None and (
            isinstance(memory_budget, str) or not 0 < memory_budget <= sys.maxsize
        ):
            raise ValueError(
                f"invalid memory_budget {brief(memory_budget)}: it must be positive, in bytes, and "
                "fit 63 bits"
            )
        for name, limit in [
            ("batch_size", sys.maxsize),
            ("num_workers", MAX_WORKERS),
            ("prefetch_factor", MAX_PREFETCH_FACTOR),
        ]:
            if (getattr(self, name) or 0) > limit:
                raise ValueError(f"invalid {name} {getattr(self, name)}: the limit is {limit}")

    def _show_own_samplers(self) -> None:
        # Torch forbids setting these once it has made its own.
        sampler = vars(self)["sampler"] = _frameworks.RankSampler(self._schedule)
        if self.batch_size is not None:
            batches = _frameworks.RankBatchSampler(sampler, self.batch_size, self.drop_last)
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

    def __getattribute__(self, name: str) -> Any:
        if name in _frameworks.WATCHED:
            return _frameworks.attribute(self, name, sys._getframe(1))
        return super().__getattribute__(name)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`Accelerator.prepare` asks this, and would otherwise build a loader of torch's."""
        return _frameworks.claim_from_accelerate(self)

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    @property
    def total_batch_size(self) -> int:
        """The samples in a full step of all ranks. Accelerate's own loaders have this too."""
        size = self._schedule.batch_size or getattr(self.batch_sampler, "batch_size", 1)
        return size * self._schedule.ranks.get(required=False)[1]

    @property
    def seed(self) -> int:
        """The seed, which `load_state_dict` restores."""
        return self._schedule.seed.get()

    @property
    def epoch(self) -> int:
        """The epoch under way. It advances at its last batch, or when a pass is left early."""
        return self._schedule.position.epoch()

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

    @property
    def skipped_samples(self) -> int:
        """How many samples this rank has skipped under `on_error="skip"`, in all passes."""
        return self._skipped

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's epoch. A loaded position in that epoch is kept."""
        self._schedule.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Where the job stands after the batches handed over. It is the same on all ranks."""
        return self._schedule.state_dict(forgets_pass=_frameworks.saves_left_evaluation(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from `state`, on the version of the data that it names."""
        self._schedule.load_state_dict(state)

    def __len__(self) -> int:
        """The steps that this rank takes in a whole epoch."""
        _frameworks.notice_trainer(self, sys._getframe(1))
        return self._schedule.count_steps()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._schedule.check()
        batches = Batches(self)
        return batches if self._device is None else _frameworks.under_accelerate(self, batches)


class _Tasks:
    tasks: Iterator[_worker.Task]

    def __iter__(self) -> Iterator[_worker.Task]:
        return self.tasks


class Engine:
    """A loader of torch's, and so a set of workers, that makes one pass's batches at a time."""

    def __init__(self, loader: DataLoader[Any], tables: list[_native.Table]) -> None:
        self.tables = tables
        self._workers = max(loader.num_workers, 1)
        budget = loader.memory_budget or max((t.memory_budget() for t in tables), default=0)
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
        schedule, replacer = loader._schedule, None
        self._growth = (
            _worker.PILES_GROWTH_BATCHES if schedule.is_by_piles else _worker.GROWTH_BATCHES
        )
        if loader.on_error == "skip":
            dataset = _tree.indexed(loader.dataset)
            replacer = Replacer(dataset, schedule.weights, schedule.sampler is not None)
        builder = _worker.BatchBuilder(
            loader.dataset,
            loader.collate_fn,
            is_batched,
            budget,
            schedule.is_by_piles,
            loader.worker_init_fn,
            replacer,
        )
        # When a mix's weights change, the same workers start over in mid-pass.
        keeps_workers = isinstance(loader.dataset, Mix) and loader.num_workers > 0
        self._sampler, self._generator = _Tasks(), torch.Generator()
        self._loader = data.DataLoader(
            builder,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_worker.unchanged,
            worker_init_fn=builder.start_worker,
            # Torch draws the workers' seeds from this, and otherwise from the caller's generator.
            generator=self._generator,
            num_workers=loader.num_workers,
            multiprocessing_context=loader.multiprocessing_context,
            persistent_workers=loader.persistent_workers or keeps_workers,
            prefetch_factor=loader.prefetch_factor,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
        )

    def start(
        self, batches: Iterator[Batch], seed: int, epoch: int, workers_seed: int
    ) -> Iterator[Any]:
        self._generator.manual_seed(workers_seed)
        self._sampler.tasks = _worker.tasks(
            batches, next(_runs), seed, epoch, self._workers, self._depth, self._growth
        )
        return iter(self._loader)


class Batches(Iterator[Any]):
    """One pass. It starts at the first `next`, since Lightning sets the epoch after `iter`."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.is_last = self._is_done = False
        self._loader = loader
        self._schedule = loader._schedule
        self._position = loader._schedule.position
        self._pass: Pass | None = None
        self._outer = self._position.latest()
        self._engine: Engine | None = None
        self._results: Iterator[Any] = iter(())
        # The batches that were handed over before the engine was last started.
        self._earlier_steps = 0
        self._skips = Skips(loader.max_error_share)
        self._waits = Waits()

    def __len__(self) -> int:
        return len(self._loader)

    def _begin(self) -> Pass:
        _frameworks.restore_lightning_states()
        self._has_gradients = torch.is_grad_enabled()
        one, batches, seed = self._schedule.begin(self._outer, self._has_gradients)
        self._is_nested = bool(one.twin or self._position.is_open(self._outer))
        if not one.start.is_over:
            idle = self._loader._idle_engines
            tables = [source._table for source in _tree.sources(self._loader.dataset)]
            idle[:] = [engine for engine in idle if engine.tables == tables]
            self._engine = idle.pop() if idle else Engine(self._loader, tables)
            self._start(one, batches, seed)
        return one

    def _start(self, one: Pass, batches: Iterator[Batch], seed: int) -> None:
        assert self._engine is not None
        workers_seed = self._schedule.workers_seed(one, seed)
        self._results = self._engine.start(batches, seed, one.start.epoch, workers_seed)
        self._earlier_steps = one.handed

    def __next__(self) -> Any:
        if self._is_done:
            raise StopIteration
        asked = time.perf_counter()
        if self._pass is None:
            self._began, self._pass = asked, self._begin()
        one, waits = self._pass, self._waits
        if (batches := self._schedule.follow_weights(one)) is not None:
            self._start(one, batches, one.seed)
        try:
            outcome, batch = next(self._results)
        except StopIteration:
            self._finish(one)
            raise
        except RuntimeError as error:
            if self._schedule.has_doubled_batch(one):
                error.add_note(
                    "For all ranks to take the same steps, some have two samples in the last. "
                    'If samples cannot share a batch, give the loader tail="exact" or tail="pad".'
                )
            raise
        step, is_last = self._earlier_steps + outcome.step, outcome.is_last
        self._loader._skipped += len(outcome.skipped)
        self._skips.note(outcome.samples, outcome.skipped)
        if step == 1:
            self._schedule.check_running()
        # A rank may take one step less than the job, and a single step may be a look.
        job_steps = step + 1 if one.steps is None else one.steps.global_len()
        if is_last and job_steps > 2 and not self._is_nested:
            self._schedule.check_whole_pass(one)
        if one.steps is not None:
            # Such a rank must not call the epoch over before the others have taken the last step.
            is_last = (step or one.first_step) + 1 == job_steps
        self.is_last = is_last
        one.handed = step + 1
        self._schedule.hand_over(one, is_last)
        # A pass of one batch may be a look, unless the caller comes back for more.
        if is_last and step:
            self._finish(one)

        now = time.perf_counter()
        waits.seconds = now - self._began
        waits.for_batches += now - asked
        waits.for_storage += min(outcome.seconds_for_storage, now - asked)
        self._loader._waits = waits
        return batch

    def last_samples(self) -> int:
        """The samples in the job's last step, padding aside, or -1 if that is unknown."""
        steps = self._pass.steps if self._pass else None
        return -1 if steps is None else steps.last_samples()

    def _finish(self, one: Pass) -> None:
        self._is_done = True
        self._schedule.finish(one)
        self._release()
        if one.handed:
            self._schedule.check_evaluation(self._has_gradients)

    def _release(self) -> None:
        if self._pass:
            self._position.close(self._pass.id, self._outer)
        if self._engine and self._loader.persistent_workers:
            self._loader._idle_engines.append(self._engine)
        self._engine, self._results = None, iter(())

    def __del__(self) -> None:
        self._release()
