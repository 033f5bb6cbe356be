//! Changing a dataset of a million files: `sync`, `diff`, `cp` and `phdfs.Writer`.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::{alternate, python};
use crate::{
    Options,
    contestants::phdfs::Phdfs,
    process,
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
    workload::Workload,
};

const FILE_BYTES: usize = 4 << 10;
/// One file in this many is changed.
const CHANGE_EVERY: usize = 100;

/// The seconds that a command takes, and the row that it prints.
fn timed(phdfs: &Phdfs, args: &[&str]) -> Result<(f64, Value)> {
    let start = std::time::Instant::now();
    let said = process::run(phdfs.command().args(args).arg("--json"))?.stdout;
    Ok((start.elapsed().as_secs_f64(), serde_json::from_slice(&said)?))
}

fn seconds(runs: &[f64]) -> Series {
    Series::of(runs, |seconds| *seconds)
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().context("the work directory's name is not UTF-8")
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let workload = Workload::prepare(&options.work_dir, 1000, 1000, FILE_BYTES)?;
    let mut phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
    // Each turn writes 4 GB, which must not pile up.
    phdfs.reconfigure("datanode-1", "trash_retention = '1s'")?;
    writing(options, report, &phdfs, &workload)?;
    syncing(options, report, &phdfs, &workload)
}

fn writing(
    options: &Options,
    report: &mut Report,
    phdfs: &Phdfs,
    workload: &Workload,
) -> Result<()> {
    report.section(format!("Storing {} files of 4 KiB", workload.files()));
    let tree = workload.tree().canonicalize()?;
    timed(phdfs, &["put", text(&tree)?, "/ds"])?;
    let piles = timed(phdfs, &["status"])?.1["piles"].clone();
    let check_and_free = |seconds: f64| {
        let stored = timed(phdfs, &["du", "-s", "/turn"])?.1;
        ensure!(
            stored["files"] == workload.files() && stored["size"] == workload.bytes(),
            "{stored}"
        );
        process::run(phdfs.command().args(["rm", "-r", "--purge", "/turn"]))?;
        // The namenode's sweeping must not slow the next turn.
        while timed(phdfs, &["status"])?.1["piles"] != piles {
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        Ok(seconds)
    };
    let put = |_| {
        workload
            .warm()
            .and_then(|_| check_and_free(timed(phdfs, &["put", text(&tree)?, "/turn"])?.0))
    };
    let copy = |_| {
        phdfs
            .warm("/ds", workload)
            .and_then(|()| check_and_free(timed(phdfs, &["cp", "-r", "/ds", "/turn"])?.0))
    };
    let write = |_| {
        let mut script = python::script_on(options, phdfs, "writer.py");
        check_and_free(process::time(
            script.arg("/turn").args([workload.files(), FILE_BYTES].map(|n| n.to_string())),
        )?)
    };
    let [put, copy, write] = alternate(options, [&put, &copy, &write])?.map(|runs| seconds(&runs));
    for (name, runs) in [("put, s", &put), ("cp, s", &copy), ("phdfs.Writer, s", &write)] {
        report.figure(name, runs);
    }
    report.target("cp's rate over put's", &put.over(&copy), AtLeast(1.0));
    report.target("phdfs.Writer's rate over put's", &put.over(&write), AtLeast(0.5));
    Ok(())
}

fn syncing(
    options: &Options,
    report: &mut Report,
    phdfs: &Phdfs,
    workload: &Workload,
) -> Result<()> {
    report.section(format!("Syncing {} files", workload.files()));
    // Hard links make a second copy quickly, and a file that is changed gets a new inode.
    let (scratch, tree) = (TempDir::new_in(&options.work_dir)?, workload.tree().canonicalize()?);
    let copy = scratch.path().canonicalize()?.join("copy");
    process::run(Command::new("cp").arg("-al").arg(&tree).arg(&copy))?;
    let sync = || timed(phdfs, &["sync", "--delete", text(&copy)?, "/ds"]);
    sync()?;
    let idle = |_| {
        let (seconds, said) = sync()?;
        ensure!(said["already_there"] == workload.files(), "{said}");
        Ok(seconds)
    };
    let rsync = |_| process::time(Command::new("rsync").arg("-a").arg(tree.join(".")).arg(&copy));
    let [idle, rsync] = alternate(options, [&idle, &rsync])?.map(|runs| seconds(&runs));
    report.figure("sync with nothing to do, s", &idle);
    report.figure("rsync -a, s", &rsync);
    report.target("sync over rsync", &idle.over(&rsync), AtMost(1.0));

    let changed = workload.files() / CHANGE_EVERY;
    let change = |run: u64| {
        let before = format!("/ds@{}", timed(phdfs, &["log", "/ds", "-n1"])?.1["version"]);
        for file in (run as usize..workload.files()).step_by(CHANGE_EVERY) {
            let path = copy.join(workload.path(file));
            fs::remove_file(&path).and_then(|()| fs::write(&path, [run as u8; FILE_BYTES]))?;
        }
        let used = || {
            timed(phdfs, &["access", "show", "/ds"])?.1["used_bytes"]
                .as_f64()
                .context("no used_bytes")
        };
        let (had, (syncing, _)) = (used()?, sync()?);
        let sent = (used()? - had) / (changed * FILE_BYTES) as f64;
        let lines = |args: &[&str]| {
            let start = std::time::Instant::now();
            let said = process::run(phdfs.command().args(args))?.stdout;
            anyhow::Ok((
                start.elapsed().as_secs_f64(),
                said.iter().filter(|&&byte| byte == b'\n').count(),
            ))
        };
        let ((diffing, found), (listing, _)) =
            (lines(&["diff", &before, "/ds"])?, lines(&["ls", "-R", "/ds"])?);
        ensure!(found == changed, "diff found {found} of {changed} changes");
        Ok([syncing, sent, diffing, listing])
    };
    let [runs] = alternate(options, [&change])?;
    let [syncing, sent, diffing, listing] = [0, 1, 2, 3].map(|at| Series::of(&runs, |run| run[at]));
    report.figure("sync with 1% changed, s", &syncing);
    report.target("file bytes sent over those changed", &sent, AtMost(1.1));
    report.figure("diff, s", &diffing);
    report.figure("ls -R, s", &listing);
    report.target("diff over ls -R", &diffing.over(&listing), AtMost(0.2));
    Ok(())
}
