"""Which batches a rank takes, and the state that resumes them."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .. import _native
from .._native import Place, Position
from .._scheduler import MAX_RANKS
from . import _tree, _versions
from ._draws import MixProgress, SampleWeights
from ._mixing import CHANGED_AMONG_LOOKS, Mixing
from ._ranks import Ranks, awaits_framework
from ._samplers import Sampler
from ._seed import Seed

STATE_FORMAT = 1
# Stands for the order when the caller's sampler makes it.
GIVEN = "sampler"
# Seeds for other uses than a sample's are derived from positions that no sample has.
SAMPLER_POSITION, VARIANT_POSITION, WORKERS_POSITION = (1 << 64) - 1, (1 << 64) - 2, 1 << 63
# To give a look a later batch, a sampler is read up to that batch. Further looks draw afresh.
MAX_SAMPLER_TURN = 16
# The kinds of pass that ranks tell each other of: any, and one without gradients.
READING, EVALUATING = "reading", "evaluating"

# Indices, and the positions that seed what is random about them.
Batch = tuple[Sequence[Any], Sequence[int]]


def _variant(seed: int, twin: int, turn: int) -> int:
    """The seed of a pass that is to differ from the usual one of its epoch."""
    variant = twin << 32 | turn
    return _native.sample_seed(seed, variant, VARIANT_POSITION) if variant else seed


@dataclass
class Pass:
    """One iterator's way through the batches. `Position` says what the first fields mean."""

    id: int
    start: Place
    twin: int
    turn: int
    # Absent under the caller's sampler.
    steps: _native.Steps | None = None
    # The step whose batch is moved to the front. The others follow in order, so a pass that turns
    # out to be no look still has the samples that the other ranks leave to it.
    first_step: int = 0
    handed: int = 0
    # Present for a mix, with the seed of its shuffles.
    progress: MixProgress | None = None
    seed: int = 0

    def reached(self) -> tuple[int, list[Any]]:
        """The job's cursor after the batches that have been handed over."""
        if self.steps is None:
            return self.start.cursor[0] + self.handed, []
        return self.steps.cursor_after(self.first_step + 1 if self.handed == 1 else self.handed)


def _describe_mix(one: Pass) -> str:
    progress = one.progress
    return "" if progress is None else f" mix {sorted(progress.counts.items())} {progress.offset}"


