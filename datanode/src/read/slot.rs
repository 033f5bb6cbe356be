//! Serving entries through a slot: from the shelf, and what that lacks from an outside source.
//!
//! A miss is never cached. What the shelf holds is planned by the worker, so a slot that is smaller
//! than its dataset keeps the same piles from one epoch to the next.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use phdfs_common::{
    buffers::Buffer,
    checksum::{CHUNK_BYTES, crc32c},
    format::{Block, BlockTail, FormatError},
    ids::{BlockId, DatasetId, PileId},
    limits::MAX_PILE_DATA_BYTES,
    shelf::Miss,
    transport::{Stream, TransportError},
    wire::{
        Refusal,
        datanode::{EntryRead, PileRead},
        slots::{SlotRead, SlotReply},
    },
};
use tokio::task::spawn_blocking;

use super::{Reach, Reader, is_small, measure, read_ahead, read_spans, reply_bytes};
use crate::{shelf::Cached, store::bad_block};

/// A reply with a place for every entry that was asked for.
struct Draft {
    data: Buffer,
    sums: Vec<u32>,
    /// The places that are still empty, in order.
    gaps: Vec<Gap>,
}

struct Gap {
    position: u32,
    miss: Miss,
    is_whole: bool,
    bytes: Range<usize>,
    first_sum: usize,
}

impl Draft {
    /// Takes what was supplied for each gap, and closes up those that stay empty.
    fn finish(
        mut self,
        supplies: impl Iterator<Item = Result<Bytes, Refusal>>,
    ) -> (SlotReply, Bytes) {
        let mut failures: Vec<(Range<u32>, Refusal)> = Vec::new();
        // The bytes before `moved` have been closed up, and now end at `len`.
        let (mut moved, mut len) = (0, 0);
        for (gap, supply) in self.gaps.into_iter().zip(supplies) {
            let refusal = match supply {
                Ok(bytes) if bytes.len() == gap.bytes.len() => {
                    self.data[gap.bytes].copy_from_slice(&bytes);
                    let sums = &mut self.sums[gap.first_sum..];
                    let chunks = bytes.chunks(CHUNK_BYTES as usize).map(crc32c);
                    match gap.is_whole {
                        true => sums[0] = crc32c(&bytes),
                        false => sums[1..].iter_mut().zip(chunks).for_each(|(sum, crc)| *sum = crc),
                    }
                    continue;
                }
                Ok(_) => Refusal::NotCached,
                Err(refusal) => refusal,
            };
            self.data.copy_within(moved..gap.bytes.start, len);
            (moved, len) = (gap.bytes.end, len + gap.bytes.start - moved);
            match failures.last_mut() {
                Some((run, last)) if run.end == gap.position && *last == refusal => run.end += 1,
                _ => failures.push((gap.position..gap.position + 1, refusal)),
            }
        }
        let end = len + self.data.len() - moved;
        if moved > len {
            self.data.copy_within(moved.., len);
        }
        (SlotReply { failures, sums: self.sums }, self.data.freeze().slice(..end))
    }
}

impl Reader {
    pub async fn serve_slot(
        self: Arc<Self>,
        read: SlotRead,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        stream.receive_end().await?;
        let (entries, bytes) = match measure(&read.piles) {
            Ok(size) => size,
            Err(refusal) => return stream.refuse(refusal).await,
        };
        if let Err(refusal) = stream.reserve(bytes).await {
            return stream.refuse(refusal).await;
        }
        let slot = read.slot;
        let mut draft =
            is_small(entries, bytes).then(|| self.draft(&read, bytes, Reach::Memory)).flatten();
        if draft.is_none() {
            let reader = self.clone();
            let from_disk = move || reader.draft(&read, bytes, Reach::Disk);
            draft = spawn_blocking(from_disk).await.unwrap_or_default();
        }
        let Some(draft) = draft else { return stream.refuse(Refusal::Stopping).await };

        let missed_bytes: usize = draft.gaps.iter().map(|gap| gap.bytes.len()).sum();
        self.shelf.count(slot.dataset, |traffic| {
            traffic.hit_bytes += (bytes - missed_bytes) as u64;
            traffic.missed_bytes += missed_bytes as u64;
        });
        let mut supplies = Vec::new();
        if slot.is_outside
            && !draft.gaps.is_empty()
            && let Some(supplier) = self.shelf.supplier()
        {
            let misses = draft.gaps.iter().map(|gap| gap.miss.clone()).collect();
            supplies = supplier.fetch(slot.dataset, misses).await;
        }
        let lacking = std::iter::repeat(Err(Refusal::NotCached));
        let (reply, data) = draft.finish(supplies.into_iter().chain(lacking));
        stream.send(&Ok::<_, Refusal>(reply)).await?;
        stream.send_bytes(data).await
    }

