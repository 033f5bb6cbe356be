//! The commands that make and run nodes.

mod demo;
mod dev;
mod init;
mod node;

use std::path::Path;

use anyhow::Result;
use clap::Subcommand;
use phdfs_cli::{Context, Servers, output::Excerpt};
use phdfs_namenode::Config;
use tracing::level_filters::LevelFilter;

/// In the order of `--help`, which takes each one's description from its type.
#[derive(Subcommand)]
pub enum ServerCommand {
    Demo(demo::Demo),
    Dev(dev::Dev),
    Init(init::Init),
    Namenode(node::Namenode),
    Datanode(node::Datanode),
}

impl Servers for ServerCommand {
    fn prepare(&self) -> LevelFilter {
        if let Self::Namenode(_) = self {
            phdfs_common::buffers::use_one_heap();
        }
        match self {
            Self::Namenode(_) | Self::Datanode(_) => LevelFilter::INFO,
            _ => LevelFilter::WARN,
        }
    }

    async fn run(self, cx: &Context) -> Result<()> {
        match self {
            Self::Demo(command) => command.run(cx).await,
            Self::Dev(command) => command.run(cx).await,
            Self::Init(command) => command.run(cx).await,
            Self::Namenode(command) => command.run(cx).await,
            Self::Datanode(command) => command.run(cx).await,
        }
    }

    fn salvage(config: &Path, backup: &Path) -> Result<()> {
        Ok(phdfs_namenode::salvage(&Config::load(config).map_err(Excerpt::new)?, backup)?)
    }

    fn restore(config: &Path, backup: &Path) -> Result<()> {
        Ok(phdfs_namenode::restore(&Config::load(config).map_err(Excerpt::new)?, backup)?)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::Command;
    use phdfs_cli::grammar;

    use super::*;

    /// The words that a shell would give to `phdfs`.
    fn words(line: &str) -> Vec<String> {
        let (mut words, mut quote) = (vec![String::new()], None);
        for c in line.chars() {
            match (quote, c) {
                (None, '\'' | '"') => quote = Some(c),
                (Some(open), _) if open == c => quote = None,
                (None, '|' | '<' | '>' | '&' | ';' | '#') => break,
                (None, ' ') => words.push(String::new()),
                _ => words.last_mut().unwrap().push(c),
            }
        }
        words.into_iter().filter(|word| !word.is_empty()).collect()
    }

    /// The commands that have none below them, and the examples of all.
    fn gather(command: &Command, path: &str, leaves: &mut Vec<String>, lines: &mut Vec<String>) {
        for command in command.get_subcommands().filter(|command| !command.is_hide_set()) {
            let path = format!("{path} {}", command.get_name());
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples = help.lines().filter(|line| line.starts_with(' '));
            lines.extend(examples.filter_map(|line| Some(line[line.find("phdfs ")?..].to_owned())));
            gather(command, &path, leaves, lines);
            if !command.has_subcommands() {
                leaves.push(path);
            }
        }
    }

    #[test]
    fn every_example_parses_and_every_command_has_one() {
        let (mut leaves, mut lines) = (Vec::new(), Vec::new());
        gather(&grammar::<ServerCommand>(), "phdfs", &mut leaves, &mut lines);
        let mut shown = BTreeSet::new();
        for line in &lines {
            let parsed = grammar::<ServerCommand>().try_get_matches_from(words(line));
            let matches = parsed.unwrap_or_else(|error| panic!("{line}\n{error}"));
            let steps =
                std::iter::successors(matches.subcommand(), |(_, below)| below.subcommand());
            shown
                .insert(steps.fold("phdfs".to_owned(), |path, (name, _)| format!("{path} {name}")));
        }
        assert!(leaves.len() > 25);
        leaves.retain(|leaf| !shown.contains(leaf));
        assert!(leaves.is_empty(), "no example: {leaves:?}");
    }
}
