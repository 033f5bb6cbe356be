//! The replicas on all disks, and news of them for the namenodes. Methods that touch a disk block.

pub mod directories;
pub mod disk;
mod disk_list;
pub mod index;
mod open_files;
pub mod slots;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use phdfs_common::{
    buffers::HUGE_PAGE_BYTES,
    ids::BlockId,
    limits::MAX_BLOCK_BYTES,
    transport::Identity,
    wire::{Refusal, heartbeat::BlockEvent},
};
use rustix::{
    fs::{OFlags, fcntl_setfl},
    io::Errno,
};
use tokio::sync::mpsc;
use tokio_util::task::task_tracker::TaskTrackerToken;

use self::{
    disk::{Disk, DiskIdentity},
    disk_list::DiskList,
    open_files::{OpenFiles, open_files},
};
use crate::{Config, StartError};

/// A namenode that falls further behind than this gets a full report instead.
const MAX_WAITING_EVENTS: usize = 65_536;
const TRASH_HEADROOM_BYTES: u64 = 8 * MAX_BLOCK_BYTES;
const MAX_OPEN_BLOCKS: u64 = 16_384;

pub(crate) type Event = (BlockId, BlockEvent);

pub(crate) struct Store {
    pub identity: DiskIdentity,
    pub disks: Vec<Disk>,
    /// How many times a replica has been read in full to check it.
    pub scrubs: AtomicU64,
    disk_list: Mutex<DiskList>,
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
    /// The damaged ones that have all that could be had from the other replicas.
    salvaged: HashSet<BlockId>,
    listeners: Vec<mpsc::Sender<Event>>,
}

impl Replicas {
    /// Damage is announced first, so that no namenode counts on the replica for even a moment.
    fn add(&mut self, block: BlockId, disk: usize, is_damaged: bool) {
        if is_damaged {
            self.damaged.insert(block);
            self.announce((block, BlockEvent::Damaged));
        }
        self.disk_of.insert(block, disk);
        self.announce((block, BlockEvent::Added));
    }

    fn remove(&mut self, block: BlockId) {
        self.disk_of.remove(&block);
        self.damaged.remove(&block);
        self.salvaged.remove(&block);
        self.announce((block, BlockEvent::Removed));
    }

    fn announce(&mut self, event: Event) {
        self.listeners.retain(|listener| listener.try_send(event).is_ok());
    }
}

/// A block being received. If it is dropped unpublished, its file is removed.
pub(crate) struct PartialReplica {
    pub file: File,
    block: BlockId,
    disk: usize,
    path: PathBuf,
}

impl PartialReplica {
    /// Appends bytes. A disk that runs out of room is refused as full. Whole huge pages go past
    /// the page cache.
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        let is_huge_pages = !bytes.is_empty() && bytes.len().is_multiple_of(HUGE_PAGE_BYTES);
        let written = if is_huge_pages { self.write_direct(bytes)? } else { 0 };
        self.file.write_all(&bytes[written..]).map_err(write_failure(self.block))
    }

    /// Appends as many bytes past the page cache as the filesystem takes that way. As a rule their
    /// address and length, and the draft's length, must be multiples of a page.
    ///
    /// Filling the cache would cost more than all else that a datanode does with a block, and would
    /// push out what jobs are reading.
    fn write_direct(&mut self, bytes: &[u8]) -> Result<usize, Refusal> {
        let _ = fcntl_setfl(&self.file, OFlags::DIRECT);
        // After any error, the ordinary write or the sync shows whether the disk is at fault.
        let written = self.file.write(bytes).unwrap_or(0);
        let restored = fcntl_setfl(&self.file, OFlags::empty());
        restored.map_err(io::Error::from).map_err(write_failure(self.block))?;
        Ok(written)
    }
}

impl Write for PartialReplica {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_failure(block: BlockId) -> impl Fn(io::Error) -> Refusal {
    move |cause| match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Refusal::DisksFull,
        _ => bad_block(block)(&cause),
    }
}

impl Drop for PartialReplica {
    fn drop(&mut self) {
        // What cannot be removed now is removed at the next start.
        let _ = fs::remove_file(&self.path);
    }
}

pub(crate) fn bad_block(block: BlockId) -> impl Fn(&dyn std::fmt::Display) -> Refusal {
    move |cause| Refusal::BadBlock { block, cause: cause.to_string() }
}

