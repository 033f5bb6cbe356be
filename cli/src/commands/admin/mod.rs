//! `admin`.

mod backup;
mod nodes;
mod users;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::context::Context;

/// Look after the cluster: its users, nodes and backups
#[derive(Args)]
pub struct Admin {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    #[command(flatten)]
    Users(users::Action),
    #[command(flatten)]
    Nodes(nodes::Action),
    #[command(flatten)]
    Backup(backup::Action),
}

impl Admin {
    pub async fn run(self, cx: &Context) -> Result<()> {
        match self.action {
            Action::Users(action) => action.run(cx).await,
            Action::Nodes(action) => action.run(cx).await,
            Action::Backup(action) => action.run(cx).await,
        }
    }
}
