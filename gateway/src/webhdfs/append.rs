//! Appending to a file, which is how fsspec writes every file: an empty `CREATE`, and then an
//! `APPEND` for each part.
//!
//! Piles never change, so the file is stored again with the new bytes after the old. It replaces the
//! old file whole, and only if nobody else has changed that meanwhile.

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
};
use futures::stream;
use phdfs_client::WriteOptions;

use super::{
    Shared,
    call::Call,
    exception::{Exception, Result},
    open::find_file,
};
use crate::shared::{
    upload::{BLOCK_BYTES, Upload},
    users::User,
};

/// Writing a file in many parts costs the square of its size, so a larger one is not appended to.
const MAX_APPENDED_TO_BYTES: u64 = 256 << 20;

pub(super) async fn append(
    shared: &Shared,
    user: &User,
    call: &Call,
    mut body: Upload,
) -> Result<Response> {
    let (path, file) = (&call.path, find_file(&user.client, &call.path).await?);
    let check_size = || match file.size() {
        ..=MAX_APPENDED_TO_BYTES => Ok(()),
        _ => Err(Exception::Io(format!(
            "{path} is over {} MiB, and appending to it would store all of it again; write it \
             with one CREATE, or in Python through phdfs://",
            MAX_APPENDED_TO_BYTES >> 20
        ))),
    };
    if !call.is_redirected()? {
        check_size()?;
        return call.redirect();
    }
    let _permits = (shared.transfers.enter()?, shared.large_uploads.enter()?);
    // fsspec ends with an empty part if the file is a whole number of parts long.
    if let Some(first) = body.next().await? {
        check_size()?;
        let bytes = stream::try_unfold((Some(first), body), async |(first, mut body)| {
            let next = if first.is_some() { first } else { body.next().await? };
            Ok::<_, Exception>(next.map(|bytes| (bytes, (None, body))))
        });
        let options = WriteOptions::default().block_bytes(BLOCK_BYTES);
        if !user.client.append(path, &file, options, bytes).await? {
            let why = format!("{path} was changed meanwhile, so nothing was appended");
            return Err(Exception::Retriable(why));
        }
    }
    Ok(StatusCode::OK.into_response())
}
