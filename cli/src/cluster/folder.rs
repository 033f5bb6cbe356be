//! A cluster's configs and certificates, as `init` and `dev` lay them out.
//!
//! ```text
//! authority/                      signs the certificates; no node needs it
//! client.toml  tls/               all that a client needs
//! namenode-1/  config.toml  tls/  all that a node needs, with relative paths, so that the
//! datanode-1/  config.toml  tls/  directory can be copied to any machine
//! ```

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use clap::Args;
use phdfs_common::{
    config,
    transport::{CertificateAuthority, Role, TlsFiles},
};
use phdfs_namenode::Member;

use super::Address;

const AUTHORITY: &str = "authority";
const CLIENT_CONFIG: &str = "client.toml";
const TLS: &str = "tls";
const DATA: &str = "data";
const USUAL_REPLICATION: usize = 3;

/// What a new cluster's configs say beside addresses.
#[derive(Args, Default)]
pub struct NodeOptions {
    /// One directory on each disk of every datanode [default: `data` beside its config]
    #[arg(long, value_name = "DIR", num_args = 1.., value_delimiter = ',')]
    pub disks: Vec<PathBuf>,
    /// Serve health and metrics on all of each node's addresses, not only on loopback
    #[arg(long)]
    pub remote_metrics: bool,
}

/// A node, numbered from 1 among those of its role. It shows as `datanode-2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    pub role: Role,
    pub number: usize,
}

impl Node {
    /// The nodes of a cluster, namenodes first.
    pub fn all(namenodes: usize, datanodes: usize) -> impl Iterator<Item = Self> {
        let numbered = |role, nodes| (1..=nodes).map(move |number| Self { role, number });
        numbered(Role::Namenode, namenodes).chain(numbered(Role::Datanode, datanodes))
    }

    pub(super) fn named(name: &str) -> Option<Self> {
        let (role, number) = name.split_once('-')?;
        let role = [Role::Namenode, Role::Datanode].into_iter().find(|r| r.as_str() == role)?;
        Some(Self { role, number: number.parse().ok()? })
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.role.as_str(), self.number)
    }
}

/// The directory that holds them all.
pub struct Folder(PathBuf);

impl Folder {
    pub fn new(dir: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(dir)?.components().collect()))
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn authority_dir(&self) -> PathBuf {
        self.0.join(AUTHORITY)
    }

    pub fn client_config(&self) -> PathBuf {
        self.0.join(CLIENT_CONFIG)
    }

    pub fn node_dir(&self, node: Node) -> PathBuf {
        self.0.join(node.to_string())
    }

    pub fn node_config(&self, node: Node) -> PathBuf {
        self.node_dir(node).join("config.toml")
    }

    pub fn node_log(&self, node: Node) -> PathBuf {
        self.node_dir(node).join("log")
    }

    /// The nodes that have a directory here.
    pub fn nodes(&self) -> Vec<Node> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter_map(|entry| Node::named(entry.file_name().to_str()?)).collect()
    }

    /// Refuses a directory in which making a cluster would replace anything.
    pub fn expect_no_cluster(&self) -> Result<()> {
        let own = [CLIENT_CONFIG, AUTHORITY, TLS].map(|name| self.0.join(name));
        let nodes = self.nodes().into_iter().map(|node| self.node_dir(node));
        match own.into_iter().chain(nodes).find(|path| path.symlink_metadata().is_ok()) {
            Some(path) => bail!("{path:?} exists, and is never overwritten; choose another --dir"),
            None => Ok(()),
        }
    }

    /// Writes a node's key and certificate, and gives their paths from its own directory.
    pub(super) fn certify(&self, node: Node) -> Result<TlsFiles> {
        let authority = CertificateAuthority::open_or_create(&self.authority_dir())?;
        let files = TlsFiles::in_dir(&self.node_dir(node).join(TLS));
        authority.issue(node.role, &node.to_string(), &files)?;
        Ok(TlsFiles::in_dir(TLS.as_ref()))
    }

    /// Gives a config and certificate to each node that has none. Also certifies the client, and
    /// gives the config that it would have.
    pub fn create(
        &self,
        namenodes: &[Address],
        datanodes: &[Address],
        NodeOptions { disks, remote_metrics }: &NodeOptions,
    ) -> Result<toml::Table> {
        let authority = CertificateAuthority::open_or_create(&self.authority_dir())?;
        let tls = TlsFiles::in_dir(TLS.as_ref());
        let public: Vec<String> = namenodes.iter().map(|node| node.public.clone()).collect();
        let addresses = namenodes.iter().chain(datanodes);
        for (node, address) in Node::all(namenodes.len(), datanodes.len()).zip(addresses) {
            let path = self.node_config(node);
            if path.exists() {
                continue;
            }
            let (listen, tls) = (address.listen, self.certify(node)?);
            let http_listen = address.http(*remote_metrics);
            if node.role == Role::Namenode {
                let members = (1..).zip(public.clone()).map(|(id, address)| Member { id, address });
                let (id, members) = (node.number as u64, members.collect());
                let mut own = phdfs_namenode::Config::new(id, listen, members, DATA.into(), tls);
                own.default_replication = datanodes.len().min(USUAL_REPLICATION) as u8;
                own.http_listen = http_listen;
                config::save(&path, &own)?;
            } else {
                let disks = if disks.is_empty() { vec![DATA.into()] } else { disks.clone() };
                let mut own = phdfs_datanode::Config::new(listen, public.clone(), disks, tls);
                (own.advertise, own.http_listen) = (address.advertised(), http_listen);
                config::save(&path, &own)?;
            }
        }
        let files = TlsFiles::in_dir(&self.0.join(TLS));
        if !files.certificate.exists() {
            authority.issue(Role::Admin, "admin", &files)?;
        }
        let tls = toml::Value::try_from(tls)?;
        Ok(toml::Table::from_iter([("namenodes".into(), public.into()), ("tls".into(), tls)]))
    }
}

/// Refuses a number of namenodes that cannot be a group, or that gains nothing over one fewer.
pub fn check_group_size(namenodes: usize) -> Result<()> {
    ensure!([1, 3, 5].contains(&namenodes), "a cluster has 1, 3 or 5 namenodes, not {namenodes}");
    Ok(())
}
