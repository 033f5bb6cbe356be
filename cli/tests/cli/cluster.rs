//! `dev`, `init`, `demo`, the nodes, and `fsck` and `status`.

use std::{
    fs::{self, File},
    net::UdpSocket,
    process::Stdio,
};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

const NODES: [&str; 4] = ["namenode-1", "datanode-1", "datanode-2", "datanode-3"];

fn put_sample(dev: &Dev, target: &str) {
    let files = (0..200).map(|n| (format!("{}/{n}", n % 9), contents(n, n as usize * 50)));
    write_tree(&dev.path("src"), files);
    dev.run(&["put", "src", target]).ok();
}

fn assert_holds_sample(dev: &Dev, source: &str) {
    let out = tempfile::tempdir().unwrap();
    dev.run(&["get", source, out.path().to_str().unwrap()]).ok();
    assert_same_tree(&dev.path("src"), out.path());
}

fn status(dev: &Dev) -> Value {
    dev.run(&["status", "--json"]).ok().json()
}

#[test]
fn data_survives_kill_9_of_every_node() {
    let mut dev = Dev::start_with(&[]);
    put_sample(&dev, "/ds");
    NODES.into_iter().for_each(|node| dev.kill(node));
    dev.process.end(Signal::KILL);
    dev.reopen(&[]);
    assert_eq!(dev.run(&["fsck", "--json"]).ok().json()["blocks"], 1);
    assert_holds_sample(&dev, "/ds");
    assert_eq!(dev.run(&["du", "--json"]).ok().json()["replication"], 3);
}

#[test]
fn nodes_do_not_outlive_dev() {
    let mut dev = Dev::start(1);
    dev.run(&["dev", "--dir", "cluster"]).fails_with("another phdfs process is using it");
    dev.run(&["status"]).ok();
    assert!(dev.process.end(Signal::INT).success());
    for node in &NODES[..2] {
        assert!(!is_running(dev.pid(node)));
        let log = fs::read_to_string(dev.path(&format!("cluster/{node}/log"))).unwrap();
        assert!(log.ends_with("stopped\n"), "{log}");
    }
    dev.reopen(&[]);
    dev.process.end(Signal::KILL);
    wait_until("the nodes are gone", || !NODES[..2].iter().any(|node| is_running(dev.pid(node))));
}

#[test]
fn reopening_keeps_edits_and_free_ports_and_replaces_taken_ones() {
    let mut dev = Dev::start(1);
    put_sample(&dev, "/ds");
    let before = status(&dev);
    dev.process.end(Signal::TERM);
    let configs = ["cluster/client.toml", "cluster/datanode-1/config.toml"].map(|c| dev.path(c));
    let read = || configs.each_ref().map(|config| fs::read_to_string(config).unwrap());
    let [client, datanode] = read();
    let edited =
        [format!("# mine\ntimeout = \"41s\"\n{client}"), datanode.replace("\"default\"", "'r7'")];
    configs.iter().zip(&edited).for_each(|(path, text)| fs::write(path, text).unwrap());

    dev.reopen(&[]);
    assert_eq!(read(), edited);
    dev.process.end(Signal::TERM);

    let taken = [&before["leader"], &before["datanodes"][0]["address"]];
    let _taken = taken.map(|address| UdpSocket::bind(address.as_str().unwrap()).unwrap());
    dev.reopen(&["--datanodes", "2"]);
    let after = status(&dev);
    assert_eq!(after["cluster"], before["cluster"].as_str().unwrap());
    assert_ne!(after["leader"], before["leader"]);
    assert_eq!(after["datanodes"][0]["rack"], "r7");
    assert_eq!(after["datanodes"][1]["name"], "datanode-2");
    assert!(read()[0].contains("41s"));
    assert_holds_sample(&dev, "/ds");
    assert!(dev.run(&["epoch", "/ds"]).ok().text().starts_with("Read 200 files"));
    assert!(!read_tree(&dev.path("cluster/manifests")).is_empty());

    dev.process.end(Signal::TERM);
    dev.run(&["dev", "--dir", "cluster", "--datanodes", "1"]).fails_with("has 2 datanodes");
    dev.run(&["dev", "--dir", "cluster", "--namenodes", "3"]).fails_with("has 1 namenode");
    fs::remove_file(dev.path("cluster/datanode-2/tls/key.pem")).unwrap();
    dev.run(&["dev", "--dir", "cluster"]).fails_with("datanode-2 did not").fails_with("key.pem");
    assert!(!configs[0].exists());
}

#[test]
fn fsck_fails_until_a_killed_datanode_is_started_again() {
    let dev = Dev::start(2);
    put_sample(&dev, "/ds");
    assert!(dev.run(&["fsck", "/ds"]).ok().text().starts_with("Healthy: 1 block,"));
    dev.kill("datanode-2");
    wait_until("the datanode is missed", || !dev.run(&["fsck"]).status.success());
    let health = dev.run(&["fsck", "/ds", "--json"]).fails_with("/ds lacks replicas").json();
    assert_eq!((&health["under_replicated"], &health["missing"]), (&1.into(), &0.into()));
    assert_eq!(health["problems"][0]["replicas"], 1);
    let table = dev.run(&["status"]).ok().lines();
    assert!(table.iter().any(|row| row.starts_with("datanode-2") && row.contains(" dead ")));
    assert_holds_sample(&dev, "/ds");

    let mut again = dev.command(&["datanode", "--config", "cluster/datanode-2/config.toml"]);
    let mut again = Background::spawn(again.stderr(Stdio::null()));
    wait_until("the datanode is back", || dev.run(&["fsck"]).status.success());
    assert!(again.end(Signal::TERM).success());
    dev.run(&["fsck", "/absent"]).fails_with("/absent does not exist");
}

