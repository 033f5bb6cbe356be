//! Copying a stored tree to this machine.

use std::{
    collections::HashSet,
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use bytes::Bytes;
use derive_setters::Setters;
use phdfs_common::{
    path::{InnerPath, StorePath, split_name},
    stored::Attributes,
    wire::namenode::Status,
};
use tokio::task::{JoinSet, spawn_blocking};

use crate::{
    Chunk, Chunks, Dataset, Error, ErrorKind, OpenOptions, Progress, Report, Result,
    connection::Connection,
    local_files::{
        Filesystems, LocalFile, TempFile, join_below, parent, resolve, restore_attributes,
    },
};

/// Small files are written in batches, several at once, which hides a slow target's latency.
const BATCH_BYTES: usize = 4 << 20;
const BATCH_FILES: usize = 512;
const BATCHES_IN_FLIGHT: usize = 4;

/// How to copy a tree out.
#[derive(Clone, Debug, Default, Setters)]
pub struct GetOptions {
    /// Replaces local files that have other contents, where they would be left and reported.
    pub(super) overwrite: bool,
    /// Keeps `progress` up to date.
    pub(super) progress: Progress,
    /// Only these files and directories. With `overwrite`, they are known to differ from what is there.
    #[setters(skip)]
    pub(super) chosen: Option<Arc<HashSet<String>>>,
}

pub(super) fn differs() -> io::Error {
    io::Error::other("it exists with other contents; overwrite it or move it")
}

/// Gives the file or directory at `path` its stored mtime and mode.
pub(super) fn restore(path: &Path, attributes: Attributes) -> Result<()> {
    let restored = File::open(path).and_then(|file| restore_attributes(&file, attributes));
    restored.map_err(|cause| Error::local(path, cause))
}

/// The local side of a `get`. Its methods block.
struct Target {
    dataset: Dataset,
    /// The stored path that is copied, and the local path where it lands.
    source: InnerPath,
    root: PathBuf,
    was_there: bool,
    options: GetOptions,
}

impl Target {
    fn new(dataset: Dataset, source: InnerPath, mut root: PathBuf, options: GetOptions) -> Self {
        let is_file = dataset.manifest().dirs().next().is_none();
        if is_file && (root.is_dir() || root.as_os_str().as_encoded_bytes().ends_with(b"/")) {
            root.push(split_name(source.as_str()).1);
        }
        Self { dataset, was_there: root.exists(), root, source, options }
    }

    fn local(&self, path: &str) -> PathBuf {
        join_below(&self.root, &self.source, path)
    }

    fn is_chosen(&self, path: &str) -> bool {
        self.options.chosen.as_ref().is_none_or(|chosen| chosen.contains(path))
    }

    fn dirs(&self) -> impl DoubleEndedIterator<Item = (&str, Attributes)> {
        self.dataset.manifest().dirs().filter(|(path, _)| self.is_chosen(path))
    }

    fn local_file(&self, file: usize) -> PathBuf {
        self.local(self.dataset.manifest().path(file))
    }

    /// Makes the directories, and gives the files that are to be fetched, in pile order.
    fn prepare(&self, filesystems: &mut Filesystems, report: &mut Report) -> Result<Vec<u32>> {
        let manifest = self.dataset.manifest();
        let is_file = manifest.dirs().next().is_none();
        let top = if is_file { parent(&self.root) } else { &self.root };
        filesystems.create_dir_all(top).map_err(|cause| Error::local(&self.root, cause))?;
        if is_file {
            TempFile::remove_abandoned(top);
        }
        for dir in self.dirs().map(|(path, _)| self.local(path)) {
            match filesystems.create_dir_all(&dir) {
                Ok(()) if self.was_there => TempFile::remove_abandoned(&dir),
                Ok(()) => {}
                Err(cause) => report.failures.push(Error::local(dir, cause)),
            }
        }
        let mut files = manifest.in_pile_order();
        files.retain(|&file| self.is_chosen(manifest.path(file as usize)));
        let compares = self.was_there && !(self.options.chosen.is_some() && self.options.overwrite);
        let is_taken = |&file: &usize| compares && self.local_file(file).symlink_metadata().is_ok();
        let taken = files.iter().map(|&file| file as usize).filter(is_taken).collect();
        let mut is_needed = vec![true; manifest.len()];
        for (file, is_same) in self.compare(taken) {
            let (local, overwrite) = (self.local_file(file), self.options.overwrite);
            let kept = match is_same {
                Ok(false) if overwrite => continue,
                Ok(false) => Err(Error::local(local, differs())),
                Ok(true) if overwrite => restore(&local, manifest.file(file).attributes),
                other => other.map(drop),
            };
            is_needed[file] = false;
            report.already_there += u64::from(kept.is_ok());
            report.failures.extend(kept.err());
        }
        files.retain(|&file| is_needed[file as usize]);
        let bytes = files.iter().map(|&file| manifest.size(file as usize)).sum();
        self.options.progress.found(files.len() as u64, bytes);
        Ok(files)
    }

    /// Says of each file whether the local one has its contents. A stored file that has no hash on
    /// record is read, unless the sizes settle it.
    fn compare(&self, files: Vec<usize>) -> impl Iterator<Item = (usize, Result<bool>)> {
        let manifest = self.dataset.manifest();
        let (same_size, other_size): (Vec<_>, Vec<_>) = files.into_iter().partition(|&file| {
            let local = self.local_file(file).metadata();
            local.is_ok_and(|local| local.is_file() && local.len() == manifest.size(file))
        });
        let hashes = self.dataset.fetcher().runtime.block_on(self.dataset.hashes(&same_size));
        let unhashed = same_size.iter().zip(&hashes).filter(|(_, hash)| hash.is_none());
        let mut unhashed =
            self.dataset.stream_files(unhashed.map(|(&file, _)| file).collect::<Vec<_>>());
        let compared = same_size.into_iter().zip(hashes).map(move |(file, hash)| {
            let read = || self.dataset.fetcher().runtime.block_on(unhashed.hash_next_file());
            let stored = hash.map_or_else(read, Ok);
            let is_same = |hash| LocalFile::hash(&self.local_file(file)).ok() == Some(hash);
            (file, stored.map(is_same))
        });
        other_size.into_iter().map(|file| (file, Ok(false))).chain(compared)
    }

    fn publish(&self, file: usize, draft: TempFile) -> io::Result<()> {
        match draft.publish(self.dataset.manifest().file(file).attributes, self.options.overwrite) {
            // Another run into the same directory may have got there first.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let is_same = self.compare(vec![file]).all(|(_, same)| same.unwrap_or(false));
                is_same.then_some(()).ok_or_else(differs)
            }
            outcome => outcome,
        }
    }

    fn write_small(&self, file: usize, contents: &[u8]) -> io::Result<()> {
        let mut draft = TempFile::new(self.local_file(file))?;
        draft.write(contents)?;
        self.publish(file, draft)
    }

    fn account(&self, file: usize, outcome: io::Result<()>, report: &mut Report) {
        self.options.progress.done(1, 0);
        match outcome {
            Ok(()) => report.count_file(self.dataset.manifest().size(file)),
            Err(cause) => report.failures.push(Error::local(self.local_file(file), cause)),
        }
    }

    fn write_batch(&self, batch: Vec<(usize, Bytes)>) -> Report {
        let mut report = Report::default();
        for (file, contents) in batch {
            self.account(file, self.write_small(file, &contents), &mut report);
            self.options.progress.done(0, contents.len() as u64);
        }
        report
    }

    /// Sets the directories' mtimes and modes, the innermost first, once nothing more goes in them.
    fn finish(&self, report: &mut Report) {
        for (path, attributes) in self.dirs().rev() {
            let dir = self.local(path);
            if dir.is_dir() && !(self.was_there && dir == self.root) {
                report.failures.extend(restore(&dir, attributes).err());
            }
        }
    }
}

