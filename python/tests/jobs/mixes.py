"""Trains on a mix whose weights change: whole on 2 ranks, killed on 2, and resumed on 1.

    python mixes.py OUT '{"dataset": "/text", "steps": 16, "save_every": 5, "kill_after": 12}'

It does so with the example's own loop, and under `Trainer`. The samples of each step and the mean
loss go to OUT/seen.json.
"""

import json
import os
import signal
import sys
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from launch import launch
from transformers import Trainer, TrainerCallback, TrainingArguments

import phdfs.torch

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import language_model as example


def with_example(settings, folder, report):
    if "MASTER_ADDR" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    steps, save_every = settings["steps"], settings["save_every"]
    example.train(settings["dataset"], steps, folder / "run.pt", save_every, report)


def with_trainer(settings, folder, report):
    world, steps = int(os.environ.get("WORLD_SIZE", 1)), settings["steps"]
    first = example.sources(settings["dataset"])
    # Several epochs, so that the checkpoint lies in a later one.
    mix = phdfs.Mix(first.sources, first.weights, samples=4 * example.GLOBAL_BATCH)

    class Model(example.Model):
        def forward(self, tokens):
            logits = super().forward(tokens[:, :-1])
            loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:])
            report(trainer.state.global_step + 1, loss.item(), {"tokens": tokens})
            return {"loss": loss}

    class Change(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            # The second is at a checkpoint's own step.
            if state.global_step in (3, 2 * settings["save_every"]):
                mix.weights = example.LATER_WEIGHTS | {"code": state.global_step}

    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo" if world > 1 else None,
        max_steps=steps,
        per_device_train_batch_size=example.GLOBAL_BATCH // 2,
        gradient_accumulation_steps=2 // world,
        save_steps=settings["save_every"],
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    torch.manual_seed(0)
    trainer = phdfs.torch.attach(Trainer(Model(), arguments, train_dataset=mix))
    trainer.add_callback(Change)
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))


def on_rank(rank, world, script, settings, folder, phase):
    def report(step, loss, batch):
        if phase == "killed" and step > settings["kill_after"]:
            dist.barrier()
            os.killpg(0, signal.SIGKILL)
        samples = [zlib.crc32(tokens.numpy().tobytes()) for tokens in batch["tokens"]]
        with open(folder / f"{phase}.{rank}", "a") as file:
            print(json.dumps([step, loss, samples, batch.get("source", [])]), file=file)

    script(settings, folder, report)


def train(folder, script, settings, world, phase):
    folder.mkdir(exist_ok=True)
    codes = launch(on_rank, world, script, settings, folder, phase)
    assert -signal.SIGKILL in codes if phase == "killed" else not any(codes), (phase, codes)
    steps = {}
    for file in folder.glob(f"{phase}.*"):
        for step, loss, samples, sources in map(json.loads, file.read_text().splitlines()):
            own = steps.setdefault(step, {"step": step, "loss": 0, "samples": [], "sources": []})
            own["loss"] += loss * len(samples) / example.GLOBAL_BATCH
            own["samples"] = sorted(own["samples"] + samples)
            own["sources"] = sorted(own["sources"] + sources)
    return [steps[step] for step in sorted(steps)]


if __name__ == "__main__":
    out, settings, seen = Path(sys.argv[1]), json.loads(sys.argv[2]), {}
    for name, script in {"example": with_example, "trainer": with_trainer}.items():
        seen[name] = {
            "whole": train(out / f"{name} whole", script, settings, 2, "whole"),
            "killed": train(out / name, script, settings, 2, "killed"),
            "resumed": train(out / name, script, settings, 1, "resumed"),
        }
    (out / "seen.json").write_text(json.dumps(seen))
