//! Appends, and creates that race with other changes.

use std::time::Duration;

use futures::future::join_all;
use phdfs_client::Client;
use phdfs_gateway::Gateway;
use phdfs_tests::contents;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Served, outcome};

async fn append(served: &Served, bytes: Vec<u8>) -> String {
    outcome(served.request("POST /ds/file?op=APPEND").body(bytes)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_that_has_cached_a_path_sees_what_was_appended() {
    let served = Served::start().await;
    served.store(["file", "other"].map(|name| (name.to_owned(), b"old".to_vec()))).await;
    let reader = served.cluster.client().await;
    phdfs_tests::wait_until("a read needs no lookup", async || {
        let before = reader.stats().namenode_calls;
        reader.read("/ds/other").await.unwrap();
        reader.read("/ds/file").await.unwrap() == "old" && reader.stats().namenode_calls == before
    })
    .await;
    assert_eq!(append(&served, b" and new".into()).await, "200");
    assert_eq!(reader.read("/ds/file").await.unwrap(), "old and new");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_create_and_appends_store_the_parts_in_order_within_the_quota() {
    let served = Served::start().await;
    assert_eq!(served.create("/ds/file", "&permission=600", "").await, "201");
    let parts = [contents(1, 4 << 20), contents(2, (4 << 20) + 1), Vec::new(), contents(3, 7)];
    for part in &parts {
        assert_eq!(append(&served, part.clone()).await, "200");
    }
    served.client.set_quota_bytes("/ds", Some(9 << 20)).await.unwrap();
    assert_eq!(append(&served, vec![0; 1 << 20]).await, "403 QuotaExceededException");
    assert!(served.client.read("/ds/file").await.unwrap() == parts.concat());
    assert_eq!(served.client.stat("/ds/file").await.unwrap().mode, 0o600);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_caller_who_sends_all_before_it_listens_hears_of_a_redirect_or_refusal() {
    let served = Served::start().await;
    served.store([("file".into(), b"old".to_vec())]).await;
    // More than the sockets' buffers hold.
    let body = vec![0; 16 << 20];
    for (line, status) in [
        ("POST /webhdfs/v1/ds/file?op=APPEND", "307"),
        ("PUT /webhdfs/v1/ds/new?op=CREATE", "307"),
        ("POST /webhdfs/v1/ds/none?op=APPEND&data=true", "404"),
        ("PUT /webhdfs/v1/ds/new?op=CREATE&data=true&permission=9", "400"),
        ("PUT /webhdfs/v1/ds/new?op=UNKNOWN", "400"),
    ] {
        let mut socket = TcpStream::connect(served.address).await.unwrap();
        let (host, len) = (served.address, body.len());
        let head = format!("{line} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len}\r\n\r\n");
        socket.write_all(head.as_bytes()).await.unwrap();
        for part in body.chunks(1 << 20) {
            socket.write_all(part).await.expect(line);
            // One comes over a slow link.
            if line.ends_with("UNKNOWN") {
                tokio::time::sleep(Duration::from_millis(400)).await;
            }
        }
        let mut answer = String::new();
        socket.read_to_string(&mut answer).await.expect(line);
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{line}: {answer}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn of_appends_that_race_each_is_either_kept_or_refused() {
    let served = Served::start().await;
    assert_eq!(served.create("/ds/file", "", "").await, "201");
    let answers = join_all((0..8).map(|n| append(&served, vec![n]))).await;
    let accepted: Vec<u8> = (0..8).filter(|&n| answers[usize::from(n)] == "200").collect();
    let mut stored = served.client.read("/ds/file").await.unwrap().to_vec();
    stored.sort_unstable();
    assert!(!stored.is_empty() && stored == accepted, "{stored:?} after {answers:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_small_create_applies_once_though_its_batch_has_a_refusal_and_its_path_changes() {
    let served = Served::start().await;
    served.store([("taken".into(), b"old".to_vec())]).await;
    let before = served.client.dataset_info("/ds").await.unwrap().version;
    // Each round's creates replace one another, so that only the last is there to be seen.
    let create = |n| {
        served.create(
            if n % 2 == 0 { "/ds/same" } else { "/ds/taken/below" },
            "&overwrite=true",
            "new",
        )
    };
    let answers = join_all((0..100).map(create)).await;
    assert!(answers.chunks(2).all(|pair| pair == ["201", "403 ParentNotDirectoryException"]));
    // Stored a second time, each would have had a commit of its own.
    let commits = served.client.dataset_info("/ds").await.unwrap().version - before;
    assert!(commits < 40, "{commits} commits");
}

#[tokio::test(flavor = "multi_thread")]
async fn fsspec_is_told_of_a_failed_read_in_the_one_answer_whose_status_it_checks() {
    let mut served = Served::start().await;
    served.store([("file".into(), b"bytes".to_vec())]).await;
    let impatient = served.cluster.config().timeout(Duration::from_secs(1));
    let client = Client::connect(impatient).await.unwrap();
    let gateway = Gateway::bind(client, "127.0.0.1:0".parse().unwrap()).unwrap();
    served.address = gateway.address();
    tokio::spawn(gateway.serve(std::future::pending()));
    let http = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    served.http = http.user_agent("python-requests/2.32").build().unwrap();
    served.cluster.stop_datanode(0).await;
    let read = served.request("GET /ds/file?op=OPEN&offset=0&length=5");
    assert_eq!(outcome(read).await, "403 RetriableException");
}
