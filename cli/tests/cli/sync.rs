//! `sync`, and uploads that have not finished.

use std::{
    fs,
    io::Write,
    os::unix::fs::symlink,
    process::{Command, Stdio},
};

use rustix::process::Signal;

use crate::harness::{
    Background, Dev, assert_same_tree, change_unnoticeably, contents, read_tree, run, wait_until,
    write_tree,
};

fn counts(dev: &Dev, args: &[&str]) -> [u64; 3] {
    let row = dev.run(&[&["sync", "--json"], args].concat()).ok().json();
    ["files", "already_there", "deleted"].map(|key| row[key].as_u64().unwrap())
}

fn paths(dev: &Dev, dir: &str) -> String {
    dev.run(&["find", dir, "--type", "f"]).ok().lines().join(" ").replace(&format!("{dir}/"), "")
}

#[test]
fn a_sync_copies_only_what_differs_in_either_direction_and_makes_one_version() {
    let (dev, large) = (Dev::start(1), contents(1, 5 << 20));
    let (src, out) = (dev.path("src"), dev.path("out"));
    write_tree(
        &src,
        [
            ("a/1", &b"a file of some length"[..]),
            ("a/2", b"2"),
            ("b/3", b"3"),
            ("c", &large),
            ("void/", b""),
        ],
    );
    assert_eq!(counts(&dev, &["src", "/ds"]), [4, 0, 0]);
    assert_eq!(counts(&dev, &["/ds", out.to_str().unwrap()]), [4, 0, 0]);
    assert_eq!(counts(&dev, &[src.to_str().unwrap(), "/ds", "--delete"]), [0, 4, 0]);
    assert_eq!(dev.run(&["log", "/ds", "--json"]).ok().json()["version"], 1);

    change_unnoticeably(&src.join("a/1"));
    fs::remove_dir_all(src.join("b")).unwrap();
    fs::remove_file(src.join("a/2")).unwrap();
    write_tree(&src, [("b", &b"was a directory"[..]), ("a/2/deep", b"was a file"), ("c", &large)]);
    let planned = dev.run(&["sync", "src", "/ds", "--delete", "-n"]).ok().lines();
    assert_eq!(planned[..4], ["removed  a/2", "added    a/2/deep", "added    b", "removed  b/3"]);
    assert_eq!(counts(&dev, &["src", "/ds", "--delete"]), [2, 2, 2]);
    assert_eq!(counts(&dev, &["src", "/ds", "--checksum"]), [1, 3, 0]);
    assert_eq!(dev.run(&["log", "/ds", "--json"]).ok().column("summary").len(), 3);
    assert_eq!(counts(&dev, &["phdfs://ds", "out", "--delete", "-c"]), [3, 1, 2]);
    assert_same_tree(&src, &out);
    assert_eq!(dev.run(&["diff", "/ds", "out"]).ok().text(), "");

    dev.run(&["access", "quota", "/ds", "--files", "4"]).ok();
    write_tree(&src, [("b", "replaced"), ("c", "under a quota that is full")]);
    assert_eq!(counts(&dev, &["src", "/ds"]), [2, 2, 0]);

    dev.run(&["mkdir", "/tmp"]).ok();
    dev.run(&["sync", "/ds", "/tmp/either"]).fails_with("phdfs://tmp/either or file:///tmp/either");
}

