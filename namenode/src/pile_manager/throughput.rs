//! Rates, from the byte counts that heartbeats carry.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use phdfs_common::{ids::NodeId, wire::heartbeat::Load};

/// A rate is taken over at least this long, and the cluster's is sampled this often.
const SPAN: Duration = Duration::from_secs(1);
/// How far back the samples go.
pub(crate) const HISTORY: Duration = Duration::from_secs(120);

/// Bytes a second. Each replica of a block counts as written.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Rate {
    pub read: u64,
    pub written: u64,
}

#[derive(Default)]
pub(crate) struct Throughput {
    nodes: HashMap<NodeId, Reading>,
    samples: VecDeque<(Instant, Rate)>,
}

struct Reading {
    at: Instant,
    load: Load,
    rate: Rate,
    /// A datanode that has fallen silent does not go on at its last rate.
    stale_at: Instant,
}

impl Throughput {
    pub(super) fn note(&mut self, node: NodeId, load: Load, now: Instant) {
        let first = Reading { at: now, load, rate: Rate::default(), stale_at: now };
        let last = self.nodes.entry(node).or_insert(first);
        let span = now.saturating_duration_since(last.at);
        if span >= SPAN {
            // The counts start over when a datanode does.
            let rate = |new: u64, old| (new.saturating_sub(old) as f64 / span.as_secs_f64()) as u64;
            let rate = Rate {
                read: rate(load.sent_bytes, last.load.sent_bytes),
                written: rate(load.received_bytes, last.load.received_bytes),
            };
            *last = Reading { at: now, load, rate, stale_at: now + 3 * span };
        }
        if self.samples.back().is_none_or(|&(at, _)| at + SPAN <= now) {
            self.samples.push_back((now, self.total(now)));
            self.samples.retain(|&(at, _)| now <= at + HISTORY);
            self.nodes.retain(|_, last| now <= last.at + HISTORY);
        }
    }

    pub fn of(&self, node: NodeId, now: Instant) -> Rate {
        let last = self.nodes.get(&node).filter(|last| now < last.stale_at);
        last.map(|last| last.rate).unwrap_or_default()
    }

    pub fn total(&self, now: Instant) -> Rate {
        let rates = self.nodes.keys().map(|&node| self.of(node, now));
        rates.fold(Rate::default(), |sum, rate| Rate {
            read: sum.read.saturating_add(rate.read),
            written: sum.written.saturating_add(rate.written),
        })
    }

    /// The cluster's past rates with their ages, oldest first.
    pub fn history(&self, now: Instant) -> Vec<(Duration, Rate)> {
        let aged = self.samples.iter().map(|&(at, rate)| (now.saturating_duration_since(at), rate));
        aged.filter(|(age, _)| *age <= HISTORY).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_add_up_and_end_with_a_restart_or_silence() {
        let (mut throughput, start) = (Throughput::default(), Instant::now());
        let at = |half_seconds: u64| start + Duration::from_millis(500 * half_seconds);
        let load =
            |sent_bytes, received_bytes| Load { sent_bytes, received_bytes, is_stopping: false };
        for beat in 0..=1000 {
            throughput.note(NodeId(1), load(50 * beat, 0), at(beat));
            throughput.note(NodeId(2), load(7000 + 100 * beat, 5 * beat), at(beat));
        }
        assert_eq!(throughput.total(at(1000)), Rate { read: 300, written: 10 });
        let history = throughput.history(at(1000));
        assert_eq!((history.len(), history[0].0), (121, HISTORY));

        throughput.note(NodeId(2), load(3, 0), at(1002));
        assert_eq!(throughput.total(at(1002)), Rate { read: 100, written: 0 });
        assert_eq!(throughput.total(at(1010)), Rate::default());
    }
}
