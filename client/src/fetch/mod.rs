//! The one read engine.
//!
//! A reader hands a [`Fetcher`] a [`plan`]. The [`engine`] runs it ahead of the reader, within a
//! memory budget, against a [`source`] of piles. [`decompress`] restores what is compressed, and
//! [`streams`] gives the bytes back in plan order.

mod decompress;
mod engine;
mod plan;
mod source;
mod streams;
mod trace;

use std::{
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
};

use bytes::Bytes;
pub(crate) use decompress::DecoderCache;
use decompress::Decompressor;
pub(crate) use engine::AddStep;
use engine::Engine;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use phdfs_common::{
    path::Tree,
    stored::{FilePiece, Piece},
};
pub(crate) use plan::{Locality, PIECE_OVERHEAD_BYTES, PieceMap, Planned, Step};
pub(crate) use source::{ClusterSource, PieceRequest, PileSource, REQUEST_BYTES};
use streams::PathOf;
pub use streams::{Chunk, Chunks, Files};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
pub(crate) use trace::{Reads, Recorder};

use crate::{Result, config::default_memory_budget, error::Detail, stats::Counters};

/// A fetch that several readers may wait on.
pub(crate) type Fetched = Shared<BoxFuture<'static, Arc<Vec<Result<Bytes>>>>>;

/// What it takes to run plans.
#[derive(Clone)]
pub(crate) struct Fetcher {
    pub source: Arc<dyn PileSource>,
    pub decoder_cache: Arc<DecoderCache>,
    pub runtime: Handle,
    pub budget_bytes: usize,
    /// What a reader with no plan may fill with guesses.
    pub guess_bytes: usize,
    pub counters: Arc<Counters>,
    pub trace: Option<Arc<Recorder>>,
}

impl Fetcher {
    /// For piles on this machine, which the kernel reads ahead. It needs a tokio runtime.
    pub fn local(source: Arc<dyn PileSource>) -> Self {
        let (runtime, budget_bytes) =
            (Handle::current(), default_memory_budget().as_u64() as usize);
        Self {
            source,
            decoder_cache: Arc::default(),
            runtime,
            budget_bytes,
            guess_bytes: 0,
            counters: Arc::default(),
            trace: None,
        }
    }

    /// Notes in the trace, if there is one, that a reader asked for a file by its path.
    pub fn record(&self, tree: &Tree, inner: &str) {
        if let Some(trace) = &self.trace {
            trace.record(tree, inner);
        }
    }

    fn decompressor(&self) -> Decompressor {
        let (source, cache) = (self.source.clone(), self.decoder_cache.clone());
        Decompressor { source, cache, runtime: self.runtime.clone() }
    }

    /// Gives each want's bytes, in the order asked.
    fn fetch(&self, wants: Vec<PieceRequest>) -> BoxFuture<'static, Vec<Result<Bytes>>> {
        match wants.iter().any(|want| want.compression.is_some()) {
            true => self.decompressor().fetch(wants).boxed(),
            false => self.source.clone().fetch(wants),
        }
    }

    /// A `range` of the file's bytes in `piece`, from all its `stored` bytes. Any executor may
    /// await it.
    pub async fn extract(
        &self,
        piece: FilePiece,
        stored: Bytes,
        range: Range<u32>,
    ) -> Result<Bytes> {
        if piece.compression.is_none() {
            return Ok(stored.slice(range.start as usize..range.end as usize));
        }
        // Boxed, so that the future of an uncompressed read stays small.
        Box::pin(self.decompressor().extract(&PieceRequest { range, ..piece.into() }, stored)).await
    }

    /// Fetches `wants` in the background, until the handle is dropped.
    fn spawn(&self, wants: Vec<PieceRequest>) -> AbortOnDropHandle<Vec<Result<Bytes>>> {
        AbortOnDropHandle::new(self.runtime.spawn(self.fetch(wants)))
    }

    /// Fetches the stored bytes of `pieces` for several readers to wait on, who then
    /// [extract](Self::extract) what they want. If the runtime stops, they get nothing.
    pub fn share(&self, pieces: impl IntoIterator<Item = Piece>) -> Fetched {
        let wants = pieces.into_iter().map(PieceRequest::from).collect();
        self.spawn(wants).map(|files| Arc::new(files.unwrap_or_default())).boxed().shared()
    }

    /// Runs a plan. Without `path_of`, naming the file in an error is left to the caller.
    pub fn run(
        &self,
        plan: impl Iterator<Item: Into<Planned> + 'static> + Send + 'static,
        locality: Locality,
        path_of: Option<PathOf>,
    ) -> Chunks {
        Chunks::new(Engine::of_plan(self, Box::new(plan.map(Into::into)), locality), path_of)
    }

    /// Reads the part of a file that lies within `range`, asking for all of it at once.
    pub async fn read_range(
        &self,
        pieces: impl IntoIterator<Item = FilePiece>,
        range: &impl RangeBounds<u64>,
    ) -> Result<Bytes> {
        let wants: Vec<_> = PieceMap::new(pieces).wants(within(range, u64::MAX)).collect();
        if wants.len() > 1 {
            let mut files = self.run(Step::of_wants(0, wants), Locality::Any, None).into_files();
            return files.next().await.unwrap_or(Err(Detail::Cancelled.into()));
        }
        let fetched = self.counters.waiting(self.fetch(wants)).await;
        fetched.into_iter().next().unwrap_or(Ok(Bytes::new()))
    }
}

/// The part of `range` that a file of `size` has.
pub(crate) fn within(range: &impl RangeBounds<u64>, size: u64) -> Range<u64> {
    let edge = |bound: Bound<&u64>, is_end: bool| match bound {
        Bound::Unbounded => u64::from(is_end) * size,
        Bound::Included(&at) => at.saturating_add(is_end.into()).min(size),
        Bound::Excluded(&at) => at.saturating_add((!is_end).into()).min(size),
    };
    edge(range.start_bound(), false)..edge(range.end_bound(), true)
}
