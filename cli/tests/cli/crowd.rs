//! More readers than a datanode has descriptors for.

use std::process::Command;

use phdfs_client::{Client, Config, WriteOptions};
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
