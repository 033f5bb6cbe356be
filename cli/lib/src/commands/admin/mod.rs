//! `admin`.

mod backup;
mod nodes;
mod users;

use anyhow::Result;
use clap::Subcommand;

use crate::context::Context;

/// Look after the cluster: its users, nodes and backups
#[derive(Subcommand)]
pub enum Admin {
    #[command(flatten)]
    Users(users::Action),
    #[command(flatten)]
    Nodes(nodes::Action),
    #[command(flatten)]
    Backup(backup::Action),
}

impl Admin {
    pub async fn run(self, cx: &Context) -> Result<()> {
        match self {
            Self::Users(action) => action.run(cx).await,
            Self::Nodes(action) => action.run(cx).await,
            Self::Backup(action) => action.run(cx).await,
        }
    }
}
