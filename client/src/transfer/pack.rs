//! Making a staged copy from a folder or from archives, with no cluster.

use std::{collections::HashSet, fs, io, os::unix::fs::MetadataExt, path::Path, sync::Arc};

use phdfs_common::{checksum::crc32c, codec, path::InnerPath, stored::Schema};
use tokio::{runtime::Handle, task::spawn_blocking};
use tokio_util::sync::CancellationToken;

use super::{
    Archive, PutOptions,
    folder::store_scan,
    import::{Feed, Unpacker},
    plan::check_groups,
};
use crate::{
    Error, Fields, Layout, Progress, Report, Result, Writer,
    error::Detail,
    fetch::Fetcher,
    layout::{Placed, arrange},
    local_copy::{Draft, Folder, PACKED, Staged, StagedCopy},
    local_files::{Scan, resolve},
    order::derive,
    write::{Copies, Header, Ingest},
};

/// What the manifest and the index take for a file, beside its path.
const TABLE_BYTES: u64 = 80;

/// Makes in `dir`, which is created, what [`Client::stage`](crate::Client::stage) would make had
/// `sources` been stored as `/packed`. They are one directory, or any number of archives.
///
/// A file that cannot be packed is named in the report, and does not stop the others. An archive
/// that cannot be read to its end is an error, and so is a run in which every file fails: `dir`
/// then stays as it was. Running it again does nothing if the sources have kept their sizes and
/// times. Processes may run it at once.
pub async fn pack(
    sources: impl IntoIterator<Item: Into<Archive>>,
    dir: impl AsRef<Path>,
    mut options: PutOptions,
) -> Result<Staged> {
    options.write.check()?;
    if options.write.replication.is_some() {
        return Err(Error::invalid("replication", "a packed copy has no replicas"));
    }
    options.fields = options.fields.map(|own| own.declared_in("", Vec::new())).transpose()?;
    let sources: Vec<_> = sources.into_iter().map(Into::into).collect();
    let sources = spawn_blocking(move || Archive::join_parts(sources)).await?;
    let dir = &resolve(dir.as_ref())?;
    let target = dir.to_owned();
    let (is_tree, sources) = spawn_blocking(move || (is_tree(&sources, &target), sources)).await?;
    let (is_tree, folder) = (is_tree?, Folder::claim(dir).await?);
    let (stop, runtime) = (CancellationToken::new(), Handle::current());
    let _stop_if_dropped = stop.clone().drop_guard();
    let job = Job { folder, options, runtime, stop };
    spawn_blocking(move || job.run(sources, is_tree)).await?
}

/// Whether `sources` are one directory, and not archives.
fn is_tree(sources: &[Archive], target: &Path) -> Result<bool> {
    if sources.is_empty() {
        return Err(Error::invalid("sources", "there are none"));
    }
    for source in sources.iter().filter(|source| !source.is_stream()).map(|source| &source.name) {
        let failed = |cause| Error::local(source, cause);
        if !source.metadata().map_err(failed)?.is_dir() {
            continue;
        }
        StagedCopy::refuse_as_folder(source)?;
        let target = std::path::absolute(target).map_err(|cause| Error::local(target, cause))?;
        let (real, nearest) = (source.canonicalize(), target.ancestors().find(|dir| dir.exists()));
        let (real, nearest) = (real.map_err(failed)?, nearest.and_then(|d| d.canonicalize().ok()));
        let why = match nearest {
            _ if sources.len() > 1 => "a directory is packed alone",
            Some(nearest) if nearest.starts_with(real) => "the copy would lie inside it",
            _ => return Ok(true),
        };
        return Err(Error::invalid(format!("source {source:?}"), why));
    }
    Ok(false)
}

/// Everything here blocks.
struct Job {
    folder: Folder,
    options: PutOptions,
    runtime: Handle,
    stop: CancellationToken,
}

fn text_digest(text: &str) -> u64 {
    crc32c(text.as_bytes()).into()
}

