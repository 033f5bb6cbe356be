//! The piles that are cached for slots. They are never reported, copied or repaired.
//!
//! ```text
//! slots/DATASET/PILE.pile      a block that holds this one pile
//! slots/DATASET/PILE.partial   the same, with entries missing; removed at start
//! slots/DATASET/ID.part        being written; removed at start
//! ```
//!
//! Nothing is synced. What a power cut damages fails its checksum, and is dropped and loaded again.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use bytes::Bytes;
use parking_lot::Mutex;
use phdfs_common::{
    format::{Block, FormatError},
    ids::{BlockId, DatasetId, NodeId, PileId},
    limits::MAX_BLOCK_BYTES,
    slot_store::{SlotStore, Supplier, Traffic},
};

use super::{
    Store,
    open_files::{OpenFiles, open_files},
};

const MAX_OPEN_PILES: u64 = 65_536;

/// One copy of a pile. Loading the pile again makes another.
#[derive(Clone, Copy)]
pub(crate) struct Cached {
    /// Keys its open file and its table, which may differ from an earlier copy's.
    pub id: BlockId,
    disk: usize,
    is_whole: bool,
}

#[derive(Default)]
struct SlotPiles {
    piles: HashMap<PileId, Cached>,
    traffic: Traffic,
}

pub(crate) struct DiskSlotStore {
    node: NodeId,
    /// Weak, because a stop waits until the disks are let go.
    store: Weak<Store>,
    dirs: Vec<PathBuf>,
    slots: Mutex<HashMap<DatasetId, SlotPiles>>,
    open: OpenFiles,
    supplier: Mutex<Option<Arc<dyn Supplier>>>,
}

fn ignore_not_found(outcome: io::Result<()>) -> io::Result<()> {
    outcome
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// The entries of `dir` whose names start with an id.
fn entries_by_id<T: std::str::FromStr>(dir: &Path) -> impl Iterator<Item = (T, PathBuf)> + use<T> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter_map(|path| Some((path.file_stem()?.to_str()?.parse().ok()?, path)))
}

impl DiskSlotStore {
    /// Finds what earlier runs cached. What cannot be listed is loaded again.
    pub fn open(store: &Arc<Store>) -> Self {
        let dirs: Vec<_> = store.disks.iter().map(|disk| disk.dir().join("slots")).collect();
        let mut slots = HashMap::<DatasetId, SlotPiles>::new();
        for (disk, dir) in dirs.iter().enumerate().filter(|(disk, _)| store.disks[*disk].is_up()) {
            for (dataset, dir) in entries_by_id(dir) {
                let piles = &mut slots.entry(dataset).or_default().piles;
                for (pile, path) in entries_by_id(&dir) {
                    if path.extension().is_some_and(|end| end == "pile")
                        && !piles.contains_key(&pile)
                    {
                        piles.insert(pile, Cached { id: BlockId::random(), disk, is_whole: true });
                    } else {
                        let _ = fs::remove_file(path);
                    }
                }
            }
        }
        Self {
            node: store.identity.node,
            store: Arc::downgrade(store),
            dirs,
            slots: Mutex::new(slots),
            open: open_files(MAX_OPEN_PILES),
            supplier: Mutex::default(),
        }
    }

    fn path(&self, (dataset, pile): (DatasetId, PileId), cached: Cached) -> PathBuf {
        let extension = if cached.is_whole { "pile" } else { "partial" };
        self.dirs[cached.disk].join(format!("{dataset}/{pile}.{extension}"))
    }

    pub fn find(&self, (dataset, pile): (DatasetId, PileId)) -> Option<Cached> {
        self.slots.lock().get(&dataset)?.piles.get(&pile).copied()
    }

    pub fn file_if_open(&self, cached: Cached) -> Option<Arc<File>> {
        self.open.lock().get(&cached.id).cloned()
    }

    pub fn file(&self, at: (DatasetId, PileId), cached: Cached) -> io::Result<Arc<File>> {
        if let Some(file) = self.file_if_open(cached) {
            return Ok(file);
        }
        let file = Arc::new(File::open(self.path(at, cached))?);
        self.open.lock().put(cached.id, file.clone());
        // If it was dropped meanwhile, an open file would keep its space.
        if self.find(at).is_none_or(|now| now.id != cached.id) {
            self.open.lock().pop(&cached.id);
        }
        Ok(file)
    }

    pub fn count(&self, dataset: DatasetId, count: impl FnOnce(&mut Traffic)) {
        if let Some(slot) = self.slots.lock().get_mut(&dataset) {
            count(&mut slot.traffic);
        }
    }

