//! `log`, `diff`, `restore`, `undelete`, and the space that undo takes.

use crate::harness::{Dev, contents, wait_until, write_tree};

fn blocks(dev: &Dev) -> u64 {
    dev.run(&["status", "--json"]).ok().json()["blocks"].as_u64().unwrap()
}

#[test]
fn each_command_has_one_line_and_can_be_undone() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("a/1.x", "1"), ("a/2.x", "2"), ("b/3.x", "3")]);
    write_tree(&dev.path("new"), [("a/1.x", "one")]);
    dev.run(&["put", "src", "/ds", "--field", "x={}.x"]).ok();
    dev.run(&["put", "new", "/ds", "--overwrite"]).ok();
    dev.run(&["rm", "/ds/a/*.x"]).ok();
    dev.run(&["rm", "-r", "/ds/b"]).ok();
    dev.run(&["fields", "/ds", "--clear"]).ok();
    let log = dev.run(&["log", "/ds", "--json"]).ok().rows();
    let verbs = log.iter().map(|row| row["summary"].as_str().unwrap().split(' ').next().unwrap());
    assert!(verbs.eq(["clear", "rm", "rm", "put", "put"]) && log[0]["user"] == "admin", "{log:?}");

    let (first, stored) = (log[4]["version"].to_string(), blocks(&dev));
    let diff = || dev.run(&["diff", &format!("/ds@{first}"), "/ds"]).ok().lines();
    assert_eq!(diff(), ["removed  a/1.x", "removed  a/2.x", "removed  b/3.x"]);
    dev.run(&["undelete", "/ds"]).ok();
    assert_eq!(diff(), ["removed  a/1.x", "removed  a/2.x"]);
    dev.run(&["undelete", "/ds/a"]).ok();
    assert_eq!(diff(), ["changed  a/1.x"]);
    dev.run(&["undelete", "/ds"]).fails_with("use `phdfs restore`");
    assert_eq!(dev.run(&["fields", "/ds"]).ok().text(), "");
    dev.run(&["restore", "/ds", "--version", &first]).ok();
    assert_eq!((diff(), blocks(&dev)), (vec![], stored));
    assert_eq!(dev.run(&["fields", "/ds"]).ok().text(), "x={}.x\n");
    dev.run(&["restore", "/ds", "--version", "99"]).fails_with("no version 99");

    dev.run(&["rm", "-r", "/ds"]).ok();
    assert_eq!(dev.run(&["du", "/", "--json"]).ok().json()["type"], "deleted");
    dev.run(&["mkdir", "/ds"]).ok();
    dev.run(&["undelete", "/ds"]).fails_with("`mv` this one");
    dev.run(&["rm", "-r", "/ds"]).ok();
    dev.run(&["undelete", "/ds"]).ok();
    assert_eq!(dev.run(&["cat", "/ds/a/1.x", "/ds/b/3.x"]).ok().text(), "13");
}

#[test]
fn a_purge_frees_space_at_once_and_takes_nothing_else_from_undo() {
    let dev = Dev::start(1);
    for (seed, name) in ["a", "b", "c"].into_iter().enumerate() {
        write_tree(&dev.path("."), [(name, contents(seed as u64, 1000))]);
        dev.run(&["put", name, "/ds"]).ok();
    }
    let held = || dev.run(&["du", "-s", "/ds", "--json"]).ok().json()["held_bytes"].clone();
    dev.run(&["rm", "/ds/a"]).ok();
    dev.run(&["rm", "--purge", "/ds/b"]).ok();
    assert_eq!((held(), blocks(&dev)), (1000.into(), 2));
    dev.run(&["undelete", "/ds/b"]).fails_with("nothing that was deleted");
    dev.run(&["compact", "--purge", "/ds"]).ok();
    wait_until("undo is given up", || held() == 0 && blocks(&dev) == 1);
    dev.run(&["undelete", "/ds/a"]).fails_with("nothing that was deleted");

    dev.run(&["rm", "-r", "/ds"]).ok();
    dev.run(&["rm", "-r", "--purge", "/ds"]).ok();
    dev.run(&["put", "a", "/brief"]).ok();
    dev.run(&["setundo", "0", "/brief"]).ok();
    dev.run(&["rm", "-r", "/brief"]).ok();
    dev.run(&["undelete", "/brief"]).fails_with("does not exist");
    wait_until("only the pinned block is left", || blocks(&dev) <= 1);
    assert_eq!(dev.run(&["du", "/"]).ok().text(), "");
}

#[test]
fn a_purge_also_takes_what_its_files_had_replaced_and_the_log_says_so() {
    let dev = Dev::start(1);
    for text in ["first", "second!"] {
        write_tree(&dev.path("src"), [("secret", text), ("dir/deep/secret", text)]);
        dev.run(&["sync", "src", "/ds"]).ok();
    }
    dev.run(&["rm", "-r", "--purge", "/ds/secret", "/ds/dir"]).ok();
    wait_until("every block is freed", || blocks(&dev) == 0);
    assert!(dev.run(&["log", "/ds"]).ok().lines()[1].ends_with("(files were purged since)"));
    assert!(dev.run(&["restore", "/ds@1"]).ok().stderr.contains("purged since"));
}
