//! Copies of datasets on this machine's disk.
//!
//! A *staged copy* is a directory of four files that opens as `file://DIR`, with no cluster.
//! [`Client::stage`](crate::Client::stage) makes one from a dataset, and [`pack`] from a folder or
//! from archives.
//!
//! ```no_run
//! use phdfs_client::{Dataset, Epoch, staging::StageOptions};
//!
//! # async fn job(client: phdfs_client::Client) -> phdfs_client::Result<()> {
//! client.stage("/imagenet/train", "/scratch/train", StageOptions::default()).await?;
//! let dataset = Dataset::open_staged("file:///scratch/train", Default::default()).await?;
//! let mut samples = dataset.epoch(&Epoch::new(0))?;
//! # Ok(()) }
//! ```
//!
//! The copy has the dataset's own manifest, so files keep their numbers, piles and checksums, and
//! every order is the cluster's. Their bytes are on a *shelf*: a data file, and an index from pile
//! and entry to offset. The [node cache](crate::Config::node_cache) is a shelf too, which fills as
//! files are read.

mod cache;
mod folder;
mod index;
mod packer;
mod partition;
mod shelf;
mod stage;

pub(crate) use cache::{CacheConfig, CachedSource};
pub(crate) use folder::{Copy, Folder, Label};
pub(crate) use packer::Packer;
pub use partition::Partition;
pub(crate) use partition::{Owners, shares};
pub use stage::{StageOptions, stage};

use crate::Report;
pub use crate::transfer::pack;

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
