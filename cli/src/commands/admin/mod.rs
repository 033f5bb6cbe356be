//! `admin`.

mod backup;
mod nodes;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::context::Context;

/// Look after the cluster: its nodes and backups
#[derive(Args)]
pub struct Admin {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    #[command(flatten)]
    Nodes(nodes::Action),
    #[command(flatten)]
    Backup(backup::Action),
}

impl Admin {
    pub async fn run(self, cx: &Context) -> Result<()> {
        match self.action {
            Action::Nodes(action) => action.run(cx).await,
            Action::Backup(action) => action.run(cx).await,
        }
    }
}
