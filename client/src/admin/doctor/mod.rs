//! Checks a machine against its cluster.
//!
//! The checks run from the inside out: the config, the certificates, the namenodes that the config
//! names, and then the nodes that those know of. They stop where a failure leaves nothing more to
//! learn. [`local`] and [`nodes`] look, and [`findings`] judges what they saw.

mod findings;
mod local;
mod nodes;

use std::{collections::HashSet, path::Path, sync::Arc, time::Duration};

pub use findings::{Finding, Verdict};
use futures::{StreamExt, future::join_all, stream};
use phdfs_common::{
    transport::{Dialer, Role},
    wire::{
        namenode::{ClusterStatus, Status},
        stripes::MeasureRedundancy,
    },
};

use self::{findings::Findings, nodes::Visit};
use crate::{Config, Progress, Result, cluster::Namenodes};

/// How long an election may take before it counts as a failure.
const LEADER_PATIENCE: Duration = Duration::from_secs(5);
const VISITS_AT_ONCE: usize = 32;

/// Checks this machine against the cluster of the config at `path`. Each datanode's rate is measured
/// for `rate_time`, one after the other, and `progress` counts them as its files.
pub async fn diagnose(
    path: &Path,
    rate_time: Duration,
    progress: Progress,
) -> Result<Vec<Finding>> {
    let path = path.to_owned();
    let look = move || {
        let mut found = Findings::default();
        let usable = local::check(&path, &mut found);
        (found, usable)
    };
    let (mut found, usable) = tokio::task::spawn_blocking(look).await?;
    if let Some((config, credentials)) = usable {
        let dialer = Arc::new(Dialer::new(credentials));
        let status = check_namenodes(&config, &dialer, &mut found).await;
        if let Some(status) = &status {
            check_datanodes(status, &dialer, rate_time, progress, &mut found).await;
        }
        found.about(local::MACHINE);
        found.own_file_limit(
            phdfs_common::limits::max_open_files(),
            status.map_or(0, |it| it.datanodes.len()),
        );
    }
    let mut findings = found.into_vec();
    findings.sort_by_key(|finding| finding.subject != local::MACHINE);
    Ok(findings)
}

async fn check_namenodes(
    config: &Config,
    dialer: &Arc<Dialer>,
    found: &mut Findings,
) -> Option<ClusterStatus> {
    let visit = |address| nodes::visit(dialer, Role::Namenode, address);
    let visits = join_all(config.namenodes.iter().map(String::as_str).map(visit)).await;
    for (address, visit) in config.namenodes.iter().zip(&visits) {
        found.about(format!("namenode at {address}"));
        found.visit(Role::Namenode, visit);
    }
    if visits.iter().all(|visit| visit.answer.is_err()) {
        return None;
    }
    let patience = config.timeout.min(LEADER_PATIENCE);
    let group = Namenodes::new(dialer.clone(), config.namenodes.clone(), patience, Arc::default());
    let status = group.call(Status).await;
    found.about("cluster");
    let status = status.inspect_err(|error| found.no_leader(error)).ok()?;
    // The config may know namenodes by other addresses, and one by several.
    let seen: HashSet<_> = visits.iter().filter_map(Visit::name).collect();
    let unanswered = visits.iter().filter(|visit| visit.answer.is_err()).count();
    found.cluster(&status, seen.len() + unanswered);
    match group.call(MeasureRedundancy(None)).await {
        Ok(datasets) => found.datasets(&datasets),
        Err(error) => found.no_leader(&error),
    }
    for member in status.namenodes.iter().filter(|one| !config.namenodes.contains(&one.address)) {
        let visit = nodes::visit(dialer, Role::Namenode, &member.address).await;
        if visit.name().is_none_or(|name| !seen.contains(name)) {
            found.about(format!("namenode at {}", member.address));
            found.visit(Role::Namenode, &visit);
        }
    }
    Some(status)
}

async fn check_datanodes(
    status: &ClusterStatus,
    dialer: &Dialer,
    rate_time: Duration,
    progress: Progress,
    found: &mut Findings,
) {
    // One that has handed on all its blocks is meant to be switched off.
    let datanodes =
        Vec::from_iter(status.datanodes.iter().filter(|it| it.blocks_to_leave != Some(0)));
    let visits = datanodes.iter().map(async |node| {
        nodes::visit(dialer, Role::Datanode, &node.peer.address).await.of(&node.name)
    });
    let visits: Vec<Visit> = stream::iter(visits).buffered(VISITS_AT_ONCE).collect().await;

    progress.found(datanodes.len() as u64, 0);
    let mut rates = Vec::new();
    for (node, visit) in datanodes.iter().zip(&visits) {
        rates.push(match visit.answer.is_ok() && !rate_time.is_zero() {
            true => Some(nodes::measure_rate(dialer, &node.peer.address, rate_time).await),
            false => None,
        });
        progress.done(1, 0);
    }
    let mut measured: Vec<u64> = rates.iter().flatten().flatten().copied().collect();
    measured.sort_unstable();
    let median = measured.get(measured.len() / 2).copied().unwrap_or_default();

    for ((node, visit), rate) in datanodes.iter().zip(&visits).zip(&rates) {
        found.about(format!("{} at {}", node.name, node.peer.address));
        found.visit(Role::Datanode, visit);
        if visit.answer.is_ok() {
            found.datanode(node);
        }
        rate.iter().for_each(|rate| found.rate(rate.as_ref().copied(), median));
    }
}
