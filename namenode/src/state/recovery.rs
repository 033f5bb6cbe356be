//! Taking in blocks that the state does not know, after it was lost or restored from a backup.
//!
//! Every pile taken in is claimed by a lease that never runs out, so nothing is freed until the admin
//! reconciles, and a recovery that is interrupted can be run again from the start.

use std::collections::HashSet;

use phdfs_common::{
    ids::{BlockId, DatasetId, LeaseId},
    limits::MAX_REPLICATION,
    path::{LOST_AND_FOUND, Label},
    stored::{Adoption, NO_BLOCK},
    wire::{Refusal, change::Outcome},
};

use super::{
    Result, View, commit, datasets, decode,
    edit::Edit,
    keys, leases, operations,
    rows::{BlockRow, Claim, DatasetRow, Lineage},
    stripes,
    txn::Txn,
};

pub const RECOVERY_LEASE: LeaseId = LeaseId(0);

pub fn lineage(view: &dyn View) -> Result<Lineage> {
    Ok(view.get(keys::LINEAGE)?.unwrap_or_default())
}

fn has_claims(view: &dyn View) -> Result<bool> {
    Ok(!view.list::<Claim>(&keys::key(keys::CLAIMS, &[RECOVERY_LEASE.0]), &[], 1)?.is_empty())
}

pub fn is_under_way(view: &dyn View) -> Result<bool> {
    Ok(lineage(view)?.is_restored || has_claims(view)?)
}

/// Whether the state started over, empty or from a backup, and a recovery has yet to take in `strays`
/// or to finish. A cluster that never lost its state has neither strays nor a recovery's claims.
pub fn lacks_files(view: &dyn View, strays: &[BlockId]) -> Result<bool> {
    let Lineage { number, is_restored } = lineage(view)?;
    Ok((is_restored || number == 0) && (!strays.is_empty() || has_claims(view)?))
}

/// The blocks that are allocated and not committed.
fn being_written(view: &dyn View) -> Result<HashSet<u64>> {
    let mut blocks = HashSet::new();
    // The recovery's own claims, one for each pile that it has taken in, come first and are skipped.
    let from = keys::key(keys::CLAIMS, &[RECOVERY_LEASE.0 + 1]);
    view.scan(&[keys::CLAIMS], &from, &mut |key, value| {
        if let Claim::Block { .. } = decode(value)? {
            blocks.insert(keys::number(key, 1));
        }
        Ok(true)
    })?;
    Ok(blocks)
}

/// Those of `blocks` that a recovery has to look at: what nothing accounts for, what an unfinished
/// recovery has taken in, and the starts of files that were half written when a backup was taken.
pub fn strays(view: &dyn View, blocks: Vec<BlockId>, most: usize) -> Result<Vec<BlockId>> {
    if blocks.is_empty() {
        return Ok(blocks);
    }
    let being_written = being_written(view)?;
    let recovering = view.list_all::<Claim>(&keys::key(keys::CLAIMS, &[RECOVERY_LEASE.0]))?;
    let recovering: HashSet<_> = recovering.iter().map(|(key, _)| keys::number(key, 1)).collect();
    let is_recovering = |row: &BlockRow| row.piles.iter().any(|pile| recovering.contains(&pile.0));
    let mut strays = Vec::new();
    for block in blocks {
        let is_stray = match view.get::<BlockRow>(&keys::block(block))? {
            Some(row) if row.piles.is_empty() => {
                // Parity, which may be the only way to a block that is being taken in.
                let members = stripes::rows_of_stripe(view, block)?;
                members.iter().any(is_recovering)
            }
            Some(row) => is_recovering(&row),
            None => !being_written.contains(&block.0) && !view.contains(&keys::doomed(block))?,
        };
        strays.extend(is_stray.then_some(block));
        if strays.len() == most {
            break;
        }
    }
    Ok(strays)
}

