//! Applying the log to the state, and keeping layer 1 and the revoked keys in step with it.

use std::{io, path::Path, sync::Arc};

use futures::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StoredMembership,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf},
};
use phdfs_common::{
    codec,
    stored::{Change, Commit, StripeChange},
    transport::Revocations,
    wire::{Refusal, change::Outcome},
};

use super::{
    Types, on_database,
    snapshot::{self, Dump},
};
use crate::{
    database::Database,
    pile_manager::SharedPileManager,
    state::{self, Result, View, Writes, keys, users},
};

pub(super) type Applied = (Option<LogIdOf<Types>>, StoredMembershipOf<Types>);

pub(super) fn applied(view: &dyn View) -> Result<Applied> {
    Ok(view.get(keys::APPLIED)?.unwrap_or_default())
}

#[derive(Clone)]
pub(crate) struct Machine {
    database: Arc<Database>,
    piles: SharedPileManager,
    revoked: Revocations,
    spool_dir: Arc<Path>,
}

impl Machine {
    pub async fn open(
        database: Arc<Database>,
        piles: SharedPileManager,
        revoked: Revocations,
        dir: &Path,
    ) -> io::Result<Self> {
        let spool_dir = dir.to_owned();
        tokio::task::spawn_blocking(move || snapshot::remove_abandoned_spools(&spool_dir))
            .await??;
        let machine = Self { database, piles, revoked, spool_dir: dir.into() };
        machine.load().await?;
        Ok(machine)
    }

    /// Finishes installing a snapshot, if one is waiting, and builds layer 1 from the state.
    async fn load(&self) -> io::Result<()> {
        let Self { piles, revoked, spool_dir, .. } = self.clone();
        on_database(&self.database, move |database| {
            snapshot::install_spooled(database, &spool_dir)?;
            *database.recent_changes.lock() = Default::default();
            revoked.extend(users::revocations(&database.view())?);
            piles.lock().load(&database.view())
        })
        .await
    }

