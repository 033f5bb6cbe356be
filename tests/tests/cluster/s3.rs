//! What S3 stores, when namenodes are lost and callers stall. `python/tests/s3` has the protocol.

use std::{fs, process::Stdio, time::Duration};

use phdfs_client::{AccessKey, Progress, extract_blocks};
use phdfs_gateway::Gateway;
use phdfs_namenode::Timing;
use phdfs_tests::{Cluster, contents, quick_timing, wait_until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Command,
    time::timeout,
};

use crate::recovery::lose_namenodes;

const STALL_TIMEOUT: Duration = Duration::from_secs(2);

struct Served {
    url: String,
    key: AccessKey,
}

impl Served {
    async fn start(cluster: &Cluster) -> Self {
        let client = cluster.client().await;
        let gateway = Gateway::bind(client.clone(), "127.0.0.1:0".parse().unwrap()).unwrap();
        let gateway = gateway.s3("localhost").unwrap().stall_timeout(STALL_TIMEOUT).unwrap();
        let url = gateway.url();
        tokio::spawn(gateway.serve(std::future::pending()));
        Self { url, key: client.add_access_key("admin").await.unwrap() }
    }

    /// `line` is like `PUT /ds/key`. It gives the head of the answer, and its body.
    async fn request(&self, line: &str, options: &[&str], body: &[u8]) -> String {
        let ((method, target), AccessKey { id, secret, .. }) =
            (line.split_once(' ').unwrap(), &self.key);
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--include",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
        ]);
        curl.args([
            "--user",
            &format!("{id}:{secret}"),
            "--data-binary",
            "@-",
            "--request",
            method,
        ]);
        curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]).args(options);
        curl.arg(format!("{}{target}", self.url)).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut curl = curl.spawn().unwrap();
        curl.stdin.take().unwrap().write_all(body).await.unwrap();
        String::from_utf8_lossy(&curl.wait_with_output().await.unwrap().stdout).into()
    }

    /// Gives the path and query that name the upload.
    async fn start_upload(&self, path: &str) -> String {
        let started =
            self.request(&format!("POST {path}?uploads="), &["-H", "x-amz-meta-n: 2"], b"").await;
        format!("{path}?uploadId={}", between(&started, "<UploadId>", "<"))
    }

    /// Gives the part as a completion lists it.
    async fn add_part(&self, upload: &str, number: u16, part: &[u8]) -> String {
        let target = upload.replace('?', &format!("?partNumber={number}&"));
        let stored = self.request(&format!("PUT {target}"), &[], part).await;
        let etag = between(&stored, "etag: ", "\r");
        format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>")
    }

    async fn complete(&self, upload: &str, parts: &str) -> String {
        let list = format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>");
        self.request(&format!("POST {upload}"), &[], list.as_bytes()).await
    }

    /// An object's ETag and its user metadata.
    async fn describe(&self, path: &str) -> [String; 2] {
        let found = self.request(&format!("GET {path}"), &["-H", "range: bytes=0-0"], b"").await;
        ["etag: ", "x-amz-meta-n: "].map(|name| between(&found, name, "\r").to_owned())
    }
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let rest = text.split_once(start).unwrap_or_else(|| panic!("no {start} in {text}")).1;
    rest.split_once(end).unwrap().0
}

