//! `import` and `export`, and the options for packing.

use std::{fs::File, process::Command};

use crate::harness::*;

#[test]
fn a_dataset_goes_through_stdout_and_stdin_unchanged() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("a/1.jpg", contents(1, 3 << 20)), ("hollow/", vec![])]);
    dev.run(&["put", "src", "/ds"]).ok();
    let piped = dev.run(&["export", "/ds", "-", "--json"]);
    assert_eq!(dev.run(&["export", "/ds", "a.tar", "--json"]).ok().json()["files"], 1);
    assert!(piped.ok().stdout == std::fs::read(dev.path("a.tar")).unwrap());

    run(dev.command(&["import", "-", "/copy"]).stdin(File::open(dev.path("a.tar")).unwrap())).ok();
    dev.run(&["get", "/copy", "out"]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("out"));

    write_tree(&dev.path(""), [("cut.tar", &piped.stdout[..piped.stdout.len() - 1024])]);
    dev.run(&["import", "cut.tar", "/cut"]).fails_with("truncated");
    let last = dev.path("cut.tar");
    dev.run(&["import", "a.tar", last.to_str().unwrap()]).fails_with("the last argument");
}

#[test]
fn import_and_pack_take_an_encoding_and_limits() {
    let dev = Dev::start(1);
    let script = r"echo text > $'caf\xe9'; tar -c caf* | zstd --long=30 > a.tzst";
    run(Command::new("bash").args(["-c", script]).current_dir(dev.path(""))).ok();
    for args in [["import", "a.tzst", "/ds"], ["pack", "a.tzst", "copy"]] {
        let with = |options: &[&str]| dev.run(&[&args[..], options].concat());
        with(&[]).fails_with("--max-window");
        with(&["--max-window=1GiB"]).fails_with("--name-encoding");
        with(&["--name-encoding=latin"]).fails_with("invalid encoding");
        with(&["--max-window=1GiB", "--max-unpacked=4"]).fails_with("the limit is 4 B");
        with(&["--max-window=1GiB", "--max-unpacked=1MB", "--name-encoding=cp1252"]).ok();
    }
    assert_eq!(dev.run(&["cat", "/ds/café"]).ok().text(), "text\n");
    run(Command::new("tar").args(["-b128", "-cf", "b.tar", "a.tzst"]).current_dir(dev.path("")))
        .ok();
    dev.run(&["import", "b.tar", "/ds"]).fails_with("--blocking-factor");
    dev.run(&["import", "b.tar", "/ds", "--blocking-factor=128"]).ok();
}

#[test]
fn put_and_import_take_filters_and_groups() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), ["1.jpg", "2.jpg", "3.txt", ".DS_Store"].map(|name| (name, "x")));
    // A row may name a file that is filtered out.
    let tables = [("good.csv", "path,group\n1.jpg,a\n3.txt,a"), ("bad.csv", "path,group\n4.jpg,a")];
    write_tree(&dev.path(""), tables);
    run(Command::new("tar").args(["-C", "src", "-czf", "a.tgz", "."]).current_dir(dev.path("")))
        .ok();
    for (command, source, excluded, litter) in [("put", "src", 3, 0), ("import", "a.tgz", 2, 1)] {
        let target = format!("/{command}");
        let args = [command, source, &target, "--include=*.jpg", "--exclude=2.*", "--json"];
        dev.run(&[&args[..], &["--groups=bad.csv"]].concat()).fails_with("row 2");
        let report = dev.run(&[&args[..], &["--groups=good.csv"]].concat()).ok().json();
        assert_eq!(["files", "excluded", "litter"].map(|key| &report[key]), [1, excluded, litter]);
    }
}
