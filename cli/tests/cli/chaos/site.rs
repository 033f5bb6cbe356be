//! Three namenodes and five datanodes, each a process with a host and a small disk of its own.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{ErrorKind, Write},
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use phdfs_client::{Client, Config};
use rustix::{
    fs::{FallocateFlags, fallocate, statvfs},
    mount::{MountFlags, mount},
    process::{Pid, Signal, kill_process},
};
use toml::{Table, toml};

use super::network::{self, Network};
use crate::harness::{Background, phdfs, run};

/// Nodes are known by their hosts.
pub const NAMENODES: Range<usize> = 0..3;
pub const DATANODES: Range<usize> = 3..8;
pub const NODES: Range<usize> = 0..8;
pub const CLIENTS: usize = 8;
/// The S3 gateway runs on the clients' host, once it is revived.
pub const GATEWAY: usize = CLIENTS;
pub const GATEWAY_ADDRESS: &str = "127.0.0.1:9000";

pub const PIN_LASTS: Duration = Duration::from_secs(4);

pub struct Site {
    pub network: Network,
    dir: PathBuf,
    processes: Vec<Option<Background>>,
}

fn role(node: usize) -> &'static str {
    if NAMENODES.contains(&node) { "namenode" } else { "datanode" }
}

pub fn name(node: usize) -> String {
    if node == GATEWAY {
        return "gateway".into();
    }
    let first = if NAMENODES.contains(&node) { NAMENODES.start } else { DATANODES.start };
    format!("{}-{}", role(node), node - first + 1)
}

pub fn address(node: usize) -> String {
    format!("{}:7700", network::address(node))
}

/// Short enough that a fault of a second or two leads to repair, encoding and compaction, and to the end of
/// leases, pins and undo.
fn settings(node: usize) -> Table {
    if DATANODES.contains(&node) {
        return toml! { reserve = "0 B" };
    }
    toml! {
        cache_size = "8 MiB"
        [timing]
        heartbeat = "200ms"
        dead_after = "1500ms"
        repair_after = "1500ms"
        lease = "4s"
        pin_idle_after = (format!("{PIN_LASTS:?}"))
        compact_after = "1s"
        encode_after = "1s"
        undo = "2s"
    }
}

impl Site {
    /// Starts the nodes, from a thread that is [`network::isolated`].
    pub fn start(dir: &Path) -> Self {
        let addresses = |nodes: Range<usize>| nodes.map(address).collect::<Vec<_>>().join(",");
        let (namenodes, datanodes) = (addresses(NAMENODES), addresses(DATANODES));
        let init = ["init", "--namenodes", &namenodes, "--datanodes", &datanodes, "--dir"];
        run(phdfs(&init).arg(dir)).ok();
        let (network, processes) =
            (Network::new(NODES.len()), (0..=GATEWAY).map(|_| None).collect());
        fs::create_dir(dir.join(name(GATEWAY))).unwrap();
        let mut site = Self { network, dir: dir.to_owned(), processes };
        for node in NODES {
            let (path, disk) = (site.path(node, "config.toml"), site.path(node, "data"));
            let mut config: Table = fs::read_to_string(&path).unwrap().parse().unwrap();
            config.extend(settings(node));
            fs::write(path, config.to_string()).unwrap();
            fs::create_dir_all(&disk).unwrap();
            // A datanode wants room for the largest block before it takes any.
            let size = if DATANODES.contains(&node) { c"size=192m" } else { c"size=64m" };
            mount("tmpfs", &disk, "tmpfs", MountFlags::empty(), size).unwrap();
            site.revive(node);
        }
        site
    }

    pub fn path(&self, node: usize, file: &str) -> PathBuf {
        self.dir.join(name(node)).join(file)
    }

    pub async fn client(&self) -> Client {
        self.client_with(Duration::from_secs(4)).await
    }

    pub async fn client_with(&self, timeout: Duration) -> Client {
        let config = Config::load(self.dir.join("client.toml")).unwrap();
        let config = config.manifest_dir(self.dir.join("manifests")).memory_budget(1 << 20);
        Client::connect(config.timeout(timeout)).await.unwrap()
    }

    pub fn log(&self, node: usize) -> String {
        fs::read_to_string(self.path(node, "log")).unwrap()
    }

    /// Whether a node has ended without being killed.
    pub fn has_exited(&mut self, node: usize) -> bool {
        self.processes[node].as_mut().is_some_and(|process| process.0.try_wait().unwrap().is_some())
    }

    /// `kill -9`.
    pub fn kill(&mut self, node: usize) {
        self.processes[node] = None;
    }

    /// Starts a node, if it was killed.
    pub fn revive(&mut self, node: usize) {
        let log = File::options().create(true).append(true).open(self.path(node, "log"));
        let (mut command, config) = match node {
            GATEWAY => {
                (phdfs(&["gateway", "--s3-listen", GATEWAY_ADDRESS]), self.dir.join("client.toml"))
            }
            _ => (phdfs(&[role(node)]), self.path(node, "config.toml")),
        };
        command.arg("--config").arg(config).stderr(log.unwrap());
        self.network.place(node, &mut command);
        self.processes[node].get_or_insert_with(|| Background::spawn(&mut command));
    }

    pub fn signal(&mut self, node: usize, signal: Signal) {
        if !self.has_exited(node)
            && let Some(process) = &self.processes[node]
        {
            kill_process(Pid::from_child(&process.0), signal).unwrap();
        }
    }

    /// Leaves a node's disk with no free byte.
    pub fn fill_disk(&self, node: usize) {
        let path = self.path(node, "data/filler");
        let mut filler = File::options().create(true).append(true).open(&path).unwrap();
        let free = statvfs(&path).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
        // Only a quick start, which fails if the node has just taken some of that room.
        let _ = fallocate(&filler, FallocateFlags::empty(), 0, free);
        let failure =
            std::iter::repeat_with(|| filler.write_all(&[0; 1 << 16])).find_map(Result::err);
        assert_eq!(failure.unwrap().kind(), ErrorKind::StorageFull);
    }

    pub fn free_disk(&self, node: usize) {
        File::create(self.path(node, "data/filler")).unwrap();
    }

    /// The files of each block, on all disks.
    pub fn replicas(&self) -> BTreeMap<String, Vec<PathBuf>> {
        let list = |dir| fs::read_dir(dir).into_iter().flatten().flatten().map(|file| file.path());
        let mut blocks = BTreeMap::<_, Vec<_>>::new();
        for file in DATANODES.flat_map(|node| list(self.path(node, "data/blocks"))).flat_map(list) {
            blocks.entry(file.file_stem().unwrap().display().to_string()).or_default().push(file);
        }
        blocks
    }
}
