//! Serving entries of a block that is out of the reader's reach, from the rest of its stripe.
//!
//! The reader asks a datanode that holds one of the stripe's parity blocks: if a data block is lost
//! and can be rebuilt at all, there is one. Only the wanted bytes are [decoded](decode), and the
//! table of their pile, which is then cached like that of a local pile. Decoding here and not in the
//! client spares the client's link the other members' bytes, and lets all readers share the tables.

mod decode;

use std::{
    collections::{HashMap, HashSet},
    io,
    num::NonZeroUsize,
    sync::Arc,
};

use bytes::Bytes;
pub(crate) use decode::{Addresses, Decoder};
use decode::{Target, Want};
use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{
    checksum::crc32c,
    format::{Block, Directory, ReadAt},
    ids::{BlockId, PileId},
    stored::Stripe,
    wire::{
        Refusal,
        datanode::{EntryRead, Read, ReadReply},
        stripes::Rebuild,
    },
};
use tokio::task::spawn_blocking;

use super::{Reader, reply::ReplyBuilder};
use crate::{
    serve::gate::Barred,
    store::{bad_block, index::PileIndex},
};

const REMEMBERED_STRIPES: NonZeroUsize = NonZeroUsize::new(1 << 14).unwrap();

/// The stripes of parity blocks that were used lately.
pub(super) struct Stripes(Mutex<LruCache<BlockId, Arc<Stripe>>>);

impl Default for Stripes {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED_STRIPES)))
    }
}

type Found<K, V> = HashMap<K, Result<V, Refusal>>;

/// A block of which only the header and one other part are at hand.
struct Excerpt<'a> {
    header: &'a [u8],
    start: u64,
    part: &'a [u8],
}

impl ReadAt for Excerpt<'_> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.start + self.part.len() as u64)
    }

    fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match offset.checked_sub(self.start) {
            Some(offset) => self.part.read_into(buffer, offset),
            None => self.header.read_into(buffer, offset),
        }
    }
}

impl Reader {
    /// The part of the reply to `request` that has these `entries`, and its bytes.
    pub(super) async fn rebuild(
        &self,
        request: &Read,
        entries: &[EntryRead],
        barred: &Barred,
    ) -> (ReadReply, Vec<Bytes>) {
        let (blocks, mut targets): (HashSet<_>, Found<_, _>) =
            (entries.iter().map(|entry| entry.block).collect(), HashMap::new());
        for rebuild in request.rebuilds.iter().filter(|rebuild| blocks.contains(&rebuild.block)) {
            targets.insert(rebuild.block, self.target(rebuild, barred).await);
        }
        let target = |block| match targets.get(&block) {
            Some(target) => target.as_ref().map_err(Refusal::clone),
            None => Err(Refusal::NoSuchBlock(block)),
        };
        let indexes = self.indexes_of(entries, &target).await;
        let locate = |wanted: &EntryRead| {
            let EntryRead { block, pile, entry, .. } = *wanted;
            let index = indexes[&(block, pile)].as_ref().map_err(Refusal::clone)?;
            Ok((index, index.find(wanted).ok_or(Refusal::NoSuchEntry { block, pile, entry })?))
        };
        let located: Vec<Result<_, Refusal>> = entries.iter().map(locate).collect();
        let wants = entries.iter().zip(&located).map(|(wanted, located)| {
            let (index, entry) = located.clone()?;
            Ok(Want { target: target(wanted.block)?, span: index.span_to_read(entry, wanted) })
        });
        let check = |at: usize, bytes: Bytes| {
            let (index, entry) = located[at].as_ref().ok()?;
            if entries[at].range.is_none() {
                return (crc32c(&bytes) == entry.crc).then_some(([entry.crc; 2], bytes));
            }
            let part = index.check_range(entry, entries[at].span(), &bytes)?;
            Some(([entry.crc, crc32c(part)], Bytes::copy_from_slice(part)))
        };
        let decoded = self.decoder.decode(wants.collect(), check).await;
        let mut buffer = self.buffers.take(entries.iter().map(|entry| entry.span().len()).sum());
        let mut reply = ReplyBuilder::default();
        for (wanted, outcome) in entries.iter().zip(decoded) {
            let sums = outcome.map(|(sums, bytes)| {
                buffer[reply.bytes..][..bytes.len()].copy_from_slice(&bytes);
                sums
            });
            reply.add(request, wanted, sums);
        }
        let bytes = buffer.freeze().slice(..reply.bytes);
        reply.finish(bytes, Vec::new())
    }

