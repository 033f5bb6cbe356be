//! Real processes under seeded faults, with a check of all that their clients are told.
//!
//! A seed decides the faults and the files, but not how the processes are scheduled. So a failure
//! may take a few tries to come again, and its nodes' logs are kept.

mod faults;
mod full_disks;
mod history;
mod ledger;
mod network;
mod s3;
mod site;
mod workload;

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use fastrand::Rng;
use phdfs_client::Client;
use tokio::{runtime::Runtime, task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;
use workload::DATASET;

use self::{
    faults::Faults,
    site::{DATANODES, GATEWAY, NAMENODES, NODES, Site},
    workload::{Task, Workload},
};
use crate::harness::wait_until;

const REPLICATION: usize = 3;
const PATIENCE: Duration = Duration::from_secs(120);
/// Each has a hasty client and a patient one, with the longest pause between turns in milliseconds.
const TASKS: [(Task, u64); 7] = [
    (Task::Protect, 20_000),
    (Task::S3, 800),
    (Task::Write, 300),
    (Task::Delete, 400),
    (Task::ReadByPath, 80),
    (Task::ReadEpoch, 2000),
    (Task::History, 4000),
];
/// A hasty client leaves changes in doubt, and is the first to find a new leader.
const TIMEOUTS: [Duration; 2] = [Duration::from_millis(700), Duration::from_secs(5)];
/// A client goes on starting turns while this many are stuck.
const TURNS_AT_ONCE: usize = 3;

/// Runs `test` on a site of its own, whose directory is kept if it fails.
fn on_site(title: &str, test: impl FnOnce(&mut Site, &Runtime) + Send) {
    let dir = tempfile::tempdir().unwrap();
    let outcome = network::isolated(|| {
        let mut site = Site::start(dir.path());
        // Made here, so that its threads are on the clients' host.
        let runtime = Runtime::new().unwrap();
        runtime.block_on(async {
            let client = site.client().await;
            eventually(async || all_are_live(&client).await).await;
        });
        test(&mut site, &runtime);
        for node in NODES {
            assert!(!site.log(node).contains("panicked"), "{} panicked", site::name(node));
        }
    });
    assert!(outcome.is_ok(), "{title} failed; the nodes' logs are in {:?}", dir.keep());
}

/// Tries until there is no complaint.
async fn eventually<T>(mut attempt: impl AsyncFnMut() -> anyhow::Result<T>) -> T {
    let start = Instant::now();
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(complaint) => assert!(start.elapsed() < PATIENCE, "in the end, {complaint}"),
        }
        sleep(Duration::from_millis(300)).await;
    }
}

async fn all_are_live(client: &Client) -> anyhow::Result<()> {
    let live = client.status().await?.datanodes.iter().filter(|node| node.is_live).count();
    anyhow::ensure!(live == DATANODES.len(), "only {live} datanodes are live");
    Ok(())
}

async fn leader(client: &Client) -> anyhow::Result<usize> {
    let leader = client.status().await?.leader;
    let found = { NAMENODES }.find(|&node| site::address(node) == leader);
    found.ok_or_else(|| anyhow::anyhow!("{leader:?} is no namenode"))
}

async fn is_encoded(client: &Client) -> anyhow::Result<()> {
    let found = client.redundancy(DATASET).await?.remove(0);
    let is_done = (found.blocks_to_encode, found.failures_tolerated) == (0, Some(2));
    anyhow::ensure!(is_done && found.code.is_some(), "it is not encoded: {found:?}");
    Ok(())
}

/// The disks hold exactly the blocks that are in use, each in three sound copies.
async fn has_healed(site: &Site, client: &Client) -> anyhow::Result<()> {
    all_are_live(client).await?;
    let health = client.check("/").await?;
    anyhow::ensure!(health.is_healthy(), "blocks lack replicas: {health:?}");
    // This also shows the datanodes the damage that no reader has met.
    let verified = client.verify("/", Default::default()).await?;
    anyhow::ensure!(verified.is_sound(), "replicas are damaged: {verified:?}");
    let (on_disk, in_use) = (site.replicas(), client.status().await?.blocks);
    for files in on_disk.values() {
        let copies = files.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;
        let are_alike = copies.iter().all(|copy| *copy == copies[0]);
        anyhow::ensure!(
            copies.len() == REPLICATION && are_alike,
            "a block is on disk as {files:?}"
        );
    }
    anyhow::ensure!(on_disk.len() as u64 == in_use, "{} blocks for {in_use}", on_disk.len());
    Ok(())
}