/// Adds a file's size and times to `digest`, unless they say nothing of its contents. Tools set the
/// modification time as they like, but none can set the change time.
fn with_file(digest: u64, file: &Path) -> Option<u64> {
    let file = fs::metadata(file).ok().filter(fs::Metadata::is_file)?;
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    Some(times.into_iter().map(i64::cast_unsigned).fold(derive(digest, file.len()), derive))
}

/// Differs if the files, their order or the directories do.
fn tree_digest(settings: u64, scan: &Scan, placed: &[Placed]) -> u64 {
    let dirs = scan.dirs.iter().map(|(path, _)| text_digest(path.as_str())).sum();
    let paths = placed.iter().map(|placed| &scan.files[placed.file as usize].0);
    paths.fold(derive(settings, dirs), |digest, path| {
        let digest = derive(digest, text_digest(path.as_str()));
        with_file(digest, &scan.local_path(path)).unwrap_or(digest)
    })
}

/// Differs if the archives or the options do, unless that cannot be told.
fn archives_digest(settings: u64, archives: &[Archive], options: &PutOptions) -> Option<u64> {
    let seed = match options.layout {
        Layout::Dir => 0,
        Layout::Mixed { seed } => seed,
        Layout::Groups(_) => return None,
    };
    let settings = derive(derive(settings, seed), text_digest(&options.filter.describe()));
    archives.iter().try_fold(settings, |digest, archive| {
        let name = archive.name.file_name().filter(|_| !archive.is_stream())?;
        let encoding = archive.encoding.map(|encoding| text_digest(&encoding.to_string()));
        let digest = encoding.into_iter().fold(digest, derive);
        let digest = derive(digest, text_digest(&name.to_string_lossy()));
        archive.files().iter().try_fold(digest, |digest, file| with_file(digest, file))
    })
}

impl Job {
    fn run(self, sources: Vec<Archive>, is_tree: bool) -> Result<Staged> {
        let PutOptions { write, layout, fields, filter, progress, .. } = self.options.clone();
        let records = fields.as_ref().map(Fields::records).unwrap_or_default();
        let schema = Schema { fields: records, layout: Some(layout.record()) };
        let settings = derive(crc32c(&codec::encode(&schema)).into(), write.pile_bytes as u64);
        let settings = if write.compresses() { derive(settings, 1) } else { settings };
        let mut tree = None;
        let digest = if is_tree {
            let scan = Scan::whole(sources[0].name.clone(), filter, progress);
            let placed = self.arrange(scan.files.len(), |file| scan.files[file].0.as_str())?;
            let (scan, placed) = tree.insert((scan, placed));
            Some(tree_digest(settings, scan, placed))
        } else {
            archives_digest(settings, &sources, &self.options)
        };

        let (found, mut kept) = (self.folder.label(write.overwrite)?, None);
        match found {
            Some(found)
                if found.is_complete && digest.is_some() && found.source_digest == digest =>
            {
                kept = self.folder.copy(&found);
                // Packing again names the files that failed, or takes them this time.
                let is_done = found.failures == 0 && !write.overwrite;
                if kept.is_some() && (is_done || self.folder.is_label_fresh) {
                    let mut staged = found.found();
                    let failure = found.shortfall().map(io::Error::other);
                    staged.report.failures.extend(failure.map(|why| self.folder.failed(why)));
                    return Ok(staged);
                }
            }
            _ if write.overwrite => {}
            Some(found)
                if found.is_complete || found.path != PACKED || found.partition.is_some() =>
            {
                return Err(self.folder.occupied(&found));
            }
            _ => {}
        }

        let mut draft =
            Arc::new(Draft::new(&self.folder).map_err(|cause| self.folder.failed(cause))?);
        let mut report = match tree {
            Some((scan, placed)) => self.pack_tree(&draft, scan, placed)?,
            None => self.pack_archives(&mut draft, sources)?,
        };
        let packed = draft.tree();
        (report.files, report.already_there) = (packed.files().count() as u64, 0);
        report.bytes = packed.files().map(|(_, file)| file.size).sum();
        if let Some(fields) = fields {
            report.warnings = fields.unmatched(Some(""), packed.files().map(|file| file.0));
        }
        // If files fail now that the existing copy has, keep that copy and report the failures.
        let loses_files =
            kept.filter(|_| !write.overwrite).is_some_and(|StagedCopy { manifest, .. }| {
                (0..manifest.len()).any(|file| packed.file(manifest.path(file)).is_none())
            });
        drop(packed);
        if loses_files || report.files == 0 {
            report = report.into_result()?.0;
        }
        let finish = || {
            let mut label = draft.finish(&self.folder, schema)?;
            (label.is_complete, label.source_digest) = (true, digest);
            label.failures = report.failures.len() as u64;
            self.folder.write_label(&label).map(|()| label.version.number)
        };
        let version = finish().map_err(|cause: io::Error| self.folder.failed(cause))?;
        Ok(Staged { version, report })
    }