    pub fn supplier(&self) -> Option<Arc<dyn Supplier>> {
        self.supplier.lock().clone()
    }

    /// Reads all of a pile, and drops it unless it is sound. Says whether it was. This blocks.
    pub fn check(&self, at: (DatasetId, PileId)) -> bool {
        let Some(cached) = self.find(at) else { return false };
        let is_sound = || {
            let file = self.file(at, cached)?;
            let directory = Block(&*file).directory()?;
            let placed = directory.pile(at.1).ok_or(FormatError::Damaged("directory"))?;
            Ok::<_, FormatError>(placed.shape.corruptions(&Block(&*file).pile(placed)?).is_empty())
        };
        let is_sound = is_sound().unwrap_or(false);
        if !is_sound && self.find(at).is_some() {
            tracing::warn!("the cached pile {:?} is damaged, and dropped", self.path(at, cached));
            let _ = self.remove(at);
            self.count(at.0, |traffic| traffic.losses += 1);
        }
        is_sound
    }

    /// The free bytes of a disk beyond its reserve, if it can be written to.
    fn room(&self, disk: usize) -> Option<u64> {
        let store = self.store.upgrade()?;
        Some(store.disks[disk].space().ok()?.free.saturating_sub(store.reserve_bytes))
    }

    /// A disk with room, which is never the last room for a replica.
    fn choose_disk(&self, pile: PileId) -> io::Result<usize> {
        let has_room =
            |&disk: &usize| self.room(disk).is_some_and(|room| room >= 2 * MAX_BLOCK_BYTES);
        let (disks, first) = (self.dirs.len(), (pile.0 >> 32) as usize);
        let found = (first..first + disks).map(|turn| turn % disks).find(has_room);
        found.ok_or_else(|| io::Error::new(io::ErrorKind::StorageFull, "no disk has room"))
    }
}

impl SlotStore for DiskSlotStore {
    fn node(&self) -> NodeId {
        self.node
    }

    fn keep_only(&self, datasets: &HashSet<DatasetId>) -> io::Result<()> {
        let mut slots = self.slots.lock();
        let dropped: Vec<_> = slots.extract_if(|id, _| !datasets.contains(id)).collect();
        for &dataset in datasets {
            slots.entry(dataset).or_default();
        }
        drop(slots);
        let mut outcome = Ok(());
        for (dataset, slot) in dropped {
            slot.piles.values().for_each(|cached| drop(self.open.lock().pop(&cached.id)));
            let dirs = self.dirs.iter().enumerate();
            for (_, dir) in dirs.filter(|(disk, _)| self.room(*disk).is_some()) {
                let removed = ignore_not_found(fs::remove_dir_all(dir.join(dataset.to_string())));
                outcome = outcome.and(removed);
            }
        }
        outcome
    }

    fn piles(&self, dataset: DatasetId) -> HashSet<PileId> {
        let slots = self.slots.lock();
        slots.get(&dataset).into_iter().flat_map(|slot| slot.piles.keys().copied()).collect()
    }

    fn put(&self, at: (DatasetId, PileId), block: &[Bytes], is_whole: bool) -> io::Result<()> {
        self.remove(at)?;
        let cached = Cached { id: BlockId::random(), disk: self.choose_disk(at.1)?, is_whole };
        let path = self.path(at, cached);
        let draft = path.with_file_name(format!("{}.part", cached.id));
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            let mut file = File::create(&draft)?;
            block.iter().try_for_each(|part| file.write_all(part))?;
            fs::rename(&draft, &path)
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft)))?;
        let cached = self.slots.lock().get_mut(&at.0).map(|slot| slot.piles.insert(at.1, cached));
        // Its slot may have been stopped meanwhile.
        cached.map_or_else(|| ignore_not_found(fs::remove_file(path)), |_| Ok(()))
    }

    fn remove(&self, at: (DatasetId, PileId)) -> io::Result<()> {
        let removed = self.slots.lock().get_mut(&at.0).and_then(|slot| slot.piles.remove(&at.1));
        let Some(cached) = removed else { return Ok(()) };
        self.open.lock().pop(&cached.id);
        ignore_not_found(fs::remove_file(self.path(at, cached)))
    }

    fn traffic(&self, dataset: DatasetId) -> Traffic {
        self.slots.lock().get(&dataset).map(|slot| slot.traffic).unwrap_or_default()
    }

    fn supply_from(&self, supplier: Arc<dyn Supplier>) {
        *self.supplier.lock() = Some(supplier);
    }
}
