//! Making, finding, listing and deleting buckets.

use phdfs_client::ErrorKind;
use phdfs_common::stored::{ADMIN, Right};
use s3s::{S3Request, S3Result, dto::*, path::check_bucket_name, s3_error};

use super::{
    access::{Caller, owner},
    bucket::SNAPSHOT_SEPARATOR,
    error::to_s3,
};

/// Clients want one. A request may be signed for any.
const REGION: &str = "us-east-1";

pub(super) async fn create(
    caller: &Caller,
    request: S3Request<CreateBucketInput>,
) -> S3Result<CreateBucketOutput> {
    let name = request.input.bucket;
    let bucket = caller.bucket(&name)?;
    let exists = match bucket.check().await {
        Err(error) if *error.code() == s3s::S3ErrorCode::AccessDenied => {
            return Err(s3_error!(BucketAlreadyExists, "another user has /{name}"));
        }
        found => found.is_ok(),
    };
    if !exists {
        if !check_bucket_name(&name)
            || [SNAPSHOT_SEPARATOR, ".-", "-."].iter().any(|bad| name.contains(bad))
        {
            return Err(s3_error!(
                InvalidBucketName,
                "a new bucket's name is a host name with 3 to 63 of a-z, 0-9, `.` and `-`, and no `{SNAPSHOT_SEPARATOR}`"
            ));
        }
        match caller.client().create_dir(&format!("/{name}")).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => return made.map(|()| Default::default()).map_err(to_s3),
        }
    }
    // As at Amazon in this region, the owner may ask again. Tools do, before they upload, and take
    // `BucketAlreadyOwnedByYou` for leave to go on.
    let (access, user) = (bucket.dataset().await?.access, caller.client().user());
    if user == ADMIN || access.allows(user, Right::Own) {
        Ok(Default::default())
    } else if access.allows(user, Right::Write) {
        Err(s3_error!(BucketAlreadyOwnedByYou, "/{name} exists, and you may write to it"))
    } else {
        Err(s3_error!(BucketAlreadyExists, "another user has /{name}"))
    }
}

pub(super) async fn delete(
    caller: &Caller,
    request: S3Request<DeleteBucketInput>,
) -> S3Result<DeleteBucketOutput> {
    let path = format!("/{}", caller.bucket(&request.input.bucket)?.writable()?);
    caller.client().remove_dir(&path).await.map(|()| Default::default()).map_err(to_s3)
}

pub(super) async fn head(
    caller: &Caller,
    request: S3Request<HeadBucketInput>,
) -> S3Result<HeadBucketOutput> {
    caller.bucket(&request.input.bucket)?.check().await?;
    Ok(HeadBucketOutput { bucket_region: Some(REGION.into()), ..Default::default() })
}

/// An empty location stands for [`REGION`].
pub(super) async fn location(
    caller: &Caller,
    request: S3Request<GetBucketLocationInput>,
) -> S3Result<GetBucketLocationOutput> {
    caller.bucket(&request.input.bucket)?.check().await.map(|()| Default::default())
}

/// An empty answer says that the bucket has never had versions.
pub(super) async fn versioning(
    caller: &Caller,
    request: S3Request<GetBucketVersioningInput>,
) -> S3Result<GetBucketVersioningOutput> {
    caller.bucket(&request.input.bucket)?.check().await.map(|()| Default::default())
}

/// The datasets that the caller may read.
pub(super) async fn list(
    caller: &Caller,
    request: S3Request<ListBucketsInput>,
) -> S3Result<ListBucketsOutput> {
    let ListBucketsInput { prefix, continuation_token, max_buckets, .. } = request.input;
    let datasets = caller.client().list("/").await.map_err(to_s3)?;
    let datasets = datasets.after(&continuation_token.unwrap_or_default()).collect().await;
    let mut buckets = Vec::new();
    for dataset in datasets.map_err(to_s3)? {
        let name = &dataset.path[1..];
        if name.starts_with(prefix.as_deref().unwrap_or_default()) {
            let creation_date = Some(dataset.mtime.into());
            buckets.push(Bucket { name: Some(name.into()), creation_date, bucket_region: None });
        }
    }
    let most = max_buckets.map_or(usize::MAX, |most| most.max(1) as usize);
    let continuation_token =
        (buckets.len() > most).then(|| buckets[most - 1].name.clone()).flatten();
    buckets.truncate(most);
    let owner = Some(owner(caller.client().user()));
    Ok(ListBucketsOutput { buckets: Some(buckets), continuation_token, owner, prefix })
}