    async fn target(
        &self,
        Rebuild { block, parity, sources }: &Rebuild,
        barred: &Barred,
    ) -> Result<Target, Refusal> {
        barred.get(parity).cloned().map_or(Ok(()), Err)?;
        let stripe = self.stripe(*parity).await?;
        let member = stripe.data().iter().position(|shard| shard.block == *block);
        let member = member.ok_or(Refusal::NoSuchBlock(*block))?;
        let own = stripe.member(*parity).map(|at| (at, self.store.identity.node));
        let others = sources.iter().map(|&(at, node)| (at.into(), node));
        Ok(self.decoder.target(stripe, member, own.into_iter().chain(others)))
    }

    async fn stripe(&self, parity: BlockId) -> Result<Arc<Stripe>, Refusal> {
        if let Some(stripe) = self.stripes.0.lock().get(&parity) {
            return Ok(stripe.clone());
        }
        let store = self.store.clone();
        let read = move || {
            Stripe::of_block(&*store.file(parity)?).map_err(|cause| bad_block(parity)(&cause))
        };
        let found = spawn_blocking(read).await.unwrap_or(Err(Refusal::Stopping));
        if let Err(Refusal::BadBlock { .. }) = found {
            self.scrubber.suspect(parity, None);
        }
        let stripe = Arc::new(found?.ok_or(Refusal::NoSuchBlock(parity))?);
        self.stripes.0.lock().put(parity, stripe.clone());
        Ok(stripe)
    }

    /// The index of each entry's pile: from the cache, or by way of its block's directory.
    async fn indexes_of<'a>(
        &self,
        entries: &[EntryRead],
        target: &impl Fn(BlockId) -> Result<&'a Target, Refusal>,
    ) -> Found<(BlockId, PileId), Arc<PileIndex>> {
        let mut found = HashMap::new();
        let mut lacking = Vec::new();
        for at @ (block, pile) in entries.iter().map(|entry| (entry.block, entry.pile)) {
            // The cache is looked at only for a block that the caller may read.
            match target(block).map(|_| self.indexes.cached(block, pile)).transpose() {
                Some(index) => drop(found.insert(at, index)),
                None => lacking.push(at),
            }
        }
        lacking.sort_unstable();
        lacking.dedup();
        let mut blocks: Vec<_> = lacking.iter().map(|at| at.0).collect();
        blocks.dedup();
        let span_of = |target: &Target| {
            let shard = target.stripe.shards[target.member];
            u64::from(shard.end).saturating_sub(Directory::bytes(shard.piles) as u64)
                ..shard.end.into()
        };
        let wants = blocks
            .iter()
            .map(|&block| target(block).map(|target| Want { target, span: span_of(target) }));
        let parse = |at: usize, part: Bytes| {
            let target = target(blocks[at]).ok()?;
            let header = &target.stripe.header(self.store.identity.cluster, target.member);
            Block(&Excerpt { header, start: span_of(target).start, part: &part }).directory().ok()
        };
        let directories = self.decoder.decode(wants.collect(), parse).await;
        let directories: Found<_, _> = blocks.iter().copied().zip(directories).collect();
        let place = |&(block, pile): &(BlockId, PileId)| {
            let placed = directories[&block].as_ref().map_err(Refusal::clone)?.pile(pile);
            placed.copied().ok_or(Refusal::NoSuchEntry { block, pile, entry: 0 })
        };
        let placed: Vec<_> = lacking.iter().map(place).collect();
        let wants = (lacking.iter().zip(&placed)).map(|(at, placed)| {
            Ok(Want { span: placed.clone()?.table_span(), target: target(at.0)? })
        });
        let parse = |at: usize, part: Bytes| {
            let placed = placed[at].as_ref().ok()?;
            let excerpt = Excerpt { header: &[], start: placed.table_span().start, part: &part };
            Some(self.indexes.add(lacking[at], placed, Block(&excerpt).table(placed).ok()?))
        };
        let tables = self.decoder.decode(wants.collect(), parse).await;
        found.extend(lacking.iter().copied().zip(tables));
        found
    }
}
