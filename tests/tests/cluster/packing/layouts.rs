//! What fields, layouts and groups do to the piles on a datanode's disk.

use std::{fs::File, sync::Arc};

use phdfs_client::{Archive, ErrorKind, Fields, Groups, Layout};

use super::*;

const SAMPLES: usize = 24;

/// A pile holds three samples and another image, so that packing blindly would split a sample.
fn small_piles() -> PutOptions {
    PutOptions::default().write(WriteOptions::default().replication(1).pile_bytes(4096))
}

fn fields() -> Fields {
    Fields::parse(["image=images/{}.jpg", "label=labels/{}.txt"]).unwrap()
}

fn key(sample: usize) -> String {
    format!("{}/{sample}", ["cat", "dog", "owl"][sample * 3 / SAMPLES])
}

fn number(path: &str) -> usize {
    path.rsplit(['/', '.']).nth(1).unwrap().parse().unwrap()
}

fn write_samples(desk: &Desk) {
    let mut groups = "path;group\n".to_owned();
    for sample in 0..SAMPLES {
        desk.write(&format!("src/images/{}.jpg", key(sample)), contents(sample as u64, 600));
        desk.write(&format!("src/labels/{}.txt", key(sample)), contents(sample as u64, 500));
        groups += &format!("labels/{}.txt;{}\n", key(sample), sample % 8);
    }
    desk.write("groups.csv", groups);
    desk.sh("tar -C src -cf a.tar .");
}

fn groups(desk: &Desk, target: &str) -> Layout {
    Layout::Groups(Arc::new(Groups::load(desk.path("groups.csv"), target).unwrap()))
}

