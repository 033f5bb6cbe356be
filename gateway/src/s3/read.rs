//! Reading an object, or only its headers.

use std::ops::Range;

use axum::http::{HeaderMap, HeaderValue, header};
use phdfs_client::StoredFile;
use phdfs_common::stored::{Headers, Node};
use s3s::{
    Body, S3Error, S3Request, S3Response, S3Result,
    dto::{self, GetObjectInput, GetObjectOutput, HeadObjectInput, HeadObjectOutput},
    s3_error,
};

use super::{
    access::Caller,
    bucket::{Bucket, parse_key},
    checksum::Checksum,
    error::to_s3,
    object::{Object, Preconditions, to_header_map},
};
use crate::shared::download::{MAX_PART_BYTES, download};

/// Up to this, a download takes no more memory than its connection does, and is not counted.
const SMALL_BYTES: u64 = 256 << 10;

/// What a `GET` and a `HEAD` both ask.
struct Read {
    preconditions: Preconditions,
    range: Option<dto::Range>,
    part_number: Option<i32>,
    wants_checksum: bool,
}

macro_rules! read_of {
    ($input:ident) => {
        Read {
            preconditions: Preconditions {
                if_match: $input.if_match,
                if_none_match: $input.if_none_match,
                if_modified_since: $input.if_modified_since,
                if_unmodified_since: $input.if_unmodified_since,
            },
            range: $input.range,
            part_number: $input.part_number,
            wants_checksum: $input.checksum_mode.is_some(),
        }
    };
}

impl Read {
    /// The part of the object that is asked for, unless that is all of it.
    fn range(&self, object: &Object, headers: &mut Headers) -> S3Result<Option<Range<u64>>> {
        let upload = object.metadata().and_then(|metadata| metadata.upload.as_ref());
        match (&self.range, self.part_number, upload) {
            (None, None, _) | (None, Some(1), None) => Ok(None),
            (Some(_), Some(_), _) => {
                Err(s3_error!(InvalidRequest, "ask for a range or a part, not both"))
            }
            (Some(range), None, _) => {
                let range = range.check(object.size()).ok().filter(|range| !range.is_empty());
                let outside = || s3_error!(InvalidRange, "the object has {} bytes", object.size());
                range.map(Some).ok_or_else(outside)
            }
            (None, Some(number @ 1..), Some(upload)) if number as usize <= upload.parts.len() => {
                headers.push(("x-amz-mp-parts-count".into(), upload.parts.len().to_string()));
                let (before, rest) = upload.parts.split_at(number as usize - 1);
                let start = before.iter().map(|part| part.size).sum();
                Ok(Some(start..start + rest[0].size))
            }
            (None, Some(number), _) => {
                Err(s3_error!(InvalidPart, "the object has no part {number}"))
            }
        }
    }

    /// The bytes to send, and the headers that go with them.
    fn answer(&self, object: &Object) -> S3Result<(Range<u64>, HeaderMap)> {
        let etag = object.etag().to_http_header().map_err(S3Error::internal_error)?;
        if !self.preconditions.is_wanted(object)? {
            let mut unchanged = s3_error!(NotModified);
            unchanged.set_headers(HeaderMap::from_iter([(header::ETAG, etag)]));
            return Err(unchanged);
        }
        let mut headers = object.headers();
        let (range, size) = (self.range(object, &mut headers)?, object.size());
        match &range {
            Some(Range { start, end }) if start < end => {
                headers.push(("content-range".into(), format!("bytes {start}-{}/{size}", end - 1)));
            }
            None if self.wants_checksum => {
                let own = || Some(Checksum::of_crc32c(object.file()?.checksum()?));
                if let Some(checksum) = object.checksum().or_else(own) {
                    headers.push(("x-amz-checksum-type".into(), checksum.kind().as_str().into()));
                    headers.push(checksum.header());
                }
            }
            _ => {}
        }
        let (range, mut headers) = (range.unwrap_or(0..size), to_header_map(&headers)?);
        let kind =
            if object.file().is_some() { "binary/octet-stream" } else { "application/x-directory" };
        headers.entry(header::CONTENT_TYPE).or_insert(HeaderValue::from_static(kind));
        headers.insert(header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
        headers.insert(header::CONTENT_LENGTH, (range.end - range.start).into());
        headers.insert(header::ETAG, etag);
        Ok((range, headers))
    }
}

impl Bucket<'_> {
    /// The file of an `object` that was found at `key`. A marker has none.
    pub fn open(&self, key: &str, object: Object) -> S3Result<Option<StoredFile>> {
        let Node::File(record) = object.0 else { return Ok(None) };
        Ok(Some(self.caller.holder.open(self.path(parse_key(key)?.path), record)))
    }
}

pub(super) async fn get(
    caller: &Caller,
    request: S3Request<GetObjectInput>,
) -> S3Result<S3Response<GetObjectOutput>> {
    let input = request.input;
    let bucket = caller.bucket(&input.bucket)?;
    let object = bucket.require(&input.key).await?;
    let mut read = read_of!(input);
    // A download that is being resumed must start again if the object has changed.
    let is_stale = |tag: &HeaderValue| object.etag().to_http_header().ok().as_ref() != Some(tag);
    read.range.take_if(|_| request.headers.get(header::IF_RANGE).is_some_and(is_stale));
    let (range, mut headers) = read.answer(&object)?;
    // `s3s` sets those that the query overrides.
    for (name, is_overridden) in [
        (header::CACHE_CONTROL, input.response_cache_control.is_some()),
        (header::CONTENT_DISPOSITION, input.response_content_disposition.is_some()),
        (header::CONTENT_ENCODING, input.response_content_encoding.is_some()),
        (header::CONTENT_LANGUAGE, input.response_content_language.is_some()),
        (header::CONTENT_TYPE, input.response_content_type.is_some()),
        (header::EXPIRES, input.response_expires.is_some()),
    ] {
        is_overridden.then(|| headers.remove(name));
    }
    let (last_modified, bytes) = (Some(object.last_modified()), range.end - range.start);
    let body = match bucket.open(&input.key, object)?.filter(|_| bytes > 0) {
        None => Body::empty(),
        Some(file) if bytes <= SMALL_BYTES => file.read_range(range).await.map_err(to_s3)?.into(),
        Some(file) => {
            let permit = caller.budgets.downloads.reserve(bytes).await?;
            let parts = download(file, range, MAX_PART_BYTES, permit).await.map_err(to_s3)?;
            Body::http_body_unsync(axum::body::Body::from_stream(parts))
        }
    };
    let output = GetObjectOutput { body: Some(body.into()), last_modified, ..Default::default() };
    Ok(S3Response::with_headers(output, headers))
}

pub(super) async fn head(
    caller: &Caller,
    request: S3Request<HeadObjectInput>,
) -> S3Result<S3Response<HeadObjectOutput>> {
    let input = request.input;
    let object = caller.bucket(&input.bucket)?.require(&input.key).await?;
    let (_, headers) = read_of!(input).answer(&object)?;
    let output =
        HeadObjectOutput { last_modified: Some(object.last_modified()), ..Default::default() };
    Ok(S3Response::with_headers(output, headers))
}

/// No object has tags. The AWS CLI asks for them before it copies a large one.
pub(super) async fn tags(
    caller: &Caller,
    request: S3Request<dto::GetObjectTaggingInput>,
) -> S3Result<dto::GetObjectTaggingOutput> {
    caller.bucket(&request.input.bucket)?.require(&request.input.key).await?;
    Ok(Default::default())
}
