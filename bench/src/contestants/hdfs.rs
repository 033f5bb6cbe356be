//! HDFS: a namenode and a datanode from `scripts/hdfs`, and Hadoop's own client in `HdfsClient.java`.
//! It neither encrypts its traffic nor syncs its blocks.

use std::{
    cell::{Cell, RefCell},
    fs,
    io::{BufRead, BufReader, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::{
    job::Measured,
    machine::Clock,
    process::{self, Server},
    workload::Workload,
};

/// The optimising compiler, and the collector that has the best throughput.
const JAVA_OPTIONS: [&str; 3] = ["-XX:+UseParallelGC", "-Xms2g", "-Xmx2g"];
const SETTINGS: [&str; 5] = [
    // Or the first read of a file in each hour would be a write.
    "dfs.namenode.accesstime.precision=0",
    // Or closing a file would sleep until the datanode has reported its block.
    "dfs.namenode.file.close.num-committed-allowed=1",
    "dfs.client.block.write.locateFollowingBlock.initial.delay.ms=5",
    "dfs.client.block.write.locateFollowingBlock.retries=12",
    "io.file.buffer.size=131072",
];
/// HDFS goes on getting faster, to twice its early speed, until about this many reads.
const WARM_UP_READS: usize = 200_000;

pub struct Hdfs {
    _server: Server,
    address: SocketAddr,
    _dir: TempDir,
}

fn script() -> Command {
    Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/hdfs"))
}

impl Hdfs {
    pub fn start(work_dir: &Path, host: Ipv4Addr) -> Result<Self> {
        let dir = TempDir::new_in(work_dir)?;
        let address = TcpListener::bind((host, 0))?.local_addr()?;
        let mut serve = script();
        serve.env("JAVA_OPTS", JAVA_OPTIONS.join(" "));
        serve.args(["serve", ".", &address.to_string()]).args(SETTINGS);
        let mut server = Server::start(&mut serve, dir.path(), Signal::KILL)?;
        server.wait_for(|| {
            let log = fs::read_to_string(dir.path().join("server.log"))?;
            log.lines().find(|line| *line == "ready").map(drop).context("it is not ready")
        })?;
        Ok(Self { _server: server, address, _dir: dir })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Stores any tree as `dir`, one HDFS file for each.
    pub fn put(&self, tree: &Path, dir: &str) -> Result<()> {
        let mut shell = script();
        shell.args(["dfs", &self.address.to_string()]);
        shell.args(SETTINGS.into_iter().flat_map(|setting| ["-D", setting]));
        process::run(shell.args(["-put", "-d", "-t", "64"]).arg(tree).arg(dir)).map(drop)
    }

    /// Starts a client that serves many turns, so that none pays for the JVM's start or compiler.
    pub fn client(&self) -> Result<HdfsClient> {
        let classpath = String::from_utf8(process::run(script().arg("classpath"))?.stdout)?;
        let mut java = Command::new("java");
        java.args(JAVA_OPTIONS).args(["-cp", classpath.trim()]);
        java.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("HdfsClient.java"));
        java.arg(format!("hdfs://{}", self.address())).args(SETTINGS);
        let mut child = java.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let replies = BufReader::new(child.stdout.take().context("no pipe")?);
        Ok(HdfsClient { child, replies: replies.into(), reads: Cell::new(0) })
    }
}

pub struct HdfsClient {
    child: Child,
    replies: RefCell<BufReader<ChildStdout>>,
    reads: Cell<usize>,
}

impl HdfsClient {
    /// Gives the number that the client answers with.
    fn ask(&self, action: &str, dir: &str, workload: &Workload, seed: u64) -> Result<f64> {
        let (local, files) = (workload.dir().display(), workload.files());
        let mut requests = self.child.stdin.as_ref().context("no pipe")?;
        requests.write_all(format!("{action}\t{dir}\t{local}\t{files}\t{seed}\n").as_bytes())?;
        let mut reply = String::new();
        ensure!(self.replies.borrow_mut().read_line(&mut reply)? > 0, "HDFS's client has failed");
        Ok(reply.trim().parse()?)
    }

    fn time(&self, action: &str, dir: &str, workload: &Workload, seed: u64) -> Result<Measured> {
        self.ask("prepare", dir, workload, seed)?;
        let clock = Clock::start()?;
        let median_micros = self.ask(action, dir, workload, seed)?;
        Ok(Measured { median_micros, ..clock.stop(workload.files(), workload.bytes())? })
    }

    /// Stores each file as one HDFS file below `dir`.
    pub fn store(&self, dir: &str, workload: &Workload) -> Result<()> {
        self.time("store", dir, workload, 0).map(drop)
    }

    /// Reads what `store` stored, shuffled, on 16 threads.
    pub fn read(&self, dir: &str, workload: &Workload, seed: u64) -> Result<Measured> {
        self.time("read", dir, workload, seed)
    }

    /// Reads what `store` stored until the JVMs have compiled what that runs, and at least twice.
    pub fn warm_up(&self, dir: &str, workload: &Workload) -> Result<()> {
        let lacking = WARM_UP_READS.saturating_sub(self.reads.get());
        let passes = lacking.div_ceil(workload.files()).max(2);
        self.reads.set(self.reads.get() + passes * workload.files());
        (0..passes).try_for_each(|seed| self.read(dir, workload, seed as u64).map(drop))
    }

    /// The same as `read`, on one thread.
    pub fn read_one_by_one(&self, dir: &str, workload: &Workload, seed: u64) -> Result<Measured> {
        self.time("read-one-by-one", dir, workload, seed)
    }

    /// Stores the files in 16 uncompressed SequenceFiles below `dir`.
    pub fn pack(&self, dir: &str, workload: &Workload) -> Result<()> {
        self.time("pack", dir, workload, 0).map(drop)
    }

    /// Reads what `pack` stored, unshuffled, on 16 threads.
    pub fn read_packed(&self, dir: &str, workload: &Workload) -> Result<Measured> {
        self.time("read-packed", dir, workload, 0)
    }
}

impl Drop for HdfsClient {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
