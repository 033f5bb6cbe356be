//! What the clients asked for and were told, and from that what a reader may see.
//!
//! A path has one change under way at a time, and none after one that ended in doubt, since that
//! may still take effect. So its states form a line. A read may give any state that can have been
//! the present one at some moment between the read's start and its end, and nothing else.

use std::{collections::BTreeMap, ops::Range};

use crate::harness::contents;

/// The contents of a file.
#[derive(Clone, Copy, Debug)]
pub struct Text {
    pub seed: u64,
    pub len: usize,
}

impl Text {
    pub fn bytes(self) -> Vec<u8> {
        // Half of all texts can be compressed.
        let mask = if self.seed.is_multiple_of(2) { 0xff } else { 0x07 };
        contents(self.seed, self.len).into_iter().map(|byte| byte & mask).collect()
    }
}

/// What a reader found at a path.
pub enum Seen {
    Absent,
    /// It is listed, and reading it gave an error.
    Unreadable,
    Bytes(Vec<u8>),
}

#[derive(Debug)]
struct State {
    /// `None` if the file is absent.
    text: Option<Text>,
    asked_at: u64,
    acknowledged_at: Option<u64>,
}

#[derive(Default)]
pub struct Ledger {
    clock: u64,
    paths: BTreeMap<String, Vec<State>>,
    /// The files that exist and have no change under way or in doubt.
    settled: Vec<String>,
    pub violations: Vec<String>,
}

impl Ledger {
    /// A moment after all those given so far.
    pub fn now(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// A file for the caller alone to change.
    pub fn take_settled(&mut self, random: &mut fastrand::Rng) -> Option<String> {
        let at = random.choice(0..self.settled.len())?;
        Some(self.settled.swap_remove(at))
    }

    /// One of the paths that was ever written.
    pub fn any_path(&self, random: &mut fastrand::Rng) -> Option<String> {
        random.choice(self.paths.keys()).cloned()
    }

    pub fn ask(&mut self, path: &str, text: Option<Text>) {
        let state = State { text, asked_at: self.now(), acknowledged_at: None };
        let absent = State { text: None, asked_at: 0, acknowledged_at: Some(0) };
        self.paths.entry(path.into()).or_insert_with(|| vec![absent]).push(state);
    }

    pub fn acknowledge(&mut self, path: &str) {
        let now = self.now();
        let state = self.paths.get_mut(path).and_then(|states| states.last_mut()).unwrap();
        state.acknowledged_at = Some(now);
        self.settled.extend(state.text.map(|_| path.to_owned()));
    }

    /// Judges one read.
    pub fn judge(&mut self, path: &str, seen: &Seen, during: &Range<u64>) {
        let states = self.paths.get(path).map_or(&[][..], Vec::as_slice);
        let is_replaced = |at: usize| {
            states
                .get(at + 1)
                .and_then(|next| next.acknowledged_at)
                .is_some_and(|t| t < during.start)
        };
        let is_same = |state: &State| match (seen, state.text) {
            (Seen::Absent, None) | (Seen::Unreadable, Some(_)) => true,
            (Seen::Bytes(bytes), Some(text)) => *bytes == text.bytes(),
            _ => false,
        };
        let explains = |(at, state): (usize, &State)| {
            is_same(state) && state.asked_at < during.end && !is_replaced(at)
        };
        if !states.iter().enumerate().any(explains) {
            let what = match seen {
                Seen::Absent => "was lost",
                _ if states.is_empty() => "was never written",
                _ if states.iter().any(is_same) => "came back after it was replaced or deleted",
                _ => "had wrong bytes",
            };
            self.violations.push(format!("{path} {what}: read during {during:?} of {states:?}"));
        }
    }

    /// Judges a whole version of the dataset, which was opened `during` that time.
    pub fn judge_all(&mut self, mut files: BTreeMap<String, Seen>, during: &Range<u64>) {
        for path in self.paths.keys() {
            files.entry(path.clone()).or_insert(Seen::Absent);
        }
        files.iter().for_each(|(path, seen)| self.judge(path, seen, during));
    }
}

#[test]
fn the_checker_rejects_lost_wrong_stale_revived_and_unknown_files_and_allows_doubt() {
    let [old, new] = [1, 2].map(|seed| Text { seed, len: 100 });
    let verdict = |changes: &[(Option<Text>, bool)], seen: Option<Vec<u8>>| {
        let mut ledger = Ledger::default();
        for &(text, is_acknowledged) in changes {
            ledger.ask("a", text);
            if is_acknowledged {
                ledger.acknowledge("a");
            }
        }
        let during = ledger.now()..ledger.now();
        ledger.judge_all(seen.map(|b| ("a".into(), Seen::Bytes(b))).into_iter().collect(), &during);
        ledger.violations.concat()
    };
    let (written, mut flipped) = ((Some(old), true), old.bytes());
    flipped[99] ^= 1;
    for (changes, seen, expected) in [
        (&[written][..], None, "a was lost"),
        (&[written], Some(flipped), "a had wrong bytes"),
        (&[written, (Some(new), true)], Some(old.bytes()), "a came back"),
        (&[written, (Some(new), false)], None, "a was lost"),
        (&[written, (None, true)], Some(old.bytes()), "a came back"),
        (&[], Some(old.bytes()), "a was never written"),
    ] {
        assert!(verdict(changes, seen).starts_with(expected), "{changes:?}");
    }
    assert_eq!(verdict(&[written], Some(old.bytes())), "");
    for seen in [None, Some(old.bytes())] {
        assert_eq!(verdict(&[written, (None, false)], seen), "");
    }
}
