//! Open datasets and their epochs.

use phdfs_client::{Client, Dataset, Epoch, ErrorKind, OpenOptions, Shuffle, WriteOptions};
use phdfs_tests::{Cluster, contents, wait_until};

const FILE_BYTES: usize = 1000;

/// Stores `/ds/CLASS/N`, 16 files to a pile.
pub async fn store(client: &Client, files: usize) {
    let options = WriteOptions::default().pile_bytes(16 * FILE_BYTES).block_bytes(256 * FILE_BYTES);
    let mut writer = client.writer("/ds", options).await.unwrap();
    for n in 0..files {
        writer.add(&format!("{}/{n}", n % 7), contents(n as u64, FILE_BYTES)).await.unwrap();
    }
    assert_eq!(writer.finish().await.unwrap().files, files as u64);
}

pub fn assert_is_intact(sample: &phdfs_client::Sample) {
    let n = sample.key().split_once('/').unwrap().1.parse().unwrap();
    assert!(*sample.data() == contents(n, FILE_BYTES), "{}", sample.key());
}

/// The samples of an epoch in the order they came, each checked.
pub async fn read_epoch(dataset: &Dataset, epoch: Epoch) -> Vec<usize> {
    let (mut samples, mut order) = (dataset.epoch(&epoch).unwrap(), Vec::new());
    while let Some(sample) = samples.next().await {
        order.push(sample.inspect(assert_is_intact).unwrap().index());
    }
    order
}

#[tokio::test(flavor = "multi_thread")]
async fn ranks_share_each_order_exactly_with_no_extra_byte_and_no_call_for_each_file() {
    // With the usual timing, no pin is renewed while calls are being counted.
    let cluster = Cluster::start_with(1, 3, Default::default()).await;
    let client = Client::connect(cluster.config().memory_budget(1 << 20)).await.unwrap();
    store(&client, 3000).await;
    let dataset = client.open("/ds").await.unwrap();
    assert!(client.stats().namenode_calls < 40, "{:?}", client.stats());
    for shuffle in [Shuffle::Global, Shuffle::PILES, Shuffle::None] {
        let (before, epoch) = (client.stats(), Epoch::new(1).seed(5).shuffle(shuffle));
        let whole: Vec<_> = dataset.order(&epoch).unwrap().iter().collect();
        assert_eq!(whole.is_sorted(), shuffle == Shuffle::None);
        for rank in 0..3 {
            let share = read_epoch(&dataset, epoch.rank(rank, 3)).await;
            assert!(share.iter().eq(whole.iter().skip(rank).step_by(3)));
        }
        let after = client.stats();
        assert_eq!(after.fetched_bytes - before.fetched_bytes, 3000 * FILE_BYTES as u64);
        assert_eq!(after.namenode_calls, before.namenode_calls);
        assert!(after.datanode_requests - before.datanode_requests < 300, "{after:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pinned_version_reopens_after_its_files_are_deleted_until_the_pin_is_dropped() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    store(&client, 100).await;
    let version = client.open("/ds").await.unwrap().version();
    for class in 0..7 {
        client.remove_all(&format!("/ds/{class}")).await.unwrap();
    }
    let held = async || client.dataset_info("/ds").await.unwrap().held_bytes;
    wait_until("the pin alone holds the piles", async || held().await == 100_000).await;

    let fresh = Client::connect(cluster.config().manifest_dir(cluster.dir().join("other"))).await;
    let reopen = OpenOptions::default().version(version);
    let old = fresh.unwrap().open_with("/ds", reopen.clone()).await.unwrap();
    client.drop_idle_pins("/ds").await.unwrap();
    assert_eq!(read_epoch(&old, Epoch::new(0)).await.len(), 100);
    drop(old);
    wait_until("the idle pin is dropped and its block deleted", async || {
        client.drop_idle_pins("/ds").await.unwrap();
        cluster.replicas() == 0
    })
    .await;
    assert_eq!(client.open_with("/ds", reopen).await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cached_manifest_saves_the_walk_and_a_damaged_one_is_fetched_again() {
    let cluster = Cluster::start_with(1, 1, Default::default()).await;
    let client = cluster.client().await;
    store(&client, 1500).await;
    let calls_to_open = async || {
        let before = client.stats().namenode_calls;
        let dataset = client.open("/ds").await.unwrap();
        assert_eq!((dataset.len(), dataset.key(1499)), (1500, "6/993"));
        client.stats().namenode_calls - before
    };
    assert!(calls_to_open().await > 3);
    assert_eq!(calls_to_open().await, 2);
    for extension in ["pages", "manifest"] {
        let mut cached =
            cluster.dir().join("manifests").read_dir().unwrap().map(|e| e.unwrap().path());
        let file = cached.find(|path| path.extension().unwrap() == extension).unwrap();
        let mut bytes = std::fs::read(&file).unwrap();
        bytes[100] ^= 1;
        std::fs::write(file, bytes).unwrap();
        assert!(calls_to_open().await > 3);
        assert_eq!(calls_to_open().await, 2);
    }
}
