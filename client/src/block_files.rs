//! Reading block files with no cluster, from the index that each carries.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use bytes::Bytes;
use phdfs_common::{
    format::{Block, Directory, EntryName, FormatError, PlacedPile},
    ids::FileId,
};

use crate::{
    Error, Report, Result,
    error::Detail,
    transfer::{Draft, Filesystems},
};

/// A `.blk` file from a datanode's disk.
pub struct BlockFile {
    path: PathBuf,
    file: File,
    directory: Directory,
}

/// A file, or a piece of a large one, as its block describes it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BlockEntry {
    /// Its pile's id.
    pub pile: String,
    /// Its number in the pile.
    pub entry: u32,
    /// Its path below the dataset when it was written. A rename does not change this.
    pub path: String,
    /// The bytes in this entry.
    pub size: u64,
    /// Where they lie in the file.
    pub offset: u64,
    /// Whether they end the file.
    pub is_last: bool,
    /// The file's mtime.
    pub mtime: SystemTime,
    /// Whether the bytes match their checksum.
    pub is_sound: bool,
}

type Entries = Vec<(EntryName, Result<Bytes, FormatError>)>;

impl BlockFile {
    /// Reads the block's header and directory.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let opened = File::open(&path).map_err(FormatError::from);
        match opened.and_then(|file| Ok((Block(&file).directory()?, file))) {
            Ok((directory, file)) => Ok(Self { path, file, directory }),
            Err(cause) => Err(Detail::BlockFile { path, cause }.into()),
        }
    }

    /// The block's id.
    pub fn id(&self) -> String {
        self.directory.header.block.to_string()
    }

    /// Its cluster's id.
    pub fn cluster(&self) -> String {
        self.directory.header.cluster.to_string()
    }

    /// Its dataset's path when it was written.
    pub fn dataset(&self) -> String {
        format!("/{}", self.directory.header.dataset_name)
    }

    fn error(&self, cause: FormatError) -> Error {
        Detail::BlockFile { path: self.path.clone(), cause }.into()
    }

    fn read(&self, pile: &PlacedPile) -> Result<Entries> {
        let block = Block(&self.file);
        let entries =
            block.names(pile).and_then(|names| Ok(names.into_iter().zip(block.entries(pile)?)));
        entries.map(Iterator::collect).map_err(|cause| self.error(cause))
    }

    /// Reads and checks each pile in turn, and gives its entries.
    pub fn piles(&self) -> impl ExactSizeIterator<Item = Result<Vec<BlockEntry>>> {
        self.directory.piles.iter().map(|pile| {
            let table = Block(&self.file).table(pile).map_err(|cause| self.error(cause))?;
            let entries = self.read(pile)?.into_iter().zip(table.entries()).zip(0..);
            let describe = entries.map(|(((name, bytes), placed), entry)| BlockEntry {
                pile: pile.shape.id.to_string(),
                entry,
                size: placed.len.into(),
                offset: name.piece_offset,
                is_last: name.file_size.is_some(),
                mtime: name.attributes.mtime.into(),
                is_sound: bytes.is_ok(),
                path: name.path.into(),
            });
            Ok(describe.collect())
        })
    }
}

/// The `.blk` files below the directory `path`, in order, or `path` itself if it is a file.
pub fn find_blocks(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let (mut blocks, mut pending) = (Vec::new(), vec![path.to_owned()]);
    while let Some(dir) = pending.pop() {
        let unreadable = |cause| Error::local(&dir, cause);
        for entry in fs::read_dir(&dir).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            if entry.file_type().map_err(unreadable)?.is_dir() {
                pending.push(entry.path());
            } else if entry.path().extension().is_some_and(|extension| extension == "blk") {
                blocks.push(entry.path());
            }
        }
    }
    if blocks.is_empty() {
        return Err(Error::local(path, io::Error::other("it holds no .blk files")));
    }
    blocks.sort();
    Ok(blocks)
}

/// Where a piece is: its block file, pile and entry, by position.
type Spot = (usize, usize, usize);

/// One writing of one path, and the replicas of its pieces by offset.
struct Found {
    name: EntryName,
    pieces: BTreeMap<u64, Vec<Spot>>,
}

