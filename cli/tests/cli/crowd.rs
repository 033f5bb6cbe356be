//! More readers than a datanode has descriptors for.

use std::{process::Command, time::Duration};

use phdfs_client::{Client, Config, WriteOptions};
use rustix::process::{Signal, kill_process};
use tokio::task::JoinSet;

use crate::harness::{Background, Dev, contents, is_running, wait_until};

const READERS: u64 = 300;

#[test]
fn readers_take_turns_at_a_datanode_that_has_no_room_for_all() {
    let dev = Dev::start(1);
    let pid = dev.pid("datanode-1");
    dev.kill("datanode-1");
    wait_until("the datanode has gone", || !is_running(pid));
    let mut limited = Command::new("prlimit");
    limited.args(["--nofile=150", env!("CARGO_BIN_EXE_phdfs"), "datanode", "--config"]);
    let _datanode = Background::spawn(limited.arg(dev.path("cluster/datanode-1/config.toml")));

    let config = Config::load(dev.path("cluster/client.toml")).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = Client::connect(config.clone()).await.unwrap();
        let mut writer = client.writer("/ds", WriteOptions::default()).await.unwrap();
        for file in 0..READERS {
            writer.add(&file.to_string(), contents(file, 20_000)).await.unwrap();
        }
        writer.finish().await.unwrap().into_result().unwrap();
        let (opened, mut readers) = (client.open("/ds").await.unwrap(), JoinSet::new());
        for file in 0..READERS {
            let dataset = opened.through(&Client::connect(config.clone()).await.unwrap());
            readers.spawn(async move {
                for _ in 0..5 {
                    assert_eq!(
                        dataset.read(&file.to_string()).await.unwrap(),
                        contents(file, 20_000)
                    );
                }
                dataset
            });
        }
        for reader in readers.join_all().await {
            // A request that failed would be counted again, and have its pile located again.
            assert_eq!((reader.stats().datanode_requests, reader.stats().namenode_calls), (5, 0));
        }
    });
}

#[test]
fn a_frozen_datanode_is_not_taken_for_a_crowded_one() {
    let dev = Dev::start(1);
    let config = Config::load(dev.path("cluster/client.toml")).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        Client::connect(config.clone()).await.unwrap().write("/ds/file", "x").await.unwrap();
        let client = Client::connect(config.timeout(Duration::from_secs(2))).await.unwrap();
        kill_process(dev.pid("datanode-1"), Signal::STOP).unwrap();
        let read = tokio::time::timeout(Duration::from_secs(120), client.read("/ds/file")).await;
        kill_process(dev.pid("datanode-1"), Signal::CONT).unwrap();
        let error = read.expect("it waits as if in line").unwrap_err();
        assert!(error.to_string().contains("no answer"), "{error}");
    });
}
