//! What piles, correlation, prefetch and the index cache each contribute, with a cold page cache.

use anyhow::Result;
use phdfs_client::{Layout, PutOptions, WriteOptions};

use super::{Cache, alternate};
use crate::{
    Options,
    contestants::phdfs::{Phdfs, Task},
    job::Measured,
    report::{Report, Series},
    workload::Workload,
};

const FOLDERS: usize = 80;
const FOLDERS_READ: usize = 24;
/// Or finding one pile would mean reading a long directory.
const PILES_PER_BLOCK: usize = 64;
/// What a pile's table takes for each file of one chunk, in a datanode's memory.
const INDEX_BYTES_PER_FILE: usize = 16;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    switch_off(options, report)?;
    index_cache(options, report)
}

fn switch_off(options: &Options, report: &mut Report) -> Result<()> {
    let workload = &Workload::prepare(&options.work_dir, FOLDERS, 263, 4 << 10)?;
    let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
    let (put, pile_bytes) = (PutOptions::default(), workload.file_bytes);
    let unpiled = WriteOptions::default().pile_bytes(pile_bytes);
    for (dataset, options) in [
        ("/usual", put.clone()),
        ("/unpiled", put.clone().write(unpiled.block_bytes(PILES_PER_BLOCK * pile_bytes))),
        ("/unrelated", put.layout(Layout::Mixed { seed: 0 })),
    ] {
        phdfs.put(dataset, workload, options)?;
        phdfs.warm(dataset, workload)?;
    }
    let cold = |dataset, task: &dyn Fn() -> Task| {
        Cache::Cold.turn(&options.work_dir, &|| phdfs.measure(dataset, workload, task()))
    };

    // An epoch has a plan, and so no use for correlation.
    report.section(format!("Mechanisms, {}, cold: an epoch in piles order", workload.name));
    let runs = alternate(
        options,
        [
            &|run| cold("/usual", &|| Task::epoch("piles", run)),
            &|run| cold("/unpiled", &|| Task::epoch("piles", run)),
            &|number| cold("/usual", &|| Task::EpochWithoutPrefetch { number }),
        ],
    )?;
    compare(report, ["phdfs", "without piles", "without prefetch"], runs);

    report.section(format!("Mechanisms, {}, cold: read(path) through folders", workload.name));
    let read = |dataset, cache_bytes, run| {
        let files = FOLDERS_READ * workload.files_per_class;
        let first = run as usize * files % (workload.files() - files);
        let readers = || vec![(first..first + files).collect()];
        cold(dataset, &|| Task::ReadByPath { readers: readers(), cache_bytes })
    };
    let runs = alternate(
        options,
        [
            &|run| read("/usual", None, run),
            &|run| read("/unpiled", None, run),
            &|run| read("/unrelated", None, run),
            &|run| read("/usual", Some(0), run),
        ],
    )?;
    compare(report, ["phdfs", "without piles", "without correlation", "without prefetch"], runs);
    Ok(())
}

fn index_cache(options: &Options, report: &mut Report) -> Result<()> {
    let workload = &Workload::small(&options.work_dir)?;
    let start = |cache_bytes| {
        let mut phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
        phdfs.measure("/usual", workload.warm()?, Task::Put)?;
        phdfs.reconfigure("datanode-1", &format!("index_cache_size = {cache_bytes}"))?;
        phdfs.warm("/usual", workload)?;
        anyhow::Ok(move |run| {
            let epoch = || phdfs.measure("/usual", workload, Task::epoch("global", run));
            Cache::Cold.turn(&options.work_dir, &epoch)
        })
    };
    let index_bytes = workload.files() * INDEX_BYTES_PER_FILE;
    report.section(format!("Index cache, {}, cold: an epoch in global order", workload.name));
    let runs = alternate(options, [&start(2 * index_bytes)?, &start(index_bytes / 10)?])?;
    compare(report, ["phdfs", "with a tenth of the indexes"], runs);
    Ok(())
}

/// The first is phdfs as it usually is.
fn compare<const N: usize>(report: &mut Report, names: [&str; N], runs: [Vec<Measured>; N]) {
    let rates = runs.map(|runs| Series::of(&runs, Measured::files_per_second));
    report.bars("mechanisms", "files/s", names.iter().zip(rates.clone()));
    for (name, rate) in names.iter().zip(&rates).skip(1) {
        report.figure(&format!("times slower {name}"), &rates[0].over(rate));
    }
}
