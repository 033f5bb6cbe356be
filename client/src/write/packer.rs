//! The one packer, which fills piles and blocks. No I/O.
//!
//! It packs for a cluster and for a local directory. It can also place files by their sizes alone:
//! the objects of an outside source, and the files of a repile whose gain is being predicted.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use phdfs_common::{
    checksum::crc32c_joined,
    clock::Timestamp,
    content_hash::ContentHash,
    format::{BlockTail, EntryKind, EntryName, PileBuilder},
    ids::{FileId, PileId, random_u64},
    limits::{BLOCK_ENTRIES, MAX_BLOCK_PILES, MAX_PILE_ENTRIES},
    path::InnerPath,
    stored::{
        Attributes, Compression, Condition, Content, DictionaryEntry, FilePiece, FileRecord,
        NewFile, NewPile, ObjectMetadata, Piece,
    },
};
use smallvec::SmallVec;

use super::SparePiles;
use crate::{compression::Dictionary, layout::Placed};

/// The bytes of paths at which a block closes, so that its commit fits in a message.
const BLOCK_PATH_BYTES: usize = 4 << 20;
/// The path length assumed when checking whether a run fits a pile. Longer paths may split the run.
const USUAL_PATH_BYTES: usize = 128;

/// What the layout says before one file.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hints {
    pub starts_group: bool,
    /// The files and bytes of each run that starts here and is best kept in one pile.
    pub runs: [(usize, u64); 2],
}

impl Hints {
    /// The hints for the first of `placed`, where `size` gives a file's size by its number.
    pub fn new(placed: &[Placed], size: impl Fn(usize) -> u64) -> Self {
        let run =
            |files: usize| (files, placed[..files].iter().map(|p| size(p.file as usize)).sum());
        Self { starts_group: placed[0].starts_group, runs: placed[0].runs.map(|n| run(n as usize)) }
    }

    /// What they ask of the packer.
    pub(super) fn items(self) -> impl Iterator<Item = Item<'static>> {
        let runs = self.runs.into_iter().filter(|run| run.0 > 1);
        let runs = runs.map(|(files, bytes)| Item::KeepTogether { files, bytes });
        self.starts_group.then_some(Item::StartGroup).into_iter().chain(runs)
    }
}

/// A file about to be packed.
#[derive(Clone)]
pub(crate) struct Incoming {
    pub path: InnerPath,
    pub attributes: Attributes,
    pub written: Timestamp,
    pub condition: Condition,
    pub object: Option<Arc<ObjectMetadata>>,
}

impl Incoming {
    /// What it adds to a pile's names and to a commit, beyond what every file does.
    fn name_bytes(&self) -> usize {
        self.path.as_str().len() + self.object.as_ref().map_or(0, |object| object.max_bytes())
    }
}

/// One thing for the packer to do.
pub(super) enum Item<'a> {
    StartGroup,
    KeepTogether {
        files: usize,
        bytes: u64,
    },
    Dir(InnerPath, Attributes),
    /// A file that fits in a pile.
    File(Incoming, Data<'a>, Option<ContentHash>),
    /// A piece that is not its file's last.
    Piece {
        file: Incoming,
        data: Data<'a>,
        is_first: bool,
    },
    /// The piece that ends the file whose other pieces have just been added.
    LastPiece(Incoming, Data<'a>, Option<ContentHash>),
}

impl Item<'_> {
    pub fn into_owned(self) -> Item<'static> {
        let owned = |data: Data| Data { bytes: data.bytes.into_owned().into(), ..data };
        match self {
            Self::StartGroup => Item::StartGroup,
            Self::KeepTogether { files, bytes } => Item::KeepTogether { files, bytes },
            Self::Dir(path, attributes) => Item::Dir(path, attributes),
            Self::File(file, data, hash) => Item::File(file, owned(data), hash),
            Self::Piece { file, data, is_first } => {
                Item::Piece { file, data: owned(data), is_first }
            }
            Self::LastPiece(file, data, hash) => Item::LastPiece(file, owned(data), hash),
        }
    }
}

