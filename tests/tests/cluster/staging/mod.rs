//! Staged copies, their partitions, the node cache, and reading a file at a time.

mod node_cache;
mod partitions;
mod reader;
mod subfolders;

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use phdfs_client::{
    Client, Dataset, Epoch, ErrorKind, OpenOptions, Result, Shuffle, WriteOptions,
    staging::StageOptions,
};
use phdfs_tests::{Cluster, contents};

use crate::epochs::{read_epoch, store};

async fn open(dir: &Path) -> Result<Dataset> {
    open_with(dir, OpenOptions::default()).await
}

async fn open_with(dir: &Path, options: OpenOptions) -> Result<Dataset> {
    Dataset::open_staged(&format!("file://{}", dir.display()), options).await
}

fn writable(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (writable(path), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_gives_the_clusters_orders_and_bytes_with_the_cluster_down() {
    let mut cluster = Cluster::start(1).await;
    let (client, dir) = (cluster.client().await, cluster.dir().join("new/copy"));
    store(&client, 700).await;
    let large = contents(1, 300_000);
    let mut writer =
        client.writer("/odd", WriteOptions::default().pile_bytes(1 << 16)).await.unwrap();
    writer.add("a/large", &large).await.unwrap();
    writer.add("a/nothing", b"").await.unwrap();
    writer.add_dir("empty", Default::default()).await.unwrap();
    assert!(writer.finish().await.unwrap().failures.is_empty());

    let staged = client.stage("/ds", &dir, StageOptions::default()).await.unwrap();
    assert_eq!((staged.report.files, staged.report.bytes), (700, 700_000));
    assert_eq!(client.stats().fetched_bytes, 700_000);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 5);
    let (odd, empty) = (dir.with_file_name("odd"), dir.with_file_name("empty"));
    client.stage("/odd", &odd, StageOptions::default()).await.unwrap();
    client.stage("/odd/empty", &empty, StageOptions::default()).await.unwrap();
    let stored = [client.open("/ds").await.unwrap(), client.open("/ds/3").await.unwrap()];
    cluster.stop_all().await;

    for (stored, dir) in stored.iter().zip([dir.clone(), dir.join("3")]) {
        let copy = open(&dir).await.unwrap();
        assert_eq!((copy.path(), copy.version()), (stored.path(), stored.version()));
        assert_eq!(copy.fingerprint(), stored.fingerprint());
        assert!(copy.dirs().eq(stored.dirs()));
        for shuffle in [Shuffle::Global, Shuffle::Piles { window: 4 }, Shuffle::None] {
            let epoch = Epoch::new(3).seed(9).shuffle(shuffle).rank(1, 3);
            assert!(stored.order(&epoch).unwrap().iter().eq(read_epoch(&copy, epoch).await));
        }
    }
    let odd = open(&odd).await.unwrap();
    assert_eq!(odd.read("a/large").await.unwrap(), large);
    assert_eq!(odd.read_range("a/large", 65_000..140_000).await.unwrap(), large[65_000..140_000]);
    assert!(odd.read_many(["a/nothing"]).unwrap().collect().await.unwrap()[0].is_empty());
    assert!(open(&empty).await.unwrap().is_empty());
    assert_eq!(open(&dir.join("9")).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert!(open(cluster.dir()).await.unwrap_err().to_string().contains("is not a staged copy"));
}

#[tokio::test(flavor = "multi_thread")]
async fn damage_is_an_error_that_names_the_file_and_staging_fetches_only_what_is_wrong() {
    let cluster = Cluster::start(1).await;
    let (client, dir) = (cluster.client().await, cluster.dir().join("copy"));
    store(&client, 200).await;
    let stage = async |options| {
        let before = client.stats().fetched_bytes;
        client.stage("/ds", &dir, options).await.unwrap();
        client.stats().fetched_bytes - before
    };
    assert_eq!(stage(StageOptions::default()).await, 200_000);

    flip(&dir.join("phdfs.data"), 10);
    let copy = open(&dir).await.unwrap();
    for error in
        [copy.read("0/0").await, copy.read_range("0/0", 500..).await].map(Result::unwrap_err)
    {
        assert_eq!(error.kind(), ErrorKind::Corrupt);
        assert!(error.to_string().starts_with("cannot read /ds/0/0: "), "{error}");
    }
    assert_eq!(stage(StageOptions::default()).await, 0);
    assert_eq!(stage(StageOptions::default().verify(true)).await, 1000);
    drop(copy);

    for (name, len, fetched) in [("data", 150_500, 50_000), ("index", 9, 0), ("manifest", 99, 0)] {
        writable(&dir.join(format!("phdfs.{name}"))).set_len(len).unwrap();
        let error = open(&dir).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Corrupt && error.to_string().contains(name), "{error}");
        assert_eq!(stage(StageOptions::default()).await, fetched);
        assert_eq!(read_epoch(&open(&dir).await.unwrap(), Epoch::new(0)).await.len(), 200);
    }

    let label = fs::read_to_string(dir.join("phdfs.json")).unwrap();
    fs::write(dir.join("phdfs.json"), label.replace(r#""format":1"#, r#""format":7"#)).unwrap();
    assert!(open(&dir).await.unwrap_err().to_string().contains("it has format 7"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_is_replaced_only_when_asked_and_never_under_its_reader() {
    let cluster = Cluster::start(1).await;
    let (client, dir) = (cluster.client().await, cluster.dir().join("copy"));
    store(&client, 50).await;
    let first = client.stage("/ds", &dir, StageOptions::default()).await.unwrap().version;
    fs::write(dir.join("notes.txt"), "mine").unwrap();
    let old = open(&dir).await.unwrap();
    client.create_snapshot("/ds", "v1").await.unwrap();
    for path in ["/ds@v1", "/ds"] {
        let same = client.stage(path, &dir, StageOptions::default().version(first)).await.unwrap();
        assert_eq!((same.report.bytes, open(&dir).await.unwrap().path()), (0, path.into()));
    }
    client.write("/ds/0/0", "changed").await.unwrap();

    let refused = client.stage("/ds", &dir, StageOptions::default()).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::AlreadyExists);
    assert!(refused.to_string().contains(&format!("holds version {first} of /ds")), "{refused}");
    let kept = client.stage("/ds", &dir, StageOptions::default().version(first)).await.unwrap();
    assert_eq!((kept.report.files, kept.report.already_there), (0, 50));

    client.stage("/ds", &dir, StageOptions::default().overwrite(true)).await.unwrap();
    assert_eq!(open(&dir).await.unwrap().read("0/0").await.unwrap(), "changed");
    assert_eq!(read_epoch(&old, Epoch::new(0)).await.len(), 50);
    assert!(open_with(&dir, OpenOptions::default().version(first)).await.is_err());
    assert_eq!(fs::read(dir.join("notes.txt")).unwrap(), b"mine");
}

/// Its checksum is 0, which is how a file of an outside source is listed.
fn without_checksum(seed: u64) -> Vec<u8> {
    let mut bytes = contents(seed, 996);
    bytes.extend((!phdfs_common::checksum::crc32c(&bytes) ^ ZERO_RESIDUE).to_le_bytes());
    assert_eq!(phdfs_common::checksum::crc32c(&bytes), 0);
    bytes
}

/// The four bytes that take CRC32C's register from 0 to all ones.
const ZERO_RESIDUE: u32 = {
    let (mut register, mut bits) = (u32::MAX, 32);
    while bits > 0 {
        register =
            if register >> 31 == 1 { (register ^ 0x82F6_3B78) << 1 | 1 } else { register << 1 };
        bits -= 1;
    }
    register
};

#[tokio::test(flavor = "multi_thread")]
async fn files_that_are_listed_with_no_checksum_are_checked_all_the_same() {
    let cluster = Cluster::start(1).await;
    let config = cluster.config().node_cache(cluster.dir().join("cache"), 1 << 20);
    let (client, dir) = (Client::connect(config).await.unwrap(), cluster.dir().join("copy"));
    client.write("/ds/a", without_checksum(1)).await.unwrap();
    client.write("/ds/b", without_checksum(2)).await.unwrap();
    client.stage("/ds", &dir, StageOptions::default()).await.unwrap();
    flip(&dir.join("phdfs.data"), 0);
    let (copy, cached) = (open(&dir).await.unwrap(), client.open("/ds").await.unwrap());
    assert_eq!(copy.read("a").await.unwrap_err().kind(), ErrorKind::Corrupt);
    for dataset in [&copy, &cached, &cached] {
        assert_eq!(dataset.read("b").await.unwrap(), without_checksum(2));
    }
    assert_eq!(client.stats().node_cache_bytes, 1000);
}
