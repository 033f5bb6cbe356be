//! Each node stages its own share.

use std::collections::BTreeSet;

use phdfs_client::{
    Dataset, Epoch, ErrorKind, Fields, Filter, OpenOptions,
    staging::{Partition, StageOptions},
    training::{Batch, PartitionedDataset, Planner, Scheduler, Sizes, Tail},
};
use phdfs_tests::Cluster;

use super::{open, open_with};
use crate::epochs::{read_epoch, store};

const GROUPS: [usize; 5] = [7, 2, 7, 7, 4];

/// Each rank's dataset.
async fn stage_all(cluster: &Cluster, options: StageOptions, with: OpenOptions) -> Vec<Dataset> {
    let (client, mut datasets) = (cluster.client().await, Vec::new());
    for node in GROUPS {
        let dir = cluster.dir().join(format!("node-{node}"));
        let options = options.clone().partition(Partition::new(GROUPS, node).unwrap());
        client.stage("/ds", &dir, options).await.unwrap();
        datasets.push(open_with(&dir, with.clone()).await.unwrap());
    }
    datasets
}

fn keys(dataset: &Dataset) -> Vec<&str> {
    (0..dataset.len()).map(|sample| dataset.key(sample)).collect()
}

fn planner(dataset: &Dataset, tail: Tail) -> Planner {
    Planner::new(dataset.len(), 4).tail(tail).partition(dataset).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_share_out_every_class_and_refuses_another_layout() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    store(&client, 103).await;
    let whole = client.open("/ds").await.unwrap();
    let scheduler = PartitionedDataset::new(Sizes::new([1.0; 103]).unwrap(), &GROUPS, 0).unwrap();
    let datasets = stage_all(&cluster, StageOptions::default(), OpenOptions::default()).await;
    let mut read = Vec::new();
    for (rank, own) in datasets.iter().enumerate() {
        let share = scheduler.share(rank).unwrap();
        assert_eq!(own.len(), share.len());
        let classes = |dataset| keys(dataset).iter().map(|key| &key[..1]).collect::<BTreeSet<_>>();
        assert_eq!(classes(own), classes(&whole));
        let data = cluster.dir().join(format!("node-{}/phdfs.data", GROUPS[rank]));
        assert_eq!(data.metadata().unwrap().len(), share.len() as u64 * 1000);
        let order = read_epoch(own, Epoch::new(0).rank(rank, 5)).await;
        assert!(!order.is_sorted());
        read.extend(order.into_iter().map(|sample| whole.find_sample(own.key(sample)).unwrap()));
    }
    read.sort_unstable();
    assert!(read.into_iter().eq(0..103));

    for (rank, world_size) in [(1, 5), (0, 4), (0, 1)] {
        let refused = datasets[0].order(&Epoch::new(0).rank(rank, world_size)).err().unwrap();
        assert!(refused.to_string().contains("node 7, for ranks [0, 2, 3] of 5"), "{refused}");
    }
    let elsewhere = datasets[0].read(datasets[1].key(0)).await.unwrap_err();
    assert!(elsewhere.to_string().contains("it is on another node"), "{elsewhere}");
    let stage = async |dir: &str, nodes| {
        let options = StageOptions::default().partition(Partition::even(nodes, 1, 7).unwrap());
        client.stage("/ds", cluster.dir().join(dir), options).await.unwrap_err()
    };
    assert_eq!(stage("node-7", 8).await.kind(), ErrorKind::AlreadyExists);
    assert!(stage("other", 104).await.to_string().contains("103 samples leave node 0 with none"));
}

#[tokio::test(flavor = "multi_thread")]
async fn all_ranks_take_equal_steps_and_resume_from_one_cursor_also_under_a_filter() {
    let cluster = Cluster::start(1).await;
    store(&cluster.client().await, 103).await;
    let filtered = OpenOptions::default().filter(Filter::new([""; 0], ["0/"]).unwrap());
    for (options, samples) in [(OpenOptions::default(), 103), (filtered, 88)] {
        let datasets = stage_all(&cluster, StageOptions::default(), options).await;
        for tail in [Tail::Pad, Tail::Drop] {
            let epoch = |rank| Epoch::new(2).rank(rank, 5);
            let steps = |rank| planner(&datasets[rank], tail).steps(&epoch(rank)).unwrap();
            let sizes = |rank| steps(rank).map(|batch| batch.samples.len()).collect::<Vec<_>>();
            let (mut seen, mut positions, mut taken) = (BTreeSet::new(), BTreeSet::new(), 0);
            for (rank, own) in datasets.iter().enumerate() {
                assert_eq!(sizes(rank), sizes(0));
                for step in 0..=steps(0).len() {
                    let rest = planner(own, tail).resume(&epoch(rank), steps(0).cursor_after(step));
                    assert!(rest.unwrap().eq(steps(rank).skip(step)), "{tail:?} after {step}");
                }
                for Batch { samples, positions: own_positions, .. } in steps(rank) {
                    taken += samples.len();
                    seen.extend(samples.into_iter().map(|sample| own.key(sample)));
                    positions.extend(own_positions);
                }
            }
            assert!(taken > 0 && positions.into_iter().eq(0..taken));
            assert_eq!(seen.len(), if tail == Tail::Pad { samples } else { taken });
        }
        let (own, epoch) = (&datasets[0], Epoch::new(0).rank(0, 5));
        assert!(planner(own, Tail::Exact).steps(&epoch).is_err());
        assert!(Planner::new(3, 1).partition(&own.subset(0..3)).is_err());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sample_is_never_split_and_files_of_no_sample_are_on_every_node() {
    let cluster = Cluster::start(1).await;
    let mut writer = cluster.client().await.writer("/ds", Default::default()).await.unwrap();
    for path in (0..20).flat_map(|n| [format!("images/{n:02}"), format!("labels/{n:02}")]) {
        writer.add(&path, &path).await.unwrap();
    }
    writer.add("classes.txt", "cat").await.unwrap();
    assert!(writer.finish().await.unwrap().failures.is_empty());
    let fields = Fields::parse(["image=images/{}", "label=labels/{}"]).unwrap();

    stage_all(&cluster, StageOptions::default(), OpenOptions::default()).await;
    let dir = cluster.dir().join("node-2");
    let split = open_with(&dir, OpenOptions::default().fields(fields.clone())).await.unwrap_err();
    assert!(split.to_string().contains("has files on several nodes"), "{split}");

    let options = StageOptions::default().fields(fields).overwrite(true);
    for own in stage_all(&cluster, options, OpenOptions::default()).await {
        assert_eq!(own.read("classes.txt").await.unwrap(), "cat");
        let mut samples = own.alone().epoch(&Epoch::new(0)).unwrap();
        while let Some(sample) = samples.next().await {
            assert!(sample.unwrap().files().map(|(_, path, data)| *data == path).eq([true; 2]));
        }
    }
    assert_eq!(open(&dir).await.unwrap().len(), 4);
}
