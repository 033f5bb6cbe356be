//! Changing the shape of a running cluster, and what it does for its space by itself.

use std::{fs, time::Duration};

use phdfs_client::{Client, Epoch, ErrorKind, Progress, WriteOptions};
use phdfs_namenode::Timing;
use phdfs_tests::{Cluster, contents, quick_timing, wait_until};

use crate::{
    epochs::{read_epoch, store},
    faults::wait_until_healthy,
};

const FILE_BYTES: usize = 40_000;

/// Writes `/ds/0` and so on, two files to a block.
async fn store_blocks(client: &Client, blocks: u64, replication: u8) {
    let options = WriteOptions::default().replication(replication);
    let mut writer = client.writer("/ds", options).await.unwrap();
    for file in 0..2 * blocks {
        writer.add(&file.to_string(), contents(file, FILE_BYTES)).await.unwrap();
        if file % 2 == 1 {
            writer.flush().await.unwrap().into_result().unwrap();
        }
    }
    writer.finish().await.unwrap().into_result().unwrap();
}

async fn assert_holds(cluster: &Cluster, dataset: &str, files: impl Iterator<Item = u64>) {
    let client = cluster.client().await;
    for file in files {
        let read = client.read(&format!("{dataset}/{file}")).await.unwrap();
        assert!(read == contents(file, FILE_BYTES), "file {file} differs");
    }
}

async fn voters(client: &Client) -> Vec<u64> {
    let members = client.status().await.unwrap().namenodes;
    members.iter().filter(|member| member.is_voter).map(|member| member.id).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn one_namenode_grows_to_three_which_then_go_on_without_it() {
    let mut cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    store(&client, 100).await;
    assert!(client.remove_namenode(1).await.unwrap_err().to_string().contains("the only one"));

    // Both are in each other's config, and must not form a group of their own.
    let joining = [cluster.start_new_namenode().await, cluster.start_new_namenode().await];
    let error = client.add_namenode(9, &joining[0].1).await.unwrap_err();
    assert!(error.to_string().contains("has the id 2"), "{error}");
    for (id, address) in &joining {
        client.add_namenode(*id, address).await.unwrap();
    }
    assert_eq!(voters(&client).await, [1, 2, 3]);

    // Neither the client's config nor the datanode's names the new ones.
    client.remove_namenode(1).await.unwrap();
    assert_eq!(voters(&client).await, [2, 3]);
    cluster.stop_namenode(0).await;
    client.write("/later/file", "new").await.unwrap();
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 100);
}

