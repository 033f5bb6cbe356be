//! Leases: what keeps a writer's unfinished work from being collected.
//!
//! A lease ends only by a command, never by a look at the clock. So of a commit and an expiry that
//! race, the log decides which came first, and a commit that comes second is refused.

use phdfs_common::{
    clock::Timestamp,
    ids::{BlockId, DatasetId, LeaseId},
    wire::{
        Refusal,
        change::{Allocated, Outcome, min_replicas},
    },
};

use super::{
    Policy, Result, View, datasets, keys,
    rows::{Claim, Task},
    txn::Txn,
};

pub fn extend(txn: &mut Txn, lease: LeaseId) {
    txn.put(keys::lease(lease), &txn.command.now.after(txn.command.policy.lease));
}

pub fn renew(txn: &mut Txn, lease: LeaseId) -> Result<()> {
    txn.view().get_raw(&keys::lease(lease))?.ok_or(Refusal::LeaseEnded)?;
    extend(txn, lease);
    Ok(())
}

/// The pipeline and grant are left for the leader to fill in.
pub fn allocate(
    txn: &mut Txn,
    dataset: DatasetId,
    lease: LeaseId,
    starts: bool,
) -> Result<Outcome> {
    let replication = datasets::by_id(txn.view(), dataset)?.record.replication;
    if starts {
        extend(txn, lease);
    }
    renew(txn, lease)?;
    let block = BlockId(txn.command.fresh);
    claim_block(
        txn,
        lease,
        block,
        Claim::Block { dataset, min_replicas: min_replicas(replication) },
    )?;
    let renew_every_ms = Policy::renew_every_ms(txn.command.policy.lease);
    Ok(Outcome::Allocated(Allocated {
        block,
        replication,
        pipeline: Vec::new(),
        grant: None,
        renew_every_ms,
    }))
}

pub fn claim_block(txn: &mut Txn, lease: LeaseId, block: BlockId, claim: Claim) -> Result<()> {
    for key in [keys::block(block), keys::doomed(block)] {
        if txn.view().contains(&key)? {
            return Err(Refusal::Exists(format!("block {block}")));
        }
    }
    txn.put(keys::claim(lease, block.0), &claim);
    Ok(())
}

/// Refuses unless `block` is allocated under `lease` and still waits for its commit.
pub fn check_unwritten(view: &dyn View, lease: LeaseId, block: BlockId) -> Result<()> {
    let is_claimed = matches!(view.get(&keys::claim(lease, block.0))?, Some(Claim::Block { .. }));
    if view.contains(&keys::block(block))? {
        Err(Refusal::Exists(format!("block {block}")))
    } else if is_claimed && view.contains(&keys::lease(lease))? {
        Ok(())
    } else {
        Err(Refusal::LeaseEnded)
    }
}

pub fn end(txn: &mut Txn, lease: LeaseId) {
    txn.delete(keys::lease(lease));
    txn.add_chore(Task::Release { lease }, Vec::new());
}

pub fn expire(txn: &mut Txn) -> Result<()> {
    for (key, ends_at) in txn.view().list_all::<Timestamp>(&[keys::LEASES])? {
        if ends_at <= txn.command.now {
            end(txn, LeaseId(keys::number(&key, 0)));
        }
    }
    Ok(())
}
