"""Which rank this is, and what the ranks have to agree on.

Ranks talk through the process group's store and never through a collective, so that one of them
can look at a batch alone without hanging the job.
"""

import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._checks import whole
from .._scheduler import MAX_RANKS

# After this, a rank that has not heard from rank 0 offers its own seed to the others.
FIRST_RANK_WAIT_SECONDS = 10
ALL_RANKS_WAIT_SECONDS = 300
POLL_SECONDS = 0.01
# These start the process group themselves, often after the script has made its loaders.
FRAMEWORKS = "accelerate", "lightning", "lightning_fabric", "pytorch_lightning"

# The loaders that this process has made, and those that it has trained on, by description.
_made: Counter[str] = Counter()
_run: Counter[str] = Counter()
# The store's keys under which this process has said that it reads its share of a loader.
_joined: set[str] = set()


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def job_size() -> int:
    """The processes of the whole job, whether or not they all share out the data."""
    return dist.get_world_size() if has_group() else int(os.environ.get("WORLD_SIZE") or 1)


def awaits_framework() -> bool:
    """Whether a framework may yet start this launched process's group."""
    return "LOCAL_RANK" in os.environ and any(name in sys.modules for name in FRAMEWORKS)


def _place_in(group: Any) -> tuple[int, int]:
    if hasattr(group, "mesh_dim_names"):
        if group.ndim != 1:
            raise ValueError('`group` needs one dimension of a device mesh, such as mesh["dp"]')
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError("`group` must be a process group that this rank belongs to, or a mesh")
    return dist.get_rank(group), dist.get_world_size(group)


