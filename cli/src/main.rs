//! The `phdfs` command: it parses arguments, calls the crates, and prints.

mod cluster;
mod commands;
mod context;
mod output;
mod progress;
mod signals;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;

use crate::{commands::Command, context::Context, output::Output};

/// A distributed store for deep-learning datasets.
#[derive(Parser)]
#[command(version, max_term_width = 100, after_help = "New here? Try `phdfs demo`.")]
struct Cli {
    /// The client's config, if not the one that PHDFS_CONFIG names; for a node, its own config
    #[arg(long, global = true, value_name = "FILE", help_heading = "Global options")]
    config: Option<PathBuf>,
    /// Print results as JSON, one object a line
    #[arg(long, global = true, help_heading = "Global options")]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    let Cli { config, json, command } = Cli::parse();
    output::start_logging(command.log_level());
    let cx = Context { config, out: Output::new(json) };
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(command.run(&cx));
        // A read of a pipe or a slow disk that nobody waits for must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    cx.out.finish(outcome)
}
