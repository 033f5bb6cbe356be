"""Runs each scenario as a job of its own. What each rank saw goes to OUT/seen.json."""

import itertools
import json
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
from launch import launch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.strategies import DDPStrategy
from support import indexed, listed
from torch.utils.data import DistributedSampler, Subset, WeightedRandomSampler

from phdfs.torch import DataLoader

out, path = Path(sys.argv[1]), json.loads(sys.argv[2])


class Model(lightning.LightningModule):
    def __init__(self, name="", save_at=(), estimates=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.name, self.save_at, self.estimates = name, save_at, estimates
        self.trained, self.validated = [], []

    def configure_optimizers(self):
        self.estimate = self.estimates and self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters())

    def train_dataloader(self):
        return DataLoader(indexed(path), 10, True)

    def training_step(self, batch, _):
        # Of several loaders, the last.
        self.trained.append((batch[-1] if isinstance(batch, list) else batch).tolist())
        return self.weight * 1

    def on_train_batch_end(self, *_):
        if self.global_step in self.save_at:
            self.trainer.save_checkpoint(out / f"{self.name}{self.global_step}.ckpt")

    def validation_step(self, batch, _):
        self.validated.append(batch.tolist())
        self.log("mean", batch.double().mean(), batch_size=len(batch), sync_dist=True)

    def predict_step(self, batch, _):
        return batch


def trainer(**options):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    usual = dict(accelerator="cpu", devices=2, max_epochs=2, limit_val_batches=0)
    return lightning.Trainer(**usual | dict.fromkeys(quiet, False) | options)


def fitted(loader=None, checkpoint=None, model=None, **options):
    model = model or Model()
    trainer(**options).fit(model, loader, ckpt_path=checkpoint and out / checkpoint)
    return model.trained


class Given(Model):
    train_dataloader = lightning.LightningModule.train_dataloader


class OneReplica(DDPStrategy):
    """Says what a strategy does whose two ranks share one model."""

    distributed_sampler_kwargs = property(lambda _: {"num_replicas": 1, "rank": 0})


def odd():
    return Subset(indexed(path), range(25))


def under_lightning(rank, seen):
    early = DataLoader(indexed(path), 10, True, seed=4)
    seen["before the group"] = len(early), len(next(iter(early)))
    seen["after a look"] = fitted(early, model=Given())

    seen["lightning"] = fitted(model=Model(save_at=(3, 5, 7)))
    for step in (3, 5, 7):
        seen[f"lightning from {step}"] = fitted(checkpoint=f"{step}.ckpt")
        model = Model(estimates=True)
        seen[f"estimating from {step}"] = fitted(checkpoint=f"{step}.ckpt", model=model)
    seen["estimate"] = model.estimate
    first = trainer(max_epochs=1)
    first.fit(model := Model())
    first.save_checkpoint(out / "epoch.ckpt")
    seen["by epochs"] = model.trained + fitted(checkpoint="epoch.ckpt")
    seen["by epochs, seed"] = first.train_dataloader.seed

    def weighted():
        return DataLoader(indexed(path), 10, sampler=WeightedRandomSampler([1] * 100, 100, False))

    seen["weighted"] = fitted(weighted(), model=Given("weighted", (7,)))
    seen["weighted from 7"] = fitted(weighted(), "weighted7.ckpt", Given())

    def long_and_short():
        return [DataLoader(range(count), 10, True, seed=4) for count in (100, 40)]

    seen["cycled"] = fitted(long_and_short(), model=Given("cycled", (3, 4, 5, 8)))
    for step in (3, 4, 5, 8):
        seen[f"cycled from {step}"] = fitted(long_and_short(), f"cycled{step}.ckpt", Given())
    seen["limited"] = fitted(limit_train_batches=2)
    for name, kind in [("ours", DataLoader), ("torch's", torch.utils.data.DataLoader)]:
        seen[f"unshuffled, {name}"] = fitted(kind(indexed(path), 10), model=Given())
    seen["lightning peers"] = fitted(strategy=OneReplica())

    for size in (1, 4):
        model, loader = Model(), DataLoader(odd(), size)
        (metrics,) = trainer(limit_val_batches=None).validate(model, loader, verbose=False)
        seen[f"validated by {size}"], seen[f"mean by {size}"] = model.validated, metrics["mean"]
    seen["predicted"] = listed(trainer().predict(model, DataLoader(odd(), 4, drop_last=True)))
    trainer(devices=1, limit_val_batches=None, plugins=[LightningEnvironment()]).validate(
        model := Model(), DataLoader(odd(), 25), verbose=False
    )
    seen["on one device"] = model.validated