    /// Fills in what the shelf has. From memory it is all of that or nothing.
    fn draft(&self, read: &SlotRead, bytes: usize, reach: Reach) -> Option<Draft> {
        let entries = read.piles.iter().flat_map(|pile| &pile.entries);
        let sums = vec![0; entries.map(SlotReply::sums_of).sum()];
        let mut draft = Draft { data: self.buffers.take(bytes), sums, gaps: Vec::new() };
        let (mut position, mut offset, mut first_sum) = (0, 0, 0);
        let mut scratch = Vec::new();
        for pile in &read.piles {
            let at = (read.slot.dataset, pile.pile);
            let output =
                (&mut draft.data[offset..][..reply_bytes(pile)], &mut draft.sums[first_sum..]);
            let found = self.shelf.find(at);
            let read =
                found.map(|cached| self.read_cached(at, cached, pile, output, &mut scratch, reach));
            let served = match read {
                Some(Ok(served)) => served,
                Some(Err(_)) if reach == Reach::Memory => return None,
                Some(Err(_)) => {
                    self.shelf.check(at);
                    Vec::new()
                }
                None => Vec::new(),
            };
            for (number, wanted) in pile.entries.iter().enumerate() {
                let span = wanted.span();
                let bytes = offset..offset + span.len();
                offset = bytes.end;
                if served.get(number) != Some(&true) {
                    let miss = Miss { pile: pile.pile, entry: wanted.entry, span };
                    let is_whole = wanted.chunks.is_none();
                    draft.gaps.push(Gap { position, miss, is_whole, bytes, first_sum });
                }
                position += 1;
                first_sum += SlotReply::sums_of(wanted);
            }
        }
        Some(draft)
    }

    /// Says which entries the cached pile has. One whose object had changed was left empty.
    fn read_cached(
        &self,
        at: (DatasetId, PileId),
        cached: Cached,
        pile: &PileRead,
        (mut output, mut sums): (&mut [u8], &mut [u32]),
        scratch: &mut Vec<u8>,
        reach: Reach,
    ) -> Result<Vec<bool>, FormatError> {
        let found = match reach {
            Reach::Memory => {
                self.shelf.file_if_open(cached).zip(self.indexes.cached(cached.id, at.1))
            }
            Reach::Disk => {
                let file = self.shelf.file(at, cached)?;
                self.indexes.get(&file, cached.id, at.1)?.map(|index| (file, index))
            }
        };
        let (file, index) = found.ok_or(FormatError::Damaged("directory"))?;
        if pile.expects_rest && reach == Reach::Disk {
            read_ahead(&file, &index);
        }
        let mut locate = |wanted: &EntryRead| {
            let own = sums.split_off_mut(..SlotReply::sums_of(wanted))?;
            let entry = index.table.entries().get(wanted.entry as usize)?;
            (entry.len == wanted.len).then_some(())?;
            let (start, span) = (index.offset + u64::from(entry.offset), wanted.span());
            let chunks =
                index.table.chunk_sums(entry).get((span.start / CHUNK_BYTES) as usize..)?;
            own[0] = entry.crc;
            own[1..].iter_mut().zip(chunks).for_each(|(sum, stored)| *sum = *stored);
            Some(start + u64::from(span.start)..start + u64::from(span.end))
        };
        let places: Vec<_> = pile.entries.iter().map(|e| (locate(e), e.span().len())).collect();
        for run in places.chunk_by(|a, b| a.0.is_some() == b.0.is_some()) {
            let part;
            (part, output) = output.split_at_mut(run.iter().map(|(_, len)| len).sum());
            let spans: Vec<_> = run.iter().filter_map(|(span, _)| span.clone()).collect();
            read_spans(&file, &spans, part, scratch, reach)?;
        }
        Ok(places.iter().map(|(span, _)| span.is_some()).collect())
    }

    /// Sends one pile of a replica as a block of its own: its length, and then its bytes.
    pub async fn serve_copy(
        self: Arc<Self>,
        block: BlockId,
        pile: PileId,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        if let Err(refusal) = stream.reserve(MAX_PILE_DATA_BYTES as usize).await {
            return stream.refuse(refusal).await;
        }
        let copy = move || {
            let file = self.store.file(block)?;
            let read = || {
                let directory = Block(&*file).directory()?;
                let placed = directory.pile(pile).ok_or(FormatError::Damaged("directory"))?;
                let mut tail = BlockTail::default();
                tail.push(&placed.shape);
                let bytes = Block(&*file).pile(placed)?.into();
                Ok::<_, FormatError>([directory.header.encode(), bytes, tail.finish()])
            };
            read().map_err(|cause| bad_block(block)(&cause))
        };
        let parts = match spawn_blocking(copy).await.unwrap_or(Err(Refusal::Stopping)) {
            Ok(parts) => parts,
            Err(refusal) => return stream.refuse(refusal).await,
        };
        stream.send(&Ok::<_, Refusal>(parts.iter().map(Bytes::len).sum::<usize>() as u32)).await?;
        for part in parts {
            stream.send_bytes(part).await?;
        }
        Ok(())
    }

    /// Answers once a damaged copy is gone, so that the reader's next try does not meet it.
    pub async fn serve_check(
        self: Arc<Self>,
        at: (DatasetId, PileId),
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        let checked = spawn_blocking(move || self.shelf.check(at)).await;
        stream.send_last(&checked.map_err(|_| Refusal::Stopping)).await
    }
}
