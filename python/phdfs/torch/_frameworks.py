"""Working under Lightning, Fabric, Accelerate and Hugging Face's `Trainer`.

Each of them shares out torch's loader by building another from its attributes, which would lose
prefetching and the state. So this loader tells them that it needs no such work, and then does what
they would have done. None of them passes its settings to a loader that it leaves alone, so the
framework's object is looked up on the call stack, at the moment when it examines the loader.
"""

import dataclasses
import functools
import itertools
import math
import sys
import weakref
from collections.abc import Generator, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import data

from ._schedule import Schedule
from ._worker import unchanged

if TYPE_CHECKING:
    from ._loader import Batches, DataLoader

LIGHTNING = "lightning.", "lightning_fabric.", "pytorch_lightning."

# With these, the loader that `skip_first_batches` builds passes our batches through untouched.
PASS_THROUGH: dict[str, Any] = {
    "sampler": None,
    "num_workers": 0,
    "collate_fn": unchanged,
    "pin_memory": False,
    "timeout": 0,
    "worker_init_fn": None,
    "multiprocessing_context": None,
    "prefetch_factor": None,
    "persistent_workers": False,
}
# The attributes for which it matters who is reading them.
WATCHED = frozenset([*PASS_THROUGH, "dataset", "batch_sampler", "generator"])

_remaining: "weakref.WeakValueDictionary[int, _RemainingBatches]" = weakref.WeakValueDictionary()


def _is_in(frame: FrameType, packages: tuple[str, ...], *names: str) -> bool:
    """Whether `frame` runs one of these functions, or a method of one of these classes."""
    is_named = frame.f_code.co_qualname.partition(".")[0] in names
    return is_named and frame.f_globals.get("__name__", "").startswith(packages)


def _caller(packages: tuple[str, ...], *classes: str) -> Any:
    """The innermost object of one of `classes` that has a method running, or `None`."""
    frame: FrameType | None = sys._getframe()
    while frame and not (_is_in(frame, packages, *classes) and "self" in frame.f_locals):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def attribute(loader: "DataLoader[Any]", name: str, reader: FrameType) -> Any:
    """One of the `WATCHED` attributes, for the function that `reader` runs."""
    if _is_in(reader, ("accelerate.",), "skip_first_batches"):
        if name in ("dataset", "batch_sampler"):
            return _RemainingBatches.of(loader)
        return torch.Generator() if name == "generator" else PASS_THROUGH[name]
    # Lightning and Fabric both call this on each loader that they set up.
    if _is_in(reader, LIGHTNING, "_auto_add_worker_init_fn"):
        _follow_lightning(loader._schedule)
    return object.__getattribute__(loader, name)


class RankSampler(data.DistributedSampler[int]):
    """This rank's indices. Lightning leaves alone a loader whose sampler is of this type."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.schedule.ranks.get(required=False)[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.schedule.ranks.get(required=False)[1]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self.schedule.whole_epoch())

    def __len__(self) -> int:
        return sum(map(len, self.schedule.whole_epoch()))

    def set_epoch(self, epoch: int) -> None:
        # Fabric numbers its calls of `iter` from 0, also after a look and in a resumed job.
        if _caller(LIGHTNING, "_FabricDataLoader") is None:
            _set_lightning_epoch(self.schedule, epoch)


class RankBatchSampler(data.BatchSampler):
    """This rank's batches. To predict, Lightning makes another around the same sampler."""

    def _schedule(self) -> Schedule | None:
        if not isinstance(self.sampler, RankSampler):
            return None
        schedule, trainer = self.sampler.schedule, _caller(LIGHTNING, "Trainer")
        if trainer is None or not trainer.predicting:
            return schedule
        _follow_lightning(schedule)
        # As under Lightning's own sampler, each sample is predicted once.
        return dataclasses.replace(schedule, tail="even" if schedule._node_layout() else "exact")

    def __iter__(self) -> Iterator[list[int]]:
        schedule = self._schedule()
        return super().__iter__() if schedule is None else schedule.whole_epoch()

    def __len__(self) -> int:
        schedule = self._schedule()
        return super().__len__() if schedule is None else schedule.count_steps()


