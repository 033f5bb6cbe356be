//! `doctor`, on a cluster that is well and on one that is broken in each way.

use std::{
    fs, io::Write, net::TcpListener, os::unix::fs::PermissionsExt, path::PathBuf, process::Command,
    thread,
};

use phdfs_client::{BlockFile, find_blocks};
use phdfs_common::transport::{CertificateAuthority, Role, TlsFiles};
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

fn doctor(dev: &Dev, config: &str) -> Run {
    dev.run(&["doctor", "--json", "--rate-time", "0s", "--config", config])
}

/// The finding of `check` with this status. Each that is not ok must have a remedy.
#[track_caller]
fn finding(run: &Run, subject: &str, check: &str, status: &str) -> Value {
    let rows = run.rows();
    assert!(rows.iter().all(|row| row["remedy"].is_null() == (row["status"] == "ok")));
    assert_eq!(run.status.success(), rows.iter().all(|row| row["status"] != "failed"));
    let is_it = |row: &Value| {
        row["subject"].as_str().unwrap().starts_with(subject)
            && row["check"] == check
            && row["status"] == status
    };
    rows.into_iter().find(is_it).unwrap_or_else(|| panic!("no {check} {status} in\n{}", run.text()))
}

#[track_caller]
fn assert_says(text: &Value, part: &str) {
    assert!(text.as_str().unwrap().contains(part), "no {part:?} in {text}");
}

/// A copy of the client's config, in which `from` is replaced.
fn edited_config(dev: &Dev, from: &str, to: &str) -> &'static str {
    let text = fs::read_to_string(dev.path("cluster/client.toml")).unwrap();
    assert!(text.contains(from), "{text}");
    fs::write(dev.path("cluster/edited.toml"), text.replacen(from, to, 1)).unwrap();
    "cluster/edited.toml"
}

#[test]
fn every_node_is_checked_for_a_user_and_those_that_are_down_are_named() {
    let dev = Dev::start_with(&["--namenodes", "3", "--datanodes", "2"]);
    dev.run(&["admin", "user", "add", "ada", "--dir", "ada"]).ok();
    let is_settled = || !doctor(&dev, "ada/client.toml").text().contains("not ready");
    wait_until("all nodes are ready", is_settled);
    let run = dev.run(&["doctor", "--json", "--rate-time", "50ms", "--config", "ada/client.toml"]);
    assert_says(&finding(run.ok(), "this machine", "certificate", "ok")["detail"], "ada");
    let count = |check: &str| run.rows().iter().filter(|row| row["check"] == check).count();
    let checks = ["udp", "tcp", "http", "clock", "version", "open_files", "rate"];
    assert_eq!(checks.map(count), [3, 2, 5, 5, 6, 3, 2], "{}", run.text());
    for check in ["tcp", "http", "clock", "version", "certificate"] {
        finding(&run, "datanode-2", check, "ok");
    }
    let mut rates = run.rows().into_iter().filter(|row| row["check"] == "rate");
    assert!(rates.all(|row| row["bytes_per_second"].as_u64().unwrap() > 0));

    dev.kill("datanode-2");
    let run = doctor(&dev, "ada/client.toml");
    assert_says(&finding(&run, "datanode-2", "tcp", "failed")["remedy"], "start the node");
    finding(&run, "datanode-1", "tcp", "ok");

    dev.run(&["admin", "user", "revoke", "ada"]).ok();
    assert!(
        doctor(&dev, "ada/client.toml").fails_with("failed").text().contains("new certificate")
    );

    dev.kill("namenode-1");
    dev.kill("namenode-2");
    let run = doctor(&dev, "cluster/client.toml");
    finding(&run, "namenode", "udp", "failed");
    finding(&run, "namenode", "udp", "ok");
    assert_says(&finding(&run, "cluster", "leader", "failed")["remedy"], "more than half");
    let text = dev.run(&["doctor"]).fails_with("3 checks failed").text();
    assert_eq!(text.matches("\nfailed   ").count(), 3, "{text}");
    assert!(text.contains("\n         Remedy: start the node"), "{text}");
}

