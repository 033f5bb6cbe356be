//! Following the namenodes' list of revoked keys, and keeping it for them in case they lose it.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use phdfs_common::{
    codec, durable,
    stored::{Revocation, RevocationList},
    transport::{Credentials, Dialer, Role},
    wire::{
        namenode::Request,
        revocation::{RevocationUpdate, SyncRevocations},
    },
};
use tokio::{sync::Mutex, task::spawn_blocking, time::sleep};

use crate::store::disk::load_record;

/// After a failure, and between the steps of an exchange of lists.
const SHORT_PAUSE: Duration = Duration::from_millis(100);

/// A datanode's copy of the namenodes' list of revocations, kept in a file.
pub(crate) struct RevocationFile {
    path: PathBuf,
    credentials: Credentials,
    /// Locked while the file is replaced, since each namenode is followed by a task of its own.
    list: Mutex<Option<RevocationList>>,
}

impl RevocationFile {
    /// Adds what the file at `path` holds to the revocations of `credentials`. A damaged file is
    /// left for the next namenode's list to replace. This blocks.
    pub fn open(path: PathBuf, credentials: &Credentials) -> Self {
        let list = read_list(&path).unwrap_or_else(|cause| {
            tracing::warn!("cannot use {cause}; a namenode must send it again");
            None
        });
        credentials.revocations().extend(list.iter().flat_map(|list| list.revocations.clone()));
        Self { path, credentials: credentials.clone(), list: Mutex::new(list) }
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

fn read_list(path: &Path) -> io::Result<Option<RevocationList>> {
    match load_record::<RevocationList>(path)? {
        Some(list) if !list.is_intact() => {
            Err(io::Error::other(format!("{path:?}: it is damaged")))
        }
        list => Ok(list),
    }
}
