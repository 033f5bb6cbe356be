//! The cluster's errors in S3's words.

use axum::http::StatusCode;
use bytes::Bytes;
use phdfs_client::{Error, ErrorKind};
use phdfs_common::wire::Refusal;
use s3s::{HttpResponse, S3Error, S3ErrorCode, s3_error};

/// An error with a code that `s3s` does not know.
pub(super) fn custom(code: &'static str, status: StatusCode, message: String) -> S3Error {
    let mut error = S3Error::with_message(S3ErrorCode::Custom(code.into()), message);
    error.set_status_code(status);
    error
}

/// Gives words to the commonest refusal of `s3s`, which has none.
pub(super) fn explain(response: HttpResponse) -> Option<HttpResponse> {
    let is_bare = |body: Bytes| body.ends_with(b"<Code>SignatureDoesNotMatch</Code></Error>");
    if response.status() != StatusCode::FORBIDDEN || !response.body().bytes().is_some_and(is_bare) {
        return Some(response);
    }
    let why = "the secret key is wrong, or a proxy has changed the host, path or headers";
    s3_error!(SignatureDoesNotMatch, "{why}").to_http_response().ok()
}

pub(super) fn precondition_failed() -> S3Error {
    s3_error!(PreconditionFailed, "At least one of the pre-conditions you specified did not hold")
}

pub(super) fn no_such_upload() -> S3Error {
    s3_error!(NoSuchUpload, "the upload does not exist; it may have been completed or aborted")
}

/// A key that is missing never comes as an error, so what is not found here is a bucket.
pub(super) fn to_s3(error: impl Into<Error>) -> S3Error {
    let error: Error = error.into();
    let code = match (error.refusal(), error.kind()) {
        (Some(Refusal::NotFound(_) | Refusal::DatasetGone), _) => S3ErrorCode::NoSuchBucket,
        (Some(Refusal::BadAccessKey(_) | Refusal::Revoked(_)), _) => {
            S3ErrorCode::InvalidAccessKeyId
        }
        (Some(Refusal::Differs(_) | Refusal::Moved(_)), _) => return precondition_failed(),
        (Some(Refusal::OperationEnded), _) => return no_such_upload(),
        (Some(Refusal::NotEmpty(_) | Refusal::HasSnapshots(_)), _) => S3ErrorCode::BucketNotEmpty,
        // Only a race makes the gateway name a piece that has been freed.
        (Some(Refusal::Malformed(_)), _) => S3ErrorCode::ServiceUnavailable,
        (_, ErrorKind::IsDirectory | ErrorKind::NotDirectory) => {
            let why = "keys are paths here, so `a` cannot be stored beside `a/b`";
            return s3_error!(InvalidArgument, "{error}; {why}");
        }
        (_, ErrorKind::QuotaExceeded) => {
            return custom("QuotaExceeded", StatusCode::FORBIDDEN, error.to_string());
        }
        (_, ErrorKind::PermissionDenied) => S3ErrorCode::AccessDenied,
        (_, ErrorKind::InvalidInput) => S3ErrorCode::InvalidArgument,
        // A file that was replaced under a read is there to be read again.
        (_, ErrorKind::Unavailable | ErrorKind::NotFound) => S3ErrorCode::ServiceUnavailable,
        _ => S3ErrorCode::InternalError,
    };
    if code.status_code().is_some_and(|status| status.is_server_error()) {
        tracing::warn!("{error}");
    }
    S3Error::with_message(code, error.to_string())
}
