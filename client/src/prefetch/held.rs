//! The guess cache's accounting: which entries it holds, what they cost, and which go first.
//!
//! No I/O and no clock, so that `repile` can predict a client's requests by running the very code
//! that makes them. What it keeps for each file, `F`, and for each fetch, `P`, is the caller's.

use std::{collections::HashMap, ops::Range, sync::Arc};

use lru::LruCache;
use phdfs_common::{ids::PileId, stored::Piece};

use super::guess::{Guesser, Prediction, PrefetchRequest};
use crate::{fetch::PIECE_OVERHEAD_BYTES, stats::Counters};

pub(crate) type GuessId = u64;
/// The guesses that made room for a new one.
type Evicted<F, P> = Vec<(GuessId, Guess<F, P>)>;

pub(crate) struct Held<F, P> {
    guesser: Guesser,
    guesses: LruCache<GuessId, Guess<F, P>>,
    by_pile: HashMap<PileId, Vec<GuessId>>,
    bytes: usize,
    max_bytes: usize,
    next_id: GuessId,
    counters: Arc<Counters>,
}

/// Files of one pile that share one fetch.
pub(crate) struct Guess<F, P> {
    /// In entry order, and never empty.
    pub files: Vec<HeldFile<F>>,
    pub fetch: P,
    prediction: Prediction,
    cost: usize,
    unread: usize,
    /// The next pile, and the number of unread files at which to start on it.
    read_ahead: Option<(PileId, usize)>,
}

pub(crate) struct HeldFile<F> {
    pub piece: Piece,
    pub name: F,
    is_read: bool,
}

/// A guess, and a position among its files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct HeldAt(pub GuessId, pub usize);

/// The files that a prefetch request turned out to cover.
pub(crate) struct Found<F> {
    /// In entry order.
    pub files: Vec<(F, Piece)>,
    /// The entries in the whole pile.
    pub entries: u32,
    pub next: Option<PileId>,
}

impl<F, P> Held<F, P> {
    pub fn new(max_bytes: usize, counters: Arc<Counters>) -> Self {
        let (guesser, guesses) = (Guesser::new(max_bytes), LruCache::unbounded());
        Self {
            guesser,
            guesses,
            by_pile: HashMap::new(),
            bytes: 0,
            max_bytes,
            next_id: 0,
            counters,
        }
    }

    pub fn find(&self, piece: &Piece) -> Option<HeldAt> {
        self.by_pile.get(&piece.pile)?.iter().find_map(|id| {
            let files = &self.guesses.peek(id)?.files;
            let position = files.binary_search_by_key(&piece.entry, |file| file.piece.entry);
            Some(HeldAt(*id, position.ok()?))
        })
    }

    pub fn guess(&mut self, id: GuessId) -> Option<&mut Guess<F, P>> {
        self.guesses.peek_mut(&id)
    }

    /// Notes a read that no guess covered.
    pub fn missed(&mut self, piece: &Piece, group: Range<u32>) -> Option<PrefetchRequest> {
        (self.max_bytes > 0).then(|| self.guesser.missed(piece, group))?
    }

    /// Notes a read of a held file, and says whether to read ahead into the next pile.
    pub fn take(&mut self, HeldAt(id, position): HeldAt) -> Option<PrefetchRequest> {
        let guess = self.guesses.get_mut(&id)?;
        let file = &mut guess.files[position];
        if std::mem::replace(&mut file.is_read, true) {
            return None;
        }
        self.counters.guessed_and_read_bytes.add(file.piece.len.into());
        let is_prompt = self.guesser.hit(&mut guess.prediction, &file.piece);
        guess.unread -= 1;
        // A prefetch request that credit does not allow yet is tried again at the next read.
        let next = guess.read_ahead.filter(|(_, at)| is_prompt && guess.unread <= *at);
        let read_ahead = next.and_then(|(pile, _)| self.guesser.read_ahead(&file.piece, pile));
        guess.read_ahead.take_if(|_| read_ahead.is_some());
        // The files that were missed before the guess was made are never read from it.
        if guess.unread <= guess.files.len() / 16 {
            // A used-up guess makes room before one that another reader is still waiting for.
            self.guesses.demote(&id);
        }
        read_ahead
    }

    pub fn evict(&mut self, id: GuessId) -> Option<Guess<F, P>> {
        let guess = self.guesses.pop(&id)?;
        self.bytes -= guess.cost;
        let pile = guess.files[0].piece.pile;
        let others = self.by_pile.entry(pile).or_default();
        others.retain(|other| *other != id);
        if others.is_empty() {
            self.by_pile.remove(&pile);
        }
        Some(guess)
    }

