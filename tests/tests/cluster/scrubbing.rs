//! Damaged replicas are found, and mended or replaced.

use std::{fs, path::PathBuf, time::Duration};

use phdfs_client::{Epoch, Progress, PutOptions, WriteOptions};
use phdfs_tests::{Cluster, contents, wait_until};

use crate::{
    epochs::{read_epoch, store},
    faults::damage,
};

fn only_block(cluster: &Cluster, datanode: usize) -> PathBuf {
    cluster.block_files(datanode).remove(0)
}

async fn wait_until_all_are(cluster: &Cluster, replicas: usize, sound: &[u8]) {
    let client = cluster.client().await;
    wait_until("every replica is sound", async || {
        let files: Vec<_> =
            (0..cluster.datanodes.len()).flat_map(|n| cluster.block_files(n)).collect();
        files.len() == replicas
            && files.iter().all(|file| fs::read(file).is_ok_and(|bytes| bytes == sound))
            && client.check("/").await.unwrap().is_healthy()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_block_that_is_damaged_on_every_replica_is_rebuilt_once_a_reader_meets_the_damage() {
    let cluster = Cluster::start(3).await;
    let client = cluster.client().await;
    store(&client, 40).await;
    let sound = fs::read(only_block(&cluster, 0)).unwrap();
    // All in one pile, and each file sound on one datanode only.
    for (datanode, n) in [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)] {
        damage(&only_block(&cluster, datanode), &contents(n, 1000));
    }
    damage(&only_block(&cluster, 0), b"PIL2");
    damage(&only_block(&cluster, 1), b"5/33");
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 40);
    wait_until_all_are(&cluster, 3, &sound).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_background_scan_has_a_replica_replaced_that_nobody_reads() {
    let mut cluster = Cluster::start(4).await;
    store(&cluster.client().await, 40).await;
    let holders: Vec<_> = (0..4).filter(|&n| !cluster.block_files(n).is_empty()).collect();
    let sound = fs::read(only_block(&cluster, holders[0])).unwrap();
    cluster.stop_datanode(holders[0]).await;
    fs::write(only_block(&cluster, holders[0]), &sound[..9000]).unwrap();
    cluster.datanodes[holders[0]].config.scrub_interval = Duration::from_millis(100);
    cluster.start_all().await;
    wait_until_all_are(&cluster, 3, &sound).await;

    let holder = (0..4).find(|&n| !cluster.block_files(n).is_empty()).unwrap();
    fs::remove_file(only_block(&cluster, holder)).unwrap();
    wait_until_all_are(&cluster, 3, &sound).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn verifying_also_reads_a_block_that_only_undo_keeps() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    client.write("/ds/gone", contents(1, 1000)).await.unwrap();
    client.set_undo("/ds", Some(Duration::from_secs(3600))).await.unwrap();
    client.remove("/ds/gone").await.unwrap();
    damage(&only_block(&cluster, 0), &contents(1, 1000));
    client.write("/other/file", "sound").await.unwrap();
    for (path, replicas, damaged) in [("/ds", 1, 1), ("/other", 1, 0), ("/", 2, 1)] {
        let found = client.verify(path, Progress::default()).await.unwrap();
        assert_eq!((found.replicas, found.damaged_replicas.len()), (replicas, damaged), "{path}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn verifying_names_the_files_at_risk_and_lost_and_what_cannot_be_mended_is_kept() {
    let mut cluster = Cluster::start(2).await;
    let client = cluster.client().await;
    store(&client, 40).await;
    assert!(client.verify("/", Progress::default()).await.unwrap().is_sound());
    client.create_snapshot("/ds", "v1").await.unwrap();
    client.remove("/ds/5/5").await.unwrap();
    for (datanode, n) in [(0, 5), (1, 5), (1, 20)] {
        damage(&only_block(&cluster, datanode), &contents(n, 1000));
    }
    let found = client.verify("/ds", Progress::default()).await.unwrap();
    assert_eq!((found.replicas, found.damaged_replicas.len()), (2, 2));
    assert_eq!(found.at_risk, ["/ds/6/20", "/ds@v1/6/20"]);
    assert_eq!(found.lost, ["/ds@v1/5/5"]);

    cluster.stop_all().await;
    cluster.start_all().await;
    let health = client.check("/ds").await.unwrap();
    assert_eq!(
        (health.problems[0].replicas, health.problems[0].damaged, health.missing),
        (0, 2, 0)
    );
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 39);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_replica_that_vanishes_and_comes_back_is_still_damaged() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    store(&client, 10).await;
    let (block, aside) = (only_block(&cluster, 0), only_block(&cluster, 0).with_extension("aside"));
    damage(&block, &contents(3, 1000));
    assert!(!client.verify("/ds", Progress::default()).await.unwrap().is_sound());
    for (from, to, missing) in [(&block, &aside, 1), (&aside, &block, 0)] {
        fs::rename(from, to).unwrap();
        let is_noticed = async || client.check("/ds").await.unwrap().missing == missing;
        wait_until("the datanode has noticed", is_noticed).await;
    }
    let problems = client.check("/ds").await.unwrap().problems;
    assert_eq!((problems[0].replicas, problems[0].damaged), (0, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn lowering_replication_never_keeps_a_damaged_replica_over_a_sound_one() {
    for damaged in [[0, 1], [1, 2], [0, 2]] {
        let cluster = Cluster::start(3).await;
        let client = cluster.client().await;
        store(&client, 10).await;
        let sound = fs::read(only_block(&cluster, 0)).unwrap();
        damaged.iter().for_each(|&n| damage(&only_block(&cluster, n), &contents(3, 1000)));
        client.set_replication("/ds", 1).await.unwrap();
        wait_until_all_are(&cluster, 1, &sound).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn overwriting_stores_a_lost_file_again_and_a_full_disk_gives_up_its_trash() {
    let mut cluster = Cluster::start(1).await;
    let (client, source) = (cluster.client().await, cluster.dir().join("file"));
    fs::write(&source, contents(1, 1000)).unwrap();
    let options = PutOptions::default().write(WriteOptions::default().overwrite(true));
    let put = async || client.put(&source, "/ds", options.clone()).await.unwrap().files;
    assert_eq!((put().await, put().await), (1, 0));
    let below_a_file = client.put(cluster.dir(), "/ds/file/a/b", options.clone()).await;
    assert_eq!(below_a_file.unwrap_err().to_string(), "/ds/file is a file, not a directory");

    damage(&only_block(&cluster, 0), &contents(1, 1000));
    client.read("/ds/file").await.unwrap_err();
    wait_until("it is known", async || !client.check("/").await.unwrap().is_healthy()).await;
    assert_eq!(put().await, 1);
    assert!(client.read("/ds/file").await.unwrap() == contents(1, 1000));

    let disks = cluster.datanodes[0].config.disks.clone();
    let trash = || disks.iter().flat_map(|disk| disk.join("trash").read_dir().unwrap()).count();
    wait_until("the damaged block is in the trash", async || trash() == 1).await;
    cluster.stop_datanode(0).await;
    cluster.datanodes[0].config.reserve = bytesize::ByteSize::pib(1);
    cluster.start_all().await;
    wait_until("the trash is emptied", async || trash() == 0).await;
}
