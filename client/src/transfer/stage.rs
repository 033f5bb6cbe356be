//! Copying a dataset to a directory.
//!
//! The manifest alone decides where each piece will lie, so the index is written first and a run
//! then fetches the pieces whose place does not hold their bytes. That one rule starts a copy,
//! resumes one after a kill or a power cut, and repairs one, with no record of progress to keep.

use std::{
    fs::File,
    io,
    path::Path,
    sync::{Arc, mpsc},
    thread,
};

use derive_setters::Setters;
use phdfs_common::{
    ids::DatasetId,
    path::StorePath,
    stored::{FilePiece, Piece, Version},
};
use rustix::{
    fs::{FallocateFlags, fallocate},
    io::Errno,
};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use crate::{
    Chunks, Dataset, Error, Fields, OpenOptions, Progress, Report, Result,
    connection::Connection,
    error::Detail,
    fetch::{Locality, Step},
    local_copy::{
        Folder, Index, Label, Owners, Partition, PieceFile, SCHEME, Staged, sealed, stored_len,
        write_at,
    },
    local_files::resolve,
};

const WRITE_BYTES: u64 = 2 << 20;
/// The disk is the bottleneck, so fetching further ahead would only cost page faults.
const FETCH_AHEAD_BYTES: usize = 32 << 20;
const WRITE_PIECES: usize = 1024;
/// The disk is asked to start on the data this often, so that it works while more is fetched.
const FLUSH_BYTES: u64 = 32 << 20;

/// How to stage.
#[derive(Clone, Debug, Default, Setters)]
#[setters(strip_option)]
pub struct StageOptions {
    /// Stages an earlier version, which a pin or snapshot must still keep.
    version: Option<u64>,
    /// Has the copy remember these fields, in place of the dataset's. Their patterns start from
    /// the staged directory.
    fields: Option<Fields>,
    /// Takes only one node's samples, and the files that belong to no sample.
    partition: Option<Partition>,
    /// Replaces a complete copy of anything else, where that would be refused. A copy of the same
    /// files is verified.
    overwrite: bool,
    /// Checks every byte of a copy that is already complete, and fetches what is damaged.
    verify: bool,
    /// Keeps `progress` up to date.
    progress: Progress,
}

impl StageOptions {
    fn trusts_copy(&self) -> bool {
        !self.verify && !self.overwrite
    }

    fn of_source(&self) -> OpenOptions {
        let options = OpenOptions::default().without_fields().uncached(true);
        let options = options.keep_samples_whole(self.fields.is_none());
        self.version.into_iter().fold(options, OpenOptions::version)
    }

    /// Whether `label` is that of a copy that these options could have made.
    fn describe(&self, path: &StorePath, label: &Label) -> bool {
        let own = self.fields.as_ref().map(|own| own.declared_in(path.inner.as_str(), Vec::new()));
        (label.path == path.to_string() && label.partition == self.partition)
            && self.version.is_none_or(|version| version == label.version.number)
            && own.is_none_or(|own| own.is_ok_and(|f| f.records() == label.version.schema.fields))
    }
}

/// Does what [`Client::stage`](crate::Client::stage) does with no cluster, from the whole copy at
/// `file://DIR`. So a job takes its copy or partition from what was packed onto shared storage.
pub async fn stage(url: &str, dir: impl AsRef<Path>, options: StageOptions) -> Result<Staged> {
    let dataset = Dataset::open_staged(url, options.of_source()).await?;
    if let Some(partition) = dataset.partition() {
        return Err(Error::invalid(format!("source {url:?}"), format!("it is only {partition}")));
    }
    stage_from(dataset.path().parse()?, async { Ok(dataset) }, dir.as_ref(), options).await
}

/// `open` is awaited only if `dir` does not already hold the copy.
async fn stage_from(
    path: StorePath,
    open: impl Future<Output = Result<Dataset>>,
    dir: &Path,
    options: StageOptions,
) -> Result<Staged> {
    let folder = Folder::claim(&resolve(dir)?).await?;
    let (made, folder, path, options) = spawn_blocking(move || {
        // Accept the copy without asking the cluster in two cases. If another rank has just made
        // it, all ranks of the node then read one version, even of a dataset that is being written.
        // And a job that names its version can start while the cluster is down.
        let is_known =
            folder.is_label_fresh || (options.version.is_some() && options.trusts_copy());
        let label = folder.label(true).ok().flatten().filter(|_| is_known);
        let made = label.filter(|label| options.describe(&path, label));
        (made.filter(|label| folder.copy(label).is_some()), folder, path, options)
    })
    .await?;
    if let Some(label) = made {
        return Ok(label.found());
    }
    let (dataset, stop) = (open.await?, CancellationToken::new());
    dataset.load_manifest().await?;
    let _stop_if_dropped = stop.clone().drop_guard();
    spawn_blocking(move || Job::new(dataset, &path, &options, stop)?.run(&folder, &options)).await?
}

/// A piece, its file, and its offset in the data.
#[derive(Clone, Copy)]
struct Place {
    file: usize,
    piece: Piece,
    offset: u64,
}

