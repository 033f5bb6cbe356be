"""Which rank this is, and whether the others read the same data."""

import os
from collections import Counter
from collections.abc import Callable

import torch.distributed as dist

from .._source import whole

# The loaders that this process has made, by description.
_made: Counter[str] = Counter()


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    # How often this process has loaded a state or set speeds. It is not kept for each loader, since
    # loading a state moves a dataset that others may share.
    changes = 0

    def __init__(self, rank: int | None, world_size: int | None, description: str) -> None:
        if world_size == 1 and rank is None:
            rank = 0
        if (rank is None) != (world_size is None):
            raise ValueError("give both `rank` and `world_size`, or neither")
        self._given = (
            None if rank is None else (whole("rank", rank), whole("world_size", world_size))
        )
        if self._given and not 0 <= self._given[0] < self._given[1]:
            raise ValueError(f"invalid rank {rank}: the world size is {world_size}")
        self._seen: tuple[int, int] | None = None
        self._agreed: set[str] = set()
        # Ranks make their loaders in the same order, so this names the same one on each.
        description = f"{description}/{world_size}"
        _made[description] += 1
        self._name = f"{description}/{_made[description]}"

    def get(self, *, required: bool = True) -> tuple[int, int]:
        """The rank and world size. Having no group is never remembered, since one may follow."""
        if has_group():
            self._seen = dist.get_rank(), dist.get_world_size()
        if known := self._given or self._seen:
            return known
        if required and int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise RuntimeError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} and there is no process group, so every "
                "rank would read all the data. Call torch.distributed.init_process_group before "
                "using the loader, or give it `rank` and `world_size`."
            )
        return 0, 1

    def agree(self, occasion: str, describe: Callable[[], str]) -> None:
        """Raises if another rank first came to `occasion` with a description that ends otherwise.

        The first to come leaves its own in the group's store. Nobody waits, so a rank that uses
        the loader alone does not hang, as it would in a collective.
        """
        if occasion in self._agreed or not has_group() or self.get()[1] == 1:
            return
        store = dist.distributed_c10d._get_default_store()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        own = f"rank {dist.get_rank()}\n{describe()}"
        first = store.compare_set(f"phdfs/{attempt}/{self._name}/{occasion}", "", own).decode()
        if first.splitlines()[-1] != own.splitlines()[-1]:
            raise RuntimeError(
                "The ranks' loaders differ in their data, seed or settings. If the dataset is "
                "being written, open a snapshot or give all ranks one `version`. If you split it "
                "at random, seed the split. Load a state on all ranks. A loader for one rank alone "
                "takes `world_size=1`.\n"
                f"{first}\n{own}"
            )
        self._agreed.add(occasion)
