//! Where all of a manifest's piles are, as a table that a machine's processes map and share.
//!
//! ```text
//! table:   header length u32, header | slots | blocks | holders | crc of all that u32
//! slot:    pile u64, its block's number + 1 u32. A pile is in the slot that its id points to, or in
//!          one of those that follow, before the next that is empty.
//! block:   id u64, end of its holders u32
//! holders: those of its replicas and of its stripe, encoded, each as its position in the header
//! ```

use std::collections::HashMap;

use bytes::{Buf, BufMut, Bytes};
use phdfs_common::{
    checksum::crc32c,
    codec,
    ids::{BlockId, PileId},
    wire::{Peer, namenode::BlockLocation, stripes::StripeRoute},
};
use serde::{Deserialize, Serialize};

use crate::order::mix;

const ROW_BYTES: usize = 12;

type Holders = (Vec<usize>, Option<StripeRoute<usize>>);

#[derive(Serialize, Deserialize)]
struct Header {
    placement: u64,
    slots: usize,
    blocks: usize,
    /// The blocks that have no replica, slot or stripe.
    unplaced: usize,
    datanodes: Vec<Peer>,
}

pub(crate) struct PlaceTable {
    pub bytes: Bytes,
    header: Header,
    slots: Bytes,
    blocks: Bytes,
    holders: Bytes,
}

/// The slots in which a pile may be, in order.
fn probe(pile: PileId, slots: usize) -> impl Iterator<Item = usize> {
    let first = ((u128::from(mix(pile.0)) * slots as u128) >> 64) as usize;
    (first..slots).chain(0..first)
}

fn row(rows: &[u8], number: usize) -> (u64, usize) {
    let mut fields = &rows[number * ROW_BYTES..];
    (fields.get_u64_le(), fields.get_u32_le() as usize)
}

impl PlaceTable {
    /// `placement` is what the namenode called its locations before it gave these.
    pub fn new(placement: u64, locations: &[BlockLocation]) -> Self {
        let piles: usize = locations.iter().map(|location| location.piles.len()).sum();
        let (mut slots, mut blocks, mut holders) =
            (vec![(0, 0); piles + piles / 2 + 1], Vec::new(), Vec::new());
        let (mut datanodes, mut positions) = (Vec::new(), HashMap::new());
        for (location, number) in locations.iter().zip(1u32..) {
            for &pile in &location.piles {
                if let Some(free) = probe(pile, slots.len()).find(|&slot| slots[slot].1 == 0) {
                    slots[free] = (pile.0, number);
                }
            }
            let mut position = |peer: &Peer| {
                let add = || {
                    datanodes.push(peer.clone());
                    datanodes.len() - 1
                };
                *positions.entry(peer.node).or_insert_with(add)
            };
            let replicas = location.replicas.iter().map(&mut position).collect();
            let stripe = location.stripe.as_ref().map(|route| route.map(position));
            holders.extend(codec::encode::<Holders>(&(replicas, stripe)));
            blocks.push((location.block.0, holders.len() as u32));
        }
        let is_unplaced = |at: &&BlockLocation| {
            at.replicas.is_empty() && at.slot.is_none() && at.stripe.is_none()
        };
        let unplaced = locations.iter().filter(is_unplaced).count();
        let header = codec::encode(&Header {
            placement,
            unplaced,
            slots: slots.len(),
            blocks: blocks.len(),
            datanodes,
        });
        let mut bytes = [&(header.len() as u32).to_le_bytes(), &header[..]].concat();
        for (id, number) in slots.into_iter().chain(blocks) {
            bytes.put_u64_le(id);
            bytes.put_u32_le(number);
        }
        bytes.extend(holders);
        bytes.put_u32_le(crc32c(&bytes));
        Self::decode(bytes.into()).expect("it was just encoded")
    }

    pub fn decode(bytes: Bytes) -> Option<Self> {
        let (mut rest, _) =
            bytes.split_last_chunk().filter(|(rest, crc)| crc32c(rest).to_le_bytes() == **crc)?;
        let header_len = rest.try_get_u32_le().ok()? as usize;
        let header: Header = codec::decode(rest.split_off(..header_len)?).ok()?;
        let slots = bytes.slice_ref(rest.split_off(..header.slots * ROW_BYTES)?);
        let blocks = bytes.slice_ref(rest.split_off(..header.blocks * ROW_BYTES)?);
        Some(Self { holders: bytes.slice_ref(rest), header, slots, blocks, bytes })
    }

    pub fn placement(&self) -> u64 {
        self.header.placement
    }

    pub fn unplaced(&self) -> usize {
        self.header.unplaced
    }

    pub fn blocks(&self) -> usize {
        self.header.blocks
    }

    /// The number of a pile's block.
    pub fn find(&self, pile: PileId) -> Option<usize> {
        let mut slots = probe(pile, self.header.slots).map(|slot| row(&self.slots, slot));
        slots.find(|&(id, number)| id == pile.0 || number == 0)?.1.checked_sub(1)
    }

    /// It comes without its piles and slot.
    pub fn block(&self, number: usize) -> BlockLocation {
        let start = number.checked_sub(1).map_or(0, |before| row(&self.blocks, before).1);
        let (block, end) = row(&self.blocks, number);
        let holders =
            self.holders.get(start..end).and_then(|bytes| codec::decode::<Holders>(bytes).ok());
        let (replicas, stripe) = holders.unwrap_or_default();
        let peer = |&at: &usize| self.header.datanodes[at].clone();
        let (replicas, stripe) =
            (replicas.iter().map(peer).collect(), stripe.map(|route| route.map(peer)));
        BlockLocation { block: BlockId(block), piles: Vec::new(), replicas, slot: None, stripe }
    }
}
