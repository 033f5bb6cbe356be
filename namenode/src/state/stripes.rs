//! Stripes in the replicated state.
//!
//! A parity block has a row like any other block, with no piles. So has a data block whose piles are
//! all freed, for as long as its stripe needs it. A stripe ends in one of two ways, and its blocks
//! that hold no files are doomed with it: all its data blocks are freed, or the leader *retires* it
//! and, once its data blocks have replicas again, *dissolves* it.

use phdfs_common::{
    ids::{BlockId, DatasetId, LeaseId},
    stored::{Code, Stripe, StripeChange},
    wire::{
        Refusal,
        change::{Allocated, Outcome},
    },
};

use super::{
    Policy, Result, View, datasets, ensure, keys, leases, recovery,
    rows::{BlockRow, Claim, StripeRow},
    txn::Txn,
};

pub fn apply(txn: &mut Txn, change: &StripeChange) -> Result<Outcome> {
    if let StripeChange::Commit { stripe, .. }
    | StripeChange::Adopt(stripe)
    | StripeChange::Discard(stripe) = change
    {
        ensure(stripe.is_valid(), "the stripe is not valid")?;
    }
    match change {
        StripeChange::SetCode { dataset, code } => {
            ensure(code.is_valid(), "the code is not within the limits")?;
            let id = datasets::named(txn.view(), dataset)?.record.current.dataset;
            txn.put(keys::code(id), code);
        }
        StripeChange::Allocate { dataset, code, lease } => {
            return allocate(txn, *dataset, *code, *lease);
        }
        StripeChange::Commit { lease, stripe, .. } => commit(txn, *lease, stripe)?,
        StripeChange::Adopt(stripe) => adopt(txn, stripe)?,
        StripeChange::Discard(stripe) => {
            for block in unknown_parity(txn.view(), stripe)? {
                txn.put(keys::doomed(block), &());
            }
        }
    }
    Ok(Outcome::Done)
}

pub fn code(view: &dyn View, dataset: DatasetId) -> Result<Option<Code>> {
    view.get(&keys::code(dataset))
}

/// The rows of all members of a block's stripe.
pub fn rows_of_stripe(view: &dyn View, block: BlockId) -> Result<Vec<BlockRow>> {
    let Some(id) = view.get(&keys::stripe_of(block))? else { return Ok(Vec::new()) };
    let StripeRow { stripe, .. } = view.require(&keys::stripe(id))?;
    stripe.blocks().map(|block| view.require(&keys::block(block))).collect()
}

pub fn drop_code(txn: &mut Txn, dataset: DatasetId) -> Result<()> {
    if code(txn.view(), dataset)?.is_some() {
        txn.delete(keys::code(dataset));
    }
    Ok(())
}

/// Refuses work that was planned for another code than the dataset has now.
fn check_code(view: &dyn View, dataset: DatasetId, planned: Code) -> Result<()> {
    let has_changed = || Refusal::Malformed(format!("the dataset's code is no longer {planned}"));
    (code(view, dataset)? == Some(planned)).then_some(()).ok_or_else(has_changed)
}

fn allocate(txn: &mut Txn, dataset: DatasetId, code: Code, lease: LeaseId) -> Result<Outcome> {
    datasets::by_id(txn.view(), dataset)?;
    check_code(txn.view(), dataset, code)?;
    leases::extend(txn, lease);
    let first = BlockId(txn.command.fresh);
    for number in 0..code.parity.into() {
        let block = BlockId(first.0.wrapping_add(number));
        leases::claim_block(txn, lease, block, Claim::Block { dataset, min_replicas: 1 })?;
    }
    let renew_every_ms = Policy::renew_every_ms(txn.command.policy.lease);
    let (replication, pipeline) = (1, Vec::new());
    Ok(Outcome::Allocated(Allocated {
        block: first,
        replication,
        pipeline,
        grant: None,
        renew_every_ms,
    }))
}

fn commit(txn: &mut Txn, lease: LeaseId, stripe: &Stripe) -> Result<()> {
    check_code(txn.view(), stripe.dataset, stripe.code)?;
    for shard in stripe.parity() {
        leases::check_unwritten(txn.view(), lease, shard.block)?;
        txn.delete(keys::claim(lease, shard.block.0));
    }
    leases::end(txn, lease);
    let datasets = add(txn, stripe)?;
    ensure(datasets.iter().all(|&id| id == stripe.dataset), "a block is of another dataset")
}