def _set_lightning_epoch(schedule: Schedule, epoch: int) -> None:
    """Beside a longer training loader, Lightning goes through this one several times an epoch.

    Each of those passes is an epoch here. Were they numbered from Lightning's, its next epoch would
    repeat all but one of them, with the same crops.
    """
    loop, passes = _caller(LIGHTNING, "_FitLoop"), 1
    combined = getattr(loop, "_combined_loader", None)
    if combined is not None and combined._mode == "max_size_cycle" and schedule.sampler is None:
        is_among = any(getattr(one, "_schedule", None) is schedule for one in combined.flattened)
        if is_among and math.isfinite(loop.max_batches) and (steps := schedule.count_steps()):
            passes = max(math.ceil(loop.max_batches / steps), 1)
    loaded = schedule.position.loaded_epoch()
    if loaded is not None and loaded // passes == epoch:
        schedule.set_epoch(loaded)
    else:
        schedule.set_epoch(epoch * passes)


def _follow_lightning(schedule: Schedule) -> None:
    owner = _caller(LIGHTNING, "Trainer", "Fabric")
    if owner is None:
        return
    place = getattr(owner.strategy, "distributed_sampler_kwargs", None)
    schedule.ranks.follow(place and (place["rank"], place["num_replicas"]))
    if not hasattr(owner, "fit_loop"):
        schedule.sets_sampler_epoch = True
    elif place:
        _count_logged_samples_exactly(type(owner._logger_connector).__module__.rpartition(".")[0])
        # The sampler that Lightning gives a training loader shuffles, whatever `shuffle` was.
        if owner.training and owner._accelerator_connector.use_distributed_sampler:
            schedule.must_shuffle = not owner.overfit_batches


@functools.cache
def _count_logged_samples_exactly(package: str) -> None:
    """Makes Lightning count a logged metric's samples in floats.

    It averages the ranks' counts and rounds the result down if they are integers. With no padding
    the counts differ, and a mean over 25 samples on 2 ranks would be divided by 24.
    """
    metric = sys.modules[f"{package}.result"]._ResultMetric
    update = metric.update
    metric.update = lambda self, value, batch_size: update(self, value, float(batch_size))


