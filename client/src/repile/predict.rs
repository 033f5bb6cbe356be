//! The datanode requests that traced reads would take, in the present layout and in a planned one.
//! No I/O.
//!
//! Each traced client's reads are replayed, one `read(path)` at a time, through the guess cache's
//! own accounting, and the planned layout is the packer's own. Only the cluster is simulated: that
//! a fetch is cut into requests.

use std::{collections::HashMap, ops::Range, sync::Arc};

use phdfs_common::{ids::PileId, stored::Piece, wire::namenode::BlockContents};

use super::inventory::Inventory;
use crate::{
    Writer,
    external::Object,
    fetch::{REQUEST_BYTES, Reads},
    layout::Placed,
    manifest::Manifest,
    prefetch::{Found, Held, HeldFile},
};

/// Where every file lies.
pub(super) struct Model<'a> {
    manifest: &'a Manifest,
    /// By file number: its only piece, and its group. A file of several pieces is never guessed.
    locations: Vec<Option<(Piece, Range<u32>)>>,
    piles: HashMap<PileId, Pile>,
}

#[derive(Default)]
struct Pile {
    /// Each file's entry and length, in entry order.
    files: Vec<(u32, u32)>,
    entries: u32,
    next: Option<PileId>,
}

impl<'a> Model<'a> {
    pub fn present(inventory: &'a Inventory, blocks: &[BlockContents]) -> Self {
        let manifest = inventory.manifest();
        let piles = manifest.piles().iter().map(|&id| (id, Pile::default())).collect();
        let mut model = Self { manifest, locations: vec![None; manifest.len()], piles };
        for stored in blocks.iter().flat_map(|block| &block.piles) {
            if let Some(pile) = model.piles.get_mut(&stored.id) {
                (pile.entries, pile.next) = (stored.entries, Some(stored.next));
            }
        }
        for (file, details) in inventory.details.iter().enumerate() {
            model.place(
                file,
                manifest.only_piece(file).map(|piece| piece.stored),
                details.group.clone(),
            );
        }
        model.piles.values_mut().for_each(|pile| pile.files.sort_unstable());
        model
    }

    /// Moves files as a writer with piles of `pile_bytes` would.
    pub fn pack(&mut self, placed: &[Placed], pile_bytes: u64) {
        let manifest = self.manifest;
        // A compressed file is taken to shrink as much again.
        let size = |file: usize| {
            manifest.only_piece(file).map_or(manifest.size(file), |own| own.stored.len.into())
        };
        let object = |file| Object {
            // Only its length matters, and a manifest holds no invalid path.
            path: manifest.path(file).to_owned().try_into().unwrap_or_default(),
            size: size(file),
            tag: String::new(),
            attributes: manifest.file(file).attributes,
        };
        let mut numbers = placed.iter().map(|turn| turn.file as usize);
        for (piles, files) in Writer::dry_run(placed, size, object, pile_bytes) {
            for new in piles {
                let pile = Pile { files: Vec::new(), entries: new.entries, next: Some(new.next) };
                self.piles.insert(new.id, pile);
            }
            for (new, file) in files.iter().zip(&mut numbers) {
                let piece = if let [only] = new.record.pieces() { Some(*only) } else { None };
                self.place(file, piece, new.record.group());
            }
        }
    }

    fn place(&mut self, file: usize, only_piece: Option<Piece>, group: Range<u32>) {
        if let Some(Piece { pile, entry, len, .. }) = only_piece {
            self.piles.entry(pile).or_default().files.push((entry, len));
        }
        self.locations[file] = only_piece.map(|piece| (piece, group));
    }

    /// The requests that `reads` take, when each client has a cache of `cache_bytes`.
    pub fn requests(&self, reads: &Reads, cache_bytes: usize, pile_bytes: u64) -> u64 {
        let mut requests = 0;
        for files in reads.clients() {
            let mut held = Held::new(cache_bytes, Arc::default());
            for file in files.iter().map(|&file| file as usize) {
                requests += match &self.locations[file] {
                    Some((piece, group)) => self.read(&mut held, piece, group.clone()),
                    None => self.manifest.size(file).div_ceil(pile_bytes),
                };
            }
        }
        requests
    }

    /// The requests that one read takes, with the prefetch that it sets off.
    fn read(&self, held: &mut Held<(), ()>, piece: &Piece, group: Range<u32>) -> u64 {
        let hit = held.find(piece);
        let prefetch = match hit {
            Some(at) => held.take(at),
            None => held.missed(piece, group),
        };
        let mut requests = 0;
        if let Some(prefetch) = prefetch {
            let (pile, wanted) = (prefetch.pile, &prefetch.entries);
            let Pile { files, entries, next } = &self.piles[&pile];
            let first = files.partition_point(|(entry, _)| *entry < wanted.start);
            let files = files[first..].iter().take_while(|(entry, _)| *entry < wanted.end);
            let files = files.map(|&(entry, len)| ((), Piece { pile, entry, len, crc: 0 }));
            let next = next.filter(|next| self.piles.contains_key(next));
            let found = Found { files: files.collect(), entries: *entries, next };
            let count = |files: &[HeldFile<()>]| {
                requests = request_count(files.iter().map(|file| file.piece.len));
            };
            held.admit(&prefetch, found, |()| 0, count);
        }
        let is_fetched_alone = hit.is_none() && held.find(piece).is_none();
        requests + u64::from(is_fetched_alone && piece.len > 0)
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
