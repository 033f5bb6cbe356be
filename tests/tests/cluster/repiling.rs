//! Repiling and compaction under readers, writers and interruptions, and what a survey shows.

use std::collections::BTreeMap;

use phdfs_client::{
    Client, CompactOptions, Dataset, Epoch, ErrorKind, Layout, Metadata, Progress, RepileOptions,
    Shuffle, WriteOptions,
};
use phdfs_tests::{Cluster, contents, wait_until};

type Files = BTreeMap<String, Vec<u8>>;

const MIXED: Layout = Layout::Mixed { seed: 1 };

fn small() -> WriteOptions {
    WriteOptions::default().pile_bytes(16 << 10).block_bytes(64 << 10)
}

/// Stores `classes` directories of `each` files in `/d`, in order.
async fn store(client: &Client, classes: u64, each: u64, len: usize, how: WriteOptions) -> Files {
    let (mut writer, mut files) = (client.writer("/d", how).await.unwrap(), Files::new());
    for file in 0..classes * each {
        let (path, data) = (format!("{}/{}", file / each, file % each), contents(file, len));
        writer.add(&path, &data).await.unwrap();
        files.insert(path, data);
    }
    writer.finish().await.unwrap().into_result().unwrap();
    files
}

async fn read_all(dataset: &Dataset) -> Files {
    let data = dataset.read_files(0..dataset.file_count()).collect().await.unwrap();
    data.iter().enumerate().map(|(n, data)| (dataset.file(n).path.into(), data.to_vec())).collect()
}

async fn assert_holds(client: &Client, path: &str, expected: &Files) {
    let options = phdfs_client::OpenOptions::default().brief(true);
    let found = read_all(&client.open_with(path, options).await.unwrap()).await;
    assert!(found.keys().eq(expected.keys()), "{path} has other paths");
    assert!(found == *expected, "{path} has other contents");
}