    /// Makes a new guess of the files that are not held yet, as far as credit and room allow.
    /// `name_bytes` gives the memory behind a name, and `fetch` starts fetching.
    pub fn admit(
        &mut self,
        request: &PrefetchRequest,
        Found { mut files, entries, next }: Found<F>,
        name_bytes: impl Fn(&F) -> usize,
        fetch: impl FnOnce(&[HeldFile<F>]) -> P,
    ) -> Option<(GuessId, Evicted<F, P>)> {
        // Other requests may have spent the credit while this one was being looked up.
        if !self.guesser.can_afford(request) {
            return None;
        }
        files.retain(|(_, piece)| self.find(piece).is_none());
        let cost_of = |(name, piece): &(F, Piece)| {
            piece.len as usize + name_bytes(name) + PIECE_OVERHEAD_BYTES
        };
        let most = self.max_bytes / 2;
        let mut cost: usize = files.iter().map(cost_of).sum();
        if cost > most {
            cost = 0;
            files.retain(|file| {
                let is_kept = Some(file.1.entry) >= request.wanted && cost + cost_of(file) <= most;
                cost += if is_kept { cost_of(file) } else { 0 };
                is_kept
            });
        }
        let is_read = |piece: Piece| Some(piece.entry) == request.wanted;
        let hold = |(name, piece)| HeldFile { piece, name, is_read: is_read(piece) };
        let files: Vec<_> = files.into_iter().map(hold).collect();
        let guessed = files.iter().filter(|file| !file.is_read);
        let unread = guessed.clone().count();
        let guessed_bytes: usize = guessed.map(|file| file.piece.len as usize).sum();
        if unread == 0 {
            return None;
        }

        let mut evicted = Vec::new();
        while self.bytes + cost > self.max_bytes {
            let Some((&oldest, _)) = self.guesses.peek_lru() else { break };
            evicted.extend(self.evict(oldest).map(|guess| (oldest, guess)));
        }
        // A reader that has come here from the pile before gets the next one at its first read.
        // Any other must first use half of a guess that is a good part of its pile.
        let is_large = request.entries.end == u32::MAX || files.len() * 2 > entries as usize;
        let start_at = if request.wanted.is_none() { unread } else { unread / 2 };
        let read_ahead = next.filter(|_| is_large).map(|next| (next, start_at));
        let prediction = self.guesser.spend(request, guessed_bytes);
        let id = self.next_id;
        self.next_id += 1;
        self.bytes += cost;
        self.by_pile.entry(request.pile).or_default().push(id);
        self.counters.guessed_bytes.add(guessed_bytes as u64);
        let fetch = fetch(&files);
        self.guesses.put(id, Guess { fetch, files, prediction, cost, unread, read_ahead });
        Some((id, evicted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PILE_ENTRIES: u32 = 1024;

    /// Reads 4 KiB files, packed in groups of `group`, and gives the misses and the files fetched.
    fn read(cache_bytes: usize, group: u32, files: impl Iterator<Item = u32>) -> (usize, usize) {
        let piece = |pile: PileId, entry| Piece { pile, entry, len: 4096, crc: 0 };
        let mut held = Held::<(), ()>::new(cache_bytes, Arc::default());
        let (mut misses, mut fetched) = (0, 0);
        for file in files {
            let read = piece(PileId((file / PILE_ENTRIES).into()), file % PILE_ENTRIES);
            let start = read.entry / group * group;
            let slot = held.find(&read);
            let request = match slot {
                Some(slot) => held.take(slot),
                None => held.missed(&read, start..start + group),
            };
            if let Some(request) = request {
                let entries = request.entries.start..request.entries.end.min(PILE_ENTRIES);
                let files = entries.map(|entry| ((), piece(request.pile, entry))).collect();
                let found =
                    Found { files, entries: PILE_ENTRIES, next: Some(PileId(request.pile.0 + 1)) };
                held.admit(&request, found, |()| 0, |files| fetched += files.len());
            }
            misses += usize::from(slot.is_none());
            fetched += usize::from(held.find(&read).is_none());
            assert!(held.bytes <= cache_bytes);
        }
        (misses, fetched)
    }

    #[test]
    fn random_reads_fetch_little_more_than_they_ask_for_whatever_the_groups() {
        let mut random = fastrand::Rng::with_seed(2);
        for (cache_mib, group) in [(8, 1), (8, 2), (8, 32), (8, 128), (8, 1024), (32, 64)] {
            for reads in [10_000, 50_000] {
                let files = (0..reads).map(|_| random.u32(..cache_mib * 256 * 10));
                let (_, fetched) = read((cache_mib as usize) << 20, group, files);
                assert!(fetched < reads * 12 / 10, "{fetched} for {reads} in groups of {group}");
            }
        }
    }

    #[test]
    fn reading_one_file_of_each_sample_does_not_fetch_the_other() {
        let mut random = fastrand::Rng::with_seed(3);
        let (_, fetched) = read(8 << 20, 2, (0..50_000).map(|_| random.u32(..100_000) * 2));
        assert!(fetched < 55_000, "{fetched}");
    }

    #[test]
    fn eight_readers_of_shuffled_directories_of_any_size_hit_nine_times_in_ten() {
        let mut random = fastrand::Rng::with_seed(5);
        for group in [32, 128, 1024] {
            let files: Vec<u32> = (0..32_768).collect();
            let mut dirs: Vec<_> = files.chunks(group as usize).map(<[_]>::to_vec).collect();
            random.shuffle(&mut dirs);
            dirs.iter_mut().for_each(|dir| random.shuffle(dir));
            let files = dirs.concat();
            let interleaved = (0..32_768).map(|turn| files[turn % 8 * 4096 + turn / 8]);
            let (misses, _) = read(64 << 20, group, interleaved);
            assert!(misses < 3277, "{misses} misses in directories of {group}");
        }
    }

    #[test]
    fn small_directories_in_any_order_miss_about_once_each() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut dirs: Vec<u32> = (0..4000).collect();
        random.shuffle(&mut dirs);
        let files = dirs.into_iter().flat_map(|dir| (0..32).map(move |n| dir * 32 + n * 7 % 32));
        let (misses, fetched) = read(32 << 20, 32, files);
        assert!(misses < 4400 && fetched < 128_000 * 13 / 10, "{misses} misses, {fetched} fetched");
    }
}
