//! `stage`, `pack`, and `epoch` on what they make.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    process::{Command, Stdio},
    thread,
};

use phdfs_client::{OpenOptions, blocking::Dataset};
use rustix::process::{Signal, kill_process};

use crate::harness::{
    Background, Dev, Run, contents, phdfs, read_tree, run, wait_until, write_tree,
};

/// With no config, in `dir`.
fn offline(dir: &Path, args: &[&str]) -> Run {
    run(phdfs(args).current_dir(dir))
}

fn at_once(commands: impl Iterator<Item = Command>) -> Vec<u64> {
    let running: Vec<_> = commands.map(|mut one| thread::spawn(move || run(&mut one))).collect();
    let written = |one: thread::JoinHandle<Run>| one.join().unwrap().ok().json()["files"].as_u64();
    let mut files: Vec<_> = running.into_iter().filter_map(written).collect();
    files.sort_unstable();
    files
}

fn write_classes(root: &Path, files: u64, bytes: usize) {
    write_tree(root, (0..files).map(|n| (format!("{}/{n}.bin", n % 5), contents(n, bytes))));
}

#[track_caller]
fn assert_holds(copy: &Path, tree: &Path) {
    let options = OpenOptions::default().without_fields();
    let copy = Dataset::open_staged(&format!("file://{}", copy.display()), options).unwrap();
    let dirs = copy.dirs().skip(1).map(|dir| (format!("{}/", dir.path), Vec::new()));
    let paths = (0..copy.len()).map(|file| copy.key(file));
    let files = paths.map(|path| (path.to_owned(), copy.read(path).unwrap().into()));
    assert!(read_tree(tree) == dirs.chain(files).collect());
}

#[test]
fn ranks_stage_at_once_and_a_killed_run_is_resumed() {
    let dev = Dev::start(1);
    write_classes(&dev.path("src"), 400, 100_000);
    dev.run(&["put", "src", "/ds"]).ok();
    let ranks = (0..4).map(|_| dev.command(&["stage", "/ds", "copy", "--json"]));
    assert_eq!(at_once(ranks), [0, 0, 0, 400]);
    assert_holds(&dev.path("copy"), &dev.path("src"));
    for shuffle in ["global", "piles:2"] {
        let list = |path| ["epoch", path, "--list", "--seed", "4", "--shuffle", shuffle];
        let stored = dev.run(&list("/ds")).ok().lines();
        assert_eq!(offline(&dev.path(""), &list("file://copy")).ok().lines(), stored);
    }

    // Frozen, the datanode holds the run at its start. It is then given half of its data.
    kill_process(dev.pid("datanode-1"), Signal::STOP).unwrap();
    let mut killed =
        Background::spawn(dev.command(&["stage", "/ds", "half"]).stderr(Stdio::null()));
    wait_until("staging has begun", || dev.path("half/phdfs.data").exists());
    killed.end(Signal::KILL);
    kill_process(dev.pid("datanode-1"), Signal::CONT).unwrap();
    let data = fs::read(dev.path("copy/phdfs.data")).unwrap();
    fs::write(dev.path("half/phdfs.data"), &data[..20_050_000]).unwrap();
    offline(&dev.path(""), &["epoch", "file://half"]).fails_with("it is not complete");
    dev.run(&["stage", "/ds/1", "half"]).fails_with("already holds version");
    let resumed = dev.run(&["stage", "/ds", "half", "--json"]).ok().json();
    assert_eq!((&resumed["files"], &resumed["already_there"]), (&200.into(), &200.into()));
    assert_holds(&dev.path("half"), &dev.path("src"));

    let layout = ["--node", "1", "--nodes", "4", "--ranks-per-node", "2"];
    dev.run(&[&["stage", "/ds", "part"], &layout[..]].concat()).ok();
    dev.run(&["stage", "/ds", "part", "--node", "1", "--rank-nodes", "0,0,1,1,2,2,3,3"]).ok();
    dev.run(&["stage", "/ds", "part", "--node", "1", "--nodes", "2"]).fails_with("already holds");
    dev.run(&["stage", "/ds", "part", "--nodes", "2"]).fails_with("--node <K>");
    let epoch = |more: &[&str]| dev.run(&[&["epoch", "file://part", "--json"], more].concat());
    assert_eq!(epoch(&[]).ok().json()["files"], 100);
    assert_eq!(epoch(&["--rank", "3", "--world-size", "8"]).ok().json()["files"], 50);
    epoch(&["--rank", "1", "--world-size", "4"]).fails_with("for ranks [2, 3] of 8");

    // A rank that waited for one that made nothing must not take the old copy for its own.
    dev.run(&["rm", "/ds/0/0.bin"]).ok();
    let lock = File::open(dev.path("copy/phdfs.lock")).unwrap();
    lock.lock().unwrap();
    let mut rank = dev.command(&["stage", "/ds", "copy"]);
    let mut rank = Background::spawn(rank.stderr(File::create(dev.path("log")).unwrap()));
    let log = || fs::read_to_string(dev.path("log")).unwrap();
    wait_until("the rank waits", || log().contains("waiting for another"));
    lock.unlock().unwrap();
    assert!(!rank.0.wait().unwrap().success() && log().contains("already holds"), "{}", log());
}

