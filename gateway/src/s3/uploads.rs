//! Finding and listing the multipart uploads that are under way, and their parts.

use std::time::SystemTime;

use phdfs_client::Client;
use phdfs_common::{
    path::InnerPath,
    stored::{Cause, DatasetRecord, Operation, OperationKind, parts_dir},
    wire::{
        Refusal,
        history::{ListUploads, Upload, Uploads},
        namenode::{Scope, Walk},
    },
};
use s3s::{S3Error, S3Request, S3Result, dto::*};

use super::{
    access::{Caller, owner},
    bucket::Bucket,
    checksum::with_checksum,
    error::{no_such_upload, to_s3},
    list::{Terms, page_size},
    object::Object,
};

pub(super) fn show_id(id: u64) -> String {
    format!("{id:016x}")
}

pub(super) fn parse_id(text: &str) -> S3Result<u64> {
    u64::from_str_radix(text, 16).map_err(|_| no_such_upload())
}

/// An upload that was under way a moment ago.
pub(super) struct OpenUpload {
    pub dataset: DatasetRecord,
    /// The dataset's writers are to compress.
    pub compresses: bool,
    pub upload: Upload,
}

impl OpenUpload {
    /// Where its parts are.
    pub fn stage(&self) -> Scope {
        Scope::Stage { dataset: self.dataset.current.dataset, operation: self.upload.id }
    }
}

impl Bucket<'_> {
    pub async fn find_upload(&self, key: &str, id: &str) -> S3Result<Option<OpenUpload>> {
        let request = ListUploads { dataset: self.writable()?.clone(), id: Some(parse_id(id)?) };
        let Uploads { dataset, compresses, mut uploads } =
            self.caller.ask(request).await.map_err(to_s3)?;
        let upload = uploads.pop().filter(|upload| upload.path.as_str() == key);
        Ok(upload.map(|upload| OpenUpload { dataset, compresses, upload }))
    }

    pub async fn upload(&self, key: &str, id: &str) -> S3Result<OpenUpload> {
        self.find_upload(key, id).await?.ok_or_else(no_such_upload)
    }

    /// The caller's client, all of whose changes are steps of the upload `id` to `path`.
    pub fn in_upload(&self, id: u64, path: &InnerPath, is_completion: bool) -> Client {
        let kind = OperationKind::Multipart { is_completion };
        let operation = Some(Operation { id, target: path.clone(), kind });
        let summary = format!("S3 multipart upload to {}", self.path(path.clone()));
        self.caller.client().with_cause(Cause { command: id, summary, operation })
    }
}

fn initiator(user: &str) -> Option<Initiator> {
    Some(Initiator { id: Some(user.into()), display_name: Some(user.into()) })
}

pub(super) async fn list_parts(
    caller: &Caller,
    request: S3Request<ListPartsInput>,
) -> S3Result<ListPartsOutput> {
    let input = request.input;
    let bucket = caller.bucket(&input.bucket)?;
    let open = bucket.upload(&input.key, &input.upload_id).await?;
    let (max_parts, marker) = (page_size(input.max_parts)?, input.part_number_marker.unwrap_or(0));
    let dir = parts_dir(open.upload.id).try_into().map_err(to_s3)?;
    let after = format!("{:05}", marker.clamp(0, 99_999));
    let walk = Walk { scope: open.stage(), ..bucket.walk(dir, false, after, max_parts as u32 + 1) };
    let (mut rows, mut is_truncated) = match caller.ask(walk).await {
        // The directory comes with the first part.
        Err(error) if matches!(error.refusal(), Some(Refusal::NotFound(_))) => (Vec::new(), false),
        rows => {
            let rows = rows.map_err(to_s3)?;
            (rows.decode().map_err(S3Error::internal_error)?, rows.resume_after.is_some())
        }
    };
    is_truncated &= max_parts > 0;
    rows.truncate(max_parts as usize);
    let describe = |(name, node): (String, _)| {
        let part = Object(node);
        let described = Part {
            part_number: name.parse().ok(),
            e_tag: Some(part.etag()),
            size: Some(part.size() as i64),
            last_modified: Some(part.last_modified()),
            ..Default::default()
        };
        with_checksum!(described, part.checksum())
    };
    let parts: Vec<_> = rows.into_iter().map(describe).collect();
    Ok(ListPartsOutput {
        bucket: Some(input.bucket),
        key: Some(input.key),
        upload_id: Some(input.upload_id),
        initiator: initiator(&open.upload.user),
        owner: Some(owner(&open.upload.user)),
        storage_class: Some(StorageClass::from_static(StorageClass::STANDARD)),
        part_number_marker: Some(marker),
        next_part_number_marker: parts.last().and_then(|last| last.part_number),
        max_parts: Some(max_parts),
        is_truncated: Some(is_truncated),
        parts: Some(parts),
        ..Default::default()
    })
}

pub(super) async fn list(
    caller: &Caller,
    request: S3Request<ListMultipartUploadsInput>,
) -> S3Result<ListMultipartUploadsOutput> {
    let input = request.input;
    let terms = Terms::new(input.prefix, input.delimiter, input.encoding_type, input.max_uploads)?;
    let dataset = caller.bucket(&input.bucket)?.writable()?.clone();
    let mut all = caller.ask(ListUploads { dataset, id: None }).await.map_err(to_s3)?.uploads;
    all.sort_unstable_by(|a, b| (&a.path, a.id).cmp(&(&b.path, b.id)));

    let key_marker = input.key_marker.unwrap_or_default();
    let (query, id_marker) =
        (terms.query(&key_marker), input.upload_id_marker.filter(|id| !id.is_empty()));
    let (mut uploads, mut prefixes, mut last, mut is_truncated) =
        (Vec::new(), Vec::<String>::new(), None, false);
    for Upload { id, path, user, started, .. } in all {
        let (id, prefix) = (show_id(id), query.common_prefix(path.as_str()));
        let key = prefix.unwrap_or(path.as_str());
        let follows_id = prefix.is_none() && id_marker.as_ref().is_some_and(|marker| id > *marker);
        let is_next = key > query.after || (key == query.after && follows_id);
        if !is_next
            || !key.starts_with(query.prefix)
            || prefixes.last().is_some_and(|known| known == key)
        {
            continue;
        } else if uploads.len() + prefixes.len() == query.max_keys {
            is_truncated = true;
            break;
        }
        last = Some((terms.encode(key), id.clone()));
        match prefix {
            Some(prefix) => prefixes.push(prefix.into()),
            None => uploads.push(MultipartUpload {
                key: Some(terms.encode(key)),
                upload_id: Some(id),
                initiated: Some(SystemTime::from(started).into()),
                initiator: initiator(&user),
                owner: Some(owner(&user)),
                storage_class: Some(StorageClass::from_static(StorageClass::STANDARD)),
                ..Default::default()
            }),
        }
    }
    let (next_key_marker, next_upload_id_marker) = last.unzip();
    Ok(ListMultipartUploadsOutput {
        bucket: Some(input.bucket),
        prefix: terms.prefix(),
        delimiter: terms.delimiter(),
        key_marker: Some(terms.encode(&key_marker)),
        upload_id_marker: id_marker,
        next_key_marker,
        next_upload_id_marker,
        is_truncated: Some(is_truncated),
        uploads: Some(uploads),
        common_prefixes: terms.common_prefixes(&prefixes),
        max_uploads: Some(terms.max_keys),
        encoding_type: terms.encoding,
        ..Default::default()
    })
}
