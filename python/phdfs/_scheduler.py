"""Drawing samples by size, for those who build their own steps."""

from collections.abc import Iterable, Sequence, Sized
from numbers import Integral

from . import _native
from ._samples import View
from ._source import Source

Sizes = Source | View | Iterable[float]

MAX_RANKS = 1 << 20
# A scheduler holds every sample's size in memory.
MAX_SAMPLES = 1 << 30


class Scheduler:
    """Hands out each sample once an epoch. The same calls give the same samples in any process."""

    def __init__(self, sizes: Sizes, groups: Sequence[int], seed: int, partition: bool) -> None:
        if len(groups) > MAX_RANKS:
            raise ValueError(f"invalid groups: a job can have at most {MAX_RANKS} ranks")
        if isinstance(sizes, Sized) and len(sizes) > MAX_SAMPLES:
            raise ValueError(f"invalid sizes: a scheduler holds at most {MAX_SAMPLES} samples")
        listed = list(sizes.sizes if isinstance(sizes, Source | View) else sizes)
        self._are_whole = all(issubclass(kind, Integral) for kind in set(map(type, listed)))
        self._staged = staged = sizes.staged_partition if isinstance(sizes, Source) else None
        if staged and not (partition and list(groups) == staged.rank_nodes):
            raise ValueError(
                f"{sizes!r} is one node's partition: it needs a PartitionedDataset with "
                f"groups={staged.rank_nodes}"
            )
        # A staged partition is this node's share already.
        self._samples = _native.Scheduler(listed, groups, seed, partition and not staged)

    def _checked(self, rank: int) -> int:
        if self._staged and self._staged.rank_nodes[rank : rank + 1] != [self._staged.node]:
            raise ValueError(f"invalid rank {rank}: it is not on node {self._staged.node}")
        return rank

    def _typed(self, drawn: tuple[int, float] | None) -> tuple[int, float] | None:
        return (drawn[0], int(drawn[1])) if drawn and self._are_whole else drawn

    def getitem(self, rank: int, size: float) -> tuple[int, float] | None:
        """Removes the remaining sample nearest to `size`, and gives its index and size.

        At equal distance the larger wins. Equal sizes come in seeded order.
        """
        return self._typed(self._samples.getitem(self._checked(rank), size))

    def rand(self, rank: int) -> tuple[int, float] | None:
        """Removes a uniformly random sample, and gives its index and size."""
        return self._typed(self._samples.rand(self._checked(rank)))

    def share(self, rank: int) -> range:
        """The indices that `rank` draws from."""
        return range(*self._samples.share(self._checked(rank)))

    def remaining(self, rank: int) -> int:
        """How many samples `rank` can still draw."""
        return self._samples.remaining(self._checked(rank))

    def on_epoch_end(self, epoch: int) -> None:
        """Restores all samples, and reseeds for the epoch after `epoch`."""
        self._samples.on_epoch_end(epoch)

    def on_train_end(self) -> None:
        """Frees all samples for good."""
        self._samples.on_train_end()


class ShardedDataset(Scheduler):
    """Every node has all the data, so all ranks draw from one pool and the rank is ignored."""

    def __init__(self, sizes: Sizes, groups: Sequence[int] = (), seed: int = 0) -> None:
        super().__init__(sizes, groups, seed, partition=False)


class PartitionedDataset(Scheduler):
    """`groups[rank]` is the rank's node. Each node holds a share in proportion to its ranks."""

    def __init__(self, sizes: Sizes, groups: Sequence[int], seed: int = 0) -> None:
        super().__init__(sizes, groups, seed, partition=True)


def scheduler(
    sizes: Sizes, groups: Sequence[int] = (), seed: int = 0, partition: bool = False
) -> ShardedDataset | PartitionedDataset:
    """Makes either kind. For `sizes`, a dataset stands for the bytes in each of its samples."""
    return (PartitionedDataset if partition else ShardedDataset)(sizes, groups, seed)
