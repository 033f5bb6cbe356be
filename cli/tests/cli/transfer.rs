//! `put` and `get`.

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt, symlink},
    },
    process::{Command, Stdio},
    time::{Duration, UNIX_EPOCH},
};

use phdfs_client::BlockFile;
use rustix::{
    fs::{CWD, Mode, mkfifoat},
    process::{Signal, geteuid},
};

use crate::harness::*;

#[test]
fn odd_names_empty_things_and_attributes_round_trip() {
    let dev = Dev::start(1);
    let (src, out) = (dev.path("src"), dev.path("out"));
    let long = "n".repeat(255);
    let names =
        ["a b/ c ", "é/e\u{301}", "日本/画像.png", ".hidden", "-rf", "a@b", "x\ny\\*", &long];
    write_tree(&src, names.map(|name| (name, name)));
    write_tree(&src, [("empty", ""), ("hollow/inside/", "")]);
    write_tree(&src, [("large", contents(1, (9 << 20) + 5))]);
    symlink("a b", src.join("linked")).unwrap();
    fs::set_permissions(src.join("-rf"), Permissions::from_mode(0o751)).unwrap();
    for (seconds, path) in (1_000_000_000..).zip(read_tree(&src).keys()) {
        let mtime = UNIX_EPOCH + Duration::new(seconds, 123_456_789);
        File::open(src.join(path)).unwrap().set_modified(mtime).unwrap();
    }

    let put = dev.run(&["put", "src", "/ds/deep/er", "--json"]).ok().json();
    let bytes: usize = read_tree(&src).values().map(Vec::len).sum();
    assert_eq!(
        (&put["files"], &put["bytes"], &put["failed"]),
        (&11.into(), &bytes.into(), &0.into())
    );
    assert_eq!(dev.run(&["--json", "get", "/ds/deep/er", "out"]).ok().json()["bytes"], bytes);
    assert_same_tree(&src, &out);
    for path in read_tree(&src).keys() {
        let [a, b] = [&src, &out].map(|root| root.join(path).metadata().unwrap());
        assert_eq!((a.modified().unwrap(), a.mode()), (b.modified().unwrap(), b.mode()), "{path}");
    }
}

#[test]
fn a_single_file_lands_where_cp_would_put_it() {
    let dev = Dev::start(1);
    write_tree(&dev.path(""), [("one.txt", "1"), ("out/", "")]);
    for target in ["/ds", "/ds/renamed.txt", "/ds/dir/"] {
        dev.run(&["put", "one.txt", target]).ok();
    }
    let stored = dev.run(&["ls", "-RC", "/ds"]).ok().lines();
    assert_eq!(stored, ["/ds/dir", "/ds/dir/one.txt", "/ds/one.txt", "/ds/renamed.txt"]);
    dev.run(&["get", "/ds/renamed.txt", "out"]).ok();
    dev.run(&["get", "/ds/renamed.txt", "out/again.txt"]).ok();
    assert!(read_tree(&dev.path("out")).keys().eq(["again.txt", "renamed.txt"]));

    dev.run(&["put", "absent", "/new"]).fails_with("absent");
    dev.run(&["put", "one.txt", "ds"]).fails_with("must start with `/`");
    dev.run(&["put", "one.txt", "/new", "--replication", "0"]).fails_with("between 1 and");
    dev.run(&["put", "one.txt", "/new", "--field", "image"]).fails_with("name=pattern");
    dev.run(&["get", "/ds/absent", "absent"]).fails_with("/ds/absent does not exist");
    assert_eq!(dev.run(&["ls", "-C"]).ok().lines(), ["/ds"]);
    assert!(!dev.path("absent").exists());
}

/// The same command, but bound by permission bits even if the tests run as root.
fn without_privileges(command: Command) -> Command {
    if !geteuid().is_root() {
        return command;
    }
    let mut bound = Command::new("setpriv");
    bound.args(["--bounding-set=-all", "--inh-caps=-all"]);
    bound.arg(command.get_program()).args(command.get_args());
    bound.current_dir(command.get_current_dir().unwrap());
    bound.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    bound
}

#[test]
fn what_cannot_be_stored_is_named_and_the_rest_is_stored() {
    let dev = Dev::start(1);
    let src = dev.path("src");
    write_tree(&src, [("good/1", "1"), ("2", "2"), ("unreadable", "?"), ("closed/", "")]);
    symlink("nowhere", src.join("dangling")).unwrap();
    symlink("..", src.join("good/loop")).unwrap();
    symlink("itself", src.join("itself")).unwrap();
    // It claims to be empty and is not, just like a file that grows once it has been opened.
    symlink("/proc/version", src.join("growing")).unwrap();
    mkfifoat(CWD, src.join("fifo"), Mode::RWXU).unwrap();
    fs::write(src.join(OsStr::from_bytes(b"caf\xe9")), "?").unwrap();
    for name in ["unreadable", "closed"] {
        fs::set_permissions(src.join(name), Permissions::from_mode(0o0)).unwrap();
    }

    let put = run(&mut without_privileges(dev.command(&["put", "src", "/ds", "--json"])));
    for message in [
        r#""src/dangling": it is a dangling link"#,
        r#""src/good/loop": it is a link loop"#,
        r#""src/itself": the link cannot be followed"#,
        r#""src/growing": it changed while it was being read"#,
        r#""src/fifo": it is a device, pipe or socket"#,
        r#""src/caf\xE9": its name is not UTF-8"#,
        r#""src/unreadable": Permission denied"#,
        r#""src/closed": Permission denied"#,
    ] {
        put.fails_with(message);
    }
    assert_eq!((&put.json()["files"], &put.json()["failed"]), (&2.into(), &8.into()));
    assert_eq!(dev.run(&["ls", "-RC", "/ds"]).ok().lines(), ["/ds/2", "/ds/good", "/ds/good/1"]);
}

