//! `cp` and `find`, wildcards, several sources, and archives in parts.

use std::{fs, process::Command};

use crate::harness::{Dev, assert_same_tree, contents, read_tree, run, write_tree};

fn with_samples() -> Dev {
    let dev = Dev::start(1);
    let sample =
        |n: u64| [(format!("img/{n}.jpg"), contents(n, 2000)), (format!("txt/{n}.txt"), vec![1])];
    write_tree(&dev.path("src"), (0..20).flat_map(sample));
    dev.run(&[
        "put",
        "src",
        "/ds",
        "--field",
        "img=img/{}.jpg",
        "--field",
        "txt=txt/{}.txt",
        "--pile-by",
        "mixed",
    ])
    .ok();
    dev
}

#[test]
fn a_copy_keeps_fields_and_layout_and_within_a_dataset_takes_no_space() {
    let dev = with_samples();
    let info = |path, keys: [&str; 3]| {
        let row = dev.run(&["dataset", "info", path, "--json"]).ok().json();
        keys.map(|key| row[key].to_string()).join(" ")
    };
    dev.run(&["cp", "/ds", "/copy"]).fails_with("`cp -r` copies it");
    dev.run(&["cp", "-r", "/ds", "/ds/img"]).fails_with("inside it");
    dev.run(&["cp", "-r", "/ds", "/copy"]).ok();
    assert_eq!(
        info("/copy", ["samples", "blocks", "layout"]),
        info("/ds", ["samples", "blocks", "layout"])
    );
    fs::write(dev.path("keys"), "\u{feff}3\r\n\r\n7\r\n").unwrap();
    dev.run(&["cp", "-r", "/ds", "/some", "--keys", "keys"]).ok();
    dev.run(&["cp", "-r", "/ds/.", "/some", "--include", "9.*"]).ok();
    assert_eq!(info("/some", ["samples", "files", "incomplete_samples"]), "3 6 0");
    dev.run(&["cp", "-r", "/ds", "/none", "--include", "*.png"]).fails_with("takes none");

    dev.run(&["cp", "/ds/img/1?.jpg", "/ds/txt/1.txt", "/ds/teens/"]).ok();
    assert_eq!(info("/ds", ["files", "blocks", "dead_bytes"]), "51 1 0");
    dev.run(&["rm", "-r", "--purge", "/ds/img"]).ok();
    assert_eq!(dev.run(&["cat", "/ds/teens/12.jpg"]).ok().stdout, contents(12, 2000));
    let found =
        |tests: &[&str]| dev.run(&[&["find", "phdfs://ds"], tests].concat()).ok().lines().len();
    assert_eq!([found(&["--size", "+1k"]), found(&["--name", "1.*", "--size", "-2"])], [10, 2]);

    dev.run(&["export", "/copy", "copy.tar"]).ok();
    dev.run(&["import", "copy.tar", "/back/inner"]).ok();
    assert_eq!(dev.run(&["fields", "/back"]).ok().lines()[0], "img=img/{}.jpg (in inner)");
    fs::create_dir(dev.path("untarred")).unwrap();
    run(Command::new("tar").current_dir(dev.path("untarred")).args(["-xf", "../copy.tar"])).ok();
    assert_same_tree(&dev.path("src"), &dev.path("untarred"));
}

#[test]
fn wildcards_several_sources_and_completion_work_as_in_a_shell() {
    let dev = with_samples();
    write_tree(&dev.path("."), [("[1].txt", "literal"), ("1.txt", "matched")]);
    dev.run(&["put", "-r", "[1].txt", "1.txt", "src/txt", "/ds/more"]).ok();
    assert_eq!(dev.run(&["log", "/ds"]).ok().lines().len(), 2);
    dev.run(&["put", "1.txt", "src/txt/1.txt", "/ds/twice"]).fails_with("two of them");
    let listed = |pattern| dev.run(&["ls", "-lC", pattern]).ok().lines().join(" ");
    assert_eq!(listed("/ds/**/1.txt"), "/ds/more/1.txt /ds/more/txt/1.txt /ds/txt/1.txt");
    dev.run(&["rm", "/ds/more/[1].txt"]).ok();
    assert_eq!(listed("/ds/more/[1].txt"), "/ds/more/1.txt");
    dev.run(&["get", "/ds/img/1*", "/ds/more/1.txt", "out"]).ok();
    assert_eq!(read_tree(&dev.path("out")).len(), 12);
    dev.run(&["get", "/ds/img/*.png", "out"]).fails_with("does not exist");

    let script = "eval \"$(phdfs completions bash)\"; COMP_WORDS=(phdfs ls /ds/m); COMP_CWORD=2; \
                  _phdfs_with_paths phdfs /ds/m ls; echo \"${COMPREPLY[-1]}\"";
    let binaries = std::path::Path::new(env!("CARGO_BIN_EXE_phdfs")).parent().unwrap();
    let mut bash = Command::new("/bin/bash");
    bash.args(["-c", script])
        .env("PATH", binaries)
        .env("PHDFS_CONFIG", dev.path("cluster/client.toml"));
    assert_eq!(run(&mut bash).ok().text(), "/ds/more/\n");
}

#[test]
fn any_part_of_a_split_archive_stands_for_all_of_it() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), (0..9).map(|n| (format!("d/{n}"), contents(n, 50_000))));
    let script = "cd src; tar -cz . | split -b 99k - ../a.tar.gz.; zip -qr -s 100k ../b.zip .; \
                  zip -qr -fz -s 100k ../wide.zip .; zip -qr ../c.zip .; \
                  split -b 99k -a3 --numeric-suffixes=1 ../c.zip ../c.zip.; \
                  tar -cf ../whole.tar.00 d/0; tar -cf ../whole.tar.01 d/1";
    run(Command::new("sh").args(["-ec", script]).current_dir(dev.path("."))).ok();
    let ways: [&[&str]; 5] =
        [&["a.tar.gz.aa", "a.tar.gz.ab"], &["b.z01"], &["b.zip"], &["wide.zip"], &["c.zip.001"]];
    for (number, parts) in ways.into_iter().enumerate() {
        let target = format!("/ds{number}");
        let row = dev.run(&[&["import", "--json"], parts, &[&target]].concat()).ok().json();
        assert_eq!((&row["files"], &row["already_there"]), (&9.into(), &0.into()), "{parts:?}");
        assert_eq!(dev.run(&["diff", "src", &target, "-c"]).ok().text(), "");
    }
    assert_eq!(dev.run(&["import", "--json", "whole.tar.00", "/one"]).ok().json()["files"], 1);
    fs::remove_file(dev.path("a.tar.gz.ac")).unwrap();
    dev.run(&["import", "a.tar.gz.aa", "/cut"]).fails_with("truncated");
}
