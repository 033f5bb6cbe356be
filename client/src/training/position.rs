//! How far a loader has come, and where its next pass starts. No I/O.
//!
//! A *pass* is one iterator over a loader. Scripts end passes in three ways:
//!
//! - A pass that runs out ends its epoch.
//! - A pass that is left after two or more batches ends its epoch too, so that the next is shuffled
//!   afresh. The saved state still points at the batch where it stopped.
//! - A pass that is left after one batch is a *look*. It costs no epoch, because a script may
//!   inspect a batch on one rank only. But a script may also take every step from a new iterator,
//!   and the two cannot be told apart in advance. So the pass after one look starts with the same
//!   batch, and each further look moves on by one batch: see [`Pass::turn`].
//!
//! A script may also evaluate on its training loader. So a pass without gradients, on a loader that
//! has been trained on, goes through all samples and changes neither the epoch nor the position.

use serde::{Deserialize, Serialize};

use super::Cursor;

/// The [`Pass::twin`] of evaluations starts here, above that of any pass in a `zip`.
const FIRST_EVALUATION: u64 = 1 << 31;

/// A point between two steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Place {
    /// The epoch.
    pub epoch: u64,
    /// The samples that all ranks have consumed, or the batches taken from the caller's sampler.
    pub cursor: Cursor,
    /// The epoch before has just ended, and the caller may not have moved on from it.
    pub follows_last_step: bool,
    /// Nothing of the epoch is left.
    pub is_over: bool,
}

impl Place {
    fn start_of(epoch: u64) -> Self {
        Self { epoch, ..Self::default() }
    }

    fn next_epoch(&self) -> Self {
        Self { follows_last_step: true, ..Self::start_of(self.epoch.saturating_add(1)) }
    }
}

/// One iterator's way through the batches from `start` on.
#[derive(Clone, Debug, Default)]
pub struct Pass {
    /// What [`Position`] knows it by.
    pub id: u64,
    /// Where it starts.
    pub start: Place,
    /// Not 0 if it runs beside another pass, as in `zip(loader, loader)`, or evaluates on a training
    /// loader. It then has an order of its own, and does not count as progress.
    pub twin: u64,
    /// It may train.
    pub has_gradients: bool,
    /// Its iterator is still there.
    pub is_open: bool,
    /// The looks that came directly before it.
    looks: u64,
    /// That of the [`Position`] when it began.
    generation: u64,
    reached: Cursor,
    handed: u64,
    has_last_step: bool,
    /// The caller has asked for its epoch again.
    is_repeated: bool,
    /// The looks and the twins that began while it was open.
    inner_looks: u64,
    twins: u64,
}

impl Pass {
    /// How many batches the looks before it have used up. The first look uses up none.
    pub fn turn(&self) -> u64 {
        self.looks.saturating_sub(1)
    }
}

/// The epoch and position of one loader.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    /// Where the next pass starts and the looks before it, unless `latest` says otherwise.
    start: Place,
    looks: u64,
    /// Those that are open, and the latest.
    #[serde(skip)]
    passes: Vec<Pass>,
    last_id: u64,
    /// The pass that handed over a batch last, until it runs out.
    #[serde(skip)]
    latest: Option<u64>,
    /// Grows when the caller chooses another place. Older passes then no longer count.
    generation: u64,
    loaded: Option<Place>,
    /// A pass with gradients has gone beyond a look.
    is_trained_on: bool,
    /// The caller has said where the next pass starts, so it counts whether or not it trains.
    is_chosen: bool,
    /// Those since the last step of training.
    evaluations: u64,
}

impl Position {
    /// A pass, for as long as it is open or the latest.
    pub fn pass(&self, id: u64) -> Option<&Pass> {
        self.passes.iter().find(|pass| pass.id == id)
    }

    fn pass_mut(&mut self, id: Option<u64>) -> Option<&mut Pass> {
        self.passes.iter_mut().find(|pass| Some(pass.id) == id)
    }

    /// A pass that is progress.
    fn counting(&self, id: u64) -> Option<&Pass> {
        self.pass(id).filter(|pass| pass.generation == self.generation && pass.twin == 0)
    }

    /// The pass that handed over a batch last, until it runs out.
    pub fn latest(&self) -> Option<&Pass> {
        self.pass(self.latest?)
    }

    /// The same without its passes, for another process.
    pub fn detached(&self) -> Self {
        let (start, looks) = self.next_start();
        Self { start, looks, passes: Vec::new(), latest: None, ..self.clone() }
    }

    /// The epoch of the pass under way, or else that of the next.
    pub fn epoch(&self) -> u64 {
        let under_way = self.latest().filter(|pass| pass.is_open && !pass.has_last_step);
        under_way.map_or_else(|| self.next_start().0.epoch, |pass| pass.start.epoch)
    }

    /// The epoch in which a state was saved, until a pass has run out since it was loaded.
    pub fn loaded_epoch(&self) -> Option<u64> {
        Some(self.loaded.as_ref()?.epoch)
    }

    /// The place that was last moved to, loaded, or reached by a pass that ran out.
    pub fn start(&self) -> &Place {
        &self.start
    }

    /// Whether the caller takes each step from a new iterator.
    pub fn is_stepping(&self) -> bool {
        self.latest().map_or(self.looks > 0, |pass| pass.handed == 1 && pass.turn() > 0)
    }

