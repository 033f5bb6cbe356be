//! Deciding what to fetch for a reader that gives no plan. No I/O and no clock.
//!
//! **Evidence** picks what to prefetch. A first miss in a small group, such as a sample, is a hunch
//! that the rest will follow. A second recent miss in any group suggests the group. Reading on
//! across the edge of a group, or misses in several of a pile's groups, suggests the pile. Using
//! much of a pile suggests the next one.
//!
//! **Credit** bounds the cost of being wrong. Each kind of evidence has an account in bytes, so the
//! readers' habits decide which kinds are acted on. A guess spends what it fetches. A guessed byte
//! earns two if it is read promptly, and one if it is read only as chance would have it. A missed
//! byte earns 1/128, so that a reader whose habits change is noticed. An account below zero stops
//! guessing, except on *sure* evidence, which chance hardly produces: reads in entry order, or a
//! dense streak of misses in one group or pile. So random reads fetch little more than they ask
//! for.

use std::{num::NonZeroUsize, ops::Range};

use Account::*;
use lru::LruCache;
use phdfs_common::{ids::PileId, stored::Piece};

/// Of piles, and of groups.
const TRACKED: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// A miss is recent until this many more have happened, anywhere.
const RECENT_MISSES: u64 = 48;
/// Misses this close are one reader's, with at most a stray between them.
const CLOSE_MISSES: u64 = 2;
/// Misses this close can be those of one reader among several.
const DENSE_MISSES: u64 = 12;
/// In a larger group, waiting for the second miss costs next to nothing.
const HUNCH_FILES: usize = 64;
/// A larger group is as costly to get wrong as a pile, and shares its account.
const SMALL_GROUP_BYTES: usize = 1 << 20;
const GROUPS_THAT_SUGGEST_A_PILE: u32 = 4;
const STEPS_THAT_SHOW_ORDER: u32 = 2;
const MISSES_THAT_SHOW_FOCUS: u32 = 8;
const MISSED_BYTES_PER_CREDIT: u32 = 128;
/// A guess is being read promptly while each of its hits comes with at most this many misses.
const MISSES_PER_PROMPT_HIT: u64 = 8;

/// The kinds of evidence. Which of them pay depends on the readers, so each has its own credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Account {
    FirstMiss,
    CloseMiss,
    SecondMiss,
    ManyMisses,
    Pile,
    NextPile,
}

/// Entries that are thought worth fetching.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PrefetchRequest {
    pub pile: PileId,
    pub entries: Range<u32>,
    /// The entry that a reader is waiting for, unless this is a read ahead.
    pub wanted: Option<u32>,
    account: Account,
    is_sure: bool,
}

/// How a guess has fared since it was made.
pub(super) struct Prediction {
    account: Account,
    misses_before: u64,
    hits: u64,
}

/// What has lately been read in one pile.
#[derive(Default)]
struct PileHistory {
    last_entry: Option<u32>,
    /// Reads in a row that each took the entry after the one before.
    steps: u32,
    misses: Streak,
    /// The misses that were the first in their group.
    groups: Streak,
}

/// Misses that each came soon after the one before.
#[derive(Default)]
struct Streak {
    /// Its number among all misses.
    last_miss: u64,
    len: u32,
}

impl Streak {
    fn extend(&mut self, miss: u64, max_gap: u64) -> u32 {
        let gap = miss - std::mem::replace(&mut self.last_miss, miss);
        self.len = if gap <= max_gap { self.len.saturating_add(1) } else { 1 };
        self.len
    }
}

pub(super) struct Guesser {
    histories: LruCache<PileId, PileHistory>,
    /// By pile and first entry: recent misses, and dense ones.
    groups: LruCache<(PileId, u32), [Streak; 2]>,
    misses: u64,
    credit: [i64; NextPile as usize + 1],
    /// How far an account may be overdrawn, and how much it may save up.
    max_credit: i64,
}

impl Guesser {
    pub fn new(cache_bytes: usize) -> Self {
        let (histories, groups) = (LruCache::new(TRACKED), LruCache::new(TRACKED));
        let max_credit = (cache_bytes / 2) as i64;
        let mut credit = [0; _];
        // One wrong pile would outweigh a short run of reads, so the first needs sure evidence.
        credit[Pile as usize] = -(max_credit / 4).min(SMALL_GROUP_BYTES as i64);
        Self { histories, groups, misses: 0, credit, max_credit }
    }

    fn follow(&mut self, piece: &Piece) -> &mut PileHistory {
        let history = self.histories.get_or_insert_mut(piece.pile, PileHistory::default);
        let is_next = history.last_entry.is_some_and(|last| last + 1 == piece.entry);
        history.steps = if is_next { history.steps + 1 } else { 0 };
        history.last_entry = Some(piece.entry);
        history
    }

    fn earn(&mut self, account: Account, bytes: i64) {
        let credit = &mut self.credit[account as usize];
        *credit = (*credit + bytes).min(self.max_credit);
    }

    pub fn can_afford(&self, request: &PrefetchRequest) -> bool {
        self.credit[request.account as usize] >= if request.is_sure { -self.max_credit } else { 0 }
    }

