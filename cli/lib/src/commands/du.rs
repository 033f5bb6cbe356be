//! `du`.

use anyhow::Result;
use clap::Args;
use phdfs_client::{Client, DatasetInfo, DeletedDataset, Entry, Redundancy};
use phdfs_common::path::StorePath;
use serde_json::json;

use super::{
    browse::{Sizes, kind},
    redundancy::tolerance,
};
use crate::{
    context::Context,
    output::{self, count},
};

/// Show the size of each thing in a directory, and the space that its replicas and parity take
///
/// For a whole dataset, a last line shows what only undo, snapshots and pins keep from being freed.
/// `du /` also shows the deleted datasets that can be brought back.
#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct Du {
    /// Directories or files; / shows the datasets
    #[arg(default_value = "/")]
    paths: Vec<String>,
    /// Show one total for each path
    #[arg(short, long)]
    summarize: bool,
    #[command(flatten)]
    sizes: Sizes,
}

/// An entry, with all that lies below it.
struct Total {
    entry: Entry,
    files: u64,
    bytes: u64,
    stored_bytes: u64,
}

/// A dataset, and how much disk each of its bytes takes.
#[derive(derive_more::Deref)]
struct Dataset {
    #[deref]
    info: DatasetInfo,
    /// A view of an outside source has none.
    redundancy: Option<Redundancy>,
}

impl Dataset {
    fn on_disk(&self, bytes: u64) -> u64 {
        self.redundancy.as_ref().map_or(0, |own| own.on_disk(bytes))
    }

    fn replicas(&self) -> u8 {
        self.redundancy.as_ref().map_or(0, |own| own.replication)
    }
}

impl Total {
    fn new(entry: Entry) -> Self {
        Self {
            files: u64::from(!entry.is_dir),
            bytes: entry.size,
            stored_bytes: entry.stored_size,
            entry,
        }
    }

    fn add(&mut self, below: &Entry) {
        self.files += u64::from(!below.is_dir);
        self.bytes += below.size;
        self.stored_bytes += below.stored_size;
    }
}