    /// Where a resumed job would go on.
    pub fn place(&self) -> Place {
        let place = match self.latest() {
            None => self.start.clone(),
            Some(pass) if pass.is_repeated && !pass.is_open => pass.start.clone(),
            Some(pass) if pass.has_last_step => pass.start.next_epoch(),
            Some(pass) => {
                Place { cursor: pass.reached.clone(), ..Place::start_of(pass.start.epoch) }
            }
        };
        if place.is_over { place.next_epoch() } else { place }
    }

    fn next_start(&self) -> (Place, u64) {
        let Some(pass) = self.latest() else { return (self.start.clone(), self.looks) };
        let next_epoch = Place::start_of(pass.start.epoch.saturating_add(1));
        match pass {
            Pass { is_repeated: true, .. } => (pass.start.clone(), 0),
            Pass { handed: 2.., .. } => (next_epoch, pass.inner_looks),
            Pass { has_last_step: true, looks: 1.., .. } => (next_epoch, 1),
            _ => (pass.start.clone(), pass.looks + 1 + pass.inner_looks),
        }
    }

    /// Starts a pass. `outer` is what was the latest when its iterator was made.
    pub fn begin(&mut self, outer: Option<u64>, has_gradients: bool) -> Pass {
        let ((mut start, mut looks), mut twin) = (self.next_start(), 0);
        if self.is_trained_on && !has_gradients && !self.is_chosen {
            // The order goes by the step of training, which ranks share. Their looks may differ.
            self.evaluations += 1;
            twin =
                FIRST_EVALUATION + self.latest().map_or(0, |pass| pass.handed % FIRST_EVALUATION);
            (start, looks) = (Place::start_of(self.epoch()), self.evaluations);
        } else if let Some(other) = self.pass_mut(self.latest)
            && Some(other.id) != outer
            && other.is_open
            && !other.is_repeated
        {
            other.twins += 1;
            (start, looks, twin) = (other.start.clone(), other.looks, other.twins);
        }
        self.last_id += 1;
        let (id, generation, latest) = (self.last_id, self.generation, self.latest);
        let pass = Pass {
            id,
            start,
            twin,
            looks,
            generation,
            has_gradients,
            is_open: true,
            ..Pass::default()
        };
        self.passes.retain(|pass| pass.is_open || Some(pass.id) == latest);
        self.passes.push(pass.clone());
        pass
    }

    /// Notes that a pass has handed over one more batch, after which the job stands at `reached`.
    pub fn hand_over(&mut self, id: u64, reached: Cursor, is_last_step: bool) {
        let Some(pass) = self.pass_mut(Some(id)) else { return };
        (pass.handed, pass.reached, pass.has_last_step) = (pass.handed + 1, reached, is_last_step);
        let is_training = pass.has_gradients && pass.handed > 1;
        if self.counting(id).is_some() {
            (self.latest, self.is_chosen, self.evaluations) = (Some(id), false, 0);
            self.is_trained_on |= is_training;
        }
    }

    /// Notes that a pass has run out.
    pub fn finish(&mut self, id: u64) {
        let Some(pass) = self.counting(id).cloned() else { return };
        (self.start, self.looks, self.latest, self.loaded) =
            (pass.start.next_epoch(), 0, None, None);
        self.is_trained_on |= pass.has_gradients;
    }

    /// Notes that a pass's iterator is gone. After a look in the middle of the pass `outer`, that
    /// pass says where the job stands.
    pub fn close(&mut self, id: u64, outer: Option<u64>) {
        let Some(pass) = self.pass_mut(Some(id)) else { return };
        pass.is_open = false;
        let is_look = pass.handed == 1 && self.latest == Some(id);
        // A pass that stays at its first batch is itself a look, whose iterator was kept.
        if let Some(outer) =
            self.pass_mut(outer.filter(|&id| is_look && self.counting(id).is_some()))
            && outer.is_open
            && (outer.handed > 1 || outer.inner_looks == 0)
        {
            outer.inner_looks += 1;
            self.latest = Some(outer.id);
        }
    }

    /// Has the next pass start at `place`.
    pub fn move_to(&mut self, place: Place) {
        (self.start, self.looks, self.latest, self.is_chosen) = (place, 0, None, true);
        self.generation += 1;
    }

    /// Chooses the next pass's epoch. A loaded place in that epoch is kept.
    pub fn set_epoch(&mut self, epoch: u64) {
        self.is_chosen = true;
        if let Some(pass) = self.pass_mut(self.latest).filter(|pass| pass.start.epoch == epoch) {
            pass.is_repeated = true;
        } else if self.latest.is_some() || self.start.epoch != epoch {
            let loaded = self.loaded.clone().filter(|place| place.epoch == epoch);
            self.move_to(loaded.unwrap_or(Place::start_of(epoch)));
        }
    }

    /// Goes on from what [`Position::place`] and [`Position::is_stepping`] gave.
    pub fn load(&mut self, place: Place, is_stepping: bool) {
        let ended = place.epoch.checked_sub(1).filter(|_| place.follows_last_step);
        let ended = ended.map(|epoch| Place { is_over: true, ..Place::start_of(epoch) });
        self.loaded = ended.or(Some(place.clone()));
        self.move_to(place);
        self.looks = is_stepping.into();
    }
}

#[cfg(test)]
mod tests;
