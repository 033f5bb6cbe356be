//! How a file or directory looks as an object: its ETag, time and headers.

use std::time::{Duration, SystemTime};

use axum::http::{HeaderMap, Uri};
use phdfs_common::{
    checksum::crc32c,
    clock::Timestamp,
    stored::{Attributes, Content, FileRecord, Headers, Node, ObjectMetadata},
};
use s3s::{
    S3Result,
    dto::{self, ETag, ETagCondition},
    s3_error,
};

use super::{
    checksum::{Algorithm, Checksum},
    error::precondition_failed,
};

const MD5_OF_NOTHING: &str = "d41d8cd98f00b204e9800998ecf8427e";
const USER_METADATA: &str = "x-amz-meta-";
const STANDARD_HEADERS: [&str; 6] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
];
const MAX_HEADER_BYTES: usize = 8 << 10;

/// A file, or a directory as a folder marker.
pub(super) struct Object(pub Node);

/// The ETag of a file that has this metadata, if that has its MD5.
pub(super) fn etag_of(metadata: &ObjectMetadata) -> Option<ETag> {
    let md5 = u128::from_be_bytes(metadata.md5?);
    Some(ETag::Strong(match &metadata.upload {
        Some(upload) => format!("{md5:032x}-{}", upload.parts.len()),
        None => format!("{md5:032x}"),
    }))
}

/// Those of an object that is written now.
pub(super) fn new_attributes(mode: u32) -> Attributes {
    Attributes { mtime: Timestamp::now(), mode }
}

impl Object {
    pub fn file(&self) -> Option<&FileRecord> {
        if let Node::File(file) = &self.0 { Some(file) } else { None }
    }

    pub fn metadata(&self) -> Option<&ObjectMetadata> {
        Some(self.file()?.object()?)
    }

    /// The checksum that it was stored with.
    pub fn checksum(&self) -> Option<Checksum> {
        Checksum::kept_in(&self.metadata()?.headers)
    }

    /// The headers that it keeps, but for that checksum.
    pub fn headers(&self) -> Headers {
        let kept = self.metadata().into_iter().flat_map(|metadata| &metadata.headers);
        kept.filter(|(name, _)| Algorithm::of_header(name).is_none()).cloned().collect()
    }

    pub fn size(&self) -> u64 {
        self.file().map_or(0, |file| file.size)
    }

    /// Clients take 32 hex digits for an MD5, and check it. So a file whose MD5 is not known gets
    /// the form of a multipart upload's tag, which they do not.
    pub fn etag(&self) -> ETag {
        let Some(file) = self.file() else { return ETag::Strong(MD5_OF_NOTHING.into()) };
        self.metadata().and_then(etag_of).unwrap_or_else(|| {
            let crc = match &file.content {
                Content::Outside { tag, .. } => crc32c(tag.as_bytes()),
                _ => file.crc,
            };
            ETag::Strong(format!("{:016x}{crc:08x}{:08x}-1", file.written.0, file.size as u32))
        })
    }

    /// When it was stored, as in S3, unless its mtime is later. A file that replaces another must
    /// not look older, whatever its source's time.
    fn modified(&self) -> Duration {
        let time = match &self.0 {
            Node::File(file) => file.written.max(file.attributes.mtime),
            Node::Dir(attributes) => attributes.mtime,
        };
        Duration::from_nanos(time.0.max(0) as u64)
    }

    pub fn last_modified(&self) -> dto::Timestamp {
        (SystemTime::UNIX_EPOCH + self.modified()).into()
    }

    pub fn matches(&self, condition: &ETagCondition) -> bool {
        let own = self.etag();
        // `s3s` takes a list of tags for one.
        let is_listed = |tags: &ETag| {
            tags.value().split(',').any(|tag| tag.trim_matches([' ', '"']) == own.value())
        };
        condition.as_etag().is_none_or(is_listed)
    }
}

/// The conditions of a read, or of a copy's source.
pub(super) struct Preconditions {
    pub if_match: Option<ETagCondition>,
    pub if_none_match: Option<ETagCondition>,
    pub if_modified_since: Option<dto::Timestamp>,
    pub if_unmodified_since: Option<dto::Timestamp>,
}

impl Preconditions {
    /// Fails if the object is not the one expected, and gives `false` if the caller has it already.
    /// As in HTTP, a tag outranks a date.
    pub fn is_wanted(&self, object: &Object) -> S3Result<bool> {
        let is_newer = |date: &dto::Timestamp| {
            let whole_seconds = Duration::from_secs(object.modified().as_secs());
            dto::Timestamp::from(SystemTime::UNIX_EPOCH + whole_seconds) > *date
        };
        let is_expected = match &self.if_match {
            Some(tag) => object.matches(tag),
            None => !self.if_unmodified_since.as_ref().is_some_and(is_newer),
        };
        is_expected.then_some(()).ok_or_else(precondition_failed)?;
        Ok(match &self.if_none_match {
            Some(tag) => !object.matches(tag),
            None => self.if_modified_since.as_ref().is_none_or(is_newer),
        })
    }
}

/// The headers of a request that its object is to keep. A presigned URL may have user metadata in
/// its query.
pub(super) fn headers_to_keep(headers: &HeaderMap, uri: &Uri) -> S3Result<Headers> {
    let mut kept = Headers::new();
    let is_kept = |name: &str| name.starts_with(USER_METADATA) || STANDARD_HEADERS.contains(&name);
    for name in headers.keys().filter(|name| is_kept(name.as_str())) {
        let values = headers.get_all(name).iter().map(|value| str::from_utf8(value.as_bytes()));
        let not_text = |_| s3_error!(InvalidArgument, "the header {name} is not UTF-8");
        let mut value = values.collect::<Result<Vec<_>, _>>().map_err(not_text)?.join(",");
        if name == "content-encoding" {
            // That one describes the request, and not the object.
            let codings = value.split(',').filter(|coding| coding.trim() != "aws-chunked");
            value = codings.collect::<Vec<_>>().join(",").trim().to_owned();
        }
        if !value.is_empty() || name.as_str().starts_with(USER_METADATA) {
            kept.push((name.as_str().into(), value));
        }
    }
    for (name, value) in url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
        let name = name.to_ascii_lowercase();
        if name.starts_with(USER_METADATA) && !headers.contains_key(&name) {
            kept.push((name, value.into()));
        }
    }
    if kept.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_HEADER_BYTES {
        return Err(s3_error!(MetadataTooLarge, "an object keeps at most 8 KiB of headers"));
    }
    // What could not be sent back would make the object unreadable.
    to_header_map(&kept).map(|_| kept)
}

pub(super) fn to_header_map(headers: &[(String, String)]) -> S3Result<HeaderMap> {
    let parse = |(name, value): &(String, String)| {
        let header = name.try_into().ok().zip(value.as_bytes().try_into().ok());
        header.ok_or_else(|| s3_error!(InvalidArgument, "{name:?} cannot be a header as it is"))
    };
    headers.iter().map(parse).collect()
}
