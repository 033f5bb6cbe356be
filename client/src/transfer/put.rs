//! Storing a local tree.

use std::{
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::StreamExt;
use phdfs_common::{content_hash::ContentHash, path::InnerPath};
use tokio::task::spawn_blocking;

use super::{
    ingest::{Ingest, Loaded},
    plan::{Plan, landing, plan},
};
use crate::{
    Error, ErrorKind, Fields, Filter, Layout, Progress, Report, Result, WriteOptions,
    connection::Connection,
    layout::Placed,
    local_copy::StagedCopy,
    local_files::{LocalFile, Scan, resolve},
    write::Hints,
};

/// Small files are read in batches, several at once, which hides a slow source's latency.
const BATCH_BYTES: u64 = 2 << 20;
const BATCH_FILES: usize = 2048;
const BATCHES_AHEAD: usize = 8;
/// A larger file is streamed.
const MAX_LOADED_BYTES: u64 = 4 << 20;

/// How to store a tree or an archive.
#[derive(Clone, Debug, Default)]
pub struct PutOptions {
    pub(super) write: WriteOptions,
    pub(super) layout: Layout,
    pub(super) is_layout_chosen: bool,
    pub(super) fields: Option<Fields>,
    pub(super) filter: Filter,
    pub(super) progress: Progress,
}

impl PutOptions {
    /// Sets replication, overwriting and the size of piles.
    pub fn write(self, write: WriteOptions) -> Self {
        Self { write, ..self }
    }

    /// Sets which files share a pile. The dataset remembers the last layout that was set.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, is_layout_chosen: true, ..self }
    }

    /// Declares samples, by patterns that start from the target. The dataset remembers them.
    pub fn fields(self, fields: Fields) -> Self {
        Self { fields: Some(fields), ..self }
    }

    /// Stores only some files, by patterns that start from the source.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter, ..self }
    }

    /// Keeps `progress` up to date.
    pub fn progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }
}

/// The files of a tree, in the order they will be packed.
struct Job {
    scan: Scan,
    placed: Vec<Placed>,
}

impl Job {
    fn file(&self, turn: usize) -> &(InnerPath, u64) {
        &self.scan.files[self.placed[turn].file as usize]
    }

    fn hints(&self, turn: usize) -> Hints {
        Hints::new(&self.placed[turn..], |file| self.scan.files[file].1)
    }

    fn is_large(&self, turn: usize) -> bool {
        self.file(turn).1 > MAX_LOADED_BYTES
    }

    /// Runs of small files, and large files alone.
    fn batches(&self) -> Vec<Range<usize>> {
        let mut batches: Vec<Range<usize>> = Vec::new();
        let mut bytes = 0;
        for turn in 0..self.placed.len() {
            let size = self.file(turn).1;
            bytes += size;
            match batches.last_mut() {
                Some(batch) if bytes <= BATCH_BYTES && batch.len() < BATCH_FILES => batch.end += 1,
                _ => {
                    batches.push(turn..turn + 1);
                    bytes = size;
                }
            }
        }
        batches
    }

    fn load(&self, turn: usize) -> Result<Loaded> {
        let path = self.file(turn).0.clone();
        let local = self.scan.local_path(&path);
        let load = || {
            let mut source = LocalFile::open(&local)?;
            let contents = source.read(MAX_LOADED_BYTES as usize)?;
            if !source.is_finished() {
                return Err(io::Error::other("it grew while the tree was being read"));
            }
            let (attributes, hash) = (source.attributes(), ContentHash::of(&contents));
            Ok(Loaded {
                path,
                attributes,
                contents: contents.into(),
                hash,
                hints: self.hints(turn),
            })
        };
        load().map_err(|cause| Error::local(&local, cause))
    }
}

/// Runs blocking `work` on the local file at `path`.
async fn on_file<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let path = path.to_owned();
    spawn_blocking(move || work(&path).map_err(|cause| Error::local(path, cause))).await?
}

async fn store_files(ingest: &mut Ingest, job: Arc<Job>) -> Result<()> {
    let loading = job.batches().into_iter().map(|turns| {
        let job = job.clone();
        spawn_blocking(move || {
            let small = turns.clone().filter(|&turn| !job.is_large(turn));
            (turns.start, small.map(|turn| job.load(turn)).collect::<Vec<_>>())
        })
    });
    let mut batches = futures::stream::iter(loading).buffered(BATCHES_AHEAD).boxed();
    while let Some((first, files)) = batches.next().await.transpose()? {
        if job.is_large(first) {
            let (path, size) = job.file(first).clone();
            let local = job.scan.local_path(&path);
            let mut sent = 0;
            match store_large(ingest, path, local, job.hints(first), &mut sent).await {
                Err(error) if error.kind() == ErrorKind::Io => ingest.fail(error),
                outcome => outcome?,
            }
            ingest.progress.done(1, size.saturating_sub(sent));
            continue;
        }
        let mut loaded = Vec::with_capacity(files.len());
        for file in files {
            match file {
                Ok(file) => loaded.push(file),
                Err(error) => ingest.fail(error),
            }
        }
        ingest.store(loaded).await?;
    }
    Ok(())
}

async fn store_large(
    ingest: &mut Ingest,
    path: InnerPath,
    local: PathBuf,
    hints: Hints,
    sent: &mut u64,
) -> Result<()> {
    let mut source = on_file(&local, LocalFile::open).await?;
    let (size, attributes) = (source.size(), source.attributes());
    if !ingest.admit_large(&path, size, attributes, on_file(&local, LocalFile::hash)).await? {
        return Ok(());
    }
    hints.apply(&mut ingest.writer);
    let file = ingest.writer.incoming(path, attributes);
    let mut file = ingest.writer.create_incoming(file);
    while !source.is_finished() {
        let bytes;
        let read = move |_: &Path| Ok((source.read(MAX_LOADED_BYTES as usize)?, source));
        (bytes, source) = on_file(&local, read).await?;
        file.write(&bytes).await?;
        ingest.progress.done(0, bytes.len() as u64);
        *sent += bytes.len() as u64;
    }
    file.finish().await
}

/// Stores a local folder or file.
pub(crate) async fn put(
    connection: &Connection,
    source: impl AsRef<Path>,
    target: &str,
    options: PutOptions,
) -> Result<Report> {
    let source = resolve(source.as_ref())?;
    let own = source.clone();
    spawn_blocking(move || StagedCopy::refuse_as_folder(&own)).await??;
    let is_dir = on_file(&source, |source| Ok(source.metadata()?.is_dir())).await?;
    let target = landing(connection, &source, is_dir, target).await?;
    let (inner, PutOptions { filter, progress, .. }) = (target.inner.clone(), options.clone());
    let mut scan = spawn_blocking(move || Scan::new(source, inner, filter, progress)).await?;
    let files = std::mem::take(&mut scan.files);
    let Plan { mut ingest, files, placed } =
        plan(connection, files, is_dir, &target, options).await?;
    scan.files = files;
    let mut job = Job { scan, placed };
    ingest.report.excluded = job.scan.excluded;
    ingest.report.failures.append(&mut job.scan.failures);
    for (path, attributes) in std::mem::take(&mut job.scan.dirs) {
        ingest.writer.add_inner_dir(path, attributes).await?;
    }
    store_files(&mut ingest, Arc::new(job)).await?;
    ingest.finish().await
}
