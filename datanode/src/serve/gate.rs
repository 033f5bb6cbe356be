//! Who may make which request of a datanode.
//!
//! A user presents a grant once, and the datanode remembers it until it expires, so a read carries
//! nothing extra and costs two lookups. Whose block it is comes from the block's own header.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{
    clock::Timestamp,
    format::Block,
    ids::{BlockId, DatasetId},
    monitor::AuditLog,
    stored::Fingerprint,
    transport::{Credentials, Identity, Role},
    wire::{
        Peer, Refusal,
        access::{Grant, Permit, Terms},
        datanode::{Read, Request},
        manifest::ManifestPart,
    },
};

use crate::store::{Store, bad_block};

/// What is forgotten is presented or read again.
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(1 << 16).unwrap();

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Subject {
    Read(DatasetId),
    Write(BlockId),
}

pub(crate) type Barred = HashMap<BlockId, Refusal>;

/// The bounds within which a request may be served.
#[derive(Default)]
pub(crate) struct Pass {
    /// Blocks that must not be read, because they are not known to be the caller's to read.
    pub barred: Barred,
    /// The dataset that the header of a written block must name.
    pub dataset: Option<DatasetId>,
}

pub(crate) struct Gate {
    store: Arc<Store>,
    credentials: Credentials,
    audit: AuditLog,
    /// Each with the key that signed it.
    grants: Mutex<LruCache<(Fingerprint, Subject), (Terms, Fingerprint)>>,
    datasets: Mutex<LruCache<BlockId, DatasetId>>,
}

fn roles(request: &Request) -> &'static [Role] {
    match request {
        Request::Present(_) => &[Role::User],
        Request::CopyPile { .. } => &[Role::Datanode],
        Request::ReadManifest(request) if request.part == ManifestPart::Copy => &[Role::Datanode],
        Request::Inspect(_) | Request::ReadRaw(_) => &[Role::Datanode, Role::Admin],
        Request::Read(_)
        | Request::ReadManifest(_)
        | Request::Write { .. }
        | Request::About
        | Request::Filler(_)
        | Request::Suspect(_)
        | Request::SuspectCopy { .. } => &[Role::Datanode, Role::Admin, Role::User],
    }
}

impl Gate {
    pub fn new(store: Arc<Store>, credentials: Credentials) -> Self {
        let audit = AuditLog::new(store.first_disk().dir());
        let grants = Mutex::new(LruCache::sparse(REMEMBERED));
        let datasets = Mutex::new(LruCache::sparse(REMEMBERED));
        Self { store, credentials, audit, grants, datasets }
    }

    pub async fn admit(&self, caller: &Identity, request: &Request) -> Result<Pass, Refusal> {
        let admitted = match caller.role {
            role if !roles(request).contains(&role) => {
                Err(Refusal::Forbidden { role: role.as_str().into() })
            }
            Role::User => self.admit_user(caller.key, request).await,
            _ => Ok(Pass::default()),
        };
        // Asking for a grant is how every reader starts.
        if let Err(refusal @ (Refusal::Forbidden { .. } | Refusal::BadGrant(_))) = &admitted {
            self.audit.refusal(caller.into(), refusal).await;
        }
        admitted
    }

