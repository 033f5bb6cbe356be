//! The directory of manifests that a user's processes share.
//!
//! A manifest is named for everything that decides its contents, so it is never out of date. One
//! that is damaged or of another format is fetched again, so none needs an fsync. The indexes of
//! files of rows are kept here in the same way.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use phdfs_common::{
    path::{InnerPath, StorePath},
    stored::{Node, Version},
    wire::{Refusal, namenode::Scope},
};
use tokio::task::spawn_blocking;

use crate::{
    Error, Result,
    cluster::Pages,
    connection::Connection,
    manifest::{Builder, Manifest},
    order::derive,
};

/// Beyond these, the manifests that were opened longest ago are removed.
const MAX_CACHED_BYTES: u64 = 4 << 30;
const MAX_CACHED_FILES: usize = 256;
pub(super) const EXTENSION: &str = "manifest";

/// The manifest of `path`, a directory or file, and of those of the directories `beside` it that
/// exist, in a pinned `version`. It comes with its place in the cache. Without `keep`, one that has
/// to be fetched is not left there.
pub(crate) async fn load(
    connection: &Connection,
    path: &StorePath,
    beside: Vec<String>,
    version: &Version,
    keep: bool,
) -> Result<(Manifest, PathBuf)> {
    let dir = connection.config.manifest_dir.clone();
    // A directory that no valid path can name holds nothing.
    let mut tops = vec![path.inner.clone()];
    tops.extend(beside.into_iter().filter_map(|dir| InnerPath::try_from(dir).ok()));
    let names = tops.iter().map(InnerPath::as_str).collect::<Vec<_>>().join("\0");
    let root = names.bytes().fold(0, |key, byte| derive(key, byte.into()));
    let Version { dataset, number, stamp, .. } = *version;
    let place = dir.join(format!("{dataset}-{number}-{stamp:016x}-{root:016x}.{EXTENSION}"));
    let (found, cached) = (place.clone(), place.clone());
    if let Ok(manifest) = spawn_blocking(move || Manifest::open(&reopen(&found)?)).await? {
        return Ok((manifest, place));
    }

    let scope = Scope::Pinned { dataset, version: number };
    let nodes = connection.namenodes.lookup(&scope, &tops).await?;
    if nodes[0].is_none() {
        return Err(Refusal::NotFound(path.to_string()).into());
    }
    let tops = outermost(tops.into_iter().zip(nodes).filter_map(|(top, node)| Some((top, node?))));

    let failed = |cause| cannot_keep(&dir, cause);
    // Each step hands the builder on, so one page is decoded and written while the next is fetched.
    let scratch = dir.clone();
    let mut writing =
        spawn_blocking(move || fs::create_dir_all(&scratch).and_then(|()| Builder::new(&scratch)));
    for (top, node) in tops {
        let is_dir = matches!(node, Node::Dir(_));
        let (mut builder, row) = (writing.await?.map_err(failed)?, (top.as_str().to_owned(), node));
        writing = spawn_blocking(move || builder.extend("", [row]).map(|()| builder));
        let mut pages = Pages::new(scope.clone(), top.clone(), true);
        while is_dir && let Some(page) = pages.next_packed(&connection.namenodes).await? {
            let (mut builder, prefix) = (writing.await?.map_err(failed)?, prefix_of(&top));
            writing = spawn_blocking(move || {
                builder.extend(&prefix, page.decode().map_err(io::Error::other)?)?;
                Ok(builder)
            });
        }
    }
    let (builder, scratch) = (writing.await?.map_err(failed)?, dir.clone());
    let finishing = spawn_blocking(move || {
        let mut draft = tempfile::NamedTempFile::with_suffix_in(format!(".{EXTENSION}"), &scratch)?;
        let manifest = builder.finish(draft.as_file_mut())?;
        if keep {
            draft.persist(&cached)?;
            evict(&scratch)?;
        }
        Ok(manifest)
    });
    Ok((finishing.await?.map_err(failed)?, place))
}

pub(super) fn cannot_keep(dir: &Path, cause: io::Error) -> Error {
    let hint = format!("cannot keep a manifest there ({cause}); set `manifest_dir` in the config");
    Error::local(dir, io::Error::new(cause.kind(), hint))
}

/// What the paths below `dir` start with.
fn prefix_of(dir: &InnerPath) -> String {
    if dir.is_root() { String::new() } else { format!("{}/", dir.as_str()) }
}

/// Those of `tops` that lie in no other, in the bytewise order of their files.
fn outermost(tops: impl Iterator<Item = (InnerPath, Node)>) -> Vec<(InnerPath, Node)> {
    let mut tops: Vec<_> = tops.collect();
    tops.sort_by_cached_key(|(top, node)| match node {
        Node::Dir(_) => prefix_of(top),
        Node::File(_) => top.as_str().to_owned(),
    });
    tops.dedup_by(|later, earlier| later.0.starts_with(&earlier.0));
    tops
}

/// Puts a manifest that is in use back at its `place` in the cache, if it is no longer there. It
/// evicts nothing, so a job may have more in use than the cache would keep.
pub(crate) fn restore(manifest: &Manifest, place: &Path) -> io::Result<()> {
    let Some(dir) = place.parent().filter(|_| !place.exists()) else { return Ok(()) };
    fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let mut draft = tempfile::NamedTempFile::with_suffix_in(format!(".{EXTENSION}"), dir)?;
    draft.write_all(manifest.bytes())?;
    draft.persist(place)?;
    Ok(())
}

pub(super) fn reopen(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    // Only marks it as used, which a cache that is not ours to write can do without.
    let _ = file.set_modified(SystemTime::now());
    Ok(file)
}

pub(super) fn evict(dir: &Path) -> io::Result<()> {
    // Another process may be removing the same files.
    let mut cached: Vec<_> = (fs::read_dir(dir)?.flatten())
        .filter(|entry| entry.path().extension().is_some_and(|extension| extension == EXTENSION))
        .filter_map(|entry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        })
        .collect();
    cached.sort_unstable();
    let mut bytes = 0;
    for (newer, (_, len, path)) in cached.iter().rev().enumerate() {
        bytes += len;
        if newer > 0 && (bytes > MAX_CACHED_BYTES || newer >= MAX_CACHED_FILES) {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}
