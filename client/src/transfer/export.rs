//! Writing a stored tree as a tar.
//!
//! The format is GNU's, which has room for any name, size and time, and costs a short name no
//! extra header. Directories come last: tar sets their mtimes and modes as it meets them.

use std::{
    fs::{File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use derive_setters::Setters;
use futures::{StreamExt, stream};
use phdfs_common::{
    durable,
    path::{InnerPath, StorePath, split_name},
    stored::{Attributes, FieldRecord},
};
use tar::{Builder, EntryType, Header};
use tempfile::TempPath;
use tokio::{sync::mpsc, task::spawn_blocking};

use super::{archive::FIELDS_COMMENT, plan::moved_fields};
use crate::{
    Chunk, Dataset, Error, Fields, OpenOptions, Progress, Report, Result,
    connection::Connection,
    external::{Address, OnOutage, Source},
    local_files::{below, resolve},
    manifest::Manifest,
};

const BLOCK_BYTES: u64 = 512;
const BUFFER_BYTES: usize = 2 << 20;
const OTHER_FORMATS: [&str; 6] = ["gz", "tgz", "zst", "xz", "bz2", "zip"];

/// How to write a tar.
#[derive(Clone, Debug, Default, Setters)]
pub struct ExportOptions {
    /// Keeps `progress` up to date.
    progress: Progress,
}

/// The file to write, and unless it is a device or pipe, its temporary and final names.
fn open_draft(target: &Path) -> io::Result<(File, Option<(TempPath, PathBuf)>)> {
    if target.metadata().is_ok_and(|there| !there.is_file()) {
        return Ok((File::options().write(true).open(target)?, None));
    }
    let path = target.canonicalize().or_else(|_| std::path::absolute(target))?;
    let mut builder = tempfile::Builder::new();
    builder.prefix(".phdfs-").permissions(Permissions::from_mode(0o666));
    let (file, draft) = builder.tempfile_in(path.parent().unwrap_or(&path))?.into_parts();
    Ok((file, Some((draft, path))))
}

async fn write_tar<W: Write + Send + 'static>(
    dataset: Dataset,
    top: InnerPath,
    mut output: W,
    name: &Path,
    ExportOptions { progress }: ExportOptions,
) -> Result<(Report, W)> {
    let (own, fields) = (dataset.clone(), dataset.remembered_fields()?);
    let files = spawn_blocking(move || order(own.manifest(), fields.as_ref())).await?;
    let manifest = dataset.manifest();
    let bytes = files.iter().map(|&file| manifest.size(file)).sum();
    let report = Report { files: files.len() as u64, bytes, ..Report::default() };
    progress.found(report.files, report.bytes);

    let failed = |cause| Error::local(name, cause);
    let mut chunks = dataset.stream_files(files);
    let mut dirs = manifest.dirs().rev().filter(|(path, _)| *path != top.as_str());
    let mut tar = Builder::new(Vec::new());
    let fields = moved_fields(&dataset.version_record().schema.fields, &top, &InnerPath::default());
    if !fields.is_empty() && manifest.dirs().next().is_some() {
        append_fields(&mut tar, &fields).map_err(failed)?;
    }
    loop {
        let mut is_end = false;
        if let Some(Chunk { file, data, bytes_after }) = chunks.next().await.transpose()? {
            let record = manifest.file(file);
            if data.len() as u64 + bytes_after == record.size {
                let path = below(&top, manifest.path(file));
                append_header(&mut tar, path, Some(record.size), record.attributes)
                    .map_err(failed)?;
            }
            let buffer = tar.get_mut();
            buffer.extend_from_slice(&data);
            if bytes_after == 0 {
                let padding = record.size.next_multiple_of(BLOCK_BYTES) - record.size;
                buffer.resize(buffer.len() + padding as usize, 0);
            }
            progress.done(u64::from(bytes_after == 0), data.len() as u64);
        } else if let Some((path, attributes)) = dirs.next() {
            let path = format!("{}/", below(&top, path));
            append_header(&mut tar, &path, None, attributes).map_err(failed)?;
        } else {
            tar.finish().map_err(failed)?;
            is_end = true;
        }
        if is_end || tar.get_ref().len() >= BUFFER_BYTES {
            let mut buffer = std::mem::take(tar.get_mut());
            let write = move || {
                output.write_all(&buffer).and_then(|()| output.flush())?;
                buffer.clear();
                Ok((output, buffer))
            };
            let written = spawn_blocking(write).await?.map_err(failed)?;
            (output, *tar.get_mut()) = written;
        }
        if is_end {
            return Ok((report, output));
        }
    }
}

/// Notes the fields as a comment in a global PAX header, where `git archive` notes its commit.
fn append_fields(tar: &mut Builder<Vec<u8>>, fields: &[FieldRecord]) -> io::Result<()> {
    let rest = format!(" comment={FIELDS_COMMENT}{}\n", serde_json::to_string(fields)?);
    // A record starts with its length, which counts its own digits.
    let digits = |len: usize| len.to_string().len();
    let record = format!("{}{rest}", rest.len() + digits(rest.len() + digits(rest.len())));
    let mut header = Header::new_ustar();
    header.set_entry_type(EntryType::XGlobalHeader);
    header.set_size(record.len() as u64);
    header.set_mode(0o644);
    tar.append_data(&mut header, "pax_global_header", record.as_bytes())
}

/// A directory has no `size`. A file's contents are left to the caller.
fn append_header(
    tar: &mut Builder<Vec<u8>>,
    path: &str,
    size: Option<u64>,
    attributes: Attributes,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_entry_type(size.map_or(EntryType::Directory, |_| EntryType::Regular));
    header.set_size(size.unwrap_or(0));
    header.set_mode(attributes.mode);
    header.set_uid(0);
    header.set_gid(0);
    match attributes.mtime.0.div_euclid(1_000_000_000) {
        seconds @ 0.. => header.set_mtime(seconds as u64),
        before => header.as_old_mut().mtime.copy_from_slice(&i128::from(before).to_be_bytes()[4..]),
    }
    tar.append_data(&mut header, path, io::empty())
}

/// What WebDataset takes for a sample's key: the path up to the first dot in its last name.
fn webdataset_key(path: &str) -> &str {
    let name = split_name(path).1;
    &path[..path.len() - name.len() + name.find('.').unwrap_or(name.len())]
}

/// Orders files by WebDataset's key, except that all of a sample's go where its first field does.
fn order(manifest: &Manifest, fields: Option<&Fields>) -> Vec<usize> {
    let mut leaders: Vec<_> = (0..manifest.len()).map(|file| (true, file, 0)).collect();
    // If the files do not fit the fields, they are still exported, as if there were no fields.
    let samples = fields.and_then(|f| f.samples(manifest.len(), |file| manifest.path(file)).ok());
    for (_, members) in samples.iter().flat_map(|samples| samples.iter()) {
        for (place, member) in members.iter().enumerate() {
            leaders[member.file as usize] = (false, members[0].file as usize, place);
        }
    }
    let mut files: Vec<_> = (0..manifest.len()).collect();
    files.sort_by_cached_key(|&file| {
        (webdataset_key(manifest.path(leaders[file].1)), leaders[file])
    });
    files
}

/// Writes a stored directory as a tar file, which appears once it is whole.
pub(crate) async fn export(
    connection: &Connection,
    source: &str,
    target: impl AsRef<Path>,
    options: ExportOptions,
) -> Result<Report> {
    let target = target.as_ref();
    if OTHER_FORMATS.iter().any(|&format| target.extension().is_some_and(|own| own == format)) {
        let why = "an export is a plain tar; name it .tar, or pipe it through a compressor";
        return Err(Error::invalid(format!("name {target:?}"), why));
    }
    if let Some(bucket) = Address::of_bucket(target)? {
        let (dataset, top) = open_for_export(connection, source).await?;
        return export_to_bucket(dataset, top, bucket, options).await;
    }
    let target = resolve(target)?;
    let (dataset, top) = open_for_export(connection, source).await?;
    let failed = |cause| Error::local(&target, cause);
    let path = target.clone();
    let (file, draft) = spawn_blocking(move || open_draft(&path)).await?.map_err(failed)?;
    let (report, file) = write_tar(dataset, top, file, &target, options).await?;
    if let Some((draft, path)) = draft {
        let publish = move || durable::publish(&file, &draft, &path);
        spawn_blocking(publish).await?.map_err(failed)?;
    }
    Ok(report)
}

/// Hands what is written to another task.
struct Pipe(mpsc::Sender<Result<Bytes>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

async fn export_to_bucket(
    dataset: Dataset,
    top: InnerPath,
    object: Address,
    options: ExportOptions,
) -> Result<Report> {
    if object.path.is_empty() {
        return Err(Error::invalid(
            format!("target {object}"),
            "name the tar, as in s3://bucket/data.tar",
        ));
    }
    let (name, manifest) = (PathBuf::from(object.to_string()), dataset.manifest());
    let about = (0..manifest.len()).map(|file| manifest.size(file) + 4 * BLOCK_BYTES).sum();
    let (bucket, (sender, mut receiver)) =
        (Source::connect(object, OnOutage::Wait).await?, mpsc::channel(2));
    let write = async {
        let written = write_tar(dataset, top, Pipe(sender.clone()), &name, options).await;
        if let Err(error) = &written {
            // So that no object is made of the part that was written.
            let _ = sender.send(Err(error.clone())).await;
        }
        drop(sender);
        written.map(|(report, _)| report)
    };
    let parts = stream::poll_fn(move |context| receiver.poll_recv(context)).boxed();
    let (report, stored) = tokio::join!(write, bucket.write("", about, parts));
    stored.and(report)
}

/// Writes a stored directory as a tar to `output`.
pub(crate) async fn export_to(
    connection: &Connection,
    source: &str,
    output: impl Write + Send + 'static,
    options: ExportOptions,
) -> Result<Report> {
    let (dataset, top) = open_for_export(connection, source).await?;
    Ok(write_tar(dataset, top, output, Path::new("the tar's output"), options).await?.0)
}

/// The files, and the directory that their names in the tar start from.
async fn open_for_export(connection: &Connection, source: &str) -> Result<(Dataset, InnerPath)> {
    let options = OpenOptions::default().without_fields().brief(true);
    let dataset = Dataset::open(connection, source, options).await?;
    let StorePath { inner, .. } = source.parse()?;
    match dataset.manifest().find(inner.as_str()) {
        Some(_) => Ok((dataset, split_name(inner.as_str()).0.to_owned().try_into()?)),
        None => Ok((dataset, inner)),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use phdfs_common::clock::Timestamp;

    use super::*;

    #[test]
    fn gnu_tar_reads_the_size_of_a_file_over_8_gib() {
        let mut tar = Builder::new(Vec::new());
        let attributes = Attributes { mtime: Timestamp(0), mode: 0o644 };
        append_header(&mut tar, "huge", Some(9 << 30), attributes).unwrap();
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(tar.get_ref()).unwrap();
        file.as_file().set_len((9 << 30) + 3 * BLOCK_BYTES).unwrap();
        let listed = Command::new("tar").arg("-tvf").arg(file.path()).output().unwrap();
        assert!(listed.status.success());
        assert!(String::from_utf8(listed.stdout).unwrap().contains(" 9663676416 "));
    }
}
