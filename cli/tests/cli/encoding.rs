//! `encode`, and how the other commands show stripes.

use std::fs;

use phdfs_client::find_blocks;
use rustix::process::Signal;

use crate::harness::*;

#[test]
fn an_encoded_and_compressed_dataset_shows_its_space_and_outlives_a_datanode() {
    let mut dev = Dev::start(3);
    let text = |n| contents(n, 20_000).into_iter().map(|byte| byte & 7).collect::<Vec<_>>();
    for part in ["a", "b"] {
        write_tree(&dev.path("src"), (0..100).map(|n| (format!("{part}/{n}"), text(n))));
        dev.run(&["put", "--compress", &format!("src/{part}"), &format!("/ds/{part}")]).ok();
    }
    dev.run(&["encode", "/ds", "4+2"]).fails_with("4+2 needs 6 datanodes");
    dev.run(&["encode", "/ds", "4"]).fails_with("DATA+PARITY, such as 4+2");
    dev.run(&["encode", "/ds/a", "2+1"]).fails_with("dataset");
    dev.run(&["encode", "-w", "/ds", "2+1"]).ok();

    let du = dev.run(&["du", "-s", "/ds", "--json"]).ok().json();
    let share = du["disk_size"].as_f64().unwrap() / du["stored_size"].as_f64().unwrap();
    assert!((1.49..1.55).contains(&share) && du["code"] == "2+1", "{du}");
    assert!(dev.run(&["du", "/ds"]).ok().text().contains("encoded 2+1; can lose 1 datanode"));
    let status = dev.run(&["status"]).ok().lines().pop().unwrap();
    assert!(status.starts_with("/ds      2+1") && status.ends_with("1 datanode"), "{status}");
    assert_eq!(dev.run(&["fsck", "--verify", "--json"]).ok().json()["replicas"], 3);

    assert!(dev.process.end(Signal::TERM).success());
    let rows = dev.run(&["block", "inspect", "cluster", "--json"]).ok().rows();
    let parity = rows.iter().find(|row| row["data_blocks"].is_array()).unwrap();
    let lost = format!("{}.blk", parity["data_blocks"][0].as_str().unwrap());
    let mut blocks = find_blocks(&dev.path("cluster")).unwrap();
    blocks.retain(|path| path.ends_with(&lost));
    blocks.iter().for_each(|path| fs::remove_file(path).unwrap());
    dev.run(&["block", "extract", "cluster", "extracted", "--dataset", "/ds"]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("extracted"));

    dev.reopen(&[]);
    dev.run(&["get", "/ds", "got"]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("got"));
    dev.run(&["setrep", "-w", "3", "/ds"]).ok();
    let row = dev.run(&["status", "--json"]).ok().json()["datasets"][0].clone();
    assert!(row["code"].is_null() && row["failures_tolerated"] == 2, "{row}");
}