def restore_lightning_states() -> None:
    """Loads the loaders' states that Lightning has read from a checkpoint and left unused.

    It loads them only when it sets the loaders up in a restarted epoch. That is too early if
    `configure_optimizers` has asked for `estimated_stepping_batches`. After a finished epoch it
    loads nothing, and only the seed is needed.
    """
    loop = _caller(LIGHTNING, "_FitLoop")
    if loop is None or not (states := loop._combined_loader_states_to_load):
        return
    loaders = [one for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
    loop._load_combined_loader_states()
    loop._combined_loader_states_to_load = []
    for loader, state in zip(loaders, states, strict=False):
        if isinstance(schedule := getattr(loader, "_schedule", None), Schedule):
            if not schedule.seed.is_given and "seed" in state:
                schedule.seed.set(state["seed"])
            _set_lightning_epoch(schedule, loop.epoch_progress.current.processed)


def saves_left_evaluation(loader: "DataLoader[Any]") -> bool:
    """Whether Accelerate is saving a loader whose last pass was an evaluation that ended early.

    It saves all prepared loaders, and a resumed job's first metric would miss that pass's samples.
    An unshuffled loader is taken to be for evaluation unless it was the first to be prepared.
    """
    had_gradients = loader._schedule.position.left_with_gradients()
    accelerator = _caller(("accelerate.",), "Accelerator")
    if accelerator is None or had_gradients is None:
        return False
    is_first = loader in accelerator._dataloaders[:1]
    return not had_gradients or (loader._schedule.shuffle == "none" and not is_first)


def claim_from_accelerate(loader: "DataLoader[Any]") -> bool:
    """Whether `Accelerator.prepare` must leave the loader alone. If so, this prepares it."""
    sampler = loader._schedule.sampler
    if sampler is not None and not sampler.knows_ranks:
        return False
    if (accelerator := _caller(("accelerate.",), "Accelerator")) is not None:
        _follow_accelerate(loader, accelerator)
    return True


def notice_trainer(loader: "DataLoader[Any]", reader: FrameType) -> None:
    """Prepares a loader that `Trainer` was given as it is. It first asks for the length."""
    if loader._device is None and reader.f_globals.get("__name__", "").startswith("transformers."):
        trainer = _caller(("transformers.",), "Trainer")
        if trainer is not None:
            _follow_accelerate(loader, trainer.accelerator)


def _follow_accelerate(loader: "DataLoader[Any]", accelerator: Any) -> None:
    from accelerate.data_loader import prepare_data_loader

    # How Accelerate shares out a loader of torch's tells its data-parallel rank and size.
    mesh = accelerator._prepare_device_mesh()
    probe = prepare_data_loader(data.DataLoader([0]), torch_device_mesh=mesh)  # type: ignore[arg-type]
    rank = getattr(probe.batch_sampler, "process_index", 0)
    world = getattr(probe.batch_sampler, "num_processes", 1)

    schedule = loader._schedule
    schedule.ranks.follow((rank, world))
    schedule.sets_sampler_epoch = schedule.is_gathered = True
    # `gather_for_metrics` needs batches of one shape, and takes the padding off again.
    schedule.default_tail = "pad" if accelerator.even_batches else "exact"
    if accelerator.split_batches and schedule.sampler is None and loader.batch_size:
        if loader.batch_size % world:
            raise ValueError(
                f"with `split_batches`, the batch size {loader.batch_size} must be a multiple of "
                f"the {world} ranks"
            )
        schedule.batch_size = loader.batch_size // world
    loader._device = accelerator.device if accelerator.device_placement else False


def under_accelerate(loader: "DataLoader[Any]", batches: "Batches") -> Generator[Any, None, None]:
    """Does the rest of a prepared loader's work: moves batches to the device, and says which is
    the last and how much of it is padding, for `accumulate` and `gather_for_metrics`."""
    from accelerate.state import GradientState
    from accelerate.utils import send_to_device

    if hasattr(loader.dataset, "set_epoch"):
        loader.dataset.set_epoch(loader.epoch)
    gradients = GradientState()
    loader.end_of_dataloader, loader.remainder = False, -1
    # After a look in the middle of a pass, the loader must stay listed for that pass.
    is_listed = loader in gradients.dataloader_references
    if not is_listed:
        gradients._add_dataloader(loader)
    try:
        for batch in batches:
            loader.end_of_dataloader, loader.remainder = batches.is_last, batches.last_samples()
            yield send_to_device(batch, loader._device) if loader._device else batch
    finally:
        if not is_listed:
            gradients._remove_dataloader(loader)


class _RemainingBatches:
    """The dataset and the batch sampler of the loader that `skip_first_batches` builds.

    As a batch sampler it counts the steps, and Accelerate drops the first numbers. As a dataset it
    answers each number with our loader's batch, so the first number says where the pass starts.
    """

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None

    @classmethod
    def of(cls, loader: "DataLoader[Any]") -> "_RemainingBatches":
        """The same object for both of its parts."""
        return _remaining.setdefault(id(loader), cls(loader))

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[int]:
        try:
            yield from range(len(self))
            if self._batches is not None:
                next(self._batches, None)
        finally:
            self._batches = None

    def __getitems__(self, step: int) -> Any:
        if self._batches is None:
            self._loader._schedule.skip_to(step)
            self._batches = iter(self._loader)
        return next(self._batches)