    /// The command's writes and the applied index go in one batch, so an entry applies once.
    fn apply_entry(&self, entry: EntryOf<Types>, is_own: bool) -> Result<Result<Outcome>> {
        let view = self.database.view();
        let (_, mut membership) = applied(&view)?;
        let (mut outcome, mut writes) = (Ok(Outcome::Done), Writes::new());
        match &entry.payload {
            EntryPayload::Blank => {}
            EntryPayload::Membership(members) => {
                membership = StoredMembership::new(Some(entry.log_id), members.clone());
            }
            EntryPayload::Normal(command) => match state::execute(&view, command) {
                Ok((done, changes)) => (outcome, writes) = (Ok(done), changes),
                Err(failure @ Refusal::Storage(_)) => return Err(failure),
                Err(refusal) => outcome = Err(refusal),
            },
        }
        let position: Applied = (Some(entry.log_id), membership);
        writes.insert(keys::APPLIED.to_vec(), Some(codec::encode(&position)));
        self.database.recent_changes.lock().follow(&view, &writes)?;
        self.database.write(&writes)?;
        if writes.range(vec![keys::DATASETS]..vec![keys::DATASETS + 1]).any(|row| row.1.is_none()) {
            self.database.start_flush()?;
        }
        self.revoked.extend(users::revocations_in(&writes)?);

        let mut piles = self.piles.lock();
        // So that a block can be read before its datanodes' next heartbeats. Only the member that
        // proposed the commit: another may be applying it long after those replicas were removed.
        if is_own && let EntryPayload::Normal(command) = &entry.payload {
            let written = match command.change() {
                Some(Change::Commit(Commit { block: Some(block), .. })) => {
                    block.replicas.iter().map(|&node| (block.id, node)).collect()
                }
                Some(Change::Stripe(StripeChange::Commit { stripe, holders, .. })) => {
                    stripe.parity().iter().map(|shard| shard.block).zip(holders.clone()).collect()
                }
                _ => Vec::new(),
            };
            for (block, node) in written {
                if writes.contains_key(&keys::block(block)) {
                    piles.note_replica(block, node);
                }
            }
        }
        piles.follow(&writes)?;
        Ok(outcome)
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = Dump;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Dump>> {
        let ((last_log_id, last_membership), parts) = snapshot::dump(self.database.clone()).await?;
        let meta = SnapshotMeta { last_log_id, last_membership };
        Ok(Snapshot { meta, snapshot: Dump::Streamed(parts) })
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Dump;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<Applied> {
        on_database(&self.database, |database| applied(&database.view())).await
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let (machine, is_own) = (self.clone(), responder.is_some());
            let outcome =
                on_database(&self.database, move |_| machine.apply_entry(entry, is_own)).await?;
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, dump: Dump) -> io::Result<()> {
        let dir = self.spool_dir.clone();
        on_database(&self.database, move |_| snapshot::spool_for_install(dump, &dir)).await?;
        self.load().await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Dump>>> {
        Ok(Some(self.build_snapshot().await?).filter(|built| built.meta.last_log_id.is_some()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use openraft::{entry::RaftEntry, testing::log_id};
    use phdfs_common::{
        clock::Timestamp,
        ids::{BlockId, DatasetId, LeaseId, NodeId, PileId, RequestId},
        stored::{NewPile, StoredBlock},
        wire::{Peer, heartbeat::Heartbeat},
    };

    use super::*;
    use crate::{pile_manager::Liveness, state::Policy};

    #[tokio::test]
    async fn a_member_that_catches_up_believes_the_datanodes_and_not_an_old_commit() {
        for (is_own, replicas) in [(true, 1), (false, 0)] {
            let dir = tempfile::tempdir().unwrap();
            let database = Arc::new(Database::open(dir.path(), 8 << 20).unwrap());
            let machine =
                Machine::open(database, Default::default(), Default::default(), dir.path())
                    .await
                    .unwrap();
            let (node, lease, pile, long) =
                (NodeId(1), LeaseId(1), PileId(1), Duration::from_secs(60));
            let holds_nothing = Heartbeat {
                load: Default::default(),
                peer: Peer { node, address: String::new() },
                rack: String::new(),
                capacity_bytes: 0,
                free_bytes: 0,
                session: 0,
                sequence: 0,
                events: Vec::new(),
                is_complete: true,
            };
            assert!(machine.piles.lock().datanodes.note("node", &holds_nothing, Instant::now()));

            // Each command's number is also the id of what it makes.
            let (dataset, id) = (DatasetId(1), BlockId(2));
            let piles =
                vec![NewPile { id: pile, data_len: 1, entries: 1, next: pile, is_awaited: true }];
            let block =
                Some(StoredBlock { id, lease, ends_lease: false, piles, replicas: vec![node] });
            let changes = [
                Change::EnsureDataset {
                    name: "ds".to_owned().try_into().unwrap(),
                    replication: None,
                },
                Change::Allocate { dataset, lease, starts_lease: true, avoid: Vec::new() },
                Change::Commit(Commit { dataset, block, dirs: Vec::new(), files: Vec::new() }),
            ];
            for (change, number) in changes.into_iter().zip(1u64..) {
                let command = state::Command {
                    caller: String::new(),
                    id: RequestId(number),
                    now: Timestamp(0),
                    fresh: number,
                    policy: Policy {
                        default_replication: 1,
                        lease: long,
                        pin_idle_after: long,
                        pin_retention: long,
                    },
                    action: state::Action::Client(change),
                };
                let entry = EntryOf::<Types>::new_normal(log_id::<Types>(1, 1, number), command);
                machine.apply_entry(entry, is_own).unwrap().unwrap();
            }
            let liveness = Liveness { now: Instant::now(), dead_after: long };
            assert_eq!(machine.piles.lock().locate(&[pile], liveness)[0].replicas.len(), replicas);
        }
    }
}
