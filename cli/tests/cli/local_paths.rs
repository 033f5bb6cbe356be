//! What commands make of paths on this machine, and what they leave there.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use phdfs_client::{Config, ErrorKind, blocking::Client};

use crate::harness::*;

fn stored() -> Dev {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("a/1.png", "one"), ("2.png", "two")]);
    dev.run(&["put", "src", "/ds"]).ok();
    dev
}

fn add_to_config(dev: &Dev, keys: &str) {
    let config = dev.path("cluster/client.toml");
    let old = fs::read_to_string(&config).unwrap();
    let old: Vec<_> = old.lines().filter(|line| !line.starts_with("manifest_dir")).collect();
    fs::write(config, format!("{keys}\n{}", old.join("\n"))).unwrap();
}

#[test]
fn a_url_never_becomes_a_folder() {
    let dev = stored();
    for command in [
        &["get", "/ds"][..],
        &["export", "/ds"],
        &["stage", "/ds"],
        &["pack", "src"],
        &["admin", "backup"],
        &["block", "extract", "cluster"],
        &["dev", "--dir"],
    ] {
        dev.run(&[command, &["ftp://host/out"]].concat()).fails_with("it is a URL");
    }
    assert!(!dev.path("ftp:").exists());
    let client = Client::connect(Config::load(dev.path("cluster/client.toml")).unwrap()).unwrap();
    let refused = client.get("/ds", "ftp://host/out", Default::default()).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidInput);

    dev.run(&["get", "/ds", &format!("file://{}", dev.path("out").display())]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("out"));
}

#[test]
fn a_tilde_is_the_home_directory_in_arguments_and_configs() {
    let dev = stored();
    add_to_config(
        &dev,
        "manifest_dir = '~/manifests'\nnode_cache = { dir = '$HOME/cache', size = '1MB' }",
    );
    for command in [&["get", "/ds", "~/out"][..], &["epoch", "/ds"], &["put", "~/out", "/copy"]] {
        run(dev.command(command).env("HOME", dev.path("home"))).ok();
    }
    for made in ["out", "manifests", "cache"] {
        assert!(!read_tree(&dev.path("home").join(made)).is_empty(), "{made}");
    }
    assert!(!read_tree(&dev.path("")).keys().any(|path| path.contains(['~', '$'])));
}

#[test]
fn a_staged_copy_is_not_taken_for_a_folder_of_its_own_files() {
    let dev = stored();
    dev.run(&["stage", "/ds", "staged"]).ok();
    let url = format!("file://{}", dev.path("staged").display());
    for command in [["put", &url, "/copy"], ["put", "staged", "/copy"], ["pack", &url, "again"]] {
        dev.run(&command).fails_with("it is a staged copy");
    }
    assert_eq!(dev.run(&["ls", "-C"]).ok().lines(), ["/ds"]);
}

#[test]
fn get_and_extract_succeed_only_once_their_files_are_synced() {
    let dev = stored();
    for command in [&["get", "/ds", "got"][..], &["block", "extract", "cluster", "extracted"]] {
        let traced = |tampering: &[&str]| {
            let mut strace = Command::new("strace");
            strace.args(["-fqq", "-ocalls", "--trace=syncfs,/^rename"]).args(tampering);
            strace.arg(env!("CARGO_BIN_EXE_phdfs")).args(command).current_dir(dev.path(""));
            run(strace.env("PHDFS_CONFIG", dev.path("cluster/client.toml")))
        };
        traced(&["--inject=syncfs:error=EIO"]).fails_with("Input/output error");
        fs::remove_dir_all(dev.path(command[command.len() - 1])).unwrap();
        traced(&[]).ok();
        let calls = fs::read_to_string(dev.path("calls")).unwrap();
        assert!(
            calls.contains("1.png") && calls.lines().last().unwrap().contains("syncfs"),
            "{calls}"
        );
    }
}

/// The files below `root` that a user who is not their owner can read.
fn readable_by_others(root: &Path) -> Vec<String> {
    let allows = |path: &Path, bits| path.metadata().unwrap().permissions().mode() & bits != 0;
    let is_readable = |path: &Path| {
        let mut dirs = path.ancestors().skip(1).take_while(|dir| dir.starts_with(root));
        path.is_file() && allows(path, 0o044) && dirs.all(|dir| allows(dir, 0o011))
    };
    read_tree(root).into_keys().filter(|path| is_readable(&root.join(path))).collect()
}

#[test]
fn only_their_owner_can_read_copies_caches_traces_backups_and_the_data_of_nodes() {
    let dev = stored();
    let keys = "manifest_dir = '../local/manifests'\ntrace = '../local/trace'\n\
                node_cache = { dir = '../local/cache', size = '1MB' }";
    add_to_config(&dev, keys);
    fs::create_dir(dev.path("local")).unwrap();
    for command in [
        &["stage", "/ds", "local/staged"][..],
        &["pack", "src", "local/packed"],
        &["epoch", "/ds"],
        &["admin", "backup", "local/backup"],
    ] {
        dev.run(command).ok();
    }
    assert_eq!(readable_by_others(&dev.path("src")).len(), 2);
    for root in ["local", "cluster/namenode-1/data/rocksdb", "cluster/datanode-1/data/blocks"] {
        assert!(read_tree(&dev.path(root)).len() > 1, "{root}");
        assert_eq!(readable_by_others(&dev.path(root)), [""; 0], "{root}");
    }
}
