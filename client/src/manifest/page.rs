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
//! The same rows always give the same bytes, so a page that is lost can be made again.

use std::collections::HashMap;

use bytes::Bytes;
use phdfs_common::{
    checksum::crc32c,
    clock::Timestamp,
    content_hash::ContentHash,
    ids::PileId,
    stored::{Attributes, FileRecord, Node, Piece},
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
        let tag = file.hash().map_or(0, |hash| (bits_of(hash) as u32).max(1));
        Self { size: file.size, crc: file.crc, tag, attributes: file.attributes }
    }
}

pub(super) fn bits_of(hash: ContentHash) -> u64 {
    u128::from_le_bytes(ContentHash::to_stored(Some(hash))) as u64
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
    path_bytes: usize,
    is_at_boundary: bool,
    info: PageInfo,
}

impl PageBuilder {
    /// Adds the next row. A directory's path ends in `/`.
    pub fn push(&mut self, path: &str, node: &Node) {
        match node {
            Node::File(file) => self.push_file(path, file.into(), file.pieces()),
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

    pub(super) fn push_file(&mut self, path: &str, file: Record, pieces: &[Piece]) {
        let ([mtime, mode], crc, tag) =
            (to_cells(file.attributes), file.crc.into(), file.tag.into());
        let contents = [file.size, crc].into_iter().fold(self.note_path(path), derive);
        let places = pieces.iter().flat_map(|piece| [piece.pile.0, piece.entry.into()]);
        let layout = [tag, mtime, mode].into_iter().chain(places).fold(contents, derive);
        self.info.contents = self.info.contents.wrapping_add(contents);
        self.info.layout = self.info.layout.wrapping_add(layout);

        let pile = pieces.first().map_or(0, |first| self.pile_row(first.pile));
        let mut entry = self.pieces.len() as u64;
        match pieces {
            [only] => entry = only.entry.into(),
            many => {
                for piece in many {
                    let pile = self.pile_row(piece.pile);
                    self.pieces.push([
                        pile,
                        piece.entry.into(),
                        piece.len.into(),
                        piece.crc.into(),
                    ]);
                }
            }
        }
        self.file_paths.push(path);
        self.files.push([file.size, crc, tag, mtime, mode, pieces.len() as u64, pile, entry]);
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
        let bytes = join_sections([
            &Columns::encode(&page.files),
            &page.file_paths.encode(),
            &Columns::encode(&page.dirs),
            &page.dir_paths.encode(),
            &Columns::encode(&page.pieces),
            &Columns::encode(&page.piles),
        ]);
        let (files, len, crc) = (page.files.len(), bytes.len(), crc32c(&bytes));
        let digest = bits_of(ContentHash::of(&bytes));
        Some((PageInfo { files, len, crc, digest, ..page.info }, bytes.into()))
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

    fn piece(&self, [pile, entry, len, crc]: [u64; 4]) -> Piece {
        let pile = PileId(self.piles.cell(pile as usize, 0));
        Piece { pile, entry: entry as u32, len: len as u32, crc: crc as u32 }
    }

    /// A file's only piece, or else its pieces.
    pub fn pieces(&self, row: usize) -> Result<Piece, Vec<Piece>> {
        let [size, crc, count, pile, entry] =
            [0, 1, 5, 6, 7].map(|column| self.files.cell(row, column));
        match count {
            1 => Ok(self.piece([pile, entry, size, crc])),
            _ => Err((entry..entry + count)
                .map(|at| self.piece(self.pieces.row(at as usize)))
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

    pub fn touch(&self, row: usize) -> u8 {
        self.files.touch(row)
    }
}
