//! Emptying the blocks that are mostly dead or tiny.
//!
//! A block's space comes back only when all of it is freed, so blocks are what is chosen. A block
//! is worth emptying if that copies less than it frees, or merges it with others.

use std::collections::HashMap;

use derive_setters::Setters;
use phdfs_common::{
    limits::{BLOCK_ENTRIES, TINY_BLOCKS_PER_BLOCK},
    path::StorePath,
    stored::Change,
    wire::namenode::BlockContents,
};

use super::{Repiled, inventory::Inventory};
use crate::{
    Layout, Progress, Result, WriteOptions,
    connection::Connection,
    dataset::blocks_of,
    layout::{Placed, in_packed_order},
    paths::dataset_name,
};

/// How to compact.
#[derive(Clone, Debug, Default, Setters)]
pub struct CompactOptions {
    /// Also ends the pins that nobody is reading, so that what only they keep is freed. A job that
    /// was to resume on such a version no longer can.
    drop_idle_pins: bool,
    /// Sets compression and the size of the new piles and blocks. The other settings in `write`
    /// play no part.
    write: WriteOptions,
    /// Only reports what would be done.
    #[setters(rename = "dry_run")]
    is_dry_run: bool,
    #[setters(skip)]
    spares_held: bool,
    /// Keeps `progress` up to date.
    progress: Progress,
}

impl CompactOptions {
    /// Leaves the blocks that would not be freed for now.
    #[doc(hidden)]
    pub fn spare_held(self) -> Self {
        Self { spares_held: true, ..self }
    }
}

/// The blocks that a compaction chose to empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Emptied {
    /// Their number.
    pub blocks: u64,
    /// The bytes in them, on one replica, that no current file has.
    pub dead_bytes: u64,
}

/// What a block holds of the current version.
#[derive(Clone, Default)]
struct BlockUsage {
    pieces: u64,
    live_bytes: u64,
    /// The whole stored sizes of the files that have a piece in it, since a file moves as a whole.
    bytes_to_move: u64,
}

fn plan(
    inventory: &Inventory,
    blocks: &[BlockContents],
    block_bytes: u64,
) -> Result<(Vec<Placed>, Emptied)> {
    let manifest = inventory.manifest();
    let piles = blocks.iter().enumerate().flat_map(|(block, contents)| {
        contents
            .piles
            .iter()
            .enumerate()
            .map(move |(at, pile)| (pile.id, (block, at, pile.entries)))
    });
    let piles: HashMap<_, _> = piles.collect();
    let pieces = |file: usize| {
        let pieces = manifest.pieces(file).map(|piece| piece.stored);
        pieces.filter_map(|piece| Some((*piles.get(&piece.pile)?, piece)))
    };
    let mut usage = vec![BlockUsage::default(); blocks.len()];
    for file in 0..manifest.len() {
        let mut last_block = None;
        for ((block, ..), piece) in pieces(file) {
            usage[block].pieces += 1;
            usage[block].live_bytes += u64::from(piece.len);
            if last_block.replace(block) != Some(block) {
                usage[block].bytes_to_move += manifest.stored_size(file);
            }
        }
    }

    for dictionary in manifest.dictionaries() {
        if let Some(&(block, ..)) = piles.get(&dictionary.pile) {
            usage[block].live_bytes += u64::from(dictionary.len);
            usage[block].bytes_to_move += u64::from(dictionary.len);
        }
    }
    let is_dead = |block: usize| usage[block].bytes_to_move * 2 < blocks[block].data_bytes;
    let is_tiny = |block: usize| {
        // A block with no bytes and no piece to read only names a file that was joined from parts.
        usage[block].pieces + blocks[block].data_bytes > 0
            && usage[block].bytes_to_move * TINY_BLOCKS_PER_BLOCK < block_bytes
            && usage[block].pieces * TINY_BLOCKS_PER_BLOCK < BLOCK_ENTRIES as u64
    };
    let mut chosen: Vec<_> = (0..blocks.len()).filter(|&b| is_dead(b) || is_tiny(b)).collect();
    if matches!(chosen[..], [only] if !is_dead(only)) {
        chosen.clear();
    }
    let dead_bytes =
        |&block: &usize| blocks[block].data_bytes.saturating_sub(usage[block].live_bytes);
    let emptied =
        Emptied { blocks: chosen.len() as u64, dead_bytes: chosen.iter().map(dead_bytes).sum() };

    // Files that were written one by one have no neighbours yet, and get those of their directory.
    let (mut packed, mut singles) = (Vec::new(), Vec::new());
    for file in 0..manifest.len() {
        if pieces(file).any(|((block, ..), _)| chosen.binary_search(&block).is_ok()) {
            match pieces(file).next() {
                Some(((block, pile, 2..), first)) => {
                    let group = (block, pile, inventory.details[file].group.start);
                    packed.push((group, first.entry, file as u32));
                }
                _ => singles.push(file as u32),
            }
        }
    }
    let mut placed = in_packed_order(packed);
    placed.extend(inventory.arrange(&singles, &Layout::Dir)?);
    Ok((placed, emptied))
}

/// Moves the files out of blocks that are mostly dead or tiny.
pub(crate) async fn compact(
    connection: &Connection,
    dataset: &str,
    options: CompactOptions,
) -> Result<Repiled> {
    let CompactOptions { drop_idle_pins, write, is_dry_run, spares_held, progress } = options;
    let dataset = dataset_name(dataset)?;
    write.check()?;
    if drop_idle_pins && !is_dry_run {
        connection.namenodes.submit(Change::DropIdlePins { dataset: dataset.clone() }).await?;
    }
    let inventory =
        Inventory::take(connection, &StorePath { tree: dataset.into(), inner: Default::default() })
            .await?;
    let mut blocks = blocks_of(connection, &inventory.dataset).await?;
    blocks.retain(|block| !(spares_held && block.piles.iter().any(|pile| pile.is_held)));
    let block_bytes = write.block_bytes_for(connection) as u64;
    let planned = tokio::task::spawn_blocking(move || {
        plan(&inventory, &blocks, block_bytes).map(|plan| (inventory, plan))
    });
    let (inventory, (placed, emptied)) = planned.await??;
    let repiled = match is_dry_run {
        true => inventory.forecast(&placed),
        false => inventory.relocate(connection, placed, &write, &progress).await?,
    };
    Ok(Repiled { emptied, ..repiled })
}
