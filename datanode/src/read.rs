//! Serving entries.
//!
//! A request's entries are read straight into one reply buffer. Entries that are neighbours on disk,
//! or nearly, become one `preadv`. The datanode checks no file bytes: the client does that, end to
//! end, against checksums that the writer made.
//!
//! A request is first tried from memory alone, on the thread that will encrypt the reply. From the
//! first pile that needs the disk, the rest goes to a thread that may block. That one tells the
//! kernel of all its reads before it waits for any, so the disk works on them together.

mod slot;

use std::{
    fs::File,
    io::{self, IoSliceMut},
    num::NonZeroU64,
    ops::Range,
    sync::Arc,
};

use phdfs_common::{
    buffers::{Buffer, BufferPool},
    limits::{MAX_READ_BYTES, MAX_REQUEST_ITEMS},
    transport::{Stream, TransportError},
    wire::{
        Refusal,
        datanode::{ChunkSums, PileRead, ReadReply},
    },
};
use rustix::fs::{Advice, fadvise};

use crate::{
    gate::Barred,
    index::{IndexCache, PileIndex},
    scrub::Scrubber,
    shelf::DiskShelf,
    store::{Store, bad_block},
};

/// Reading and dropping this many bytes costs less than another system call.
const MAX_GAP_BYTES: u64 = 8 << 10;
const MAX_IDLE_BUFFER_BYTES: usize = 64 << 20;
/// Copying more bytes or entries than these would hold up the thread's other tasks.
const MAX_UNBLOCKED_BYTES: usize = 1 << 20;
const MAX_UNBLOCKED_ENTRIES: usize = 1024;
/// Each may hold a file open.
const PILES_AT_ONCE: usize = 64;

/// Where a read may look.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    /// It fails where it would have to wait for the disk.
    Memory,
    Disk,
}

pub(crate) struct Reader {
    store: Arc<Store>,
    shelf: Arc<DiskShelf>,
    scrubber: Arc<Scrubber>,
    indexes: IndexCache,
    buffers: BufferPool,
}

/// Where the wanted entries of one pile lie.
struct Located {
    file: Arc<File>,
    index: Arc<PileIndex>,
    spans: Vec<Range<u64>>,
    sums: Vec<ChunkSums>,
}

/// A reply, as far as it has come.
#[derive(Default)]
struct Draft {
    reply: ReadReply,
    buffer: Buffer,
    piles: usize,
    bytes: usize,
    scratch: Vec<u8>,
}

impl Draft {
    fn add(&mut self, pile: &PileRead, located: Located, reach: Reach) -> Result<(), Refusal> {
        let part = &mut self.buffer[self.bytes..][..reply_bytes(pile)];
        read_spans(&located.file, &located.spans, part, &mut self.scratch, reach)
            .map_err(|cause| bad_block(pile.block)(&cause))?;
        self.reply.sums.extend(located.sums);
        (self.piles, self.bytes) = (self.piles + 1, self.bytes + part.len());
        Ok(())
    }

    fn add_failure(&mut self, pile: &PileRead, refusal: Refusal) {
        let part = &mut self.buffer[self.bytes..][..reply_bytes(pile)];
        // The buffer still holds what it carried for another reader.
        part.fill(0);
        self.reply.failures.push((self.piles as u32, refusal));
        (self.piles, self.bytes) = (self.piles + 1, self.bytes + part.len());
    }
}

fn reply_bytes(pile: &PileRead) -> usize {
    pile.entries.iter().map(|entry| entry.span().len()).sum()
}

/// The entries and bytes of a request, if they are within the limits.
fn measure(piles: &[PileRead]) -> Result<(usize, usize), Refusal> {
    let entries = piles.iter().map(|pile| pile.entries.len().max(1)).sum();
    let bytes = piles.iter().map(reply_bytes).sum();
    Refusal::check_range("a read's entries", entries, 0..=MAX_REQUEST_ITEMS)?;
    Refusal::check_range("a read's bytes", bytes, 0..=MAX_READ_BYTES)?;
    Ok((entries, bytes))
}

fn is_small(entries: usize, bytes: usize) -> bool {
    bytes <= MAX_UNBLOCKED_BYTES && entries <= MAX_UNBLOCKED_ENTRIES
}

