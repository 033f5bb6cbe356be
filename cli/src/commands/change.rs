//! `mkdir`, `mv`, `rm` and `setrep`. They print nothing when they succeed.

use anyhow::{Result, ensure};
use clap::Args;
use phdfs_client::ErrorKind;
use phdfs_common::path::{names_dir, split_name};

use crate::{
    context::Context,
    output::{count, note},
    progress::with_bar,
    wildcards,
};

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
        let client = cx.client().await?;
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
#[derive(Args)]
pub struct Rm {
    /// What to delete
    #[arg(required = true)]
    paths: Vec<String>,
    /// Delete directories and datasets with everything in them
    #[arg(short, long, short_alias = 'R')]
    recursive: bool,
    /// Accept a path that does not exist
    #[arg(short, long)]
    force: bool,
}

impl Rm {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        for path in &self.paths {
            let removed = match self.recursive {
                true => client.remove_all(path).await,
                false => client.remove(path).await,
            };
            match removed {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    match &wildcards::matches(&client, path).await?[..] {
                        [] if wildcards::may_match_more(path) => {
                            cx.out
                                .fail(format_args!("{error}, and `rm` does not expand wildcards"));
                        }
                        [] if self.force => {}
                        [] => cx.out.fail(error),
                        matches @ [first, ..] => cx.out.fail(format_args!(
                            "{error}, and `rm` does not expand wildcards; name the {} that it \
                             matches, such as {first}",
                            count(matches.len() as u64, "path")
                        )),
                    }
                }
                Err(error) if error.kind() == ErrorKind::IsDirectory => {
                    cx.out.fail(format_args!("{error}; `rm -r` deletes it with all that is in it"));
                }
                removed => drop(cx.out.attempt(removed)?),
            }
        }
        Ok(())
    }
}

/// Set how many replicas a dataset's blocks have
#[derive(Args)]
pub struct Setrep {
    /// The number of replicas
    #[arg(value_name = "N")]
    replication: u8,
    /// Whole datasets
    #[arg(required = true)]
    datasets: Vec<String>,
    /// Wait until every block has them
    #[arg(short, long)]
    wait: bool,
}

impl Setrep {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        let mut changed = Vec::new();
        for dataset in &self.datasets {
            let set = client.set_replication(dataset, self.replication).await;
            changed.extend(cx.out.attempt(set)?.map(|()| dataset));
        }
        let live = client.status().await?.datanodes.iter().filter(|node| node.is_live).count();
        if live < self.replication.into() && !changed.is_empty() {
            let (wanted, live) = (self.replication, count(live as u64, "live datanode"));
            let shortage = format!("replication is now {wanted}, but the cluster has only {live}");
            ensure!(!self.wait, "{shortage}, so waiting would not end");
            note(format_args!("warning: {shortage}"));
        }
        for dataset in changed.into_iter().filter(|_| self.wait) {
            with_bar("Copying blocks", |progress| client.wait_for_replicas(dataset, progress))
                .await?;
        }
        Ok(())
    }
}