    /// Notes a read that no guess covered, and names the entries of its pile to fetch with it.
    pub fn missed(&mut self, piece: &Piece, group: Range<u32>) -> Option<PrefetchRequest> {
        self.misses += 1;
        let earned = i64::from(piece.len / MISSED_BYTES_PER_CREDIT) + 1;
        for credit in &mut self.credit {
            *credit = self.max_credit.min(*credit + earned);
        }
        let now = self.misses;
        let [recent, dense] =
            self.groups.get_or_insert_mut((piece.pile, group.start), <_>::default);
        let (gap, in_group) = (now - recent.last_miss, recent.extend(now, RECENT_MISSES));
        // The larger the groups, the fewer there are, and the longer the streaks that chance makes.
        let is_dense = dense.extend(now, DENSE_MISSES) as usize >= (group.len() / 64).max(4);
        let history = self.follow(piece);
        let is_focused = history.misses.extend(now, 1) >= MISSES_THAT_SHOW_FOCUS;
        let is_popular = in_group == 1
            && history.groups.extend(now, RECENT_MISSES) >= GROUPS_THAT_SUGGEST_A_PILE;
        let is_in_order = history.steps >= STEPS_THAT_SHOW_ORDER;
        let has_left_a_group = history.steps > piece.entry.saturating_sub(group.start);

        let request = |holds: bool, entries, account, is_sure| {
            let (pile, wanted) = (piece.pile, Some(piece.entry));
            let request = PrefetchRequest { pile, entries, wanted, account, is_sure };
            (holds && self.can_afford(&request)).then_some(request)
        };
        let of_pile = request(is_in_order && has_left_a_group, piece.entry..u32::MAX, Pile, true)
            .or(request(is_popular, 0..u32::MAX, Pile, is_focused));
        let is_group_read = group.len() <= in_group.min(2) as usize;
        if of_pile.is_some() || is_group_read {
            return of_pile;
        }
        let of_group = |holds, account, is_sure| request(holds, group.clone(), account, is_sure);
        let is_sure = is_in_order || is_focused || is_dense;
        if group.len() * piece.len as usize > SMALL_GROUP_BYTES {
            return of_group(in_group > 1, Pile, is_sure);
        }
        of_group(in_group == 1 && group.len() <= HUNCH_FILES, FirstMiss, false)
            .or(of_group(in_group > 1 && gap <= CLOSE_MISSES, CloseMiss, false))
            .or(of_group(in_group == 2 && gap > CLOSE_MISSES, SecondMiss, false))
            .or(of_group(in_group > 2, ManyMisses, is_sure))
    }

    /// Notes that `bytes` which nobody has asked for are being fetched.
    pub fn spend(&mut self, request: &PrefetchRequest, bytes: usize) -> Prediction {
        self.earn(request.account, -(bytes as i64));
        Prediction { account: request.account, misses_before: self.misses, hits: 0 }
    }

    /// Notes the first read of a file that was fetched on a guess. Says whether it was prompt.
    pub fn hit(&mut self, prediction: &mut Prediction, piece: &Piece) -> bool {
        self.follow(piece);
        prediction.hits += 1;
        let allowed = RECENT_MISSES + prediction.hits * MISSES_PER_PROMPT_HIT;
        let is_prompt = self.misses - prediction.misses_before <= allowed;
        self.earn(prediction.account, i64::from(piece.len) << u8::from(is_prompt));
        is_prompt
    }

    /// The prefetch request of a reader that is using up the pile of `piece`, which `next` follows.
    pub fn read_ahead(&self, piece: &Piece, next: PileId) -> Option<PrefetchRequest> {
        let steps = self.histories.peek(&piece.pile).map_or(0, |history| history.steps);
        let is_sure = steps >= STEPS_THAT_SHOW_ORDER;
        let (entries, account) = (0..u32::MAX, NextPile);
        let request = PrefetchRequest { pile: next, entries, wanted: None, account, is_sure };
        self.can_afford(&request).then_some(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(pile: u64, entry: u32) -> Piece {
        Piece { pile: PileId(pile), entry, len: 4096, crc: 0 }
    }

    fn miss(guesser: &mut Guesser, pile: u64, entry: u32, group: Range<u32>) -> Option<Range<u32>> {
        guesser.missed(&piece(pile, entry), group).map(|request| request.entries)
    }

    #[test]
    fn a_sample_is_guessed_at_once_and_a_large_directory_at_its_second_miss() {
        let mut guesser = Guesser::new(64 << 20);
        assert_eq!(miss(&mut guesser, 1, 11, 10..12), Some(10..12));
        assert_eq!(miss(&mut guesser, 2, 70, 50..150), None);
        assert_eq!(miss(&mut guesser, 2, 55, 50..150), Some(50..150));
    }

    #[test]
    fn reading_on_into_the_next_group_takes_the_rest_of_the_pile() {
        let mut guesser = Guesser::new(64 << 20);
        let request = guesser.missed(&piece(1, 0), 0..20).unwrap();
        let mut prediction = guesser.spend(&request, 19 * 4096);
        assert!((1..20).all(|entry| guesser.hit(&mut prediction, &piece(1, entry))));
        assert_eq!(miss(&mut guesser, 1, 20, 20..40), Some(20..u32::MAX));
    }

    #[test]
    fn random_reads_stop_the_guessing_and_order_or_focus_start_it_again() {
        let mut guesser = Guesser::new(64 << 20);
        let mut random = fastrand::Rng::with_seed(1);
        let (reads, mut guessed_files) = (200_000, 0);
        for _ in 0..reads {
            let piece = piece(random.u64(..160), random.u32(..1024));
            if let Some(request) = guesser.missed(&piece, 0..1024) {
                guesser.spend(&request, 4 << 20);
                guessed_files += 1024;
            }
        }
        assert!(guessed_files < reads * 3 / 100, "{guessed_files} files were guessed");
        assert!((0..3).any(|entry| miss(&mut guesser, 998, entry, 0..1024).is_some()));
        assert!((0..8).any(|entry| miss(&mut guesser, 999, entry * 7, 0..1024).is_some()));
    }
}