    fn ingest(&self, draft: &Arc<Draft>, progress: Progress, overwrite: bool) -> Ingest {
        let options = self.options.write.clone().overwrite(overwrite);
        Ingest::new(Writer::to_draft(draft.clone(), &options), progress)
    }

    /// Runs `work` unless the caller has given up.
    fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.runtime.block_on(self.stop.run_until_cancelled(work)).ok_or(Detail::Cancelled)?
    }

    fn pack_tree(&self, draft: &Arc<Draft>, mut scan: Scan, placed: Vec<Placed>) -> Result<Report> {
        // What compressed files will take is not known beforehand.
        let share = u64::from(!self.options.write.compresses());
        let needs = scan.files.iter().map(|(path, size)| share * size + path.as_str().len() as u64);
        self.folder.check_space(needs.map(|bytes| bytes + TABLE_BYTES).sum(), false)?;
        if scan.dirs.is_empty() && !scan.failures.is_empty() {
            return Err(scan.failures.remove(0));
        }
        let mut ingest = self.ingest(draft, self.options.progress.clone(), false);
        self.wait(async {
            store_scan(&mut ingest, scan, placed).await?;
            ingest.finish().await
        })
    }

    /// Members are written as they come. For samples or a layout that wants another order, they
    /// are then written once more, to a new draft.
    fn pack_archives(&self, draft: &mut Arc<Draft>, archives: Vec<Archive>) -> Result<Report> {
        let PutOptions { layout, fields, filter, progress, .. } = &self.options;
        let feed = Feed::start(archives, InnerPath::default(), filter.clone())?;
        let unpacking =
            Unpacker::run(feed, self.ingest(draft, progress.clone(), false), None, None);
        let report = self.wait(async { unpacking.await?.finish().await })?;
        if matches!((layout, fields), (Layout::Dir, None)) {
            return Ok(report);
        }
        let mut files = Vec::new();
        for (path, file) in draft.tree().files() {
            files.push((Header::new(path.to_owned().try_into()?, file.attributes), file.clone()));
        }
        let placed = self.arrange(files.len(), |file| files[file].0.path.as_str())?;
        let new = draft.restart(&self.folder).map_err(|cause| self.folder.failed(cause))?;
        let old = std::mem::replace(draft, new.into());
        let mut ingest = self.ingest(draft, Progress::default(), true);
        self.wait(async {
            ingest.store(Arc::new(Copies { fetcher: Fetcher::local(old), files }), placed).await?;
            // A file that was not written again would point into the old draft.
            ingest.finish().await?.into_result().map(|_| report)
        })
    }

    fn arrange<'a>(&self, files: usize, path: impl Fn(usize) -> &'a str) -> Result<Vec<Placed>> {
        let PutOptions { layout, fields, .. } = &self.options;
        if let Layout::Groups(_) = layout {
            let paths: HashSet<_> = (0..files).map(&path).collect();
            check_groups(&self.options, &InnerPath::default(), |path| paths.contains(path))?;
        }
        arrange(files, path, fields.as_ref(), layout)
    }
}
