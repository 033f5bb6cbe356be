//! Making a stripe: reading its data blocks, and writing its parity blocks.
//!
//! Each data block is read whole and checked before it goes into the parity, so damage is never
//! coded. It is dropped before the next is read, so memory does not grow with the stripe's width.
//! The parity blocks are written under a lease, so those of a worker that dies are collected.

use std::{convert::Infallible, sync::Arc, time::Duration};

use phdfs_client::{
    Result,
    internal::{Connection, Detail},
};
use phdfs_common::{
    buffers::HUGE_PAGE_BYTES,
    format::{FormatError, ReadAt, stripe::Coder},
    ids::{BlockId, ClusterId, LeaseId},
    limits::MAX_BLOCK_BYTES,
    stored::{Change, Shard, Stripe, StripeChange},
    transport::{Dialer, RemoteBlock, Role, Upload},
    wire::{Peer, Refusal, change::Outcome, datanode::Request, stripes::StripePlan},
};
use tokio::{runtime::Handle, task::spawn_blocking};

pub(crate) async fn encode(connection: &Connection, plan: StripePlan) -> Result<()> {
    let (dialer, own) = (connection.dialer.clone(), plan.clone());
    let (data, parity) = spawn_blocking(move || compute(&dialer, &own)).await??;
    let (dataset, lease) = (plan.dataset, LeaseId::random());
    let allocate = Change::Stripe(StripeChange::Allocate { dataset, code: plan.code, lease });
    let Outcome::Allocated(allocated) = connection.namenodes.submit(allocate).await? else {
        return Err(Detail::Unexpected.into());
    };
    let ids = (0..).map(|number| BlockId(allocated.block.0.wrapping_add(number)));
    let shards =
        data.into_iter().chain(ids.zip(&parity).map(|(id, bytes)| Shard::of_parity(id, bytes)));
    let StripePlan { dataset_name, code, parity: holders, .. } = plan;
    let stripe = Stripe { dataset, dataset_name, code, shards: shards.collect() };
    let stored = async {
        let members = (stripe.data().len()..).zip(parity).zip(&holders);
        let uploads = members.map(|((member, bytes), holder)| {
            upload(&connection.dialer, connection.cluster, &stripe, member, bytes, holder)
        });
        futures::future::try_join_all(uploads).await?;
        let (stripe, holders) = (stripe.clone(), holders.iter().map(|peer| peer.node).collect());
        let commit = Change::Stripe(StripeChange::Commit { lease, stripe, holders });
        connection.namenodes.submit(commit).await.map(drop)
    };
    let outcome = tokio::select! {
        outcome = stored => outcome,
        Err(error) = renew(connection, lease, Duration::from_millis(allocated.renew_every_ms)) => Err(error),
    };
    if outcome.is_err() {
        // If this fails too, the lease runs out.
        let _ = connection.namenodes.submit(Change::EndLease(lease)).await;
    }
    outcome
}

async fn renew(connection: &Connection, lease: LeaseId, every: Duration) -> Result<Infallible> {
    loop {
        tokio::time::sleep(every).await;
        connection.namenodes.submit(Change::RenewLease(lease)).await?;
    }
}

/// Describes the data blocks, and gives each parity block up to its tail, with a header yet to be
/// filled in. Blocks.
fn compute(dialer: &Arc<Dialer>, plan: &StripePlan) -> Result<(Vec<Shard>, Vec<Vec<u8>>), Refusal> {
    let remotes: Vec<_> =
        plan.data.iter().map(|(block, peer)| RemoteBlock::new(dialer, peer, *block)).collect();
    let failed = |member: usize, cause: FormatError| {
        let (block, peer) = &plan.data[member];
        if remotes[member].outage().is_none() {
            // Once it is known to be damaged, the next plan names another replica.
            let report = Request::Suspect(*block);
            let _ = Handle::current().block_on(dialer.call::<_, ()>(
                Role::Datanode,
                &peer.address,
                &report,
            ));
        }
        Refusal::BadBlock { block: *block, cause: cause.to_string() }
    };
    let members: Vec<_> = (0..remotes.len()).collect();
    let end_of = |&member: &usize| match remotes[member].size() {
        Ok(size) => Ok(size.min(MAX_BLOCK_BYTES)),
        Err(cause) => Err(failed(member, cause.into())),
    };
    let ends = members.iter().map(end_of).collect::<Result<Vec<_>, _>>()?;
    let (coder, end) = (Coder::new(ends.clone()), ends.iter().copied().max().unwrap_or(0));
    let start = |member| (coder.shares(member, 0..end, &members), vec![0; end as usize]);
    let mut parity: Vec<_> = (members.len()..).take(plan.parity.len()).map(start).collect();
    let (mut shards, mut file) = (Vec::new(), Vec::new());
    for (member, (block, _)) in plan.data.iter().enumerate() {
        file.resize(ends[member] as usize, 0);
        let shard = read(&remotes[member], &mut file).and_then(|()| Shard::of_data(*block, &file));
        shards.push(shard.map_err(|cause| failed(member, cause))?);
        for (shares, sum) in &mut parity {
            shares[member].add_to(sum, &file, 0);
        }
    }
    Ok((shards, parity.into_iter().map(|(_, sum)| sum).collect()))
}

fn read(remote: &RemoteBlock, file: &mut [u8]) -> Result<(), FormatError> {
    let offsets = (0..).step_by(2 * HUGE_PAGE_BYTES);
    let mut slices = file.chunks_mut(2 * HUGE_PAGE_BYTES).zip(offsets);
    Ok(slices.try_for_each(|(slice, offset)| remote.read_into(slice, offset))?)
}

async fn upload(
    dialer: &Dialer,
    cluster: ClusterId,
    stripe: &Stripe,
    member: usize,
    bytes: Vec<u8>,
    holder: &Peer,
) -> Result<(), Refusal> {
    let (block, header) = (stripe.shards[member].block, stripe.header(cluster, member));
    let mut upload = Upload::start(dialer, block, std::slice::from_ref(holder)).await;
    let coded = bytes::Bytes::from(bytes).slice(header.len()..);
    for part in [header, coded, stripe.tail().into()] {
        upload.send(part).await;
    }
    upload.end().await;
    match upload.written().await.failed.pop() {
        Some((_, cause)) => {
            Err(Refusal::BadBlock { block, cause: format!("{}: {cause}", holder.address) })
        }
        None => Ok(()),
    }
}
