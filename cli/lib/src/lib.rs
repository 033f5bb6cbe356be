//! The `phdfs` command: it parses arguments, calls the crates, and prints.
//!
//! This crate has the client side, and links no RocksDB. The binary adds the [`Servers`], and the
//! Python package runs it [without them](ClientOnly).

mod commands;
mod context;
pub mod demo;
mod examples;
mod local_paths;
mod logs;
pub mod output;
mod progress;
mod servers;
mod signals;
mod wildcards;

use std::{ffi::OsString, path::PathBuf};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::{commands::ClientCommand, output::Output};
pub use crate::{
    commands::DEFAULT_S3_DOMAIN,
    context::Context,
    servers::{ClientOnly, Servers},
    signals::Interrupts,
};

/// A distributed store for deep-learning datasets.
#[derive(Parser)]
#[command(name = "phdfs", bin_name = "phdfs", version, max_term_width = 100)]
#[command(after_help = "New here? Try `phdfs demo`. In trouble? Try `phdfs doctor`.")]
struct Cli<S: Servers> {
    /// The client's config, if not the one that PHDFS_CONFIG names; for a node, its own config
    #[arg(long, global = true, value_name = "FILE", help_heading = "Global options")]
    config: Option<PathBuf>,
    /// Print results as JSON, one object a line
    #[arg(long, global = true, help_heading = "Global options")]
    json: bool,
    /// How logs and messages are written to stderr
    #[arg(long, global = true, value_name = "FORMAT", help_heading = "Global options")]
    #[arg(env = "PHDFS_LOG_FORMAT", default_value = "text", ignore_case = true)]
    log_format: logs::Format,
    #[command(subcommand)]
    command: Command<S>,
}

#[derive(Subcommand)]
enum Command<S: Servers> {
    #[command(flatten)]
    Server(S),
    #[command(flatten)]
    Client(Box<ClientCommand>),
}

/// All commands, with their options and help.
pub fn grammar<S: Servers>() -> clap::Command {
    local_paths::resolve_all(examples::add(Cli::<S>::command(), "phdfs"))
}

/// Runs the command line `args`, which starts with the program's name, and gives the exit status.
/// A process can do so once.
pub fn main<S: Servers>(args: impl IntoIterator<Item = OsString>) -> u8 {
    let parsed = Cli::<S>::from_arg_matches(&grammar::<S>().get_matches_from(args));
    let Cli { config, json, log_format, command } = parsed.unwrap_or_else(|error| error.exit());
    let log_level = match &command {
        Command::Server(command) => command.prepare(),
        Command::Client(_) => LevelFilter::WARN,
    };
    logs::start(log_level, log_format);
    let cx = Context {
        config,
        out: Output::new(json),
        grammar: grammar::<S>,
        salvage: S::salvage,
        restore: S::restore,
    };
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = match command {
            Command::Server(command) => runtime.block_on(command.run(&cx)),
            Command::Client(command) => runtime.block_on(command.run(&cx)),
        };
        // A read of a pipe or a slow disk that nobody waits for must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    cx.out.finish(outcome)
}