#[tokio::test(flavor = "multi_thread")]
async fn the_blocks_alone_give_back_objects_with_their_metadata_and_join_their_parts() {
    let mut cluster = Cluster::start(1).await;
    let served = Served::start(&cluster).await;
    served.request("PUT /bucket", &[], b"").await;
    served.request("PUT /bucket/small", &["-H", "x-amz-meta-n: 1"], b"small").await;
    // The first part spans two blocks.
    let parts = [contents(1, 17 << 20), contents(2, 100)];
    let upload = served.start_upload("/bucket/joined").await;
    let listed = served.add_part(&upload, 1, &parts[0]).await
        + &served.add_part(&upload, 2, &parts[1]).await;
    served.complete(&upload, &listed).await;
    let before = [served.describe("/bucket/small").await, served.describe("/bucket/joined").await];

    let extracted = cluster.dir().join("extracted");
    let report =
        extract_blocks(&cluster.block_files(0), &extracted).unwrap().into_result().unwrap();
    assert_eq!(report.files, 2);
    assert!(fs::read(extracted.join("joined")).unwrap() == parts.concat());

    lose_namenodes(&mut cluster).await;
    cluster.start_all().await;
    let client = cluster.client().await;
    let recovered = client.recover(Progress::default()).await.unwrap();
    assert!(recovered.failures.is_empty(), "{recovered:?}");
    let entries = client.walk("/bucket").await.unwrap().collect().await.unwrap();
    assert!(entries.iter().map(|entry| &entry.path).eq(["/bucket/joined", "/bucket/small"]));
    assert!(client.read("/bucket/joined").await.unwrap() == parts.concat());
    let served = Served::start(&cluster).await;
    assert_eq!(
        [served.describe("/bucket/small").await, served.describe("/bucket/joined").await],
        before
    );
    client.remove_all("/bucket").await.unwrap();
    wait_until("every block is gone", async || cluster.replicas() == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_that_is_completed_after_a_backup_is_recovered_whole() {
    let mut cluster = Cluster::start(1).await;
    let (served, backup) = (Served::start(&cluster).await, cluster.dir().join("backup"));
    served.request("PUT /bucket", &[], b"").await;
    let parts = [contents(1, 5 << 20), contents(2, 100)];
    let upload = served.start_upload("/bucket/joined").await;
    let first = served.add_part(&upload, 1, &parts[0]).await;
    cluster.client().await.backup(&backup, Duration::from_secs(3600)).await.unwrap();
    served.complete(&upload, &(first + &served.add_part(&upload, 2, &parts[1]).await)).await;
    lose_namenodes(&mut cluster).await;
    phdfs_namenode::restore(&cluster.namenodes[0].config, &backup).unwrap();
    cluster.start_all().await;

    let client = cluster.client().await;
    let recovered = client.recover(Progress::default()).await.unwrap();
    assert!(recovered.failures.is_empty(), "{recovered:?}");
    assert!(client.read("/lost+found/bucket/joined").await.unwrap() == parts.concat());
    assert_eq!(client.usage("/lost+found").await.unwrap().files, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_abandoned_upload_is_collected() {
    let timing = Timing { pin_retention: Duration::from_secs(5), ..quick_timing() };
    let cluster = Cluster::start_with(1, 1, timing).await;
    let served = Served::start(&cluster).await;
    served.request("PUT /bucket", &[], b"").await;
    let upload = served.start_upload("/bucket/a").await;
    let part = served.add_part(&upload, 1, b"part").await;
    assert_eq!(cluster.replicas(), 1);
    wait_until("its part is gone", async || cluster.replicas() == 0).await;
    assert!(served.complete(&upload, &part).await.contains("NoSuchUpload"));
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_that_stall_or_trickle_are_cut_off() {
    let cluster = Cluster::start(1).await;
    let served = Served::start(&cluster).await;
    served.request("PUT /bucket", &[], b"").await;
    let stalled = served.request("PUT /bucket/a", &["-H", "content-length: 100"], b"too few");
    let (bytes, slowly) = (contents(1, 60_000), ["--limit-rate", "1k"]);
    let trickled = served.request("PUT /bucket/b", &slowly, &bytes);
    let half_a_head = async {
        let mut socket =
            TcpStream::connect(served.url.trim_start_matches("http://")).await.unwrap();
        socket.write_all(b"GET / HTTP/1.1\r\nhost: x\r\n\r\nGET / HT").await.unwrap();
        socket.read_to_end(&mut Vec::new()).await.unwrap()
    };
    let all = async { tokio::join!(stalled, trickled, half_a_head) };
    let (stalled, trickled, _) = timeout(20 * STALL_TIMEOUT, all).await.unwrap();
    assert!(stalled.contains("RequestTimeout"), "{stalled}");
    assert!(!trickled.contains("200 OK"), "{trickled}");
    assert_eq!(cluster.client().await.usage("/bucket").await.unwrap().files, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn restoring_a_backup_revives_no_access_key() {
    let mut cluster = Cluster::start(1).await;
    let (served, client) = (Served::start(&cluster).await, cluster.client().await);
    let backup = cluster.dir().join("backup");
    client.backup(&backup, Duration::from_secs(3600)).await.unwrap();
    assert!(served.request("GET /", &[], b"").await.contains("200 OK"));
    client.revoke_access_key("admin", &served.key.id).await.unwrap();
    lose_namenodes(&mut cluster).await;
    phdfs_namenode::restore(&cluster.namenodes[0].config, &backup).unwrap();
    cluster.start_all().await;
    assert!(served.request("GET /", &[], b"").await.contains("InvalidAccessKeyId"));
}
