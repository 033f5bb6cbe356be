//! What a reader takes from the engine: chunks of files, or whole files.

use bytes::Bytes;
use phdfs_common::content_hash::{ContentHash, ContentHasher};

use super::{
    engine::{AddStep, Engine},
    plan::{Locality, Part},
};
use crate::{Error, Result, error::Detail};

/// Names a plan's file by its number.
pub(crate) type PathOf = Box<dyn Fn(usize) -> String + Send>;

/// A run of one file's bytes, at most 4 MiB.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chunk {
    /// Which file: its number in the dataset, or its position in the list of paths.
    pub file: usize,
    /// The bytes.
    pub data: Bytes,
    /// How much of the file is still to come. It is 0 in the last chunk only.
    pub bytes_after: u64,
}

/// Files in the order asked for, each as one or more chunks, so that a file of any size passes
/// through bounded memory.
pub struct Chunks {
    engine: Engine,
    path_of: Option<PathOf>,
    /// The file whose remaining chunks are being passed over.
    failed_file: Option<usize>,
}

impl Chunks {
    pub(super) fn new(engine: Engine, path_of: Option<PathOf>) -> Self {
        Self { engine, path_of, failed_file: None }
    }

    /// The next chunk. An error names its file and stands for the rest of it; the next file follows.
    ///
    /// Dropping the future before it is ready loses nothing.
    pub async fn next(&mut self) -> Option<Result<Chunk>> {
        loop {
            let (Part { file, bytes_after }, outcome) = self.engine.next().await?;
            let is_passed_over = self.failed_file == Some(file);
            if is_passed_over || outcome.is_err() {
                self.failed_file = (bytes_after > 0).then_some(file);
            }
            if !is_passed_over {
                let outcome = outcome.map_err(|error| self.name(error, file));
                return Some(outcome.map(|data| Chunk { file, data, bytes_after }));
            }
        }
    }

    fn name(&self, error: Error, file: usize) -> Error {
        match &self.path_of {
            Some(path_of) => error.reading(path_of(file)),
            None => error,
        }
    }

    /// Reads the next file to its end, and gives the hash of its contents.
    pub(crate) async fn hash_next_file(&mut self) -> Result<ContentHash> {
        let mut hasher = ContentHasher::default();
        loop {
            let chunk = self.next().await.ok_or(Detail::Cancelled)??;
            hasher.update(&chunk.data);
            if chunk.bytes_after == 0 {
                return Ok(hasher.finish());
            }
        }
    }

    /// Joins each file's chunks.
    pub(crate) fn into_files(self) -> Files {
        Files { chunks: self, partial: Vec::new() }
    }
}

/// Whole files, in the order asked for.
pub struct Files {
    chunks: Chunks,
    partial: Vec<u8>,
}

impl Files {
    /// Files that will be [announced](Files::announce). Naming one in an error is left to the caller.
    pub(crate) fn announced(budget_bytes: usize, locality: Locality) -> Self {
        Chunks::new(Engine::new(budget_bytes, locality), None).into_files()
    }

    /// Adds the steps of a batch of whole files to the plan.
    pub(crate) fn announce(&mut self, batch: impl FnOnce(AddStep)) {
        self.chunks.engine.announce(batch);
    }

    /// The next file's contents. An error names its file, and the next file follows.
    ///
    /// Dropping the future before it is ready loses nothing.
    pub async fn next(&mut self) -> Option<Result<Bytes>> {
        loop {
            let chunk = self.chunks.next().await?;
            match chunk.and_then(|chunk| self.join(chunk)) {
                Ok(None) => {}
                Ok(Some(file)) => return Some(Ok(file)),
                Err(error) => {
                    self.partial = Vec::new();
                    return Some(Err(error));
                }
            }
        }
    }

    fn join(&mut self, Chunk { file, data, bytes_after }: Chunk) -> Result<Option<Bytes>> {
        if bytes_after == 0 && self.partial.is_empty() {
            return Ok(Some(data));
        }
        if self.partial.try_reserve_exact(data.len() + bytes_after as usize).is_err() {
            self.chunks.failed_file = Some(file);
            let error = Error::invalid("read", "the file does not fit in memory; stream it");
            return Err(self.chunks.name(error, file));
        }
        self.partial.extend_from_slice(&data);
        Ok((bytes_after == 0).then(|| std::mem::take(&mut self.partial).into()))
    }

    /// All remaining files, or the first error.
    pub async fn collect(mut self) -> Result<Vec<Bytes>> {
        let mut files = Vec::new();
        while let Some(file) = self.next().await {
            files.push(file?);
        }
        Ok(files)
    }
}
