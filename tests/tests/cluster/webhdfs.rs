//! The gateway over plain HTTP: what Hadoop's own clients, in `hadoop/`, do not reach.

mod callers;
mod writing;

use std::{net::SocketAddr, time::Duration};

use futures::future::{join_all, select_all};
use phdfs_client::{Client, WriteOptions};
use phdfs_gateway::Gateway;
use phdfs_tests::{Cluster, contents, wait_until};
use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

struct Served {
    cluster: Cluster,
    client: Client,
    address: SocketAddr,
    http: reqwest::Client,
}

impl Served {
    async fn start() -> Self {
        #[expect(deprecated, reason = "it is the only provider that is built")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let cluster = Cluster::start(1).await;
        let client = cluster.client().await;
        let gateway = Gateway::bind(client.clone(), "127.0.0.1:0".parse().unwrap()).unwrap();
        let address = gateway.address();
        tokio::spawn(gateway.serve(std::future::pending()));
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        Self { cluster, client, address, http }
    }

    /// `line` is like `GET /ds/file?op=OPEN`.
    fn request(&self, line: &str) -> RequestBuilder {
        let (method, path) = line.split_once(' ').unwrap();
        let url = format!("http://{}/webhdfs/v1{path}", self.address);
        self.http.request(method.parse::<Method>().unwrap(), url)
    }

    async fn json(&self, line: &str) -> Value {
        json_of(self.request(line).send().await.unwrap()).await
    }

    /// The second step only, so that nothing is refused before the commit.
    async fn create(&self, path: &str, more: &str, body: impl Into<reqwest::Body>) -> String {
        outcome(self.request(&format!("PUT {path}?op=CREATE&data=true{more}")).body(body)).await
    }

    async fn store(&self, files: impl IntoIterator<Item = (String, Vec<u8>)>) {
        let mut writer = self.client.writer("/ds", WriteOptions::default()).await.unwrap();
        for (path, contents) in files {
            writer.add(&path, contents).await.unwrap();
        }
        writer.finish().await.unwrap().into_result().unwrap();
    }
}

async fn json_of(response: Response) -> Value {
    serde_json::from_slice(&response.bytes().await.unwrap()).unwrap()
}

/// The status, then the exception or the body.
async fn outcome(request: RequestBuilder) -> String {
    let response = request.send().await.unwrap();
    let status = response.status();
    let said = match status.is_success() {
        true => response.text().await.unwrap(),
        false => json_of(response).await["RemoteException"]["exception"].as_str().unwrap().into(),
    };
    format!("{} {said}", status.as_u16()).trim_end().to_owned()
}