class Ranks:
    # How often this process has loaded a state or set speeds. It is not kept for each loader, since
    # loading a state moves a dataset that others may share.
    changes = 0

    def __init__(
        self, rank: int | None, world_size: int | None, group: Any, description: str
    ) -> None:
        self._is_alone = world_size == 1
        if group is not None and (rank, world_size) != (None, None):
            raise ValueError("give either `group`, or `rank` and `world_size`")
        if world_size == 1 and rank is None:
            rank = 0
        if (rank is None) != (world_size is None):
            raise ValueError("give both `rank` and `world_size`, or neither")
        self._given = None if group is None else _place_in(group)
        if rank is not None:
            self._given = whole("rank", rank), whole("world_size", world_size)
        if self._given and not 0 <= self._given[0] < self._given[1]:
            raise ValueError(f"invalid rank {rank}: the world size is {world_size}")
        if self._given and self._given[1] > MAX_RANKS:
            raise ValueError(f"invalid world_size: a job can have at most {MAX_RANKS} ranks")
        self._followed: tuple[int, int] | None = None
        self._is_single_device = False
        # A node's partition is never whole, not even before a framework has prepared its loader.
        self.has_partition = False
        self._seen: tuple[int, int] | None = None
        self._agreed: set[str] = set()
        # Ranks make their loaders in the same order, so this names the same one on each.
        self._description = f"{description}/{world_size}"
        _made[self._description] += 1
        self.name = f"{self._description}/{_made[self._description]}"

    def follow(self, place: tuple[int, int] | None) -> None:
        """Takes a framework's data-parallel rank and size, or `None` if it uses one device."""
        self._followed, self._is_single_device = place or (0, 1), place is None

    def is_unprepared(self) -> bool:
        """Under Accelerate a loader is whole until `prepare`, and schedules are sized by that."""
        state = sys.modules.get("accelerate.state")
        return not (self._given or self._followed) and bool(state and state.is_initialized())

    def get(self, *, required: bool = True) -> tuple[int, int]:
        """The rank and world size. Having no group is never remembered, since one may follow."""
        if self.is_unprepared() and not self.has_partition:
            return 0, 1
        if has_group():
            self._seen = dist.get_rank(), dist.get_world_size()
        if known := self._given or self._followed or self._seen:
            return known
        if required and job_size() > 1:
            raise RuntimeError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} and there is no process group, so every "
                "rank would read all the data. Call torch.distributed.init_process_group before "
                "using the loader, or give it `rank` and `world_size`."
            )
        return 0, 1

    def can_talk(self) -> bool:
        """Whether other ranks have this loader too, and can be reached."""
        return not (self._is_alone or self._is_single_device) and has_group() and job_size() > 1

    def is_cut_off(self) -> bool:
        """Whether it shares out the data with ranks that cannot be reached."""
        return self.get(required=False)[1] > 1 and not self.can_talk()

    @staticmethod
    def _store() -> Any:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.distributed_c10d._get_default_store()
        return dist.PrefixStore(f"phdfs/{attempt}", store)  # type: ignore[attr-defined]

    def _wait_for(self, keys: list[str], seconds: float) -> bool:
        # The store's own `wait` logs a stack trace when it times out.
        store, deadline = self._store(), time.monotonic() + seconds
        while not (is_there := store.check(keys)) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return bool(is_there)

    def take_from_first(self, topic: str, own: str) -> str:
        """The same value on all ranks: rank 0's, unless another rank needs it long before."""
        key = f"{self.name}/{topic}"
        if dist.get_rank() > 0:
            self._wait_for([key], FIRST_RANK_WAIT_SECONDS)
        return str(self._store().compare_set(key, "", own).decode())

    def publish(self, topic: str, own: str) -> None:
        self._store().set(f"{self.name}/{topic}/{dist.get_rank()}", own)

    def collect(self, topic: str) -> list[bytes]:
        """What each rank has published."""
        keys = [f"{self.name}/{topic}/{rank}" for rank in range(job_size())]
        if not self._wait_for(keys, ALL_RANKS_WAIT_SECONDS):
            raise TimeoutError(
                f"Not all ranks have made this loader after {ALL_RANKS_WAIT_SECONDS} s, so its "
                f"{topic} cannot be compared. A loader for one rank alone takes `world_size=1`."
            )
        return list(self._store().multi_get(keys))

    def _readers_key(self, kind: str) -> str | None:
        """There is none if the caller has said how the data is shared out, or nobody shares it."""
        is_shared_out = not self._given and self.can_talk() and self.get()[1] > 1
        return f"{self._description}/{kind}" if is_shared_out else None

    def join(self, kind: str) -> None:
        """Tells the other ranks that this one takes part in this `kind` of pass."""
        if (key := self._readers_key(kind)) and key not in _joined:
            _joined.add(key)
            if self._store().add(key, 1) > 1:
                self._store().set(f"{key}/several", "1")

    def require_other_readers(self, kind: str) -> None:
        """Raises if no other rank joins. This one has then seen only its share of the samples."""
        key = self._readers_key(kind)
        if key is None or self._wait_for([f"{key}/several"], FIRST_RANK_WAIT_SECONDS):
            return
        remedy = "A loader for one rank alone takes `world_size=1`."
        warnings.warn(f"Waiting for another rank to read its share. {remedy}", stacklevel=5)
        if not self._wait_for([f"{key}/several"], ALL_RANKS_WAIT_SECONDS):
            raise TimeoutError(
                f"No other rank has used this loader after {ALL_RANKS_WAIT_SECONDS} s, so this "
                f"pass has only one of {self.get()[1]} shares of the samples. {remedy}"
            )

    def agree(self, occasion: str, describe: Callable[[], str]) -> None:
        """Raises if another rank first came to `occasion` with a description that ends otherwise.

        The first to come leaves its own in the store, and nobody waits.
        """
        if occasion not in self._agreed and self.can_talk() and self.get()[1] > 1:
            self._compare(f"{self.name}/{occasion}", describe())
            self._agreed.add(occasion)

    def agree_on_name(self) -> None:
        """Raises if ranks know this loader by different names, and so have drawn different seeds.

        That happens after one rank has made an extra loader like it, just to look at a batch.
        """
        if "name" not in self._agreed and self.can_talk() and self.get()[1] > 1:
            self._agreed.add("name")
            _run[self._description] += 1
            self._compare(f"{self._description}/run {_run[self._description]}", self.name)

    def _compare(self, key: str, description: str) -> None:
        own = f"rank {dist.get_rank()}\n{description}"
        first = self._store().compare_set(key, "", own).decode()
        if first.splitlines()[-1] != own.splitlines()[-1]:
            raise RuntimeError(
                "The ranks' loaders differ in their data, seed, epoch or settings. If the dataset "
                "is being written, open a snapshot or give all ranks one `version`. If you split "
                "it at random, seed the split. Load a state on all ranks. After one rank has taken "
                "several batches alone, call `set_epoch` on all. A loader for one rank alone takes "
                f"`world_size=1`.\n{first}\n{own}"
            )
