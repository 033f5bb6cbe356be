//! Who made a change and why, and the changes that work on a dataset's history.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Schema;
use crate::{
    clock::Timestamp,
    ids::DatasetId,
    path::{InnerPath, Label, StorePath, is_within},
};

/// The user's command that a change is part of. The log has one line for all its changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    /// Random.
    pub command: u64,
    pub summary: String,
    /// It begins at the command's [`Change::EnsureDataset`](super::Change::EnsureDataset).
    pub operation: Option<Operation>,
}

/// A write of which the namenode knows that it has not ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    /// The same when the command is run again, so that it takes over.
    pub id: u64,
    pub target: InnerPath,
    pub kind: OperationKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OperationKind {
    /// Its one file appears in one step.
    File,
    /// Its files appear as they come, and readers are kept from opening a part of them.
    Upload,
    /// Its files gather in a *stage*, a directory with no name, until it is published.
    Staged {
        /// It makes its target a whole copy, so a file may replace a directory, and the reverse.
        may_displace: bool,
    },
    /// An S3 upload to its target, whose parts gather in a stage.
    Multipart {
        /// The commit is that of the whole file, and ends the upload.
        is_completion: bool,
    },
}

impl OperationKind {
    pub fn has_stage(self) -> bool {
        matches!(self, Self::Staged { .. } | Self::Multipart { .. })
    }

    /// Whether a commit goes into the stage.
    pub fn stages_files(self) -> bool {
        self.has_stage() && self != Self::Multipart { is_completion: true }
    }
}

/// Those that name no operation work on that of their [`Cause`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HistoryChange {
    /// Pins the last version in which no upload to the path is half done. Gives `Outcome::Version`.
    Open { path: StorePath, resumable: bool },
    /// Takes paths out of the stage.
    Unstage { dataset: Label, paths: Vec<InnerPath> },
    /// One of the numbered lists of paths that publishing is to remove.
    StageRemovals { dataset: Label, number: u32, paths: Vec<InnerPath> },
    /// Makes one version of the first `removals` lists and the stage. Gives `Outcome::Publishing`
    /// if that takes more commands.
    Publish { dataset: Label, removals: u32, schema: Option<SchemaEdit> },
    /// Goes on publishing `version`, with the same outcomes. The namenode would get to it by itself.
    Proceed { dataset: DatasetId, version: u64 },
    /// Ends the operation and drops its stage, unless it `is_to_resume` and has stored files.
    End { dataset: Label, is_to_resume: bool },
    /// Takes what unfinished uploads have stored as complete.
    Accept(Label),
    /// Brings back the dataset of this name that was deleted last.
    Undelete(Label),
    /// Deletes with no way back. At the top, that includes deleted datasets of the same name.
    Purge { path: StorePath, recursive: bool },
    /// Gives up the earlier versions that only undo keeps, and the stages that are idle.
    PurgeUndo(Label),
    /// With no time, the cluster's applies.
    SetUndo { dataset: Label, undo: Option<Duration> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchemaEdit {
    /// The fields that were declared at or below this directory go first.
    pub cleared: Option<InnerPath>,
    /// See [`Schema::update`].
    pub update: Schema,
}

impl SchemaEdit {
    pub fn apply(&self, schema: &mut Schema) {
        if let Some(dir) = &self.cleared {
            schema.fields.retain(|field| !is_within(&field.root, dir.as_str()));
        }
        schema.update(&self.update);
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Author {
    pub user: String,
    pub command: u64,
    pub summary: String,
}

/// One line of a dataset's log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogRecord {
    pub author: Author,
    /// The versions before its first change and after its last.
    pub before: u64,
    pub version: u64,
    /// That of its last change.
    pub time: Timestamp,
}

/// Some of the paths at which a version differs from the one before. Each stands for all below it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangedPaths {
    pub command: u64,
    pub paths: Vec<InnerPath>,
}
