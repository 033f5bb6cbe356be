//! The directory of one more node, for a cluster that is running.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use phdfs_cli::output::Excerpt;
use phdfs_client::{Client, ClusterStatus, Config};
use phdfs_common::{config, transport::Role};
use phdfs_namenode::Member;

use super::{Address, Folder, Node, NodeOptions, ports};

impl Folder {
    /// Gives the new node, and the one whose settings it has taken: the newest of its role.
    pub async fn add(
        &self,
        role: Role,
        address: &Address,
        options: &NodeOptions,
    ) -> Result<[Node; 2]> {
        // With no authority, one would be made, and with it another cluster.
        let authority = self.authority_dir();
        ensure!(authority.join("ca.pem").exists(), "{authority:?} is needed to certify the node");
        let peers = self.nodes().into_iter().filter(|node| node.role == role);
        let template = peers.max_by_key(|node| node.number).with_context(|| {
            format!("{:?} holds no {} whose settings to take", self.dir(), role.as_str())
        })?;
        // The cluster knows its members, of which the directory may be out of date.
        let client = Config::load(self.client_config()).map_err(Excerpt::new)?;
        let ClusterStatus { namenodes, datanodes, .. } =
            Client::connect(client).await?.status().await?;
        let reached: Vec<_> = namenodes.iter().map(|node| node.address.clone()).collect();
        let live = datanodes.iter().filter(|node| node.is_live).map(|node| &node.address);
        ensure!(
            !reached.iter().chain(live).any(|taken| *taken == address.public),
            "a node of the cluster has the address {}",
            address.public
        );
        // Its directory may have been made already, and the node not yet started.
        for node in self.nodes().into_iter().filter(|node| node.role == role) {
            let is_there = self.public_address(node)?.as_ref() == Some(&address.public);
            let dir = self.node_dir(node);
            ensure!(
                !is_there,
                "{dir:?} has that address; use it, or remove it if its node is gone"
            );
        }
        let last = match role {
            Role::Namenode => namenodes.iter().map(|node| node.id as usize).max(),
            _ => datanodes.iter().filter_map(|node| Some(Node::named(&node.name)?.number)).max(),
        };
        let node = Node { role, number: template.number.max(last.unwrap_or(0)) + 1 };
        let http_listen = |inherited: Option<SocketAddr>| {
            let is_remote = inherited.is_some_and(|at| at.ip().is_unspecified());
            address.http(is_remote || options.remote_metrics)
        };

        if role == Role::Namenode {
            let mut own: phdfs_namenode::Config = ports::load(&self.node_config(template))?;
            (own.id, own.listen) = (node.number as u64, address.listen);
            (own.http_listen, own.tls) = (http_listen(own.http_listen), self.certify(node)?);
            let members = namenodes.into_iter().map(|m| Member { id: m.id, address: m.address });
            let new = Member { id: own.id, address: address.public.clone() };
            own.members = members.chain([new]).collect();
            config::save(&self.node_config(node), &own)?;
            ports::edit(&self.client_config(), |client: &mut toml::Table| {
                if let Some(toml::Value::Array(listed)) = client.get_mut("namenodes") {
                    let new = toml::Value::from(address.public.as_str());
                    listed.retain(|old| *old != new);
                    listed.push(new);
                }
            })?;
        } else {
            let mut own: phdfs_datanode::Config = ports::load(&self.node_config(template))?;
            (own.listen, own.advertise) = (address.listen, address.advertised());
            (own.http_listen, own.tls) = (http_listen(own.http_listen), self.certify(node)?);
            own.namenodes = reached;
            if !options.disks.is_empty() {
                own.disks = options.disks.clone();
            }
            config::save(&self.node_config(node), &own)?;
        }
        Ok([node, template])
    }

    fn public_address(&self, node: Node) -> Result<Option<String>> {
        let path = self.node_config(node);
        if node.role == Role::Namenode {
            let phdfs_namenode::Config { id, members, .. } = ports::load(&path)?;
            return Ok(members.into_iter().find(|m| m.id == id).map(|m| m.address));
        }
        let phdfs_datanode::Config { advertise, listen, .. } = ports::load(&path)?;
        Ok(advertise.or(Some(listen.to_string())))
    }
}
