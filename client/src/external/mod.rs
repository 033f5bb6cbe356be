//! Reading an outside source: S3, HDFS, or a directory that the machine has mounted.
//!
//! A listing gives each object a *tag*, which changes when the object does, and a read gives bytes
//! only of an object that still has its tag. Only `get` and `export` write, and only to S3.

mod address;
mod contents;
mod folder;
#[cfg(feature = "sources")]
mod hdfs;
#[cfg(feature = "sources")]
mod s3;

use std::{fmt::Display, ops::Range, path::PathBuf, time::Duration};

pub use address::Address;
pub(crate) use address::Scheme;
use bytes::Bytes;
pub use contents::{Contents, Object};
use futures::{FutureExt, future::BoxFuture, stream::BoxStream};
use phdfs_common::wire::{Refusal, slots::SourceFault};
use tokio::task::spawn_blocking;

/// For one attempt at a piece of an object, or at a page of a listing.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(60);

/// What a read does when an S3 source that has worked is throttling or down.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnOutage {
    /// Fails within a second or so, for a caller that tries again by itself.
    Fail,
    /// Keeps trying for some minutes, for a caller that would have to start over.
    Wait,
}

/// What went wrong, in words that hold no credential.
struct Failure(SourceFault, String);

impl Failure {
    fn unreachable(cause: impl Display) -> Self {
        Self(SourceFault::Unreachable, cause.to_string())
    }

    fn changed() -> Self {
        Self(SourceFault::Changed, String::new())
    }

    fn at(self, url: String) -> Refusal {
        Refusal::Source { fault: self.0, url, cause: self.1 }
    }
}

async fn with_timeout<T>(step: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let late =
        || Failure::unreachable(format!("no answer came in {} s", ATTEMPT_TIMEOUT.as_secs()));
    tokio::time::timeout(ATTEMPT_TIMEOUT, step).await.unwrap_or_else(|_| Err(late()))
}

/// Each can list everything below the source's path (if that is an object: it alone, with an empty
/// path), and read a span that is not empty and lies within an object as it was listed.
enum Backend {
    Folder(PathBuf),
    #[cfg(feature = "sources")]
    S3(s3::Bucket),
    #[cfg(feature = "sources")]
    Hdfs(hdfs::Hdfs),
}

/// A connection to a source.
pub struct Source {
    address: Address,
    backend: Backend,
}

impl Source {
    /// Looks for credentials. The source is contacted when it is first needed.
    pub async fn connect(address: Address, on_outage: OnOutage) -> Result<Self, Refusal> {
        #[cfg(not(feature = "sources"))]
        let _ = on_outage;
        let connect = move || {
            let backend = match address.scheme {
                Scheme::File => Ok(Backend::Folder(format!("/{}", address.path).into())),
                #[cfg(feature = "sources")]
                Scheme::S3 => s3::Bucket::new(&address, on_outage).map(Backend::S3),
                #[cfg(feature = "sources")]
                Scheme::Hdfs => hdfs::Hdfs::new(&address).map(Backend::Hdfs),
                #[cfg(not(feature = "sources"))]
                Scheme::S3 | Scheme::Hdfs => Err(Failure::unreachable(
                    "phdfs-client was built without its feature `sources`",
                )),
            };
            let backend = backend.map_err(|failure| failure.at(address.to_string()))?;
            Ok(Self { address, backend })
        };
        spawn_blocking(connect).await.unwrap_or(Err(Refusal::Stopping))
    }

    /// Finding nothing is an error: that is what a typo or a missing mount looks like.
    pub fn list(&self) -> BoxFuture<'_, Result<Contents, Refusal>> {
        Box::pin(async move {
            let url = self.address.to_string();
            let listing = match &self.backend {
                Backend::Folder(root) => folder::list(root.clone()).boxed(),
                #[cfg(feature = "sources")]
                Backend::S3(bucket) => bucket.list().boxed(),
                #[cfg(feature = "sources")]
                Backend::Hdfs(hdfs) => hdfs.list().boxed(),
            };
            let found = listing.await.map_err(|failure| failure.at(url.clone()))?;
            let normalized = spawn_blocking(move || found.normalized()).await;
            let contents = normalized.map_err(|_| Refusal::Stopping)?;
            if contents.objects.is_empty() {
                let why = match contents.left_out.first() {
                    Some(first) => format!("it holds no files that can be used: {first}"),
                    None => "it holds no files".to_owned(),
                };
                return Err(Failure(SourceFault::Missing, why).at(url));
            }
            Ok(contents)
        })
    }

    /// Stores `parts`, of `about` so many bytes, as the object at `below`. It appears only if all come.
    pub(crate) async fn write(
        &self,
        below: &str,
        about: u64,
        parts: BoxStream<'_, crate::Result<Bytes>>,
    ) -> crate::Result<()> {
        #[cfg(feature = "sources")]
        if let Backend::S3(bucket) = &self.backend {
            return bucket.write(below, about, parts).await;
        }
        let _ = (about, parts);
        Err(crate::Error::invalid(
            format!("target {}", self.address.url_of(below)),
            "only S3 can be written",
        ))
    }

    /// Reads a span of an object, unless that has changed since it was listed.
    pub fn read<'a>(
        &'a self,
        object: &'a Object,
        span: Range<u64>,
    ) -> BoxFuture<'a, Result<Bytes, Refusal>> {
        Box::pin(async move {
            if span.is_empty() {
                return Ok(Bytes::new());
            }
            let len = span.end - span.start;
            let read = match &self.backend {
                Backend::Folder(root) => {
                    with_timeout(folder::read(root.clone(), object.clone(), span)).boxed()
                }
                // S3 sets a deadline for each of its attempts.
                #[cfg(feature = "sources")]
                Backend::S3(bucket) => bucket.read(object, span).boxed(),
                #[cfg(feature = "sources")]
                Backend::Hdfs(hdfs) => with_timeout(hdfs.read(object, span)).boxed(),
            };
            let read = read.await.and_then(|bytes| match bytes.len() as u64 {
                got if got == len => Ok(bytes),
                got => Err(Failure::unreachable(format!("it sent {got} bytes in place of {len}"))),
            });
            read.map_err(|failure| failure.at(self.address.url_of(object.path.as_str())))
        })
    }
}
