//! Sending an entry that is longer than a part, or a long range of one, a part at a time.
//!
//! Its reply goes out before its bytes are read. So bytes that cannot be read are sent as zeros,
//! which fail the reader's check as any other damage does.

use std::{ops::Range, sync::Arc};

use phdfs_common::{
    buffers::Buffer,
    transport::{Stream, TransportError},
    wire::{Refusal, datanode::ReadReply},
};
use tokio::task::spawn_blocking;

use super::{OpenPile, PART_BYTES, PendingRead, Reach, part::announce_rest, spans::read_spans};

pub(super) struct LongEntry {
    read: Arc<PendingRead>,
    position: usize,
    pile: OpenPile,
    /// In the block.
    unread: Range<u64>,
    sums: Vec<u32>,
}

impl LongEntry {
    /// The request's entry at `position`, if it is long, lies in a replica, and has a checksum that
    /// is known without reading it.
    pub async fn open(read: &Arc<PendingRead>, position: usize) -> Option<Self> {
        let wanted = read.request.entries.get(position)?;
        let (block, id, span) = (wanted.block, wanted.pile, wanted.span());
        if span.len() <= PART_BYTES || read.request.slot.is_some() {
            return None;
        }
        let (pile, own) = (read.open(block, id, Reach::Memory), read.clone());
        let pile = match pile {
            Ok(pile) => pile,
            Err(_) => spawn_blocking(move || own.open(block, id, Reach::Disk)).await.ok()?.ok()?,
        };
        let entry = pile.1.find(wanted).filter(|entry| entry.is_aligned(&span))?;
        let sums = wanted.range.as_ref().map(|_| [entry.crc, pile.1.sum(entry, span.clone())]);
        let (unread, sums) = (pile.1.chunks(entry, span).0, sums.into_iter().flatten().collect());
        Some(Self { read: read.clone(), position, pile, unread, sums })
    }

    pub async fn send(mut self, stream: &mut Stream, is_last: bool) -> Result<(), TransportError> {
        let sums = std::mem::take(&mut self.sums);
        let reply = ReadReply { entries: 1, failures: Vec::new(), sums };
        stream.queue(&Ok::<_, Refusal>(reply)).await?;
        while !self.unread.is_empty() {
            let mut part = self.buffer(PART_BYTES);
            if self.fill(&mut part, Reach::Memory).is_err() {
                // The disk does best with all the rest in one read.
                let rest = spawn_blocking(move || (self.read_rest(), self));
                (part, self) = rest.await.map_err(|_| TransportError::Cut)?;
            }
            self.unread.start += part.len() as u64;
            stream.send_part(part.freeze(), is_last && self.unread.is_empty()).await?;
        }
        Ok(())
    }

    fn buffer(&self, most: usize) -> Buffer {
        self.read.reader.buffers.take(most.min((self.unread.end - self.unread.start) as usize))
    }

    fn fill(&self, buffer: &mut [u8], reach: Reach) -> std::io::Result<()> {
        let span = self.unread.start..self.unread.start + buffer.len() as u64;
        read_spans(&self.pile.0, &[span], buffer, &mut Vec::new(), reach)
    }

    fn read_rest(&self) -> Buffer {
        announce_rest(&self.read, self.position);
        let (mut rest, block) =
            (self.buffer(usize::MAX), self.read.request.entries[self.position].block);
        if let Err(cause) = self.fill(&mut rest, Reach::Disk) {
            tracing::warn!("cannot read block {block}: {cause}");
            self.read.reader.scrubber.suspect(block, None);
            // The pooled buffer still holds what it carried for another reader.
            rest.fill(0);
        }
        rest
    }
}
