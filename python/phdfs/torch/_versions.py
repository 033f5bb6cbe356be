"""Which data a state was saved on, and moving a dataset back to that."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _tree


def versions(dataset: Any) -> list[list[tuple[str, int]]]:
    return [source._table.opened() for source in _tree.sources(dataset)]


def describe(dataset: Any, identity: str) -> dict[str, Any]:
    return {
        "versions": [[list(opened) for opened in source] for source in versions(dataset)],
        "fingerprint": identity,
        "content_hashes": _tree.content_hashes(dataset),
    }


@contextlib.contextmanager
def opened_as(
    dataset: Any,
    state: Mapping[str, Any],
    identity: Callable[[], str],
    *,
    has_sampler: bool = False,
    has_weights: bool = False,
) -> Iterator[None]:
    """Moves the sources to the versions that `describe` gave, unless they hold the same samples
    already. If that fails, or the block does, they are moved back."""

    def has_its_data() -> bool:
        hashes = zip(_tree.content_hashes(dataset), state.get("content_hashes", []), strict=False)
        differs = any(own and saved and own != saved for own, saved in hashes)
        return identity() == state["fingerprint"] and not differs

    if has_its_data():
        yield
        return
    sources, saved = _tree.sources(dataset), state["versions"]
    refusal = ValueError(
        f"the state is from other data: it was saved on {saved}, and this loader has "
        f"{versions(dataset)}. Fields, keys, filters and subsets must be the same too; to "
        "split a dataset that has changed since, open it with the `version` it was saved on."
    )
    paths = [[[path for path, _ in one] for one in side] for side in (saved, versions(dataset))]
    if paths[0] != paths[1]:
        raise refusal
    # What the caller has worked out from the present samples would not follow them.
    stale, count = _tree.own_columns(dataset) + ["the weights"] * has_weights, len(dataset)
    before = [dict(vars(source)) for source in sources]
    try:
        for source, opened in zip(sources, saved, strict=True):
            source._move_to(version for _, version in opened)
        _tree.recount(dataset)
        if not has_its_data():
            raise refusal
        if has_sampler and (_tree.has_subset(dataset) or len(dataset) != count):
            stale.append("the sampler")
        if stale:
            raise ValueError(
                f"the data has changed since the state was saved on {saved}, and {stale[0]} "
                "would not match it. Open the dataset with that `version`."
            )
        yield
    except BaseException as error:
        for source, attributes in zip(sources, before, strict=True):
            vars(source).update(attributes)
        _tree.recount(dataset)
        if isinstance(error, IndexError):
            raise refusal from error
        raise
