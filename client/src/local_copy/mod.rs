//! Piles on this machine's disk: staged copies, and the node cache.
//!
//! A copy has the dataset's own manifest. The bytes are in a *piece file*: a data file, and an
//! index from pile and entry to offset. The node cache is a piece file too, which fills as files
//! are read.

mod cache;
mod draft;
mod folder;
mod index;
mod partition;
mod piece_file;

pub(crate) use cache::CachedSource;
pub(crate) use draft::{Draft, PACKED};
pub(crate) use folder::{Folder, Label, StagedCopy};
pub(crate) use index::Index;
pub use partition::Partition;
pub(crate) use partition::{Owners, shares};
pub(crate) use piece_file::{PieceFile, sealed, stored_len, write_at};

use crate::Report;

/// What the address of a staged copy starts with. The directory follows as it is, with no escapes.
pub const SCHEME: &str = "file://";

/// A staged copy that is complete and on disk.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Staged {
    /// The version of the dataset that it holds.
    pub version: u64,
    /// The files that this call wrote. Those that it found there already are counted apart.
    pub report: Report,
}
