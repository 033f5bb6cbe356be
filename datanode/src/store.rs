//! The replicas on all disks, and news of them for the namenodes. Methods that touch a disk block.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File},
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use phdfs_common::{
    ids::{BlockId, ClusterId, NodeId},
    limits::MAX_BLOCK_BYTES,
    wire::{Refusal, heartbeat::BlockEvent},
};
use rustix::io::Errno;
use tokio::sync::mpsc;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{
    Config, StartError,
    disk::{Disk, DiskIdentity},
    open_files::{OpenFiles, open_files},
};

/// A namenode that falls further behind than this gets a full report instead.
const MAX_WAITING_EVENTS: usize = 65_536;
const TRASH_HEADROOM_BYTES: u64 = 8 * MAX_BLOCK_BYTES;
const MAX_OPEN_BLOCKS: u64 = 16_384;

pub(crate) type Event = (BlockId, BlockEvent);

pub(crate) struct Store {
    pub identity: DiskIdentity,
    pub disks: Vec<Disk>,
    reserve_bytes: u64,
    next_disk: AtomicUsize,
    replicas: Mutex<Replicas>,
    open: OpenFiles,
    /// Last, so that whoever waits for the datanode to stop finds its disks unlocked.
    _running: TaskTrackerToken,
}

#[derive(Default)]
struct Replicas {
    disk_of: BTreeMap<BlockId, usize>,
    damaged: HashSet<BlockId>,
    listeners: Vec<mpsc::Sender<Event>>,
}

impl Replicas {
    fn add(&mut self, block: BlockId, disk: usize) {
        self.disk_of.insert(block, disk);
        self.announce((block, BlockEvent::Added));
    }

