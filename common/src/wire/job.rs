//! Work that needs a client, which the leader hands to the workers beside the datanodes.
//!
//! Who has which job is soft state, so a job must be safe to run twice, even at the same time.

use serde::{Deserialize, Serialize};

use super::{manifest::ManifestId, stripes::StripePlan};
use crate::path::Label;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Job {
    Compact {
        dataset: Label,
    },
    /// Has the keepers build a manifest before anyone waits for it.
    BuildManifest(ManifestId),
    Encode(StripePlan),
}

/// A worker's sign of life. A job that it was given and no longer names has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NextJob {
    pub running: Vec<Job>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub job: Option<Job>,
    pub next_in_ms: u64,
}
