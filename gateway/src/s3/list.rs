//! The three forms in which S3 lists objects.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use phdfs_common::{stored::ADMIN, wire::namenode::Describe};
use s3s::{S3Request, S3Result, dto::*, s3_error};

use super::{
    access::{Caller, owner},
    bucket,
    error::to_s3,
    listing::{Page, Query},
};

const MAX_KEYS: i32 = 1000;
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'*');

/// What every listing is asked with.
pub(super) struct Terms {
    prefix: String,
    delimiter: Option<String>,
    pub encoding: Option<EncodingType>,
    pub max_keys: i32,
}

impl Terms {
    pub fn new(
        prefix: Option<String>,
        delimiter: Option<String>,
        encoding: Option<EncodingType>,
        max_keys: Option<i32>,
    ) -> S3Result<Self> {
        if encoding.as_ref().is_some_and(|encoding| encoding.as_str() != EncodingType::URL) {
            return Err(s3_error!(InvalidArgument, "the only encoding-type is url"));
        }
        let delimiter = delimiter.filter(|delimiter| !delimiter.is_empty());
        Ok(Self {
            prefix: prefix.unwrap_or_default(),
            delimiter,
            encoding,
            max_keys: page_size(max_keys)?,
        })
    }

    pub fn query<'a>(&'a self, after: &'a str) -> Query<'a> {
        let delimiter = self.delimiter.as_deref().unwrap_or_default();
        Query { prefix: &self.prefix, delimiter, after, max_keys: self.max_keys as usize }
    }

    /// A key or a part of one, as the answer has it.
    pub fn encode(&self, key: &str) -> String {
        if self.encoding.is_some() {
            utf8_percent_encode(key, ESCAPED).to_string()
        } else {
            key.into()
        }
    }

    pub fn prefix(&self) -> Option<String> {
        Some(self.encode(&self.prefix))
    }

    pub fn delimiter(&self) -> Option<String> {
        Some(self.encode(self.delimiter.as_ref()?))
    }

    pub fn common_prefixes(&self, prefixes: &[String]) -> Option<Vec<CommonPrefix>> {
        Some(
            prefixes
                .iter()
                .map(|prefix| CommonPrefix { prefix: Some(self.encode(prefix)) })
                .collect(),
        )
    }

    fn objects(&self, page: &Page, owner: Option<Owner>) -> Vec<Object> {
        let objects = page.objects.iter().map(|(key, object)| Object {
            key: Some(self.encode(key)),
            e_tag: Some(object.etag()),
            size: Some(object.size() as i64),
            last_modified: Some(object.last_modified()),
            storage_class: Some(ObjectStorageClass::from_static(ObjectStorageClass::STANDARD)),
            owner: owner.clone(),
            ..Default::default()
        });
        objects.collect()
    }
}

pub(super) fn page_size(asked: Option<i32>) -> S3Result<i32> {
    match asked.unwrap_or(MAX_KEYS) {
        ..0 => Err(s3_error!(InvalidArgument, "a page cannot have a negative size")),
        asked => Ok(asked.min(MAX_KEYS)),
    }
}

/// All objects belong to their dataset's owner.
async fn owner_of(bucket: &bucket::Bucket<'_>) -> S3Result<Option<Owner>> {
    let found = bucket.caller.ask(Describe { dataset: bucket.tree.dataset.clone() }).await;
    Ok(Some(owner(found.map_err(to_s3)?.record.access.owner.as_deref().unwrap_or(ADMIN))))
}

