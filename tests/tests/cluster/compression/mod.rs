//! Compressed datasets: what they take, and that every way of reading gives the original bytes.

mod damage;
mod moving;

use std::{collections::BTreeMap, ops::Range, sync::LazyLock};

use phdfs_client::{
    Client, Dataset, Epoch, Metadata, OpenOptions, WriteOptions,
    acceleration::{SlotOptions, SlotState},
    staging::StageOptions,
};
use phdfs_common::{checksum::crc32c, content_hash::ContentHash, stored::FilePiece};
use phdfs_tests::{Cluster, contents, wait_until};

type Files = BTreeMap<String, Vec<u8>>;

/// Words from one vocabulary, so that a short text shrinks only with a dictionary.
fn text(seed: u64, len: usize) -> Vec<u8> {
    static WORDS: LazyLock<Vec<Vec<u8>>> =
        LazyLock::new(|| (0..200).map(|word| contents(word, 24)).collect());
    let (mut random, mut text) = (fastrand::Rng::with_seed(seed), Vec::new());
    while text.len() < len {
        text.extend(&WORDS[random.usize(..WORDS.len())]);
    }
    text.truncate(len);
    text
}

fn small_files(numbers: Range<u64>) -> Files {
    numbers.map(|n| (format!("small/{}/{n:05}", n % 3), text(n, 400 + n as usize % 99))).collect()
}

/// Small files, sizes at each edge of a frame and a piece, and bytes that do not shrink.
fn all_kinds() -> Files {
    let sizes = [0, 1, 65_535, 65_536, 65_537, 300_000, 4 << 20, (4 << 20) + 1];
    let mut files = small_files(0..1500);
    files.extend(sizes.map(|size| (format!("sizes/{size}"), text(size as u64, size))));
    files.insert("small/1/noise".into(), contents(1000, 70_000));
    files.insert("mixed".into(), [contents(1001, 4 << 20), text(1, 5 << 20)].concat());
    files
}

fn compressing() -> WriteOptions {
    WriteOptions::default().compress(true)
}

async fn write(client: &Client, files: &Files, options: WriteOptions) {
    let mut writer = client.writer("/ds", options).await.unwrap();
    for (path, contents) in files {
        writer.add(path, contents).await.unwrap();
    }
    let report = writer.finish().await.unwrap().into_result().unwrap();
    assert_eq!(report.files + report.already_there, files.len() as u64);
}

async fn assert_epoch(dataset: &Dataset, files: &Files) {
    let (mut samples, mut read) = (dataset.epoch(&Epoch::new(1)).unwrap(), 0);
    while let Some(sample) = samples.next().await.transpose().unwrap() {
        assert!(*sample.data() == files[sample.key()], "{} differs", sample.key());
        read += 1;
    }
    assert_eq!(read, files.len());
}

/// With a new client, which has no dictionary yet.
async fn assert_stored(cluster: &Cluster, path: &str, files: &Files) {
    assert_epoch(&cluster.client().await.open(path).await.unwrap(), files).await;
}

async fn first_piece(client: &Client, path: &str) -> FilePiece {
    client.stored_file(path).await.unwrap().record().piece(0).unwrap()
}

async fn used_bytes(client: &Client) -> u64 {
    client.dataset_info("/ds").await.unwrap().used_bytes
}

