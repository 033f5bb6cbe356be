//! Manifests that datanodes keep: built once, fetched a page at a time, and made again if lost.

use std::{fs, path::PathBuf, time::Duration};

use futures::future::join_all;
use phdfs_client::{
    Client, Config, Dataset, Epoch, ErrorKind, OpenOptions, RepileOptions, WriteOptions,
    internal::ManifestSource,
};
use phdfs_common::wire::{
    Refusal,
    manifest::{FindKeepers, ManifestId, ManifestPart},
    namenode::Describe,
};
use phdfs_tests::{Cluster, wait_until};

use crate::monitoring::get;

const FILES: usize = 40_000;
const FOLDER_FILES: usize = 500;

fn path(file: usize) -> String {
    let class = file / FOLDER_FILES;
    format!("train/n{class:08}/n{class:08}_{}.JPEG", file % FOLDER_FILES * 31)
}

/// Each file holds its path, after `prefix`.
async fn store(client: &Client, files: impl Iterator<Item = usize>, prefix: &str) {
    let mut writer = client.writer("/ds", WriteOptions::default().overwrite(true)).await.unwrap();
    for path in files.map(path) {
        writer.add(&path, format!("{prefix}{path}")).await.unwrap();
    }
    writer.finish().await.unwrap().into_result().unwrap();
}

async fn filled(datanodes: usize) -> Cluster {
    let cluster = Cluster::start(datanodes).await;
    store(&cluster.client().await, 0..FILES, "").await;
    cluster
}

fn machine(cluster: &Cluster, name: &str) -> Config {
    cluster.config().manifest_dir(cluster.dir().join(name))
}

/// With so small a budget, the manifest counts as large.
async fn open_lazily(cluster: &Cluster, name: &str) -> Dataset {
    let config = machine(cluster, name).memory_budget(1 << 20).timeout(Duration::from_secs(2));
    let dataset = Client::connect(config).await.unwrap().open("/ds").await.unwrap();
    assert!(!dataset.is_loaded());
    dataset
}