/// The bytes of a piece, as they are to be stored.
pub(super) struct Data<'a> {
    pub bytes: Cow<'a, [u8]>,
    /// Present if they are compressed.
    pub original: Option<Original>,
}

pub(super) struct Original {
    pub size: u32,
    pub crc: u32,
    pub dictionary: Option<Arc<Dictionary>>,
}

impl<'a> Data<'a> {
    fn name_bytes(&self) -> usize {
        self.original.as_ref().map_or(0, |_| EntryKind::COMPRESSED_NAME_BYTES)
    }

    pub fn plain(bytes: impl Into<Cow<'a, [u8]>>) -> Self {
        Self { bytes: bytes.into(), original: None }
    }
}

/// The pieces so far of one file.
struct Pieces {
    file: FileId,
    pieces: SmallVec<[FilePiece; 1]>,
    /// The number of the file's own bytes in them.
    bytes: u64,
}

/// Everything that one commit makes appear.
#[derive(Default)]
pub(super) struct PackedBlock {
    pub piles: Vec<NewPile>,
    /// Each whole pile, and the pieces that the piles start with, in order.
    pub bytes: Vec<Bytes>,
    pub pieces: Vec<Piece>,
    pub tail: BlockTail,
    pub files: Vec<NewFile>,
    pub dirs: Vec<(InnerPath, Attributes)>,
    data_bytes: u64,
    path_bytes: usize,
}

impl PackedBlock {
    pub fn is_empty(&self) -> bool {
        self.piles.is_empty() && self.dirs.is_empty()
    }

    fn has_long_list(&self) -> bool {
        self.files.len() + self.dirs.len() >= BLOCK_ENTRIES || self.path_bytes >= BLOCK_PATH_BYTES
    }
}

/// How full the open pile is.
#[derive(Clone, Copy, Default)]
struct Fill {
    entries: usize,
    bytes: u64,
    path_bytes: usize,
}

pub(super) struct Packer {
    pub pile_bytes: usize,
    block_bytes: u64,
    pub max_entries: usize,
    pile: PileBuilder,
    /// That of the open pile, which the one before it names as its next.
    pub pile_id: PileId,
    fill: Fill,
    block: PackedBlock,
    /// The open group's first entry in the pile, and its first file in the block.
    group_start: (u32, usize),
    last_file: u64,
    /// Those of the file that is being added a piece at a time.
    large_file: Option<Pieces>,
    /// The one that was last put in the open pile.
    dictionary: Option<DictionaryEntry>,
    /// Blocks that are full and not yet taken.
    full: Vec<PackedBlock>,
    pub spare: SparePiles,
}

impl Packer {
    pub fn new(pile_bytes: usize, block_bytes: u64) -> Self {
        let pile_id = PileId::random();
        Self {
            pile_bytes,
            block_bytes,
            max_entries: MAX_PILE_ENTRIES as usize,
            pile: PileBuilder::new(pile_id),
            pile_id,
            fill: Fill::default(),
            block: PackedBlock::default(),
            group_start: (0, 0),
            // Counting from a random start is as safe as a random id for each file, and cheaper.
            last_file: random_u64(),
            large_file: None,
            dictionary: None,
            full: Vec::new(),
            // Only one block's worth, so that the writer stays within its budget.
            spare: SparePiles::new(block_bytes as usize),
        }
    }

    /// Gives its first pile the id that another packer's last one names as its next.
    pub fn start_at(&mut self, id: PileId) {
        debug_assert!(self.fill.entries == 0 && self.block.is_empty());
        (self.pile_id, self.pile) = (id, PileBuilder::new(id));
    }

    fn has_room(&self, fill: Fill, files: usize, bytes: u64, path_bytes: usize) -> bool {
        let entries = fill.entries.saturating_add(files);
        fill.bytes.saturating_add(bytes) <= self.pile_bytes as u64
            && entries <= self.max_entries
            && PileBuilder::can_index(entries, fill.path_bytes.saturating_add(path_bytes))
    }