/// Finds or makes the dataset for the blocks that were written to the dataset `id`, called `name`.
///
/// After a restore, and for a dataset that this recovery did not make, that is `/lost+found`: what the
/// state says of a dataset is never mixed with guesses.
pub fn target_dataset(txn: &mut Txn, id: DatasetId, name: &Label) -> Result<Outcome> {
    let label = |name: String| Label::try_from(name).map_err(Refusal::BadPath);
    let made_here = keys::claim(RECOVERY_LEASE, id.0);
    let is_made_here = txn.view().contains(&made_here)?;
    let is_closed = |known: &DatasetRow| known.is_deleted || !is_made_here;
    let record = match txn.view().get::<DatasetRow>(&keys::dataset(id))? {
        known if lineage(txn.view())?.is_restored || known.as_ref().is_some_and(is_closed) => {
            let name = label(LOST_AND_FOUND.into())?;
            match datasets::find(txn.view(), &name)? {
                Some(found) => found.record,
                None => datasets::create(txn, &name, None)?.record,
            }
        }
        Some(known) => known.record,
        None => {
            let is_taken = datasets::find(txn.view(), name)?.is_some();
            let name =
                if is_taken { label(format!("{:.50}-{id}", name.as_str()))? } else { name.clone() };
            if is_made_here || datasets::find(txn.view(), &name)?.is_some() {
                return Err(Refusal::Exists(format!(
                    "/{name}, or something else with the id {id},"
                )));
            }
            txn.put(made_here, &Claim::Dataset);
            datasets::create_as(txn, id, &name, None)?.record
        }
    };
    let compresses = datasets::compresses(txn.view(), record.current.dataset)?;
    Ok(Outcome::Dataset { record, is_new: false, compresses })
}

pub fn adopt(txn: &mut Txn, adoption: &Adoption) -> Result<Outcome> {
    let Adoption { dataset, block, piles, replicas, files } = adoption;
    let dataset = datasets::by_id(txn.view(), *dataset)?;
    let mut edit = Edit::new(txn, dataset)?;
    if *block == NO_BLOCK || edit.txn.view().contains(&keys::doomed(*block))? {
        return Err(Refusal::NotFound(format!("block {block}")));
    }
    let known = edit.txn.view().get::<BlockRow>(&keys::block(*block))?;
    if known.as_ref().is_some_and(|known| known.dataset != edit.id()) {
        return Err(Refusal::Moved(format!("block {block}")));
    } else if known.is_none() {
        // Its writer would commit it a second time, or the end of its lease would have it deleted.
        let is_claimed = edit.txn.view().contains(&keys::claim(RECOVERY_LEASE, block.0))?;
        if is_claimed || being_written(edit.txn.view())?.contains(&block.0) {
            return Err(Refusal::Exists(format!("block {block}")));
        }
        for pile in piles {
            // A writer that was sent to other datanodes stores the same piles in a second block.
            if edit.txn.view().contains(&keys::pile(pile.id))? {
                return Err(Refusal::Exists(format!("pile {}", pile.id)));
            }
        }
        commit::add_piles(&mut edit, *block, RECOVERY_LEASE, piles)?;
        // A guess. It starts from the default, since some datanodes may be late.
        let record = &mut edit.dataset.record;
        record.replication = record.replication.max(*replicas).min(MAX_REPLICATION);
    }
    commit::link(edit, &[], files).map(Outcome::Committed)
}

/// Lets deletions go on, and starts a lineage that outranks any log that the datanodes have seen.
pub fn reconcile(txn: &mut Txn) -> Result<()> {
    let number = (txn.command.now.0 as u64).max(lineage(txn.view())?.number + 1);
    if lineage(txn.view())?.is_restored {
        operations::drop_all_stages(txn)?;
    }
    txn.put(keys::LINEAGE.to_vec(), &Lineage { number, is_restored: false });
    leases::end(txn, RECOVERY_LEASE);
    Ok(())
}