fn adopt(txn: &mut Txn, stripe: &Stripe) -> Result<()> {
    if txn.view().contains(&keys::stripe(stripe.id()))? {
        return Ok(());
    } else if unknown_parity(txn.view(), stripe)?.len() < stripe.parity().len() {
        return Err(Refusal::Moved(format!("the parity of stripe {}", stripe.id())));
    }
    // The backup knows all stripes up to its time, so this one is later. A block joins a stripe only
    // after its last one was dissolved.
    if recovery::lineage(txn.view())?.is_restored {
        for shard in stripe.data() {
            if let Some(old) = txn.view().get(&keys::stripe_of(shard.block))? {
                let StripeRow { stripe: old, .. } = txn.view().require(&keys::stripe(old))?;
                end(txn, &old)?;
            }
        }
    }
    for dataset in add(txn, stripe)? {
        if code(txn.view(), dataset)?.is_none() {
            txn.put(keys::code(dataset), &stripe.code);
        }
    }
    Ok(())
}

/// Those of its parity blocks that nothing accounts for.
fn unknown_parity(view: &dyn View, stripe: &Stripe) -> Result<Vec<BlockId>> {
    let mut unknown = Vec::new();
    for shard in stripe.parity() {
        unknown.extend((!view.contains(&keys::block(shard.block))?).then_some(shard.block));
    }
    recovery::strays(view, unknown, usize::MAX)
}

/// Gives the dataset of each data block. After a restore, those that came later than the backup are in
/// another than the rest. Such a stripe protects them all until they have replicas.
fn add(txn: &mut Txn, stripe: &Stripe) -> Result<Vec<DatasetId>> {
    let (mut datasets, mut data_bytes) = (Vec::new(), 0);
    for shard in stripe.data() {
        let is_loose = !txn.view().contains(&keys::stripe_of(shard.block))?;
        let row = txn.view().get::<BlockRow>(&keys::block(shard.block))?.filter(|_| is_loose);
        let row = row.ok_or_else(|| Refusal::Moved(format!("block {}", shard.block)))?;
        datasets.push(row.dataset);
        data_bytes = data_bytes.max(row.data_bytes);
    }
    let dataset = datasets[0];
    for shard in stripe.parity() {
        let row = BlockRow { dataset, piles: Vec::new(), data_bytes, trim: None };
        txn.put(keys::block(shard.block), &row);
    }
    stripe.blocks().for_each(|block| txn.put(keys::stripe_of(block), &stripe.id()));
    let is_retiring = datasets.iter().any(|&other| other != dataset);
    txn.put(keys::stripe(stripe.id()), &StripeRow { dataset, stripe: stripe.clone(), is_retiring });
    Ok(datasets)
}

/// Dooms a block whose last pile has been freed, unless its stripe still needs it.
pub fn free_block(txn: &mut Txn, block: BlockId) -> Result<()> {
    let Some(id) = txn.view().get(&keys::stripe_of(block))? else {
        doom(txn, block);
        return Ok(());
    };
    let StripeRow { stripe, .. } = txn.view().require(&keys::stripe(id))?;
    for block in stripe.blocks() {
        if !is_empty(txn.view(), block)? {
            return Ok(());
        }
    }
    end(txn, &stripe)
}

fn is_empty(view: &dyn View, block: BlockId) -> Result<bool> {
    Ok(view.require::<BlockRow>(&keys::block(block))?.piles.is_empty())
}

fn doom(txn: &mut Txn, block: BlockId) {
    txn.delete(keys::block(block));
    txn.put(keys::doomed(block), &());
}

fn end(txn: &mut Txn, stripe: &Stripe) -> Result<()> {
    txn.delete(keys::stripe(stripe.id()));
    for block in stripe.blocks() {
        txn.delete(keys::stripe_of(block));
        if is_empty(txn.view(), block)? {
            doom(txn, block);
        }
    }
    Ok(())
}

pub fn retire(txn: &mut Txn, stripes: &[BlockId]) -> Result<()> {
    for &id in stripes {
        if let Some(row) = txn.view().get(&keys::stripe(id))? {
            txn.put(keys::stripe(id), &StripeRow { is_retiring: true, ..row });
        }
    }
    Ok(())
}

pub fn dissolve(txn: &mut Txn, stripes: &[BlockId]) -> Result<()> {
    for &id in stripes {
        if let Some(StripeRow { stripe, is_retiring: true, .. }) =
            txn.view().get(&keys::stripe(id))?
        {
            end(txn, &stripe)?;
        }
    }
    Ok(())
}
