"""Trains a linear model on an image folder under each framework, in the way that its manual shows.

    python training.py OUT '{"root": "/fashion/train", "batch_size": 1000, "save_at": 40}'

Each framework trains on 2 ranks three times: whole, killed with SIGKILL in mid-epoch, and resumed
from the checkpoint of step `save_at`. With `"compare": true` it also trains on 1 rank, and with
torch's own loader. What each rank saw at each step goes to OUT/seen.json.
"""

import json
import os
import random
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import accelerate
import lightning
import numpy
import torch
import torch.distributed as dist
from launch import launch
from PIL import Image
from transformers import Trainer, TrainingArguments

import phdfs.torch

EPOCHS = 3
STEPS_FROM_SAVE_TO_KILL = 2


class Images(phdfs.torch.ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        shift = random.randint(-1000, 1000)
        pixels = numpy.asarray(image, dtype="float32").ravel() / 255 + shift / 1e5
        return {"pixels": pixels, "labels": label, "index": index, "shift": shift}


@dataclass
class Run:
    settings: dict
    is_ours: bool
    # Where the checkpoint lies, and where the ranks write what they see.
    folder: Path
    phase: str
    rank: int = 0
    world: int = 1

    @property
    def is_resumed(self):
        return self.phase == "resumed"

    def loader(self, **options):
        kind = phdfs.torch.DataLoader if self.is_ours else torch.utils.data.DataLoader
        images = Images(self.settings["root"], loader=Image.open)
        if options.pop("is_plain", False) and self.world > 1 and not self.is_ours:
            options["sampler"] = torch.utils.data.DistributedSampler(images)
        else:
            options["shuffle"] = True
        workers = self.settings.get("workers", 0)
        return kind(images, self.settings["batch_size"], num_workers=workers, **options)

    def model(self):
        pixels = Images(self.settings["root"], loader=Image.open)[0]["pixels"]
        return torch.nn.Linear(len(pixels), 10)

    def step(self, step, model, batch, optimizer):
        """Records a step, counted from 0, and gives its loss. The job may be killed instead."""
        if self.phase == "killed" and step == self.settings["save_at"] + STEPS_FROM_SAVE_TO_KILL:
            dist.barrier()
            os.killpg(0, signal.SIGKILL)
        loss = torch.nn.functional.cross_entropy(model(batch["pixels"]), batch["labels"])
        seen = {name: batch[name].tolist() for name in ("index", "shift")}
        seen |= {"step": step, "rate": optimizer.param_groups[0]["lr"], "loss": loss.item()}
        with open(self.folder / f"{self.phase}.{self.rank}", "a") as file:
            print(json.dumps(seen), file=file)
        return loss

    def is_time_to_save(self, steps):
        return self.phase == "killed" and steps == self.settings["save_at"]


def optimize(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=steps)


def under_torch(run):
    if run.world > 1:
        dist.init_process_group("gloo")
    loader, model = run.loader(is_plain=True), run.model()
    optimizer, rates = optimize(model, EPOCHS * len(loader))
    parts = dict(model=model, optimizer=optimizer, rates=rates, loader=loader)
    if run.is_resumed:
        for name, state in torch.load(run.folder / "saved").items():
            parts[name].load_state_dict(state)
    parallel = torch.nn.parallel.DistributedDataParallel(model) if run.world > 1 else model
    for epoch in range(rates.last_epoch // len(loader), EPOCHS):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            run.step(rates.last_epoch, parallel, batch, optimizer).backward()
            optimizer.step(), optimizer.zero_grad(), rates.step()
            if run.is_time_to_save(rates.last_epoch) and run.rank == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save(states, run.folder / "saved")


def under_lightning(run):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = run.model()

        def configure_optimizers(self):
            optimizer, rates = optimize(self, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": rates, "interval": "step"}]

        def training_step(self, batch, _):
            return run.step(self.global_step, self.model, batch, self.optimizers())

        def on_train_batch_end(self, *_):
            if run.is_time_to_save(self.global_step):
                self.trainer.save_checkpoint(run.folder / "saved")

    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = lightning.Trainer(
        accelerator="cpu", devices=run.world, max_epochs=EPOCHS, **dict.fromkeys(quiet, False)
    )
    trainer.fit(Module(), run.loader(), ckpt_path=run.folder / "saved" if run.is_resumed else None)


def under_fabric(run):
    fabric = lightning.Fabric(accelerator="cpu", devices=run.world)
    fabric.launch()
    loader, model = fabric.setup_dataloaders(run.loader()), run.model()
    optimizer, rates = optimize(model, EPOCHS * len(loader))
    model, optimizer = fabric.setup(model, optimizer)
    parts = dict(model=model, optimizer=optimizer, rates=rates, loader=loader)
    if run.is_resumed:
        fabric.load(run.folder / "saved", parts)
    for _ in range(rates.last_epoch // len(loader), EPOCHS):
        for batch in loader:
            fabric.backward(run.step(rates.last_epoch, model, batch, optimizer))
            optimizer.step(), optimizer.zero_grad(), rates.step()
            if run.is_time_to_save(rates.last_epoch):
                fabric.save(run.folder / "saved", parts)


def under_accelerate(run, skips=False):
    accelerator = accelerate.Accelerator(cpu=True)
    loader, model = run.loader(), run.model()
    optimizer, rates = optimize(model, EPOCHS * len(loader))
    model, optimizer, loader, rates = accelerator.prepare(model, optimizer, loader, rates)
    step = 0
    if run.is_resumed:
        accelerator.load_state(run.folder / "saved")
        step = run.settings["save_at"]
    for _ in range(step // len(loader), EPOCHS):
        taken = step % len(loader)
        for batch in accelerator.skip_first_batches(loader, taken) if skips and taken else loader:
            accelerator.backward(run.step(step, model, batch, optimizer))
            optimizer.step(), optimizer.zero_grad(), rates.step()
            step += 1
            if run.is_time_to_save(step):
                accelerator.save_state(run.folder / "saved")


def under_trainer(run, prepares=True):
    class OwnTrainer(Trainer):
        def get_train_dataloader(self):
            is_prepared = prepares or not run.is_ours
            return self.accelerator.prepare(loader) if is_prepared else loader

        def compute_loss(self, model, batch, **_):
            return run.step(self.state.global_step, model, batch, self.optimizer)

    # `Trainer` seeds torch only after this, and saves no loader's state.
    torch.seed()
    loader = run.loader()
    torch.manual_seed(1)
    arguments = TrainingArguments(
        run.folder,
        use_cpu=True,
        ddp_backend="gloo" if run.world > 1 else None,
        num_train_epochs=EPOCHS,
        optim="sgd",
        learning_rate=0.1,
        save_strategy="steps" if run.phase == "killed" else "no",
        save_steps=run.settings["save_at"],
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    OwnTrainer(run.model(), arguments).train(resume_from_checkpoint=run.is_resumed)


SCRIPTS = {
    "torch": under_torch,
    "lightning": under_lightning,
    "fabric": under_fabric,
    "accelerate": under_accelerate,
    "accelerate, skipping": lambda run: under_accelerate(run, skips=True),
    "trainer": under_trainer,
    "trainer, unprepared": lambda run: under_trainer(run, prepares=False),
}


def on_rank(rank, world, script, run):
    run.rank, run.world = rank, world
    # As in many scripts, each rank has a seed of its own.
    torch.manual_seed(100 + rank)
    SCRIPTS[script](run)


def train(out, settings, script, world, phase, is_ours=True):
    """For each rank, its steps."""
    folder = out / f"{script} {world} {is_ours}"
    folder.mkdir(exist_ok=True)
    codes = launch(on_rank, world, script, Run(settings, is_ours, folder, phase))
    # The second rank to die may first notice that the other has gone.
    assert -signal.SIGKILL in codes if phase == "killed" else not any(codes), (script, phase, codes)
    files = [folder / f"{phase}.{rank}" for rank in range(world)]
    return [list(map(json.loads, file.read_text().splitlines())) for file in files]


if __name__ == "__main__":
    out, settings, seen = Path(sys.argv[1]), json.loads(sys.argv[2]), {}
    for script in settings.get("scripts", SCRIPTS):
        own = seen[script] = {}
        for phase in ("whole", "killed", "resumed"):
            own[phase] = train(out, settings, script, 2, phase)
        if settings.get("compare") and "," not in script:
            own["torch's on 2"] = train(out, settings, script, 2, "whole", is_ours=False)
            own["torch's on 1"] = train(out, settings, script, 1, "whole", is_ours=False)
            own["ours on 1"] = train(out, settings, script, 1, "whole")
    (out / "seen.json").write_text(json.dumps(seen))