    async fn admit_user(&self, key: Fingerprint, request: &Request) -> Result<Pass, Refusal> {
        let mut pass = Pass::default();
        match request {
            Request::About | Request::Filler(_) => {}
            Request::Present(grant) => self.take(key, grant)?,
            Request::Write { block, downstream } => {
                pass.dataset = Some(self.may_write(key, *block, downstream)?);
            }
            Request::Read(Read { slot: Some(slot), .. }) => self.may_read(key, slot.dataset)?,
            Request::Read(Read { slot: None, entries, upcoming, rebuilds }) => {
                // A parity block names the blocks of its stripe, which are of its own dataset.
                let local = entries.iter().map(|entry| entry.block).filter(|_| rebuilds.is_empty());
                let wanted =
                    local.chain(rebuilds.iter().map(|one| one.parity)).map(|block| (block, false));
                let mut blocks: Vec<_> =
                    wanted.chain(upcoming.iter().map(|at| (at.0, true))).collect();
                blocks.sort_unstable();
                blocks.dedup_by_key(|(block, _)| *block);
                let mut allowed = None;
                for (block, is_only_upcoming) in blocks {
                    match self.dataset_of(block).await {
                        Ok(dataset) if allowed == Some(dataset) => {}
                        Ok(dataset) => match self.may_read(key, dataset) {
                            Ok(()) => allowed = Some(dataset),
                            Err(refusal) if is_only_upcoming => {
                                drop(pass.barred.insert(block, refusal))
                            }
                            Err(refusal) => return Err(refusal),
                        },
                        Err(refusal) => drop(pass.barred.insert(block, refusal)),
                    }
                }
            }
            Request::ReadManifest(request) => self.may_read(key, request.id.dataset)?,
            Request::Suspect(block) => self.may_read(key, self.dataset_of(*block).await?)?,
            Request::SuspectCopy { dataset, .. } => self.may_read(key, *dataset)?,
            Request::Inspect(_) | Request::ReadRaw(_) | Request::CopyPile { .. } => {
                return Err(Refusal::Forbidden { role: Role::User.as_str().into() });
            }
        }
        Ok(pass)
    }

    fn take(&self, key: Fingerprint, grant: &Grant) -> Result<(), Refusal> {
        let terms = self.credentials.check_grant(grant.clone(), key)?;
        let subject = match terms.permit {
            Permit::Read(dataset) => Subject::Read(dataset),
            Permit::Write { block, .. } => Subject::Write(block),
        };
        let mut grants = self.grants.lock();
        // A user's processes share a key, and may each bring a grant of another age.
        let is_outdone = |(known, signer): &(Terms, Fingerprint)| {
            known.expires < terms.expires || self.credentials.revocations().contains(*signer)
        };
        if grants.peek(&(key, subject)).is_none_or(is_outdone) {
            grants.put((key, subject), (terms, grant.signer_key()?));
        }
        Ok(())
    }

    fn permit(&self, key: Fingerprint, subject: Subject) -> Option<Permit> {
        let mut grants = self.grants.lock();
        let (terms, signer) = grants.get(&(key, subject))?;
        let is_revoked = self.credentials.revocations().contains(*signer);
        (Timestamp::now() < terms.expires && !is_revoked).then(|| terms.permit.clone())
    }

    fn may_read(&self, key: Fingerprint, dataset: DatasetId) -> Result<(), Refusal> {
        self.permit(key, Subject::Read(dataset)).map(drop).ok_or(Refusal::NeedsGrant(dataset))
    }

    fn may_write(
        &self,
        key: Fingerprint,
        block: BlockId,
        downstream: &[Peer],
    ) -> Result<DatasetId, Refusal> {
        let own = self.store.identity.node;
        let is_as_chosen = |(head, rest): (&Peer, &[Peer])| head.node == own && rest == downstream;
        match self.permit(key, Subject::Write(block)) {
            Some(Permit::Write { dataset, pipeline, .. })
                if pipeline.split_first().is_some_and(is_as_chosen) =>
            {
                Ok(dataset)
            }
            _ => Err(Refusal::BadGrant(format!("none covers this write of block {block}"))),
        }
    }

    async fn dataset_of(&self, block: BlockId) -> Result<DatasetId, Refusal> {
        if let Some(&dataset) = self.datasets.lock().get(&block) {
            return Ok(dataset);
        }
        let store = self.store.clone();
        let read = move || match Block(&*store.file(block)?).header() {
            Ok(header) => Ok(header),
            // Mending writes the header again, from what the namenode knows.
            Err(_) if !store.is_salvaged(block) => {
                store.set_damaged(block, true);
                Err(Refusal::AwaitsRepair(block))
            }
            Err(cause) => Err(bad_block(block)(&cause)),
        };
        let header = tokio::task::spawn_blocking(read).await.unwrap_or(Err(Refusal::Stopping))?;
        self.datasets.lock().put(block, header.dataset);
        Ok(header.dataset)
    }
}
