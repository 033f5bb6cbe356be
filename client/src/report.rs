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
    /// What a [`Filter`](crate::Filter) left out. A local directory that was not walked counts as one.
    pub excluded: u64,
    /// The files of macOS's own that an import left out: `._*`, `.DS_Store` and all of `__MACOSX`.
    pub litter: u64,
    /// The files and directories that could not be copied. Each error names one.
    pub failures: Vec<Error>,
    /// What may be a mistake, such as a field that matches no file.
    pub warnings: Vec<String>,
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
        self.excluded += other.excluded;
        self.litter += other.litter;
        self.failures.extend(other.failures);
        self.warnings.extend(other.warnings);
    }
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
