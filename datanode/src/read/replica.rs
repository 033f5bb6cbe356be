//! Serving entries from replicas. A pile is served with all that is wanted of it, or not at all.

use std::sync::Arc;

use phdfs_common::{
    transport::{Stream, TransportError},
    wire::{
        Refusal,
        datanode::{ChunkSums, PileRead, ReadReply},
    },
};

use super::{OpenPile, Reach, Reader, Source, wanted_bytes};
use crate::{gate::Barred, index::PileIndex};

struct FromReplicas {
    barred: Barred,
    reply: ReadReply,
    /// Those noted so far.
    piles: u32,
}

impl Source for FromReplicas {
    fn open(&self, reader: &Reader, read: &PileRead, reach: Reach) -> Result<OpenPile, Refusal> {
        let PileRead { block, pile, .. } = *read;
        if let Some(refusal) = self.barred.get(&block) {
            return Err(refusal.clone());
        }
        let found = match reach {
            Reach::Memory => {
                reader.store.file_if_open(block).zip(reader.indexes.cached(block, pile))
            }
            Reach::Disk => {
                let file = reader.store.file(block)?;
                let find = || Ok(reader.directories.find(&file, block, pile)?.map(|found| found.1));
                reader.indexes.get(&file, block, pile, find)?.map(|index| (file, index))
            }
        };
        let no_entry = |entry| Refusal::NoSuchEntry { block, pile, entry };
        let (file, index) = found.ok_or_else(|| no_entry(0))?;
        match read.entries.iter().find(|wanted| index.find(wanted).is_none()) {
            Some(lacking) => Err(no_entry(lacking.entry)),
            None => Ok((file, index)),
        }
    }

    fn note_read(&mut self, pile: &PileRead, index: &PileIndex, _: usize) {
        let by_chunks = pile.entries.iter().filter(|wanted| wanted.chunks.is_some());
        for found in by_chunks.filter_map(|wanted| index.find(wanted)) {
            self.reply.sums.push(ChunkSums { entry_crc: found.crc, chunks: found.chunks.to_vec() });
        }
        self.piles += 1;
    }

    fn note_failure(
        &mut self,
        reader: &Reader,
        pile: &PileRead,
        refusal: Refusal,
        _: usize,
    ) -> usize {
        // Asking for what the block never held is no sign of damage, and anyone can do it.
        if matches!(refusal, Refusal::BadBlock { .. }) {
            reader.scrubber.suspect(pile.block, None);
        }
        self.reply.failures.push((self.piles, refusal));
        self.piles += 1;
        wanted_bytes(pile)
    }
}

impl Reader {
    pub async fn serve(
        self: Arc<Self>,
        piles: Vec<PileRead>,
        barred: Barred,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        stream.receive_end().await?;
        let source = FromReplicas { barred, reply: ReadReply::default(), piles: 0 };
        match self.read(source, piles, &mut stream).await {
            Ok((source, bytes)) => {
                stream.send(&Ok::<_, Refusal>(source.reply)).await?;
                stream.send_bytes(bytes).await
            }
            Err(refusal) => stream.refuse(refusal).await,
        }
    }
}
