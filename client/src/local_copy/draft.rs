//! A staged copy that is being made from files that no cluster has seen. Everything here blocks.
//!
//! It takes a writer's piles and commits as a cluster would, and replaces what the directory held
//! only once it is whole. Piles are numbered from 1, so the same files always give the same copy.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::Arc,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::{Mutex, MutexGuard};
use phdfs_common::{
    checksum::crc32c,
    clock::Timestamp,
    ids::{DatasetId, PileId},
    path::{InnerPath, split_name},
    stored::{Attributes, Condition, Content, FileRecord, NewFile, Node, Piece, Schema, Version},
    wire::{Refusal, change::Committed},
};
use tokio::task::spawn_blocking;

use super::{Folder, Label, sealed, stored_len, write_at};
use crate::{
    Error, Result,
    fetch::{PieceRequest, PileSource},
    manifest::Manifest,
};

/// The store path that a packed copy goes by.
pub(crate) const PACKED: &str = "/packed";
/// Of a directory that the source has no entry for.
const IMPLIED_DIR: Attributes = Attributes { mtime: Timestamp(0), mode: 0o755 };

pub(crate) struct Draft {
    dir: PathBuf,
    data: File,
    piles: Mutex<Piles>,
    tree: Mutex<Tree>,
}

#[derive(Default)]
struct Piles {
    /// From the writer's id to the copy's.
    numbers: HashMap<PileId, PileId>,
    /// Where each entry of each pile starts.
    offsets: Vec<Vec<u64>>,
    end: u64,
}

impl Piles {
    fn offset(&self, piece: &Piece) -> u64 {
        self.offsets[piece.pile.0 as usize - 1][piece.entry as usize]
    }
}

/// A directory's path ends in `/`, which gives a manifest's order. The top's is empty.
pub(crate) struct Tree(BTreeMap<String, Node>);

impl Tree {
    /// In bytewise order.
    pub fn files(&self) -> impl Iterator<Item = (&str, &FileRecord)> {
        self.0.iter().filter_map(|(path, node)| match node {
            Node::File(file) => Some((path.as_str(), file)),
            Node::Dir(_) => None,
        })
    }

    pub fn file(&self, path: &str) -> Option<&Node> {
        self.0.get(path)
    }

    /// Adds a directory and those above it.
    fn add_dir(&mut self, path: &str, own: Option<Attributes>) -> Result<(), Refusal> {
        let key = if path.is_empty() { String::new() } else { format!("{path}/") };
        if !self.0.contains_key(&key) {
            if self.0.contains_key(path) {
                return Err(Refusal::NotDirectory(format!("{PACKED}/{path}")));
            }
            self.add_dir(split_name(path).0, None)?;
        } else if own.is_none() {
            return Ok(());
        }
        self.0.insert(key, Node::Dir(own.unwrap_or(IMPLIED_DIR)));
        Ok(())
    }

    fn add_file(&mut self, NewFile { path, record, condition }: NewFile) -> Result<(), Refusal> {
        let path = String::from(path);
        if self.0.contains_key(&format!("{path}/")) {
            return Err(Refusal::IsDirectory(format!("{PACKED}/{path}")));
        }
        // The ingest loop has seen every earlier file, so it has left out those that conflict.
        debug_assert!(condition != Condition::Absent || !self.0.contains_key(&path));
        self.add_dir(split_name(&path).0, None)?;
        self.0.insert(path, Node::File(record));
        Ok(())
    }
}

impl Draft {
    pub fn new(folder: &Folder) -> io::Result<Self> {
        let tree = Tree([(String::new(), Node::Dir(IMPLIED_DIR))].into()).into();
        let data = folder.draft_data()?;
        Ok(Self { dir: folder.dir.clone(), data, piles: Mutex::default(), tree })
    }

    /// A new draft that takes over the tree, for writing the files again in another order.
    pub fn restart(&self, folder: &Folder) -> io::Result<Self> {
        let new = Self::new(folder)?;
        std::mem::swap(&mut *self.tree(), &mut *new.tree());
        Ok(new)
    }

