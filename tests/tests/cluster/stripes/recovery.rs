//! Stripes when the namenodes are lost, or the whole cluster.

use phdfs_client::{extract_blocks, find_blocks};

use super::*;
use crate::recovery::lose_namenodes;

async fn recover(cluster: &Cluster) -> Client {
    let client = cluster.client().await;
    let recovered = client.recover(Progress::default()).await.unwrap();
    assert!(recovered.failures.is_empty() && recovered.unfinished.is_none(), "{recovered:?}");
    client
}

#[tokio::test(flavor = "multi_thread")]
async fn the_blocks_of_four_datanodes_give_back_the_files_and_the_stripes() {
    let (mut cluster, _) = encoded(6).await;
    let before = contents_on_disk(&cluster);
    lose_namenodes(&mut cluster).await;
    destroy(&mut cluster, 1).await;
    destroy(&mut cluster, 4).await;
    cluster.start_all().await;
    let client = recover(&cluster).await;
    assert_has_all_files(&client, "/ds").await;
    wait_for_stripes(&cluster, "4+2").await;
    let after = contents_on_disk(&cluster);
    // A stripe that has lost all its parity is made anew.
    assert!(
        before
            .iter()
            .all(|(block, bytes)| after.get(block).map_or(bytes[8] == 3, |now| now == bytes))
    );
}

async fn restore(cluster: &mut Cluster, backup: &std::path::Path) {
    lose_namenodes(cluster).await;
    phdfs_namenode::restore(&cluster.namenodes[0].config, backup).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_from_before_the_encoding_finds_the_stripes_and_what_only_they_have() {
    let mut cluster = Cluster::start_with(1, 6, timing()).await;
    let (client, backup) = (cluster.client().await, cluster.dir().join("backup"));
    store(&client, 0..FILES).await;
    client.backup(&backup, Duration::from_secs(3600)).await.unwrap();
    // Blocks of like sizes, which share stripes with the earlier ones.
    store(&client, FILES..2 * FILES).await;
    encode(&client, 4, 2).await;
    restore(&mut cluster, &backup).await;
    destroy(&mut cluster, 2).await;
    cluster.start_all().await;
    let client = recover(&cluster).await;
    assert_has_all_files(&client, "/ds").await;
    for (name, bytes) in (FILES..2 * FILES).map(file) {
        assert!(client.read(&format!("/lost+found/ds/{name}")).await.unwrap() == bytes);
    }
    wait_until("all is safe again", async || {
        let all = client.redundancy("/").await.unwrap();
        all.iter().all(|one| (one.failures_tolerated, one.blocks_to_encode) == (Some(2), 0))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recovery_that_is_run_again_still_has_the_blocks_that_only_parity_gives() {
    let (mut cluster, _) = encoded(6).await;
    let has_large_file = |(_, files): &(_, Vec<(usize, PathBuf)>)| {
        let bytes = fs::read(&files[0].1).unwrap();
        bytes[8] != 3 && bytes.windows(5).any(|name| name == b"0/007")
    };
    let node = on_disk(&cluster).into_iter().find(has_large_file).unwrap().1[0].0;
    lose_namenodes(&mut cluster).await;
    cluster.start_all().await;
    let client = cluster.client().await;
    cluster.stop_datanode(node).await;
    wait_until("the namenode misses it", async || {
        client.status().await.unwrap().datanodes.iter().any(|node| !node.is_live)
    })
    .await;
    assert!(client.recover(Progress::default()).await.unwrap().unfinished.is_some());
    let forced = client.recover_anyway(Progress::default()).await.unwrap();
    assert!(forced.failures.is_empty(), "{forced:?}");
    assert_has_all_files(&client, "/ds").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_with_stripes_that_were_regrouped_since_gives_way_to_those_on_disk() {
    let (mut cluster, client) = encoded(6).await;
    let backup = cluster.dir().join("backup");
    client.backup(&backup, Duration::from_secs(3600)).await.unwrap();
    encode(&client, 3, 2).await;
    wait_for_stripes(&cluster, "3+2").await;
    restore(&mut cluster, &backup).await;
    destroy(&mut cluster, 2).await;
    cluster.start_all().await;
    assert_has_all_files(&recover(&cluster).await, "/ds").await;
    wait_for_stripes(&cluster, "4+2").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_files_of_four_disks_unpack_with_no_cluster_and_three_name_what_is_lost() {
    let (mut cluster, _) = encoded(6).await;
    let (stripe, blocks) =
        (stripes(&cluster).into_iter().max_by_key(|s| s.shards.len()).unwrap(), on_disk(&cluster));
    let node = |member: usize| blocks[&stripe.shards[member].block][0].0;
    cluster.stop_all().await;
    destroy(&mut cluster, node(0)).await;
    cluster.block_files(node(1)).iter().for_each(|path| flip(path, 700));
    flip(&blocks[&stripe.shards[2].block][0].1, stripe.shards[2].end as usize - 100);
    let extract = |cluster: &Cluster, name: &str| {
        let mut paths = find_blocks(cluster.dir()).unwrap();
        paths.retain(|path| path.iter().any(|part| part == "blocks"));
        extract_blocks(&paths, &cluster.dir().join(name)).unwrap()
    };
    assert_eq!(extract(&cluster, "whole").into_result().unwrap().files, FILES);
    for (name, bytes) in (0..FILES).map(file) {
        assert!(fs::read(cluster.dir().join("whole").join(name)).unwrap() == bytes);
    }
    assert_eq!(fs::read_dir(cluster.dir().join("whole")).unwrap().count() as u64, FILES / 20);

    destroy(&mut cluster, node(1)).await;
    destroy(&mut cluster, node(2)).await;
    let failures = extract(&cluster, "part").failures;
    let lost = stripe.shards[0].block.to_string();
    assert!(failures.iter().any(|failure| failure.to_string().contains(&lost)), "{failures:?}");
}
