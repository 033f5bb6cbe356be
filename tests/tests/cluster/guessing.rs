//! Reads by path: what is guessed, what it costs, and that it is never stale.

use std::time::Duration;

use futures::future::join_all;
use phdfs_client::{Client, Config, ErrorKind, Stats, WriteOptions};
use phdfs_tests::{Cluster, contents, wait_until};

const FILE_BYTES: usize = 1024;
const PILE_BYTES: usize = 128 << 10;
const HOUR: Duration = Duration::from_secs(3600);

/// `/d`, whose directories each hold `per_dir` files and are a group.
struct Tree {
    cluster: Cluster,
    per_dir: usize,
}

impl Tree {
    async fn store(dirs: usize, per_dir: usize) -> Self {
        let tree = Self { cluster: Cluster::start(3).await, per_dir };
        let options = WriteOptions::default().pile_bytes(PILE_BYTES);
        let mut writer = tree.cluster.client().await.writer("/d", options).await.unwrap();
        for file in 0..dirs * per_dir {
            if file % per_dir == 0 {
                writer.start_group();
                writer.keep_together(per_dir, (per_dir * FILE_BYTES) as u64);
            }
            writer.add(&tree.path(file)[3..], contents(file as u64, FILE_BYTES)).await.unwrap();
        }
        writer.finish().await.unwrap().into_result().unwrap();
        tree
    }

    fn path(&self, file: usize) -> String {
        format!("/d/{}/{}", file / self.per_dir, file % self.per_dir)
    }

    async fn client(&self, tune: impl FnOnce(Config) -> Config) -> Client {
        Client::connect(tune(self.cluster.config().max_staleness(HOUR))).await.unwrap()
    }

    async fn read(&self, client: &Client, files: impl IntoIterator<Item = usize>) {
        for file in files {
            let read = client.read(&self.path(file)).await.unwrap();
            assert!(read == contents(file as u64, FILE_BYTES), "file {file}");
        }
    }

    /// Reads the first directory until its paths need no lookup.
    async fn warm(&self, client: &Client) {
        wait_until("the first directory is served with no call", async || {
            let before = client.stats().namenode_calls;
            self.read(client, 10..self.per_dir).await;
            client.stats().namenode_calls == before
        })
        .await;
    }
}

fn hit_rate(stats: Stats) -> f64 {
    stats.hits as f64 / (stats.hits + stats.misses) as f64
}

