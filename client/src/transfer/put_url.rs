//! Storing what lies at an `s3://`, `hdfs://` or `file://` URL.

use std::path::Path;

use bytes::Bytes;
use futures::{StreamExt, stream};
use phdfs_common::{
    content_hash::{ContentHash, ContentHasher},
    limits::MAX_PILE_DATA_BYTES,
    path::{InnerPath, split_name},
    wire::{Attributes, Refusal, slots::SourceFault},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    PutOptions,
    ingest::{Ingest, Loaded},
    plan::{Plan, landing, plan},
    put,
};
use crate::{
    Error, Filter, Report, Result,
    connection::Connection,
    external::{Address, Contents, Object, OnOutage, Scheme, Source},
    write::Hints,
};

/// A larger object is streamed, in parts of this size.
const PART_BYTES: u64 = MAX_PILE_DATA_BYTES as u64;
const SMALL_OBJECTS_AT_ONCE: usize = 32;
const PARTS_AT_ONCE: usize = 8;
const BATCH_BYTES: u64 = 8 << 20;
const BATCH_FILES: usize = 2048;

type SharedSource = std::sync::Arc<Source>;

/// Fetches in a task of its own, so that it goes on while the writer is waited for.
async fn fetch(source: &SharedSource, object: &Object, start: u64) -> Result<Bytes> {
    let (source, object) = (source.clone(), object.clone());
    let span = start..object.size.min(start + PART_BYTES);
    let task = tokio::spawn(async move { source.read(&object, span).await });
    Ok(AbortOnDropHandle::new(task).await??)
}

/// Whether the other objects are still worth trying.
fn concerns_one(error: &Error) -> bool {
    use SourceFault::{Changed, Denied};
    matches!(error.refusal(), Some(Refusal::Source { fault: Changed | Denied, .. }))
}

/// Drops what `filter` does not accept, and gives the number of files among that.
fn apply(filter: &Filter, contents: &mut Contents, name: &str) -> u64 {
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

async fn store_large(
    ingest: &mut Ingest,
    source: &SharedSource,
    path: InnerPath,
    object: &Object,
    hints: Hints,
) -> Result<()> {
    let parts = || {
        let starts = stream::iter((0..object.size).step_by(PART_BYTES as usize));
        starts.map(|start| fetch(source, object, start)).buffered(PARTS_AT_ONCE).boxed()
    };
    let hash = async {
        let (mut hasher, mut parts) = (ContentHasher::default(), parts());
        while let Some(part) = parts.next().await {
            hasher.update(&part?);
        }
        Ok(hasher.finish())
    };
    if !ingest.admit_large(&path, object.size, object.attributes, hash).await? {
        ingest.progress.done(1, object.size);
        return Ok(());
    }
    hints.apply(&mut ingest.writer);
    let file = ingest.writer.incoming(path, object.attributes);
    let (mut file, mut parts) = (ingest.writer.create_incoming(file), parts());
    while let Some(part) = parts.next().await.transpose()? {
        file.write(&part).await?;
        ingest.progress.done(0, part.len() as u64);
    }
    ingest.progress.done(1, 0);
    file.finish().await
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
    let source = SharedSource::new(Source::connect(address.clone(), OnOutage::Wait).await?);
    let mut contents = source.list().await?;
    let is_dir = !contents.is_single();
    let target = landing(connection, Path::new(&address.path), is_dir, target).await?;
    let excluded = apply(&options.filter, &mut contents, split_name(&address.path).1);
    let mut failures: Vec<_> = contents
        .left_out
        .iter()
        .map(|why| Error::invalid(format!("key in {address}"), why))
        .collect();
    let mut files = Vec::with_capacity(contents.objects.len());
    for object in contents.objects {
        match target.inner.join(object.path.as_str()) {
            Ok(path) => files.push((path, object)),
            Err(cause) => failures.push(cause.into()),
        }
    }
    options.progress.found(files.len() as u64, files.iter().map(|(_, object)| object.size).sum());
    let Plan { mut ingest, files, placed } =
        plan(connection, files, is_dir, &target, options).await?;
    (ingest.report.excluded, ingest.report.failures) = (excluded, failures);
    let dirs: Vec<(String, Attributes)> =
        contents.dirs.into_iter().filter_map(|(dir, found)| Some((dir, found?))).collect();
    for (dir, attributes) in dirs {
        ingest.writer.add_inner_dir(target.inner.join(&dir)?, attributes).await?;
    }

    let (source, files, placed) = (&source, &files, &placed);
    let load = |turn: usize| async move {
        let object = &files[placed[turn].file as usize].1;
        let small =
            if object.size <= PART_BYTES { Some(fetch(source, object, 0).await) } else { None };
        (turn, small)
    };
    let mut loads = stream::iter(0..placed.len()).map(load).buffered(SMALL_OBJECTS_AT_ONCE).boxed();
    let (mut batch, mut batch_bytes) = (Vec::new(), 0);
    while let Some((turn, small)) = loads.next().await {
        let (path, object) = &files[placed[turn].file as usize];
        let hints = Hints::new(&placed[turn..], |file| files[file].1.size);
        if small.is_none() || batch_bytes >= BATCH_BYTES || batch.len() >= BATCH_FILES {
            ingest.store(std::mem::take(&mut batch)).await?;
            batch_bytes = 0;
        }
        batch_bytes += object.size;
        let (path, attributes) = (path.clone(), object.attributes);
        let outcome = match small {
            Some(small) => small.map(|contents| {
                let hash = ContentHash::of(&contents);
                batch.push(Loaded { path, attributes, contents, hash, hints });
            }),
            None => store_large(&mut ingest, source, path, object, hints).await,
        };
        match outcome {
            Err(error) if concerns_one(&error) => ingest.fail(error),
            outcome => outcome?,
        }
    }
    ingest.store(batch).await?;
    ingest.finish().await
}
