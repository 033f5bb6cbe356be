//! A namenode's part in revoking keys: passing its list to the datanodes, and taking back from them
//! what a restored or emptied state has lost. [`phdfs_common::transport::Revocations`] enforces it.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use phdfs_common::{
    ids::RequestId,
    stored::{Change, Fingerprint, Revocation},
    transport::{Identity, Role},
    wire::{
        Refusal,
        revocation::{RevocationUpdate, SyncRevocations},
    },
};
use tokio::time::sleep;

use crate::{
    admission::Caller,
    service::Service,
    state::{self, Action, Result, users},
};

const REVOCATIONS_PER_COMMAND: usize = 4096;
const POLL_EVERY: Duration = Duration::from_millis(20);

/// What the datanodes have said of their lists.
#[derive(Default)]
pub(crate) struct DatanodeLists {
    /// By each datanode's key: the digest of its list, and when it gave that.
    digests: HashMap<Fingerprint, (Fingerprint, Instant)>,
    /// Since the start, some datanode's list has had nothing that this namenode's lacked.
    has_matched: bool,
}

impl Service {
    /// Refuses to lock out the caller, or the namenode that would have to spread the news.
    pub fn check_revocable(&self, caller: &Caller, revocations: &[Revocation]) -> Result<()> {
        let refuse = |what: &str| {
            Err(Refusal::Denied { user: caller.name().into(), what: format!("revoke {what}") })
        };
        let revokes = |key| revocations.iter().any(|revocation| revocation.key == key);
        if revokes(caller.identity.key) {
            refuse(
                "their own certificate; make another with `phdfs admin certificate issue`, and use that",
            )
        } else if revokes(self.credentials.identity().key) {
            refuse(
                "the certificate that the leading namenode is using; restart it with a new one, or remove it from the group",
            )
        } else {
            Ok(())
        }
    }

    pub fn sync_revocations(
        &self,
        datanode: &Identity,
        SyncRevocations { digest, list }: SyncRevocations,
    ) -> Result<RevocationUpdate> {
        if let Some(list) = list {
            self.credentials.merge_revocation_list(&list)?;
        }
        let is_same = digest == self.credentials.revocations().digest();
        {
            let mut lists = self.datanode_lists.lock();
            lists.digests.insert(datanode.key, (digest, Instant::now()));
            lists.has_matched |= is_same;
        }
        Ok(RevocationUpdate {
            list: (!is_same).then(|| self.credentials.revocation_list()).transpose()?,
            next_in_ms: self.config.timing.heartbeat.as_millis() as u64,
        })
    }

    /// Waits until each live datanode has this namenode's list, so that a revocation is in force and
    /// safe from a loss of the namenodes once it is acknowledged. One that takes longer than it would
    /// take to count as dead is not waited for.
    pub async fn wait_until_datanodes_know_revocations(&self) {
        let (revoked, dead_after) = (self.credentials.revocations(), self.config.timing.dead_after);
        let is_awaited = |(&key, &(digest, heard)): (&Fingerprint, &(Fingerprint, Instant))| {
            digest != revoked.digest() && heard.elapsed() < dead_after && !revoked.contains(key)
        };
        let deadline = Instant::now() + dead_after;
        self.wait_for_reports().await;
        while Instant::now() < deadline && self.datanode_lists.lock().digests.iter().any(is_awaited)
        {
            sleep(POLL_EVERY).await;
        }
    }

    /// A backup lacks the revocations that came after it. So a restored namenode lets no client in
    /// until the datanodes have had time to hand those back, and no user until one of them has.
    /// An empty one, which may be of a new cluster, waits only for the first datanode.
    pub async fn await_lost_revocations(&self, caller: &Caller) -> Result<()> {
        if !matches!(caller.role(), Role::Admin | Role::User) {
            return Ok(());
        }
        let has_matched = || self.datanode_lists.lock().has_matched;
        if self.has_heard_all() && has_matched() {
            return Ok(());
        }
        let lineage = self.read_small(|view| state::lineage(view)).await?;
        if lineage.is_restored {
            self.wait_for_reports().await;
        } else if lineage.number == 0 {
            while !has_matched() && !self.has_heard_all() {
                // Datanodes report only to the leader, and this sends the client there.
                self.consensus.catch_up().await?;
                sleep(POLL_EVERY).await;
            }
        } else {
            return Ok(());
        }
        if self.credentials.revocations().contains(caller.identity.key) {
            Err(Refusal::Revoked(caller.identity.name.clone()))
        } else if caller.role() == Role::User && lineage.is_restored && !has_matched() {
            Err(Refusal::AwaitsRecovery)
        } else {
            Ok(())
        }
    }

    /// Puts in the log the revocations that this leader knows of and the state has no row for: those
    /// that datanodes have handed back, and the keys of revoked users, whose own rows are overwritten
    /// when their names are given again.
    pub async fn log_revocations(&self) -> Result<()> {
        let known = self.credentials.revocations().to_vec();
        let unlogged = self.read(move |view| users::without_rows(view, known)).await?;
        for batch in unlogged.chunks(REVOCATIONS_PER_COMMAND) {
            let action = Action::Client(Change::Revoke(batch.to_vec()));
            self.consensus.propose(self.command("namenode", RequestId::random(), action)).await?;
        }
        Ok(())
    }
}
