//! One read request to one datanode, and the checking of its reply.

use bytes::Bytes;
use phdfs_common::{
    buffers::BufferPool,
    checksum::{CHUNK_BYTES, crc32c},
    ids::BlockId,
    limits::MAX_REQUEST_ITEMS,
    transport::{Dialer, Role, Stream, TransportError},
    wire::{
        Peer, Refusal,
        datanode::{EntryRead, PileRead, Read, ReadReply, Request},
        slots::SlotOf,
    },
};

use super::PieceRequest;
use crate::{Error, Result, error::Detail};

/// Large enough that a request's own cost vanishes, small enough that a reply is still in the
/// processor's cache when it is sent and when it is checked.
pub(crate) const REQUEST_BYTES: usize = 1 << 20;
const RECEIVE_STEP_BYTES: usize = 64 << 10;

pub(super) struct ReadRequest {
    pub peer: Peer,
    pub read: Read,
    /// Each with its position in the caller's list.
    pub wants: Vec<(usize, PieceRequest)>,
    pub reply_bytes: usize,
}

fn entry_read(PieceRequest { piece, range, .. }: &PieceRequest) -> EntryRead {
    let chunks = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
    let is_whole = chunks == (0..piece.len.div_ceil(CHUNK_BYTES));
    EntryRead { entry: piece.entry, len: piece.len, chunks: (!is_whole).then_some(chunks) }
}

impl ReadRequest {
    pub fn new(peer: Peer, slot: Option<SlotOf>) -> Self {
        Self { peer, read: Read { slot, piles: Vec::new() }, wants: Vec::new(), reply_bytes: 0 }
    }

    pub fn has_room_for(&self, want: &PieceRequest) -> bool {
        self.reply_bytes + entry_read(want).span().len() <= REQUEST_BYTES
            && self.wants.len() < MAX_REQUEST_ITEMS
    }

    pub fn push(&mut self, block: BlockId, position: usize, want: &PieceRequest) {
        let (pile, entry) = (want.piece.pile, entry_read(want));
        self.reply_bytes += entry.span().len();
        match self.read.piles.last_mut() {
            Some(last) if last.pile == pile => last.entries.push(entry),
            _ => self.read.piles.push(PileRead {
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
        let mut stream = dialer.open(Role::Datanode, &self.peer.address).await?;
        stream.send_last(&Request::Read(self.read.clone())).await?;
        let reply = match stream.receive::<Result<ReadReply, Refusal>>().await? {
            Ok(reply) => reply,
            Err(refusal) => return Ok(vec![Err(self.refused(refusal)); self.wants.len()]),
        };
        let mut outcomes = vec![Ok(Bytes::new()); self.wants.len()];
        for (run, refusal) in reply.failures {
            let run = outcomes.get_mut(run.start as usize..run.end as usize);
            run.unwrap_or_default().fill(Err(self.refused(refusal)));
        }
        let mut buffer = buffers.take(self.served_bytes(&outcomes));
        let served: Vec<_> = self.served(&outcomes).collect();
        let crcs = receive_entries(&served, &mut stream, &mut buffer).await?;
        stream.receive_end().await?;
        for report in self.check(&buffer.freeze(), crcs, &reply.sums, &mut outcomes) {
            // Only a hint to the datanode, which also finds damage by itself in time.
            let _ = dialer.call::<_, ()>(Role::Datanode, &self.peer.address, &report).await;
        }
        Ok(outcomes)
    }

    fn served(&self, outcomes: &[Result<Bytes>]) -> impl Iterator<Item = &EntryRead> {
        let entries = self.read.entries().zip(outcomes);
        entries.filter_map(|((_, entry), outcome)| outcome.is_ok().then_some(entry))
    }

    /// The bytes that came for those wants that have not failed.
    pub fn served_bytes(&self, outcomes: &[Result<Bytes>]) -> usize {
        self.served(outcomes).map(|entry| entry.span().len()).sum()
    }

    fn refused(&self, refusal: Refusal) -> Error {
        Detail::DatanodeRefused { address: self.peer.address.clone(), refusal }.into()
    }

    /// Gives each served want its part of `data`, if that matches its checksums. Returns the
    /// reports to make of what does not.
    ///
    /// A file in an outside source is listed with no checksum, so its bytes are checked against
    /// those that the worker made when it fetched them.
    fn check(
        &self,
        data: &Bytes,
        crcs: Vec<u32>,
        mut all_sums: &[u32],
        outcomes: &mut [Result<Bytes>],
    ) -> Vec<Request> {
        let (mut reports, mut offset, mut crcs) = (Vec::new(), 0, crcs.into_iter());
        for (((pile, entry), (_, want)), outcome) in
            self.read.entries().zip(&self.wants).zip(outcomes)
        {
            let sums = all_sums.split_off(..self.read.sum_count(entry)).unwrap_or_default();
            if outcome.is_err() {
                continue;
            }
            let (span, crc) = (entry.span(), crcs.next());
            let bytes = &data[offset..offset + span.len()];
            let start = offset + (want.range.start - span.start) as usize;
            offset += span.len();
            let expected =
                if self.read.is_outside() { sums.first().copied() } else { Some(want.piece.crc) };
            let is_sound = match (&entry.chunks, sums.split_first()) {
                (None, _) => crc == expected,
                // The whole entry's checksum shows that these are the chunks that were meant.
                (Some(_), Some((&whole, chunks))) => {
                    let actual = bytes.chunks(CHUNK_BYTES as usize).map(crc32c);
                    Some(whole) == expected && actual.eq(chunks.iter().copied())
                }
                (Some(_), None) => false,
            };
            if is_sound {
                *outcome = Ok(data.slice(start..start + want.range.len()));
                continue;
            }
            *outcome = Err(Detail::Checksum { address: self.peer.address.clone() }.into());
            let report = match self.read.slot {
                Some(slot) => Request::SuspectCopy { dataset: slot.dataset, pile: pile.pile },
                None => Request::Suspect(pile.block),
            };
            if !reports.contains(&report) {
                reports.push(report);
            }
        }
        reports
    }
}

/// Fills `buffer` with `entries`, and gives the checksum of each, taken while its bytes are still
/// in the core's own cache.
async fn receive_entries(
    entries: &[&EntryRead],
    stream: &mut Stream,
    buffer: &mut [u8],
) -> Result<Vec<u32>, TransportError> {
    let (mut crcs, mut checked, mut received) = (Vec::new(), 0, 0);
    for entry in entries {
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
