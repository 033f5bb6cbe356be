"""Which batches a rank takes, and how far it has come."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from torch.utils.data import RandomSampler, Subset, SubsetRandomSampler, WeightedRandomSampler

from .. import _native
from . import _tree
from ._ranks import Ranks

STATE_FORMAT = 1
# Stands for the order when the caller's sampler makes it.
GIVEN = "sampler"
# These draw from a generator, and not from the epoch.
UNREPEATABLE = RandomSampler, SubsetRandomSampler, WeightedRandomSampler

# Indices, and the positions that seed what is random about them.
Batch = tuple[Sequence[Any], Sequence[int]]


@dataclass(frozen=True)
class Place:
    """A point between two steps."""

    epoch: int
    # The samples that all ranks have consumed, or the batches taken from the caller's sampler.
    position: int = 0
    phases: list[tuple[int, int, list[float]]] = field(default_factory=list)
    # The epoch before has just ended, and the caller may not have moved on from it.
    follows_last_step: bool = False
    is_over: bool = False


@dataclass
class Run:
    """One pass over the batches from `start` on."""

    start: Place
    batches: Iterator[Batch]
    steps: _native.Steps | None = None
    handed: int = 0
    is_open: bool = True

    def place(self) -> Place:
        if self.steps is None:
            return Place(self.start.epoch, self.start.position + self.handed)
        return Place(self.start.epoch, *self.steps.cursor_after(self.handed))


@dataclass
class Schedule:
    dataset: Any
    ranks: Ranks
    batch_size: int
    shuffle: str
    seed: int
    tail: str
    balance: str | None
    sizes: Sequence[float] | None
    speeds: list[float]
    # The caller's own batches, and the samplers that they come from.
    given: Iterable[Sequence[Any]] | None = None
    samplers: Sequence[Any] = ()
    is_padding_last: bool = False

    # Where a new pass starts.
    start: Place = field(default_factory=lambda: Place(0))
    # The pass that handed over a batch last.
    run: Run | None = None
    _loaded: Place | None = None
    _are_speeds_loaded: bool = False
    _fingerprint: tuple[object, str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "run": None}

    def _versions(self) -> list[list[tuple[str, int]]]:
        return [source._table.opened() for source in _tree.sources(self.dataset)]

    def _sizes(self) -> Sequence[float]:
        sizes = self.sizes
        if sizes is None:
            return _tree.column(self.dataset, "sizes")
        return getattr(sizes, "tolist", lambda: sizes)()

    def fingerprint(self) -> str:
        """Differs if the same position could mean other samples."""
        versions = self._versions()
        if self._fingerprint is None or self._fingerprint[0] != versions:
            columns: list[Sequence[float]] = [self._sizes()] if self.balance == "nearest" else []
            if self.shuffle.startswith("piles"):
                columns.append(_tree.column(self.dataset, "piles"))
            self._fingerprint = versions, _tree.fingerprint(self.dataset, *columns)
        return self._fingerprint[1]

    def _planner(self) -> _native.Planner:
        count, own = len(self.dataset), _tree.partitioned(self.dataset)
        planner = _native.Planner(count, self.batch_size, self.tail, self.is_padding_last)
        return planner if own is None else planner.with_partition(own._table)

    def _node_layout(self) -> dict[str, list[int]]:
        partitions = (source.staged_partition for source in _tree.sources(self.dataset))
        return next(({"rank_nodes": own.rank_nodes} for own in partitions if own), {})

    def __len__(self) -> int:
        return len(self._planner().steps("none", 0, 0, self.ranks.get(), (0, [])))

    def steps(self, start: Place) -> _native.Steps:
        planner, ranks = self._planner(), self.ranks.get()
        if self.shuffle.startswith("piles"):
            planner = planner.with_piles(_tree.column(self.dataset, "piles"))
        if self.balance:
            planner = planner.with_balance(self._sizes(), self.balance == "nearest", self.speeds)
        cursor = start.position, start.phases
        return planner.steps(self.shuffle, self.seed, start.epoch, ranks, cursor)

    def _given_batches(self, given: Iterable[Sequence[Any]]) -> Iterator[Batch]:
        (rank, world), taken = self.ranks.get(required=False), 0
        for indices in map(list, given):
            yield indices, range(taken * world + rank, (taken + len(indices)) * world, world)
            taken += len(indices)

    def begin(self) -> Run:
        start = self.start
        if start.is_over:
            return Run(start, iter(()))
        if self.given is not None:
            batches = self._given_batches(self.given)
            return Run(start, itertools.islice(batches, start.position, None))
        steps = self.steps(start)
        return Run(start, steps, steps)

    def check(self) -> None:
        """What can be said against a pass before it starts."""
        # A `Subset`'s indices may have been changed since the last pass.
        self._fingerprint = None
        world = self.ranks.get(required=self.given is None)[1]
        if self._are_speeds_loaded and len(self.speeds) != world:
            self.speeds = []
        self.ranks.agree(f"change {Ranks.changes}", self.describe)
        if self.shuffle.startswith("piles"):
            for source in _tree.sources(self.dataset):
                if warning := source._table.mix_warning(self.shuffle, self.batch_size * world):
                    warnings.warn(warning, stacklevel=3)

    def describe(self) -> str:
        """The last line is what ranks must have in common."""
        settings = self._identity()
        if self.given is None:
            settings += f", seed {self.seed}, speeds {self.speeds} {self._node_layout() or ''}"
        return f"paths and versions {self._versions()}\nsamples {settings}"

    def handed_over(self, run: Run, count: int) -> None:
        run.handed = count
        if run.start is self.start:
            self.run = run

    def finish(self, run: Run) -> None:
        if run.start is self.start:
            self.start = Place(run.start.epoch + 1, follows_last_step=True)
            self.run = self._loaded = None

    def _set_sampler_epoch(self, epoch: int) -> None:
        for sampler in self.samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def _sampler_epoch(self, otherwise: int) -> int:
        """It is not the loader's if the caller numbers epochs another way, or never sets them."""
        epochs = (getattr(sampler, "epoch", None) for sampler in self.samplers)
        return next((int(epoch) for epoch in epochs if isinstance(epoch, Integral)), otherwise)

    def set_epoch(self, epoch: int) -> None:
        self._set_sampler_epoch(epoch)
        if epoch != self.start.epoch:
            loaded = self._loaded
            self.start = loaded if loaded and loaded.epoch == epoch else Place(epoch)
            self.run = None

    def _settings(self) -> dict[str, Any]:
        """What a position means nothing without."""
        settings: dict[str, Any] = {"shuffle": self.shuffle, "nearest": self.balance == "nearest"}
        if self.given is not None:
            settings["sampler"] = [self.batch_size, self.ranks.get(required=False)[1]]
        return settings | self._node_layout()

    def _identity(self) -> str:
        # Under the caller's sampler, each rank may have a `Subset` of its own.
        return self.fingerprint() if self.given is None else str(_tree.contents(self.dataset))

    def state_dict(self) -> dict[str, Any]:
        place = self.run.place() if self.run else self.start
        if place.is_over:
            place = Place(place.epoch + 1, follows_last_step=True)
        return {
            "format": STATE_FORMAT,
            "epoch": place.epoch,
            "position": place.position,
            "phases": [[end, size, list(speeds)] for end, size, speeds in place.phases],
            "follows_last_step": place.follows_last_step,
            "sampler_epoch": self._sampler_epoch(place.epoch),
            "seed": self.seed,
            "speeds": list(self.speeds),
            "settings": self._settings(),
            "versions": [[list(opened) for opened in source] for source in self._versions()],
            "fingerprint": self._identity(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != STATE_FORMAT:
            raise ValueError(f"this is not a phdfs loader's state of format {STATE_FORMAT}")
        if state["position"] and state["settings"] != self._settings():
            raise ValueError(
                f"the state was saved in mid-epoch with {state['settings']}, and this loader has "
                f"{self._settings()}"
            )
        self._reach_data_of(state)
        phases = [(end, size, list(speeds)) for end, size, speeds in state["phases"]]
        place = Place(state["epoch"], state["position"], phases, state["follows_last_step"])
        self._loaded = Place(place.epoch - 1, is_over=True) if place.follows_last_step else place
        self.start, self.run, self.seed = place, None, state["seed"]
        Ranks.changes += 1
        self._set_sampler_epoch(state["sampler_epoch"])
        if place.position and any(isinstance(one, UNREPEATABLE) for one in self.samplers):
            warnings.warn(
                "Unless its generator is as it was when the epoch began, a random sampler draws "
                "anew, and the rest of this epoch repeats and misses samples. `shuffle=True` "
                "resumes exactly.",
                stacklevel=3,
            )
        if self.balance == "nearest" and len(self.speeds) in (0, len(state["speeds"])):
            self.speeds, self._are_speeds_loaded = list(state["speeds"]), True

    def set_speeds(self, speeds: Iterable[float]) -> None:
        listed = [float(speed) for speed in speeds]
        if listed and self.balance != "nearest":
            raise ValueError('`speeds` needs balance="nearest"')
        self.speeds, self._are_speeds_loaded = listed, False

    def _reach_data_of(self, state: Mapping[str, Any]) -> None:
        """Moves the sources to the state's versions, unless they hold the same samples already."""
        self._fingerprint = None
        if self._identity() == state["fingerprint"]:
            return
        sources, saved = _tree.sources(self.dataset), state["versions"]
        refusal = ValueError(
            f"the state is from other data: it was saved on {saved}, and this loader has "
            f"{self._versions()}. Fields, keys, filters and subsets must be the same too; to "
            "split a dataset that has changed since, open it with the `version` it was saved on."
        )
        paths = [[[path for path, _ in one] for one in side] for side in (saved, self._versions())]
        if paths[0] != paths[1]:
            raise refusal
        # What the caller has worked out from the present samples would not follow them.
        stale, count = _tree.own_columns(self.dataset), len(self.dataset)
        before = [dict(vars(source)) for source in sources]
        try:
            for source, opened in zip(sources, saved, strict=True):
                source._move_to(version for _, version in opened)
            _tree.recount(self.dataset)
            if self._identity() != state["fingerprint"]:
                raise refusal
            is_split = any(isinstance(node, Subset) for node in _tree.all_nodes(self.dataset))
            if self.given is not None and (is_split or len(self.dataset) != count):
                stale.append("the sampler")
            if stale:
                raise ValueError(
                    f"the data has changed since the state was saved on {saved}, and {stale[0]} "
                    "would not match it. Open the dataset with that `version`."
                )
        except BaseException as error:
            for source, attributes in zip(sources, before, strict=True):
                vars(source).update(attributes)
            _tree.recount(self.dataset)
            if isinstance(error, IndexError):
                raise refusal from error
            raise
