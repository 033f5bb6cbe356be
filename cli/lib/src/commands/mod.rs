//! The client's commands. Each is a struct of arguments, or an enum of subcommands, with a `run` method.

mod accelerator;
mod access;
mod admin;
mod archive;
mod block;
mod browse;
mod change;
mod completions;
mod copy;
mod dataset;
mod doctor;
mod du;
pub mod epoch;
mod find;
mod gateway;
mod health;
mod history;
mod mount;
mod packing;
mod redundancy;
mod repile;
mod slot;
mod snapshot;
mod stage;
mod sync;
mod transfer;

use anyhow::Result;
use clap::Subcommand;
use futures::future::LocalBoxFuture;
pub use gateway::DEFAULT_S3_DOMAIN;

use crate::context::Context;

macro_rules! commands {
    ($($(#[$attribute:meta])? $name:ident($arguments:ty),)*) => {
        /// In the order of `--help`, which takes each one's description from its type.
        #[derive(Subcommand)]
        pub enum ClientCommand {
            $($(#[$attribute])? $name($arguments),)*
        }

        impl ClientCommand {
            /// Boxed, so that the commands are compiled here, and not in each crate that runs them.
            #[inline(never)]
            pub fn run(self, cx: &Context) -> LocalBoxFuture<'_, Result<()>> {
                match self {
                    $(Self::$name(command) => Box::pin(command.run(cx)),)*
                }
            }
        }
    };
}

commands! {
    Put(transfer::Put),
    Get(transfer::Get),
    Sync(sync::Sync),
    Import(archive::Import),
    Export(archive::Export),
    Ls(browse::Ls),
    Find(find::Find),
    Cat(browse::Cat),
    Stat(browse::Stat),
    Du(du::Du),
    Mkdir(change::Mkdir),
    Cp(copy::Cp),
    Mv(change::Mv),
    Rm(change::Rm),
    Log(history::Log),
    Diff(sync::Diff),
    Restore(history::Restore),
    Undelete(history::Undelete),
    Setundo(history::Setundo),
    Accept(history::Accept),
    Fields(change::Fields),
    Setrep(redundancy::Setrep),
    Encode(redundancy::Encode),
    #[command(subcommand)]
    Access(access::Access),
    #[command(subcommand)]
    Snapshot(snapshot::Snapshot),
    Epoch(epoch::Epoch),
    #[command(subcommand)]
    Dataset(dataset::Dataset),
    Repile(repile::Repile),
    Compact(repile::Compact),
    Stage(stage::Stage),
    Pack(stage::Pack),
    Mount(mount::Mount),
    Gateway(gateway::Gateway),
    #[command(subcommand)]
    Accelerator(accelerator::Accelerator),
    #[command(subcommand)]
    Slot(slot::Slot),
    Fsck(health::Fsck),
    Status(health::Status),
    Doctor(doctor::Doctor),
    #[command(subcommand)]
    Admin(admin::Admin),
    #[command(subcommand)]
    Block(block::Block),
    Completions(completions::Completions),
    #[command(hide = true)]
    Complete(completions::Complete),
}