#[test]
fn each_fault_of_this_machine_is_named() {
    let dev = Dev::start(1);
    let own = |config, check, status| finding(&doctor(&dev, config), "this machine", check, status);
    assert_says(&own("none.toml", "config", "failed")["detail"], "none.toml");
    let misspelt = edited_config(&dev, "namenodes", "timeot = 1\nnamenodes");
    assert_says(&own(misspelt, "config", "failed")["detail"], "timeot");
    let unwritable = edited_config(&dev, "manifests", "client.toml/manifests");
    assert_says(&own(unwritable, "config", "warning")["remedy"], "manifest_dir");
    let keyless = edited_config(&dev, "key.pem", "lost.pem");
    assert_says(&own(keyless, "certificate", "failed")["detail"], "lost.pem");

    let other = CertificateAuthority::open_or_create(&dev.path("other")).unwrap();
    other.issue(Role::Admin, "admin", &TlsFiles::in_dir(&dev.path("cluster/other"))).unwrap();
    let mixed = edited_config(&dev, "tls/ca.pem", "other/ca.pem");
    assert_says(&own(mixed, "certificate", "failed")["detail"], "the authority of");
    let text = fs::read_to_string(dev.path("cluster/client.toml")).unwrap();
    fs::write(dev.path("cluster/foreign.toml"), text.replace("tls/", "other/")).unwrap();
    finding(&doctor(&dev, "cluster/foreign.toml"), "namenode", "certificate", "failed");

    let mut limited = Command::new("prlimit");
    limited.args(["--nofile=256", env!("CARGO_BIN_EXE_phdfs"), "doctor", "--json", "--config"]);
    let limited = run(limited.arg(dev.path("cluster/client.toml")));
    assert_says(&finding(&limited, "this machine", "open_files", "warning")["remedy"], "ulimit");

    let config = "cluster/client.toml";
    dev.run(&["admin", "renew", "cluster/datanode-1/tls/certificate.pem", "--days", "3"]).ok();
    wait_until("the datanode shows it", || doctor(&dev, config).text().contains("expires on"));
    finding(&doctor(&dev, config), "datanode-1", "certificate", "warning");
    let authority = CertificateAuthority::open(&dev.path("cluster/authority")).unwrap();
    authority.renew(&dev.path("cluster/datanode-1/tls/certificate.pem"), 0).unwrap();
    wait_until("it has run out", || {
        doctor(&dev, config).text().contains("its certificate has expired")
    });
    let key = dev.path("cluster/tls/key.pem");
    fs::set_permissions(key, fs::Permissions::from_mode(0o644)).unwrap();
    assert_says(&own(config, "certificate", "warning")["remedy"], "chmod");
    authority.renew(&dev.path("cluster/tls/certificate.pem"), 0).unwrap();
    assert_says(&own(config, "certificate", "failed")["remedy"], "admin renew");
}

#[test]
fn a_namenode_that_answers_only_over_tcp_has_its_udp_blocked() {
    let dev = Dev::start(1);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        socket.write_all(b"HTTP/1.0 200 OK\r\n\r\nready\n").unwrap();
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        std::io::copy(&mut socket, &mut std::io::sink())
    });
    let config = edited_config(&dev, "namenodes = [", &format!("namenodes = ['{address}', "));
    let blocked =
        finding(&doctor(&dev, config), &format!("namenode at {address}"), "udp", "failed");
    assert!(blocked["remedy"].as_str().unwrap().starts_with("let UDP through"), "{blocked}");
}

/// Changes a datanode's config while the cluster is stopped.
fn reconfigure(dev: &Dev, node: &str, key: &str, value: toml::Value) {
    let path = dev.path(&format!("cluster/{node}/config.toml"));
    let mut config: toml::Table = fs::read_to_string(&path).unwrap().parse().unwrap();
    config.insert(key.into(), value);
    fs::write(path, config.to_string()).unwrap();
}

#[test]
fn lost_replicas_full_disks_and_a_borrowed_address_are_named() {
    let mut dev = Dev::start(3);
    write_tree(&dev.path("src"), [("a", "one")]);
    dev.run(&["put", "src", "/three"]).ok();
    dev.run(&["put", "src", "/one", "--replication", "1"]).ok();
    let first = dev.run(&["status", "--json"]).ok().json()["datanodes"][0]["address"].clone();
    dev.process.end(Signal::TERM);
    for node in ["datanode-1", "datanode-2", "datanode-3"] {
        let blocks = dev.path(&format!("cluster/{node}/data/blocks"));
        let files = find_blocks(&blocks).unwrap();
        let is_lost = |file: &&PathBuf| {
            node == "datanode-1" || BlockFile::open(file).unwrap().dataset() == "/one"
        };
        files.iter().filter(is_lost).for_each(|file| fs::remove_file(file).unwrap());
    }
    reconfigure(&dev, "datanode-1", "reserve", "1000 TiB".into());
    reconfigure(&dev, "datanode-3", "advertise", first.as_str().unwrap().into());
    dev.reopen(&[]);

    let run = doctor(&dev, "cluster/client.toml");
    assert_says(&finding(&run, "cluster", "replicas", "failed")["detail"], "/one");
    assert_says(&finding(&run, "cluster", "replicas", "warning")["detail"], "/three can lose 1");
    finding(&run, "datanode-1", "space", "warning");
    assert_says(&finding(&run, "datanode-3", "tcp", "failed")["detail"], "datanode-1, answers");

    let by_name = edited_config(&dev, "127.0.0.1", "localhost");
    assert_eq!(doctor(&dev, by_name).text().matches(r#""check":"udp""#).count(), 1);
}
