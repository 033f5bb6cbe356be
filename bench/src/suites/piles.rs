//! What an epoch pays for each pile. At real sizes, a shuffled batch has as many piles as files.

use anyhow::Result;
use phdfs_client::{PutOptions, WriteOptions};

use super::{Cache, alternate};
use crate::{
    Options,
    contestants::phdfs::{Phdfs, Task},
    job::Measured,
    network::{Link, Network},
    report::{Bound::AtLeast, Report, Series},
    workload::Workload,
};

const FILES_PER_SMALL_PILE: usize = 2;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (workload, network) = (&Workload::small(&options.work_dir)?, &Network::enter(1)?);
    let phdfs = &Phdfs::start_at(&options.phdfs, &options.work_dir, &[network.address(0)], 0)?;
    let small = WriteOptions::default().pile_bytes(FILES_PER_SMALL_PILE * workload.file_bytes);
    phdfs.put("/few", workload.warm()?, PutOptions::default())?;
    phdfs.put("/many", workload, PutOptions::default().write(small))?;
    let epoch = |dataset, run| {
        phdfs.warm(dataset, workload)?;
        let turn = || phdfs.measure(dataset, workload, Task::epoch("global", run));
        network.over(Link::Mtu1500, || Cache::Warm.turn(&options.work_dir, &turn))
    };
    report.section(format!("Epoch in global order, {}, in few piles and in many", workload.name));
    let runs = alternate(options, [&|run| epoch("/few", run), &|run| epoch("/many", run)])?;
    let [few, many] = runs.each_ref().map(|runs| Series::of(runs, Measured::files_per_second));
    let piles = workload.files() / FILES_PER_SMALL_PILE;
    report.figure("piles of 4 MiB, files/s", &few);
    report.figure(&format!("{piles} piles, files/s"), &many);
    report.figure(
        &format!("{piles} piles, open, ms"),
        &Series::of(&runs[1], |run| run.open_seconds * 1e3),
    );
    report.target("many over few", &many.over(&few), AtLeast(0.85));
    Ok(())
}
