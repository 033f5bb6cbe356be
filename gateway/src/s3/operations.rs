//! The operations that are served. `s3s` answers `NotImplemented` to all others.

use s3s::{S3, S3Request, S3Response, S3Result, dto::*};

use super::{
    access::Callers, buckets, copy, delete, list, multipart, read, screen::check_terms, uploads,
    write,
};

pub(super) struct Operations(pub Callers);

const LIST: &str = "prefix delimiter encoding-type";
const PART: &str = "uploadId partNumber";
const WRITE: &str = "if-match if-none-match";
const READ: &str =
    "partNumber versionId if-match if-none-match if-modified-since if-unmodified-since";
const OVERRIDES: &str = "response-cache-control response-content-disposition response-content-encoding \
    response-content-language response-content-type response-expires";

/// Each operation has its handler, and the query parameters and conditions that this honours. The
/// handlers of the first list give an output, and those of the second a whole response.
macro_rules! serve {
    (
        { $($name:ident($input:ty) -> $output:ty = $handler:path, $terms:expr;)* }
        { $($read:ident($read_input:ty) -> $read_output:ty = $reader:path, $read_terms:expr;)* }
    ) => {
        #[async_trait::async_trait]
        impl S3 for Operations {
            $(async fn $name(&self, request: S3Request<$input>) -> S3Result<S3Response<$output>> {
                let caller = self.0.of(request.credentials.as_ref(), request.service.as_deref()).await?;
                check_terms(&request.uri, &request.headers, &$terms)?;
                $handler(&caller, request).await.map(S3Response::new)
            })*
            $(async fn $read(&self, request: S3Request<$read_input>) -> S3Result<S3Response<$read_output>> {
                let caller = self.0.of(request.credentials.as_ref(), request.service.as_deref()).await?;
                check_terms(&request.uri, &request.headers, &$read_terms)?;
                $reader(&caller, request).await
            })*
        }
    };
}

serve! {
    {
        create_bucket(CreateBucketInput) -> CreateBucketOutput = buckets::create, [];
        delete_bucket(DeleteBucketInput) -> DeleteBucketOutput = buckets::delete, [];
        head_bucket(HeadBucketInput) -> HeadBucketOutput = buckets::head, [];
        list_buckets(ListBucketsInput) -> ListBucketsOutput
            = buckets::list, ["prefix max-buckets continuation-token bucket-region"];
        get_bucket_location(GetBucketLocationInput) -> GetBucketLocationOutput
            = buckets::location, ["location"];
        get_bucket_versioning(GetBucketVersioningInput) -> GetBucketVersioningOutput
            = buckets::versioning, ["versioning"];
        get_object_tagging(GetObjectTaggingInput) -> GetObjectTaggingOutput
            = read::tags, ["tagging versionId"];
        put_object(PutObjectInput) -> PutObjectOutput = write::put, [WRITE];
        copy_object(CopyObjectInput) -> CopyObjectOutput = copy::copy, [WRITE];
        delete_object(DeleteObjectInput) -> DeleteObjectOutput = delete::one, ["versionId"];
        delete_objects(DeleteObjectsInput) -> DeleteObjectsOutput = delete::many, ["delete"];
        list_objects(ListObjectsInput) -> ListObjectsOutput
            = list::objects, [LIST, "max-keys marker"];
        list_objects_v2(ListObjectsV2Input) -> ListObjectsV2Output
            = list::objects_v2, [LIST, "max-keys list-type continuation-token start-after fetch-owner"];
        list_object_versions(ListObjectVersionsInput) -> ListObjectVersionsOutput
            = list::versions, [LIST, "max-keys versions key-marker version-id-marker"];
        create_multipart_upload(CreateMultipartUploadInput) -> CreateMultipartUploadOutput
            = multipart::create, ["uploads"];
        upload_part(UploadPartInput) -> UploadPartOutput = multipart::put_part, [PART];
        upload_part_copy(UploadPartCopyInput) -> UploadPartCopyOutput
            = multipart::copy_part, [PART];
        complete_multipart_upload(CompleteMultipartUploadInput) -> CompleteMultipartUploadOutput
            = multipart::complete, [WRITE, "uploadId"];
        abort_multipart_upload(AbortMultipartUploadInput) -> AbortMultipartUploadOutput
            = multipart::abort, ["uploadId"];
        list_parts(ListPartsInput) -> ListPartsOutput
            = uploads::list_parts, ["uploadId max-parts part-number-marker"];
        list_multipart_uploads(ListMultipartUploadsInput) -> ListMultipartUploadsOutput
            = uploads::list, [LIST, "uploads max-uploads key-marker upload-id-marker"];
    }
    {
        get_object(GetObjectInput) -> GetObjectOutput = read::get, [READ, OVERRIDES];
        head_object(HeadObjectInput) -> HeadObjectOutput = read::head, [READ, OVERRIDES];
    }
}
