//! `phdfs._native`: the client's types, as the Python package needs them. `_native.pyi` lists them.
#![cfg(feature = "extension")]

mod batches;
mod changes;
mod draws;
mod listing;
mod position;
mod process;
mod schedule;
mod shape;
mod steps;
mod store;
mod table;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        batches::{Concat, Consumer, Lookahead},
        changes::{History, Writer},
        draws::{Mix, Weights},
        listing::{Listing, is_macos_file},
        position::{Place, Position},
        process::{limit_memory, pause, resume, run_command},
        schedule::Scheduler,
        steps::{Planner, Steps, keeps_piles_together, sample_seed, shuffle_name},
        store::Store,
        table::Table,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
