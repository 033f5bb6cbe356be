"""Images in one directory for each class.

Torchvision keeps a list of `(path, target)`, which scripts edit. Here two arrays stand for that
list until a script asks for it, since a forked worker copies the pages of every object that it
touches. From then on the list decides what an index gives, as it does there.
"""

import contextlib
import io
import itertools
import os
from array import array
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import IO, Any

from .. import _native
from .._dataset import Dataset
from ._image_listing import Folder

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")

Root = str | os.PathLike[str]
Samples = list[tuple[str, Any]]

# The folder that is being listed, for `make_dataset`, which is static as torchvision's is.
_LISTED: ContextVar[Folder] = ContextVar("listed")


def load_rgb(file: IO[bytes]) -> Any:
    from PIL import Image

    return Image.open(file).convert("RGB")


@dataclass
class Listing:
    """The samples that were found in one version."""

    version: int
    # Those of all nodes of a partitioned job, from which each knows how many the others have.
    all_rows: "array[int]"
    # For each sample that can be read here, its file's row and the position of its target.
    rows: "array[int]"
    labels: "array[int]"
    targets: list[Any]
    # `samples`, `imgs` and `targets`, once a script has got or set them.
    lists: dict[str, Any] = field(default_factory=dict)

    def target(self, index: int) -> Any:
        return self.targets[self.labels[index]]