/// What a copy must hold for `pieces`, each with its file: their stored bytes, and each dictionary
/// before the first of the neighbours that need it.
fn entries(
    pieces: impl Iterator<Item = (usize, FilePiece)>,
) -> impl Iterator<Item = (usize, Piece)> {
    let mut last = None;
    pieces.flat_map(move |(file, piece)| {
        let new = piece.dictionary().filter(|&own| last.replace(own) != Some(own));
        new.into_iter().chain([piece.stored]).map(move |entry| (file, entry))
    })
}

/// Everything here blocks.
struct Job {
    dataset: Dataset,
    /// Those to stage, in the order of their piles, so that both ends' disks run straight through.
    files: Arc<[u32]>,
    label: Label,
    warnings: Vec<String>,
    progress: Progress,
    stop: CancellationToken,
}

impl Job {
    fn new(
        dataset: Dataset,
        path: &StorePath,
        options: &StageOptions,
        stop: CancellationToken,
    ) -> Result<Self> {
        let (manifest, mut version) = (dataset.manifest(), dataset.version_record().clone());
        let mut warnings = Vec::new();
        if let Some(own) = &options.fields {
            let (root, paths) =
                (path.inner.as_str(), (0..manifest.len()).map(|f| manifest.path(f)));
            let own = own.declared_in(root, Vec::new())?;
            (warnings, version.schema.fields) = (own.unmatched(Some(root), paths), own.records());
        }
        let mut files = manifest.in_pile_order();
        if let Some(partition) = options.partition.clone() {
            let fields = Fields::from_records(version.schema.fields.clone())?;
            let owners = Owners::new(partition, manifest, fields.as_ref())?;
            files.retain(|&file| owners.holds(file as usize));
        }
        let pieces = files.iter().flat_map(|&file| manifest.pieces(file as usize));
        let bytes = entries(pieces.map(|piece| (0, piece))).map(|(_, own)| stored_len(&own)).sum();
        let mut label = Label::new(path.to_string(), version, manifest, bytes);
        (label.files, label.partition) = (files.len() as u64, options.partition.clone());
        label.failures = dataset.missing_files();
        warnings.extend(label.shortfall().map(|why| format!("the source is incomplete: {why}")));
        let (files, progress) = (files.into(), options.progress.clone());
        Ok(Self { dataset, files, label, warnings, progress, stop })
    }

    fn places(&self) -> impl Iterator<Item = Place> + Send + use<> {
        let (dataset, files) = (self.dataset.clone(), self.files.clone());
        let pieces = (0..files.len()).flat_map(move |at| {
            let (manifest, file) = (dataset.manifest(), files[at] as usize);
            manifest.pieces(file).map(move |piece| (file, piece))
        });
        entries(pieces).filter(|(_, piece)| piece.len > 0).scan(0, |end, (file, piece)| {
            let offset = std::mem::replace(end, *end + stored_len(&piece));
            Some(Place { file, piece, offset })
        })
    }

    fn run(mut self, folder: &Folder, options: &StageOptions) -> Result<Staged> {
        let found = folder.label(options.overwrite)?;
        // The label of a copy that 0.1.0 made names the same manifest by another digest.
        let renamed = found.as_ref().and_then(|found| folder.as_named_in(found, &self.label));
        let keeps_manifest = renamed.is_some();
        self.label = renamed.unwrap_or(self.label);
        let is_same = found.as_ref().is_some_and(|found| found.has_same_contents(&self.label));
        match found {
            Some(found) if is_same && found.is_complete => {
                // Readers know it by its version, which therefore stays unless another was named.
                if options.version.is_none() && found.path == self.label.path {
                    let schema = self.label.version.schema.clone();
                    self.label.version = Version { schema, ..found.version.clone() };
                }
                (self.label.is_complete, self.label.source_digest) = (true, found.source_digest);
                if found == self.label && options.trusts_copy() && folder.copy(&found).is_some() {
                    return Ok(found.found());
                }
            }
            Some(found) if !is_same && !options.overwrite => {
                if found.is_complete || !found.has_same_subject(&self.label) {
                    return Err(folder.occupied(&found));
                }
                let (path, version) = (&found.path, found.version.number);
                tracing::warn!("starting over, as {path} has changed since version {version}");
            }
            _ => {}
        }

        let (manifest, pieces) = (self.dataset.manifest(), self.places().count() as u64);
        let tables = manifest.bytes() + Index::bytes_for(pieces);
        folder.check_space(self.label.data_bytes + tables, is_same || folder.is_unread())?;
        let prepare = || {
            if !is_same {
                folder.start_over(&self.label)?;
            }
            let places = self.places().map(|place| (place.piece, place.offset));
            let index =
                folder.write_tables((!keeps_manifest).then_some(manifest), pieces, places)?;
            PieceFile::new(index, reserve(folder.open_data()?, self.label.data_bytes)?)
        };
        let piece_file = prepare().map_err(|cause| folder.failed(cause))?;
        // What 0.1.0 packed has neither hashes nor piles of its own to tell it from other contents.
        let is_packed = self.label.version.dataset == DatasetId(0);
        let refetches = is_packed
            && (0..manifest.len()).any(|file| manifest.file(file).tag == 0)
            && !options.trusts_copy();
        let mut report = self.fill(folder, &piece_file, refetches)?;
        report.warnings = self.warnings;
        self.label.is_complete = true;
        let finished = piece_file.file.sync_all().and_then(|()| folder.write_label(&self.label));
        finished.map_err(|cause| folder.failed(cause))?;
        Ok(Staged { version: self.label.version.number, report })
    }

