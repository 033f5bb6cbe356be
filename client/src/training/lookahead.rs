//! Fetching batches that are announced one at a time, as a sampler makes them.

use std::collections::VecDeque;

use bytes::Bytes;

use super::request::{Request, Row, preload};
use crate::{Files, Result, Shuffle, error::Detail};

/// A queue of batches that are fetched ahead of their reader, as far as a memory budget allows.
///
/// Neighbouring batches share one fetch, so that small batches still make large requests. The
/// budget is never less than one batch.
pub struct Lookahead {
    files: Files,
    batches: VecDeque<Vec<Request>>,
    /// What has come of the oldest batch's files so far.
    arrived: Vec<Result<Bytes>>,
}

impl Lookahead {
    /// An empty queue.
    pub fn new(budget_bytes: usize) -> Self {
        Self::for_shuffle(budget_bytes, Shuffle::Global)
    }

    /// An empty queue for batches that come in this order. For [`Shuffle::Piles`], datanodes read
    /// each pile from disk in one go.
    pub fn for_shuffle(budget_bytes: usize, shuffle: Shuffle) -> Self {
        let files = Files::announced(budget_bytes, shuffle.into());
        Self { files, batches: VecDeque::new(), arrived: Vec::new() }
    }

    /// Announces a batch.
    pub fn push(&mut self, batch: Vec<Request>) {
        preload(&batch, false);
        self.files.announce(|add| batch.iter().for_each(|request| request.steps(add)));
        self.batches.push_back(batch);
    }

    /// The oldest batch, or `None` if none is announced. A sample that cannot be read is an error
    /// in its place.
    ///
    /// Dropping the future before it is ready loses nothing.
    pub async fn next(&mut self) -> Option<Vec<Result<Row>>> {
        Some(self.next_fetched().await?.into_rows(|_| true).collect())
    }

    /// The same, with the outcome of each file apart.
    pub(super) async fn next_fetched(&mut self) -> Option<FetchedBatch> {
        let files: usize = self.batches.front()?.iter().map(Request::len).sum();
        self.arrived.reserve(files - self.arrived.len());
        while self.arrived.len() < files {
            let contents = self.files.next().await;
            self.arrived.push(contents.unwrap_or_else(|| Err(Detail::Cancelled.into())));
        }
        let requests = self.batches.pop_front()?;
        preload(&requests, true);
        Some(FetchedBatch { requests, contents: std::mem::take(&mut self.arrived) })
    }
}

/// A batch, and the outcome of each of its files in turn.
#[derive(Clone, Default)]
pub(super) struct FetchedBatch {
    requests: Vec<Request>,
    contents: Vec<Result<Bytes>>,
}

impl FetchedBatch {
    pub fn into_rows(self, is_wanted: impl Fn(usize) -> bool) -> impl Iterator<Item = Result<Row>> {
        let mut contents = self.contents.into_iter();
        self.requests.into_iter().map(move |request| request.into_row(&mut contents, &is_wanted))
    }
}
