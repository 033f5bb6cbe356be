//! Storing an object. It appears whole once all its bytes are checked and on disk, or not at all.

use std::sync::Arc;

use bytes::Bytes;
use futures::stream;
use phdfs_client::{Client, FileWriter, WriteOptions, Writer, internal::GatewayFile};
use phdfs_common::{
    path::InnerPath,
    stored::{
        Attributes, Change, Commit, Condition, DatasetRecord, Headers, MARKER_BIT, NewFile, Node,
        ObjectKey, ObjectMetadata,
    },
    wire::{
        Refusal,
        change::Outcome,
        namenode::{Describe, Description},
    },
};
use s3s::{
    S3Error, S3Request, S3Result,
    dto::{ETagCondition, PutObjectInput, PutObjectOutput},
    s3_error,
};
use tokio::task::spawn_blocking;

use super::{
    access::Caller,
    bucket::{Bucket, parse_key},
    checksum::{Checksum, with_checksum},
    error::{precondition_failed, to_s3},
    object::{etag_of, headers_to_keep, new_attributes},
    payload::Payload,
};
use crate::shared::{
    batches::{MAX_SMALL_FILE_BYTES, SmallFile, Verdict},
    upload::BLOCK_BYTES,
};

/// What one turn of the hashing thread gets.
const HASH_BYTES: usize = 1 << 20;

/// A write's `If-Match` and `If-None-Match`.
pub(super) struct WriteConditions(pub Option<ETagCondition>, pub Option<ETagCondition>);

/// What an uploaded file is for.
pub(super) enum Purpose {
    Object(Headers),
    /// It needs no content hash, since the object that it joins has none.
    Part,
}

pub(super) async fn put(
    caller: &Caller,
    mut request: S3Request<PutObjectInput>,
) -> S3Result<PutObjectOutput> {
    let body = request.input.body.take();
    let payload = Payload::of(&request, body)?;
    let headers = headers_to_keep(&request.headers, &request.uri)?;
    let PutObjectInput { bucket, key, if_match, if_none_match, .. } = request.input;
    let conditions = WriteConditions(if_match, if_none_match);
    let stored = caller.bucket(&bucket)?.store(&key, conditions, payload, headers).await?;
    let checksum = Checksum::kept_in(&stored.headers);
    let checksum_type = checksum.as_ref().map(Checksum::kind);
    let output = PutObjectOutput { e_tag: etag_of(&stored), checksum_type, ..Default::default() };
    Ok(with_checksum!(output, checksum))
}

pub(super) fn new_file(path: InnerPath, condition: Condition) -> GatewayFile {
    GatewayFile { path, attributes: new_attributes(0o644), condition, object: None }
}

impl Bucket<'_> {
    /// What the commit must find at `key`, for `conditions` to hold at that moment.
    pub async fn condition(&self, key: &str, conditions: WriteConditions) -> S3Result<Condition> {
        let (wanted, unwanted) = match conditions {
            WriteConditions(None, None) => return Ok(Condition::Overwrite),
            WriteConditions(None, Some(ETagCondition::Any)) => return Ok(Condition::Absent),
            WriteConditions(wanted, unwanted) => (wanted, unwanted),
        };
        let found = match wanted {
            Some(_) => Some(self.require(key).await?),
            None => self.find(key).await?,
        };
        let Some(old) = found else { return Ok(Condition::Absent) };
        let holds = wanted.is_none_or(|tag| old.matches(&tag))
            && !unwanted.is_some_and(|tag| old.matches(&tag));
        let file = old.file().filter(|_| holds).ok_or_else(precondition_failed)?;
        Ok(Condition::Unchanged { written: file.written })
    }

    async fn describe(&self) -> S3Result<Description> {
        self.caller.ask(Describe { dataset: self.writable()?.clone() }).await.map_err(to_s3)
    }

    pub async fn dataset(&self) -> S3Result<DatasetRecord> {
        Ok(self.describe().await?.record)
    }

    pub async fn store(
        &self,
        key: &str,
        conditions: WriteConditions,
        mut payload: Payload,
        headers: Headers,
    ) -> S3Result<Arc<ObjectMetadata>> {
        let (dataset, ObjectKey { path, is_marker }) = (self.writable()?, parse_key(key)?);
        if is_marker {
            return self.store_marker(path, conditions, payload).await;
        }
        let mut header = new_file(path, self.condition(key, conditions).await?);
        if payload.len > MAX_SMALL_FILE_BYTES as u64 {
            self.refuse_early(&header).await?;
            return self.store_large(header, payload, headers).await;
        }
        let _permits = self.caller.budgets.small_uploads.reserve(payload.len).await?;
        let (mut contents, mut digests) =
            (Vec::with_capacity(payload.len as usize), payload.digests());
        while let Some(bytes) = payload.next().await? {
            contents.extend_from_slice(&bytes);
        }
        digests.update(&contents);
        let metadata = payload.verify(digests, headers)?;
        header.object = Some(metadata.clone());
        let file = Arc::new(SmallFile { header, contents, _permits });
        match self.caller.batches.store(dataset, file.clone()).await.map_err(to_s3)? {
            Verdict::Stored => Ok(metadata),
            Verdict::AlreadyThere => Err(precondition_failed()),
            Verdict::Unknown => Err(s3_error!(ServiceUnavailable, "the gateway is stopping")),
            Verdict::BatchOverQuota => {
                let contents = stream::iter([Ok(Bytes::from(file.contents.clone()))]);
                let (alone, headers) =
                    (Payload::new(contents, payload.len), metadata.headers.clone());
                self.store_large(file.header.clone(), alone, headers).await
            }
        }
    }

    /// Refuses before a long upload what its commit would refuse after it.
    pub async fn refuse_early(&self, file: &GatewayFile) -> S3Result<()> {
        let mut path = file.path.clone();
        loop {
            let shown = self.path(path.clone()).to_string();
            return match (self.node(path.clone()).await?, path == file.path) {
                (Some(Node::Dir(_)), true) => Err(to_s3(Refusal::IsDirectory(shown))),
                (Some(Node::File(_)), false) => Err(to_s3(Refusal::NotDirectory(shown))),
                (Some(_), true) if file.condition == Condition::Absent => {
                    Err(precondition_failed())
                }
                (Some(_), _) => Ok(()),
                (None, _) => {
                    path =
                        path.split().unwrap_or_default().0.to_owned().try_into().map_err(to_s3)?;
                    continue;
                }
            };
        }
    }

    async fn store_large(
        &self,
        file: GatewayFile,
        payload: Payload,
        headers: Headers,
    ) -> S3Result<Arc<ObjectMetadata>> {
        let client =
            self.caller.client().as_command(&format!("S3 put {}", self.path(file.path.clone())));
        let Description { record, compresses, .. } = self.describe().await?;
        self.caller
            .store_alone(&client, (record, compresses), file, payload, Purpose::Object(headers))
            .await
    }

    /// A folder marker is a directory, so it keeps no bytes and no headers.
    async fn store_marker(
        &self,
        path: InnerPath,
        conditions: WriteConditions,
        mut payload: Payload,
    ) -> S3Result<Arc<ObjectMetadata>> {
        if payload.len > 0 {
            return Err(s3_error!(
                InvalidArgument,
                "a key that ends in `/` is a directory, and must be empty"
            ));
        } else if !matches!(conditions, WriteConditions(None, None)) {
            return Err(s3_error!(
                NotImplemented,
                "a folder marker cannot be written on a condition"
            ));
        }
        while payload.next().await?.is_some() {}
        let metadata = payload.verify(payload.digests(), Headers::new())?;
        let summary = format!("S3 put {}/", self.path(path.clone()));
        self.commit(&summary, vec![(path, new_attributes(0o755 | MARKER_BIT))], Vec::new()).await?;
        Ok(metadata)
    }

    /// Commits what needs no new block.
    pub async fn commit(
        &self,
        summary: &str,
        dirs: Vec<(InnerPath, Attributes)>,
        files: Vec<NewFile>,
    ) -> S3Result<()> {
        let record = self.dataset().await?;
        let client = self.caller.client().as_command(summary);
        let commit =
            Change::Commit(Commit { dataset: record.current.dataset, block: None, dirs, files });
        let outcome = client.connection().change(&record.name, commit).await;
        let Outcome::Committed(committed) = outcome.map_err(to_s3)? else {
            return Err(s3_error!(InternalError));
        };
        match committed.refused_dirs.into_iter().chain(committed.refused_files).next() {
            Some((_, refusal)) => Err(to_s3(refusal)),
            None if committed.already_stored.is_empty() => Ok(()),
            None => Err(precondition_failed()),
        }
    }
}

