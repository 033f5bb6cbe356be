//! Running the packer on sizes alone, with no contents. No I/O.

use phdfs_common::{
    clock::Timestamp,
    limits::MAX_PILE_DATA_BYTES,
    stored::{Condition, ListingStep, NewFile, NewPile},
    wire::slots::Origins,
};

use super::{
    Writer,
    packer::{Hints, Incoming, PackedBlock, Packer},
};
use crate::{external::Object, layout::Placed};

/// The steps of a listing that add `objects`, in the order of `placed`.
pub fn outline(
    objects: &[Object],
    placed: &[Placed],
    pile_bytes: u64,
) -> impl Iterator<Item = ListingStep> {
    let mut packer = Packer::new(pile_bytes as usize, u64::MAX);
    // So that one call gives the origins of a whole pile.
    packer.max_entries = Origins::MAX_ENTRIES;
    let (size, object) = (|at: usize| objects[at].size, |at: usize| objects[at].clone());
    let blocks = pack_sizes(packer, MAX_PILE_DATA_BYTES.into(), placed, size, object);
    blocks.map(|PackedBlock { piles, files, dirs, .. }| ListingStep::Add { dirs, piles, files })
}

impl Writer {
    /// The piles and files of each block that writing `placed` would make, in order.
    pub(crate) fn dry_run(
        placed: &[Placed],
        size: impl Fn(usize) -> u64,
        object: impl Fn(usize) -> Object,
        pile_bytes: u64,
    ) -> impl Iterator<Item = (Vec<NewPile>, Vec<NewFile>)> {
        let packer = Packer::new(pile_bytes as usize, u64::MAX);
        pack_sizes(packer, pile_bytes, placed, size, object).map(|block| (block.piles, block.files))
    }
}

fn pack_sizes(
    mut packer: Packer,
    piece_bytes: u64,
    placed: &[Placed],
    size: impl Fn(usize) -> u64,
    object: impl Fn(usize) -> Object,
) -> impl Iterator<Item = PackedBlock> {
    let written = Timestamp::now();
    (0..placed.len()).flat_map(move |turn| {
        Hints::new(&placed[turn..], &size).items().for_each(|item| packer.add(item));
        let Object { path, size, tag, attributes } = object(placed[turn].file as usize);
        let file =
            Incoming { path, attributes, written, condition: Condition::Overwrite, object: None };
        packer.add_outside(file, size, tag, piece_bytes);
        if turn + 1 == placed.len() {
            packer.close_block();
        }
        packer.take_full()
    })
}

#[cfg(test)]
mod tests {
    use phdfs_common::stored::Attributes;

    use super::*;
    use crate::layout::{Layout, arrange};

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
        let steps: Vec<_> = outline(&objects, &placed, 100).collect();
        let [ListingStep::Add { piles, files, .. }] = &steps[..] else { panic!("{steps:?}") };
        let shapes: Vec<_> = piles.iter().map(|pile| (pile.entries, pile.data_len)).collect();
        let large = [(1, 4 << 20), (1, 4 << 20), (1, 1 << 20)];
        assert_eq!(shapes, [&[(1, 60), (2, 60), (1, 500)], &large[..], &[(1, 0)]].concat());
        assert_eq!(files[2].record.group(), 0..2);
    }
}
