//! `slot create`, `list`, `show`, `reload`, `stop` and `delete`.

use std::{fmt::Display, path::PathBuf};

use anyhow::{Context as _, Result};
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use indicatif::HumanCount;
use phdfs_client::{
    Client,
    acceleration::{self, SlotOptions, SlotState},
};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{
    context::Context,
    output::{Output, count, note},
    progress::{Bar, Counts},
};

/// Cache a dataset on an accelerator
#[derive(Subcommand)]
pub enum Slot {
    /// Give a dataset a slot, which loads in the background
    ///
    /// For files in S3, HDFS or a shared filesystem, use `dataset create --source`.
    Create {
        /// The slot's name
        name: String,
        /// /dataset
        dataset: String,
        /// The accelerator that holds it
        #[arg(long, value_name = "NAME")]
        accelerator: String,
        #[command(flatten)]
        slot_args: SlotArgs,
    },
    /// List slots
    List,
    /// Show a slot's state, the files and bytes that it has loaded, and its hit rate
    Show(Named),
    /// Pick up new, changed and removed files of its source, and start it if it is stopped
    ///
    /// Readers that have the dataset open keep their version.
    Reload {
        /// The slot's name
        name: String,
        /// Wait until it has loaded, not only until its source is listed
        #[arg(long)]
        wait: bool,
    },
    /// Drop its copies until it is reloaded. The dataset can still be read
    Stop(Named),
    /// Drop its copies and free its capacity. The dataset can still be read
    Delete(Named),
}

#[derive(Args)]
pub struct Named {
    /// The slot's name
    name: String,
}

/// The options of every command that makes a slot.
#[derive(Args)]
pub struct SlotArgs {
    /// The most that the slot holds, such as 200GiB [default: all that the accelerator has left]
    #[arg(long, value_name = "SIZE", requires = "accelerator")]
    capacity: Option<ByteSize>,
    /// Where `phdfs mount --slot` mounts it
    #[arg(long, value_name = "DIR", requires = "accelerator")]
    mount: Option<PathBuf>,
    /// Wait until the slot has loaded
    #[arg(long, requires = "accelerator")]
    pub wait: bool,
}

impl SlotArgs {
    pub fn options(&self, accelerator: String, name: &str) -> Result<SlotOptions> {
        let mount = self.mount.as_ref().map(std::path::absolute).transpose();
        let mount = mount.context("cannot use the mount target")?;
        let capacity = self.capacity.iter().map(ByteSize::as_u64);
        let options = SlotOptions::new(accelerator).name(name);
        let options = capacity.fold(options, SlotOptions::capacity_bytes);
        Ok(mount.into_iter().fold(options, SlotOptions::mount))
    }
}

impl Slot {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        match self {
            Self::Create { name, dataset, accelerator, slot_args } => {
                client.create_slot(&dataset, slot_args.options(accelerator, &name)?).await?;
                follow(cx, &client, &name, slot_args.wait).await
            }
            Self::List => client.slots().await?.iter().try_for_each(|slot| row(&cx.out, slot)),
            Self::Show(Named { name }) => show(&cx.out, &client.slot(&name).await?),
            Self::Reload { name, wait } => {
                client.reload_slot(&name).await?;
                follow(cx, &client, &name, wait).await
            }
            Self::Stop(Named { name }) => Ok(client.stop_slot(&name).await?),
            Self::Delete(Named { name }) => Ok(client.delete_slot(&name).await?),
        }
    }
}

