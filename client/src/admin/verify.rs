//! Having every replica read now, and naming the files that are at risk or lost.

use std::collections::{BTreeSet, HashMap, HashSet};

use futures::StreamExt;
use phdfs_common::{
    ids::{BlockId, PileId},
    path::Label,
    stored::{FilePiece, Piece},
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
    /// The files that can be read, but have fewer sound copies than their dataset asks for, or a
    /// stripe that is not whole.
    pub at_risk: Vec<String>,
    /// The files of which some part has no sound copy on a datanode that answers, and cannot be rebuilt.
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

/// What was found of a stripe's members.
#[derive(Default)]
struct StripeState {
    needed: usize,
    parity: usize,
    /// Those that some datanode holds, and those of which it holds a sound replica.
    held: HashSet<BlockId>,
    sound: HashSet<BlockId>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Safe,
    AtRisk,
    /// It can be had only if the damage in its stripe lies elsewhere.
    Doubtful,
    Lost,
}

struct Verifier<'a> {
    connection: &'a Connection,
    progress: Progress,
    /// For each pile seen, the damaged entries of each replica that can serve it.
    piles: HashMap<PileId, Vec<Vec<u32>>>,
    /// The stripe of each pile that is in one, by its first parity block.
    stripe_of: HashMap<PileId, BlockId>,
    stripes: HashMap<BlockId, StripeState>,
    inspected: HashSet<BlockId>,
    found: Verification,
}

impl Verifier<'_> {
    /// Has each replica of `blocks` read, and gives those that are damaged.
    async fn inspect(&mut self, blocks: &[BlockLocation]) -> Vec<(BlockId, Replica)> {
        let (mut replicas, mut damaged) = (Vec::<(BlockId, Peer)>::new(), Vec::new());
        let mut stripes = HashMap::new();
        for BlockLocation { block, piles, replicas: holders, stripe, .. } in blocks {
            if let Some((route, &id)) =
                stripe.as_ref().and_then(|route| Some((route, route.parity.first()?)))
            {
                self.stripe_of.extend(piles.iter().map(|&pile| (pile, id)));
                let state = self.stripes.entry(id).or_default();
                (state.needed, state.parity) = (route.needed(), route.parity.len());
                stripes.insert(*block, id);
            }
            if self.inspected.insert(*block) {
                replicas.extend(holders.iter().map(|peer| (*block, peer.clone())));
            }
        }
        self.progress.found(replicas.len() as u64, 0);
        let dialer = &self.connection.dialer;
        let inspections = replicas.into_iter().map(|(block, peer)| async move {
            let answer = dialer.call(Role::Datanode, &peer.address, &Request::Inspect(block)).await;
            (block, peer, answer.ok().and_then(Result::ok))
        });
        let mut answers =
            futures::stream::iter(inspections).buffer_unordered(REPLICAS_AT_ONCE).boxed();
        while let Some((block, peer, answer)) = answers.next().await {
            let is_held = answer.is_some();
            let Inspection { is_sound, piles } = answer.unwrap_or_default();
            if let Some(state) = stripes.get(&block).and_then(|id| self.stripes.get_mut(id)) {
                state.held.extend(is_held.then_some(block));
                state.sound.extend(is_sound.then_some(block));
            }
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

    /// Inspects all blocks of a dataset or of the cluster: parity too, and those that only undo or an
    /// unfinished upload keeps.
    async fn verify_blocks(&mut self, dataset: Option<Label>) -> Result<()> {
        let (namenodes, mut after) = (&self.connection.namenodes, None);
        loop {
            let list = || namenodes.call(ListBlocks { dataset: dataset.clone(), after });
            let page = list().await?;
            let mut damaged = self.inspect(&page.rows).await;
            if !damaged.is_empty() {
                // Nothing pins these replicas, so one may have been deleted or trimmed meanwhile.
                let now = list().await?.rows;
                let is_left = |block, address: &str| {
                    let at = now.iter().find(|at| at.block == block);
                    at.is_some_and(|at| at.replicas.iter().any(|peer| peer.address == address))
                };
                let is_beyond = |block| {
                    now.len() == page.rows.len()
                        && now.last().is_some_and(|last| last.block < block)
                };
                damaged.retain(|(block, replica)| {
                    is_beyond(*block) || is_left(*block, &replica.datanode)
                });
            }
            self.found.damaged_replicas.extend(damaged.into_iter().map(|(_, replica)| replica));
            match page.rows.last() {
                Some(last) if !page.is_last => after = Some(last.block),
                _ => return Ok(()),
            }
        }
    }

    fn verdict(&self, piece: Piece, replication: u8) -> Verdict {
        let replicas = self.piles.get(&piece.pile).into_iter().flatten();
        let copies =
            replicas.filter(|damaged| damaged.binary_search(&piece.entry).is_err()).count();
        match self.stripe_of.get(&piece.pile).and_then(|id| self.stripes.get(id)) {
            None if copies == 0 => Verdict::Lost,
            None if copies < replication.into() => Verdict::AtRisk,
            None => Verdict::Safe,
            Some(&StripeState { needed, parity, ref held, ref sound }) => match copies {
                _ if sound.len() == needed + parity || copies > parity => Verdict::Safe,
                0 if held.len() < needed => Verdict::Lost,
                0 if sound.len() < needed => Verdict::Doubtful,
                _ => Verdict::AtRisk,
            },
        }
    }

    async fn verify(&mut self, path: &str, replication: u8) -> Result<()> {
        let options = OpenOptions::default().without_fields().brief(true);
        let dataset = Dataset::open(self.connection, path, options).await?;
        let manifest = dataset.manifest();
        let damaged =
            self.inspect(&self.connection.namenodes.locate(manifest.piles()).await?).await;
        self.found.damaged_replicas.extend(damaged.into_iter().map(|(_, replica)| replica));
        for file in 0..manifest.len() {
            // An empty file is all in the namenode.
            let pieces = manifest
                .pieces(file)
                .flat_map(|piece| piece.entries())
                .filter(|piece| piece.len > 0);
            let mut worst = Verdict::Safe;
            for piece in pieces {
                worst = worst.max(match self.verdict(piece, replication) {
                    Verdict::Doubtful => {
                        match self
                            .connection
                            .fetcher
                            .read_range([FilePiece::plain(piece)], &..)
                            .await
                        {
                            Ok(_) => Verdict::AtRisk,
                            Err(_) => Verdict::Lost,
                        }
                    }
                    verdict => verdict,
                });
            }
            let list = match worst {
                Verdict::Safe => continue,
                Verdict::AtRisk => &mut self.found.at_risk,
                Verdict::Doubtful | Verdict::Lost => &mut self.found.lost,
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
    let (piles, stripe_of, stripes, inspected, found) = Default::default();
    let mut verifier =
        Verifier { connection, progress, piles, stripe_of, stripes, inspected, found };
    for dataset in datasets {
        let info = DatasetInfo::fetch(connection, &dataset).await?;
        if info.source.is_some() {
            continue;
        }
        (verifier.piles, verifier.stripe_of, verifier.stripes) = Default::default();
        verifier.verify_blocks(Some(dataset_name(&info.path)?)).await?;
        verifier.verify(&info.path, info.replication).await?;
        for snapshot in &info.snapshots {
            verifier.verify(&format!("{}@{}", info.path, snapshot.name), info.replication).await?;
        }
    }
    // Deleted datasets that undo keeps.
    if only.is_none() {
        verifier.verify_blocks(None).await?;
    }
    verifier.found.damaged_replicas.sort();
    Ok(verifier.found)
}
