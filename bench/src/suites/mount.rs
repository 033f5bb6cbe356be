//! tar over a fresh mount, beside SeaweedFS's mount.

use std::{
    fs,
    io::{BufReader, Read},
    net::Ipv4Addr,
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tempfile::TempDir;

use super::alternate;
use crate::{
    Options,
    contestants::{
        phdfs::{Phdfs, Task},
        seaweedfs::Seaweedfs,
    },
    process::{self, Server},
    report::{Bound::AtLeast, Report, Series},
    workload::Workload,
};

const DATASET: &str = "/mounted";

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let work_dir = &options.work_dir;
    let workload = Workload::prepare(work_dir, 80, 263, 4 << 10)?;
    report.section(format!("tar of {} files of 4 KiB over a fresh mount", workload.files()));
    let (phdfs, seaweedfs) = (
        Phdfs::start(&options.phdfs, work_dir)?,
        Seaweedfs::start(&options.weed, work_dir, Ipv4Addr::LOCALHOST)?,
    );
    phdfs.measure(DATASET, &workload, Task::Put)?;
    phdfs.warm(DATASET, &workload)?;
    seaweedfs.ingest(DATASET, &workload)?;

    let ours = |_| {
        phdfs.forget_manifests()?;
        tar_over_mount(work_dir, &workload, |dir, _| {
            let mut command = phdfs.command();
            command.args(["mount", DATASET]).arg(dir);
            command
        })
    };
    let theirs =
        |_| tar_over_mount(work_dir, &workload, |dir, cache| seaweedfs.mount(DATASET, dir, cache));
    let local = |_| Ok(Seconds { mount: 0.0, tar: tar(&workload.warm()?.tree(), &workload)? });
    let [ours, theirs, local] = alternate(options, [&ours, &theirs, &local])?;

    let rate = |runs| Series::of(runs, |run: &Seconds| workload.files() as f64 / run.tar);
    report.figure("local files, cached, files/s", &rate(&local));
    report.figure("SeaweedFS, files/s", &rate(&theirs));
    report.figure("phdfs, files/s", &rate(&ours));
    report.figure("SeaweedFS, s to mount", &Series::of(&theirs, |run| run.mount));
    report.figure("phdfs, s to mount", &Series::of(&ours, |run| run.mount));
    // phdfs lists the dataset as it mounts, and SeaweedFS as tar goes, so that time is ours to pay.
    let whole = Series::of(&ours, |run| run.mount + run.tar);
    let ratio = Series::of(&theirs, |run| run.tar).over(&whole);
    report.target("phdfs with mounting, over SeaweedFS without", &ratio, AtLeast(3.0));
    Ok(())
}

struct Seconds {
    mount: f64,
    tar: f64,
}

/// `mount` makes the command, given where to mount and an empty directory for its caches.
fn tar_over_mount(
    work_dir: &Path,
    workload: &Workload,
    mount: impl Fn(&Path, &Path) -> Command,
) -> Result<Seconds> {
    let scratch = TempDir::new_in(work_dir)?;
    let (dir, cache) = (scratch.path().join("mnt"), scratch.path().join("cache"));
    [&dir, &cache].into_iter().try_for_each(fs::create_dir)?;
    let start = Instant::now();
    let mut server = Server::start(&mut mount(&dir, &cache), scratch.path(), Signal::KILL)?;
    server.wait_for(|| Ok(fs::metadata(dir.join(workload.path(0)))?))?;
    let mount = start.elapsed().as_secs_f64();
    let tar = tar(&dir, workload);
    process::run(Command::new("fusermount3").arg("-uz").arg(&dir))?;
    Ok(Seconds { mount, tar: tar? })
}

/// The seconds that GNU tar takes to put `dir` through a pipe, where every file is checked.
fn tar(dir: &Path, workload: &Workload) -> Result<f64> {
    let (checker, start) = (workload.checker()?, Instant::now());
    let mut command = Command::new("tar");
    let mut child =
        command.arg("-cC").arg(dir).args(["-f-", "."]).stdout(Stdio::piped()).spawn()?;
    let mut archive = tar::Archive::new(BufReader::new(child.stdout.take().context("no pipe")?));
    let mut contents = Vec::new();
    for member in archive.entries()? {
        let mut member = member?;
        if member.header().entry_type().is_file() {
            contents.clear();
            member.read_to_end(&mut contents)?;
            checker.check(Workload::number(&member.path()?.to_string_lossy())?, &contents)?;
        }
    }
    archive.into_inner().read_to_end(&mut contents)?;
    ensure!(child.wait()?.success(), "tar failed in {}", dir.display());
    let seconds = start.elapsed().as_secs_f64();
    checker.expect_each(1)?;
    Ok(seconds)
}
