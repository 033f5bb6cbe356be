//! The front door. Each file here has one topic's methods, and hands the floors below what they need.

mod fork;
mod gateway;
mod health;
mod history;
mod operations;
mod read;
mod slots;
mod stored_file;
mod transfer;
mod tree;
mod users;
mod write;

use std::sync::Arc;

pub use fork::Pause;
pub use gateway::{KeyHolder, KeyHolders};
use phdfs_common::stored::Change;
pub use stored_file::StoredFile;

use crate::{Config, Result, Stats, connection::Connection, prefetch::GuessCache};

/// A connection to a cluster. Clones share connections, caches and statistics.
#[derive(Clone, derive_more::Debug)]
#[debug("Client({:?})", connection.config.namenodes)]
pub struct Client {
    connection: Connection,
    guesses: Arc<GuessCache>,
}

impl Client {
    /// Loads the certificates. Nodes are contacted when they are first needed.
    pub async fn connect(config: Config) -> Result<Self> {
        Ok(Self::on(Connection::new(config).await?))
    }

    fn on(connection: Connection) -> Self {
        Self { guesses: GuessCache::new(&connection, true), connection }
    }

    /// Makes a change whose outcome tells nothing more than that it was made.
    async fn submit(&self, change: Change) -> Result<()> {
        self.connection.namenodes.submit(change).await.map(drop)
    }

    /// For the worker and the gateway.
    #[doc(hidden)]
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// What this client and its clones have done so far.
    pub fn stats(&self) -> Stats {
        self.connection.counters.read()
    }

    /// Writes the reads so far to the [trace](crate::Config::trace), if there is one, and fails if
    /// any could not be recorded. Without this they get there within a moment, or when the client
    /// and its open datasets are dropped.
    pub async fn flush_trace(&self) -> Result<()> {
        let Some(trace) = self.connection.fetcher.trace.clone() else { return Ok(()) };
        tokio::task::spawn_blocking(move || trace.flush()).await?
    }
}