#[test]
fn three_namenodes_go_on_without_their_leader() {
    let dev = Dev::start_with(&["--namenodes", "3", "--datanodes", "1"]);
    put_sample(&dev, "/before");
    let before = status(&dev);
    let namenodes = before["namenodes"].as_array().unwrap();
    let leader = namenodes.iter().position(|node| node["address"] == before["leader"]).unwrap();
    dev.kill(&format!("namenode-{}", leader + 1));
    put_sample(&dev, "/after");
    assert_ne!(status(&dev)["leader"], before["leader"]);
    assert_holds_sample(&dev, "/before");
    assert_holds_sample(&dev, "/after");
}

#[test]
fn an_address_with_no_port_is_not_tried_again() {
    let dev = Dev::start(1);
    let config = fs::read_to_string(dev.path("cluster/client.toml")).unwrap();
    let config = config.replace(status(&dev)["leader"].as_str().unwrap(), "127.0.0.1");
    fs::write(dev.path("cluster/client.toml"), format!("timeout = '1day'\n{config}")).unwrap();
    let mut ls = Background::spawn(dev.command(&["ls"]).stderr(Stdio::null()));
    wait_until("it gives up", || ls.0.try_wait().unwrap().is_some());
    dev.run(&["ls"]).fails_with("\"127.0.0.1\" needs a port");
}

#[test]
fn a_new_client_does_not_wait_on_a_silent_namenode() {
    let dev = Dev::start(1);
    dev.run(&["mkdir", "/ds"]).ok();
    let calls =
        || dev.run(&["epoch", "/ds", "--json"]).ok().json()["namenode_calls"].as_u64().unwrap();
    // The first run also fetches the manifest.
    let (_, usual) = (calls(), calls());

    let (silent, path) = (UdpSocket::bind("127.0.0.1:0").unwrap(), dev.path("cluster/client.toml"));
    let first = format!("namenodes = [\"{}\", ", silent.local_addr().unwrap());
    let config = fs::read_to_string(&path).unwrap().replace("namenodes = [", &first);
    assert!(config.contains(&first));
    fs::write(&path, config).unwrap();
    assert_eq!(calls(), usual);
}

#[test]
fn the_directories_that_init_writes_run_wherever_they_are_put() {
    let dir = tempfile::tempdir().unwrap();
    let command = |args: &[&str]| {
        let mut command = phdfs(args);
        command.current_dir(&dir).env("XDG_CACHE_HOME", dir.path());
        command
    };
    let init = |namenodes: &str, datanodes: &str| {
        let nodes = ["--namenodes", namenodes, "--datanodes", datanodes];
        run(command(&["init", "--dir", "made", "--json"]).args(nodes))
    };
    // Another loopback address than the one on which other tests' clients take ports.
    let sockets = [(); 3].map(|()| UdpSocket::bind("127.0.0.2:0").unwrap());
    let [a, b, c] = sockets.map(|socket| socket.local_addr().unwrap().to_string());
    init(&format!("{a},{b}"), &c).fails_with("1, 3 or 5 namenodes");
    init(&a, &a).fails_with("two nodes have the address");
    init(&a, "localhost:http").fails_with("host:port");
    let made = init(&a, &format!("{b},{c}"));
    assert_eq!(made.ok().column("role"), ["namenode", "datanode", "datanode", "client"]);
    let files = read_tree(dir.path());
    init(&c, &a).fails_with("is never overwritten");
    assert!(read_tree(dir.path()) == files);

    let mut nodes = Vec::new();
    for node in &NODES[..3] {
        fs::rename(dir.path().join("made").join(node), dir.path().join(node)).unwrap();
        let mut node = command(&[&node[..8], "--config", &format!("{node}/config.toml")]);
        nodes.push(Background::spawn(node.stderr(Stdio::null())));
    }
    let client = |args: &[&str]| run(command(args).args(["--config", "made/client.toml"]));
    wait_until("both datanodes join", || client(&["status"]).text().matches(" live ").count() == 2);
    fs::write(dir.path().join("file"), "contents").unwrap();
    client(&["put", "file", "/ds"]).ok();
    assert_eq!(client(&["cat", "/ds/file"]).ok().text(), "contents");
    assert!(nodes.iter_mut().rev().all(|node| node.end(Signal::TERM).success()));
}

#[test]
fn the_demo_measures_and_cleans_up() {
    let temp = tempfile::tempdir().unwrap();
    let demo = run(phdfs(&["demo", "--files", "300", "--json"]).env("TMPDIR", temp.path()));
    let steps = ["put", "epoch, global order", "epoch, piles order", "random, one at a time"];
    assert_eq!(demo.ok().column("step"), steps);
    let rows = demo.rows();
    let bytes = rows[0]["bytes"].as_u64().unwrap();
    assert!(rows.iter().all(|row| row["files"] == 300 && row["bytes"] == bytes));
    assert_eq!(fs::read_dir(&temp).unwrap().count(), 0);
}

#[test]
fn an_interrupted_demo_cleans_up() {
    for (files, stage) in [("1000000", "Making up"), ("2000", "Starting")] {
        let (temp, log) = (tempfile::tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
        let mut demo = phdfs(&["demo", "--files", files]);
        demo.env("TMPDIR", temp.path()).stdout(Stdio::null()).stderr(File::create(&log).unwrap());
        let mut demo = Background::spawn(&mut demo);
        wait_until(stage, || fs::read_to_string(&log).unwrap().contains(stage));
        assert_eq!(demo.end(Signal::INT).code(), Some(1));
        assert_eq!(fs::read_dir(&temp).unwrap().count(), 0);
    }
}
