//! The options of every command that packs files into piles.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use clap::{Args, ValueEnum};
use phdfs_client::{Fields, Filter, Groups, Layout, PutOptions, WriteOptions};

/// A layout, as `--pile-by` names it.
#[derive(Clone, Copy, ValueEnum)]
pub enum PileBy {
    /// Keep each directory together: best for reading by directory
    Dir,
    /// Make each pile a miniature of the dataset: best for `--shuffle piles`
    Mixed,
}

impl PileBy {
    pub fn layout(self, seed: u64) -> Layout {
        match self {
            Self::Dir => Layout::Dir,
            Self::Mixed => Layout::Mixed { seed },
        }
    }
}

/// The options that choose a layout.
#[derive(Args)]
pub struct Arrangement {
    /// Which files share a pile [default: dir]
    #[arg(long, value_name = "LAYOUT", ignore_case = true)]
    pile_by: Option<PileBy>,
    /// Keep your own groups together: a table with the columns `path` and `group`
    #[arg(long, value_name = "FILE.csv", conflicts_with = "pile_by")]
    groups: Option<PathBuf>,
    /// Decides which samples meet in `--pile-by mixed`
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl Arrangement {
    /// The layout that was asked for, if one was.
    pub fn layout(&self, target: &str) -> Result<Option<Layout>> {
        Ok(match &self.groups {
            Some(file) => Some(Layout::Groups(Arc::new(Groups::load(file, target)?))),
            None => self.pile_by.map(|by| by.layout(self.seed)),
        })
    }
}

/// The options that turn compression on and off.
#[derive(Args)]
pub struct Compression {
    /// Compress each file with zstd. The dataset remembers this, so later writes compress too
    #[arg(long)]
    compress: bool,
    /// Store files as they are, now and in later writes
    #[arg(long, conflicts_with = "compress")]
    no_compress: bool,
}

impl Compression {
    pub fn is_chosen(&self) -> bool {
        self.compress || self.no_compress
    }

    pub fn apply(&self, options: WriteOptions) -> WriteOptions {
        if self.is_chosen() { options.compress(self.compress) } else { options }
    }
}

#[derive(Args)]
pub struct Packing {
    /// The replicas of each block, for a new dataset [default: the cluster's]
    #[arg(long, value_name = "N")]
    replication: Option<u8>,
    /// Replace files that are stored with other contents
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    compression: Compression,
    #[command(flatten)]
    arrangement: Arrangement,
    /// Declare one of a sample's files, such as 'image=images/{}.jpg'; give it once for each
    ///
    /// `{}` stands for the sample's key and may span `/`. `|` separates alternatives, `*` makes
    /// the field a list, and NAME?=PATTERN makes it optional. The dataset remembers its fields.
    #[arg(long = "field", value_name = "NAME=PATTERN")]
    fields: Vec<String>,
    /// Store only the files that match, such as '*.jpg'; patterns are as in .gitignore
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// Leave out the files and directories that match, even if they are included
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
}

impl Packing {
    pub fn options(&self, target: &str) -> Result<PutOptions> {
        let write = self.compression.apply(WriteOptions::default().overwrite(self.overwrite));
        let write = self.replication.into_iter().fold(write, WriteOptions::replication);
        let (options, layout) =
            (PutOptions::default().write(write), self.arrangement.layout(target)?);
        let options = layout.into_iter().fold(options, PutOptions::layout);
        let options = options.filter(Filter::new(&self.include, &self.exclude)?);
        Ok(fields(&self.fields)?.into_iter().fold(options, PutOptions::fields))
    }
}

/// What the options `--field` declare, if there are any.
pub fn fields(texts: &[String]) -> Result<Option<Fields>> {
    Ok((!texts.is_empty()).then(|| Fields::parse(texts)).transpose()?)
}
