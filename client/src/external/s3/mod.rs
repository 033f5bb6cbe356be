//! S3 as a source. An object's tag is its ETag.
//!
//! `object_store` finds roles and signs. The requests are made here, because its own listing
//! fails as a whole on one key with `//` or a control character, cannot tell a folder marker from an
//! empty file, and quotes error bodies, which may hold the key id and session token.

mod credentials;
mod settings;
mod upload;

use std::{
    error::Error,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use credentials::{Credentials, no_credentials};
use futures::FutureExt;
use object_store::{
    aws::{AwsAuthorizer, AwsCredential},
    client::HttpRequest,
};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use phdfs_common::{stored::Attributes, wire::slots::SourceFault};
use reqwest::Method;
use serde::Deserialize;
use settings::Profile;

use super::{Address, Contents, Failure, Object, OnOutage, with_timeout};
use crate::retry::Retry;

/// What a signature leaves unescaped.
const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');
/// Long enough for a dropped connection.
const RETRY_BRIEFLY: Duration = Duration::from_secs(1);
/// Long enough for S3 to scale up, for a server to restart, or for keys to be renewed.
const RETRY_LONG: Duration = Duration::from_secs(300);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How Hadoop's older connectors and EMR end the key of a folder marker.
const HADOOP_MARKER: &str = "_$folder$";

pub(super) struct Bucket {
    address: Address,
    http: reqwest::Client,
    credentials: Credentials,
    /// Absent for AWS itself.
    endpoint: Option<String>,
    /// The configured region, until the server names another.
    region: Mutex<String>,
    on_outage: OnOutage,
    /// Until a request has succeeded, a failure more likely comes from a wrong setting than an outage.
    has_worked: AtomicBool,
    /// The server has answered a read with no ETag, so it is asked to compare tags itself. Others
    /// are not, since `If-Match` makes MinIO a tenth slower on small objects.
    hides_tags: AtomicBool,
}

struct Call<'a> {
    method: Method,
    /// The escaped key and query.
    target: String,
    headers: Vec<(&'static str, String)>,
    body: Bytes,
    /// The ETag that the object must still have.
    tag: Option<&'a str>,
}

impl Call<'_> {
    fn new(method: Method, target: String) -> Self {
        Self { method, target, headers: Vec::new(), body: Bytes::new(), tag: None }
    }
}

/// Why an attempt failed, and whether another may succeed.
enum AttemptError {
    /// The server asks for fewer requests.
    Throttled(Failure),
    /// The server, or the supplier of a role's keys, did not answer as it should.
    Outage(Failure),
    /// The server does not know the keys, or they have expired.
    StaleKeys(Failure),
    /// The answer had no ETag. The next attempt has the server compare it.
    HiddenTag,
    Final(Failure),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    #[serde(default)]
    contents: Vec<Listed>,
    is_truncated: bool,
    next_continuation_token: Option<String>,
    encoding_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    key: String,
    size: u64,
    last_modified: String,
    #[serde(rename = "ETag", default)]
    tag: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorBody {
    code: String,
}

/// Keeps only the innermost cause, which says what happened. The outer ones quote the URL.
fn root_cause(error: impl Error) -> Failure {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    Failure::unreachable(causes.last().map_or_else(|| error.to_string(), ToString::to_string))
}

fn outage(error: reqwest::Error) -> AttemptError {
    AttemptError::Outage(root_cause(error))
}

fn refused(status: u16, body: &[u8]) -> AttemptError {
    use SourceFault::{Denied, Missing, Unreachable};
    let ErrorBody { code } = quick_xml::de::from_reader(body).unwrap_or_default();
    let because = |fault| {
        Failure(fault, format!("the server answered {status} {code:.64}").trim_end().into())
    };
    match (status, code.as_str()) {
        (404, "NoSuchKey") | (412 | 416, _) => AttemptError::Final(Failure::changed()),
        (404, _) => AttemptError::Final(because(Missing)),
        (_, "ExpiredToken" | "TokenRefreshRequired" | "InvalidToken" | "InvalidTokenId")
        | (_, "InvalidAccessKeyId") => AttemptError::StaleKeys(because(Denied)),
        (429 | 503, _) => AttemptError::Throttled(because(Unreachable)),
        (401 | 403, _) => AttemptError::Final(because(Denied)),
        (408 | 500 | 502 | 504, _) | (_, "RequestTimeout") => {
            AttemptError::Outage(because(Unreachable))
        }
        _ => AttemptError::Final(because(Unreachable)),
    }
}

impl Bucket {
    /// This blocks.
    pub fn new(address: &Address, on_outage: OnOutage) -> Result<Self, Failure> {
        // It fails only if the program has chosen a provider already.
        #[expect(deprecated, reason = "it lacks post-quantum key exchange, but is the one linked")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let profile = Profile::load()?;
        let credentials = Credentials::find(&profile, &address.host)?;
        let http = reqwest::Client::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never().max_retries_per_request(0))
            .http1_only()
            .build()
            .map_err(root_cause)?;
        let (endpoint, region) = (profile.endpoint(), profile.region().into());
        let (address, has_worked, hides_tags) = (address.clone(), false.into(), false.into());
        Ok(Self { address, http, credentials, endpoint, region, on_outage, has_worked, hides_tags })
    }

