//! A read request that goes through a slot.

use std::collections::HashSet;

use bytes::Bytes;
use phdfs_common::{
    buffers::BufferPool,
    checksum::{CHUNK_BYTES, crc32c},
    transport::{Dialer, Role, TransportError},
    wire::{
        Refusal,
        datanode::Request,
        slots::{SlotOf, SlotRead, SlotReply},
    },
};

use super::ReadRequest;
use crate::{Error, Result, error::Detail};

impl ReadRequest {
    /// A file in an outside source is listed with no checksum, so its bytes are checked against
    /// those that the worker made when it fetched them.
    pub(super) async fn send_to_slot(
        &self,
        slot: SlotOf,
        dialer: &Dialer,
        buffers: &BufferPool,
    ) -> Result<Vec<Result<Bytes>>, TransportError> {
        let address = &self.peer.address;
        let mut stream = dialer.open(Role::Datanode, address).await?;
        stream.send_last(&Request::ReadSlot(SlotRead { slot, piles: self.piles.clone() })).await?;
        let reply = match stream.receive::<Result<SlotReply, Refusal>>().await? {
            Ok(reply) => reply,
            Err(refusal) => return Ok(vec![Err(self.refused(refusal)); self.wants.len()]),
        };
        let mut failures: Vec<Option<Error>> = vec![None; self.wants.len()];
        for (run, refusal) in reply.failures {
            let run = failures.get_mut(run.start as usize..run.end as usize);
            run.unwrap_or_default().fill(Some(self.refused(refusal)));
        }
        let entries = || self.piles.iter().flat_map(|pile| &pile.entries);
        let served = entries().zip(&failures).filter(|(_, failure)| failure.is_none());
        let mut buffer = buffers.take(served.map(|(entry, _)| entry.span().len()).sum());
        stream.receive_bytes(&mut buffer).await?;
        stream.receive_end().await?;

        let (data, mut offset, mut all_sums) = (buffer.freeze(), 0, &reply.sums[..]);
        let mut suspects = HashSet::new();
        let mut outcomes = Vec::with_capacity(self.wants.len());
        for ((entry, (_, want)), failure) in entries().zip(&self.wants).zip(failures) {
            let sums = all_sums.split_off(..SlotReply::sums_of(entry));
            if let Some(failure) = failure {
                outcomes.push(Err(failure));
                continue;
            }
            let span = entry.span();
            let bytes = &data[offset..offset + span.len()];
            let start = offset + (want.range.start - span.start) as usize;
            offset += span.len();
            let is_sound = sums.and_then(<[u32]>::split_first).is_some_and(|(&whole, chunks)| {
                let actual = bytes.chunks(CHUNK_BYTES as usize).map(crc32c);
                (slot.is_outside || whole == want.piece.crc)
                    && match entry.chunks {
                        None => crc32c(bytes) == whole,
                        Some(_) => actual.eq(chunks.iter().copied()),
                    }
            });
            outcomes.push(if is_sound {
                Ok(data.slice(start..start + want.range.len()))
            } else {
                suspects.insert(want.piece.pile);
                Err(Detail::Checksum { address: address.clone() }.into())
            });
        }
        for pile in suspects {
            let request = Request::SuspectCopy { dataset: slot.dataset, pile };
            let _ = dialer.call::<_, ()>(Role::Datanode, address, &request).await;
        }
        Ok(outcomes)
    }

    /// The bytes that came with these outcomes. A slot sends none for what it lacks.
    pub fn fetched_bytes(&self, outcomes: &[Result<Bytes>]) -> usize {
        if self.slot.is_none() {
            return self.reply_bytes;
        }
        let entries = self.piles.iter().flat_map(|pile| &pile.entries).zip(outcomes);
        entries.filter(|(_, outcome)| outcome.is_ok()).map(|(entry, _)| entry.span().len()).sum()
    }
}
