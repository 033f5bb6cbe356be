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

const EPOCH_SECONDS: f64 = 2.0;
const FOLDERS_READ: usize = 24;
/// What a pile's table takes for each file of one chunk, in a datanode's memory.
const INDEX_BYTES_PER_FILE: usize = 16;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let workload = &Workload::small(&options.work_dir)?;
    let mut phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
    let (write, put) = (WriteOptions::default(), PutOptions::default());
    workload.warm()?;
    phdfs.with_client(async |client| {
        for (dataset, options) in [
            ("/usual", put.clone()),
            ("/unpiled", put.clone().write(write.pile_bytes(workload.file_bytes))),
            ("/unrelated", put.layout(Layout::Mixed { seed: 0 })),
        ] {
            client.put(workload.tree(), dataset, options).await?.into_result()?;
            client.open(dataset).await?;
        }
        Ok(())
    })?;
    let cold = |phdfs: &Phdfs, dataset, task: &dyn Fn() -> Task| {
        Cache::Cold.turn(&options.work_dir, &|| phdfs.measure(dataset, workload, task()))
    };

    report.section(format!("Mechanisms, {}, cold: an epoch in piles order", workload.name));
    let epoch = |dataset, memory_budget| {
        cold(&phdfs, dataset, &|| Task::PartOfEpoch { seconds: EPOCH_SECONDS, memory_budget })
    };
    switch_off(options, report, |dataset, has_prefetch, _| {
        // A budget that holds one file fetches one at a time.
        epoch(dataset, (!has_prefetch).then_some(workload.file_bytes as u64))
    })?;

    report.section(format!("Mechanisms, {}, cold: read(path) through folders", workload.name));
    switch_off(options, report, |dataset, has_prefetch, run| {
        let files = FOLDERS_READ * workload.files_per_class;
        let first = run as usize * files % (workload.files() - files);
        cold(&phdfs, dataset, &|| Task::ReadByPath {
            readers: vec![(first..first + files).collect()],
            cache_bytes: (!has_prefetch).then_some(0),
        })
    })?;

    report.section(format!("Index cache, {}, cold: an epoch in global order", workload.name));
    let mut small = Phdfs::start(&options.phdfs, &options.work_dir)?;
    small.measure("/usual", workload.warm()?, Task::Put)?;
    let tenth = workload.files() * INDEX_BYTES_PER_FILE / 10;
    small.reconfigure("datanode-1", &format!("index_cache_size = {tenth}"))?;
    // So that it starts with as empty a cache.
    phdfs.reconfigure("datanode-1", r#"index_cache_size = "256 MiB""#)?;
    let global = |phdfs, run| cold(phdfs, "/usual", &|| Task::epoch("global", run));
    let [whole, tenth] =
        alternate(options, [&|run| global(&phdfs, run), &|run| global(&small, run)])?
            .map(|runs| Series::of(&runs, Measured::files_per_second));
    report.figure("a tenth over all", &tenth.over(&whole));
    let bars = [("phdfs, all indexes cached", whole), ("phdfs, a tenth", tenth)];
    report.bars("mechanisms", "files/s", bars);
    Ok(())
}

/// `turn` takes a dataset, whether to prefetch, and the number of the run.
fn switch_off(
    options: &Options,
    report: &mut Report,
    turn: impl Fn(&'static str, bool, u64) -> Result<Measured>,
) -> Result<()> {
    let names = ["phdfs", "without piles", "without correlation", "without prefetch"];
    let rates = alternate(
        options,
        [
            &|run| turn("/usual", true, run),
            &|run| turn("/unpiled", true, run),
            &|run| turn("/unrelated", true, run),
            &|run| turn("/usual", false, run),
        ],
    )?
    .map(|runs| Series::of(&runs, Measured::files_per_second));
    report.bars("mechanisms", "files/s", names.iter().zip(rates.clone()));
    for (name, rate) in names.iter().zip(&rates).skip(1) {
        report.figure(&format!("times slower {name}"), &rates[0].over(rate));
    }
    Ok(())
}
