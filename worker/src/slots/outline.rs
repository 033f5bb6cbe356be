//! Giving objects their places in piles, from their sizes alone. No I/O.

use phdfs_client::internal::{Object, Placed};
use phdfs_common::{
    clock::Timestamp,
    ids::PileId,
    limits::{MAX_PILE_DATA_BYTES, MAX_PILE_NAMES_BYTES},
    wire::{
        Content, FileRecord, Piece,
        change::{Condition, NewFile, NewPile},
        slots::{ListingStep, Origins},
    },
};

/// With these, a pile's names fit in its index, and one call gives its origins.
const PILE_ENTRIES: usize = Origins::MAX_ENTRIES;
const PILE_PATH_BYTES: usize = MAX_PILE_NAMES_BYTES as usize / 2;
/// A step ends with the pile that takes it past any of these.
const STEP_FILES: usize = 4096;
const STEP_PILES: usize = 1024;
const STEP_PATH_BYTES: usize = 2 << 20;

/// The steps of a listing that add `objects`, in the order of `placed`.
pub(super) struct Outline<'a> {
    objects: &'a [Object],
    placed: &'a [Placed],
    pile_bytes: u64,
    next_pile: PileId,
    now: Timestamp,
}

impl<'a> Outline<'a> {
    pub fn new(objects: &'a [Object], placed: &'a [Placed], pile_bytes: u64) -> Self {
        Self { objects, placed, pile_bytes, next_pile: PileId::random(), now: Timestamp::now() }
    }

    fn object(&self, turn: &Placed) -> &'a Object {
        &self.objects[turn.file as usize]
    }

    /// How many of `placed`, from the first, fit in a pile.
    fn fitting(&self, placed: &[Placed]) -> usize {
        let (mut bytes, mut path_bytes) = (0, 0);
        let fits = |turn: &&Placed| {
            bytes += self.object(turn).size;
            path_bytes += self.object(turn).path.as_str().len();
            bytes <= self.pile_bytes && path_bytes <= PILE_PATH_BYTES
        };
        placed.iter().take(PILE_ENTRIES).take_while(fits).count()
    }

    /// The files of the next pile. It ends early before a run that would fit in a pile of its own.
    fn take_pile(&mut self) -> &'a [Placed] {
        let most = self.fitting(self.placed).max(1);
        let is_split = |&start: &usize| {
            self.placed[start].runs.iter().map(|&len| len as usize).any(|len| {
                start + len > most && self.fitting(&self.placed[start..start + len]) == len
            })
        };
        let taken;
        (taken, self.placed) = self.placed.split_at((1..most).find(is_split).unwrap_or(most));
        taken
    }

    fn new_pile(&mut self, data_len: u32, entries: usize) -> NewPile {
        let id = std::mem::replace(&mut self.next_pile, PileId::random());
        NewPile { id, data_len, entries: entries as u32, next: self.next_pile, is_awaited: false }
    }

    fn file(&self, object: &Object, pieces: Vec<Piece>, group: std::ops::Range<u32>) -> NewFile {
        let Object { path, size, tag, attributes } = object.clone();
        let content = Content::Outside { pieces, group, tag };
        let record = FileRecord { size, crc: 0, attributes, written: self.now, content };
        NewFile { path, record, condition: Condition::Overwrite }
    }
}

impl Iterator for Outline<'_> {
    type Item = ListingStep;

    fn next(&mut self) -> Option<ListingStep> {
        let (mut piles, mut files, mut path_bytes) = (Vec::new(), Vec::new(), 0);
        while !self.placed.is_empty()
            && files.len() < STEP_FILES
            && piles.len() < STEP_PILES
            && path_bytes < STEP_PATH_BYTES
        {
            let turns = self.take_pile();
            path_bytes +=
                turns.iter().map(|turn| self.object(turn).path.as_str().len()).sum::<usize>();
            let bytes: u64 = turns.iter().map(|turn| self.object(turn).size).sum();
            let most = u64::from(MAX_PILE_DATA_BYTES);
            if bytes > most {
                let first = piles.len();
                let starts = (0..bytes).step_by(most as usize);
                piles
                    .extend(starts.map(|start| self.new_pile((bytes - start).min(most) as u32, 1)));
                let piece =
                    |pile: &NewPile| Piece { pile: pile.id, entry: 0, len: pile.data_len, crc: 0 };
                let pieces = piles[first..].iter().map(piece).collect();
                files.push(self.file(self.object(&turns[0]), pieces, 0..1));
                continue;
            }
            let pile = self.new_pile(bytes as u32, turns.len());
            let mut first = 0;
            for group in turns.chunk_by(|_, next| !next.starts_group) {
                let entries = first..first + group.len() as u32;
                for (turn, entry) in group.iter().zip(entries.clone()) {
                    let object = self.object(turn);
                    let piece = Piece { pile: pile.id, entry, len: object.size as u32, crc: 0 };
                    files.push(self.file(object, vec![piece], entries.clone()));
                }
                first = entries.end;
            }
            piles.push(pile);
        }
        (!files.is_empty()).then(|| ListingStep::Add { dirs: Vec::new(), piles, files })
    }
}

#[cfg(test)]
mod tests {
    use phdfs_common::wire::Attributes;

    use super::*;
    use phdfs_client::{Layout, internal::arrange};

    #[test]
    fn a_directory_that_fits_a_pile_is_not_split_and_a_large_object_is() {
        let sizes =
            [("a/1", 60), ("b/1", 30), ("b/2", 30), ("c/1", 500), ("d/1", 9 << 20), ("e/1", 0)];
        let attributes = Attributes { mtime: Timestamp(0), mode: 0 };
        let objects = sizes.map(|(path, size)| Object {
            path: path.to_owned().try_into().unwrap(),
            size,
            tag: String::new(),
            attributes,
        });
        let placed = arrange(6, |at| objects[at].path.as_str(), None, &Layout::Dir).unwrap();
        let steps: Vec<_> = Outline::new(&objects, &placed, 100).collect();
        let [ListingStep::Add { piles, files, .. }] = &steps[..] else { panic!("{steps:?}") };
        let shapes: Vec<_> = piles.iter().map(|pile| (pile.entries, pile.data_len)).collect();
        let large = [(1, 4 << 20), (1, 4 << 20), (1, 1 << 20)];
        assert_eq!(shapes, [&[(1, 60), (2, 60), (1, 500)], &large[..], &[(1, 0)]].concat());
        assert_eq!(files[2].record.group(), 0..2);
    }
}
