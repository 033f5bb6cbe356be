//! Telling a writer which files belong together.

use super::Writer;
use crate::layout::Placed;

/// What the layout says before one file.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hints {
    starts_group: bool,
    /// The files and bytes of each run that starts here and is best kept in one pile.
    runs: [(u32, u64); 2],
}

impl Hints {
    /// The hints for the first of `placed`, where `size` gives a file's size by its number.
    pub fn new(placed: &[Placed], size: impl Fn(usize) -> u64) -> Self {
        let bytes =
            |files: u32| placed[..files as usize].iter().map(|p| size(p.file as usize)).sum();
        Self { starts_group: placed[0].starts_group, runs: placed[0].runs.map(|n| (n, bytes(n))) }
    }

    /// The files and bytes of each run of several files.
    pub fn runs(self) -> impl Iterator<Item = (usize, u64)> {
        self.runs.into_iter().filter(|run| run.0 > 1).map(|(files, bytes)| (files as usize, bytes))
    }

    pub fn apply(self, writer: &mut Writer) {
        if self.starts_group {
            writer.start_group();
        }
        self.runs().for_each(|(files, bytes)| writer.keep_together(files, bytes));
    }
}
