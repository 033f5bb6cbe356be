//! Making a local folder, or a prefix in S3, like a stored tree.

use std::{
    collections::HashSet,
    fs, io,
    path::{Path, PathBuf},
};

use futures::{StreamExt, stream};
use phdfs_common::{
    path::{InnerPath, StorePath, split_name},
    stored::Node,
};
use tokio::task::spawn_blocking;

use super::{
    SyncOptions,
    compare::{Differences, Reading},
    side::{Item, Place, Side, Stored, in_present},
    sync::forecast,
};
use crate::{
    Error, ErrorKind, Filter, GetOptions, Report, Result,
    connection::Connection,
    external::Address,
    local_files::{below, join_below},
    transfer::get::{differs, get_version, restore},
};

const OBJECTS_AT_ONCE: usize = 16;

/// Deletes a local file or link, or a directory if nothing that was left out is in it.
fn delete(path: &Path, is_dir: bool) -> io::Result<()> {
    match if is_dir { fs::remove_dir(path) } else { fs::remove_file(path) } {
        Err(cause) if cause.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
        outcome => outcome,
    }
}

/// Deletes what is extra and any link through which `chosen` paths would be written, and sets the
/// attributes of files that need nothing else.
fn tidy(
    found: &Differences,
    chosen: &HashSet<String>,
    root: &Path,
    top: &InnerPath,
) -> Result<Report> {
    let mut report = Report::default();
    for item in found.extra.iter().rev() {
        let path = join_below(root, top, item.path());
        match delete(&path, item.is_dir()) {
            Ok(()) => report.deleted += u64::from(!item.is_dir()),
            Err(cause) => report.failures.push(Error::local(path, cause)),
        }
    }
    let mut inner: Vec<_> = chosen.iter().filter(|path| *path != top.as_str()).collect();
    inner.sort_unstable();
    for link in
        inner.into_iter().map(|path| join_below(root, top, path)).filter(|path| path.is_symlink())
    {
        fs::remove_file(&link).map_err(|cause| Error::local(link, cause))?;
    }
    let retouch = |file: &Item| restore(&join_below(root, top, &file.key), file.attributes).err();
    report.failures.extend(found.retouched.iter().filter_map(retouch));
    Ok(report)
}

pub(super) async fn sync_to_folder(
    connection: &Connection,
    source: &StorePath,
    mut root: PathBuf,
    options: SyncOptions,
) -> Result<Report> {
    let (tree, top) = (options.pin(connection, source).await?, source.inner.clone());
    let node = tree.node(connection, source).await?;
    let (is_file, own) = (matches!(node, Node::File(_)), root.clone());
    let is_dir_here =
        spawn_blocking(move || own.metadata().ok().map(|found| found.is_dir())).await?;
    if is_file && (is_dir_here == Some(true) || root.as_os_str().as_encoded_bytes().ends_with(b"/"))
    {
        root.push(split_name(top.as_str()).1);
    } else if !is_file && is_dir_here == Some(false) {
        return Err(Error::local(root, io::ErrorKind::NotADirectory.into()));
    }
    let there = Side::folder(root.clone(), top.clone(), options.put.filter.clone(), true).await?;
    let stored = Side::stored(&tree.scope, &top, Some(node), &top);
    let mut found = options.compare(connection, &source.to_string(), stored, there, &top).await?;
    if options.is_dry_run {
        return Ok(forecast(found, &top));
    }
    // A folder that exists keeps its own mtime and mode, as with `get`.
    found.changed.retain(|item| !item.is_dir() || item.path() != top.as_str());
    let mut chosen = HashSet::new();
    for item in found.added.iter().chain(&found.changed).chain(&found.extra) {
        let mut path = item.path();
        while chosen.insert(path.to_owned()) && path.len() > top.as_str().len() {
            path = split_name(path).0;
        }
    }
    let (mut report, own) = (std::mem::take(&mut found.report), root.clone());
    let (tidied, chosen) =
        spawn_blocking(move || (tidy(&found, &chosen, &own, &top), chosen)).await?;
    report.merge(tidied?);
    if !chosen.is_empty() {
        let get = GetOptions {
            overwrite: true,
            progress: options.put.progress,
            chosen: Some(chosen.into()),
        };
        report.merge(
            get_version(connection, &in_present(source), Some(tree.version.number), root, get)
                .await?,
        );
    }
    Ok(report)
}

/// Does what `get` does, with objects for files. One that is there is read, to compare it.
pub(crate) async fn get_to_bucket(
    connection: &Connection,
    source: &str,
    mut address: Address,
    is_prefix: bool,
    options: GetOptions,
) -> Result<Report> {
    let path: StorePath = source.parse()?;
    let (tree, top) = (Stored::pin(connection, &path, None, false).await?, &path.inner);
    let node = tree.node(connection, &path).await?;
    if matches!(node, Node::File(_)) && (is_prefix || address.path.is_empty()) {
        address.path = address.path_of(split_name(top.as_str()).1);
    }
    let (bucket, contents) = Side::list_url(&address, true).await?;
    let mut there = Side::url((bucket.clone(), contents), top, &Filter::default())?;
    there.report.failures.clear();
    let (mut found, stored) =
        (Differences::default(), Side::stored(&tree.scope, top, Some(node), top));
    found.compare(connection, stored, there, &|item| !item.is_dir(), Reading::Always).await?;
    let (mut report, mut files) = (found.report, found.added);
    for file in found.changed {
        match options.overwrite {
            true => files.push(file),
            false => {
                report.failures.push(Error::local(address.url_of(below(top, &file.key)), differs()))
            }
        }
    }
    options.progress.found(files.len() as u64, files.iter().map(|file| file.size).sum());
    let (list, bucket, files) = (Place::Cluster.list(connection, files.iter())?, &bucket, &files);
    let send = |at: usize| {
        let (list, file) = (list.clone(), &files[at]);
        async move {
            let sent = async {
                bucket.write(below(top, &file.key), file.size, list.open(at).await?.parts).await
            };
            (file.size, sent.await)
        }
    };
    let mut sends =
        stream::iter(0..files.len()).map(send).buffer_unordered(OBJECTS_AT_ONCE).boxed();
    while let Some((size, sent)) = sends.next().await {
        options.progress.done(1, size);
        match sent {
            Ok(()) => report.count_file(size),
            Err(error) if error.kind() == ErrorKind::Corrupt => report.failures.push(error),
            Err(error) => return Err(error),
        }
    }
    Ok(report)
}
