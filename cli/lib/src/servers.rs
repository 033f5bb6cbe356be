//! What only the full binary can do, because it takes the nodes' code and RocksDB.

use std::{ffi::OsString, path::Path};

use anyhow::{Error, Result, anyhow};
use clap::{Args, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::Context;

/// The commands that make and run nodes, and the work on a stopped namenode's disk.
pub trait Servers: Subcommand {
    /// Is called before any thread starts. Gives the least important logs that are printed by default.
    fn prepare(&self) -> LevelFilter;

    /// Runs the command.
    fn run(self, cx: &Context) -> impl Future<Output = Result<()>>;

    /// Saves the namespace of the stopped namenode with this `config` to `backup`.
    fn salvage(config: &Path, backup: &Path) -> Result<()>;

    /// Fills the empty data directory of the namenode with this `config` from `backup`.
    fn restore(config: &Path, backup: &Path) -> Result<()>;
}

/// Takes the place of the servers, and says how to get them.
#[derive(Subcommand)]
pub enum ClientOnly {
    /// Start a temporary cluster and measure it (needs the full binary)
    Demo(Unread),
    /// Run a cluster on this machine (needs the full binary)
    Dev(Unread),
    /// Make a real cluster's certificates and configs (needs the full binary)
    Init(Unread),
    /// Run a namenode (needs the full binary)
    Namenode(Unread),
    /// Run a datanode (needs the full binary)
    Datanode(Unread),
}

#[derive(Args)]
pub struct Unread {
    #[arg(hide = true, allow_hyphen_values = true)]
    _arguments: Vec<OsString>,
}

fn needs_full_binary() -> Error {
    anyhow!(
        "this is the Python package's `phdfs`, which has no servers. Get the full binary with \
         `cargo install --locked --path cli` in a checkout of phdfs, or from a release's archive. \
         If you have it, call it by its path, or put its directory first on PATH"
    )
}

impl Servers for ClientOnly {
    fn prepare(&self) -> LevelFilter {
        LevelFilter::WARN
    }

    async fn run(self, _: &Context) -> Result<()> {
        Err(needs_full_binary())
    }

    fn salvage(_: &Path, _: &Path) -> Result<()> {
        Err(needs_full_binary())
    }

    fn restore(_: &Path, _: &Path) -> Result<()> {
        Err(needs_full_binary())
    }
}
