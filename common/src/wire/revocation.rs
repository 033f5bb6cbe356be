//! Revoked keys, and how namenodes and datanodes tell each other of them.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::access::Fingerprint;
use crate::clock::Timestamp;

/// A key that no node accepts any more, whichever certificate it comes with. It is never undone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revocation {
    pub key: Fingerprint,
    /// The name in the key's certificate.
    pub name: String,
    pub time: Timestamp,
}

/// All that one namenode knew to be revoked at one time. It is signed so that a datanode can hand
/// it back to namenodes that have lost it, and cannot add to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RevocationList {
    /// In order of key.
    pub revocations: Vec<Revocation>,
    pub signed_at: Timestamp,
    /// The namenode's certificate.
    pub signer: Bytes,
    pub signature: Bytes,
}

impl Revocation {
    /// Sums up the keys of `sorted`, so that two nodes can compare lists without sending them.
    pub fn digest<'a>(sorted: impl IntoIterator<Item = &'a Self>) -> Fingerprint {
        let keys: Vec<_> = sorted.into_iter().map(|revocation| revocation.key).collect();
        Fingerprint::of(&crate::codec::encode(&keys))
    }
}

/// A datanode compares its list with a namenode's, as often as it sends a heartbeat.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SyncRevocations {
    /// The [`Revocation::digest`] of the datanode's list.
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
