//! Knowing the other members, and that they still have the disks that they had.
//!
//! A member that comes back with an empty disk has forgotten its votes and what it acknowledged,
//! and could help a leader with a shorter log to win. So each data directory has a random number,
//! each member remembers the first that it hears for an id, and any other is turned away.

use std::{collections::BTreeMap, sync::Arc};

use phdfs_common::ids::random_u64;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::on_database;
use crate::{
    database::Database,
    state::{Result, storage},
};

const KEY: &str = "roll";

/// What a member says of itself with every message and answer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct MemberIdentity {
    pub id: u64,
    /// The backup that its log starts from. Members with different ones never follow each other.
    origin: u64,
    disk: u64,
}

/// Whom a message is for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Addressee {
    id: u64,
    disk: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub(super) enum Rejection {
    #[error("the namenodes were not all restored from the same backup")]
    OtherOrigin,
    #[error("the namenode at that address has the id {0}")]
    OtherId(u64),
    #[error(
        "namenode {0} has lost the data that it had, and cannot take its old place; remove it with \
         `phdfs admin namenode remove {0}`, and add it again under a new id"
    )]
    LostDisk(u64),
    #[error("{0}")]
    Failed(String),
}

/// What a member keeps on disk.
#[derive(Clone, Serialize, Deserialize)]
struct RegistryRow {
    origin: u64,
    /// Each member's, this one's included.
    disks: BTreeMap<u64, u64>,
}

pub(super) struct MemberRegistry {
    pub id: u64,
    disk: u64,
    known: Mutex<RegistryRow>,
    database: Arc<Database>,
}

impl MemberRegistry {
    pub async fn open(database: Arc<Database>, id: u64, origin: u64) -> Result<Self> {
        let known = on_database(&database, move |database| {
            if let Some(known) = database.load(KEY)? {
                return Ok(known);
            }
            let known = RegistryRow { origin, disks: [(id, random_u64())].into() };
            database.save(KEY, &known).map(|()| known)
        });
        let known: RegistryRow = known.await.map_err(storage)?;
        let disk = *known.disks.get(&id).ok_or_else(|| storage("its own disk is not on record"))?;
        Ok(Self { id, disk, known: Mutex::new(known), database })
    }

    pub async fn identity(&self) -> MemberIdentity {
        MemberIdentity { id: self.id, origin: self.known.lock().await.origin, disk: self.disk }
    }

    pub async fn addressee(&self, id: u64) -> Addressee {
        Addressee { id, disk: self.known.lock().await.disks.get(&id).copied() }
    }

    async fn update(
        &self,
        known: &mut RegistryRow,
        edit: impl FnOnce(&mut RegistryRow),
    ) -> Result<(), Rejection> {
        let mut edited = known.clone();
        edit(&mut edited);
        let saved = on_database(&self.database, |db| db.save(KEY, &edited).map(|()| edited)).await;
        *known = saved.map_err(|cause| Rejection::Failed(cause.to_string()))?;
        Ok(())
    }

    /// Lets a member that has neither a log nor a backup of its own join a restored group.
    pub async fn adopt_origin(
        &self,
        inviter: MemberIdentity,
        to: Addressee,
    ) -> Result<(), Rejection> {
        let mut known = self.known.lock().await;
        if to.id != self.id || known.origin != 0 {
            return Ok(());
        }
        self.update(&mut known, |known| known.origin = inviter.origin).await
    }

    /// Checks that a message from `sender` is meant for this member as it is.
    pub async fn admit(&self, sender: MemberIdentity, to: Addressee) -> Result<(), Rejection> {
        if to.id != self.id {
            return Err(Rejection::OtherId(self.id));
        }
        self.recognise(sender).await?;
        match to.disk {
            Some(disk) if disk != self.disk => Err(Rejection::LostDisk(self.id)),
            _ => Ok(()),
        }
    }

    /// Checks a member's identity. A new one is on disk before anything can rest on what it says.
    pub async fn recognise(&self, peer: MemberIdentity) -> Result<(), Rejection> {
        let mut known = self.known.lock().await;
        match known.disks.get(&peer.id).copied() {
            // An empty disk has no origin either, but that is not what is wrong with it.
            Some(disk) if disk != peer.disk && peer.origin == 0 => {
                Err(Rejection::LostDisk(peer.id))
            }
            _ if peer.origin != known.origin => Err(Rejection::OtherOrigin),
            Some(disk) if disk == peer.disk => Ok(()),
            Some(_) => Err(Rejection::LostDisk(peer.id)),
            None => {
                self.update(&mut known, |known| known.disks.extend([(peer.id, peer.disk)])).await
            }
        }
    }
}
