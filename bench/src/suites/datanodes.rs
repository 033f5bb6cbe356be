//! Whether throughput adds up over datanodes, each behind a link of its own that is capped.

use anyhow::Result;
use phdfs_client::PutOptions;

use super::alternate;
use crate::{
    Options,
    contestants::phdfs::{Phdfs, Task},
    job::Measured,
    network::{Link, Network},
    report::{Report, Series},
    workload::Workload,
};

const DATASET: &str = "/files";
const DATANODES: [u8; 3] = [1, 2, 4];
/// Four such links are still less than two cores can fill.
const LINK_MEGABITS: u32 = 500;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let workload = &Workload::large(&options.work_dir)?;
    let network = &Network::enter(4)?;
    (0..4).try_for_each(|link| network.cap(link, LINK_MEGABITS))?;
    let start = |datanodes: u8| {
        let hosts: Vec<_> = (0..datanodes).map(|link| network.address(link)).collect();
        let phdfs = Phdfs::start_at(&options.phdfs, &options.work_dir, &hosts, datanodes.into())?;
        phdfs.put(DATASET, workload, PutOptions::default())?;
        anyhow::Ok(move |run| {
            phdfs.warm(DATASET, workload)?;
            network.over(Link::Mtu1500, || {
                phdfs.measure(DATASET, workload, Task::epoch("global", run))
            })
        })
    };
    let [one, two, four] = DATANODES.map(start);
    report.section(format!("Datanodes behind {LINK_MEGABITS} Mbit/s each, {}", workload.name));
    let rates = alternate(options, [&one?, &two?, &four?])?
        .map(|runs| Series::of(&runs, Measured::megabytes_per_second));
    let names = DATANODES.map(|datanodes| format!("phdfs on {datanodes}"));
    report.bars("datanodes", "MB/s", names.iter().zip(rates.clone()));
    for (name, rate) in names.iter().zip(&rates).skip(1) {
        report.figure(&format!("{name}, over one"), &rate.over(&rates[0]));
    }
    Ok(())
}