#[test]
fn a_sync_deletes_nothing_that_is_excluded_unreadable_unmounted_or_behind_a_link() {
    let (dev, all) = (Dev::start(1), "gone/1 gone/keep.log mount/1 mount/2 x");
    let src = dev.path("src");
    write_tree(&src, all.split(' ').map(|path| (path, path)));
    dev.run(&["sync", "src", "/ds"]).ok();
    dev.run(&["sync", "/ds", "out"]).ok();
    fs::remove_dir_all(&src).unwrap();
    dev.run(&["sync", "src", "/ds", "--delete"]).fails_with("No such file");
    write_tree(&src, [("mount/", "")]);
    dev.run(&["sync", "src", "/ds", "--delete"]).fails_with("it has no files");
    write_tree(&src, [("x", "x")]);
    symlink("nowhere", src.join("gone")).unwrap();
    dev.run(&["sync", "src", "/ds", "--delete"]).fails_with("nothing was deleted");
    assert_eq!(paths(&dev, "/ds"), all);
    fs::remove_file(src.join("gone")).unwrap();
    let synced = dev.run(&["sync", "src", "/ds", "--delete", "--exclude", "*.log"]);
    assert!(synced.ok().stderr.contains("the stored ones stay (2)"));
    assert_eq!(paths(&dev, "/ds"), "gone/keep.log mount/1 mount/2 x");

    // A mount point may have held a single file, and may have a marker or stub directories in it.
    write_tree(
        &dev.path("marked"),
        [("disk/only.tar", "1"), ("nfs/a/1", "1"), ("nfs/b", "1"), ("y", "y")],
    );
    dev.run(&["sync", "marked", "/marked"]).ok();
    fs::remove_file(dev.path("marked/disk/only.tar")).unwrap();
    fs::remove_dir_all(dev.path("marked/nfs")).unwrap();
    write_tree(&dev.path("marked"), [("nfs/.unmounted", ""), ("nfs/a/", "")]);
    assert_eq!(counts(&dev, &["marked", "/marked", "--delete", "--exclude", ".*"]), [0, 1, 0]);
    assert_eq!(paths(&dev, "/marked"), "disk/only.tar nfs/a/1 nfs/b y");
    fs::remove_dir(dev.path("marked/disk")).unwrap();
    assert_eq!(counts(&dev, &["marked", "/marked", "--delete", "--exclude", ".*"]), [0, 1, 1]);

    write_tree(
        &dev.path("."),
        [("elsewhere/own", ""), ("out/extra/a.log", ""), ("out/extra/b", "")],
    );
    symlink("../elsewhere", dev.path("out/link")).unwrap();
    dev.run(&["sync", "/ds", "out", "--delete", "--exclude", "*.log"]).ok();
    let left: Vec<_> =
        read_tree(&dev.path("out")).into_keys().filter(|path| !path.ends_with('/')).collect();
    assert_eq!(left.join(" "), "extra/a.log gone/keep.log mount/1 mount/2 x");
    fs::remove_dir_all(dev.path("out/mount")).unwrap();
    symlink("../elsewhere", dev.path("out/mount")).unwrap();
    assert_eq!(counts(&dev, &["/ds", "out"])[0], 2);
    assert!(read_tree(&dev.path("elsewhere")).keys().eq(["own"]));
}

#[test]
fn an_interrupted_sync_shows_nothing_and_the_next_sends_only_the_rest() {
    let (dev, src) = (Dev::start(1), |dev: &Dev| dev.path("src"));
    write_tree(&src(&dev), [("d/old", "old")]);
    dev.run(&["sync", "src", "/ds"]).ok();
    // More rows than one command publishes, in blocks so small that the quota stops a later one.
    write_tree(&src(&dev), (0..6000).map(|n| (format!("d/{n:04}"), contents(n, 3000))));
    fs::remove_file(dev.path("src/d/old")).unwrap();
    let config = dev.path("cluster/client.toml");
    fs::write(
        &config,
        format!("memory_budget = '16 MiB'\n{}", fs::read_to_string(&config).unwrap()),
    )
    .unwrap();
    dev.run(&["access", "quota", "/ds", "--bytes", "12MB"]).ok();
    dev.run(&["sync", "src", "/ds", "--delete"]).fails_with("phdfs compact --purge");
    assert_eq!(paths(&dev, "/ds"), "d/old");
    assert!(dev.run(&["du", "/ds"]).ok().text().contains("sent by unfinished commands"));

    dev.run(&["access", "quota", "/ds", "--bytes", "none"]).ok();
    fs::remove_file(dev.path("src/d/0000")).unwrap();
    write_tree(&src(&dev), [("d/0001", "changed since it was sent")]);
    let [sent, kept, deleted] = counts(&dev, &["./src/", "/ds", "--delete"]);
    assert!(kept > 1000 && (sent + kept, deleted) == (5999, 1), "{sent} {kept} {deleted}");
    assert_eq!(dev.run(&["diff", "src", "/ds", "--checksum"]).ok().text(), "");
    assert_eq!(dev.run(&["log", "/ds", "--json"]).ok().rows()[0]["version"], 2);
    assert_eq!(dev.run(&["diff", "/ds@1", "/ds"]).ok().lines().len(), 6000);
}

