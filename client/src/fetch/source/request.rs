//! One read request to one datanode, and the checking of its reply.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use phdfs_common::{
    buffers::{BufferPool, HUGE_PAGE_BYTES},
    checksum::crc32c,
    ids::BlockId,
    limits::MAX_REQUEST_ITEMS,
    stored::Piece,
    transport::{Dialer, QUEUED_NOTICE_EVERY, Role, Stream, TransportError},
    wire::{
        Peer, Refusal,
        datanode::{EntryRead, Read, ReadReply, Request},
        slots::SlotOf,
    },
};
use tokio::time::{Instant, timeout_at};

use super::PieceRequest;
use crate::{
    Error, Result,
    cluster::{Backlog, Datanode},
    error::Detail,
    fetch::engine::SMALL_PIECE_BYTES,
};

/// Large enough that a request's own cost vanishes. A slice of the reply keeps all of it alive.
pub(crate) const REQUEST_BYTES: usize = 1 << 20;

pub(super) struct ReadRequest {
    pub peer: Peer,
    pub read: Read,
    /// For each entry: its position in the caller's list, and the writer's checksum.
    pub wants: Vec<(usize, u32)>,
    pub reply_bytes: usize,
    pub backlog: Backlog,
}

impl ReadRequest {
    pub fn new(peer: Peer, datanode: Arc<Datanode>, slot: Option<SlotOf>) -> Self {
        let read = Read { slot, ..Read::default() };
        Self { peer, read, wants: Vec::new(), reply_bytes: 0, backlog: Backlog::new(datanode) }
    }

    pub fn has_room_for(&self, want: &PieceRequest) -> bool {
        let bytes = self.reply_bytes + want.range.len();
        let fits = match want.expects_rest && want.range.len() < SMALL_PIECE_BYTES {
            // Their windows are large and are read at random, which costs far less in huge pages.
            true => bytes <= HUGE_PAGE_BYTES,
            // A little too much is better than a remainder that needs a request of its own.
            false => self.reply_bytes < REQUEST_BYTES && bytes <= REQUEST_BYTES / 4 * 5,
        };
        fits && self.wants.len() < MAX_REQUEST_ITEMS
    }

    fn buffer_bytes(&self) -> usize {
        let fills_huge_page =
            (HUGE_PAGE_BYTES / 8 * 7..HUGE_PAGE_BYTES).contains(&self.reply_bytes);
        if fills_huge_page { HUGE_PAGE_BYTES } else { self.reply_bytes }
    }

    pub fn push(&mut self, block: BlockId, position: usize, want: &PieceRequest) {
        let PieceRequest { piece, range, .. } = want;
        self.reply_bytes += range.len();
        self.backlog.add(range.len());
        let range = Some(range.clone()).filter(|range| *range != (0..piece.len));
        self.read.entries.push(EntryRead {
            block,
            pile: piece.pile,
            entry: piece.entry,
            len: piece.len,
            range,
        });
        self.wants.push((position, piece.crc));
    }

    /// What it asks for, to ask another datanode for the same.
    pub fn pieces(&self) -> impl Iterator<Item = PieceRequest> {
        self.read.entries.iter().zip(&self.wants).map(|(wanted, &(_, crc))| {
            let piece = Piece { pile: wanted.pile, entry: wanted.entry, len: wanted.len, crc };
            PieceRequest { range: wanted.span(), ..piece.into() }
        })
    }

    /// Gives the outcome of each entry, or what went wrong with all of them. The time for which the
    /// datanode says that others come first does not count against `patience`.
    pub async fn send(
        &self,
        dialer: &Dialer,
        buffers: &BufferPool,
        patience: Duration,
    ) -> Result<Vec<Result<Bytes>>, TransportError> {
        let mut stream = dialer.open(Role::Datanode, &self.peer.address).await?;
        let (mut deadline, mut is_sent) = (Instant::now() + patience, false);
        let first = loop {
            let next = async {
                if !std::mem::replace(&mut is_sent, true) {
                    stream.send_last(&Request::Read(self.read.clone())).await?;
                }
                stream.receive::<Result<ReadReply, Refusal>>().await
            };
            let reply = timeout_at(deadline, next).await.map_err(|_| TransportError::Stalled)??;
            let is_queued = reply.as_ref().is_ok_and(|part| part.entries == 0);
            stream.set_queued(is_queued);
            if !is_queued {
                break reply;
            }
            deadline = Instant::now() + QUEUED_NOTICE_EVERY + patience;
        };
        let receiving = timeout_at(deadline, self.receive(first, stream, dialer, buffers));
        receiving.await.map_err(|_| TransportError::Stalled)?
    }

