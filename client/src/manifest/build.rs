//! Writing a manifest from rows that arrive in order. Memory grows with piles, not with files.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Seek, Write},
    path::Path,
};

use bytes::BufMut;
use phdfs_common::{
    checksum::{Crc32c, crc32c},
    content_hash::ContentHash,
    ids::PileId,
    stored::{Attributes, FileRecord, Node},
};

use super::{MAGIC, MANY_PIECES, Manifest, PIECE_BYTES, RECORD_BYTES, SECTIONS, Section};

const SPILL_BYTES: usize = 1 << 20;

/// One section: its start in a nameless file, and its end in memory.
struct Spool {
    file: File,
    spilled: u64,
    crc: Crc32c,
    tail: Vec<u8>,
}

impl Spool {
    fn len(&self) -> u64 {
        self.spilled + self.tail.len() as u64
    }

    fn spill(&mut self) -> io::Result<()> {
        self.file.write_all(&self.tail)?;
        self.crc.update(&self.tail);
        self.spilled = self.len();
        self.tail.clear();
        Ok(())
    }
}

impl Manifest {
    /// A manifest of `rows`, in a nameless file in `dir`.
    pub fn of_rows(dir: &Path, rows: impl IntoIterator<Item = (String, Node)>) -> io::Result<Self> {
        let mut builder = Builder::new(dir)?;
        builder.extend("", rows)?;
        builder.finish(&mut tempfile::tempfile_in(dir)?)
    }
}

pub(crate) struct Builder {
    spools: Vec<Spool>,
    piles: HashMap<PileId, u32>,
    has_hashes: bool,
}

impl Builder {
    pub fn new(scratch_dir: &Path) -> io::Result<Self> {
        let spool = |_| {
            let file = tempfile::tempfile_in(scratch_dir)?;
            Ok(Spool { file, spilled: 0, crc: Crc32c::default(), tail: Vec::new() })
        };
        let spools = (0..SECTIONS).map(spool).collect::<io::Result<_>>()?;
        Ok(Self { spools, piles: HashMap::new(), has_hashes: false })
    }

    fn spool(&mut self, section: Section) -> &mut Spool {
        &mut self.spools[section as usize]
    }

    /// Adds rows, whose paths follow `prefix`.
    pub fn extend(
        &mut self,
        prefix: &str,
        rows: impl IntoIterator<Item = (String, Node)>,
    ) -> io::Result<()> {
        for (path, node) in rows {
            match &node {
                Node::File(file) => self.push_file([prefix, path.as_str()], file),
                Node::Dir(attributes) => {
                    let path = [prefix, path.trim_end_matches('/')];
                    self.push((Section::Dirs, Section::DirPaths), path, 0, attributes, [0; 3], 0);
                }
            }
            let mut full = self.spools.iter_mut().filter(|spool| spool.tail.len() >= SPILL_BYTES);
            full.try_for_each(Spool::spill)?;
        }
        if self.spool(Section::Files).len() / RECORD_BYTES as u64 > u32::MAX.into() {
            return Err(io::Error::other("more than 2^32 files cannot be opened at once"));
        }
        Ok(())
    }

    fn pile_number(&mut self, pile: PileId) -> u32 {
        let next = self.piles.len() as u32;
        let number = *self.piles.entry(pile).or_insert(next);
        if number == next {
            self.spool(Section::Piles).tail.put_u64_le(pile.0);
        }
        number
    }

    fn push_file(&mut self, path: [&str; 2], file: &FileRecord) {
        let pieces = file.pieces();
        let pile = pieces.first().map_or(0, |first| self.pile_number(first.pile));
        let (entry, flags) = match pieces {
            [only] => (only.entry, 0),
            many => {
                let start = self.spool(Section::Pieces).len() / PIECE_BYTES as u64;
                for piece in many {
                    for field in [self.pile_number(piece.pile), piece.entry, piece.len, piece.crc] {
                        self.spool(Section::Pieces).tail.put_u32_le(field);
                    }
                }
                (start as u32, MANY_PIECES)
            }
        };
        self.has_hashes |= file.hash().is_some();
        self.spool(Section::Hashes).tail.extend(ContentHash::to_stored(file.hash()));
        let sections = (Section::Files, Section::FilePaths);
        self.push(sections, path, file.size, &file.attributes, [file.crc, pile, entry], flags);
    }

    fn push(
        &mut self,
        (records, paths): (Section, Section),
        path: [&str; 2],
        size: u64,
        attributes: &Attributes,
        content: [u32; 3],
        flags: u16,
    ) {
        let paths = self.spool(paths);
        path.iter().for_each(|part| paths.tail.extend(part.as_bytes()));
        let path_end = paths.len();
        let record = &mut self.spool(records).tail;
        record.put_u64_le(path_end);
        record.put_u64_le(size);
        record.put_i64_le(attributes.mtime.0);
        content.iter().for_each(|&field| record.put_u32_le(field));
        record.put_u16_le(attributes.mode as u16);
        record.put_u16_le(flags);
    }

    /// Writes the manifest to `output`, and opens it.
    pub fn finish(mut self, output: &mut File) -> io::Result<Manifest> {
        let mut header = MAGIC.to_vec();
        if self.has_hashes {
            header.put_u32_le(2);
        } else {
            header.put_u32_le(1);
            self.spools.truncate(Section::Hashes as usize);
        }
        for spool in &mut self.spools {
            spool.spill()?;
            header.put_u64_le(spool.len());
            header.put_u32_le(spool.crc.value());
        }
        header.put_u32_le(crc32c(&header));
        output.write_all(&header)?;
        for mut spool in self.spools {
            spool.file.rewind()?;
            io::copy(&mut spool.file, output)?;
        }
        Manifest::open(output)
    }
}
