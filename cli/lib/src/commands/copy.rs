//! `cp`.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use phdfs_client::{CopyOptions, Entry, Filter, WriteOptions};
use phdfs_common::path::{StorePath, names_dir};

use crate::{context::Context, progress::with_bar, wildcards};

/// Copy between stored paths, in one step
///
/// Within a dataset no bytes are copied. Between datasets the files keep their fields, and stay
/// packed as they were. Files that are in the way are replaced, which can be undone.
#[derive(Args)]
pub struct Cp {
    /// Files, directories or datasets, which may be in a snapshot and have quoted wildcards
    #[arg(required = true)]
    sources: Vec<String>,
    /// The new path, or an existing directory to copy them into
    dest: String,
    /// Copy directories and datasets with everything in them
    #[arg(short, long, short_aliases = ['R', 'a'])]
    recursive: bool,
    /// Copy only the files that match, such as '*.jpg'; patterns are as in .gitignore
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// Leave out the files and directories that match, even if they are included
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Copy only the samples whose keys are in this file, one on each line
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
    /// The replicas of each block, for a new dataset [default: the cluster's]
    #[arg(long, value_name = "N")]
    replication: Option<u8>,
}

/// The name that a copy of `source` has inside a directory.
fn name_of(source: &str) -> Result<String> {
    let StorePath { tree, inner } = source.parse()?;
    Ok(inner.split().map_or(tree.dataset.as_str(), |(_, name)| name).to_owned())
}

impl Cp {
    fn options(&self) -> Result<CopyOptions> {
        let write =
            self.replication.into_iter().fold(WriteOptions::default(), WriteOptions::replication);
        let options =
            CopyOptions::default().write(write).filter(Filter::new(&self.include, &self.exclude)?);
        let Some(file) = &self.keys else { return Ok(options) };
        let text =
            std::fs::read_to_string(file).with_context(|| format!("cannot read {file:?}"))?;
        let keys = text
            .trim_start_matches('\u{feff}')
            .split(['\n', '\r'])
            .filter(|key| !key.trim().is_empty());
        let keys: Vec<_> = keys.map(String::from).collect();
        ensure!(!keys.is_empty(), "{file:?} has no keys");
        Ok(options.keys(keys))
    }

    pub async fn run(self, cx: &Context) -> Result<()> {
        let (options, dest) = (self.options()?, &self.dest);
        let client =
            cx.client().await?.as_command(&format!("cp {} {dest}", self.sources.join(" ")));
        let there = wildcards::if_found(client.stat(dest).await)?;
        let (mut pairs, mut is_into) = (Vec::new(), there.is_some_and(|there| there.is_dir));
        let mut sources = Vec::new();
        for typed in &self.sources {
            let found = wildcards::expand(&client, typed).await?;
            // The copy itself finds a version that is named by its number.
            let unknown = found.is_empty().then(|| (typed.clone(), self.recursive));
            sources.extend(
                found.into_iter().map(|Entry { path, is_dir, .. }| (path, is_dir)).chain(unknown),
            );
        }
        let is_one_file = matches!(sources[..], [(_, false)]) && !self.recursive;
        is_into |= (names_dir(dest) && !matches!(sources[..], [(_, true)]))
            || (is_one_file && dest.parse::<StorePath>()?.inner.is_root());
        ensure!(
            is_into || sources.len() == 1,
            "{dest} is not a directory; end it with / to make it"
        );
        // As with `cp`, `dir/.` stands for what is in the directory.
        let is_contents = matches!(&self.sources[..], [only] if only.ends_with("/."));
        for (source, is_dir) in sources {
            ensure!(self.recursive || !is_dir, "{source} is a directory; `cp -r` copies it");
            let to = if is_into && !is_contents {
                format!("{dest}/{}", name_of(&source)?)
            } else {
                dest.clone()
            };
            pairs.push((source, to));
        }
        let (report, took) =
            with_bar("Copying", |progress| client.copy(pairs, options.progress(progress))).await?;
        cx.out.report("Copied", &report, took)
    }
}
