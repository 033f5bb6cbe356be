//! Reading an open dataset a file at a time, as a mount does.

use phdfs_client::{Client, Dataset, WriteOptions};
use phdfs_tests::{Cluster, contents};

const FILES: usize = 4000;
const FILE_BYTES: usize = 8000;

fn path(file: usize) -> String {
    format!("{:02}/{file:04}", file / 100)
}

/// Stores the files in `order`, 250 to a pile.
async fn store(client: &Client, dataset: &str, order: &[usize]) -> Dataset {
    let options = WriteOptions::default().pile_bytes(250 * FILE_BYTES);
    let mut writer = client.writer(dataset, options).await.unwrap();
    for &file in order {
        writer.add(&path(file), contents(file as u64, FILE_BYTES)).await.unwrap();
    }
    assert!(writer.finish().await.unwrap().failures.is_empty());
    client.open(dataset).await.unwrap()
}

/// The requests made, and the files' worth of bytes fetched.
async fn read(dataset: &Dataset, files: &[usize]) -> (u64, u64) {
    let (reader, before) = (dataset.reader(), dataset.stats());
    for &file in files {
        assert!(reader.read_range(file, ..).await.unwrap() == contents(file as u64, FILE_BYTES));
    }
    let after = dataset.stats();
    let fetched = after.fetched_bytes - before.fetched_bytes;
    (after.datanode_requests - before.datanode_requests, fetched / FILE_BYTES as u64)
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_in_order_of_path_or_of_pile_are_guessed_in_any_layout_and_random_ones_are_not() {
    let cluster = Cluster::start(1).await;
    let (client, mut random) = (cluster.client().await, fastrand::Rng::with_seed(1));
    let sorted: Vec<_> = (0..FILES).collect();
    let mut shuffled = sorted.clone();
    random.shuffle(&mut shuffled);
    let (by_dir, mixed) =
        (store(&client, "/a", &sorted).await, store(&client, "/b", &shuffled).await);
    for (dataset, order) in [(&by_dir, &sorted), (&mixed, &sorted), (&mixed, &shuffled)] {
        let (requests, fetched) = read(dataset, order).await;
        assert!(requests < 200 && fetched < 4400, "{requests} requests for {fetched} files");
    }
    let (_, fetched) = read(&by_dir, &shuffled[..100]).await;
    assert!(fetched < 800, "{fetched} files");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_file_is_read_ahead_only_for_one_who_reads_on() {
    let cluster = Cluster::start(1).await;
    let (client, bytes) = (cluster.client().await, contents(1, 13 << 20));
    client.write("/ds/large", &bytes).await.unwrap();
    let dataset = client.open("/ds").await.unwrap();
    let reader = dataset.reader();
    let read = async |start: usize, len: usize| {
        let part = reader.read_range(0, start as u64..(start + len) as u64).await.unwrap();
        assert!(part == bytes[start.min(bytes.len())..(start + len).min(bytes.len())]);
    };
    for mebibyte in [9, 2, 11, 5, 20] {
        read(mebibyte << 20, 4096).await;
    }
    assert_eq!(client.stats().fetched_bytes, 4 * 4096);
    // In pairs that have changed places.
    for turn in 0..140 {
        read((turn ^ 1) * 100_000, 100_000).await;
    }
    let stats = client.stats();
    assert!(stats.datanode_requests < 16 && stats.fetched_bytes < 15 << 20, "{stats:?}");
}
