//! Making a staged copy from a folder or from archives, with no cluster.

mod archives;
mod tree;

use std::{collections::HashSet, fs, io, os::unix::fs::MetadataExt, path::Path};

use phdfs_common::{checksum::crc32c, codec, path::InnerPath, wire::Schema};
use tokio::{runtime::Handle, task::spawn_blocking};
use tokio_util::sync::CancellationToken;

use super::{Archive, PutOptions, plan::check_groups};
use crate::{
    Error, Fields, Layout, Report, Result,
    error::Detail,
    layout::{Placed, arrange},
    local_copy::{Folder, Packer, Staged, StagedCopy},
    local_files::{Walk, resolve},
    order::derive,
    write::Hints,
};

/// The store path that a packed copy goes by.
const PATH: &str = "/packed";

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
    let dir = &resolve(dir.as_ref())?;
    let target = dir.to_owned();
    let (is_tree, sources) = spawn_blocking(move || (is_tree(&sources, &target), sources)).await?;
    let (is_tree, folder) = (is_tree?, Folder::claim(dir).await?);
    let (stop, runtime) = (CancellationToken::new(), Handle::current());
    let _stop_if_dropped = stop.clone().drop_guard();
    let job = Job { folder, options, runtime, stop, report: Report::default() };
    spawn_blocking(move || job.run(sources, is_tree)).await?
}

/// Whether `sources` are one directory, and not archives.
fn is_tree(sources: &[Archive], target: &Path) -> Result<bool> {
    if sources.is_empty() {
        return Err(Error::invalid("sources", "there are none"));
    }
    for source in sources.iter().filter(|source| !source.is_stream()).map(Archive::name) {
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
    report: Report,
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

impl Job {
    fn run(mut self, sources: Vec<Archive>, is_tree: bool) -> Result<Staged> {
        let PutOptions { write, layout, fields, filter, progress, .. } = self.options.clone();
        let records = fields.as_ref().map(Fields::records).unwrap_or_default();
        let schema = Schema { fields: records, layout: Some(layout.record()) };
        let settings = derive(crc32c(&codec::encode(&schema)).into(), write.pile_bytes as u64);
        let mut tree = None;
        let digest = if is_tree {
            let scan = Walk::new(sources[0].name().into(), InnerPath::default(), filter, progress)
                .next_round(usize::MAX);
            let placed = self.arrange(scan.files.len(), |file| scan.files[file].0.as_str())?;
            let (scan, placed) = tree.insert((scan, placed));
            tree::digest(settings, scan, placed)
        } else {
            archives::digest(settings, &sources, &self.options)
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
            Some(found) if found.is_complete || found.path != PATH || found.partition.is_some() => {
                return Err(self.folder.occupied(&found));
            }
            _ => {}
        }

        let packer = Packer::new(&self.folder, write.pile_bytes);
        let mut packer = packer.map_err(|cause| self.folder.failed(cause))?;
        match tree {
            Some((scan, placed)) => self.pack_tree(&mut packer, scan, placed)?,
            None => packer = self.pack_archives(packer, sources)?,
        }
        self.report.files = packer.files().count() as u64;
        self.report.bytes = packer.files().map(|(_, file)| file.size).sum();
        if let Some(fields) = fields {
            self.report.warnings = fields.unmatched(Some(""), packer.files().map(|file| file.0));
        }
        self.check_stop()?;
        // A source that is failing must not cost the files that were packed while it worked.
        let loses_files =
            kept.filter(|_| !write.overwrite).is_some_and(|StagedCopy { manifest, .. }| {
                (0..manifest.len()).any(|file| packer.file(manifest.path(file)).is_none())
            });
        if loses_files || self.report.files == 0 {
            self.report = self.report.into_result()?.0;
        }
        let finish = || {
            let mut label = packer.finish(&self.folder, PATH.into(), schema)?;
            (label.is_complete, label.source_digest) = (true, digest);
            label.failures = self.report.failures.len() as u64;
            self.folder.write_label(&label).map(|()| label.version.number)
        };
        let version = finish().map_err(|cause: io::Error| self.folder.failed(cause))?;
        Ok(Staged { version, report: self.report })
    }

    fn arrange<'a>(&self, files: usize, path: impl Fn(usize) -> &'a str) -> Result<Vec<Placed>> {
        let PutOptions { layout, fields, filter, .. } = &self.options;
        if let Layout::Groups(_) = layout {
            let paths: HashSet<_> = (0..files).map(&path).collect();
            check_groups(layout, &InnerPath::default(), filter, |path| paths.contains(path))?;
        }
        arrange(files, path, fields.as_ref(), layout)
    }

    fn check_stop(&self) -> Result<()> {
        if self.stop.is_cancelled() { Err(Detail::Cancelled.into()) } else { Ok(()) }
    }
}

fn keep_runs_together(packer: &mut Packer, hints: Hints) {
    hints.runs().for_each(|(files, bytes)| packer.keep_together(files, bytes));
}