#[tokio::test(flavor = "multi_thread")]
async fn files_of_any_size_keep_their_contents_and_metadata() {
    let cluster = Cluster::start(3).await;
    let client = cluster.client().await;
    let mut files = store(&client, 3, 20, 700, small()).await;
    let mut writer = client.writer("/d", small()).await.unwrap();
    let metadata = Metadata::default().mode(0o600).mtime(std::time::UNIX_EPOCH);
    for len in [0, 16 << 10, (16 << 10) + 1, 32 << 10, 300_000] {
        let (path, data) = (format!("1/odd{len}"), contents(9, len));
        writer.add_with(&path, metadata, &data).await.unwrap();
        files.insert(path, data);
    }
    writer.add_dir("empty", metadata).await.unwrap();
    writer.finish().await.unwrap().into_result().unwrap();
    let listing = async || client.walk("/d").await.unwrap().collect().await.unwrap();
    let before = listing().await;

    let bytes: usize = files.values().map(Vec::len).sum();
    for (layout, write) in [(MIXED, WriteOptions::default()), (Layout::Dir, small())] {
        let progress = Progress::default();
        let options = RepileOptions::default().layout(layout).write(write);
        let repiled = client.repile("/d", options.progress(progress.clone())).await.unwrap();
        assert_eq!((repiled.files, repiled.bytes, repiled.changed), (65, bytes as u64, 0));
        assert_eq!((progress.files(), progress.bytes().0), ((65, 65), bytes as u64));
        assert_eq!(listing().await, before);
        assert_holds(&client, "/d", &files).await;
    }
    assert_eq!(client.repile("/d/2", RepileOptions::default()).await.unwrap().files, 20);
    assert_eq!(client.repile("/d/empty", RepileOptions::default()).await.unwrap().files, 0);
    assert_eq!(client.survey("/d").await.unwrap().dead_bytes, 20 * 700);

    client.create_snapshot("/d", "v1").await.unwrap();
    for (path, kind) in [
        ("/d@v1", ErrorKind::PermissionDenied),
        ("/d/0/0", ErrorKind::InvalidInput),
        ("/d/nowhere", ErrorKind::NotFound),
        ("/nowhere", ErrorKind::NotFound),
    ] {
        let error = client.repile(path, RepileOptions::default()).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(path), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn changes_made_during_a_repile_win_and_its_readers_notice_nothing() {
    let cluster = Cluster::start(3).await;
    let (client, other) = (cluster.client().await, cluster.client().await);
    let original = store(&client, 10, 30, 1000, small()).await;
    client.create_snapshot("/d", "before").await.unwrap();
    let open = other.open("/d").await.unwrap();
    let mut epoch = open.epoch(&Epoch::new(0)).unwrap();
    epoch.next().await.unwrap().unwrap();

    // The grouping is asked after the version is pinned and before anything moves.
    let (planning, is_planning) = tokio::sync::oneshot::channel();
    let (changed, is_changed) = std::sync::mpsc::channel::<()>();
    let gate = std::sync::Mutex::new(Some((planning, is_changed)));
    let grouping = move |path: &str| {
        if let Some((planning, is_changed)) = gate.lock().unwrap().take() {
            planning.send(()).unwrap();
            is_changed.recv().unwrap();
        }
        Some(path[2..].to_owned())
    };
    let layout = Layout::Groups(std::sync::Arc::new(grouping));
    let repiling = client.repile("/d", RepileOptions::default().layout(layout).write(small()));
    let changing = async {
        is_planning.await.unwrap();
        other.write("/d/0/0", "new").await.unwrap();
        other.remove("/d/0/1").await.unwrap();
        other.rename("/d/0/2", "/d/0/renamed").await.unwrap();
        other.remove_all("/d/1").await.unwrap();
        other.rename("/d/2", "/d/two").await.unwrap();
        other.write("/d/2", "a file where a directory was").await.unwrap();
        changed.send(()).unwrap();
    };
    let (repiled, ()) = tokio::join!(repiling, changing);
    let repiled = repiled.unwrap().into_result().unwrap();
    assert_eq!((repiled.files, repiled.changed), (237, 63));

    let mut expected = Files::from([("2".into(), b"a file where a directory was".to_vec())]);
    for (path, data) in original.clone() {
        match path.split_once('/').unwrap() {
            ("0", "0") => expected.insert(path, b"new".to_vec()),
            ("0", "1") | ("1", _) => None,
            ("0", "2") => expected.insert("0/renamed".into(), data),
            ("2", name) => expected.insert(format!("two/{name}"), data),
            _ => expected.insert(path, data),
        };
    }
    assert_holds(&client, "/d", &expected).await;
    assert_eq!(client.stat("/d/1").await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_holds(&client, "/d@before", &original).await;
    assert!(read_all(&open).await == original);
    for _ in 1..original.len() {
        let sample = epoch.next().await.unwrap().unwrap();
        assert!(*sample.data() == original[sample.key()]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repile_that_is_cut_off_loses_nothing_and_can_be_run_again() {
    let cluster = Cluster::start(3).await;
    let client = cluster.client().await;
    let files = store(&client, 10, 100, 1000, small()).await;
    let options = RepileOptions::default().layout(MIXED).write(small());
    let progress = Progress::default();

    let mut repiling = Box::pin(client.repile("/d", options.clone().progress(progress.clone())));
    let halfway = std::future::poll_fn(|cx| {
        assert!(repiling.as_mut().poll(cx).is_pending());
        if progress.files().0 >= 400 { ().into() } else { std::task::Poll::Pending }
    });
    halfway.await;
    drop(repiling);
    assert_holds(&client, "/d", &files).await;
    let survey = client.survey("/d").await.unwrap();
    assert!((100_000..900_000).contains(&survey.dead_bytes), "{survey:?}");
    assert_eq!(survey.layout, None);

    // A commit that was on its way may still land, and the new job then loses that race.
    let repiled = client.repile("/d", options).await.unwrap().into_result().unwrap();
    assert_eq!(repiled.files + repiled.changed, 1000);
    assert_holds(&client, "/d", &files).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn piles_order_is_starved_by_dir_and_as_good_as_uniform_on_mixed() {
    let cluster = Cluster::start(3).await;
    let client = cluster.client().await;
    let piles = WriteOptions::default().pile_bytes(4096);
    store(&client, 1000, 6, 110, piles.clone()).await;
    let epoch = Epoch::new(3).shuffle(Shuffle::PILES);

    let mix = client.open("/d").await.unwrap().class_mix(&epoch, 256).unwrap();
    // 1000 × (1 − the chance that a batch has none of a class's 6 files).
    assert!((mix.uniform_classes - 230.3).abs() < 2.0, "{mix:?}");
    assert!(mix.ratio() < 0.5 && mix.warning().unwrap().contains("--pile-by mixed"), "{mix:?}");

    let options = RepileOptions::default().layout(MIXED).write(piles);
    assert_eq!(client.repile("/d", options).await.unwrap().files, 6000);
    let dataset = client.open("/d").await.unwrap();
    let mix = dataset.class_mix(&epoch, 256).unwrap();
    assert!(mix.ratio() >= 0.97 && mix.warning().is_none(), "{mix:?}");

    let order: Vec<_> = dataset.order(&epoch).unwrap().iter().collect();
    let classes = |batch: &[usize]| {
        let classes = batch.iter().map(|&sample| dataset.key(sample).split('/').next());
        classes.collect::<std::collections::HashSet<_>>().len()
    };
    let counted = order.chunks_exact(256).map(classes).sum::<usize>() as f64 / 23.0;
    assert!((counted - mix.classes).abs() < 4.0, "{counted} against {mix:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn compaction_empties_dead_blocks_only_and_their_space_comes_back() {
    let cluster = Cluster::start(3).await;
    let client = cluster.client().await;
    // Each directory is one block.
    let mut files = store(&client, 4, 64, 1024, small()).await;
    let doomed = (0..48).flat_map(|n| [format!("0/{}", n * 4 / 3), format!("1/{}", n * 4 / 3)]);
    for path in doomed.chain(["2/0".into()]) {
        client.remove(&format!("/d/{path}")).await.unwrap();
        files.remove(&path);
    }
    let survey = client.survey("/d").await.unwrap();
    assert_eq!((survey.files, survey.blocks, survey.piles), (159, 4, 16));
    assert_eq!((survey.bytes, survey.dead_bytes), (159 * 1024, 97 * 1024));
    assert!(survey.sizes.iter().map(|size| (size.below, size.files)).eq([(4096, 159)]));

    let options = CompactOptions::default().write(small());
    for is_dry_run in [true, false] {
        let done = client.compact("/d", options.clone().dry_run(is_dry_run)).await.unwrap();
        assert_eq!((done.files, done.emptied.blocks, done.emptied.dead_bytes), (32, 2, 96 * 1024));
    }
    let survey = client.survey("/d").await.unwrap();
    assert_eq!((survey.blocks, survey.piles, survey.dead_bytes), (3, 10, 1024));
    assert_holds(&client, "/d", &files).await;
    assert_eq!(client.compact("/d", options.clone()).await.unwrap().files, 0);

    wait_until("the old blocks are freed", async || {
        client.drop_idle_pins("/d").await.unwrap();
        client.check("/d").await.unwrap().blocks == 3
    })
    .await;
    assert_holds(&client, "/d", &files).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn compaction_merges_files_written_one_by_one_and_leaves_a_large_one() {
    let cluster = Cluster::start(3).await;
    let client = cluster.client().await;
    let mut files = store(&client, 1, 1, (64 << 10) + 10, small()).await;
    for file in 0..12 {
        let (path, data) = (format!("one/{file}"), contents(file, 100));
        client.write(&format!("/d/{path}"), &data).await.unwrap();
        files.insert(path, data);
    }
    let done = client.compact("/d", CompactOptions::default().write(small())).await.unwrap();
    assert_eq!((done.files, done.emptied.blocks), (12, 12));
    assert_eq!(client.survey("/d").await.unwrap().blocks, 3);
    assert_holds(&client, "/d", &files).await;

    let reader = cluster.client().await;
    for file in 0..12 {
        reader.read(&format!("/d/one/{file}")).await.unwrap();
    }
    assert_eq!(reader.stats().datanode_requests, 1);
}
