//! Decoding spans of blocks from spans of the other members of their stripes.
//!
//! A batch of spans costs one request to each datanode that has a part in it. What comes out is
//! checked by the caller, and a span that fails is decoded again from another choice of members.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use phdfs_common::{
    buffers::{Buffer, BufferPool},
    format::stripe::{Coder, Share, choices},
    ids::{BlockId, NodeId},
    limits::MAX_READ_BYTES,
    stored::Stripe,
    transport::{Dialer, Role, read_raw},
    wire::{
        Refusal,
        datanode::{RawRead, Request},
    },
};

use crate::{
    serve::{
        raw,
        read::{MAX_IDLE_BUFFER_BYTES, REBUILT_PART_BYTES},
    },
    store::{Store, bad_block},
};

/// A datanode that has failed to answer is the last choice for this long.
const SHUN_FOR: Duration = Duration::from_secs(10);

/// Where the cluster's datanodes are, as the namenodes have said.
pub(crate) type Addresses = Arc<Mutex<HashMap<NodeId, String>>>;

/// A member of a stripe, and the datanode to read it from.
type Source = (usize, NodeId);

/// A block to decode.
pub(super) struct Target {
    pub stripe: Arc<Stripe>,
    pub member: usize,
    coder: Coder,
    sources: Vec<Source>,
}

impl Target {
    fn block(&self, member: usize) -> BlockId {
        self.stripe.shards[member].block
    }
}

pub(super) struct Want<'a> {
    pub target: &'a Target,
    pub span: Range<u64>,
}

impl Want<'_> {
    fn len(&self) -> usize {
        (self.span.end - self.span.start) as usize
    }
}

/// One try at a want.
struct Attempt<'a> {
    position: usize,
    want: Want<'a>,
    /// How many choices of sources have given wrong bytes.
    misses: usize,
    chosen: Vec<Source>,
    /// For each of those, its share, and where that starts among all that its datanode sends.
    inputs: Vec<(Share, usize)>,
}

/// What each datanode is asked for in one batch, and how many bytes that makes.
type Asks = HashMap<NodeId, (Vec<RawRead>, usize)>;

impl Attempt<'_> {
    /// Chooses sources that have not `failed`, and adds their spans to `asks`.
    fn prepare(
        &mut self,
        failed: &HashSet<(BlockId, NodeId)>,
        asks: &mut Asks,
    ) -> Result<(), Refusal> {
        let (target, span) = (self.want.target, &self.want.span);
        let is_usable = |&(member, node): &Source| !failed.contains(&(target.block(member), node));
        let usable: Vec<_> = target.sources.iter().copied().filter(is_usable).collect();
        let (block, needed) = (target.block(target.member), target.stripe.data().len());
        self.chosen = choices(&usable, needed).nth(self.misses).ok_or_else(|| {
            match usable.len() < target.sources.len() || usable.len() < needed {
                true => Refusal::TooFewShards {
                    block,
                    found: usable.len().min(needed - 1) as u8,
                    needed: needed as u8,
                },
                false => {
                    bad_block(block)(&"too many blocks of its stripe are damaged in one place")
                }
            }
        })?;
        let members: Vec<_> = self.chosen.iter().map(|source| source.0).collect();
        let shares = target.coder.shares(target.member, span.clone(), &members);
        self.inputs.clear();
        for (&(member, node), share) in self.chosen.iter().zip(shares) {
            let (block, (reads, bytes)) = (target.block(member), asks.entry(node).or_default());
            let start = std::mem::replace(bytes, *bytes + share.bytes());
            // The longest share fills a request alone.
            match reads.last_mut().filter(|last| last.block == block && *bytes <= MAX_READ_BYTES) {
                Some(last) => last.spans.extend_from_slice(&share.spans),
                None => reads.push(RawRead { block, spans: share.spans.clone() }),
            }
            self.inputs.push((share, start));
        }
        Ok(())
    }

    fn combine(&self, answers: &HashMap<NodeId, Buffer>, output: &mut [u8]) {
        output.fill(0);
        for ((_, node), (share, start)) in self.chosen.iter().zip(&self.inputs) {
            share.add_all_to(output, &answers[node][*start..]);
        }
    }
}

pub(crate) struct Decoder {
    store: Arc<Store>,
    dialer: Arc<Dialer>,
    addresses: Addresses,
    buffers: BufferPool,
    failed_at: Mutex<HashMap<NodeId, Instant>>,
}

impl Decoder {
    pub fn new(store: Arc<Store>, dialer: Arc<Dialer>, addresses: Addresses) -> Self {
        let buffers = BufferPool::new(MAX_IDLE_BUFFER_BYTES);
        Self { store, dialer, addresses, buffers, failed_at: Mutex::default() }
    }

    /// Of the `offered` sources, it keeps the first for each other member that the stripe has.
    pub(super) fn target(
        &self,
        stripe: Arc<Stripe>,
        member: usize,
        offered: impl Iterator<Item = Source>,
    ) -> Target {
        let mut sources = Vec::<Source>::new();
        for source in offered.filter(|source| source.0 != member && source.0 < stripe.shards.len())
        {
            sources.extend(sources.iter().all(|known| known.0 != source.0).then_some(source));
        }
        let mut failed_at = self.failed_at.lock();
        failed_at.retain(|_, at| at.elapsed() < SHUN_FOR);
        sources.sort_by_key(|(_, node)| failed_at.contains_key(node));
        Target { coder: stripe.coder(), stripe, member, sources }
    }