fn size(files: &Files) -> u64 {
    files.values().map(|contents| contents.len() as u64).sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn users_see_the_original_by_every_way_of_reading() {
    let (mut cluster, files) = (Cluster::start(1).await, all_kinds());
    let client = cluster.client().await;
    write(&client, &files, compressing()).await;
    let stored = used_bytes(&client).await;
    assert!(stored < (4 << 20) + size(&files) / 5, "{stored}");

    for (path, contents) in &files {
        let path = format!("/ds/{path}");
        assert!(client.read(&path).await.unwrap() == contents, "{path}");
    }
    assert!(client.stats().hits > 1000, "{:?}", client.stats());
    for entry in client.walk("/ds").await.unwrap().collect().await.unwrap() {
        let Some(own) = files.get(&entry.path["/ds/".len()..]) else { continue };
        let expected = (own.len() as u64, Some(crc32c(own)), Some(ContentHash::of(own)));
        assert_eq!((entry.size, entry.crc32c, entry.hash), expected);
        let shrinks = own.len() > 1 && !entry.path.ends_with("noise");
        assert_eq!(entry.stored_size < entry.size, shrinks, "{entry:?}");
    }
    let many = client.read_many(files.keys().map(|path| format!("/ds/{path}"))).await.unwrap();
    assert!(many.collect().await.unwrap().iter().eq(files.values()));

    let other = cluster.client().await;
    let dataset = other.open("/ds").await.unwrap();
    cluster.stop_namenode(0).await;
    assert_epoch(&dataset, &files).await;
    assert!(other.stats().fetched_bytes.abs_diff(stored) < stored / 50, "{:?}", other.stats());

    let (reader, mut random) = (dataset.reader(), fastrand::Rng::with_seed(5));
    for (file, (path, contents)) in files.iter().enumerate() {
        // In steps, as a mount reads.
        for (part, start) in contents.chunks(100_000).zip((0..).step_by(100_000)) {
            assert!(reader.read_range(file, start..start + 100_000).await.unwrap() == part);
        }
        for _ in 0..contents.len().min(1 << 20) / 20_000 + usize::from(file % 100 == 0) {
            let start = random.usize(..contents.len());
            let end = contents.len().min(start + (1 << random.u32(..23)));
            let range = dataset.read_range(path, start as u64..end as u64).await.unwrap();
            assert!(range == contents[start..end], "{path} from {start} to {end}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_file_or_range_costs_little_more_than_itself() {
    let (cluster, files) = (Cluster::start(1).await, all_kinds());
    write(&cluster.client().await, &files, compressing()).await;
    let client = cluster.client().await;
    let dataset = client.open("/ds").await.unwrap();
    let cost = async |path: &str, range: Range<u64>| {
        let before = client.stats().fetched_bytes;
        dataset.read_range(path, range).await.unwrap();
        client.stats().fetched_bytes - before
    };
    let piece = first_piece(&client, "/ds/small/0/00003").await;
    let both = u64::from(piece.stored.len + piece.dictionary().unwrap().len);
    assert_eq!(cost("small/0/00003", 0..1000).await, both);
    assert!(cost("small/0/00006", 0..1000).await < 150);
    assert!(cost("sizes/4194304", 3_000_000..3_004_096).await < 16_000);
    // The piece's table of frames is known by now.
    let before = client.stats().datanode_requests;
    assert!(cost("sizes/4194304", 1_000_000..1_004_096).await < 16_000);
    assert_eq!(client.stats().datanode_requests - before, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_dataset_remembers_until_it_is_told_otherwise() {
    let mut cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    let compresses = async |client: &Client, name: &str, options: WriteOptions| {
        let mut writer = client.atomic_writer("/ds", options).await.unwrap();
        writer.add(name, [7; 1000]).await.unwrap();
        writer.finish().await.unwrap().into_result().unwrap();
        let is_on = first_piece(client, &format!("/ds/{name}")).await.compression.is_some();
        assert_eq!(client.dataset_info("/ds").await.unwrap().compresses, is_on);
        is_on
    };
    assert!(!compresses(&client, "a", WriteOptions::default()).await);
    assert!(compresses(&client, "b", compressing()).await);
    cluster.stop_all().await;
    cluster.start_all().await;
    let client = cluster.client().await;
    assert!(compresses(&client, "c", WriteOptions::default()).await);
    assert!(!compresses(&client, "d", WriteOptions::default().compress(false)).await);
    assert!(!compresses(&client, "e", WriteOptions::default()).await);
    let files = ["a", "b", "c", "d", "e"].map(|name| (name.to_owned(), vec![7; 1000])).into();
    assert_stored(&cluster, "/ds", &files).await;

    // The same contents in another form are no conflict.
    write(&client, &files, compressing()).await;
    client.remove_all("/ds").await.unwrap();
    assert!(!compresses(&client, "a", WriteOptions::default()).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_write_retrains_and_an_unfinished_file_does_not_disturb_it() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    let mut files = small_files(0..9000);
    let reversed = |n| text(n, 500).into_iter().rev().collect();
    files.extend((0..20_000).map(|n| (format!("then/{n:05}"), reversed(n))));
    files.insert("z".into(), text(0, 700_000));
    let options = compressing().pile_bytes(256 << 10).block_bytes(1 << 20);
    let mut writer = client.writer("/ds", options).await.unwrap();
    writer.create("half", Metadata::default()).unwrap().write(&text(1, 600_000)).await.unwrap();
    for (path, contents) in &files {
        writer.add(path, contents).await.unwrap();
    }
    writer.finish().await.unwrap().into_result().unwrap();
    let id = async |path| first_piece(&client, path).await.compression?.dictionary.map(|d| d.id);
    assert_ne!(id("/ds/small/0/00000").await.unwrap(), id("/ds/then/19999").await.unwrap());
    assert_stored(&cluster, "/ds", &files).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_epoch_may_need_more_dictionaries_than_one_fetch_holds() {
    let cluster = Cluster::start(1).await;
    let (client, mut ids) = (cluster.client().await, Vec::new());
    for round in 0..36 {
        let files = small_files(round * 200..(round + 1) * 200);
        write(&client, &files, compressing()).await;
        let piece = first_piece(&client, &format!("/ds/{}", files.keys().next().unwrap())).await;
        ids.push(piece.compression.unwrap().dictionary.unwrap().id);
    }
    ids.dedup();
    assert_eq!(ids.len(), 36);
    assert_stored(&cluster, "/ds", &small_files(0..7200)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn staged_copies_the_node_cache_and_slots_hold_compressed_bytes() {
    let (mut cluster, files) = (Cluster::start(1).await, all_kinds());
    let client = cluster.client().await;
    write(&client, &files, compressing()).await;
    let (stored, dir) = (used_bytes(&client).await, cluster.dir().join("staged"));
    client.stage("/ds", &dir, StageOptions::default()).await.unwrap().report.into_result().unwrap();
    assert_eq!(dir.join("phdfs.data").metadata().unwrap().len(), stored);

    for is_cached in [false, true] {
        let config = cluster.config().node_cache(cluster.dir().join("cache"), stored + (1 << 20));
        let dataset = Client::connect(config).await.unwrap().open("/ds").await.unwrap();
        assert_epoch(&dataset, &files).await;
        assert_eq!(dataset.stats().fetched_bytes == 0, is_cached);
    }

    client.create_accelerator("nvme", 2 * stored, &[]).await.unwrap();
    client.create_slot("/ds", SlotOptions::new("nvme")).await.unwrap();
    let is_ready = async || client.slot("ds").await.unwrap().state == SlotState::Loaded;
    wait_until("the slot is loaded", is_ready).await;
    let dataset = cluster.client().await.open("/ds").await.unwrap();
    // Only the slot can serve them now.
    for block in cluster.block_files(0) {
        let len = block.metadata().unwrap().len();
        std::fs::write(block, vec![0; len as usize]).unwrap();
    }
    assert_epoch(&dataset, &files).await;

    cluster.stop_all().await;
    let open = async |below: &str| {
        let url = format!("file://{}{below}", dir.display());
        Dataset::open_staged(&url, OpenOptions::default()).await.unwrap()
    };
    assert_epoch(&open("").await, &files).await;
    let range = open("").await.read_range("mixed", 4_000_000..9_000_000).await.unwrap();
    assert!(range == files["mixed"][4_000_000..9_000_000]);
    let below = files.into_iter().filter(|(path, _)| path.starts_with("small/2/"));
    assert_epoch(&open("/small/2").await, &below.collect()).await;
}
