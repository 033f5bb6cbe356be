//! The directory of manifests that a user's processes share.
//!
//! A manifest is named for everything that decides its contents, so it is never out of date. One
//! that is damaged or of another format is fetched again, so none needs an fsync.

use std::{
    fs::{self, File},
    io,
    path::Path,
    time::SystemTime,
};

use phdfs_common::{
    path::StorePath,
    wire::{Node, Refusal, Rows, Version, namenode::Scope},
};
use tokio::task::spawn_blocking;

use super::{Manifest, build::Builder};
use crate::{Client, Error, Result, namespace::Pages, order::derive};

/// Beyond these, the manifests that were opened longest ago are removed.
const MAX_CACHED_BYTES: u64 = 4 << 30;
const MAX_CACHED_FILES: usize = 256;
const EXTENSION: &str = "manifest";

/// The manifest of `path`, a directory or file, in a pinned `version`. Without `keep`, one that
/// has to be fetched is not left in the cache.
pub(crate) async fn load(
    client: &Client,
    path: &StorePath,
    version: &Version,
    keep: bool,
) -> Result<Manifest> {
    let dir = client.0.config.manifest_dir.clone();
    let root = path.inner.as_str().bytes().fold(0, |key, byte| derive(key, byte.into()));
    let Version { dataset, number, stamp, .. } = *version;
    let cached = dir.join(format!("{dataset}-{number}-{stamp:016x}-{root:016x}.{EXTENSION}"));
    let found = cached.clone();
    if let Ok(manifest) = spawn_blocking(move || reopen(&found)).await? {
        return Ok(manifest);
    }

    let scope = Scope::Pinned { dataset, version: number };
    let node = client.0.namenodes.find(&scope, &path.inner).await?;
    let node = node.ok_or_else(|| Refusal::NotFound(path.to_string()))?;
    let mut pages =
        matches!(node, Node::Dir(_)).then(|| Pages::new(scope, path.inner.clone(), true));
    let root = path.inner.as_str().to_owned();
    let prefix = if root.is_empty() { String::new() } else { format!("{root}/") };

    // One page is decoded and written while the next is fetched.
    let (sender, mut receiver) = tokio::sync::mpsc::channel::<Option<Rows>>(1);
    let scratch = dir.clone();
    let writing = spawn_blocking(move || {
        fs::create_dir_all(&scratch)?;
        let mut builder = Builder::new(&scratch)?;
        builder.extend("", &[(root, node)])?;
        while let Some(rows) = receiver.blocking_recv().ok_or(io::ErrorKind::Interrupted)? {
            builder.extend(&prefix, &rows.decode().map_err(io::Error::other)?)?;
        }
        let mut draft = tempfile::NamedTempFile::with_suffix_in(format!(".{EXTENSION}"), &scratch)?;
        builder.finish(draft.as_file_mut())?;
        let manifest = Manifest::open(draft.as_file())?;
        if keep {
            draft.persist(&cached)?;
            evict(&scratch)?;
        }
        Ok(manifest)
    });
    loop {
        let rows = match &mut pages {
            Some(pages) => pages.next_packed(client).await?,
            None => None,
        };
        let is_end = rows.is_none();
        if sender.send(rows).await.is_err() || is_end {
            break;
        }
    }
    writing.await?.map_err(|cause: io::Error| {
        let hint =
            format!("cannot keep a manifest there ({cause}); set `manifest_dir` in the config");
        Error::local(dir, io::Error::new(cause.kind(), hint))
    })
}

fn reopen(path: &Path) -> io::Result<Manifest> {
    let file = File::open(path)?;
    // Only marks it as used, which a cache that is not ours to write can do without.
    let _ = file.set_modified(SystemTime::now());
    Manifest::open(&file)
}

fn evict(dir: &Path) -> io::Result<()> {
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
