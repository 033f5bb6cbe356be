//! The keys that a node refuses, and how a datanode learns of them.
//!
//! Each node's [`Credentials`] hold one set of revoked keys, which only grows. The node's listener,
//! its dialers and its checks of grants all consult that set.
//!
//! Namenodes fill theirs from the replicated state. A datanode asks each namenode for its signed
//! list and keeps the longest on disk. If a namenode's list lacks something, because it was restored
//! from an older backup or lost its disk, the datanode hands its own copy back. So a revocation
//! outlives the namenodes as long as one datanode that heard of it does.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustls::pki_types::CertificateDer;
use tokio::{
    sync::{Mutex, watch},
    task::spawn_blocking,
    time::sleep,
};

use super::{Credentials, Dialer, Role, certificate::is_signed_by};
use crate::{
    clock::Timestamp,
    codec, durable,
    wire::{
        Refusal,
        access::Fingerprint,
        namenode::Request,
        revocation::{Revocation, RevocationList, RevocationUpdate, SyncRevocations},
    },
};

/// Nothing else that a namenode signs starts like this.
const CONTEXT: &[u8] = b"phdfs revocations\0";
/// After a failure, and between the steps of an exchange of lists.
const SHORT_PAUSE: Duration = Duration::from_millis(100);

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

/// A datanode's copy of the namenodes' list of revocations, kept in a file.
pub struct RevocationFile {
    path: PathBuf,
    credentials: Credentials,
    /// Locked while the file is replaced, since each namenode is followed by a task of its own.
    list: Mutex<Option<RevocationList>>,
}

impl RevocationFile {
    /// Adds what the file at `path` holds to the revocations of `credentials`. A damaged file is
    /// left for the next namenode's list to replace. This blocks.
    pub fn open(path: PathBuf, credentials: &Credentials) -> Arc<Self> {
        let list = read_list(&path).unwrap_or_else(|cause| {
            tracing::warn!("cannot use {path:?}, so a namenode must send it again: {cause}");
            None
        });
        credentials.revocations().extend(list.iter().flat_map(|list| list.revocations.clone()));
        Arc::new(Self { path, credentials: credentials.clone(), list: Mutex::new(list) })
    }

    /// Keeps this copy and that of the namenode at `address` in step. It never ends.
    pub async fn follow(&self, dialer: &Dialer, address: &str) {
        let mut namenode_lacks_some = false;
        loop {
            let request = {
                let own = self.list.lock().await;
                let digest = Revocation::digest(own.iter().flat_map(|list| &list.revocations));
                let list = own.as_ref().filter(|_| namenode_lacks_some).cloned();
                Request::from(SyncRevocations { digest, list })
            };
            // Heartbeats go the same way, and report what is wrong with it.
            let pause = match dialer.call(Role::Namenode, address, &request).await {
                Ok(Ok(RevocationUpdate { list: None, next_in_ms })) => {
                    namenode_lacks_some = false;
                    Duration::from_millis(next_in_ms)
                }
                Ok(Ok(RevocationUpdate { list: Some(theirs), .. })) => {
                    namenode_lacks_some = !self.replace_with(theirs).await;
                    SHORT_PAUSE
                }
                Ok(Err(_)) | Err(_) => SHORT_PAUSE,
            };
            sleep(pause).await;
        }
    }

    /// Enforces `theirs`. It becomes the copy only if it has all that the copy has, and the result
    /// says whether it did.
    async fn replace_with(&self, theirs: RevocationList) -> bool {
        let keys = &theirs.revocations;
        self.credentials.revocations().extend(keys.iter().cloned());
        let mut own = self.list.lock().await;
        let is_in_theirs =
            |own: &Revocation| keys.binary_search_by_key(&own.key, |r| r.key).is_ok();
        if !own.iter().flat_map(|list| &list.revocations).all(is_in_theirs) {
            return false;
        }
        let (path, bytes) = (self.path.clone(), codec::encode(&theirs));
        if let Ok(Err(cause)) = spawn_blocking(move || durable::write(&path, &bytes)).await {
            tracing::warn!("cannot save the list of revocations to {:?}: {cause}", self.path);
        }
        *own = Some(theirs);
        true
    }
}

/// The signature serves as the file's checksum.
fn read_list(path: &Path) -> io::Result<Option<RevocationList>> {
    let list: RevocationList = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => codec::decode(&bytes?).map_err(io::Error::other)?,
    };
    let signed = signed_bytes(&list.revocations, list.signed_at);
    if !is_signed_by(&CertificateDer::from(&list.signer[..]), &signed, &list.signature) {
        return Err(io::Error::other("it is damaged"));
    }
    Ok(Some(list))
}
