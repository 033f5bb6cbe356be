//! Requests to a datanode.

use std::{ops::Range, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Peer, Refusal, access::Grant, manifest::ReadManifest, slots::SlotOf, stripes::Rebuild,
};
use crate::ids::{BlockId, DatasetId, NodeId, PileId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Answered in parts, each a [`ReadReply`] and then the bytes of its served entries, in order.
    Read(Read),
    /// Followed by [`WriteStep`]s, and answered with [`Written`]. The datanode passes the block on
    /// to the first of `downstream`, which passes it on to the next.
    Write { block: BlockId, downstream: Vec<Peer> },
    /// Reads the whole replica now. Answered with an [`Inspection`].
    Inspect(BlockId),
    /// Says that bytes of this replica failed their checksum. Answered at once, with nothing.
    Suspect(BlockId),
    /// Reads replicas as they lie on disk, for stripes, repair and recovery. Answered with each one's
    /// size or why it cannot be read, and then the bytes of all spans: zeros for those that failed.
    ReadRaw(Vec<RawRead>),
    /// Lets a user do what the grant says until it expires. Answered with nothing.
    Present(Box<Grant>),
    /// Says that bytes from a slot failed their checksum. Answered, with nothing, once the cached
    /// pile has been checked.
    SuspectCopy { dataset: DatasetId, pile: PileId },
    /// For a slot. Answered with the length of a block that holds this pile alone, and its bytes.
    CopyPile { block: BlockId, pile: PileId },
    /// Handed to the worker.
    ReadManifest(Box<ReadManifest>),
    /// Answered with a [`NodeInfo`](super::about::NodeInfo).
    About,
    /// To measure the network. For this long, up to [`MAX_FILLER_TIME`], answered with `true` and
    /// [`FILLER_BYTES`] zeros, over and over; then with `false`.
    Filler(Duration),
}

/// The size of each part of the answer to a [`Request::Filler`].
pub const FILLER_BYTES: usize = 256 << 10;
/// The longest answer to a [`Request::Filler`].
pub const MAX_FILLER_TIME: Duration = Duration::from_secs(10);

/// Asks for entries, from the datanode's replicas or from its part of a slot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Read {
    pub slot: Option<SlotOf>,
    /// In order of block, pile and entry, neighbours become one disk read.
    pub entries: Vec<EntryRead>,
    /// Piles that are about to be read whole, by this reader or by its fellow ranks.
    pub upcoming: Vec<(BlockId, PileId)>,
    /// If there are any, the datanode lacks the entries' blocks, and each is one of these.
    pub rebuilds: Vec<Rebuild>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RawRead {
    pub block: BlockId,
    pub spans: Vec<Range<u64>>,
}

impl RawRead {
    /// The bytes of all its spans.
    pub fn bytes(&self) -> usize {
        let lens = self.spans.iter().map(|span| span.end.saturating_sub(span.start) as usize);
        lens.fold(0, usize::saturating_add)
    }
}

impl Read {
    /// Whether the files lie in an outside source, so that the reader has no checksums of its own.
    pub fn is_outside(&self) -> bool {
        self.slot.is_some_and(|slot| slot.is_outside)
    }

    /// How many of the reply's [`sums`](ReadReply::sums) belong to `entry`.
    pub fn sum_count(&self, entry: &EntryRead) -> usize {
        if entry.range.is_some() { 2 } else { self.is_outside().into() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EntryRead {
    pub block: BlockId,
    pub pile: PileId,
    pub entry: u32,
    /// The entry's whole length, so that both sides know the reply's layout beforehand.
    pub len: u32,
    /// Only these bytes of the entry. The datanode checks them against the writer's checksums.
    pub range: Option<Range<u32>>,
}

impl EntryRead {
    /// The part of the entry to send. It is within the entry whatever `range` says.
    pub fn span(&self) -> Range<u32> {
        let Some(range) = &self.range else { return 0..self.len };
        range.start.min(self.len)..range.end.max(range.start).min(self.len)
    }
}

/// The start of one part of the answer to a [`Read`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReadReply {
    /// How many of the wanted entries it covers, after those of the parts before it. A part
    /// with none, before all others, says that the request is [queued](crate::transport::Stream::set_queued).
    pub entries: u32,
    /// Runs of those that were not served, by position in this part, in order. No bytes follow for
    /// them.
    pub failures: Vec<(Range<u32>, Refusal)>,
    /// The checksums that the reader lacks, [so many](Read::sum_count) for each entry: that of the
    /// whole entry, and then that of the wanted range.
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
    /// One of those had too many callers or uploads, so a later attempt may well succeed.
    pub was_busy: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub is_sound: bool,
    /// The piles that can be served, each with its damaged entries in order.
    pub piles: Vec<(PileId, Vec<u32>)>,
}
