//! What a client has done since it connected.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

/// A client's counters at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests to namenodes.
    pub namenode_calls: u64,
    /// Read requests to datanodes.
    pub datanode_requests: u64,
    /// Those that were so slow that another replica answered in their place.
    pub hedged_requests: u64,
    /// File bytes received from datanodes.
    pub fetched_bytes: u64,
    /// File bytes that the node cache served.
    pub node_cache_bytes: u64,
    /// Reads by path whose file had already been asked for on a guess.
    pub hits: u64,
    /// Reads by path that had to ask for their file.
    pub misses: u64,
    /// Bytes fetched on a guess that nobody has read so far.
    pub wasted_bytes: u64,
    /// The time that readers spent waiting for data, added up over all of them.
    pub waited: Duration,
}

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    pub namenode_calls: Counter,
    pub datanode_requests: Counter,
    pub hedged_requests: Counter,
    pub fetched_bytes: Counter,
    pub node_cache_bytes: Counter,
    pub hits: Counter,
    pub misses: Counter,
    pub guessed_bytes: Counter,
    pub guessed_and_read_bytes: Counter,
    waited_nanos: Counter,
}

impl Counters {
    /// Counts the time that `work` takes as a reader's wait.
    pub async fn waiting<T>(&self, work: impl Future<Output = T>) -> T {
        let start = Instant::now();
        let result = work.await;
        self.waited_nanos.add(start.elapsed().as_nanos() as u64);
        result
    }

    pub fn read(&self) -> Stats {
        Stats {
            namenode_calls: self.namenode_calls.get(),
            datanode_requests: self.datanode_requests.get(),
            hedged_requests: self.hedged_requests.get(),
            fetched_bytes: self.fetched_bytes.get(),
            node_cache_bytes: self.node_cache_bytes.get(),
            hits: self.hits.get(),
            misses: self.misses.get(),
            wasted_bytes: self
                .guessed_bytes
                .get()
                .saturating_sub(self.guessed_and_read_bytes.get()),
            waited: Duration::from_nanos(self.waited_nanos.get()),
        }
    }
}
