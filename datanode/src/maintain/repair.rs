//! Building the best replica that can be had from the sound parts of all replicas.
//!
//! Each entry and each index has its own checksum, so a block can be made whole even if every
//! replica is damaged, as long as they are damaged in different places. If some part is sound
//! nowhere, the result still has all the other parts, and is marked as damaged. That is how the
//! sound files of such a block keep their replication. A part is only ever replaced by one that
//! matches its checksum, and a datanode that has a replica fetches only the parts that it lacks.
//!
//! A member of a stripe is rebuilt whole from the other members. If too many of those are damaged for
//! that, what they decode to counts as further replicas, since each part of that is sound if the few spans
//! that it comes from are.

use std::io;

use phdfs_common::{
    format::{
        Block, BlockHeader, BlockTail, Corruption, CorruptionKind, FormatError, PlacedPile, ReadAt,
        Salvage, stripe::Decoded,
    },
    ids::BlockId,
    transport::{Dialer, RemoteBlock},
    wire::{Peer, Refusal, heartbeat::BlockDescription, stripes::StripeSources},
};

use crate::store::{Store, bad_block};

/// Rebuilds this datanode's replica, or makes one. Blocks, on a thread of the runtime.
pub(crate) fn repair(
    store: &Store,
    dialer: &Dialer,
    block: BlockId,
    peers: &[Peer],
    description: &BlockDescription,
) -> Result<(), Refusal> {
    let remote = |peer| RemoteBlock::new(dialer, peer, block);
    let remotes: Vec<_> = peers.iter().map(remote).collect();
    let Some(StripeSources { stripe, sources }) = description.stripe.as_deref() else {
        return salvage(store, block, &remotes, &[], &[], description);
    };
    let member = stripe.member(block).ok_or(Refusal::NoSuchBlock(block))?;
    let others: Vec<_> = (sources.iter())
        .map(|(other, peer)| {
            RemoteBlock::new(dialer, peer, stripe.shards[usize::from(*other)].block)
        })
        .collect();
    let sources: Vec<_> = sources
        .iter()
        .zip(&others)
        .map(|(source, file)| (source.0.into(), file as &dyn ReadAt))
        .collect();
    let (cluster, draft) =
        (store.identity.cluster, || store.draft_replacement(block).map_err(io::Error::other));
    let cause = match stripe.rebuild(cluster, member, sources.clone(), draft) {
        Ok(draft) => {
            tracing::info!("rebuilt block {block} from its stripe");
            return store.publish(draft, true);
        }
        Err(cause) => cause,
    };
    if member >= stripe.data().len() || matches!(cause, FormatError::Io(_)) {
        // Parity has no parts that could be checked alone. It is tried again, by when the data
        // blocks may have been repaired.
        return Err(bad_block(block)(&cause));
    }
    let decoded: Vec<_> = stripe.decode(cluster, member, &sources).collect();
    salvage(store, block, &remotes, &decoded, &others, description)
}

/// `others` are the members of the stripe that `decoded` reads.
fn salvage(
    store: &Store,
    block: BlockId,
    sources: &[RemoteBlock],
    decoded: &[Decoded],
    others: &[RemoteBlock],
    description: &BlockDescription,
) -> Result<(), Refusal> {
    let bad = bad_block(block);
    let is_this_block =
        |replica: &dyn ReadAt| !Block(replica).header().is_ok_and(|header| header.block != block);
    let own = store.reopen(block).ok().filter(|own| is_this_block(&**own));
    let mut replicas: Vec<&dyn ReadAt> = own.iter().map(|own| &**own as &dyn ReadAt).collect();
    let remotes = sources.iter().map(|source| source as &dyn ReadAt);
    replicas.extend(remotes.filter(|&replica| is_this_block(replica)));
    replicas.extend(decoded.iter().map(|file| file as &dyn ReadAt));

    if replicas.is_empty() {
        store.announce_salvaged(block);
        return Err(bad(&"no replica can be opened"));
    }
    let mut bytes = overlay(&replicas);
    // Where nothing can be made of the bytes, they are kept and copied as they are.
    let salvage = Salvage::of(&replicas, block).ok();
    let has_sound_index = salvage.as_ref().is_some_and(|salvage| salvage.damage.is_none());
    let is_sound = salvage.is_some_and(|mut salvage| {
        if !salvage.has_sound_header {
            salvage.directory.header = BlockHeader {
                cluster: store.identity.cluster,
                dataset: description.dataset,
                dataset_name: description.dataset_name.clone(),
                ..salvage.directory.header
            };
        }
        rebuild(&mut bytes, salvage, &replicas, description)
    });
    // What a datanode that did not answer holds may be the very part that is missing.
    if !is_sound && let Some(outage) = sources.iter().chain(others).find_map(RemoteBlock::outage) {
        return Err(bad(&outage));
    }

    let is_unchanged = own.is_some_and(|own| {
        let (old, is_readable) = Block(&*own).read_leniently(0..own.size().unwrap_or(0));
        // Bytes that the disk fails to give may come back, so they are given up only for a gain.
        old == bytes && (is_readable || !is_sound)
    });
    if is_unchanged {
        store.set_damaged(block, !is_sound);
    } else {
        let mut draft = store.draft_replacement(block)?;
        draft.append(&bytes)?;
        if !has_sound_index || !is_sound {
            store.keep_in_trash(block);
        }
        store.publish(draft, is_sound)?;
    }
    if is_sound {
        tracing::info!("mended block {block}");
    } else {
        tracing::warn!("a part of block {block} is damaged on every replica; the rest is kept");
        store.announce_salvaged(block);
    }
    Ok(())
}