    fn request(
        &self,
        Call { method, target, headers, body, .. }: &Call,
        region: &str,
        keys: Option<&AwsCredential>,
        if_match: Option<&str>,
    ) -> Result<reqwest::Request, Failure> {
        let bucket = &self.address.host;
        let base = match &self.endpoint {
            Some(endpoint) => format!("{}/{bucket}", endpoint.trim_end_matches('/')),
            // A wildcard certificate covers no name with a dot.
            None if bucket.contains('.') => format!("https://s3.{region}.amazonaws.com/{bucket}"),
            None => format!("https://{bucket}.s3.{region}.amazonaws.com"),
        };
        let url = url::Url::parse(&format!("{base}/{target}")).ok();
        let url = url.filter(|url| url.scheme().starts_with("http") && url.has_host());
        let url = url.filter(|_| region.bytes().all(|byte| byte.is_ascii_graphic()));
        let bad = "the endpoint must be a URL such as https://host:9000, and the region a name";
        let bad = || Failure::unreachable(bad);
        let mut request = reqwest::Request::new(method.clone(), url.ok_or_else(bad)?);
        *request.body_mut() = (!body.is_empty()).then(|| body.clone().into());
        let headers = headers.iter().map(|(name, value)| (*name, value.as_str()));
        for (name, value) in headers.chain(if_match.map(|tag| ("if-match", tag))) {
            request.headers_mut().insert(name, value.parse().map_err(root_cause)?);
        }
        if let Some(keys) = keys {
            let mut signed = HttpRequest::new(body.clone().into());
            *signed.method_mut() = method.clone();
            *signed.uri_mut() = request.url().as_str().parse().map_err(|_| bad())?;
            std::mem::swap(signed.headers_mut(), request.headers_mut());
            let signer = AwsAuthorizer::new(keys, "s3", region);
            signer.try_authorize(&mut signed, None).map_err(|_| no_credentials())?;
            std::mem::swap(signed.headers_mut(), request.headers_mut());
        }
        Ok(request)
    }

    /// Gives the body, and the ETag if there is one.
    async fn send_once(&self, call: &Call<'_>) -> Result<(Bytes, Option<String>), AttemptError> {
        let region = self.region.lock().clone();
        let keys = self.credentials.keys().await.map_err(AttemptError::Outage)?;
        let if_match = call.tag.filter(|_| self.hides_tags.load(Relaxed));
        let request = self.request(call, &region, keys.as_deref(), if_match);
        let response = self.http.execute(request.map_err(AttemptError::Final)?);
        let mut response = response.await.map_err(outage)?;
        let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
        let header = |name| Some(headers.get(name)?.to_str().ok()?.to_owned());
        if status.is_success() {
            self.has_worked.store(true, Relaxed);
            // Before the body, which may be of any size if the object has changed.
            let found = header("etag");
            match (call.tag, &found) {
                (Some(tag), Some(found)) if found.trim_matches('"') != tag.trim_matches('"') => {
                    return Err(AttemptError::Final(Failure::changed()));
                }
                (Some(_), None) if if_match.is_none() => {
                    self.hides_tags.store(true, Relaxed);
                    return Err(AttemptError::HiddenTag);
                }
                _ => return Ok((response.bytes().await.map_err(outage)?, found)),
            }
        }
        let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        if let Some(own) =
            header("x-amz-bucket-region").filter(|own| *own != region && is_name(own))
        {
            self.region.lock().clone_from(&own);
            let moved = Failure::unreachable(format!("the bucket is in the region {own}"));
            return Err(AttemptError::Outage(moved));
        }
        Err(refused(status.as_u16(), &response.bytes().await.map_err(outage)?))
    }

