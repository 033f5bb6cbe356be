//! Getting the namespace back from a backup, or from the blocks alone.

mod namenode_faults;

use std::{fs, time::Duration};

use phdfs_client::{Client, Entry, Epoch, Metadata, Progress, WriteOptions};
use phdfs_tests::{Cluster, contents, quick_timing, wait_until};

use crate::epochs::{read_epoch, store};

pub async fn lose_namenodes(cluster: &mut Cluster) {
    for number in 0..cluster.namenodes.len() {
        cluster.stop_namenode(number).await;
        fs::remove_dir_all(&cluster.namenodes[number].config.data_dir).unwrap();
    }
}

async fn files(client: &Client, path: &str) -> Vec<Entry> {
    let entries = client.walk(path).await.unwrap().collect().await.unwrap();
    entries.into_iter().filter(|entry| !entry.is_dir).collect()
}

fn small_blocks() -> WriteOptions {
    WriteOptions::default().pile_bytes(4096).block_bytes(8192).overwrite(true)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_blocks_alone_give_back_the_newest_of_every_file_and_deleting_works_again() {
    let mut cluster = Cluster::start(2).await;
    let client = cluster.client().await;
    store(&client, 300).await;
    for version in 0..3 {
        let mut writer = client.writer("/other", small_blocks()).await.unwrap();
        writer.add("big", contents(version, 30_000)).await.unwrap();
        writer.add("empty", "").await.unwrap();
        writer.add("small", contents(version, 10)).await.unwrap();
        writer.finish().await.unwrap().into_result().unwrap();
        client.create_snapshot("/other", &format!("v{version}")).await.unwrap();
    }
    let before = files(&client, "/").await;
    lose_namenodes(&mut cluster).await;
    cluster.start_all().await;

    let client = cluster.client().await;
    let recovered = client.recover(Progress::default()).await.unwrap();
    assert!(recovered.failures.is_empty(), "{recovered:?}");
    let (earlier, latest): (Vec<_>, Vec<_>) =
        files(&client, "/").await.into_iter().partition(|file| file.path.contains("lost+found"));
    assert_eq!((latest, earlier.len(), recovered.earlier_writes), (before, 4, 4));
    let small =
        earlier.iter().filter(|file| file.path.starts_with("/other/lost+found/earlier/small/"));
    let small = client.read_many(small.map(|file| &file.path)).await.unwrap().collect().await;
    assert_eq!(small.unwrap(), [contents(0, 10), contents(1, 10)]);
    assert!(client.read("/other/big").await.unwrap() == contents(2, 30_000));
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 300);
    assert_eq!(client.dataset_info("/ds").await.unwrap().replication, 2);
    client.remove_all("/other").await.unwrap();
    wait_until("only the blocks of /ds are left", async || cluster.replicas() == 4).await;
    assert_eq!(client.recover(Progress::default()).await.unwrap().blocks, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_cannot_have_its_path_back_is_kept_and_named() {
    let mut cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    client.write("/ds/a", "file").await.unwrap();
    client.rename("/ds/a", "/ds/moved").await.unwrap();
    let mut writer = client.writer("/ds", small_blocks()).await.unwrap();
    writer.add("a/b", "in a directory").await.unwrap();
    writer.create("half", Metadata::default()).unwrap().write(&[7; 5000]).await.unwrap();
    assert_eq!(writer.flush().await.unwrap().files, 1);
    lose_namenodes(&mut cluster).await;
    cluster.start_all().await;

    let client = cluster.client().await;
    let failures = client.recover(Progress::default()).await.unwrap().failures;
    assert_eq!(failures.len(), 2);
    assert!(failures.iter().all(|failure| failure.to_string().contains("/ds/lost+found/")));
    let paths = files(&client, "/ds").await.into_iter().map(|entry| entry.path);
    let mut found = client.read_many(paths).await.unwrap().collect().await.unwrap();
    found.sort();
    assert_eq!(found, [&[7; 4096][..], b"file", b"in a directory"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_outlives_deletion_and_later_writes_land_in_lost_and_found() {
    let mut cluster = Cluster::start_with(3, 1, quick_timing()).await;
    let client = cluster.client().await;
    store(&client, 300).await;
    client.write("/kept/a", "old").await.unwrap();
    client.create_snapshot("/kept", "v1").await.unwrap();
    client.rename("/kept/a", "/kept/b").await.unwrap();
    let (before, backup) = (files(&client, "/").await, cluster.dir().join("backup"));
    client.backup(&backup, Duration::from_secs(3600)).await.unwrap();
    client.remove_all("/ds").await.unwrap();
    client.write("/kept/later", "new").await.unwrap();
    client.write("/gone/x", "x").await.unwrap();
    client.remove_all("/gone").await.unwrap();
    wait_until("the sweep has passed", async || cluster.replicas() == 4).await;

    let restore = |cluster: &Cluster, n: usize| {
        phdfs_namenode::restore(&cluster.namenodes[n].config, &backup)
    };
    assert!(restore(&cluster, 0).unwrap_err().to_string().contains("not empty"));
    lose_namenodes(&mut cluster).await;
    let whole = fs::read(&backup).unwrap();
    fs::write(&backup, &whole[..whole.len() - 8]).unwrap();
    assert!(restore(&cluster, 0).unwrap_err().to_string().contains("cut short"));
    fs::write(&backup, whole).unwrap();
    // The third is left empty at first, and must not be able to form a group with them.
    (0..2).for_each(|n| restore(&cluster, n).unwrap());
    for number in 0..3 {
        cluster.start_namenode(number).await;
    }
    let impatient =
        Client::connect(cluster.config().timeout(Duration::from_secs(3))).await.unwrap();
    impatient.create_dir("/no-group").await.unwrap_err();
    cluster.stop_namenode(2).await;
    fs::remove_dir_all(&cluster.namenodes[2].config.data_dir).unwrap();
    restore(&cluster, 2).unwrap();
    cluster.start_all().await;

    let client = cluster.client().await;
    assert_eq!(files(&client, "/").await, before);
    assert_eq!(client.read("/kept@v1/a").await.unwrap(), "old");
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 300);
    let blocks = client.status().await.unwrap().blocks;
    client.write("/gone/x", "x").await.unwrap();
    client.remove_all("/gone").await.unwrap();
    wait_until("it is doomed", async || client.status().await.unwrap().blocks == blocks).await;
    assert!(client.status().await.unwrap().awaits_recovery);
    assert_eq!(cluster.replicas(), 5);

    assert!(client.recover(Progress::default()).await.unwrap().datasets.iter().eq(["/lost+found"]));
    assert_eq!(client.read("/lost+found/kept/later").await.unwrap(), "new");
    wait_until("the doomed block is deleted", async || cluster.replicas() == 4).await;
}

async fn restore_all(cluster: &mut Cluster, backup: &std::path::Path) {
    lose_namenodes(cluster).await;
    cluster.namenodes.iter().for_each(|n| phdfs_namenode::restore(&n.config, backup).unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_was_half_written_at_the_backup_comes_back_whole_and_the_group_can_grow() {
    let mut cluster = Cluster::start(1).await;
    let (client, backup, whole) =
        (cluster.client().await, cluster.dir().join("b"), contents(1, 80_000));
    let mut writer = client.writer("/ds", small_blocks()).await.unwrap();
    writer.add("small", "early").await.unwrap();
    let mut file = writer.create("big", Metadata::default()).unwrap();
    file.write(&whole[..50_000]).await.unwrap();
    wait_until("its start is committed", async || client.status().await.unwrap().blocks > 1).await;
    client.backup(&backup, Duration::from_secs(3600)).await.unwrap();
    file.write(&whole[50_000..]).await.unwrap();
    file.finish().await.unwrap();
    assert_eq!(writer.finish().await.unwrap().files, 2);

    restore_all(&mut cluster, &backup).await;
    cluster.start_all().await;
    let recovered = client.recover(Progress::default()).await.unwrap();
    assert!(recovered.failures.is_empty() && recovered.unfinished.is_none(), "{recovered:?}");
    assert!(client.read("/lost+found/ds/big").await.unwrap() == whole);
    assert_eq!(files(&client, "/").await.len(), 2);

    let (id, address) = cluster.start_new_namenode().await;
    client.add_namenode(id, &address).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recovery_waits_for_datanodes_and_a_late_one_never_undoes_the_restore() {
    let mut cluster = Cluster::start(1).await;
    let (client, backup) = (cluster.client().await, cluster.dir().join("backup"));
    client.write("/ds/x", "good").await.unwrap();
    client.backup(&backup, Duration::from_secs(3600)).await.unwrap();
    client.write("/ds/x", "bad").await.unwrap();
    cluster.stop_datanode(0).await;
    restore_all(&mut cluster, &backup).await;
    cluster.start_namenode(0).await;

    let unfinished = client.recover(Progress::default()).await.unwrap().unfinished;
    assert_eq!(unfinished.as_deref(), Some("no datanode is up"));
    assert!(client.status().await.unwrap().awaits_recovery);
    assert_eq!(client.recover_anyway(Progress::default()).await.unwrap().unfinished, None);
    cluster.start_all().await;
    assert!(client.status().await.unwrap().has_unknown_blocks);
    assert_eq!(client.recover(Progress::default()).await.unwrap().blocks, 1);
    let client = cluster.client().await;
    assert_eq!(client.read("/ds/x").await.unwrap(), "good");
    assert_eq!(client.read("/lost+found/ds/x").await.unwrap(), "bad");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_last_namenode_of_a_group_gives_back_its_namespace_and_repair_goes_on() {
    let mut cluster = Cluster::start_with(3, 2, quick_timing()).await;
    let (client, backup) = (cluster.client().await, cluster.dir().join("backup"));
    client.write("/ds/old", "x").await.unwrap();
    client.rename("/ds/old", "/ds/new").await.unwrap();
    let leader = client.status().await.unwrap().leader;
    let survivor = cluster.namenodes.iter().find(|n| n.config.listen.to_string() == leader);
    let survivor = survivor.unwrap().config.clone();
    cluster.stop_all().await;
    phdfs_namenode::salvage(&survivor, &backup).unwrap();
    fs::remove_file(&cluster.block_files(0)[0]).unwrap();

    restore_all(&mut cluster, &backup).await;
    cluster.start_all().await;
    assert_eq!(client.read("/ds/new").await.unwrap(), "x");
    let error = client.decommission("datanode-1").await.unwrap_err();
    assert!(error.to_string().contains("recover"), "{error}");
    wait_until("the replica is made again", async || cluster.replicas() == 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_of_a_restored_group_that_loses_its_disk_says_so_and_gives_up() {
    let mut cluster = Cluster::start_with(3, 1, quick_timing()).await;
    let (client, backup) = (cluster.client().await, cluster.dir().join("backup"));
    client.backup(&backup, Duration::from_secs(3600)).await.unwrap();
    restore_all(&mut cluster, &backup).await;
    cluster.start_all().await;
    client.create_dir("/ds").await.unwrap();

    cluster.stop_namenode(2).await;
    fs::remove_dir_all(&cluster.namenodes[2].config.data_dir).unwrap();
    cluster.start_namenode(2).await;
    let why = cluster.namenode_failure(2).await;
    assert!(why.contains("has lost the data that it had"), "{why}");
}
