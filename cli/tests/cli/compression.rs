//! `--compress`, and the commands that read or move compressed files.

use std::{fs, path::Path, process::Command};

use rustix::process::Signal;

use crate::{harness::*, mount::Mounted};

fn record(n: u64) -> String {
    let body = "the quick brown fox jumps over the lazy dog, and then goes home to sleep";
    format!(r#"{{"identifier": {n}, "annotation": "{body}", "score": {}}}"#, n * n % 997)
}

fn write_source(root: &Path) {
    write_tree(root, (0..900).map(|n| (format!("{}/{n}.json", n % 3), record(n))));
    write_tree(root, (0..900).map(|n| (format!("{}/{n}.jpg", n % 3), contents(n, 30))));
    let lines: String = (0..80_000).map(record).collect();
    write_tree(root, [("large/all", &lines[..]), ("large/some", &lines[..200_000]), ("empty", "")]);
}

/// The original and the stored size.
fn sizes(dev: &Dev, path: &str) -> (u64, u64) {
    let row = dev.run(&["du", "-s", path, "--json"]).ok().rows().remove(0);
    (row["size"].as_u64().unwrap(), row["stored_size"].as_u64().unwrap())
}

fn is_compressed(dev: &Dev, path: &str) -> bool {
    let (size, stored) = sizes(dev, path);
    assert!(stored == size || stored < size / 2, "{path} has {size} bytes in {stored}");
    stored < size
}

#[test]
fn a_compressed_tree_comes_back_by_every_command() {
    let mut dev = Dev::start(1);
    let source = dev.path("src");
    write_source(&source);
    dev.run(&["put", "--compress", "src", "/ds"]).ok();
    let bytes: usize = read_tree(&source).values().map(Vec::len).sum();
    assert!(sizes(&dev, "/ds").0 == bytes as u64 && is_compressed(&dev, "/ds/1"));
    assert!(dev.run(&["du", "-s", "/ds"]).ok().text().contains("/ds (compressed to "));
    assert_eq!(dev.run(&["put", "src", "/ds", "--json"]).ok().json()["files"], 0);
    assert_eq!(dev.run(&["diff", "--checksum", "src", "/ds"]).ok().text(), "");
    assert_eq!(dev.run(&["cat", "/ds/1/7.json"]).ok().text(), record(7));
    dev.run(&["fsck", "--verify"]).ok();
    let mounted = Mounted::at_mnt(&dev, "/ds");
    assert_same_tree(&source, &dev.path("mnt"));
    drop(mounted);

    let out = tempfile::tempdir().unwrap();
    let blocks = dev.path("cluster/datanode-1/data/blocks");
    let reader = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/fixtures/read_blocks.py");
    run(Command::new("python3").arg(reader).arg(&blocks).arg(out.path())).ok();
    assert_same_tree(&source, &out.path().join("ds"));

    dev.run(&["export", "/ds", "ds.tar"]).ok();
    let fields = ["--field", "image={}.jpg", "--field", "label={}.json"];
    dev.run(&[&["import", "--compress", "ds.tar", "/imported"], &fields[..]].concat()).ok();
    dev.run(&["cp", "-r", "/ds", "/plain"]).ok();
    dev.run(&["snapshot", "create", "/ds", "v1"]).ok();
    dev.run(&["cp", "-r", "/ds/1", "/ds/copy"]).ok();
    dev.run(&["get", "/ds/copy", "copy"]).ok();
    assert_same_tree(&source.join("1"), &dev.path("copy"));
    dev.run(&["rm", "-r", "/ds/1", "/ds/large"]).ok();
    dev.run(&["restore", "/ds@v1"]).ok();
    for (dataset, shrinks) in [("ds", true), ("imported", true), ("plain", false)] {
        assert_eq!(is_compressed(&dev, &format!("/{dataset}")), shrinks);
        dev.run(&["get", &format!("/{dataset}"), &format!("got/{dataset}")]).ok();
        assert_same_tree(&source, &dev.path(&format!("got/{dataset}")));
    }

    assert!(dev.process.end(Signal::TERM).success());
    dev.run(&["block", "extract", "cluster", "extracted", "--dataset", "/ds"]).ok();
    assert_same_tree(&source, &dev.path("extracted"));
    let listing = dev.run(&["block", "inspect", "cluster"]).ok().text();
    assert!(listing.contains(" (dictionary)\n") && listing.contains("7.json (compressed to "));
}

#[test]
fn a_file_that_shrinks_a_little_is_compressed_among_its_like_and_not_among_images() {
    let (dev, mut random) = (Dev::start(1), fastrand::Rng::with_seed(1));
    let mut file = |noise: usize| {
        let mut bytes = vec![0; 1 << 20];
        random.fill(&mut bytes[..(1 << 20) / 100 * noise]);
        bytes
    };
    for (name, noise, shrinks) in [("sounds", 70, true), ("images", 100, false)] {
        write_tree(&dev.path(name), (0..48).map(|n| (format!("a/{n}"), file(noise))));
        write_tree(&dev.path(name), [("z/little", file(70)), ("z/much", file(40))]);
        dev.run(&["put", "--compress", name, &format!("/{name}")]).ok();
        let is_smaller = |path: &str| sizes(&dev, &format!("/{name}/{path}")).1 < 1 << 20;
        assert_eq!((is_smaller("z/little"), is_smaller("z/much")), (shrinks, true), "{name}");
        dev.run(&["get", &format!("/{name}"), &format!("got/{name}")]).ok();
        assert_same_tree(&dev.path(name), &dev.path(&format!("got/{name}")));
    }
}

#[test]
fn repile_and_sync_turn_it_on_and_off() {
    let dev = Dev::start(1);
    write_source(&dev.path("src"));
    dev.run(&["put", "src", "/ds", "--pile-by", "mixed"]).ok();
    dev.run(&["repile", "/ds", "--compress", "--no-compress"]).fails_with("cannot be used with");
    dev.run(&["repile", "/ds", "--compress"]).ok();
    assert!(is_compressed(&dev, "/ds"));
    assert_eq!(dev.run(&["dataset", "info", "/ds", "--json"]).ok().json()["layout"], "mixed");
    for (name, options, shrinks) in
        [("a", &[][..], true), ("b", &["--no-compress"], false), ("c", &[], false)]
    {
        write_tree(&dev.path("src"), [(name, [0; 5000])]);
        dev.run(&[&["sync", "src", "/ds"], options].concat()).ok();
        assert_eq!(is_compressed(&dev, &format!("/ds/{name}")), shrinks);
    }
    let is_on = || dev.run(&["du", "-s", "/ds", "--json"]).ok().rows()[0]["compress"] == true;
    dev.run(&["sync", "src", "/ds", "--compress", "--dry-run"]).ok();
    assert!(!is_on());
    // With nothing to send.
    dev.run(&["sync", "src", "/ds", "--compress"]).ok();
    assert!(is_on());
    dev.run(&["repile", "/ds", "--no-compress"]).ok();
    assert!(!is_on() && !is_compressed(&dev, "/ds"));
    dev.run(&["sync", "/ds", "./out"]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("out"));
}

#[test]
fn a_packed_copy_and_its_partitions_are_compressed() {
    let dev = Dev::start(1);
    write_source(&dev.path("src"));
    let data_bytes = |dir: &str| fs::metadata(dev.path(dir).join("phdfs.data")).unwrap().len();
    dev.run(&["pack", "src", "packed"]).ok();
    let plain = data_bytes("packed");
    dev.run(&["pack", "src", "packed", "--compress"]).fails_with("--overwrite");
    dev.run(&["pack", "src", "packed", "--compress", "--overwrite"]).ok();
    assert!(data_bytes("packed") < plain / 5);
    let mounted = Mounted::at_mnt(&dev, "file://packed");
    assert_same_tree(&dev.path("src"), &dev.path("mnt"));
    drop(mounted);
    let read = |node: &str| {
        let dir = format!("part{node}");
        dev.run(&["stage", "file://packed", &dir, "--node", node, "--nodes", "2"]).ok();
        let epoch = dev.run(&["epoch", &format!("file://{dir}"), "--json"]).ok().json();
        epoch["files"].as_u64().unwrap()
    };
    assert!(read("0") + read("1") >= 1803);
}