/// Kills an import of `dir` once some of its files have appeared.
fn import_half(dev: &Dev, dir: &str) {
    let tar = run(Command::new("tar").arg("-C").arg(dev.path("many")).args(["-c", "."])).stdout;
    let mut import = Background::spawn(dev.command(&["import", "-", dir]).stdin(Stdio::piped()));
    import.0.stdin.as_mut().unwrap().write_all(&tar[..tar.len() - 20_000]).unwrap();
    wait_until("files appear", || dev.run(&["find", dir, "--name", "new*"]).lines().len() > 1);
    import.end(Signal::KILL);
}

#[test]
fn half_an_upload_is_never_opened_and_one_that_stores_nothing_leaves_no_dataset() {
    let dev = Dev::start(1);
    let config = dev.path("cluster/client.toml");
    fs::write(
        &config,
        format!("memory_budget = '16 MiB'\n{}", fs::read_to_string(&config).unwrap()),
    )
    .unwrap();
    write_tree(&dev.path("many"), (0..30).map(|n| (format!("new{n}"), contents(n, 1 << 20))));
    write_tree(&dev.path("one"), [("old", "old")]);
    let listed = |path| dev.run(&["epoch", path, "--list"]);
    import_half(&dev, "/fresh");
    listed("/fresh").fails_with("phdfs accept /fresh");
    dev.run(&["snapshot", "create", "/fresh", "v1"]).fails_with("is incomplete");
    dev.run(&["cp", "-r", "/fresh", "/copy"]).fails_with("is incomplete");
    dev.run(&["accept", "/fresh"]).ok();
    assert!(listed("/fresh").ok().lines().len() > 1);

    dev.run(&["put", "one", "/ds"]).ok();
    import_half(&dev, "/ds");
    assert_eq!(listed("/ds").ok().lines(), ["/ds/old"]);
    assert!(listed("/ds").stderr.contains("has not finished"));
    dev.run(&["repile", "/ds"]).ok();
    assert_eq!(listed("/ds").ok().lines(), ["/ds/old"]);
    dev.run(&["sync", "/ds", "many", "--delete"]).fails_with("has not finished");
    dev.run(&["put", "one", "/ds/other"]).ok();
    listed("/ds").fails_with("is incomplete");
    run(Command::new("tar").current_dir(dev.path("many")).args(["-cf", "../all.tar", "."])).ok();
    run(dev.command(&["import", "-", "/ds"]).stdin(fs::File::open(dev.path("all.tar")).unwrap()))
        .ok();
    assert_eq!(listed("/ds").ok().lines().len(), 32);

    let whole = dev.run(&["log", "/ds", "-n1", "--json"]).ok().json()["version"].to_string();
    fs::write(dev.path("cut.tar"), &fs::read(dev.path("all.tar")).unwrap()[..9 << 20]).unwrap();
    dev.run(&["import", "cut.tar", "/ds/cut"]).fails_with("truncated");
    listed("/ds/cut").fails_with("is incomplete");
    dev.run(&["restore", "/ds", "--version", &whole]).ok();
    dev.run(&["snapshot", "create", "/ds", "whole"]).ok();

    dev.run(&["put", "one", "/none", "--include", "*.jpg"]).ok();
    assert_eq!(dev.run(&["ls", "-C"]).ok().lines(), ["/ds", "/fresh"]);
}
