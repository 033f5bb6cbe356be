//! Reading a list of files in the order they are packed, ahead of the packer.
//!
//! Small files are read in batches, several at once, which hides a slow source's latency. A large
//! one is opened when its turn comes, and passes through in parts.

use std::{iter, sync::Arc};

use bytes::Bytes;
use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use phdfs_common::{
    clock::Timestamp,
    content_hash::{ContentHash, ContentHasher},
    limits::MAX_PILE_DATA_BYTES,
    path::InnerPath,
    stored::{Attributes, FilePiece, FileRecord, ObjectMetadata, Piece},
};

use super::Hints;
use crate::{
    Chunks, Error, Result,
    error::Detail,
    fetch::{Fetcher, Locality, Step},
    layout::Placed,
};

/// A larger file is read in parts of this size.
pub(crate) const PART_BYTES: u64 = MAX_PILE_DATA_BYTES as u64;
const BATCH_BYTES: u64 = 2 << 20;
const BATCH_FILES: usize = 1024;
const BATCHES_AHEAD: usize = 8;

/// Files that are known by number before they are read: in a folder, below a URL, or in piles.
pub(crate) trait FileList: Send + Sync + 'static {
    /// A file's size when it was listed.
    fn size(&self, file: usize) -> u64;

    /// Reads small files whole. It goes on in the background once it has been polled.
    fn load(self: Arc<Self>, files: Vec<usize>) -> BoxFuture<'static, Result<Vec<Result<Whole>>>>;

    /// Starts on a file of any size.
    fn open(self: Arc<Self>, file: usize) -> BoxFuture<'static, Result<Parts<'static>>>;

    /// Whether the other files are not worth trying after this failure to read one.
    fn is_fatal(&self, _error: &Error) -> bool {
        false
    }
}

/// All that is to be stored of a file, but for its contents.
#[derive(Clone)]
pub(crate) struct Header {
    /// Below the dataset.
    pub path: InnerPath,
    pub attributes: Attributes,
    /// The number of the archive that it comes from, or 0.
    pub archive: usize,
    /// For a file that only moves to another pile: its place in write order, and its first piece.
    pub moved_from: Option<(Timestamp, Piece)>,
    /// For a file that was stored through S3, and is moved or copied.
    pub object: Option<Arc<ObjectMetadata>>,
}

impl Header {
    pub fn new(path: InnerPath, attributes: Attributes) -> Self {
        Self { path, attributes, archive: 0, moved_from: None, object: None }
    }
}

/// A small file.
pub(crate) struct Whole {
    pub header: Header,
    pub contents: Bytes,
    pub hash: ContentHash,
}

impl Whole {
    pub fn new(header: Header, contents: Bytes) -> Self {
        Self { header, hash: ContentHash::of(&contents), contents }
    }
}

/// A large file. Nothing of it is read until its parts are asked for.
pub(crate) struct Parts<'a> {
    pub header: Header,
    pub size: u64,
    pub parts: BoxStream<'a, Result<Bytes>>,
}

impl Parts<'_> {
    pub async fn hash(mut self) -> Result<ContentHash> {
        let mut hasher = ContentHasher::default();
        while let Some(part) = self.parts.try_next().await? {
            hasher.update(&part);
        }
        Ok(hasher.finish())
    }
}

/// Files that lie in piles already, and are to be stored again.
pub(crate) trait PiledFiles: Send + Sync + 'static {
    fn fetcher(&self) -> &Fetcher;
    fn size_of(&self, file: usize) -> u64;
    fn describe(&self, file: usize) -> Result<(Header, Vec<FilePiece>)>;
    /// Its hash, if that need not be taken again. Reading checks that the bytes are those stored.
    fn hash_of(&self, _file: usize) -> Option<ContentHash> {
        None
    }
    /// Where it is read from, for messages.
    fn whole_path(&self, file: usize) -> String;
}

fn read_piled(list: Arc<impl PiledFiles>, files: &[usize]) -> Result<(Vec<Header>, Chunks)> {
    let (mut headers, mut steps) = (Vec::new(), Vec::new());
    for &file in files {
        let (header, pieces) = list.describe(file)?;
        headers.push(header);
        steps.extend(Step::of_file(file, list.size_of(file), pieces));
    }
    let (fetcher, path_of) = (list.fetcher().clone(), Box::new(move |file| list.whole_path(file)));
    Ok((headers, fetcher.run(steps.into_iter(), Locality::Any, Some(path_of))))
}

