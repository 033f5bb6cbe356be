//! `init`.

use std::{collections::HashSet, path::PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use phdfs_cli::{Context, output::note};
use phdfs_common::{config, transport::Role};
use serde_json::json;

use crate::cluster::{Address, Folder, Node, NodeOptions, check_group_size};

/// Make a real cluster's certificates and configs, with one directory for each node
///
/// A host is a name, an IPv4 address or an IPv6 address in brackets. `:PORT` may follow it. Where a
/// node cannot bind the address at which it is reached, add `=IP[:PORT]`, the address to bind.
#[derive(Args)]
pub struct Init {
    /// Where they are written. An existing cluster is never overwritten
    #[arg(long)]
    dir: PathBuf,
    /// 1, 3 or 5 hosts, with commas or spaces between them. The default UDP port is 7700
    #[arg(long, value_name = "HOST", num_args = 1..)]
    #[arg(required_unless_present = "add", conflicts_with = "add")]
    namenodes: Vec<String>,
    /// One host for each datanode. The default TCP port is 7701
    #[arg(long, value_name = "HOST", num_args = 1..)]
    #[arg(required_unless_present = "add", conflicts_with = "add")]
    datanodes: Vec<String>,
    /// Make only the directory of one more namenode, for the running cluster that DIR holds
    #[arg(long, value_name = "HOST", group = "add", conflicts_with = "disks")]
    add_namenode: Option<String>,
    /// Likewise for one more datanode
    #[arg(long, value_name = "HOST", group = "add")]
    add_datanode: Option<String>,
    #[command(flatten)]
    options: NodeOptions,
}

fn addresses(lists: &[String], role: Role) -> Result<Vec<Address>> {
    let hosts = lists.iter().flat_map(|list| list.split(',')).flat_map(str::split_whitespace);
    hosts.map(|host| Address::parse(host, role)).collect()
}

impl Init {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let options = &self.options;
        let mut disks = HashSet::new();
        for disk in &options.disks {
            ensure!(disks.insert(disk), "--disks has {disk:?} twice");
        }
        match (&self.add_namenode, &self.add_datanode) {
            (Some(host), _) => return self.add(cx, Role::Namenode, host).await,
            (_, Some(host)) => return self.add(cx, Role::Datanode, host).await,
            _ => {}
        }
        let namenodes = addresses(&self.namenodes, Role::Namenode)?;
        let datanodes = addresses(&self.datanodes, Role::Datanode)?;
        check_group_size(namenodes.len())?;
        ensure!(!datanodes.is_empty(), "a cluster needs a datanode");
        let addresses = || namenodes.iter().chain(&datanodes).map(|address| &address.public);
        let mut seen = HashSet::new();
        for address in addresses() {
            ensure!(seen.insert(address), "two nodes have the address {address}");
        }
        check_hosts(&namenodes, &datanodes, options)?;
        let folder = Folder::new(&self.dir)?;
        folder.expect_no_cluster()?;
        config::save(&folder.client_config(), &folder.create(&namenodes, &datanodes, options)?)?;

        for (node, address) in Node::all(namenodes.len(), datanodes.len()).zip(addresses()) {
            print(cx, &folder, node, address)?;
        }
        let config = folder.client_config().display().to_string();
        let json = || json!({ "role": "client", "config": config });
        cx.out.row(json, format_args!("clients: phdfs status --config {config}"))?;
        cx.out.flush()?;
        if let few @ ..3 = datanodes.len() {
            note(format_args!(
                "New datasets get replication {few}. With more datanodes, raise \
                 `default_replication` in each namenode's config."
            ));
        }
        note("Copy each node's directory to its machine. client.toml with tls/ is the admin's.");
        note(format_args!("Keep {:?} private: it signs certificates.", folder.authority_dir()));
        Ok(())
    }

    async fn add(&self, cx: &Context, role: Role, host: &str) -> Result<()> {
        let (folder, address) = (Folder::new(&self.dir)?, Address::parse(host, role)?);
        let [node, peer] = folder.add(role, &address, &self.options).await?;
        let address = address.public;
        print(cx, &folder, node, &address)?;
        cx.out.flush()?;
        note(format_args!(
            "It has {peer}'s settings. Check them, copy its directory, and start it."
        ));
        if role == Role::Namenode {
            note(format_args!("Then: phdfs admin namenode add {} '{address}'", node.number));
        }
        Ok(())
    }
}

fn check_hosts(namenodes: &[Address], datanodes: &[Address], options: &NodeOptions) -> Result<()> {
    let all = || namenodes.iter().chain(datanodes);
    if let Some(local) = all().find(|address| address.is_loopback()) {
        let local = &local.public;
        ensure!(all().all(Address::is_loopback), "the nodes on other hosts cannot reach {local}");
    }
    if options.disks.iter().any(|disk| disk.is_absolute()) {
        let mut seen = HashSet::new();
        for host in datanodes.iter().map(Address::host) {
            ensure!(seen.insert(host), "two datanodes on {host} cannot share the same --disks");
        }
    }
    Ok(())
}

fn print(cx: &Context, folder: &Folder, node: Node, address: &str) -> Result<()> {
    let (role, config) = (node.role.as_str(), folder.node_config(node).display().to_string());
    cx.out.row(
        || json!({ "role": role, "address": address, "config": config }),
        format_args!("{address}: phdfs {role} --config {config}"),
    )
}
