//! A 4+2 code beside three replicas, each on six datanodes: space, epochs, and repair.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use phdfs_client::{Progress, PutOptions};

use super::{Cache, alternate};
use crate::{
    Options,
    contestants::phdfs::{Phdfs, Task},
    job::Measured,
    machine,
    network::{Link, Network},
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
    workload::Workload,
};

const DATASET: &str = "/files";
const DATANODES: usize = 6;
const NAMES: [&str; 2] = ["three replicas", "4+2"];
/// The files are stored this often for the repairs, so that their start and end count for little, and
/// so does the last, short stripe.
const COPIES_TO_REPAIR: usize = 3;
const REPAIR_TIMEOUT: Duration = Duration::from_secs(300);

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    for workload in [Workload::small(&options.work_dir)?, Workload::large(&options.work_dir)?] {
        epochs(options, report, &workload)?;
    }
    repair(options, report, &Workload::small(&options.work_dir)?)
}

fn datanode(number: usize) -> String {
    format!("datanode-{}", number % DATANODES + 1)
}

/// A cluster with the workload in three replicas, and another with it encoded.
fn start(
    options: &Options,
    network: &Network,
    workload: &Workload,
    paths: &[String],
) -> Result<[Phdfs; 2]> {
    let [replicated, encoded] = [0, 1].map(|nth| {
        let hosts = [network.address(0); DATANODES];
        let phdfs = Phdfs::start_at(&options.phdfs, &options.work_dir, &hosts, nth)?;
        paths.iter().try_for_each(|path| phdfs.put(path, workload, PutOptions::default()))?;
        anyhow::Ok(phdfs)
    });
    let (replicated, encoded) = (replicated?, encoded?);
    encoded.with_client(async |client| {
        client.encode(DATASET, 4, 2).await?;
        Ok(client.wait_for_encoding(DATASET, Progress::default()).await?)
    })?;
    Ok([replicated, encoded])
}

/// The block files of each cluster over the bytes of the files, which are stored `copies` times.
fn space(
    report: &mut Report,
    clusters: &[Phdfs; 2],
    workload: &Workload,
    copies: usize,
) -> Result<[Series; 2]> {
    let bytes = workload.bytes() * copies as u64;
    report.section(format!("Block files over {} GiB of files of {}", bytes >> 30, workload.name));
    let [replicated, encoded] = clusters.each_ref().map(|phdfs| {
        let on_disk =
            (0..DATANODES).map(|node| phdfs.block_bytes(&datanode(node))).sum::<Result<u64>>()?;
        anyhow::Ok(Series::from_iter([on_disk as f64 / bytes as f64]))
    });
    Ok([replicated?, encoded?])
}

fn epochs(options: &Options, report: &mut Report, workload: &Workload) -> Result<()> {
    let network = &Network::enter(1)?;
    let clusters = start(options, network, workload, &[DATASET.into()])?;
    let [replicated, encoded] = space(report, &clusters, workload, 1)?;
    report.figure(NAMES[0], &replicated);
    report.figure(NAMES[1], &encoded);

    // A reader seldom chooses some replicas, and a system that reclaims idle memory would drop those.
    let mut pinned = Vec::new();
    for phdfs in &clusters {
        for node in 0..DATANODES {
            pinned.push(phdfs.pin_blocks(&datanode(node))?);
        }
        phdfs.warm(DATASET, workload)?;
    }
    let [replicated, encoded] = clusters.each_ref().map(|phdfs| {
        move |run| {
            let epoch = || phdfs.measure(DATASET, workload, Task::epoch("global", run));
            Cache::Warm.turn(&options.work_dir, &|| network.over(Link::Mtu1500, epoch))
        }
    });
    let mut compare = |state: &str, share| {
        let rates = alternate(options, [&replicated, &encoded])?
            .map(|runs| Series::of(&runs, Measured::megabytes_per_second));
        report.section(format!("A warm, shuffled epoch of {}, {state}", workload.name));
        report.bars("erasure", "MB/s", NAMES.into_iter().zip(rates.clone()));
        report.target("4+2 over three replicas", &rates[1].over(&rates[0]), AtLeast(share));
        anyhow::Ok(())
    };
    compare("all datanodes up", 0.95)?;
    // The one that most of the encoded files are on. The replicated cluster stays whole.
    let files_on = |node: &usize| clusters[1].data_block_bytes(&datanode(*node)).unwrap_or(0);
    let fullest = datanode((0..DATANODES).max_by_key(files_on).unwrap_or(0));
    let share = clusters[1].data_block_bytes(&fullest)? as f64 / workload.bytes() as f64;
    clusters[1].kill(&fullest)?;
    compare(&format!("4+2 without the datanode that has most files, {:.0}%", 100.0 * share), 0.5)
}

/// The rate at which a cluster makes up for a datanode that is replaced by an empty one. The clock starts
/// with the first new block, since the wait for a heartbeat before that is as long as half the work.
fn repair(options: &Options, report: &mut Report, workload: &Workload) -> Result<()> {
    let network = &Network::enter(1)?;
    let paths: Vec<_> = (0..COPIES_TO_REPAIR).map(|copy| format!("{DATASET}/{copy}")).collect();
    let clusters = start(options, network, workload, &paths)?;
    // The smallest files, since their indexes take the most room.
    let [_, encoded] = space(report, &clusters, workload, COPIES_TO_REPAIR)?;
    report.target(NAMES[1], &encoded, AtMost(1.6));
    let clusters = clusters.map(std::cell::RefCell::new);
    let [replicated, encoded] = clusters.each_ref().map(|phdfs| {
        move |run| {
            let (mut phdfs, node) = (phdfs.borrow_mut(), datanode(run as usize));
            let lost_bytes = phdfs.block_bytes(&node)?;
            machine::drop_caches(&options.work_dir)?;
            phdfs.replace(&node)?;
            let replaced = Instant::now();
            while !(0..DATANODES).any(|node| phdfs.is_storing(&datanode(node))) {
                ensure!(
                    replaced.elapsed() < REPAIR_TIMEOUT,
                    "the cluster did not start to recover"
                );
                std::thread::sleep(Duration::from_millis(2));
            }
            let start = Instant::now();
            let seconds = phdfs.with_client(async |client| {
                ensure!(!client.check(DATASET).await?.is_healthy(), "nothing was lost");
                while !client.check(DATASET).await?.is_healthy() {
                    ensure!(start.elapsed() < REPAIR_TIMEOUT, "the cluster did not recover");
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                Ok(start.elapsed().as_secs_f64())
            })?;
            Ok(lost_bytes as f64 / 1e6 / seconds)
        }
    });
    let rates = alternate(options, [&replicated, &encoded])?.map(Series::from_iter);
    report.section("Making up for a lost datanode, from cold disks");
    report.bars("erasure-repair", "MB/s", ["copying", "rebuilding"].into_iter().zip(rates.clone()));
    report.target("rebuilding over copying", &rates[1].over(&rates[0]), AtLeast(0.5));
    Ok(())
}
