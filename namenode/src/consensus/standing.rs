//! How a member stands in its group, and handing the lead to another.

use std::time::Duration;

use openraft::{Instant as _, RaftMetrics, async_runtime::WatchReceiver};
use tokio::time::timeout;

use super::{Consensus, Types};

/// A member that has been silent for longer than this would have caused an election.
const SILENCE: Duration = Duration::from_millis(1500);
const READY_TIMEOUT: Duration = Duration::from_secs(1);
/// After this the others have noticed by themselves that they need a leader.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);

/// What a member knows of its group.
pub(crate) struct GroupStatus {
    pub is_leader: bool,
    pub term: u64,
    pub applied_index: u64,
    /// Each member's address and role.
    pub members: Vec<(String, MemberRole)>,
}

impl GroupStatus {
    pub fn silent_members(&self) -> u64 {
        self.members.iter().filter(|(_, role)| *role == MemberRole::Silent).count() as u64
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MemberRole {
    Leader,
    Follower,
    /// The leader gets no answer from it.
    Silent,
    /// Only the leader hears from the others.
    Unknown,
}

/// Whether the leader has lately had an answer from `member`.
pub(super) fn answers(metrics: &RaftMetrics<Types>, member: u64) -> bool {
    let heard = metrics.heartbeat.as_ref().and_then(|heard| *heard.get(&member)?);
    heard.is_some_and(|at| at.into_inner().elapsed() < SILENCE)
}

impl Consensus {
    pub(super) fn metrics(&self) -> RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }

    pub fn group_status(&self) -> GroupStatus {
        let metrics = self.metrics();
        let is_leader = metrics.state.is_leader();
        let role = |id| match id {
            _ if metrics.current_leader == Some(id) => MemberRole::Leader,
            _ if id == metrics.id || answers(&metrics, id) => MemberRole::Follower,
            _ if is_leader => MemberRole::Silent,
            _ => MemberRole::Unknown,
        };
        GroupStatus {
            is_leader,
            term: metrics.current_term,
            applied_index: metrics.last_applied.as_ref().map_or(0, |id| id.index()),
            members: self.members().into_iter().map(|m| (m.address, role(m.id))).collect(),
        }
    }

    /// A member is ready when the group could do without any one other: it leads with a majority,
    /// or it hears from the leader and has applied what was committed.
    pub async fn readiness(&self) -> Result<(), &'static str> {
        let metrics = self.metrics();
        if metrics.state.is_leader() {
            let confirmed = timeout(READY_TIMEOUT, self.catch_up()).await;
            return confirmed.ok().and_then(Result::ok).ok_or("it has no majority behind it");
        }
        let heard = self.raft.with_raft_state(|state| state.vote_last_modified()).await;
        let is_led = metrics.current_leader.is_some()
            && heard.ok().flatten().is_some_and(|at| at.elapsed() < SILENCE);
        let committed = metrics.cluster_committed.filter(|_| is_led).map(|id| id.index());
        let committed = committed.ok_or("it hears from no leader")?;
        let wait = self.raft.wait(Some(READY_TIMEOUT));
        let applied = wait.applied_index_at_least(Some(committed), "readiness").await;
        applied.map(drop).map_err(|_| "it is catching up with the leader")
    }

    /// Stands in no more elections. A leader has the voter that is furthest along take over at once,
    /// which spares clients the wait until the others would have missed it.
    pub async fn hand_over(&self) {
        let metrics = self.metrics();
        let voters = metrics.membership_config.membership().voter_ids();
        let others: Vec<_> = voters.filter(|&id| id != metrics.id).collect();
        // One that is alone may not have elected itself yet.
        self.raft.runtime_config().elect(others.is_empty());
        let matched = |id: &u64| metrics.replication.as_ref().and_then(|all| *all.get(id)?);
        let candidates = others.into_iter().filter(|&id| answers(&metrics, id));
        let Some(successor) = candidates.max_by_key(matched) else { return };
        if self.raft.trigger().transfer_leader(successor).await.is_err() {
            return;
        }
        let has_passed = |now: &RaftMetrics<Types>| now.current_leader.is_some_and(|l| l != now.id);
        match self.raft.wait(Some(HANDOVER_TIMEOUT)).metrics(has_passed, "handover").await {
            Ok(now) => tracing::info!(leader = now.current_leader, "handed over the lead"),
            Err(_) => tracing::warn!("namenode {successor} did not take over the lead"),
        }
    }
}
