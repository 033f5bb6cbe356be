//! phdfs: nodes from the release binary, and clients with default settings.

mod client;
mod crowd;

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
pub use client::{Job, Task};
pub use crowd::Crowd;
use memmap2::Mmap;
use phdfs_client::{BlockFile, Client, Config, PutOptions, blocking, find_blocks};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::s3_client::Endpoint;
use crate::{
    job::{self, Measured},
    process::{self, Server},
    workload::Workload,
};

const CLIENT_CONFIG: &str = "client.toml";
/// Where `dev` has its clients keep them.
const MANIFESTS: &str = "manifests";

pub struct Phdfs {
    /// Nodes, and the `dev` that looks after the others.
    servers: Vec<Server>,
    binary: PathBuf,
    dir: TempDir,
}

fn config(cluster_dir: &Path) -> Result<Config> {
    let config = Config::load(cluster_dir.join(CLIENT_CONFIG))?;
    Ok(config.manifest_dir(cluster_dir.join(MANIFESTS)))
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
        Ok(Self { servers: vec![server], binary: binary.to_owned(), dir })
    }

    /// A datanode at each of `hosts`, and a namenode at the first. They take the `nth` ports after
    /// the usual ones, so this is for a network namespace of one's own.
    pub fn start_at(binary: &Path, work_dir: &Path, hosts: &[Ipv4Addr], nth: u16) -> Result<Self> {
        let dir = TempDir::new_in(work_dir)?;
        let mut init = Command::new(binary);
        let port = 7700 + 10 * nth;
        init.args(["init", "--dir"])
            .arg(dir.path())
            .arg(format!("--namenodes={}:{port}", hosts[0]));
        init.arg("--datanodes")
            .args(hosts.iter().zip(1..).map(|(at, n)| format!("{at}:{}", port + n)));
        process::run(&mut init)?;
        let client = dir.path().join(CLIENT_CONFIG);
        fs::write(
            &client,
            format!("manifest_dir = {MANIFESTS:?}\n{}", fs::read_to_string(&client)?),
        )?;
        let mut own = Self { servers: Vec::new(), binary: binary.to_owned(), dir };
        own.start_node("namenode-1")?;
        (1..=hosts.len()).try_for_each(|number| own.start_node(&format!("datanode-{number}")))?;
        let config = own.config()?;
        own.servers[0].wait_for(|| {
            let status = blocking::Client::connect(config.clone())?.status()?;
            ensure!(status.datanodes.len() == hosts.len(), "not all datanodes have reported");
            Ok(())
        })?;
        Ok(own)
    }

    /// The directory of the cluster, with one for each node, such as `namenode-1`.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn config(&self) -> Result<Config> {
        config(self.dir())
    }

    /// Starts an S3 gateway on loopback, and makes a key for it.
    pub fn s3_gateway(&self) -> Result<(Server, Endpoint)> {
        let key = process::run(self.command().args(["admin", "user", "key", "admin", "--json"]))?;
        let mut endpoint: serde_json::Value = serde_json::from_slice(&key.stdout)?;
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.to_string();
        endpoint["address"] = address.as_str().into();
        let (endpoint, dir): (Endpoint, _) =
            (serde_json::from_value(endpoint)?, self.dir().join("gateway"));
        fs::create_dir_all(&dir)?;
        let mut gateway = Server::start(
            self.command().args(["gateway", "--s3-listen", &address]),
            &dir,
            Signal::KILL,
        )?;
        gateway.wait_for(|| endpoint.prepare())?;
        Ok((gateway, endpoint))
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
        fs::File::open(self.dir().join(node).join("data/lock"))?.lock()?;
        self.start_node(node)
    }

    /// Kills a datanode, and starts it again with empty disks.
    pub fn replace(&mut self, node: &str) -> Result<()> {
        self.kill(node)?;
        let dir = self.dir().join(node);
        fs::File::open(dir.join("data/lock"))?.lock()?;
        fs::remove_dir_all(dir.join("data"))?;
        fs::remove_file(dir.join(format!("{node}.disks")))?;
        self.start_node(node)
    }

    /// Whether a datanode has begun a block that is not complete yet.
    pub fn is_storing(&self, node: &str) -> bool {
        let drafts = fs::read_dir(self.dir().join(node).join("data/incoming"));
        drafts.is_ok_and(|mut drafts| drafts.next().is_some())
    }

    /// The size of the block files on a datanode.
    pub fn block_bytes(&self, node: &str) -> Result<u64> {
        self.blocks(node)?.iter().map(|block| Ok(block.metadata()?.len())).sum()
    }

    /// The same without parity.
    pub fn data_block_bytes(&self, node: &str) -> Result<u64> {
        let data = self.blocks(node)?.into_iter().filter(|block| BlockFile::open(block).is_ok());
        data.map(|block| Ok(block.metadata()?.len())).sum()
    }

    /// Locks all of a datanode's blocks in the page cache, until the mappings are dropped.
    pub fn pin_blocks(&self, node: &str) -> Result<Vec<Mmap>> {
        let pin = |block| {
            // SAFETY: the mapping is never read.
            let mapping = unsafe { Mmap::map(&fs::File::open(block)?)? };
            Ok(mapping.lock().map(|()| mapping)?)
        };
        self.blocks(node)?.into_iter().map(pin).collect()
    }

    fn blocks(&self, node: &str) -> Result<Vec<PathBuf>> {
        Ok(find_blocks(&self.dir().join(node).join("data/blocks"))?)
    }

    /// Restarts a node with one setting changed.
    pub fn reconfigure(&mut self, node: &str, setting: &str) -> Result<()> {
        let file = self.dir().join(node).join("config.toml");
        let (old, key) = (fs::read_to_string(&file)?, setting.split(' ').next().unwrap_or(setting));
        let kept = old.lines().filter(|line| !line.starts_with(key));
        fs::write(file, [setting].into_iter().chain(kept).collect::<Vec<_>>().join("\n"))?;
        self.kill(node)?;
        self.revive(node)
    }

    fn start_node(&mut self, node: &str) -> Result<()> {
        let (role, _) = node.split_once('-').context("a node is named for its role")?;
        let dir = self.dir().join(node);
        let mut command = Command::new(&self.binary);
        let server =
            Server::start(command.args([role, "--config=config.toml"]), &dir, Signal::KILL)?;
        fs::write(dir.join("pid"), server.pid().to_string())?;
        self.servers.push(server);
        Ok(())
    }

    pub fn measure(&self, dataset: &str, workload: &Workload, task: Task) -> Result<Measured> {
        let (cluster_dir, workload) = (self.dir.path().to_owned(), workload.clone());
        job::Job::Phdfs(Job { cluster_dir, dataset: dataset.into(), workload, task }).measure()
    }

    /// Stores a workload, untimed, in a way that [`Task::Put`] does not.
    pub fn put(&self, dataset: &str, workload: &Workload, options: PutOptions) -> Result<()> {
        self.with_client(async |client| {
            client.put(workload.tree(), dataset, options).await?.into_result()?;
            Ok(())
        })
    }

    /// Brings a dataset into the datanode's caches, which storing it does not do.
    pub fn warm(&self, dataset: &str, workload: &Workload) -> Result<()> {
        self.measure(dataset, workload, Task::epoch("piles", 0)).map(drop)
    }

    pub fn manifests_dir(&self) -> PathBuf {
        self.dir().join(MANIFESTS)
    }

    /// Makes the next client one on a new machine.
    pub fn forget_manifests(&self) -> Result<()> {
        let dir = self.manifests_dir();
        if dir.exists() {
            fs::remove_dir_all(dir)?;
        }
        Ok(())
    }

    /// The command line, set up for this cluster.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .env("PHDFS_CONFIG", self.dir().join(CLIENT_CONFIG))
            .env("XDG_CACHE_HOME", self.dir());
        command
    }

    /// Runs `work`, which is not timed, with a client in this process.
    pub fn with_client<T>(&self, work: impl AsyncFnOnce(Client) -> Result<T>) -> Result<T> {
        let connected = async { work(Client::connect(self.config()?).await?).await };
        tokio::runtime::Runtime::new()?.block_on(connected)
    }
}
