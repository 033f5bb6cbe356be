"""Keeping Lightning and Accelerate from sharing out again what is already one rank's share."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import BatchSampler, DistributedSampler

from ._schedule import Place, Schedule

if TYPE_CHECKING:
    from ._loader import Batches, DataLoader


class RankSampler(DistributedSampler[int]):
    """This rank's indices. Lightning leaves alone a loader whose sampler is of this type."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def __getattr__(self, name: str) -> int:
        if name not in ("rank", "num_replicas"):
            raise AttributeError(name)
        return self._schedule.ranks.get()[name == "num_replicas"]

    def batches(self) -> Iterator[list[int]]:
        return (indices for indices, _ in self._schedule.steps(Place(self._schedule.start.epoch)))

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self.batches())

    def __len__(self) -> int:
        return sum(map(len, self.batches()))

    def set_epoch(self, epoch: int) -> None:
        self._schedule.set_epoch(epoch)


class RankBatchSampler(BatchSampler):
    """Refuses a framework that takes it out of its loader, which it does to split it."""

    is_in_loader = False

    def __iter__(self) -> Iterator[list[int]]:
        if self.is_in_loader and getattr(self.sampler, "num_replicas", 1) > 1:
            raise RuntimeError(
                "a phdfs loader's batches are one rank's share already, so its `batch_sampler` "
                "cannot be wrapped. Iterate over the loader, and resume it with load_state_dict."
            )
        return super().__iter__()


def is_shared_out(samplers: Any) -> bool:
    return any(hasattr(one, "num_replicas") or hasattr(one, "rank") for one in samplers)


def under_accelerate(loader: "DataLoader[Any]", batches: "Batches") -> Iterator[Any]:
    """Does the rest of a prepared loader's work: moves batches to the device, and says which is
    the last and how much of it is padding, for `accumulate` and `gather_for_metrics`."""
    from accelerate.state import GradientState, PartialState
    from accelerate.utils import send_to_device

    device, gradients = PartialState().device, GradientState()
    loader.end_of_dataloader, loader.remainder = False, -1
    gradients._add_dataloader(loader)
    try:
        for batch in batches:
            loader.end_of_dataloader, loader.remainder = batches.is_done, batches.last_samples()
            yield send_to_device(batch, device)
    finally:
        gradients._remove_dataloader(loader)