fn play(seed: u64, site: &mut Site, runtime: &Runtime) {
    let (mut random, workload) = (Rng::with_seed(seed), Arc::new(Workload::default()));
    let client = runtime.block_on(site.client());
    let succeed_at = |task, random: &mut Rng| {
        runtime.block_on(eventually(async || {
            let is_done = workload.perform(task, &client, random).await;
            let violations = workload.ledger().violations.clone();
            assert!(violations.is_empty(), "{:#?}", &violations[..violations.len().min(10)]);
            anyhow::ensure!(is_done, "{task:?} fails");
            Ok(())
        }));
    };
    let (faults, mut own) = (random.fork(), random.fork());
    (0..10).for_each(|_| succeed_at(Task::Write, &mut own));
    runtime.block_on(eventually(async || Ok(client.encode(DATASET, 3, 2).await?)));
    runtime.block_on(eventually(async || is_encoded(&client).await));
    let key = runtime.block_on(eventually(async || Ok(client.add_access_key("admin").await?)));
    workload.s3.key.set(key).unwrap();
    site.revive(GATEWAY);

    let is_over = CancellationToken::new();
    let mut clients = Vec::new();
    for ((task, pause_ms), timeout) in TASKS.into_iter().flat_map(|t| TIMEOUTS.map(|o| (t, o))) {
        let (client, mut random) = (runtime.block_on(site.client_with(timeout)), random.fork());
        let (workload, is_over) = (workload.clone(), is_over.clone());
        clients.push(runtime.spawn(async move {
            let mut turns = JoinSet::new();
            while !is_over.is_cancelled() {
                let (workload, client, mut own) = (workload.clone(), client.clone(), random.fork());
                turns.spawn(async move { workload.perform(task, &client, &mut own).await });
                let pause = Duration::from_millis(random.u64(..pause_ms));
                is_over.run_until_cancelled(sleep(pause)).await;
                if turns.len() == TURNS_AT_ONCE {
                    turns.join_next().await.unwrap().unwrap();
                }
            }
            turns.join_all().await;
        }));
    }
    let last_leader = runtime.block_on(eventually(async || leader(&client).await));
    let last_leader = Arc::new(AtomicUsize::new(last_leader));
    let (watcher, noted) = (runtime.block_on(site.client_with(TIMEOUTS[0])), last_leader.clone());
    let watching = runtime.spawn(async move {
        loop {
            if let Ok(leader) = leader(&watcher).await {
                noted.store(leader, Relaxed);
            }
            sleep(Duration::from_millis(100)).await;
        }
    });
    let successes = |task| workload.tally.lock().unwrap().get(&task).map_or(0, |tally| tally[0]);
    let progress = || {
        let goals = [(Task::Write, 8), (Task::Delete, 2), (Task::ReadEpoch, 1), (Task::S3, 2)];
        for (task, goal) in goals.map(|(task, more)| (task, successes(task) + more)) {
            wait_until(&format!("{task:?} succeeds again"), || successes(task) >= goal);
        }
    };
    Faults::new(site, faults).inflict(|| last_leader.load(Relaxed), progress);
    let calm = Instant::now();
    is_over.cancel();
    watching.abort();
    runtime.block_on(futures::future::try_join_all(clients)).unwrap();
    let tally = workload.tally.lock().unwrap().clone();
    println!("[succeeded, failed]: {tally:?}");

    succeed_at(Task::ReadEpoch, &mut own);
    succeed_at(Task::History, &mut own);
    runtime.block_on(workload.histories.check_and_free(&client));
    runtime.block_on(eventually(async || Ok(client.encode(DATASET, 3, 2).await?)));
    runtime.block_on(eventually(async || is_encoded(&client).await));
    // Every file is now on one datanode, and this one's are read from parity.
    let datanode = own.usize(DATANODES);
    site.kill(datanode);
    succeed_at(Task::ReadEpoch, &mut own);
    site.revive(datanode);
    runtime.block_on(eventually(async || {
        Ok(client.set_replication(DATASET, REPLICATION as u8).await?)
    }));
    runtime.block_on(eventually(async || has_healed(site, &client).await));
    println!("healed after {:.1?}", calm.elapsed());
    assert!(!(0..=GATEWAY).any(|node| site.has_exited(node)), "a node has stopped by itself");
    assert!(!site.log(GATEWAY).contains("panicked"), "the gateway panicked");
    // Both other namenodes must now take part, and one of them answers from its own state.
    site.kill(runtime.block_on(eventually(async || leader(&client).await)));
    for task in [Task::Write, Task::Delete, Task::S3, Task::ReadEpoch] {
        succeed_at(task, &mut own);
    }
}

/// `PHDFS_FAULT_SEEDS=7` runs another seed, and `1-30` several.
#[test]
fn acknowledged_files_survive_every_fault_no_read_is_wrong_and_the_cluster_heals() {
    let seeds = std::env::var("PHDFS_FAULT_SEEDS").unwrap_or("1".into());
    let (first, last) = seeds.split_once('-').unwrap_or((&seeds, &seeds));
    let seeds = first.parse().unwrap()..=last.parse().unwrap();
    assert!(!seeds.is_empty());
    for seed in seeds {
        let title = format!("PHDFS_FAULT_SEEDS={seed}");
        println!("{title}");
        on_site(&title, |site, runtime| play(seed, site, runtime));
    }
}
