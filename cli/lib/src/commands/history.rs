//! `log`, `restore`, `undelete`, `setundo` and `accept`.

use std::time::Instant;

use anyhow::{Context as _, Result};
use clap::Args;
use phdfs_client::{LogEntry, Unfinished};
use serde_json::json;

use crate::{
    context::Context,
    output::{self, note},
};

/// List the commands that have changed a dataset, the newest first
///
/// Each line has the version that the command made. `restore` brings back any that is still kept.
#[derive(Args)]
pub struct Log {
    /// /dataset
    dataset: String,
    /// List at most so many
    #[arg(short = 'n', long, value_name = "N")]
    max_count: Option<usize>,
}

impl Log {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        let entries = client.log(&self.dataset, self.max_count.unwrap_or(usize::MAX)).await?;
        let info = client.dataset_info(&self.dataset).await?;
        for Unfinished { user, summary, last_active, .. } in info.unfinished {
            let time = output::time(last_active);
            note(format_args!(
                "phdfs: running or interrupted, last active {time}: {user}: {summary}"
            ));
        }
        for LogEntry { version, previous, time, user, summary, is_kept, is_whole, .. } in entries {
            let time = output::time(time).to_string();
            let snapshots = info.snapshots.iter().filter(|snapshot| snapshot.version == version);
            let names: Vec<_> = snapshots.map(|snapshot| &snapshot.name).collect();
            let mut remarks: String = names.iter().map(|name| format!(" (@{name})")).collect();
            remarks += match (is_kept, is_whole) {
                (false, _) => " (no longer kept)",
                (true, false) => " (files were purged since)",
                (true, true) => "",
            };
            let row = || {
                json!({
                    "version": version, "previous": previous, "time": time, "user": user,
                    "summary": summary, "kept": is_kept, "whole": is_whole, "snapshots": names,
                })
            };
            // Text from other users, which must not pose as further lines.
            let shown = summary.replace(['\n', '\r'], " ");
            cx.out.row(row, format_args!("{version:<8} {time}  {user:<12} {shown}{remarks}"))?;
        }
        Ok(())
    }
}

/// Make a dataset, or a path in it, what it was in a snapshot or an earlier version
///
/// That is a new version, so it can be undone too. No bytes are copied.
#[derive(Args)]
pub struct Restore {
    /// /dataset@snapshot or a path in it; with --version, /dataset or a path in it
    path: String,
    /// A version that `log` shows
    #[arg(long, value_name = "N")]
    version: Option<u64>,
}

impl Restore {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let start = Instant::now();
        let report = cx.client().await?.restore(&self.path, self.version).await?;
        cx.out.report("Restored", &report, start.elapsed())
    }
}

/// Bring back a deleted dataset, or what was last deleted at or below a path
///
/// It replaces nothing: `restore` brings back a file that was overwritten. Running it again brings
/// back what the command before that deleted. `du /` lists the deleted datasets.
#[derive(Args)]
pub struct Undelete {
    /// /dataset, or paths in one
    #[arg(required = true)]
    paths: Vec<String>,
}

impl Undelete {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?.as_command(&format!("undelete {}", self.paths.join(" ")));
        for path in &self.paths {
            let start = Instant::now();
            if let Some(report) = cx.out.attempt(client.undelete(path).await)? {
                cx.out.report("Brought back", &report, start.elapsed())?;
            }
        }
        Ok(())
    }
}

/// Set how long what is deleted or overwritten in a dataset can be brought back
#[derive(Args)]
pub struct Setundo {
    /// Such as 7days, 0 for not at all, or `default` for the cluster's, which is usually 24h
    time: String,
    /// Whole datasets
    #[arg(required = true)]
    datasets: Vec<String>,
}

impl Setundo {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let undo = (!self.time.eq_ignore_ascii_case("default"))
            .then(|| humantime::parse_duration(&self.time));
        let undo = undo
            .transpose()
            .with_context(|| format!("{:?} is not a time such as 7days", self.time))?;
        let client = cx.client().await?;
        for dataset in &self.datasets {
            cx.out.attempt(client.set_undo(dataset, undo).await)?;
        }
        Ok(())
    }
}

/// Take what an interrupted put or import has stored as complete, so that jobs can open it
#[derive(Args)]
pub struct Accept {
    /// /dataset
    dataset: String,
}

impl Accept {
    pub async fn run(self, cx: &Context) -> Result<()> {
        Ok(cx.client().await?.accept(&self.dataset).await?)
    }
}
