//! Finding the piles of a block whose header, directory or footer may be damaged or cut off.
//!
//! Each part is taken from the first replica on which it is sound. If no replica has a sound
//! directory, the piles are found by the shape that ends each of them: the first pile starts after
//! the header, and each other one where the one before ends. Following that chain keeps out shapes
//! that are merely the contents of a stored file. A pile whose own shape is lost too is
//! [rebuilt](super::pile::RebuiltPile) from its table. Its id is not in the block any more, so it
//! goes by a stand-in, and is never taken for a pile that a reader asks for by a real id.

use std::collections::BTreeMap;

use super::{
    Block, BlockHeader, Directory, EntryName, FormatError, PileShape, PlacedPile, ReadAt, Table,
    block::{HEADER_BYTES, stand_in_id},
    pile::RebuiltPile,
};
use crate::{ids::BlockId, limits::MAX_PILE_DATA_BYTES, wire::heartbeat::BlockDescription};

/// What can be told of a block from its replicas together.
#[derive(Debug)]
pub struct Salvage {
    /// The header, and the piles that were found.
    pub directory: Directory,
    /// If not, the dataset in the header is only what the damaged bytes say.
    pub has_sound_header: bool,
    /// What is wrong, if no replica has a sound header or none has a sound directory.
    pub damage: Option<FormatError>,
    has_sound_directory: bool,
    /// The names section of each pile whose id is lost, by the pile's offset.
    rebuilt_names: BTreeMap<u64, Vec<u8>>,
}

