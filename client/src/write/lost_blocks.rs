//! Keeps an ingest from counting a file as already stored when its block is lost.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use phdfs_common::{
    ids::BlockId,
    path::Tree,
    stored::{Content, Node},
    wire::namenode::{BlockProblem, Check},
};

use crate::{Result, connection::Connection};

/// A dataset's blocks that have no sound replica. A record that points into one is no proof that
/// the bytes are there, and people delete their source once it is "already there".
#[derive(Default)]
pub(super) struct LostBlocks {
    listed: HashSet<BlockId>,
    /// There are more than the namenode lists, so any block may be one.
    is_partial: bool,
    /// The files met so far that lie in them.
    pub files: AtomicU64,
}

impl LostBlocks {
    pub async fn find(connection: &Connection, tree: &Tree) -> Result<Self> {
        let health =
            connection.namenodes.call(Check { dataset: Some(tree.dataset.clone()) }).await?;
        let is_lost = |block: &BlockProblem| block.replicas == 0 && !block.can_be_rebuilt;
        let is_cut = health.missing + health.under_replicated > health.problems.len() as u64;
        let is_partial = is_cut && health.problems.iter().all(is_lost);
        let lost = health.problems.into_iter().filter(is_lost);
        Ok(Self { listed: lost.map(|lost| lost.block).collect(), is_partial, files: 0.into() })
    }

    /// Takes the hash from each file that lies in a lost block, so that it equals nothing.
    pub async fn clear_hashes(
        &self,
        connection: &Connection,
        nodes: &mut [Option<Node>],
    ) -> Result<()> {
        if self.listed.is_empty() {
            return Ok(());
        }
        let files = nodes.iter_mut().filter_map(|node| match node {
            Some(Node::File(file)) => Some(file),
            _ => None,
        });
        let files: Vec<_> = files.collect();
        let piles: HashSet<_> = files.iter().flat_map(|f| f.pieces()).map(|p| p.pile).collect();
        let mut blocks = connection.namenodes.locate(&Vec::from_iter(piles)).await?;
        blocks.retain(|found| self.is_partial || self.listed.contains(&found.block));
        let lost: HashSet<_> = blocks.into_iter().flat_map(|found| found.piles).collect();
        for file in files {
            if let Content::Piled { pieces, hash, .. } = &mut file.content
                && pieces.iter().any(|piece| lost.contains(&piece.pile))
            {
                *hash = None;
                self.files.fetch_add(1, Relaxed);
            }
        }
        Ok(())
    }
}
