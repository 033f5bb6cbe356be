//! The entries of the replicated log.

use std::time::Duration;

use phdfs_common::{
    clock::Timestamp,
    codec,
    ids::{BlockId, NodeId, RequestId},
    stored::{Author, Cause, Change, HistoryChange},
    wire::{Refusal, change::Outcome},
};
use serde::{Deserialize, Serialize};

use super::{
    Result, View, Writes, commit, datasets, holds, keys, leases, listing, namespace, objects,
    operations, publish, recovery, rights::Need, rows::BlockRow, slots, stripes, sweep, txn::Txn,
    undo, users,
};

/// A client gives up long before its request is forgotten.
const REMEMBER_REQUESTS_FOR: Duration = Duration::from_secs(3600);
const REQUESTS_FORGOTTEN_AT_ONCE: usize = 1 << 17;

/// A change with everything that the leader chose for it, so that every member applies it alike.
#[derive(Clone, Debug, Serialize, Deserialize, derive_more::Display)]
#[display("request {id} of {caller}")]
pub struct Command {
    pub caller: String,
    pub id: RequestId,
    pub now: Timestamp,
    /// Random: the id of whatever the command creates, and the stamp of the version it makes.
    pub fresh: u64,
    pub policy: Policy,
    pub action: Action,
}

/// The leader's settings.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Policy {
    pub default_replication: u8,
    pub lease: Duration,
    pub pin_idle_after: Duration,
    pub pin_retention: Duration,
}

