//! Multipart uploads. Each part is stored as it comes, and the object is then given their pieces.

use std::{sync::Arc, time::SystemTime};

use phdfs_client::internal::GatewayFile;
use phdfs_common::{
    ids::random_u64,
    limits::MAX_FILE_BYTES,
    stored::{
        Change, CompletedUpload, Condition, FileRecord, HistoryChange, ObjectChange, ObjectKey,
        ObjectMetadata, UploadedPart, part_path,
    },
    wire::history::Upload,
};
use s3s::{S3Request, S3Result, dto::*, s3_error};

use super::{
    access::Caller,
    bucket::{Bucket, parse_key},
    checksum::{Algorithm, Checksum, checksum_in, with_checksum},
    copy::source_of,
    error::{no_such_upload, to_s3},
    object::{Object, etag_of, headers_to_keep},
    payload::Payload,
    uploads::{OpenUpload, parse_id, show_id},
    write::{Purpose, WriteConditions, finish, new_file},
};

const MAX_PARTS: i32 = 10_000;
/// Of all but the last.
const MIN_PART_BYTES: u64 = 5 << 20;
/// These two are kept with an upload's headers until it is completed.
const ALGORITHM: &str = "x-amz-checksum-algorithm";
const CHECKSUM_TYPE: &str = "x-amz-checksum-type";

impl OpenUpload {
    fn setting(&self, name: &str) -> Option<&str> {
        self.upload.headers.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    fn algorithm(&self) -> S3Result<Option<Algorithm>> {
        self.setting(ALGORITHM).map(Algorithm::named).transpose()
    }
}

fn part_number(number: i32) -> S3Result<u16> {
    match number {
        1..=MAX_PARTS => Ok(number as u16),
        _ => Err(s3_error!(InvalidArgument, "a part's number is from 1 to {MAX_PARTS}")),
    }
}

fn is_composite(algorithm: Algorithm, kind: Option<&str>) -> S3Result<bool> {
    match (kind, algorithm) {
        (None | Some(ChecksumType::FULL_OBJECT), Algorithm::Crc64Nvme) => Ok(false),
        (Some(ChecksumType::FULL_OBJECT), _) if algorithm.crc().is_some() => Ok(false),
        (None | Some(ChecksumType::COMPOSITE), _) if algorithm != Algorithm::Crc64Nvme => Ok(true),
        _ => Err(s3_error!(InvalidRequest, "{} cannot have this checksum type", algorithm.name())),
    }
}

pub(super) async fn create(
    caller: &Caller,
    request: S3Request<CreateMultipartUploadInput>,
) -> S3Result<CreateMultipartUploadOutput> {
    let mut headers = headers_to_keep(&request.headers, &request.uri)?;
    let CreateMultipartUploadInput {
        bucket: name, key, checksum_algorithm, mut checksum_type, ..
    } = request.input;
    let (bucket, ObjectKey { path, is_marker }) = (caller.bucket(&name)?, parse_key(&key)?);
    if is_marker {
        return Err(s3_error!(
            InvalidArgument,
            "a key that ends in `/` is a directory, and has no parts"
        ));
    }
    if let Some(name) = &checksum_algorithm {
        let algorithm = Algorithm::named(name.as_str())?;
        let kind = match is_composite(algorithm, checksum_type.as_ref().map(ChecksumType::as_str))?
        {
            true => ChecksumType::COMPOSITE,
            false => ChecksumType::FULL_OBJECT,
        };
        headers.extend([(ALGORITHM.into(), algorithm.name()), (CHECKSUM_TYPE.into(), kind.into())]);
        checksum_type = Some(ChecksumType::from_static(kind));
    }
    let (dataset, id) = (bucket.writable()?, random_u64());
    bucket.refuse_early(&new_file(path.clone(), Condition::Overwrite)).await?;
    let start = Change::Object(ObjectChange::StartUpload { dataset: dataset.clone(), headers });
    bucket.in_upload(id, &path, false).connection().change(dataset, start).await.map_err(to_s3)?;
    Ok(CreateMultipartUploadOutput {
        bucket: Some(name),
        key: Some(key),
        upload_id: Some(show_id(id)),
        checksum_algorithm,
        checksum_type,
        ..Default::default()
    })
}

impl Bucket<'_> {
    async fn store_part(
        &self,
        open: OpenUpload,
        number: i32,
        mut payload: Payload,
    ) -> S3Result<(Option<ETag>, Option<Checksum>)> {
        let path = part_path(open.upload.id, part_number(number)?).try_into().map_err(to_s3)?;
        if let Some(algorithm) = open.algorithm()?
            && *payload.algorithm.get_or_insert(algorithm) != algorithm
        {
            return Err(s3_error!(InvalidRequest, "the upload's checksum is {}", algorithm.name()));
        }
        let client = self.in_upload(open.upload.id, &open.upload.path, false);
        let file = new_file(path, Condition::Overwrite);
        let stored = self
            .caller
            .store_alone(&client, (open.dataset, open.compresses), file, payload, Purpose::Part)
            .await?;
        Ok((etag_of(&stored), Checksum::kept_in(&stored.headers)))
    }

