//! `access`.

use anyhow::Result;
use bytesize::ByteSize;
use clap::{ArgGroup, Subcommand};
use indicatif::HumanCount;
use phdfs_client::{DatasetInfo, Right};
use serde_json::json;

use crate::context::Context;

/// Show or change who may use a dataset, and its quota
#[derive(Subcommand)]
pub enum Access {
    /// Show its owner, readers, writers and quota
    Show { dataset: String },
    /// Let a user read it
    Allow {
        dataset: String,
        /// A user's name, or '*' for all users
        user: String,
        /// Let them write too
        #[arg(long)]
        write: bool,
    },
    /// Take away what `allow` gave
    Disallow { dataset: String, user: String },
    /// Change its owner (admins only)
    Owner {
        dataset: String,
        #[arg(required_unless_present = "none")]
        user: Option<String>,
        /// Leave it to admins
        #[arg(long, conflicts_with = "user")]
        none: bool,
    },
    /// Limit what it holds (admins only)
    #[command(group(ArgGroup::new("limit").required(true).multiple(true)))]
    Quota {
        dataset: String,
        /// The space that one replica may take, or `none`
        #[arg(long, group = "limit", value_parser = |text: &str| limit(text, |size: ByteSize| size.0))]
        bytes: Option<Limit>,
        /// The number of files, or `none`
        #[arg(long, group = "limit", value_parser = |text: &str| limit(text, |files: u64| files))]
        files: Option<Limit>,
    },
}

#[derive(Clone)]
pub struct Limit(Option<u64>);

fn limit<T: std::str::FromStr>(text: &str, amount: fn(T) -> u64) -> Result<Limit, T::Err> {
    let is_limited = !text.eq_ignore_ascii_case("none");
    Ok(Limit(is_limited.then(|| text.parse()).transpose()?.map(amount)))
}

impl Access {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        let dataset = match self {
            Self::Show { dataset } => dataset,
            Self::Allow { dataset, user, write } => {
                let right = if write { Right::Write } else { Right::Read };
                client.set_right(&dataset, &user, Some(right)).await.map(|()| dataset)?
            }
            Self::Disallow { dataset, user } => {
                client.set_right(&dataset, &user, None).await.map(|()| dataset)?
            }
            Self::Owner { dataset, user, .. } => {
                client.set_owner(&dataset, user.as_deref()).await.map(|()| dataset)?
            }
            Self::Quota { dataset, bytes, files } => {
                if let Some(Limit(bytes)) = bytes {
                    client.set_quota_bytes(&dataset, bytes).await?;
                }
                if let Some(Limit(files)) = files {
                    client.set_quota_files(&dataset, files).await?;
                }
                dataset
            }
        };
        print(cx, &client.dataset_info(&dataset).await?)
    }
}

fn print(cx: &Context, info: &DatasetInfo) -> Result<()> {
    let DatasetInfo { path, access, used_bytes, files, .. } = info;
    cx.out.json(|| {
        json!({
            "path": path, "owner": access.owner, "readers": access.readers,
            "writers": access.writers, "used_bytes": used_bytes, "quota_bytes": access.quota_bytes,
            "used_files": files, "quota_files": access.quota_files,
        })
    })?;
    let names = |names: &[String]| if names.is_empty() { "none".into() } else { names.join(", ") };
    let of =
        |quota: Option<String>| quota.map_or(", no quota".into(), |quota| format!(" of {quota}"));
    let quota_bytes = of(access.quota_bytes.map(|bytes| ByteSize(bytes).to_string()));
    let quota_files = of(access.quota_files.map(|files| HumanCount(files).to_string()));
    cx.out.text(format_args!("Owner    {}", names(access.owner.as_slice())))?;
    cx.out.text(format_args!("Readers  {}", names(&access.readers)))?;
    cx.out.text(format_args!("Writers  {}", names(&access.writers)))?;
    cx.out.text(format_args!("Bytes    {}{quota_bytes}", ByteSize(*used_bytes)))?;
    cx.out.text(format_args!("Files    {}{quota_files}", HumanCount(*files)))
}
