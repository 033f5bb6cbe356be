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
        process::{limit_memory, pause, resume},
        schedule::Scheduler,
        steps::{Planner, Steps, keeps_piles_together, sample_seed, shuffle_name},
        store::Store,
        table::Table,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Prints the client's warnings on stderr, such as what a stalled call is waiting for.
    /// `PHDFS_LOG` chooses others, as it does for the command.
    #[pymodule_init]
    fn start_logs(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        use tracing_subscriber::EnvFilter;
        let filter = EnvFilter::try_from_env("PHDFS_LOG").unwrap_or_else(|_| "phdfs=warn".into());
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
        // It fails only if the module was initialised before.
        let _ = logs.with_writer(std::io::stderr).try_init();
        Ok(())
    }
}
