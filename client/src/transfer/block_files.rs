//! Reading block files with no cluster, from the index that each carries.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use phdfs_common::{
    checksum::{crc32c, crc32c_joined},
    format::{Block, BlockHeader, EntryKind, EntryName, FormatError, ReadAt, Salvage, TableEntry},
    ids::{BlockId, FileId},
    stored::{FilePiece, UploadedPart, part_path},
};

use crate::{
    Error, Report, Result,
    compression::{DecodingDictionary, decompress},
    error::Detail,
    local_files::{Filesystems, TempFile},
};

/// A `.blk` file from a datanode's disk.
pub struct BlockFile {
    path: PathBuf,
    file: File,
    salvage: Salvage,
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
    /// The file's bytes in this entry.
    pub size: u64,
    /// What they take in the block, which is less if they are compressed.
    pub stored_size: u64,
    /// Whether it is the dictionary of some of its pile's files. Then it is no file, and has no
    /// path.
    pub is_dictionary: bool,
    /// Where they lie in the file.
    pub offset: u64,
    /// Whether they end the file.
    pub is_last: bool,
    /// The file's mtime.
    pub mtime: SystemTime,
    /// Whether the bytes match their checksum.
    pub is_sound: bool,
}

fn unreadable(path: &Path, cause: impl Into<FormatError>) -> Error {
    Detail::BlockFile { path: path.to_owned(), cause: cause.into() }.into()
}

/// Opens a block file. Where its header is damaged, its name tells which block it is.
fn open_block(path: &Path) -> Result<(File, BlockId)> {
    let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
    let named = || path.file_stem()?.to_str()?.parse().ok();
    let id = Block(&file).header().ok().map(|header| header.block).or_else(named);
    Ok((file, id.unwrap_or_else(BlockId::random)))
}

/// What is wrong with the header or directory of the block at `path`, and what that costs.
fn damage(path: &Path, salvage: &Salvage) -> Option<Error> {
    let why = match salvage.damage.as_ref()? {
        _ if !salvage.has_sound_header => "its header is damaged".to_owned(),
        cause => format!("{cause}, so files at its end may be lost, or named lost+found/..."),
    };
    Some(unreadable(path, FormatError::Partial(why)))
}

