//! Deciding what to fetch for a reader that gives no plan. No I/O and no clock.
//!
//! **Evidence** picks what to wish for. A first miss in a small group, such as a sample, is a hunch
//! that the rest will follow. A second recent miss in any group suggests the group. Reading on
//! across the edge of a group, or misses in several of a pile's groups, suggests the pile. Using
//! much of a pile suggests the next one.
//!
//! **Credit** bounds the cost of being wrong. Each kind of guess has an account in bytes. A guess
//! spends what it fetches. A guessed byte earns two if it is read promptly, and one if it is read
//! only as chance would have it. A missed byte earns 1/64, so that a reader whose habits change is
//! noticed. An account below zero stops guessing, except on evidence that chance does not produce:
//! reads in entry order, or a long run of misses in one pile. So random reads fetch little more
//! than they ask for.

use std::{num::NonZeroUsize, ops::Range};

use lru::LruCache;
use phdfs_common::{ids::PileId, wire::Piece};

const TRACKED_PILES: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// A miss is recent until this many more have happened, anywhere.
const RECENT_MISSES: u64 = 128;
/// In a larger group, waiting for the second miss costs next to nothing.
const HUNCH_FILES: usize = 64;
/// A larger group is as costly to get wrong as a pile, and shares its account.
const SMALL_GROUP_BYTES: usize = 1 << 20;
const MISSES_THAT_SUGGEST_A_PILE: u32 = 4;
const STEPS_THAT_SHOW_ORDER: u32 = 2;
const MISSES_THAT_SHOW_FOCUS: u32 = 8;
const MISSED_BYTES_PER_CREDIT: u32 = 64;
/// A guess is being read promptly while each of its hits comes with at most this many misses.
const MISSES_PER_PROMPT_HIT: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Account {
    Hunch,
    Group,
    Pile,
}

/// Entries that are thought worth fetching.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Wish {
    pub pile: PileId,
    pub entries: Range<u32>,
    /// The entry that a reader is waiting for, unless this is a read ahead.
    pub wanted: Option<u32>,
    pub(super) account: Account,
    is_sure: bool,
}

/// How a guess has fared since it was made.
pub(super) struct Bet {
    account: Account,
    misses_before: u64,
    hits: u64,
}

/// What has lately been read in one pile.
#[derive(Default)]
struct Trail {
    last_entry: Option<u32>,
    /// Reads in a row that each took the entry after the one before.
    steps: u32,
    /// Its number among all misses, and the start of its group.
    last_miss: Option<(u64, u32)>,
    /// Recent misses that were each in another group than the one before.
    groups_missed: u32,
    /// Misses with none in another pile between them.
    misses_in_a_row: u32,
}

pub(super) struct Guesser {
    trails: LruCache<PileId, Trail>,
    misses: u64,
    credit: [i64; 3],
    /// How far an account may be overdrawn, and how much it may save up.
    leeway: i64,
}

impl Guesser {
    pub fn new(cache_bytes: usize) -> Self {
        let leeway = (cache_bytes / 2) as i64;
        Self { trails: LruCache::new(TRACKED_PILES), misses: 0, credit: [0; 3], leeway }
    }

    fn follow(&mut self, piece: &Piece) -> &mut Trail {
        let trail = self.trails.get_or_insert_mut(piece.pile, Trail::default);
        let is_next = trail.last_entry.is_some_and(|last| last + 1 == piece.entry);
        trail.steps = if is_next { trail.steps + 1 } else { 0 };
        trail.last_entry = Some(piece.entry);
        trail
    }

    fn earn(&mut self, account: Account, bytes: i64) {
        let credit = &mut self.credit[account as usize];
        *credit = (*credit + bytes).min(self.leeway);
    }

    pub fn can_afford(&self, wish: &Wish) -> bool {
        self.credit[wish.account as usize] >= if wish.is_sure { -self.leeway } else { 0 }
    }

