//! Serving entries through a slot: from the shelf, and what that lacks from an outside source.
//!
//! A miss is never cached. What the shelf holds is planned by the worker, so a slot that is smaller
//! than its dataset keeps the same piles from one epoch to the next.

use std::{iter, sync::Arc};

use bytes::Bytes;
use phdfs_common::{
    checksum::{CHUNK_BYTES, crc32c},
    format::Block,
    ids::DatasetId,
    shelf::Miss,
    transport::{Stream, TransportError},
    wire::{
        Refusal,
        datanode::PileRead,
        slots::{SlotRead, SlotReply},
    },
};

use super::{OpenPile, Reach, Reader, Source};
use crate::{index::PileIndex, store::bad_block};

struct FromShelf {
    dataset: DatasetId,
    /// With a place for every entry that was asked for.
    sums: Vec<u32>,
    gaps: Vec<Gap>,
    /// Those noted so far.
    entries: u32,
}

/// An entry that the shelf lacks.
struct Gap {
    position: u32,
    miss: Miss,
    is_whole: bool,
    /// Where it belongs among the bytes that the shelf had.
    offset: usize,
    first_sum: usize,
}

impl Source for FromShelf {
    fn open(&self, reader: &Reader, read: &PileRead, reach: Reach) -> Result<OpenPile, Refusal> {
        let (at, bad) = ((self.dataset, read.pile), bad_block(read.block));
        let cached = reader.shelf.find(at).ok_or(Refusal::NotCached)?;
        let found = match reach {
            Reach::Memory => {
                reader.shelf.file_if_open(cached).zip(reader.indexes.cached(cached.id, read.pile))
            }
            Reach::Disk => {
                let file = reader.shelf.file(at, cached).map_err(|cause| bad(&cause))?;
                let find = || {
                    let directory = Block(&*file).directory().map_err(|cause| bad(&cause))?;
                    Ok(directory.pile(read.pile).copied())
                };
                reader.indexes.get(&file, cached.id, read.pile, find)?.map(|index| (file, index))
            }
        };
        found.ok_or_else(|| bad(&"its copy lacks the pile"))
    }

    fn note_read(&mut self, pile: &PileRead, index: &PileIndex, offset: usize) {
        self.note(pile, Some(index), offset);
    }

    fn note_failure(
        &mut self,
        reader: &Reader,
        pile: &PileRead,
        refusal: Refusal,
        offset: usize,
    ) -> usize {
        if refusal != Refusal::NotCached {
            reader.shelf.check((self.dataset, pile.pile));
        }
        self.note(pile, None, offset);
        0
    }
}

impl FromShelf {
    fn new(dataset: DatasetId) -> Self {
        Self { dataset, sums: Vec::new(), gaps: Vec::new(), entries: 0 }
    }

    /// Even a pile that is there may lack entries: one whose object had changed was left empty.
    fn note(&mut self, pile: &PileRead, index: Option<&PileIndex>, mut offset: usize) {
        for wanted in &pile.entries {
            let (span, first_sum) = (wanted.span(), self.sums.len());
            if let Some(found) = index.and_then(|index| index.find(wanted)) {
                self.sums.push(found.crc);
                self.sums.extend(found.chunks);
                offset += span.len();
            } else {
                let miss = Miss { pile: pile.pile, entry: wanted.entry, span };
                let (position, is_whole) = (self.entries, wanted.chunks.is_none());
                self.gaps.push(Gap { position, miss, is_whole, offset, first_sum });
            }
            self.sums.resize(first_sum + SlotReply::sums_of(wanted), 0);
            self.entries += 1;
        }
    }

    /// Gives the reply and the bytes to follow it: `hits`, with what was supplied for each gap.
    fn finish(self, hits: Bytes, supplies: Vec<Result<Bytes, Refusal>>) -> (SlotReply, Vec<Bytes>) {
        let mut reply = SlotReply { failures: Vec::new(), sums: self.sums };
        let (mut parts, mut taken) = (Vec::new(), 0);
        let supplies = supplies.into_iter().chain(iter::repeat(Err(Refusal::NotCached)));
        for (gap, supply) in self.gaps.into_iter().zip(supplies) {
            let refusal = match supply {
                Ok(bytes) if bytes.len() == gap.miss.span.len() => {
                    let sums = &mut reply.sums[gap.first_sum..];
                    let chunks = bytes.chunks(CHUNK_BYTES as usize).map(crc32c);
                    match gap.is_whole {
                        true => sums[0] = crc32c(&bytes),
                        false => sums[1..].iter_mut().zip(chunks).for_each(|(sum, crc)| *sum = crc),
                    }
                    parts.extend([hits.slice(taken..gap.offset), bytes]);
                    taken = gap.offset;
                    continue;
                }
                Ok(_) => Refusal::NotCached,
                Err(refusal) => refusal,
            };
            match reply.failures.last_mut() {
                Some((run, last)) if run.end == gap.position && *last == refusal => run.end += 1,
                _ => reply.failures.push((gap.position..gap.position + 1, refusal)),
            }
        }
        parts.push(hits.slice(taken..));
        parts.retain(|part| !part.is_empty());
        (reply, parts)
    }
}

impl Reader {
    pub async fn serve_slot(
        self: Arc<Self>,
        SlotRead { slot, piles }: SlotRead,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        stream.receive_end().await?;
        let read = self.clone().read(FromShelf::new(slot.dataset), piles, &mut stream);
        let (source, hits) = match read.await {
            Ok(read) => read,
            Err(refusal) => return stream.refuse(refusal).await,
        };
        let missed_bytes: usize = source.gaps.iter().map(|gap| gap.miss.span.len()).sum();
        self.shelf.count(slot.dataset, |traffic| {
            traffic.hit_bytes += hits.len() as u64;
            traffic.missed_bytes += missed_bytes as u64;
        });
        let mut supplies = Vec::new();
        if slot.is_outside
            && !source.gaps.is_empty()
            && let Some(supplier) = self.shelf.supplier()
        {
            let misses = source.gaps.iter().map(|gap| gap.miss.clone()).collect();
            supplies = supplier.fetch(slot.dataset, misses).await;
        }
        let (reply, parts) = source.finish(hits, supplies);
        stream.send(&Ok::<_, Refusal>(reply)).await?;
        for part in parts {
            stream.send_bytes(part).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use phdfs_common::{
        ids::PileId,
        wire::{datanode::EntryRead, slots::NO_BLOCK},
    };

    use super::*;

    #[test]
    fn supplied_entries_go_between_the_cached_ones_and_the_others_take_no_bytes() {
        let mut source = FromShelf::new(DatasetId(1));
        for (entries, offset) in [(1, 0), (4, 2), (1, 4)] {
            let entries = (0..entries).map(|entry| EntryRead { entry, len: 1, chunks: None });
            let (block, pile, entries) = (NO_BLOCK, PileId(1), entries.collect());
            source.note(&PileRead { block, pile, entries, expects_rest: false }, None, offset);
        }
        let slow = || Err(Refusal::SlowSource);
        let supplies = vec![Ok("x".into()), slow(), slow(), Ok("y".into()), Ok("long".into())];
        let (reply, parts) = source.finish("aabb".into(), supplies);
        assert_eq!(parts.concat(), b"xaaybb");
        assert_eq!(reply.failures, [(1..3, Refusal::SlowSource), (4..6, Refusal::NotCached)]);
        assert_eq!(reply.sums, [crc32c(b"x"), 0, 0, crc32c(b"y"), 0, 0]);
    }
}
