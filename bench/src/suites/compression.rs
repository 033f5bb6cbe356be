//! What `--compress` saves on source code, and what it costs on files that hardly shrink.

use std::{path::Path, process::Command, time::Instant};

use anyhow::Result;
use phdfs_client::{PutOptions, WriteOptions};
use tempfile::TempDir;

use super::{Cache, alternate};
use crate::{
    Options,
    contestants::phdfs::{Phdfs, Task},
    job::Measured,
    network::{Link, Network},
    process,
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
    workload::Workload,
};

const DATASETS: [(&str, bool); 2] = [("/plain", false), ("/compressed", true)];
const SLOW_LINK_MEGABITS: u32 = 1000;
/// With no cap one takes under half a second, and varies by more than compression may cost.
const UNCAPPED_EPOCHS: u64 = 8;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let unpacked = TempDir::new_in(&options.work_dir)?;
    let tree = unpacked.path();
    process::run(Command::new("tar").arg("-xf").arg(&options.archive).arg("-C").arg(tree))?;
    // `put` would follow them, and store some files twice.
    process::run(Command::new("find").arg(tree).args(["-type", "l", "-delete"]))?;
    report.section(format!("Compressing the files of {}", options.archive.display()));
    space(options, report, tree)?;

    let source = Workload::copy_of(&options.work_dir, "source", tree)?;
    report.section(format!("An epoch of those over {SLOW_LINK_MEGABITS} Mbit/s"));
    let [plain, compressed] = epochs(options, report, &source, Some(SLOW_LINK_MEGABITS))?;
    report.target("speed, compressed over plain", &plain.over(&compressed), AtLeast(2.5));

    let images = Workload::images(&options.work_dir)?;
    report.section("An epoch of PNGs with --compress, over a link with no cap");
    let [plain, compressed] = epochs(options, report, &images, None)?;
    report.target("time, compressed over plain", &compressed.over(&plain), AtMost(1.05));
    Ok(())
}

fn put_options(compress: bool) -> PutOptions {
    PutOptions::default().write(WriteOptions::default().compress(compress))
}

/// Counts whole block files, so names, tables and dictionaries too.
fn space(options: &Options, report: &mut Report, tree: &Path) -> Result<()> {
    let put = |compress| {
        move |_| {
            let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
            let start = Instant::now();
            let bytes = phdfs.with_client(async |client| {
                Ok(client.put(tree, "/tree", put_options(compress)).await?.into_result()?.bytes)
            })? as f64;
            let (seconds, stored) =
                (start.elapsed().as_secs_f64(), phdfs.block_bytes("datanode-1")?);
            Ok((stored as f64 / bytes, bytes / 1e6 / seconds))
        }
    };
    let [plain, compressed] = alternate(options, [&put(false), &put(true)])?;
    report.figure("put, MB/s", &Series::of(&plain, |run| run.1));
    report.figure("put --compress, MB/s", &Series::of(&compressed, |run| run.1));
    report.target("blocks' bytes over files'", &Series::of(&compressed, |run| run.0), AtMost(0.3));
    Ok(())
}

/// The seconds of warm, shuffled epochs at MTU 1500, without compression and with it.
fn epochs(
    options: &Options,
    report: &mut Report,
    workload: &Workload,
    megabits: Option<u32>,
) -> Result<[Series; 2]> {
    let network = &Network::enter(1)?;
    megabits.map(|megabits| network.cap(0, megabits)).transpose()?;
    let phdfs = &Phdfs::start_at(&options.phdfs, &options.work_dir, &[network.address(0)], 0)?;
    for (dataset, compress) in DATASETS {
        phdfs.put(dataset, workload, put_options(compress))?;
        phdfs.warm(dataset, workload)?;
    }
    let [plain, compressed] = DATASETS.map(|(dataset, _)| {
        move |run| {
            let count = if megabits.is_some() { 1 } else { UNCAPPED_EPOCHS };
            (run * count..(run + 1) * count).try_fold(Measured::default(), |sum, number| {
                let epoch = || phdfs.measure(dataset, workload, Task::epoch("global", number));
                let one =
                    Cache::Warm.turn(&options.work_dir, &|| network.over(Link::Mtu1500, epoch))?;
                let (seconds, bytes) = (sum.seconds + one.seconds, sum.bytes + one.bytes);
                Ok(Measured {
                    seconds,
                    bytes,
                    fetched_bytes: sum.fetched_bytes + one.fetched_bytes,
                    ..Measured::default()
                })
            })
        }
    });
    let runs = alternate(options, [&plain, &compressed])?;
    let rates = runs.iter().map(|runs| Series::of(runs, Measured::megabytes_per_second));
    report.bars("compression", "MB/s", ["plain", "compressed"].into_iter().zip(rates));
    report.figure("bytes fetched over files'", &Series::of(&runs[1], Measured::fetched_share));
    Ok(runs.map(|runs| Series::of(&runs, |run| run.seconds)))
}
