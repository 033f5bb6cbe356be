//! Having every replica read now, and naming the files that are at risk or lost.

use std::collections::{BTreeSet, HashMap, HashSet};

use futures::StreamExt;
use phdfs_common::{
    ids::{BlockId, PileId},
    path::Label,
    stored::Piece,
    transport::Role,
    wire::{
        Peer, Refusal,
        datanode::{Inspection, Request},
        namenode::{BlockLocation, ListBlocks},
    },
};
use serde::Serialize;

use crate::{
    Dataset, DatasetInfo, Listing, OpenOptions, Progress, Result, connection::Connection,
    paths::dataset_name,
};

/// A datanode reads two replicas at a time, and its answer must come within a minute.
const REPLICAS_AT_ONCE: usize = 16;

/// What reading every replica showed. Files are named by their whole paths, in order.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// The replicas that were read.
    pub replicas: u64,
    /// Those that are damaged or could not be read.
    pub damaged_replicas: Vec<Replica>,
    /// The files that can be read, but have fewer sound copies than their dataset asks for.
    pub at_risk: Vec<String>,
    /// The files of which some part has no sound copy on a datanode that answers.
    pub lost: Vec<String>,
}

/// One datanode's copy of a block.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Replica {
    /// The block's id, which is also its file's name.
    pub block: String,
    /// The datanode's address.
    pub datanode: String,
}

impl Verification {
    /// Whether every byte of every replica is there and sound.
    pub fn is_sound(&self) -> bool {
        self.damaged_replicas.is_empty() && self.at_risk.is_empty() && self.lost.is_empty()
    }
}

struct Verifier<'a> {
    connection: &'a Connection,
    progress: Progress,
    /// For each pile seen, the damaged entries of each replica that can serve it.
    piles: HashMap<PileId, Vec<Vec<u32>>>,
    inspected: HashSet<BlockId>,
    found: Verification,
}

impl Verifier<'_> {
    /// Has each replica of `blocks` read, and gives those that are damaged.
    async fn inspect(&mut self, blocks: &[BlockLocation]) -> Vec<(BlockId, Replica)> {
        let (mut replicas, mut damaged) = (Vec::<(BlockId, Peer)>::new(), Vec::new());
        for location in blocks.iter().filter(|location| self.inspected.insert(location.block)) {
            self.piles.extend(location.piles.iter().map(|&pile| (pile, Vec::new())));
            replicas.extend(location.replicas.iter().map(|peer| (location.block, peer.clone())));
        }
        self.progress.found(replicas.len() as u64, 0);
        let dialer = &self.connection.dialer;
        let inspections = replicas.into_iter().map(|(block, peer)| async move {
            let answer = dialer.call(Role::Datanode, &peer.address, &Request::Inspect(block)).await;
            (block, peer, answer.ok().and_then(Result::ok).unwrap_or_default())
        });
        let mut answers =
            futures::stream::iter(inspections).buffer_unordered(REPLICAS_AT_ONCE).boxed();
        while let Some((block, peer, Inspection { is_sound, piles })) = answers.next().await {
            self.found.replicas += 1;
            let replica = || Replica { block: block.to_string(), datanode: peer.address };
            damaged.extend((!is_sound).then(|| (block, replica())));
            for (pile, damaged) in piles {
                self.piles.entry(pile).or_default().push(damaged);
            }
            self.progress.done(1, 0);
        }
        damaged
    }

    /// Inspects the blocks that no file has led to, such as those that only undo or an unfinished
    /// upload keeps.
    async fn verify_other_blocks(&mut self, dataset: Option<Label>) -> Result<()> {
        let (namenodes, mut after) = (&self.connection.namenodes, None);
        loop {
            let page = namenodes.call(ListBlocks { dataset: dataset.clone(), after }).await?;
            self.piles.clear();
            let mut damaged = self.inspect(&page.rows).await;
            if !damaged.is_empty() {
                // Nothing pins these blocks, so one may have been deleted meanwhile.
                let piles: Vec<_> = page.rows.iter().flat_map(|row| row.piles.clone()).collect();
                let left = namenodes.locate(&piles).await?;
                let left: HashSet<_> = left.iter().map(|location| location.block).collect();
                damaged.retain(|(block, _)| left.contains(block));
            }
            self.found.damaged_replicas.extend(damaged.into_iter().map(|(_, replica)| replica));
            match page.rows.last() {
                Some(last) if !page.is_last => after = Some(last.block),
                _ => return Ok(()),
            }
        }
    }

    fn sound_copies(&self, piece: Piece) -> usize {
        let replicas = self.piles.get(&piece.pile).into_iter().flatten();
        replicas.filter(|damaged| damaged.binary_search(&piece.entry).is_err()).count()
    }

    async fn verify(&mut self, path: &str, replication: u8) -> Result<()> {
        let options = OpenOptions::default().without_fields().brief(true);
        let dataset = Dataset::open(self.connection, path, options).await?;
        let manifest = dataset.manifest();
        let unseen: Vec<_> =
            manifest.piles().iter().copied().filter(|p| !self.piles.contains_key(p)).collect();
        let damaged = self.inspect(&self.connection.namenodes.locate(&unseen).await?).await;
        self.found.damaged_replicas.extend(damaged.into_iter().map(|(_, replica)| replica));
        for file in 0..manifest.len() {
            // An empty file is all in the namenode.
            let pieces = manifest.pieces(file).flat_map(|piece| piece.entries());
            let pieces = pieces.filter(|piece| piece.len > 0);
            let list = match pieces.map(|piece| self.sound_copies(piece)).min() {
                Some(0) => &mut self.found.lost,
                Some(copies) if copies < replication.into() => &mut self.found.at_risk,
                _ => continue,
            };
            list.push(format!("{path}/{}", manifest.path(file)));
        }
        Ok(())
    }
}

/// Has every replica of a dataset read, or for `/` of all datasets.
pub(crate) async fn verify(
    connection: &Connection,
    dataset: &str,
    progress: Progress,
) -> Result<Verification> {
    // Every replica would refuse a user, and so look lost.
    if connection.role == Role::User {
        let what = "verify replicas; it takes an admin".into();
        return Err(Refusal::Denied { user: connection.user.to_string(), what }.into());
    }
    let only = (dataset != "/").then(|| dataset_name(dataset)).transpose()?;
    let mut datasets = BTreeSet::from([dataset.to_owned()]);
    if only.is_none() {
        let entries = Listing::start(connection, "/", false).await?.collect().await?;
        datasets = entries.into_iter().map(|e| e.path).collect();
    }
    let (piles, inspected, found) = Default::default();
    let mut verifier = Verifier { connection, progress, piles, inspected, found };
    for dataset in datasets {
        let info = DatasetInfo::fetch(connection, &dataset).await?;
        if info.source.is_some() {
            continue;
        }
        verifier.piles.clear();
        verifier.verify(&info.path, info.replication).await?;
        for snapshot in &info.snapshots {
            verifier.verify(&format!("{}@{}", info.path, snapshot.name), info.replication).await?;
        }
    }
    verifier.verify_other_blocks(only).await?;
    verifier.found.damaged_replicas.sort();
    Ok(verifier.found)
}
