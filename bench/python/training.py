"""One turn of the `training` suite: an epoch of the Fashion-MNIST example, and of a wider model.

The example's own `train` runs on two ranks, and only the dataset's source differs. An epoch is
timed whole, so that nothing is fetched before the clock starts. The weights show whether the right
bytes arrived in the right order, since they are the same from any source.
"""

import argparse
import io
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import hdfs
import torch
import torch.distributed as dist
import torchvision
from PIL import Image

sys.path.append(str(Path(__file__).parents[2] / "python/examples"))
import fashion_mnist as example

RANKS = 2
WARM_UP_FRAMES = 128
# Each model's width, and the frames in its epoch.
MODELS = {"example": (16, 6400), "wide": (256, 384)}


def images(source: str, tree: Path) -> Any:
    if not source.startswith("hdfs://"):
        return example.images(source, example.random_crop)

    def load(path: str) -> Image.Image:
        return Image.open(io.BytesIO(hdfs.read(source, path.removeprefix(f"{tree}/"))))

    # The names come from the local copy, which spares HDFS the listing.
    return torchvision.datasets.ImageFolder(tree, example.random_crop, loader=load)


def epoch(dataset: Any, frames: int, width: int) -> dict[str, Any]:
    # An image that comes twice is fetched twice, from any source.
    dataset = torch.utils.data.Subset(dataset, [at % len(dataset) for at in range(frames)])
    model = example.network(width)
    dist.barrier()
    began = time.perf_counter()
    report = example.train(model, dataset, epochs=1)
    return report | {"frames_per_second": len(dataset) / (time.perf_counter() - began)}


def run_rank(rank: int, turn: argparse.Namespace, meeting_place: str) -> None:
    dist.init_process_group("gloo", f"file://{meeting_place}/store", rank=rank, world_size=RANKS)
    dataset, reports = images(turn.source, turn.tree), {}
    for name, (width, frames) in MODELS.items():
        epoch(dataset, WARM_UP_FRAMES, width)
        reports[name] = epoch(dataset, frames, width)
    if rank == 0:
        print(json.dumps(reports), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="the images, in a local directory for each class")
    parser.add_argument("source", help="that directory, phdfs://DATASET or hdfs://HOST:PORT/DIR")
    arguments = parser.parse_args()
    # As under torchrun, which would take seconds to import torch again for each rank.
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        options = dict(args=(arguments, scratch), nprocs=RANKS, start_method="fork")
        torch.multiprocessing.start_processes(run_rank, **options)
