//! Threads that each run a few connections, from the socket to the request's last byte.
//!
//! On a work-stealing runtime, each step from a packet to a handler may wake another core, which
//! then finds the bytes in the wrong cache. A lane does all steps in turn on one thread. Several
//! lanes make use of several cores.

use std::{io, thread, time::Duration};

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::{CancellationToken, DropGuard};

const MAX_LANES: usize = 16;
/// Shared out among a node's lanes. Each block that is being written holds one.
const BLOCKING_THREADS: usize = 512;
const MIN_BLOCKING_THREADS: usize = 128;
/// After this many tasks, a lane turns to its sockets, its timers and what other threads have sent
/// it. A task may run for a megabyte, so at tokio's usual pace a busy node would take so long to
/// greet a new caller that it would count as gone.
const LOOK_AROUND_EVERY: u32 = 4;
const BATCH_PAUSE: Duration = Duration::from_millis(1);

/// The lanes that this machine can keep busy.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(MAX_LANES)
}

/// A thread with a runtime of its own. Dropping it drops its tasks, without waiting.
pub struct Lane {
    /// Runs tasks on the lane.
    pub runtime: Handle,
    _stop: DropGuard,
    thread: thread::JoinHandle<()>,
}

impl Lane {
    /// Starts the thread.
    pub fn start() -> io::Result<Self> {
        Self::start_with(Box::new(|builder| {
            builder.global_queue_interval(LOOK_AROUND_EVERY).event_interval(LOOK_AROUND_EVERY);
        }))
    }

    /// Starts one for many small exchanges, none of which is urgent. They cost less in batches. So when
    /// it wakes it waits for its turn at a core, and while `is_busy` it lets what arrives pile up.
    pub fn start_batching(is_busy: impl Fn() -> bool + Send + Sync + 'static) -> io::Result<Self> {
        Self::start_with(Box::new(move |builder| {
            // SAFETY: all zeros are a valid `sched_param`, which the call only reads.
            unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
            builder.on_thread_park(move || {
                if is_busy() {
                    thread::sleep(BATCH_PAUSE);
                }
            });
        }))
    }

    /// `prepare` runs on the new thread.
    fn start_with(prepare: Box<dyn FnOnce(&mut Builder) + Send>) -> io::Result<Self> {
        let stop = CancellationToken::new();
        let told = stop.clone();
        let (started, handle) = std::sync::mpsc::channel();
        // Built there, since a runtime must not be dropped in another's task.
        let thread = thread::Builder::new().name("phdfs-lane".into()).spawn(move || {
            let blocking = (BLOCKING_THREADS / cores()).max(MIN_BLOCKING_THREADS);
            let mut builder = Builder::new_current_thread();
            prepare(&mut builder);
            match builder.max_blocking_threads(blocking).enable_all().build() {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    runtime.block_on(async {
                        told.cancelled().await;
                        // Lets connections that were dropped with the lane say goodbye.
                        tokio::task::yield_now().await;
                    });
                }
                Err(cause) => drop(started.send(Err(cause))),
            }
        })?;
        let runtime = handle.recv().map_err(io::Error::other)??;
        Ok(Self { runtime, _stop: stop.drop_guard(), thread })
    }
}

/// A node's lanes. Dropping them waits until their tasks are gone. Those hold the node's database,
/// which would abort a process that exits while a lane is still closing it.
pub(super) struct NodeLanes(pub Vec<Lane>);

impl NodeLanes {
    pub fn start(count: usize) -> io::Result<Self> {
        (0..count).map(|_| Lane::start()).collect::<io::Result<_>>().map(Self)
    }
}

impl Drop for NodeLanes {
    fn drop(&mut self) {
        let threads: Vec<_> = self.0.drain(..).map(|lane| lane.thread).collect();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn once_a_nodes_lanes_are_dropped_so_is_whatever_their_tasks_held() {
        let (lanes, held) = (NodeLanes(vec![Lane::start().unwrap()]), Arc::new(()));
        let (own, (started, has_started)) = (held.clone(), std::sync::mpsc::channel());
        lanes.0[0].runtime.spawn_blocking(move || {
            started.send(()).unwrap();
            thread::sleep(std::time::Duration::from_millis(50));
            drop(own);
        });
        has_started.recv().unwrap();
        drop(lanes);
        assert_eq!(Arc::strong_count(&held), 1);
    }
}
