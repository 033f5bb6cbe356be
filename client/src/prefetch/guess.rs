//! Deciding what to fetch for a reader that gives no plan. No I/O and no clock.
//!
//! **Evidence** picks the scope. A miss in a tiny group, such as a sample, or a second recent miss
//! in any group, suggests the group. Reading on across the edge of a group, or misses in several of
//! a pile's groups, suggests the pile. Using much of a pile suggests the next one.
//!
//! **Credit** bounds the cost of being wrong. Each scope has an account in bytes. A guess spends
//! what it fetches, a guessed byte that is read earns two, and a missed byte earns 1/40 so that a
//! reader whose habits change is noticed. An account below zero stops guessing, except on reads in
//! entry order, which chance does not produce. So random reads, which hit only as often as the
//! cache covers the dataset, fetch little more than they ask for.

use std::{num::NonZeroUsize, ops::Range};

use lru::LruCache;
use phdfs_common::{ids::PileId, wire::Piece};

const TRACKED_PILES: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// A miss is recent until this many more have happened, anywhere.
const RECENT_MISSES: u64 = 128;
const TINY_GROUP_FILES: usize = 8;
const MISSES_THAT_SUGGEST_A_PILE: u32 = 4;
const STEPS_THAT_SHOW_ORDER: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Group,
    Pile,
}

/// What has lately been read in one pile.
#[derive(Default)]
struct Trail {
    last_entry: Option<u32>,
    /// Reads in a row that each took the entry after the one before.
    steps: u32,
    last_miss: Option<(u64, u32)>,
    misses: u32,
}

pub(super) struct Guesser {
    trails: LruCache<PileId, Trail>,
    misses: u64,
    credit: [i64; 2],
    /// How far an account may be overdrawn, and how much it may save up.
    leeway: i64,
}

impl Guesser {
    pub fn new(cache_bytes: usize) -> Self {
        let leeway = (cache_bytes / 2) as i64;
        Self { trails: LruCache::new(TRACKED_PILES), misses: 0, credit: [0; 2], leeway }
    }

    fn follow(&mut self, piece: &Piece) -> &mut Trail {
        let trail = self.trails.get_or_insert_mut(piece.pile, Trail::default);
        let is_next = trail.last_entry.is_some_and(|last| last + 1 == piece.entry);
        trail.steps = if is_next { trail.steps + 1 } else { 0 };
        trail.last_entry = Some(piece.entry);
        trail
    }

    fn earn(&mut self, scope: Scope, bytes: i64) {
        let credit = &mut self.credit[scope as usize];
        *credit = (*credit + bytes).min(self.leeway);
    }

    fn can_afford(&self, scope: Scope, is_sure: bool) -> bool {
        self.credit[scope as usize] >= if is_sure { -self.leeway } else { 0 }
    }

    /// Notes a read that no guess covered, and names the entries of its pile to fetch with it.
    pub fn missed(&mut self, piece: &Piece, group: Range<u32>) -> Option<(Scope, Range<u32>)> {
        self.misses += 1;
        for scope in [Scope::Group, Scope::Pile] {
            self.earn(scope, i64::from(piece.len / 40) + 1);
        }
        let now = self.misses;
        let trail = self.follow(piece);
        let recent = trail.last_miss.replace((now, group.start));
        let recent = recent.filter(|(then, _)| now - then <= RECENT_MISSES);
        let is_same_group = recent.is_some_and(|(_, start)| start == group.start);
        trail.misses = if recent.is_some() { trail.misses + u32::from(!is_same_group) } else { 1 };

        let is_in_order = trail.steps >= STEPS_THAT_SHOW_ORDER;
        let has_left_a_group = trail.steps > piece.entry.saturating_sub(group.start);
        let is_popular = trail.misses >= MISSES_THAT_SUGGEST_A_PILE;
        let suggests_group = is_same_group || group.len() <= TINY_GROUP_FILES;
        if is_in_order && has_left_a_group && self.can_afford(Scope::Pile, true) {
            Some((Scope::Pile, piece.entry..u32::MAX))
        } else if is_popular && self.can_afford(Scope::Pile, false) {
            Some((Scope::Pile, 0..u32::MAX))
        } else if group.len() > 1 && suggests_group && self.can_afford(Scope::Group, is_in_order) {
            Some((Scope::Group, group))
        } else {
            None
        }
    }

    /// Notes the first read of a file that was fetched on a guess.
    pub fn hit(&mut self, scope: Scope, piece: &Piece) {
        self.follow(piece);
        self.earn(scope, 2 * i64::from(piece.len));
    }

    /// Notes that a guess is being fetched.
    pub fn spend(&mut self, scope: Scope, bytes: usize) {
        self.earn(scope, -(bytes as i64));
    }

    /// Whether a reader that is using up one pile should have the next fetched for it.
    pub fn may_read_ahead(&self) -> bool {
        self.can_afford(Scope::Pile, true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(pile: u64, entry: u32) -> Piece {
        Piece { pile: PileId(pile), entry, len: 4096, crc: 0 }
    }

    #[test]
    fn a_sample_is_guessed_at_once_and_a_directory_at_its_second_miss() {
        let mut guesser = Guesser::new(64 << 20);
        assert_eq!(guesser.missed(&piece(1, 11), 10..12), Some((Scope::Group, 10..12)));
        assert_eq!(guesser.missed(&piece(2, 70), 50..100), None);
        assert_eq!(guesser.missed(&piece(2, 55), 50..100), Some((Scope::Group, 50..100)));
    }

    #[test]
    fn reading_on_into_the_next_group_takes_the_rest_of_the_pile() {
        let mut guesser = Guesser::new(64 << 20);
        (0..20).for_each(|entry| guesser.hit(Scope::Group, &piece(1, entry)));
        assert_eq!(guesser.missed(&piece(1, 20), 20..40), Some((Scope::Pile, 20..u32::MAX)));
    }

    #[test]
    fn random_reads_stop_the_guessing_and_ordered_reads_start_it_again() {
        let mut guesser = Guesser::new(64 << 20);
        let mut random = fastrand::Rng::with_seed(1);
        let (reads, mut guessed_files) = (200_000, 0);
        for _ in 0..reads {
            let piece = piece(random.u64(..160), random.u32(..1024));
            if let Some((scope, _)) = guesser.missed(&piece, 0..1024) {
                guesser.spend(scope, 4 << 20);
                guessed_files += 1024;
            }
        }
        assert!(guessed_files < reads * 7 / 100, "{guessed_files} files were guessed");
        assert!((0..3).any(|entry| guesser.missed(&piece(999, entry), 0..1024).is_some()));
    }
}
