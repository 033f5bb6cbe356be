//! A page: some thousand files and directories that are neighbours in bytewise order of path.
//!
//! ```text
//! page:    sections: files | their paths | directories | their paths | pieces | piles
//! files:   columns: size, crc, tag, mtime, mode, pieces, pile, entry. For a file of several pieces,
//!          "entry" is where they start among the pieces.
//! dirs:    columns: mtime, mode
//! pieces:  columns: pile, entry, length, crc
//! piles:   columns: id. Files and pieces name a pile by its row here.
//! ```
//!
//! Those lengths and checksums are of the original bytes. Only a page that has a compressed piece
//! goes on, with what is stored:
//!
//! ```text
//! sections:       stored files | stored pieces | dictionaries
//! stored:         columns: length, crc, dictionary, for each row of the files and of the pieces. The
//!                 length is 0 unless it is compressed. Dictionaries count from 1, and 0 is none.
//! dictionaries:   columns: id, entry, length, crc
//! ```
//!
//! The same rows always give the same bytes, so a page that is lost can be made again.

use std::collections::HashMap;

use bytes::Bytes;
use phdfs_common::{
    checksum::crc32c,
    clock::Timestamp,
    content_hash::ContentHash,
    ids::PileId,
    stored::{Attributes, Compression, DictionaryEntry, FilePiece, FileRecord, Node, Piece},
};

use super::{
    columns::{Columns, Paths, PathsBuilder, join_sections, split_sections},
    root::PageInfo,
};
use crate::order::{derive, mix};

/// A page ends where its last path's checksum says so. So two versions have the same pages where
/// they have the same files, even if they were listed apart.
const MIN_ROWS: usize = 1024;
const MEAN_FURTHER_ROWS: u64 = 3072;
const MAX_ROWS: usize = 16_384;
const MAX_PATH_BYTES: usize = 1 << 20;
const MAX_PIECES: usize = 1 << 16;
const SIGN: u64 = 1 << 63;

/// What a manifest says of a file, but for its path and pieces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Record {
    pub size: u64,
    pub crc: u32,
    /// 32 bits of its content hash, or 0 if that is not known. Unlike the checksum, they differ
    /// between files that end in their own checksums.
    pub tag: u32,
    pub attributes: Attributes,
}

impl From<&FileRecord> for Record {
    fn from(file: &FileRecord) -> Self {
        let tag = file.hash().map_or(0, |hash| (hash.short() as u32).max(1));
        Self { size: file.size, crc: file.crc, tag, attributes: file.attributes }
    }
}

pub(super) fn to_cells(Attributes { mtime, mode }: Attributes) -> [u64; 2] {
    [mtime.0 as u64 ^ SIGN, mode.into()]
}

pub(super) fn from_cells([mtime, mode]: [u64; 2]) -> Attributes {
    Attributes { mtime: Timestamp((mtime ^ SIGN) as i64), mode: mode as u32 }
}

#[derive(Default)]
pub(crate) struct PageBuilder {
    files: Vec<[u64; 8]>,
    file_paths: PathsBuilder,
    dirs: Vec<[u64; 2]>,
    dir_paths: PathsBuilder,
    pieces: Vec<[u64; 4]>,
    piles: Vec<[u64; 1]>,
    pile_rows: HashMap<PileId, u64>,
    /// These two end at the last row that is compressed.
    stored_files: Vec<[u64; 3]>,
    stored_pieces: Vec<[u64; 3]>,
    dictionaries: Vec<[u64; 4]>,
    dictionary_rows: HashMap<[u64; 4], u64>,
    path_bytes: usize,
    is_at_boundary: bool,
    info: PageInfo,
}

impl PageBuilder {
    /// Adds the next row. A directory's path ends in `/`.
    pub fn push(&mut self, path: &str, node: &Node) {
        match node {
            Node::File(file) => self.push_file(path, file.into(), file.file_pieces()),
            Node::Dir(attributes) => self.push_dir(path, *attributes),
        }
    }

    /// Gives the path's digest.
    fn note_path(&mut self, path: &str) -> u64 {
        let digest = mix(crc32c(path.as_bytes()).into());
        self.is_at_boundary = digest.is_multiple_of(MEAN_FURTHER_ROWS);
        self.path_bytes += path.len();
        path.clone_into(&mut self.info.last);
        digest
    }

