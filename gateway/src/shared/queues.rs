//! Queues for work that is cheaper in batches.
//!
//! Each key has one batch in progress, and what arrives meanwhile makes up the next. So nobody waits
//! for a timer, and batches grow with the load.

use std::{collections::HashMap, hash::Hash};

use parking_lot::Mutex;

/// A queue is here while a task works on it.
pub(crate) struct Queues<K, T>(Mutex<HashMap<K, Vec<T>>>);

impl<K: Clone + Eq + Hash, T> Queues<K, T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// Adds an item, and says whether the caller must start the task for its queue.
    pub fn push(&self, key: &K, item: T) -> bool {
        let mut queues = self.0.lock();
        match queues.get_mut(key) {
            Some(queue) => queue.push(item),
            None => return queues.insert(key.clone(), vec![item]).is_none(),
        }
        false
    }

    /// The next batch. If there is none, the queue is closed and its task must end.
    pub fn next_batch(&self, key: &K) -> Option<Vec<T>> {
        let mut queues = self.0.lock();
        let batch = queues.get_mut(key).map(std::mem::take).filter(|batch| !batch.is_empty());
        if batch.is_none() {
            queues.remove(key);
        }
        batch
    }

    /// What has arrived since the last batch was taken.
    pub fn latecomers(&self, key: &K) -> Vec<T> {
        self.0.lock().get_mut(key).map(std::mem::take).unwrap_or_default()
    }
}
