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

use super::Namenodes;
use crate::{ErrorKind, Result, error::Detail};

/// Any others are asked for again when they are wanted.
const KEPT: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// A forked child reads its parent's grants, whose lock stays taken for ever if it was at the fork.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Grants {
    namenodes: Arc<Namenodes>,
    held: Mutex<LruCache<DatasetId, (Granted, AbortOnDropHandle<()>)>>,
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
        if let Some(held) = self.held(dataset) {
            return Ok(held.grant);
        }
        let granted = self.namenodes.call(GrantRead(dataset)).await?;
        self.keep(dataset, granted.clone(), Duration::from_millis(granted.renew_every_ms));
        Ok(granted.grant)
    }

    /// The grant that is held for `dataset`, unless it has expired.
    pub fn held(&self, dataset: DatasetId) -> Option<Granted> {
        let held = self.held.try_lock_for(MAX_LOCK_WAIT)?.get(&dataset)?.0.clone();
        (Timestamp::now() < held.grant.terms.expires).then_some(held)
    }

    /// Takes over the grant of another client with the same certificate. That one renews it when a
    /// quarter of its life has gone, and this one at half, so a worker of one epoch seldom has to.
    pub fn adopt(self: &Arc<Self>, dataset: DatasetId, granted: Granted) {
        if self.held(dataset).is_none() {
            let left = Duration::from_nanos(
                (granted.grant.terms.expires.0 - Timestamp::now().0).max(0) as u64,
            );
            let renew_in = left.saturating_sub(2 * Duration::from_millis(granted.renew_every_ms));
            self.keep(dataset, granted, renew_in.mul_f32(0.75 + fastrand::f32() / 4.0));
        }
    }

    fn keep(self: &Arc<Self>, dataset: DatasetId, granted: Granted, renew_in: Duration) {
        // The renewal must find the entry, so it waits for this lock.
        let mut held = self.held.lock();
        let renewal = renew(Arc::downgrade(self), self.namenodes.clone(), dataset, renew_in);
        held.put(dataset, (granted, AbortOnDropHandle::new(tokio::spawn(renewal))));
    }
}

async fn renew(
    grants: Weak<Grants>,
    namenodes: Arc<Namenodes>,
    dataset: DatasetId,
    mut pause: Duration,
) {
    loop {
        tokio::time::sleep(pause).await;
        let renewed = namenodes.call(GrantRead(dataset)).await;
        let Some(grants) = grants.upgrade() else { return };
        let mut held = grants.held.lock();
        let Some((granted, _)) = held.peek_mut(&dataset) else { return };
        match renewed {
            Ok(renewed) => *granted = renewed,
            Err(error) if error.kind() == ErrorKind::Unavailable => {}
            Err(_) => return drop(held.pop(&dataset)),
        }
        pause = Duration::from_millis(granted.renew_every_ms);
    }
}
