"""A loader that prefetches, shares out and resumes, and torchvision's `ImageFolder` on phdfs."""

from ._image_folder import ImageFolder
from ._loader import DataLoader

__all__ = ["DataLoader", "ImageFolder"]
