//! `ls`, `stat`, `cat`, `du`, `mkdir`, `mv`, `rm`, `setrep` and `snapshot`.

use std::{
    fs::{File, Permissions},
    os::unix::fs::PermissionsExt,
    time::{Duration, UNIX_EPOCH},
};

use serde_json::json;

use crate::harness::*;

fn pets(datanodes: usize) -> Dev {
    let dev = Dev::start(datanodes);
    let files = [("cat/1", "meow"), ("cat/big/2", "roar!"), ("cat.txt", "123456789"), ("dog/", "")];
    write_tree(&dev.path("src"), files);
    let file = File::open(dev.path("src/cat.txt")).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_secs(1_000_000_000)).unwrap();
    file.set_permissions(Permissions::from_mode(0o640)).unwrap();
    dev.run(&["put", "src", "/pets", "--replication", "1"]).ok();
    dev
}

fn paths(dev: &Dev, below: &str) -> Vec<String> {
    dev.run(&["ls", "-R", "--json", below]).ok().column("path")
}

#[test]
fn ls_stat_and_cat_describe_what_is_stored() {
    let dev = pets(1);
    let listed = dev.run(&["ls", "--json", "/pets/"]);
    assert_eq!(listed.ok().column("path"), ["/pets/cat.txt", "/pets/cat", "/pets/dog"]);
    assert_eq!(listed.column("type"), ["file", "dir", "dir"]);
    assert_eq!(paths(&dev, "/pets/cat"), ["/pets/cat/1", "/pets/cat/big", "/pets/cat/big/2"]);
    assert_eq!(paths(&dev, "/").len(), 7);

    let row = json!({
        "path": "/pets/cat.txt", "type": "file", "size": 9, "mode": "0640",
        "mtime": "2001-09-09T01:46:40Z", "crc32c": "e3069283",
        "blake3": "b7d65b48420d1033cb2595293263b6f7",
    });
    assert_eq!(listed.rows()[0], row);
    assert_eq!(dev.run(&["stat", "/pets/cat.txt", "--json"]).ok().json(), row);
    assert!(dev.run(&["stat", "/pets/cat.txt"]).ok().text().contains("  size    9\n"));
    let line = "-rw-r-----          9 B 2001-09-09T01:46:40Z /pets/cat.txt\n";
    assert_eq!(dev.run(&["ls", "-h", "/pets/cat.txt"]).ok().text(), line);

    let cat = dev.run(&["cat", "/pets/cat/1", "/pets/none", "/pets/dog", "/pets/cat/big/2"]);
    cat.fails_with("/pets/none does not exist").fails_with("/pets/dog is a directory");
    assert_eq!(cat.text(), "meowroar!");
    let ls = dev.run(&["ls", "-C", "/none", "/pets/cat/big"]);
    assert_eq!(ls.fails_with("/none does not exist").lines(), ["/pets/cat/big/2"]);
}

#[test]
fn mkdir_mv_and_rm_change_the_tree() {
    let dev = pets(1);
    dev.run(&["mkdir", "/pets/a/b"]).fails_with("does not exist");
    dev.run(&["mkdir", "/pets/dog", "/other"]).fails_with("/pets/dog already exists");
    dev.run(&["mkdir", "-p", "/pets/a/b", "/pets/dog"]).ok();

    for dir in ["/pets/new/", "/pets/new/."] {
        dev.run(&["mv", "/pets/cat.txt", dir]).fails_with("is not a directory");
    }
    dev.run(&["mv", "/pets/cat.txt", "/pets/dog", "/pets/new"]).fails_with("is not a directory");
    dev.run(&["mv", "/pets/cat.txt", "/pets/cat/1"]).fails_with("/pets/cat/1 already exists");
    dev.run(&["mv", "/pets/cat", "/pets/cat/big"]).fails_with("inside it");
    dev.run(&["mv", "/pets/cat", "/other"]).fails_with("copy it instead");
    dev.run(&["mv", "/pets/cat.txt", "/pets/cat/big/", "/pets/a"]).ok();
    dev.run(&["mv", "/pets/a", "/pets/z"]).ok();
    dev.run(&["mv", "/pets", "/zoo"]).ok();
    let moved = ["/zoo/z/b", "/zoo/z/big", "/zoo/z/big/2", "/zoo/z/cat.txt"];
    assert_eq!(paths(&dev, "/zoo/z"), moved);

    dev.run(&["rm", "/zoo/z", "/zoo/cat/1"]).fails_with("/zoo/z is a directory; `rm -r`");
    dev.run(&["rm", "/zoo/cat/1"]).fails_with("/zoo/cat/1 does not exist");
    dev.run(&["rm", "-r", "/"]).fails_with("must name a dataset");
    dev.run(&["rm", "-rf", "/zoo/cat/1", "/zoo/z", "/other"]).ok();
    assert_eq!(paths(&dev, "/"), ["/zoo", "/zoo/cat", "/zoo/dog"]);
}

