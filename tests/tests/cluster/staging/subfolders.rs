//! A directory's samples are whole, wherever their other files lie.

use phdfs_client::{
    Dataset, Epoch, Fields, Filter, OpenOptions, PutOptions,
    staging::{Partition, StageOptions},
};
use phdfs_tests::Cluster;

use super::{open, open_with};

/// Each sample's paths, once each file is seen to hold its own.
async fn samples(dataset: Dataset) -> Vec<String> {
    let (mut all, mut epoch) = (Vec::new(), dataset.alone().epoch(&Epoch::new(0)).unwrap());
    while let Some(sample) = epoch.next().await {
        let sample = sample.unwrap();
        assert!(sample.files().all(|(_, path, data)| *data == path));
        all.push(sample.files().map(|(_, path, _)| path).collect::<Vec<_>>().join(" "));
    }
    all.sort();
    all
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subfolder_brings_the_labels_beside_it_in_the_cluster_and_in_copies() {
    let cluster = Cluster::start(1).await;
    let (client, source) = (cluster.client().await, cluster.dir().join("source"));
    let train = [
        "images/train/a.jpg labels/train/a.txt",
        "images/train/b.JPG",
        "images/train/c.jpg labels/train/c.txt",
    ];
    let others =
        ["images/val/a.jpg", "labels/val/a.txt", "images/test/a.jpg", "labels/train/README"];
    for path in train.iter().flat_map(|sample| sample.split(' ')).chain(others) {
        std::fs::create_dir_all(source.join(path).parent().unwrap()).unwrap();
        std::fs::write(source.join(path), path).unwrap();
    }
    let fields = Fields::parse(["image=images/{}.jpg", "label?=labels/{}.txt"]).unwrap();
    let report = client.put(&source, "/ds", PutOptions::default().fields(fields)).await.unwrap();
    assert!(report.failures.is_empty());

    let stored = async |path| samples(client.open(path).await.unwrap()).await;
    assert_eq!(stored("/ds/images/train").await, train);
    assert_eq!(stored("/ds/labels/train").await, [train[0], train[2]]);
    assert_eq!(stored("/ds/images/train/a.jpg").await, train[..1]);
    assert_eq!(stored("/ds/images/test").await, ["images/test/a.jpg"]);
    let filter = OpenOptions::default().filter(Filter::new(["*.jpg"], ["a.*"]).unwrap());
    let filtered = client.open_with("/ds/images/train", filter).await.unwrap();
    assert_eq!(samples(filtered).await, train[2..]);
    let upwards = OpenOptions::default().fields(Fields::parse(["label?=../{}.txt"]).unwrap());
    let refused = client.open_with("/ds/images", upwards).await.unwrap_err();
    assert!(refused.to_string().contains("`..` matches nothing"), "{refused}");

    let required = OpenOptions::default().require_samples(true);
    let unmatched = client.open_with("/ds/labels/train/README", required).await.unwrap_err();
    let unmatched = unmatched.to_string();
    assert!(unmatched.contains("image=images/{}.jpg, label?=labels/{}.txt"), "{unmatched}");

    let [whole, part] = ["whole", "part"].map(|name| cluster.dir().join(name));
    client.stage("/ds", &whole, StageOptions::default()).await.unwrap();
    assert_eq!(samples(open(&whole.join("images/train")).await.unwrap()).await, train);
    let staged = client.stage("/ds/images/train", &part, StageOptions::default()).await.unwrap();
    assert_eq!(staged.report.files, 5);
    assert_eq!(samples(open(&part).await.unwrap()).await, train);
    let files = open_with(&part, OpenOptions::default().without_fields()).await.unwrap();
    assert_eq!(files.len(), 3);

    let (url, mut shared) = (format!("file://{}/images/train", whole.display()), Vec::new());
    for node in 0..2 {
        let options = StageOptions::default().partition(Partition::even(2, 1, node).unwrap());
        let dir = cluster.dir().join(format!("node-{node}"));
        client.stage(&url, &dir, options).await.unwrap();
        shared.extend(samples(open(&dir).await.unwrap()).await);
    }
    shared.sort();
    assert_eq!(shared, train);
}
