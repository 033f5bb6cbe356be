//! How namenodes and datanodes tell each other of revoked keys.

use serde::{Deserialize, Serialize};

use crate::stored::{Fingerprint, RevocationList};

/// A datanode compares its list with a namenode's, as often as it sends a heartbeat.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SyncRevocations {
    /// The [digest](crate::stored::Revocation::digest) of the datanode's list.
    pub digest: Fingerprint,
    /// The list itself, if the namenode's last reply lacked some of it.
    pub list: Option<RevocationList>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RevocationUpdate {
    /// The namenode's list, unless the datanode's is the same.
    pub list: Option<RevocationList>,
    pub next_in_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListRevocations;
