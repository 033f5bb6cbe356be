//! The Fashion-MNIST example, really trained: on phdfs, on HDFS and on local files.

use std::{collections::HashMap, fs, net::Ipv4Addr, path::PathBuf};

use anyhow::{Result, ensure};
use serde::Deserialize;
use tempfile::TempDir;

use super::{DATASET, hdfs_with, outcome, script, script_on, warm};
use crate::{
    Options,
    contestants::phdfs::Phdfs,
    process,
    report::{Bound::AtLeast, Report, Series},
    suites::alternate,
};

/// Few, since HDFS is slow to ingest.
const IMAGES: usize = 3200;
const SOURCES: [&str; 3] = ["phdfs", "HDFS", "local files"];
/// Each model's name in the script, its title, and its target over HDFS.
const MODELS: [(&str, &str, Option<f64>); 2] =
    [("example", "the example", Some(1.4)), ("wide", "a model 16 times as wide", None)];

#[derive(Deserialize)]
struct Trained {
    frames_per_second: f64,
    /// A hash of them.
    weights: String,
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let tree = images(options)?;
    let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
    process::run(phdfs.command().arg("put").arg(&tree).args([DATASET, "--replication=1"]))?;
    let (_hdfs, hdfs_url) = hdfs_with(options, &tree, Ipv4Addr::LOCALHOST)?;

    let train = |source: &str| {
        let mut command = script_on(options, &phdfs, "training.py");
        outcome::<HashMap<String, Trained>>(command.arg(&tree).arg(source))
    };
    let runs = alternate(
        options,
        [&|_| train(&format!("phdfs:/{DATASET}")), &|_| train(&hdfs_url), &|_| {
            warm(&tree)?;
            train(&tree.to_string_lossy())
        }],
    )?;
    for (model, title, target) in MODELS {
        let is_as_first =
            |turn: &HashMap<_, Trained>| turn[model].weights == runs[0][0][model].weights;
        ensure!(runs.iter().flatten().all(is_as_first), "{title} ended with different weights");
        report.section(format!("Training on {IMAGES} images of Fashion-MNIST, {title}"));
        let rates =
            runs.each_ref().map(|runs| Series::of(runs, |run| run[model].frames_per_second));
        report.bars("training", "frames/s", SOURCES.iter().zip(rates.clone()));
        let [ours, hdfs, local] = rates;
        match target {
            Some(least) => report.target("phdfs over HDFS", &ours.over(&hdfs), AtLeast(least)),
            None => report.figure("phdfs over HDFS", &ours.over(&hdfs)),
        }
        report.figure("phdfs over local files", &ours.over(&local));
        report.figure("local files over HDFS", &local.over(&hdfs));
    }
    Ok(())
}

/// Unpacks the first training images, unless an earlier run did.
fn images(options: &Options) -> Result<PathBuf> {
    let tree = options.work_dir.join(format!("fashion-{IMAGES}"));
    if !tree.exists() {
        let scratch = TempDir::new_in(&options.work_dir)?;
        let mut unpack = script(options, "../../python/examples/fashion_mnist_files.py");
        process::run(unpack.arg(scratch.path()).arg(format!("--limit={IMAGES}")))?;
        fs::rename(scratch.path().join("train"), &tree)?;
    }
    Ok(tree)
}
