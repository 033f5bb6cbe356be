"""Datasets in phdfs, a distributed store for deep learning.

`phdfs.torch` adds a loader and `ImageFolder`, and `phdfs.filesystem` is the fsspec filesystem.
Nothing here imports either of those libraries.
"""

import importlib
import os
from types import ModuleType

from . import _native
from ._config import stats
from ._dataset import Dataset, Join
from ._history import (
    copy,
    create_snapshot,
    delete_snapshot,
    diff,
    log,
    restore,
    snapshots,
    sync,
    undelete,
)
from ._mix import Mix
from ._native import Consumer
from ._rows import Rows, Windows
from ._scheduler import PartitionedDataset, ShardedDataset, scheduler
from ._source import Partition
from ._writer import Writer

__version__ = _native.VERSION

__all__ = [
    "Consumer",
    "Dataset",
    "Join",
    "Mix",
    "Partition",
    "PartitionedDataset",
    "Rows",
    "ShardedDataset",
    "Windows",
    "Writer",
    "copy",
    "create_snapshot",
    "delete_snapshot",
    "diff",
    "log",
    "restore",
    "scheduler",
    "snapshots",
    "stats",
    "sync",
    "undelete",
]

os.register_at_fork(before=_native.pause, after_in_parent=_native.resume)


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "filesystem"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
