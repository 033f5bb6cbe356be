//! Importing a tar.xz, beside the time that xz takes to decompress it.

use std::{fs, path::Path, process::Command, time::Instant};

use anyhow::{Context, Result, ensure};
use phdfs_client::Client;
use tempfile::TempDir;

use super::alternate;
use crate::{
    Options,
    contestants::phdfs::Phdfs,
    process,
    report::{Bound::AtMost, Report, Series},
};

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let archive = &options.archive;
    report.section(format!("Import of {}", archive.display()));
    let unpacked = TempDir::new_in(&options.work_dir)?;
    process::run(Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(unpacked.path()))?;
    let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;

    let dataset = |run| format!("/run{run}");
    let import = |run| {
        let mut command = phdfs.command();
        command.arg("import").arg(archive).args([&dataset(run), "--replication=1"]);
        let start = Instant::now();
        let output = command.output()?;
        let seconds = start.elapsed().as_secs_f64();
        // Links to directories are refused by name, which fails the command and stores the rest.
        let said = String::from_utf8_lossy(&output.stderr);
        let is_only_links = !said.is_empty() && said.lines().all(|l| l.contains("it is a link"));
        ensure!(output.status.success() || is_only_links, "import failed:\n{said}");
        Ok(seconds)
    };
    let xz = |_| process::time(Command::new("xz").args(["-T1", "-dc"]).arg(archive));
    let [import, xz] = alternate(options, [&import, &xz])?.map(Series::from_iter);
    let compare = |run: u8| {
        phdfs.with_client(async |client| {
            compare(client, &dataset(run.into()), unpacked.path()).await
        })
    };
    let same: Series = (0..options.runs).map(compare).collect::<Result<_>>()?;
    report.figure("regular files, each the same as tar's", &same);
    report.figure("xz -T1, s", &xz);
    report.figure("phdfs import, s", &import);
    report.target("import over xz", &import.over(&xz), AtMost(1.3));
    Ok(())
}

/// Fails unless the dataset has every regular file below `unpacked`, and otherwise only what links
/// there lead to. Gives the number of regular files.
async fn compare(client: Client, dataset: &str, unpacked: &Path) -> Result<f64> {
    let dataset = client.open(dataset).await?;
    let mut files = dataset.read_files(0..dataset.file_count());
    for path in (0..dataset.file_count()).map(|file| dataset.file(file).path) {
        let stored = files.next().await.context("too few files arrived")??;
        let local = fs::read(unpacked.join(path)).with_context(|| format!("tar made no {path}"))?;
        ensure!(stored == local, "{path} is not what tar unpacked");
    }
    let mut find = Command::new("find");
    let listing = process::run(find.arg(unpacked).args(["-type", "f", "-printf", "%P\\0"]))?.stdout;
    let regular: Vec<_> = str::from_utf8(&listing)?.split_terminator('\0').collect();
    regular.iter().try_for_each(|path| dataset.find_file(path).map(drop))?;
    Ok(regular.len() as f64)
}