def under_fabric(rank, seen):
    fabric = lightning.Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    loader = fabric.setup_dataloaders(DataLoader(indexed(path), 10, True, seed=4))
    if rank == 0:
        next(iter(loader))
    seen["fabric"] = listed(loader) + listed(loader)

    def sampled():
        dataset = indexed(path)
        return DataLoader(dataset, 10, sampler=DistributedSampler(dataset))

    stopped, resumed = sampled(), sampled()
    loader, seen["fabric's sampler"] = fabric.setup_dataloaders(stopped), []
    for _ in range(3):
        for batch in loader:
            seen["fabric's sampler"].append(batch.tolist())
            if len(seen["fabric's sampler"]) == 7:
                resumed.load_state_dict(stopped.state_dict())
    loader = fabric.setup_dataloaders(resumed)
    seen["fabric's sampler from 7"] = listed(loader) + listed(loader)


def under_fabric_with_tensor_parallelism(rank, seen):
    strategy = ModelParallelStrategy(lambda model, _: model, 1, 2)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    loader = fabric.setup_dataloaders(DataLoader(indexed(path), 10, True))
    seen["fabric peers"] = listed(loader) + listed(loader)


def under_accelerate(rank, seen):
    early = DataLoader(indexed(path), 10, True, seed=4, num_workers=1)
    lengths = [len(early)]
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    lengths.append(len(early))
    if rank == 0:
        next(iter(early))
    loader = accelerator.prepare(early)
    seen["lengths"] = [*lengths, len(loader)]
    seen["accelerate"], seen["synced"] = [], []
    for _ in range(2):
        for batch in loader:
            seen["accelerate"].append(batch.tolist())
            with accelerator.accumulate():
                seen["synced"].append(accelerator.sync_gradients)
            if len(seen["accelerate"]) == 7:
                accelerator.save_state(out / "accelerate")
    accelerator.wait_for_everyone()
    accelerator.load_state(out / "accelerate")
    seen["accelerate from 7"] = listed(loader)

    seen["unprepared"] = listed(DataLoader(odd(), 25))
    loader = accelerator.prepare(DataLoader(odd(), 4))
    seen["gathered"] = listed(map(accelerator.gather_for_metrics, loader))
    seen["total batch size"] = loader.total_batch_size
    for name, left, batches in [("look", loader, 1), ("short", loader, 2), ("broken", early, 2)]:
        list(itertools.islice(left, batches))
        accelerator.save_state(out / name)
        accelerator.wait_for_everyone()
        accelerator.load_state(out / name)
        seen[f"after {name}"] = listed(map(accelerator.gather_for_metrics, left))
    accelerator.even_batches = False
    seen["uneven"] = listed(accelerator.prepare(DataLoader(range(23), 4)))
    accelerator.even_batches = True

    dataset = indexed(path)
    for name, sampler in [("own", range(100)), ("split", DistributedSampler(dataset))]:
        seen[name] = listed(accelerator.prepare(DataLoader(dataset, 10, sampler=sampler)))
    seen["wrapped"] = listed(
        accelerate.data_loader.prepare_data_loader(DataLoader(dataset, 10, True))
    )

    accelerator.dataloader_config.split_batches = True
    for name, kind in [("ours", DataLoader), ("torch's", torch.utils.data.DataLoader)]:
        seen[f"halved, {name}"] = listed(accelerator.prepare(kind(dataset, 20)))
    accelerator.dataloader_config.split_batches = False
    accelerator.state.device_mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    loader = accelerator.prepare(DataLoader(dataset, 10, True))
    seen["accelerate peers"] = listed(loader) + listed(loader)


def on_rank(rank, _, scenario):
    torch.manual_seed(100 + rank)
    scenario(rank, seen := {})
    (out / f"{scenario.__name__}.{rank}").write_text(json.dumps(seen))
    dist.barrier()


results = {}
for one in (under_lightning, under_fabric, under_fabric_with_tensor_parallelism, under_accelerate):
    assert launch(on_rank, 2, one) == [0, 0], one.__name__
    ranks = [json.loads((out / f"{one.__name__}.{rank}").read_text()) for rank in range(2)]
    results |= {name: [own[name] for own in ranks] for name in ranks[0]}
(out / "seen.json").write_text(json.dumps(results))
