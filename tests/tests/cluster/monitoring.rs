//! Health, readiness and metrics.

mod browser;
mod draining;
mod page;

use std::{collections::BTreeSet, net::SocketAddr};

use phdfs_datanode::Datanode;
use phdfs_tests::{Cluster, contents, quick_timing, wait_until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

/// The status and body of an answer to a caller who knows the server as `host`.
async fn get_as(host: &str, address: SocketAddr, path: &str) -> (u16, String) {
    let mut socket = TcpStream::connect(address).await.unwrap();
    let request = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).await.unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
}

pub async fn get(address: SocketAddr, path: &str) -> (u16, String) {
    get_as("localhost", address, path).await
}

/// The value of a series. One that has not been seen yet is 0.
async fn metric(address: SocketAddr, series: &str) -> f64 {
    let (_, text) = get(address, "/metrics").await;
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    assert!(value.is_some() || series.contains('{'), "no {series} in\n{text}");
    value.map_or(0.0, |value| value.parse().unwrap())
}

async fn wait_until_ready(address: SocketAddr) {
    wait_until("the node is ready", async || get(address, "/ready").await.0 == 200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn metrics_count_what_was_done_and_lost_and_are_those_of_the_manual() {
    const BYTES: f64 = 3e6;
    let mut cluster = Cluster::start(2).await;
    let (namenode, client) = (cluster.namenodes[0].config.listen, cluster.client().await);
    let datanodes = [0, 1].map(|number| cluster.datanodes[number].config.listen);
    client.write("/private/file", contents(1, BYTES as usize)).await.unwrap();
    client.read("/private/file").await.unwrap();
    let mut sent = 0.0;
    for datanode in datanodes {
        sent += metric(datanode, "phdfs_sent_bytes_total").await;
        let received = metric(datanode, "phdfs_received_bytes_total").await;
        assert!((BYTES..1.01 * BYTES).contains(&received), "{received}");
        assert_eq!(metric(datanode, "phdfs_replicas").await, 1.0);
        let writes = async || metric(datanode, "phdfs_request_seconds_count{kind=\"Write\"}").await;
        wait_until("the write is counted", async || writes().await == 1.0).await;
    }
    assert!((BYTES..1.01 * BYTES).contains(&sent), "{sent}");

    let mut served = BTreeSet::new();
    for node in [namenode, datanodes[0]] {
        let (_, text) = get(node, "/metrics").await;
        assert!(!text.contains("private"));
        let types = text.lines().filter_map(|line| line.strip_prefix("# TYPE "));
        served.extend(types.map(|line| line.split(' ').next().unwrap().to_owned()));
    }
    let named = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
        words.filter(|w| w.starts_with("phdfs_") && !w.contains(':')).map(String::from).collect()
    };
    assert_eq!(named(include_str!("../../../docs/recipes/monitoring.md")), served);
    assert!(named(include_str!("../../../deploy/alerts.yml")).is_subset(&served));

    let state = async || {
        let series = ["datanodes{state=\"dead\"}", "under_replicated_blocks", "missing_blocks"];
        let values = series.map(async |series| metric(namenode, &format!("phdfs_{series}")).await);
        futures::future::join_all(values).await
    };
    wait_until("nothing is lacking", async || state().await == [0.0; 3]).await;
    for (number, expected) in [[1.0, 1.0, 0.0], [2.0, 0.0, 1.0]].into_iter().enumerate() {
        cluster.stop_datanode(number).await;
        wait_until("the loss is counted", async || state().await == expected).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_are_alive_but_not_ready_without_a_majority_of_namenodes() {
    let mut cluster = Cluster::start_with(3, 1, quick_timing()).await;
    let datanode = cluster.datanodes[0].config.listen;
    for is_leader_left in [true, false] {
        let leader = cluster.client().await.status().await.unwrap().leader;
        let listens: Vec<_> = cluster.namenodes.iter().map(|node| node.config.listen).collect();
        for &address in listens.iter().chain([&datanode]) {
            wait_until_ready(address).await;
        }
        let left = listens.iter().position(|at| (at.to_string() == leader) == is_leader_left);
        for number in (0..3).filter(|&number| Some(number) != left) {
            cluster.stop_namenode(number).await;
        }
        let left = listens[left.unwrap()];
        wait_until("it is not ready", async || get(left, "/ready").await.0 == 503).await;
        assert_eq!(get(left, "/health").await, (200, "alive\n".into()));
        assert_eq!(metric(left, "phdfs_ready").await, 0.0);
        assert!(get(left, "/").await.1.contains("This namenode is not ready"));
        if is_leader_left {
            cluster.start_all().await;
        }
    }
    wait_until("the datanode is not ready", async || get(datanode, "/ready").await.0 == 503).await;
    cluster.stop_datanode(0).await;
    cluster.start_datanode(0).await;
    assert!(get(datanode, "/ready").await.1.contains("has had its list of blocks yet"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_taken_http_port_stops_a_node_only_if_it_was_chosen() {
    let mut cluster = Cluster::start(1).await;
    cluster.stop_all().await;
    let config = cluster.namenodes[0].config.clone();
    let taken = TcpListener::bind(config.listen).await.unwrap();
    phdfs_namenode::Namenode::start(config).await.unwrap().stop().await;

    let mut config = cluster.datanodes[0].config.clone();
    config.http_listen = taken.local_addr().ok();
    let error = Datanode::start(config).await.err().unwrap().to_string();
    assert!(error.starts_with(&format!("cannot listen on {}", taken.local_addr().unwrap())));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_directory_in_the_place_of_a_disk_is_not_taken_for_it() {
    let cluster = Cluster::start(1).await;
    let (namenode, config) = (cluster.namenodes[0].config.listen, &cluster.datanodes[0].config);
    wait_until_ready(config.listen).await;
    let expiry = metric(config.listen, "phdfs_certificate_expiry_time_seconds").await;
    let days = (expiry - metric(config.listen, "phdfs_start_time_seconds").await) / 86_400.0;
    assert_eq!(days.round(), 3650.0);
    for disk in &config.disks {
        let series = format!("phdfs_disk_up{{disk={disk:?}}}");
        assert_eq!(metric(config.listen, &series).await, 1.0);
        std::fs::rename(disk, disk.with_extension("unmounted")).unwrap();
        std::fs::create_dir(disk).unwrap();
        assert_eq!(metric(config.listen, &series).await, 0.0);
    }
    let why = async || get(config.listen, "/ready").await.1;
    wait_until("it is not ready", async || why().await.contains("none of its disks")).await;
    wait_until("the page says so", async || get(namenode, "/").await.1.contains(">no disk<")).await;
}
