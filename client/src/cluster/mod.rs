//! Talking to a cluster's nodes: which to ask, where piles are, and with what permission.

mod datanodes;
mod grants;
mod lanes;
mod locator;
mod namenodes;
mod pages;
mod places;
mod turns;

pub(crate) use datanodes::{Backlog, Datanode, Datanodes, SMALL_REQUEST_BYTES};
pub(crate) use grants::{Grants, present};
pub(crate) use lanes::Lanes;
pub(crate) use locator::{Located, Locations, Locator, Place};
pub use namenodes::Namenodes;
pub use pages::Pages;
use phdfs_common::ids::{NodeId, PileId};
pub(crate) use places::PlaceTable;

use crate::order::mix;

/// Readers ask the nearest of a pile's datanodes first. In a slot, that is the pile's home.
pub fn distance(pile: PileId, node: NodeId) -> u64 {
    mix(pile.0 ^ node.0)
}
