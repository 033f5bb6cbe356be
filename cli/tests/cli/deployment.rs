//! The manual's way to run a cluster, logs, and completions.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::Path,
    process::Command,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::harness::*;

const MANUAL: &str = include_str!("../../../docs/recipes/operations.md");
const FILES: u64 = 1500;

/// Keeps an epoch and a `put` running from before `{restart}` until after it.
const UNDER_LOAD: &str = r#"
phdfs put src /read
repeat() { local n=0; until [ -e restarted ]; do "$1" $((++n)) >> $1.out 2>> $1.log; done; }
epoch() { phdfs epoch /read --epoch $1 --json; }
put() { phdfs put src /written/$1 --json; }
repeat epoch & epochs=$!
repeat put & puts=$!
until phdfs ls /written > /dev/null 2>&1; do kill -0 $puts; sleep 0.05; done
{restart}
touch restarted
wait $epochs
wait $puts
until phdfs fsck; do sleep 1; done
tc qdisc del dev port99 root
phdfs get /written got
phdfs status --json > status.out
"#;

/// Every command of the manual, in its order.
fn script() -> String {
    let mut script = String::from(include_str!("deployment/hosts.sh"));
    for section in MANUAL.split("\n## ") {
        let blocks = section.split("```sh\n").skip(1);
        let commands: String = blocks.map(|block| block.split_once("```").unwrap().0).collect();
        script += &match section.starts_with("Restart while in use") {
            true => UNDER_LOAD.replace("{restart}", &commands),
            false => commands,
        };
    }
    script
}

#[test]
fn the_manual_brings_up_its_hosts_and_restarts_them_under_an_epoch_and_a_put() {
    assert!(rustix::process::geteuid().is_root(), "making namespaces and users takes root");
    let dir = tempfile::tempdir().unwrap();
    let (path, repository) = (|name: &str| dir.path().join(name), env!("CARGO_MANIFEST_DIR"));
    for name in ["deploy", "docs"] {
        symlink(Path::new(repository).join("..").join(name), path(name)).unwrap();
    }
    write_tree(&path("src"), (0..FILES).map(|n| (format!("{}/{n}", n % 9), contents(n, 12_000))));
    fs::write(path("script"), script()).unwrap();
    let binaries = Path::new(env!("CARGO_BIN_EXE_phdfs")).parent().unwrap().display();

    let mut command = Command::new("timeout");
    command.args("--signal KILL 300 unshare --net --pid --mount-proc --kill-child".split(' '));
    command.args(["bash", "script"]).current_dir(&dir).env_clear().env("HOME", dir.path());
    let ran = run(command.env("PATH", format!("{binaries}:/usr/sbin:/usr/bin:/sbin:/bin")));
    let read = |name: &str| fs::read_to_string(path(name)).unwrap_or_default();
    let hosts = ["nn1", "nn2", "nn3", "dn1", "dn2", "dn3"];
    let log = |name: &&str| read(&format!("{name}.log"));
    for name in hosts.iter().chain(&["epoch", "put"]) {
        eprintln!("--- {name}\n{}", log(name));
    }
    eprintln!("--- script\n{}", ran.text());
    ran.ok();

    let rows = |name| -> Vec<Value> {
        read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let (epochs, puts) = (rows("epoch.out"), rows("put.out"));
    eprintln!("{epochs:?}\n{puts:?}");
    assert!(!epochs.is_empty() && !puts.is_empty());
    assert!(epochs.iter().chain(&puts).all(|row| row["files"] == FILES && row["failed"] == 0));
    for n in 1..=puts.len() {
        assert_same_tree(&path("src"), &path(&format!("got/{n}")));
    }
    let logs = hosts.iter().map(log).collect::<String>();
    assert_eq!(logs.matches(" INFO stopped\n").count(), hosts.len());
    assert!(!logs.contains("cutting off"));
    let [status] = rows("status.out").try_into().unwrap();
    let datanodes = status["datanodes"].as_array().unwrap().iter();
    let live: Vec<_> = datanodes.filter(|n| n["live"] == true).map(|n| &n["address"]).collect();
    assert_eq!(live, ["dn1:7701", "dn2:7701", "dn3:7701"]);
    assert!(ran.text().contains("datanode-4  dn4:7701"));
}

#[test]
fn a_misspelt_key_is_named_in_every_table_of_every_config() {
    let dir = tempfile::tempdir().unwrap();
    let command = |args: &[&str]| run(phdfs(args).current_dir(&dir));
    command(&["init", "--dir", ".", "--namenodes", "127.0.0.2", "--datanodes", "127.0.0.2,"]).ok();
    for (user, config) in [
        ("namenode", "namenode-1/config.toml"),
        ("datanode", "datanode-1/config.toml"),
        ("status", "client.toml"),
    ] {
        let path = dir.path().join(config);
        let text = fs::read_to_string(&path).unwrap();
        let tables = text.lines().filter(|line| line.starts_with('['));
        let within = tables.map(|table| text.replacen(table, &format!("{table}\nlisen = 1"), 1));
        for text in within.chain([format!("lisen = 1\n{text}")]) {
            fs::write(&path, text).unwrap();
            command(&[user, "--config", config]).fails_with("unknown field `lisen`");
        }
    }
}

#[test]
fn init_refuses_lists_that_cannot_work_and_writes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    for (lists, why) in [
        ("a --datanodes a:1,a:2 --disks /srv/x", "cannot share the same --disks"),
        ("a --datanodes a --disks /srv/x,/srv/x/", "twice"),
        ("localhost --datanodes a,b", "cannot reach 127.0.0.1:7700"),
        ("a --datanodes ,", "needs a datanode"),
    ] {
        let mut init = phdfs(&["init", "--dir", ".", "--namenodes"]);
        run(init.args(lists.split(' ')).current_dir(&dir)).fails_with(why);
    }
    assert!(read_tree(dir.path()).is_empty());
}

