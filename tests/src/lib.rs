//! A real cluster inside the test's process: real sockets, certificates and disks.

#![allow(clippy::unwrap_used)]

use std::{
    net::{SocketAddr, TcpListener, UdpSocket},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use phdfs_client::{Client, Config};
use phdfs_common::transport::{CertificateAuthority, Role, TlsFiles};
use phdfs_datanode::Datanode;
use phdfs_namenode::{Member, Namenode, Timing};
use phdfs_worker::Worker;
use tempfile::TempDir;

/// How long a test waits for something that should happen.
const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `condition` holds, and fails the test if it never does.
pub async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition().await {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Incompressible bytes that `seed` decides.
pub fn contents(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Short enough that tests see repair and expiry, long enough for a busy machine. What is deleted
/// is freed at once.
pub fn quick_timing() -> Timing {
    Timing {
        heartbeat: Duration::from_millis(50),
        dead_after: Duration::from_secs(2),
        repair_after: Duration::from_secs(2),
        lease: Duration::from_secs(4),
        pin_idle_after: Duration::from_secs(4),
        undo: Duration::ZERO,
        ..Timing::default()
    }
}

/// A node's config, and the node while it runs.
pub struct Host<C, N> {
    /// Changes take effect at the next start.
    pub config: C,
    node: Option<N>,
}

/// Nodes are numbered from 0. They stop when the cluster is dropped.
pub struct Cluster {
    /// The namenodes.
    pub namenodes: Vec<Host<phdfs_namenode::Config, Namenode>>,
    /// The datanodes, each with two disks.
    pub datanodes: Vec<Host<phdfs_datanode::Config, (Datanode, Worker)>>,
    dir: TempDir,
}

/// An address on a loopback host of the cluster's own, so that no other test can take its port
/// while its node is down.
fn free_address(host: [u8; 4]) -> SocketAddr {
    TcpListener::bind(SocketAddr::from((host, 0))).unwrap().local_addr().unwrap()
}

impl Cluster {
    /// One namenode and `datanodes` datanodes, with a default replication of up to 3.
    pub async fn start(datanodes: usize) -> Self {
        Self::start_with(1, datanodes, quick_timing()).await
    }

    /// A cluster of any shape.
    pub async fn start_with(namenodes: usize, datanodes: usize, timing: Timing) -> Self {
        let dir = TempDir::new().unwrap();
        let authority =
            CertificateAuthority::open_or_create(&dir.path().join("authority")).unwrap();
        let issue = |role, name: &str| {
            let files = TlsFiles::in_dir(&dir.path().join(name));
            authority.issue(role, name, &files).unwrap();
            files
        };
        let (a, b) = (fastrand::u8(1..), fastrand::u8(..));
        let listens: Vec<_> = (1..=namenodes).map(|n| free_address([127, a, b, n as u8])).collect();
        let addresses: Vec<_> = listens.iter().map(SocketAddr::to_string).collect();
        let members: Vec<_> = (1..)
            .zip(&addresses)
            .map(|(id, address)| Member { id, address: address.clone() })
            .collect();

        let namenode_hosts = (1..).zip(listens).map(|(id, listen)| {
            let name = format!("namenode-{id}");
            let (data, tls) = (dir.path().join(&name).join("data"), issue(Role::Namenode, &name));
            let mut config = phdfs_namenode::Config::new(id, listen, members.clone(), data, tls);
            config.default_replication = datanodes.clamp(1, 3) as u8;
            config.timing = timing.clone();
            Host { config, node: None }
        });
        let datanode_hosts = (1..=datanodes).map(|id| {
            let name = format!("datanode-{id}");
            let disks = ["disk-1", "disk-2"].map(|disk| dir.path().join(&name).join(disk)).into();
            let (listen, tls) =
                (free_address([127, a, b, 100 + id as u8]), issue(Role::Datanode, &name));
            Host {
                config: phdfs_datanode::Config::new(listen, addresses.clone(), disks, tls),
                node: None,
            }
        });
        let (namenodes, datanodes) = (namenode_hosts.collect(), datanode_hosts.collect());
        issue(Role::Admin, "admin");
        let client = format!(
            "namenodes = {addresses:?}\nmanifest_dir = 'manifests'\n[tls]\n\
             authority = 'admin/ca.pem'\ncertificate = 'admin/certificate.pem'\nkey = 'admin/key.pem'\n"
        );
        std::fs::write(dir.path().join("client.toml"), client).unwrap();
        let mut cluster = Self { namenodes, datanodes, dir };
        cluster.start_all().await;
        cluster
    }

    /// Starts the nodes that are down, and waits until the leader sees every datanode.
    pub async fn start_all(&mut self) {
        for number in 0..self.namenodes.len() {
            self.start_namenode(number).await;
        }
        for number in 0..self.datanodes.len() {
            self.start_datanode(number).await;
        }
        let client = self.client().await;
        wait_until("all datanodes are live", async || {
            let datanodes = client.status().await.unwrap().datanodes;
            datanodes.iter().filter(|node| node.is_live).count() == self.datanodes.len()
        })
        .await;
    }

    /// Stops every node.
    pub async fn stop_all(&mut self) {
        for number in 0..self.datanodes.len() {
            self.stop_datanode(number).await;
        }
        for number in 0..self.namenodes.len() {
            self.stop_namenode(number).await;
        }
    }

    /// Starts a namenode if it is down.
    pub async fn start_namenode(&mut self, number: usize) {
        if let Host { config, node: node @ None } = &mut self.namenodes[number] {
            *node = Some(Namenode::start(config.clone()).await.unwrap());
        }
    }

    /// Starts a datanode if it is down.
    pub async fn start_datanode(&mut self, number: usize) {
        if let Host { config, node: node @ None } = &mut self.datanodes[number] {
            let datanode = Datanode::start(config.clone()).await.unwrap();
            let worker = Worker::start(
                &config.namenodes,
                &config.tls,
                datanode.worker_dir(),
                datanode.slot_store(),
            )
            .await
            .unwrap();
            datanode.serve_manifests(worker.keeper());
            *node = Some((datanode, worker));
        }
    }

    /// Stops a namenode if it is up.
    pub async fn stop_namenode(&mut self, number: usize) {
        if let Some(node) = self.namenodes[number].node.take() {
            node.stop().await;
        }
    }

    /// Stops a datanode if it is up.
    pub async fn stop_datanode(&mut self, number: usize) {
        if let Some((node, worker)) = self.datanodes[number].node.take() {
            drop(worker);
            node.stop().await;
        }
    }

    /// Waits until a namenode cannot go on, and gives its reason.
    pub async fn namenode_failure(&self, number: usize) -> String {
        let failed = self.namenodes[number].node.as_ref().unwrap().failed();
        tokio::time::timeout(PATIENCE, failed).await.unwrap()
    }

    /// Starts a namenode with the next id, which waits to be added. Gives its id and address.
    pub async fn start_new_namenode(&mut self) -> (u64, String) {
        let mut config = self.namenodes.last().unwrap().config.clone();
        config.id += 1;
        config.listen = UdpSocket::bind((config.listen.ip(), 0)).unwrap().local_addr().unwrap();
        let (id, address) = (config.id, config.listen.to_string());
        config.members.push(Member { id, address: address.clone() });
        config.data_dir = self.dir().join(format!("namenode-{id}/data"));
        self.namenodes.push(Host { config, node: None });
        self.start_namenode(self.namenodes.len() - 1).await;
        (id, address)
    }

    /// The cluster's directory, with its `client.toml`. Tests may keep their own files in it.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The config of an admin's client.
    pub fn config(&self) -> Config {
        Config::load(self.dir().join("client.toml")).unwrap()
    }

    /// A new client, with empty caches.
    pub async fn client(&self) -> Client {
        Client::connect(self.config()).await.unwrap()
    }

    /// The replicas on one datanode's disks, by name.
    pub fn block_files(&self, datanode: usize) -> Vec<PathBuf> {
        let list =
            |dir: PathBuf| std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        let disks = self.datanodes[datanode].config.disks.iter();
        let mut files: Vec<_> =
            disks.flat_map(|disk| list(disk.join("blocks"))).flat_map(list).collect();
        files.sort_by(|a, b| a.file_name().cmp(&b.file_name()));
        files
    }

    /// The number of replicas on all datanodes' disks.
    pub fn replicas(&self) -> usize {
        (0..self.datanodes.len()).map(|datanode| self.block_files(datanode).len()).sum()
    }
}
