//! Slots and `put` with a real S3 server and a real HDFS.

use std::{
    collections::BTreeMap,
    fmt::Write,
    fs::{self, File},
    net::TcpListener,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Background, Dev, assert_same_tree, contents, run, wait_until, write_tree};

const KEY_ID: &str = "key-id-of-the-test";
const SECRET: &str = "secret-of-the-test";
/// As S3's signatures want it.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');
/// A JVM starts slowly on a busy machine.
const START_PATIENCE: Duration = Duration::from_secs(240);

type Files = BTreeMap<String, Vec<u8>>;

fn script(name: &str) -> Command {
    let mut command =
        Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts").join(name));
    command.env("AWS_ACCESS_KEY_ID", KEY_ID).env("AWS_SECRET_ACCESS_KEY", SECRET);
    command
}

/// A server of `scripts/`, which keeps its address and data while it is down.
struct Server {
    name: &'static str,
    address: String,
    process: Option<Background>,
    dir: TempDir,
}

impl Server {
    fn new(name: &'static str) -> Self {
        // Below the ports that the system hands out, so that none takes it while it is down.
        let ports =
            std::iter::repeat_with(|| format!("127.0.0.1:{}", fastrand::u16(10_000..20_000)));
        let address = { ports }.find(|address| TcpListener::bind(address).is_ok()).unwrap();
        Self { name, address, process: None, dir: tempfile::tempdir().unwrap() }
    }

    fn start(&mut self) {
        let log = self.dir.path().join("log");
        let output = File::create(&log).unwrap();
        let mut command = script(self.name);
        command.arg("serve").arg(self.dir.path()).arg(&self.address);
        let mut process =
            Background::spawn(command.stdout(output.try_clone().unwrap()).stderr(output));
        let start = Instant::now();
        loop {
            let said = fs::read_to_string(&log).unwrap();
            let is_ready = match self.name {
                "s3" => run(script("s3").args(["curl", &self.url("")])).status.success(),
                _ => said.lines().any(|line| line == "ready"),
            };
            if is_ready {
                break;
            }
            let is_running = process.0.try_wait().unwrap().is_none();
            assert!(is_running && start.elapsed() < START_PATIENCE, "it did not start:\n{said}");
            std::thread::sleep(Duration::from_millis(50));
        }
        self.process = Some(process);
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}/{}", self.address, utf8_percent_encode(path, ESCAPED))
    }

    fn curl(&self, method: &str, path: &str) {
        run(script("s3").args(["curl", "--request", method, "--data", "", &self.url(path)])).ok();
    }

    /// Stores objects below `corpus/my data/`. A key that ends in `/` is a folder marker.
    fn upload(&self, files: &Files) {
        let (dir, mut config) = (tempfile::tempdir().unwrap(), String::new());
        for (number, (key, bytes)) in files.iter().enumerate() {
            let (path, local) =
                (format!("corpus/my data/{key}"), dir.path().join(number.to_string()));
            if key.ends_with('/') {
                self.curl("PUT", &path);
                continue;
            }
            fs::write(&local, bytes).unwrap();
            writeln!(config, "upload-file = {local:?}\nurl = {}", self.url(&path)).unwrap();
        }
        fs::write(dir.path().join("config"), config).unwrap();
        let parallel =
            ["curl", "--no-progress-meter", "--parallel", "--parallel-max", "8", "--config"];
        run(script("s3").args(parallel).arg(dir.path().join("config"))).ok();
    }

    fn dfs(&self, args: &[&str]) {
        run(script("hdfs").args(["dfs", &self.address]).args(args)).ok();
    }
}

fn slot_in(dev: &Dev, state: &str) -> Value {
    let show = || dev.run(&["slot", "show", "ds", "--json"]).ok().json();
    let mut slot = Value::Null;
    wait_until(&format!("the slot is {state}"), || {
        slot = show();
        slot["state"] == state
    });
    slot
}

fn expect_files(dev: &Dev, dataset: &str, files: &Files) {
    let dir = tempfile::tempdir().unwrap();
    let (expected, got) = (dir.path().join("expected"), dir.path().join("got"));
    write_tree(&expected, files);
    dev.run(&["get", dataset, got.to_str().unwrap()]).ok();
    assert_same_tree(&expected, &got);
}

fn odd_files(names: &[&str]) -> Files {
    let mut files: Files =
        names.iter().map(|name| (name.to_string(), name.as_bytes().into())).collect();
    files.insert("large.bin".into(), contents(1, 5 << 20));
    files.extend(["empty", "void/"].map(|name| (name.into(), Vec::new())));
    files
}

