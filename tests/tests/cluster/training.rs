//! Selections, joins, and fetching batches ahead.

use futures::FutureExt;
use phdfs_client::{
    Client, Dataset, ErrorKind, Fields, Filter, OpenOptions, WriteOptions,
    training::{Consumer, Join, Lookahead},
};
use phdfs_tests::{Cluster, contents};

const BYTES: usize = 10_000;

/// Each file holds what `contents` gives for its place in `paths`.
async fn store(client: &Client, dataset: &str, paths: impl IntoIterator<Item: AsRef<str>>) {
    // Piles smaller than the files, so that each is joined from pieces.
    let mut writer =
        client.writer(dataset, WriteOptions::default().pile_bytes(8192)).await.unwrap();
    for (path, seed) in paths.into_iter().zip(0..) {
        writer.add(path.as_ref(), contents(seed, BYTES)).await.unwrap();
    }
    writer.finish().await.unwrap().into_result().unwrap();
}

fn keys(dataset: &Dataset) -> Vec<&str> {
    (0..dataset.len()).map(|sample| dataset.key(sample)).collect()
}

fn with_fields<const N: usize>(fields: [&str; N]) -> OpenOptions {
    OpenOptions::default().fields(Fields::parse(fields).unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn key_lists_and_filters_choose_samples_and_only_those_must_be_complete() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    store(&client, "/ds", ["d/a.jpg", "d/a.txt", "d/b.jpg", "d/c.jpg", "d/c.txt"]).await;
    let pairs = with_fields(["image={}.jpg", "label={}.txt"]);
    let open = async |options| client.open_with("/ds/d", options).await;

    let listed = open(pairs.clone().keys(["d/c", "d/a", "d/c"])).await.unwrap();
    assert_eq!(keys(&listed), ["d/c", "d/a", "d/c"]);
    assert_eq!(["d/a", "d/b", "d/c"].map(|key| listed.find_sample(key)), [Some(1), None, Some(0)]);
    let sample = listed.read_samples([0]).next().await.unwrap().unwrap();
    assert!(sample.field("label").eq([&contents(4, BYTES)]));

    assert!(open(pairs.clone()).await.unwrap_err().to_string().contains("\"d/b\""));
    assert_eq!(open(pairs.clone().keys(["z"])).await.unwrap_err().kind(), ErrorKind::NotFound);
    let lenient =
        open(pairs.clone().keys(["z", "d/b", "d/a"]).drop_incomplete(true)).await.unwrap();
    assert_eq!((keys(&lenient), lenient.dropped_samples()), (vec!["d/a"], 2));

    let without_b = Filter::new([""; 0], ["/b.*"]).unwrap();
    let filtered = open(pairs.filter(without_b)).await.unwrap();
    assert_eq!(keys(&filtered), ["d/a", "d/c"]);
    assert_eq!(filtered.fingerprint(), listed.subset([1, 0]).fingerprint());
    assert_ne!(filtered.fingerprint(), listed.subset([0, 1]).fingerprint());
    let labels = OpenOptions::default().filter(Filter::new(["*.txt"], [""; 0]).unwrap());
    assert_eq!(keys(&open(labels).await.unwrap()), ["d/a.txt", "d/c.txt"]);
    let typo = OpenOptions::default().filter(Filter::new(["*.text"], [""; 0]).unwrap());
    assert!(open(typo).await.unwrap_err().to_string().contains("takes none of the files"));
    for (typo, why) in [
        (with_fields(["image=d/{}.jpg"]), "match none of the files of /ds/d, such as \"a.jpg\""),
        (with_fields(["image={}.jpg", "label={}.text"]), "none is left: sample \"d/a\" has no"),
        (OpenOptions::default().keys(["a.jpg"]), "none is left: /ds/d has no sample"),
    ] {
        let message = open(typo.drop_incomplete(true)).await.unwrap_err().to_string();
        assert!(message.contains(why), "{message}");
    }
    assert_eq!(open(OpenOptions::default().keys([""; 0])).await.unwrap().len(), 0);
    assert_eq!(open(with_fields(["mask?={}.png"])).await.unwrap().len(), 0);
    assert!(listed.find_file("a.jpg").unwrap_err().to_string().contains("is outside /ds/d"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lookahead_keeps_order_and_budget_and_fetches_nothing_twice() {
    let cluster = Cluster::start(2).await;
    let client = cluster.client().await;
    store(&client, "/ds", (0..200).map(|number| format!("{number:03}"))).await;
    let join = Join::from(client.open("/ds").await.unwrap());
    let mut batches = Lookahead::new(40 * BYTES);
    for batch in (0..100).rev() {
        batches.push(vec![join.request(2 * batch), join.request(2 * batch + 1)]);
    }
    for (batch, taken) in (0..100).rev().zip(1..) {
        let rows = batches.next().await.unwrap();
        assert_eq!(rows.len(), 2);
        for (row, sample) in rows.into_iter().zip(2 * batch..) {
            assert!(row.unwrap().item("data").eq([&contents(sample, BYTES)]));
        }
        assert!(client.stats().fetched_bytes as usize <= (2 * taken + 40) * BYTES);
    }
    assert!(batches.next().await.is_none());
    assert_eq!(client.stats().fetched_bytes as usize, 200 * BYTES);
}

#[tokio::test(flavor = "multi_thread")]
async fn consumers_share_one_fetch_and_wait_for_a_slow_one_until_it_is_dropped() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    store(&client, "/images", (0..11).map(|number| format!("{number:02}.jpg"))).await;
    store(&client, "/captions", (0..10).rev().map(|number| format!("{number:02}.txt"))).await;
    let images = client.open_with("/images", with_fields(["jpg={}.jpg"])).await.unwrap();
    let captions = client.open_with("/captions", with_fields(["txt={}.txt"])).await.unwrap();
    let sources = [("image", images), ("caption", captions)];
    let message = Join::new(sources.clone(), false).unwrap_err().to_string();
    assert!(message.contains("caption (/captions) has no sample \"10\""), "{message}");
    let join = Join::new(sources, true).unwrap();
    assert_eq!((join.len(), join.dropped_samples()), (10, 1));

    let wants = [vec!["caption"], vec!["image", "caption"]];
    let consumers = join.consumers((0..10).map(|sample| vec![sample]), 3, wants).unwrap();
    let Ok([mut fast, mut slow]) = <[_; 2]>::try_from(consumers) else {
        panic!("two were asked for")
    };
    let take = async |consumer: &mut Consumer, sample: u64, images: usize| {
        let row = consumer.next().await.unwrap().unwrap().remove(0);
        assert!(row.item("caption").eq([&contents(9 - sample, BYTES)]));
        assert!(row.item("image").eq(&vec![contents(sample, BYTES); images]));
    };
    for sample in 0..3 {
        take(&mut fast, sample, 0).await;
    }
    assert!(fast.next().now_or_never().is_none());
    assert_eq!(client.stats().fetched_bytes as usize, 6 * BYTES);

    take(&mut slow, 0, 1).await;
    let rest = async {
        for sample in 3..10 {
            take(&mut fast, sample, 0).await;
        }
    };
    tokio::join!(rest, async { drop(slow) });
    assert!(fast.next().await.is_none());
    // No image was fetched for a batch that only the remaining consumer could want.
    assert_eq!(client.stats().fetched_bytes as usize, 14 * BYTES);
}