impl Reader {
    pub fn new(
        store: Arc<Store>,
        shelf: Arc<DiskShelf>,
        scrubber: Arc<Scrubber>,
        index_cache_bytes: usize,
    ) -> Self {
        Self {
            store,
            shelf,
            scrubber,
            indexes: IndexCache::new(index_cache_bytes),
            buffers: BufferPool::new(MAX_IDLE_BUFFER_BYTES),
        }
    }

    pub async fn serve(
        self: Arc<Self>,
        piles: Vec<PileRead>,
        barred: Barred,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        stream.receive_end().await?;
        let (entries, bytes) = match measure(&piles) {
            Ok(size) => size,
            Err(refusal) => return stream.refuse(refusal).await,
        };
        if let Err(refusal) = stream.reserve(bytes).await {
            return stream.refuse(refusal).await;
        }
        let mut draft = Draft { buffer: self.buffers.take(bytes), ..Draft::default() };
        if is_small(entries, bytes) {
            self.fill_from_memory(&piles, &barred, &mut draft);
        }
        if draft.piles < piles.len() {
            let fill = move || self.fill_from_disk(&piles, &barred, draft);
            let Ok(filled) = tokio::task::spawn_blocking(fill).await else {
                return stream.refuse(Refusal::Stopping).await;
            };
            draft = filled;
        }
        stream.send(&Ok::<_, Refusal>(draft.reply)).await?;
        stream.send_bytes(draft.buffer.freeze()).await
    }

    /// Stops at any trouble, so that only a read of the disk can report a failure.
    fn fill_from_memory(&self, piles: &[PileRead], barred: &Barred, draft: &mut Draft) {
        for pile in piles {
            let located = self.locate(pile, barred, Reach::Memory);
            if located.and_then(|located| draft.add(pile, located, Reach::Memory)).is_err() {
                return;
            }
        }
    }

    fn fill_from_disk(&self, piles: &[PileRead], barred: &Barred, mut draft: Draft) -> Draft {
        for piles in piles[draft.piles..].chunks(PILES_AT_ONCE) {
            let locate = |pile: &PileRead| {
                let located = self.locate(pile, barred, Reach::Disk)?;
                if pile.expects_rest {
                    read_ahead(&located.file, &located.index);
                } else if piles.len() > 1 || located.spans.len() > 1 {
                    for run in located.spans.chunk_by(is_near) {
                        announce(&located.file, run[0].start..run[run.len() - 1].end);
                    }
                }
                Ok(located)
            };
            let located: Vec<_> = piles.iter().map(locate).collect();
            for (pile, located) in piles.iter().zip(located) {
                if let Err(refusal) = located.and_then(|at| draft.add(pile, at, Reach::Disk)) {
                    self.scrubber.suspect(pile.block);
                    draft.add_failure(pile, refusal);
                }
            }
        }
        draft
    }

    fn locate(
        &self,
        PileRead { block, pile, entries, .. }: &PileRead,
        barred: &Barred,
        reach: Reach,
    ) -> Result<Located, Refusal> {
        if let Some(refusal) = barred.get(block) {
            return Err(refusal.clone());
        }
        let no_entry = |entry| Refusal::NoSuchEntry { block: *block, pile: *pile, entry };
        let found = match reach {
            Reach::Memory => {
                self.store.file_if_open(*block).zip(self.indexes.cached(*block, *pile))
            }
            Reach::Disk => {
                let file = self.store.file(*block)?;
                let index = self.indexes.get(&file, *block, *pile);
                index.map_err(|cause| bad_block(*block)(&cause))?.map(|index| (file, index))
            }
        };
        let (file, index) = found.ok_or_else(|| no_entry(0))?;
        let mut sums = Vec::new();
        let mut spans = Vec::with_capacity(entries.len());
        for wanted in entries {
            let entry = index.table.entries().get(wanted.entry as usize);
            let entry =
                entry.filter(|e| e.len == wanted.len).ok_or_else(|| no_entry(wanted.entry))?;
            if let Some(chunks) = &wanted.chunks {
                let all = index.table.chunk_sums(entry);
                let chunks = all.get(chunks.start as usize..chunks.end as usize);
                let chunks = chunks.ok_or_else(|| no_entry(wanted.entry))?.to_vec();
                sums.push(ChunkSums { entry_crc: entry.crc, chunks });
            }
            let (start, span) = (index.offset + u64::from(entry.offset), wanted.span());
            spans.push(start + u64::from(span.start)..start + u64::from(span.end));
        }
        Ok(Located { file, index, spans, sums })
    }
}