    /// Starts a new pile if that lets the next files lie in one pile.
    fn keep_together(&mut self, files: usize, bytes: u64) {
        let path_bytes = files.saturating_mul(USUAL_PATH_BYTES);
        if self.has_room(Fill::default(), files, bytes, path_bytes) {
            self.make_room(files, bytes, path_bytes);
        }
    }

    fn make_room(&mut self, files: usize, bytes: u64, path_bytes: usize) {
        if !self.has_room(self.fill, files, bytes, path_bytes) {
            self.close_pile(false);
        }
    }

    pub fn add(&mut self, item: Item) {
        match item {
            Item::StartGroup => self.start_group(),
            Item::KeepTogether { files, bytes } => self.keep_together(files, bytes),
            Item::Dir(path, attributes) => self.add_dir(path, attributes),
            Item::File(file, data, hash) => self.add_file(file, data, hash),
            Item::Piece { file, data, is_first } => self.add_piece(&file, data, is_first),
            Item::LastPiece(file, data, hash) => self.add_last_piece(file, data, hash),
        }
    }

    /// Ends the open group, and tells its files which entries it spans.
    fn start_group(&mut self) {
        let (first_entry, first_file) = self.group_start;
        for file in &mut self.block.files[first_file..] {
            if let Content::Piled { group, .. } | Content::Outside { group, .. } =
                &mut file.record.content
            {
                *group = first_entry..self.fill.entries as u32;
            }
        }
        self.leave_group();
    }

    fn leave_group(&mut self) {
        self.group_start = (self.fill.entries as u32, self.block.files.len());
    }

    fn add_dir(&mut self, path: InnerPath, attributes: Attributes) {
        self.block.path_bytes += path.as_str().len();
        self.block.dirs.push((path, attributes));
        if self.block.has_long_list() {
            self.close_block();
        }
    }

    fn add_file(&mut self, file: Incoming, data: Data, hash: Option<ContentHash>) {
        let (bytes, name_bytes) = (data.bytes.len() as u64, file.name_bytes() + data.name_bytes());
        self.make_room(1, bytes, name_bytes);
        if let Some(dictionary) = data.original.as_ref().and_then(|own| own.dictionary.as_ref())
            && self.dictionary.is_none_or(|present| present.id != dictionary.hash.short())
        {
            self.make_room(2, bytes + dictionary.stored.len() as u64, name_bytes);
            self.add_dictionary(dictionary);
        }
        let pieces = self.start_pieces();
        self.end_file(file, pieces, data, hash);
    }

    fn add_dictionary(&mut self, dictionary: &Dictionary) {
        let name = EntryName {
            path: InnerPath::default(),
            file: self.start_pieces().file,
            written: Timestamp(0),
            attributes: Attributes { mtime: Timestamp(0), mode: 0 },
            group: self.group_start.0,
            piece_offset: 0,
            file_size: Some(dictionary.stored.len() as u64),
            hash: Some(dictionary.hash),
            object: None,
            kind: EntryKind::Dictionary,
        };
        let Piece { entry, len, crc, .. } = self.add_entry(&name, dictionary.stored[..].into(), 0);
        self.dictionary = Some(DictionaryEntry { id: dictionary.hash.short(), entry, len, crc });
    }

    /// Adds a file whose `pieces` are stored already. An empty entry names it in this block.
    pub fn add_joined(&mut self, file: Incoming, mut pieces: Vec<FilePiece>) {
        self.make_room(1, 0, file.name_bytes());
        pieces.retain(|piece| piece.size() > 0);
        let bytes = pieces.iter().map(|piece| u64::from(piece.size())).sum();
        let pieces = Pieces { pieces: pieces.into(), bytes, ..self.start_pieces() };
        self.end_file(file, pieces, Data::plain(&[]), None);
        self.leave_group();
    }

    fn start_pieces(&mut self) -> Pieces {
        self.last_file = self.last_file.wrapping_add(1);
        Pieces { file: FileId(self.last_file), pieces: SmallVec::new(), bytes: 0 }
    }

