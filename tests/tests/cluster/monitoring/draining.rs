//! Stopping a node that is in use.

use std::time::Duration;

use phdfs_client::{Client, Epoch, WriteOptions};
use phdfs_common::{
    format::{BlockHeader, BlockTail},
    ids::{BlockId, DatasetId, NodeId},
    transport::{Credentials, Dialer, TlsFiles, Upload},
    wire::Peer,
};
use phdfs_datanode::Datanode;
use phdfs_namenode::{Namenode, Timing};
use phdfs_tests::{Cluster, contents, quick_timing, wait_until};

use super::{get, metric, wait_until_ready};
use crate::epochs::{assert_is_intact, store};

/// The harness's nodes cannot be drained, so these take their places.
async fn take_namenode(cluster: &mut Cluster, number: usize) -> Namenode {
    cluster.stop_namenode(number).await;
    let node = Namenode::start(cluster.namenodes[number].config.clone()).await.unwrap();
    wait_until_ready(node.address()).await;
    node
}

async fn take_datanode(cluster: &mut Cluster, number: usize) -> Datanode {
    cluster.stop_datanode(number).await;
    let node = Datanode::start(cluster.datanodes[number].config.clone()).await.unwrap();
    wait_until_ready(node.address()).await;
    node
}

#[tokio::test(flavor = "multi_thread")]
async fn a_draining_datanode_finishes_its_block_and_is_given_no_other() {
    let mut cluster = Cluster::start(3).await;
    let node = take_datanode(&mut cluster, 0).await;
    let (address, client) = (node.address(), cluster.client().await);
    let credentials = Credentials::load(&TlsFiles::in_dir(&cluster.dir().join("admin"))).unwrap();
    let (id, dialer) = (credentials.identity().cluster, Dialer::new(credentials));
    let begin = async |block| {
        let (dataset, dataset_name) = (DatasetId(1), "ds".to_owned().try_into().unwrap());
        let pipeline = [Peer { node: NodeId(0), address: address.to_string() }];
        let mut upload = Upload::start(&dialer, block, &pipeline).await;
        let format = BlockHeader::FORMAT;
        upload
            .send(BlockHeader { format, cluster: id, dataset, dataset_name, block }.encode())
            .await;
        upload
    };
    let finish = async |mut upload: Upload| {
        upload.send(BlockTail::default().finish()).await;
        upload.end().await;
        upload.written().await
    };
    let early = begin(BlockId(1)).await;
    let in_flight = async || metric(address, "phdfs_requests_in_flight").await;
    wait_until("the block is on its way", async || in_flight().await == 1.0).await;

    let draining = tokio::spawn(async move {
        node.drain().await;
        node.stop().await;
    });
    let mut blocks = (2..).map(BlockId);
    wait_until("new blocks are refused", async || {
        !finish(begin(blocks.next().unwrap()).await).await.failed.is_empty()
    })
    .await;
    assert_eq!(get(address, "/ready").await, (503, "not ready: it is stopping\n".into()));
    assert_eq!(get(address, "/health").await.0, 200);
    let namenode = cluster.namenodes[0].config.listen;
    wait_until("the leader knows", async || get(namenode, "/").await.1.contains(">stopping<"))
        .await;
    // A pipeline through the draining datanode would mostly have to be allocated again.
    let allocations =
        async || metric(namenode, "phdfs_request_seconds_count{kind=\"Submit\"}").await;
    let mut calls = Vec::new();
    for n in 0..12 {
        let before = allocations().await;
        client.write(&format!("/ds/{n}"), "contents").await.unwrap();
        calls.push(allocations().await - before);
    }
    assert!(calls.iter().all(|&made| made == calls[0]), "{calls:?}");

    assert!(!draining.is_finished());
    let written = finish(early).await;
    assert_eq!((written.stored.len(), written.failed), (1, Vec::new()));
    draining.await.unwrap();
    assert!(cluster.block_files(0)[0].ends_with(format!("{}.blk", BlockId(1))));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drained_leader_has_handed_over_while_it_still_runs() {
    let mut cluster = Cluster::start_with(3, 0, quick_timing()).await;
    let mut nodes = Vec::new();
    for number in 0..3 {
        nodes.push(take_namenode(&mut cluster, number).await);
    }
    let client = cluster.client().await;
    let leader = client.status().await.unwrap().leader;
    let node = nodes.iter().find(|node| node.address().to_string() == leader).unwrap();
    let silent = async || metric(node.address(), "phdfs_silent_namenodes").await;
    wait_until("it hears from the others", async || silent().await == 0.0).await;
    node.drain().await;
    assert_eq!(metric(node.address(), "phdfs_leader").await, 0.0);
    client.create_dir("/ds").await.unwrap();
    assert_ne!(client.status().await.unwrap().leader, leader);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_epoch_and_one_writer_last_through_a_restart_of_every_node() {
    const STEP: usize = 300;
    let timing = Timing { lease: Duration::from_secs(120), ..quick_timing() };
    let mut cluster = Cluster::start_with(3, 3, timing).await;
    let (mut namenodes, mut datanodes) = (Vec::new(), Vec::new());
    for number in 0..3 {
        namenodes.push(take_namenode(&mut cluster, number).await);
        datanodes.push(take_datanode(&mut cluster, number).await);
    }
    // The budget is far less than the dataset, so the epoch fetches to its end.
    let client = Client::connect(cluster.config().memory_budget(1 << 20)).await.unwrap();
    store(&client, 12 * STEP).await;
    let dataset = client.open("/ds").await.unwrap();
    let mut samples = dataset.epoch(&Epoch::new(0)).unwrap();
    let options = WriteOptions::default().pile_bytes(16_000).block_bytes(64_000);
    let (mut writer, mut names) = (client.writer("/new", options).await.unwrap(), 0..);
    let mut work = async || {
        for n in names.by_ref().take(STEP) {
            assert_is_intact(&samples.next().await.unwrap().unwrap());
            writer.add(&format!("0/{n}"), contents(n, 1000)).await.unwrap();
        }
    };
    for (number, node) in namenodes.into_iter().enumerate() {
        tokio::join!(work(), node.drain());
        let restart = async {
            node.stop().await;
            cluster.start_namenode(number).await;
        };
        tokio::join!(work(), restart);
        wait_until_ready(cluster.namenodes[number].config.listen).await;
    }
    for (number, node) in datanodes.into_iter().enumerate() {
        tokio::join!(work(), node.drain());
        let restart = async {
            node.stop().await;
            cluster.start_datanode(number).await;
        };
        tokio::join!(work(), restart);
        wait_until_ready(cluster.datanodes[number].config.listen).await;
    }
    assert!(samples.next().await.is_none());
    assert_eq!(writer.finish().await.unwrap().files, 12 * STEP as u64);
    let written = client.open("/new").await.unwrap();
    assert_eq!(crate::epochs::read_epoch(&written, Epoch::new(0)).await.len(), 12 * STEP);
}