#[test]
fn a_differing_file_is_refused_by_name_until_overwrite_is_given() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("same", "same"), ("changed", "old")]);
    dev.run(&["put", "src", "/ds"]).ok();
    dev.run(&["get", "/ds", "out"]).ok();
    write_tree(&dev.path("src"), [("changed", "new"), ("added", "added")]);

    let put = dev.run(&["put", "src", "/ds"]);
    let summary = put.fails_with("/ds/changed is already stored with other contents").text();
    assert!(summary.starts_with("Stored 1 file (5 B)"), "{summary}");
    assert!(summary.ends_with("; 1 already there; 1 failed\n"), "{summary}");
    assert_eq!(dev.run(&["cat", "/ds/changed", "/ds/added"]).ok().text(), "oldadded");
    assert_eq!(dev.run(&["put", "src", "/ds", "--overwrite", "--json"]).ok().json()["files"], 1);

    dev.run(&["get", "/ds", "out"]).fails_with(r#""out/changed": it exists with other contents"#);
    assert_eq!(fs::read(dev.path("out/changed")).unwrap(), b"old");
    dev.run(&["get", "/ds", "out", "--overwrite"]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("out"));
}

#[test]
fn running_put_again_finishes_one_that_was_killed() {
    let dev = Dev::start(1);
    // More than a block of small files, then a hole so long that the kill always comes within it.
    write_tree(&dev.path("src"), (0..70).map(|n| (format!("a/{n}"), contents(n, 1 << 20))));
    write_tree(&dev.path("src"), [("z/endless", "")]);
    File::create(dev.path("src/z/endless")).unwrap().set_len(64 << 30).unwrap();
    let mut put = Background::spawn(dev.command(&["put", "src", "/ds"]).stdout(Stdio::null()));
    wait_until("a block is committed", || dev.run(&["stat", "/ds/a/0"]).status.success());
    assert!(!put.end(Signal::KILL).success());
    dev.run(&["stat", "/ds/z/endless"]).fails_with("does not exist");

    write_tree(&dev.path("src"), [("z/endless", contents(99, 5 << 20))]);
    let again = dev.run(&["put", "src", "/ds", "--json"]).ok().json();
    let [files, already_there] = ["files", "already_there"].map(|key| again[key].as_u64().unwrap());
    assert!(already_there >= 60 && files + already_there == 71, "{again}");
    dev.run(&["get", "/ds", "out"]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("out"));
}

#[test]
fn a_killed_get_leaves_no_half_file_and_runs_side_by_side_finish_it() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), (0..1500).map(|n| (format!("a/{n}"), contents(n, 4000))));
    write_tree(&dev.path("src"), [("a/0-large", contents(1, 20 << 20))]);
    dev.run(&["put", "src", "/ds"]).ok();
    let get = || Background::spawn(dev.command(&["get", "/ds", "out"]).stdout(Stdio::null()));
    for written in [1, 100, 600] {
        let mut killed = get();
        wait_until("some files are there", || {
            dev.path("out/a").read_dir().is_ok_and(|files| files.count() >= written)
        });
        killed.end(Signal::KILL);
    }
    for mut get in [get(), get()] {
        assert!(get.0.wait().unwrap().success());
    }
    assert_same_tree(&dev.path("src"), &dev.path("out"));
}

#[test]
fn a_refused_put_leaves_no_dataset() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("a.jpg", "1"), ("a.png", "2")]);
    dev.run(&["put", "src", "/ds", "--field", "image={}.jpg|{}.png"]).fails_with("two files");
    assert_eq!(dev.run(&["ls", "/"]).ok().text(), "");

    let config = fs::read_to_string(dev.path("cluster/client.toml")).unwrap();
    fs::write(dev.path("cluster/brief.toml"), format!("timeout = '3s'\n{config}")).unwrap();
    dev.run(&["--config", "cluster/brief.toml", "put", "src", "/ds", "--replication", "2"])
        .fails_with("needs 2 datanodes");
    dev.run(&["put", "src", "/ds", "--replication", "1"]).ok();
}

#[test]
fn a_file_whose_block_is_lost_is_never_called_already_there() {
    let dev = Dev::start(1);
    for (command, source) in [("put", "src"), ("import", "src.tar")] {
        let dataset = &format!("/{command}");
        write_tree(&dev.path("src"), [("kept", "one"), ("lost", "two")]);
        run(Command::new("tar")
            .args(["-cf", "src.tar", "-C", "src", "."])
            .current_dir(dev.path("")))
        .ok();
        dev.run(&[command, source, dataset, "--include=lost"]).ok();
        let blocks =
            phdfs_client::find_blocks(&dev.path("cluster/datanode-1/data/blocks")).unwrap();
        let is_ours =
            |path: &&_| BlockFile::open(path).is_ok_and(|block| block.dataset() == *dataset);
        fs::write(blocks.iter().find(is_ours).unwrap(), "gone").unwrap();
        dev.run(&[command, source, dataset, "--include=kept"]).ok();
        assert!(!dev.run(&["fsck", dataset, "--verify"]).status.success());
        wait_until("the loss is known", || !dev.run(&["fsck", dataset]).status.success());

        let again = dev.run(&[command, source, dataset, "--json"]);
        assert_eq!(again.fails_with("no sound replica").json()["already_there"], 1);
        assert_eq!(
            dev.run(&[command, source, dataset, "--overwrite", "--json"]).ok().json()["files"],
            1
        );
        assert_eq!(dev.run(&["cat", &format!("{dataset}/lost")]).ok().text(), "two");
    }
}
