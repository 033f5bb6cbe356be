//! Storing what lies at an `s3://`, `hdfs://` or `file://` URL.

use std::{path::Path, sync::Arc};

use bytes::Bytes;
use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::{self, BoxFuture},
    stream,
};
use phdfs_common::{
    path::{InnerPath, split_name},
    wire::{Refusal, slots::SourceFault},
};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::{
    PutOptions,
    plan::{Plan, plan, resolve_target, upload},
    put,
};
use crate::{
    Error, ErrorKind, Filter, Report, Result,
    connection::Connection,
    external::{Address, Contents, Object, OnOutage, Scheme, Source},
    write::{FileList, Header, PART_BYTES, Parts, Whole},
};

const SMALL_OBJECTS_AT_ONCE: usize = 32;
const PARTS_AT_ONCE: usize = 8;

/// The objects that a listing has found, by the paths that they will have.
pub(super) struct Objects {
    source: Arc<Source>,
    files: Vec<(InnerPath, Object)>,
    /// Limits the small objects in flight over all batches. Waiters are served in order.
    permits: Semaphore,
}

impl Objects {
    pub fn new(source: Arc<Source>, files: Vec<(InnerPath, Object)>) -> Arc<Self> {
        Arc::new(Self { source, files, permits: Semaphore::new(SMALL_OBJECTS_AT_ONCE) })
    }

    fn header(&self, file: usize) -> Header {
        Header::new(self.files[file].0.clone(), self.files[file].1.attributes)
    }

    async fn read(&self, file: usize, start: u64) -> Result<Bytes> {
        let object = &self.files[file].1;
        Ok(self.source.read(object, start..object.size.min(start + PART_BYTES)).await?)
    }
}

/// Runs `work` in a task of its own, so that it goes on while the writer is waited for.
async fn in_background<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    Ok(AbortOnDropHandle::new(tokio::spawn(work)).await?)
}

impl FileList for Objects {
    fn size(&self, file: usize) -> u64 {
        self.files[file].1.size
    }

    fn is_fatal(&self, error: &Error) -> bool {
        use SourceFault::{Changed, Denied};
        error.kind() != ErrorKind::Io
            && !matches!(error.refusal(), Some(Refusal::Source { fault: Changed | Denied, .. }))
    }

    fn load(self: Arc<Self>, files: Vec<usize>) -> BoxFuture<'static, Result<Vec<Result<Whole>>>> {
        let load = move |file: usize| {
            let objects = self.clone();
            async move {
                let _permit = objects.permits.acquire().await;
                match objects.read(file, 0).await {
                    // Stop at the first failure of the whole source: each one may take minutes.
                    Err(error) if objects.is_fatal(&error) => Err(error),
                    read => Ok(read.map(|contents| Whole::new(objects.header(file), contents))),
                }
            }
        };
        let loads = stream::iter(files).map(load).buffered(SMALL_OBJECTS_AT_ONCE);
        in_background(loads.try_collect()).map(Result::flatten).boxed()
    }

    fn open(self: Arc<Self>, file: usize) -> BoxFuture<'static, Result<Parts<'static>>> {
        let (header, size) = (self.header(file), self.size(file));
        let read = move |start: u64| {
            let objects = self.clone();
            in_background(async move { objects.read(file, start).await }).map(Result::flatten)
        };
        let starts = stream::iter((0..size).step_by(PART_BYTES as usize));
        let parts = starts.map(read).buffered(PARTS_AT_ONCE).boxed();
        future::ok(Parts { header, size, parts }).boxed()
    }
}

/// Drops what `filter` does not accept, and gives the number of files among that.
pub(super) fn apply(filter: &Filter, contents: &mut Contents, name: &str) -> u64 {
    let found = contents.objects.len();
    let is_in_excluded =
        |path: &str| path.match_indices('/').any(|(at, _)| filter.excludes_dir(&path[..at]));
    contents.objects.retain(|object| match object.path.as_str() {
        "" => filter.accepts(name),
        path => filter.accepts(path) && !is_in_excluded(path),
    });
    contents.dirs.retain(|dir, _| filter.accepts_dir(dir) && !is_in_excluded(dir));
    (found - contents.objects.len()) as u64
}

/// Stores what lies at a URL.
pub(crate) async fn put_url(
    connection: &Connection,
    url: &str,
    target: &str,
    options: PutOptions,
) -> Result<Report> {
    let address: Address = url.parse()?;
    if address.scheme == Scheme::File {
        return put(connection, format!("/{}", address.path), target, options).await;
    }
    let source = Source::connect(address.clone(), OnOutage::Wait).await?;
    let mut contents = source.list().await?;
    let is_dir = !contents.is_single();
    let target = resolve_target(connection, Path::new(&address.path), is_dir, target).await?;
    let excluded = apply(&options.filter, &mut contents, split_name(&address.path).1);
    let unusable = |why| Error::invalid(format!("key in {address}"), why);
    let mut failures: Vec<_> = contents.left_out.into_iter().map(unusable).collect();
    let mut files = Vec::with_capacity(contents.objects.len());
    for object in contents.objects {
        match target.inner.join(object.path.as_str()) {
            Ok(path) => files.push((path, object)),
            Err(cause) => failures.push(cause.into()),
        }
    }
    options.progress.found(files.len() as u64, files.iter().map(|(_, object)| object.size).sum());
    let upload =
        upload(connection, "put", vec![address.to_string().into()], &options, &target, is_dir)
            .await?;
    let store = async {
        let Plan { mut ingest, files, placed } =
            plan(&upload.connection, files, is_dir, &target, options).await?;
        (ingest.report.excluded, ingest.report.failures) = (excluded, failures);
        for (dir, attributes) in contents.dirs {
            if let Some(attributes) = attributes {
                ingest.add_dir(target.inner.join(&dir)?, attributes).await?;
            }
        }
        ingest.store(Objects::new(source.into(), files), placed).await?;
        ingest.finish().await
    };
    upload.run(Box::pin(store)).await
}
