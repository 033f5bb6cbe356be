//! Making a staged copy from files that no cluster has seen. Everything here blocks.
//!
//! The data is written as a draft, and replaces what the directory held only once it is whole.
//! Piles are numbered from 1, so the same files always give the same copy.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufWriter, Write},
    os::unix::fs::FileExt,
};

use phdfs_common::{
    checksum::{crc32c, crc32c_joined},
    clock::Timestamp,
    content_hash::ContentHash,
    ids::{DatasetId, PileId},
    limits::MAX_PILE_ENTRIES,
    path::split_name,
    wire::{Attributes, Content, FileRecord, Node, Piece, Schema, Version},
};

use super::{
    Folder, Label,
    piece_file::{seal, stored_len},
};
use crate::{
    Result,
    manifest::{Builder, Manifest},
};

const WRITE_BYTES: usize = 1 << 20;
const ROWS_AT_ONCE: usize = 4096;
/// Of a directory that the source has no entry for.
const IMPLIED_DIR: Attributes = Attributes { mtime: Timestamp(0), mode: 0o755 };

pub(crate) struct Packer {
    data: BufWriter<File>,
    pile_bytes: u64,
    /// Where each entry of each pile starts. There is always an open pile.
    offsets: Vec<Vec<u64>>,
    pile_start: u64,
    end: u64,
    /// A directory's path ends in `/`, which gives a manifest's order. The top's is empty.
    tree: BTreeMap<String, Node>,
}

impl Packer {
    pub fn new(folder: &Folder, pile_bytes: usize) -> io::Result<Self> {
        Ok(Self {
            data: BufWriter::with_capacity(WRITE_BYTES, folder.draft_data()?),
            pile_bytes: pile_bytes as u64,
            offsets: vec![Vec::new()],
            pile_start: 0,
            end: 0,
            tree: [(String::new(), Node::Dir(IMPLIED_DIR))].into(),
        })
    }

    /// Starts a new pile if that lets the next files lie in one.
    pub fn keep_together(&mut self, files: usize, bytes: u64) {
        let fits = |files, bytes| files <= MAX_PILE_ENTRIES as usize && bytes <= self.pile_bytes;
        let entries = self.offsets.last().map_or(0, Vec::len);
        if fits(files, bytes) && !fits(entries + files, self.end - self.pile_start + bytes) {
            self.offsets.push(Vec::new());
            self.pile_start = self.end;
        }
    }

    /// Writes a file's next bytes, and adds the pieces that they make to `pieces`.
    pub fn write(&mut self, bytes: &[u8], pieces: &mut Vec<Piece>) -> io::Result<()> {
        let empty_file = (bytes.is_empty() && pieces.is_empty()).then_some(bytes);
        for part in bytes.chunks(self.pile_bytes as usize).chain(empty_file) {
            self.keep_together(1, part.len() as u64);
            let pile = self.offsets.len();
            let (entries, len) = (&mut self.offsets[pile - 1], part.len() as u32);
            let (pile, entry) = (PileId(pile as u64), entries.len() as u32);
            let piece = Piece { pile, entry, len, crc: crc32c(part) };
            pieces.push(piece);
            entries.push(self.end);
            self.data.write_all(part)?;
            self.data.write_all(&seal(&piece, part).unwrap_or_default())?;
            self.end += stored_len(&piece);
        }
        Ok(())
    }

    fn offset(&self, piece: &Piece) -> u64 {
        self.offsets[piece.pile.0 as usize - 1][piece.entry as usize]
    }

    /// The bytes of a piece that has been written.
    pub fn read(&mut self, piece: &Piece) -> io::Result<Vec<u8>> {
        self.data.flush()?;
        let mut bytes = vec![0; piece.len as usize];
        self.data.get_ref().read_exact_at(&mut bytes, self.offset(piece))?;
        match crc32c(&bytes) == piece.crc {
            true => Ok(bytes),
            false => Err(io::Error::other("the disk gave back other bytes than were written")),
        }
    }

