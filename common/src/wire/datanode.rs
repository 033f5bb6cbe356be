//! Requests to a datanode.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Peer, Refusal, access::Grant, slots::SlotOf};
use crate::{
    checksum::CHUNK_BYTES,
    ids::{BlockId, DatasetId, NodeId, PileId},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Answered with a [`ReadReply`] and then the bytes of the served entries, in the order asked.
    Read(Read),
    /// Followed by [`WriteStep`]s, and answered with [`Written`]. The datanode passes the block on
    /// to the first of `downstream`, which passes it on to the next.
    Write { block: BlockId, downstream: Vec<Peer> },
    /// Reads the whole replica now. Answered with an [`Inspection`].
    Inspect(BlockId),
    /// Says that bytes of this replica failed their checksum. Answered at once, with nothing.
    Suspect(BlockId),
    /// For mending and recovery. Answered with the replica's size, and then the bytes.
    ReadRaw { block: BlockId, offset: u64, len: u32 },
    /// Lets a user do what the grant says until it expires. Answered with nothing.
    Present(Box<Grant>),
    /// Says that bytes from a slot failed their checksum. Answered, with nothing, once the cached
    /// pile has been checked.
    SuspectCopy { dataset: DatasetId, pile: PileId },
    /// For a slot. Answered with the length of a block that holds this pile alone, and its bytes.
    CopyPile { block: BlockId, pile: PileId },
}

impl Request {
    /// Its name, for logs.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Read { .. } => "Read",
            Self::Write { .. } => "Write",
            Self::Inspect { .. } => "Inspect",
            Self::Suspect { .. } => "Suspect",
            Self::ReadRaw { .. } => "ReadRaw",
            Self::Present { .. } => "Present",
            Self::SuspectCopy { .. } => "SuspectCopy",
            Self::CopyPile { .. } => "CopyPile",
        }
    }
}

/// Asks for entries, from the datanode's replicas or from its part of a slot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Read {
    pub slot: Option<SlotOf>,
    pub piles: Vec<PileRead>,
}

impl Read {
    /// The wanted entries, in order, each with its pile.
    pub fn entries(&self) -> impl Iterator<Item = (&PileRead, &EntryRead)> {
        self.piles.iter().flat_map(|pile| pile.entries.iter().map(move |entry| (pile, entry)))
    }

    /// Whether the files lie in an outside source, so that the reader has no checksums of its own.
    pub fn is_outside(&self) -> bool {
        self.slot.is_some_and(|slot| slot.is_outside)
    }

    /// How many of the reply's [`sums`](ReadReply::sums) belong to `entry`.
    pub fn sum_count(&self, entry: &EntryRead) -> usize {
        match entry.chunks {
            Some(_) => 1 + entry.span().len().div_ceil(CHUNK_BYTES as usize),
            None => self.is_outside().into(),
        }
    }
}

/// Wanted entries of one pile. In entry order, neighbours become one disk read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PileRead {
    pub block: BlockId,
    pub pile: PileId,
    pub entries: Vec<EntryRead>,
    /// The rest of the pile is about to be asked for, by this reader or by its fellow ranks.
    pub expects_rest: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EntryRead {
    pub entry: u32,
    /// The entry's whole length, so that both sides know the reply's layout beforehand.
    pub len: u32,
    /// Only these chunks of the entry.
    pub chunks: Option<Range<u32>>,
}

impl EntryRead {
    /// The part of the entry to send. It is within the entry whatever `chunks` says.
    pub fn span(&self) -> Range<u32> {
        let Some(chunks) = &self.chunks else { return 0..self.len };
        let edge = |chunk: u32| chunk.saturating_mul(CHUNK_BYTES).min(self.len);
        edge(chunks.start)..edge(chunks.end.max(chunks.start))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReadReply {
    /// Runs of entries that were not served, by position among all that were asked for, in order.
    /// No bytes follow for them.
    pub failures: Vec<(Range<u32>, Refusal)>,
    /// The checksums that the reader lacks, [so many](Read::sum_count) for each entry that it asked
    /// for: that of the whole entry, and then that of each wanted chunk.
    pub sums: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WriteStep {
    /// This many bytes of the block file follow.
    Bytes(u32),
    /// The block is complete. A stream that merely ends is a writer that gave up.
    End { len: u64, crc: u32 },
}

/// The outcome of a write, for a datanode and those after it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Written {
    /// These have synced the block to disk.
    pub stored: Vec<NodeId>,
    pub failed: Vec<(Peer, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub is_sound: bool,
    /// The piles that can be served, each with its damaged entries in order.
    pub piles: Vec<(PileId, Vec<u32>)>,
}
