//! Describing and listing paths.

use std::{sync::Arc, time::SystemTime};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures::{StreamExt, stream};
use phdfs_client::{Client, Entry, ErrorKind, Listing};
use serde_json::{Value, json};

use super::{
    blocks::BLOCK_BYTES,
    call::Call,
    exception::{Exception, Result},
};
use crate::shared::{
    path::{join, split},
    users::User,
};

/// As in HDFS. With the one entry more that shows whether others follow, it is one namenode call.
const BATCH_ENTRIES: usize = 1000;
/// The group of everything, and the owner of what has none.
const NOBODY: &str = "phdfs";

/// What is at `path`, if anything.
pub(super) async fn find(client: &Client, path: &str) -> Result<Option<Entry>> {
    match client.stat(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

async fn status(user: &User, call: &Call, entry: &Entry) -> Result<Value> {
    let since_1970 = entry.mtime.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let mtime_ms = since_1970.as_millis() as u64;
    let dataset = match entry.path.as_str() {
        "/" => None,
        path => Some(user.dataset_of(path).await?),
    };
    let owner = dataset.as_ref().and_then(|dataset| dataset.access.owner.as_deref());
    let replication = dataset.as_ref().filter(|_| !entry.is_dir).map(|dataset| dataset.replication);
    Ok(json!({
        "pathSuffix": if entry.path == call.path { "" } else { split(&entry.path).1 },
        "type": if entry.is_dir { "DIRECTORY" } else { "FILE" },
        "length": entry.size,
        "owner": owner.unwrap_or(NOBODY),
        "group": NOBODY,
        "permission": format!("{:o}", entry.mode),
        "accessTime": if entry.is_dir { 0 } else { mtime_ms },
        "modificationTime": mtime_ms,
        "blockSize": if entry.is_dir { 0 } else { BLOCK_BYTES },
        "replication": replication.unwrap_or(0),
    }))
}

pub(super) async fn file_status(user: &User, call: &Call) -> Result<Value> {
    Ok(json!({ "FileStatus": status(user, call, &user.client.stat(&call.path).await?).await? }))
}

async fn next_batch(user: &User, call: &Call, listing: &mut Listing) -> Result<Vec<Value>> {
    let mut batch = Vec::new();
    while batch.len() < BATCH_ENTRIES
        && let Some(entry) = listing.next().await
    {
        match status(user, call, &entry?).await {
            // The dataset has been removed since it was listed.
            Err(Exception::FileNotFound(_)) if call.path == "/" => {}
            status => batch.push(status?),
        }
    }
    Ok(batch)
}

/// Sends a directory of any size a batch at a time. A failure after the first breaks the
/// connection, and the JSON is then unfinished.
pub(super) async fn list(user: Arc<User>, call: Call) -> Result<Response> {
    let text = |batch: &[Value]| batch.iter().map(Value::to_string).collect::<Vec<_>>().join(",");
    let mut listing = user.client.list(&call.path).await?;
    let first = text(&next_batch(&user, &call, &mut listing).await?);
    let rest =
        stream::try_unfold((user, call, listing), move |(user, call, mut listing)| async move {
            let batch = next_batch(&user, &call, &mut listing).await?;
            let part = (!batch.is_empty()).then(|| format!(",{}", text(&batch)));
            Ok::<_, Exception>(part.map(|part| (part, (user, call, listing))))
        });
    let start = stream::iter([Ok(format!(r#"{{"FileStatuses":{{"FileStatus":[{first}"#))]);
    let body = Body::from_stream(start.chain(rest).chain(stream::iter([Ok("]}}".to_owned())])));
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

pub(super) async fn list_batch(user: &User, call: &Call) -> Result<Value> {
    let mut listing = user.client.list(&call.path).await?;
    if let Some(name) = call.text("startafter") {
        // A directory sorts as if it ended in `/`. If the entry is gone, taking it for a file can
        // repeat a neighbour but never skip one.
        let is_dir = find(&user.client, &join(&call.path, name)).await?.is_some_and(|at| at.is_dir);
        listing = listing.after(&format!("{name}{}", if is_dir { "/" } else { "" }));
    }
    let batch = next_batch(user, call, &mut listing).await?;
    // Counting them would cost the whole listing, and clients only ask whether there are any.
    let remaining = u8::from(listing.next().await.transpose()?.is_some());
    Ok(json!({ "DirectoryListing": {
        "partialListing": { "FileStatuses": { "FileStatus": batch } },
        "remainingEntries": remaining,
    }}))
}

pub(super) async fn content_summary(user: &User, call: &Call) -> Result<Value> {
    let is_root = call.path == "/";
    let tops = match is_root {
        true => user.client.list("/").await?.collect().await?,
        false => vec![user.client.stat(&call.path).await?],
    };
    let (mut dirs, mut files, mut bytes, mut replicated_bytes) = (u64::from(is_root), 0, 0, 0);
    let redundancy = user.client.redundancy("/").await?;
    for Entry { path, is_dir, .. } in tops {
        let counted =
            async { Ok((user.client.usage(&path).await?, user.dataset_of(&path).await?)) };
        let (usage, dataset) = match counted.await {
            // The dataset has been removed since it was listed.
            Err(Exception::FileNotFound(_)) if is_root => continue,
            counted => counted?,
        };
        dirs += usage.dirs + u64::from(is_dir);
        files += usage.files;
        bytes += usage.bytes;
        let own = redundancy.iter().find(|one| one.path == dataset.path);
        replicated_bytes += own.map_or(0, |own| own.on_disk(usage.stored_bytes));
    }
    let (mut quota, mut space_quota) = (None, None);
    if !is_root && split(&call.path).0 == "/" {
        let dataset = user.dataset_of(&call.path).await?;
        let replicated = |bytes: u64| bytes.saturating_mul(dataset.replication.into());
        (quota, space_quota) =
            (dataset.access.quota_files, dataset.access.quota_bytes.map(replicated));
    }
    let limit =
        |quota: Option<u64>| quota.and_then(|quota| quota.try_into().ok()).unwrap_or(-1_i64);
    Ok(json!({ "ContentSummary": {
        "directoryCount": dirs,
        "fileCount": files,
        "length": bytes,
        "spaceConsumed": replicated_bytes,
        "quota": limit(quota),
        "spaceQuota": limit(space_quota),
    }}))
}

/// `hadoop fs -rm` asks for these, to learn that there is no trash. The rest are Hadoop's defaults.
pub(super) fn server_defaults() -> Value {
    json!({ "FsServerDefaults": {
        "trashInterval": 0,
        "blockSize": BLOCK_BYTES,
        "replication": 3,
        "bytesPerChecksum": 512,
        "checksumType": 2,
        "writePacketSize": 65536,
        "fileBufferSize": 4096,
        "encryptDataTransfer": false,
        "keyProviderUri": "",
    }})
}
