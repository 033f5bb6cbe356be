//! Fetching batches that are announced one at a time, as a sampler makes them.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use tokio_util::task::AbortOnDropHandle;

use super::join::{Answer, Request, Row};
use crate::{
    Result,
    source::{PileSource, Want},
};

/// What the bookkeeping for one file takes, so that tiny files count against the budget too.
const FILE_OVERHEAD_BYTES: usize = 256;
const WINDOWS_IN_BUDGET: usize = 8;

/// Starts one fetch for all of `requests`, which ends if the future is dropped. It runs on the
/// client's runtime, so any executor may await it.
pub(super) fn start(requests: Vec<Request>) -> BoxFuture<'static, Result<Vec<Answer>>> {
    let Some(first) = requests.first() else { return async { Ok(Vec::new()) }.boxed() };
    let runtime = first.join().sources()[0].fetcher().runtime.clone();
    AbortOnDropHandle::new(runtime.spawn(fetch(requests))).map(|done| Ok(done?)).boxed()
}

async fn fetch(requests: Vec<Request>) -> Vec<Answer> {
    // The datasets of one client share a source, which groups what is wanted by datanode and pile.
    let mut sources = Vec::<(Arc<dyn PileSource>, Vec<Want>)>::new();
    let mut files = Vec::new();
    for (dataset, file) in requests.iter().flat_map(Request::files) {
        let (source, manifest) = (&dataset.fetcher().source, dataset.manifest());
        let at =
            sources.iter().position(|known| Arc::ptr_eq(&known.0, source)).unwrap_or_else(|| {
                sources.push((source.clone(), Vec::new()));
                sources.len() - 1
            });
        let (wants, record) = (&mut sources[at].1, manifest.file(file));
        let before = wants.len();
        wants.extend(manifest.pieces(&record).map(Want::from));
        files.push((at, wants.len() - before));
    }
    let fetched = join_all(sources.into_iter().map(|(source, wants)| source.fetch(wants))).await;
    let mut fetched: Vec<_> = fetched.into_iter().map(Vec::into_iter).collect();
    let mut files = files.into_iter();
    let answer = |request: Request| {
        let contents =
            request.files().zip(&mut files).map(|((dataset, file), (source, pieces))| {
                let pieces = fetched[source].by_ref().take(pieces).collect();
                concatenate(pieces).map_err(|error| error.reading(dataset.whole_path(file)))
            });
        let contents = contents.collect();
        request.answer(contents)
    };
    requests.into_iter().map(answer).collect()
}

fn concatenate(pieces: Vec<Result<Bytes>>) -> Result<Bytes> {
    match <[_; 1]>::try_from(pieces) {
        Ok([only]) => only,
        Err(pieces) => Ok(pieces.into_iter().collect::<Result<Vec<_>>>()?.concat().into()),
    }
}

/// A queue of batches that are fetched ahead of their reader, as far as a memory budget allows.
///
/// Neighbouring batches share one fetch, so that small batches still make large requests. A batch
/// larger than the budget is fetched alone.
pub struct Lookahead {
    budget_bytes: usize,
    /// The batches that have not been started, each with its cost.
    waiting: VecDeque<(Vec<Request>, usize)>,
    waiting_bytes: usize,
    windows: VecDeque<Window>,
    started_batches: usize,
    started_bytes: usize,
}

struct Window {
    fetch: Option<BoxFuture<'static, Result<Vec<Answer>>>>,
    answers: Result<std::vec::IntoIter<Answer>>,
    /// The lengths of the batches that are still to be handed out.
    batches: VecDeque<usize>,
    cost: usize,
}

impl Lookahead {
    /// An empty queue.
    pub fn new(budget_bytes: usize) -> Self {
        let (waiting, windows) = Default::default();
        Self {
            budget_bytes,
            waiting,
            waiting_bytes: 0,
            windows,
            started_batches: 0,
            started_bytes: 0,
        }
    }

    /// Announces a batch.
    pub fn push(&mut self, batch: Vec<Request>) {
        let files = batch.iter().flat_map(Request::files);
        let sizes = files.map(|(dataset, file)| dataset.manifest().file(file).size as usize);
        let cost = sizes.map(|size| size + FILE_OVERHEAD_BYTES).sum();
        self.waiting.push_back((batch, cost));
        self.waiting_bytes += cost;
        self.top_up();
    }

    fn top_up(&mut self) {
        let window_bytes = self.budget_bytes / WINDOWS_IN_BUDGET;
        // Batches wait for company only while the reader has more than that many to get through.
        while let Some(&(_, first)) = self.waiting.front()
            && (self.waiting_bytes >= window_bytes || self.waiting.len() >= self.started_batches)
        {
            let most = window_bytes.max(first);
            if self.started_bytes + most > self.budget_bytes && !self.windows.is_empty() {
                return;
            }
            let (mut requests, mut batches, mut cost) = (Vec::new(), VecDeque::new(), 0);
            while let Some((batch, own)) = self.waiting.pop_front_if(|next| cost + next.1 <= most) {
                batches.push_back(batch.len());
                requests.extend(batch);
                cost += own;
            }
            self.waiting_bytes -= cost;
            self.started_bytes += cost;
            self.started_batches += batches.len();
            let (fetch, answers) = (Some(start(requests)), Ok(Vec::new().into_iter()));
            self.windows.push_back(Window { fetch, answers, batches, cost });
        }
    }

    /// The oldest batch, or `None` if none is announced. A sample that cannot be read is an error
    /// in its place.
    ///
    /// Dropping the future before it is ready loses nothing.
    pub async fn next(&mut self) -> Option<Vec<Result<Row>>> {
        let window = self.windows.front_mut()?;
        if let Some(fetch) = &mut window.fetch {
            window.answers = fetch.await.map(Vec::into_iter);
            window.fetch = None;
        }
        let len = window.batches.pop_front()?;
        let rows = match &mut window.answers {
            Ok(answers) => answers.take(len).map(|answer| answer.row(|_| true)).collect(),
            Err(error) => vec![Err(error.clone()); len],
        };
        self.started_batches -= 1;
        if let Some(done) = self.windows.pop_front_if(|window| window.batches.is_empty()) {
            self.started_bytes -= done.cost;
        }
        self.top_up();
        Some(rows)
    }
}
