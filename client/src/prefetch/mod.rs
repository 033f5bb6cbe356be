//! Fetching ahead of a reader.
//!
//! A *plan* is a list of files in the order they will be wanted. The prefetcher cuts it into
//! *windows*, and keeps as many windows in flight as its memory budget holds. Within a window the
//! order is free, so the source sorts it by pile and asks for many entries at once. When a window
//! has arrived its files are handed out in plan order, as slices of the replies' buffers, and its
//! share of the budget goes to the next window.
//!
//! - No byte is fetched twice, and none that the plan does not name.
//! - The first windows are small, so the first file does not wait for many megabytes.
//! - The budget covers what has not been handed out. A reader that keeps a file keeps the
//!   megabyte-sized buffer around it alive, and should copy small files that it keeps for long.
//! - A file that cannot be read is an error in its place, and the plan goes on after it.
//!
//! A reader with no plan gets one made up for it: see [`guess`], [`held`], [`cache`] and [`reader`].

mod cache;
mod guess;
mod held;
mod ranges;
mod reader;

use std::{collections::VecDeque, iter::Peekable, sync::Arc, vec};

use bytes::Bytes;
pub(crate) use cache::GuessCache;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
pub(crate) use held::{Found, Held, HeldFile};
use phdfs_common::{
    content_hash::{ContentHash, ContentHasher},
    path::Tree,
    wire::Piece,
};
pub use reader::Reader;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Error, Result,
    error::Detail,
    source::{PileSource, Want},
    stats::Counters,
    trace::Recorder,
};

const WINDOWS_PER_BUDGET: usize = 16;
/// Only pieces smaller than this gain enough from lying side by side in a request to be worth a
/// larger window, which falls out of the processor's cache before it is handed over.
const SMALL_PIECE_BYTES: usize = 32 << 10;
const FIRST_WINDOW_BYTES: usize = 512 << 10;
/// What the bookkeeping for one piece takes, so that tiny files count against the budget too.
const PIECE_OVERHEAD_BYTES: usize = 256;

/// One piece of a plan.
pub(crate) struct Step {
    want: Want,
    part: Part,
    /// Ending a window before this step keeps whole piles in one window.
    pub is_boundary: bool,
}

#[derive(Clone, Copy)]
struct Part {
    file: usize,
    bytes_after: u64,
}

impl Step {
    /// The steps that read a whole file. The plan's maker says what the number `file` means.
    pub fn of_file(
        file: usize,
        size: u64,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> impl Iterator<Item = Self> {
        Self::of_parts(file, size, pieces.into_iter().map(Want::from))
    }

    /// The steps that read `wants` as if they were a file.
    pub fn of_wants(file: usize, wants: Vec<Want>) -> impl Iterator<Item = Self> {
        let size = wants.iter().map(|want| want.range.len() as u64).sum();
        Self::of_parts(file, size, wants.into_iter())
    }

    fn of_parts(
        file: usize,
        size: u64,
        wants: impl Iterator<Item = Want>,
    ) -> impl Iterator<Item = Self> {
        wants.scan(size, move |bytes_after, want| {
            *bytes_after = bytes_after.saturating_sub(want.range.len() as u64);
            Some(Self { want, part: Part { file, bytes_after: *bytes_after }, is_boundary: false })
        })
    }

    fn cost(&self) -> usize {
        self.want.range.len() + PIECE_OVERHEAD_BYTES
    }
}

/// Names a plan's file by its number.
pub(crate) type PathOf = Box<dyn Fn(usize) -> String + Send>;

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

/// How a plan relates to the piles.
#[derive(Clone, Copy)]
pub(crate) enum Locality {
    /// It jumps about or runs straight through, so large windows would gain nothing.
    Any,
    /// It shuffles a few piles at a time, and marks where it moves on to the next few. The
    /// datanodes are told, and read each pile from disk in one go.
    Clustered,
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
        let max_window_bytes = match locality {
            Locality::Any => self.budget_bytes / WINDOWS_PER_BUDGET,
            Locality::Clustered => self.budget_bytes / 3,
        };
        Chunks {
            fetcher: self.clone(),
            plan: (Box::new(plan) as Box<dyn Iterator<Item = Step> + Send>).peekable(),
            path_of,
            locality,
            window_bytes: FIRST_WINDOW_BYTES.min(max_window_bytes),
            max_window_bytes,
            in_flight: VecDeque::new(),
            arrived: Vec::new().into_iter().zip(Vec::new()),
            arrived_cost: 0,
            spent_bytes: 0,
            failed_file: None,
        }
    }
}

struct Window {
    parts: Vec<Part>,
    cost: usize,
    fetch: AbortOnDropHandle<Vec<Result<Bytes>>>,
}

/// A run of one file's bytes, at most 4 MiB.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chunk {
    /// Which file: its number in the dataset, or its position in the list of paths.
    pub file: usize,
    /// The bytes.
    pub data: Bytes,
    /// How much of the file is still to come. It is 0 in the last chunk only.
    pub bytes_after: u64,
}

