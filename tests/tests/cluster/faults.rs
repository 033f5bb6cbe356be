//! Dead nodes, damaged replicas and vanished writers.

use std::{fs, os::unix::fs::FileExt, path::Path, time::Duration};

use phdfs_client::{Client, Epoch, ErrorKind, Metadata, WriteOptions};
use phdfs_namenode::Timing;
use phdfs_tests::{Cluster, contents, quick_timing, wait_until};

use crate::epochs::{assert_is_intact, read_epoch, store};

/// Flips a bit in the middle of `needle`.
pub fn damage(block: &Path, needle: &[u8]) {
    let mut bytes = fs::read(block).unwrap();
    let at = bytes.windows(needle.len()).position(|window| window == needle).unwrap();
    bytes[at + needle.len() / 2] ^= 4;
    fs::write(block, bytes).unwrap();
}

pub async fn wait_until_healthy(client: &Client) {
    wait_until("the cluster is healthy", async || client.check("/").await.unwrap().is_healthy())
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_finds_the_one_sound_replica_or_names_the_file() {
    let cluster = Cluster::start(3).await;
    let client = cluster.client().await;
    store(&client, 40).await;
    // File N is sound only on datanode N, and file 3 nowhere.
    for datanode in 0..3 {
        for n in (0..4).filter(|&n| n != datanode) {
            damage(&cluster.block_files(datanode)[0], &contents(n as u64, 1000));
        }
    }
    let dataset = client.open("/ds").await.unwrap();
    let mut samples = dataset.epoch(&Epoch::new(0)).unwrap();
    let (mut sound, mut errors) = (0, Vec::new());
    while let Some(sample) = samples.next().await {
        match sample.inspect(assert_is_intact) {
            Ok(_) => sound += 1,
            Err(error) => errors.push(error),
        }
    }
    assert_eq!((sound, errors.len()), (39, 1));
    errors.push(client.read("/ds/3/3").await.unwrap_err());
    errors.push(client.read_range("/ds/3/3", 0..10).await.unwrap_err());
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Corrupt);
        assert!(error.to_string().starts_with("cannot read /ds/3/3: "), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_entry_that_is_damaged_or_cut_short_fails_only_the_ranges_that_it_must() {
    const MIB: u64 = 1 << 20;
    let expected = phdfs_tests::contents(1, 4 << 20);
    for is_cut in [false, true] {
        let cluster = Cluster::start(1).await;
        let client = cluster.client().await;
        client.write("/ds/long", &expected).await.unwrap();
        let file = client.stored_file("/ds/long").await.unwrap();
        // The datanode's buffers then hold the right bytes, and must not send those again.
        assert!(file.read_range(3 * MIB..).await.unwrap() == expected[3 << 20..]);
        let block = fs::File::options().write(true).open(&cluster.block_files(0)[0]).unwrap();
        match is_cut {
            true => block.set_len(7 * MIB / 2).unwrap(),
            false => block.write_all_at(b"damage", 7 * MIB / 2).unwrap(),
        }
        assert!(file.read_range(MIB..3 * MIB).await.unwrap() == expected[1 << 20..3 << 20]);
        for start in [3 * MIB, 0, 3 * MIB + 1] {
            let error = file.read_range(start..).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt, "{error}");
            assert!(error.to_string().starts_with("cannot read /ds/long: "), "{error}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_that_are_cut_short_or_removed_are_passed_over() {
    let cluster = Cluster::start(3).await;
    let client = cluster.client().await;
    store(&client, 600).await;
    for block in cluster.block_files(0) {
        fs::File::options().write(true).open(block).unwrap().set_len(9000).unwrap();
    }
    cluster.block_files(1).iter().for_each(|block| fs::remove_file(block).unwrap());
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 600);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_epoch_goes_on_in_order_without_the_namenode_and_two_of_three_datanodes() {
    let mut cluster = Cluster::start(3).await;
    let client = Client::connect(cluster.config().memory_budget(256 << 10)).await.unwrap();
    store(&client, 1000).await;
    let (dataset, epoch) = (client.open("/ds").await.unwrap(), Epoch::new(2));
    let mut samples = dataset.epoch(&epoch).unwrap();
    for (step, expected) in dataset.order(&epoch).unwrap().iter().enumerate() {
        match step {
            100 => cluster.stop_namenode(0).await,
            200 => cluster.stop_datanode(0).await,
            500 => cluster.stop_datanode(2).await,
            _ => {}
        }
        let sample = samples.next().await.unwrap().inspect(assert_is_intact).unwrap();
        assert_eq!(sample.index(), expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_epoch_goes_on_in_order_while_the_leader_dies_and_all_namenodes_restart() {
    let mut cluster = Cluster::start_with(3, 1, quick_timing()).await;
    let client = Client::connect(cluster.config().memory_budget(256 << 10)).await.unwrap();
    store(&client, 2000).await;
    let (dataset, epoch) = (client.open("/ds").await.unwrap(), Epoch::new(2));
    let status = client.status().await.unwrap();
    let leader = status.namenodes.iter().position(|node| node.address == status.leader).unwrap();
    let mut samples = dataset.epoch(&epoch).unwrap();
    for (step, expected) in dataset.order(&epoch).unwrap().iter().enumerate() {
        match step {
            100 => cluster.stop_namenode(leader).await,
            // From here on only the reader's pin keeps the blocks, and it must outlast the restart.
            400 => client.remove_all("/ds").await.unwrap(),
            700 | 701 => cluster.stop_namenode((leader + step - 699) % 3).await,
            1200 => cluster.start_all().await,
            _ => {}
        }
        let sample = samples.next().await.unwrap().inspect(assert_is_intact).unwrap();
        assert_eq!(sample.index(), expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_goes_round_a_dead_datanode_and_is_repaired_when_it_returns() {
    let mut cluster = Cluster::start(3).await;
    let client = cluster.client().await;
    cluster.stop_datanode(1).await;
    store(&client, 600).await;
    assert_eq!(client.check("/ds").await.unwrap().under_replicated, 3);
    cluster.start_datanode(1).await;
    wait_until_healthy(&client).await;
    cluster.stop_datanode(0).await;
    cluster.stop_datanode(2).await;
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 600);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_cannot_reach_two_datanodes_fails_and_leaves_nothing() {
    let mut cluster = Cluster::start(2).await;
    let client = Client::connect(cluster.config().timeout(Duration::from_secs(3))).await.unwrap();
    cluster.stop_datanode(1).await;
    assert_eq!(client.write("/ds/a", "a").await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(client.stat("/ds/a").await.unwrap_err().kind(), ErrorKind::NotFound);
    wait_until("no replica is left", async || cluster.replicas() == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_datanode_is_replaced_and_replication_can_be_lowered_and_raised() {
    let mut cluster = Cluster::start(4).await;
    let client = cluster.client().await;
    store(&client, 1200).await;
    assert_eq!(cluster.replicas(), 15);
    cluster.stop_datanode(3).await;
    wait_until("the others hold everything", async || {
        (0..3).all(|n| cluster.block_files(n).len() == 5)
    })
    .await;
    cluster.start_datanode(3).await;
    for replication in [3, 1, 4] {
        client.set_replication("/ds", replication).await.unwrap();
        wait_until("the count is right", async || cluster.replicas() == 5 * replication as usize)
            .await;
        wait_until_healthy(&client).await;
        assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 1200);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_blocks_of_a_vanished_writer_go_to_the_trash_when_its_lease_ends() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    let options = WriteOptions::default().pile_bytes(4096).block_bytes(4096);
    let mut writer = client.writer("/ds", options).await.unwrap();
    writer.add("kept", "kept").await.unwrap();
    writer.create("big", Metadata::default()).unwrap().write(&[7; 13_000]).await.unwrap();
    assert_eq!(writer.flush().await.unwrap().files, 1);
    assert_eq!(cluster.replicas(), 4);
    drop(writer);
    wait_until("only the finished file's block is left", async || cluster.replicas() == 1).await;
    assert_eq!(client.read("/ds/kept").await.unwrap(), "kept");
    let disks = cluster.datanodes[0].config.disks.iter();
    assert_eq!(disks.flat_map(|disk| disk.join("trash").read_dir().unwrap()).count(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn datanodes_delete_nothing_for_a_namenode_that_has_lost_its_disk() {
    let mut cluster = Cluster::start(1).await;
    store(&cluster.client().await, 300).await;
    cluster.stop_namenode(0).await;
    let data_dir = cluster.namenodes[0].config.data_dir.clone();
    fs::rename(&data_dir, cluster.dir().join("saved")).unwrap();
    cluster.start_all().await;
    let client = cluster.client().await;
    assert_eq!(client.status().await.unwrap().datanodes[0].blocks, 2);
    // Once a dead datanode has been noticed, every kind of chore has had its turn.
    cluster.stop_datanode(0).await;
    wait_until("it is dead", async || !client.status().await.unwrap().datanodes[0].is_live).await;
    cluster.start_all().await;
    assert_eq!(cluster.replicas(), 2);

    cluster.stop_namenode(0).await;
    cluster.namenodes[0].config.data_dir = cluster.dir().join("saved");
    cluster.start_all().await;
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 300);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_namenode_that_missed_more_than_the_log_keeps_catches_up_and_can_lead() {
    let timing = Timing { lease: Duration::from_secs(60), ..quick_timing() };
    let mut cluster = Cluster::start_with(3, 1, timing).await;
    let client = cluster.client().await;
    cluster.stop_namenode(2).await;
    store(&client, 300).await;
    let dirs = (0..1000).map(|n| format!("/many/{n}")).collect::<Vec<_>>();
    for batch in dirs.chunks(100) {
        futures::future::try_join_all(batch.iter().map(|dir| client.create_dir_all(dir)))
            .await
            .unwrap();
    }
    cluster.start_namenode(2).await;
    // Now nothing can be committed until the returned member has caught up.
    cluster.stop_namenode(0).await;
    client.create_dir("/last").await.unwrap();
    // And now it alone has the newest entry, so only it can be elected.
    cluster.stop_namenode(1).await;
    cluster.start_namenode(0).await;
    assert_eq!(
        client.status().await.unwrap().leader,
        cluster.namenodes[2].config.listen.to_string()
    );
    assert_eq!(client.usage("/").await.unwrap().dirs, 3 + 7 + 1000);
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 300);
}

#[tokio::test(flavor = "multi_thread")]
async fn get_goes_on_past_a_lost_block_and_stops_when_the_cluster_is_down() {
    let mut cluster = Cluster::start(1).await;
    let client = Client::connect(cluster.config().timeout(Duration::from_secs(3))).await.unwrap();
    client.write("/ds/a", "lost").await.unwrap();
    fs::remove_file(&cluster.block_files(0)[0]).unwrap();
    client.write("/ds/b", "kept").await.unwrap();
    let report = client.get("/ds", cluster.dir().join("1"), Default::default()).await.unwrap();
    assert_eq!((report.files, report.failures.len()), (1, 1));

    cluster.stop_datanode(0).await;
    let error = client.get("/ds", cluster.dir().join("2"), Default::default()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
}
