//! How a dataset lies in its piles.

use std::collections::HashSet;

use futures::future::BoxFuture;
use phdfs_common::{
    ids::PileId,
    limits::MAX_PILE_DATA_BYTES,
    path::StorePath,
    stored::LayoutRecord,
    wire::namenode::{BlockContents, Inspect},
};

use super::{ClassMix, Dataset, OpenOptions};
use crate::{Epoch, Error, Fields, Result, Shuffle, connection::Connection};

/// The bounds of the size classes are this, and four times the one before.
const FIRST_SIZE_BOUND: u64 = 256;

/// One version of a dataset, and how it is laid out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// `/dataset` or `/dataset@snapshot`.
    pub path: String,
    /// The version that was looked at.
    pub version: u64,
    /// The number of files.
    pub files: u64,
    /// The sum of their sizes.
    pub bytes: u64,
    /// What they take on one replica, with their dictionaries. It is less if some are compressed.
    pub stored_bytes: u64,
    /// The number of complete samples.
    pub samples: u64,
    /// The samples that lack a required field, or have two files for one that is no list.
    pub incomplete_samples: u64,
    /// The fields that make up a sample, if there are any.
    pub fields: Option<Fields>,
    /// The layout last asked for: `dir`, `mixed`, `groups` or `learned`.
    pub layout: Option<&'static str>,
    /// The piles that hold the files.
    pub piles: u64,
    /// The blocks that hold those piles.
    pub blocks: u64,
    /// The bytes in those blocks, on one replica, that belong to none of the files.
    pub dead_bytes: u64,
    /// The files by size, from the smallest class that has any to the largest.
    pub sizes: Vec<SizeClass>,
    /// What `piles` order gives with its default window.
    pub class_mix: ClassMix,
}

/// The files within a range of sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SizeClass {
    /// Each is smaller than this, and too large for the class before.
    pub below: u64,
    /// Their number.
    pub files: u64,
    /// The sum of their sizes.
    pub bytes: u64,
}

impl Survey {
    /// The mean share of a pile's 4 MiB that holds the files, from 0 to 1.
    pub fn fill(&self) -> f64 {
        self.stored_bytes as f64 / (self.piles.max(1) * u64::from(MAX_PILE_DATA_BYTES)) as f64
    }
}

impl Dataset {
    fn survey(&self, blocks: &[BlockContents]) -> Result<Survey> {
        let mut sizes: Vec<SizeClass> = Vec::new();
        for size in (0..self.file_count()).map(|file| self.manifest().size(file)) {
            let class = (size / FIRST_SIZE_BOUND).checked_ilog(4).map_or(0, |log| log as usize + 1);
            while sizes.len() <= class {
                let below = FIRST_SIZE_BOUND << (2 * sizes.len());
                sizes.push(SizeClass { below, files: 0, bytes: 0 });
            }
            sizes[class].files += 1;
            sizes[class].bytes += size;
        }
        let sizes: Vec<_> = sizes.into_iter().skip_while(|class| class.files == 0).collect();
        let bytes = sizes.iter().map(|class| class.bytes).sum();
        let files = (0..self.file_count()).map(|file| self.manifest().stored_size(file));
        let dictionaries = self.manifest().dictionaries().into_iter().map(|own| own.len.into());
        let stored_bytes = files.chain(dictionaries).sum();
        let block_bytes: u64 = blocks.iter().map(|block| block.data_bytes).sum();
        let epoch = Epoch::new(0).shuffle(Shuffle::PILES);
        Ok(Survey {
            path: self.path(),
            version: self.version(),
            files: self.file_count() as u64,
            bytes,
            stored_bytes,
            samples: self.len() as u64,
            incomplete_samples: self.dropped_samples() as u64,
            fields: self.fields().cloned(),
            layout: self.catalog.version.schema.layout.map(|layout| match layout {
                LayoutRecord::Dir => "dir",
                LayoutRecord::Mixed => "mixed",
                LayoutRecord::Groups => "groups",
                LayoutRecord::Learned => "learned",
            }),
            piles: self.manifest().piles().len() as u64,
            blocks: blocks.len() as u64,
            dead_bytes: block_bytes.saturating_sub(stored_bytes),
            sizes,
            class_mix: self.class_mix(&epoch, ClassMix::USUAL_BATCH_SIZE)?,
        })
    }
}

/// Describes the layout of a dataset or snapshot.
pub(crate) async fn survey(connection: &Connection, path: &str) -> Result<Survey> {
    let StorePath { tree, inner } = path.parse()?;
    if !inner.is_root() {
        let why = format!("this works on a whole dataset, such as {tree}");
        return Err(Error::invalid(format!("dataset {path:?}"), why));
    }
    let mut options = OpenOptions::default().drop_incomplete(true).brief(true);
    options.drop_ambiguous = true;
    let dataset = Dataset::open(connection, path, options).await?;
    let blocks = blocks_of(connection, &dataset).await?;
    tokio::task::spawn_blocking(move || dataset.survey(&blocks)).await?
}

/// The blocks that hold the files of `dataset`, in the order in which its paths first reach
/// them.
pub(crate) fn blocks_of<'a>(
    connection: &'a Connection,
    dataset: &'a Dataset,
) -> BoxFuture<'a, Result<Vec<BlockContents>>> {
    Box::pin(async move {
        let (mut blocks, mut known) = (Vec::new(), HashSet::<PileId>::new());
        let mut piles = dataset.manifest().piles().iter().copied();
        loop {
            let unknown = piles.by_ref().filter(|pile| !known.contains(pile));
            let piles: Vec<_> = unknown.take(Inspect::MAX_PILES).collect();
            if piles.is_empty() {
                return Ok(blocks);
            }
            for block in connection.namenodes.call(Inspect { piles }).await? {
                known.extend(block.piles.iter().map(|pile| pile.id));
                blocks.push(block);
            }
        }
    })
}