/// Has the kernel read a whole pile in order, however its entries are then asked for.
fn read_ahead(file: &File, index: &PileIndex) {
    if index.is_read_ahead_due() {
        let len = index.table.entries().last().map_or(0, |last| last.offset + last.len);
        announce(file, index.offset..index.offset + u64::from(len));
    }
}

/// Has the kernel start on a read, without waiting for it.
fn announce(file: &File, span: Range<u64>) {
    /// Linux may cut a longer piece of advice short.
    const STEP_BYTES: u64 = 128 << 10;
    for start in span.clone().step_by(STEP_BYTES as usize) {
        let _ = fadvise(
            file,
            start,
            NonZeroU64::new(STEP_BYTES.min(span.end - start)),
            Advice::WillNeed,
        );
    }
}

fn is_near(a: &Range<u64>, b: &Range<u64>) -> bool {
    (a.end..=a.end + MAX_GAP_BYTES).contains(&b.start)
}

/// Fills `output` with the spans of `file`, laid end to end.
fn read_spans(
    file: &File,
    spans: &[Range<u64>],
    mut output: &mut [u8],
    scratch: &mut Vec<u8>,
    reach: Reach,
) -> io::Result<()> {
    let len = |span: &Range<u64>| (span.end - span.start) as usize;
    for run in spans.chunk_by(is_near) {
        let gap_bytes = run.windows(2).map(|pair| len(&(pair[0].end..pair[1].start))).sum();
        if scratch.len() < gap_bytes {
            scratch.resize(gap_bytes, 0);
        }
        let mut gaps = &mut scratch[..];
        let mut slices = Vec::new();
        let mut end = run[0].start;
        for touching in run.chunk_by(|a, b| a.end == b.start) {
            let whole = touching[0].start..touching[touching.len() - 1].end;
            let (gap, wanted);
            (gap, gaps) = gaps.split_at_mut(len(&(end..whole.start)));
            (wanted, output) = output.split_at_mut(len(&whole));
            slices.extend([gap, wanted].into_iter().filter(|s| !s.is_empty()).map(IoSliceMut::new));
            end = whole.end;
        }
        read_all_at(file, &mut slices, run[0].start, reach)?;
    }
    Ok(())
}

fn read_all_at(
    file: &File,
    mut slices: &mut [IoSliceMut],
    mut offset: u64,
    reach: Reach,
) -> io::Result<()> {
    while !slices.is_empty() {
        // rustix passes on as many slices as the system takes in one call.
        let read = rustix::io::retry_on_intr(|| match reach {
            Reach::Disk => rustix::io::preadv(file, slices, offset),
            #[cfg(target_os = "linux")]
            Reach::Memory => {
                rustix::io::preadv2(file, slices, offset, rustix::io::ReadWriteFlags::NOWAIT)
            }
            #[cfg(not(target_os = "linux"))]
            Reach::Memory => Err(rustix::io::Errno::AGAIN),
        })?;
        if read == 0 {
            return Err(io::Error::other("the file is cut short"));
        }
        IoSliceMut::advance_slices(&mut slices, read);
        offset += read as u64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn spans_that_touch_skip_repeat_or_go_back_read_as_if_each_were_read_alone() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..200_000).map(|_| random.u8(..)).collect();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes).unwrap();
        // The first round makes one run of more slices than a system call takes.
        for steps in [&[1][..], &[0, 0, 3, -5, 9000]] {
            let mut end = 0i64;
            let mut span = |_| {
                let start = (end + steps[random.usize(..steps.len())]).rem_euclid(199_000);
                end = start + random.i64(0..50);
                start as u64..end as u64
            };
            let spans: Vec<_> = (0..3000).map(&mut span).collect();
            let parts = spans.iter().map(|span| &bytes[span.start as usize..span.end as usize]);
            let expected = parts.collect::<Vec<_>>().concat();
            let mut output = vec![0; expected.len()];
            read_spans(&file, &spans, &mut output, &mut Vec::new(), Reach::Disk).unwrap();
            assert_eq!(output, expected);
        }
    }
}
