"""Trains a small CNN on Fashion-MNIST under DDP, from a cluster or from a local directory.

    torchrun --nproc-per-node 2 fashion_mnist.py phdfs://fashion --checkpoint run.pt

Killed and started again, it goes on from its checkpoint and ends with the same weights.
"""

import argparse
import hashlib
import json
import random
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn

import phdfs.torch

SAVE_EVERY_STEPS = 100

Report = dict[str, Any]


def to_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(numpy.array(image, dtype="float32")[None] / 255)


def random_crop(image: Image.Image) -> torch.Tensor:
    left, top = random.randint(-1, 1), random.randint(-1, 1)
    return to_tensor(image.crop((left, top, left + image.width, top + image.height)))


def images(root: str, transform: Any) -> Any:
    if root.startswith("phdfs://"):
        return phdfs.torch.ImageFolder(root, transform, loader=Image.open)
    import torchvision

    return torchvision.datasets.ImageFolder(root, transform, loader=Image.open)


def network(width: int = 16) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    torch.manual_seed(0)
    body = [*block(1, width), *block(width, 2 * width), nn.Flatten()]
    head = [nn.Linear(2 * width * 7 * 7, 96), nn.ReLU(), nn.Dropout(0.2), nn.Linear(96, 10)]
    return nn.Sequential(*body, *head).to(memory_format=torch.channels_last)


def accuracy(model: nn.Module, root: str) -> float:
    loader = phdfs.torch.DataLoader(images(f"{root}/test", to_tensor), 250, tail="exact")
    # Each rank has batch statistics of its own, and the checkpoint those of rank 0.
    for buffer in model.eval().buffers():
        dist.broadcast(buffer, 0)
    with torch.no_grad():
        right = sum((model(inputs).argmax(1) == labels).sum() for inputs, labels in loader)
    dist.all_reduce(right)
    return int(right) / len(loader.dataset)


def train(model: nn.Module, dataset: Any, epochs: int, checkpoint: Path | None = None) -> Report:
    rank, world = dist.get_rank(), dist.get_world_size()
    loader = phdfs.torch.DataLoader(dataset, 64, shuffle=True, num_workers=2, seed=0)
    optimizer = torch.optim.Adam(model.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, epochs * len(loader))
    parts: dict[str, Any] = dict(model=model, optimizer=optimizer, rates=rates, loader=loader)
    if checkpoint and checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
    first_step = rates.last_epoch
    parallel = nn.parallel.DistributedDataParallel(model)

    while loader.epoch < epochs:
        for inputs, labels in loader:
            # For dropout. The loader seeds the crops.
            torch.manual_seed(rates.last_epoch * world + rank)
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(inputs), labels).backward()
            optimizer.step()
            rates.step()
            if checkpoint and rank == 0 and rates.last_epoch % SAVE_EVERY_STEPS == 0:
                draft = checkpoint.with_suffix(".draft")
                torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
                draft.replace(checkpoint)

    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    return {
        "first_step": first_step,
        "weights": hashlib.sha256(weights).hexdigest()[:16],
        "wait_share": round(loader.wait_share, 4),
        "storage_share": round(loader.storage_share, 4),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="phdfs://DATASET or a local directory, with train and test")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    model, dataset = network(), images(f"{arguments.root}/train", random_crop)
    report = train(model, dataset, arguments.epochs, arguments.checkpoint)
    report["accuracy"] = accuracy(model, arguments.root)
    if dist.get_rank() == 0:
        print(json.dumps(report))
    dist.destroy_process_group()