#[test]
fn a_datanode_is_known_by_another_address_than_it_binds() {
    let dir = tempfile::tempdir().unwrap();
    let command = |args: &str| {
        let mut command = phdfs(&args.split(' ').collect::<Vec<_>>());
        command.current_dir(&dir).env("PHDFS_CONFIG", "client.toml");
        command
    };
    let sockets = ["[::1]:0", "127.0.0.3:0"].map(|at| std::net::UdpSocket::bind(at).unwrap());
    let [namenode, bound] = sockets.map(|socket| socket.local_addr().unwrap());
    // Nothing is stored, so nobody dials the public address.
    let init = format!("init --dir . --namenodes {namenode} --datanodes 127.0.0.4:9={bound}");
    run(&mut command(&init)).ok();
    let _nodes = ["namenode", "datanode"].map(|role| {
        let mut node = command(&format!("{role} --config {role}-1/config.toml"));
        Background::spawn(node.stderr(std::process::Stdio::null()))
    });
    let status = || run(&mut command("status --json")).ok().json();
    wait_until("the datanode joins", || status()["datanodes"][0]["address"] == "127.0.0.4:9");
    assert_eq!(status()["leader"], namenode.to_string());
    assert!(std::net::TcpListener::bind(bound).is_err());
}

#[test]
fn init_makes_one_more_node_of_each_kind_for_a_running_cluster() {
    let dev = Dev::start(1);
    let sockets = [(); 2].map(|()| std::net::UdpSocket::bind("127.0.0.5:0").unwrap());
    let addresses = sockets.map(|socket| socket.local_addr().unwrap().to_string());
    let add = |dir, role, at: &str| dev.run(&["init", "--dir", dir, &format!("--add-{role}"), at]);
    add("absent", "datanode", &addresses[0]).fails_with("is needed to certify the node");
    let mut nodes = Vec::new();
    for (role, address) in ["namenode", "datanode"].into_iter().zip(&addresses) {
        add("cluster", role, address).ok();
        add("cluster", role, address).fails_with("has that address");
        let mut node = dev.command(&[role, "--config", &format!("cluster/{role}-2/config.toml")]);
        nodes.push(Background::spawn(node.stderr(std::process::Stdio::null())));
    }
    let admit = || dev.run(&["admin", "namenode", "add", "2", &addresses[0]]);
    wait_until("the namenode is admitted", || admit().status.success());
    let status = || dev.run(&["status", "--json"]).ok().json();
    wait_until("the datanode joins", || status()["datanodes"][1]["name"] == "datanode-2");
    assert_eq!(status()["namenodes"][1]["address"], addresses[0]);
    assert!(fs::read_to_string(dev.path("cluster/client.toml")).unwrap().contains(&addresses[0]));
    add("cluster", "datanode", &addresses[1]).fails_with("has the address");
    assert!(!dev.path("cluster/datanode-3").exists() && !dev.path("absent").exists());
}

