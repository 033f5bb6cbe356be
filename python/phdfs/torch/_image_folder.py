"""Images in one directory for each class."""

import io
import os
from array import array
from collections.abc import Callable
from typing import IO, Any

from .. import _native
from .._dataset import Dataset

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def load_rgb(file: IO[bytes]) -> Any:
    from PIL import Image

    return Image.open(file).convert("RGB")


class ImageFolder(Dataset):
    """Gives the classes, indices and tensors that torchvision's `ImageFolder` does.

    The arguments are the same, except that `loader` gets an open file in place of a path. Others,
    such as `config`, `version` and `exclude`, go to `phdfs.Dataset`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        loader: Callable[[IO[bytes]], Any] = load_rgb,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        **options: Any,
    ) -> None:
        self.root = root
        self.target_transform = target_transform
        self.loader = loader
        self._is_valid_file = is_valid_file
        self._allow_empty = allow_empty
        self._listing: tuple[int, array[int]] | None = None
        super().__init__(root, fields={}, transform=transform, **options)

    def _open(self) -> _native.Table:
        # Each node of a partitioned job lists all images, and so knows how many the others have.
        files = super()._open().of_all_nodes()
        path, version = files.opened()[0]
        # A spawned worker is sent the listing, and need not make a million strings.
        if self._listing is None or self._listing[0] != version:
            self._listing = version, self._list(files, path)
        return files.subset(self._listing[1]).of_own_node()

    def _list(self, files: _native.Table, path: str) -> "array[int]":
        dataset, _, root = path[1:].partition("/")
        self._dataset_path, self._root_length = f"/{dataset}/", len(root) + bool(root)
        dirs = [inner[self._root_length :] for inner in files.dirs()]
        self.classes = sorted(name for name in dirs if name and "/" not in name)
        self.class_to_idx = {name: index for index, name in enumerate(self.classes)}
        if not self.classes:
            raise FileNotFoundError(f"{path} has no directories to take as classes")

        is_valid = self._is_valid_file or (lambda name: name.lower().endswith(EXTENSIONS))
        found = []
        for index in range(len(files)):
            key = files.key(index)
            directory, _, name = key[self._root_length :].rpartition("/")
            if directory and is_valid(self._dataset_path + key):
                found.append((directory.partition("/")[0], directory, name, index))
        empty = sorted(set(self.classes) - {entry[0] for entry in found})
        if empty and not self._allow_empty:
            raise FileNotFoundError(f"{path} has no images of the classes {empty}; see allow_empty")
        return array("I", [entry[-1] for entry in sorted(found)])

    def _target(self, key: str) -> int:
        return self.class_to_idx[key[self._root_length :].partition("/")[0]]

    @property
    def targets(self) -> list[int]:
        """Each sample's class index."""
        targets: list[int] = self._derive("targets", lambda: list(map(self._target, self.keys)))
        return targets

    @property
    def samples(self) -> list[tuple[str, int]]:
        """Each sample's whole path and class index."""
        samples: list[tuple[str, int]] = self._derive(
            "samples", lambda: [(self._dataset_path + key, self._target(key)) for key in self.keys]
        )
        return samples

    imgs = samples

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        sample = self._sample(index)
        try:
            image = self.loader(io.BytesIO(sample["data"]))
        except Exception as error:
            error.add_note(f"while decoding {self._dataset_path}{sample['key']}")
            raise
        target = self._target(sample["key"])
        return (
            image if self.transform is None else self.transform(image),
            target if self.target_transform is None else self.target_transform(target),
        )