impl Store {
    /// Attaches the disks that can be used. It fails only if none can, or another process has one.
    pub fn open(
        config: &Config,
        certified: &Identity,
        running: TaskTrackerToken,
    ) -> Result<Self, StartError> {
        let disks: Vec<_> = config.disks.iter().map(|dir| Disk::new(dir)).collect();
        let disk_list = DiskList::open(config, certified, &disks);
        let store = Self {
            identity: disk_list.identity,
            disks,
            scrubs: AtomicU64::new(0),
            disk_list: Mutex::new(disk_list),
            reserve_bytes: config.reserve.as_u64(),
            next_disk: AtomicUsize::new(0),
            replicas: Mutex::default(),
            open: open_files(MAX_OPEN_BLOCKS),
            _running: running,
        };
        let mut failures = Vec::new();
        for (number, disk) in store.disks.iter().enumerate() {
            match store.attach(number) {
                Ok(()) => {}
                Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy => {
                    return Err(StartError::Disk { dir: disk.dir().to_owned(), cause });
                }
                Err(cause) => failures.push((disk, cause)),
            }
        }
        if failures.len() == store.disks.len() {
            let causes =
                failures.iter().map(|(disk, why)| format!("{}: {why}", disk.dir().display()));
            return Err(StartError::NoDisk(causes.collect()));
        }
        failures.into_iter().for_each(|(disk, cause)| disk.complain(&cause));
        Ok(store)
    }

    /// Takes a disk into use, with its replicas.
    fn attach(&self, number: usize) -> io::Result<()> {
        let (disk, mut list) = (&self.disks[number], self.disk_list.lock());
        // A disk that could not be put on the list would be formatted again whenever it is missing.
        let may_format = || Ok(list.is_new(disk.dir()) && list.save().map(|()| true)?);
        let blocks = disk.attach(self.identity, may_format)?;
        if let Err(error) = list.note_formatted(disk.dir()) {
            tracing::warn!("{error}");
        }

        let (damaged, mut replicas) = (disk.damaged_blocks(), self.replicas.lock());
        for block in blocks {
            // It may have been made again on another disk while this one was down.
            if !replicas.disk_of.contains_key(&block) {
                replicas.add(block, number, damaged.contains(&block));
            }
        }
        Ok(())
    }

    /// The disks that can be written to, in the order of the config.
    pub fn writable_disks(&self) -> impl Iterator<Item = &Disk> {
        self.disks.iter().filter(|disk| disk.space().is_ok())
    }

    /// The disk for the datanode's files other than blocks.
    pub fn first_disk(&self) -> &Disk {
        let readable = || self.disks.iter().find(|disk| disk.is_up());
        self.writable_disks().next().or_else(readable).unwrap_or(&self.disks[0])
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

    pub fn is_salvaged(&self, block: BlockId) -> bool {
        self.replicas.lock().salvaged.contains(&block)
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
            replicas.salvaged.remove(&block);
            replicas.announce((block, BlockEvent::Repaired));
            drop(replicas);
            let _ = fs::remove_file(mark);
        }
    }

    /// Forgets the replicas on a disk that has gone, and attaches it again if it is back.
    fn reattach(&self, number: usize) {
        let disk = &self.disks[number];
        if disk.detach() {
            let mut replicas = self.replicas.lock();
            let lost = replicas.disk_of.iter().filter(|(_, home)| **home == number);
            for block in lost.map(|(block, _)| *block).collect::<Vec<_>>() {
                replicas.remove(block);
                self.open.lock().pop(&block);
            }
        }
        match self.attach(number) {
            Ok(()) => tracing::info!("the disk {:?} is in use", disk.dir()),
            Err(cause) => disk.complain(&cause),
        }
    }