#[test]
fn processes_share_a_node_cache_that_outlives_their_kills() {
    let dev = Dev::start(1);
    write_classes(&dev.path("src"), 400, 100_000);
    dev.run(&["put", "src", "/ds"]).ok();
    let epoch = |size| {
        let mut command = dev.command(&["epoch", "/ds", "--json"]);
        command.env("PHDFS_NODE_CACHE_DIR", "cache").env("PHDFS_NODE_CACHE_SIZE", size);
        command
    };
    let size = || {
        let files = fs::read_dir(dev.path("cache")).into_iter().flatten().flatten();
        files.map(|file| file.metadata().unwrap().len()).sum::<u64>()
    };
    let mut killed = Background::spawn(epoch("10MB").stdout(Stdio::null()));
    wait_until("the cache is filling", || size() > 100_000);
    killed.end(Signal::KILL);
    assert_eq!(at_once((0..3).map(|_| epoch("30MB"))), [400; 3]);
    let later = run(&mut epoch("30MB")).ok().json();
    let bytes = |name: &str| later[name].as_u64().unwrap();
    assert!(bytes("node_cache_bytes") > 19_000_000 && size() <= 30_000_000, "{later}");
    assert_eq!(bytes("node_cache_bytes") + bytes("fetched_bytes"), 40_000_000);
    run(&mut epoch("lots")).fails_with("invalid PHDFS_NODE_CACHE_SIZE");
}

#[test]
fn a_job_may_name_the_directory_of_a_node_cache_whose_size_is_in_the_config() {
    let dev = Dev::start(1);
    write_classes(&dev.path("src"), 20, 1000);
    dev.run(&["put", "src", "/ds"]).ok();
    let epoch = || dev.command(&["epoch", "/ds", "--json"]);
    run(epoch().env("PHDFS_NODE_CACHE_DIR", "cache")).fails_with("needs `node_cache.size`");
    run(epoch().env("PHDFS_NODE_CACHE_SIZE", "30MB")).fails_with("needs `node_cache.dir`");

    let path = dev.path("cluster/client.toml");
    let config = fs::read_to_string(&path).unwrap();
    fs::write(path, format!("node_cache.size = '30MB'\n{config}")).unwrap();
    run(epoch().env("PHDFS_NODE_CACHE_DIR", "cache")).ok();
    let hits =
        |dir| run(epoch().env("PHDFS_NODE_CACHE_DIR", dir)).ok().json()["node_cache_bytes"].take();
    assert_eq!([hits("cache"), hits("")], [20_000, 0]);
}

