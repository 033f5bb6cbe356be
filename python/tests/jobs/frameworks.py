"""Run by torchrun on 2 ranks. Each writes what it saw to OUT/RANK.json."""

import json
import sys
from pathlib import Path

import accelerate
import lightning
import torch
from support import indexed, listed

from phdfs.torch import DataLoader

out, path = Path(sys.argv[1]), json.loads(sys.argv[2])
seen = {}


class Model(lightning.LightningModule):
    def __init__(self, save_at=()):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.save_at, self.trained, self.validated = save_at, [], []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def train_dataloader(self):
        return DataLoader(indexed(path), 10, True, num_workers=1)

    def training_step(self, batch, _):
        self.trained.append(batch.tolist())
        return self.weight * 1

    def on_train_batch_end(self, *_):
        if self.global_step in self.save_at:
            self.trainer.save_checkpoint(out / f"{self.global_step}.ckpt")

    def validation_step(self, batch, _):
        self.validated.append(batch.tolist())

    def predict_step(self, batch, _):
        return batch


def trainer():
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)


model = Model(save_at=(3, 5, 7))
trainer().fit(model, val_dataloaders=None)
trainer().validate(model, DataLoader(indexed(path), 10))
seen["lightning"], seen["validated"] = model.trained, model.validated
seen["predicted"] = listed(trainer().predict(model, DataLoader(indexed(path), 10)))
for step in model.save_at:
    resumed = Model()
    trainer().fit(resumed, ckpt_path=out / f"{step}.ckpt")
    seen[f"lightning from {step}"] = resumed.trained

accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
loader = accelerator.prepare(DataLoader(indexed(path), 10, True, num_workers=1))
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

odd = accelerator.prepare(DataLoader(torch.utils.data.Subset(indexed(path), range(25)), 4))
seen["gathered"] = listed(map(accelerator.gather_for_metrics, odd))
dataset = indexed(path)
for name, sampler in [("own", range(100)), ("split", torch.utils.data.DistributedSampler(dataset))]:
    seen[name] = listed(accelerator.prepare(DataLoader(dataset, 10, sampler=sampler)))
try:
    list(accelerate.data_loader.prepare_data_loader(DataLoader(dataset, 10)))
except RuntimeError as error:
    seen["wrapped"] = str(error)
(out / f"{accelerator.process_index}.json").write_text(json.dumps(seen))
accelerator.end_training()
