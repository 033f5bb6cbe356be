//! The cache on a machine's disk.

use std::{fs, path::PathBuf};

use phdfs_client::{Client, Dataset, Epoch, Shuffle};
use phdfs_tests::{Cluster, contents, wait_until};

use super::{flip, writable};
use crate::epochs::{read_epoch, store};

/// With a client of its own, as another process would have.
async fn open(cluster: &Cluster, path: &str, cache_bytes: u64) -> Dataset {
    let config = cluster.config().node_cache(cluster.dir().join("cache"), cache_bytes);
    Client::connect(config).await.unwrap().open(path).await.unwrap()
}

/// The bytes that an epoch takes from the cluster.
async fn fetched(dataset: &Dataset, epoch: Epoch) -> u64 {
    let before = dataset.stats();
    let bytes = read_epoch(dataset, epoch).await.len() as u64 * 1000;
    let fetched = dataset.stats().fetched_bytes - before.fetched_bytes;
    assert_eq!(dataset.stats().node_cache_bytes - before.node_cache_bytes, bytes - fetched);
    fetched
}

fn files(cluster: &Cluster, ending: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(cluster.dir().join("cache")).unwrap().map(|file| file.unwrap().path());
    all.filter(|path| path.to_str().unwrap().ends_with(ending)).collect()
}

fn size(cluster: &Cluster) -> u64 {
    files(cluster, "").iter().map(|file| file.metadata().unwrap().len()).sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cache_of_any_size_serves_its_share_of_every_later_epoch_and_stays_within_it() {
    let cluster = Cluster::start(1).await;
    store(&cluster.client().await, 1000).await;
    // A pile has 16,000 bytes.
    for (cache_bytes, hits) in [
        (10, 0),
        (900, 0),
        (5000, 4000),
        (250_000, 240_000),
        (600_000, 580_000),
        (2 << 20, 1_000_000),
    ] {
        let ranks =
            [open(&cluster, "/ds", cache_bytes).await, open(&cluster, "/ds", cache_bytes).await];
        let halves = [0, 1].map(|rank| fetched(&ranks[rank], Epoch::new(0).rank(rank, 2)));
        futures::future::join_all(halves).await;
        let later = open(&cluster, "/ds", cache_bytes).await;
        for (number, shuffle) in (1..).zip([Shuffle::Global, Shuffle::PILES, Shuffle::None]) {
            let fetched = fetched(&later, Epoch::new(number).shuffle(shuffle)).await;
            assert!(fetched <= 1_000_000 - hits, "{fetched} with a cache of {cache_bytes}");
        }
        assert!(size(&cluster) <= cache_bytes);
    }
    drop(open(&cluster, "/ds", 100_000).await);
    assert!(size(&cluster) <= 100_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn only_an_idle_dataset_makes_room_and_no_other_file_is_touched() {
    let cluster = Cluster::start(1).await;
    store(&cluster.client().await, 700).await;
    let strangers = ["notes.txt", "x.phdfs-data", "00000000000000ff.data", "ff.phdfs-index"];
    let strangers = strangers.map(|name| cluster.dir().join("cache").join(name));
    fs::create_dir(cluster.dir().join("cache")).unwrap();
    strangers.iter().for_each(|file| fs::write(file, "").unwrap());
    let client = cluster.client().await;
    let mut writer = client.writer("/old/1", Default::default()).await.unwrap();
    for n in 0..100 {
        writer.add(&n.to_string(), contents(n, 1000)).await.unwrap();
    }
    assert!(writer.finish().await.unwrap().failures.is_empty());

    let old = open(&cluster, "/old/1", 150_000).await;
    fetched(&old, Epoch::new(0)).await;
    let new = open(&cluster, "/ds/1", 150_000).await;
    fetched(&new, Epoch::new(0)).await;
    assert!(fetched(&new, Epoch::new(1)).await > 50_000);
    assert_eq!(fetched(&old, Epoch::new(1)).await, 0);
    drop((old, new));

    wait_until("the idle dataset has made room", async || {
        fetched(&open(&cluster, "/ds/1", 150_000).await, Epoch::new(2)).await == 0
    })
    .await;
    let rest = fetched(&open(&cluster, "/old/1", 1 << 20).await, Epoch::new(2)).await;
    assert!((50_000..80_000).contains(&rest), "{rest}");
    assert!(strangers.iter().all(|file| file.exists()));
}

#[tokio::test(flavor = "multi_thread")]
async fn whatever_a_crash_or_a_user_does_to_the_cache_costs_only_fetches() {
    let cluster = Cluster::start(1).await;
    store(&cluster.client().await, 300).await;
    let epochs = async || {
        let dataset = open(&cluster, "/ds", 1 << 20).await;
        [fetched(&dataset, Epoch::new(0)).await, fetched(&dataset, Epoch::new(1)).await]
    };
    let file = |ending| files(&cluster, ending).remove(0);
    assert_eq!(epochs().await, [300_000, 0]);
    flip(&file("data"), 5);
    assert_eq!(epochs().await, [1000, 0]);
    writable(&file("data")).set_len(200_500).unwrap();
    assert_eq!(epochs().await, [101_000, 0]);
    flip(&file("index"), 0);
    assert_eq!(epochs().await, [300_000, 0]);

    let dataset = open(&cluster, "/ds", 1 << 20).await;
    fs::remove_dir_all(cluster.dir().join("cache")).unwrap();
    assert_eq!(fetched(&dataset, Epoch::new(0)).await, 300_000);
    assert_eq!(epochs().await, [0, 0]);

    let config = cluster.config().node_cache(cluster.dir().join("client.toml/cache"), 1 << 20);
    let refused = Client::connect(config).await.unwrap().open("/ds").await.unwrap_err();
    assert!(refused.to_string().contains("the node cache cannot be kept there"), "{refused}");
}
