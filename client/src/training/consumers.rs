//! Several readers of one fetch.
//!
//! The batches under way form a queue of fixed depth. Its head is the batch that the slowest
//! consumer wants next, so a consumer that reaches the queue's end waits for that one.

use std::{collections::VecDeque, iter::Peekable, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Join, Lookahead, Row, lookahead::FetchedBatch};
use crate::{Error, Result};

/// The whole queue is fetched at once, and held in memory.
const MAX_DEPTH: usize = 1 << 16;

type Fetch = Shared<BoxFuture<'static, Arc<FetchedBatch>>>;

struct Queue {
    join: Join,
    batches: Peekable<Box<dyn Iterator<Item = Vec<usize>> + Send>>,
    depth: usize,
    fetches: VecDeque<Fetch>,
    /// The number of the batch at the head.
    head: usize,
    /// Each consumer's next batch and its items, until it is dropped.
    consumers: Vec<Option<(usize, Vec<usize>)>>,
}

impl Queue {
    /// Frees what all consumers have passed, and fetches what those that are left will want.
    fn advance(&mut self) {
        let live = self.consumers.iter().flatten();
        let Some(slowest) = live.clone().map(|(next, _)| *next).min() else { return };
        self.fetches.drain(..slowest - self.head);
        self.head = slowest;
        let items: Vec<_> = live.flat_map(|(_, items)| items).copied().collect();
        for batch in self.batches.by_ref().take(self.depth - self.fetches.len()) {
            let mut requests: Vec<_> = batch.into_iter().map(|at| self.join.request(at)).collect();
            requests.iter_mut().for_each(|request| request.retain(&items));
            // The consumers' depth is what bounds memory here, so each batch is a plan of its own.
            let mut plan = Lookahead::new(usize::MAX);
            plan.push(requests);
            let fetch = async move { plan.next_fetched().await.unwrap_or_default().into() };
            self.fetches.push_back(fetch.boxed().shared());
        }
    }
}

/// One reader of the batches that [`Join::consumers`] fetches. Dropping it holds back nobody.
pub struct Consumer {
    shared: Arc<(Mutex<Queue>, Notify)>,
    number: usize,
    items: Vec<usize>,
    next: usize,
}

impl Join {
    /// Fetches `batches` once, for one consumer for each list of item names in `wants`. All get
    /// the same batches in the same order. At most `depth` batches are held, so a consumer that is
    /// that far ahead of another waits for it.
    pub fn consumers(
        &self,
        batches: impl IntoIterator<Item = Vec<usize>, IntoIter: Send + 'static>,
        depth: usize,
        wants: impl IntoIterator<Item: IntoIterator<Item: AsRef<str>>>,
    ) -> Result<Vec<Consumer>> {
        if !(1..=MAX_DEPTH).contains(&depth) {
            let why = format!("at least one batch must be held, and at most {MAX_DEPTH}");
            return Err(Error::invalid(format!("depth {depth}"), why));
        }
        let wants = wants.into_iter().map(|names| self.find_items(names));
        let wants = wants.collect::<Result<Vec<_>>>()?;
        let batches: Box<dyn Iterator<Item = _> + Send> = Box::new(batches.into_iter());
        let mut queue = Queue {
            join: self.clone(),
            batches: batches.peekable(),
            depth,
            fetches: VecDeque::new(),
            head: 0,
            consumers: wants.iter().map(|items| Some((0, items.clone()))).collect(),
        };
        queue.advance();
        let shared = Arc::new((Mutex::new(queue), Notify::new()));
        let consumer =
            |(number, items)| Consumer { shared: shared.clone(), number, items, next: 0 };
        Ok(wants.into_iter().enumerate().map(consumer).collect())
    }
}

impl Consumer {
    /// The numbers of the [items](Join::items) that it takes.
    pub fn items(&self) -> &[usize] {
        &self.items
    }

    /// The next batch. An error names a file of it that could not be read, and the next follows.
    ///
    /// Dropping the future before it is ready loses nothing.
    pub async fn next(&mut self) -> Option<Result<Vec<Row>>> {
        let (queue, advanced) = &*self.shared;
        let fetch = loop {
            let advanced = advanced.notified();
            {
                let mut queue = queue.lock();
                if let Some(fetch) = queue.fetches.get(self.next - queue.head) {
                    break fetch.clone();
                }
                queue.batches.peek()?;
            }
            advanced.await;
        };
        let batch = fetch.await;
        self.next += 1;
        self.report(Some((self.next, self.items.clone())));
        Some(Arc::unwrap_or_clone(batch).into_rows(|item| self.items.contains(&item)).collect())
    }

    fn report(&self, place: Option<(usize, Vec<usize>)>) {
        let (queue, advanced) = &*self.shared;
        let mut queue = queue.lock();
        queue.consumers[self.number] = place;
        queue.advance();
        advanced.notify_waiters();
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.report(None);
    }
}