/// Whether any file could be read at all. A lost block is no reason to give up on the others.
async fn is_reachable(connection: &Connection) -> bool {
    let status = connection.namenodes.call(Status).await;
    status.is_ok_and(|status| status.datanodes.iter().any(|node| node.is_live))
}

async fn write_files(
    connection: &Connection,
    target: &Arc<Target>,
    mut chunks: Chunks,
    report: &mut Report,
) -> Result<()> {
    let mut writing = JoinSet::new();
    let (mut batch, mut batch_bytes) = (Vec::new(), 0);
    let mut next_check = Instant::now();
    loop {
        let (chunk, failures) = (chunks.next().await, report.failures.len());
        let is_end = chunk.is_none();
        match chunk {
            Some(Ok(Chunk { file, data, bytes_after: 0 })) => {
                batch_bytes += data.len();
                batch.push((file, data));
            }
            Some(Ok(first)) => write_large(target, first, &mut chunks, report).await?,
            Some(Err(error)) => report.failures.push(error),
            None => {}
        }
        if let Some(error) = report.failures.get(failures)
            && error.kind() == ErrorKind::Unavailable
            && Instant::now() >= next_check
        {
            if !is_reachable(connection).await {
                return Err(error.clone());
            }
            next_check = Instant::now() + connection.config.timeout / 2;
        }
        if is_end || batch_bytes >= BATCH_BYTES || batch.len() >= BATCH_FILES {
            let (target, full) = (target.clone(), std::mem::take(&mut batch));
            writing.spawn_blocking(move || target.write_batch(full));
            batch_bytes = 0;
        }
        while writing.len() > if is_end { 0 } else { BATCHES_IN_FLIGHT } {
            report.merge(writing.join_next().await.transpose()?.unwrap_or_default());
        }
        if is_end {
            return Ok(());
        }
    }
}

