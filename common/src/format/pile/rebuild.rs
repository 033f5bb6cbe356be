//! Reading a pile whose shape is lost, as it is when a small block loses its last hundred bytes.
//!
//! The table can be recognised without the shape: its entries start at offset 0, each begins where
//! the one before ends, and the last ends exactly where the table itself begins.

use super::{EntryKind, EntryName, MAGIC, MAGIC_V1, PileShape, TABLE_ENTRY_BYTES, TableEntry};
use crate::{
    checksum::crc32c,
    clock::Timestamp,
    format::Fields,
    ids::{FileId, PileId},
    limits::{MAX_PILE_DATA_BYTES, MAX_PILE_ENTRIES, MAX_PILE_NAMES_BYTES},
    path::{InnerPath, LOST_AND_FOUND},
    stored::Attributes,
};

/// The sizes of a table that was found, and of the file bytes before it.
struct FoundTable {
    data_len: u32,
    entries: u32,
    chunk_sums: u32,
}

fn table_entry(bytes: &[u8]) -> Option<TableEntry> {
    TableEntry::decode(&mut Fields { rest: bytes, part: "pile table" }).ok()
}

/// The table of `pile`, if its first entry that is not empty is at `position`.
fn table_at(pile: &[u8], position: usize) -> Option<FoundTable> {
    let mut found = FoundTable { data_len: 0, entries: 0, chunk_sums: 0 };
    for entry in pile[position..].chunks(TABLE_ENTRY_BYTES).map_while(table_entry) {
        let follows = (entry.offset, entry.first_sum()) == (found.data_len, found.chunk_sums);
        let fits = entry.len <= MAX_PILE_DATA_BYTES - found.data_len;
        if !follows || !fits || (found.entries == 0 && entry.len == 0) {
            break;
        }
        found.data_len += entry.len;
        found.entries += 1;
        found.chunk_sums += entry.stored_sums() as u32;
    }
    // The entries of empty files at the start of a pile are all zeros.
    let empty = pile.get(found.data_len as usize..position).filter(|_| found.entries > 0)?;
    let entries = found.entries as usize + empty.len() / TABLE_ENTRY_BYTES;
    let is_table = empty.len() % TABLE_ENTRY_BYTES == 0
        && entries <= MAX_PILE_ENTRIES as usize
        && empty.iter().rev().all(|&byte| byte == 0);
    is_table.then_some(FoundTable { entries: entries as u32, ..found })
}

impl EntryName {
    /// A name for an entry whose own is lost, as a file of `len` bytes in `lost+found`.
    pub(in crate::format) fn stand_in(pile: PileId, entry: u32, len: u32) -> Self {
        Self {
            path: InnerPath::try_from(format!("{LOST_AND_FOUND}/{pile}/{entry}"))
                .unwrap_or_default(),
            file: FileId(pile.0.wrapping_add(entry.into())),
            written: Timestamp(0),
            attributes: Attributes { mtime: Timestamp(0), mode: 0o600 },
            group: entry,
            piece_offset: 0,
            file_size: Some(len.into()),
            hash: None,
            object: None,
            kind: EntryKind::Plain,
        }
    }
}

/// What can be told of a pile from its file bytes, its table and the start of its names.
pub(in crate::format) struct RebuiltPile {
    pub shape: PileShape,
    /// The names section that `shape` describes. Names that are lost have stand-ins.
    pub names: Vec<u8>,
}

impl RebuiltPile {
    /// Rebuilds the pile at the start of `bytes`, which was written in `format`, and calls it `id`.
    pub fn find(bytes: &[u8], format: u32, id: PileId) -> Option<Self> {
        let latest = MAX_PILE_DATA_BYTES as usize + MAX_PILE_ENTRIES as usize * TABLE_ENTRY_BYTES;
        let starts =
            bytes.windows(4).take(latest).enumerate().filter(|(_, start)| *start == [0; 4]);
        // The last one, because anything earlier that looks like a table is inside a stored file.
        let FoundTable { data_len, entries, chunk_sums } =
            starts.rev().find_map(|(position, _)| table_at(bytes, position))?;
        let table_len = entries as usize * TABLE_ENTRY_BYTES + chunk_sums as usize * 4;
        let (table, rest) = bytes[data_len as usize..].split_at_checked(table_len)?;

        let mut fields = Fields { rest, part: "list of names" };
        let magic = if format == 1 { MAGIC_V1 } else { MAGIC };
        let mut stored = std::iter::from_fn(|| EntryName::decode(&mut fields, magic).ok()).fuse();
        let (mut names, mut is_intact) = (Vec::new(), true);
        let placed = table.chunks(TABLE_ENTRY_BYTES).map_while(table_entry);
        for (TableEntry { len, .. }, entry) in placed.zip(0..entries) {
            // The names' checksum is lost with the shape, so each must agree with the table.
            let name = stored.next().filter(|name| {
                let end = name.piece_offset.checked_add(name.kind.size(len).into());
                let agrees =
                    name.group <= entry && name.file_size.is_none_or(|size| Some(size) == end);
                is_intact && agrees && name.path.is_root() == (name.kind == EntryKind::Dictionary)
            });
            is_intact = name.is_some();
            name.unwrap_or_else(|| EntryName::stand_in(id, entry, len)).encode(&mut names);
        }
        let shape = PileShape {
            id,
            data_len,
            entries,
            chunk_sums,
            table_crc: crc32c(table),
            names_len: u32::try_from(names.len())
                .ok()
                .filter(|&len| len <= MAX_PILE_NAMES_BYTES)?,
            names_crc: crc32c(&names),
            magic: MAGIC,
        };
        Some(Self { shape, names })
    }
}
