//! Fetching ahead of a reader.
//!
//! [`engine`] runs a [`plan`]. A reader with no plan gets one made up for it: see [`guess`],
//! [`held`], [`cache`] and [`reader`].

mod cache;
mod engine;
mod guess;
mod held;
mod plan;
mod ranges;
mod reader;
mod streams;

use std::sync::Arc;

use bytes::Bytes;
pub(crate) use cache::GuessCache;
use engine::Engine;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
pub(crate) use held::{Found, Held, HeldFile};
use phdfs_common::path::Tree;
pub(crate) use plan::{Locality, Step};
pub use reader::Reader;
use streams::PathOf;
pub use streams::{Chunk, Chunks, Files};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Result,
    source::{PileSource, Want},
    stats::Counters,
    trace::Recorder,
};

type Fetched = Shared<BoxFuture<'static, Arc<Vec<Result<Bytes>>>>>;

/// What it takes to run plans.
#[derive(Clone)]
pub(crate) struct Fetcher {
    pub source: Arc<dyn PileSource>,
    pub runtime: Handle,
    pub budget_bytes: usize,
    /// What a reader with no plan may fill with guesses.
    pub guess_bytes: usize,
    pub counters: Arc<Counters>,
    pub trace: Option<Arc<Recorder>>,
}

impl Fetcher {
    /// Notes in the trace, if there is one, that a reader asked for a file by its path.
    pub fn record(&self, tree: &Tree, inner: &str) {
        if let Some(trace) = &self.trace {
            trace.record(tree, inner);
        }
    }

    /// Fetches `wants` in the background, until the handle is dropped.
    fn spawn(&self, wants: Vec<Want>) -> AbortOnDropHandle<Vec<Result<Bytes>>> {
        AbortOnDropHandle::new(self.runtime.spawn(self.source.clone().fetch(wants)))
    }

    /// The same for several readers to wait on. If the runtime stops, they get nothing.
    fn share(&self, wants: Vec<Want>) -> Fetched {
        self.spawn(wants).map(|files| Arc::new(files.unwrap_or_default())).boxed().shared()
    }

    /// Runs a plan. Without `path_of`, naming the file in an error is left to the caller.
    pub fn run(
        &self,
        plan: impl Iterator<Item = Step> + Send + 'static,
        locality: Locality,
        path_of: Option<PathOf>,
    ) -> Chunks {
        Chunks::new(Engine::of_plan(self, Box::new(plan), locality), path_of)
    }
}
