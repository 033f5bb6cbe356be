//! `snapshot create`, `list` and `delete`.

use anyhow::Result;
use clap::{Args, Subcommand};
use phdfs_client::Client;
use serde_json::json;

use crate::{context::Context, output};

/// Keep versions of a dataset by name, to be read as /dataset@name
#[derive(Subcommand)]
pub enum Snapshot {
    /// Keep a dataset as it is now. Nothing is copied
    Create(Named),
    /// List snapshots
    List {
        /// /dataset, or / for all
        #[arg(default_value = "/")]
        dataset: String,
    },
    /// Delete a snapshot. Readers that have it open are not disturbed
    Delete(Named),
}

#[derive(Args)]
pub struct Named {
    /// /dataset
    dataset: String,
    /// The snapshot's name
    name: String,
}

impl Snapshot {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        match self {
            Self::Create(Named { dataset, name }) => {
                let version = client.create_snapshot(&dataset, &name).await?;
                let path = format!("{}@{name}", client.stat(&dataset).await?.path);
                cx.out.row(|| json!({ "path": path, "name": name, "version": version }), &path)
            }
            Self::List { dataset } if dataset == "/" => {
                for dataset in client.list("/").await?.collect().await? {
                    list(cx, &client, &dataset.path).await?;
                }
                Ok(())
            }
            Self::List { dataset } => list(cx, &client, &dataset).await,
            Self::Delete(Named { dataset, name }) => {
                Ok(client.delete_snapshot(&dataset, &name).await?)
            }
        }
    }
}

async fn list(cx: &Context, client: &Client, dataset: &str) -> Result<()> {
    let dataset = client.dataset_info(dataset).await?;
    for phdfs_client::Snapshot { name, version, created, .. } in dataset.snapshots {
        let (path, created) = (format!("{}@{name}", dataset.path), output::time(created));
        let created = created.to_string();
        cx.out.row(
            || json!({ "path": path, "name": name, "version": version, "created": created }),
            format_args!("{created}  version {version:<8} {path}"),
        )?;
    }
    Ok(())
}