/// Unpacks block files of one dataset into `target`, under the paths the files were written with.
///
/// A large file is put together from all the blocks given, and where one replica is damaged
/// another is used. Of several files with one path, the
/// last written is taken. What is damaged, incomplete or already in `target` is named in the
/// report, and does not stop the rest.
pub fn extract_blocks(blocks: &[PathBuf], target: &Path) -> Result<Report> {
    let mut report = Report::default();
    let mut files = HashMap::<FileId, Found>::new();
    let mut first: Option<BlockFile> = None;
    for (number, path) in blocks.iter().enumerate() {
        let block = match BlockFile::open(path) {
            Ok(block) => block,
            Err(error) => {
                report.failures.push(error);
                continue;
            }
        };
        let dataset = |block: &BlockFile| block.directory.header.dataset;
        if let Some(other) = first.as_ref().filter(|other| dataset(other) != dataset(&block)) {
            let why = format!("they belong to both {} and {}", other.dataset(), block.dataset());
            return Err(Error::invalid("blocks", why));
        }
        for (pile_number, pile) in block.directory.piles.iter().enumerate() {
            let names = Block(&block.file).names(pile);
            let names = names.map_err(|cause| report.failures.push(block.error(cause)));
            for (entry, name) in names.into_iter().flatten().enumerate() {
                let new = || Found { name: name.clone(), pieces: BTreeMap::new() };
                let found = files.entry(name.file).or_insert_with(new);
                found.name.file_size = found.name.file_size.or(name.file_size);
                found.pieces.entry(name.piece_offset).or_default().push((
                    number,
                    pile_number,
                    entry,
                ));
            }
        }
        first.get_or_insert(block);
    }

    let mut files: Vec<Found> = files.into_values().collect();
    // A write that never reached its last piece replaced nothing.
    let rank = |f: &Found| (f.name.file_size.is_some(), f.name.written);
    files.sort_by(|a, b| a.name.path.cmp(&b.name.path).then(rank(b).cmp(&rank(a))));
    files.dedup_by(|older, newer| older.name.path == newer.name.path);
    files.sort_by_key(|found| found.pieces.values().next().map(|replicas| replicas[0]));
    let mut reader = PieceReader { blocks, loaded: None };
    let mut filesystems = Filesystems::default();
    for found in files {
        let path = target.join(found.name.path.as_str());
        match reader.extract(&found, &path, &mut filesystems) {
            Ok(size) => (report.files, report.bytes) = (report.files + 1, report.bytes + size),
            Err(cause) => report.failures.push(Error::local(path, cause)),
        }
    }
    filesystems.sync().map(|()| report)
}

/// Reads pieces, a pile at a time.
struct PieceReader<'a> {
    blocks: &'a [PathBuf],
    loaded: Option<((usize, usize), Entries)>,
}

impl PieceReader<'_> {
    fn piece(&mut self, (block, pile, entry): Spot) -> io::Result<Bytes> {
        let (_, entries) = match self.loaded.take_if(|(at, _)| *at == (block, pile)) {
            Some(loaded) => self.loaded.insert(loaded),
            None => {
                let file = BlockFile::open(&self.blocks[block]);
                let entries = file.and_then(|file| file.read(&file.directory.piles[pile]));
                self.loaded.insert(((block, pile), entries.map_err(io::Error::other)?))
            }
        };
        entries[entry].1.as_ref().cloned().map_err(|cause| io::Error::other(cause.to_string()))
    }

    fn sound_piece(&mut self, replicas: &[Spot]) -> io::Result<Bytes> {
        let first = self.piece(replicas[0]);
        replicas[1..].iter().fold(first, |piece, &spot| piece.or_else(|_| self.piece(spot)))
    }

    fn extract(
        &mut self,
        Found { name, pieces }: &Found,
        path: &Path,
        filesystems: &mut Filesystems,
    ) -> io::Result<u64> {
        let incomplete =
            || io::Error::other("some of its pieces are in blocks that were not given");
        let size = name.file_size.ok_or_else(incomplete)?;
        filesystems.create_dir_all(path.parent().unwrap_or(path))?;
        let mut draft = Draft::new(path.to_owned())?;
        let mut end = 0;
        for (&offset, replicas) in pieces {
            if offset != end {
                return Err(incomplete());
            }
            let bytes = self.sound_piece(replicas)?;
            draft.write(&bytes)?;
            end += bytes.len() as u64;
        }
        if end != size {
            return Err(incomplete());
        }
        draft.publish(name.attributes, false).map(|()| size)
    }
}