/// Files in the order asked for, each as one or more chunks, so that a file of any size passes
/// through bounded memory.
pub struct Chunks {
    fetcher: Fetcher,
    plan: Peekable<Box<dyn Iterator<Item = Step> + Send>>,
    path_of: Option<PathOf>,
    locality: Locality,
    window_bytes: usize,
    max_window_bytes: usize,
    in_flight: VecDeque<Window>,
    arrived: std::iter::Zip<vec::IntoIter<Part>, vec::IntoIter<Result<Bytes>>>,
    arrived_cost: usize,
    spent_bytes: usize,
    /// The file whose remaining chunks are being passed over.
    failed_file: Option<usize>,
}

impl Chunks {
    /// The next chunk. An error names its file and stands for the rest of it; the next file follows.
    ///
    /// Dropping the future before it is ready loses nothing.
    pub async fn next(&mut self) -> Option<Result<Chunk>> {
        loop {
            let Some((Part { file, bytes_after }, outcome)) = self.arrived.next() else {
                self.await_window().await?;
                continue;
            };
            let is_passed_over = self.failed_file == Some(file);
            if is_passed_over || outcome.is_err() {
                self.failed_file = (bytes_after > 0).then_some(file);
            }
            if !is_passed_over {
                let outcome = outcome.map_err(|error| self.name(error, file));
                return Some(outcome.map(|data| Chunk { file, data, bytes_after }));
            }
        }
    }

    fn name(&self, error: Error, file: usize) -> Error {
        match &self.path_of {
            Some(path_of) => error.reading(path_of(file)),
            None => error,
        }
    }

    async fn await_window(&mut self) -> Option<()> {
        self.spent_bytes -= std::mem::take(&mut self.arrived_cost);
        self.top_up();
        let fetched = self.fetcher.counters.waiting(&mut self.in_flight.front_mut()?.fetch).await;
        let Window { parts, cost, .. } = self.in_flight.pop_front()?;
        let outcomes = fetched.unwrap_or_else(|stop| vec![Err(Error::from(stop)); parts.len()]);
        self.arrived = parts.into_iter().zip(outcomes);
        self.arrived_cost = cost;
        Some(())
    }

    fn top_up(&mut self) {
        while let Some(first) = self.plan.peek() {
            let most = self.window_bytes.max(first.cost());
            if self.spent_bytes + most > self.fetcher.budget_bytes && !self.in_flight.is_empty() {
                return;
            }
            let (mut wants, mut parts, mut cost) = (Vec::new(), Vec::new(), 0);
            let usual = self.fetcher.budget_bytes / WINDOWS_PER_BUDGET;
            while let Some(step) = self.plan.next_if(|step| {
                let is_enough = cost > usual && cost >= wants.len() * SMALL_PIECE_BYTES;
                cost + step.cost() <= most && !is_enough && !(step.is_boundary && cost > most / 4)
            }) {
                cost += step.cost();
                parts.push(step.part);
                let expects_rest = matches!(self.locality, Locality::Clustered);
                wants.push(Want { expects_rest, ..step.want });
            }
            self.spent_bytes += cost;
            self.window_bytes = (self.window_bytes * 4).min(self.max_window_bytes);
            self.in_flight.push_back(Window { parts, cost, fetch: self.fetcher.spawn(wants) });
        }
    }

    /// Reads the next file to its end, and gives the hash of its contents.
    pub(crate) async fn hash_next_file(&mut self) -> Result<ContentHash> {
        let mut hasher = ContentHasher::default();
        loop {
            let chunk = self.next().await.ok_or(Detail::Cancelled)??;
            hasher.update(&chunk.data);
            if chunk.bytes_after == 0 {
                return Ok(hasher.finish());
            }
        }
    }

    /// Joins each file's chunks.
    pub(crate) fn into_files(self) -> Files {
        Files { chunks: self, partial: Vec::new() }
    }
}

/// Whole files, in the order asked for.
pub struct Files {
    chunks: Chunks,
    partial: Vec<u8>,
}

impl Files {
    /// The next file's contents. An error names its file, and the next file follows.
    ///
    /// Dropping the future before it is ready loses nothing.
    pub async fn next(&mut self) -> Option<Result<Bytes>> {
        loop {
            let chunk = self.chunks.next().await?;
            match chunk.and_then(|chunk| self.join(chunk)) {
                Ok(None) => {}
                Ok(Some(file)) => return Some(Ok(file)),
                Err(error) => {
                    self.partial = Vec::new();
                    return Some(Err(error));
                }
            }
        }
    }

    fn join(&mut self, Chunk { file, data, bytes_after }: Chunk) -> Result<Option<Bytes>> {
        if bytes_after == 0 && self.partial.is_empty() {
            return Ok(Some(data));
        }
        if self.partial.try_reserve_exact(data.len() + bytes_after as usize).is_err() {
            self.chunks.failed_file = Some(file);
            let error = Error::invalid("read", "the file does not fit in memory; stream it");
            return Err(self.chunks.name(error, file));
        }
        self.partial.extend_from_slice(&data);
        Ok((bytes_after == 0).then(|| std::mem::take(&mut self.partial).into()))
    }

    /// All remaining files, or the first error.
    pub async fn collect(mut self) -> Result<Vec<Bytes>> {
        let mut files = Vec::new();
        while let Some(file) = self.next().await {
            files.push(file?);
        }
        Ok(files)
    }
}
