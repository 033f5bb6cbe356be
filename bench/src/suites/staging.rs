//! Staging beside tar, the node cache, and an epoch from a staged copy.

use std::{fs::File, io, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use phdfs_client::{Epoch, blocking::Dataset};
use tempfile::TempDir;

use super::{alternate, python};
use crate::{
    Options,
    contestants::{
        disk,
        phdfs::{Phdfs, Task},
    },
    job::Measured,
    machine::Clock,
    process,
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
    workload::Workload,
};

const DATASET: &str = "/ds";

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let workload = Workload::small(&options.work_dir)?;
    let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
    phdfs.measure(DATASET, workload.warm()?, Task::Put)?;
    staging(options, report, &phdfs, &workload)?;
    node_cache(options, report, &phdfs, &workload)?;
    drop(phdfs);
    python::staged(options, report)
}

fn staging(options: &Options, report: &mut Report, phdfs: &Phdfs, files: &Workload) -> Result<()> {
    report.section(format!("Staging {} files of 4 KiB, through sync", files.files()));
    // What each turn wrote stays until the end, since freeing it would slow the next.
    let scratch = TempDir::new_in(&options.work_dir)?;
    let new_dir = || anyhow::Ok(TempDir::new_in(&scratch)?.keep());
    let archive = scratch.path().join("files.tar");
    process::run(
        Command::new("tar").arg("-cf").arg(&archive).arg("-C").arg(files.tree()).arg("."),
    )?;
    let through_sync = |command: &mut Command| {
        let clock = Clock::start()?;
        process::run(command)?;
        process::settle(scratch.path())?;
        clock.stop(files.files(), files.bytes())
    };

    let stage = |_| {
        let dir = new_dir()?;
        phdfs.warm(DATASET, files)?;
        phdfs.forget_manifests()?;
        let mut command = phdfs.command();
        command.args(["stage", DATASET]).arg(&dir);
        let measured = through_sync(&mut command)?;
        check(&dir, files).map(|()| measured)
    };
    let untar = |_| {
        io::copy(&mut File::open(&archive)?, &mut io::sink())?;
        through_sync(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(new_dir()?))
    };
    let write = |_| disk::write(&new_dir()?);
    let [stage, untar, write] = alternate(options, [&stage, &untar, &write])?;

    let speed = |runs: &[Measured]| Series::of(runs, Measured::megabytes_per_second);
    report.figure("tar x, s", &Series::of(&untar, |run| run.seconds));
    report.figure("phdfs stage, s", &Series::of(&stage, |run| run.seconds));
    report.figure("phdfs stage, MB/s", &speed(&stage));
    report.figure("the disk, MB/s", &speed(&write));
    report.any_target(&[
        ("stage over tar x", &speed(&stage).over(&speed(&untar)), AtLeast(5.0)),
        ("stage over the disk", &speed(&stage).over(&speed(&write)), AtLeast(0.7)),
    ]);
    Ok(())
}

/// Fails unless the copy has every file once, with its bytes.
fn check(dir: &Path, workload: &Workload) -> Result<()> {
    let copy = Dataset::open_staged(&format!("file://{}", dir.display()), Default::default())?;
    let checker = workload.checker()?;
    for sample in copy.epoch(&Epoch::new(0))? {
        let sample = sample?;
        checker.check(Workload::number(sample.key())?, sample.data())?;
    }
    checker.expect_each(1)
}

fn node_cache(
    options: &Options,
    report: &mut Report,
    phdfs: &Phdfs,
    files: &Workload,
) -> Result<()> {
    report.section("Epochs through a node cache of 25% of the dataset, each in a new process");
    let epochs = |run: u64| {
        let (cache, size) = (TempDir::new_in(&options.work_dir)?, files.bytes() / 4);
        let epoch = |number: u64| {
            let mut command = phdfs.command();
            command.env("PHDFS_NODE_CACHE_DIR", cache.path());
            command.env("PHDFS_NODE_CACHE_SIZE", size.to_string());
            command.args(["epoch", DATASET, "--json"]);
            command.args([format!("--seed={run}"), format!("--epoch={number}")]);
            let said: serde_json::Value =
                serde_json::from_slice(&process::run(&mut command)?.stdout)?;
            ensure!(said["bytes"] == files.bytes(), "an epoch read {} bytes", said["bytes"]);
            Ok(said["fetched_bytes"].as_f64().context("no fetched_bytes")? / files.bytes() as f64)
        };
        let shares = [epoch(0)?, epoch(1)?, epoch(2)?];
        let sizes = cache.path().read_dir()?.map(|file| Ok(file?.metadata()?.len()));
        let taken = sizes.sum::<Result<u64>>()?;
        ensure!(taken <= size, "a cache of {size} bytes takes {taken}");
        Ok(shares)
    };
    let [runs] = alternate(options, [&epochs])?;
    report.figure("share fetched, first epoch", &Series::of(&runs, |shares| shares[0]));
    let later = Series::of(&runs, |shares| shares[1].max(shares[2]));
    report.target("share fetched, worse of two later epochs", &later, AtMost(0.8));
    Ok(())
}
