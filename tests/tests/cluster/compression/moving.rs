//! Converting, compacting and recovering compressed files.

use phdfs_client::{CompactOptions, Progress, RepileOptions, WriteOptions};
use phdfs_tests::{Cluster, wait_until};

use super::*;
use crate::recovery::lose_namenodes;

#[tokio::test(flavor = "multi_thread")]
async fn a_dataset_in_use_is_converted_and_converted_back() {
    let (cluster, files) = (Cluster::start(1).await, all_kinds());
    let client = cluster.client().await;
    write(&client, &files, WriteOptions::default()).await;
    let entries = async || client.walk("/ds").await.unwrap().collect().await.unwrap();
    let before = entries().await;
    for is_on in [true, false] {
        let open = cluster.client().await.open("/ds").await.unwrap();
        let options = RepileOptions::default().keep_order(true);
        let options = options.write(WriteOptions::default().compress(is_on));
        let info = async || client.dataset_info("/ds").await.unwrap();
        assert_eq!(client.repile("/ds", options.clone().dry_run(true)).await.unwrap().changed, 0);
        assert_eq!(info().await.compresses, !is_on);
        let (repiled, ()) =
            tokio::join!(client.repile("/ds", options), assert_epoch(&open, &files));
        assert_eq!(repiled.unwrap().into_result().unwrap().files, files.len() as u64);
        assert_epoch(&open, &files).await;
        assert_stored(&cluster, "/ds", &files).await;
        assert_eq!(info().await.compresses, is_on);
        let usage = client.usage("/ds").await.unwrap();
        assert_eq!((usage.bytes, usage.stored_bytes < usage.bytes / 2), (size(&files), is_on));
    }
    assert_eq!(entries().await, before);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dictionary_lasts_as_long_as_its_last_file_and_is_no_waste() {
    let (cluster, mut files) = (Cluster::start(1).await, small_files(0..900));
    let client = cluster.client().await;
    write(&client, &files, compressing()).await;
    assert_eq!(client.survey("/ds").await.unwrap().dead_bytes, 0);
    let compact = async || client.compact("/ds", CompactOptions::default()).await.unwrap().files;
    assert_eq!(compact().await, 0);
    for dir in ["/ds/small/0", "/ds/small/1"] {
        client.remove_all(dir).await.unwrap();
    }
    files.retain(|path, _| path.starts_with("small/2"));
    let brief = OpenOptions::default().brief(true);
    assert_epoch(&cluster.client().await.open_with("/ds", brief).await.unwrap(), &files).await;
    let old = cluster.block_files(0);
    assert_eq!((compact().await, compact().await), (300, 0));
    wait_until("the old block is gone", async || !old[0].exists()).await;
    assert_stored(&cluster, "/ds", &files).await;
    assert!(used_bytes(&client).await < size(&files) / 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_blocks_alone_give_back_compressed_files_and_the_setting() {
    let (mut cluster, files) = (Cluster::start(1).await, all_kinds());
    let client = cluster.client().await;
    write(&client, &files, compressing().pile_bytes(128 << 10).block_bytes(1 << 20)).await;
    assert!(first_piece(&client, "/ds/small/0/00000").await.dictionary().is_some());
    let entries = async |client: &Client| {
        let all = client.walk("/ds").await.unwrap().collect().await.unwrap();
        Vec::from_iter(all.into_iter().filter(|entry| !entry.is_dir))
    };
    let before = entries(&client).await;
    lose_namenodes(&mut cluster).await;
    cluster.start_all().await;

    let client = cluster.client().await;
    let recovered = client.recover(Progress::default()).await.unwrap();
    assert!(recovered.failures.is_empty(), "{recovered:?}");
    assert_eq!(entries(&client).await, before);
    assert!(client.dataset_info("/ds").await.unwrap().compresses);
    assert_stored(&cluster, "/ds", &files).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn compressed_files_come_back_from_a_backup_and_from_parity() {
    let (mut cluster, files) = (Cluster::start(4).await, all_kinds());
    let (client, backup) = (cluster.client().await, cluster.dir().join("backup"));
    write(&client, &files, compressing().pile_bytes(128 << 10).block_bytes(128 << 10)).await;
    client.encode("/ds", 2, 2).await.unwrap();
    client.wait_for_encoding("/ds", Progress::default()).await.unwrap();
    client.backup(&backup, std::time::Duration::from_secs(3600)).await.unwrap();
    assert!(first_piece(&client, "/ds/small/0/00000").await.dictionary().is_some());

    lose_namenodes(&mut cluster).await;
    phdfs_namenode::restore(&cluster.namenodes[0].config, &backup).unwrap();
    cluster.start_all().await;
    wait_until("all have reported", async || {
        client.check("/ds").await.is_ok_and(|health| health.is_healthy())
    })
    .await;
    cluster.stop_datanode(0).await;
    cluster.stop_datanode(1).await;
    assert_stored(&cluster, "/ds", &files).await;
}
