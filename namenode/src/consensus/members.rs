//! Forming the group, and changing its members.
//!
//! The config's `members` form a group only when every one of them has said that it is in none. So
//! new or emptied namenodes can never elect a leader among themselves, whose empty log would take
//! the place of the real one. From then on the log says who the members are.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::join_all;
use openraft::{BasicNode, ChangeMembers, async_runtime::WatchReceiver};
use phdfs_common::wire::{
    Refusal,
    namenode::{NamenodeStatus, Regroup},
};
use serde::{Deserialize, Serialize};

use super::{Consensus, registry::Rejection};
use crate::state::{Result, storage};

/// Five, and room to add a replacement before the old one goes.
const MAX_MEMBERS: usize = 7;
/// A new member gets its vote once it lacks no more log entries than these.
const MAX_LAG: u64 = 16;
const GREET_EVERY: Duration = Duration::from_millis(200);

/// The answer to a greeting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Stage {
    /// It has neither log nor vote, and its config lists these members.
    Fresh(BTreeSet<u64>),
    Formed,
}

fn refuse<T>(why: impl ToString) -> Result<T> {
    Err(Refusal::Regroup(why.to_string()))
}

impl Consensus {
    pub(super) async fn stage(&self) -> Result<Stage> {
        Ok(match self.raft.is_initialized().await.map_err(|_| Refusal::Stopping)? {
            true => Stage::Formed,
            false => Stage::Fresh(self.network.configured.keys().copied().collect()),
        })
    }

    /// Every member proposes the same group, which is safe in any order.
    pub(super) async fn initialize(&self) -> Result<()> {
        let configured = self.network.configured.iter();
        let nodes: BTreeMap<_, _> = configured.map(|(&id, at)| (id, BasicNode::new(at))).collect();
        self.raft.initialize(nodes).await.map_err(storage)
    }

    /// Greets the config's members until each has answered, and forms the group if there is none.
    pub async fn form(&self) {
        let own_id = self.network.registry.id;
        let mut unheard = (*self.network.configured).clone();
        unheard.remove(&own_id);
        let (mut is_everyone_fresh, mut complaints) = (true, BTreeSet::new());
        while !unheard.is_empty() {
            let greetings = unheard
                .iter()
                .map(async |(&id, address)| (id, self.network.link(id, address).greet().await));
            let answers = join_all(greetings).await;
            let Ok(own) = self.stage().await else { return };
            for (id, answer) in answers {
                let complaint = match answer {
                    Ok(theirs) if theirs == own || [&theirs, &own].contains(&&Stage::Formed) => {
                        is_everyone_fresh &= theirs != Stage::Formed;
                        unheard.remove(&id);
                        continue;
                    }
                    Ok(_) => "its config lists other `members`".into(),
                    Err(lost) if lost == Rejection::LostDisk(own_id) && own != Stage::Formed => {
                        self.rejected.cancel();
                        return;
                    }
                    Err(rejection) => rejection.to_string(),
                };
                if own != Stage::Formed && complaints.insert((id, complaint.clone())) {
                    tracing::warn!("waiting for namenode {id}: {complaint}");
                }
            }
            if !unheard.is_empty() {
                tokio::time::sleep(GREET_EVERY).await;
            }
        }
        if self.stage().await.is_ok_and(|own| own != Stage::Formed) {
            if is_everyone_fresh {
                // It is refused if another member was quicker, and has had this one's vote.
                let _ = self.initialize().await;
            } else {
                tracing::info!("the group exists; a new member needs `phdfs admin namenode add`");
            }
        }
    }

    /// The members, as far as this one knows.
    pub fn members(&self) -> Vec<NamenodeStatus> {
        let group = self.raft.metrics().borrow_watched().membership_config.clone();
        let describe = |(&id, node): (&u64, &BasicNode)| NamenodeStatus {
            id,
            address: self.network.address(id, node).to_owned(),
            is_voter: group.voter_ids().any(|voter| voter == id),
        };
        group.nodes().map(describe).collect()
    }

    /// Takes one step, and says whether that was the last. Any leader can take the next.
    pub async fn regroup(&self, change: Regroup) -> Result<bool> {
        let Ok(_alone) = self.regrouping.try_lock() else { return Ok(false) };
        self.catch_up().await?;
        let (members, metrics) = (self.members(), self.metrics());
        let is_settled = metrics.membership_config == metrics.committed_membership_config
            && metrics.membership_config.get_joint_config().len() == 1;
        let member = |id| members.iter().find(|member| member.id == id);
        let step = match change {
            Regroup::Add { id, address } => match member(id) {
                None => self.admit(id, address, members.len()).await?,
                Some(known) if !known.is_voter && !self.has_caught_up(id) => {
                    let greeting = self.network.link(id, &known.address).greet().await;
                    return greeting.map_or_else(
                        |why| refuse(format_args!("namenode {id} has not caught up: {why}")),
                        |_| Ok(false),
                    );
                }
                Some(known) if known.address != address => {
                    return refuse(format_args!("namenode {id} is a member at {}", known.address));
                }
                Some(known) if known.is_voter && is_settled => return Ok(true),
                Some(_) => ChangeMembers::AddVoterIds([id].into()),
            },
            Regroup::Remove { id } => match member(id) {
                None => return Ok(true),
                Some(known) if !known.is_voter => ChangeMembers::RemoveNodes([id].into()),
                Some(_) => self.dismiss(id, &members).await?,
            },
        };
        // The caller asks again, and so learns of a lost leadership or an earlier change.
        if let Err(error) = self.with_deadline(self.raft.change_membership(step, false)).await? {
            tracing::warn!("the change of members was interrupted: {error}");
        }
        Ok(false)
    }

    async fn admit(
        &self,
        id: u64,
        address: String,
        members: usize,
    ) -> Result<ChangeMembers<u64, BasicNode>> {
        Refusal::check_range("the namenodes", members + 1, 1..=MAX_MEMBERS)?;
        match self.network.link(id, &address).invite().await {
            Ok(Stage::Fresh(_)) => {
                Ok(ChangeMembers::AddNodes([(id, BasicNode::new(address))].into()))
            }
            Ok(Stage::Formed) => refuse(format_args!(
                "namenode {id} has a log already; a new member needs an empty data directory, a \
                 new id, and the present members in its config"
            )),
            Err(rejection) => refuse(format_args!("no namenode {id} at {address}: {rejection}")),
        }
    }

    async fn dismiss(
        &self,
        id: u64,
        members: &[NamenodeStatus],
    ) -> Result<ChangeMembers<u64, BasicNode>> {
        let staying = members.iter().filter(|member| member.is_voter && member.id != id);
        let are_up = join_all(staying.map(async |member| {
            member.id == self.network.registry.id
                || self.network.link(member.id, &member.address).greet().await.is_ok()
        }))
        .await;
        match (are_up.iter().filter(|&&is_up| is_up).count(), are_up.len()) {
            (_, 0) => refuse(format_args!("namenode {id} is the only one")),
            (up, all) if up * 2 <= all => {
                refuse(format_args!("only {up} of the other {all} are up, which is no majority"))
            }
            _ => Ok(ChangeMembers::RemoveVoters([id].into())),
        }
    }

    fn has_caught_up(&self, id: u64) -> bool {
        let metrics = self.metrics();
        let copied = metrics.replication.as_ref().and_then(|all| all.get(&id)?.as_ref());
        copied.is_some_and(|copied| Some(copied.index() + MAX_LAG) >= metrics.last_log_index)
    }
}
