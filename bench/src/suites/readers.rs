//! Many readers at once, each a process with a client of its own.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::alternate;
use crate::{
    Options,
    contestants::phdfs::{Phdfs, Task},
    network::{Link, Network},
    process,
    report::{Bound::AtLeast, Report, Series},
    workload::Workload,
};

const DATASET: &str = "/files";
const READERS: [u32; 3] = [1, 8, 64];
/// Files arrive a window of 16 MiB at a time, so the more readers share the machine, the longer
/// each needs to reach its pace, and to be judged on several windows.
const SECONDS_PER_READER: f64 = 0.15;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let workload = &Workload::large(&options.work_dir)?;
    let network = &Network::enter(1)?;
    let phdfs = &Phdfs::start_at(&options.phdfs, &options.work_dir, &[network.address(0)], 0)?;
    phdfs.measure(DATASET, workload, Task::Put)?;
    let compete = |readers: u32| {
        phdfs.warm(DATASET, workload)?;
        let seconds =
            |least| Duration::from_secs_f64(least + SECONDS_PER_READER * f64::from(readers));
        let start = SystemTime::now() + Duration::from_millis(500 + 50 * u64::from(readers));
        let from = start + seconds(1.0);
        process::on_threads(0..readers, |seed| {
            let task = Task::Compete { seed: seed.into(), start, from, until: from + seconds(3.0) };
            Ok(phdfs.measure(DATASET, workload, task)?.megabytes_per_second())
        })
    };
    report.section(format!("Concurrent readers, {}, global order", workload.name));
    let [one, eight, many] =
        READERS.map(|readers| move |_| network.over(Link::Mtu1500, || compete(readers)));
    let rates = alternate(options, [&one, &eight, &many])?;
    let totals = rates.each_ref().map(|runs| Series::of(runs, |rates| rates.iter().sum()));
    let names = READERS.map(|readers| format!("phdfs, {readers} at once"));
    report.bars("readers", "MB/s in all", names.iter().zip(totals.clone()));
    for ((name, runs), total) in names.iter().zip(&rates).zip(&totals).skip(1) {
        report.target(&format!("{name}, over one"), &total.over(&totals[0]), AtLeast(0.9));
        let slowest = Series::of(runs, |rates| {
            rates.iter().copied().fold(f64::MAX, f64::min) * rates.len() as f64
        });
        report.target(&format!("{name}, slowest over mean"), &slowest.over(total), AtLeast(0.5));
    }
    Ok(())
}
