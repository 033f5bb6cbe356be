//! Rebuilding a damaged replica from the sound parts of all replicas.
//!
//! Each entry and each index has its own checksum, so a block can be made whole even if every
//! replica is damaged, as long as they are damaged in different places. Only the flawed parts cross
//! the network, and the old replica is replaced only by one that has no flaw.

use std::io::Write;

use phdfs_common::{
    format::{Block, BlockTail, PlacedPile, ReadAt},
    ids::BlockId,
    transport::{Dialer, RemoteBlock},
    wire::{Peer, Refusal},
};

use crate::store::{Store, bad_block};

/// Blocks, on a thread of the runtime.
pub(crate) fn mend(
    store: &Store,
    dialer: &Dialer,
    block: BlockId,
    peers: &[Peer],
) -> Result<(), Refusal> {
    let bad = bad_block(block);
    let own = store.reopen(block).ok();
    let remotes: Vec<_> = peers.iter().map(|peer| RemoteBlock { dialer, peer, block }).collect();
    let mut replicas: Vec<&dyn ReadAt> = own.iter().map(|own| &**own as &dyn ReadAt).collect();
    replicas.extend(remotes.iter().map(|remote| remote as &dyn ReadAt));

    let directories = replicas.iter().filter_map(|&replica| Block(replica).directory().ok());
    let directory = { directories }.find(|directory| directory.header.block == block);
    let directory = directory.ok_or_else(|| bad(&"no replica has a sound header and directory"))?;
    let mut draft = store.draft_replacement(block)?;
    let mut write = |bytes: &[u8]| draft.file.write_all(bytes).map_err(|cause| bad(&cause));
    write(&directory.header.encode())?;
    let mut tail = BlockTail::default();
    for pile in &directory.piles {
        let lost = || bad(&format!("a part of pile {} is damaged on every replica", pile.shape.id));
        write(&sound_pile(pile, &replicas).ok_or_else(lost)?)?;
        tail.push(&pile.shape);
    }
    write(&tail.finish())?;
    store.publish(draft).map_err(|cause| bad(&cause))?;
    tracing::info!("mended block {block}");
    Ok(())
}

/// Goes round the replicas twice, since entries can be checked only once the table is sound.
fn sound_pile(pile: &PlacedPile, replicas: &[&dyn ReadAt]) -> Option<Vec<u8>> {
    let mut bytes = replicas.iter().find_map(|&replica| Block(replica).pile(pile).ok())?;
    for replica in replicas.iter().cycle().skip(1).take(2 * replicas.len()) {
        let flaws = pile.shape.flaws(&bytes);
        if flaws.is_empty() {
            break;
        }
        for flaw in flaws {
            let offset = pile.offset + flaw.bytes.start as u64;
            if replica.read_into(&mut bytes[flaw.bytes], offset).is_err() {
                break;
            }
        }
    }
    pile.shape.flaws(&bytes).is_empty().then_some(bytes)
}