impl Du {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        let all = client.redundancy("/").await?;
        for path in &self.paths {
            let Some(top) = cx.out.attempt(client.stat(path).await)? else { continue };
            if top.path != "/" {
                self.measure(cx, &client, top, self.summarize, &all).await?;
                continue;
            }
            for dataset in client.list("/").await?.collect().await? {
                self.measure(cx, &client, dataset, true, &all).await?;
            }
            for deleted in client.deleted_datasets().await? {
                self.print_deleted(cx, deleted)?;
            }
        }
        Ok(())
    }

    async fn measure(
        &self,
        cx: &Context,
        client: &Client,
        top: Entry,
        is_sum: bool,
        all: &[Redundancy],
    ) -> Result<()> {
        let dataset = format!("/{}", top.path.parse::<StorePath>()?.tree.dataset);
        let info = client.dataset_info(&dataset).await?;
        let dataset =
            Dataset { redundancy: all.iter().find(|one| one.path == info.path).cloned(), info };
        let mut total = (is_sum || !top.is_dir).then(|| Total::new(top.clone()));
        if top.is_dir {
            // One pass is enough, since a walk gives all that is in a directory right after it.
            let mut entries = client.walk(&top.path).await?;
            while let Some(entry) = entries.next().await.transpose()? {
                if !is_sum && !entry.path[top.path.len() + 1..].contains('/') {
                    let finished = total.replace(Total::new(entry));
                    finished.map_or(Ok(()), |total| self.print(cx, &total, &dataset))?;
                } else if let Some(total) = &mut total {
                    total.add(&entry);
                }
            }
        }
        total.map_or(Ok(()), |total| self.print(cx, &total, &dataset))?;
        if top.path != dataset.path {
            return Ok(());
        }
        if let Some(own @ Redundancy { code: Some(code), .. }) = &dataset.redundancy {
            let (columns, tolerance) = (self.columns(own.data_bytes, &dataset), tolerance(own));
            cx.out.text(format_args!(
                "{columns} {} (all blocks, encoded {code}; can lose {tolerance})",
                own.path
            ))?;
        }
        if dataset.held_bytes + staged_bytes(&dataset) == 0 {
            return Ok(());
        }
        if let bytes @ 1.. = staged_bytes(&dataset) {
            let columns = self.columns(bytes, &dataset);
            cx.out
                .text(format_args!("{columns} {} (sent by unfinished commands)", dataset.path))?;
        }
        if !is_sum {
            cx.out.json(|| as_json(&Total::new(top), &dataset))?;
        }
        let snapshots = count(dataset.snapshots.len() as u64, "snapshot");
        let undo = if dataset.kept_from < dataset.version { "undo, " } else { "" };
        let holders = format!("held back by {undo}{snapshots} and {}", count(dataset.pins, "pin"));
        let columns = self.columns(dataset.held_bytes, &dataset);
        cx.out.text(format_args!("{columns} {} ({holders})", dataset.path))
    }

    fn print_deleted(&self, cx: &Context, deleted: DeletedDataset) -> Result<()> {
        let DeletedDataset { path, kept_until, used_bytes, disk_bytes, replication, .. } = deleted;
        let until = output::time(kept_until).to_string();
        let row = || {
            json!({
                "path": path, "type": "deleted", "size": 0, "stored_size": 0, "files": 0,
                "replication": replication, "held_bytes": used_bytes, "kept_until": until,
            })
        };
        let (one, all) = (self.sizes.show(used_bytes), self.sizes.show(disk_bytes));
        cx.out.row(
            row,
            format_args!("{one:<13} {all:<13} {path} (deleted; undo holds it until {until})"),
        )
    }

    fn print(&self, cx: &Context, total: &Total, dataset: &Dataset) -> Result<()> {
        let Total { entry: Entry { path, .. }, bytes, stored_bytes, .. } = total;
        let (mut line, stored) = (self.columns_of(*bytes, *stored_bytes, dataset), *stored_bytes);
        line += &format!(" {path}");
        if stored < *bytes {
            line += &format!(" (compressed to {})", self.sizes.show(stored));
        }
        cx.out.row(|| as_json(total, dataset), line)
    }

    fn columns(&self, bytes: u64, dataset: &Dataset) -> String {
        self.columns_of(bytes, bytes, dataset)
    }

    fn columns_of(&self, bytes: u64, stored_bytes: u64, dataset: &Dataset) -> String {
        let on_disk = self.sizes.show(dataset.on_disk(stored_bytes));
        format!("{:<13} {on_disk:<13}", self.sizes.show(bytes))
    }
}

pub fn staged_bytes(dataset: &DatasetInfo) -> u64 {
    dataset.unfinished.iter().map(|one| one.staged_bytes).sum()
}

fn as_json(
    Total { entry, files, bytes, stored_bytes }: &Total,
    dataset: &Dataset,
) -> serde_json::Value {
    let mut row = json!({
        "path": entry.path,
        "type": kind(entry),
        "size": bytes,
        "stored_size": stored_bytes,
        "files": files,
        "replication": dataset.replicas(),
        "disk_size": dataset.on_disk(*stored_bytes),
    });
    if entry.path == dataset.path {
        row["held_bytes"] = dataset.held_bytes.into();
        row["snapshots"] = dataset.snapshots.len().into();
        row["compress"] = dataset.compresses.into();
        row["code"] = json!(dataset.redundancy.as_ref().and_then(|own| own.code.as_ref()));
        row["failures_tolerated"] =
            json!(dataset.redundancy.as_ref().and_then(|own| own.failures_tolerated));
        row["pins"] = dataset.pins.into();
        row["staged_bytes"] = staged_bytes(dataset).into();
        row["undo_seconds"] = dataset.undo.as_secs().into();
    }
    row
}
