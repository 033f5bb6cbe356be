//! Reading a file.

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use phdfs_client::{Client, ErrorKind, StoredFile};

use super::{
    Shared,
    call::Call,
    exception::{Exception, Result},
};
use crate::shared::{download::download, users::User};

/// Hadoop's client always asks for the rest of the file, and hangs up when it seeks. So a download
/// starts with a small part.
const FIRST_PART_BYTES: u64 = 512 << 10;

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

/// fsspec checks the status of its first request only, and takes whatever comes after a redirect
/// for the file's bytes, even an error's text. It reads by length, through Python's `requests`, and
/// is content with an answer that needs no redirect.
fn ignores_errors_after_redirect(call: &Call) -> Result<bool> {
    let agent = call.headers.get(header::USER_AGENT).and_then(|agent| agent.to_str().ok());
    let is_requests = agent.is_some_and(|agent| agent.starts_with("python-requests/"));
    Ok(is_requests && call.text("length").is_some() && !call.flag("noredirect", false)?)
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
    let bytes = download(file, start..end, FIRST_PART_BYTES, shared.transfers.enter()?).await?;
    // The length lets the reader tell a failure later on from the file's end.
    let head = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, (end - start).to_string()),
    ];
    Ok((head, Body::from_stream(bytes)).into_response())
}