    fn remove(&mut self, block: BlockId) {
        self.disk_of.remove(&block);
        self.damaged.remove(&block);
        self.announce((block, BlockEvent::Removed));
    }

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
    pub fn open(
        config: &Config,
        cluster: ClusterId,
        running: TaskTrackerToken,
    ) -> Result<Self, StartError> {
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
            let damaged = disk.damaged_blocks().map_err(on(disk.dir()))?.into_iter();
            replicas.damaged.extend(damaged.filter(|b| replicas.disk_of.get(b) == Some(&number)));
        }
        Ok(Self {
            identity,
            disks,
            reserve_bytes: config.reserve.as_u64(),
            next_disk: AtomicUsize::new(0),
            replicas: Mutex::new(replicas),
            open: open_files(MAX_OPEN_BLOCKS),
            _running: running,
        })
    }

    /// Every replica now, and the changes from here on. The channel closes if it overflows.
    pub fn subscribe(&self) -> (Vec<Event>, mpsc::Receiver<Event>) {
        let (sender, receiver) = mpsc::channel(MAX_WAITING_EVENTS);
        let mut replicas = self.replicas.lock();
        replicas.listeners.push(sender);
        let added = replicas.disk_of.keys().map(|&block| (block, BlockEvent::Added));
        let damaged = replicas.damaged.iter().map(|&block| (block, BlockEvent::Damaged));
        // Damage first, so that no namenode counts on a damaged replica for even a moment.
        (damaged.chain(added).collect(), receiver)
    }

    pub fn len(&self) -> usize {
        self.replicas.lock().disk_of.len()
    }

    /// The next replica in order of ids, which wraps round.
    pub fn block_after(&self, block: BlockId) -> Option<BlockId> {
        let blocks = &self.replicas.lock().disk_of;
        let later = blocks.range(BlockId(block.0.wrapping_add(1))..);
        later.chain(blocks).next().map(|(block, _)| *block)
    }

    fn disk_of(&self, block: BlockId) -> Result<usize, Refusal> {
        self.replicas.lock().disk_of.get(&block).copied().ok_or(Refusal::NoSuchBlock(block))
    }

    pub fn is_damaged(&self, block: BlockId) -> bool {
        self.replicas.lock().damaged.contains(&block)
    }

    pub fn set_damaged(&self, block: BlockId, is_damaged: bool) {
        let mut replicas = self.replicas.lock();
        let Some(&disk) = replicas.disk_of.get(&block) else { return };
        let mark = self.disks[disk].damage_mark(block);
        // A mark that cannot be written only means that the damage is found anew after a restart.
        if is_damaged && replicas.damaged.insert(block) {
            replicas.announce((block, BlockEvent::Damaged));
            drop(replicas);
            tracing::warn!("block {block} in {:?} is damaged", self.disks[disk].dir());
            let _ = File::create(mark);
        } else if !is_damaged && replicas.damaged.remove(&block) {
            replicas.announce((block, BlockEvent::Mended));
            drop(replicas);
            let _ = fs::remove_file(mark);
        }
    }

    /// Brings the list of replicas into line with the disks. A disk that fails to list has none.
    pub fn reconcile(&self) {
        for (number, disk) in self.disks.iter().enumerate() {
            let present: HashSet<_> = disk.blocks().unwrap_or_default().into_iter().collect();
            let replicas = self.replicas.lock();
            let expected = replicas.disk_of.iter().filter(|(_, home)| **home == number);
            let gone = expected.map(|(block, _)| block).filter(|block| !present.contains(block));
            let new = present.iter().filter(|block| !replicas.disk_of.contains_key(block));
            let changed: Vec<_> = gone.chain(new).copied().collect();
            drop(replicas);
            for block in changed {
                // Looked at again under the lock, in case it was just published or deleted.
                let mut replicas = self.replicas.lock();
                match (disk.block_path(block).is_file(), replicas.disk_of.get(&block)) {
                    (true, None) => replicas.add(block, number),
                    (false, Some(&home)) if home == number => {
                        tracing::warn!("block {block} has vanished from {:?}", disk.dir());
                        replicas.remove(block);
                        self.open.lock().pop(&block);
                    }
                    _ => {}
                }
            }
        }
    }

    pub fn announce_verified(&self, block: BlockId) {
        self.replicas.lock().announce((block, BlockEvent::Verified));
    }

    /// Empties the trash of what is old, and of more where a disk has no room for new blocks.
    pub fn empty_trash(&self, retention: Duration) {
        for disk in &self.disks {
            let wanted_bytes = self.reserve_bytes.saturating_add(TRASH_HEADROOM_BYTES);
            if let Err(error) = disk.empty_trash(retention, wanted_bytes) {
                tracing::warn!("cannot empty the trash in {:?}: {error}", disk.dir());
            }
        }
    }

    /// The capacity of the disks and the room for blocks on them, counting a filesystem once.
    pub fn space(&self) -> (u64, u64) {
        let spaces = self.disks.iter().filter_map(|disk| disk.space().ok());
        let spaces: HashMap<_, _> = spaces.map(|space| (space.filesystem, space)).collect();
        let room = spaces.values().map(|space| space.free.saturating_sub(self.reserve_bytes));
        (spaces.values().map(|space| space.capacity).sum(), room.sum())
    }

    pub fn file(&self, block: BlockId) -> Result<Arc<File>, Refusal> {
        self.file_if_open(block).map_or_else(|| self.reopen(block), Ok)
    }

    /// The file that has the replica's name now, which may not be the one that is open.
    pub fn reopen(&self, block: BlockId) -> Result<Arc<File>, Refusal> {
        match File::open(self.disks[self.disk_of(block)?].block_path(block)).map(Arc::new) {
            Ok(file) => {
                self.open.lock().put(block, file.clone());
                Ok(file)
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Refusal::NoSuchBlock(block))
            }
            Err(cause) => {
                let shortages = [Errno::MFILE, Errno::NFILE, Errno::NOMEM].map(Some);
                if !shortages.contains(&Errno::from_io_error(&cause)) {
                    self.set_damaged(block, true);
                }
                Err(bad_block(block)(&cause))
            }
        }
    }

    /// A replica's file, if that takes no call to the disk.
    pub fn file_if_open(&self, block: BlockId) -> Option<Arc<File>> {
        self.disk_of(block).ok()?;
        self.open.lock().get(&block).cloned()
    }

    /// Starts a block on the next disk that has room. Taking turns spreads reads over the disks.
    pub fn draft(&self, block: BlockId) -> Result<Draft, Refusal> {
        if self.disk_of(block).is_ok() {
            return Err(Refusal::Exists(format!("block {block}")));
        }
        let first = self.next_disk.fetch_add(1, Relaxed);
        let on_turn = |turn| self.draft_on((first + turn) % self.disks.len(), block);
        (1..self.disks.len()).fold(on_turn(0), |draft, turn| draft.or_else(|_| on_turn(turn)))
    }

    /// Starts a block that will take the place of a replica.
    pub fn draft_replacement(&self, block: BlockId) -> Result<Draft, Refusal> {
        self.draft_on(self.disk_of(block)?, block)
    }

    fn draft_on(&self, disk: usize, block: BlockId) -> Result<Draft, Refusal> {
        let bad = |cause: io::Error| bad_block(block)(&cause);
        if self.disks[disk].space().map_err(bad)?.free < self.reserve_bytes + MAX_BLOCK_BYTES {
            return Err(Refusal::DisksFull);
        }
        let path = self.disks[disk].draft_path(block);
        Ok(Draft { file: File::create_new(&path).map_err(bad)?, block, disk, path })
    }

    /// Syncs the draft and makes it a replica.
    pub fn publish(&self, draft: Draft) -> io::Result<()> {
        self.disks[draft.disk].publish(draft.block, &draft.file)?;
        self.open.lock().pop(&draft.block);
        self.replicas.lock().add(draft.block, draft.disk);
        self.set_damaged(draft.block, false);
        Ok(())
    }

    pub fn move_to_trash(&self, block: BlockId) -> io::Result<()> {
        match self.disk_of(block).map_or(Ok(()), |disk| self.disks[disk].move_to_trash(block)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.replicas.lock().remove(block),
        }
        self.open.lock().pop(&block);
        Ok(())
    }
}