    /// Adds a directory and those above it, or says why it cannot.
    pub fn add_dir(&mut self, path: &str, own: Option<Attributes>) -> Result<(), &'static str> {
        let key = if path.is_empty() { String::new() } else { format!("{path}/") };
        if !self.tree.contains_key(&key) {
            if self.tree.contains_key(path) {
                return Err("a file has the name of a directory in its path");
            }
            self.add_dir(split_name(path).0, None)?;
        } else if own.is_none() {
            return Ok(());
        }
        self.tree.insert(key, Node::Dir(own.unwrap_or(IMPLIED_DIR)));
        Ok(())
    }

    /// Adds a file in place of any at its path, or says why it cannot. Files may share pieces.
    pub fn add_file(
        &mut self,
        path: &str,
        attributes: Attributes,
        pieces: Vec<Piece>,
        hash: Option<ContentHash>,
    ) -> Result<(), &'static str> {
        if self.tree.contains_key(&format!("{path}/")) {
            return Err("a directory has the same name");
        }
        self.add_dir(split_name(path).0, None)?;
        let size = pieces.iter().map(|piece| u64::from(piece.len)).sum();
        let crc = crc32c_joined(pieces.iter().map(|piece| (piece.crc, piece.len)));
        let (content, written) = (Content::Piled { pieces, group: 0..1, hash }, Timestamp(0));
        let file = FileRecord { size, crc, attributes, written, content };
        self.tree.insert(path.to_owned(), Node::File(file));
        Ok(())
    }

    pub fn remove_file(&mut self, path: &str) {
        self.tree.remove(path);
    }

    pub fn file(&self, path: &str) -> Option<&FileRecord> {
        match self.tree.get(path)? {
            Node::File(file) => Some(file),
            Node::Dir(_) => None,
        }
    }

    /// In bytewise order.
    pub fn files(&self) -> impl Iterator<Item = (&str, &FileRecord)> {
        self.tree.iter().filter_map(|(path, node)| match node {
            Node::File(file) => Some((path.as_str(), file)),
            Node::Dir(_) => None,
        })
    }

    /// A packer with the same tree and a new draft, for writing the files again in another order.
    pub fn restart(&mut self, folder: &Folder) -> io::Result<Self> {
        let tree = std::mem::take(&mut self.tree);
        Ok(Self { tree, ..Self::new(folder, self.pile_bytes as usize)? })
    }

    /// Replaces what the directory held, and gives the label that is still to be written.
    pub fn finish(mut self, folder: &Folder, path: String, schema: Schema) -> io::Result<Label> {
        let mut builder = Builder::new(&folder.dir)?;
        let mut rows = std::mem::take(&mut self.tree).into_iter().peekable();
        while rows.peek().is_some() {
            builder.extend("", &rows.by_ref().take(ROWS_AT_ONCE).collect::<Vec<_>>())?;
        }
        let mut file = tempfile::tempfile_in(&folder.dir)?;
        builder.finish(&mut file)?;
        let manifest = Manifest::open(&file)?;
        // A worker that opens the copy again by its version must not get other files.
        let number = crc32c(manifest.bytes()).into();
        let version = Version { dataset: DatasetId(0), number, stamp: 0, schema };
        let label = Label::new(path, version, &manifest, self.end);

        self.data.flush()?;
        self.data.get_ref().sync_all()?;
        // The same files take each other's places with no moment at which the copy does not open.
        if !folder.label(true).ok().flatten().is_some_and(|old| old.has_same_contents(&label)) {
            folder.start_over(&label)?;
        }
        folder.publish_data(self.data.get_ref())?;
        let pieces = (0..manifest.len()).flat_map(|file| manifest.pieces(&manifest.file(file)));
        let count = self.offsets.iter().map(|entries| entries.len() as u64).sum();
        folder.write_tables(&manifest, count, pieces.map(|piece| (piece, self.offset(&piece))))?;
        Ok(label)
    }
}
