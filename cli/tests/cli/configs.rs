//! Configs that are absurd, or that name a cluster which is not there.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
    time::Duration,
};

use phdfs_client::{Config, OpenOptions, blocking::Client};
use rustix::process::Signal;

use crate::harness::*;

/// Writes `cluster/other.toml`: the client's config, with `key` set.
fn config_with(dev: &Dev, key: &str, value: &str) -> &'static str {
    let text = fs::read_to_string(dev.path("cluster/client.toml")).unwrap();
    let mut config: toml::Table = text.parse().unwrap();
    match key.strip_prefix("tls.") {
        Some(key) => config["tls"][key] = value.into(),
        None => drop(config.insert(key.into(), value.into())),
    }
    fs::write(dev.path("cluster/other.toml"), config.to_string()).unwrap();
    "--config=cluster/other.toml"
}

#[test]
fn endless_files_and_durations_are_refused_and_the_largest_settings_work() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("a", "one")]);
    for command in ["ls", "namenode", "datanode"] {
        dev.run(&[command, "--config=/dev/zero"]).fails_with("limit of 1 MiB");
    }
    for (key, value, why) in [
        ("tls.key", "/dev/zero", "limit of 1 MiB"),
        ("tls.authority", "/dev/zero", "limit of 1 MiB"),
        ("timeout", "500000000000years", "at most 100 years"),
        ("max_staleness", "101years", "at most 100 years"),
    ] {
        dev.run(&["ls", config_with(&dev, key, value)]).fails_with(why);
    }
    for (key, value) in [
        ("timeout", "100years"),
        ("max_staleness", "100years"),
        ("memory_budget", "18446744073709551615"),
        ("memory_budget", "0"),
        ("guess_cache_size", "18446744073709551615"),
    ] {
        let config = config_with(&dev, key, value);
        dev.run(&["put", "src", &format!("/{key}{value}"), config]).ok();
        let read = dev.run(&["epoch", &format!("/{key}{value}"), "--json", config]).ok().json();
        assert_eq!(read["files"], 1, "{key} = {value}");
    }

    let config = Config::load(dev.path("cluster/client.toml")).unwrap();
    let config = config.timeout(Duration::MAX).max_staleness(Duration::MAX);
    let client = Client::connect(config.guess_cache_size(u64::MAX)).unwrap();
    client.write("/ds/a", "one").unwrap();
    assert_eq!(client.read("/ds/a").unwrap(), "one");
    let huge_key = OpenOptions::default().keys(["é".repeat(1 << 20)]);
    let message = client.open_with("/ds", huge_key).unwrap_err().to_string();
    assert!(message.len() < 1000 && message.contains("has no sample"), "{}", message.len());
}

#[test]
fn a_command_says_what_it_waits_for_before_it_gives_up() {
    let mut dev = Dev::start(1);
    dev.process.end(Signal::TERM);
    let mut command = dev.command(&["ls", config_with(&dev, "timeout", "1h")]);
    let mut waiting = Background::spawn(command.stderr(Stdio::piped()));
    let said = BufReader::new(waiting.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(said.contains("no namenode answers at 127.0.0.1:"), "{said}");
    assert!(waiting.0.try_wait().unwrap().is_none());
}
