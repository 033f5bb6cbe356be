//! Getting a version's manifest, and the locations of its piles, from datanodes.
//!
//! A large dataset has a few *keepers*: datanodes whose workers build its manifests once, and
//! serve them to every machine. What they keep is a cache, of which the namenode knows nothing.

use std::{pin::Pin, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Peer, Refusal, slots::SlotRoute};
use crate::{ids::DatasetId, path::InnerPath, stored::Version};

/// All that decides a manifest's contents.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ManifestId {
    pub dataset: DatasetId,
    pub version: u64,
    pub stamp: u64,
    /// It lists what is at and below these. The first must exist.
    pub tops: Vec<InnerPath>,
}

impl ManifestId {
    pub fn new(version: &Version, tops: Vec<InnerPath>) -> Self {
        Self { dataset: version.dataset, version: version.number, stamp: version.stamp, tops }
    }
}

/// Asks the namenode for a dataset's [`Keepers`]. Its cost does not grow with files or piles.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FindKeepers(pub DatasetId);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Keepers {
    /// The first builds, and the second has a copy of all that. Any others cache the pages that
    /// they are asked for. A dataset that one call can list has none.
    pub nodes: Vec<Peer>,
    /// Listing it takes seconds or more.
    pub is_large: bool,
    /// Changes when the locations of the dataset's piles do.
    pub placement: u64,
    pub slot: Option<SlotRoute>,
}

impl Keepers {
    /// How many of the first keepers have every page.
    pub const WHOLE: usize = 2;
}

/// Asks where two versions may differ. The answer is the first and last path of some ranges, in
/// order and with a `/` after a directory's, or nothing if the namenode does not remember.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangedRanges {
    pub dataset: DatasetId,
    /// The number and stamp of a version whose manifest is at hand.
    pub base: (u64, u64),
    pub version: u64,
}

/// Asks a keeper for a part of a manifest. It is answered with the length of each of the part's
/// items and then their bytes, or with no lengths while the keeper is still working on it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ReadManifest {
    pub id: ManifestId,
    pub part: ManifestPart,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ManifestPart {
    /// The list of its pages.
    Root,
    /// Each by its number and digest.
    Pages(Vec<(u32, u64)>),
    /// The table of where its piles are, as of this [placement](Keepers::placement) or a later one.
    Places(u64),
    /// Nothing, once the keeper has every page.
    Copy,
}

impl ReadManifest {
    /// The most pages or tops that one request names.
    pub const MAX_ITEMS: usize = 1024;
}

/// The items of a part, unless they are not ready yet.
pub type ManifestItems = Pin<Box<dyn Future<Output = Result<Option<Vec<Bytes>>, Refusal>> + Send>>;

/// What a datanode hands such requests to: the worker in its process.
pub trait ManifestKeeper: Send + Sync {
    /// Answers within a few seconds.
    fn read(self: Arc<Self>, request: ReadManifest) -> ManifestItems;
}