impl Caller {
    /// Stores a file in blocks of its own, as a command of `client`.
    pub async fn store_alone(
        &self,
        client: &Client,
        (dataset, compresses): (DatasetRecord, bool),
        file: GatewayFile,
        payload: Payload,
        purpose: Purpose,
    ) -> S3Result<Arc<ObjectMetadata>> {
        // Its bytes wait to be hashed beside those in its piles.
        let hashed = payload.len.min(2 * HASH_BYTES as u64);
        let _permit = self.budgets.large_uploads.reserve(payload.len + hashed).await?;
        let mut writer = client.writer_to(
            dataset,
            &WriteOptions::default().block_bytes(BLOCK_BYTES).compress(compresses),
        );
        writer.share_memory(&self.budgets.spare);
        let mut file = writer.create_for_gateway(file);
        let headers = match purpose {
            Purpose::Object(headers) => headers,
            Purpose::Part => {
                file.skip_hash();
                Headers::new()
            }
        };
        match fill(file, payload, headers).await {
            Ok(metadata) => finish(writer).await.map(|()| metadata),
            Err(error) => {
                // If this fails, the writer's lease runs out by itself.
                let _ = writer.abort().await;
                Err(error)
            }
        }
    }
}

/// MD5 costs as much as all the rest, so it runs on another thread meanwhile.
async fn fill(
    mut file: FileWriter<'_>,
    mut payload: Payload,
    headers: Headers,
) -> S3Result<Arc<ObjectMetadata>> {
    let digests = payload.digests();
    let (mut hashing, mut has_ended) = (spawn_blocking(|| digests), false);
    while !has_ended {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < HASH_BYTES && !has_ended {
            let next = payload.next().await?;
            has_ended = next.is_none();
            bytes += next.as_ref().map_or(0, Bytes::len);
            batch.extend(next);
        }
        let (mut digests, to_hash) =
            (hashing.await.map_err(S3Error::internal_error)?, batch.clone());
        hashing = spawn_blocking(move || {
            to_hash.iter().for_each(|bytes| digests.update(bytes));
            digests
        });
        for bytes in batch {
            file.write(&bytes).await.map_err(to_s3)?;
        }
    }
    let digests = hashing.await.map_err(S3Error::internal_error)?;
    let metadata = payload.verify(digests, headers)?;
    file.set_object(metadata.clone());
    file.finish().await.map_err(to_s3)?;
    Ok(metadata)
}

/// Commits a writer's one file.
pub(super) async fn finish(writer: Writer) -> S3Result<()> {
    let report = writer.finish().await.and_then(|report| report.into_result()).map_err(to_s3)?;
    // A writer skips a file that is there with the same contents, where `If-None-Match` must fail.
    if report.already_there == 0 { Ok(()) } else { Err(precondition_failed()) }
}