/// Writes the file that starts with `chunk`, and takes all its chunks even if that fails.
async fn write_large(
    target: &Arc<Target>,
    mut chunk: Chunk,
    chunks: &mut Chunks,
    report: &mut Report,
) -> Result<()> {
    let (file, mut draft) = (chunk.file, Ok(None));
    loop {
        let (own, is_last) = (target.clone(), chunk.bytes_after == 0);
        let append = move || {
            own.options.progress.done(0, chunk.data.len() as u64);
            let mut draft = draft?.map_or_else(|| TempFile::new(own.local_file(file)), Ok)?;
            draft.write(&chunk.data)?;
            if is_last { own.publish(file, draft).map(|()| None) } else { Ok(Some(draft)) }
        };
        draft = spawn_blocking(append).await?;
        if is_last {
            target.account(file, draft.map(drop), report);
            return Ok(());
        }
        match chunks.next().await {
            Some(Ok(next)) => chunk = next,
            failure => {
                report.failures.extend(failure.and_then(Result::err));
                return Ok(());
            }
        }
    }
}

/// Copies a stored directory or file to this machine.
pub(crate) async fn get(
    connection: &Connection,
    source: &str,
    target: impl AsRef<Path>,
    options: GetOptions,
) -> Result<Report> {
    get_version(connection, &source.parse()?, None, resolve(target.as_ref())?, options).await
}

pub(super) async fn get_version(
    connection: &Connection,
    source: &StorePath,
    version: Option<u64>,
    root: PathBuf,
    options: GetOptions,
) -> Result<Report> {
    let brief = version
        .into_iter()
        .fold(OpenOptions::default(), OpenOptions::version)
        .without_fields()
        .brief(true);
    let (dataset, source) =
        (Dataset::open(connection, &source.to_string(), brief).await?, source.clone());
    let prepared = spawn_blocking(move || {
        let target = Target::new(dataset, source.inner, root, options);
        let (mut filesystems, mut report) = Default::default();
        let files = target.prepare(&mut filesystems, &mut report)?;
        Result::<_>::Ok((Arc::new(target), files, filesystems, report))
    });
    let (target, files, filesystems, mut report) = prepared.await??;
    let chunks = target.dataset.stream_files(files.into_iter().map(|file| file as usize));
    write_files(connection, &target, chunks, &mut report).await?;
    let finished = spawn_blocking(move || {
        target.finish(&mut report);
        filesystems.sync().map(|()| report)
    });
    finished.await?
}