impl<T: PiledFiles> FileList for T {
    fn size(&self, file: usize) -> u64 {
        self.size_of(file)
    }

    fn load(self: Arc<Self>, files: Vec<usize>) -> BoxFuture<'static, Result<Vec<Result<Whole>>>> {
        Box::pin(async move {
            let (headers, chunks) = read_piled(self.clone(), &files)?;
            let (mut contents, mut loaded) = (chunks.into_files(), Vec::new());
            for (header, file) in headers.into_iter().zip(files) {
                let contents = contents.next().await.ok_or(Detail::Cancelled)?;
                loaded.push(contents.map(|contents| match self.hash_of(file) {
                    Some(hash) => Whole { header, contents, hash },
                    None => Whole::new(header, contents),
                }));
            }
            Ok(loaded)
        })
    }

    fn open(self: Arc<Self>, file: usize) -> BoxFuture<'static, Result<Parts<'static>>> {
        let size = self.size_of(file);
        let opened = read_piled(self, &[file]).map(|(mut headers, chunks)| {
            let next =
                async |mut chunks: Chunks| Some((chunks.next().await?.map(|c| c.data), chunks));
            Parts { header: headers.remove(0), size, parts: stream::unfold(chunks, next).boxed() }
        });
        async { opened }.boxed()
    }
}

/// New files, each with the record of the stored one whose contents it is to have.
pub(crate) struct Copies {
    pub fetcher: Fetcher,
    pub files: Vec<(Header, FileRecord)>,
}

impl PiledFiles for Copies {
    fn fetcher(&self) -> &Fetcher {
        &self.fetcher
    }

    fn size_of(&self, file: usize) -> u64 {
        self.files[file].1.size
    }

    fn describe(&self, file: usize) -> Result<(Header, Vec<FilePiece>)> {
        let (header, record) = &self.files[file];
        let header = Header { object: record.object().cloned(), ..header.clone() };
        Ok((header, record.file_pieces().collect()))
    }

    fn hash_of(&self, file: usize) -> Option<ContentHash> {
        self.files[file].1.hash()
    }

    fn whole_path(&self, file: usize) -> String {
        format!("the contents of {}", self.files[file].0.path.as_str())
    }
}

/// Each file comes with its number in the list, and what the layout asks for before it.
pub(super) enum Batch {
    Small(Vec<((usize, Hints), Result<Whole>)>),
    Large((usize, Hints)),
}

/// The files of `list` in the order of `placed`.
pub(super) fn read_ahead(
    list: Arc<dyn FileList>,
    placed: Vec<Placed>,
) -> BoxStream<'static, Result<Batch>> {
    let mut next = 0;
    let batches = iter::from_fn(move || {
        let size = |file: usize| list.size(file);
        let (mut turns, mut bytes) = (Vec::new(), 0);
        while let Some(file) = placed.get(next).map(|turn| turn.file as usize)
            && (turns.is_empty()
                || (bytes + size(file) <= BATCH_BYTES && turns.len() < BATCH_FILES))
        {
            turns.push((file, Hints::new(&placed[next..], size)));
            (bytes, next) = (bytes + size(file), next + 1);
        }
        let list = list.clone();
        (!turns.is_empty()).then_some(async move {
            if bytes > PART_BYTES {
                debug_assert_eq!(turns.len(), 1);
                return Ok(Batch::Large(turns.remove(0)));
            }
            let files = list.load(turns.iter().map(|&(file, _)| file).collect()).await?;
            Ok(Batch::Small(turns.into_iter().zip(files).collect()))
        })
    });
    stream::iter(batches).buffered(BATCHES_AHEAD).boxed()
}

/// The hashes of the first `count` files of `list`. One that cannot be read has none.
pub(crate) async fn hash_all(
    list: Arc<dyn FileList>,
    count: usize,
) -> Result<Vec<Option<ContentHash>>> {
    let placed = (0..count as u32).map(|file| Placed { file, ..Placed::default() });
    let (mut batches, mut hashes) = (read_ahead(list.clone(), placed.collect()), Vec::new());
    while let Some(batch) = batches.try_next().await? {
        match batch {
            Batch::Small(files) => {
                hashes.extend(files.into_iter().map(|(_, read)| read.ok().map(|file| file.hash)));
            }
            Batch::Large((file, _)) => {
                let hash = async { list.clone().open(file).await?.hash().await };
                hashes.push(hash.await.ok());
            }
        }
    }
    Ok(hashes)
}
