//! Which namenodes to report to: those in the config, and those that the leader names besides.
//!
//! A datanode reports to all of them, so that a new leader already knows where the replicas are.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use phdfs_common::wire::{heartbeat::GroupNews, namenode::NamenodeStatus};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::heartbeat::Reporter;

/// Every heartbeat brings the news again, so some may be dropped.
const MAX_WAITING_NEWS: usize = 16;

pub(crate) async fn report_to_all(reporter: Reporter, configured: Vec<String>) {
    let reporter = Arc::new(reporter);
    let (sender, mut news) = mpsc::channel::<(String, GroupNews)>(MAX_WAITING_NEWS);
    let report_to = |address: &String| {
        let (reporter, address, sender) = (reporter.clone(), address.clone(), sender.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            reporter.run(&address, &|news| drop(sender.try_send((address.clone(), news)))).await;
        }))
    };
    let _reporting: Vec<_> = configured.iter().map(report_to).collect();
    // By id, since two sessions with one namenode under two names would each end the other.
    let mut reached_as_configured = HashSet::new();
    let mut learned = HashMap::new();
    while let Some((address, GroupNews { from, members })) = news.recv().await {
        if configured.contains(&address) && reached_as_configured.insert(from) {
            learned.retain(|(id, _), _| *id != from);
        }
        let Some(members) = members else { continue };
        let mut earlier = std::mem::take(&mut learned);
        for NamenodeStatus { id, address, .. } in members {
            if !reached_as_configured.contains(&id) && !configured.contains(&address) {
                let member = (id, address);
                let task = earlier.remove(&member).unwrap_or_else(|| report_to(&member.1));
                learned.insert(member, task);
            }
        }
    }
}
