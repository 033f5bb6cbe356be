//! What each dataset's replicas and parity cost, and what they protect it from.

use phdfs_common::wire::stripes::MeasureRedundancy;
use serde::Serialize;

use crate::{Result, connection::Connection, paths::dataset_name};

/// How a dataset is protected now. `phdfs status --json` prints it as it is.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Redundancy {
    /// The dataset's path.
    pub path: String,
    /// The replicas of each block that is not encoded.
    pub replication: u8,
    /// Its erasure code, such as `4+2`, if it has one.
    pub code: Option<String>,
    /// The file bytes in its blocks, counted once. Deleted files count until their block is freed.
    pub data_bytes: u64,
    /// The same in all replicas and parity blocks on live datanodes. The blocks' indexes are left out.
    pub disk_bytes: u64,
    /// How many more datanodes may fail, whichever they are, with nothing lost. There is no number
    /// if some block is out of reach or damaged already, and cannot be rebuilt.
    pub failures_tolerated: Option<u8>,
    /// The blocks that are due to be encoded, regrouped or rebuilt, or to lose their replicas. Those
    /// written since [`Client::encode`](crate::Client::encode) count only once they have settled.
    pub blocks_to_encode: u64,
}

impl Redundancy {
    /// The space that so many of the dataset's stored bytes take on the disks. Parity belongs to no
    /// one file, so each has the dataset's average.
    pub fn on_disk(&self, bytes: u64) -> u64 {
        match self {
            Self { code: Some(_), data_bytes: data @ 1.., disk_bytes, .. } => {
                (u128::from(bytes) * u128::from(*disk_bytes) / u128::from(*data)) as u64
            }
            _ => bytes.saturating_mul(self.replication.into()),
        }
    }
}

/// Of one dataset, or for `/` of all that the caller may read. A view of an outside source has none.
pub(crate) async fn redundancy(connection: &Connection, dataset: &str) -> Result<Vec<Redundancy>> {
    let only = (dataset != "/").then(|| dataset_name(dataset)).transpose()?;
    let all = connection.namenodes.call(MeasureRedundancy(only)).await?.into_iter();
    let all = all.map(|one| Redundancy {
        path: format!("/{}", one.dataset),
        replication: one.replication,
        code: one.code.map(|code| code.to_string()),
        data_bytes: one.data_bytes,
        disk_bytes: one.disk_bytes,
        failures_tolerated: one.failures_tolerated,
        blocks_to_encode: one.blocks_to_encode,
    });
    Ok(all.collect())
}
