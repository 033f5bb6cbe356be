//! Applying the log to the state, and keeping layer 1 in step with it.

use std::{io, path::Path, sync::Arc};

use futures::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StoredMembership,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf},
};
use phdfs_common::{
    codec,
    wire::{
        Refusal,
        change::{Change, Commit, Outcome},
    },
};

use super::{
    Types, on_database,
    snapshot::{self, Dump},
};
use crate::{
    database::Database,
    pile_manager::SharedPileManager,
    state::{self, Action, Command, Result, View, Writes, keys},
};

pub(super) type Applied = (Option<LogIdOf<Types>>, StoredMembershipOf<Types>);

pub(super) fn applied(view: &dyn View) -> Result<Applied> {
    Ok(view.get(keys::APPLIED)?.unwrap_or_default())
}

#[derive(Clone)]
pub(crate) struct Machine {
    database: Arc<Database>,
    piles: SharedPileManager,
    spool_dir: Arc<Path>,
}

impl Machine {
    pub async fn open(
        database: Arc<Database>,
        piles: SharedPileManager,
        dir: &Path,
    ) -> io::Result<Self> {
        let machine = Self { database, piles, spool_dir: dir.into() };
        machine.load().await?;
        Ok(machine)
    }

    /// Finishes installing a snapshot, if one is waiting, and builds layer 1 from the state.
    async fn load(&self) -> io::Result<()> {
        let Self { piles, spool_dir, .. } = self.clone();
        on_database(&self.database, move |database| {
            snapshot::install_spooled(database, &spool_dir)?;
            piles.lock().load(&database.view())
        })
        .await
    }

    /// The command's writes and the applied index go in one batch, so an entry applies once.
    fn apply_entry(&self, entry: EntryOf<Types>) -> Result<Result<Outcome>> {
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
        self.database.write(&writes)?;

        let mut piles = self.piles.lock();
        // So that a block can be read before its datanodes' next heartbeats.
        if let EntryPayload::Normal(Command { action: Action::Client(change), .. }) = &entry.payload
            && let Change::Commit(Commit { block: Some(block), .. }) = change
            && writes.contains_key(&keys::block(block.id))
        {
            piles.note_replicas(block.id, &block.replicas);
        }
        piles.follow(&writes)?;
        Ok(outcome)
    }

    async fn snapshot(&self) -> io::Result<SnapshotOf<Types, Dump>> {
        let ((last_log_id, last_membership), snapshot) =
            snapshot::dump(self.database.clone()).await?;
        Ok(Snapshot { meta: SnapshotMeta { last_log_id, last_membership }, snapshot })
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = Dump;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Dump>> {
        self.snapshot().await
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
            let machine = self.clone();
            let outcome = on_database(&self.database, move |_| machine.apply_entry(entry)).await?;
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
        Ok(Some(self.snapshot().await?).filter(|snapshot| snapshot.meta.last_log_id.is_some()))
    }
}
