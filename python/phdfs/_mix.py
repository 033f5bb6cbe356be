"""Several datasets in proportion to their weights. The client's `training/mix.rs` has the order."""

import bisect
import itertools
import sys
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from . import _native
from ._batchable import Batchable, Place, checked_index
from ._checks import brief, counted, listed
from ._samples import Samples, Transform


class Pool(Batchable):
    """A mix's sources laid end to end. A loader's workers are told of samples by these indices."""

    def __init__(
        self, sources: dict[str, Any], label: str | None, transform: Transform | None
    ) -> None:
        self.names, self.sources = list(sources), list(sources.values())
        self.label, self.transform = label, transform
        self._recount()

    def _recount(self) -> None:
        self._starts = [0, *itertools.accumulate(map(len, self.sources))]

    def _parts(self) -> Sequence[Any]:
        return self.sources

    def __len__(self) -> int:
        return self._starts[-1]

    def source_of(self, index: int) -> tuple[int, range]:
        """The number of the source that has `index`, and the indices of all its samples."""
        number = bisect.bisect_right(self._starts, index) - 1
        return number, range(self._starts[number], self._starts[number + 1])

    def _place(self, index: int) -> Place | None:
        number, indices = self.source_of(index)
        if isinstance(source := self.sources[number], Batchable):
            return source._place(index - indices.start)
        if "torch" not in sys.modules:
            return None
        from .torch._tree import locate

        return locate(source, index - indices.start)

    def __getitem__(self, index: int) -> Any:
        number, indices = self.source_of(index)
        sample = self.sources[number][index - indices.start]
        if self.label is not None and isinstance(sample, Mapping):
            if self.label in sample:
                raise ValueError(_label_is_taken(self.names[number], self.label))
            sample = {**sample, self.label: self.names[number]}
        return sample if self.transform is None else self.transform(sample)


def _label_is_taken(name: str, label: str) -> str:
    return (
        f"the samples of {name!r} have their own {label!r}: give the mix another `label`, or None"
    )


class Mix(Batchable):
    """An epoch of `samples` samples from `sources`, in proportion to `weights`.

    Each source goes through its own shuffles without replacement. Under `phdfs.torch.DataLoader` it
    carries on from one epoch to the next, whatever `shuffle` is, and `weights` can be changed
    between steps.

    Args:
        sources: Map-style datasets, by name.
        weights: One for each name, in any unit. By default, each source's length.
        samples: The length of an epoch. By default, that of all sources together.
        label: The item that gives a sample's source, in each sample that is a dict.
        transform: Applied to each sample, after its source's own.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, float] | None = None,
        samples: int | None = None,
        *,
        label: str | None = "source",
        transform: Transform | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(n, str) and n for n in sources):
            raise TypeError('a mix needs named sources, as in {"web": dataset}')
        for name in listed(sources):
            source = sources[name]
            is_map_style = isinstance(source, Sized) and hasattr(source, "__getitem__")
            if not is_map_style or isinstance(source, str | Mix):
                raise TypeError(f"the source {name!r} must be a map-style dataset, and not a mix")
            if isinstance(source, Samples) and source._is_raw() and label in source._item_names():
                raise ValueError(_label_is_taken(name, label))
        self._pool = Pool(dict(sources), label, transform)
        self._samples = None if samples is None else counted("samples", samples, 1, bits=62)
        self._epoch = 0
        self.weights = {n: len(s) for n, s in sources.items()} if weights is None else weights
        # A resumed script that gives other weights than it gave before means those.
        self._given_weights = None if weights is None else dict(self._weights)

    @property
    def sources(self) -> dict[str, Any]:
        """The datasets, by name."""
        return dict(zip(self._pool.names, self._pool.sources, strict=True))

    @property
    def weights(self) -> dict[str, float]:
        """Each source's weight. A change holds from a loader's next step. Make it on all ranks."""
        return self._weights

    @weights.setter
    def weights(self, weights: Mapping[str, float]) -> None:
        self._weights = self._checked(weights)

    def _checked(self, weights: Mapping[str, float]) -> dict[str, float]:
        names = self._pool.names
        if not isinstance(weights, Mapping) or set(weights) != set(names):
            raise ValueError(
                f"invalid weights {brief(weights)}: give a dict with one for each of {brief(names)}"
            )
        checked = {name: float(weights[name]) for name in names}
        self._order(checked)
        return checked

    def _order(self, weights: dict[str, float]) -> _native.Mix:
        return _native.Mix([(n, len(one), weights[n], 0, 0.0) for n, one in self.sources.items()])

    def _check_items_alike(self) -> None:
        """Torch's collation takes a batch's items from its first sample."""
        raw = {
            name: sorted(source._item_names())
            for name, source in self.sources.items()
            if isinstance(source, Samples) and source._is_raw() and self._pool.transform is None
        }
        for one, other in itertools.pairwise(raw):
            if raw[one] != raw[other]:
                raise ValueError(
                    f"the samples of {one!r} have {brief(raw[one])}, and those of {other!r} have "
                    f"{brief(raw[other])}: make them alike with a `transform`, or give a "
                    "`collate_fn`"
                )

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch that indices refer to. Only a loader other than phdfs's needs this."""
        self._epoch = counted("epoch", epoch, bits=32)

    def _parts(self) -> Sequence[Any]:
        return [self._pool]

    def __len__(self) -> int:
        return len(self._pool) if self._samples is None else self._samples

    def _drawn(self, index: int) -> int:
        known = vars(self).get("_known_order")
        if known is None or known[0] != (self._weights, self._pool._starts):
            weights = self._checked(self._weights)
            known = vars(self)["_known_order"] = (weights, self._pool._starts), self._order(weights)
        return int(known[1].get(0, self._epoch * len(self) + checked_index(index, len(self))))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known_order": None}

    def _place(self, index: Any) -> Place | None:
        try:
            return self._pool._place(self._drawn(index))
        except (TypeError, IndexError):
            return None

    def __getitem__(self, index: int) -> Any:
        """The sample that a loader with `seed=0` gives there, if the weights have never changed."""
        return self._pool[self._drawn(index)]

    def __repr__(self) -> str:
        return f"Mix({brief(self._weights)}, samples={len(self)})"