    fn pile_row(&mut self, pile: PileId) -> u64 {
        if self.piles.last() == Some(&[pile.0]) {
            return self.piles.len() as u64 - 1;
        }
        *self.pile_rows.entry(pile).or_insert_with(|| {
            self.piles.push([pile.0]);
            self.piles.len() as u64 - 1
        })
    }

    pub(super) fn push_dir(&mut self, path: &str, attributes: Attributes) {
        let digest = to_cells(attributes).into_iter().fold(self.note_path(path), derive);
        self.info.layout = self.info.layout.wrapping_add(digest);
        self.dir_paths.push(path.trim_end_matches('/'));
        self.dirs.push(to_cells(attributes));
    }

    /// The row that says how `piece` is stored, if it is compressed.
    fn stored_row(&mut self, piece: &FilePiece) -> Option<[u64; 3]> {
        let dictionary = piece.compression?.dictionary.map_or(0, |own| {
            let row = [own.id, own.entry.into(), own.len.into(), own.crc.into()];
            *self.dictionary_rows.entry(row).or_insert_with(|| {
                self.dictionaries.push(row);
                self.dictionaries.len() as u64
            })
        });
        let (len, crc) = (piece.stored.len.into(), piece.stored.crc.into());
        self.info.layout = self.info.layout.wrapping_add(derive(len, crc));
        Some([len, crc, dictionary])
    }

    pub(super) fn push_file(
        &mut self,
        path: &str,
        file: Record,
        pieces: impl Iterator<Item = FilePiece> + Clone,
    ) {
        let ([mtime, mode], crc, tag) =
            (to_cells(file.attributes), file.crc.into(), file.tag.into());
        let contents = [file.size, crc].into_iter().fold(self.note_path(path), derive);
        let places = pieces.clone().flat_map(|p| [p.stored.pile.0, p.stored.entry.into()]);
        let layout = [tag, mtime, mode].into_iter().chain(places).fold(contents, derive);
        self.info.contents = self.info.contents.wrapping_add(contents);
        self.info.layout = self.info.layout.wrapping_add(layout);

        let pile = pieces.clone().next().map_or(0, |first| self.pile_row(first.stored.pile));
        let (count, mut entry) = (pieces.clone().count() as u64, self.pieces.len() as u64);
        for piece in pieces {
            let (stored, own_entry) = (self.stored_row(&piece), piece.stored.entry.into());
            if count == 1 {
                set_row(&mut self.stored_files, self.files.len(), stored);
                entry = own_entry;
            } else {
                set_row(&mut self.stored_pieces, self.pieces.len(), stored);
                let pile = self.pile_row(piece.stored.pile);
                self.pieces.push([pile, own_entry, piece.size().into(), piece.crc().into()]);
            }
        }
        self.file_paths.push(path);
        self.files.push([file.size, crc, tag, mtime, mode, count, pile, entry]);
    }

    pub fn is_full(&self) -> bool {
        let rows = self.files.len() + self.dirs.len();
        (self.is_at_boundary && rows >= MIN_ROWS)
            || rows >= MAX_ROWS
            || self.path_bytes >= MAX_PATH_BYTES
            || self.pieces.len() >= MAX_PIECES
    }

    /// Gives the page, unless it has no rows, and starts another.
    pub fn take(&mut self) -> Option<(PageInfo, Bytes)> {
        let page = Some(std::mem::take(self)).filter(|page| page.path_bytes > 0)?;
        let mut bytes = join_sections([
            &Columns::encode(&page.files),
            &page.file_paths.encode(),
            &Columns::encode(&page.dirs),
            &page.dir_paths.encode(),
            &Columns::encode(&page.pieces),
            &Columns::encode(&page.piles),
        ]);
        if !(page.stored_files.is_empty() && page.stored_pieces.is_empty()) {
            bytes.extend(join_sections([
                &Columns::encode(&page.stored_files),
                &Columns::encode(&page.stored_pieces),
                &Columns::encode(&page.dictionaries),
            ]));
        }
        let (files, len, crc) = (page.files.len(), bytes.len(), crc32c(&bytes));
        let digest = ContentHash::of(&bytes).short();
        Some((PageInfo { files, len, crc, digest, ..page.info }, bytes.into()))
    }
}

/// Gives `rows` the row `number`, if there is one, with zeros for those that were passed over.
fn set_row(rows: &mut Vec<[u64; 3]>, number: usize, row: Option<[u64; 3]>) {
    if let Some(row) = row {
        rows.resize(number, [0; 3]);
        rows.push(row);
    }
}

/// How a page's compressed pieces are stored.
struct Compressed {
    files: Columns<3>,
    pieces: Columns<3>,
    dictionaries: Columns<4>,
}

