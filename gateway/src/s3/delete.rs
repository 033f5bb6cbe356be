//! Deleting objects. Undo keeps them, as it does whatever else is deleted.

use phdfs_common::stored::{Change, ObjectChange};
use s3s::{
    S3Request, S3Result,
    dto::{
        DeleteObjectInput, DeleteObjectOutput, DeleteObjectsInput, DeleteObjectsOutput,
        DeletedObject,
    },
    s3_error,
};

use super::{
    access::Caller,
    bucket::{Bucket, parse_key},
    error::to_s3,
};

const MAX_KEYS: usize = 1000;

impl Bucket<'_> {
    /// Deletes all in one step. A key that cannot be a path names nothing, and so is gone already.
    async fn delete(&self, keys: &[String]) -> S3Result<()> {
        let (dataset, keys) =
            (self.writable()?, keys.iter().filter_map(|key| parse_key(key).ok()).collect());
        let change = Change::Object(ObjectChange::Delete { dataset: dataset.clone(), keys });
        self.caller.client().connection().change(dataset, change).await.map(drop).map_err(to_s3)
    }
}

pub(super) async fn one(
    caller: &Caller,
    request: S3Request<DeleteObjectInput>,
) -> S3Result<DeleteObjectOutput> {
    let input = request.input;
    caller.bucket(&input.bucket)?.delete(&[input.key]).await?;
    Ok(Default::default())
}

pub(super) async fn many(
    caller: &Caller,
    request: S3Request<DeleteObjectsInput>,
) -> S3Result<DeleteObjectsOutput> {
    let DeleteObjectsInput { bucket, delete, .. } = request.input;
    if delete.objects.len() > MAX_KEYS {
        return Err(s3_error!(MalformedXML, "one request deletes at most {MAX_KEYS} keys"));
    }
    for object in &delete.objects {
        let has_condition =
            object.e_tag.is_some() || object.last_modified_time.is_some() || object.size.is_some();
        if has_condition || object.version_id.as_ref().is_some_and(|version| version != "null") {
            return Err(s3_error!(NotImplemented, "a delete can have no condition and no version"));
        }
    }
    let keys: Vec<_> = delete.objects.into_iter().map(|object| object.key).collect();
    caller.bucket(&bucket)?.delete(&keys).await?;
    let deleted =
        keys.into_iter().map(|key| DeletedObject { key: Some(key), ..Default::default() });
    let deleted = (delete.quiet != Some(true)).then(|| deleted.collect());
    Ok(DeleteObjectsOutput { deleted, ..Default::default() })
}