    pub fn tree(&self) -> MutexGuard<'_, Tree> {
        self.tree.lock()
    }

    /// Appends the `pieces` that each of `piles` starts with.
    pub fn add_piles(&self, piles: &[Bytes], pieces: &[Piece]) -> Result<()> {
        let mut known = self.piles.lock();
        for (bytes, pieces) in piles.iter().zip(pieces.chunk_by(|a, b| a.pile == b.pile)) {
            let (pile, start) = (PileId(known.offsets.len() as u64 + 1), known.end);
            let (mut rest, mut parts, mut offsets) = (bytes.clone(), Vec::new(), Vec::new());
            for piece in pieces.iter().map(|piece| Piece { pile, ..*piece }) {
                parts.extend(sealed(&piece, rest.split_to(piece.len as usize)));
                offsets.push(known.end);
                known.end += stored_len(&piece);
            }
            write_at(&self.data, start, &parts).map_err(|cause| Error::local(&self.dir, cause))?;
            known.numbers.insert(pieces[0].pile, pile);
            known.offsets.push(offsets);
        }
        Ok(())
    }

    /// Makes directories, and files whose piles have been added.
    pub fn commit(&self, dirs: &[(InnerPath, Attributes)], files: Vec<NewFile>) -> Committed {
        let (piles, mut tree, mut committed) =
            (self.piles.lock(), self.tree(), Committed::default());
        for (at, (path, attributes)) in (0..).zip(dirs) {
            let refusal = tree.add_dir(path.as_str(), Some(*attributes)).err();
            committed.refused_dirs.extend(refusal.map(|refusal| (at, refusal)));
        }
        for (at, mut file) in (0..).zip(files) {
            if let Content::Piled { pieces, .. } = &mut file.record.content {
                pieces.iter_mut().for_each(|piece| piece.pile = piles.numbers[&piece.pile]);
            }
            committed.refused_files.extend(tree.add_file(file).err().map(|refusal| (at, refusal)));
        }
        committed
    }

    fn read(&self, PieceRequest { piece, range, .. }: &PieceRequest) -> io::Result<Bytes> {
        let (mut bytes, offset) = (vec![0; piece.len as usize], self.piles.lock().offset(piece));
        self.data.read_exact_at(&mut bytes, offset)?;
        if crc32c(&bytes) != piece.crc {
            return Err(io::Error::other("the disk gave back other bytes than were written"));
        }
        Ok(Bytes::from(bytes).slice(range.start as usize..range.end as usize))
    }

    /// Replaces what the directory held, and gives the label that is still to be written.
    pub fn finish(&self, folder: &Folder, schema: Schema) -> io::Result<Label> {
        let piles = self.piles.lock();
        let rows = std::mem::take(&mut self.tree().0);
        let manifest = Manifest::of_rows(&folder.dir, rows)?;
        // A worker that opens the copy again by its version must not get other files.
        let number = (manifest.root().layout() as u32).into();
        let version = Version { dataset: DatasetId(0), number, stamp: 0, schema };
        let label = Label::new(PACKED.into(), version, &manifest, piles.end);

        self.data.sync_all()?;
        // A copy of the same contents is replaced file by file, so it can always be opened.
        if !folder.label(true).ok().flatten().is_some_and(|old| old.has_same_contents(&label)) {
            folder.start_over(&label)?;
        }
        folder.publish_data(&self.data)?;
        let pieces = (0..manifest.len()).flat_map(|file| manifest.pieces(file));
        let pieces = pieces.map(|piece| piece.stored).chain(manifest.dictionaries());
        let count = piles.offsets.iter().map(|entries| entries.len() as u64).sum();
        folder.write_tables(
            Some(&manifest),
            count,
            pieces.map(|piece| (piece, piles.offset(&piece))),
        )?;
        Ok(label)
    }
}

/// So that links can be stored as copies, and files be written again in another order.
impl PileSource for Draft {
    fn fetch(self: Arc<Self>, wants: Vec<PieceRequest>) -> BoxFuture<'static, Vec<Result<Bytes>>> {
        let count = wants.len();
        let read = move |want| self.read(&want).map_err(|cause| Error::local(&self.dir, cause));
        let reading = spawn_blocking(|| wants.into_iter().map(read).collect());
        Box::pin(async move { reading.await.unwrap_or_else(|stop| vec![Err(stop.into()); count]) })
    }
}
