//! Erasure coding: stripes of whole blocks, and the changes that make them.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    ids::{BlockId, DatasetId, LeaseId, NodeId},
    limits::{MAX_BLOCK_BYTES, MAX_DATA_SHARDS, MAX_PARITY_SHARDS},
    path::Label,
};

/// How many parity blocks protect how many data blocks. It is written `4+2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Code {
    /// The data blocks of a full stripe.
    pub data: u8,
    /// The parity blocks of every stripe, and so the datanodes that it can lose.
    pub parity: u8,
}

impl Code {
    const DATA: RangeInclusive<u8> = 2..=MAX_DATA_SHARDS;
    const PARITY: RangeInclusive<u8> = 1..=MAX_PARITY_SHARDS;

    /// The datanodes that a full stripe needs.
    pub fn width(self) -> usize {
        usize::from(self.data) + usize::from(self.parity)
    }

    /// Whether both numbers are within their limits.
    pub fn is_valid(self) -> bool {
        Self::DATA.contains(&self.data) && Self::PARITY.contains(&self.parity)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}+{}", self.data, self.parity)
    }
}

/// Text that is not a [`Code`].
#[derive(Debug, thiserror::Error)]
#[error(
    "a code is DATA+PARITY, such as 4+2, with 2 to {MAX_DATA_SHARDS} data blocks and 1 to \
     {MAX_PARITY_SHARDS} parity blocks"
)]
pub struct BadCode;

impl FromStr for Code {
    type Err = BadCode;

    fn from_str(text: &str) -> Result<Self, BadCode> {
        let (data, parity) = text.split_once('+').ok_or(BadCode)?;
        let number = |text: &str| text.trim().parse().map_err(|_| BadCode);
        let code = Self { data: number(data)?, parity: number(parity)? };
        code.is_valid().then_some(code).ok_or(BadCode)
    }
}

/// A block as a member of a stripe. Its coded bytes are those from the end of its header to `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub block: BlockId,
    /// The `format` in its header.
    pub format: u32,
    /// The number of its piles, which tells where its directory starts.
    pub piles: u32,
    /// A data block's length. For a parity block, that of the longest data block.
    pub end: u32,
    /// Of its coded bytes.
    pub crc: u32,
}

/// All that it takes to rebuild any of some blocks from the others. Each parity block holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stripe {
    pub dataset: DatasetId,
    /// The dataset's name when the stripe was made.
    pub dataset_name: Label,
    /// The dataset's code at that time. The last stripe of a dataset may have fewer data blocks.
    pub code: Code,
    /// The data blocks, and then the parity blocks. A *member* is a position in this list.
    pub shards: Vec<Shard>,
}

impl Stripe {
    pub fn data(&self) -> &[Shard] {
        &self.shards[..self.shards.len().saturating_sub(self.code.parity.into())]
    }

    pub fn parity(&self) -> &[Shard] {
        &self.shards[self.data().len()..]
    }

    /// A stripe goes by the id of its first parity block.
    pub fn id(&self) -> BlockId {
        self.parity()[0].block
    }

    pub fn blocks(&self) -> impl Iterator<Item = BlockId> + Clone {
        self.shards.iter().map(|shard| shard.block)
    }

    pub fn member(&self, block: BlockId) -> Option<usize> {
        self.blocks().position(|member| member == block)
    }

    /// Whether it can be worked with. One from a disk or a caller is checked before any other use.
    pub fn is_valid(&self) -> bool {
        let longest = self.data().iter().map(|shard| shard.end).max();
        self.code.is_valid()
            && (1..=self.code.data.into()).contains(&self.data().len())
            && longest.is_some_and(|end| u64::from(end) <= MAX_BLOCK_BYTES)
            && self.parity().iter().all(|shard| Some(shard.end) == longest)
            && self.blocks().enumerate().all(|(at, block)| self.member(block) == Some(at))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StripeChange {
    /// Has the dataset's blocks encoded. [`SetReplication`](super::Change::SetReplication) ends that.
    SetCode { dataset: Label, code: Code },
    /// Starts a lease on the ids of a stripe's parity blocks. Gives `Outcome::Allocated` with the
    /// first, and the others count up from that.
    Allocate { dataset: DatasetId, code: Code, lease: LeaseId },
    /// Records a stripe, each of whose parity blocks is on disk on its holder, and ends the lease.
    Commit { lease: LeaseId, stripe: Stripe, holders: Vec<NodeId> },
    /// For a recovery: takes in a stripe whose data blocks are known. Doing so twice is harmless.
    Adopt(Stripe),
    /// For a recovery: deletes the parity blocks of a stripe that could not be taken in.
    Discard(Stripe),
}
