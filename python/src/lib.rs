//! `phdfs._native`: the client's types, as the Python package needs them. `_native.pyi` lists them.
#![cfg(feature = "extension")]

mod batches;
mod process;
mod schedule;
mod steps;
mod store;
mod table;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        batches::{Consumer, Lookahead},
        process::{limit_memory, pause, resume},
        schedule::Scheduler,
        steps::{Planner, Steps, sample_seed, shuffle_name},
        store::Store,
        table::Table,
    };
}