#[test]
fn with_json_logs_every_line_on_stderr_is_an_object() {
    let dev = Dev::start(1);
    let events = |text: &str| -> Vec<Value> {
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let name = "/a\u{202e}\u{1b}\n\"b";
    let failed = dev.run(&["stat", name, "--log-format", "json"]);
    let [event] = events(&failed.fails_with("does not exist").stderr).try_into().unwrap();
    assert_eq!(event["level"], "ERROR");
    assert_eq!(event["message"], format!("{name} does not exist"));
    assert!(failed.stderr.is_ascii());

    fs::write(dev.path("bad.toml"), "lisen = 1").unwrap();
    let failed = dev.run(&["datanode", "--config", "bad.toml", "--log-format", "json"]);
    assert_eq!(events(&failed.fails_with("unknown field `lisen`").stderr).len(), 1);

    dev.kill("datanode-1");
    let mut node = dev.command(&["datanode", "--config", "cluster/datanode-1/config.toml"]);
    node.env("PHDFS_LOG", "phdfs=trace");
    node.env("PHDFS_LOG_FORMAT", "json").stderr(File::create(dev.path("log")).unwrap());
    let (mut node, log) = (Background::spawn(&mut node), || fs::read_to_string(dev.path("log")));
    wait_until("it has started", || log().unwrap().contains("is listening"));
    dev.run(&["put", "bad.toml", "/ds"]).ok();
    wait_until("the request has ended", || log().unwrap().contains("served"));
    kill_process(Pid::from_child(&node.0), Signal::HUP).unwrap();
    assert!(node.end(Signal::TERM).success());
    let events = events(&log().unwrap());
    let is_write = |span: &Value| span["kind"] == "Write" && span["caller"] == "admin";
    assert!(events.iter().any(|event| is_write(&event["span"]) && !event["micros"].is_null()));
    assert!(events.iter().all(|event| event["timestamp"].is_string()));
    assert!(events.iter().any(|event| event["message"] == "draining" && event["requests"] == 0));
}

#[test]
fn bash_completes_commands_options_and_values() {
    let script = run(&mut phdfs(&["completions", "bash"])).ok().text();
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("phdfs"), script).unwrap();
    let complete = |line: &str| {
        let ask = r#". ./phdfs; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            _phdfs phdfs "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
        let mut bash = Command::new("bash");
        run(bash.args(["-c", ask, "bash"]).args(line.split(' ')).current_dir(&dir)).ok().text()
    };
    assert_eq!(complete("phdfs snap"), "snapshot\n");
    assert_eq!(complete("phdfs snapshot cr"), "create\n");
    assert_eq!(complete("phdfs put --pile"), "--pile-by\n");
    assert_eq!(complete("phdfs put --pile-by m"), "mixed\n");
    assert!(run(&mut phdfs(&["completions", "zsh"])).ok().text().starts_with("#compdef phdfs"));
    run(&mut phdfs(&["completions", "csh"])).fails_with("possible values: bash,");
    let help = run(&mut phdfs(&["snapshot", "create", "--help"])).ok().text();
    assert!(help.ends_with("Examples:\n  phdfs snapshot create /imagenet v1\n"), "{help}");
}