    async fn send(
        &self,
        call: Call<'_>,
        on_outage: OnOutage,
    ) -> Result<(Bytes, Option<String>), Failure> {
        let (mut briefly, mut at_length) = (Retry::new(RETRY_BRIEFLY), Retry::new(RETRY_LONG));
        loop {
            let has_worked = self.has_worked.load(Relaxed);
            let attempt = with_timeout(self.send_once(&call).map(Ok)).await;
            let (failure, is_transient) = match attempt.map_err(AttemptError::Outage).flatten() {
                Ok(answer) => return Ok(answer),
                Err(AttemptError::HiddenTag) => continue,
                Err(AttemptError::Throttled(failure)) => (failure, true),
                Err(AttemptError::Outage(failure)) => (failure, has_worked),
                Err(AttemptError::StaleKeys(failure)) if self.credentials.renew().await => {
                    (failure, has_worked)
                }
                Err(AttemptError::StaleKeys(failure) | AttemptError::Final(failure)) => {
                    return Err(failure);
                }
            };
            let cause = format!("{}: {}", self.address, failure.1);
            if !is_transient || on_outage == OnOutage::Fail {
                if !briefly.again(&cause).await {
                    return Err(failure);
                }
            } else if !at_length.again(&cause).await {
                // Whatever the cause, the source as a whole has failed, and not one object.
                let minutes = RETRY_LONG.as_secs() / 60;
                return Err(Failure::unreachable(format!("{}, for {minutes} minutes", failure.1)));
            }
        }
    }

    /// A page of the keys that start with `prefix`. They come escaped, since XML cannot hold all.
    async fn page(&self, prefix: &str, token: Option<&str>) -> Result<Page, Failure> {
        // A listing that fails halfway has to start over, whoever asked for it.
        let on_outage = if token.is_some() { OnOutage::Wait } else { self.on_outage };
        let escaped = |text| utf8_percent_encode(text, IN_QUERY);
        let token = token.map(|token| format!("continuation-token={}&", escaped(token)));
        let (token, prefix) = (token.unwrap_or_default(), escaped(prefix));
        let target = format!("?{token}encoding-type=url&list-type=2&prefix={prefix}");
        let (body, _) = self.send(Call::new(Method::GET, target), on_outage).await?;
        let unreadable = |_| Failure::unreachable("the server's answer is not an S3 listing");
        let mut page: Page = quick_xml::de::from_reader(&body[..]).map_err(unreadable)?;
        if page.encoding_type.as_deref() == Some("url") {
            for Listed { key, .. } in &mut page.contents {
                *key = percent_decode_str(&key.replace('+', " ")).decode_utf8_lossy().into_owned();
            }
        }
        Ok(page)
    }

    pub async fn list(&self) -> Result<Contents, Failure> {
        let top = &self.address.path;
        let prefix = if top.is_empty() { String::new() } else { format!("{top}/") };
        let mut contents = Contents::default();
        let mut page = self.page(&prefix, None).await?;
        if page.contents.is_empty() && !page.is_truncated && !top.is_empty() {
            let alike = self.page(top, None).await?.contents;
            alike.iter().filter(|one| one.key == *top).for_each(|one| note(&mut contents, "", one));
        }
        loop {
            for listed in &page.contents {
                if let Some(path) = listed.key.strip_prefix(&prefix).filter(|path| !path.is_empty())
                {
                    note(&mut contents, path, listed);
                }
            }
            page = match page.next_continuation_token {
                _ if !page.is_truncated => return Ok(contents),
                Some(token) => self.page(&prefix, Some(&token)).await?,
                None => return Err(Failure::unreachable("the server cut its listing short")),
            };
        }
    }

    pub async fn read(&self, object: &Object, span: Range<u64>) -> Result<Bytes, Failure> {
        let key = self.address.path_of(object.path.as_str());
        let mut call = Call::new(Method::GET, utf8_percent_encode(&key, IN_PATH).to_string());
        if span != (0..object.size) {
            call.headers.push(("range", format!("bytes={}-{}", span.start, span.end - 1)));
        }
        let call = Call { tag: Some(&object.tag), ..call };
        Ok(self.send(call, self.on_outage).await?.0)
    }
}

fn note(contents: &mut Contents, path: &str, listed: &Listed) {
    let mtime = humantime::parse_rfc3339_weak(&listed.last_modified).map(Into::into);
    let attributes = |mode| Attributes { mtime: mtime.unwrap_or_default(), mode };
    match path.strip_suffix('/').or(path.strip_suffix(HADOOP_MARKER)) {
        Some(dir) if listed.size == 0 => contents.add_dir(dir, attributes(0o755)),
        _ => contents.add_file(path, listed.size, listed.tag.clone(), attributes(0o644)),
    }
}