@dataclass
class Schedule:
    dataset: Any
    ranks: Ranks
    # One rank's. It is `None` if samples are handed over singly.
    batch_size: int | None
    asked_shuffle: str
    seed: Seed
    # Absent if the caller has not chosen one.
    tail: str | None
    balance: str | None
    sizes: Sequence[float] | None
    sampler: Sampler | None
    # The steps of an epoch, if the caller has chosen them.
    epoch_steps: int | None
    weights: SampleWeights | None
    mixing: Mixing | None
    speeds: list[float] = field(default_factory=list)
    position: Position = field(default_factory=Position)

    # What a framework has asked for.
    default_tail: str | None = None
    # Joining the ranks' batches must leave padding at the end, and unshuffled samples in order.
    is_gathered: bool = False
    must_shuffle: bool = False
    sets_sampler_epoch: bool = False

    # The epoch that the caller chose last, and the passes that have run out since.
    _chosen_epoch: int | None = None
    _whole_passes: int = 0
    _loaded_sampler_epoch: int | None = None
    _are_speeds_loaded: bool = False
    _fingerprint: tuple[object, str] | None = None

    @property
    def shuffle(self) -> str:
        is_overruled = self.must_shuffle and self.asked_shuffle == "none"
        return "global" if is_overruled else self.asked_shuffle

    @property
    def is_by_piles(self) -> bool:
        return self.shuffle != GIVEN and _native.keeps_piles_together(self.shuffle)

    @property
    def _is_shuffled(self) -> bool:
        return self.shuffle not in ("none", GIVEN)

    @property
    def _shares_a_draw(self) -> bool:
        """Whether the ranks' batches are parts of one random order, on which they must agree."""
        sampler = self.sampler
        return self._is_shuffled if sampler is None else sampler.is_split and sampler.is_shuffled

    def _tail(self) -> str:
        # Padding would count some samples twice in a metric. A single sample cannot be left empty.
        if self.mixing is not None and self.batch_size:
            # Padding would repeat samples that the next epoch starts with.
            return self.tail or "even"
        usual = "even" if self.shuffle == "none" and self.batch_size else "pad"
        return self.tail or self.default_tail or usual

    def _sizes(self) -> Sequence[float]:
        sizes, dataset = self.sizes, _tree.indexed(self.dataset)
        if sizes is None:
            return _tree.column(dataset, "sizes")
        if len(sizes) != len(dataset):
            raise ValueError(f"invalid sizes: there are {len(sizes)} for {len(dataset)} samples")
        return getattr(sizes, "tolist", lambda: sizes)()

    def _identity(self, is_quick: bool = False) -> str:
        """Differs if the same position could mean other samples."""
        if self.sampler is not None:
            # Under the caller's sampler, each rank may have a `Subset` of its own.
            return str(_tree.contents(self.dataset, is_quick))
        versions = _versions.versions(self.dataset), is_quick
        if self._fingerprint is None or self._fingerprint[0] != versions:
            columns: list[Sequence[float]] = [self._sizes()] if self.balance == "nearest" else []
            if self.is_by_piles:
                columns.append(_tree.column(self.dataset, "piles"))
            found = _tree.fingerprint(self.dataset, *columns, is_quick=is_quick)
            self._fingerprint = versions, found
        return self._fingerprint[1]

    def _step_samples(self) -> int:
        return (self.batch_size or 1) * self.ranks.get(required=False)[1]

    def _epoch_samples(self) -> int:
        steps = self.epoch_steps
        return len(self.dataset) if steps is None else steps * self._step_samples()

    def _consumed_by_epoch(self) -> int:
        samples = self._epoch_samples()
        return samples - samples % self._step_samples() if self._tail() == "drop" else samples

    def _planner(self) -> _native.Planner:
        count, own = self._epoch_samples(), _tree.partitioned(self.dataset)
        planner = _native.Planner(count, self.batch_size or 1, self._tail(), self.is_gathered)
        return planner if own is None else planner.with_partition(own._table)

    def _node_layout(self) -> dict[str, Any]:
        partitions = (source.staged_partition for source in _tree.sources(self.dataset))
        if (own := next(filter(None, partitions), None)) is None:
            return {}
        # Dealt partitions hold other samples than runs do, so the two share no job or position.
        return {"rank_nodes": own.rank_nodes, **({"dealt": True} if own.is_dealt else {})}

    def count_steps(self) -> int:
        """The steps that this rank takes in a whole epoch."""
        if self.sampler is not None:
            return self.sampler.steps()
        ranks = self.ranks.get(required=not awaits_framework())
        steps = len(self._planner().steps("none", 0, 0, ranks, (0, [])))
        return steps * ranks[1] if self.ranks.is_unprepared() else steps

    def has_doubled_batch(self, one: Pass) -> bool:
        """Whether the pass's next batch is the last, and may hold two samples in place of one."""
        is_next_last = one.steps is not None and one.handed + 1 == one.steps.global_len()
        is_doubling = self.batch_size == 1 and self._tail() == "even"
        return is_next_last and is_doubling and self._epoch_samples() % self.ranks.get()[1] > 0

    def _steps(self, start: Place, seed: int, progress: MixProgress | None = None) -> _native.Steps:
        planner, ranks = self._planner(), self.ranks.get(required=not awaits_framework())
        if self.mixing is not None:
            progress = progress or self.mixing.progress_at(start, self._consumed_by_epoch())
            planner = self.mixing.plan(planner, progress, start.cursor[0])
        if self.weights is not None:
            planner = planner.with_weights(self.weights.native)
        if self.is_by_piles:
            planner = _tree.with_piles(planner, self.dataset)
        if self.balance:
            planner = planner.with_balance(self._sizes(), self.balance == "nearest", self.speeds)
        return planner.steps(self.shuffle, seed, start.epoch, ranks, start.cursor)

    def whole_epoch(self) -> Iterator[list[int]]:
        """The indices in each of the present epoch's batches, for a loader other than ours."""
        steps = self._steps(Place(self.position.epoch()), self.seed.get(is_shared_out=True))
        return (list(indices) for indices, _ in steps)

    def _sampled_batches(self, sampler: Sampler, epoch: int, seed: int) -> Iterator[Batch]:
        (rank, world), taken = self.ranks.get(required=False), 0
        for indices in sampler.batches(_native.sample_seed(seed, epoch, SAMPLER_POSITION)):
            yield indices, range(taken * world + rank, (taken + len(indices)) * world, world)
            taken += len(indices)

    def _sampled_pass(self, sampler: Sampler, one: Pass, seed: int) -> tuple[Iterator[Batch], int]:
        """As in a shuffled order, earlier looks move a later batch to the front. So a pass that
        turns out to be no look still has the draw that other ranks and a resumed job have."""

        def drawn(seed: int) -> Iterator[Batch]:
            batches = self._sampled_batches(sampler, one.start.epoch, seed)
            return itertools.islice(batches, one.start.cursor[0], None)

        if 0 < one.turn <= MAX_SAMPLER_TURN and sampler.is_shuffled:
            usual = _variant(seed, one.twin, 0)
            batches = drawn(usual)
            head = list(itertools.islice(batches, one.turn + 1))
            if len(head) > one.turn:
                return itertools.chain([head.pop()], head, batches), usual
        seed = _variant(seed, one.twin, one.turn)
        return drawn(seed), seed

    def begin(self, outer: int | None, has_gradients: bool) -> tuple[Pass, Iterator[Batch], int]:
        """A new pass, its batches, and the seed of what is random in it."""
        sampler, seed = self.sampler, self.seed.get()
        if sampler is not None:
            self._follow_sampler_epoch(sampler)
        for kind in [READING] if has_gradients else [READING, EVALUATING]:
            self.ranks.join(kind)
        one = Pass(*self.position.begin(outer, has_gradients))
        start = one.start
        if start.is_over:
            return one, iter(()), seed
        if sampler is not None:
            return one, *self._sampled_pass(sampler, one, seed)

        # Only a shuffled order can give a look another batch. Others get other random numbers.
        one.seed = seed = _variant(seed, one.twin, 0 if self._is_shuffled else one.turn)
        if self.mixing is not None:
            one.progress = self.mixing.progress_at(start, self._consumed_by_epoch(), one.turn)
        one.steps = steps = self._steps(start, seed, one.progress)
        one.first_step = one.turn % len(steps) if self._is_shuffled and len(steps) else 0
        if not one.first_step:
            return one, steps, seed
        later = Place(start.epoch, steps.cursor_after(one.first_step))
        first = next(self._steps(later, seed, one.progress))
        others = (batch for step, batch in enumerate(steps) if step != one.first_step)
        return one, itertools.chain([first], others), seed

    def follow_weights(self, one: Pass) -> Iterator[Batch] | None:
        """The rest of a pass's batches, if the weights of its mix have changed since its last."""
        if self.mixing is None or one.progress is None or not self.mixing.is_outdated(one.progress):
            return None
        # Until then, the steps that have been taken are not the epoch's first.
        if one.handed <= one.first_step:
            raise RuntimeError(CHANGED_AMONG_LOOKS)
        place = Place(one.start.epoch, one.reached())
        one.progress = self.mixing.reweighted(one.progress, place.cursor[0])
        occasion = f"weights at sample {place.cursor[0]} of epoch {place.epoch}, {Ranks.changes}"
        self.ranks.agree(occasion, lambda: _describe_mix(one))
        return self._steps(place, one.seed, one.progress)

    def hand_over(self, one: Pass, is_last: bool) -> None:
        """Notes that the caller has taken one more batch of a pass."""
        reached = one.reached()
        self.position.hand_over(one.id, reached, is_last)
        if self.mixing is not None and one.progress and self.position.latest() == one.id:
            # One batch is all that some epochs are given, and all that some resumed ones have left.
            is_chosen = self._chosen_epoch == one.start.epoch or one.start.cursor[0] > 0
            is_first = one.handed == 1
            consumed = reached[0] if not is_first or (is_chosen and not one.turn) else None
            self.mixing.note(one.id, one.progress, consumed, is_first and not one.turn)

    def finish(self, one: Pass) -> None:
        """Notes that a pass has run out."""
        if (
            self.mixing
            and one.progress
            and one.steps is not None
            and self.position.latest() == one.id
        ):
            reached = one.steps.cursor_after(one.steps.global_len())[0]
            self.mixing.note(one.id, one.progress, reached, False)
        self.position.finish(one.id)

    def _follow_sampler_epoch(self, sampler: Sampler) -> None:
        loaded, start = self._loaded_sampler_epoch, self.position.start()
        if self.sets_sampler_epoch:
            sampler.set_epoch(self.position.epoch())
        elif start.cursor[0] and loaded is not None and sampler.epoch not in (None, loaded):
            # A loaded position means nothing in another of the sampler's epochs.
            self.position.move_to(Place(start.epoch + 1))
        self._loaded_sampler_epoch = None

    def workers_seed(self, one: Pass, seed: int) -> int:
        """What torch derives the workers' seeds from. Each epoch and rank has its own."""
        rank = self.ranks.get(required=False)[0]
        return _native.sample_seed(seed, one.start.epoch, WORKERS_POSITION + rank) ^ one.first_step

    def skip_to(self, step: int) -> None:
        """Makes the next pass start after `step` steps of the present epoch."""
        start = Place(self.position.epoch())
        if step and self.sampler is not None:
            self.position.move_to(Place(start.epoch, (step, [])))
        elif step:
            cursor = self._steps(start, self.seed.get()).cursor_after(step)
            self.position.move_to(Place(start.epoch, cursor))

    def check(self) -> None:
        """Raises or warns about what is wrong with a pass before it starts."""
        # A `Subset`'s indices may have been changed since the last pass.
        self._fingerprint = None
        world = self.ranks.get(required=self.sampler is None and not awaits_framework())[1]
        if self._are_speeds_loaded and len(self.speeds) != world:
            self.speeds = []
        self.ranks.agree(f"change {Ranks.changes}", self.describe)
        if self._is_shuffled:
            self.seed.warn_if_not_agreed()
        if self.is_by_piles:
            step_samples = min((self.batch_size or 1) * world, len(self.dataset))
            for source in _tree.sources(self.dataset):
                if warning := source._table.mix_warning(self.shuffle, step_samples):
                    warnings.warn(warning, stacklevel=3)

    def check_running(self) -> None:
        """A pass has gone past its first batch, so it is no look by one rank alone."""
        self.ranks.get(required=self.sampler is None)
        self.ranks.agree("running", self.describe)
        if self._shares_a_draw and not self.seed.is_given:
            self.ranks.agree_on_name()

    def check_whole_pass(self, one: Pass) -> None:
        """Raises if the ranks have just gone through different epochs, or parts of one."""
        if self.sampler is not None and not self._shares_a_draw:
            return
        self._whole_passes += 1
        epoch = f" of epoch {one.start.epoch}" if self._shares_a_draw else ""
        occasion = f"pass {self._whole_passes} after set_epoch({self._chosen_epoch})"
        began = f"began at sample {one.start.cursor[0]}{epoch}"
        self.ranks.agree(occasion, lambda: began + _describe_mix(one))

    def check_evaluation(self, has_gradients: bool) -> None:
        """At the end of a pass that may have been for a metric, other ranks must have the rest."""
        if self.sampler is not None and not self.sampler.is_split:
            return
        if not (has_gradients and self._shares_a_draw):
            self.ranks.require_other_readers(READING if has_gradients else EVALUATING)

    def describe(self) -> str:
        """The last line is what ranks must have in common."""
        settings = self._identity(is_quick=True)
        if self.sampler is None:
            layout = self._node_layout() or ""
            settings += f", seed {self.seed.get()}, speeds {self.speeds} {layout}"
            if self.mixing is not None and self.mixing.mix is not None:
                settings += f", weights {sorted(self.mixing.mix.weights.items())}"
            if self.weights is not None:
                settings += f", weights {self.weights.digest}"
        elif self._shares_a_draw:
            settings += f", seed {self.seed.get()}"
        return f"paths and versions {_versions.versions(self.dataset)}\nsamples {settings}"

    def set_epoch(self, epoch: int) -> None:
        if not 0 <= epoch < 1 << 63:
            raise ValueError(f"invalid epoch {epoch}: it must fit 63 bits and not be negative")
        if self.sampler is not None:
            self.sampler.set_epoch(epoch)
        self.position.set_epoch(epoch)
        self._chosen_epoch, self._whole_passes = epoch, 0

    def _settings(self) -> dict[str, Any]:
        """The settings that a position in mid-epoch depends on."""
        settings: dict[str, Any] = {"shuffle": self.shuffle, "nearest": self.balance == "nearest"}
        if self.sampler is not None:
            settings["sampler"] = [self.batch_size or 1, self.ranks.get(required=False)[1]]
        if self.weights is not None:
            settings["weights"] = [self.weights.digest, self._epoch_samples()]
        if self.mixing is not None:
            settings["mix"] = True
        return settings | self._node_layout()

    def state_dict(self, *, forgets_pass: bool = False) -> dict[str, Any]:
        """With `forgets_pass`, a job resumes with a whole epoch, and not where it left a pass."""
        place = Place(self.position.epoch()) if forgets_pass else self.position.place()
        sampler = self.sampler
        state = {
            "format": STATE_FORMAT,
            "epoch": place.epoch,
            "position": place.cursor[0],
            "phases": [[end, size, list(speeds)] for end, size, speeds in place.cursor[1]],
            "follows_last_step": place.follows_last_step,
            "is_stepping": self.position.is_stepping(),
            "sampler_epoch": place.epoch if not sampler or sampler.epoch is None else sampler.epoch,
            "is_sampler_split": sampler is not None and sampler.is_split,
            "seed": self.seed.get(),
            "speeds": list(self.speeds),
            "settings": self._settings(),
            **_versions.describe(self.dataset, self._identity()),
        }
        if self.mixing is not None:
            latest = self.position.latest()
            state["mix"] = self.mixing.state(place, latest, self._consumed_by_epoch())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != STATE_FORMAT:
            raise ValueError(f"this is not a phdfs loader's state of format {STATE_FORMAT}")
        # An epoch that was begun where no framework overruled `shuffle` must end in its order.
        is_as_asked = state["position"] and state["settings"]["shuffle"] == self.asked_shuffle
        loaded = replace(
            self, must_shuffle=self.must_shuffle and not is_as_asked, _fingerprint=None
        )
        if state["position"] and state["settings"] != loaded._settings():
            raise ValueError(
                f"the state was saved in mid-epoch with {state['settings']}, and this loader has "
                f"{loaded._settings()}"
            )
        loaded._open_versions_of(state)
        self.must_shuffle, self._fingerprint = loaded.must_shuffle, loaded._fingerprint
        phases = [(end, size, list(speeds)) for end, size, speeds in state["phases"]]
        place = Place(state["epoch"], (state["position"], phases), state["follows_last_step"])
        self.position.load(place, state.get("is_stepping", False))
        if self.mixing is not None:
            self.mixing.load(state.get("mix"), place)
        self.seed.set(state["seed"])
        Ranks.changes += 1
        if self.sampler is not None:
            self._resume_sampler(self.sampler, state)
        if self.balance == "nearest" and len(self.speeds) in (0, len(state["speeds"])):
            self.speeds, self._are_speeds_loaded = list(state["speeds"]), True

    def _open_versions_of(self, state: Mapping[str, Any]) -> None:
        if self.mixing is not None and self.mixing.mix is not None and "mix" in state:
            self.mixing.open_versions_of(state["mix"])
            return
        given = {"has_sampler": self.sampler is not None, "has_weights": self.weights is not None}
        with _versions.opened_as(self.dataset, state, self._identity, **given):
            pass

    def _resume_sampler(self, sampler: Sampler, state: Mapping[str, Any]) -> None:
        sampler.set_epoch(state["sampler_epoch"])
        self._loaded_sampler_epoch = state["sampler_epoch"]
        if not state["position"]:
            return
        # The position counts batches, and so holds only if they are shared out as they were.
        sampler.is_split = state.get("is_sampler_split", False)
        if not sampler.repeats_itself():
            warnings.warn(
                "Unless its generator is as it was when the epoch began, this random sampler draws "
                "anew, and the rest of this epoch repeats and misses samples. `shuffle=True` "
                "resumes exactly.",
                stacklevel=4,
            )

    def set_speeds(self, speeds: Iterable[float]) -> None:
        listed = [float(speed) for speed in itertools.islice(speeds, MAX_RANKS + 1)]
        if len(listed) > MAX_RANKS:
            raise ValueError(f"invalid speeds: a job can have at most {MAX_RANKS} ranks")
        if listed and self.balance != "nearest":
            raise ValueError('`speeds` needs balance="nearest"')
        self.speeds, self._are_speeds_loaded = listed, False
