//! Files that differ are told apart, even when their sizes, mtimes and checksums agree.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::Command,
};

use phdfs_client::{Config, ErrorKind, WriteOptions, blocking::Client};
use rustix::process::Signal;

use crate::harness::*;

const NAMES: [&str; 2] = ["large", "small"];

/// `/ds` holds the folder `old`. The folder `new` has other files that look the same.
fn stored_with_twins() -> Dev {
    let dev = Dev::start(1);
    write_tree(&dev.path("old"), [("large", contents(1, 5 << 20)), ("small", contents(2, 68))]);
    run(Command::new("cp").args(["-a", "old", "new"]).current_dir(dev.path(""))).ok();
    NAMES.iter().for_each(|name| change_unnoticeably(&dev.path("new").join(name)));
    dev.run(&["put", "old", "/ds"]).ok();
    for folder in ["old", "new"] {
        let tar = ["-cf", &format!("{folder}.tar"), "-C", folder, "large", "small"];
        run(Command::new("tar").args(tar).current_dir(dev.path(""))).ok();
    }
    dev
}

#[track_caller]
fn assert_holds(dev: &Dev, dataset: &str, folder: &str) {
    let out = tempfile::tempdir().unwrap();
    dev.run(&["get", dataset, out.path().to_str().unwrap()]).ok();
    assert_same_tree(out.path(), &dev.path(folder));
}

#[test]
fn put_and_import_refuse_a_twin_and_overwrite_replaces_it() {
    let dev = stored_with_twins();
    for [command, new, old] in [["put", "new", "old"], ["import", "new.tar", "old.tar"]] {
        let refused = dev.run(&[command, new, "/ds"]);
        for name in NAMES {
            refused.fails_with(&format!("/ds/{name} is already stored with other contents"));
        }
        assert_eq!(dev.run(&[command, old, "/ds", "--json"]).ok().json()["already_there"], 2);
        for (source, folder) in [(new, "new"), (old, "old")] {
            dev.run(&[command, source, "/ds", "--overwrite"]).ok();
            assert_holds(&dev, "/ds", folder);
        }
    }
}

#[test]
fn get_refuses_a_twin_and_overwrite_replaces_it() {
    let dev = stored_with_twins();
    let refused = dev.run(&["get", "/ds", "new", "--json"]);
    assert_eq!(refused.fails_with("exists with other contents").json()["failed"], 2);
    assert_eq!(dev.run(&["get", "/ds", "new", "--overwrite", "--json"]).ok().json()["files"], 2);
    assert_same_tree(&dev.path("old"), &dev.path("new"));
    fs::set_permissions(dev.path("new/small"), Permissions::from_mode(0o666)).unwrap();
    dev.run(&["get", "/ds", "new", "--overwrite"]).ok();
    let mode = |path| dev.path(path).metadata().unwrap().permissions();
    assert_eq!(mode("new/small"), mode("old/small"));
}

#[test]
fn the_namenode_refuses_a_twin_from_a_writer() {
    let dev = stored_with_twins();
    let client = Client::connect(Config::load(dev.path("cluster/client.toml")).unwrap()).unwrap();
    let mut writer = client.writer("/ds", WriteOptions::default()).unwrap();
    writer.add("large", fs::read(dev.path("old/large")).unwrap()).unwrap();
    writer.add("small", fs::read(dev.path("new/small")).unwrap()).unwrap();
    let report = writer.finish().unwrap();
    assert_eq!((report.files, report.already_there), (0, 1));
    assert!(report.failures.iter().map(|error| error.kind()).eq([ErrorKind::AlreadyExists]));
}

#[test]
fn packed_twins_are_other_copies() {
    let dev = stored_with_twins();
    dev.run(&["pack", "old.tar", "new.tar", "both"]).fails_with("has it too");
    for folder in ["old", "new"] {
        dev.run(&["pack", &format!("{folder}.tar"), &format!("{folder}.packed")]).ok();
    }
    dev.run(&["stage", "file://old.packed", "staged"]).ok();
    dev.run(&["stage", "file://new.packed", "staged"]).fails_with("already holds");
    dev.run(&["stage", "file://new.packed", "staged", "--overwrite"]).ok();
    let data = |copy: &str| fs::read(dev.path(copy).join("phdfs.data")).unwrap();
    assert!(data("staged") == data("new.packed"));

    dev.run(&["pack", "old", "folder.packed"]).ok();
    change_unnoticeably(&dev.path("old/small"));
    dev.run(&["pack", "old", "folder.packed"]).fails_with("already holds");
}

#[test]
fn a_recovery_from_blocks_keeps_an_earlier_twin_and_the_hashes() {
    let mut dev = stored_with_twins();
    dev.run(&["mv", "/ds/small", "/ds/renamed"]).ok();
    dev.run(&["put", "new/small", "/ds"]).ok();
    let hashes =
        |dev: &Dev| dev.run(&["stat", "/ds/large", "/ds/small", "--json"]).ok().column("blake3");
    let before = hashes(&dev);
    dev.process.end(Signal::TERM);
    fs::remove_dir_all(dev.path("cluster/namenode-1/data")).unwrap();
    dev.reopen(&[]);
    dev.run(&["admin", "recover"]).ok();
    assert_eq!(hashes(&dev), before);
    let earlier = dev.run(&["ls", "-C", "/ds/lost+found/earlier/small"]).ok().lines();
    assert_eq!(dev.run(&["cat", &earlier[0]]).ok().stdout, contents(2, 68));
}
