//! Reading the entries of one part of a reply into one buffer.

use std::{
    fs::File,
    io,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use phdfs_common::{
    buffers::Buffer,
    checksum::crc32c,
    ids::{BlockId, PileId},
    wire::{
        Refusal,
        datanode::{EntryRead, ReadReply},
    },
};

use super::{
    OpenPile, PendingRead, Reach,
    reply::ReplyBuilder,
    spans::{announce_spans, read_spans},
};
use crate::store::bad_block;

pub(super) struct Part {
    read: Arc<PendingRead>,
    /// Positions among the request's entries.
    entries: Range<usize>,
    buffer: Buffer,
    reply: ReplyBuilder,
    spans: Vec<Range<u64>>,
    scratch: Vec<u8>,
    /// The checked chunks around a range.
    chunks: Buffer,
    /// The replica that was read last. A request is sorted by block.
    last: Option<(BlockId, Arc<File>)>,
}

/// Whole entries of one pile are read together, and a range of one alone.
fn runs(entries: &[EntryRead]) -> impl Iterator<Item = &[EntryRead]> {
    entries.chunk_by(|a, b| {
        (a.block, a.pile) == (b.block, b.pile) && a.range.is_none() && b.range.is_none()
    })
}

/// Sets `spans` to what must be read for those of `run` that the pile has.
fn locate((_, index): &OpenPile, run: &[EntryRead], spans: &mut Vec<Range<u64>>) {
    spans.clear();
    spans.extend(
        run.iter().filter_map(|wanted| Some(index.span_to_read(index.find(wanted)?, wanted))),
    );
}

/// Tells the kernel of a request's entries from `start` on, the first time that one needs the disk.
pub(super) fn announce_rest(read: &PendingRead, start: usize) {
    let (rest, mut spans) = (&read.request.entries[start..], Vec::new());
    if rest.len() <= 1 || read.is_announced.swap(true, Relaxed) {
        return;
    }
    for run in runs(rest) {
        if let Ok(pile) = read.open(run[0].block, run[0].pile, Reach::Disk) {
            locate(&pile, run, &mut spans);
            announce_spans(&pile.0, &spans);
        }
    }
}

impl Part {
    pub fn new(read: Arc<PendingRead>, entries: Range<usize>, buffer: Buffer) -> Self {
        let (reply, spans, scratch, chunks, last) = Default::default();
        Self { read, entries, buffer, reply, spans, scratch, chunks, last }
    }

    fn unread(&self) -> Range<usize> {
        self.entries.start + self.reply.entries as usize..self.entries.end
    }

    /// Says whether it got to the end. It stops at any trouble, so that only a read of the disk can
    /// report damage.
    pub fn fill_from_memory(&mut self) -> bool {
        let read = self.read.clone();
        let entries = &read.request.entries[self.unread()];
        if entries.len() > 1 {
            read.reader.indexes.preload(entries);
        }
        runs(entries).all(|run| match self.add(run, Reach::Memory) {
            Ok(()) => true,
            // What a slot holds is known without asking the disk.
            Err(Refusal::NotCached) => {
                self.add_failure(run, Refusal::NotCached);
                true
            }
            Err(_) => false,
        })
    }

    pub fn fill_from_disk(mut self) -> Self {
        let read = self.read.clone();
        announce_rest(&read, self.unread().start);
        for run in runs(&read.request.entries[self.unread()]) {
            if let Err(refusal) = self.add(run, Reach::Disk) {
                self.add_failure(run, refusal);
            }
        }
        self
    }

    fn open(&mut self, block: BlockId, pile: PileId, reach: Reach) -> Result<OpenPile, Refusal> {
        if let Some((_, file)) = self.last.as_ref().filter(|last| last.0 == block)
            && let Some(index) = self.read.reader.indexes.cached(block, pile)
        {
            return Ok((file.clone(), index));
        }
        let opened = self.read.open(block, pile, reach)?;
        self.last = self.read.request.slot.is_none().then(|| (block, opened.0.clone()));
        Ok(opened)
    }

    fn add(&mut self, run: &[EntryRead], reach: Reach) -> Result<(), Refusal> {
        let EntryRead { block, pile, .. } = run[0];
        let opened = self.open(block, pile, reach)?;
        locate(&opened, run, &mut self.spans);
        let range_sum =
            self.read_located(&opened, &run[0], reach).map_err(|cause| bad_block(block)(&cause))?;
        for wanted in run {
            // Even a slot's pile may lack entries: one whose object had changed was left empty.
            let found = opened.1.find(wanted).ok_or_else(|| match self.read.request.slot {
                Some(_) => Refusal::NotCached,
                None => Refusal::NoSuchEntry { block, pile, entry: wanted.entry },
            });
            self.reply.add(&self.read.request, wanted, found.map(|entry| [entry.crc, range_sum]));
        }
        Ok(())
    }

    /// Reads `spans` into the buffer. The client cannot check a range of an entry against the
    /// writer's checksums, so that is done here, and it gets one of its own, which this gives.
    fn read_located(
        &mut self,
        (file, index): &OpenPile,
        first: &EntryRead,
        reach: Reach,
    ) -> io::Result<u32> {
        let len = self.spans.iter().map(|span| (span.end - span.start) as usize).sum();
        let output = &mut self.buffer[self.reply.bytes..];
        let Some(entry) = first.range.as_ref().and_then(|_| index.find(first)) else {
            return read_spans(file, &self.spans, &mut output[..len], &mut self.scratch, reach)
                .map(|()| 0);
        };
        if self.chunks.len() < len {
            self.chunks = self.read.reader.buffers.take(len);
        }
        let (chunks, span) = (&mut self.chunks[..len], first.span());
        read_spans(file, &self.spans, chunks, &mut self.scratch, reach)?;
        let damaged =
            || io::Error::other(format!("entry {} does not match its checksum", first.entry));
        let wanted = index.check_range(entry, span.clone(), chunks).ok_or_else(damaged)?;
        output[..span.len()].copy_from_slice(wanted);
        Ok(crc32c(wanted))
    }

    fn add_failure(&mut self, run: &[EntryRead], refusal: Refusal) {
        let PendingRead { reader, request, .. } = &*self.read;
        // Asking for what was never there is no sign of damage, and anyone can do it.
        if matches!(refusal, Refusal::BadBlock { .. }) {
            match request.slot {
                Some(slot) => _ = reader.slot_store.check((slot.dataset, run[0].pile)),
                None => reader.scrubber.suspect(run[0].block, None),
            }
        }
        run.iter().for_each(|wanted| self.reply.add(request, wanted, Err(refusal.clone())));
    }

    /// The reply and the bytes to follow it, with what an outside source has of those not read.
    pub async fn finish(self) -> (ReadReply, Vec<Bytes>) {
        let Self { read, buffer, reply, .. } = self;
        let (slots, mut supplied) = (&read.reader.slot_store, Vec::new());
        if let Some(slot) = read.request.slot {
            slots.count(slot.dataset, |traffic| {
                traffic.hit_bytes += reply.bytes as u64;
                traffic.missed_bytes += reply.misses().map(|m| m.span.len() as u64).sum::<u64>();
            });
            if slot.is_outside
                && reply.misses().len() > 0
                && let Some(supplier) = slots.supplier()
            {
                supplied = supplier.fetch(slot.dataset, reply.misses().cloned().collect()).await;
            }
        }
        // Past this the buffer still holds what it carried for another reader.
        let bytes = buffer.freeze().slice(..reply.bytes);
        reply.finish(bytes, supplied)
    }
}