impl Policy {
    /// How often to renew something that lasts `span`, so that it survives a few lost renewals.
    pub fn renew_every_ms(span: Duration) -> u64 {
        (span.as_millis() as u64 / 4).max(1)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    /// A change as 0.1.0 logged it, which keeps no history.
    Client(Change),
    /// Ends the leases and pins that have run out, and forgets old requests.
    Expire,
    /// Works off a batch of chores.
    Sweep,
    /// Names the datanode that drops a surplus replica, or notes that it has.
    Trim(Vec<(BlockId, Option<NodeId>)>),
    KeepForBackup(Duration),
    /// The same as `Client`, by a user.
    User(Change),
    Logged(Box<Logged>),
    /// Drops the last row of each deleted dataset that nothing is left of.
    ForgetDeleted,
    /// See [`super::stripes`].
    Retire(Vec<BlockId>),
    Dissolve(Vec<BlockId>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Logged {
    pub change: Change,
    /// It applies only if the caller has the right to it.
    pub is_user: bool,
    pub cause: Cause,
    /// The cluster's setting.
    pub undo: Duration,
}

impl Command {
    /// The caller, if that is a user.
    pub fn user(&self) -> Option<&str> {
        let is_user = self.logged().is_some_and(|logged| logged.is_user);
        (is_user || matches!(self.action, Action::User(_))).then_some(&self.caller)
    }

    pub fn logged(&self) -> Option<&Logged> {
        if let Action::Logged(logged) = &self.action { Some(logged) } else { None }
    }

    pub fn change(&self) -> Option<&Change> {
        match &self.action {
            Action::Client(change) | Action::User(change) => Some(change),
            _ => Some(&self.logged()?.change),
        }
    }

    pub fn author(&self) -> Option<Author> {
        let Cause { command, summary, .. } = &self.logged()?.cause;
        Some(Author { user: self.caller.clone(), command: *command, summary: summary.clone() })
    }
}

/// Gives a command's outcome and writes. One that is refused writes nothing.
pub fn execute(view: &dyn View, command: &Command) -> Result<(Outcome, Writes)> {
    let mut txn = Txn::new(view, command);
    let mut outcome = Outcome::Done;
    match &command.action {
        Action::Client(change) | Action::User(change) => outcome = apply_once(&mut txn, change)?,
        Action::Logged(logged) => outcome = apply_once(&mut txn, &logged.change)?,
        Action::Expire => {
            leases::expire(&mut txn)?;
            holds::expire(&mut txn)?;
            operations::expire(&mut txn)?;
            undo::expire(&mut txn)?;
            forget_requests(&mut txn)?;
        }
        Action::KeepForBackup(span) => holds::keep_for_backup(&mut txn, *span)?,
        Action::ForgetDeleted => datasets::forget_deleted(&mut txn)?,
        Action::Retire(ids) => stripes::retire(&mut txn, ids)?,
        Action::Dissolve(ids) => stripes::dissolve(&mut txn, ids)?,
        Action::Sweep => sweep::sweep(&mut txn)?,
        Action::Trim(decisions) => trim(&mut txn, decisions)?,
    }
    Ok((outcome, txn.writes.into_iter().collect()))
}

fn apply_once(txn: &mut Txn, change: &Change) -> Result<Outcome> {
    // A renewal may apply twice, and is too frequent to be worth remembering.
    if matches!(change, Change::RenewLease(_) | Change::RenewPin { .. }) {
        return apply(txn, change);
    }
    let Command { id, now, .. } = *txn.command;
    if let Some(earlier) = txn.view().get_raw(&keys::request(id))? {
        // An outcome is a message. One that does not decode was for a client of another protocol,
        // which can no longer be waiting for it.
        return Ok(codec::decode(&earlier).unwrap_or(Outcome::Done));
    }
    let outcome = apply(txn, change)?;
    txn.put(keys::request(id), &outcome);
    txn.put(keys::request_time(now, id), &());
    Ok(outcome)
}

fn apply(txn: &mut Txn, change: &Change) -> Result<Outcome> {
    if let Some(name) = txn.command.user() {
        let user = users::active(txn.view(), name)?.ok_or_else(|| Refusal::Revoked(name.into()))?;
        Need::of(change).check(txn.view(), &user)?;
    }
    listing::check_writable(txn.view(), change)?;
    match change {
        Change::EnsureDataset { name, replication } => {
            let outcome = datasets::ensure(txn, name, *replication)?;
            operations::begin(txn, name, matches!(outcome, Outcome::Dataset { is_new: true, .. }))?;
            return Ok(outcome);
        }
        Change::CreateSnapshot { dataset, name } => return holds::snapshot(txn, dataset, name),
        Change::Pin { tree, version, resumable } => {
            return holds::pin(txn, tree, *version, *resumable);
        }
        Change::Allocate { dataset, lease, starts_lease, .. } => {
            return leases::allocate(txn, *dataset, *lease, *starts_lease);
        }
        Change::Commit(commit) => return commit::commit(txn, commit).map(Outcome::Committed),
        Change::RecoverDataset { id, name } => return recovery::target_dataset(txn, *id, name),
        Change::Adopt(adoption) => return recovery::adopt(txn, adoption),
        Change::History(change) => return apply_to_history(txn, change),
        Change::Stripe(change) => return stripes::apply(txn, change),
        Change::Object(change) => objects::apply(txn, change)?,
        Change::Slots(change) => slots::apply(txn, change)?,
        Change::Listing(step) => listing::apply(txn, step)?,
        Change::Reconcile => recovery::reconcile(txn)?,
        Change::SetLeaving { node, is_leaving: true } => txn.put(keys::leaving(*node), &()),
        Change::SetLeaving { node, is_leaving: false } => txn.delete(keys::leaving(*node)),
        Change::User(change) => users::apply(txn, change)?,
        Change::Revoke(revocations) => users::revoke_keys(txn, revocations)?,
        Change::SetAccess { dataset, change } => users::set_access(txn, dataset, change)?,
        Change::Mkdir { path, parents } => namespace::mkdir(txn, path, *parents)?,
        Change::Rename { from, to } => namespace::rename(txn, from, to)?,
        Change::Delete { path, recursive } => namespace::delete(txn, path, *recursive, true)?,
        Change::RemoveDir { path } => namespace::remove_dir(txn, path)?,
        Change::SetReplication { dataset, replication } => {
            datasets::set_replication(txn, dataset, *replication)?;
        }
        Change::SetSchema { dataset, schema } => datasets::set_schema(txn, *dataset, schema)?,
        Change::SetCompression { dataset, is_on } => {
            datasets::set_compression(txn, *dataset, *is_on)?;
        }
        Change::DeleteSnapshot { dataset, name } => holds::delete_snapshot(txn, dataset, name)?,
        Change::RenewPin { dataset, version, resumable } => {
            holds::renew_pin(txn, *dataset, *version, *resumable)?;
        }
        Change::DropIdlePins { dataset } => {
            let dataset = datasets::named(txn.view(), dataset)?;
            holds::drop_idle_pins(txn, &dataset)?;
        }
        Change::RenewLease(lease) => leases::renew(txn, *lease)?,
        Change::EndLease(lease) => leases::end(txn, *lease),
    }
    Ok(Outcome::Done)
}

fn apply_to_history(txn: &mut Txn, change: &HistoryChange) -> Result<Outcome> {
    use HistoryChange::*;
    match change {
        Open { path, resumable } => return operations::open(txn, path, *resumable),
        Publish { dataset, removals, schema } => {
            return publish::start(txn, dataset, *removals, schema.as_ref());
        }
        Proceed { dataset, version } => return publish::proceed_to(txn, *dataset, *version),
        Unstage { dataset, paths } => operations::unstage(txn, dataset, paths),
        StageRemovals { dataset, number, paths } => {
            operations::stage_removals(txn, dataset, *number, paths)
        }
        End { dataset, is_to_resume } => operations::end(txn, dataset, *is_to_resume),
        Accept(dataset) => operations::accept(txn, dataset),
        Undelete(dataset) => undo::undelete(txn, dataset),
        Purge { path, recursive } => undo::purge(txn, path, *recursive),
        PurgeUndo(dataset) => undo::purge_versions(txn, dataset),
        SetUndo { dataset, undo } => undo::set(txn, dataset, *undo),
    }
    .map(|()| Outcome::Done)
}

fn forget_requests(txn: &mut Txn) -> Result<()> {
    let (mut old, now) = (Vec::new(), txn.command.now);
    txn.scan(&[keys::REQUEST_TIMES], &[], &mut |key, _| {
        let is_old = Timestamp(keys::number(key, 0) as i64).after(REMEMBER_REQUESTS_FOR) <= now;
        old.extend(is_old.then(|| key.to_vec()));
        Ok(is_old && old.len() < REQUESTS_FORGOTTEN_AT_ONCE)
    })?;
    for key in old {
        txn.delete(keys::request(RequestId(keys::number(&key, 1))));
        txn.delete(key);
    }
    Ok(())
}

/// A block has one trim at a time, so two leaders cannot each remove a replica.
fn trim(txn: &mut Txn, decisions: &[(BlockId, Option<NodeId>)]) -> Result<()> {
    for &(block, node) in decisions {
        if let Some(row) = txn.view().get::<BlockRow>(&keys::block(block))?
            && (row.trim.is_none() || node.is_none())
        {
            txn.put(keys::block(block), &BlockRow { trim: node, ..row });
        }
    }
    Ok(())
}