pub(super) async fn objects(
    caller: &Caller,
    request: S3Request<ListObjectsInput>,
) -> S3Result<ListObjectsOutput> {
    let input = request.input;
    let terms = Terms::new(input.prefix, input.delimiter, input.encoding_type, input.max_keys)?;
    let (bucket, marker) = (caller.bucket(&input.bucket)?, input.marker.unwrap_or_default());
    let query = terms.query(&marker);
    let (page, owner) = tokio::try_join!(bucket.list(&query), owner_of(&bucket))?;
    Ok(ListObjectsOutput {
        name: Some(input.bucket),
        prefix: terms.prefix(),
        delimiter: terms.delimiter(),
        marker: Some(terms.encode(&marker)),
        next_marker: page.resume_after().map(|last| terms.encode(last)),
        is_truncated: Some(page.is_truncated),
        contents: Some(terms.objects(&page, owner)),
        common_prefixes: terms.common_prefixes(&page.prefixes),
        max_keys: Some(terms.max_keys),
        encoding_type: terms.encoding,
        ..Default::default()
    })
}

pub(super) async fn objects_v2(
    caller: &Caller,
    request: S3Request<ListObjectsV2Input>,
) -> S3Result<ListObjectsV2Output> {
    let input = request.input;
    let terms = Terms::new(input.prefix, input.delimiter, input.encoding_type, input.max_keys)?;
    let after = match input.continuation_token.as_deref() {
        None | Some("") => input.start_after.clone().unwrap_or_default(),
        Some(token) => {
            let key = BASE64_URL_SAFE_NO_PAD.decode(token).ok().and_then(|key| key.try_into().ok());
            key.ok_or_else(|| {
                s3_error!(InvalidArgument, "the continuation token is not one of this server's")
            })?
        }
    };
    let bucket = caller.bucket(&input.bucket)?;
    let page = bucket.list(&terms.query(&after)).await?;
    let owner = if input.fetch_owner == Some(true) { owner_of(&bucket).await? } else { None };
    Ok(ListObjectsV2Output {
        name: Some(input.bucket),
        prefix: terms.prefix(),
        delimiter: terms.delimiter(),
        start_after: input.start_after.map(|key| terms.encode(&key)),
        continuation_token: input.continuation_token,
        next_continuation_token: page
            .resume_after()
            .map(|last| BASE64_URL_SAFE_NO_PAD.encode(last)),
        is_truncated: Some(page.is_truncated),
        key_count: Some((page.objects.len() + page.prefixes.len()) as i32),
        contents: Some(terms.objects(&page, owner)),
        common_prefixes: terms.common_prefixes(&page.prefixes),
        max_keys: Some(terms.max_keys),
        encoding_type: terms.encoding,
        ..Default::default()
    })
}

/// As in any bucket without versioning, each object has the one version `null`. Tools list these
/// to empty a bucket.
pub(super) async fn versions(
    caller: &Caller,
    request: S3Request<ListObjectVersionsInput>,
) -> S3Result<ListObjectVersionsOutput> {
    let input = request.input;
    let terms = Terms::new(input.prefix, input.delimiter, input.encoding_type, input.max_keys)?;
    let (bucket, marker) = (caller.bucket(&input.bucket)?, input.key_marker.unwrap_or_default());
    let page = bucket.list(&terms.query(&marker)).await?;
    let versions = terms.objects(&page, owner_of(&bucket).await?).into_iter().map(|object| {
        let Object { key, e_tag, size, last_modified, owner, .. } = object;
        let (version_id, is_latest) = (Some("null".into()), Some(true));
        ObjectVersion {
            key,
            e_tag,
            size,
            last_modified,
            owner,
            version_id,
            is_latest,
            ..Default::default()
        }
    });
    Ok(ListObjectVersionsOutput {
        name: Some(input.bucket),
        prefix: terms.prefix(),
        delimiter: terms.delimiter(),
        key_marker: Some(terms.encode(&marker)),
        next_key_marker: page.resume_after().map(|last| terms.encode(last)),
        next_version_id_marker: page.is_truncated.then(|| "null".into()),
        is_truncated: Some(page.is_truncated),
        versions: Some(versions.collect()),
        common_prefixes: terms.common_prefixes(&page.prefixes),
        max_keys: Some(terms.max_keys),
        encoding_type: terms.encoding,
        ..Default::default()
    })
}