#[test]
fn a_bucket_is_listed_loaded_reloaded_and_put_through_denial_and_an_outage() {
    let mut s3 = Server::new("s3");
    s3.start();
    s3.curl("PUT", "corpus");
    let odd = ["a b+c%20d", "é/猫 #1?.jpg", "tab\tand\nline", "<&>\"'", "back\\slash*", "=;:@$,~"];
    let mut files = odd_files(&odd);
    files.insert("0/".into(), Vec::new());
    files.extend((0..1050).map(|n| (format!("{}/{n}.jpg", n % 3), contents(n, 100))));
    s3.upload(&files);
    s3.curl("PUT", "corpus/my data-not");

    let keys = s3.dir.path().join("credentials");
    let give_secret = |secret: &str| {
        let text =
            format!("[default]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {secret}\n");
        fs::write(&keys, text).unwrap();
    };
    give_secret("a-wrong-secret");
    let mut env = vec![
        ("AWS_ENDPOINT_URL_S3", format!("http://{}", s3.address)),
        ("AWS_SHARED_CREDENTIALS_FILE", keys.display().to_string()),
        ("AWS_EC2_METADATA_DISABLED", "true".into()),
        ("NO_PROXY", "*".into()),
    ];
    env.extend(
        ["AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_REGION"].map(|name| (name, String::new())),
    );
    let dev = Dev::start_with_env(&["--datanodes", "2"], env.clone());
    dev.run(&["accelerator", "create", "nvme", "--capacity", "1GiB"]).ok();
    let create =
        ["dataset", "create", "/ds", "--accelerator", "nvme", "--source", "s3://corpus/my data"];
    let refused = dev.run(&create);
    refused.fails_with("access to s3://corpus/my data is denied: the server answered 403");
    let mut printed = format!("{} {}", refused.stderr, slot_in(&dev, "denied"));
    give_secret(SECRET);
    assert_eq!(slot_in(&dev, "loaded")["loaded_files"], 1058);

    s3.process = None;
    expect_files(&dev, "/ds", &files);
    dev.run(&["slot", "reload", "ds"]).fails_with("cannot reach s3://corpus/my data");
    printed += &slot_in(&dev, "unreachable").to_string();
    s3.start();
    slot_in(&dev, "loaded");

    dev.run(&["slot", "stop", "ds"]).ok();
    let is_bare = |node: &str| {
        let config =
            phdfs_datanode::Config::load(&dev.path(&format!("cluster/{node}/config.toml")));
        let shelves =
            config.unwrap().disks.into_iter().map(|disk| fs::read_dir(disk.join("slots")));
        shelves.flatten().flatten().count() == 0
    };
    wait_until("the copies are gone", || is_bare("datanode-1") && is_bare("datanode-2"));
    let news = Files::from([("0/0.jpg".into(), contents(7, 100)), ("new".into(), b"new".into())]);
    s3.upload(&news);
    s3.curl("DELETE", "corpus/my data/1/1.jpg");
    for key in ["0/0.jpg", "1/1.jpg"] {
        let message = format!("s3://corpus/my data/{key} has been changed or removed");
        dev.run(&["cat", &format!("/ds/{key}")]).fails_with(&message);
    }
    assert_eq!(dev.run(&["cat", "/ds/a b+c%20d"]).ok().text(), "a b+c%20d");
    files.extend(news);
    files.remove("1/1.jpg");
    assert_eq!(
        dev.run(&["slot", "reload", "ds", "--wait", "--json"]).ok().json()["state"],
        "loaded"
    );
    expect_files(&dev, "/ds", &files);

    let put = |args: &[&str]| run(dev.command(&["put", "--json"]).args(args).envs(env.clone()));
    assert_eq!(put(&["s3://corpus/my data/", "/copy"]).ok().json()["files"], 1058);
    expect_files(&dev, "/copy", &files);
    assert_eq!(put(&["s3://corpus/my data/large.bin", "/copy"]).ok().json()["already_there"], 1);
    assert_eq!(put(&["s3://corpus/my data", "/some", "--include", "é/*"]).ok().json()["files"], 1);
    put(&["s3://corpus/typo", "/none"]).fails_with("it holds no files");
    put(&["s3://nowhere", "/none"]).fails_with("404 NoSuchBucket");

    let with_s3 = |args: &[&str]| run(dev.command(args).arg("--json").envs(env.clone()));
    let copied = |args: &[&str]| with_s3(args).ok().json()["files"].as_u64().unwrap();
    write_tree(&dev.path("."), [("in parts", contents(3, 17 << 20))]);
    dev.run(&["put", "in parts", "/copy"]).ok();
    dev.run(&["rm", "-r", "/copy/[012]", "/copy/void"]).ok();
    assert_eq!([(); 2].map(|()| copied(&["get", "/copy", "s3://corpus/out"])), [10, 0]);
    assert_eq!([(); 2].map(|()| copied(&["sync", "s3://corpus/out", "/synced"])), [10, 0]);
    s3.curl("PUT", "corpus/out/new");
    with_s3(&["get", "/copy", "s3://corpus/out"]).fails_with("exists with other contents");
    with_s3(&["export", "/synced", "s3://corpus/all.tar"]).ok();
    with_s3(&["export", "/synced", "s3://nowhere/all.tar"]).fails_with("NoSuchBucket");
    assert_eq!(copied(&["import", "s3://corpus/all.tar", "/imported"]), 10);
    assert_eq!(dev.run(&["diff", "/copy", "/imported"]).ok().text(), "");
    s3.curl("DELETE", "corpus/out/empty");
    assert_eq!(
        with_s3(&["sync", "s3://corpus/out", "/synced", "--delete"]).ok().json()["deleted"],
        1
    );

    printed += &fs::read_to_string(dev.path("cluster/datanode-1/log")).unwrap();
    assert!(
        [KEY_ID, SECRET, "a-wrong-secret"].iter().all(|key| !printed.contains(key)),
        "{printed}"
    );
}

