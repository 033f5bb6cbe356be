//! How well `piles` order mixes classes, for each layout.

use std::collections::HashSet;

use anyhow::Result;
use phdfs_client::{Dataset, Epoch, Layout, PutOptions, Shuffle, WriteOptions};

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

const BATCH_SIZE: usize = 256;
/// What 4 MiB holds of ImageNet's files, and of 4 KiB files. Fewer is harder.
const FILES_PER_PILE: [usize; 2] = [37, 1024];

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let workload = Workload::small(&options.work_dir)?;
    let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
    for files in FILES_PER_PILE {
        let classes = workload.classes;
        report.section(format!("Batches of {BATCH_SIZE}, {classes} classes, {files} files a pile"));
        for (name, layout) in [("dir", Layout::default()), ("mixed", Layout::Mixed { seed: 0 })] {
            let path = format!("/{name}{files}");
            let [uniform, piles] = phdfs.with_client(async |client| {
                let write = WriteOptions::default().replication(1);
                let write = write.pile_bytes(files * workload.file_bytes);
                let put = PutOptions::default().write(write).layout(layout);
                client.put(workload.tree(), &path, put).await?.into_result()?;
                let dataset = client.open(&path).await?;
                let mix = |shuffle| -> Result<Series> {
                    let epochs = (0..options.runs).map(|number| Epoch::new(number.into()));
                    epochs
                        .map(|epoch| classes_per_batch(&dataset, epoch.shuffle(shuffle)))
                        .collect()
                };
                Ok([mix(Shuffle::Global)?, mix(Shuffle::PILES)?])
            })?;
            let epoch = ["epoch", &path, "--shuffle=piles", &format!("--batch-size={BATCH_SIZE}")];
            let said = process::run(phdfs.command().args(epoch))?.stderr;
            let warns = String::from_utf8_lossy(&said).contains("mixed");
            let warns = Series::from_iter([f64::from(warns)]);

            let share = piles.over(&uniform);
            if name == "dir" {
                report.figure("global order, classes a batch", &uniform);
                report.figure("dir, piles order, classes a batch", &piles);
                report.target("dir, piles order, warns", &warns, AtLeast(1.0));
            } else {
                report.figure("mixed, piles order, classes a batch", &piles);
                report.target("mixed, piles order, share of global", &share, AtLeast(0.97));
                report.target("mixed, piles order, warns", &warns, AtMost(0.0));
            }
        }
    }
    Ok(())
}

/// The mean over an epoch's full batches. Counted here, and not by the code under test.
fn classes_per_batch(dataset: &Dataset, epoch: Epoch) -> Result<f64> {
    let order = dataset.order(&epoch)?;
    let classes: Vec<_> =
        order.iter().map(|sample| dataset.key(sample).split('/').next()).collect();
    let batches = classes.chunks_exact(BATCH_SIZE);
    let distinct = batches.clone().map(|batch| batch.iter().collect::<HashSet<_>>().len());
    Ok(distinct.sum::<usize>() as f64 / batches.len() as f64)
}
