//! Storing a local tree.

use std::{
    collections::HashSet,
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::StreamExt;
use phdfs_common::{
    path::{InnerPath, StorePath, split_name},
    wire::{Node, Refusal},
};
use tokio::task::spawn_blocking;

use super::{
    Progress, Report,
    ingest::{Hints, Ingest, Loaded},
    local::Source,
    scan::{Scan, below},
};
use crate::{
    Client, Error, ErrorKind, Fields, Filter, Layout, Result, WriteOptions,
    layout::{Placed, arrange},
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

    /// Where the files do not fit `fields`, of which those in `declared_in` are new.
    fn warnings(&self, fields: &Fields, declared_in: Option<&str>) -> Vec<String> {
        let path = |turn: &Placed| self.scan.files[turn.file as usize].0.as_str();
        let mut warnings = fields.unmatched(declared_in, self.placed.iter().map(path));
        let units = self.placed.chunk_by(|_, next| next.runs[1] == 0);
        let mut partial = units.filter_map(|unit| {
            Some((path(&unit[0]), fields.missing_among(unit.iter().map(path))?))
        });
        if let Some((path, field)) = partial.next() {
            warnings.push(format!(
                "{path:?} came without its {:?} (incomplete samples here: {}); if the rest is \
                 stored separately, `repile` brings them together",
                field.name(),
                partial.count() + 1
            ));
        }
        warnings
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
            let mut source = Source::open(&local)?;
            let contents = source.read(MAX_LOADED_BYTES as usize)?.into();
            if !source.is_finished() {
                return Err(io::Error::other("it grew while the tree was being read"));
            }
            Ok(Loaded { path, attributes: source.attributes(), contents, hints: self.hints(turn) })
        };
        load().map_err(|cause| Error::local(&local, cause))
    }
}

impl Client {
    /// Stores the contents of the directory `source` below `target`, which is created. A single
    /// file lands where `cp` would put it. Symlinks are followed.
    ///
    /// Files that are already stored with the same contents are skipped, so running this again
    /// finishes an interrupted run. A file that cannot be stored is named in the report, and does
    /// not stop the others.
    pub async fn put(
        &self,
        source: impl AsRef<Path>,
        target: &str,
        options: PutOptions,
    ) -> Result<Report> {
        let PutOptions { write, layout, is_layout_chosen, fields, filter, progress } = options;
        let source = source.as_ref().to_owned();
        let is_dir = on_file(&source, |source| Ok(source.metadata()?.is_dir())).await?;
        let target = self.landing(&source, is_dir, target).await?;
        let root = if is_dir { target.inner.as_str() } else { split_name(target.inner.as_str()).0 };
        let declared = fields.as_ref().map(|own| own.declared_in(root, Vec::new())).transpose()?;
        let (inner, counted, grouped) = (target.inner.clone(), progress.clone(), layout.clone());
        let scan = spawn_blocking(move || {
            let scan = Scan::new(source, inner.clone(), filter.clone(), counted);
            if let Layout::Groups(_) = grouped {
                let paths: HashSet<_> = scan.files.iter().map(|(path, _)| path.as_str()).collect();
                check_groups(&grouped, &inner, &filter, |path| paths.contains(path))?;
            }
            check_fields(declared, scan.files.len(), |file| scan.files[file].0.as_str())?;
            Result::<_>::Ok(scan)
        });
        let scan = scan.await??;
        let mut ingest = Ingest::start(self, &target, write, progress).await?;
        let declared_in = fields.is_some().then_some(root);
        let fields = ingest.fields(&root.to_owned().try_into()?, fields.as_ref())?;

        let planned = (fields.clone(), layout.clone(), declared_in.map(str::to_owned));
        let job = spawn_blocking(move || {
            let path = |file: usize| scan.files[file].0.as_str();
            let placed = arrange(scan.files.len(), path, planned.0.as_ref(), &planned.1)?;
            let job = Job { scan, placed };
            let fields = planned.0.filter(|_| is_dir);
            let warnings = fields.map(|fields| job.warnings(&fields, planned.2.as_deref()));
            Result::<_>::Ok((job, warnings.unwrap_or_default()))
        });
        let (mut job, warnings) = job.await??;
        ingest.report.warnings = warnings;
        // One more file says nothing about the layout of a dataset.
        if is_dir || ingest.writer.dataset().current.schema.layout.is_none() {
            ingest
                .remember(fields.as_ref(), declared_in, is_layout_chosen.then_some(&layout))
                .await?;
        }
        ingest.report.excluded = job.scan.excluded;
        ingest.report.failures.append(&mut job.scan.failures);
        for (path, attributes) in std::mem::take(&mut job.scan.dirs) {
            ingest.writer.add_inner_dir(path, attributes).await?;
        }
        store_files(&mut ingest, Arc::new(job)).await?;
        ingest.finish().await
    }

    /// The path that `source` itself will have.
    pub(super) async fn landing(
        &self,
        source: &Path,
        is_dir: bool,
        target: &str,
    ) -> Result<StorePath> {
        let mut path: StorePath = target.parse()?;
        let stored = match self.node(&path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            stored => Some(stored?),
        };
        if is_dir && matches!(stored, Some(Node::File(_))) {
            return Err(Refusal::NotDirectory(path.to_string()).into());
        }
        let mut above = path.clone();
        while let Some((parent, _)) = above.inner.split().filter(|_| stored.is_none()) {
            above.inner = parent.to_owned().try_into()?;
            match self.node(&above).await {
                Ok(Node::File(_)) => return Err(Refusal::NotDirectory(above.to_string()).into()),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                found => {
                    found?;
                    break;
                }
            }
        }
        let is_container = matches!(stored, Some(Node::Dir(_))) || target.ends_with('/');
        if !is_dir && (is_container || path.inner.is_root()) {
            let name = source.file_name().and_then(|name| name.to_str());
            let unnamed = || Error::local(source, io::Error::other("its name is not UTF-8"));
            path.inner = path.inner.join(name.ok_or_else(unnamed)?)?;
        }
        Ok(path)
    }
}

/// Fails if the layout names a file that neither `exists` nor was filtered out below `top`.
pub(super) fn check_groups(
    layout: &Layout,
    top: &InnerPath,
    filter: &Filter,
    exists: impl Fn(&str) -> bool,
) -> Result<()> {
    let Layout::Groups(grouping) = layout else { return Ok(()) };
    let is_excluded =
        |path: &str| path.starts_with(top.as_str()) && !filter.accepts(below(top, path));
    grouping.check(&|path| exists(path) || is_excluded(path))
}

/// Fails if two files match one field of a sample. Packing would find that too, but only once the
/// dataset has been created.
pub(super) fn check_fields<'a>(
    fields: Option<Fields>,
    files: usize,
    path: impl Fn(usize) -> &'a str,
) -> Result<()> {
    fields.map_or(Ok(()), |fields| fields.samples(files, path).map(drop))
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
    let mut source = on_file(&local, Source::open).await?;
    let (size, attributes) = (source.size(), source.attributes());
    let stored = ingest.stored(vec![path.clone()]).await?.pop().flatten();
    let mut crc = None;
    if matches!(&stored, Some(Node::File(file)) if file.size == size) {
        crc = Some(on_file(&local, |local| Source::open(local)?.crc()).await?);
    }
    if !ingest.admit(&path, attributes, stored.as_ref(), |file| Some(file.crc) == crc) {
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