class ImageFolder(Dataset):
    """Gives the classes, indices and tensors that torchvision's `ImageFolder` does.

    The arguments are the same, except that `loader` gets an open file in place of a path. Others,
    such as `config`, `version` and `exclude`, go to `phdfs.Dataset`. A subclass may override
    `find_classes` and `make_dataset`. What macOS leaves behind (`._*`, `__MACOSX`) is ignored.
    """

    def __init__(
        self,
        root: Root,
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
        self.extensions = EXTENSIONS if is_valid_file is None else None
        self._is_valid_file = is_valid_file
        self._allow_empty = allow_empty
        super().__init__(root, fields={}, transform=transform, **options)

    @property
    def loader(self) -> Callable[[Any], Any]:
        """Decodes an open file. The default also takes a path from `samples`, which is what a
        subclass written for torchvision gives it."""
        return self._load_rgb if self._image_loader is load_rgb else self._image_loader

    @loader.setter
    def loader(self, loader: Callable[[Any], Any]) -> None:
        self._image_loader = loader

    def _load_rgb(self, file: IO[bytes] | Root) -> Any:
        if isinstance(file, str | os.PathLike):
            file = io.BytesIO(self._sample_in_row(self._folder.row_of(file))["data"])
        return load_rgb(file)

    def find_classes(self, directory: Root) -> tuple[list[str], dict[str, int]]:
        """The sorted names of the directories in `directory`, and the index of each."""
        classes = (_LISTED.get(None) or self._folder).class_names(directory)
        if not classes:
            raise FileNotFoundError(f"{directory} has no directories to take as classes")
        return classes, {name: index for index, name in enumerate(classes)}

    @staticmethod
    def make_dataset(
        directory: Root,
        class_to_idx: dict[str, int],
        extensions: str | Iterable[str] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> Samples:
        """The whole path and the class index of each image of these classes."""
        if (folder := _LISTED.get(None)) is None:
            files = Dataset(directory, fields={})
            folder = Folder(directory, files._specs[0], files._table)
        found = folder.images(directory, class_to_idx, extensions, is_valid_file, allow_empty)
        return [(folder.path_of(row), target) for rows, target in found for row in rows]

    def _open(self) -> _native.Table:
        folder = Folder(self.root, self._specs[0], super()._open().of_all_nodes())
        # A spawned worker is sent the listing, and need not make it again.
        if "_listing" not in vars(self) or self._listing.version != folder.version:
            self._listing: Listing = self._list(folder)
        self._derived["folder"] = folder
        return folder.files.subset(self._listing.all_rows.tobytes()).of_own_node()

    def _list(self, folder: Folder) -> Listing:
        token = _LISTED.set(folder)
        try:
            self.classes, self.class_to_idx = self.find_classes(self.root)
            options: dict[str, Any] = dict(
                class_to_idx=self.class_to_idx,
                extensions=self.extensions,
                is_valid_file=self._is_valid_file,
                allow_empty=self._allow_empty,
            )
            runs: Iterable[tuple[Iterable[int], Any]]
            if self.make_dataset is ImageFolder.make_dataset:
                runs = folder.images(self.root, **options)
            else:
                samples = self.make_dataset(self.root, **options)
                runs = (([folder.row_of(path)], target) for path, target in samples)
        finally:
            _LISTED.reset(token)

        rows, labels, targets = array("I"), array("I"), list[Any]()
        for run, target in runs:
            if not targets or targets[-1] is not target:
                targets.append(target)
            rows.extend(run)
            labels.extend(array("I", [len(targets) - 1]) * (len(rows) - len(labels)))
        listing = Listing(folder.version, rows, rows, labels, targets)
        if (own := folder.files.of_own_node()).partition():
            is_own = bytes(own.find(folder.files.key(row)) is not None for row in rows)
            listing.rows = array("I", itertools.compress(rows, is_own))
            listing.labels = array("I", itertools.compress(labels, is_own))
        return listing

    @property
    def _folder(self) -> Folder:
        if self._opened is None:
            self._reopen()
        folder: Folder = self._derived["folder"]
        return folder

    @property
    def _rows(self) -> _native.Table:
        return self._folder.files

    def _count(self) -> int:
        return len(self._listing.lists.get("samples", self._listing.rows))

    def _row(self, index: int) -> int:
        samples = self._listing.lists.get("samples")
        if samples is None:
            return self._listing.rows[index]
        return self._folder.row_of(samples[index][0])

    @property
    def _table(self) -> _native.Table:
        """Follows `samples`. Each call compares that list with a copy, to see if it has changed."""
        found: _native.Table = super()._table
        folder, samples = self._folder, self._listing.lists.get("samples")
        if samples is None:
            return found
        followed: tuple[Samples | None, _native.Table] = self._derived.get(
            "followed", (None, found)
        )
        seen, table = followed
        # A target may be an array or a tensor, whose comparison with another has no truth value.
        with contextlib.suppress(ValueError, RuntimeError):
            if seen == (samples if isinstance(samples, list) else list(samples)):
                return table
        rows = array("I", (folder.row_of(sample[0]) for sample in samples))
        if rows == self._listing.rows:
            table = found
        elif found.partition():
            # As a subset of this node's own it is refused by the loader, like any other.
            here = array("I", (self._index_here(found, row) for row in rows))
            table = found.subset(here.tobytes())
        else:
            table = folder.files.subset(rows.tobytes())
        self._derived = {"folder": folder, "followed": (list(samples), table)}
        return table

    def _index_here(self, own: _native.Table, row: int) -> int:
        index = own.find(self._rows.key(row))
        if index is None:
            raise FileNotFoundError(f"{self._folder.path_of(row)} is not one of this node's images")
        return index

    def _move_to(self, versions: Iterable[int]) -> None:
        (version,) = versions
        if version != self._listing.version:
            for name, kept in self._listing.lists.items():
                if not (isinstance(kept, list) and kept == self._as_found(name)):
                    raise ValueError(
                        f"the changes to `{name}` of {self!r} would be lost in version {version}, "
                        "which the state was saved on. Open the dataset with that `version`."
                    )
        super()._move_to([version])

    def __getstate__(self) -> dict[str, Any]:
        # A copy that is given another list must leave this dataset its own.
        listing = replace(self._listing, lists=dict(self._listing.lists))
        return {**super().__getstate__(), "_listing": listing}

    def _as_found(self, name: str) -> list[Any]:
        targets = map(self._listing.targets.__getitem__, self._listing.labels)
        if name == "targets":
            return list(targets)
        return list(zip(map(self._folder.path_of, self._listing.rows), targets, strict=True))

    def _get_list(self, name: str) -> list[Any]:
        lists = self._listing.lists
        if name not in lists:
            found = self._as_found(name)
            # These two start as one list.
            for alias in ["targets"] if name == "targets" else ["samples", "imgs"]:
                lists.setdefault(alias, found)
        kept: list[Any] = lists[name]
        return kept

    @property
    def samples(self) -> Samples:
        """Each sample's whole path and class index. Changes decide what the dataset gives."""
        return self._get_list("samples")

    @samples.setter
    def samples(self, samples: Samples) -> None:
        self._listing.lists["samples"] = samples

    @property
    def imgs(self) -> Samples:
        """The same list as `samples`, until either is given another."""
        return self._get_list("imgs")

    @imgs.setter
    def imgs(self, samples: Samples) -> None:
        self._listing.lists["imgs"] = samples

    @property
    def targets(self) -> list[Any]:
        """Each sample's class index. As in torchvision, it and `samples` are changed apart."""
        return self._get_list("targets")

    @targets.setter
    def targets(self, targets: list[Any]) -> None:
        self._listing.lists["targets"] = targets

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return self._slice(index)
        index = self._index(index)
        sample, samples = self._sample(index), self._listing.lists.get("samples")
        target = self._listing.target(index) if samples is None else samples[index][1]
        try:
            image = self.loader(io.BytesIO(sample["data"]))
            return (
                image if self.transform is None else self.transform(image),
                target if self.target_transform is None else self.target_transform(target),
            )
        except Exception as error:
            self._name_sample(error, sample["key"])
            raise
