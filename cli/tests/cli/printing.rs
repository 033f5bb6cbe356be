//! What reaches pipes and terminals.

use std::{
    fs::{self, File},
    io,
    process::Command,
};

use crate::harness::*;

const NASTY: &str = "a\u{1b}[2J\u{9b}\r\u{202e}b";

/// What a terminal is sent when the shell runs `phdfs ARGS` on it.
fn on_terminal(dev: &Dev, args: &str) -> String {
    let mut script = Command::new("script");
    script.args(["-qec", &format!("\"$PHDFS\" {args}"), "/dev/null"]).current_dir(dev.path(""));
    script.env("PHDFS", phdfs(&[]).get_program()).env("PHDFS_CONFIG", "cluster/client.toml");
    run(script.env("TERM", "dumb")).ok().text().replace("\r\n", "\n")
}

#[test]
fn control_characters_are_escaped_on_a_terminal_and_exact_in_a_pipe() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [(NASTY, "")]);
    dev.run(&["put", "src", "/ds"]).ok();
    let (path, escaped) = (format!("/ds/{NASTY}"), r"/ds/a\u{1b}[2J\u{9b}\r\u{202e}b");
    assert_eq!(dev.run(&["ls", "-C", "/ds"]).ok().text(), format!("{path}\n"));
    assert_eq!(dev.run(&["epoch", "/ds", "--list"]).ok().text(), format!("{path}\n"));
    dev.run(&["mkdir", &path]).fails_with(escaped);

    for args in ["ls /ds", "du /ds", "epoch /ds --list"] {
        assert!(on_terminal(&dev, args).ends_with(&format!("{escaped}\n")), "{args}");
    }
    let shown = on_terminal(&dev, "ls /ds --json");
    let row = shown.lines().last().unwrap();
    assert!(row.chars().all(|c| c.is_ascii_graphic()), "{row:?}");
    assert_eq!(serde_json::from_str::<serde_json::Value>(row).unwrap()["path"], path);
}

#[test]
fn a_closed_pipe_is_no_failure_and_a_full_disk_is() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("file", contents(1, 1 << 20))]);
    dev.run(&["put", "src", "/ds"]).ok();
    for args in [&["ls", "-R"][..], &["cat", "/ds/file"], &["epoch", "/ds", "--list"], &["status"]]
    {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let closed = run(dev.command(args).env("PHDFS_LOG", "error").stdout(writer));
        assert_eq!(closed.ok().stderr, "");
        let full = File::options().write(true).open("/dev/full").unwrap();
        run(dev.command(args).stdout(full)).fails_with("cannot write to stdout");
    }
}

#[test]
fn a_missing_or_broken_config_is_explained() {
    let dir = tempfile::tempdir().unwrap();
    let run = |args: &[&str]| run(phdfs(args).current_dir(&dir));
    run(&["ls"]).fails_with("pass --config or set PHDFS_CONFIG");
    run(&["ls", "--config", "absent.toml"]).fails_with("cannot read absent.toml");
    fs::write(dir.path().join("client.toml"), "\nnamenode = 1\n").unwrap();
    run(&["--config", "client.toml", "ls"]).fails_with("\n2 | namenode = 1\n");
    run(&["datanode"]).fails_with("config.toml with --config");
    assert!(run(&["du", "--help"]).ok().text().contains("--human-readable"));
}
