"""A loader that prefetches, shares out and resumes, and torchvision's `ImageFolder` on phdfs."""

from typing import Any, TypeVar

from ._image_folder import ImageFolder
from ._loader import DataLoader

__all__ = ["DataLoader", "ImageFolder", "attach"]

T = TypeVar("T")


def attach(trainer: T, **options: Any) -> T:
    """Has a Hugging Face `Trainer` read phdfs's datasets with `DataLoader`, and resume it exactly.

    `options`, such as `weights` or `on_error`, go to the training loader. It gives `trainer` back.
    """
    from ._trainer import LoaderMaker, PhdfsLoaderState

    own: Any = trainer
    own._get_dataloader = LoaderMaker(own, options)
    own.pop_callback(PhdfsLoaderState)
    own.add_callback(PhdfsLoaderState)
    return trainer
