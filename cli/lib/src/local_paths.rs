//! Makes every argument that is a path on this machine understand `~`, and refuse a URL.

use std::{any::TypeId, path::PathBuf};

use clap::{
    Command,
    builder::{PathBufValueParser, TypedValueParser},
};
use phdfs_common::local_path;

/// Does that to the arguments of type [`PathBuf`] of `command` and all its subcommands.
pub fn resolve_all(command: Command) -> Command {
    let parser = PathBufValueParser::new().try_map(|typed| local_path::resolve(&typed));
    command.mut_subcommands(resolve_all).mut_args(|arg| {
        let is_path = arg.get_value_parser().type_id() == TypeId::of::<PathBuf>();
        if is_path { arg.value_parser(parser.clone()) } else { arg }
    })
}
