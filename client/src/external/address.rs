//! The URL of a source. As in `aws s3` and `hdfs dfs`, its path is literal: `%20` is not a space.

use std::{path::Path, str::FromStr};

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    S3,
    Hdfs,
    File,
}

/// A parsed URL.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{}", self.url_of(""))]
pub struct Address {
    pub(crate) scheme: Scheme,
    /// A bucket, or an HDFS namenode or name service.
    pub host: String,
    /// With no leading or trailing `/`.
    pub path: String,
}

impl Address {
    /// What a caller means by `target`, if that is an `s3://` URL and no local path.
    pub(crate) fn of_bucket(target: &Path) -> Result<Option<Self>, Error> {
        let url =
            target.to_str().filter(|url| matches!(url.split_once("://"), Some(("s3" | "s3a", _))));
        url.map(str::parse).transpose()
    }

    /// The path, from the top of the bucket or filesystem, of what lies at `below`.
    pub fn path_of(&self, below: &str) -> String {
        let separator = if self.path.is_empty() || below.is_empty() { "" } else { "/" };
        format!("{}{separator}{below}", self.path)
    }

    /// The URL of what lies at `below`.
    pub fn url_of(&self, below: &str) -> String {
        let scheme = match self.scheme {
            Scheme::S3 => "s3",
            Scheme::Hdfs => "hdfs",
            Scheme::File => "file",
        };
        format!("{scheme}://{}/{}", self.host, self.path_of(below))
    }
}

impl FromStr for Address {
    type Err = Error;

    /// No error quotes the URL, since someone may have put a secret in it.
    fn from_str(url: &str) -> Result<Self, Error> {
        let invalid = |why| Err(Error::invalid("source", why));
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let scheme = match scheme.to_ascii_lowercase().as_str() {
            "s3" | "s3a" => Scheme::S3,
            "hdfs" => Scheme::Hdfs,
            "file" => Scheme::File,
            _ => return invalid("it must start with s3://, hdfs:// or file://"),
        };
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        // A secret key may hold a `/`, which hides the `@` after it.
        let has_secret = host.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
        if host.contains('@') || (has_secret && rest.contains('@')) {
            return invalid("credentials do not go in the URL, but in the environment");
        }
        let is_made_of =
            |others: &str| host.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c));
        match scheme {
            Scheme::S3 if host.is_empty() || !is_made_of(".-_") => {
                return invalid("s3:// is followed by a bucket; AWS_ENDPOINT_URL names the server");
            }
            Scheme::Hdfs if !is_made_of(".-_:[]") => {
                return invalid("hdfs:// is followed by HOST:PORT or a name service");
            }
            Scheme::File if !host.is_empty() && host != "localhost" => {
                return invalid("file:// is followed by an absolute path, as in file:///data");
            }
            _ => {}
        }
        let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        if names.contains(&"..") && scheme != Scheme::File {
            return invalid("`..` is not allowed in it");
        }
        let host = if scheme == Scheme::File { "" } else { host };
        Ok(Self { scheme, host: host.into(), path: names.join("/") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_source_agree_and_a_secret_is_refused_unquoted() {
        let parse = |url: &str| url.parse::<Address>().map(|address| address.to_string());
        for url in ["s3://b/a b/%20", "S3A://b/a b/%20/", "s3://b//a b/./%20"] {
            assert_eq!(parse(url).unwrap(), "s3://b/a b/%20");
        }
        assert_eq!(parse("file://localhost/me@home").unwrap(), "file:///me@home");
        assert_eq!(parse("hdfs://nn:8020/me@home").unwrap(), "hdfs://nn:8020/me@home");
        for url in
            ["s3://id:hush@b", "s3a://id:hush/x@b/c", "hdfs://me:hush@nn", "http://me:hush@b"]
        {
            assert!(!parse(url).unwrap_err().to_string().contains("hush"), "{url}");
        }
        for url in ["s3://", "s3://host:9000/b", "file://data/x", "/data", "hdfs://nn/a/../b"] {
            assert!(parse(url).is_err(), "{url}");
        }
    }
}
