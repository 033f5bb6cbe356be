//! Where piles come from.

mod cluster;
mod hedge;
mod request;
mod routing;

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
pub(crate) use cluster::ClusterSource;
use futures::future::BoxFuture;
use phdfs_common::{
    limits::MAX_PILE_DATA_BYTES,
    stored::{Compression, FilePiece, Piece},
};
pub(crate) use request::REQUEST_BYTES;

use crate::Result;

/// A piece of a file, or a part of one.
#[derive(Clone, Debug)]
pub(crate) struct PieceRequest {
    pub piece: Piece,
    /// If present, `range` is of the original bytes. A [`PileSource`] is never given such a
    /// request.
    pub compression: Option<Compression>,
    /// Within the piece.
    pub range: Range<u32>,
    /// The rest of its pile is about to be wanted.
    pub expects_rest: bool,
}

impl PieceRequest {
    /// Whether the datanode should read the whole pile at once. That also holds for a long read
    /// from the start of a piece that fills most of its pile.
    fn foretells_pile(&self) -> bool {
        let is_most = self.piece.len > MAX_PILE_DATA_BYTES / 4 * 3;
        self.expects_rest || (is_most && self.range.start == 0 && self.range.len() >= REQUEST_BYTES)
    }
}

impl From<Piece> for PieceRequest {
    fn from(piece: Piece) -> Self {
        Self { piece, compression: None, range: 0..piece.len, expects_rest: false }
    }
}

impl From<FilePiece> for PieceRequest {
    fn from(piece: FilePiece) -> Self {
        Self { compression: piece.compression, range: 0..piece.size(), ..piece.stored.into() }
    }
}

pub(crate) trait PileSource: Send + Sync {
    /// Gives each want's stored bytes, checked against the writer's checksums, in the order asked.
    fn fetch(self: Arc<Self>, wants: Vec<PieceRequest>) -> BoxFuture<'static, Vec<Result<Bytes>>>;

    /// Among how many machines a fetch is likely to be split.
    fn breadth(&self) -> usize {
        1
    }
}
