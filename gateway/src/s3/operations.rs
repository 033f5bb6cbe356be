//! The operations that are served. `s3s` answers `NotImplemented` to all others.

use s3s::{S3, S3Request, S3Response, S3Result, dto::*};

use super::{access::Callers, buckets, copy, delete, list, multipart, read, uploads, write};

pub(super) struct Operations(pub Callers);

/// The handlers of the first list give an output, and those of the second a whole response.
macro_rules! serve {
    (
        { $($name:ident($input:ty) -> $output:ty = $handler:path,)* }
        { $($read:ident($read_input:ty) -> $read_output:ty = $reader:path,)* }
    ) => {
        #[async_trait::async_trait]
        impl S3 for Operations {
            $(async fn $name(&self, request: S3Request<$input>) -> S3Result<S3Response<$output>> {
                let caller = self.0.of(request.credentials.as_ref(), request.service.as_deref()).await?;
                $handler(&caller, request).await.map(S3Response::new)
            })*
            $(async fn $read(&self, request: S3Request<$read_input>) -> S3Result<S3Response<$read_output>> {
                let caller = self.0.of(request.credentials.as_ref(), request.service.as_deref()).await?;
                $reader(&caller, request).await
            })*
        }
    };
}

serve! {
    {
        create_bucket(CreateBucketInput) -> CreateBucketOutput = buckets::create,
        delete_bucket(DeleteBucketInput) -> DeleteBucketOutput = buckets::delete,
        head_bucket(HeadBucketInput) -> HeadBucketOutput = buckets::head,
        list_buckets(ListBucketsInput) -> ListBucketsOutput = buckets::list,
        get_bucket_location(GetBucketLocationInput) -> GetBucketLocationOutput = buckets::location,
        get_bucket_versioning(GetBucketVersioningInput) -> GetBucketVersioningOutput = buckets::versioning,
        get_object_tagging(GetObjectTaggingInput) -> GetObjectTaggingOutput = read::tags,
        put_object(PutObjectInput) -> PutObjectOutput = write::put,
        copy_object(CopyObjectInput) -> CopyObjectOutput = copy::copy,
        delete_object(DeleteObjectInput) -> DeleteObjectOutput = delete::one,
        delete_objects(DeleteObjectsInput) -> DeleteObjectsOutput = delete::many,
        list_objects(ListObjectsInput) -> ListObjectsOutput = list::objects,
        list_objects_v2(ListObjectsV2Input) -> ListObjectsV2Output = list::objects_v2,
        list_object_versions(ListObjectVersionsInput) -> ListObjectVersionsOutput = list::versions,
        create_multipart_upload(CreateMultipartUploadInput) -> CreateMultipartUploadOutput = multipart::create,
        upload_part(UploadPartInput) -> UploadPartOutput = multipart::put_part,
        upload_part_copy(UploadPartCopyInput) -> UploadPartCopyOutput = multipart::copy_part,
        complete_multipart_upload(CompleteMultipartUploadInput) -> CompleteMultipartUploadOutput = multipart::complete,
        abort_multipart_upload(AbortMultipartUploadInput) -> AbortMultipartUploadOutput = multipart::abort,
        list_parts(ListPartsInput) -> ListPartsOutput = uploads::list_parts,
        list_multipart_uploads(ListMultipartUploadsInput) -> ListMultipartUploadsOutput = uploads::list,
    }
    {
        get_object(GetObjectInput) -> GetObjectOutput = read::get,
        head_object(HeadObjectInput) -> HeadObjectOutput = read::head,
    }
}
