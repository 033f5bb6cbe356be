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
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use phdfs_common::{
    config,
    transport::{CertificateAuthority, Role, TlsFiles},
};
use phdfs_namenode::Member;

const AUTHORITY: &str = "authority";
const CLIENT_CONFIG: &str = "client.toml";
const TLS: &str = "tls";
const DATA: &str = "data";
const USUAL_REPLICATION: usize = 3;

/// Where others reach a node, and what it binds for that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub public: String,
    pub listen: SocketAddr,
}

impl From<SocketAddr> for Address {
    fn from(listen: SocketAddr) -> Self {
        Self { public: listen.to_string(), listen }
    }
}

/// Reads `host:port`. A name may resolve otherwise on the node's own machine, so that node binds
/// all its IPv4 addresses.
impl FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const HINT: &str = "write it as host:port, such as node1:7700 or [fd00::1]:7700";
        let text = text.trim().to_ascii_lowercase();
        let (host, port) = text.rsplit_once(':').context(HINT)?;
        let port = port.parse().ok().filter(|&port| port != 0).context(HINT)?;
        if let Ok(address) = text.parse::<SocketAddr>() {
            ensure!(!address.ip().is_unspecified(), "give the address at which others reach it");
            return Ok(address.into());
        }
        if host == "localhost" {
            return Ok(SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into());
        }
        let is_name_char = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        ensure!(!host.is_empty() && host.chars().all(is_name_char), HINT);
        Ok(Self { listen: (Ipv4Addr::UNSPECIFIED, port).into(), public: text })
    }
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

    fn named(name: &str) -> Option<Self> {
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

    /// Gives a config and certificate to each node that has none. Also certifies the client, and
    /// gives the config that it would have.
    pub fn create(&self, namenodes: &[Address], datanodes: &[Address]) -> Result<toml::Table> {
        let authority = CertificateAuthority::open_or_create(&self.authority_dir())?;
        let tls = TlsFiles::in_dir(TLS.as_ref());
        let public: Vec<String> = namenodes.iter().map(|node| node.public.clone()).collect();
        let addresses = namenodes.iter().chain(datanodes);
        for (node, address) in Node::all(namenodes.len(), datanodes.len()).zip(addresses) {
            let path = self.node_config(node);
            if path.exists() {
                continue;
            }
            let files = TlsFiles::in_dir(&self.node_dir(node).join(TLS));
            authority.issue(node.role, &node.to_string(), &files)?;
            let (listen, tls) = (address.listen, tls.clone());
            if node.role == Role::Namenode {
                let members = (1..).zip(public.clone()).map(|(id, address)| Member { id, address });
                let (id, members) = (node.number as u64, members.collect());
                let mut own = phdfs_namenode::Config::new(id, listen, members, DATA.into(), tls);
                own.default_replication = datanodes.len().min(USUAL_REPLICATION) as u8;
                config::save(&path, &own)?;
            } else {
                let disks = vec![DATA.into()];
                let mut own = phdfs_datanode::Config::new(listen, public.clone(), disks, tls);
                own.advertise = listen.ip().is_unspecified().then(|| address.public.clone());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_binds_its_ip_address_or_for_a_name_all_addresses() {
        for (text, public, listen) in [
            ("10.0.0.7:7700", "10.0.0.7:7700", "10.0.0.7:7700"),
            ("[FD00::1]:7700", "[fd00::1]:7700", "[fd00::1]:7700"),
            (" localhost:80 ", "127.0.0.1:80", "127.0.0.1:80"),
            ("Node-1.example:7700", "node-1.example:7700", "0.0.0.0:7700"),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!((&*address.public, &*address.listen.to_string()), (public, listen));
        }
    }

    #[test]
    fn an_address_that_nobody_could_dial_is_refused() {
        for text in ["node", "node:", ":1", "node:0", "node:70000", "0.0.0.0:1", "::1", "udp://a:1"]
        {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