    /// The piece gets a pile to itself.
    fn add_piece(&mut self, file: &Incoming, data: Data, is_first: bool) {
        let earlier = self.large_file.take().filter(|_| !is_first);
        let mut pieces = earlier.unwrap_or_else(|| self.start_pieces());
        self.close_pile(false);
        self.push(file, &mut pieces, data, false, None);
        self.close_pile(true);
        self.large_file = Some(pieces);
    }

    fn add_last_piece(&mut self, file: Incoming, data: Data, hash: Option<ContentHash>) {
        let pieces = self.large_file.take().expect("a last piece follows its file's others");
        let earlier = self.block.piles.iter_mut().rev().take(pieces.pieces.len());
        earlier.for_each(|pile| pile.is_awaited = false);
        self.end_file(file, pieces, data, hash);
        // Its group is in its first pile, where it is alone.
        self.leave_group();
    }

    /// Gives a file an entry that holds no bytes for each `piece_bytes` of it, all in one block.
    pub fn add_outside(&mut self, file: Incoming, size: u64, tag: String, piece_bytes: u64) {
        self.make_room(1, size, file.path.as_str().len());
        let mut pieces = Vec::new();
        for start in (0..size.max(1)).step_by(piece_bytes as usize) {
            if start > 0 {
                self.seal_pile(false);
            }
            let len = (size - start).min(piece_bytes) as u32;
            pieces.push(Piece { pile: self.pile_id, entry: self.fill.entries as u32, len, crc: 0 });
            self.count(len, file.name_bytes());
        }
        self.block.path_bytes += tag.len();
        self.list(file, size, 0, Content::Outside { pieces, group: 0..1, tag });
        if size > piece_bytes {
            self.leave_group();
        }
    }

    fn count(&mut self, len: u32, name_bytes: usize) {
        self.fill.entries += 1;
        self.fill.bytes += u64::from(len);
        self.fill.path_bytes += name_bytes;
    }

    /// Adds an entry to the open pile. A pile takes over the memory of owned bytes that start it.
    fn add_entry(&mut self, name: &EntryName, bytes: Cow<[u8]>, name_bytes: usize) -> Piece {
        let piece = match bytes {
            Cow::Owned(bytes) if self.fill.entries == 0 => self.pile.push_first(name, bytes),
            bytes => {
                if self.fill.entries == 0 {
                    self.pile = PileBuilder::reusing(self.pile_id, self.spare.take());
                }
                self.pile.push(name, &bytes)
            }
        };
        self.count(piece.len, name_bytes);
        self.block.pieces.push(piece);
        piece
    }

    /// Adds a piece to the open pile. The file's last piece comes with the `hash` of the whole.
    fn push(
        &mut self,
        file: &Incoming,
        pieces: &mut Pieces,
        data: Data,
        is_last: bool,
        hash: Option<ContentHash>,
    ) {
        let compression =
            data.original.as_ref().map(|Original { size, crc, dictionary }| Compression {
                size: *size,
                crc: *crc,
                dictionary: dictionary.as_ref().and(self.dictionary),
            });
        let kind = compression.map_or(EntryKind::Plain, |Compression { size, crc, dictionary }| {
            EntryKind::Compressed { size, crc, dictionary: dictionary.map(|own| own.entry) }
        });
        let end = pieces.bytes + u64::from(kind.size(data.bytes.len() as u32));
        let name = EntryName {
            path: file.path.clone(),
            file: pieces.file,
            written: file.written,
            attributes: file.attributes,
            group: self.group_start.0,
            piece_offset: pieces.bytes,
            file_size: is_last.then_some(end),
            hash,
            object: file.object.clone().filter(|_| is_last),
            kind,
        };
        let name_bytes = file.name_bytes() + data.name_bytes();
        let stored = self.add_entry(&name, data.bytes, name_bytes);
        pieces.pieces.push(FilePiece { stored, compression });
        pieces.bytes = end;
    }