/// Waits until a slot's source is listed, or until it has loaded, and prints its row.
pub async fn follow(cx: &Context, client: &Client, name: &str, until_loaded: bool) -> Result<()> {
    let (counts, latest) = watch::channel(Counts::default());
    let bar = Bar::polling("Loading", move || *latest.borrow());
    let slot = client.wait_for_slot(name, |slot| {
        let (files, bytes) = ((slot.loaded_files, slot.files), (slot.loaded_bytes, slot.bytes));
        counts.send_replace(Counts { files, bytes });
        // The files of a new listing are counted a moment after it is published.
        let is_counted =
            slot.source.is_none() || slot.state != SlotState::Loading || slot.files > 0;
        slot.is_listed && is_counted && !until_loaded
    });
    let slot = slot.await.inspect_err(|_| {
        note(format_args!(
            "phdfs: the slot keeps trying; `phdfs slot show {name}` tells how it goes"
        ));
    })?;
    drop(bar);
    if slot.left_out > 0 {
        let left_out = count(slot.left_out, "object");
        note(format_args!("phdfs: warning: the listing left out {left_out}, such as:"));
        slot.left_out_examples.iter().for_each(|why| note(format_args!("  {why}")));
    }
    warn_if_nothing_fits(&slot);
    row(&cx.out, &slot)
}

fn warn_if_nothing_fits(slot: &acceleration::Slot) {
    if slot.state == SlotState::Full && slot.loaded_bytes == 0 {
        note("phdfs: warning: nothing fits in the slot, which holds whole piles of up to 4 MiB");
    }
}

pub fn as_json(slot: &acceleration::Slot) -> Value {
    json!({
        "name": slot.name,
        "accelerator": slot.accelerator,
        "dataset": slot.dataset,
        "source": slot.source,
        "mount": slot.mount,
        "capacity_bytes": slot.capacity_bytes,
        "state": slot.state.to_string(),
        "problem": slot.problem,
        "files": slot.files,
        "bytes": slot.bytes,
        "loaded_files": slot.loaded_files,
        "loaded_bytes": slot.loaded_bytes,
        "hit_bytes": slot.hit_bytes,
        "missed_bytes": slot.missed_bytes,
        "hit_rate": slot.hit_rate(),
        "left_out": slot.left_out,
        "left_out_examples": slot.left_out_examples,
    })
}

pub fn summary(slot: &acceleration::Slot) -> String {
    let acceleration::Slot { name, state, accelerator, dataset, .. } = slot;
    let (loaded, capacity) =
        (ByteSize(slot.loaded_bytes).to_string(), ByteSize(slot.capacity_bytes));
    format!("{name:<16} {state:<11} {loaded:>10} of {capacity} on {accelerator}  {dataset}")
}

fn row(out: &Output, slot: &acceleration::Slot) -> Result<()> {
    out.row(|| as_json(slot), summary(slot))
}

fn show(out: &Output, slot: &acceleration::Slot) -> Result<()> {
    warn_if_nothing_fits(slot);
    out.json(|| as_json(slot))?;
    let line = |label: &str, value: &dyn Display| out.text(format_args!("{label:<10}{value}"));
    line("slot", &slot.name)?;
    line("dataset", &slot.dataset)?;
    slot.source.iter().try_for_each(|url| line("source", url))?;
    slot.mount.iter().try_for_each(|dir| line("mount", &dir.display()))?;
    line("capacity", &format_args!("{} on {}", ByteSize(slot.capacity_bytes), slot.accelerator))?;
    line("state", &slot.state)?;
    slot.problem.iter().try_for_each(|problem| line("problem", problem))?;
    if slot.state != SlotState::Stopped {
        let (loaded, all) = (HumanCount(slot.loaded_files), HumanCount(slot.files));
        line("files", &format_args!("{loaded} of {all} loaded"))?;
        let (loaded, all) = (ByteSize(slot.loaded_bytes), ByteSize(slot.bytes));
        line("bytes", &format_args!("{loaded} of {all} loaded"))?;
        let asked = ByteSize(slot.hit_bytes + slot.missed_bytes);
        let rate = slot.hit_rate().map(|rate| format!("{:.1}% of {asked} read", rate * 100.0));
        line("hit rate", &rate.as_deref().unwrap_or("nothing read yet"))?;
    }
    if slot.left_out > 0 {
        line("left out", &count(slot.left_out, "object"))?;
    }
    slot.left_out_examples.iter().try_for_each(|why| line("", why))
}