impl Compressed {
    fn decode(mut bytes: Bytes) -> Option<Self> {
        let [files, pieces, dictionaries] = split_sections(&mut bytes)?;
        let (files, pieces) = (Columns::decode(files)?, Columns::decode(pieces)?);
        Some(Self { files, pieces, dictionaries: Columns::decode(dictionaries)? })
    }

    /// The piece that has the `original` bytes, by `row` of one of the two tables.
    fn piece(&self, table: &Columns<3>, row: usize, original: Piece) -> FilePiece {
        let [len, crc, dictionary] = if row < table.len() { table.row(row) } else { [0; 3] };
        if len == 0 {
            return FilePiece::plain(original);
        }
        let dictionary = dictionary.checked_sub(1).map(|row| {
            let [id, entry, len, crc] = self.dictionaries.row(row as usize);
            DictionaryEntry { id, entry: entry as u32, len: len as u32, crc: crc as u32 }
        });
        FilePiece {
            stored: Piece { len: len as u32, crc: crc as u32, ..original },
            compression: Some(Compression { size: original.len, crc: original.crc, dictionary }),
        }
    }
}

/// A page that matches its checksum. Files are known by their rows in it.
pub(super) struct Page {
    files: Columns<8>,
    pub file_paths: Paths,
    dirs: Columns<2>,
    dir_paths: Paths,
    pieces: Columns<4>,
    piles: Columns<1>,
    compressed: Option<Box<Compressed>>,
}

impl Page {
    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        let [files, file_paths, dirs, dir_paths, pieces, piles] = split_sections(&mut bytes)?;
        Some(Self {
            files: Columns::decode(files)?,
            file_paths: Paths::decode(file_paths)?,
            dirs: Columns::decode(dirs)?,
            dir_paths: Paths::decode(dir_paths)?,
            pieces: Columns::decode(pieces)?,
            piles: Columns::decode(piles)?,
            compressed: if bytes.is_empty() {
                None
            } else {
                Some(Compressed::decode(bytes)?.into())
            },
        })
    }

    pub fn record(&self, row: usize) -> Record {
        let [size, crc, tag, mtime, mode, ..] = self.files.row(row);
        Record { size, crc: crc as u32, tag: tag as u32, attributes: from_cells([mtime, mode]) }
    }

    pub fn size(&self, row: usize) -> u64 {
        self.files.cell(row, 0)
    }

    /// The row among [`Page::piles`] of the pile in which a file starts.
    pub fn pile_row(&self, row: usize) -> usize {
        self.files.cell(row, 6) as usize
    }

    /// `table` picks the table whose `row` says how the piece is stored.
    #[inline]
    fn piece(
        &self,
        [pile, entry, len, crc]: [u64; 4],
        table: fn(&Compressed) -> &Columns<3>,
        row: usize,
    ) -> FilePiece {
        let pile = PileId(self.piles.cell(pile as usize, 0));
        let original = Piece { pile, entry: entry as u32, len: len as u32, crc: crc as u32 };
        match &self.compressed {
            Some(compressed) => compressed.piece(table(compressed), row, original),
            None => FilePiece::plain(original),
        }
    }

    /// A file's only piece, or else its pieces.
    pub fn pieces(&self, row: usize) -> Result<FilePiece, Vec<FilePiece>> {
        let [size, crc, count, pile, entry] =
            [0, 1, 5, 6, 7].map(|column| self.files.cell(row, column));
        match count {
            1 => Ok(self.piece([pile, entry, size, crc], |all| &all.files, row)),
            _ => Err((entry as usize..(entry + count) as usize)
                .map(|at| self.piece(self.pieces.row(at), |all| &all.pieces, at))
                .collect()),
        }
    }

    /// In the order in which the files first reach them.
    pub fn piles(&self) -> impl Iterator<Item = PileId> {
        (0..self.piles.len()).map(|row| PileId(self.piles.cell(row, 0)))
    }

    pub fn dirs(&self) -> impl Iterator<Item = (String, Attributes)> {
        (0..self.dirs.len()).map(|row| (self.dir_paths.get(row), from_cells(self.dirs.row(row))))
    }

    pub fn prefetch_row(&self, row: usize) {
        self.files.prefetch(row);
    }

    /// This reads the file's row.
    pub fn prefetch_pile(&self, row: usize) {
        if self.piles.len() > 0 {
            self.piles.prefetch(self.pile_row(row));
        }
    }
}
