//! Ways of writing that only the gateway needs. They may change in any version.

use std::iter;

use phdfs_common::stored::{Condition, Piece};

use super::Writer;
use crate::Result;

impl Writer {
    /// Has the next file replace the one that starts with `first`, and be refused if that is gone.
    pub(crate) fn replace_only(&mut self, first: &Piece) {
        self.condition = Condition::Replaces { pile: first.pile, entry: first.entry };
    }

    /// Has the writer remember what becomes of each file, for [`Writer::finish_each`].
    #[doc(hidden)]
    pub fn track_each_file(&mut self) {
        self.outcomes = Some(Vec::new());
    }

    /// Like [`Writer::finish`], but it tells of each file in the order they were added: `true` if it
    /// was stored, and `false` if it was already there. If the write failed, that failure is given
    /// for every file after the last commit.
    #[doc(hidden)]
    pub async fn finish_each(mut self) -> impl Iterator<Item = Result<bool>> {
        let failure = self.drain(true).await.err();
        self.destination.end().await;
        let uncommitted = failure.into_iter().flat_map(|error| iter::repeat(Err(error)));
        self.outcomes.unwrap_or_default().into_iter().chain(uncommitted)
    }
}
