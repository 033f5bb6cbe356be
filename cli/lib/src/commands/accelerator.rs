//! `accelerator create`, `list`, `show`, `resize` and `delete`.

use std::fmt::Display;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{ArgGroup, Args, Subcommand};
use phdfs_client::acceleration;
use serde_json::{Value, json};

use super::slot;
use crate::{
    context::Context,
    output::{Output, count},
};

/// Set aside cache capacity on chosen datanodes, for slots
#[derive(Subcommand)]
pub enum Accelerator {
    /// Create an accelerator
    Create {
        /// Its name
        name: String,
        /// The most that its slots may add up to, on all its datanodes together, such as 2TiB
        #[arg(long, value_name = "SIZE")]
        capacity: ByteSize,
        /// Names or addresses, as `phdfs status` shows them [default: all that are live]
        #[arg(long, value_name = "NODE,...", value_delimiter = ',')]
        datanodes: Vec<String>,
    },
    /// List accelerators
    List,
    /// Show an accelerator's datanodes and slots
    Show(Named),
    /// Change an accelerator's capacity, its datanodes, or both
    #[command(group = ArgGroup::new("change").required(true).multiple(true))]
    Resize {
        /// Its name
        name: String,
        /// No less than its slots add up to
        #[arg(long, value_name = "SIZE", group = "change")]
        capacity: Option<ByteSize>,
        /// All that it is to have, by name or address
        #[arg(long, value_name = "NODE,...", value_delimiter = ',', group = "change")]
        datanodes: Vec<String>,
    },
    /// Delete an accelerator that has no slots
    Delete(Named),
}

#[derive(Args)]
pub struct Named {
    /// Its name
    name: String,
}

fn trimmed(names: &[String]) -> Vec<&str> {
    names.iter().map(|name| name.trim()).collect()
}

impl Accelerator {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        match self {
            Self::Create { name, capacity, datanodes } => {
                client.create_accelerator(&name, capacity.as_u64(), &trimmed(&datanodes)).await?;
                row(&cx.out, &client.accelerator(&name).await?)
            }
            Self::List => client.accelerators().await?.iter().try_for_each(|one| row(&cx.out, one)),
            Self::Show(Named { name }) => show(&cx.out, &client.accelerator(&name).await?),
            Self::Resize { name, capacity, datanodes } => {
                let capacity = capacity.map(|capacity| capacity.as_u64());
                client.resize_accelerator(&name, capacity, &trimmed(&datanodes)).await?;
                row(&cx.out, &client.accelerator(&name).await?)
            }
            Self::Delete(Named { name }) => Ok(client.delete_accelerator(&name).await?),
        }
    }
}

fn as_json(accelerator: &acceleration::Accelerator) -> Value {
    json!({
        "name": accelerator.name,
        "capacity_bytes": accelerator.capacity_bytes,
        "allotted_bytes": accelerator.allotted_bytes,
        "datanodes": accelerator.datanodes,
        "dead_datanodes": accelerator.dead_datanodes,
        "slots": accelerator.slots.iter().map(slot::as_json).collect::<Vec<_>>(),
    })
}

fn allotment(accelerator: &acceleration::Accelerator) -> String {
    let (allotted, all) =
        (ByteSize(accelerator.allotted_bytes), ByteSize(accelerator.capacity_bytes));
    format!("{all}, {allotted} of it in {}", count(accelerator.slots.len() as u64, "slot"))
}

fn row(out: &Output, accelerator: &acceleration::Accelerator) -> Result<()> {
    let datanodes = count(accelerator.datanodes.len() as u64, "datanode");
    let text = format!("{:<16} {}, on {datanodes}", accelerator.name, allotment(accelerator));
    out.row(|| as_json(accelerator), text)
}

fn show(out: &Output, accelerator: &acceleration::Accelerator) -> Result<()> {
    out.json(|| as_json(accelerator))?;
    let line = |label: &str, value: &dyn Display| out.text(format_args!("{label:<13}{value}"));
    line("accelerator", &accelerator.name)?;
    line("capacity", &allotment(accelerator))?;
    for name in &accelerator.datanodes {
        let state = if accelerator.dead_datanodes.contains(name) { " (dead)" } else { "" };
        line("datanode", &format_args!("{name}{state}"))?;
    }
    accelerator.slots.iter().try_for_each(|one| line("slot", &slot::summary(one)))
}
