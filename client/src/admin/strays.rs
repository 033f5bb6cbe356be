//! Finding what a recovery has to take in: blocks of files, and the stripes that parity blocks name.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use phdfs_common::{
    format::{Block, ReadAt},
    ids::{BlockId, ClusterId},
    stored::{Change, Stripe, StripeChange},
    transport::{Dialer, RemoteBlock},
    wire::{
        Peer, Refusal,
        namenode::{BlockLocation, FindHolders, Strays},
    },
};

use crate::{Error, Result, connection::Connection};

/// A block of files to read. It has no replicas if only its stripe is left.
#[derive(Clone)]
pub(super) struct Stray {
    pub block: BlockId,
    pub replicas: Vec<Peer>,
    pub stripe: Option<Arc<FoundStripe>>,
}

pub(super) struct FoundStripe {
    cluster: ClusterId,
    stripe: Stripe,
    members: Vec<BlockLocation>,
}

impl Stray {
    /// Calls `read` with its replicas, followed by what its stripe makes of it. Blocks.
    pub fn with_replicas<T>(
        &self,
        dialer: &Dialer,
        read: impl FnOnce(&[&dyn ReadAt], &[RemoteBlock]) -> T,
    ) -> T {
        let own =
            self.replicas.iter().map(|peer| (None, RemoteBlock::new(dialer, peer, self.block)));
        let members = self.stripe.iter().flat_map(|found| found.members.iter().enumerate());
        let others =
            members.filter(|(_, other)| other.block != self.block).filter_map(|(member, other)| {
                Some((Some(member), RemoteBlock::new(dialer, other.replicas.first()?, other.block)))
            });
        let (members, remotes): (Vec<_>, Vec<_>) = own.chain(others).unzip();
        let files = remotes.iter().map(|remote| remote as &dyn ReadAt);
        let sources: Vec<_> = members
            .iter()
            .zip(files.clone())
            .filter_map(|(at, file)| Some(((*at)?, file)))
            .collect();
        let decode =
            |found: &'_ Arc<FoundStripe>| Some((found.stripe.member(self.block)?, found.cluster));
        let decoded: Vec<_> = (self.stripe.iter().zip(self.stripe.iter().filter_map(decode)))
            .flat_map(|(found, (member, cluster))| found.stripe.decode(cluster, member, &sources))
            .collect();
        let replicas = files.take(self.replicas.len()).chain(decoded.iter().map(|file| file as _));
        read(&replicas.collect::<Vec<_>>(), &remotes)
    }
}

/// The stripe of a parity block, and its cluster. Blocks.
fn read_stripe(dialer: &Dialer, location: &BlockLocation) -> Option<(ClusterId, Stripe)> {
    location.replicas.iter().find_map(|peer| {
        let remote = RemoteBlock::new(dialer, peer, location.block);
        let stripe = Stripe::of_block(&remote).ok()??;
        Some((Block(&remote).header().ok()?.cluster, stripe))
    })
}

/// The blocks in order of id, and the stripes with the most complete first.
pub(super) async fn find(connection: &Connection) -> Result<(Vec<Stray>, Vec<Arc<FoundStripe>>)> {
    let (mut blocks, mut stripes, mut after) = (BTreeMap::new(), BTreeMap::new(), None);
    loop {
        let page = connection.namenodes.call(Strays { after }).await?;
        for location in page.rows {
            let (block, replicas) = (location.block, location.replicas.clone());
            let dialer = connection.dialer.clone();
            if let Some(found) =
                tokio::task::spawn_blocking(move || read_stripe(&dialer, &location)).await?
            {
                stripes.insert(found.1.id(), found);
            }
            blocks.insert(block, Stray { block, replicas, stripe: None });
            after = Some(block);
        }
        if page.is_last {
            break;
        }
    }
    let mut found = Vec::new();
    for (cluster, stripe) in stripes.into_values() {
        let members = connection.namenodes.call(FindHolders(stripe.blocks().collect())).await?;
        found.push(Arc::new(FoundStripe { cluster, stripe, members }));
    }
    found.sort_by_key(|one| one.members.iter().filter(|at| at.replicas.is_empty()).count());
    for one in &found {
        one.stripe.parity().iter().for_each(|shard| drop(blocks.remove(&shard.block)));
        for BlockLocation { block, replicas, .. } in &one.members[..one.stripe.data().len()] {
            if replicas.is_empty() {
                blocks.entry(*block).or_insert(Stray {
                    block: *block,
                    replicas: Vec::new(),
                    stripe: None,
                });
            }
            blocks.get_mut(block).map(|stray| stray.stripe.get_or_insert(one.clone()));
        }
    }
    Ok((blocks.into_values().collect(), found))
}

impl FoundStripe {
    /// Has the stripe taken in, after its data blocks, and adds those to the ones that are `taken`.
    /// If they are grouped in another way, its parity is dropped, unless some block needs it.
    pub async fn adopt(
        &self,
        connection: &Connection,
        taken: &mut HashSet<BlockId>,
    ) -> Result<Option<Error>> {
        let submit = |change| connection.namenodes.submit(Change::Stripe(change));
        if !self.stripe.blocks().any(|block| taken.contains(&block)) {
            match submit(StripeChange::Adopt(self.stripe.clone())).await {
                Err(error) if matches!(error.refusal(), Some(Refusal::Moved(_))) => {}
                adopted => {
                    taken.extend(self.stripe.blocks());
                    return adopted.map(|_| None);
                }
            }
        }
        match submit(StripeChange::Discard(self.stripe.clone())).await {
            Err(error) if matches!(error.refusal(), Some(Refusal::BadBlock { .. })) => {
                Ok(Some(error))
            }
            discarded => discarded.map(|_| None),
        }
    }
}
