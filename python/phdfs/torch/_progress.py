"""How far a loader has come, and where its next pass starts. Nothing here depends on torch.

A *pass* is one iterator over a loader. Scripts end passes in three ways:

- A pass that runs out ends its epoch.
- A pass that is left after two or more batches ends its epoch too, so that the next is shuffled
  afresh. The saved state still points at the batch where it stopped.
- A pass that is left after one batch is a *look*. It costs no epoch, because a script may inspect
  a batch on one rank only. But a script may also take every step from a new iterator, and the two
  cannot be told apart in advance. So the pass after one look starts with the same batch, and each
  further look moves on by one batch: see `Pass.turn`.

A script may also evaluate on its training loader. So a pass without gradients, on a loader that has
been trained on, goes through all samples and changes neither the epoch nor the position.
"""

from dataclasses import dataclass, field

from .. import _native

# The `Pass.twin` of evaluations starts here, above that of any pass in a `zip`.
FIRST_EVALUATION = 1 << 31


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

    def next_epoch(self) -> "Place":
        return Place(self.epoch + 1, follows_last_step=True)


@dataclass(eq=False)
class Pass:
    """One iterator's way through the batches from `start` on."""

    start: Place
    # The looks that came directly before it.
    looks: int
    # The value of `Progress.generation` when it began.
    generation: int
    # Not 0 if it runs beside another pass, as in `zip(loader, loader)`, or evaluates on a training
    # loader. It then has an order of its own, and does not count as progress.
    twin: int = 0
    # Absent under the caller's sampler.
    steps: _native.Steps | None = None
    # The step whose batch is moved to the front. The others follow in order, so a pass that turns
    # out to be no look still has the samples that the other ranks leave to it.
    first_step: int = 0
    handed: int = 0
    has_last_step: bool = False
    is_open: bool = True
    has_gradients: bool = True
    # `set_epoch` has asked for its epoch again.
    is_repeated: bool = False
    # The looks and the twins that began while it was open.
    inner_looks: int = 0
    twins: int = 0

    @property
    def turn(self) -> int:
        """How many batches the looks before it have used up. The first look uses up none."""
        return max(self.looks - 1, 0)

    def place(self) -> Place:
        if self.has_last_step:
            return self.start.next_epoch()
        if self.steps is None:
            return Place(self.start.epoch, self.start.position + self.handed)
        taken = self.first_step + 1 if self.handed == 1 else self.handed
        return Place(self.start.epoch, *self.steps.cursor_after(taken))


@dataclass
class Progress:
    """The epoch and position of one loader."""

    # Where the next pass starts and the looks before it, unless `latest` says otherwise.
    start: Place = field(default_factory=lambda: Place(0))
    looks: int = 0
    # The pass that handed over a batch last, until it runs out.
    latest: Pass | None = None
    # Grows when the caller chooses another place. Older passes then no longer count.
    generation: int = 0
    _loaded: Place | None = None
    # A pass with gradients has gone beyond a look.
    _is_trained_on: bool = False
    # The caller has said where the next pass starts, so it counts whether or not it trains.
    _is_chosen: bool = False
    # Those since the last step of training.
    _evaluations: int = 0

    def __getstate__(self) -> dict[str, object]:
        start, looks = self._next_start()
        return {**vars(self), "start": start, "looks": looks, "latest": None}

    @property
    def epoch(self) -> int:
        """The epoch of the pass under way, or else that of the next."""
        if self.latest and self.latest.is_open and not self.latest.has_last_step:
            return self.latest.start.epoch
        return self._next_start()[0].epoch

    @property
    def is_stepping(self) -> bool:
        """Whether the caller takes each step from a new iterator."""
        if self.latest:
            return self.latest.handed == 1 and self.latest.turn > 0
        return self.looks > 0

    def place(self) -> Place:
        """Where a resumed job would go on."""
        latest, place = self.latest, self.start
        if latest:
            place = latest.start if latest.is_repeated and not latest.is_open else latest.place()
        return place.next_epoch() if place.is_over else place

    def _next_start(self) -> tuple[Place, int]:
        latest = self.latest
        if latest is None:
            return self.start, self.looks
        if latest.is_repeated:
            return latest.start, 0
        if latest.handed > 1:
            return Place(latest.start.epoch + 1), latest.inner_looks
        if latest.has_last_step and latest.looks:
            return Place(latest.start.epoch + 1), 1
        return latest.start, latest.looks + 1 + latest.inner_looks

    def begin(self, latest_at_iter: Pass | None, has_gradients: bool) -> Pass:
        """Starts a pass. `latest_at_iter` is what `latest` was when its iterator was made."""
        other = self.latest
        if self._is_trained_on and not (has_gradients or self._is_chosen):
            # The order goes by the step of training, which ranks share. Their looks may differ.
            self._evaluations += 1
            twin = FIRST_EVALUATION + (other.handed % FIRST_EVALUATION if other else 0)
            return Pass(Place(self.epoch), self._evaluations, self.generation, twin=twin)
        if other and other is not latest_at_iter and other.is_open and not other.is_repeated:
            other.twins += 1
            return Pass(other.start, other.looks, self.generation, twin=other.twins)
        return Pass(*self._next_start(), self.generation, has_gradients=has_gradients)

    def _counts(self, one: Pass) -> bool:
        return one.generation == self.generation and not one.twin

    def handed_over(self, one: Pass, count: int, has_last_step: bool) -> None:
        one.handed, one.has_last_step = count, has_last_step
        if self._counts(one):
            self.latest, self._is_chosen, self._evaluations = one, False, 0
            self._is_trained_on |= one.has_gradients and count > 1

    def finish(self, one: Pass) -> None:
        if self._counts(one):
            self.start, self.looks = one.start.next_epoch(), 0
            self.latest = self._loaded = None
            self._is_trained_on |= one.has_gradients

    def close(self, one: Pass, outer: Pass | None) -> None:
        """After a look in the middle of the pass `outer`, that pass says where the job stands."""
        one.is_open = False
        is_look = self.latest is one and one.handed == 1
        if not (is_look and outer and outer.is_open and self._counts(outer)):
            return
        # A pass that stays at its first batch is itself a look, whose iterator was kept.
        if outer.handed > 1 or not outer.inner_looks:
            outer.inner_looks += 1
            self.latest = outer

    def move_to(self, place: Place, looks: int = 0) -> None:
        self.start, self.looks, self.latest = place, looks, None
        self.generation += 1
        self._is_chosen = True

    @property
    def loaded_epoch(self) -> int | None:
        """The epoch in which a state was saved, until a pass has run out since it was loaded."""
        return self._loaded.epoch if self._loaded else None

    def set_epoch(self, epoch: int) -> None:
        self._is_chosen = True
        if self.latest and self.latest.start.epoch == epoch:
            self.latest.is_repeated = True
        elif self.latest or self.start.epoch != epoch:
            loaded = self._loaded
            self.move_to(loaded if loaded and loaded.epoch == epoch else Place(epoch))

    def load(self, place: Place, is_stepping: bool) -> None:
        self._loaded = Place(place.epoch - 1, is_over=True) if place.follows_last_step else place
        self.move_to(place, looks=int(is_stepping))
