//! Encoding, turning it back, and changing an encoded dataset or its cluster.

use phdfs_client::{CompactOptions, ErrorKind};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_code_that_the_cluster_cannot_hold_is_refused() {
    let (_cluster, client) = encoded(6).await;
    let error = client.encode("/ds", 6, 3).await.unwrap_err();
    assert!(error.to_string().contains("6+3 needs 9 datanodes"), "{error}");
    assert_eq!(client.encode("/ds", 4, 0).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(client.encode("/none", 4, 2).await.unwrap_err().kind(), ErrorKind::NotFound);
    let error = client.decommission("datanode-1").await.unwrap_err();
    assert!(error.to_string().contains("/ds needs 6"), "{error}");
    assert_eq!(redundancy(&client).await.code.as_deref(), Some("4+2"));

    // What only undo keeps need only stay readable.
    client.set_undo("/ds", Some(Duration::from_secs(3600))).await.unwrap();
    client.remove_all("/ds").await.unwrap();
    client.decommission("datanode-1").await.unwrap();
    client.wait_for_decommission("datanode-1", Progress::default()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn later_writes_are_encoded_the_code_can_change_and_replication_turns_it_back() {
    let mut cluster = Cluster::start_with(1, 6, timing()).await;
    let client = cluster.client().await;
    for files in [0..10, 10..20, 20..FILES] {
        let is_first = files.start == 0;
        store(&client, files).await;
        if is_first {
            client.encode("/ds", 4, 2).await.unwrap();
        }
        wait_for_stripes(&cluster, "4+2").await;
    }
    encode(&client, 3, 1).await;
    wait_for_stripes(&cluster, "3+1").await;
    assert_eq!(redundancy(&client).await.failures_tolerated, Some(1));

    destroy(&mut cluster, 0).await;
    client.set_replication("/ds", 2).await.unwrap();
    client.wait_for_replicas("/ds", Progress::default()).await.unwrap();
    wait_until("only replicas are left", async || {
        stripes(&cluster).is_empty() && on_disk(&cluster).values().all(|files| files.len() == 2)
    })
    .await;
    assert_eq!(redundancy(&client).await.code, None);
    assert_has_all_files(&client, "/ds").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_block_with_no_files_stays_while_its_stripe_needs_it() {
    let timing = Timing { encode_after: Duration::from_secs(3600), ..timing() };
    let mut cluster = Cluster::start_with(1, 6, timing).await;
    let client = cluster.client().await;
    for n in 0..4 {
        client.write(&format!("/ds/{n}"), contents(n, 5000)).await.unwrap();
    }
    encode(&client, 4, 2).await;
    for n in 0..3 {
        client.remove(&format!("/ds/{n}")).await.unwrap();
    }
    wait_until("the piles are freed", async || client.status().await.unwrap().piles == 1).await;
    for node in 0..6 {
        cluster.stop_datanode(node).await;
        assert!(cluster.client().await.read("/ds/3").await.unwrap() == contents(3, 5000));
        cluster.start_all().await;
    }
    assert_eq!(cluster.replicas(), 6);

    // Asking again regroups at once.
    encode(&client, 4, 2).await;
    wait_until("one block and its parity are left", async || cluster.replicas() == 3).await;
    client.remove("/ds/3").await.unwrap();
    wait_until("nothing is left", async || cluster.replicas() == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn snapshots_and_undo_keep_encoded_blocks_and_compaction_frees_them() {
    let (mut cluster, client) = encoded(6).await;
    client.set_undo("/ds", Some(Duration::from_secs(3600))).await.unwrap();
    client.remove_all("/ds").await.unwrap();
    cluster.stop_datanode(3).await;
    client.undelete("/ds").await.unwrap().into_result().unwrap();
    assert_has_all_files(&client, "/ds").await;

    client.create_snapshot("/ds", "all").await.unwrap();
    client.set_undo("/ds", Some(Duration::ZERO)).await.unwrap();
    for n in (0..FILES).filter(|n| n % 5 != 0) {
        client.remove(&format!("/ds/{}", file(n).0)).await.unwrap();
    }
    let options = CompactOptions::default().write(small_blocks());
    assert!(client.compact("/ds", options).await.unwrap().failures.is_empty());
    assert_has_all_files(&client, "/ds@all").await;

    cluster.start_all().await;
    client.delete_snapshot("/ds", "all").await.unwrap();
    let left: usize = (0..FILES).step_by(5).map(|n| file(n).1.len()).sum();
    wait_until("the dead bytes are gone", async || {
        client.drop_idle_pins("/ds").await.unwrap();
        redundancy(&client).await.data_bytes < 2 * left as u64
    })
    .await;
    wait_for_stripes(&cluster, "4+2").await;
    for (name, bytes) in (0..FILES).step_by(5).map(file) {
        assert!(client.read(&format!("/ds/{name}")).await.unwrap() == bytes);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn stripes_spread_over_racks_and_stay_so_when_datanodes_come_and_go() {
    let mut cluster = Cluster::start_with(1, 9, timing()).await;
    cluster.stop_all().await;
    for (node, host) in cluster.datanodes.iter_mut().enumerate() {
        host.config.rack = format!("rack-{}", node % 3);
    }
    cluster.start_all().await;
    let client = cluster.client().await;
    client.decommission("datanode-9").await.unwrap();
    store(&client, 0..FILES).await;
    encode(&client, 4, 2).await;
    let assert_spread = |cluster: &Cluster| {
        let blocks = on_disk(cluster);
        for (stripe, rack) in
            stripes(cluster).iter().flat_map(|stripe| (0..3).map(move |rack| (stripe, rack)))
        {
            let there = stripe.blocks().filter(|block| blocks[block][0].0 % 3 == rack);
            assert!(there.count() <= stripe.shards.len().div_ceil(3));
        }
    };
    assert_spread(&cluster);

    client.recommission("datanode-9").await.unwrap();
    client.rebalance(0, Progress::default()).await.unwrap();
    wait_for_stripes(&cluster, "4+2").await;
    assert!(!cluster.block_files(8).is_empty());
    assert_spread(&cluster);

    client.decommission("datanode-1").await.unwrap();
    client.wait_for_decommission("datanode-1", Progress::default()).await.unwrap();
    destroy(&mut cluster, 0).await;
    assert_eq!(
        on_disk(&cluster).len(),
        stripes(&cluster).iter().map(|s| s.shards.len()).sum::<usize>()
    );
    wait_for_stripes(&cluster, "4+2").await;
    assert_spread(&cluster);
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_for_an_encoding_does_not_wait_for_what_is_written_meanwhile() {
    let timing = Timing { encode_after: Duration::from_secs(3600), ..timing() };
    let cluster = Cluster::start_with(1, 6, timing).await;
    let client = cluster.client().await;
    store(&client, 0..FILES).await;
    let blocks = on_disk(&cluster).len();
    client.encode("/ds", 4, 2).await.unwrap();
    client.write("/ds/later", "x").await.unwrap();
    client.wait_for_encoding("/ds", Progress::default()).await.unwrap();
    assert_eq!(stripes(&cluster).iter().map(|stripe| stripe.data().len()).sum::<usize>(), blocks);
}
