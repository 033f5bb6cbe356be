//! Reading the files that a walk of a local folder has found.

use std::{
    fs::File,
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use phdfs_common::{
    content_hash::ContentHash,
    path::{InnerPath, split_name},
};
use tokio::task::spawn_blocking;

use crate::{
    Error, Result,
    layout::Placed,
    local_files::{LocalFile, Scan},
    write::{FileList, Header, Ingest, PART_BYTES, Parts, Whole},
};

/// Runs blocking `work` on the local file at `path`.
pub(super) async fn on_file<T: Send + 'static>(
    path: PathBuf,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(move || work(&path).map_err(|cause| Error::local(path, cause))).await?
}

/// Stores the directories of `scan`, and its files in the order of `placed`.
pub(super) async fn store_scan(
    ingest: &mut Ingest,
    mut scan: Scan,
    placed: Vec<Placed>,
) -> Result<()> {
    ingest.report.excluded += scan.excluded;
    ingest.report.failures.append(&mut scan.failures);
    for (path, attributes) in std::mem::take(&mut scan.dirs) {
        ingest.add_dir(path, attributes).await?;
    }
    ingest.store(Arc::new(scan), placed).await
}

/// Reads small files into one buffer. Memory for each file would be freed on another thread than
/// took it, which the allocator does slowly.
fn read_batch<'a>(scan: &'a Scan, files: &[usize]) -> Vec<Result<Whole>> {
    let listed_bytes: u64 = files.iter().map(|&file| scan.size(file)).sum();
    let mut buffer = Vec::with_capacity(listed_bytes as usize + 1);
    let mut folder = None::<(&str, Option<File>)>;
    let mut read = |inner: &'a InnerPath| {
        // Finding a file by its whole path would cost the kernel more than reading it.
        let (parent, name) = split_name(inner.as_str());
        folder.take_if(|(open, _)| *open != parent);
        let opened = match folder.get_or_insert_with(|| (parent, scan.open_parent(inner))) {
            (_, Some(folder)) => LocalFile::open_in(folder, name.as_ref()),
            _ => LocalFile::open(&scan.local_path(inner)),
        };
        let (mut file, start) = (opened?, buffer.len());
        if file.size() > PART_BYTES {
            return Err(io::Error::other("it grew while the tree was being read"));
        }
        file.read_rest(&mut buffer)?;
        // While the bytes are still in the core's cache.
        Ok((file.attributes(), start..buffer.len(), ContentHash::of(&buffer[start..])))
    };
    let paths = files.iter().map(|&file| &scan.files[file].0);
    let found = |inner| read(inner).map_err(|cause| Error::local(scan.local_path(inner), cause));
    let found: Vec<_> = paths.clone().map(found).collect();
    let buffer = Bytes::from(buffer);
    let whole = |(inner, found): (&InnerPath, Result<(_, Range<usize>, _)>)| {
        let (attributes, span, hash) = found?;
        let header = Header::new(inner.clone(), attributes);
        Ok(Whole { header, contents: buffer.slice(span), hash })
    };
    paths.zip(found).map(whole).collect()
}

impl FileList for Scan {
    fn size(&self, file: usize) -> u64 {
        self.files[file].1
    }

    fn load(self: Arc<Self>, files: Vec<usize>) -> BoxFuture<'static, Result<Vec<Result<Whole>>>> {
        async { Ok(spawn_blocking(move || read_batch(&self, &files)).await?) }.boxed()
    }

    fn open(self: Arc<Self>, file: usize) -> BoxFuture<'static, Result<Parts<'static>>> {
        let (path, inner) = (self.local_path(&self.files[file].0), self.files[file].0.clone());
        Box::pin(async move {
            let file = on_file(path.clone(), LocalFile::open).await?;
            let (size, header) = (file.size(), Header::new(inner, file.attributes()));
            let parts = stream::try_unfold(file, move |mut file| {
                on_file(path.clone(), |_| match file.is_finished() {
                    true => Ok(None),
                    false => Ok(Some((file.read(PART_BYTES as usize)?.into(), file))),
                })
            });
            Ok(Parts { header, size, parts: parts.boxed() })
        })
    }
}