/// The samples in each pile, if every image in the block is followed by its label.
fn samples(block: &[Vec<String>]) -> Option<Vec<Vec<usize>>> {
    let sample = |files: &[String]| match files {
        [image, label] if image.ends_with("jpg") && number(image) == number(label) => {
            Some(number(image))
        }
        _ => None,
    };
    block.iter().map(|pile| pile.chunks(2).map(sample).collect()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn put_and_import_keep_each_sample_in_one_pile_in_every_layout() {
    let desk = Desk::new().await;
    write_samples(&desk);
    for (name, way) in
        ["dir", "mixed", "groups"].into_iter().flat_map(|n| [(n, "put"), (n, "import")])
    {
        let (dataset, target) = (format!("/{way}-{name}"), format!("/{way}-{name}/train"));
        let layout = match name {
            "dir" => Layout::Dir,
            "mixed" => Layout::Mixed { seed: 5 },
            _ => groups(&desk, &target),
        };
        // The second run must find nothing to write or move.
        for _ in 0..2 {
            let options = small_piles().fields(fields()).layout(layout.clone());
            let report = match way {
                "put" => desk.client.put(desk.path("src"), &target, options).await.unwrap(),
                _ => desk.import(&["a.tar"], &target, options).await,
            };
            assert_failures(&report, &[]);
        }
        let blocks = desk.blocks(&dataset);
        assert_eq!(blocks.len(), if way == "put" { 1 } else { 2 }, "{dataset}");
        let piles = blocks.iter().find_map(|block| samples(block)).expect(&dataset);
        assert_eq!(piles.concat().len(), SAMPLES);
        let is_right = match name {
            "dir" => piles.concat().is_sorted(),
            "mixed" => piles.iter().all(|p| (0..3).all(|class| p.iter().any(|n| n / 8 == class))),
            _ => piles
                .iter()
                .all(|pile| pile.len() == 3 && pile.iter().all(|n| n % 8 == pile[0] % 8)),
        };
        assert!(is_right, "{dataset}: {piles:?}");
        desk.assert_stored(&target, "src").await;
        let opened = desk.client.open(&dataset).await.unwrap();
        assert_eq!((opened.len(), opened.key(0)), (SAMPLES, "train/cat/0"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_whose_samples_are_together_keep_their_order_and_are_written_once() {
    let desk = Desk::new().await;
    for sample in 0..SAMPLES {
        desk.write(&format!("{sample}.jpg"), contents(0, 600));
        desk.write(&format!("{sample}.cls"), contents(0, 500));
    }
    desk.sh("tar -cf 0.tar {23..12}.{jpg,cls}; tar -cf 1.tar {11..0}.{jpg,cls}");
    let fields = Fields::parse(["image={}.jpg", "class={}.cls"]).unwrap();
    for (dataset, options) in [("/plain", small_piles()), ("/fields", small_piles().fields(fields))]
    {
        assert_failures(&desk.import(&["0.tar", "1.tar"], dataset, options).await, &[]);
        let [block] = &desk.blocks(dataset)[..] else { panic!("{dataset} was repiled") };
        assert!(samples(block).unwrap().concat().into_iter().eq((0..SAMPLES).rev()));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn remembered_fields_join_labels_that_come_in_a_later_archive() {
    let desk = Desk::new().await;
    write_samples(&desk);
    desk.sh("tar -C src -cf images.tar images; tar -C src/labels -cf labels.tar .");
    assert_failures(
        &desk.import(&["images.tar"], "/ds", small_piles().fields(fields())).await,
        &[],
    );
    assert_failures(&desk.import(&["labels.tar"], "/ds/labels", small_piles()).await, &[]);
    let piles = desk.blocks("/ds").iter().find_map(|block| samples(block)).unwrap();
    assert_eq!(piles.concat().len(), SAMPLES);
    assert_eq!(desk.client.open("/ds").await.unwrap().len(), SAMPLES);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_import_names_both_files_that_match_one_field_and_keeps_them() {
    let desk = Desk::new().await;
    desk.sh("touch a.jpg a.png; tar -cf a.tar a.*g");
    let options = options().fields(Fields::parse(["image={}.jpg|{}.png"]).unwrap());
    assert_failures(&desk.import(&["a.tar"], "/ds", options).await, &["a.jpg and a.png"]);
    assert_eq!(desk.client.open("/ds").await.unwrap().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_path_in_the_groups_that_does_not_exist_is_named_with_its_row() {
    let desk = Desk::new().await;
    write_samples(&desk);
    desk.sh("echo 'images/cat/99.jpg;1' >> groups.csv");
    let options = options().layout(groups(&desk, "/ds"));
    let expected = "row 26: there is no file \"images/cat/99.jpg\"";
    let put = desk.client.put(desk.path("src"), "/ds", options.clone()).await;
    let import = desk.client.import([desk.path("a.tar")], "/ds", options.clone()).await;
    for message in [put, import].map(|outcome| outcome.unwrap_err().to_string()) {
        assert!(message.contains(expected), "{message}");
    }
    assert_eq!(desk.client.stat("/ds").await.unwrap_err().kind(), ErrorKind::NotFound);

    // A stream's names are known only once it has been stored.
    let stream = Archive::stream("stream", File::open(desk.path("a.tar")).unwrap());
    assert_failures(&desk.client.import([stream], "/ds", options).await.unwrap(), &[expected]);
    let repile = phdfs_client::RepileOptions::default().layout(groups(&desk, "/ds"));
    let message = desk.client.repile("/ds", repile).await.unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[tokio::test(flavor = "multi_thread")]
async fn fields_move_with_their_directory() {
    let desk = Desk::new().await;
    write_samples(&desk);
    for target in ["/ds/new/train", "/ds/newer", "/ds/old/train"] {
        let report = desk.client.put(desk.path("src"), target, options().fields(fields())).await;
        assert_eq!(report.unwrap().warnings, [""; 0]);
    }
    desk.client.remove_all("/ds/old").await.unwrap();
    desk.client.rename("/ds/new", "/ds/old").await.unwrap();
    let opened = desk.client.open("/ds").await.unwrap();
    assert_eq!(opened.len(), 2 * SAMPLES);
    assert_eq!([opened.key(0), opened.key(SAMPLES)], ["newer/cat/0", "old/train/cat/0"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn files_that_do_not_fit_the_fields_are_stored_with_a_warning() {
    let desk = Desk::new().await;
    write_samples(&desk);
    let typo = Fields::parse(["image=images/{}.jpg", "label?=lables/{}.txt"]).unwrap();
    let put = async |source: &str, target: &str, options| {
        desk.client.put(desk.path(source), target, options).await.unwrap()
    };
    for (report, expected) in [
        (
            put("src", "/a/in", options().fields(typo.clone())).await,
            "lables/{}.txt (in in) matches none",
        ),
        (
            desk.import(&["a.tar"], "/b/in", options().fields(typo)).await,
            "lables/{}.txt (in in) matches none",
        ),
        (put("src", "/a/out", options()).await, "they are not samples"),
        (desk.import(&["a.tar"], "/b/out", options()).await, "they are not samples"),
    ] {
        assert_eq!((report.files, report.warnings.len()), (2 * SAMPLES as u64, 1), "{report:?}");
        assert!(report.warnings[0].contains(expected), "{report:?}");
    }
    desk.write("src/labels/classes.txt", "cat");
    let [warning] = &put("src", "/c", options().fields(fields())).await.warnings[..] else {
        panic!()
    };
    assert!(warning.starts_with("\"labels/classes.txt\" came without its \"image\""), "{warning}");
}

#[tokio::test(flavor = "multi_thread")]
async fn imports_that_run_at_once_keep_the_fields_of_every_directory() {
    let desk = Desk::new().await;
    write_samples(&desk);
    let targets = ["/ds/train", "/ds/val", "/ds/test"];
    let [a, b, c] =
        targets.map(|target| desk.import(&["a.tar"], target, options().fields(fields())));
    let reports: [Report; 3] = tokio::join!(a, b, c).into();
    reports.iter().for_each(|report| assert_failures(report, &[]));
    assert_eq!(desk.client.open("/ds").await.unwrap().len(), 3 * SAMPLES);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_put_in_many_rounds_stores_the_same_files_in_the_same_order_as_one_in_one() {
    let desk = Desk::new().await;
    for dir in ["a", "a/b", "a-b", "a/b/c", "a10", "a9", "a9/x", "z"] {
        (0..12).for_each(|n| desk.write(&format!("src/{dir}/{n}.f"), format!("{dir}{n}")));
    }
    desk.sh("mkdir src/empty; touch src/z/skipped src/a/skipped; ln -s nowhere src/z/link");
    let mut orders = Vec::new();
    for (target, budget) in [("/rounds", 16 << 10), ("/once", 256 << 20)] {
        let client = Client::connect(desk.cluster.config().memory_budget(budget)).await.unwrap();
        let options = options().filter(Filter::new([""; 0], ["skipped"]).unwrap());
        let report = client.put(desk.path("src"), target, options).await.unwrap();
        assert_failures(&report, &["link"]);
        assert_eq!((report.files, report.excluded), (96, 2));
        orders.push((desk.stored(target).await, desk.blocks(target).concat().concat()));
    }
    assert!(orders[0].0.contains_key("empty/") && orders[0].1.len() == 96);
    assert_eq!(orders[0], orders[1]);
}