#[test]
fn hdfs_is_waited_for_loaded_checked_for_changes_and_put() {
    let mut hdfs = Server::new("hdfs");
    let env = vec![("HADOOP_USER_NAME", "reader".to_owned())];
    let dev = Dev::start_with_env(&["--datanodes", "1"], env.clone());
    let url = format!("hdfs://{}/data", hdfs.address);
    dev.run(&["accelerator", "create", "nvme", "--capacity", "1MiB"]).ok();
    let create = ["dataset", "create", "/ds", "--accelerator", "nvme", "--source", &url];
    dev.run(&create).fails_with(&format!("cannot reach {url}: Connection refused"));

    hdfs.start();
    let mut files = odd_files(&["a b+c", "sub/dir/1.jpg", "sub/2.jpg"]);
    write_tree(&dev.path("tree"), &files);
    let local = |path: &str| dev.path(path).display().to_string();
    // Several blocks for the large file, and no rights for others.
    let private = ["-D", "dfs.blocksize=2m", "-D", "fs.permissions.umask-mode=077"];
    hdfs.dfs(&[&private[..], &["-put", &local("tree"), "/data"]].concat());
    dev.run(&["slot", "reload", "ds"]).fails_with("Permission denied: user=reader");
    slot_in(&dev, "denied");
    hdfs.dfs(&["-chmod", "-R", "755", "/data"]);
    assert_eq!(slot_in(&dev, "full")["files"], 5);
    expect_files(&dev, "/ds", &files);

    files.insert("large.bin".into(), contents(2, 5 << 20));
    write_tree(&dev.path("tree"), &files);
    hdfs.dfs(&["-put", "-f", &local("tree/large.bin"), "/data"]);
    dev.run(&["cat", "/ds/large.bin"]).fails_with(&format!("{url}/large.bin has been changed"));
    dev.run(&["slot", "reload", "ds"]).ok();
    expect_files(&dev, "/ds", &files);

    // One file that is denied keeps no other from loading, not even in its own pile.
    hdfs.dfs(&["-chmod", "600", "/data/sub/2.jpg"]);
    dev.run(&["slot", "delete", "ds"]).ok();
    let sub = format!("{url}/sub");
    let create = [
        "dataset",
        "create",
        "/sub",
        "--accelerator=nvme",
        "--slot=ds",
        "--wait",
        "--source",
        &sub,
    ];
    dev.run(&create).fails_with("sub/2.jpg is denied");
    assert_eq!(slot_in(&dev, "denied")["loaded_files"], 1);
    hdfs.dfs(&["-chmod", "644", "/data/sub/2.jpg"]);
    assert_eq!(slot_in(&dev, "loaded")["loaded_files"], 2);

    run(dev.command(&["put", &url, "/copy"]).envs(env.clone())).ok();
    expect_files(&dev, "/copy", &files);
    let sync = || {
        let args = ["sync", &url, "/mirror", "--delete", "--json"];
        let row = run(dev.command(&args).envs(env.clone())).ok().json();
        ["files", "already_there", "deleted"].map(|key| row[key].as_u64().unwrap())
    };
    assert_eq!([sync(), sync()], [[5, 0, 0], [0, 5, 0]]);
    dev.run(&["cp", "/mirror/large.bin", "/mirror/extra"]).ok();
    assert_eq!(sync(), [0, 5, 1]);
    expect_files(&dev, "/mirror", &files);
    dev.run(&["export", "/mirror", "all.tar"]).ok();
    hdfs.dfs(&["-put", &local("all.tar"), "/all.tar"]);
    let archive = format!("hdfs://{}/all.tar", hdfs.address);
    run(dev.command(&["import", &archive, "/imported"]).envs(env.clone())).ok();
    expect_files(&dev, "/imported", &files);
    let fields = ["--field=image={}.jpg", "--field=label={}.absent"];
    let partial = run(dev.command(&["put", &url, "/partial"]).args(fields).envs(env));
    assert!(partial.ok().stderr.contains("came without its \"label\""), "{}", partial.stderr);
    dev.run(&["put", &format!("file://{}", local("tree")), "/local"]).ok();
    expect_files(&dev, "/local", &files);
}
