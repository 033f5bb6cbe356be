//! Questions about a dataset's past.

use serde::{Deserialize, Serialize};

use crate::{
    clock::Timestamp,
    ids::DatasetId,
    path::{InnerPath, Label},
    stored::{Author, ChangedPaths, Code, DatasetRecord, Headers, LogRecord},
};

/// Lists a dataset's log from the newest line on, or from the one `before` a line's number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Log {
    pub dataset: Label,
    pub before: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogLine {
    pub number: u64,
    pub record: LogRecord,
    /// Its version can still be opened.
    pub is_kept: bool,
    /// No purge can have taken files out of it.
    pub is_whole: bool,
}

/// Lists what the versions up to `until` have changed. There is no list if that is no longer known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    pub dataset: DatasetId,
    /// The first version, and the first of its notes.
    pub from: (u64, u64),
    pub until: u64,
    /// Only the paths that were deleted and can be brought back.
    pub are_deletions: bool,
}

/// The version, the note's number, and what it says.
pub type Note = ((u64, u64), ChangedPaths);

/// Lists the deleted datasets that can be brought back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListDeleted;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deleted {
    pub record: DatasetRecord,
    pub at: Timestamp,
    pub kept_until: Timestamp,
    pub code: Option<Code>,
}

/// An operation that is running or was interrupted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unfinished {
    pub author: Author,
    pub last_active: Timestamp,
    pub staged_bytes: u64,
}

/// Lists a dataset's multipart uploads, or finds one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListUploads {
    pub dataset: Label,
    pub id: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Uploads {
    pub dataset: DatasetRecord,
    /// The dataset's writers are to compress.
    pub compresses: bool,
    pub uploads: Vec<Upload>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Upload {
    pub id: u64,
    pub path: InnerPath,
    pub user: String,
    pub started: Timestamp,
    /// Those that its file is to have. A list of all uploads leaves them out.
    pub headers: Headers,
}
