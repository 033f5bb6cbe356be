//! Checking a cluster, backing it up, and recovering it.

use std::{path::Path, time::Duration};

use crate::{Client, ClusterStatus, Health, Progress, Recovered, Result, Verification, admin};

impl Client {
    /// Describes the cluster.
    pub async fn status(&self) -> Result<ClusterStatus> {
        admin::status(&self.connection).await
    }

    /// Counts the replicas of one dataset's blocks, or for `/` of all blocks.
    pub async fn check(&self, dataset: &str) -> Result<Health> {
        admin::check(&self.connection, dataset).await
    }

    /// Has the datanodes read every replica of a dataset and its snapshots, or for `/` of all
    /// datasets. Damage that they find is repaired afterwards, if it can be. `progress` counts
    /// replicas as its files.
    pub async fn verify(&self, dataset: &str, progress: Progress) -> Result<Verification> {
        admin::verify(&self.connection, dataset, progress).await
    }

    /// Saves the namespace of the whole cluster, as it is at one moment, to `file`, and gives that
    /// file's size.
    ///
    /// The backup holds no file contents. Their blocks stay on the datanodes for `keep`, whatever
    /// is deleted meanwhile.
    pub async fn backup(&self, file: impl AsRef<Path>, keep: Duration) -> Result<u64> {
        admin::backup(&self.connection, file, keep).await
    }

    /// Takes in the blocks that the datanodes hold and the namenode does not know, after its disks
    /// were lost or it was restored from a backup. Start every datanode first.
    ///
    /// Files get the paths that they were written with; after a restore, below `/lost+found`. When
    /// all are in, the namenode may delete blocks again. An interrupted recovery loses nothing, and
    /// can be run again. So can one that is left [`unfinished`](Recovered::unfinished) because
    /// blocks seem to be out of reach. `progress` counts blocks as its files.
    pub async fn recover(&self, progress: Progress) -> Result<Recovered> {
        admin::recover(&self.connection, progress, false).await
    }

    /// Like [`Client::recover`], but it finishes whatever is out of reach.
    pub async fn recover_anyway(&self, progress: Progress) -> Result<Recovered> {
        admin::recover(&self.connection, progress, true).await
    }
}