#[test]
fn du_sums_each_child_and_shows_what_snapshots_hold_back() {
    let dev = pets(1);
    let sizes = |args: &[&str]| -> Vec<String> {
        let rows = dev.run(&[&["du", "--json"], args].concat()).ok().rows();
        rows.iter()
            .map(|row| format!("{} {}", row["size"], row["path"].as_str().unwrap()))
            .collect()
    };
    assert_eq!(sizes(&["/pets"]), ["9 /pets/cat.txt", "9 /pets/cat", "0 /pets/dog"]);
    assert_eq!(sizes(&["-s", "/pets/cat", "/pets/cat/1"]), ["9 /pets/cat", "4 /pets/cat/1"]);
    assert_eq!(sizes(&[]), ["18 /pets"]);

    dev.run(&["snapshot", "create", "/pets", "v1"]).ok();
    dev.run(&["rm", "-r", "/pets/cat", "/pets/cat.txt"]).ok();
    let total = || dev.run(&["du", "-s", "/pets", "--json"]).ok().json();
    wait_until("the pile is seen to be held", || total()["held_bytes"] == 18);
    assert_eq!((&total()["size"], &total()["snapshots"]), (&0.into(), &1.into()));
    let last = dev.run(&["du", "/pets"]).ok().lines().pop().unwrap();
    assert!(last.starts_with("18 ") && last.ends_with("undo, 1 snapshot and 0 pins)"), "{last}");
    assert_eq!(sizes(&["-s", "/pets@v1"]), ["18 /pets@v1"]);
}

#[test]
fn a_snapshot_is_read_by_name_until_it_is_deleted() {
    let dev = pets(1);
    assert_eq!(dev.run(&["snapshot", "create", "/pets/", "v1"]).ok().text(), "/pets@v1\n");
    dev.run(&["snapshot", "create", "/pets", "v1"]).fails_with("already exists");
    dev.run(&["rm", "-r", "/pets/cat"]).ok();
    let second = dev.run(&["snapshot", "create", "/pets", "v2", "--json"]).ok().json();
    let listed = dev.run(&["snapshot", "list", "/pets", "--json"]);
    assert_eq!(listed.ok().column("name"), ["v1", "v2"]);
    assert_eq!(listed.rows()[1]["version"], second["version"].as_u64().unwrap());
    assert_eq!(dev.run(&["snapshot", "list"]).ok().lines().len(), 2);

    dev.run(&["get", "/pets@v1", "out"]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("out"));
    dev.run(&["rm", "/pets@v1/cat/1"]).fails_with("cannot be changed");
    dev.run(&["rm", "-r", "/pets"]).fails_with("has snapshots");
    dev.run(&["snapshot", "delete", "/pets", "v1"]).ok();
    dev.run(&["ls", "/pets@v1"]).fails_with("does not exist");
}

#[test]
fn setrep_waits_for_the_copies() {
    let dev = pets(2);
    dev.run(&["setrep", "-w", "2", "/pets"]).ok();
    for disk in ["cluster/datanode-1", "cluster/datanode-2"] {
        assert_eq!(phdfs_client::find_blocks(&dev.path(disk)).unwrap().len(), 1);
    }
    assert_eq!(dev.run(&["du", "--json"]).ok().json()["replication"], 2);
    dev.run(&["setrep", "-w", "3", "/pets"]).fails_with("waiting would not end");
    dev.run(&["setrep", "1", "/pets/cat"]).fails_with("a whole dataset");
}

#[test]
fn a_trailing_slash_deletes_only_a_directory() {
    let dev = pets(1);
    for flags in ["-f", "-r"] {
        dev.run(&["rm", flags, "/pets/cat.txt/"]).fails_with("not a directory");
    }
    dev.run(&["rm", "-r", "/pets/cat/", "/pets/dog/."]).ok();
    assert_eq!(paths(&dev, "/pets"), ["/pets/cat.txt"]);
}

#[test]
fn rm_deletes_what_a_wildcard_matches_and_nothing_else() {
    let dev = pets(1);
    let before = paths(&dev, "/");
    for (pattern, gone) in [
        ("/pets/*.txt", "/pets/cat.txt"),
        ("/pets/*/[12]", "/pets/cat/1"),
        ("/pe?s/cat/big/2", "/pets/cat/big/2"),
        ("/pets/{cat,emu}", "/pets/cat"),
        ("/pets/**/cat.txt", "/pets/cat.txt"),
    ] {
        dev.run(&["rm", "-r", pattern]).ok();
        dev.run(&["stat", gone]).fails_with("does not exist");
        dev.run(&["stat", "/pets/dog"]).ok();
        dev.run(&["undelete", "/pets"]).ok();
    }
    dev.run(&["rm", "-rf", "/pets/cat/{0..2}"]).fails_with("only a shell expands");
    dev.run(&["rm", "-f", "/pets/*.png", "/pets/take[1].wav", "/pets/cat.txt/*", "/none/*"]).ok();
    assert_eq!(paths(&dev, "/"), before);
}