    /// Notes a read that no guess covered, and names the entries of its pile to fetch with it.
    pub fn missed(&mut self, piece: &Piece, group: Range<u32>) -> Option<Wish> {
        self.misses += 1;
        for account in [Account::Hunch, Account::Group, Account::Pile] {
            self.earn(account, i64::from(piece.len / MISSED_BYTES_PER_CREDIT) + 1);
        }
        let now = self.misses;
        let trail = self.follow(piece);
        let last = trail.last_miss.replace((now, group.start));
        let recent = last.filter(|(then, _)| now - then <= RECENT_MISSES);
        let is_same_group = recent.is_some_and(|(_, start)| start == group.start);
        trail.groups_missed = recent.map_or(1, |_| trail.groups_missed + u32::from(!is_same_group));
        let is_in_a_row = last.is_some_and(|(then, _)| then + 1 == now);
        trail.misses_in_a_row = if is_in_a_row { trail.misses_in_a_row + 1 } else { 1 };

        let is_in_order = trail.steps >= STEPS_THAT_SHOW_ORDER;
        let is_focused = trail.misses_in_a_row >= MISSES_THAT_SHOW_FOCUS;
        let has_left_a_group = trail.steps > piece.entry.saturating_sub(group.start);
        let is_popular = trail.groups_missed >= MISSES_THAT_SUGGEST_A_PILE;
        let is_small = group.len() * piece.len as usize <= SMALL_GROUP_BYTES;
        let is_hunch = is_small && (2..=HUNCH_FILES).contains(&group.len());
        let group_account = if is_small { Account::Group } else { Account::Pile };

        let wish = |entries, account, is_sure| Wish {
            pile: piece.pile,
            entries,
            wanted: Some(piece.entry),
            account,
            is_sure,
        };
        let wishes = [
            (is_in_order && has_left_a_group)
                .then(|| wish(piece.entry..u32::MAX, Account::Pile, true)),
            is_popular.then(|| wish(0..u32::MAX, Account::Pile, is_focused)),
            (is_same_group && group.len() > 2)
                .then(|| wish(group.clone(), group_account, is_in_order || is_focused)),
            (is_hunch && !is_same_group).then(|| wish(group.clone(), Account::Hunch, false)),
        ];
        wishes.into_iter().flatten().find(|wish| self.can_afford(wish))
    }

    /// Notes that `bytes` which nobody has asked for are being fetched.
    pub fn spend(&mut self, wish: &Wish, bytes: usize) -> Bet {
        self.earn(wish.account, -(bytes as i64));
        Bet { account: wish.account, misses_before: self.misses, hits: 0 }
    }

    /// Notes the first read of a file that was fetched on a guess. Says whether it was prompt.
    pub fn hit(&mut self, bet: &mut Bet, piece: &Piece) -> bool {
        self.follow(piece);
        bet.hits += 1;
        let allowed = RECENT_MISSES / 2 + bet.hits * MISSES_PER_PROMPT_HIT;
        let is_prompt = self.misses - bet.misses_before <= allowed;
        self.earn(bet.account, i64::from(piece.len) << u8::from(is_prompt));
        is_prompt
    }

    /// The wish of a reader that is using up the pile before `pile`.
    pub fn read_ahead(&self, pile: PileId) -> Option<Wish> {
        let (entries, account) = (0..u32::MAX, Account::Pile);
        Some(Wish { pile, entries, wanted: None, account, is_sure: true })
            .filter(|wish| self.can_afford(wish))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(pile: u64, entry: u32) -> Piece {
        Piece { pile: PileId(pile), entry, len: 4096, crc: 0 }
    }

    fn miss(guesser: &mut Guesser, pile: u64, entry: u32, group: Range<u32>) -> Option<Range<u32>> {
        guesser.missed(&piece(pile, entry), group).map(|wish| wish.entries)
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
        let wish = guesser.missed(&piece(1, 0), 0..20).unwrap();
        let mut bet = guesser.spend(&wish, 19 * 4096);
        assert!((1..20).all(|entry| guesser.hit(&mut bet, &piece(1, entry))));
        assert_eq!(miss(&mut guesser, 1, 20, 20..40), Some(20..u32::MAX));
    }

    #[test]
    fn random_reads_stop_the_guessing_and_order_or_focus_start_it_again() {
        let mut guesser = Guesser::new(64 << 20);
        let mut random = fastrand::Rng::with_seed(1);
        let (reads, mut guessed_files) = (200_000, 0);
        for _ in 0..reads {
            let piece = piece(random.u64(..160), random.u32(..1024));
            if let Some(wish) = guesser.missed(&piece, 0..1024) {
                guesser.spend(&wish, 4 << 20);
                guessed_files += 1024;
            }
        }
        assert!(guessed_files < reads * 3 / 100, "{guessed_files} files were guessed");
        assert!((0..3).any(|entry| miss(&mut guesser, 998, entry, 0..1024).is_some()));
        assert!((0..8).any(|entry| miss(&mut guesser, 999, entry * 7, 0..1024).is_some()));
    }
}