#[tokio::test(flavor = "multi_thread")]
async fn reading_directory_by_directory_nearly_always_hits() {
    let (dirs, per_dir) = (80, 40);
    let tree = Tree::store(dirs, per_dir).await;
    let in_order: Vec<_> = (0..dirs * per_dir).collect();
    let mut as_listed = in_order.clone();
    as_listed.sort_by_key(|&file| tree.path(file));
    let mut shuffled: Vec<_> = in_order.chunks(per_dir).map(<[_]>::to_vec).collect();
    let mut random = fastrand::Rng::with_seed(1);
    random.shuffle(&mut shuffled);
    shuffled.iter_mut().for_each(|dir| random.shuffle(dir));

    for files in [in_order, as_listed, shuffled.concat()] {
        let client = tree.client(|config| config.guess_cache_size(1 << 20)).await;
        tree.read(&client, files).await;
        let stats = client.stats();
        assert_eq!(stats.hits + stats.misses, 3200);
        assert!(hit_rate(stats) >= 0.95, "{stats:?}");
        assert!(stats.namenode_calls < 320 && stats.datanode_requests < 160, "{stats:?}");
        assert!(stats.fetched_bytes < 3200 * FILE_BYTES as u64 * 3 / 2, "{stats:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn eight_interleaved_readers_still_hit() {
    let tree = Tree::store(80, 40).await;
    let client = tree.client(|config| config.guess_cache_size(4 << 20)).await;
    tree.read(&client, (0..3200).map(|turn| turn % 8 * 400 + turn / 8)).await;
    assert!(hit_rate(client.stats()) >= 0.9, "{:?}", client.stats());

    let client = tree.client(|config| config.guess_cache_size(4 << 20)).await;
    let every_eighth_dir = |reader| (0..3200).filter(move |file| file / 40 % 8 == reader);
    join_all((0..8).map(|reader| tree.read(&client, every_eighth_dir(reader)))).await;
    assert!(hit_rate(client.stats()) >= 0.9, "{:?}", client.stats());
}

#[tokio::test(flavor = "multi_thread")]
async fn random_reads_fetch_little_more_than_they_ask_for() {
    let tree = Tree::store(128, 40).await;
    let client = tree.client(|config| config.guess_cache_size(512 << 10)).await;
    let mut random = fastrand::Rng::with_seed(2);
    let readers = (0..8).map(|_| (0..300).map(|_| random.usize(..5120)).collect::<Vec<_>>());
    join_all(readers.map(|files| tree.read(&client, files))).await;
    let (stats, asked) = (client.stats(), 2400 * FILE_BYTES as u64);
    assert!(stats.fetched_bytes <= asked * 12 / 10, "{stats:?}");
    assert!(stats.wasted_bytes > 0 && stats.waited > Duration::ZERO, "{stats:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_reads_of_one_pile_share_a_fetch() {
    let tree = Tree::store(1, 100).await;
    let client = tree.client(|config| config).await;
    join_all((0..200).map(|turn| tree.read(&client, [turn % 100]))).await;
    let stats = client.stats();
    // The first read is no evidence yet, and goes alone.
    assert_eq!((stats.datanode_requests, stats.fetched_bytes), (2, 101 * FILE_BYTES as u64));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cache_holds_no_more_than_its_size_and_none_turns_guessing_off() {
    let tree = Tree::store(40, 40).await;
    let dataset_bytes = 1600 * FILE_BYTES as u64;
    for (cache_bytes, refetched) in [(4 << 20, 0..1), (400 << 10, dataset_bytes * 3 / 4..u64::MAX)]
    {
        let client = tree.client(|config| config.guess_cache_size(cache_bytes)).await;
        tree.read(&client, 0..1600).await;
        let first = client.stats().fetched_bytes;
        tree.read(&client, 0..1600).await;
        let again = client.stats().fetched_bytes - first;
        assert!(refetched.contains(&again), "{again} bytes with a cache of {cache_bytes}");
    }
    let client = tree.client(|config| config.guess_cache_size(0)).await;
    tree.read(&client, 0..100).await;
    let Stats { hits, misses, datanode_requests, fetched_bytes, wasted_bytes, .. } = client.stats();
    assert_eq!([hits, misses, datanode_requests, wasted_bytes], [0, 100, 100, 0]);
    assert_eq!(fetched_bytes, 100 * FILE_BYTES as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clients_own_changes_show_at_once() {
    let tree = Tree::store(2, 40).await;
    let client = tree.client(|config| config).await;
    let is_gone = async |path| client.read(path).await.unwrap_err().kind() == ErrorKind::NotFound;

    tree.warm(&client).await;
    client.write("/d/0/1", "new").await.unwrap();
    assert_eq!(client.read("/d/0/1").await.unwrap(), "new");

    tree.warm(&client).await;
    client.remove("/d/0/2").await.unwrap();
    assert!(is_gone("/d/0/2").await);

    tree.warm(&client).await;
    client.rename("/d/0/3", "/d/0/2").await.unwrap();
    assert!(is_gone("/d/0/3").await);
    assert_eq!(client.read("/d/0/2").await.unwrap(), contents(3, FILE_BYTES));

    // Listing the paths again must not bring back the old ones.
    tree.warm(&client).await;
    assert!(is_gone("/d/0/3").await);
    assert_eq!(client.read("/d/0/1").await.unwrap(), "new");

    client.rename("/d/0", "/d/moved").await.unwrap();
    client.rename("/d/1", "/d/0").await.unwrap();
    assert_eq!(client.read("/d/0/20").await.unwrap(), contents(60, FILE_BYTES));
    assert_eq!(client.read("/d/moved/20").await.unwrap(), contents(20, FILE_BYTES));
    client.remove_all("/d/0").await.unwrap();
    client.rename("/d/moved", "/d/0").await.unwrap();

    tree.warm(&client).await;
    client.rename("/d", "/e").await.unwrap();
    assert!(is_gone("/d/0/20").await);
    client.rename("/e", "/d").await.unwrap();

    tree.warm(&client).await;
    client.remove_all("/d").await.unwrap();
    assert!(is_gone("/d/0/20").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn another_clients_change_shows_within_the_staleness_bound() {
    let tree = Tree::store(1, 40).await;
    let bound = Duration::from_millis(300);
    let patient = tree.client(|config| config).await;
    let bounded = tree.client(|config| config.max_staleness(bound)).await;
    let strict = tree.client(|config| config.max_staleness(Duration::ZERO)).await;
    for client in [&patient, &bounded, &strict] {
        tree.read(client, 0..40).await;
    }
    tree.cluster.client().await.write("/d/0/7", "new").await.unwrap();
    let changed = std::time::Instant::now();

    assert_eq!(strict.read("/d/0/7").await.unwrap(), "new");
    assert_eq!(strict.stats().hits, 39, "the bytes are still cached");
    wait_until("the change shows", async || {
        let is_due = changed.elapsed() >= bound;
        let is_new = bounded.read("/d/0/7").await.unwrap() == "new";
        assert!(is_new || !is_due);
        is_new
    })
    .await;
    // This is what the bound is for.
    tree.read(&patient, [7]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn by_default_a_read_needs_no_lookup_and_still_sees_every_change_of_another_client() {
    let mut tree = Tree::store(2, 40).await;
    let (reader, writer) = tokio::join!(tree.cluster.client(), tree.cluster.client());
    let is_gone = async |path| reader.read(path).await.unwrap_err().kind() == ErrorKind::NotFound;

    tree.warm(&reader).await;
    writer.write("/d/0/1", "new").await.unwrap();
    assert_eq!(reader.read("/d/0/1").await.unwrap(), "new");

    // Each restart ends the pause in which no leases are granted, and forgets those that were.
    let restart = async |tree: &mut Tree| {
        tree.cluster.stop_namenode(0).await;
        tree.cluster.start_namenode(0).await;
    };
    restart(&mut tree).await;
    tree.warm(&reader).await;
    assert_eq!(reader.read("/d/0/1").await.unwrap(), "new");
    writer.rename("/d/0/3", "/d/0/moved").await.unwrap();
    assert!(is_gone("/d/0/3").await);

    restart(&mut tree).await;
    tree.warm(&reader).await;
    restart(&mut tree).await;
    writer.remove_all("/d").await.unwrap();
    assert!(is_gone("/d/0/20").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_in_a_known_directory_ask_no_namenode_and_still_see_every_change() {
    let cluster = Cluster::start(1).await;
    let (writer, reader) = (cluster.client().await, cluster.client().await);
    crate::epochs::store(&writer, 700).await;
    let read = async |path: &str| reader.read_range(path, ..).await;
    let is_known = async || {
        let before = reader.stats().namenode_calls;
        for n in (0..700).step_by(7) {
            assert!(read(&format!("/ds/0/{n}")).await.unwrap() == phdfs_tests::contents(n, 1000));
        }
        // Only the lease is renewed.
        reader.stats().namenode_calls - before < 10
    };
    phdfs_tests::wait_until("the directory is known", is_known).await;
    writer.repile("/ds", Default::default()).await.unwrap().into_result().unwrap();
    is_known().await;
    let mut adding = writer.writer("/ds", Default::default()).await.unwrap();
    adding.add("0/new", "new").await.unwrap();
    adding.finish().await.unwrap().into_result().unwrap();
    assert_eq!(read("/ds/0/new").await.unwrap(), "new");
    phdfs_tests::wait_until("the directory is known", is_known).await;
    writer.write("/ds/0/7", "changed").await.unwrap();
    assert_eq!(read("/ds/0/7").await.unwrap(), "changed");
    writer.remove("/ds/0/14").await.unwrap();
    assert_eq!(read("/ds/0/14").await.unwrap_err().kind(), phdfs_client::ErrorKind::NotFound);
}
