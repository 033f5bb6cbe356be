use super::*;
use crate::{
    checksum::crc32c,
    format::{BlockTail, PileBuilder},
    ids::{ClusterId, DatasetId, PileId},
};

pub(in crate::format) const BLOCK: BlockId = BlockId(0xb10c << 48);

/// A block whose files are called `PILE/ENTRY`, and where each pile's table ends.
pub(in crate::format) fn block_of(piles: &[Vec<Vec<u8>>]) -> (Vec<u8>, Vec<usize>) {
    let header = BlockHeader {
        format: BlockHeader::FORMAT,
        cluster: ClusterId(1),
        dataset: DatasetId(2),
        dataset_name: "ds".to_owned().try_into().unwrap(),
        block: BLOCK,
    };
    let (mut bytes, mut tail, mut table_ends) =
        (header.encode().to_vec(), BlockTail::default(), vec![]);
    for (number, files) in piles.iter().enumerate() {
        let mut pile = PileBuilder::new(PileId(number as u64));
        for (file, entry) in files.iter().zip(0..) {
            let path = format!("{number}/{entry}").try_into().unwrap();
            pile.push(
                &EntryName { path, ..EntryName::stand_in(PileId(9), entry, file.len() as u32) },
                file,
            );
        }
        let (shape, pile) = pile.finish();
        table_ends.push(bytes.len() + shape.data_len as usize + shape.table_len());
        bytes.extend(pile);
        tail.push(&shape);
    }
    bytes.extend(tail.finish());
    (bytes, table_ends)
}

pub(in crate::format) fn files(seed: u64, lens: &[usize]) -> Vec<Vec<u8>> {
    let mut noise = (seed << 32..).map(|n| crc32c(&n.to_le_bytes()) as u8);
    lens.iter().map(|&len| noise.by_ref().take(len).collect()).collect()
}

/// The paths and contents of the entries that match their checksums.
fn sound_files(bytes: &[u8]) -> Vec<(String, Vec<u8>)> {
    let bytes = &bytes.to_vec();
    let Ok(salvage) = Salvage::of(&[bytes], BLOCK) else { return Vec::new() };
    let mut found = Vec::new();
    for pile in &salvage.directory.piles {
        let Ok(table) = salvage.table(&[bytes], pile) else { continue };
        for (name, entry) in
            salvage.names(&[bytes], pile, &table).0.into_iter().zip(table.entries())
        {
            let data = &bytes[pile.offset as usize + entry.offset as usize..][..entry.len as usize];
            found.extend((crc32c(data) == entry.crc).then(|| (name.path.into(), data.to_vec())));
        }
    }
    found
}

#[test]
fn a_block_cut_at_any_byte_yields_every_pile_whose_table_is_left_and_no_stored_block() {
    let stored_block = block_of(&[files(1, &[30, 40]), files(2, &[5])]).0;
    let piles = [files(3, &[100, 0, 7]), vec![vec![], vec![0; 90], stored_block, vec![]]];
    let (bytes, table_ends) = block_of(&piles);
    for len in 0..=bytes.len() {
        let found = sound_files(&bytes[..len]);
        let all = piles.iter().enumerate();
        let all =
            all.flat_map(|(pile, files)| files.iter().enumerate().map(move |file| (pile, file)));
        // A table that lacks only the entry of a last, empty file still places all the others.
        let needed =
            |pile: usize, entry| table_ends[pile] - if pile == 1 && entry < 3 { 16 } else { 0 };
        let expected: Vec<_> =
            all.filter(|&(pile, (entry, _))| needed(pile, entry) <= len).collect();
        assert_eq!(found.len(), expected.len(), "cut at {len}");
        for ((path, data), (pile, (entry, file))) in found.iter().zip(expected) {
            let has_lost_name = path.starts_with("lost+found/") && len < bytes.len() - 136;
            assert!(*path == format!("{pile}/{entry}") || has_lost_name, "{path}, cut at {len}");
            assert_eq!(data, file, "cut at {len}");
        }
    }
}

#[test]
fn one_more_damaged_byte_beside_a_lost_footer_costs_at_most_its_own_pile() {
    let piles = [files(1, &[50, 60]), files(2, &[70]), files(3, &[5 << 19]), files(4, &[5 << 19])];
    let (mut bytes, table_ends) = block_of(&piles);
    bytes.pop();
    let in_second_pile = table_ends[1];
    // The version, the dataset, a file, a table, names, and a shape.
    for (at, lost) in [
        (8, 0),
        (20, 0),
        (520, 1),
        (in_second_pile - 16, 1),
        (in_second_pile, 0),
        (in_second_pile + 80, 0),
    ] {
        bytes[at] ^= 0x40;
        assert_eq!(sound_files(&bytes).len(), 5 - lost, "byte {at}");
        bytes[at] ^= 0x40;
    }
}

#[test]
fn a_pile_gets_its_id_back_only_if_no_other_pile_can_have_been_in_its_place() {
    let (bytes, table_ends) =
        block_of(&[files(1, &[10]), files(2, &[70_000]), files(3, &[70_000])]);
    let ids_after = |cut: usize, live: &[u64]| {
        let mut bytes = bytes[..cut].to_vec();
        let mut salvage = Salvage::of(&[&bytes], BLOCK).unwrap();
        let description = BlockDescription {
            stripe: None,
            dataset: DatasetId(2),
            dataset_name: salvage.directory.header.dataset_name.clone(),
            piles: live.iter().copied().map(PileId).collect(),
            data_bytes: 140_010,
        };
        let is_complete = salvage.complete(&description, &mut bytes);
        is_complete.then(|| salvage.directory.piles.last().unwrap().shape.id)
    };
    assert_eq!(ids_after(table_ends[2], &[0, 1, 2]), Some(PileId(2)));
    // The pile that was found has been freed, and the one that is wanted is gone.
    assert_eq!(ids_after(table_ends[1], &[0, 2]), None);
    assert_eq!(ids_after(table_ends[1] - 100, &[0]), Some(PileId(0)));
}
