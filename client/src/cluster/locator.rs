//! The client's copy of the part of layer 1 that it uses: pile to block to datanodes.

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{
    ids::{BlockId, PileId},
    wire::{
        Peer,
        namenode::BlockLocation,
        slots::{SlotOf, SlotRoute},
    },
};

use super::Namenodes;
use crate::Result;

/// The piles remembered beyond those of the open datasets: about a terabyte's worth.
const SPARE_PILES: NonZeroUsize = NonZeroUsize::new(1 << 18).unwrap();

/// Where the piles of an open dataset were when it was opened.
pub(crate) type Locations = Arc<Vec<BlockLocation>>;

pub(crate) struct Place {
    pub block: BlockId,
    pub replicas: Vec<Peer>,
    /// `replicas` are the datanodes of this slot.
    pub slot: Option<SlotOf>,
    /// A slot that may have a copy, and is asked first.
    pub copy: Option<Arc<Place>>,
}

impl Place {
    fn new(location: &BlockLocation) -> Self {
        let block = location.block;
        let stored = Self { block, replicas: location.replicas.clone(), slot: None, copy: None };
        let Some(SlotRoute { slot, nodes }) = location.slot.clone() else { return stored };
        let cached = Self { block, replicas: nodes, slot: Some(slot), copy: None };
        match slot.is_outside {
            true => cached,
            false => Self { copy: (!cached.replicas.is_empty()).then(|| cached.into()), ..stored },
        }
    }

    fn slot_nodes(&self) -> &[Peer] {
        let cached = self.copy.as_deref().unwrap_or(self);
        if cached.slot.is_some() { &cached.replicas } else { &[] }
    }
}

pub(crate) struct Locator {
    namenodes: Arc<Namenodes>,
    places: Mutex<LruCache<PileId, Arc<Place>>>,
    /// Those of the open datasets, each with its number of piles.
    reserved: Mutex<Vec<(Weak<Vec<BlockLocation>>, usize)>>,
    checked_at: Mutex<Instant>,
}

impl Locator {
    pub fn new(namenodes: Arc<Namenodes>) -> Self {
        let mut places = LruCache::unbounded();
        places.resize(SPARE_PILES);
        let (reserved, checked_at) = (Mutex::default(), Mutex::new(Instant::now()));
        Self { namenodes, places: Mutex::new(places), reserved, checked_at }
    }

    /// Says yes to one caller in each `period`.
    pub fn is_check_due(&self, period: Duration) -> bool {
        let mut checked_at = self.checked_at.lock();
        let is_due = checked_at.elapsed() >= period;
        if is_due {
            *checked_at = Instant::now();
        }
        is_due
    }

    /// Locates `pile` again. If its slot has come, gone or moved, all known piles are refreshed.
    pub async fn check_slot(&self, pile: PileId, known: &Place) -> Result<()> {
        let found = self.namenodes.locate(&[pile]).await?.pop();
        if found.is_some_and(|found| Place::new(&found).slot_nodes() != known.slot_nodes()) {
            let all: Vec<_> = self.places.lock().iter().map(|(pile, _)| *pile).collect();
            self.refresh(&all).await?;
        }
        Ok(())
    }

    /// Makes room to remember a dataset's piles for as long as its `locations` live.
    fn reserve(&self, locations: &Locations) {
        let mut reserved = self.reserved.lock();
        reserved.retain(|(other, _)| other.strong_count() > 0);
        let piles = locations.iter().map(|location| location.piles.len()).sum();
        reserved.push((Arc::downgrade(locations), piles));
        let all = reserved.iter().map(|(_, piles)| piles).sum();
        self.places.lock().resize(SPARE_PILES.saturating_add(all));
    }

    /// Asks the namenode where all of a dataset's `piles` are, and remembers that.
    pub async fn preload(&self, piles: &[PileId]) -> Result<Locations> {
        let locations = Arc::new(self.namenodes.locate(piles).await?);
        self.reserve(&locations);
        self.learn(locations.iter(), true);
        Ok(locations)
    }

    /// Takes over another client's `locations`, for the piles that this one has not located.
    pub fn adopt(&self, locations: &Locations) {
        self.reserve(locations);
        self.learn(locations.iter(), false);
    }

    /// Brings adopted `locations` up to date. It forgets none, since a namenode that has just
    /// started may not have heard of their replicas yet.
    pub async fn update(&self, locations: &Locations) -> Result<()> {
        let piles = locations.iter().flat_map(|location| location.piles.iter().copied());
        let fresh = self.namenodes.locate(&piles.collect::<Vec<_>>()).await?;
        let is_placed = |at: &&BlockLocation| !at.replicas.is_empty() || at.slot.is_some();
        self.learn(fresh.iter().filter(is_placed), true);
        Ok(())
    }

    fn learn<'a>(&self, locations: impl Iterator<Item = &'a BlockLocation>, replaces: bool) {
        let mut places = self.places.lock();
        for location in locations {
            let place = Arc::new(Place::new(location));
            for pile in &location.piles {
                if replaces || !places.contains(pile) {
                    places.put(*pile, place.clone());
                }
            }
        }
    }

    /// The place of each of `piles`, from memory where possible. One that was freed has none.
    pub async fn locate(&self, piles: &[PileId]) -> Result<Vec<Option<Arc<Place>>>> {
        let mut found: Vec<_> = {
            let mut places = self.places.lock();
            piles.iter().map(|pile| places.get(pile).cloned()).collect()
        };
        let unknown = piles.iter().zip(&found).filter(|(_, place)| place.is_none());
        let unknown: Vec<_> = unknown.map(|(pile, _)| *pile).collect();
        let gaps = found.iter_mut().filter(|place| place.is_none());
        gaps.zip(self.refresh(&unknown).await?).for_each(|(gap, fresh)| *gap = fresh);
        Ok(found)
    }

    /// The same from the namenode, which also tells of the other piles in their blocks.
    pub async fn refresh(&self, piles: &[PileId]) -> Result<Vec<Option<Arc<Place>>>> {
        let blocks = self.namenodes.locate(piles).await?;
        let (mut found, mut places) = (HashMap::new(), self.places.lock());
        for pile in piles {
            places.pop(pile);
        }
        for location in blocks {
            let place = Arc::new(Place::new(&location));
            for pile in location.piles {
                places.put(pile, place.clone());
                found.insert(pile, place.clone());
            }
        }
        Ok(piles.iter().map(|pile| found.get(pile).cloned()).collect())
    }
}