/// What `read` gives for the first replica on which it succeeds, or else its first failure.
fn first_sound<T>(
    replicas: &[&dyn ReadAt],
    read: impl Fn(Block<dyn ReadAt + '_>) -> Result<T, FormatError>,
) -> Result<T, FormatError> {
    let mut failure = None;
    for &replica in replicas {
        match read(Block(replica)) {
            Ok(part) => return Ok(part),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    Err(failure.unwrap_or(FormatError::NoReplica))
}

impl Salvage {
    /// Examines the replicas of `block`. It fails only if none has anything of a block in it, or if
    /// they are of a format that is unknown.
    pub fn of(replicas: &[&dyn ReadAt], block: BlockId) -> Result<Self, FormatError> {
        let (header, header_damage) = match first_sound(replicas, |replica| replica.header()) {
            Ok(BlockHeader { format: BlockHeader::PARITY_FORMAT, .. }) => {
                return Err(FormatError::Parity);
            }
            Ok(header) => (header, None),
            Err(error) => match first_sound(replicas, |replica| replica.damaged_header(block)) {
                Ok(header) => (header, Some(error)),
                Err(_) => return Err(error),
            },
        };
        let mut salvage = Self {
            directory: Directory { header, piles: Vec::new() },
            has_sound_header: header_damage.is_none(),
            damage: header_damage,
            has_sound_directory: true,
            rebuilt_names: BTreeMap::new(),
        };
        match first_sound(replicas, |replica| replica.piles()) {
            Ok(piles) => salvage.directory.piles = piles,
            Err(error) => {
                salvage.has_sound_directory = false;
                salvage.scan(replicas);
                match salvage.damage {
                    Some(error) if salvage.directory.piles.is_empty() => return Err(error),
                    Some(_) => {}
                    None => salvage.damage = Some(error),
                }
            }
        }
        Ok(salvage)
    }

    /// Finds the piles with no help from the directory. It reads every replica in full.
    fn scan(&mut self, replicas: &[&dyn ReadAt]) {
        let read = |replica: &dyn ReadAt, offset: u64| {
            Block(replica).read_leniently(offset..replica.size().unwrap_or(0)).0
        };
        let mut shapes = BTreeMap::new();
        for &replica in replicas {
            for PlacedPile { offset, shape } in shapes_in(&read(replica, 0)) {
                shapes.entry(offset).or_insert(shape);
            }
        }
        let BlockHeader { block, format, .. } = self.directory.header;
        let mut next = Some(HEADER_BYTES as u64);
        while let Some(offset) = next {
            if let Some(&shape) = shapes.get(&offset) {
                self.directory.piles.push(PlacedPile { offset, shape });
                next = Some(offset + shape.pile_len() as u64);
                continue;
            }
            let rebuild = |&replica: &&dyn ReadAt| {
                RebuiltPile::find(&read(replica, offset), format, stand_in_id(block, offset))
            };
            // Where this pile's file bytes end, at the latest.
            let mut data_end = offset + u64::from(MAX_PILE_DATA_BYTES);
            if let Some(RebuiltPile { shape, names }) = replicas.iter().find_map(rebuild) {
                data_end = offset + u64::from(shape.data_len);
                self.directory.piles.push(PlacedPile { offset, shape });
                self.rebuilt_names.insert(offset, names);
            }
            // A chain that ends before that may be a block that was stored as a file.
            let mut later = shapes.range(offset..).map(|(&start, _)| start);
            next = later.find(|&start| chain_end(&shapes, start) > data_end);
        }
    }

    /// Whether the pile's id is its real one.
    pub fn has_id(&self, pile: &PlacedPile) -> bool {
        !self.rebuilt_names.contains_key(&pile.offset)
    }

    /// Whether some pile was found whose id is lost.
    pub fn has_pile_without_id(&self) -> bool {
        !self.rebuilt_names.is_empty()
    }

    /// A pile's table, from the first of `replicas` on which it is sound.
    pub fn table(&self, replicas: &[&dyn ReadAt], pile: &PlacedPile) -> Result<Table, FormatError> {
        first_sound(replicas, |replica| replica.table(pile))
    }

    /// A pile's names. If they are damaged on all `replicas`, the entries of `table` get names in
    /// `lost+found`, and the damage is given too.
    pub fn names(
        &self,
        replicas: &[&dyn ReadAt],
        pile: &PlacedPile,
        table: &Table,
    ) -> (Vec<EntryName>, Option<FormatError>) {
        let names = match self.rebuilt_names.get(&pile.offset) {
            Some(names) => EntryName::decode_all(names, &pile.shape),
            None => first_sound(replicas, |replica| replica.names(pile)),
        };
        let stand_ins = table.entries().iter().zip(0..);
        let stand_ins =
            stand_ins.map(|(placed, n)| EntryName::stand_in(pile.shape.id, n, placed.len));
        names.map_or_else(|error| (stand_ins.collect(), Some(error)), |names| (names, None))
    }

    /// Says whether the piles that were found are all that the block needs, so that it can be given
    /// a new directory. If only the last one's id was missing, that pile gets it from `description`,
    /// and its names are written to `bytes`, which hold the block.
    pub fn complete(&mut self, description: &BlockDescription, bytes: &mut Vec<u8>) -> bool {
        if self.has_sound_directory {
            return true;
        }
        let piles = &mut self.directory.piles;
        let mut end = HEADER_BYTES as u64;
        let has_no_gap = piles.iter().all(|pile| {
            pile.offset == std::mem::replace(&mut end, pile.offset + pile.shape.pile_len() as u64)
        });
        let is_found = |id| piles.iter().any(|pile| pile.shape.id == id);
        let missing = description.piles.iter().copied().find(|&id| !is_found(id));
        // If no file byte is unaccounted for, then no pile can have come after the last one found.
        let data_bytes: u64 = piles.iter().map(|pile| u64::from(pile.shape.data_len)).sum();
        let Some(last) = piles.last_mut() else { return false };
        let others_have_ids = self.rebuilt_names.keys().all(|&offset| offset == last.offset);
        if !has_no_gap
            || !others_have_ids
            || (missing.is_some() && data_bytes < description.data_bytes)
        {
            return false;
        }
        if let Some(names) = self.rebuilt_names.remove(&last.offset) {
            last.shape.id = missing.unwrap_or(last.shape.id);
            let table_end =
                last.offset as usize + last.shape.data_len as usize + last.shape.table_len();
            bytes.resize(table_end, 0);
            bytes.extend(names);
        }
        true
    }
}

/// Every shape in `block` that ends the pile that it describes. The copies in the directory do not.
fn shapes_in(block: &[u8]) -> impl Iterator<Item = PlacedPile> {
    let windows = block.windows(PileShape::BYTES).enumerate();
    windows.filter(|(_, bytes)| matches!(bytes, [b'P', b'I', b'L', ..])).filter_map(
        |(at, bytes)| {
            let (shape, end) = (PileShape::decode(bytes).ok()?, at + PileShape::BYTES);
            let start = end.checked_sub(shape.pile_len()).filter(|&start| start >= HEADER_BYTES)?;
            let (pile, block) = (PlacedPile { offset: start as u64, shape }, Block(block));
            (block.table(&pile).is_ok() || block.names(&pile).is_ok()).then_some(pile)
        },
    )
}

/// Where the piles end that follow one another from `start`.
fn chain_end(shapes: &BTreeMap<u64, PileShape>, mut start: u64) -> u64 {
    while let Some(shape) = shapes.get(&start) {
        start += shape.pile_len() as u64;
    }
    start
}

#[cfg(test)]
pub(super) mod tests;
