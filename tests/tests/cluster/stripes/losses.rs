//! Reading and repairing when datanodes or bytes are lost.

use phdfs_client::{ErrorKind, PutOptions, Right};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn every_pair_of_six_datanodes_can_be_destroyed_and_is_rebuilt_byte_for_byte() {
    let (mut cluster, client) = encoded(6).await;
    wait_for_stripes(&cluster, "4+2").await;
    let (before, found) = (contents_on_disk(&cluster), redundancy(&client).await);
    assert_eq!((found.code.as_deref(), found.failures_tolerated), (Some("4+2"), Some(2)));
    assert!(found.disk_bytes < found.data_bytes * 18 / 10, "{found:?}");
    for (a, b) in (0..6).flat_map(|a| (0..a).map(move |b| (a, b))) {
        destroy(&mut cluster, a).await;
        destroy(&mut cluster, b).await;
        assert_has_all_files(&cluster.client().await, "/ds").await;
        cluster.start_all().await;
        wait_until("the blocks are rebuilt", async || contents_on_disk(&cluster) == before).await;
        wait_for_stripes(&cluster, "4+2").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn spare_datanodes_take_the_place_of_lost_ones() {
    let (mut cluster, client) = encoded(8).await;
    let before = contents_on_disk(&cluster);
    destroy(&mut cluster, 0).await;
    destroy(&mut cluster, 1).await;
    wait_until("the blocks are rebuilt", async || contents_on_disk(&cluster) == before).await;
    wait_for_stripes(&cluster, "4+2").await;
    assert_eq!(redundancy(&client).await.failures_tolerated, Some(2));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_lost_datanode_shows_and_a_third_gives_errors_that_name_the_files() {
    let (mut cluster, client) = encoded(6).await;
    // Those that hold the first stripe's data, so that some files must go with them.
    let (stripe, blocks) =
        (stripes(&cluster).into_iter().max_by_key(|s| s.shards.len()).unwrap(), on_disk(&cluster));
    for (shard, tolerated) in stripe.shards.iter().zip([Some(1), Some(0), None]) {
        destroy(&mut cluster, blocks[&shard.block][0].0).await;
        wait_until("the loss shows", async || {
            redundancy(&client).await.failures_tolerated == tolerated
        })
        .await;
        let (health, found) = (
            client.check("/ds").await.unwrap(),
            client.verify("/ds", Progress::default()).await.unwrap(),
        );
        assert!(!health.is_healthy() && !found.is_sound());
        assert_eq!(
            (health.missing == 0, found.lost.is_empty()),
            (tolerated.is_some(), tolerated.is_some())
        );
    }
    let lost = client.verify("/ds", Progress::default()).await.unwrap().lost;
    let hasty =
        Client::connect(cluster.config().timeout(Duration::from_millis(1500))).await.unwrap();
    let reads = (0..FILES).map(file).map(async |(name, bytes)| {
        let path = format!("/ds/{name}");
        match hasty.read_range(&path, ..).await {
            Ok(found) => assert!(found == bytes && !lost.contains(&path), "{path}"),
            Err(error) => {
                assert!(error.to_string().contains(&path) && lost.contains(&path), "{error}");
                assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
            }
        }
    });
    futures::future::join_all(reads).await;
    let survivor = stripe.shards[3].block;
    wait_until("what is left has replicas", async || on_disk(&cluster)[&survivor].len() == 3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_user_reads_an_open_dataset_with_no_namenode_and_two_datanodes_down() {
    let (mut cluster, client) = encoded(6).await;
    let user = crate::rights::add(&cluster, "reader").await;
    client.set_right("/ds", "reader", Some(Right::Read)).await.unwrap();
    let dataset = user.open("/ds").await.unwrap();
    cluster.stop_namenode(0).await;
    cluster.stop_datanode(2).await;
    cluster.stop_datanode(5).await;
    let (mut samples, mut count) = (dataset.epoch(&Epoch::new(0)).unwrap(), 0);
    while let Some(sample) = samples.next().await.transpose().unwrap() {
        assert!(sample.data()[..] == file(sample.index() as u64).1);
        count += 1;
    }
    assert_eq!(count, FILES);
}

#[tokio::test(flavor = "multi_thread")]
async fn silent_damage_to_a_source_gives_no_wrong_byte_and_is_repaired() {
    let (mut cluster, client) = encoded(6).await;
    let (before, blocks) = (contents_on_disk(&cluster), on_disk(&cluster));
    cluster.stop_datanode(0).await;
    for files in blocks.values().filter(|files| files[0].0 == 1) {
        (600..fs::metadata(&files[0].1).unwrap().len() as usize - 1000)
            .step_by(3001)
            .for_each(|at| flip(&files[0].1, at));
    }
    assert_has_all_files(&client, "/ds").await;
    cluster.start_all().await;
    assert!(client.verify("/ds", Progress::default()).await.unwrap().lost.is_empty());
    wait_until("the blocks are repaired", async || contents_on_disk(&cluster) == before).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stripe_whose_every_member_is_damaged_in_another_place_is_read_and_repaired() {
    let (cluster, client) = encoded(6).await;
    let (before, blocks) = (contents_on_disk(&cluster), on_disk(&cluster));
    let stripe = stripes(&cluster)
        .into_iter()
        .max_by_key(|stripe| (stripe.shards.len(), stripe.shards[0].end))
        .unwrap();
    // Headers are not coded, and no entry meets more than two of the others.
    for (block, offset) in stripe.blocks().zip([600, 300, 150_000, 400, 150_000, 700]) {
        flip(&blocks[&block][0].1, offset);
    }
    assert_has_all_files(&client, "/ds").await;
    let found = client.verify("/ds", Progress::default()).await.unwrap();
    assert!(!found.damaged_replicas.is_empty() && found.lost.is_empty(), "{found:?}");
    wait_until("the blocks are repaired", async || contents_on_disk(&cluster) == before).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_replica_is_neither_coded_nor_kept() {
    let cluster = Cluster::start_with(1, 6, timing()).await;
    let client = cluster.client().await;
    store(&client, 0..FILES).await;
    let before = contents_on_disk(&cluster);
    on_disk(&cluster).values().flat_map(|files| &files[1..]).for_each(|(_, path)| flip(path, 700));
    encode(&client, 4, 2).await;
    wait_for_stripes(&cluster, "4+2").await;
    let after = contents_on_disk(&cluster);
    assert!(before.iter().all(|(block, bytes)| after[block] == *bytes));
    assert!(client.verify("/ds", Progress::default()).await.unwrap().is_sound());
}

#[tokio::test(flavor = "multi_thread")]
async fn one_block_down_and_any_two_others_damaged_are_within_a_code_of_three() {
    let timing = Timing { repair_after: Duration::from_secs(3600), ..timing() };
    let mut cluster = Cluster::start_with(1, 7, timing).await;
    let client = cluster.client().await;
    for n in 0..4 {
        client.write(&format!("/ds/{n}"), contents(n, 5000)).await.unwrap();
    }
    encode(&client, 4, 3).await;
    let (dataset, blocks, stripe) =
        (client.open("/ds").await.unwrap(), on_disk(&cluster), stripes(&cluster).remove(0));
    let at = |member: usize| &blocks[&stripe.shards[member].block][0];
    // With no namenode, nothing is repaired.
    cluster.stop_namenode(0).await;
    cluster.stop_datanode(at(0).0).await;
    for pair in (1..7).flat_map(|a| (1..a).map(move |b| [a, b])) {
        pair.iter().for_each(|&member| flip(&at(member).1, 600));
        for n in 0..4 {
            assert!(dataset.read(&n.to_string()).await.unwrap() == contents(n, 5000), "{pair:?}");
        }
        pair.iter().for_each(|&member| flip(&at(member).1, 600));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_too_many_damaged_members_lose_is_stored_again() {
    let cluster = Cluster::start_with(1, 3, timing()).await;
    let (client, source) = (cluster.client().await, cluster.dir().join("source"));
    fs::create_dir(&source).unwrap();
    fs::write(source.join("file"), contents(1, 5000)).unwrap();
    let options = PutOptions::default().write(WriteOptions::default().overwrite(true));
    let put = async || {
        client.put(&source, "/ds", options.clone()).await.unwrap().into_result().unwrap().files
    };
    put().await;
    encode(&client, 2, 1).await;
    assert_eq!(put().await, 0);
    on_disk(&cluster).values().for_each(|files| flip(&files[0].1, 600));
    assert_eq!(client.verify("/ds", Progress::default()).await.unwrap().lost, ["/ds/file"]);
    wait_until("the file is stored again", async || put().await == 1).await;
    assert!(client.read("/ds/file").await.unwrap() == contents(1, 5000));
}
