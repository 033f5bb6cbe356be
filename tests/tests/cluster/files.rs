//! Writing and reading files of every size.

use phdfs_client::{Client, ErrorKind, Metadata, WriteOptions};
use phdfs_tests::{Cluster, contents};

const PILE: usize = 4 << 20;

#[tokio::test(flavor = "multi_thread")]
async fn files_at_every_edge_of_chunk_and_pile_come_back_whole_and_in_ranges() {
    let mut cluster = Cluster::start(3).await;
    let sizes = [0, 1, 65_535, 65_536, 65_537, 200_000, PILE - 1, PILE, PILE + 1, 2 * PILE];
    let client = cluster.client().await;
    let mut writer = client.writer("/ds", WriteOptions::default()).await.unwrap();
    for size in sizes {
        writer.add(&size.to_string(), contents(size as u64, size)).await.unwrap();
    }
    assert_eq!(writer.finish().await.unwrap().files, sizes.len() as u64);
    assert_eq!(cluster.replicas(), 3);
    cluster.stop_all().await;
    cluster.start_all().await;

    let dataset = client.open("/ds").await.unwrap();
    for size in sizes {
        let (path, expected) = (format!("/ds/{size}"), contents(size as u64, size));
        assert!(client.read(&path).await.unwrap() == expected, "{path}");
        assert!(dataset.read(&size.to_string()).await.unwrap() == expected, "{path}");
        let short = [(0, 1), (65_535, 65_537), (70_000, 140_000), (PILE - 9, PILE + 9)];
        let long = [(0, 1 << 20), (4096, 1 << 20), (4095, 1 << 20), (3 << 20, PILE + (1 << 19))];
        for (start, end) in short.into_iter().chain(long) {
            let part = client.read_range(&path, start as u64..end as u64).await.unwrap();
            assert!(part == expected[start.min(size)..end.min(size)], "{path} {start}..{end}");
        }
    }
    let before = client.stats().fetched_bytes;
    client.read_range(&format!("/ds/{PILE}"), 1_000_000..1_000_010).await.unwrap();
    assert_eq!(client.stats().fetched_bytes - before, 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_larger_than_the_budget_streams_in_and_out_and_appears_only_whole() {
    let cluster = Cluster::start(2).await;
    let client = Client::connect(cluster.config().memory_budget(1 << 20)).await.unwrap();
    let expected = contents(1, 5_000_000);
    let options = WriteOptions::default().pile_bytes(64 << 10);
    let mut writer = client.writer("/ds", options).await.unwrap();
    let mut file = writer.create("big", Metadata::default()).unwrap();
    for part in expected.chunks(100_001) {
        file.write(part).await.unwrap();
    }
    assert!(client.status().await.unwrap().blocks > 10);
    assert_eq!(client.stat("/ds/big").await.unwrap_err().kind(), ErrorKind::NotFound);
    file.finish().await.unwrap();
    assert_eq!(writer.finish().await.unwrap().bytes, 5_000_000);

    let mut chunks = client.stream("/ds/big").await.unwrap();
    let mut read = Vec::new();
    while let Some(chunk) = chunks.next().await {
        read.extend(chunk.unwrap().data);
        assert!(client.stats().fetched_bytes <= read.len() as u64 + (1 << 20));
    }
    assert!(read == expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn read_many_keeps_the_order_across_datasets_and_names_a_missing_file() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    for path in ["/a/1", "/a/2", "/b/1"] {
        client.write(path, path).await.unwrap();
    }
    let paths = ["/a/2", "/b/1", "/a/1", "/a/2"];
    assert_eq!(client.read_many(paths).await.unwrap().collect().await.unwrap(), paths);
    let error = client.read_many(["/a/1", "/a/3"]).await.err().unwrap();
    assert_eq!(
        (error.kind(), error.to_string()),
        (ErrorKind::NotFound, "/a/3 does not exist".into())
    );
}

#[test]
fn the_blocking_client_writes_lists_and_reads_an_epoch() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let cluster = runtime.block_on(Cluster::start(1));
    let client = phdfs_client::blocking::Client::connect(cluster.config()).unwrap();
    let mut writer = client.writer("/ds/dir", WriteOptions::default()).unwrap();
    writer.add("a", "one").unwrap();
    writer.add("b", "two").unwrap();
    assert_eq!(writer.finish().unwrap().files, 2);
    let listed: Vec<_> = client.walk("/ds").unwrap().map(|entry| entry.unwrap().path).collect();
    assert_eq!(listed, ["/ds/dir", "/ds/dir/a", "/ds/dir/b"]);
    let epoch = phdfs_client::Epoch::new(0).shuffle(phdfs_client::Shuffle::None);
    let samples = client.open("/ds").unwrap().epoch(&epoch).unwrap();
    assert!(samples.map(|sample| sample.unwrap().data().clone()).eq(["one", "two"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_walk_of_the_root_goes_on_past_a_dataset_that_is_removed_meanwhile() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    for path in ["/a/gone", "/b/kept"] {
        client.write(path, "x").await.unwrap();
    }
    let walk = client.walk("/").await.unwrap();
    client.remove_all("/a").await.unwrap();
    let paths: Vec<_> = walk.collect().await.unwrap().into_iter().map(|e| e.path).collect();
    assert_eq!(paths, ["/a", "/b", "/b/kept"]);
}
