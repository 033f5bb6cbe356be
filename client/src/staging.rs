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
//! every order is the cluster's.

pub use crate::{
    local_copy::{Partition, SCHEME, Staged},
    transfer::{StageOptions, pack, stage},
};