    async fn receive(
        &self,
        first: Result<ReadReply, Refusal>,
        mut stream: Stream,
        dialer: &Dialer,
        buffers: &BufferPool,
    ) -> Result<Vec<Result<Bytes>>, TransportError> {
        let mut first = Some(first);
        let (mut buffer, mut filled, mut reports) =
            (buffers.take(self.buffer_bytes()), 0, Vec::new());
        let mut spans = Vec::<Result<Range<usize>>>::with_capacity(self.wants.len());
        while spans.len() < self.wants.len() {
            let reply = match first.take() {
                Some(reply) => reply,
                None => stream.receive().await?,
            };
            let part = match reply {
                Ok(part) if part.entries > 0 => part,
                Ok(_) => return Err(TransportError::Cut),
                Err(refusal) => return Ok(vec![Err(self.refused(refusal)); self.wants.len()]),
            };
            let first = spans.len();
            spans.resize(self.wants.len().min(first + part.entries as usize), Ok(0..0));
            let (spans, start) = (&mut spans[first..], filled);
            for (run, refusal) in part.failures {
                let run = spans.get_mut(run.start as usize..run.end as usize);
                run.unwrap_or_default().fill(Err(self.refused(refusal)));
            }
            for (span, wanted) in spans.iter_mut().zip(&self.read.entries[first..]) {
                if let Ok(span) = span {
                    *span = filled..filled + wanted.span().len();
                    filled = span.end;
                }
            }
            stream.receive_bytes(&mut buffer[start..filled]).await?;
            // While the bytes are still in the core's own cache.
            self.check(first, spans, &buffer, &part.sums, &mut reports);
        }
        stream.receive_end().await?;
        drop(stream);
        for report in reports {
            // Only a hint to the datanode, which also finds damage by itself in time.
            let _ = dialer.call::<_, ()>(Role::Datanode, &self.peer.address, &report).await;
        }
        let data = buffer.freeze();
        Ok(spans.into_iter().map(|span| span.map(|span| data.slice(span))).collect())
    }

    fn refused(&self, refusal: Refusal) -> Error {
        Detail::DatanodeRefused { address: self.peer.address.clone(), refusal }.into()
    }

    /// Fails each of the entries from `first` on whose span of `data` does not match its checksum,
    /// and adds to the `reports` to make of that.
    ///
    /// A file in an outside source is listed with no checksum, so its bytes are checked against
    /// those that the worker made when it fetched them.
    fn check(
        &self,
        first: usize,
        spans: &mut [Result<Range<usize>>],
        data: &[u8],
        mut all_sums: &[u32],
        reports: &mut Vec<Request>,
    ) {
        let wanted = self.read.entries[first..].iter().zip(&self.wants[first..]);
        for ((entry, &(_, crc)), outcome) in wanted.zip(spans) {
            let sums = all_sums.split_off(..self.read.sum_count(entry));
            let Ok(span) = outcome else { continue };
            let actual = crc32c(&data[span.clone()]);
            let is_sound = match sums {
                Some(&[]) => actual == crc,
                Some(&[whole]) => actual == whole,
                // The whole entry's checksum shows that this is a range of the one that was meant.
                Some(&[whole, range]) => {
                    actual == range && (whole == crc || self.read.is_outside())
                }
                _ => false,
            };
            if is_sound {
                continue;
            }
            *outcome = Err(Detail::Checksum { address: self.peer.address.clone() }.into());
            let report = match self.read.slot {
                Some(slot) => Request::SuspectCopy { dataset: slot.dataset, pile: entry.pile },
                None => Request::Suspect(entry.block),
            };
            if !reports.contains(&report) {
                reports.push(report);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use phdfs_common::ids::{NodeId, PileId};

    use super::*;

    #[test]
    fn only_small_pieces_of_upcoming_piles_fill_a_huge_page() {
        for (len, expects_rest, buffer_bytes) in [
            (5000, true, HUGE_PAGE_BYTES),
            (4096, false, REQUEST_BYTES),
            (64 << 10, true, REQUEST_BYTES),
        ] {
            let peer = Peer { node: NodeId(1), address: String::new() };
            let mut request = ReadRequest::new(peer, Datanode::new(1), None);
            let piece = Piece { pile: PileId(1), entry: 0, len, crc: 0 };
            let want = PieceRequest { expects_rest, ..piece.into() };
            while request.has_room_for(&want) {
                request.push(BlockId(1), 0, &want);
            }
            assert!(request.reply_bytes <= buffer_bytes);
            assert_eq!(request.buffer_bytes(), buffer_bytes);
        }
    }
}
