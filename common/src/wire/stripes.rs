//! Erasure coding: making stripes, finding their members, and how safe they keep a dataset.

use serde::{Deserialize, Serialize};

use super::Peer;
use crate::{
    ids::{BlockId, DatasetId, NodeId},
    path::Label,
    stored::{Code, Stripe},
};

/// A stripe for a worker to make.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StripePlan {
    pub dataset: DatasetId,
    pub dataset_name: Label,
    pub code: Code,
    /// Each data block, and the replica to read.
    pub data: Vec<(BlockId, Peer)>,
    /// Where each parity block goes.
    pub parity: Vec<Peer>,
}

/// Where the members of a block's stripe are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StripeRoute<P = Peer> {
    /// The best holder of each member: the data blocks, and then the parity blocks.
    pub holders: Vec<Option<P>>,
    /// The first names the stripe.
    pub parity: Vec<BlockId>,
}

impl<P> StripeRoute<P> {
    /// How many members it takes to rebuild another.
    pub fn needed(&self) -> usize {
        self.holders.len().saturating_sub(self.parity.len())
    }

    /// Each parity block that has a holder.
    pub fn parity_holders(&self) -> impl Iterator<Item = (BlockId, &P)> + Clone {
        let parity = self.parity.iter().zip(&self.holders[self.needed()..]);
        parity.filter_map(|(block, holder)| Some((*block, holder.as_ref()?)))
    }

    /// The same with the holders named in another way.
    pub fn map<Q>(&self, mut rename: impl FnMut(&P) -> Q) -> StripeRoute<Q> {
        let holders = self.holders.iter().map(|holder| holder.as_ref().map(&mut rename)).collect();
        StripeRoute { holders, parity: self.parity.clone() }
    }
}

/// How the holder of a parity block is to rebuild the entries that a read wants of a data block.
///
/// The stripe comes from the parity block, and the datanodes' addresses from the namenodes. So a
/// reader can point the datanode neither at other blocks nor at other hosts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rebuild {
    pub block: BlockId,
    pub parity: BlockId,
    /// Members and their holders, the likeliest to answer first.
    pub sources: Vec<(u8, NodeId)>,
}

/// A stripe, and the live holders of its other members: the sound ones first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StripeSources {
    pub stripe: Stripe,
    pub sources: Vec<(u8, Peer)>,
}

/// Asks for the [`Redundancy`] of one dataset, or of all that the caller may read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MeasureRedundancy(pub Option<Label>);

/// What a dataset's replicas and parity cost, and what they protect it from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Redundancy {
    pub dataset: Label,
    pub replication: u8,
    pub code: Option<Code>,
    /// The file bytes in its data blocks, deleted ones included.
    pub data_bytes: u64,
    /// Those in all their replicas and parity blocks.
    pub disk_bytes: u64,
    /// How many more datanodes may fail, whichever they are, with nothing lost. There is no number
    /// if something is out of reach already.
    pub failures_tolerated: Option<u8>,
    /// The blocks that have settled and are not yet as its code asks: in no stripe or one that is to be
    /// regrouped, or with other than one replica.
    pub blocks_to_encode: u64,
}