    /// Brings the list of replicas into line with the disks. A disk that fails to list has none.
    pub fn reconcile(&self) {
        for (number, disk) in self.disks.iter().enumerate() {
            if !disk.is_up() {
                self.reattach(number);
                continue;
            }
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
                    (true, None) => replicas.add(block, number, disk.damage_mark(block).exists()),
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

    /// Says again that a replica is damaged. The damage may have grown since it was last repaired.
    pub fn announce_damaged(&self, block: BlockId) {
        let mut replicas = self.replicas.lock();
        if replicas.damaged.contains(&block) {
            replicas.announce((block, BlockEvent::Damaged));
        }
    }

    pub fn announce_salvaged(&self, block: BlockId) {
        let mut replicas = self.replicas.lock();
        if replicas.damaged.contains(&block) {
            replicas.salvaged.insert(block);
            replicas.announce((block, BlockEvent::Salvaged));
        }
    }

    /// Empties the trash of what is old, and of more where a disk has no room for new blocks.
    pub fn empty_trash(&self, retention: Duration) {
        for disk in self.writable_disks() {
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
        // Several disks that each lack room for a block do not add up to one that has it.
        let room = room.filter(|&bytes| bytes >= MAX_BLOCK_BYTES);
        (spaces.values().map(|space| space.capacity).sum(), room.sum())
    }

    pub fn file(&self, block: BlockId) -> Result<Arc<File>, Refusal> {
        self.file_if_open(block).map_or_else(|| self.reopen(block), Ok)
    }

    /// The file that has the replica's name now, which may not be the one that is open.
    pub fn reopen(&self, block: BlockId) -> Result<Arc<File>, Refusal> {
        let path = self.disks[self.disk_of(block)?].block_path(block);
        match File::open(&path).map(Arc::new) {
            Ok(file) => {
                self.open.lock().put(block, file.clone());
                // If it was replaced or deleted meanwhile, the old file would go on being read.
                let inode = |found: io::Result<fs::Metadata>| found.ok().map(|found| found.ino());
                if inode(path.metadata()) != inode(file.metadata()) {
                    self.open.lock().pop(&block);
                }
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

    /// A replica's file for reading past the page cache, if the filesystem allows that.
    pub fn open_direct(&self, block: BlockId) -> Option<File> {
        let path = self.disks[self.disk_of(block).ok()?].block_path(block);
        let flags = OFlags::DIRECT | OFlags::CLOEXEC;
        rustix::fs::open(path, flags, rustix::fs::Mode::empty()).ok().map(File::from)
    }

    /// A replica's file, if that takes no call to the disk.
    pub fn file_if_open(&self, block: BlockId) -> Option<Arc<File>> {
        self.disk_of(block).ok()?;
        self.open.lock().get(&block).cloned()
    }

    /// Starts a block on the next disk that has room. Taking turns spreads reads over the disks.
    pub fn draft(&self, block: BlockId) -> Result<PartialReplica, Refusal> {
        if self.disk_of(block).is_ok() {
            return Err(Refusal::Exists(format!("block {block}")));
        }
        let first = self.next_disk.fetch_add(1, Relaxed);
        let mut refusal = bad_block(block)(&"none of the datanode's disks is there and writable");
        for disk in (0..self.disks.len()).map(|turn| (first + turn) % self.disks.len()) {
            match self.draft_on(disk, block) {
                Ok(draft) => return Ok(draft),
                // That the working disks are full says more than that another is down.
                Err(_) if refusal == Refusal::DisksFull => {}
                Err(other) => refusal = other,
            }
        }
        Err(refusal)
    }

    /// Starts a block that will take the place of a replica, if there is one.
    pub fn draft_replacement(&self, block: BlockId) -> Result<PartialReplica, Refusal> {
        self.disk_of(block).map_or_else(|_| self.draft(block), |disk| self.draft_on(disk, block))
    }

    fn draft_on(&self, disk: usize, block: BlockId) -> Result<PartialReplica, Refusal> {
        let free = self.disks[disk].space().map_err(write_failure(block))?.free;
        if free < self.reserve_bytes.saturating_add(MAX_BLOCK_BYTES) {
            return Err(Refusal::DisksFull);
        }
        let path = self.disks[disk].draft_path(block);
        let file = File::create_new(&path).map_err(write_failure(block))?;
        Ok(PartialReplica { file, block, disk, path })
    }

    /// Syncs the draft and makes it a replica.
    pub fn publish(&self, draft: PartialReplica, is_sound: bool) -> Result<(), Refusal> {
        let (block, disk) = (draft.block, &self.disks[draft.disk]);
        if !is_sound {
            File::create(disk.damage_mark(block)).map_err(write_failure(block))?;
        }
        disk.publish(block, &draft.file).map_err(write_failure(block))?;
        self.open.lock().pop(&block);
        self.replicas.lock().add(block, draft.disk, !is_sound);
        if is_sound {
            self.set_damaged(block, false);
            // A damaged replica that has vanished leaves its mark behind.
            let _ = fs::remove_file(disk.damage_mark(block));
        }
        Ok(())
    }

    /// Keeps a replica that is about to be replaced, if it can, as long as a deleted one is kept.
    pub fn keep_in_trash(&self, block: BlockId) {
        if let Ok(disk) = self.disk_of(block) {
            let _ = self.disks[disk].keep_in_trash(block);
        }
    }

    pub fn move_to_trash(&self, block: BlockId) -> io::Result<()> {
        // A disk that was down for a while may have a second copy.
        for (number, disk) in self.disks.iter().enumerate().filter(|(_, disk)| disk.is_up()) {
            if let Err(error) = disk.move_to_trash(block)
                && error.kind() != io::ErrorKind::NotFound
                && self.disk_of(block) == Ok(number)
            {
                return Err(error);
            }
        }
        self.replicas.lock().remove(block);
        self.open.lock().pop(&block);
        Ok(())
    }
}
