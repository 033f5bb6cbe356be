//! Reading the files that a walk of a local folder has found.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use phdfs_common::path::InnerPath;
use tokio::task::spawn_blocking;

use super::read_ahead::{FileList, PART_BYTES, Parts, Whole};
use crate::{
    Error, Result,
    local_files::{LocalFile, Scan},
};

/// Runs blocking `work` on the local file at `path`.
pub(super) async fn on_file<T: Send + 'static>(
    path: PathBuf,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(move || work(&path).map_err(|cause| Error::local(path, cause))).await?
}

fn read_whole(path: &Path) -> io::Result<Whole> {
    let mut file = LocalFile::open(path)?;
    let contents = file.read(PART_BYTES as usize)?;
    if !file.is_finished() {
        return Err(io::Error::other("it grew while the tree was being read"));
    }
    Ok(Whole::new(file.attributes(), contents.into()))
}

impl FileList for Scan {
    fn describe(&self, file: usize) -> (&InnerPath, u64) {
        (&self.files[file].0, self.files[file].1)
    }

    fn load(self: Arc<Self>, files: Vec<usize>) -> BoxFuture<'static, Result<Vec<Result<Whole>>>> {
        let load = move |file: usize| {
            let path = self.local_path(&self.files[file].0);
            read_whole(&path).map_err(|cause| Error::local(path, cause))
        };
        async { Ok(spawn_blocking(|| files.into_iter().map(load).collect()).await?) }.boxed()
    }

    fn open(self: Arc<Self>, file: usize) -> BoxFuture<'static, Result<Parts>> {
        let path = self.local_path(&self.files[file].0);
        Box::pin(async move {
            let file = on_file(path.clone(), LocalFile::open).await?;
            let (size, attributes) = (file.size(), file.attributes());
            let parts = stream::try_unfold(file, move |mut file| {
                on_file(path.clone(), |_| match file.is_finished() {
                    true => Ok(None),
                    false => Ok(Some((file.read(PART_BYTES as usize)?.into(), file))),
                })
            });
            Ok(Parts { size, attributes, parts: parts.boxed() })
        })
    }
}