#[tokio::test(flavor = "multi_thread")]
async fn each_request_gets_the_answer_that_hdfs_gives() {
    let served = Served::start().await;
    served.store(["dir/file", "other"].map(|path| (path.into(), b"0123456789".to_vec()))).await;
    served.client.create_snapshot("/ds", "v1").await.unwrap();
    let (yes, no) = (r#"200 {"boolean":true}"#, r#"200 {"boolean":false}"#);
    let (illegal, unsupported) =
        ("400 IllegalArgumentException", "400 UnsupportedOperationException");
    let (missing, exists) = ("404 FileNotFoundException", "403 FileAlreadyExistsException");
    for (line, expected) in [
        ("GET /ds//dir/file/?OP=open&Offset=2&length=3&user.name=x", "200 234"),
        ("GET /ds@v1/dir/file?op=OPEN&offset=8&length=18446744073709551615", "200 89"),
        ("GET /ds/other?op=OPEN&offset=10&length=null", "200"),
        ("GET /ds/other?op=OPEN&offset=11", "200"),
        ("GET /ds/other?op=OPEN&offset=-1", illegal),
        ("GET /ds/dir?op=OPEN", missing),
        ("GET /?op=OPEN", missing),
        ("GET /?op=GETFILEBLOCKLOCATIONS", missing),
        ("GET /ds/other/below?op=GETFILESTATUS", missing),
        ("GET /none?op=LISTSTATUS", missing),
        ("GET /ds/%ff?op=GETFILESTATUS", illegal),
        ("GET /ds/..%2Fds?op=GETFILESTATUS", "403 IOException"),
        ("GET /ds", illegal),
        ("GET /ds/other?op=DELETE", unsupported),
        ("POST /ds/none?op=APPEND", missing),
        ("POST /ds/other?op=TRUNCATE", unsupported),
        ("PUT /ds/other?op=SETPERMISSION", unsupported),
        ("PUT /ds/other?op=CREATE", exists),
        ("PUT /ds/other?op=CREATE&createflag=create,append", unsupported),
        ("PUT /ds/other?op=CREATE&overwrite=perhaps", illegal),
        ("PUT /ds/other?op=CREATE&overwrite=true&permission=9", illegal),
        ("PUT /ds/dir?op=CREATE&overwrite=true", exists),
        ("PUT /ds?op=CREATE", exists),
        ("PUT /top?op=CREATE", "403 IOException"),
        ("PUT /ds/other/a/b?op=CREATE", "403 ParentNotDirectoryException"),
        ("PUT /ds/new/file?op=CREATE&createparent=false", missing),
        ("PUT /ds@v1/new?op=CREATE", "403 AccessControlException"),
        ("PUT /ds/other?op=MKDIRS", exists),
        ("PUT /ds/other/a?op=MKDIRS", "403 ParentNotDirectoryException"),
        ("PUT /?op=MKDIRS", yes),
        ("PUT /second/dir?op=MKDIRS", yes),
        ("PUT /ds/other?op=RENAME&destination=relative", illegal),
        ("PUT /ds/other?op=RENAME&destination=/ds/%ff", illegal),
        ("PUT /ds/other?op=RENAME&destination=/ds/other", yes),
        ("PUT /ds/other?op=RENAME&destination=/ds/dir/file", no),
        ("PUT /ds/other?op=RENAME&destination=/ds/none/file", no),
        ("PUT /ds/none?op=RENAME&destination=/ds/new", no),
        ("PUT /ds/dir?op=RENAME&destination=/ds/dir/inside", no),
        ("PUT /ds/other?op=RENAME&destination=/second", "403 IOException"),
        ("PUT /ds/other?op=RENAME&destination=/ds/dir&renameoptions=NONE", exists),
        ("PUT /ds/other?op=RENAME&destination=/ds/dir/file&renameoptions=OVERWRITE", unsupported),
        ("PUT /ds/other?op=RENAME&destination=/ds/a+b%2B&renameoptions=OVERWRITE", "200"),
        ("PUT /ds/a%20b+?op=RENAME&destination=/ds/dir/", yes),
        ("GET /ds/dir/a%20b+?op=OPEN", "200 0123456789"),
        ("DELETE /ds/dir?op=DELETE", "403 PathIsNotEmptyDirectoryException"),
        ("DELETE /?op=DELETE&recursive=true", no),
        ("DELETE /ds/none?op=DELETE", no),
        ("DELETE /second/dir?op=DELETE", yes),
        ("DELETE /second?op=DELETE", yes),
        ("GET /ds/dir/file?op=OPEN", "200 0123456789"),
    ] {
        assert_eq!(outcome(served.request(line)).await, expected, "{line}");
    }

    let replication = served.client.dataset_info("/ds").await.unwrap().replication;
    let summary = json!({
        "directoryCount": 2, "fileCount": 2, "length": 20, "spaceConsumed": 20 * replication,
        "quota": -1, "spaceQuota": -1,
    });
    assert_eq!(served.json("GET /ds?op=GETCONTENTSUMMARY").await["ContentSummary"], summary);
    for (path, counts) in [("/", [3, 2, 20]), ("/ds/dir/file", [0, 1, 10])] {
        let said = served.json(&format!("GET {path}?op=GETCONTENTSUMMARY")).await;
        let keys = ["directoryCount", "fileCount", "length"];
        assert_eq!(keys.map(|key| &said["ContentSummary"][key]), counts, "{path}");
    }
    let first_step = served.json("GET /ds/dir/a%20b+?op=OPEN&noredirect=true&length=2").await;
    assert_eq!(outcome(served.http.get(first_step["Location"].as_str().unwrap())).await, "200 01");
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_of_a_listing_add_up_to_the_whole_wherever_they_end() {
    let served = Served::start().await;
    // `7.x` sorts between the name `7` and the directory `7/`.
    let paths = (0..1200).flat_map(|n| [format!("{n}/file"), format!("{n}.x")]);
    served.store(paths.map(|path| (path, Vec::new()))).await;
    let names = |statuses: &Value| -> Vec<String> {
        let statuses = statuses["FileStatuses"]["FileStatus"].as_array().unwrap().iter();
        statuses.map(|status| status["pathSuffix"].as_str().unwrap().into()).collect()
    };
    let whole = names(&served.json("GET /ds?op=LISTSTATUS").await);
    assert_eq!(whole.len(), 2400);
    for start in [0, 1, 1400, 2399, 2400] {
        let after = whole[..start].last().map_or("", String::as_str);
        let batch = served.json(&format!("GET /ds?op=LISTSTATUS_BATCH&startAfter={after}")).await;
        let listing = &batch["DirectoryListing"];
        assert_eq!(names(&listing["partialListing"]), whole[start..2400.min(start + 1000)]);
        assert_eq!(listing["remainingEntries"] != 0, start < 1400);
    }
    assert_eq!(names(&served.json("GET /ds/7.x?op=LISTSTATUS").await), [""]);
    assert_eq!(names(&served.json("GET ?op=LISTSTATUS").await), ["ds"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_root_is_listed_and_summed_while_a_dataset_is_removed() {
    let served = Served::start().await;
    // More than the gateway remembers, so that it takes a while to come to the last.
    for n in 0..70 {
        served.client.create_dir(&format!("/{n}")).await.unwrap();
    }
    for op in ["LISTSTATUS", "LISTSTATUS_BATCH", "GETCONTENTSUMMARY"].repeat(3) {
        served.client.create_dir("/last").await.unwrap();
        let removal = served.request("DELETE /last?op=DELETE");
        let root = served.request(&format!("GET /?op={op}"));
        let (said, removed) = tokio::join!(outcome(root), outcome(removal));
        assert!(said.starts_with("200 "), "{op}: {said}");
        assert_eq!(removed, r#"200 {"boolean":true}"#);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn small_creates_share_piles_and_each_hears_its_own_outcome() {
    let served = Served::start().await;
    served.store([("taken".into(), b"old".to_vec())]).await;
    let file = async |n| served.create(&format!("/ds/dir/{n}"), "", contents(n, 500)).await;
    let lock = |_| served.create("/ds/lock", "", "");
    let (files, locks, taken, below, long) = tokio::join!(
        join_all((0..200).map(&file)),
        join_all((0..8).map(lock)),
        served.create("/ds/taken", "", "new"),
        served.create("/ds/taken/below", "", "new"),
        async { served.create(&format!("/ds/{}", "n".repeat(256)), "", "new").await },
    );
    assert_eq!(files, ["201"; 200]);
    assert_eq!(locks.iter().filter(|&outcome| outcome == "201").count(), 1, "{locks:?}");
    assert_eq!(taken, "403 FileAlreadyExistsException");
    assert_eq!((&*below, &*long), ("403 ParentNotDirectoryException", "403 IOException"));

    assert_eq!(served.client.read("/ds/taken").await.unwrap(), "old");
    for n in 0..200 {
        assert_eq!(served.client.read(&format!("/ds/dir/{n}")).await.unwrap(), contents(n, 500));
    }
    let piles = served.client.dataset_info("/ds").await.unwrap().piles;
    assert!(piles <= 50, "{piles} piles");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_that_breaks_off_leaves_the_old_file() {
    let served = Served::start().await;
    served.store([("file".into(), b"old".to_vec())]).await;
    for sent in [10, 20 << 20] {
        let mut socket = TcpStream::connect(served.address).await.unwrap();
        let line = "PUT /webhdfs/v1/ds/file?op=CREATE&overwrite=true&data=true HTTP/1.1";
        let head = format!("{line}\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n");
        let chunk = [format!("{head}{sent:x}\r\n").as_bytes(), &vec![7; sent], b"\r\n"].concat();
        socket.write_all(&chunk).await.unwrap();
        socket.shutdown().await.unwrap();
        socket.read_to_end(&mut Vec::new()).await.unwrap();
        assert_eq!(outcome(served.request("GET /ds/file?op=OPEN")).await, "200 old");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_upload_past_the_limit_is_refused_until_others_end_and_a_small_one_is_not() {
    const LARGE: usize = (1 << 20) + 1;
    let served = Served::start().await;
    let mut stalled = Vec::new();
    for n in 0..65 {
        let mut socket = TcpStream::connect(served.address).await.unwrap();
        let line = format!("PUT /webhdfs/v1/ds/{n}?op=CREATE&data=true HTTP/1.1");
        let head = format!("{line}\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n", 2 * LARGE);
        socket.write_all(&[head.as_bytes(), &vec![7; LARGE]].concat()).await.unwrap();
        stalled.push(socket);
    }
    let answers = stalled.iter_mut().map(|socket| {
        Box::pin(async move {
            let mut answer = String::new();
            socket.read_to_string(&mut answer).await.map(|_| answer)
        })
    });
    let first = timeout(Duration::from_secs(60), select_all(answers)).await.unwrap().0.unwrap();
    assert!(first.contains("RetriableException") && first.contains("64 large uploads"), "{first}");
    assert_eq!(served.create("/ds/small", "", "small").await, "201");

    drop(stalled);
    let is_stored = async || served.create("/ds/large", "", vec![7; LARGE]).await == "201";
    wait_until("there is room again", is_stored).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_download_is_one_version_of_its_file_or_an_error() {
    let mut served = Served::start().await;
    let (old, new) = (contents(1, 40 << 20), contents(2, 40 << 20));
    assert_eq!(served.create("/ds/file", "", old.clone()).await, "201");
    served.client.create_snapshot("/ds", "keeps-the-old-piles").await.unwrap();
    let started = served.request("GET /ds/file?op=OPEN&offset=3").send().await.unwrap();
    assert_eq!(served.create("/ds/file", "&overwrite=true", new).await, "201");
    assert!(started.bytes().await.unwrap() == old[3..]);

    let impatient = served.cluster.config().timeout(Duration::from_secs(2));
    let client = Client::connect(impatient).await.unwrap();
    let gateway = Gateway::bind(client, "127.0.0.1:0".parse().unwrap()).unwrap();
    served.address = gateway.address();
    tokio::spawn(gateway.serve(std::future::pending()));
    let started = served.request("GET /ds/file?op=OPEN").send().await.unwrap();
    served.cluster.stop_datanode(0).await;
    assert!(started.bytes().await.is_err());
    assert_eq!(outcome(served.request("GET /ds/file?op=OPEN")).await, "403 RetriableException");
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_a_web_page_nor_another_machine_can_use_the_open_gateway() {
    let served = Served::start().await;
    for (name, value, is_allowed) in [
        ("origin", "https://example.com", false),
        ("origin", "null", false),
        ("referer", "http://localhost:8000/", false),
        ("sec-fetch-site", "same-site", false),
        ("host", "example.com:9870", false),
        ("host", "127.0.0.1.example.com", false),
        ("sec-fetch-site", "none", true),
        ("host", "LocalHost:1", true),
        ("host", "[::1]:9870", true),
    ] {
        let said = outcome(served.request("PUT /made?op=MKDIRS").header(name, value)).await;
        assert_eq!(said == "403 AccessControlException", !is_allowed, "{name}: {value}");
        assert_eq!(served.client.stat("/made").await.is_ok(), is_allowed);
    }
    let refusal = Gateway::bind(served.client, "192.0.2.1:0".parse().unwrap()).err().unwrap();
    assert!(refusal.to_string().contains("needs a TLS certificate"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compressing_dataset_is_written_appended_to_and_read_in_ranges() {
    let served = Served::start().await;
    let writer = served.client.writer("/ds", WriteOptions::default().compress(true)).await;
    writer.unwrap().finish().await.unwrap().into_result().unwrap();
    let text: String = (0..500_000).map(|line| format!("line {line}\n")).collect();
    for (path, len) in [("/ds/small", 5000), ("/ds/large", text.len() - 100)] {
        served.create(path, "", text[..len].to_owned()).await;
        let append = served.request(&format!("POST {path}?op=APPEND&data=true"));
        outcome(append.body(text[len..len + 100].to_owned())).await;
        let open = served.request(&format!("GET {path}?op=OPEN&offset=77&data=true"));
        assert!(open.send().await.unwrap().bytes().await.unwrap() == text[77..len + 100]);
        let summary = served.json(&format!("GET {path}?op=GETCONTENTSUMMARY")).await;
        assert_eq!(summary["ContentSummary"]["length"], len + 100);
        assert!(summary["ContentSummary"]["spaceConsumed"].as_u64().unwrap() < len as u64 / 2);
    }
}