    /// Gives, for each want, what `check` makes of its position and bytes. That is nothing for bytes
    /// that are wrong.
    pub(super) async fn decode<T>(
        &self,
        wants: Vec<Result<Want<'_>, Refusal>>,
        check: impl Fn(usize, Bytes) -> Option<T>,
    ) -> Vec<Result<T, Refusal>> {
        let (mut outcomes, mut waiting) = (Vec::new(), VecDeque::new());
        for (position, want) in wants.into_iter().enumerate() {
            let (chosen, inputs) = Default::default();
            let queued = want.map(|want| {
                waiting.push_back(Attempt { position, want, misses: 0, chosen, inputs })
            });
            outcomes.push(queued.and(Err(Refusal::Stopping)));
        }
        let (mut failed, mut suspects) = (HashSet::new(), HashSet::new());
        while !waiting.is_empty() {
            let (mut batch, mut asks, mut bytes) = (Vec::new(), Asks::new(), 0);
            while let Some(mut attempt) = waiting
                .pop_front_if(|next| bytes == 0 || bytes + next.want.len() <= REBUILT_PART_BYTES)
            {
                match attempt.prepare(&failed, &mut asks) {
                    Ok(()) => {
                        let shares = attempt.inputs.iter().map(|(share, _)| share.bytes());
                        bytes += shares.fold(attempt.want.len(), usize::max);
                        batch.push(attempt);
                    }
                    Err(refusal) => {
                        let target = attempt.want.target;
                        let tried = target.sources.iter().filter(|_| attempt.misses > 0);
                        suspects.extend(tried.map(|&(member, node)| (target.block(member), node)));
                        outcomes[attempt.position] = Err(refusal);
                    }
                }
            }
            let answers = self.fetch_all(asks, &mut failed).await;
            let is_answered = |attempt: &Attempt| {
                let has_failed = |&(member, node): &Source| {
                    failed.contains(&(attempt.want.target.block(member), node))
                };
                failed.is_empty() || !attempt.chosen.iter().any(has_failed)
            };
            let (batch, unanswered): (Vec<_>, Vec<_>) = batch.into_iter().partition(is_answered);
            waiting.extend(unanswered.into_iter().map(|attempt| Attempt { misses: 0, ..attempt }));
            let (mut output, mut end) = (self.buffers.take(bytes), 0);
            for attempt in &batch {
                attempt.combine(&answers, &mut output[end..][..attempt.want.len()]);
                end += attempt.want.len();
            }
            let mut output = output.freeze();
            for attempt in batch {
                let Some(checked) = check(attempt.position, output.split_to(attempt.want.len()))
                else {
                    waiting.push_back(Attempt { misses: attempt.misses + 1, ..attempt });
                    continue;
                };
                outcomes[attempt.position] = Ok(checked);
                let target = attempt.want.target;
                let left_out = target
                    .sources
                    .iter()
                    .filter(|one| attempt.misses > 0 && !attempt.chosen.contains(one));
                suspects.extend(left_out.map(|&(member, node)| (target.block(member), node)));
            }
        }
        suspects.into_iter().for_each(|(block, node)| self.report(block, node));
        outcomes
    }

    async fn fetch_all(
        &self,
        asks: Asks,
        failed: &mut HashSet<(BlockId, NodeId)>,
    ) -> HashMap<NodeId, Buffer> {
        let fetches = asks.into_iter().map(|(node, (reads, bytes))| async move {
            let blocks: Vec<_> = reads.iter().map(|read| read.block).collect();
            (node, blocks, self.fetch(node, reads, self.buffers.take(bytes)).await)
        });
        let mut answers = HashMap::new();
        for (node, blocks, answer) in futures::future::join_all(fetches).await {
            let Some((sizes, bytes)) = answer else {
                self.failed_at.lock().insert(node, Instant::now());
                failed.extend(blocks.into_iter().map(|block| (block, node)));
                continue;
            };
            let unread = blocks.into_iter().zip(sizes).filter(|(_, size)| size.is_err());
            failed.extend(unread.map(|(block, _)| (block, node)));
            answers.insert(node, bytes);
        }
        answers
    }

    async fn fetch(
        &self,
        node: NodeId,
        reads: Vec<RawRead>,
        mut buffer: Buffer,
    ) -> Option<raw::Answer> {
        if node == self.store.identity.node {
            return raw::read(self.store.clone(), reads, buffer).await.ok();
        }
        let address = self.addresses.lock().get(&node)?.clone();
        let sizes = read_raw(&self.dialer, &address, reads, &mut buffer).await.ok()?;
        Some((sizes, buffer))
    }

    /// Tells a datanode that its replica may be what made a decoding go wrong.
    fn report(&self, block: BlockId, node: NodeId) {
        let (dialer, address) = (self.dialer.clone(), self.addresses.lock().get(&node).cloned());
        tokio::spawn(async move {
            dialer.call::<_, ()>(Role::Datanode, &address?, &Request::Suspect(block)).await.ok()
        });
    }
}
