//! Reading a list of files in the order they are packed, ahead of the packer.
//!
//! Small files are read in batches, several at once, which hides a slow source's latency. A large
//! one is opened when its turn comes, and passes through in parts.

use std::{iter, sync::Arc};

use bytes::Bytes;
use futures::{
    StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use phdfs_common::{
    content_hash::ContentHash,
    limits::MAX_PILE_DATA_BYTES,
    path::InnerPath,
    wire::{Attributes, Refusal, slots::SourceFault},
};

use crate::{Error, ErrorKind, Result, layout::Placed, write::Hints};

/// A larger file is read in parts of this size.
pub(super) const PART_BYTES: u64 = MAX_PILE_DATA_BYTES as u64;
const BATCH_BYTES: u64 = 2 << 20;
const BATCH_FILES: usize = 1024;
const BATCHES_AHEAD: usize = 8;

/// Files that are known by number before they are read: those of a folder, or below a URL.
pub(super) trait FileList: Send + Sync + 'static {
    /// The path that a file will have below the dataset, and its size when it was listed.
    fn describe(&self, file: usize) -> (&InnerPath, u64);

    /// Reads small files whole. It goes on in the background once it has been polled.
    fn load(self: Arc<Self>, files: Vec<usize>) -> BoxFuture<'static, Result<Vec<Result<Whole>>>>;

    /// Starts on a file of any size.
    fn open(self: Arc<Self>, file: usize) -> BoxFuture<'static, Result<Parts>>;
}

/// A small file.
pub(super) struct Whole {
    pub attributes: Attributes,
    pub contents: Bytes,
    pub hash: ContentHash,
}

impl Whole {
    pub fn new(attributes: Attributes, contents: Bytes) -> Self {
        Self { attributes, hash: ContentHash::of(&contents), contents }
    }
}

/// A large file. Nothing of it is read until its parts are asked for.
pub(super) struct Parts {
    pub size: u64,
    pub attributes: Attributes,
    pub parts: BoxStream<'static, Result<Bytes>>,
}

/// A file whose turn it is.
pub(super) struct Turn {
    pub file: usize,
    pub hints: Hints,
}

pub(super) enum Batch {
    Small(Vec<(Turn, Result<Whole>)>),
    Large(Turn),
}

/// Whether the other files are still worth trying after this error.
pub(super) fn concerns_one_file(error: &Error) -> bool {
    use SourceFault::{Changed, Denied};
    error.kind() == ErrorKind::Io
        || matches!(error.refusal(), Some(Refusal::Source { fault: Changed | Denied, .. }))
}

/// The files of `list` in the order of `placed`.
pub(super) fn read_ahead(
    list: Arc<dyn FileList>,
    placed: Vec<Placed>,
) -> BoxStream<'static, Result<Batch>> {
    let mut next = 0;
    let batches = iter::from_fn(move || {
        let size = |file: usize| list.describe(file).1;
        let (mut turns, mut bytes) = (Vec::new(), 0);
        while let Some(file) = placed.get(next).map(|turn| turn.file as usize)
            && (turns.is_empty()
                || (bytes + size(file) <= BATCH_BYTES && turns.len() < BATCH_FILES))
        {
            turns.push(Turn { file, hints: Hints::new(&placed[next..], size) });
            (bytes, next) = (bytes + size(file), next + 1);
        }
        let list = list.clone();
        (!turns.is_empty()).then_some(async move {
            if bytes > PART_BYTES {
                debug_assert_eq!(turns.len(), 1);
                return Ok(Batch::Large(turns.remove(0)));
            }
            let files = list.load(turns.iter().map(|turn| turn.file).collect()).await?;
            Ok(Batch::Small(turns.into_iter().zip(files).collect()))
        })
    });
    stream::iter(batches).buffered(BATCHES_AHEAD).boxed()
}
