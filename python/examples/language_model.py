"""Trains a small language model on a mix of the three sources that language_model_data.py stores.

    torchrun --nproc-per-node 2 language_model.py /text --checkpoint run.pt

Half way through, the weights of the sources change. Killed and started again, on any number of
ranks, it goes on from its checkpoint with the samples that it would have had.
"""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import phdfs.torch

CONTEXT, WIDTH, GLOBAL_BATCH = 64, 96, 32
FIRST_WEIGHTS = {"code": 6, "manual": 3, "licences": 1}
LATER_WEIGHTS = {"code": 1, "manual": 6, "licences": 1}


def from_row(row: dict[str, Any]) -> dict[str, Any]:
    text = row["text"].encode()
    start = random.randrange(len(text) - CONTEXT)
    return {"tokens": torch.tensor(list(text[start : start + CONTEXT + 1]))}


def from_window(window: dict[str, Any]) -> dict[str, Any]:
    return {"tokens": torch.from_numpy(window["data"]).long()}


def sources(dataset: str) -> phdfs.Mix:
    code = phdfs.Windows(f"{dataset}/code", CONTEXT + 1, "uint8", CONTEXT, transform=from_window)
    rows = {
        name: phdfs.Rows(f"{dataset}/{name}", ["text"], transform=from_row)
        for name in ("manual", "licences")
    }
    return phdfs.Mix({"code": code, **rows}, FIRST_WEIGHTS)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        states = self.layers(self.tokens(tokens) + self.places.weight, mask, is_causal=True)
        return self.head(states).transpose(1, 2)


def train(
    dataset: str,
    steps: int,
    checkpoint: Path,
    save_every: int,
    report: Callable[[int, float, dict[str, Any]], None],
) -> None:
    torch.manual_seed(0)
    mix, model, step = sources(dataset), Model(), 0
    batch_size = GLOBAL_BATCH // dist.get_world_size()
    loader = phdfs.torch.DataLoader(mix, batch_size, steps=steps, seed=0, num_workers=1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    parts: dict[str, Any] = dict(model=model, optimizer=optimizer, loader=loader)
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]
    parallel = nn.parallel.DistributedDataParallel(model)

    for batch in loader if loader.epoch == 0 else []:
        tokens = batch["tokens"]
        loss = nn.functional.cross_entropy(parallel(tokens[:, :-1]), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step == steps // 2:
            mix.weights = LATER_WEIGHTS
        if step % save_every == 0 and dist.get_rank() == 0:
            draft = checkpoint.with_suffix(".draft")
            torch.save({"step": step} | {n: part.state_dict() for n, part in parts.items()}, draft)
            draft.replace(checkpoint)
        report(step, loss.item(), batch)


def show(step: int, loss: float, batch: dict[str, Any]) -> None:
    if step % 20 == 0 and dist.get_rank() == 0:
        counts = {name: batch["source"].count(name) for name in FIRST_WEIGHTS}
        print(json.dumps({"step": step, "loss": round(loss, 3), **counts}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--checkpoint", type=Path, default=Path("run.pt"))
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.dataset, arguments.steps, arguments.checkpoint, 50, show)
    dist.destroy_process_group()
