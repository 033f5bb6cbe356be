//! Who may use a dataset, and how much it may hold.

use phdfs_common::wire::access::{self, AccessChange, EVERYONE};
use phdfs_common::wire::change::Change;

use crate::{Client, Result, namespace::dataset_name};

/// What a user other than the owner may do with a dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Right {
    /// List and read it and its snapshots.
    Read,
    /// Also add, replace, move and remove what is in it, and take snapshots.
    Write,
}

/// Who may use a dataset besides admins, and its quota.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Access {
    /// The user who may also rename, delete and share it. What an admin makes has none.
    pub owner: Option<String>,
    /// Those who may only read. [`Access::EVERYONE`] may be among them.
    pub readers: Vec<String>,
    /// Those who may read and write.
    pub writers: Vec<String>,
    /// The limit on [`DatasetInfo::used_bytes`](crate::DatasetInfo::used_bytes).
    pub quota_bytes: Option<u64>,
    /// The limit on [`DatasetInfo::files`](crate::DatasetInfo::files).
    pub quota_files: Option<u64>,
}

impl Access {
    /// In place of a name, every user.
    pub const EVERYONE: &str = EVERYONE;

    pub(crate) fn new(access::Access { owner, rights, quota }: access::Access) -> Self {
        let with = |right| rights.iter().filter(|r| *r.1 == right).map(|r| r.0.clone()).collect();
        Self {
            owner,
            readers: with(access::Right::Read),
            writers: with(access::Right::Write),
            quota_bytes: quota.bytes,
            quota_files: quota.files,
        }
    }
}

impl Client {
    /// Gives a user this right in place of any other, or with `None` takes theirs away. It takes
    /// the dataset's owner or an admin.
    pub async fn set_right(&self, dataset: &str, user: &str, right: Option<Right>) -> Result<()> {
        let right = right.map(|right| match right {
            Right::Read => access::Right::Read,
            Right::Write => access::Right::Write,
        });
        self.set_access(dataset, AccessChange::Right { user: user.to_owned(), right }).await
    }

    /// Changes a dataset's owner. It takes an admin.
    pub async fn set_owner(&self, dataset: &str, user: Option<&str>) -> Result<()> {
        self.set_access(dataset, AccessChange::Owner(user.map(String::from))).await
    }

    /// Limits the bytes that a dataset takes on one replica. It takes an admin.
    pub async fn set_quota_bytes(&self, dataset: &str, bytes: Option<u64>) -> Result<()> {
        self.set_access(dataset, AccessChange::QuotaBytes(bytes)).await
    }

    /// Limits a dataset's files. It takes an admin.
    pub async fn set_quota_files(&self, dataset: &str, files: Option<u64>) -> Result<()> {
        self.set_access(dataset, AccessChange::QuotaFiles(files)).await
    }

    async fn set_access(&self, dataset: &str, change: AccessChange) -> Result<()> {
        let dataset = dataset_name(dataset)?;
        self.0.namenodes.submit(Change::SetAccess { dataset, change }).await.map(drop)
    }
}
