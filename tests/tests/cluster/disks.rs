//! Disks that are unmounted, broken, replaced, added or full.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use phdfs_client::{Client, Epoch};
use phdfs_datanode::Datanode;
use phdfs_tests::{Cluster, wait_until};

use crate::{
    epochs::{read_epoch, store},
    faults::wait_until_healthy,
};

/// Leaves an empty directory where the disk was.
fn unmount(disk: &Path) {
    fs::rename(disk, disk.with_extension("unmounted")).unwrap();
    fs::create_dir(disk).unwrap();
}

/// Fails if anything was written to the mount point.
fn mount(disk: &Path) {
    fs::rename(disk.with_extension("unmounted"), disk).unwrap();
}

fn disks(cluster: &Cluster) -> [PathBuf; 2] {
    cluster.datanodes[0].config.disks.clone().try_into().unwrap()
}

fn blocks_on(disk: &Path) -> usize {
    phdfs_client::find_blocks(&disk.join("blocks")).map_or(0, |blocks| blocks.len())
}

async fn refusal_to_start(cluster: &Cluster) -> String {
    Datanode::start(cluster.datanodes[0].config.clone()).await.err().unwrap().to_string()
}

/// Writes two blocks, which is one for each disk that is in use.
async fn write_two(client: &Client, dir: &str) {
    for name in ["a", "b"] {
        client.write(&format!("/other/{dir}/{name}"), name).await.unwrap();
    }
}

async fn wait_until_missing(client: &Client, blocks: u64) {
    wait_until("the blocks are missed", async || {
        client.check("/").await.unwrap().missing == blocks
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unmounted_disk_is_left_alone_and_taken_back_when_it_is_mounted() {
    let mut cluster = Cluster::start(1).await;
    let (client, [first, second]) = (cluster.client().await, disks(&cluster));
    store(&client, 300).await;
    for is_running in [false, true] {
        let (lost, kept) = (blocks_on(&first), blocks_on(&second));
        if !is_running {
            cluster.stop_datanode(0).await;
        }
        unmount(&first);
        cluster.start_all().await;
        wait_until_missing(&client, lost as u64).await;
        write_two(&client, &is_running.to_string()).await;
        assert_eq!(blocks_on(&second), kept + 2);
        mount(&first);
        wait_until_healthy(&client).await;
    }
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 300);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_datanode_with_no_disk_mounted_does_not_start_until_one_is_marked_as_new() {
    let mut cluster = Cluster::start(2).await;
    let (client, [first, second]) = (cluster.client().await, disks(&cluster));
    store(&client, 300).await;
    cluster.stop_datanode(0).await;
    unmount(&first);
    fs::rename(&second, second.with_extension("unmounted")).unwrap();
    for listed in [vec![first.clone()], vec![first.clone(), second.clone()]] {
        cluster.datanodes[0].config.disks = listed;
        let why = refusal_to_start(&cluster).await;
        assert!(why.contains("may not be mounted") && why.contains("disk-1/new-disk"), "{why}");
        assert!(first.read_dir().unwrap().next().is_none() && !second.exists());
    }

    fs::write(first.join("new-disk"), "").unwrap();
    cluster.start_all().await;
    wait_until("the new disk is filled", async || blocks_on(&first) == 2).await;
    assert!(!first.join("new-disk").exists());
    // It is still the same datanode, so its other disk can come back. That has a second copy of a block.
    fs::write(second.with_extension("unmounted").join("incoming/0.part"), "").unwrap();
    mount(&second);
    wait_until("it is attached", async || !second.join("incoming/0.part").exists()).await;
    client.remove_all("/ds").await.unwrap();
    wait_until("every copy is deleted", async || cluster.replicas() == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disk_that_is_added_to_the_config_is_formatted_if_that_can_be_remembered() {
    let mut cluster = Cluster::start(1).await;
    let (client, [first, _]) = (cluster.client().await, disks(&cluster));
    let added = first.with_file_name("disk-3");
    cluster.stop_datanode(0).await;
    cluster.datanodes[0].config.disks = vec![added.clone()];
    cluster.datanodes[0].config.state_dir = Some("/proc/self/fdinfo".into());
    let why = refusal_to_start(&cluster).await;
    assert!(why.contains("set `state_dir`") && !added.exists(), "{why}");

    cluster.datanodes[0].config.state_dir = None;
    cluster.datanodes[0].config.disks.push(first);
    cluster.start_all().await;
    write_two(&client, "new").await;
    assert_eq!(blocks_on(&added), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_datanode_that_has_no_list_of_its_disks_formats_none_beside_those_in_use() {
    let mut cluster = Cluster::start(1).await;
    let (client, [first, second]) = (cluster.client().await, disks(&cluster));
    write_two(&client, "old").await;
    cluster.stop_datanode(0).await;
    fs::remove_file(first.with_file_name("datanode-1.disks")).unwrap();
    unmount(&first);
    for _ in 0..2 {
        cluster.start_datanode(0).await;
        cluster.stop_datanode(0).await;
    }
    mount(&first);
    cluster.start_all().await;
    assert_eq!((blocks_on(&first), blocks_on(&second)), (1, 1));
    assert_eq!(client.read("/other/old/a").await.unwrap(), "a");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_disk_does_not_keep_a_datanode_from_serving_its_other() {
    let (mut cluster, other) = tokio::join!(Cluster::start(1), Cluster::start(1));
    let (client, [first, second]) = (cluster.client().await, disks(&cluster));
    let foreign = fs::read(disks(&other)[0].join("identity")).unwrap();
    write_two(&client, "old").await;
    let faults =
        [("blocks", &b""[..]), ("identity", &foreign), ("identity", b"\xff"), ("authority", b"")];
    for (number, (name, bytes)) in faults.into_iter().enumerate() {
        cluster.stop_datanode(0).await;
        let (path, aside) = (first.join(name), cluster.dir().join("aside"));
        fs::rename(&path, &aside).unwrap();
        fs::write(&path, bytes).unwrap();
        cluster.start_all().await;
        let before = blocks_on(&second);
        write_two(&client, &number.to_string()).await;
        // A log position that cannot be read costs nothing else.
        assert_eq!(blocks_on(&second) - before, if name == "authority" { 1 } else { 2 }, "{name}");
        if bytes == b"\xff" {
            fs::write(first.join("new-disk"), "").unwrap();
            wait_until_healthy(&client).await;
        }
        cluster.stop_datanode(0).await;
        fs::remove_file(&path).unwrap();
        fs::rename(&aside, &path).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn full_disks_are_reported_as_full() {
    let mut cluster = Cluster::start(2).await;
    let client = Client::connect(cluster.config().timeout(Duration::from_secs(2))).await.unwrap();
    cluster.stop_datanode(0).await;
    cluster.datanodes[0].config.reserve = ByteSize::pib(1);
    cluster.start_all().await;
    let is_full = async || client.status().await.unwrap().datanodes[0].free_bytes == 0;
    wait_until("the namenode knows", is_full).await;
    let why = client.write("/ds/a", "a").await.unwrap_err().to_string();
    assert!(why.contains("are full, which leaves 1 of the 2"), "{why}");
}
