"""Hugging Face's `Trainer`, with phdfs's loader and its state in each checkpoint."""

from typing import Any

from transformers.trainer_callback import ExportableState, TrainerCallback

from . import _tree
from ._loader import DataLoader


class PhdfsLoaderState(TrainerCallback, ExportableState):
    """`Trainer` keeps what `state` gives in `trainer_state.json`, under this class's name."""

    _loader: Any = None

    def state(self) -> dict[str, Any]:
        return {
            "attributes": {"saved": None if self._loader is None else self._loader.state_dict()}
        }

    def on_train_begin(
        self, args: Any, state: Any, _: Any, train_dataloader: Any, **__: Any
    ) -> None:
        self._loader = train_dataloader if isinstance(train_dataloader, DataLoader) else None
        kept = state.stateful_callbacks.setdefault(type(self).__name__, {})
        saved = kept.get("attributes", {}).get("saved")
        if saved and state.global_step and self._loader is not None and not args.ignore_data_skip:
            self._loader.load_state_dict(saved)


class LoaderMaker:
    """Stands in for the method through which a `Trainer` makes all its loaders."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self._trainer, self._options = trainer, options

    def __call__(self, dataset: Any, description: str, batch_size: int, **rest: Any) -> Any:
        trainer, args = self._trainer, self._trainer.args
        if not _tree.sources(dataset):
            return type(trainer)._get_dataloader(trainer, dataset, description, batch_size, **rest)
        collate = trainer._get_collator_with_removed_columns(trainer.data_collator, description)
        options = {
            "collate_fn": collate,
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "drop_last": args.dataloader_drop_last,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        }
        if rest.get("is_training"):
            strategy = getattr(args, "train_sampling_strategy", "random")
            if strategy not in ("random", "sequential"):
                raise ValueError(f"phdfs's loader has no sampling strategy {strategy!r}")
            options |= {"shuffle": strategy == "random", **self._options}
        return trainer.accelerator.prepare(DataLoader(dataset, batch_size, **options))
