"""Seeing through subsets, concatenations and mixes to the sources below."""

import bisect
import contextlib
import hashlib
import itertools
import operator
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, Subset

from .. import _native
from .._batchable import Batchable, Place
from .._mix import Mix, Pool
from .._samples import Keys, View
from .._source import Source

# The attributes that a source updates itself when it moves to another version.
OUR_ATTRIBUTES = {"_specs", "_opened", "_derived", "_names", "_listing", "classes", "class_to_idx"}
OUR_ATTRIBUTES |= {"_cut", "_chosen_columns"}


def _children(dataset: Any) -> Sequence[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if isinstance(dataset, ConcatDataset):
        return dataset.datasets
    return dataset._parts() if isinstance(dataset, Batchable) else []


def _indices(subset: Subset[Any] | View) -> Sequence[int]:
    if isinstance(subset, View):
        return subset._indices
    return getattr(subset.indices, "tolist", lambda: subset.indices)()


def _datasets_in(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value
    if not isinstance(value, dict | list | tuple):
        items = [value]
    # The first speaks for all, so that a million labels are not gone through.
    return list(items) if isinstance(next(iter(items), None), Batchable | Dataset) else []


def all_nodes(dataset: Any) -> list[Any]:
    """Also those that a wrapper of the caller's own keeps in an attribute."""
    found: dict[int, Any] = {}

    def visit(node: Any) -> None:
        if id(node) not in found:
            found[id(node)] = node
            held = map(_datasets_in, getattr(node, "__dict__", {}).values())
            for child in itertools.chain(_children(node), *held):
                visit(child)

    visit(dataset)
    return list(found.values())


def sources(dataset: Any) -> list[Source]:
    return [node for node in all_nodes(dataset) if isinstance(node, Source)]


def has_subset(dataset: Any) -> bool:
    return any(isinstance(node, Subset | View) for node in all_nodes(dataset))


def partitioned(dataset: Any) -> Source | None:
    """The source that is one node's partition, if any. Each of its samples must be one here."""
    below = sources(dataset)
    found = next((source for source in below if source.staged_partition), None)
    if found is None:
        return None
    if has_subset(dataset) or len(below) > 1 or len(dataset) != len(found._table):
        raise ValueError(
            f"{found!r} is one node's partition. The other nodes cannot count what is split "
            "off it or added to it, so their steps would differ. Choose samples with `keys`, "
            "`include` or `exclude`, or give the loader a sampler."
        )
    return found


def recount(dataset: Any) -> None:
    """Updates what depends on the sources' samples, which change with their versions."""
    for child in _children(dataset):
        recount(child)
    if isinstance(dataset, ConcatDataset):
        dataset.cumulative_sizes = list(itertools.accumulate(map(len, _children(dataset))))
    elif isinstance(dataset, View):
        dataset._choose_again()
    elif isinstance(dataset, Pool):
        dataset._recount()
    elif not _children(dataset):
        for value in getattr(dataset, "__dict__", {}).values():
            for held in _datasets_in(value):
                if not any(node is dataset for node in all_nodes(held)):
                    recount(held)


def own_columns(dataset: Any) -> list[str]:
    """The attributes in which a subclass or wrapper seems to keep an item for each sample."""
    found = []
    for node in all_nodes(dataset):
        if type(node) in (Subset, ConcatDataset, View, Pool, Mix) or not (below := sources(node)):
            continue
        counts = {operator.length_hint(node, -1), *(len(source._table) for source in below)}
        for name, value in vars(node).items():
            is_known = name in OUR_ATTRIBUTES or isinstance(value, str | Keys)
            # Most have no length.
            with contextlib.suppress(TypeError):
                if not is_known and not _datasets_in(value) and len(value) in counts:
                    found.append(f"{type(node).__name__}.{name}")
    return found


def indexed(dataset: Any) -> Any:
    """The dataset that the indices of the loader's batches refer to."""
    return dataset._pool if isinstance(dataset, Mix) else dataset


def nodes(dataset: Any) -> Iterator[Any]:
    yield dataset
    for child in _children(dataset):
        yield from nodes(child)


def locate(dataset: Any, index: Any) -> Place | None:
    """The sample that `dataset[index]` will read. If that is unknown, it is left to do so."""
    try:
        index = operator.index(index)
        while not isinstance(dataset, Batchable):
            if isinstance(dataset, Subset):
                dataset, index = dataset.dataset, operator.index(dataset.indices[index])
            elif isinstance(dataset, ConcatDataset):
                index, ends = range(len(dataset))[index], dataset.cumulative_sizes
                part = bisect.bisect_right(ends, index)
                dataset, index = dataset.datasets[part], index - (ends[part - 1] if part else 0)
            else:
                return None
    except (TypeError, IndexError):
        return None
    return dataset._place(index)


def is_plain(dataset: Any) -> bool:
    """Whether samples come as they were fetched, with none of the caller's code run."""
    return not has_own_batching(dataset) and all(map(_changes_nothing, nodes(dataset)))


def _changes_nothing(node: Any) -> bool:
    if isinstance(node, Source):
        return node._is_raw()
    return node._is_plain() if isinstance(node, View) else type(node) in (Subset, ConcatDataset)


def has_own_batching(dataset: Any) -> bool:
    """Whether torch's loader would reach a `__getitems__` that is not ours or torch's."""
    batching = getattr(type(dataset), "__getitems__", None)
    if batching is Subset.__getitems__:
        return has_own_batching(dataset.dataset)
    return batching not in (None, Batchable.__getitems__)


def _is_whole_source(dataset: Any) -> bool:
    return isinstance(dataset, Source) and len(dataset) == len(dataset._table)


def with_piles(planner: _native.Planner, dataset: Any) -> _native.Planner:
    if _is_whole_source(dataset):
        return planner.with_piles_of(dataset._table)
    return planner.with_piles(column(dataset, "piles").tobytes())


def column(dataset: Any, name: str) -> "array[int]":
    """Each sample's `sizes` or `piles`. Different sources have different piles."""
    if _is_whole_source(dataset):
        return array("Q", getattr(dataset._table, name)())
    if isinstance(dataset, Subset | View):
        return array("Q", map(column(_children(dataset)[0], name).__getitem__, _indices(dataset)))
    if not isinstance(dataset, ConcatDataset | Pool):
        raise ValueError(f"the {name} of the samples of a {type(dataset).__name__} are unknown")
    joined, first = array("Q"), 0
    for part in _children(dataset):
        values = column(part, name)
        joined.extend([first + value for value in values])
        first += max(values, default=0) + 1 if name == "piles" else 0
    return joined


def contents(dataset: Any, is_quick: bool = False) -> list[list[int]]:
    """Fingerprints of what the sources hold. Quick ones only compare ranks, and are not saved."""
    name = "quick_fingerprints" if is_quick else "fingerprints"
    return [s._derive(name, getattr(s._table, name)) for s in sources(dataset)]


def content_hashes(dataset: Any) -> list[str | None]:
    """Tells apart sources whose files have the same checksums. Files of a view have no hash."""
    each = (s._derive("content_hashes", s._table.content_hashes) for s in sources(dataset))
    return [one for hashes in each for one in hashes]


def fingerprint(dataset: Any, *columns: Sequence[float], is_quick: bool = False) -> str:
    """Differs if any index gives another sample."""
    own = partitioned(dataset)
    # All nodes must come to the same, each from its own samples.
    partition = own.staged_partition if own is not None else None
    lengths = [partition.total] if partition else list(map(len, nodes(dataset)))
    digest = hashlib.sha256(repr((contents(dataset, is_quick), lengths)).encode())
    for node in all_nodes(dataset):
        if isinstance(node, Subset):
            digest.update(array("q", _indices(node)))
        elif isinstance(node, View):
            digest.update(node._digest)
    for values in () if partition else columns:
        digest.update(array("d", values))
    return digest.hexdigest()[:32]
