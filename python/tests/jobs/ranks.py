"""Run by torchrun. Each rank writes what it saw to OUT/RANK.json."""

import itertools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support import indexed, listed
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import RandomSampler, Subset, WeightedRandomSampler

from phdfs.torch import DataLoader, _ranks

out, paths = Path(sys.argv[1]), json.loads(sys.argv[2])
# Made before the group is, as scripts often do.
tiny = DataLoader(indexed(paths["eight"]), 1, "piles", num_workers=2)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
dataset, seen = indexed(paths["many"]), {}


def in_step(loader):
    """Hangs unless all ranks take the same number of steps."""
    batches = [dist.barrier() or batch.tolist() for batch in loader]
    assert len(batches) == len(loader)
    return batches


def error_of(loader, use=iter):
    """Rank 0 comes first, so the others are those who notice."""
    error = None
    for turn in (rank == 0, rank != 0):
        try:
            turn and use(loader)
        except RuntimeError as caught:
            error = str(caught)
        dist.barrier()
    return error


torch.manual_seed(100 + rank)
seen["seed"] = DataLoader(range(4), shuffle=True).seed
if rank == 0:
    next(iter(tiny))
seen["eight"] = in_step(tiny)
seen["pad"] = in_step(DataLoader(dataset, 4, True, num_workers=2))
seen["drop"] = in_step(DataLoader(dataset, 4, True, drop_last=True))
seen["exact"] = in_step(DataLoader(dataset, 4, tail="exact"))
seen["by 4"], seen["by 1"] = in_step(DataLoader(dataset, 4)), in_step(DataLoader(dataset))
seen["one sample"] = in_step(DataLoader(Subset(dataset, [0]), 4))

loader = DataLoader(dataset, 4, True)
seen["early seed"] = loader.seed
if rank == world - 1:
    next(iter(loader))
seen["early"] = [batch.tolist() for _ in range(3) for batch in itertools.islice(loader, 2)]

most, own = Subset(dataset, range(96)), range(rank, 96, world)
weighted = WeightedRandomSampler([1] * 96, 96, replacement=False)
for name, options in {
    "weighted": dict(batch_size=4, sampler=weighted, seed=2),
    "generated": dict(sampler=RandomSampler(most, generator=torch.Generator().manual_seed(1))),
    "listed": dict(batch_size=5, sampler=list(range(96))),
    "batched": dict(
        batch_sampler=[range(start, min(start + 20, 96)) for start in range(0, 96, 20)]
    ),
    "own list": dict(batch_size=4, sampler=list(own)),
    "own subset": dict(dataset=Subset(dataset, own), batch_size=4, sampler=RandomSampler(own)),
}.items():
    loader = DataLoader(**{"dataset": most} | options)
    if rank == 0:
        next(iter(loader))
    dist.barrier()
    seen[name] = in_step(loader)
stopped, loader = (DataLoader(most, 4, sampler=weighted, seed=2) for _ in range(2))
list(itertools.islice(stopped, 2))
loader.load_state_dict(stopped.state_dict())
seen["weighted from 2"] = listed(loader)

if world == 4:
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for name, group in [("mesh", mesh["dp"]), ("group", mesh.get_group("dp"))]:
        seen[name] = in_step(DataLoader(most, 4, True, group=group))
    # The ranks' own generators differ.
    peers = init_device_mesh("cpu", (1, 4), mesh_dim_names=("dp", "tp"))
    seen["weighted peers"] = in_step(DataLoader(most, 4, sampler=weighted, group=peers["dp"]))
    half = Subset(dataset, range(mesh["dp"].get_local_rank(), 96, 2))
    seen["own half"] = in_step(DataLoader(half, 4, sampler=RandomSampler(half), group=mesh["dp"]))

loader = DataLoader(dataset, 12 // world, True, num_workers=2, seed=3, tail="exact")
if world == 4:
    seen["head"] = listed(itertools.islice(loader, 3))
    seen["state"] = loader.state_dict()
    if rank == 0:
        torch.save(seen["state"], paths["state"])
else:
    loader.load_state_dict(torch.load(paths["state"], weights_only=True))
    loader.set_epoch(0)
    seen["rest"] = listed(loader)

# Neither is a disagreement.
balanced = DataLoader(dataset, 4, True, balance="nearest")
in_step(balanced)
balanced.speeds = range(1, world + 1)
in_step(balanced)
if rank == 0:
    list(DataLoader(dataset, 4, world_size=1))

version = paths["versions"][rank > 0]
seen["versions"] = error_of(DataLoader(indexed(paths["changed"], version=version)))
seen["seeds"] = error_of(DataLoader(dataset, 5, True, seed=rank))
seen["sampler's seeds"] = error_of(DataLoader(most, 5, sampler=weighted, seed=rank))
loader = DataLoader(dataset, 7, True)
if rank == 0:
    list(itertools.islice(loader, 2))
seen["epochs"] = error_of(loader, list)
if rank == 0:
    next(iter(DataLoader(dataset, 8, True)))
seen["extra loader"] = error_of(DataLoader(dataset, 8, True), list)
loader = DataLoader(dataset, 6, True)
if rank == 0:
    loader.load_state_dict(loader.state_dict() | {"epoch": 3})
seen["states"] = error_of(loader, list)
loader = DataLoader(most, 7, sampler=weighted)
if rank == 0:
    list(itertools.islice(loader, 2))
seen["sampler's epochs"] = error_of(loader, list)

_ranks.FIRST_RANK_WAIT_SECONDS = _ranks.ALL_RANKS_WAIT_SECONDS = 0.1
trained, seen["evaluations alone"] = DataLoader(dataset, 9, True), []
in_step(trained)
for loader, mode in [(DataLoader(dataset, 9), torch.enable_grad), (trained, torch.no_grad)]:
    try:
        with mode():
            rank == 0 and list(loader)
    except TimeoutError as error:
        seen["evaluations alone"].append(str(error))
dist.barrier()
(out / f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