impl BlockFile {
    /// Reads the block's header and directory. If they are damaged, it finds the piles that it can
    /// without them, and [`BlockFile::damage`] says so.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let (file, id) = open_block(&path)?;
        let salvage = Salvage::of(&[&file], id).map_err(|cause| unreadable(&path, cause))?;
        Ok(Self { path, file, salvage })
    }

    /// What is wrong with its header or directory, if anything.
    pub fn damage(&self) -> Option<Error> {
        damage(&self.path, &self.salvage)
    }

    /// The block's id.
    pub fn id(&self) -> String {
        self.salvage.directory.header.block.to_string()
    }

    /// Its cluster's id.
    pub fn cluster(&self) -> String {
        self.salvage.directory.header.cluster.to_string()
    }

    /// Its dataset's path when it was written. It is `/lost+found` if the header has lost it.
    pub fn dataset(&self) -> String {
        format!("/{}", self.salvage.directory.header.dataset_name)
    }

    /// Reads and checks each pile in turn, and gives its entries.
    pub fn piles(&self) -> impl ExactSizeIterator<Item = Result<Vec<BlockEntry>>> {
        self.salvage.directory.piles.iter().map(|pile| {
            let (block, failed) = (Block(&self.file), |cause| unreadable(&self.path, cause));
            let table = block.table(pile).map_err(failed)?;
            let (names, damage) = self.salvage.names(&[&self.file], pile, &table);
            damage.map_or(Ok(()), Err).map_err(failed)?;
            let contents = block.entries(pile).map_err(failed)?;
            let entries = names.into_iter().zip(contents).zip(table.entries()).zip(0..);
            let describe = entries.map(|(((name, bytes), placed), entry)| BlockEntry {
                pile: pile.shape.id.to_string(),
                entry,
                size: name.kind.size(placed.len).into(),
                stored_size: placed.len.into(),
                is_dictionary: name.kind == EntryKind::Dictionary,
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
        let failed = |cause| Error::local(&dir, cause);
        for entry in fs::read_dir(&dir).map_err(failed)? {
            let entry = entry.map_err(failed)?;
            if entry.file_type().map_err(failed)?.is_dir() {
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

/// Where a piece lies in one replica.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Extent {
    /// The position of the block file among those given.
    replica: usize,
    offset: u64,
    len: u32,
    crc: u32,
}

/// One replica of a piece.
#[derive(Clone, Copy)]
struct PieceCopy {
    piece: FilePiece,
    bytes: Extent,
    dictionary: Option<Extent>,
}

/// One writing of one path, and the replicas of its pieces by offset.
struct FileVersion {
    name: EntryName,
    pieces: BTreeMap<u64, Vec<PieceCopy>>,
}

/// The files that some block files hold, by their indexes.
struct Inventory<'a> {
    blocks: &'a [PathBuf],
    files: HashMap<FileId, FileVersion>,
    /// The first sound header, which tells the dataset.
    header: Option<BlockHeader>,
    failures: Vec<Error>,
}

impl Inventory<'_> {
    /// Adds a block. `numbers` are the positions of its replicas among the block files.
    fn add(&mut self, id: BlockId, numbers: &[usize]) -> Result<()> {
        let path = &self.blocks[numbers[0]];
        let files: io::Result<Vec<_>> =
            numbers.iter().map(|&n| File::open(&self.blocks[n])).collect();
        let files = files.map_err(|cause| unreadable(path, cause))?;
        let replicas: Vec<_> = files.iter().map(|file| file as &dyn ReadAt).collect();
        let salvage = match Salvage::of(&replicas, id) {
            Ok(salvage) => salvage,
            Err(cause) => {
                self.failures.push(unreadable(path, cause));
                return Ok(());
            }
        };
        self.failures.extend(damage(path, &salvage));
        if salvage.has_sound_header {
            self.check_dataset(&salvage.directory.header)?;
        }
        for pile in &salvage.directory.piles {
            let table = salvage.table(&replicas, pile);
            let Ok(table) = table.map_err(|cause| self.failures.push(unreadable(path, cause)))
            else {
                continue;
            };
            let (names, damage) = salvage.names(&replicas, pile, &table);
            let unnamed =
                |cause| format!("{cause}, so some files are in lost+found/{}", pile.shape.id);
            let damage = damage.map(|cause| FormatError::Partial(unnamed(cause)));
            self.failures.extend(damage.map(|cause| unreadable(path, cause)));
            let extent = |replica, entry: u32| {
                let &TableEntry { offset, len, crc, .. } = table.entries().get(entry as usize)?;
                Some(Extent { replica, offset: pile.offset + u64::from(offset), len, crc })
            };
            for (name, piece) in table.file_pieces(pile.shape.id, names) {
                let new = || FileVersion { name: name.clone(), pieces: BTreeMap::new() };
                let found = self.files.entry(name.file).or_insert_with(new);
                found.name.file_size = found.name.file_size.or(name.file_size);
                let copies = numbers.iter().filter_map(|&replica| {
                    let dictionary = piece.dictionary().and_then(|own| extent(replica, own.entry));
                    Some(PieceCopy {
                        piece,
                        bytes: extent(replica, piece.stored.entry)?,
                        dictionary,
                    })
                });
                found.pieces.entry(name.piece_offset).or_default().extend(copies);
            }
        }
        Ok(())
    }

    fn check_dataset(&mut self, header: &BlockHeader) -> Result<()> {
        let first = self.header.get_or_insert_with(|| header.clone());
        if first.dataset == header.dataset {
            return Ok(());
        }
        let (first, other) = (&first.dataset_name, &header.dataset_name);
        Err(Error::invalid("blocks", format!("they belong to both /{first} and /{other}")))
    }
}

/// Unpacks block files of one dataset into `target`, under the paths the files were written with.
///
/// A large file is put together from all the blocks given, and where one replica is damaged
/// another is used. A file whose name is damaged on every replica goes to `lost+found/`. Of several
/// files with one path, the last written is taken. What is damaged, incomplete or already in
/// `target` is named in the report, and does not stop the rest.
pub fn extract_blocks(blocks: &[PathBuf], target: &Path) -> Result<Report> {
    let mut data = super::stripe_files::DataBlocks::of(blocks, target)?;
    let (failures, blocks) = (std::mem::take(&mut data.failures), &data.paths[..]);
    let mut inventory = Inventory { blocks, files: HashMap::new(), header: None, failures };
    let mut replicas = BTreeMap::<BlockId, Vec<usize>>::new();
    for (number, path) in blocks.iter().enumerate() {
        match open_block(path) {
            Ok((_, id)) => replicas.entry(id).or_default().push(number),
            Err(error) => inventory.failures.push(error),
        }
    }
    replicas.iter().try_for_each(|(&id, numbers)| inventory.add(id, numbers))?;
    let Inventory { files, failures, .. } = inventory;
    let mut report = Report { failures, ..Report::default() };

    let mut files: Vec<FileVersion> = files.into_values().collect();
    // A write that never reached its last piece replaced nothing.
    let rank = |f: &FileVersion| (f.name.file_size.is_some(), f.name.written);
    files.sort_by(|a, b| a.name.path.cmp(&b.name.path).then(rank(b).cmp(&rank(a))));
    files.dedup_by(|older, newer| older.name.path == newer.name.path);
    join_parts(&mut files);
    files.sort_by_key(|found| found.pieces.values().next().map(|replicas| replicas[0].bytes));
    let mut reader = PieceReader { blocks, open: None, dictionary: None };
    let mut filesystems = Filesystems::default();
    for found in files {
        let path = target.join(found.name.path.as_str());
        match reader.extract(&found, &path, &mut filesystems) {
            Ok(size) => report.count_file(size),
            Err(cause) => report.failures.push(Error::local(path, cause)),
        }
    }
    filesystems.sync().map(|()| report)
}

/// Gives each file that was joined from uploaded parts their pieces, and drops those parts. `files`
/// are in order of path.
fn join_parts(files: &mut Vec<FileVersion>) {
    let mut used = HashSet::new();
    for joined in 0..files.len() {
        let FileVersion { name, pieces } = &files[joined];
        let upload = name.object.as_ref().and_then(|object| object.upload.as_ref());
        let Some(upload) = upload.filter(|_| !pieces.contains_key(&0)) else { continue };
        let find = |part: &UploadedPart| {
            let path = part_path(upload.id, part.number);
            let at = files.binary_search_by(|file| file.name.path.as_str().cmp(&path)).ok()?;
            let sums =
                files[at].pieces.values().map(|own| (own[0].piece.crc(), own[0].piece.size()));
            (files[at].name.file_size == Some(part.size) && crc32c_joined(sums) == part.crc)
                .then_some(at)
        };
        let Some(parts) = upload.parts.iter().map(find).collect::<Option<Vec<_>>>() else {
            continue;
        };
        let (mut whole, mut end) = (BTreeMap::new(), 0);
        for replicas in parts.iter().flat_map(|&at| files[at].pieces.values()) {
            whole.insert(end, replicas.clone());
            end += u64::from(replicas[0].piece.size());
        }
        used.extend(parts.into_iter().map(|at| files[at].name.file));
        files[joined].pieces = whole;
    }
    files.retain(|file| !used.contains(&file.name.file));
}

/// Reads pieces, and keeps the last block file open and the last dictionary loaded.
struct PieceReader<'a> {
    blocks: &'a [PathBuf],
    open: Option<(usize, File)>,
    dictionary: Option<(u64, DecodingDictionary)>,
}

impl PieceReader<'_> {
    fn piece(&mut self, Extent { replica, offset, len, crc }: Extent) -> io::Result<Vec<u8>> {
        let path = &self.blocks[replica];
        let (_, file) = match self.open.take_if(|(number, _)| *number == replica) {
            Some(open) => self.open.insert(open),
            None => self.open.insert((replica, File::open(path)?)),
        };
        let mut bytes = vec![0; len as usize];
        file.read_into(&mut bytes, offset)?;
        if crc32c(&bytes) != crc {
            let why = format!("its bytes in {path:?} do not match their checksum");
            return Err(io::Error::other(why));
        }
        Ok(bytes)
    }

    /// The first of `replicas` that is sound.
    fn sound(&mut self, replicas: impl Iterator<Item = Extent>) -> io::Result<Vec<u8>> {
        let none = Err(io::Error::other("it is not in its pile"));
        replicas.fold(none, |bytes, extent| bytes.or_else(|_| self.piece(extent)))
    }

    /// The file's own bytes in a piece.
    fn original(&mut self, copies: &[PieceCopy]) -> io::Result<Vec<u8>> {
        let stored = self.sound(copies.iter().map(|copy| copy.bytes))?;
        let Some(compression) = copies[0].piece.compression else { return Ok(stored) };
        let id = compression.dictionary.map(|own| own.id);
        if let Some(id) = id.filter(|&id| self.dictionary.as_ref().is_none_or(|own| own.0 != id)) {
            let loaded = self.sound(copies.iter().filter_map(|copy| copy.dictionary));
            let loaded = loaded
                .and_then(|stored| DecodingDictionary::load(&stored, id).map_err(io::Error::other))
                .map_err(|why| io::Error::other(format!("its dictionary cannot be read: {why}")))?;
            self.dictionary = Some((id, loaded));
        }
        let dictionary = id.and(self.dictionary.as_ref()).map(|(_, loaded)| loaded);
        decompress(&stored, &compression, &(0..compression.size), dictionary)
            .map_err(io::Error::other)
    }

    fn extract(
        &mut self,
        FileVersion { name, pieces }: &FileVersion,
        path: &Path,
        filesystems: &mut Filesystems,
    ) -> io::Result<u64> {
        let incomplete =
            || io::Error::other("some of its pieces are in blocks that were not given");
        let size = name.file_size.ok_or_else(incomplete)?;
        filesystems.create_dir_all(path.parent().unwrap_or(path))?;
        let mut draft = TempFile::new(path.to_owned())?;
        let mut end = 0;
        for (&offset, replicas) in pieces {
            if offset != end {
                return Err(incomplete());
            }
            let bytes = self.original(replicas)?;
            draft.write(&bytes)?;
            end += bytes.len() as u64;
        }
        if end != size {
            return Err(incomplete());
        }
        draft.publish(name.attributes, false).map(|()| size)
    }
}
