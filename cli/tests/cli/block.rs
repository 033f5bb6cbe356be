//! `block inspect` and `block extract`, and what other commands make of a damaged block.

use std::{fs, path::PathBuf};

use rustix::process::Signal;

use crate::harness::*;

fn blocks(dev: &Dev) -> Vec<PathBuf> {
    phdfs_client::find_blocks(&dev.path("cluster/datanode-1")).unwrap()
}

fn offline(dev: &Dev, args: &[&str]) -> Run {
    run(phdfs(&[&["block"], args].concat()).current_dir(dev.path("")))
}

#[test]
fn files_come_out_of_blocks_with_no_cluster() {
    let mut dev = Dev::start(1);
    write_tree(&dev.path("src"), [("a/1", "one"), ("a/empty", "")]);
    write_tree(&dev.path("src"), [("z/large", contents(1, 70 << 20))]);
    dev.run(&["put", "src", "/ds"]).ok();
    let own = blocks(&dev);
    assert_eq!(own.len(), 2);
    dev.run(&["put", "src/a", "/other"]).ok();
    assert!(dev.process.end(Signal::TERM).success());

    let rows = own.iter().flat_map(|block| {
        offline(&dev, &["inspect", block.to_str().unwrap(), "--json"]).ok().rows()
    });
    let rows: Vec<_> = rows.collect();
    assert!(rows.iter().all(|row| row["dataset"] == "/ds" && row["sound"] == true));
    assert_eq!(rows.iter().map(|row| row["size"].as_u64().unwrap()).sum::<u64>(), (70 << 20) + 3);
    assert!(offline(&dev, &["inspect", "cluster"]).ok().text().contains(" a/empty\n"));

    offline(&dev, &["extract", "cluster", "all"]).fails_with("they belong to both");
    offline(&dev, &["extract", "cluster", "all", "--dataset", "/ds"]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("all"));
    for block in &own {
        let alone = offline(&dev, &["extract", block.to_str().unwrap(), "part"]);
        alone.fails_with(r#"z/large": some of its pieces are in blocks that were not given"#);
    }
    assert_same_tree(&dev.path("src/a"), &dev.path("part/a"));
    offline(&dev, &["inspect", "src/a/1"]).fails_with("cannot read the block file");
    offline(&dev, &["extract", "src"]).fails_with("holds no .blk files");
}

#[test]
fn a_damaged_file_is_named_and_the_rest_is_read() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("bad", "soon to rot"), ("good", "sound")]);
    dev.run(&["put", "src", "/ds"]).ok();
    let [block] = blocks(&dev).try_into().unwrap();
    let mut bytes = fs::read(&block).unwrap();
    let at = bytes.windows(4).position(|four| four == b"soon").unwrap();
    bytes[at] ^= 1;
    fs::write(&block, bytes).unwrap();

    offline(&dev, &["inspect", "cluster"]).fails_with("bad in block");
    offline(&dev, &["extract", "cluster", "out"]).fails_with("out/bad");
    assert!(read_tree(&dev.path("out")).keys().eq(["good"]));
    let read = dev.run(&["epoch", "/ds", "--json"]).fails_with("cannot read /ds/bad").json();
    assert_eq!((&read["files"], &read["failed"]), (&1.into(), &1.into()));
    assert_eq!(dev.run(&["cat", "/ds/bad"]).fails_with("cannot read /ds/bad").text(), "");

    assert_eq!(dev.run(&["fsck", "--verify"]).status.code(), Some(1));
    wait_until("the namenode knows", || !dev.run(&["fsck"]).status.success());
    dev.run(&["put", "src", "/ds"]).fails_with("no sound replica");
    dev.run(&["put", "--overwrite", "src", "/ds"]).ok();
    assert_eq!(dev.run(&["cat", "/ds/bad"]).ok().text(), "soon to rot");
}

#[test]
fn extract_takes_each_file_from_a_replica_on_which_it_is_sound() {
    let dev = Dev::start(2);
    write_tree(&dev.path("src"), [("1", "rots on the first"), ("2", "decays on the second")]);
    dev.run(&["put", "src", "/ds"]).ok();
    let replicas = phdfs_client::find_blocks(&dev.path("cluster")).unwrap();
    for (replica, needle) in replicas.iter().zip([b"rots on", b"decays "]) {
        let mut bytes = fs::read(replica).unwrap();
        let at = bytes.windows(needle.len()).position(|window| window == needle).unwrap();
        bytes[at] ^= 1;
        fs::write(replica, bytes).unwrap();
    }
    offline(&dev, &["extract", "cluster", "out"]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("out"));
}

#[test]
fn a_block_that_has_lost_its_last_bytes_or_its_header_still_yields_its_files() {
    let mut dev = Dev::start(1);
    write_tree(&dev.path("src"), [("a", "first"), ("b", ""), ("the-last-name", "last")]);
    dev.run(&["put", "src", "/ds"]).ok();
    assert!(dev.process.end(Signal::TERM).success());
    let [block] = blocks(&dev).try_into().unwrap();
    let sound = fs::read(&block).unwrap();

    fs::write(&block, [&[0; 512], &sound[512..]].concat()).unwrap();
    offline(&dev, &["extract", "cluster", "headless"]).fails_with("its header is damaged");
    assert_same_tree(&dev.path("src"), &dev.path("headless"));

    fs::write(&block, &sound[..sound.len() - 100]).unwrap();
    assert!(offline(&dev, &["inspect", "cluster"]).fails_with("cut short").text().contains(" a\n"));
    offline(&dev, &["extract", "cluster", "cut"]).fails_with("cut short");
    assert_eq!(fs::read(dev.path("cut/a")).unwrap(), b"first");
    assert_eq!(fs::read(dev.path("cut/b")).unwrap(), b"");
    let unnamed = dev.path("cut/lost+found").read_dir().unwrap().next().unwrap().unwrap().path();
    assert_eq!(fs::read(unnamed.join("2")).unwrap(), b"last");

    // Another replica has what this one lacks.
    fs::write(dev.path("cluster/copy.blk"), &sound).unwrap();
    offline(&dev, &["extract", "cluster", "both"]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("both"));
}
