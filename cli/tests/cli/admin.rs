//! Users, rights and changes of shape, from the command line.

use serde_json::json;

use crate::harness::{Dev, run, write_tree};

#[test]
fn an_admin_adds_a_user_who_shares_a_dataset_under_a_quota() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("a", "one"), ("b", "two")]);
    let run_as = |user: &str, args: &[&str]| {
        dev.run(&[&["--config", &format!("{user}/client.toml")], args].concat())
    };
    dev.run(&["admin", "user", "add", "Alice"]).fails_with("cannot be a user's name");
    dev.run(&["admin", "user", "add", "alice", "--dir", "src"]).fails_with("exists");
    for user in ["alice", "bob"] {
        dev.run(&["admin", "user", "add", user]).ok();
    }
    run_as("alice", &["put", "src", "/ds"]).ok();
    run_as("bob", &["cat", "/ds/a"]).fails_with("the user bob may not read /ds");
    run_as("bob", &["admin", "user", "list"]).fails_with("it takes an admin");
    run_as("alice", &["access", "allow", "/ds", "bob", "--write"]).ok();
    assert_eq!(run_as("bob", &["cat", "/ds/a"]).ok().text(), "one");

    let shown = dev.run(&["access", "quota", "/ds", "--bytes", "1KiB", "--files", "3", "--json"]);
    let expected = json!({
        "path": "/ds", "owner": "alice", "readers": [], "writers": ["bob"],
        "used_bytes": 6, "quota_bytes": 1024, "used_files": 2, "quota_files": 3,
    });
    assert_eq!(shown.ok().json(), expected);
    run_as("bob", &["put", "src", "/ds/more"]).fails_with("4 files, and its quota is 3");
    dev.run(&["access", "quota", "/ds", "--files", "none"]).ok();
    dev.run(&["admin", "renew", "bob/tls/certificate.pem", "--days", "7"]).ok();
    run_as("bob", &["put", "src", "/ds/more"]).ok();

    dev.run(&["admin", "user", "revoke", "bob"]).ok();
    run_as("bob", &["ls", "/ds"]).fails_with("revoked");
    let users = dev.run(&["admin", "user", "list", "--json"]).ok().rows();
    assert_eq!(
        users.iter().map(|user| user["revoked"].is_null()).collect::<Vec<_>>(),
        [true, false]
    );
}

#[test]
fn a_datanode_is_decommissioned_taken_back_and_rebalanced() {
    let dev = Dev::start(2);
    write_tree(&dev.path("src"), [("a", "one")]);
    dev.run(&["put", "src", "/ds"]).ok();
    dev.run(&["admin", "decommission", "datanode-2"]).fails_with("/ds needs 2");
    dev.run(&["setrep", "1", "/ds"]).ok();
    // A view of a source has no replicas, so it holds up nothing.
    dev.run(&["accelerator", "create", "fast", "--capacity", "1GiB"]).ok();
    let source = format!("file://{}", dev.path("src").display());
    let room = ["--accelerator", "fast", "--capacity", "10MiB", "--wait"];
    run(dev.command(&["dataset", "create", "/view", "--source", &source]).args(room)).ok();
    dev.run(&["admin", "decommission", "datanode-2"]).ok();
    assert!(dev.run(&["status"]).ok().text().contains("live, decommissioned"));
    dev.run(&["admin", "decommission", "datanode-2", "--cancel"]).ok();
    assert_eq!(dev.run(&["admin", "rebalance", "--json"]).ok().json()["moved_bytes"], 0);
    dev.run(&["admin", "namenode", "remove", "1"]).fails_with("the only one");
    assert_eq!(dev.run(&["cat", "/ds/a"]).ok().text(), "one");
}

#[test]
fn an_admin_replaces_their_own_certificate() {
    let dev = Dev::start(1);
    let old = "cluster/tls/certificate.pem";
    let issue = ["admin", "certificate", "issue", "admin", "admin", "--dir", "cluster/new"];
    dev.run(&issue).ok();
    dev.run(&issue).fails_with("never overwritten");
    dev.run(&["admin", "certificate", "revoke", old]).fails_with("their own certificate");
    let both =
        [old, "cluster/new/certificate.pem"].map(|pem| std::fs::read(dev.path(pem)).unwrap());
    write_tree(&dev.path(""), [("both.pem", both.concat())]);
    dev.run(&["admin", "certificate", "revoke", "both.pem"]).fails_with("several certificates");

    let config = std::fs::read_to_string(dev.path("cluster/client.toml")).unwrap();
    write_tree(&dev.path("cluster"), [("new.toml", config.replace("tls/", "new/"))]);
    let run_anew = |args: &[&str]| dev.run(&[&["--config", "cluster/new.toml"], args].concat());
    run_anew(&["admin", "certificate", "revoke", old]).ok();
    dev.run(&["ls", "/"]).fails_with("revoked");
    assert_eq!(
        run_anew(&["admin", "certificate", "revoked", "--json"]).ok().json()["name"],
        "admin"
    );
}

#[test]
fn fsck_fails_on_a_wiped_namenode_until_it_is_recovered() {
    let mut dev = Dev::start(1);
    write_tree(&dev.path("src"), [("a", "one")]);
    dev.run(&["put", "src", "/ds"]).ok();
    assert!(dev.process.end(rustix::process::Signal::TERM).success());
    std::fs::remove_dir_all(dev.path("cluster/namenode-1/data")).unwrap();
    dev.reopen(&[]);
    for fsck in [&["fsck"][..], &["fsck", "--verify"]] {
        assert!(dev.run(fsck).fails_with("phdfs admin recover").text().contains("Not healthy"));
    }
    dev.run(&["admin", "recover"]).ok();
    assert!(dev.run(&["fsck"]).ok().text().starts_with("Healthy"));
}
