//! A cluster on this machine, with each node a child process.
//!
//! - `client.toml` exists only from the moment when every datanode is live. Until then it has
//!   another name, so a script can wait for the file, and the user's settings in it last.
//! - No node outlives this process, however that ends: each exits when its stdin is closed.
//! - The nodes share this process's lock on the directory, so it is free only when all are gone.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use phdfs_cli::output::{Excerpt, count, note};
use phdfs_client::{Client, Config};
use phdfs_common::{config, durable, transport::Role};
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    process::{Child, ChildStdin, Command},
    time::{sleep, timeout},
};

use super::{Address, Folder, Node, NodeOptions, check_group_size, ports};

const POLL_EVERY: Duration = Duration::from_millis(25);
/// Long enough for the nodes of a killed run to go.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// Longer than a node drains.
const STOP_TIMEOUT: Duration = Duration::from_secs(45);
const MAX_DATANODES: usize = 64;
const QUOTED_LOG_LINES: usize = 10;

/// How many nodes to run. By default: those that the directory has, or 1 and 3 in a new one.
#[derive(Args, Default)]
pub struct NodeCounts {
    /// The number of datanodes, which may grow later [default: 3]
    #[arg(long, value_name = "N")]
    datanodes: Option<usize>,
    /// The number of namenodes: 1, 3 or 5 [default: 1]
    #[arg(long, value_name = "N")]
    namenodes: Option<usize>,
}

impl NodeCounts {
    /// The numbers of namenodes and datanodes.
    fn resolve(self, folder: &Folder) -> Result<(usize, usize)> {
        let (dir, nodes) = (folder.dir(), folder.nodes());
        let last = |role| nodes.iter().filter(|n| n.role == role).map(|n| n.number).max();
        let (had_namenodes, had_datanodes) = (last(Role::Namenode), last(Role::Datanode));
        let namenodes = self.namenodes.or(had_namenodes).unwrap_or(1);
        let datanodes = self.datanodes.or(had_datanodes).unwrap_or(3);
        check_group_size(namenodes)?;
        ensure!(
            (1..=MAX_DATANODES).contains(&datanodes),
            "`dev` runs 1 to {MAX_DATANODES} datanodes"
        );
        if let Some(had) = had_namenodes.filter(|&had| had != namenodes) {
            bail!("{dir:?} has {}, and that cannot change", count(had as u64, "namenode"));
        }
        if let Some(had) = had_datanodes.filter(|&had| had > datanodes) {
            bail!(
                "{dir:?} has {had} datanodes, and with fewer some of its blocks could be missing"
            );
        }
        Ok((namenodes, datanodes))
    }
}

/// A node's process.
struct Process {
    node: Node,
    child: Child,
    /// The node exits when this pipe is closed.
    _stdin: Option<ChildStdin>,
}

impl Process {
    fn spawn(folder: &Folder, node: Node, lock: &File) -> io::Result<Self> {
        let mut child = Command::new(std::env::current_exe()?)
            .args([node.role.as_str(), "--die-with-stdin", "--config"])
            .arg(folder.node_config(node))
            .stdin(Stdio::piped())
            // A node prints nothing there. It is a way to hand down the lock.
            .stdout(lock.try_clone()?)
            .stderr(File::options().create(true).append(true).open(folder.node_log(node))?)
            // Ctrl-C then reaches this process alone, which stops the nodes in order.
            .process_group(0)
            .spawn()?;
        let pid = child.id().unwrap_or_default();
        durable::write(&folder.node_dir(node).join("pid"), format!("{pid}\n").as_bytes())?;
        Ok(Self { node, _stdin: child.stdin.take(), child })
    }

    fn ask_to_stop(&self) {
        if let Some(pid) = self.child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            // It can only fail if the node has just exited.
            let _ = kill_process(pid, Signal::TERM);
        }
    }

    async fn wait(mut self) {
        if timeout(STOP_TIMEOUT, self.child.wait()).await.is_err() {
            note(format_args!("{} did not stop in time, and was killed", self.node));
            let _ = self.child.kill().await;
        }
    }
}

/// The running nodes.
pub struct LocalCluster {
    pub folder: Folder,
    pub namenodes: usize,
    pub datanodes: usize,
    processes: Vec<Process>,
    _lock: File,
}

