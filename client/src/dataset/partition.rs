//! A staged copy that holds one node's share.
//!
//! It has the whole manifest, so each node forms the whole job's samples, with whatever fields and
//! filters, and knows without asking how many every other node has.

use std::sync::Arc;

use super::{Catalog, Dataset, Origin};
use crate::{
    Error, Result,
    local_copy::{Owners, Partition, shares},
};

pub(super) struct NodeSamples {
    /// The samples of all nodes.
    whole: Arc<Catalog>,
    /// Each node's ranks and samples, unless this node has since taken a subset of its own.
    nodes: Option<Vec<(usize, usize)>>,
}

impl NodeSamples {
    pub fn uncounted(&self) -> Arc<Self> {
        Arc::new(Self { whole: self.whole.clone(), nodes: None })
    }
}

impl Dataset {
    fn owners(&self) -> Option<&Owners> {
        match &self.origin {
            Origin::Staged { owners, .. } => owners.as_deref(),
            Origin::Cluster { .. } => None,
        }
    }

    /// The node whose samples these are, if they are a staged partition's.
    pub fn partition(&self) -> Option<&Partition> {
        self.share.as_ref().and(self.owners()).map(|owners| &owners.partition)
    }

    /// Whether a file can be read. A partition also lists the files of the other nodes.
    pub fn holds(&self, file: usize) -> bool {
        self.owners().is_none_or(|owners| owners.holds(file))
    }

    /// The same samples as a dataset that is no partition, which any ranks may share.
    pub fn alone(&self) -> Self {
        Self { share: None, ..self.clone() }
    }

    /// For a partition, the samples of all nodes together, of which it can read only its own. Any
    /// other dataset gives itself.
    #[doc(hidden)]
    pub fn of_all_nodes(&self) -> Self {
        let catalog = self.share.as_ref().map_or(&self.catalog, |share| &share.whole).clone();
        Self { catalog, ..self.alone() }
    }

    /// The reverse of [`Dataset::of_all_nodes`], also for a subset that all nodes took alike.
    #[doc(hidden)]
    pub fn of_own_node(&self) -> Result<Self> {
        let Some(owners) = self.owners().filter(|_| self.share.is_none()) else {
            return Ok(self.clone());
        };
        let ranks = shares(owners.partition.rank_nodes(), 0).into_values();
        let mut nodes: Vec<_> = ranks.map(|(ranks, _)| (ranks.len(), 0)).collect();
        let mut own = Vec::new();
        for sample in 0..self.len() {
            let node = owners.of_sample(self.sample_files(sample).map(|(_, file)| file));
            let node = node.ok_or_else(|| {
                let key = self.key(sample);
                let why = format!("{key:?} has files on several nodes; stage with these fields");
                Error::invalid("fields for a partition", why)
            })?;
            nodes[node].1 += 1;
            own.extend((node == owners.own()).then_some(sample));
        }
        let share = NodeSamples { whole: self.catalog.clone(), nodes: Some(nodes) };
        Ok(Self { share: Some(share.into()), ..self.subset(own) })
    }

    /// Each node's ranks and samples, if this is a partition and they are known.
    pub(crate) fn node_sizes(&self) -> Option<&[(usize, usize)]> {
        self.share.as_ref()?.nodes.as_deref()
    }
}
