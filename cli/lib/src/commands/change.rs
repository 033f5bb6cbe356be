//! `mkdir`, `mv`, `rm` and `fields`. They print nothing when they have made a change.

use anyhow::{Result, ensure};
use clap::Args;
use futures::{StreamExt, stream};
use phdfs_client::ErrorKind;
use phdfs_common::path::{StorePath, is_within, names_dir, split_name};
use serde_json::json;

use crate::{context::Context, wildcards};

/// Make directories, or at the top datasets
#[derive(Args)]
pub struct Mkdir {
    /// The new directories
    #[arg(required = true)]
    paths: Vec<String>,
    /// Make missing parents too, and accept a directory that exists
    #[arg(short, long)]
    parents: bool,
}

impl Mkdir {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?.as_command(&format!("mkdir {}", self.paths.join(" ")));
        for path in &self.paths {
            cx.out.attempt(match self.parents {
                true => client.create_dir_all(path).await,
                false => client.create_dir(path).await,
            })?;
        }
        Ok(())
    }
}

/// Move or rename within a dataset, or rename a dataset, in one step whatever the size
#[derive(Args)]
pub struct Mv {
    /// Files or directories
    #[arg(required = true)]
    sources: Vec<String>,
    /// The new path, or an existing directory to move them into
    target: String,
}

impl Mv {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let (client, target) = (cx.client().await?, &self.target);
        let client = client.as_command(&format!("mv {} {target}", self.sources.join(" ")));
        let is_into = match client.stat(target).await {
            Err(error) if error.kind() == ErrorKind::NotFound => false,
            found => found?.is_dir,
        };
        ensure!(is_into || self.sources.len() == 1, "{target} is not a directory");
        for source in &self.sources {
            let Some(source) = cx.out.attempt(client.stat(source).await)? else { continue };
            ensure!(is_into || source.is_dir || !names_dir(target), "{target} is not a directory");
            let name = split_name(&source.path).1;
            let to = if is_into { &format!("{target}/{name}") } else { target };
            cx.out.attempt(client.rename(&source.path, to).await)?;
        }
        Ok(())
    }
}

/// Delete files, directories or datasets
///
/// `undelete` brings them back, usually for 24 hours. Until then they take space.
#[derive(Args)]
pub struct Rm {
    /// What to delete, which may have quoted wildcards
    #[arg(required = true)]
    paths: Vec<String>,
    /// Delete directories and datasets with everything in them
    #[arg(short, long, short_alias = 'R')]
    recursive: bool,
    /// Accept a path that does not exist
    #[arg(short, long)]
    force: bool,
    /// Free the space at once, with no way back; this also frees a dataset that was deleted before
    #[arg(long)]
    purge: bool,
}

/// Each waits for the namenodes' disks, which can take several at a time.
const DELETES_AT_ONCE: usize = 32;

impl Rm {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let summary =
            format!("rm{} {}", if self.purge { " --purge" } else { "" }, self.paths.join(" "));
        let client = &cx.client().await?.as_command(&summary);
        let delete = async |path: String| match (self.purge, self.recursive) {
            (true, recursive) => client.purge(&path, recursive).await,
            (false, true) => client.remove_all(&path).await,
            (false, false) => client.remove(&path).await,
        };
        for typed in self.paths.chunks(1) {
            let paths = wildcards::paths(client, typed).await?;
            // One match may lie inside another.
            let may_be_gone = self.force || paths != typed;
            let mut deletes = stream::iter(paths).map(&delete).buffered(DELETES_AT_ONCE);
            while let Some(deleted) = deletes.next().await {
                match deleted {
                    Err(error) if error.kind() == ErrorKind::NotFound && may_be_gone => {}
                    Err(error) if error.kind() == ErrorKind::NotFound && self.purge => {
                        cx.out.fail(format_args!(
                            "{error}; `compact --purge` frees files that were deleted \
                             before, and a deleted dataset is purged by its whole name"
                        ));
                    }
                    Err(error) if error.kind() == ErrorKind::IsDirectory => {
                        cx.out.fail(format_args!(
                            "{error}; `rm -r` deletes it with all that is in it"
                        ));
                    }
                    deleted => drop(cx.out.attempt(deleted)?),
                }
            }
        }
        Ok(())
    }
}

/// List the fields that a dataset remembers, or forget them
#[derive(Args)]
pub struct Fields {
    /// /dataset, or a directory for those that were declared at or below it
    path: String,
    /// Forget them, so that each file is a sample; `put --field` declares others
    #[arg(long)]
    clear: bool,
}

impl Fields {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let (client, path) = (cx.client().await?, self.path.parse::<StorePath>()?);
        if self.clear {
            return Ok(client.clear_fields(&self.path).await?);
        }
        let fields = client.dataset_info(&path.tree.to_string()).await?.fields;
        let fields = fields.iter().flat_map(|fields| fields.iter());
        for field in fields.filter(|field| is_within(field.dir(), path.inner.as_str())) {
            let dir = path.tree.path_of(field.dir());
            cx.out.row(|| json!({ "path": dir, "name": field.name() }), field)?;
        }
        Ok(())
    }
}
