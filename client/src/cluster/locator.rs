//! The client's copy of the part of layer 1 that it uses: pile to block to datanodes.
//!
//! An open dataset has a table of all its piles. Other piles, and those that have moved since their
//! table was made, are located when they are read, and remembered for a while.

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use lru::LruCache;
use once_cell::race::OnceBox;
use parking_lot::{Mutex, RwLock};
use phdfs_common::{
    ids::{BlockId, PileId},
    wire::{
        Peer,
        manifest::Keepers,
        namenode::BlockLocation,
        slots::{SlotOf, SlotRoute},
        stripes::StripeRoute,
    },
};

use super::{Namenodes, PlaceTable};
use crate::Result;

/// About a terabyte's worth.
const REMEMBERED_PILES: NonZeroUsize = NonZeroUsize::new(1 << 18).unwrap();

/// Where an open dataset's piles and manifest were at one time.
pub(crate) struct Located {
    pub keepers: Keepers,
    pub table: PlaceTable,
    /// For each block of the table, once it has been read.
    places: Vec<OnceBox<Arc<Place>>>,
}

impl Located {
    pub fn new(keepers: Keepers, table: PlaceTable) -> Arc<Self> {
        let places = std::iter::repeat_with(OnceBox::new).take(table.blocks()).collect();
        Arc::new(Self { keepers, table, places })
    }

    fn place(&self, pile: PileId) -> Option<&Arc<Place>> {
        let number = self.table.find(pile)?;
        Some(self.places[number].get_or_init(|| {
            let location =
                BlockLocation { slot: self.keepers.slot.clone(), ..self.table.block(number) };
            Box::new(Arc::new(Place { is_in_table: true, ..Place::new(&location) }))
        }))
    }
}

/// The latest of them. A locator uses it for as long as it lives.
pub(crate) type Locations = Arc<RwLock<Arc<Located>>>;

pub(crate) struct Place {
    pub block: BlockId,
    pub replicas: Vec<Peer>,
    /// Where it can be rebuilt from, if no replica answers.
    pub stripe: Option<StripeRoute>,
    /// `replicas` are the datanodes of this slot.
    pub slot: Option<SlotOf>,
    /// A slot that may have a copy, and is asked first.
    pub copy: Option<Arc<Place>>,
    /// Its dataset keeps it up to date.
    pub is_in_table: bool,
}

impl Place {
    fn new(location: &BlockLocation) -> Self {
        let block = location.block;
        let stored = Self {
            block,
            replicas: location.replicas.clone(),
            stripe: location.stripe.clone(),
            slot: None,
            copy: None,
            is_in_table: false,
        };
        let Some(SlotRoute { slot, nodes }) = location.slot.clone() else { return stored };
        let cached = Self {
            block,
            replicas: nodes,
            stripe: None,
            slot: Some(slot),
            copy: None,
            is_in_table: false,
        };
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
    /// Those of the open datasets.
    tables: Mutex<Vec<Weak<RwLock<Arc<Located>>>>>,
    checked_at: Mutex<Instant>,
}

impl Locator {
    pub fn new(namenodes: Arc<Namenodes>) -> Self {
        let mut places = LruCache::unbounded();
        places.resize(REMEMBERED_PILES);
        let (tables, checked_at) = (Mutex::default(), Mutex::new(Instant::now()));
        Self { namenodes, places: Mutex::new(places), tables, checked_at }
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

    /// Starts to use an open dataset's table.
    pub fn add(&self, located: Arc<Located>) -> Locations {
        let (locations, mut tables) = (Arc::new(RwLock::new(located.clone())), self.tables.lock());
        tables.retain(|other| other.strong_count() > 0);
        tables.push(Arc::downgrade(&locations));
        drop(tables);
        self.replace(&locations, located);
        locations
    }

    /// What is remembered is older than the new table, and would hide it.
    pub fn replace(&self, locations: &Locations, located: Arc<Located>) {
        *locations.write() = located;
        self.places.lock().clear();
    }

    /// The place of each of `piles`, from memory where possible. One that was freed has none.
    pub async fn locate(&self, piles: &[PileId]) -> Result<Vec<Option<Arc<Place>>>> {
        let mut found: Vec<_> = {
            let (mut places, mut tables) = (self.places.lock(), None::<Vec<_>>);
            let mut locate = |pile: &PileId| {
                if !places.is_empty()
                    && let Some(place) = places.get(pile)
                {
                    return Some(place.clone());
                }
                let tables = tables.get_or_insert_with(|| {
                    let open = self.tables.lock();
                    open.iter()
                        .rev()
                        .filter_map(|table| Some(table.upgrade()?.read().clone()))
                        .collect()
                });
                let (tried, place) = tables
                    .iter()
                    .enumerate()
                    .find_map(|(at, table)| Some((at, table.place(*pile)?)))?;
                // A mix of many datasets would otherwise search all their tables for each file.
                if tried > 1 {
                    places.put(*pile, place.clone());
                }
                Some(place.clone())
            };
            piles.iter().map(&mut locate).collect()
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
