//! Who may use a dataset, and how much it may hold.

use phdfs_common::stored::{self, EVERYONE};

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

    pub(crate) fn new(stored::Access { owner, rights, quota }: stored::Access) -> Self {
        let with = |right| rights.iter().filter(|r| *r.1 == right).map(|r| r.0.clone()).collect();
        Self {
            owner,
            readers: with(stored::Right::Read),
            writers: with(stored::Right::Write),
            quota_bytes: quota.bytes,
            quota_files: quota.files,
        }
    }
}
