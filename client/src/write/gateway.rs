//! Ways of writing that only the gateway needs. They may change in any version.

use std::{iter, sync::Arc};

use phdfs_common::{
    ids::PileId,
    path::InnerPath,
    stored::{Attributes, Condition, FilePiece, ObjectMetadata, Piece},
};

use super::{FileWriter, SparePiles, Writer, packer::Incoming};
use crate::Result;

/// All but the contents of a file that a gateway stores.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct GatewayFile {
    /// Below the dataset.
    pub path: InnerPath,
    pub attributes: Attributes,
    pub condition: Condition,
    pub object: Option<Arc<ObjectMetadata>>,
}

#[doc(hidden)]
impl FileWriter<'_> {
    /// For a part of an upload, whose hash would be of no use to the whole.
    pub fn skip_hash(&mut self) {
        self.is_hashed = false;
    }

    /// Gives the file metadata that depends on its contents.
    pub fn set_object(&mut self, object: Arc<ObjectMetadata>) {
        self.file.object = Some(object);
    }
}

impl Writer {
    fn arriving(&mut self, file: GatewayFile) -> Incoming {
        let GatewayFile { path, attributes, condition, object } = file;
        Incoming { condition, object, ..self.incoming(path, attributes) }
    }

    /// Has it fill memory that other writers have used.
    #[doc(hidden)]
    pub fn share_memory(&mut self, spare: &SparePiles) {
        self.packer.spare = spare.clone();
    }

    /// Has its piles follow those of the writer that ended with `next`, for readers that guess.
    #[doc(hidden)]
    pub fn follow(&mut self, next: PileId) {
        self.packer.start_at(next);
    }

    /// Like [`Writer::add`].
    #[doc(hidden)]
    pub async fn add_for_gateway(&mut self, file: GatewayFile, contents: &[u8]) -> Result<()> {
        let file = self.arriving(file);
        self.add_incoming(file, contents, None).await
    }

    /// Like [`Writer::create`].
    #[doc(hidden)]
    pub fn create_for_gateway(&mut self, file: GatewayFile) -> FileWriter<'_> {
        let file = self.arriving(file);
        self.create_incoming(file)
    }

    /// Adds a file that is made of `pieces` which the dataset has already. The writer must be
    /// one that does not compress.
    #[doc(hidden)]
    pub fn join(&mut self, file: GatewayFile, pieces: Vec<FilePiece>) {
        let file = self.arriving(file);
        debug_assert!(self.compressor.is_none());
        self.packer.add_joined(file, pieces);
    }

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
    /// for every file after the last commit. It also gives what the next writer is to [follow](Self::follow).
    #[doc(hidden)]
    pub async fn finish_each(mut self) -> (impl Iterator<Item = Result<bool>>, PileId) {
        let failure = self.drain(true).await.err();
        self.destination.end().await;
        let uncommitted = failure.into_iter().flat_map(|error| iter::repeat(Err(error)));
        (self.outcomes.unwrap_or_default().into_iter().chain(uncommitted), self.packer.pile_id)
    }
}