fn files_in(dir: PathBuf, extension: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

fn kept(cluster: &Cluster, datanode: usize, extension: &str) -> Vec<PathBuf> {
    files_in(cluster.datanodes[datanode].config.disks[0].join("worker"), extension)
}

fn pack_bytes(cluster: &Cluster, machine: &str) -> u64 {
    let packs = files_in(cluster.dir().join(machine), "pages");
    packs.iter().map(|pack| pack.metadata().unwrap().len()).sum()
}

/// The requests of a kind that the namenode has had.
async fn requests(cluster: &Cluster, kind: &str) -> u64 {
    let (_, metrics) = get(cluster.namenodes[0].config.listen, "/metrics").await;
    let is_count =
        |line: &&str| line.starts_with("phdfs_request_seconds_count") && line.contains(kind);
    metrics
        .lines()
        .filter(is_count)
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

async fn assert_reads(dataset: &Dataset, count: usize) {
    let mut samples = dataset.epoch(&Epoch::new(0)).unwrap();
    for _ in 0..count {
        let sample = samples.next().await.unwrap().unwrap();
        assert_eq!(sample.data(), sample.key());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_version_is_listed_once_for_all_machines_and_takes_under_24_bytes_a_file() {
    let cluster = filled(3).await;
    let open = async |name: String| {
        let client = Client::connect(machine(&cluster, &name)).await.unwrap();
        let dataset = client.open("/ds").await.unwrap();
        assert_eq!((dataset.len(), client.stats().namenode_calls), (FILES, 2));
        dataset
    };
    let datasets = join_all((0..8).map(|process| open(format!("machine-{}", process / 2)))).await;
    assert_reads(&datasets[7], 2000).await;
    // 1,024 rows, and then 16,384 at a time.
    assert_eq!(requests(&cluster, "Walk").await, 4);
    assert!(pack_bytes(&cluster, "machine-0") < 24 * FILES as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn pages_come_when_wanted_with_no_namenode_and_either_keeper() {
    let mut cluster = filled(2).await;
    let [first, second, third] = [
        open_lazily(&cluster, "a").await,
        open_lazily(&cluster, "b").await,
        open_lazily(&cluster, "c").await,
    ];
    assert_eq!(first.read(&path(7)).await.unwrap(), path(7));
    assert!(!first.is_loaded());
    let is_whole =
        |datanode| kept(&cluster, datanode, "pages").first().map(|pack| fs::read(pack).unwrap());
    wait_until("both keepers have all pages", async || is_whole(0) == is_whole(1)).await;

    cluster.stop_namenode(0).await;
    for (datanode, dataset) in [(0, &first), (1, &second)] {
        cluster.stop_datanode(datanode).await;
        // A method that cannot wait blocks.
        assert_eq!(
            dataset.find_sample(&path(FILES - 1)).map(|at| dataset.key(at)),
            Some(&*path(FILES - 1))
        );
        assert_reads(dataset, 3000).await;
        cluster.start_datanode(datanode).await;
    }

    cluster.stop_datanode(0).await;
    cluster.stop_datanode(1).await;
    let error = third.read_samples([5]).next().await.unwrap().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("file 5 of /ds"),
        "{error}"
    );
    assert_eq!(third.load_manifest().await.unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test(flavor = "multi_thread")]
async fn pages_that_are_lost_or_damaged_are_made_again() {
    let cluster = filled(1).await;
    let flip = |packs: Vec<PathBuf>| {
        let pack = fs::File::options().write(true).open(&packs[0]).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&pack, b"damage", 200_000).unwrap();
    };
    let datasets = [open_lazily(&cluster, "a").await, open_lazily(&cluster, "b").await];
    let walks = requests(&cluster, "Walk").await;
    flip(kept(&cluster, 0, "pages"));
    assert_reads(&datasets[0], 3000).await;
    assert_eq!(requests(&cluster, "Walk").await, walks + 1);

    flip(files_in(cluster.dir().join("a"), "pages"));
    assert_reads(&open_lazily(&cluster, "a").await, 3000).await;
    assert_eq!(requests(&cluster, "Walk").await, walks + 1);

    fs::remove_dir_all(cluster.datanodes[0].config.disks[0].join("worker")).unwrap();
    assert_reads(&datasets[1], 3000).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_version_shares_the_pages_that_did_not_change_and_equals_a_new_listing() {
    let cluster = filled(1).await;
    let client = Client::connect(machine(&cluster, "a")).await.unwrap();
    // Another machine has nothing to share, and a brief open asks only the namenode.
    let lister = Client::connect(machine(&cluster, "b")).await.unwrap();
    let compare = async |top: &str| {
        let kept = client.open(top).await.unwrap();
        let listed = lister.open_with(top, OpenOptions::default().brief(true)).await.unwrap();
        assert!(kept.dirs().eq(listed.dirs()) && kept.len() == listed.len(), "{top}");
        for file in 0..kept.len() {
            assert_eq!(
                (kept.file(file), kept.sample_pile(file)),
                (listed.file(file), listed.sample_pile(file))
            );
        }
    };
    compare("/ds").await;
    let (whole, walks) = (pack_bytes(&cluster, "a"), requests(&cluster, "Walk").await);
    store(&client, 20_000..20_010, "new").await;
    assert_eq!(
        client.open("/ds").await.unwrap().read(&path(20_005)).await.unwrap(),
        format!("new{}", path(20_005))
    );
    assert_eq!(requests(&cluster, "Walk").await, walks + 1);
    assert!(pack_bytes(&cluster, "a") < whole + whole / 2);
    // A directory has the pages that lie wholly inside it.
    client.open("/ds/train").await.unwrap();
    assert!(pack_bytes(&cluster, "a") < 2 * whole);

    client.create_snapshot("/ds", "kept").await.unwrap();
    for step in 0..6 {
        match step {
            0 => client.rename("/ds/train/n00000003", "/ds/train/n00000070b").await.unwrap(),
            1 => client.remove_all("/ds/train/n00000079").await.unwrap(),
            2 => client.create_dir_all("/ds/a/empty").await.unwrap(),
            3 => store(&client, FILES..FILES + 700, "").await,
            4 => {
                drop(client.repile("/ds/train/n00000030", RepileOptions::default()).await.unwrap())
            }
            _ => client.write("/ds/zebra", "last").await.unwrap(),
        }
        compare(["/ds", "/ds/train"][step % 2]).await;
    }
    compare("/ds").await;
    compare("/ds@kept/train/n00000003").await;
    compare("/ds@kept/train").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_left_of_a_deleted_dataset() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    store(&client, 0..5000, "").await;
    drop(client.open("/ds").await.unwrap());
    assert_eq!(kept(&cluster, 0, "manifest").len(), 1);
    let namenodes = &client.connection().namenodes;
    let described = namenodes.call(Describe { dataset: "ds".to_owned().try_into().unwrap() }).await;
    let find = FindKeepers(described.unwrap().record.current.dataset);
    client.remove_all("/ds").await.unwrap();
    wait_until("the namenode has forgotten it", async || {
        namenodes
            .call(find.clone())
            .await
            .is_err_and(|error| error.refusal() == Some(&Refusal::DatasetGone))
    })
    .await;
    let is_collected =
        || ["manifest", "pages", "places"].iter().all(|kind| kept(&cluster, 0, kind).is_empty());
    wait_until("its manifest is collected", async || is_collected()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_s_workers_ask_the_namenode_nothing_and_its_ranks_share_one_pin() {
    let cluster = Cluster::start_with(1, 1, Default::default()).await;
    store(&cluster.client().await, 0..5000, "").await;
    let applied = async || {
        let (_, metrics) = get(cluster.namenodes[0].config.listen, "/metrics").await;
        metrics.lines().find(|line| line.starts_with("phdfs_applied_index")).unwrap().to_owned()
    };
    let rank = cluster.client().await.open("/ds").await.unwrap();
    // A writer leaves a chore behind, so the log may still grow for a moment.
    wait_until("a rank opens with no entry in the log", async || {
        let before = applied().await;
        cluster.client().await.open("/ds").await.unwrap();
        applied().await == before
    })
    .await;

    let (forked, spawned) = (cluster.client().await, cluster.client().await);
    let handed = OpenOptions::default().version(rank.version()).handover(&rank.handover().unwrap());
    assert_reads(&rank.through(&forked), 5000).await;
    assert_reads(&spawned.open_with("/ds", handed).await.unwrap(), 5000).await;
    assert_eq!([forked, spawned].map(|worker| worker.stats().namenode_calls), [0, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_keeper_lists_nothing_for_a_version_of_another_history() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    store(&client, 0..5000, "").await;
    let namenodes = &client.connection().namenodes;
    let described = namenodes.call(Describe { dataset: "ds".to_owned().try_into().unwrap() }).await;
    let id = ManifestId::new(&described.unwrap().record.current, vec![Default::default()]);
    let keepers = namenodes.call(FindKeepers(id.dataset)).await.unwrap().nodes;
    for (stamp, is_listed) in [(!id.stamp, false), (id.stamp, true)] {
        let source =
            ManifestSource::new(client.connection(), ManifestId { stamp, ..id.clone() }, &keepers);
        assert_eq!(source.ask_any(0, ManifestPart::Root).await.is_some(), is_listed);
    }
}
