//! What a job over many files has done, during it and afterwards.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{Error, Result, error::Detail};

/// What became of the files of a write or transfer.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use = "files that failed are named only here"]
pub struct Report {
    /// The files that were copied.
    pub files: u64,
    /// The bytes in them.
    pub bytes: u64,
    /// The rows in the tables that [`Client::import_rows`](crate::Client::import_rows) read.
    pub rows: u64,
    /// The files that were already there with the same contents.
    pub already_there: u64,
    /// The files that a sync or a restore deleted.
    pub deleted: u64,
    /// What a dry run would have done.
    pub planned: Vec<Difference>,
    /// What a [`Filter`](crate::Filter) left out. A local directory that was not walked counts as one.
    pub excluded: u64,
    /// The files of macOS's own that an import left out: `._*`, `.DS_Store` and all of `__MACOSX`.
    pub litter: u64,
    /// The files and directories that could not be copied. Each error names one.
    pub failures: Vec<Error>,
    /// What may be a mistake, such as a field that matches no file.
    pub warnings: Vec<String>,
    /// A source could not be read to its end, so files may be missing that `failures` does not name.
    pub is_cut_short: bool,
}

impl Report {
    /// Makes any failure an error.
    pub fn into_result(self) -> Result<Checked<Self>> {
        match &self.failures[..] {
            [] => Ok(Checked(self)),
            [only] => Err(only.clone()),
            [first, others @ ..] => {
                Err(Detail::Several { first: first.clone(), others: others.len() as u64 }.into())
            }
        }
    }

    pub(crate) fn count_file(&mut self, bytes: u64) {
        self.files += 1;
        self.bytes += bytes;
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.files += other.files;
        self.bytes += other.bytes;
        self.rows += other.rows;
        self.already_there += other.already_there;
        self.deleted += other.deleted;
        self.is_cut_short |= other.is_cut_short;
        self.excluded += other.excluded;
        self.litter += other.litter;
        self.failures.extend(other.failures);
        self.warnings.extend(other.warnings);
    }
}

/// A file in which one tree differs from another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Difference {
    /// From the top of the trees, or the file's name if they are single files.
    pub path: String,
    /// What has happened to it.
    pub change: FileChange,
}

/// How a file differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub enum FileChange {
    /// Only the later tree has it.
    #[display("added")]
    Added,
    /// Only the earlier tree has it.
    #[display("removed")]
    Removed,
    /// Its contents differ.
    #[display("changed")]
    Changed,
}

/// A report that has no failures. It reads as the report does, and may be ignored.
#[derive(Clone, Debug, derive_more::Deref)]
pub struct Checked<T>(pub(crate) T);

/// How far a transfer has come. Hand it a clone, and look at this one from any thread.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<[AtomicU64; 4]>);

impl Progress {
    /// The files dealt with, and the files found so far.
    pub fn files(&self) -> (u64, u64) {
        (self.0[0].load(Relaxed), self.0[1].load(Relaxed))
    }

    /// The bytes dealt with, and the bytes found so far.
    pub fn bytes(&self) -> (u64, u64) {
        (self.0[2].load(Relaxed), self.0[3].load(Relaxed))
    }

    pub(crate) fn found(&self, files: u64, bytes: u64) {
        self.0[1].fetch_add(files, Relaxed);
        self.0[3].fetch_add(bytes, Relaxed);
    }

    pub(crate) fn done(&self, files: u64, bytes: u64) {
        self.0[0].fetch_add(files, Relaxed);
        self.0[2].fetch_add(bytes, Relaxed);
    }
}
