//! phdfs: nodes from the release binary, and clients with default settings.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use phdfs_client::{Client, Config, Epoch, PutOptions, RepileOptions, WriteOptions};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::{
    job::{self, Measured},
    process::{self, Server},
    workload::Workload,
};

/// After this many bytes, a slow reader pauses for this long.
const SLOW_READER_STEP: (usize, Duration) = (8 << 20, Duration::from_millis(15));

pub struct Phdfs {
    /// The nodes that were started again, which `dev` does not look after.
    revived: Vec<Server>,
    _server: Server,
    binary: PathBuf,
    config: PathBuf,
    dir: TempDir,
}

/// What a client does with a dataset. Its time includes making connections.
#[derive(Serialize, Deserialize)]
pub enum Task {
    Put,
    Open,
    Repile {
        trace: PathBuf,
    },
    /// Timed from when the dataset is open.
    Epoch {
        shuffle: String,
        number: u64,
        /// The reader dawdles, so that the prefetcher fills its budget.
        is_slow: bool,
    },
    /// Each reader reads its list of files one `read(path)` at a time, all on one client.
    ReadByPath {
        readers: Vec<Vec<usize>>,
        cache_bytes: Option<u64>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    cluster_dir: PathBuf,
    dataset: String,
    workload: Workload,
    task: Task,
}

fn config(cluster_dir: &Path) -> Result<Config> {
    let config = Config::load(cluster_dir.join("client.toml"))?;
    Ok(config.manifest_dir(cluster_dir.join("phdfs/manifests")))
}

impl Phdfs {
    /// One namenode and one datanode.
    pub fn start(binary: &Path, work_dir: &Path) -> Result<Self> {
        Self::start_with(binary, work_dir, 1, 1)
    }

    pub fn start_with(
        binary: &Path,
        work_dir: &Path,
        namenodes: usize,
        datanodes: usize,
    ) -> Result<Self> {
        let dir = TempDir::new_in(work_dir)?;
        let mut command = Command::new(binary);
        command.args(["dev", "--dir"]).arg(dir.path());
        command.args([format!("--namenodes={namenodes}"), format!("--datanodes={datanodes}")]);
        let mut server = Server::start(&mut command, dir.path(), Signal::INT)?;
        server.wait_for(|| config(dir.path()))?;
        let config = dir.path().join("client.toml");
        Ok(Self { revived: Vec::new(), _server: server, binary: binary.to_owned(), config, dir })
    }

    /// The directory of the cluster, with one for each node, such as `namenode-1`.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn config(&self) -> Result<Config> {
        config(self.dir())
    }

    pub fn pid(&self, node: &str) -> Result<i32> {
        Ok(fs::read_to_string(self.dir().join(node).join("pid"))?.trim().parse()?)
    }

    /// `kill -9`.
    pub fn kill(&self, node: &str) -> Result<()> {
        Ok(kill_process(Pid::from_raw(self.pid(node)?).context("its pid is 0")?, Signal::KILL)?)
    }

    /// Starts a node that was killed, as soon as its process has let go of its data.
    pub fn revive(&mut self, node: &str) -> Result<()> {
        let (role, _) = node.split_once('-').context("a node is named for its role")?;
        let dir = self.dir().join(node);
        fs::File::open(dir.join("data/lock"))?.lock()?;
        let mut command = Command::new(&self.binary);
        let server =
            Server::start(command.args([role, "--config=config.toml"]), &dir, Signal::KILL)?;
        fs::write(dir.join("pid"), server.pid().to_string())?;
        self.revived.push(server);
        Ok(())
    }

    pub fn measure(&self, dataset: &str, workload: &Workload, task: Task) -> Result<Measured> {
        let (cluster_dir, workload) = (self.dir.path().to_owned(), workload.clone());
        job::Job::Phdfs(Job { cluster_dir, dataset: dataset.into(), workload, task }).measure()
    }

    /// Brings a dataset into the datanode's caches.
    pub fn warm(&self, dataset: &str, workload: &Workload) -> Result<()> {
        self.measure(
            dataset,
            workload,
            Task::Epoch { shuffle: "none".into(), number: 0, is_slow: false },
        )
        .map(drop)
    }

    /// The command line, set up for this cluster.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.env("PHDFS_CONFIG", &self.config).env("XDG_CACHE_HOME", self.dir.path());
        command
    }

    /// Runs `work`, which is not timed, with a client in this process.
    pub fn with_client<T>(&self, work: impl AsyncFnOnce(Client) -> Result<T>) -> Result<T> {
        let connected = async { work(Client::connect(config(self.dir.path())?).await?).await };
        tokio::runtime::Runtime::new()?.block_on(connected)
    }
}

impl Job {
    pub fn perform(self) -> Result<Measured> {
        tokio::runtime::Runtime::new()?.block_on(self.run())
    }

    async fn run(self) -> Result<Measured> {
        let Self { cluster_dir, dataset, workload, task } = self;
        let mut config = config(&cluster_dir)?;
        if let Task::ReadByPath { cache_bytes: Some(bytes), .. } = task {
            config = config.cache_size(bytes);
        }
        let checker = workload.checker()?;
        let start = Instant::now();
        let client = Client::connect(config).await?;
        // Called while the dataset is open, so that its manifest still counts as mapped.
        let finish = |start, files: usize| {
            let stats = client.stats();
            let timed = Measured::since(start, files, (files * workload.file_bytes) as u64);
            Ok(Measured {
                peak_memory_mib: process::peak_memory_mib()?,
                namenode_calls: stats.namenode_calls,
                datanode_requests: stats.datanode_requests,
                fetched_bytes: stats.fetched_bytes,
                hits: stats.hits,
                ..timed
            })
        };
        match task {
            Task::Put => {
                let options = PutOptions::default().write(WriteOptions::default().replication(1));
                let report = client.put(workload.tree(), &dataset, options).await?.into_result()?;
                ensure!(report.bytes == workload.bytes(), "put stored {} bytes", report.bytes);
                finish(start, workload.files())
            }
            Task::Repile { trace } => {
                let repiled = client.repile(&dataset, RepileOptions::default().trace(trace));
                finish(start, repiled.await?.into_result()?.files as usize)
            }
            Task::Open => finish(start, client.open(&dataset).await?.len()),
            Task::Epoch { shuffle, number, is_slow } => {
                let dataset = client.open(&dataset).await?;
                let start = Instant::now();
                let mut samples = dataset.epoch(&Epoch::new(number).shuffle(shuffle.parse()?))?;
                let mut bytes = 0;
                while let Some(sample) = samples.next().await.transpose()? {
                    bytes += sample.data().len();
                    if is_slow && bytes >= SLOW_READER_STEP.0 {
                        bytes = 0;
                        tokio::time::sleep(SLOW_READER_STEP.1).await;
                    }
                    checker.check(Workload::number(sample.key())?, sample.data())?;
                }
                checker.expect_each(1)?;
                finish(start, workload.files())
            }
            Task::ReadByPath { readers, .. } => {
                let read = async |files: &Vec<usize>| {
                    for &file in files {
                        let path = format!("{dataset}/{}", workload.path(file));
                        checker.check(file, &client.read(&path).await?)?;
                        if readers.len() > 1 {
                            // A hit never waits, so the readers would otherwise hardly interleave.
                            tokio::task::yield_now().await;
                        }
                    }
                    anyhow::Ok(files.len())
                };
                finish(start, try_join_all(readers.iter().map(read)).await?.into_iter().sum())
            }
        }
    }
}
