//! A user's grants to read datasets.
//!
//! A grant is renewed long before it expires, so that reading goes on while no namenode is up. It
//! is shown to a datanode when that asks for it.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Weak},
    time::Duration,
};

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{
    clock::Timestamp,
    ids::DatasetId,
    transport::{Dialer, Role},
    wire::{
        Peer,
        access::{Grant, GrantRead, Granted},
        datanode::Request,
    },
};
use tokio_util::task::AbortOnDropHandle;

use crate::{ErrorKind, Result, error::Detail, namenodes::Namenodes};

/// Any others are asked for again when they are wanted.
const KEPT: NonZeroUsize = NonZeroUsize::new(256).unwrap();

pub(crate) struct Grants {
    namenodes: Arc<Namenodes>,
    held: Mutex<LruCache<DatasetId, (Grant, AbortOnDropHandle<()>)>>,
}

/// Shows a grant to a datanode.
pub(crate) async fn present(dialer: &Dialer, peer: &Peer, grant: Box<Grant>) -> Result<()> {
    let address = peer.address.clone();
    match dialer.call(Role::Datanode, &address, &Request::Present(grant)).await {
        Ok(Ok(())) => Ok(()),
        Ok(Err(refusal)) => Err(Detail::DatanodeRefused { address, refusal }.into()),
        Err(cause) => Err(Detail::Datanode { address, cause }.into()),
    }
}

impl Grants {
    pub fn new(namenodes: Arc<Namenodes>) -> Arc<Self> {
        Arc::new(Self { namenodes, held: Mutex::new(LruCache::new(KEPT)) })
    }

    /// A grant for `dataset`, which is kept fresh from now on.
    pub async fn get(self: &Arc<Self>, dataset: DatasetId) -> Result<Grant> {
        let held = self.held.lock().get(&dataset).map(|(grant, _)| grant.clone());
        if let Some(grant) = held.filter(|grant| Timestamp::now() < grant.terms.expires) {
            return Ok(grant);
        }
        let Granted { grant, renew_every_ms } = self.namenodes.call(GrantRead(dataset)).await?;
        let every = Duration::from_millis(renew_every_ms);
        let renewal = renew(Arc::downgrade(self), self.namenodes.clone(), dataset, every);
        self.held
            .lock()
            .put(dataset, (grant.clone(), AbortOnDropHandle::new(tokio::spawn(renewal))));
        Ok(grant)
    }
}

async fn renew(
    grants: Weak<Grants>,
    namenodes: Arc<Namenodes>,
    dataset: DatasetId,
    every: Duration,
) {
    loop {
        tokio::time::sleep(every).await;
        let renewed = namenodes.call(GrantRead(dataset)).await;
        let Some(grants) = grants.upgrade() else { return };
        let mut held = grants.held.lock();
        match (renewed, held.peek_mut(&dataset)) {
            (Ok(renewed), Some((grant, _))) => *grant = renewed.grant,
            (Err(error), _) if error.kind() == ErrorKind::Unavailable => {}
            _ => return drop(held.pop(&dataset)),
        }
    }
}
