//! The client's copy of the part of layer 1 that it uses: pile to block to datanodes.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{
    ids::{BlockId, PileId},
    wire::{Peer, namenode::Locate},
};

use crate::{Result, namenodes::Namenodes};

/// The piles remembered beyond those of the largest dataset opened: about a terabyte's worth.
const SPARE_PILES: NonZeroUsize = NonZeroUsize::new(1 << 18).unwrap();
const PILES_PER_CALL: usize = 4096;

pub(super) struct Place {
    pub block: BlockId,
    pub replicas: Vec<Peer>,
}

pub(super) struct Locator {
    namenodes: Arc<Namenodes>,
    places: Mutex<LruCache<PileId, Arc<Place>>>,
}

impl Locator {
    pub fn new(namenodes: Arc<Namenodes>) -> Self {
        let mut places = LruCache::unbounded();
        places.resize(SPARE_PILES);
        Self { namenodes, places: Mutex::new(places) }
    }

    /// Makes room to remember a dataset of `piles`.
    pub fn reserve(&self, piles: usize) {
        let mut places = self.places.lock();
        let capacity = places.cap().max(SPARE_PILES.saturating_add(piles));
        places.resize(capacity);
    }

    /// The places of `piles`, from memory where possible. Freed piles are left out.
    pub async fn locate(&self, piles: &[PileId]) -> Result<HashMap<PileId, Arc<Place>>> {
        let mut found = HashMap::with_capacity(piles.len());
        let mut unknown = Vec::new();
        {
            let mut places = self.places.lock();
            for &pile in piles {
                match places.get(&pile) {
                    Some(place) => drop(found.insert(pile, place.clone())),
                    None => unknown.push(pile),
                }
            }
        }
        found.extend(self.refresh(&unknown).await?);
        Ok(found)
    }

    /// The places of `piles` and of the others in their blocks, from the namenode.
    pub async fn refresh(&self, piles: &[PileId]) -> Result<HashMap<PileId, Arc<Place>>> {
        let mut found = HashMap::new();
        for asked in piles.chunks(PILES_PER_CALL) {
            let blocks = self.namenodes.call(Locate { piles: asked.to_vec() }).await?;
            let mut places = self.places.lock();
            for pile in asked {
                places.pop(pile);
            }
            for location in blocks {
                let place = Arc::new(Place { block: location.block, replicas: location.replicas });
                for pile in location.piles {
                    places.put(pile, place.clone());
                    found.insert(pile, place.clone());
                }
            }
        }
        Ok(found)
    }
}
