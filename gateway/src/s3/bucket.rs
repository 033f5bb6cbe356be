//! From the names of buckets and keys to datasets and paths.

use phdfs_common::{
    path::{InnerPath, Label, StorePath, Tree},
    stored::{MARKER_BIT, Node, ObjectKey},
    wire::{
        Refusal,
        namenode::{Scope, Walk},
    },
};
use s3s::{
    S3Result,
    host::{S3Host, VirtualHost},
    s3_error,
    validation::NameValidation,
};

use super::{access::Caller, error::to_s3, object::Object};

/// Stands for `@`, which S3 clients refuse in a bucket's name.
pub(super) const SNAPSHOT_SEPARATOR: &str = "--at--";

fn tree_of(bucket: &str) -> Option<Tree> {
    let label = |name: &str| Label::try_from(name.to_owned()).ok();
    Some(match bucket.split_once('@').or_else(|| bucket.split_once(SNAPSHOT_SEPARATOR)) {
        Some((dataset, name)) => Tree { dataset: label(dataset)?, snapshot: Some(label(name)?) },
        None => label(bucket)?.into(),
    })
}

/// Datasets that were made another way need not follow S3's rules for names.
pub(super) struct AnyDatasetName;

impl NameValidation for AnyDatasetName {
    fn validate_bucket_name(&self, name: &str) -> bool {
        tree_of(name).is_some()
    }
}

/// The host name below which a bucket may be named as `BUCKET.domain`.
pub(super) struct Domain(pub String);

impl S3Host for Domain {
    fn parse_host_header<'a>(&'a self, host: &'a str) -> S3Result<VirtualHost<'a>> {
        let name = host.split(':').next().unwrap_or_default();
        let bucket = name.strip_suffix(&self.0).and_then(|start| start.strip_suffix('.'));
        let host = VirtualHost::new(host);
        Ok(match bucket {
            Some(bucket) => host.with_bucket(bucket),
            None => host,
        })
    }
}

/// The path of a key. One that a path cannot spell exactly is an error, and is never tidied.
pub(super) fn parse_key(key: &str) -> S3Result<ObjectKey> {
    let text = key.strip_suffix('/').unwrap_or(key);
    let why = match InnerPath::try_from(text.to_owned()) {
        Ok(path) if path.as_str() == text && !path.is_root() => {
            return Ok(ObjectKey { path, is_marker: text != key });
        }
        Ok(_) => "it has a name that is empty or `.`".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(s3_error!(InvalidArgument, "the key {key:?} cannot be a path: {why}"))
}

/// A dataset or snapshot, as one caller uses it.
pub(super) struct Bucket<'a> {
    pub caller: &'a Caller,
    pub tree: Tree,
}

impl Caller {
    pub fn bucket(&self, name: &str) -> S3Result<Bucket<'_>> {
        let tree = tree_of(name).ok_or_else(|| s3_error!(InvalidBucketName))?;
        Ok(Bucket { caller: self, tree })
    }
}

impl Bucket<'_> {
    /// Its dataset, unless it is a snapshot.
    pub fn writable(&self) -> S3Result<&Label> {
        match self.tree.snapshot {
            Some(_) => Err(to_s3(Refusal::ReadOnly(self.tree.to_string()))),
            None => Ok(&self.tree.dataset),
        }
    }

    pub fn path(&self, inner: InnerPath) -> StorePath {
        StorePath { tree: self.tree.clone(), inner }
    }

    pub async fn node(&self, path: InnerPath) -> S3Result<Option<Node>> {
        self.caller.lookups.find(&self.tree, path).await.map_err(to_s3)
    }

    /// Fails unless the bucket exists, and the caller may read it.
    pub async fn check(&self) -> S3Result<()> {
        self.node(InnerPath::default()).await.map(drop)
    }

    /// The first rows of `dir` that come after the relative path `after`.
    pub fn walk(&self, dir: InnerPath, recursive: bool, after: String, max_rows: u32) -> Walk {
        let scope = Scope::Named(self.tree.clone());
        Walk { scope, dir, recursive, after, until: None, max_rows, wants_lease: false }
    }

    pub async fn find(&self, key: &str) -> S3Result<Option<Object>> {
        let Ok(ObjectKey { path, is_marker }) = parse_key(key) else {
            return self.check().await.map(|()| None);
        };
        Ok(match self.node(path.clone()).await? {
            Some(node @ Node::File(_)) if !is_marker => Some(Object(node)),
            Some(node @ Node::Dir(dir)) if is_marker => {
                let is_object = dir.mode & MARKER_BIT != 0 || self.is_empty_dir(path).await?;
                is_object.then_some(Object(node))
            }
            _ => None,
        })
    }

    async fn is_empty_dir(&self, dir: InnerPath) -> S3Result<bool> {
        match self.caller.ask(self.walk(dir, false, String::new(), 1)).await {
            // A page ends with its one row, if there is one.
            Ok(rows) => Ok(rows.resume_after.is_none()),
            Err(error) if matches!(error.refusal(), Some(Refusal::NotFound(_))) => Ok(false),
            Err(error) => Err(to_s3(error)),
        }
    }

    pub async fn require(&self, key: &str) -> S3Result<Object> {
        let missing = || s3_error!(NoSuchKey, "The specified key does not exist.");
        self.find(key).await?.ok_or_else(missing)
    }
}
