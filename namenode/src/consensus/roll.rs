//! Knowing the other members, and that they still have the disks that they had.
//!
//! A member that comes back with an empty disk has forgotten its votes and what it acknowledged,
//! and could help a leader with a shorter log to win. So each data directory has a random number,
//! each member remembers the first that it hears for an id, and any other is turned away.

use std::{collections::BTreeMap, sync::Arc};

use phdfs_common::{codec, ids::random_u64};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::on_database;
use crate::{
    database::Database,
    state::{Result, decode, storage},
};

const KEY: &str = "disks";

/// Each member's disk, this one's included.
type Disks = BTreeMap<u64, u64>;

/// What a member says of itself with every message and answer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Card {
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

pub(super) struct Roll {
    pub own: Card,
    disks: Mutex<Disks>,
    database: Arc<Database>,
}

fn save(database: &Database, disks: &Disks) -> Result<()> {
    database.db.put_cf(database.log(), KEY, codec::encode(disks)).map_err(storage)?;
    database.sync()
}

impl Roll {
    pub async fn open(database: Arc<Database>, id: u64, origin: u64) -> Result<Self> {
        let disks = on_database(&database, move |database| {
            let stored = database.db.get_cf(database.log(), KEY).map_err(storage)?;
            let mut disks: Disks = stored.map_or(Ok(Disks::new()), |stored| decode(&stored))?;
            let disk = *disks.entry(id).or_insert_with(random_u64);
            save(database, &disks).map(|()| (disk, disks))
        });
        let (disk, disks) = disks.await.map_err(storage)?;
        Ok(Self { own: Card { id, origin, disk }, disks: Mutex::new(disks), database })
    }

    pub async fn addressee(&self, id: u64) -> Addressee {
        Addressee { id, disk: self.disks.lock().await.get(&id).copied() }
    }

    /// Checks that a message from `sender` is meant for this member as it is.
    pub async fn admit(&self, sender: Card, to: Addressee) -> Result<(), Rejection> {
        if to.id != self.own.id {
            return Err(Rejection::OtherId(self.own.id));
        }
        self.recognise(sender).await?;
        match to.disk {
            Some(disk) if disk != self.own.disk => Err(Rejection::LostDisk(self.own.id)),
            _ => Ok(()),
        }
    }

    /// Checks a member's card. A new one is on disk before anything can rest on what it says.
    pub async fn recognise(&self, card: Card) -> Result<(), Rejection> {
        if card.origin != self.own.origin {
            return Err(Rejection::OtherOrigin);
        }
        let mut disks = self.disks.lock().await;
        match disks.get(&card.id) {
            Some(&disk) if disk == card.disk => return Ok(()),
            Some(_) => return Err(Rejection::LostDisk(card.id)),
            None => {}
        }
        let mut more = disks.clone();
        more.insert(card.id, card.disk);
        let saved = on_database(&self.database, |database| save(database, &more).map(|()| more));
        *disks = saved.await.map_err(|cause| Rejection::Failed(cause.to_string()))?;
        Ok(())
    }
}
