//! The bytes of an object on their way in, and checking them against what the caller declared.

use std::{
    borrow::Cow,
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    body::{Body, HttpBody},
    extract::Request,
    http::StatusCode,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use fast_md5::Md5;
use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use phdfs_common::{
    limits::MAX_FILE_BYTES,
    stored::{Headers, ObjectMetadata},
};
use s3s::{
    S3Error, S3Request, S3Result, StdError, TrailingHeaders, checksum::ChecksumHasher,
    dto::StreamingBlob, s3_error,
};

use super::{
    checksum::{Algorithm, Checksum},
    error::custom,
};
use crate::shared::upload::{Pace, Upload};

/// What a caller must send in each stall timeout.
const PACE_BYTES: usize = 64 << 10;
/// `s3s` holds a chunk of an `aws-chunked` body until it has all of it.
const MAX_CHUNK_BYTES: usize = 64 << 20;

/// The bytes that have been received since `s3s` last passed any on.
#[derive(Clone, Default)]
struct HeldBytes(Arc<AtomicUsize>);

/// Bounds the time and the memory that receiving a request's body can take.
pub(super) fn receive(request: Request, stall_timeout: Duration) -> s3s::HttpRequest {
    let (mut head, body) = request.into_parts();
    if body.is_end_stream() {
        return Request::from_parts(head, s3s::Body::empty());
    }
    let held = HeldBytes::default();
    head.extensions.insert(held.clone());
    let declared = head.headers.get("x-amz-decoded-content-length");
    let declared = declared.and_then(|len| len.to_str().ok()?.parse::<usize>().ok());
    let most = declared.map_or(MAX_CHUNK_BYTES, |len| len.min(MAX_CHUNK_BYTES)) + PACE_BYTES;
    let upload = Upload::new(body, Pace { bytes: PACE_BYTES, within: stall_timeout });
    let bytes = stream::try_unfold((upload, held), move |(mut upload, held)| async move {
        let Some(bytes) = upload.next().await? else { return Ok(None) };
        if held.0.fetch_add(bytes.len(), Relaxed) > most {
            return Err(io::Error::other(
                "a chunk of the body is larger than 64 MiB, or than the whole",
            ));
        }
        Ok(Some((bytes, (upload, held))))
    });
    Request::from_parts(head, s3s::Body::http_body_unsync(Body::from_stream(bytes)))
}

/// `s3s` keeps the types of these errors to itself, so only their text tells them apart.
fn unreadable(cause: StdError) -> S3Error {
    let text = format!("{cause:?}");
    if text.contains("Sha256Mismatch") {
        let why = "the body does not match its x-amz-content-sha256".into();
        custom("XAmzContentSHA256Mismatch", StatusCode::BAD_REQUEST, why)
    } else if text.contains("SignatureMismatch") {
        s3_error!(SignatureDoesNotMatch, "a chunk of the body does not match its signature")
    } else if text.contains("TimedOut") {
        s3_error!(RequestTimeout, "{cause}")
    } else {
        s3_error!(IncompleteBody, "{cause}")
    }
}

enum Declared {
    Nothing,
    Header(String),
    Trailer(Option<TrailingHeaders>),
}

pub(super) struct Payload {
    bytes: BoxStream<'static, S3Result<Bytes>>,
    pub len: u64,
    received: u64,
    md5: Option<[u8; 16]>,
    /// That of the checksum which the object is to keep.
    pub algorithm: Option<Algorithm>,
    checksum: Declared,
}

pub(super) struct Digests {
    md5: Md5,
    checksum: ChecksumHasher,
}

impl Digests {
    pub fn update(&mut self, bytes: &[u8]) {
        self.md5.update(bytes);
        self.checksum.update(bytes);
    }
}

impl Payload {
    /// `len` bytes of which nothing has been declared.
    pub fn new(bytes: impl Stream<Item = S3Result<Bytes>> + Send + 'static, len: u64) -> Self {
        let bytes = bytes.fuse().boxed();
        Self { bytes, len, received: 0, md5: None, algorithm: None, checksum: Declared::Nothing }
    }

    pub fn of<T>(request: &S3Request<T>, body: Option<StreamingBlob>) -> S3Result<Self> {
        let text = |name| request.headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        let is_chunked =
            text("x-amz-content-sha256").is_some_and(|hash| hash.starts_with("STREAMING-"));
        let held = request.extensions.get::<HeldBytes>().cloned();
        let len = match text(if is_chunked {
            "x-amz-decoded-content-length"
        } else {
            "content-length"
        }) {
            None if held.is_none() => Some(0),
            len => len.and_then(|len| len.parse().ok()),
        };
        let len = len.ok_or_else(|| s3_error!(MissingContentLength))?;
        if len > MAX_FILE_BYTES {
            return Err(s3_error!(EntityTooLarge, "an object has at most 1 TiB"));
        }
        let held = held.unwrap_or_default();
        let bytes = stream::iter(body).flatten().map_err(unreadable);
        let mut payload = Self::new(bytes.inspect(move |_| held.0.store(0, Relaxed)), len);

        let decode = |md5| BASE64_STANDARD.decode(md5).ok()?.try_into().ok();
        let malformed = || s3_error!(InvalidDigest, "Content-MD5 is not 16 bytes in Base64");
        payload.md5 =
            text("content-md5").map(|md5| decode(md5).ok_or_else(malformed)).transpose()?;

        // A presigned URL has it in the query.
        let query = url::form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
        let in_header = |own: Algorithm| {
            let in_query =
                || Some({ query }.find(|(name, _)| name.eq_ignore_ascii_case(own.header()))?.1);
            Some((
                own,
                Declared::Header(text(own.header()).map(Cow::from).or_else(in_query)?.into()),
            ))
        };
        let mut declared: Vec<_> = Algorithm::ALL.into_iter().filter_map(in_header).collect();
        for name in text("x-amz-trailer").into_iter().flat_map(|names| names.split(',')) {
            let unknown = || s3_error!(NotImplemented, "phdfs has no trailer {name:.40?}");
            let algorithm = Algorithm::of_header(name.trim()).ok_or_else(unknown)?;
            declared.push((algorithm, Declared::Trailer(request.trailing_headers.clone())));
        }
        if declared.len() > 1 {
            return Err(s3_error!(InvalidRequest, "a request may have only one checksum"));
        }
        if let Some((algorithm, checksum)) = declared.pop() {
            (payload.algorithm, payload.checksum) = (Some(algorithm), checksum);
        }
        Ok(payload)
    }

    pub fn digests(&self) -> Digests {
        Digests {
            md5: Md5::new(),
            checksum: self.algorithm.map(Algorithm::hasher).unwrap_or_default(),
        }
    }

    pub async fn next(&mut self) -> S3Result<Option<Bytes>> {
        let next = self.bytes.try_next().await?;
        self.received += next.as_ref().map_or(0, |bytes| bytes.len() as u64);
        if self.received > self.len || (next.is_none() && self.received < self.len) {
            return Err(s3_error!(
                IncompleteBody,
                "the body does not have the {} bytes declared",
                self.len
            ));
        }
        Ok(next)
    }

    /// Checks the `digests` of all its bytes, and gives the metadata of an object with `headers`.
    pub fn verify(&self, digests: Digests, mut headers: Headers) -> S3Result<Arc<ObjectMetadata>> {
        let md5 = digests.md5.finalize();
        if self.md5.is_some_and(|declared| declared != md5) {
            return Err(s3_error!(
                BadDigest,
                "The Content-MD5 you specified did not match what we received."
            ));
        }
        if let Some(checksum) = Checksum::finish(digests.checksum) {
            match &self.checksum {
                Declared::Nothing => {}
                Declared::Header(value) => checksum.verify(value)?,
                Declared::Trailer(trailers) => {
                    let name = checksum.algorithm.header();
                    let trailers =
                        trailers.as_ref().and_then(TrailingHeaders::take).unwrap_or_default();
                    let value = trailers.get(name).and_then(|value| value.to_str().ok());
                    let missing = || s3_error!(IncompleteBody, "the trailer {name} is missing");
                    checksum.verify(value.ok_or_else(missing)?)?;
                }
            }
            headers.push(checksum.header());
        }
        Ok(Arc::new(ObjectMetadata { md5: Some(md5), headers, upload: None }))
    }
}