    /// Adds a file's last or only piece, and lists the file in the block.
    fn end_file(
        &mut self,
        file: Incoming,
        mut pieces: Pieces,
        data: Data,
        hash: Option<ContentHash>,
    ) {
        self.push(&file, &mut pieces, data, true, hash);
        let Pieces { pieces, bytes: size, .. } = pieces;
        let crc = crc32c_joined(pieces.iter().map(|piece| (piece.crc(), piece.size())));
        let content = Content::piled(&pieces, 0..1, hash, file.object.clone());
        self.list(file, size, crc, content);
    }

    fn list(&mut self, file: Incoming, size: u64, crc: u32, content: Content) {
        self.block.path_bytes += file.name_bytes();
        let Incoming { path, attributes, written, condition, .. } = file;
        let record = FileRecord { size, crc, attributes, written, content };
        self.block.files.push(NewFile { path, record, condition });
    }

    fn seal_pile(&mut self, is_awaited: bool) {
        self.start_group();
        let id = std::mem::replace(&mut self.pile_id, PileId::random());
        let next = PileBuilder::new(self.pile_id);
        let (shape, bytes) = std::mem::replace(&mut self.pile, next).finish();
        let (fill, block) = (std::mem::take(&mut self.fill), &mut self.block);
        let (data_len, entries) = (fill.bytes as u32, fill.entries as u32);
        block.piles.push(NewPile { id, data_len, entries, next: self.pile_id, is_awaited });
        block.tail.push(&shape);
        block.bytes.push(bytes);
        block.data_bytes += fill.bytes;
        (self.group_start.0, self.dictionary) = (0, None);
    }

    /// Ends the open pile, and the block too if it has no room for another.
    fn close_pile(&mut self, is_awaited: bool) {
        if self.fill.entries == 0 {
            return;
        }
        self.seal_pile(is_awaited);
        let block = &self.block;
        if block.data_bytes + self.pile_bytes as u64 > self.block_bytes
            || block.piles.len() >= MAX_BLOCK_PILES as usize
            || block.has_long_list()
        {
            self.close_block();
        }
    }

    /// Closes the block however little it holds.
    pub fn close_block(&mut self) {
        self.close_pile(false);
        if !self.block.is_empty() {
            self.full.push(std::mem::take(&mut self.block));
            self.group_start = (0, 0);
        }
    }

    /// The blocks that have closed since the last call.
    pub fn take_full(&mut self) -> Vec<PackedBlock> {
        std::mem::take(&mut self.full)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(packer: &mut Packer, name: usize, len: usize) {
        let file = Incoming {
            path: name.to_string().try_into().unwrap(),
            attributes: Attributes { mtime: Timestamp(0), mode: 0 },
            written: Timestamp(0),
            condition: Condition::Absent,
            object: None,
        };
        let data = vec![0; len];
        packer.add_file(file, Data::plain(&data[..]), None);
    }

    #[test]
    fn a_run_that_fits_a_pile_is_not_split_and_knows_its_entries() {
        let mut packer = Packer::new(100, 1000);
        add(&mut packer, 0, 60);
        for first in [1, 3] {
            packer.start_group();
            packer.keep_together(2, 50);
            (first..first + 2).for_each(|name| add(&mut packer, name, 25));
        }
        packer.close_block();
        let block = packer.take_full().remove(0);
        assert!(block.piles.iter().map(|pile| pile.entries).eq([1, 4]));
        assert_eq!(block.piles[0].next, block.piles[1].id);
        assert!(block.files.iter().map(|f| f.record.group()).eq([0..1, 0..2, 0..2, 2..4, 2..4]));
    }

    #[test]
    fn tiny_files_close_a_block_by_their_number() {
        let mut packer = Packer::new(4 << 20, 64 << 20);
        (0..40_000).for_each(|name| add(&mut packer, name, 1));
        assert!(packer.take_full().iter().map(|block| block.files.len()).eq([16_384, 16_384]));
    }
}