impl LocalCluster {
    /// Makes or reopens the cluster in `dir`, and starts its nodes. [`Self::ready`] comes next.
    pub async fn launch(dir: &Path, counts: NodeCounts) -> Result<Self> {
        let folder = Folder::new(dir)?;
        if !folder.authority_dir().exists() {
            folder.expect_no_cluster()?;
        }
        let lock = lock(folder.dir()).await?;
        let (namenodes, datanodes) = counts.resolve(&folder)?;
        let nodes: Vec<Node> = Node::all(namenodes, datanodes).collect();
        let addresses = ports::choose(&folder, &nodes)?;
        configure(&folder, &nodes, &addresses, namenodes)?;
        let spawn = |&node| {
            Process::spawn(&folder, node, &lock).with_context(|| format!("cannot start {node}"))
        };
        let processes = nodes.iter().map(spawn).collect::<Result<_>>()?;
        Ok(Self { folder, namenodes, datanodes, processes, _lock: lock })
    }

    /// Waits until every datanode is live, then publishes `client.toml`.
    pub async fn ready(&mut self) -> Result<Client> {
        let (pending, wanted) = (pending_config(&self.folder), self.datanodes);
        let client = Client::connect(Config::load(&pending).map_err(Excerpt::new)?).await?;
        let all_live = async {
            while !(client.status().await)
                .is_ok_and(|status| status.datanodes.iter().filter(|n| n.is_live).count() >= wanted)
            {
                sleep(POLL_EVERY).await;
            }
        };
        tokio::select! {
            (node, status) = self.next_exit() => return Err(start_failure(&self.folder, node, status)),
            live = timeout(START_TIMEOUT, all_live) => {
                live.ok().context("the datanodes did not all join; each node's `log` says why")?;
            }
        }
        fs::rename(pending, self.folder.client_config())?;
        Ok(client)
    }

    /// Waits for a node to exit. It stays down.
    pub async fn next_exit(&mut self) -> (Node, ExitStatus) {
        loop {
            let mut processes = self.processes.iter_mut().enumerate();
            let exited = processes.find_map(|(at, p)| Some((at, p.child.try_wait().ok()??)));
            if let Some((at, status)) = exited {
                return (self.processes.remove(at).node, status);
            }
            sleep(POLL_EVERY * 4).await;
        }
    }

    /// Stops the datanodes, then the namenodes that they talk to.
    pub async fn stop(mut self) {
        for role in [Role::Datanode, Role::Namenode] {
            let stopping: Vec<_> = self.processes.extract_if(.., |p| p.node.role == role).collect();
            stopping.iter().for_each(Process::ask_to_stop);
            for process in stopping {
                process.wait().await;
            }
        }
    }
}

/// The error for a node that exited while starting, which quotes the end of its log.
fn start_failure(folder: &Folder, node: Node, status: ExitStatus) -> anyhow::Error {
    let log = folder.node_log(node);
    let text = fs::read_to_string(&log).unwrap_or_default();
    let lines: Vec<&str> = text.lines().collect();
    let end = lines[lines.len().saturating_sub(QUOTED_LOG_LINES)..].join("\n");
    Excerpt::new(format!("{node} did not start ({status}). The end of {log:?}:\n{end}")).into()
}

async fn lock(dir: &Path) -> Result<File> {
    let start = Instant::now();
    loop {
        match durable::lock_dir(dir) {
            Err(e) if e.kind() == io::ErrorKind::ResourceBusy && start.elapsed() < LOCK_TIMEOUT => {
                sleep(POLL_EVERY).await;
            }
            lock => return lock.with_context(|| format!("cannot use {dir:?}")),
        }
    }
}

fn pending_config(folder: &Folder) -> PathBuf {
    folder.client_config().with_extension("toml.pending")
}

/// Writes the configs that are missing, and brings the addresses in the others up to date.
fn configure(folder: &Folder, nodes: &[Node], addresses: &[Address], split: usize) -> Result<()> {
    let pending = pending_config(folder);
    if folder.client_config().exists() {
        fs::rename(folder.client_config(), &pending)?;
    }
    let (namenodes, datanodes) = addresses.split_at(split);
    let mut fresh = folder.create(namenodes, datanodes, &NodeOptions::default())?;
    for (&node, address) in nodes.iter().zip(addresses) {
        ports::assign(folder, node, address, namenodes)?;
    }
    if pending.exists() {
        return ports::edit(&pending, |client: &mut toml::Table| {
            client.extend(fresh.remove_entry("namenodes"));
        });
    }
    fresh.insert("manifest_dir".into(), "manifests".into());
    Ok(config::save(&pending, &fresh)?)
}