    /// The stored parts that a completion lists, with their numbers.
    async fn listed_parts(
        &self,
        open: &OpenUpload,
        listed: Vec<CompletedPart>,
    ) -> S3Result<Vec<(u16, FileRecord)>> {
        let numbers = listed.iter().map(|part| part_number(part.part_number.unwrap_or(0)));
        let numbers = numbers.collect::<S3Result<Vec<_>>>()?;
        if !numbers.is_sorted_by(|a, b| a < b) {
            return Err(s3_error!(InvalidPartOrder, "parts must be listed by number, each once"));
        }
        let paths = numbers.iter().map(|&number| part_path(open.upload.id, number).try_into());
        let paths: Vec<_> = paths.collect::<Result<_, _>>().map_err(to_s3)?;
        let nodes = self.caller.client().connection().namenodes.lookup(&open.stage(), &paths).await;
        let mut parts = Vec::new();
        for ((node, listed), number) in nodes.map_err(to_s3)?.into_iter().zip(listed).zip(numbers) {
            let (etag, declared) = (listed.e_tag.clone(), checksum_in!(listed));
            let is_listed = |part: &Object| {
                etag.is_some_and(|etag| etag.weak_cmp(&part.etag()))
                    && (declared.is_none() || declared == part.checksum())
            };
            let part = node.map(Object).filter(is_listed);
            let unknown = || {
                s3_error!(InvalidPart, "no part {number} with that ETag and checksum was uploaded")
            };
            parts.push((number, part.as_ref().and_then(Object::file).ok_or_else(unknown)?.clone()));
        }
        if let Some((number, _)) =
            parts.iter().rev().skip(1).find(|(_, part)| part.size < MIN_PART_BYTES)
        {
            return Err(s3_error!(
                EntityTooSmall,
                "part {number} is not the last, and has less than 5 MiB"
            ));
        }
        Ok(parts)
    }

    async fn complete(
        &self,
        open: OpenUpload,
        mut input: CompleteMultipartUploadInput,
    ) -> S3Result<Arc<ObjectMetadata>> {
        let listed = input
            .multipart_upload
            .take()
            .and_then(|upload| upload.parts)
            .filter(|parts| !parts.is_empty());
        let listed =
            listed.ok_or_else(|| s3_error!(MalformedXML, "an upload needs at least one part"))?;
        let parts = self.listed_parts(&open, listed).await?;
        let size: u64 = parts.iter().map(|(_, part)| part.size).sum();
        if size > MAX_FILE_BYTES {
            return Err(s3_error!(EntityTooLarge, "an object has at most 1 TiB"));
        } else if input.mpu_object_size.is_some_and(|declared| declared as u64 != size) {
            return Err(s3_error!(
                InvalidRequest,
                "the parts have {size} bytes, and not those declared"
            ));
        }
        let conditions = WriteConditions(input.if_match.take(), input.if_none_match.take());
        let condition = self.condition(&input.key, conditions).await?;
        let kind = input.checksum_type.take();
        let kind = open.setting(CHECKSUM_TYPE).or(kind.as_ref().map(ChecksumType::as_str));
        let checksum = joined_checksum(open.algorithm()?, kind, checksum_in!(input), &parts)?;

        let Upload { id, path, mut headers, .. } = open.upload;
        headers.retain(|(name, _)| name != ALGORITHM && name != CHECKSUM_TYPE);
        headers.extend(checksum.map(Checksum::header));
        let md5s: Vec<_> = parts.iter().filter_map(|(_, part)| part.object()?.md5).collect();
        let summary = |(number, part): &(u16, FileRecord)| UploadedPart {
            number: *number,
            size: part.size,
            crc: part.crc,
        };
        let upload = Some(CompletedUpload { id, parts: parts.iter().map(summary).collect() });
        let metadata = Arc::new(ObjectMetadata {
            md5: Some(fast_md5::digest(md5s.as_flattened())),
            headers,
            upload,
        });

        let mut writer =
            self.in_upload(id, &path, true).writer_to(open.dataset, &Default::default());
        let file = GatewayFile { object: Some(metadata.clone()), ..new_file(path, condition) };
        writer.join(file, parts.iter().flat_map(|(_, part)| part.file_pieces()).collect());
        finish(writer).await.map(|()| metadata)
    }
}

