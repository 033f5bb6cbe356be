//! Reading the files that a walk of a local folder has found.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use phdfs_common::path::InnerPath;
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

fn read_whole(path: &Path, inner: &InnerPath) -> io::Result<Whole> {
    let mut file = LocalFile::open(path)?;
    let contents = file.read(PART_BYTES as usize)?;
    if !file.is_finished() {
        return Err(io::Error::other("it grew while the tree was being read"));
    }
    Ok(Whole::new(Header::new(inner.clone(), file.attributes()), contents.into()))
}

impl FileList for Scan {
    fn size(&self, file: usize) -> u64 {
        self.files[file].1
    }

    fn load(self: Arc<Self>, files: Vec<usize>) -> BoxFuture<'static, Result<Vec<Result<Whole>>>> {
        let load = move |file: usize| {
            let path = self.local_path(&self.files[file].0);
            read_whole(&path, &self.files[file].0).map_err(|cause| Error::local(path, cause))
        };
        async { Ok(spawn_blocking(|| files.into_iter().map(load).collect()).await?) }.boxed()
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
