//! Refusing what the gateway would otherwise only seem to do.
//!
//! S3 asks for encryption, locks, tags and ACLs through headers and query parameters, and a server
//! that ignores one reports a false success. So only those that are known to be honoured, or to be
//! harmless, get through.

use std::borrow::Cow;

use axum::http::{HeaderMap, Method, Request, Uri, header};
use s3s::{S3Result, s3_error};

const MAX_PRESIGNED_SECONDS: u64 = 7 * 24 * 60 * 60;

/// Each after `x-amz-`, as a header or in the query.
const AMZ_NAMES: &[&str] = &[
    "algorithm",
    "api-version",
    "bypass-governance-retention",
    "checksum-algorithm",
    "checksum-crc32",
    "checksum-crc32c",
    "checksum-crc64nvme",
    "checksum-mode",
    "checksum-sha1",
    "checksum-sha256",
    "checksum-type",
    "content-sha256",
    "copy-source",
    "copy-source-if-match",
    "copy-source-if-modified-since",
    "copy-source-if-none-match",
    "copy-source-if-unmodified-since",
    "copy-source-range",
    "credential",
    "date",
    "decoded-content-length",
    "expires",
    "metadata-directive",
    "mp-object-size",
    "object-annotation-directive",
    "optional-object-attributes",
    "request-payer",
    "sdk-checksum-algorithm",
    "security-token",
    "signature",
    "signedheaders",
    "tagging-directive",
    "te",
    "trailer",
    "user-agent",
];
/// Those that may have only the values which ask for nothing.
const AMZ_DEFAULTS: &[(&str, &[&str])] = &[
    ("acl", &["", "private", "bucket-owner-full-control"]),
    ("bucket-object-lock-enabled", &["false"]),
    ("object-ownership", &["BucketOwnerEnforced"]),
    ("storage-class", &["STANDARD"]),
    ("tagging", &[""]),
];
/// The headers that only some operations honour.
const CONDITIONAL_HEADERS: [&str; 5] =
    ["content-range", "if-match", "if-modified-since", "if-none-match", "if-unmodified-since"];

/// Refuses the query parameters and conditions that are not among the `terms` of the operation which
/// a request was taken for. A `PUT` with a misspelt `uploadId` must not replace the whole object.
pub(super) fn check_terms(uri: &Uri, headers: &HeaderMap, terms: &[&str]) -> S3Result<()> {
    let query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    // Those that start with `x-` are a signature's, or left to callers.
    let parameters = query
        .map(|(name, _)| name)
        .filter(|name| !name.starts_with("x-") && !name.starts_with("X-"));
    let conditions = CONDITIONAL_HEADERS.into_iter().filter(|name| headers.contains_key(*name));
    match parameters
        .chain(conditions.map(Cow::from))
        .find(|name| !terms.iter().any(|term| term.split(' ').any(|term| term == name)))
    {
        Some(name) => Err(s3_error!(NotImplemented, "phdfs does not support {name:.80} here")),
        None => Ok(()),
    }
}

fn check_amz(name: &str, value: &str) -> S3Result<()> {
    let is_default = |(known, values): &(&str, &[&str])| {
        *known == name && values.iter().any(|default| default.eq_ignore_ascii_case(value))
    };
    if AMZ_NAMES.contains(&name) || name.starts_with("meta-") || AMZ_DEFAULTS.iter().any(is_default)
    {
        return Ok(());
    }
    // The value may be an encryption key.
    Err(s3_error!(NotImplemented, "phdfs does not support x-amz-{name:.80} with this value"))
}

fn needs_version_4() -> s3s::S3Error {
    s3_error!(
        InvalidRequest,
        "The authorization mechanism you have provided is not supported. Please use \
         AWS4-HMAC-SHA256; in boto3, that is Config(signature_version=\"s3v4\")."
    )
}

/// Checks the query, and gives the signed headers of a presigned URL.
fn check_query(query: &str) -> S3Result<Option<String>> {
    let mut signed = None;
    for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
        match name.to_ascii_lowercase().as_str() {
            "signature" | "awsaccesskeyid" | "expires" => return Err(needs_version_4()),
            "x-amz-expires"
                if !value.parse().is_ok_and(|life: u64| life <= MAX_PRESIGNED_SECONDS) =>
            {
                return Err(s3_error!(
                    AccessDenied,
                    "a presigned URL lasts from 1 second to 7 days"
                ));
            }
            "x-amz-signedheaders" if name == "X-Amz-SignedHeaders" => {
                signed = Some(value.into_owned());
            }
            "versionid" if value != "null" => {
                return Err(s3_error!(
                    NotImplemented,
                    "objects have no versions; read a snapshot as the bucket DATASET--at--SNAPSHOT"
                ));
            }
            name if name.starts_with("x-amz-copy-source") => {
                return Err(s3_error!(NotImplemented, "{name:.80} must be a header"));
            }
            name if let Some(name) = name.strip_prefix("x-amz-") => check_amz(name, &value)?,
            _ => {}
        }
    }
    Ok(signed)
}

pub(super) fn screen<B>(request: &Request<B>) -> S3Result<()> {
    let text = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    let is_form =
        |kind: &str| kind.trim_start().to_ascii_lowercase().starts_with("multipart/form-data");
    if request.method() == Method::POST && text(header::CONTENT_TYPE).is_some_and(is_form) {
        return Err(s3_error!(NotImplemented, "phdfs takes no uploads from forms; presign a PUT"));
    }
    let presigned = check_query(request.uri().query().unwrap_or_default())?;
    let signed = match (text(header::AUTHORIZATION), &presigned) {
        (Some(_), Some(_)) => {
            return Err(s3_error!(InvalidArgument, "sign either the headers or the URL, not both"));
        }
        (Some(value), None) if !value.starts_with("AWS4-") => return Err(needs_version_4()),
        (Some(value), None) => {
            let rest = value.split_once("SignedHeaders=").unwrap_or_default().1;
            rest.split(',').next().unwrap_or_default().trim()
        }
        (None, Some(signed)) => signed,
        (None, None) => {
            return Err(s3_error!(
                AccessDenied,
                "every request must be signed; `phdfs admin user key` makes a key"
            ));
        }
    };
    for (name, value) in request.headers() {
        let amz = name.as_str().strip_prefix("x-amz-");
        // Otherwise whoever has a URL to write one key could add `x-amz-copy-source`, and read any.
        // The hash of the body is signed in its own right.
        let must_be_signed = amz.is_some_and(|amz| amz != "content-sha256") || name == header::HOST;
        if must_be_signed && !signed.split(';').any(|signed| name == signed) {
            return Err(s3_error!(AccessDenied, "the header {:.80} is not signed", name.as_str()));
        }
        amz.map(|amz| check_amz(amz, value.to_str().unwrap_or("?"))).transpose()?;
    }
    Ok(())
}
