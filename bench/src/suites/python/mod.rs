//! What is measured from Python. The scripts in `bench/python` do the timing.

mod accelerators;
mod loaders;
mod rows;

mod staged;
mod training;
mod turns;

use std::{net::Ipv4Addr, path::Path, process::Command};

pub use accelerators::run as accelerators;
use anyhow::{Context, Result};
pub use loaders::run as loaders;
pub use rows::run as rows;
use serde::de::DeserializeOwned;
pub use staged::run as staged;
pub use training::run as training;

use crate::{
    Options,
    contestants::{hdfs::Hdfs, phdfs::Phdfs},
    process,
    workload::Workload,
};

const DATASET: &str = "/ds";

/// Runs the script at `path`, from `bench/python`.
fn script(options: &Options, path: &str) -> Command {
    let mut command = Command::new(&options.python);
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("python").join(path));
    command.env("LITDATA_DISABLE_VERSION_CHECK", "1");
    command
}

/// The same, set up for a cluster as its command line is.
pub fn script_on(options: &Options, phdfs: &Phdfs, path: &str) -> Command {
    let mut command = script(options, path);
    command.envs(phdfs.command().get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

/// What a script says in its last line.
fn outcome<T: DeserializeOwned>(script: &mut Command) -> Result<T> {
    let said = String::from_utf8(process::run(script)?.stdout)?;
    let last = said.lines().last().unwrap_or_default();
    serde_json::from_str(last).with_context(|| format!("{script:?} said {said:?}"))
}

/// Starts an HDFS that holds `tree`, one file for each, and reads until its JVM is warm. Also gives
/// the tree's URL.
fn hdfs_with(options: &Options, tree: &Path, host: Ipv4Addr) -> Result<(Hdfs, String)> {
    let server = Hdfs::start(&options.work_dir, host)?;
    let url = format!("hdfs://{}{DATASET}", server.address());
    server.put(tree, DATASET)?;
    // Hadoop's own client warms the server far sooner than Python can.
    let (client, others) =
        (server.client()?, Workload::prepare(&options.work_dir, 4, 250, 4 << 10)?);
    client.store("/warm-up", &others)?;
    client.warm_up("/warm-up", &others)?;
    process::run(script(options, "hdfs.py").arg(tree).arg(&url))?;
    Ok((server, url))
}

/// Brings the files below `dir` into the page cache.
fn warm(dir: &Path) -> Result<()> {
    let read_all = ["-type", "f", "-exec", "cat", "{}", "+"];
    process::time(Command::new("find").arg(dir).args(read_all)).map(drop)
}
