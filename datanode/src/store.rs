//! The replicas on all disks, and news of them for the namenodes. Methods that touch a disk block.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    num::NonZeroUsize,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{
    ids::{BlockId, ClusterId, NodeId},
    limits::MAX_BLOCK_BYTES,
    wire::{Refusal, heartbeat::BlockEvent},
};
use rustix::process::{Resource, getrlimit};
use tokio::sync::mpsc;

use crate::{
    Config, StartError,
    disk::{Disk, DiskIdentity},
};

/// A namenode that falls further behind than this gets a full report instead.
const MAX_WAITING_EVENTS: usize = 65_536;
const MAX_OPEN_BLOCKS: u64 = 16_384;

pub(crate) type Event = (BlockId, BlockEvent);

pub(crate) struct Store {
    pub identity: DiskIdentity,
    pub disks: Vec<Disk>,
    reserve_bytes: u64,
    next_disk: AtomicUsize,
    replicas: Mutex<Replicas>,
    open: Mutex<LruCache<BlockId, Arc<File>>>,
}

#[derive(Default)]
struct Replicas {
    disk_of: HashMap<BlockId, usize>,
    listeners: Vec<mpsc::Sender<Event>>,
}

impl Replicas {
    fn announce(&mut self, event: Event) {
        self.listeners.retain(|listener| listener.try_send(event).is_ok());
    }
}

/// A block being received. If it is dropped unpublished, its file is removed.
pub(crate) struct Draft {
    pub file: File,
    block: BlockId,
    disk: usize,
    path: PathBuf,
}

impl Drop for Draft {
    fn drop(&mut self) {
        // What cannot be removed now is removed at the next start.
        let _ = fs::remove_file(&self.path);
    }
}

pub(crate) fn bad_block(block: BlockId) -> impl Fn(&dyn std::fmt::Display) -> Refusal {
    move |cause| Refusal::BadBlock { block, cause: cause.to_string() }
}

impl Store {
    pub fn open(config: &Config, cluster: ClusterId) -> Result<Self, StartError> {
        let on = |dir: &std::path::Path| {
            let dir = dir.to_owned();
            move |cause| StartError::Disk { dir, cause }
        };
        let mut disks = Vec::new();
        let mut owners = Vec::new();
        for dir in &config.disks {
            let disk = Disk::open(dir).map_err(on(dir))?;
            owners.push(disk.load::<DiskIdentity>("identity").map_err(on(dir))?);
            disks.push(disk);
        }
        let node = owners.iter().flatten().next().map_or_else(NodeId::random, |owner| owner.node);
        let identity = DiskIdentity { cluster, node };
        for (disk, owner) in disks.iter().zip(&owners) {
            let why = match owner {
                Some(owner) if owner.cluster != cluster => {
                    format!("it belongs to cluster {}, not {cluster}", owner.cluster)
                }
                Some(owner) if owner.node != node => "it belongs to another datanode".into(),
                _ => continue,
            };
            return Err(on(disk.dir())(io::Error::other(why)));
        }
        let mut replicas = Replicas::default();
        for (number, (disk, owner)) in disks.iter().zip(owners).enumerate() {
            if owner.is_none() {
                disk.save("identity", &identity).map_err(on(disk.dir()))?;
            }
            let blocks = disk.blocks().map_err(on(disk.dir()))?;
            replicas.disk_of.extend(blocks.into_iter().map(|block| (block, number)));
        }
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let max_open = NonZeroUsize::new((descriptors / 4).min(MAX_OPEN_BLOCKS) as usize);
        Ok(Self {
            identity,
            disks,
            reserve_bytes: config.reserve.as_u64(),
            next_disk: AtomicUsize::new(0),
            replicas: Mutex::new(replicas),
            open: Mutex::new(LruCache::new(max_open.unwrap_or(NonZeroUsize::MIN))),
        })
    }

    /// Every replica now, and the changes from here on. The channel closes if it overflows.
    pub fn subscribe(&self) -> (Vec<Event>, mpsc::Receiver<Event>) {
        let (sender, receiver) = mpsc::channel(MAX_WAITING_EVENTS);
        let mut replicas = self.replicas.lock();
        replicas.listeners.push(sender);
        (replicas.disk_of.keys().map(|&block| (block, BlockEvent::Added)).collect(), receiver)
    }

    pub fn announce_verified(&self, block: BlockId) {
        self.replicas.lock().announce((block, BlockEvent::Verified));
    }

    /// The capacity of the disks and the room for blocks on them, counting a filesystem once.
    pub fn space(&self) -> (u64, u64) {
        let spaces = self.disks.iter().filter_map(|disk| disk.space().ok());
        let spaces: HashMap<_, _> = spaces.map(|space| (space.filesystem, space)).collect();
        let room = spaces.values().map(|space| space.free.saturating_sub(self.reserve_bytes));
        (spaces.values().map(|space| space.capacity).sum(), room.sum())
    }

    pub fn file(&self, block: BlockId) -> Result<Arc<File>, Refusal> {
        let disk = self.replicas.lock().disk_of.get(&block).copied();
        let disk = disk.ok_or(Refusal::NoSuchBlock(block))?;
        if let Some(file) = self.open.lock().get(&block) {
            return Ok(file.clone());
        }
        match File::open(self.disks[disk].block_path(block)) {
            Ok(file) => Ok(self.open.lock().get_or_insert(block, || Arc::new(file)).clone()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                tracing::warn!("block {block} has vanished from {:?}", self.disks[disk].dir());
                self.forget(block);
                Err(Refusal::NoSuchBlock(block))
            }
            Err(cause) => Err(bad_block(block)(&cause)),
        }
    }

    /// Starts a block on the next disk that has room. Taking turns spreads reads over the disks.
    pub fn draft(&self, block: BlockId) -> Result<Draft, Refusal> {
        if self.replicas.lock().disk_of.contains_key(&block) {
            return Err(Refusal::Exists(format!("block {block}")));
        }
        let first = self.next_disk.fetch_add(1, Relaxed);
        let mut refusal = Refusal::DisksFull;
        for disk in (0..self.disks.len()).map(|turn| (first + turn) % self.disks.len()) {
            let needed = self.reserve_bytes + MAX_BLOCK_BYTES;
            if self.disks[disk].space().is_ok_and(|space| space.free >= needed) {
                let path = self.disks[disk].draft_path(block);
                match File::create_new(&path) {
                    Ok(file) => return Ok(Draft { file, block, disk, path }),
                    Err(cause) => refusal = bad_block(block)(&cause),
                }
            }
        }
        Err(refusal)
    }

    /// Syncs the draft and makes it a replica.
    pub fn publish(&self, draft: Draft) -> io::Result<()> {
        self.disks[draft.disk].publish(draft.block, &draft.file)?;
        let mut replicas = self.replicas.lock();
        replicas.disk_of.insert(draft.block, draft.disk);
        replicas.announce((draft.block, BlockEvent::Added));
        Ok(())
    }

    pub fn move_to_trash(&self, block: BlockId) -> io::Result<()> {
        let disk = self.replicas.lock().disk_of.get(&block).copied();
        match disk.map_or(Ok(()), |disk| self.disks[disk].move_to_trash(block)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.forget(block),
        }
        Ok(())
    }

    fn forget(&self, block: BlockId) {
        let mut replicas = self.replicas.lock();
        replicas.disk_of.remove(&block);
        replicas.announce((block, BlockEvent::Removed));
        drop(replicas);
        self.open.lock().pop(&block);
    }
}
