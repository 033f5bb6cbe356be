//! One read request to one datanode, and the checking of its reply.

mod slot;

use std::collections::HashSet;

use bytes::Bytes;
use phdfs_common::{
    buffers::BufferPool,
    checksum::{CHUNK_BYTES, crc32c},
    ids::BlockId,
    limits::MAX_REQUEST_ITEMS,
    transport::{Dialer, Role, Stream, TransportError},
    wire::{
        Peer, Refusal,
        datanode::{ChunkSums, EntryRead, PileRead, ReadReply, Request},
        slots::SlotOf,
    },
};

use super::Want;
use crate::{Error, Result, error::Detail};

/// Large enough that a request's own cost vanishes, small enough that a reply is still in the
/// processor's cache when it is sent and when it is checked.
pub(crate) const REQUEST_BYTES: usize = 1 << 20;
const RECEIVE_STEP_BYTES: usize = 64 << 10;

pub(super) struct ReadRequest {
    pub peer: Peer,
    /// It asks this slot, and no replica.
    pub slot: Option<SlotOf>,
    piles: Vec<PileRead>,
    /// Each with its position in the caller's list.
    pub wants: Vec<(usize, Want)>,
    pub reply_bytes: usize,
}

fn entry_read(Want { piece, range, .. }: &Want) -> EntryRead {
    let chunks = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
    let is_whole = chunks == (0..piece.len.div_ceil(CHUNK_BYTES));
    EntryRead { entry: piece.entry, len: piece.len, chunks: (!is_whole).then_some(chunks) }
}

impl ReadRequest {
    pub fn new(peer: Peer, slot: Option<SlotOf>) -> Self {
        Self { peer, slot, piles: Vec::new(), wants: Vec::new(), reply_bytes: 0 }
    }

    pub fn has_room_for(&self, want: &Want) -> bool {
        self.reply_bytes + entry_read(want).span().len() <= REQUEST_BYTES
            && self.wants.len() < MAX_REQUEST_ITEMS
    }

    pub fn push(&mut self, block: BlockId, position: usize, want: &Want) {
        let (pile, entry) = (want.piece.pile, entry_read(want));
        self.reply_bytes += entry.span().len();
        match self.piles.last_mut() {
            Some(last) if last.pile == pile => last.entries.push(entry),
            _ => self.piles.push(PileRead {
                block,
                pile,
                entries: vec![entry],
                expects_rest: want.expects_rest,
            }),
        }
        self.wants.push((position, want.clone()));
    }

    /// Gives the outcome of each want, or what went wrong with all of them.
    pub async fn send(
        &self,
        dialer: &Dialer,
        buffers: &BufferPool,
    ) -> Result<Vec<Result<Bytes>>, TransportError> {
        if let Some(slot) = self.slot {
            return self.send_to_slot(slot, dialer, buffers).await;
        }
        let mut stream = dialer.open(Role::Datanode, &self.peer.address).await?;
        stream.send_last(&Request::Read(self.piles.clone())).await?;
        let reply = match stream.receive::<Result<ReadReply, Refusal>>().await? {
            Ok(reply) => reply,
            Err(refusal) => return Ok(vec![Err(self.refused(refusal)); self.wants.len()]),
        };
        let mut buffer = buffers.take(self.reply_bytes);
        let crcs = self.receive_entries(&mut stream, &mut buffer).await?;
        stream.receive_end().await?;
        let (outcomes, suspects) = self.check(reply, &buffer.freeze(), &crcs);
        for block in suspects {
            // Only a hint to the datanode, which also finds damage by itself in time.
            let request = Request::Suspect(block);
            let _ = dialer.call::<_, ()>(Role::Datanode, &self.peer.address, &request).await;
        }
        Ok(outcomes)
    }

    /// Gives each entry's checksum, taken while its bytes are still in the core's own cache.
    async fn receive_entries(
        &self,
        stream: &mut Stream,
        buffer: &mut [u8],
    ) -> Result<Vec<u32>, TransportError> {
        let mut crcs = Vec::with_capacity(self.wants.len());
        let (mut checked, mut received) = (0, 0);
        for entry in self.piles.iter().flat_map(|pile| &pile.entries) {
            let end = checked + entry.span().len();
            if received < end {
                let step_end = end.max(received + RECEIVE_STEP_BYTES).min(buffer.len());
                stream.receive_bytes(&mut buffer[received..step_end]).await?;
                received = step_end;
            }
            // A part of an entry is checked by its chunks.
            crcs.push(if entry.chunks.is_none() { crc32c(&buffer[checked..end]) } else { 0 });
            checked = end;
        }
        Ok(crcs)
    }

    fn refused(&self, refusal: Refusal) -> Error {
        Detail::DatanodeRefused { address: self.peer.address.clone(), refusal }.into()
    }

    /// Also gives the blocks from which bytes came that fail their checksums.
    fn check(
        &self,
        reply: ReadReply,
        data: &Bytes,
        crcs: &[u32],
    ) -> (Vec<Result<Bytes>>, HashSet<BlockId>) {
        let mut suspects = HashSet::new();
        let mut failures = reply.failures.into_iter().peekable();
        let mut sums = reply.sums.into_iter();
        let mut wants = self.wants.iter();
        let mut outcomes = Vec::with_capacity(self.wants.len());
        let mut offset = 0;
        for (pile, position) in self.piles.iter().zip(0..) {
            let failure = failures.next_if(|(failed, _)| *failed == position);
            let failure = failure.map(|(_, refusal)| self.refused(refusal));
            for (entry, (_, want)) in pile.entries.iter().zip(&mut wants) {
                let span = entry.span();
                let bytes = &data[offset..offset + span.len()];
                let start = offset + (want.range.start - span.start) as usize;
                offset += span.len();
                if let Some(failure) = &failure {
                    outcomes.push(Err(failure.clone()));
                    continue;
                }
                let is_sound = match entry.chunks {
                    None => crcs[outcomes.len()] == want.piece.crc,
                    Some(_) => sums.next().is_some_and(|sums| chunks_match(&sums, want, bytes)),
                };
                outcomes.push(if is_sound {
                    Ok(data.slice(start..start + want.range.len()))
                } else {
                    suspects.insert(pile.block);
                    Err(Detail::Checksum { address: self.peer.address.clone() }.into())
                });
            }
        }
        (outcomes, suspects)
    }
}

fn chunks_match(sums: &ChunkSums, want: &Want, bytes: &[u8]) -> bool {
    let actual = bytes.chunks(CHUNK_BYTES as usize).map(crc32c);
    sums.entry_crc == want.piece.crc && actual.eq(sums.chunks.iter().copied())
}
