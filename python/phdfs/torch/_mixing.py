"""A loader's way through a mix, and the part of its state that keeps that.

A run of `steps` over any other dataset is a mix of one source with no name.
"""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .. import _native
from .._mix import Mix
from .._native import Place
from . import _tree, _versions
from ._draws import Count, MixProgress

CHANGED_AMONG_LOOKS = (
    "the mix's weights were changed after several iterators had been left at their first batch, so "
    "it is not known which samples were trained on. Take all steps from one iterator, or call "
    "`loader.set_epoch(loader.epoch)` after looking at batches."
)


class Look(NamedTuple):
    """A pass that has handed over one batch, and so may be this rank's alone."""

    pass_id: int
    # Its `reached` is set if the batch counts as consumed once a later epoch begins.
    progress: MixProgress


class Mixing:
    def __init__(self, dataset: Any) -> None:
        self.mix = dataset if isinstance(dataset, Mix) else None
        self._sources = {"": dataset} if self.mix is None else self.mix.sources
        self._progress = MixProgress.start(self._wanted_weights())
        self._look: Look | None = None
        # The saved states of sources that a resumed job has dropped, in case they come back.
        self._dropped: dict[str, Any] = {}

    def _lengths(self) -> dict[str, int]:
        return {name: len(source) for name, source in self._sources.items()}

    def _wanted_weights(self) -> dict[str, float]:
        return {"": 1.0} if self.mix is None else self.mix._checked(self.mix.weights)

    def is_outdated(self, progress: MixProgress) -> bool:
        """Whether the caller has changed the weights since."""
        return self.mix is not None and self.mix.weights != progress.weights

    def reweighted(self, progress: MixProgress, cursor: int) -> MixProgress:
        return progress.reweighted(cursor, self._wanted_weights(), self._lengths())

    def _at(self, place: Place, whole: int) -> MixProgress:
        known = self._progress
        if self._look and (look := self._look.progress).reached and look.epoch < place.epoch:
            known = look
        return known.at(place.epoch, place.cursor[0], whole)

    def progress_at(self, start: Place, whole: int, turn: int = 0) -> MixProgress:
        """For a pass that begins at `start`, after looks that have used up `turn` batches."""
        progress = self._at(start, whole)
        if turn and self.is_outdated(progress):
            raise RuntimeError(CHANGED_AMONG_LOOKS)
        return self.reweighted(progress, start.cursor[0])

    def plan(self, planner: _native.Planner, progress: MixProgress, cursor: int) -> _native.Planner:
        return planner.with_mix(progress.order(self._lengths()), progress.offset + cursor)

    def note(self, pass_id: int, progress: MixProgress, reached: int | None, is_look: bool) -> None:
        """Notes how far a pass has come."""
        progress = replace(progress, reached=reached)
        if is_look:
            self._look = Look(pass_id, progress)
        else:
            self._look, self._progress = None, progress

    def state(self, place: Place, latest: int | None, whole: int) -> dict[str, Any]:
        if self._look and self._look.pass_id == latest:
            progress = self._look.progress.at(place.epoch, place.cursor[0], whole)
        else:
            progress = self._at(place, whole)
        sources = {
            name: {**progress.counts[name]._asdict(), "samples": len(source), **_describe(source)}
            for name, source in self._sources.items()
        }
        return {
            "position": progress.offset + place.cursor[0],
            "sources": sources,
            "dropped": self._dropped,
            "next_weights": self._wanted_weights(),
            "given_weights": None if self.mix is None else self.mix._given_weights,
        }

    def open_versions_of(self, state: Mapping[str, Any]) -> None:
        """Moves each source to the version that the state has of it, or none if one cannot be."""
        saved = {**state["dropped"], **state["sources"]}
        if not set(saved) & set(self._sources):
            raise ValueError(
                f"the state is from other data: its mix had {list(saved)}, and this one has "
                f"{list(self._sources)}"
            )
        with contextlib.ExitStack() as moves:
            moves.callback(_tree.recount, self.mix)
            for name, source in self._sources.items():
                if name in saved:
                    identity = functools.partial(_tree.fingerprint, source)
                    moves.enter_context(_versions.opened_as(source, saved[name], identity))

    def load(self, state: Mapping[str, Any] | None, place: Place) -> None:
        self._look, self._dropped = None, {}
        if state is None:
            self._progress = MixProgress.start(self._wanted_weights())
            return
        saved, cursor = {**state["dropped"], **state["sources"]}, place.cursor[0]
        counts = {n: Count(*(own[field] for field in Count._fields)) for n, own in saved.items()}
        progress = MixProgress(counts, place.epoch, state["position"] - cursor, cursor or None)
        if set(state["sources"]) == set(self._sources):
            if self.mix is not None and self.mix._given_weights == state["given_weights"]:
                self.mix.weights = state["next_weights"]
        else:
            # Sources have come or gone, so all of them stop here, and those that are left go on.
            counts = _stopped(progress, saved, state["position"])
            going_on = {
                name: counts.get(name, Count(0.0))._replace(weight=weight)
                for name, weight in self._wanted_weights().items()
            }
            progress = replace(progress, counts=going_on, offset=-cursor)
        self._dropped = {
            name: {**own, **counts[name]._asdict()}
            for name, own in saved.items()
            if name not in self._sources
        }
        kept = {name: progress.counts[name] for name in self._sources}
        self._progress = replace(progress, counts=kept)


def _stopped(progress: MixProgress, saved: Mapping[str, Any], position: int) -> dict[str, Count]:
    """The counts of the `saved` sources at `position`, with no weights."""
    reached = progress.order({name: own["samples"] for name, own in saved.items()})
    return {n: Count(0.0, *own) for n, own in zip(saved, reached.counts_at(position), strict=True)}


def _describe(source: Any) -> dict[str, Any]:
    return _versions.describe(source, _tree.fingerprint(source))
