//! The keys that a node refuses, and how a datanode learns of them.
//!
//! Each node's [`Credentials`] hold one set of revoked keys, which only grows. The node's listener,
//! its dialers and its checks of grants all consult that set.
//!
//! Namenodes fill theirs from the replicated state. A datanode asks each namenode for its signed
//! list and keeps the longest on disk. If a namenode's list lacks something, because it was restored
//! from an older backup or lost its disk, the datanode hands its own copy back. So a revocation
//! outlives the namenodes as long as one datanode that heard of it does.

use std::collections::BTreeMap;

use rustls::pki_types::CertificateDer;
use tokio::sync::watch;

use super::{Credentials, certificate::is_signed_by};
use crate::{
    clock::Timestamp,
    codec,
    stored::{Fingerprint, Revocation, RevocationList},
    wire::Refusal,
};

/// Nothing else that a namenode signs starts like this.
const CONTEXT: &[u8] = b"phdfs revocations\0";

struct RevokedKeys {
    by_key: BTreeMap<Fingerprint, Revocation>,
    digest: Fingerprint,
}

/// The keys that a node knows to be revoked. Clones share one set.
#[derive(Clone)]
pub struct Revocations(watch::Sender<RevokedKeys>);

impl Default for Revocations {
    fn default() -> Self {
        let none = RevokedKeys { by_key: BTreeMap::new(), digest: Revocation::digest([]) };
        Self(watch::Sender::new(none))
    }
}

impl Revocations {
    /// Adds those that are new, which ends their holders' connections to this node.
    pub fn extend(&self, revocations: impl IntoIterator<Item = Revocation>) {
        self.0.send_if_modified(|keys| {
            let known = keys.by_key.len();
            for revocation in revocations {
                keys.by_key.entry(revocation.key).or_insert(revocation);
            }
            let has_grown = keys.by_key.len() > known;
            if has_grown {
                keys.digest = Revocation::digest(keys.by_key.values());
            }
            has_grown
        });
    }

    /// Whether `key` is revoked.
    pub fn contains(&self, key: Fingerprint) -> bool {
        self.0.borrow().by_key.contains_key(&key)
    }

    /// Ends when `key` is revoked.
    pub async fn wait_for(&self, key: Fingerprint) {
        // It cannot fail, since `self` keeps the channel open.
        let _ = self.0.subscribe().wait_for(|keys| keys.by_key.contains_key(&key)).await;
    }

    /// All of them, in order of key.
    pub fn to_vec(&self) -> Vec<Revocation> {
        self.0.borrow().by_key.values().cloned().collect()
    }

    /// Their [`Revocation::digest`].
    pub fn digest(&self) -> Fingerprint {
        self.0.borrow().digest
    }
}

fn signed_bytes(revocations: &[Revocation], signed_at: Timestamp) -> Vec<u8> {
    [CONTEXT, &codec::encode(&(revocations, signed_at))].concat()
}

impl Credentials {
    /// Signs all that this namenode knows to be revoked.
    pub fn revocation_list(&self) -> Result<RevocationList, Refusal> {
        let (revocations, signed_at) = (self.revocations().to_vec(), Timestamp::now());
        let (signer, signature) = self.sign(&signed_bytes(&revocations, signed_at))?;
        Ok(RevocationList { revocations, signed_at, signer, signature })
    }

    /// Revokes all that is in `list`, if a namenode of this cluster signed it. That namenode's
    /// certificate may have expired or been replaced since.
    pub fn merge_revocation_list(&self, list: &RevocationList) -> Result<(), Refusal> {
        let signed = signed_bytes(&list.revocations, list.signed_at);
        if !self.is_signed_by_namenode(&list.signer, &signed, &list.signature, list.signed_at) {
            let why = "no namenode of this cluster signed its list of revocations";
            return Err(Refusal::Malformed(why.into()));
        }
        self.revocations().extend(list.revocations.iter().cloned());
        Ok(())
    }
}

impl RevocationList {
    /// Whether the signature fits, whoever made it. It serves as a stored list's checksum.
    pub fn is_intact(&self) -> bool {
        let signed = signed_bytes(&self.revocations, self.signed_at);
        is_signed_by(&CertificateDer::from(&self.signer[..]), &signed, &self.signature)
    }
}
