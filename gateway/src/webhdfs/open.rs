//! Reading a file.

use std::{iter, ops::Range};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures::{StreamExt, stream};
use phdfs_client::{Client, ErrorKind, StoredFile};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Shared,
    access::User,
    call::Call,
    exception::{Exception, Result},
};

/// Hadoop's client always asks for the rest of the file, and hangs up when it seeks. So a download
/// starts with a small part, and is never more than a few parts ahead of its reader.
const FIRST_PART_BYTES: u64 = 512 << 10;
const MAX_PART_BYTES: u64 = 2 << 20;
const PARTS_AHEAD: usize = 3;

/// To a reader, a directory is a file that was not found.
pub(super) async fn find_file(client: &Client, path: &str) -> Result<StoredFile> {
    if path == "/" {
        return Err(Exception::FileNotFound("/ is a directory".into()));
    }
    client.stored_file(path).await.map_err(|error| match error.kind() {
        ErrorKind::IsDirectory => Exception::FileNotFound(error.to_string()),
        _ => error.into(),
    })
}

fn parts(Range { mut start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let mut bytes = FIRST_PART_BYTES;
    iter::from_fn(move || {
        let part = start..end.min(start + bytes);
        (start, bytes) = (part.end, MAX_PART_BYTES.min(bytes * 2));
        Some(part).filter(|part| !part.is_empty())
    })
}

/// fsspec checks the status of its first request only, and takes whatever comes after a redirect
/// for the file's bytes, even an error's text. It reads by length, through Python's `requests`, and
/// is content with an answer that needs no redirect.
fn ignores_errors_after_redirect(call: &Call) -> Result<bool> {
    let is_like_fsspec =
        call.agent.starts_with("python-requests/") && call.text("length").is_some();
    Ok(is_like_fsspec && !call.flag("noredirect", false)?)
}

pub(super) async fn open(shared: &Shared, user: &User, call: &Call) -> Result<Response> {
    let (start, length) = (call.bytes("offset")?.unwrap_or(0), call.bytes("length")?);
    let file = find_file(&user.client, &call.path).await?;
    let size = file.size();
    if !call.is_redirected()? && !ignores_errors_after_redirect(call)? {
        return call.redirect();
    }
    // Past the end there is nothing. After an error, Hadoop's client takes the file for empty.
    let start = start.min(size);
    let end = start.saturating_add(length.unwrap_or(size)).min(size);
    let permit = shared.transfers.enter()?;
    let mut parts = parts(start..end);
    // Before the head is sent, while a failure can still be told in words.
    let first = file.read_range(parts.next().unwrap_or_default()).await?;
    let fetch = move |part| {
        let (file, _held_to_the_end) = (file.clone(), &permit);
        AbortOnDropHandle::new(tokio::spawn(async move { file.read_range(part).await }))
    };
    let rest = stream::iter(parts).map(fetch).buffered(PARTS_AHEAD).map(|fetched| {
        Ok::<_, Exception>(fetched.map_err(|stopped| Exception::Io(stopped.to_string()))??)
    });
    // The length lets the reader tell a failure later on from the file's end.
    let head = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, (end - start).to_string()),
    ];
    Ok((head, Body::from_stream(stream::iter([Ok(first)]).chain(rest))).into_response())
}
