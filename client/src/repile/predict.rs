//! The datanode requests that traced reads would take, in the present layout and in a planned one.
//! No I/O.
//!
//! Each traced client's reads are replayed, one `read(path)` at a time, through the guess cache's
//! own accounting. Only the cluster is simulated: where each file lies, and that a fetch is cut into
//! requests.

use std::{collections::HashMap, ops::Range};

use phdfs_common::{
    ids::PileId, limits::MAX_PILE_ENTRIES, stored::Piece, wire::namenode::BlockContents,
};

use super::inventory::Inventory;
use crate::{
    fetch::{REQUEST_BYTES, Reads},
    layout::Placed,
    prefetch::{Found, Held, HeldFile},
};

/// Where every file lies.
#[derive(Default)]
pub(super) struct Model {
    /// By file number. A file of several pieces is never guessed, and has no location.
    locations: Vec<Option<Location>>,
    piles: Vec<Pile>,
}

#[derive(Clone)]
struct Location {
    /// A position in [`Model::piles`].
    pile: u32,
    entry: u16,
    group: Range<u16>,
}

#[derive(Default)]
struct Pile {
    /// Each file's entry and length, in entry order.
    files: Vec<(u32, u32)>,
    entries: u32,
    next: Option<PileId>,
}

impl Model {
    pub fn present(inventory: &Inventory, blocks: &[BlockContents]) -> Self {
        let manifest = inventory.manifest();
        let numbers: HashMap<_, _> = manifest.piles().zip(0_u64..).collect();
        let mut model = Self::default();
        model.piles.resize_with(numbers.len(), Pile::default);
        for stored in blocks.iter().flat_map(|block| &block.piles) {
            if let Some(&number) = numbers.get(&stored.id) {
                let pile = &mut model.piles[number as usize];
                (pile.entries, pile.next) =
                    (stored.entries, numbers.get(&stored.next).copied().map(PileId));
            }
        }
        for (file, details) in inventory.details.iter().enumerate() {
            let record = manifest.file(file);
            let whole = manifest.pieces(&record).next().filter(|p| u64::from(p.len) == record.size);
            model.locations.push(whole.map(|Piece { entry, len, .. }| {
                model.piles[record.pile as usize].files.push((entry, len));
                let group = details.group.start as u16..details.group.end as u16;
                Location { pile: record.pile, entry: entry as u16, group }
            }));
        }
        model.piles.iter_mut().for_each(|pile| pile.files.sort_unstable());
        model
    }

    /// Moves files as a writer with piles of `pile_bytes` would.
    pub fn pack(&mut self, placed: &[Placed], size: impl Fn(usize) -> u64, pile_bytes: u64) {
        let mut rest = placed;
        while !rest.is_empty() {
            let (mut files, mut bytes) = (0_u32, 0_u64);
            for (turn, placing) in rest.iter().enumerate() {
                let fits =
                    |(files, bytes): (u32, u64)| files <= MAX_PILE_ENTRIES && bytes <= pile_bytes;
                let wants_a_new_pile = |&run: &u32| {
                    let run = &rest[turn..][..run as usize];
                    let run: (u32, u64) =
                        (run.len() as u32, run.iter().map(|p| size(p.file as usize)).sum());
                    fits(run) && !fits((files + run.0, bytes + run.1))
                };
                let own = size(placing.file as usize);
                let is_large = own > pile_bytes;
                if turn > 0 && (is_large || placing.runs.iter().chain(&[1]).any(wants_a_new_pile)) {
                    break;
                }
                // The last piece of a large file starts a pile.
                (files, bytes) = (files + 1, bytes + if is_large { own % pile_bytes } else { own });
            }
            let (pile, later) = rest.split_at(files as usize);
            self.add_pile(pile, |file| Some(size(file)).filter(|size| *size <= pile_bytes));
            let next = self.piles.len();
            self.piles[next - 1].next = (!later.is_empty()).then_some(PileId(next as u64));
            rest = later;
        }
    }

    fn add_pile(&mut self, placed: &[Placed], whole_size: impl Fn(usize) -> Option<u64>) {
        let (number, mut pile) = (self.piles.len() as u32, Pile::default());
        for members in placed.chunk_by(|_, next| !next.starts_group) {
            let group = pile.entries as u16..pile.entries as u16 + members.len() as u16;
            for (placing, entry) in members.iter().zip(group.clone()) {
                let size = whole_size(placing.file as usize);
                pile.files.extend(size.map(|size| (entry.into(), size as u32)));
                self.locations[placing.file as usize] =
                    size.map(|_| Location { pile: number, entry, group: group.clone() });
            }
            pile.entries = group.end.into();
        }
        self.piles.push(pile);
    }

    /// The requests that `reads` take, when each client has a cache of `cache_bytes`.
    pub fn requests(
        &self,
        reads: &Reads,
        size: impl Fn(usize) -> u64,
        cache_bytes: usize,
        pile_bytes: u64,
    ) -> u64 {
        let mut requests = 0;
        for files in reads.clients() {
            let mut held = Held::new(cache_bytes);
            for file in files.iter().map(|&file| file as usize) {
                requests += match &self.locations[file] {
                    Some(location) => self.read(&mut held, location, size(file) as u32),
                    None => size(file).div_ceil(pile_bytes),
                };
            }
        }
        requests
    }

    fn read(&self, held: &mut Held<(), ()>, at: &Location, len: u32) -> u64 {
        let piece = Piece { pile: PileId(at.pile.into()), entry: at.entry.into(), len, crc: 0 };
        let slot = held.find(&piece);
        let wish = match slot {
            Some(slot) => held.take(slot).read_ahead,
            None => held.missed(&piece, at.group.start.into()..at.group.end.into()),
        };
        let mut requests = 0;
        if let Some(wish) = wish {
            let Pile { files, entries, next } = &self.piles[wish.pile.0 as usize];
            let first = files.partition_point(|(entry, _)| *entry < wish.entries.start);
            let files = files[first..].iter().take_while(|(entry, _)| *entry < wish.entries.end);
            let files =
                files.map(|&(entry, len)| ((), Piece { pile: wish.pile, entry, len, crc: 0 }));
            let found = Found { files: files.collect(), entries: *entries, next: *next };
            let lens = |files: &[HeldFile<()>]| {
                requests = request_count(files.iter().map(|f| f.piece.len))
            };
            held.admit(&wish, found, |()| 0, lens);
        }
        if slot.is_none() && held.find(&piece).is_none() {
            requests += request_count([len].into_iter());
        }
        requests
    }
}

/// The requests that fetch entries of one pile.
fn request_count(lens: impl Iterator<Item = u32>) -> u64 {
    let (mut requests, mut bytes) = (0, REQUEST_BYTES);
    for len in lens.filter(|len| *len > 0).map(|len| len as usize) {
        bytes += len;
        if bytes > REQUEST_BYTES {
            (requests, bytes) = (requests + 1, len);
        }
    }
    requests
}
