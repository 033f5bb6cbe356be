//! A loader's position. The client's `training/position.rs` has the rules.

use phdfs_client::training;
use phdfs_common::codec;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::steps::{PlainCursor, from_plain, to_plain};

#[pyclass(frozen, get_all, module = "phdfs._native")]
pub struct Place {
    epoch: u64,
    cursor: PlainCursor,
    follows_last_step: bool,
    is_over: bool,
}

#[pymethods]
impl Place {
    #[new]
    #[pyo3(signature = (epoch, cursor = (0, Vec::new()), follows_last_step = false))]
    fn new(epoch: u64, cursor: PlainCursor, follows_last_step: bool) -> Self {
        Self { epoch, cursor, follows_last_step, is_over: false }
    }
}

impl From<training::Place> for Place {
    fn from(
        training::Place { epoch, cursor, follows_last_step, is_over }: training::Place,
    ) -> Self {
        Self { epoch, cursor: to_plain(cursor), follows_last_step, is_over }
    }
}

impl From<&Place> for training::Place {
    fn from(&Place { epoch, ref cursor, follows_last_step, is_over }: &Place) -> Self {
        Self { epoch, cursor: from_plain(cursor.clone()), follows_last_step, is_over }
    }
}

#[pyclass(module = "phdfs._native")]
pub struct Position(training::Position);

#[pymethods]
impl Position {
    #[new]
    #[pyo3(signature = (pickled = None))]
    fn new(pickled: Option<&[u8]>) -> PyResult<Self> {
        let position = pickled.map(codec::decode).transpose();
        Ok(Self(
            position.map_err(|cause| PyValueError::new_err(cause.to_string()))?.unwrap_or_default(),
        ))
    }

    fn __getnewargs__(&self) -> (Vec<u8>,) {
        (codec::encode(&self.0.detached()),)
    }

    fn epoch(&self) -> u64 {
        self.0.epoch()
    }

    fn loaded_epoch(&self) -> Option<u64> {
        self.0.loaded_epoch()
    }

    fn is_stepping(&self) -> bool {
        self.0.is_stepping()
    }

    fn start(&self) -> Place {
        self.0.start().clone().into()
    }

    fn place(&self) -> Place {
        self.0.place().into()
    }

    fn latest(&self) -> Option<u64> {
        self.0.latest().map(|pass| pass.id)
    }

    fn is_open(&self, pass: Option<u64>) -> bool {
        pass.and_then(|pass| self.0.pass(pass)).is_some_and(|pass| pass.is_open)
    }

    /// If the latest pass was left before its end, whether it ran with gradients.
    fn left_with_gradients(&self) -> Option<bool> {
        self.0.latest().filter(|pass| !pass.is_open).map(|pass| pass.has_gradients)
    }

    /// The new pass's id, start, twin and turn.
    fn begin(&mut self, outer: Option<u64>, has_gradients: bool) -> (u64, Place, u64, u64) {
        let pass = self.0.begin(outer, has_gradients);
        (pass.id, pass.start.clone().into(), pass.twin, pass.turn())
    }

    fn hand_over(&mut self, pass: u64, reached: PlainCursor, is_last_step: bool) {
        self.0.hand_over(pass, from_plain(reached), is_last_step);
    }

    fn finish(&mut self, pass: u64) {
        self.0.finish(pass);
    }

    fn close(&mut self, pass: u64, outer: Option<u64>) {
        self.0.close(pass, outer);
    }

    fn move_to(&mut self, place: &Place) {
        self.0.move_to(place.into());
    }

    fn set_epoch(&mut self, epoch: u64) {
        self.0.set_epoch(epoch);
    }

    fn load(&mut self, place: &Place, is_stepping: bool) {
        self.0.load(place.into(), is_stepping);
    }
}
