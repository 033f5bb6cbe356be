//! Going on in a forked process: holding threads still across the fork, and taking datasets along.

use std::{sync::mpsc, time::Duration};

use tokio::runtime::Handle;

use crate::{Client, Dataset};

const MAX_WAIT: Duration = Duration::from_secs(1);

/// While it lives, threads are held between two tasks, so a fork copies no lock that one has taken.
#[derive(Debug)]
#[must_use]
pub struct Pause {
    releases: Vec<mpsc::Sender<()>>,
}

impl Pause {
    /// Holds the workers of the current tokio runtime, and the threads that `clients` have started.
    /// It blocks, for at most a second for each runtime that has a thread stuck in a task.
    ///
    /// # Panics
    /// Unless the calling thread has entered a runtime. It must not be one of its workers.
    pub fn new<'a>(clients: impl IntoIterator<Item = &'a Client>) -> Self {
        let mut pause = Self { releases: Vec::new() };
        pause.hold(&Handle::current());
        for lane in clients.into_iter().flat_map(|client| client.connection.source.lanes.runtimes())
        {
            pause.hold(&lane);
        }
        pause
    }

    fn hold(&mut self, runtime: &Handle) {
        for _ in 0..runtime.metrics().num_workers() {
            let ((arrive, arrived), (release, released)) = (mpsc::channel(), mpsc::channel());
            runtime.spawn(async move { arrive.send(()).is_ok() && released.recv().is_ok() });
            self.releases.push(release);
            if arrived.recv_timeout(MAX_WAIT).is_err() {
                return;
            }
        }
    }
}

impl Dataset {
    /// The same dataset, read through another client of the same cluster and user. A forked process,
    /// which cannot use its parent's client, shares the parent's tables this way.
    #[doc(hidden)]
    pub fn through(&self, client: &Client) -> Self {
        self.through_connection(&client.connection)
    }
}
