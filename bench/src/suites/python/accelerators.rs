//! How many emulated accelerators phdfs and HDFS keep busy.

use std::cell::Cell;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::{DATASET, hdfs_with, outcome, script_on};
use crate::{
    Options,
    contestants::phdfs::{Phdfs, Task},
    network::{Link, Network},
    report::{Bound::AtLeast, Report, Series},
    suites::alternate,
    workload::Workload,
};

/// MLPerf Storage's ResNet-50.
const RESNET_SAMPLE_BYTES: usize = 114_660;

#[derive(Deserialize)]
struct Found {
    accelerators: usize,
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    // A small set, since HDFS is slow to ingest. Neither client keeps what it has read.
    let files = Workload::prepare(&options.work_dir, 20, 96, RESNET_SAMPLE_BYTES)?;
    let network = Network::enter(1)?;
    let phdfs = Phdfs::start_at(&options.phdfs, &options.work_dir, &[network.address(0)], 0)?;
    phdfs.measure(DATASET, files.warm()?, Task::Put)?;
    phdfs.warm(DATASET, &files)?;
    let (_hdfs, hdfs_url) = hdfs_with(options, &files.tree(), network.address(0))?;

    // A search begins where the last one ended, which only saves time.
    let search = |source: &str, last: &Cell<usize>, threads: u8, run: u64| {
        let mut command = script_on(options, &phdfs, "accelerators.py");
        command.arg(files.dir()).arg(source);
        command.args([format!("--first={}", last.get()), format!("--seed={run}")]);
        command.arg(format!("--threads={threads}"));
        let Found { accelerators } = network.over(Link::Mtu1500, || outcome(&mut command))?;
        ensure!(accelerators > 0, "{source} did not keep one accelerator busy");
        last.set(accelerators);
        anyhow::Ok(accelerators as f64)
    };
    let (ours, theirs) = (Cell::new(10), Cell::new(3));
    report
        .section("Emulated accelerators that each take 400 samples of 114,660 bytes every 0.224 s");
    let counts = alternate(
        options,
        [&|run| search(DATASET, &ours, 1, run), &|run| {
            Ok(search(&hdfs_url, &theirs, 2, run)?.max(search(&hdfs_url, &theirs, 8, run)?))
        }],
    )?;
    let [ours, theirs] = counts.map(Series::from_iter);
    let ratio = ours.over(&theirs);
    report.bars("accelerators", "kept 90% busy", [("phdfs", ours), ("HDFS", theirs)]);
    report.target("phdfs over HDFS", &ratio, AtLeast(3.0));
    Ok(())
}
