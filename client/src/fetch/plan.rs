//! What a plan is made of.

use phdfs_common::stored::Piece;

use super::PieceRequest;
use crate::Shuffle;

/// What the bookkeeping for one piece takes, so that tiny files count against the budget too.
pub(crate) const PIECE_OVERHEAD_BYTES: usize = 256;

/// One byte range of a plan: a piece of a file, or a part of one.
pub(crate) struct Step {
    pub(super) want: PieceRequest,
    pub(super) part: Part,
    /// The plan moves on to other piles here, so this is a good place to end a window.
    pub is_boundary: bool,
}

/// Which part of which file a step is.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub file: usize,
    pub bytes_after: u64,
}

impl Step {
    /// The steps that read a whole file. The plan's maker says what the number `file` means.
    pub fn of_file(
        file: usize,
        size: u64,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> impl Iterator<Item = Self> {
        Self::of_parts(file, size, pieces.into_iter().map(PieceRequest::from))
    }

    /// The steps that read `wants` as if they were a file.
    pub fn of_wants(file: usize, wants: Vec<PieceRequest>) -> impl Iterator<Item = Self> {
        let size = wants.iter().map(|want| want.range.len() as u64).sum();
        Self::of_parts(file, size, wants.into_iter())
    }

    fn of_parts(
        file: usize,
        size: u64,
        wants: impl Iterator<Item = PieceRequest>,
    ) -> impl Iterator<Item = Self> {
        wants.scan(size, move |bytes_after, want| {
            *bytes_after = bytes_after.saturating_sub(want.range.len() as u64);
            Some(Self { want, part: Part { file, bytes_after: *bytes_after }, is_boundary: false })
        })
    }

    /// What it takes of the memory budget.
    pub fn cost(&self) -> usize {
        self.want.range.len() + PIECE_OVERHEAD_BYTES
    }
}

/// How a plan relates to the piles.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Locality {
    /// It jumps about or runs straight through, so large windows would gain nothing.
    Any,
    /// It shuffles a few piles at a time. The datanodes are told, and read each pile from disk in
    /// one go.
    Clustered,
}

impl From<Shuffle> for Locality {
    fn from(shuffle: Shuffle) -> Self {
        if shuffle.keeps_piles_together() { Self::Clustered } else { Self::Any }
    }
}