#[test]
fn a_folder_and_its_tar_pack_to_the_same_files_with_no_cluster() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, src) = (dir.path(), dir.path().join("src"));
    write_classes(&src, 60, 3000);
    write_tree(&src, [("0.x/large", contents(1, 9 << 20)), ("0/none", vec![]), ("empty/", vec![])]);
    symlink("0/0.bin", src.join("soft")).unwrap();
    fs::hard_link(src.join("1/1.bin"), src.join("hard")).unwrap();
    run(Command::new("tar").args(["czf", "a.tgz", "-C", "src", "."]).current_dir(dir)).ok();
    let pack = |args: &[&str]| {
        let mut command = phdfs(&[&["pack", "--json"], args].concat());
        command.current_dir(dir);
        command
    };
    for (source, copy) in [("src", "a"), ("a.tgz", "b")] {
        assert_eq!(at_once((0..3).map(|_| pack(&[source, copy, "--exclude", "*.c"]))), [0, 0, 64]);
        assert_holds(&dir.join(copy), &src);
    }
    run(pack(&["-", "c", "--pile-by", "mixed"]).stdin(File::open(dir.join("a.tgz")).unwrap())).ok();
    assert_holds(&dir.join("c"), &src);
    run(&mut pack(&["a.tgz", "d", "--field", "bin={}.bin"])).ok();
    assert_eq!(offline(dir, &["epoch", "file://d/2", "--json"]).ok().json()["samples"], 12);

    offline(dir, &["stage", "file://b", "again"]).ok();
    assert_holds(&dir.join("again"), &src);
    offline(dir, &["stage", "file://d", "half", "--node", "1", "--nodes", "2"]).ok();
    assert_eq!(offline(dir, &["epoch", "file://half", "--json"]).ok().json()["samples"], 30);
    offline(dir, &["stage", "file://half", "no"]).fails_with("it is only the partition of node 1");

    let whole = fs::read(dir.join("a.tgz")).unwrap();
    fs::write(dir.join("cut.tgz"), &whole[..whole.len() / 2]).unwrap();
    run(&mut pack(&["cut.tgz", "a", "--overwrite"])).fails_with("truncated");
    run(&mut pack(&["src", "src/0/inside"])).fails_with("the copy would lie inside it");
    assert_holds(&dir.join("a"), &src);
    assert_eq!(fs::read_dir(dir.join("a")).unwrap().count(), 5);

    write_tree(&src, [("2/2.bin", "changed")]);
    run(&mut pack(&["src", "a"])).fails_with("already holds other packed files");
    symlink("nowhere", src.join("dangling")).unwrap();
    run(&mut pack(&["src", "a", "--overwrite"])).fails_with("it is a dangling link");
    run(&mut pack(&["src", "a"])).fails_with("it is a dangling link");
    assert!(offline(dir, &["epoch", "file://a"]).ok().stderr.contains("lacks 1 file"));
    fs::remove_file(src.join("dangling")).unwrap();
    write_tree(dir, [("failing/", "")]);
    symlink("nowhere", dir.join("failing/dangling")).unwrap();
    run(&mut pack(&["failing", "a", "--overwrite"])).fails_with("it is a dangling link");
    assert_holds(&dir.join("a"), &src);
}

#[test]
fn too_little_free_space_is_found_before_anything_is_copied() {
    let dev = Dev::start(1);
    write_classes(&dev.path("src"), 30, 100_000);
    dev.run(&["put", "src", "/ds"]).ok();
    fs::create_dir(dev.path("small")).unwrap();
    for command in ["stage /ds", "pack src"] {
        let script =
            format!("mount -t tmpfs -o size=2m none small && \"$0\" {command} small; ls small");
        let mut own_mounts = Command::new("unshare");
        own_mounts.args([
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            &script,
            env!("CARGO_BIN_EXE_phdfs"),
        ]);
        own_mounts.current_dir(dev.path("")).env("PHDFS_CONFIG", dev.path("cluster/client.toml"));
        let refused = run(&mut own_mounts);
        assert!(
            refused.stderr.contains("needs 2.9 MiB, and its disk has 2.0 MiB"),
            "{}",
            refused.stderr
        );
        assert_eq!(refused.lines(), ["phdfs.lock"]);
    }
}