#[tokio::test(flavor = "multi_thread")]
async fn namenodes_that_lost_their_disks_stay_out_and_are_replaced_under_new_ids() {
    let mut cluster = Cluster::start_with(3, 0, quick_timing()).await;
    let client = cluster.client().await;
    client.create_dir("/kept").await.unwrap();
    cluster.stop_all().await;
    let dirs: Vec<_> = cluster.namenodes.iter().map(|n| n.config.data_dir.clone()).collect();
    fs::rename(&dirs[1], cluster.dir().join("aside")).unwrap();
    fs::remove_dir_all(&dirs[2]).unwrap();

    // The two empty ones are a majority.
    for number in [1, 2, 0] {
        cluster.start_namenode(number).await;
    }
    for number in [1, 2] {
        let why = cluster.namenode_failure(number).await;
        assert!(why.contains("has lost the data that it had"), "{why}");
        cluster.stop_namenode(number).await;
    }
    fs::remove_dir_all(&dirs[1]).unwrap();
    fs::rename(cluster.dir().join("aside"), &dirs[1]).unwrap();
    cluster.start_namenode(1).await;

    let error = client.remove_namenode(2).await.unwrap_err();
    assert!(error.to_string().contains("no majority"), "{error}");
    client.remove_namenode(3).await.unwrap();
    let (id, address) = cluster.start_new_namenode().await;
    client.add_namenode(id, &address).await.unwrap();
    assert_eq!(voters(&client).await, [1, 2, 4]);
    cluster.stop_namenode(0).await;
    assert!(client.stat("/kept").await.is_ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_decommissioned_datanode_gives_away_even_its_only_replicas_and_gets_no_more() {
    let mut cluster = Cluster::start(2).await;
    let client = cluster.client().await;
    store_blocks(&client, 24, 1).await;
    let held = cluster.block_files(0).len();
    assert_eq!(client.decommission("nobody").await.unwrap_err().kind(), ErrorKind::NotFound);

    client.decommission("datanode-1").await.unwrap();
    let error = client.decommission("datanode-2").await.unwrap_err();
    assert!(error.to_string().contains("/ds needs 1"), "{error}");
    cluster.stop_namenode(0).await;
    cluster.start_all().await;
    client.wait_for_decommission("datanode-1", Progress::default()).await.unwrap();
    assert_eq!(cluster.block_files(1).len(), 24);
    for file in 0..8 {
        client.write(&format!("/ds/later-{file}"), "new").await.unwrap();
    }
    assert_eq!(cluster.block_files(0).len(), held);
    cluster.stop_datanode(0).await;
    assert_holds(&cluster, "/ds", 0..48).await;

    cluster.start_all().await;
    client.recommission("datanode-1").await.unwrap();
    wait_until("the surplus is trimmed", async || cluster.replicas() == 32).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rebalance_fills_a_new_datanode_but_never_puts_a_block_on_one_rack() {
    let mut cluster = Cluster::start(4).await;
    cluster.stop_all().await;
    for (host, rack) in cluster.datanodes.iter_mut().zip(["a", "b", "b", "b"]) {
        host.config.rack = rack.into();
    }
    cluster.start_namenode(0).await;
    cluster.start_datanode(0).await;
    cluster.start_datanode(1).await;
    let client = cluster.client().await;
    store_blocks(&client, 12, 2).await;
    cluster.start_all().await;

    client.rebalance(0, Progress::default()).await.unwrap();
    let held: Vec<_> = (0..4).map(|number| cluster.block_files(number).len()).collect();
    assert_eq!(held, [12, 4, 4, 4]);
    wait_until_healthy(&client).await;
    assert_holds(&cluster, "/ds", 0..24).await;
}

fn compacting_soon() -> Timing {
    Timing { compact_after: Duration::from_millis(300), ..quick_timing() }
}

#[tokio::test(flavor = "multi_thread")]
async fn files_written_one_by_one_are_merged_unasked_and_an_open_dataset_reads_on() {
    let mut cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    for file in 0..20 {
        client.write(&format!("/ds/{file}"), contents(file, FILE_BYTES)).await.unwrap();
    }
    let open = client.open_with("/ds", phdfs_client::OpenOptions::default().brief(true));
    let open = open.await.unwrap();
    cluster.stop_namenode(0).await;
    cluster.namenodes[0].config.timing = compacting_soon();
    cluster.start_all().await;

    wait_until("a merged block is written", async || cluster.replicas() == 21).await;
    for file in 0..20 {
        assert!(open.read(&file.to_string()).await.unwrap() == contents(file, FILE_BYTES));
    }
    drop(open);
    wait_until("the tiny blocks are freed", async || cluster.replicas() == 1).await;
    assert_holds(&cluster, "/ds", 0..20).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn deleted_files_are_reclaimed_unasked_once_no_snapshot_keeps_them() {
    let cluster = Cluster::start_with(1, 1, compacting_soon()).await;
    let client = cluster.client().await;
    for dataset in ["/held", "/free"] {
        let mut writer = client.writer(dataset, WriteOptions::default()).await.unwrap();
        for file in 0..10 {
            writer.add(&file.to_string(), contents(file, FILE_BYTES)).await.unwrap();
        }
        writer.finish().await.unwrap().into_result().unwrap();
    }
    client.create_snapshot("/held", "v1").await.unwrap();
    let stored = async |dataset| client.dataset_info(dataset).await.unwrap().used_bytes as usize;
    for (dataset, file) in ["/held", "/free"].iter().flat_map(|d| (1..10).map(move |f| (d, f))) {
        client.remove(&format!("{dataset}/{file}")).await.unwrap();
    }
    wait_until("/free has shrunk", async || stored("/free").await == FILE_BYTES).await;
    assert_eq!(stored("/held").await, 10 * FILE_BYTES);
    assert_holds(&cluster, "/held@v1", 0..10).await;

    client.delete_snapshot("/held", "v1").await.unwrap();
    wait_until("/held has shrunk", async || stored("/held").await == FILE_BYTES).await;
    assert_holds(&cluster, "/held", 0..1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn only_an_empty_directory_is_removed_as_one() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    client.write("/ds/dir/file", "x").await.unwrap();
    client.create_snapshot("/ds", "v1").await.unwrap();
    for (path, kind) in [
        ("/ds", ErrorKind::NotEmpty),
        ("/ds/dir", ErrorKind::NotEmpty),
        ("/ds/dir/file", ErrorKind::NotDirectory),
        ("/ds/none", ErrorKind::NotFound),
    ] {
        assert_eq!(client.remove_dir(path).await.unwrap_err().kind(), kind, "{path}");
    }
    client.remove("/ds/dir/file").await.unwrap();
    client.remove_dir("/ds/dir").await.unwrap();
    assert_eq!(client.stat("/ds/dir").await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_first_namenode_that_comes_back_empty_and_alone_in_its_config_gives_up() {
    let mut cluster = Cluster::start(0).await;
    let client = cluster.client().await;
    for _ in 0..2 {
        let (id, address) = cluster.start_new_namenode().await;
        client.add_namenode(id, &address).await.unwrap();
    }
    cluster.stop_namenode(0).await;
    fs::remove_dir_all(&cluster.namenodes[0].config.data_dir).unwrap();
    cluster.start_namenode(0).await;
    assert!(cluster.namenode_failure(0).await.contains("has lost the data that it had"));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_only_a_backup_keeps_is_checked_and_repaired() {
    let cluster = Cluster::start(2).await;
    let client = cluster.client().await;
    client.write("/ds/file", "x").await.unwrap();
    client.backup(cluster.dir().join("backup"), Duration::from_secs(3600)).await.unwrap();
    client.remove_all("/ds").await.unwrap();
    assert_eq!(client.check("/").await.unwrap().blocks, 1);
    fs::remove_file(&cluster.block_files(0)[0]).unwrap();
    wait_until("the replica is made again", async || cluster.replicas() == 2).await;
}
