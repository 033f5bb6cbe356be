//! Traces, and repiling by them.

use std::path::Path;

use phdfs_client::{Client, ErrorKind, Fields, PutOptions, RepileOptions, WriteOptions};
use phdfs_tests::{Cluster, contents};

const GROUPS: usize = 40;
const GROUP_FILES: usize = 50;
const FILES: usize = GROUPS * GROUP_FILES;
const FILE_BYTES: usize = 1024;

fn piles() -> WriteOptions {
    WriteOptions::default().pile_bytes(128 << 10)
}

/// The files of a group are all in different directories.
fn path(file: usize) -> String {
    format!("/d/{}/{}", file / 20, file % 20)
}

/// Visits every group `passes` times, in any order. One read in ten is a stray.
fn workload(seed: u64, passes: usize) -> Vec<usize> {
    let mut files: Vec<_> = (0..FILES).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut files);
    let mut groups: Vec<_> = files.chunks(GROUP_FILES).map(<[_]>::to_vec).collect();
    let (mut random, mut reads) = (fastrand::Rng::with_seed(seed), Vec::new());
    for _ in 0..passes {
        random.shuffle(&mut groups);
        for group in &mut groups {
            random.shuffle(group);
            for &file in &*group {
                reads.extend((random.usize(..9) == 0).then(|| random.usize(..FILES)));
                reads.push(file);
            }
        }
    }
    reads
}

async fn connect(cluster: &Cluster, trace: Option<&Path>) -> Client {
    let config = cluster.config().guess_cache_size(400 << 10);
    Client::connect(trace.into_iter().fold(config, |config, file| config.trace(file)))
        .await
        .unwrap()
}

/// The datanode requests that a new client makes for `reads`.
async fn requests(cluster: &Cluster, reads: &[usize], trace: Option<&Path>) -> u64 {
    let client = connect(cluster, trace).await;
    for &file in reads {
        assert!(client.read(&path(file)).await.unwrap() == contents(file as u64, FILE_BYTES));
    }
    client.stats().datanode_requests
}

#[tokio::test(flavor = "multi_thread")]
async fn repiling_by_one_trace_cuts_the_requests_of_another_as_predicted() {
    let cluster = Cluster::start(3).await;
    let client = connect(&cluster, None).await;
    let mut writer = client.writer("/d", piles()).await.unwrap();
    for file in 0..FILES {
        writer.add(&path(file)[3..], contents(file as u64, FILE_BYTES)).await.unwrap();
    }
    writer.add("unread/file", "unread").await.unwrap();
    writer.finish().await.unwrap().into_result().unwrap();
    let (training, other) = (workload(1, 3), workload(2, 1));
    let trace = cluster.dir().join("trace");
    let (trained_before, before) =
        tokio::join!(requests(&cluster, &training, Some(&trace)), requests(&cluster, &other, None));

    let options = RepileOptions::default().trace(&trace).write(piles());
    let version = client.dataset_info("/d").await.unwrap().version;
    let forecast = client.repile("/d", options.clone().dry_run(true)).await.unwrap();
    assert_eq!(client.dataset_info("/d").await.unwrap().version, version);
    let repiled = client.repile("/d", options).await.unwrap().into_result().unwrap();
    assert_eq!((repiled.files, repiled.lesson), (forecast.files, forecast.lesson));
    assert_eq!(repiled.files, FILES as u64 + 1);
    assert_eq!(client.read("/d/unread/file").await.unwrap(), "unread");
    assert_eq!(client.survey("/d").await.unwrap().layout, Some("learned"));

    let after = requests(&cluster, &other, None).await;
    assert!(after * 5 <= before, "{before} requests became {after}");
    let lesson = repiled.lesson.unwrap();
    let trained_after = requests(&cluster, &training, None).await;
    println!("{before} -> {after}; {trained_before} -> {trained_after}; {lesson:?}");
    for (predicted, real) in
        [(lesson.requests_before, trained_before), (lesson.requests_after, trained_after)]
    {
        assert!(predicted.abs_diff(real) * 20 <= real, "predicted {predicted}, made {real}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_read_by_path_is_traced_and_an_epoch_is_not() {
    let cluster = Cluster::start(3).await;
    let trace = cluster.dir().join("trace");
    let client = connect(&cluster, Some(&trace)).await;
    let mut writer = client.writer("/d", piles()).await.unwrap();
    for name in ["a", "b", "c", "d", "e", "f", "g"] {
        writer.add(name, name).await.unwrap();
    }
    writer.finish().await.unwrap().into_result().unwrap();

    client.read("/d//a").await.unwrap();
    client.read_range("/d/b", 1..).await.unwrap();
    client.read_many(["/d/d", "/d/c"]).await.unwrap().collect().await.unwrap();
    let dataset = client.open("/d").await.unwrap();
    dataset.read("e").await.unwrap();
    dataset.read_many(["g", "f"]).unwrap().collect().await.unwrap();
    dataset.epoch(&phdfs_client::Epoch::new(0)).unwrap().next().await.unwrap().unwrap();
    client.flush_trace().await.unwrap();

    let text = std::fs::read_to_string(&trace).unwrap();
    let paths: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("/d/")).collect();
    assert_eq!(paths, ["a", "b", "d", "c", "e", "g", "f"]);
    assert!(text.starts_with("\nphdfs-trace 1 "), "{text}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trace_that_cannot_be_used_is_named_and_nothing_moves() {
    let cluster = Cluster::start(3).await;
    let client = cluster.client().await;
    client.write("/d/a", "a").await.unwrap();
    let version = client.dataset_info("/d").await.unwrap().version;
    let trace = cluster.dir().join("reads.txt");
    let repile = async || client.repile("/d", RepileOptions::default().trace(&trace)).await;

    let error = repile().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("reads.txt"), "{error}");
    std::fs::write(&trace, b"/other/a\n\xff\xfe\n").unwrap();
    let error = repile().await.unwrap_err().to_string();
    assert!(error.contains("none of its 2 lines") && error.contains("/d/a"), "{error}");
    assert_eq!(client.dataset_info("/d").await.unwrap().version, version);

    let error = Client::connect(cluster.config().trace(trace.join("x"))).await.unwrap_err();
    assert!(error.to_string().contains("cannot record a trace"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sample_stays_whole_when_only_part_of_it_is_traced_or_named() {
    let cluster = Cluster::start(3).await;
    let (source, trace) = (cluster.dir().join("source"), cluster.dir().join("trace"));
    for dir in ["images", "labels"] {
        std::fs::create_dir_all(source.join(dir)).unwrap();
        (0..60).for_each(|n| std::fs::write(source.join(format!("{dir}/{n}")), [n; 900]).unwrap());
    }
    let client = cluster.client().await;
    let fields = Fields::parse(["image=images/{}", "label=labels/{}"]).unwrap();
    let stored = client.put(&source, "/d", PutOptions::default().fields(fields)).await.unwrap();
    assert_eq!(stored.files, 120);
    let traced: String = (0..30).map(|n| format!("/d/images/{}\n", n * 7 % 60)).collect();
    std::fs::write(&trace, traced).unwrap();

    // A pile holds two samples, and has room for half of another.
    let options = RepileOptions::default().write(WriteOptions::default().pile_bytes(4600));
    for options in [options.clone(), options.trace(&trace)] {
        assert_eq!(client.repile("/d/images", options).await.unwrap().files, 120);
        let survey = client.survey("/d").await.unwrap();
        assert_eq!((survey.piles, survey.samples), (30, 60));
        let blocks = survey.blocks;
        assert_eq!((blocks, survey.dead_bytes), (1, 0));
    }
}
