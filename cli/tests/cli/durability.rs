//! Nothing is acknowledged before it is synced.
//!
//! `kill -9` cannot show that, because the page cache outlives a process. So strace watches the
//! nodes, and makes their syncs slow or makes them fail.

use std::{
    fs,
    process::Command,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use phdfs_client::{Client, Config, ErrorKind};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::*;

/// Far longer than the rest of a write, so an answer that did not wait would come first.
const SLOW: &str = "delay_enter=300ms";

/// A system call that succeeded.
#[derive(Debug)]
struct Call {
    /// With the paths of its descriptors.
    text: String,
    start: Duration,
    end: Duration,
}

impl Call {
    /// Reads `1700000000.000001 fsync(7</path>) = 0 <0.300000>`.
    fn parse(line: &str) -> Option<Self> {
        let seconds = |text: &str| text.parse().ok().map(Duration::from_secs_f64);
        let (start, rest) = line.split_once(' ')?;
        let (text, taken) = rest.strip_suffix('>')?.rsplit_once(" <")?;
        let (start, taken) = (seconds(start)?, seconds(taken)?);
        (!text.contains(") = -1")).then(|| Self { text: text.into(), start, end: start + taken })
    }
}

struct Tracer {
    strace: Background,
    output: TempDir,
}

impl Tracer {
    fn attach(dev: &Dev, node: &str, syncs: Option<&str>) -> Self {
        let (pid, output) = (dev.pid(node).as_raw_nonzero(), tempfile::tempdir().unwrap());
        let mut strace = Command::new("strace");
        strace.args(["-qq", "-ff", "-ttt", "-T", "-y", "-s8192", &format!("-p{pid}")]);
        strace.arg("--trace=write,pwrite64,fsync,fdatasync,/^rename");
        strace.args(syncs.map(|tampering| format!("--inject=fsync,fdatasync:{tampering}")));
        let strace = Background::spawn(strace.arg("-o").arg(output.path().join("thread")));
        wait_until("strace has every thread", || {
            let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
            let mut states =
                threads.flat_map(|task| fs::read_to_string(task.path().join("status")));
            states.all(|state| !state.contains("TracerPid:\t0\n"))
        });
        Self { strace, output }
    }

    /// The calls of all threads, in order.
    fn finish(mut self) -> Vec<Call> {
        self.strace.end(Signal::INT);
        let threads = read_tree(self.output.path()).into_values().collect::<Vec<_>>().concat();
        let mut calls: Vec<_> =
            str::from_utf8(&threads).unwrap().lines().flat_map(Call::parse).collect();
        calls.sort_by_key(|call| call.start);
        calls
    }
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap()
}

async fn connect(dev: &Dev, timeout_seconds: u64) -> Client {
    let config = Config::load(dev.path("cluster/client.toml")).unwrap();
    Client::connect(config.timeout(Duration::from_secs(timeout_seconds))).await.unwrap()
}

/// Whether calls that have these names and texts in them were made one after another, by `deadline`.
fn happened(calls: &[Call], steps: &[(&str, &str)], deadline: Duration) -> bool {
    let last_end = steps.iter().try_fold(Duration::ZERO, |after, (name, text)| {
        let is_it = |call: &&Call| call.text.starts_with(name) && call.text.contains(text);
        calls.iter().filter(|call| call.start >= after).find(is_it).map(|call| call.end)
    });
    last_end.is_some_and(|end| end <= deadline)
}

#[tokio::test]
async fn a_write_waits_until_each_datanode_has_synced_the_block_and_its_name() {
    let dev = Dev::start(2);
    let client = connect(&dev, 60).await;
    // Several times, so that the slow one is likely to have had both places in the pipeline.
    for (round, node) in ["datanode-1", "datanode-2"].repeat(2).into_iter().enumerate() {
        let tracer = Tracer::attach(&dev, node, Some(SLOW));
        client.write(&format!("/ds/{round}"), "the contents").await.unwrap();
        let (acknowledged, calls) = (now(), tracer.finish());

        let renamed = calls.iter().find(|call| call.text.contains(".blk\"")).expect("no block");
        let shard = renamed.text.split("/blocks/").nth(1).unwrap().split('/').next().unwrap();
        let (sync, shard) = (("fsync", ".part>"), format!("/blocks/{shard}>"));
        let steps = [
            ("write", "the contents"),
            sync,
            ("rename", ".blk"),
            ("fsync", &shard),
            ("fsync", "/blocks>"),
        ];
        assert!(happened(&calls, &steps, acknowledged), "at {acknowledged:?}: {calls:#?}");
        assert!(!happened(&calls, &[sync, ("write", ".part>")], Duration::MAX), "{calls:#?}");
    }
}

#[tokio::test]
async fn a_write_fails_if_the_block_or_either_directory_cannot_be_synced() {
    let dev = Dev::start(1);
    let (patient, hasty) = (connect(&dev, 60).await, connect(&dev, 1).await);
    for first_to_fail in 1..=3 {
        let failing = format!("error=EIO:when={first_to_fail}+");
        let tracer = Tracer::attach(&dev, "datanode-1", Some(&failing));
        // On a busy machine the hasty client may give up before it has met the fault.
        let met_fault = async {
            while !hasty.write("/ds/a", "").await.unwrap_err().to_string().contains("Input/output")
            {
            }
        };
        tokio::time::timeout(Duration::from_secs(60), met_fault).await.unwrap();
        tracer.finish();
        assert_eq!(patient.stat("/ds/a").await.unwrap_err().kind(), ErrorKind::NotFound);
    }
    patient.write("/ds/a", "").await.unwrap();
}

#[tokio::test]
async fn a_change_waits_until_a_majority_of_namenodes_has_synced_it() {
    for namenodes in [1, 3] {
        let dev = Dev::start_with(&["--namenodes", &namenodes.to_string(), "--datanodes", "1"]);
        let client = connect(&dev, 60).await;
        // Each in turn is the only quick one, which is no majority. At last none is.
        for quick in (1..=namenodes).filter(|_| namenodes > 1).chain([0]) {
            let trace =
                |n| Tracer::attach(&dev, &format!("namenode-{n}"), (n != quick).then_some(SLOW));
            let tracers: Vec<_> = (1..=namenodes).map(trace).collect();
            let name = format!("marker-{quick}");
            client.create_dir(&format!("/{name}")).await.unwrap();
            let (acknowledged, steps) = (now(), [("write", &*name), ("fdatasync", ".log>")]);
            let traces: Vec<_> = tracers.into_iter().map(Tracer::finish).collect();
            let synced = traces.iter().filter(|calls| happened(calls, &steps, acknowledged));
            assert!(synced.count() > namenodes / 2, "at {acknowledged:?}: {traces:#?}");
        }
    }
}

#[tokio::test]
async fn a_namenode_that_cannot_sync_acknowledges_nothing_and_stops() {
    let dev = Dev::start(1);
    let _tracer = Tracer::attach(&dev, "namenode-1", Some("error=EIO"));
    let error = connect(&dev, 2).await.create_dir("/ds").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    wait_until("it stops", || !is_running(dev.pid("namenode-1")));
    let log = fs::read_to_string(dev.path("cluster/namenode-1/log")).unwrap();
    assert!(log.lines().last().unwrap().contains("Input/output error"), "{log}");
}