/// The bytes of the first replica, and then those of longer ones where it is cut short.
fn overlay(replicas: &[&dyn ReadAt]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &replica in replicas {
        let rest = bytes.len() as u64..replica.size().unwrap_or(0);
        bytes.extend(Block(replica).read_leniently(rest).0);
    }
    bytes
}

/// Replaces what it can of the damaged parts of a block, and says whether it is then all sound.
fn rebuild(
    bytes: &mut Vec<u8>,
    mut salvage: Salvage,
    replicas: &[&dyn ReadAt],
    description: &BlockDescription,
) -> bool {
    overwrite(bytes, 0, &salvage.directory.header.encode());
    let is_complete = salvage.complete(description, bytes);
    let (mut tail, mut is_sound) = (BlockTail::default(), is_complete);
    let mut end = salvage.directory.header.encode().len();
    for pile in &salvage.directory.piles {
        // The names and shape of a pile whose id is lost have no checksum to go by.
        let has_id = salvage.has_id(pile);
        let start = pile.offset as usize;
        end = start + pile.shape.pile_len();
        if has_id {
            let shape = pile.shape.to_bytes();
            overwrite(bytes, end - shape.len(), &shape);
        }
        is_sound &= repair_pile(pile, bytes.get_mut(start..).unwrap_or_default(), replicas, has_id);
        tail.push(&pile.shape);
    }
    if is_complete {
        bytes.truncate(end);
        bytes.extend(tail.finish());
    }
    is_sound
}

fn overwrite(bytes: &mut Vec<u8>, offset: usize, part: &[u8]) {
    bytes.resize(bytes.len().max(offset + part.len()), 0);
    bytes[offset..][..part.len()].copy_from_slice(part);
}

/// Replaces the damaged parts of the pile at the start of `bytes`, and says whether it is then
/// sound.
fn repair_pile(
    pile: &PlacedPile,
    bytes: &mut [u8],
    replicas: &[&dyn ReadAt],
    has_id: bool,
) -> bool {
    let corruptions_in = |bytes: &[u8]| -> Vec<Corruption> {
        let can_check = |corruption: &Corruption| {
            has_id || !matches!(corruption.kind, CorruptionKind::Names | CorruptionKind::Shape)
        };
        pile.shape.corruptions(bytes).into_iter().filter(can_check).collect()
    };
    let mut corruptions = corruptions_in(bytes);
    // Twice round, since entries can be checked only once the table is sound.
    for replica in replicas.iter().chain(replicas) {
        if corruptions.is_empty() {
            break;
        }
        let mut trial = bytes[..bytes.len().min(pile.shape.pile_len())].to_vec();
        for corruption in &corruptions {
            if let Some(part) = trial.get_mut(corruption.bytes.clone()) {
                // A part that cannot be read fails its checksum below.
                let _ = replica.read_into(part, pile.offset + corruption.bytes.start as u64);
            }
        }
        let left = corruptions_in(&trial);
        for repaired in corruptions.into_iter().filter(|corruption| !left.contains(corruption)) {
            bytes[repaired.bytes.clone()].copy_from_slice(&trial[repaired.bytes]);
        }
        corruptions = left;
    }
    corruptions.is_empty()
}