    /// Fetches and writes the pieces that the piece file lacks, or with `refetches` all.
    fn fill(&self, folder: &Folder, piece_file: &PieceFile, refetches: bool) -> Result<Report> {
        self.progress.found(self.label.files, self.label.data_bytes);
        let (mut report, mut last_file, mut is_missing) = (Report::default(), None, Vec::new());
        for Place { file, piece, offset } in self.places() {
            self.check_stop()?;
            let is_there = !refetches && offset < piece_file.len() && piece_file.has(&piece);
            is_missing.push(!is_there);
            if is_there {
                self.progress.done(0, stored_len(&piece));
            } else {
                report.files += u64::from(last_file.replace(file) != Some(file));
                report.bytes += u64::from(piece.len);
            }
        }
        // An empty file has no bytes to lack, and counts as written if the copy is new.
        report.files = if piece_file.len() == 0 { self.label.files } else { report.files };
        report.already_there = self.label.files - report.files;
        self.progress.done(report.already_there, 0);

        let is_missing: Arc<[bool]> = is_missing.into();
        let lacking = || {
            let (is_missing, places) = (is_missing.clone(), self.places().enumerate());
            places.filter_map(move |(number, place)| is_missing[number].then_some(place))
        };
        let step = |Place { file, piece, .. }| {
            Step::of_file(file, piece.len.into(), [FilePiece::plain(piece)])
        };
        let dataset = self.dataset.with_budget(FETCH_AHEAD_BYTES);
        let chunks = dataset.run(lacking().flat_map(step), Locality::Any);
        thread::scope(|scope| {
            let (flush, asked) = mpsc::sync_channel(1);
            let flusher =
                scope.spawn(|| asked.into_iter().try_for_each(|()| piece_file.file.sync_data()));
            let written = self.write(folder, &piece_file.file, chunks, lacking(), flush);
            let flushed = flusher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            written.and(flushed.map_err(|cause| folder.failed(cause)))
        })?;
        Ok(report)
    }

    fn write(
        &self,
        folder: &Folder,
        data: &File,
        mut chunks: Chunks,
        places: impl Iterator<Item = Place>,
        flush: mpsc::SyncSender<()>,
    ) -> Result<()> {
        let runtime = &self.dataset.fetcher().runtime;
        let (mut places, mut unflushed, mut last_file) = (places.peekable(), 0, None);
        while let Some(start) = places.peek().map(|first| first.offset) {
            self.check_stop()?;
            let (mut parts, mut end, mut files) = (Vec::new(), start, 0);
            runtime.block_on(async {
                while end - start < WRITE_BYTES
                    && parts.len() < WRITE_PIECES
                    && let Some(place) = places.next_if(|next| next.offset == end)
                {
                    let bytes = chunks.next().await.ok_or(Detail::Cancelled)??.data;
                    parts.extend(sealed(&place.piece, bytes));
                    end += stored_len(&place.piece);
                    files += u64::from(last_file.replace(place.file) != Some(place.file));
                }
                Result::<()>::Ok(())
            })?;
            write_at(data, start, &parts).map_err(|cause| folder.failed(cause))?;
            self.progress.done(files, end - start);
            unflushed += end - start;
            if unflushed >= FLUSH_BYTES && flush.try_send(()).is_ok() {
                unflushed = 0;
            }
        }
        Ok(())
    }

    fn check_stop(&self) -> Result<()> {
        if self.stop.is_cancelled() { Err(Detail::Cancelled.into()) } else { Ok(()) }
    }
}

/// Takes the space now, so that a quota refuses at once and another job cannot take it. The length
/// stays, since it bounds what a resumed run has to check.
fn reserve(data: File, bytes: u64) -> io::Result<File> {
    let len = data.metadata()?.len();
    if len > bytes {
        data.set_len(bytes)?;
    }
    match fallocate(&data, FallocateFlags::KEEP_SIZE, 0, bytes) {
        Err(cause @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => {
            data.set_len(len.min(bytes))?;
            Err(cause.into())
        }
        // Not every filesystem can.
        _ => Ok(data),
    }
}

/// Stages a stored path, or the copy at `file://DIR`.
pub(crate) async fn stage_from_cluster(
    connection: &Connection,
    path: &str,
    dir: impl AsRef<Path>,
    options: StageOptions,
) -> Result<Staged> {
    if path.starts_with(SCHEME) {
        return stage(path, dir, options).await;
    }
    let open = Dataset::open(connection, path, options.of_source());
    stage_from(path.parse()?, open, dir.as_ref(), options).await
}