/// The checksum of the whole object, if its upload has an `algorithm` or its completion `declared` one.
fn joined_checksum(
    algorithm: Option<Algorithm>,
    kind: Option<&str>,
    declared: Option<Checksum>,
    parts: &[(u16, FileRecord)],
) -> S3Result<Option<Checksum>> {
    let Some(algorithm) = declared.as_ref().map(|checksum| checksum.algorithm).or(algorithm) else {
        return Ok(None);
    };
    let each = parts.iter().map(|(_, part)| {
        (part.object().and_then(|own| Checksum::kept_in(&own.headers)), part.size)
    });
    let checksum = Checksum::of_parts(algorithm, is_composite(algorithm, kind)?, each);
    let checksum = checksum
        .ok_or_else(|| s3_error!(InvalidRequest, "not all parts have a {}", algorithm.name()))?;
    declared.map(|declared| checksum.verify(&declared.value)).transpose()?;
    Ok(Some(checksum))
}

pub(super) async fn put_part(
    caller: &Caller,
    mut request: S3Request<UploadPartInput>,
) -> S3Result<UploadPartOutput> {
    let body = request.input.body.take();
    let (payload, input) = (Payload::of(&request, body)?, request.input);
    let bucket = caller.bucket(&input.bucket)?;
    let open = bucket.upload(&input.key, &input.upload_id).await?;
    let (e_tag, checksum) = bucket.store_part(open, input.part_number, payload).await?;
    Ok(with_checksum!(UploadPartOutput { e_tag, ..Default::default() }, checksum))
}

pub(super) async fn copy_part(
    caller: &Caller,
    request: S3Request<UploadPartCopyInput>,
) -> S3Result<UploadPartCopyOutput> {
    let input = request.input;
    let bucket = caller.bucket(&input.bucket)?;
    let open = bucket.upload(&input.key, &input.upload_id).await?;
    let source = source_of!(caller, input).await?;
    let size = source.object.size();
    let range = match input.copy_source_range.as_deref().map(Range::parse) {
        None => 0..size,
        Some(Ok(Range::Int { first, last: Some(last) })) if last < size => first..last + 1,
        Some(Ok(Range::Int { last: Some(_), .. })) => {
            return Err(s3_error!(InvalidRange, "the source has {size} bytes"));
        }
        Some(_) => {
            return Err(s3_error!(InvalidArgument, "the source's range must be bytes=FIRST-LAST"));
        }
    };
    let (e_tag, checksum) =
        bucket.store_part(open, input.part_number, source.read(range).await?).await?;
    let result = CopyPartResult {
        e_tag,
        last_modified: Some(SystemTime::now().into()),
        ..Default::default()
    };
    Ok(UploadPartCopyOutput {
        copy_part_result: Some(with_checksum!(result, checksum)),
        ..Default::default()
    })
}

pub(super) async fn complete(
    caller: &Caller,
    request: S3Request<CompleteMultipartUploadInput>,
) -> S3Result<CompleteMultipartUploadOutput> {
    let input = request.input;
    let (name, key) = (input.bucket.clone(), input.key.clone());
    let bucket = caller.bucket(&name)?;
    let metadata = match bucket.find_upload(&key, &input.upload_id).await? {
        Some(open) => bucket.complete(open, input).await?,
        // A client that did not get the first answer asks again.
        None => {
            let (id, found) = (parse_id(&input.upload_id)?, bucket.find(&key).await?);
            let metadata = found.and_then(|object| object.file()?.object().cloned());
            let is_same = |own: &Arc<ObjectMetadata>| {
                own.upload.as_ref().is_some_and(|upload| upload.id == id)
            };
            metadata.filter(is_same).ok_or_else(no_such_upload)?
        }
    };
    let checksum = Checksum::kept_in(&metadata.headers);
    let output = CompleteMultipartUploadOutput {
        location: Some(request.uri.path().into()),
        bucket: Some(name),
        key: Some(key),
        e_tag: etag_of(&metadata),
        checksum_type: checksum.as_ref().map(Checksum::kind),
        ..Default::default()
    };
    Ok(with_checksum!(output, checksum))
}

pub(super) async fn abort(
    caller: &Caller,
    request: S3Request<AbortMultipartUploadInput>,
) -> S3Result<AbortMultipartUploadOutput> {
    let input = request.input;
    let bucket = caller.bucket(&input.bucket)?;
    let OpenUpload { dataset, upload, .. } = bucket.upload(&input.key, &input.upload_id).await?;
    let end =
        Change::History(HistoryChange::End { dataset: dataset.name.clone(), is_to_resume: false });
    let client = bucket.in_upload(upload.id, &upload.path, false);
    client.connection().change(&dataset.name, end).await.map(|_| Default::default()).map_err(to_s3)
}
