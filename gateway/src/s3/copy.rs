//! Copying an object. Within a dataset that only adds a name, as `phdfs cp` does.

use std::{ops::Range, sync::Arc, time::SystemTime};

use futures::{TryStreamExt, stream};
use phdfs_common::{
    clock::Timestamp,
    stored::{FileRecord, Headers, NewFile, Node, ObjectMetadata},
};
use s3s::{
    S3Request, S3Result,
    dto::{
        CopyObjectInput, CopyObjectOutput, CopyObjectResult, CopySource, ETagCondition,
        MetadataDirective,
    },
    s3_error,
};

use super::{
    access::Caller,
    bucket::{Bucket, parse_key},
    checksum::{Algorithm, Checksum, with_checksum},
    error::{precondition_failed, to_s3},
    object::{Object, Preconditions, etag_of, headers_to_keep, new_attributes},
    payload::Payload,
    write::WriteConditions,
};
use crate::shared::download::{MAX_PART_BYTES, download};

/// The object that a copy reads.
pub(super) struct Source<'a> {
    bucket: Bucket<'a>,
    key: Box<str>,
    pub object: Object,
}

macro_rules! source_of {
    ($caller:ident, $input:ident) => {
        $caller.source(
            $input.copy_source,
            $crate::s3::object::Preconditions {
                if_match: $input.copy_source_if_match,
                if_none_match: $input.copy_source_if_none_match,
                if_modified_since: $input.copy_source_if_modified_since,
                if_unmodified_since: $input.copy_source_if_unmodified_since,
            },
        )
    };
}

pub(super) use source_of;

impl Caller {
    pub async fn source(
        &self,
        source: CopySource,
        conditions: Preconditions,
    ) -> S3Result<Source<'_>> {
        let CopySource::Bucket { bucket, key, version_id } = source else {
            return Err(s3_error!(NotImplemented, "a copy's source must be BUCKET/KEY"));
        };
        if version_id.is_some_and(|version| &*version != "null") {
            return Err(s3_error!(NotImplemented, "objects have no versions"));
        }
        let bucket = self.bucket(&bucket)?;
        let object = bucket.require(&key).await?;
        conditions
            .is_wanted(&object)?
            .then_some(Source { bucket, key, object })
            .ok_or_else(precondition_failed)
    }
}

impl Source<'_> {
    pub async fn read(self, range: Range<u64>) -> S3Result<Payload> {
        let len = range.end - range.start;
        let Some(file) = self.bucket.open(&self.key, self.object)?.filter(|_| len > 0) else {
            return Ok(Payload::new(stream::empty(), 0));
        };
        let permit = self.bucket.caller.budgets.downloads.reserve(len).await?;
        let parts = download(file, range, MAX_PART_BYTES, permit).await.map_err(to_s3)?;
        Ok(Payload::new(parts.map_err(|cause| s3_error!(ServiceUnavailable, "{cause}")), len))
    }
}

/// A file that is written now, with the pieces of `source` and with these headers.
fn relinked(source: &FileRecord, headers: Headers) -> FileRecord {
    let old = source.object();
    let (md5, upload) = old.map_or((None, None), |old| (old.md5, old.upload.clone()));
    let object = Some(Arc::new(ObjectMetadata { md5, headers, upload }));
    FileRecord {
        attributes: new_attributes(source.attributes.mode),
        // Later than the source's whatever the clocks say, since it may take that one's place.
        written: Timestamp::now().max(Timestamp(source.written.0 + 1)),
        content: source.content_with(source.hash(), object),
        ..*source
    }
}

pub(super) async fn copy(
    caller: &Caller,
    request: S3Request<CopyObjectInput>,
) -> S3Result<CopyObjectOutput> {
    let S3Request { input, headers: given, uri, .. } = request;
    let (bucket, target) = (caller.bucket(&input.bucket)?, parse_key(&input.key)?);
    let source = source_of!(caller, input).await?;
    let (mut headers, checksum) = (source.object.headers(), source.object.checksum());
    let had = checksum.as_ref().map(|checksum| checksum.algorithm);
    let algorithm =
        input.checksum_algorithm.map(|name| Algorithm::named(name.as_str())).transpose()?.or(had);
    match input.metadata_directive.as_ref().map(MetadataDirective::as_str) {
        Some(MetadataDirective::REPLACE) => headers = headers_to_keep(&given, &uri)?,
        Some(MetadataDirective::COPY) | None => {
            if source.bucket.tree == bucket.tree && *source.key == input.key && algorithm == had {
                return Err(s3_error!(
                    InvalidRequest,
                    "a copy of an object to itself must replace its metadata"
                ));
            }
        }
        Some(other) => {
            return Err(s3_error!(InvalidArgument, "{other:.40?} is no metadata directive"));
        }
    }
    let condition = |name| {
        let tag = given.get(name).map(|tag| ETagCondition::parse_http_header(tag.as_bytes()));
        tag.transpose().map_err(|_| s3_error!(InvalidArgument, "{name} is not an ETag"))
    };
    let conditions = WriteConditions(condition("if-match")?, condition("if-none-match")?);

    let is_near =
        source.bucket.tree.dataset == *bucket.writable()? && algorithm == had && !target.is_marker;
    let (e_tag, checksum) =
        match source.object.file().filter(|file| is_near && file.checksum().is_some()) {
            Some(file) => {
                headers.extend(checksum.map(Checksum::header));
                let (record, condition) =
                    (relinked(file, headers), bucket.condition(&input.key, conditions).await?);
                let summary = format!("S3 copy to {}", bucket.path(target.path.clone()));
                let file = NewFile { path: target.path, record: record.clone(), condition };
                bucket.commit(&summary, Vec::new(), vec![file]).await?;
                let copy = Object(Node::File(record));
                (Some(copy.etag()), copy.checksum())
            }
            None => {
                let size = source.object.size();
                let mut payload = source.read(0..size).await?;
                payload.algorithm = algorithm;
                let stored = bucket.store(&input.key, conditions, payload, headers).await?;
                (etag_of(&stored), Checksum::kept_in(&stored.headers))
            }
        };
    let (last_modified, checksum_type) =
        (Some(SystemTime::now().into()), checksum.as_ref().map(Checksum::kind));
    let result = CopyObjectResult { e_tag, last_modified, checksum_type, ..Default::default() };
    Ok(CopyObjectOutput {
        copy_object_result: Some(with_checksum!(result, checksum)),
        ..Default::default()
    })
}
