//! What a plan is made of.

use std::{collections::HashSet, ops::Range};

use futures::future::BoxFuture;
use phdfs_common::{
    ids::PileId,
    stored::{FilePiece, Piece},
};

use super::PieceRequest;
use crate::{Error, Shuffle};

/// What the bookkeeping for one piece takes, so that tiny files count against the budget too.
pub(crate) const PIECE_OVERHEAD_BYTES: usize = 256;

/// One byte range of a plan: a piece of a file, or a part of one.
pub(crate) struct Step {
    pub(super) want: PieceRequest,
    pub(super) part: Part,
    /// Why it is not known where the bytes are.
    pub(super) failure: Option<Error>,
}

/// What a plan that is known from the start gives next.
pub(crate) enum Planned {
    Step(Step),
    /// It can go on once this is done.
    Wait(BoxFuture<'static, ()>),
}

impl From<Step> for Planned {
    fn from(step: Step) -> Self {
        Self::Step(step)
    }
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
        pieces: impl IntoIterator<Item = FilePiece>,
    ) -> impl Iterator<Item = Self> {
        Self::of_parts(file, size, pieces.into_iter().map(PieceRequest::from))
    }

    /// A step that stands for all of a file, and fails.
    pub fn failed(file: usize, failure: Error) -> Self {
        let want = Piece { pile: PileId(0), entry: 0, len: 0, crc: 0 }.into();
        Self { want, part: Part { file, bytes_after: 0 }, failure: Some(failure) }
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
            Some(Self { want, part: Part { file, bytes_after: *bytes_after }, failure: None })
        })
    }

    /// What it takes of the memory budget.
    pub fn cost(&self) -> usize {
        self.want.range.len() + PIECE_OVERHEAD_BYTES
    }
}

/// A file's pieces, each with where it ends, for finding ranges of the file.
pub(crate) struct PieceMap(Vec<(u64, FilePiece)>);

impl PieceMap {
    pub fn new(pieces: impl IntoIterator<Item = FilePiece>) -> Self {
        let placed = pieces.into_iter().scan(0, |end, piece| {
            *end += u64::from(piece.size());
            Some((*end, piece))
        });
        Self(placed.collect())
    }

    pub fn pieces(&self) -> impl ExactSizeIterator<Item = &FilePiece> {
        self.0.iter().map(|(_, piece)| piece)
    }

    /// The file's size.
    pub fn size(&self) -> u64 {
        self.0.last().map_or(0, |(end, _)| *end)
    }

    /// The number of the piece that has the byte at `offset`.
    pub fn piece_at(&self, offset: u64) -> usize {
        self.0.partition_point(|(end, _)| *end <= offset)
    }

    /// What must be fetched for the part of the file that lies within `range`.
    pub fn wants(&self, range: Range<u64>) -> impl Iterator<Item = PieceRequest> {
        self.0[self.piece_at(range.start)..].iter().map_while(move |&(end, piece)| {
            let start = end - u64::from(piece.size());
            let inside = |edge: u64| (edge.clamp(start, end) - start) as u32;
            let range = inside(range.start)..inside(range.end);
            (!range.is_empty()).then(|| PieceRequest { range, ..piece.into() })
        })
    }

    /// The steps that read `range`, which is not empty and lies within the file, as if it were a file.
    pub fn steps(&self, file: usize, range: Range<u64>) -> impl Iterator<Item = Step> {
        debug_assert!(range.start < range.end && range.end <= self.size());
        Step::of_parts(file, range.end - range.start, self.wants(range))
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

/// Finds where a [clustered](Locality::Clustered) plan moves on to other piles.
#[derive(Default)]
pub(super) struct Cluster {
    piles: HashSet<PileId>,
    steps_since_new: usize,
}

impl Cluster {
    /// After this many steps for each known pile, a shuffle has hardly ever missed one of its own.
    const SETTLED_AFTER: usize = 8;

    /// Takes the plan's next step, and says whether it is the first in other piles.
    pub fn is_left_by(&mut self, step: &Step) -> bool {
        let known = self.piles.len();
        self.steps_since_new += 1;
        self.piles.insert(step.want.piece.pile)
            && std::mem::take(&mut self.steps_since_new) > Self::SETTLED_AFTER * known.max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Epoch, Order, order::PileSamples};

    #[test]
    fn the_end_of_a_window_of_piles_is_found_from_anywhere_in_its_first_half() {
        const PER_PILE: usize = 200;
        for seed in 0..20 {
            let (samples, epoch) = (32 * PER_PILE, Epoch::new(seed).shuffle(Shuffle::PILES));
            let piles = || PileSamples::new(samples, 32, |sample| sample / PER_PILE).into();
            let order = Order::new(samples, &epoch, piles).unwrap();
            let mut cluster = Cluster::default();
            let end = (seed as usize * 80..samples).find(|&at| {
                let pile = PileId((order.get(at) / PER_PILE) as u64);
                let piece = Piece { pile, entry: 0, len: 1, crc: 0 };
                Step::of_wants(0, vec![piece.into()]).any(|step| cluster.is_left_by(&step))
            });
            assert_eq!(end, Some(16 * PER_PILE), "seed {seed}");
        }
    }
}
