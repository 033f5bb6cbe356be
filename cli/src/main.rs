//! The `phdfs` command: it parses arguments, calls the crates, and prints.

mod cluster;
mod commands;
mod context;
mod examples;
mod local_paths;
mod logs;
mod output;
mod progress;
mod signals;
mod wildcards;

use std::{path::PathBuf, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::{commands::Command, context::Context, output::Output};

/// Nodes make several small allocations for each file, and free them on other threads. With
/// glibc's allocator, that is a quarter of the time that a namenode takes to commit.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
    /// How logs and messages are written to stderr
    #[arg(long, global = true, value_name = "FORMAT", help_heading = "Global options")]
    #[arg(env = "PHDFS_LOG_FORMAT", default_value = "text", ignore_case = true)]
    log_format: logs::Format,
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    // mimalloc keeps out of huge pages by denying them to the whole process. Disk buffers need them.
    let _ = rustix::thread::disable_transparent_huge_pages(false);
    let matches = local_paths::resolve_all(examples::add(Cli::command(), "phdfs")).get_matches();
    let parsed = Cli::from_arg_matches(&matches);
    let Cli { config, json, log_format, command } = parsed.unwrap_or_else(|error| error.exit());
    if matches!(command, Command::Namenode(_)) {
        phdfs_common::buffers::use_one_heap();
    }
    logs::start(command.log_level(), log_format);
    let cx = Context { config, out: Output::new(json) };
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(command.run(&cx));
        // A read of a pipe or a slow disk that nobody waits for must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    cx.out.finish(outcome)
}
