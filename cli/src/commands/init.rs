//! `init`.

use std::{collections::HashSet, path::PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use phdfs_common::config;
use serde_json::json;

use crate::{
    cluster::{Address, Folder, Node, check_group_size},
    context::Context,
    output::note,
};

/// Make a real cluster's certificates and configs, with one directory for each node
#[derive(Args)]
pub struct Init {
    /// Where they are written. An existing cluster is never overwritten
    #[arg(long)]
    dir: PathBuf,
    /// 1, 3 or 5 addresses, with commas or spaces between them. The ports are UDP
    #[arg(long, alias = "namenode", value_name = "HOST:PORT")]
    #[arg(required = true, num_args = 1.., value_delimiter = ',')]
    namenodes: Vec<Address>,
    /// One address for each datanode
    #[arg(long, alias = "datanode", value_name = "HOST:PORT")]
    #[arg(required = true, num_args = 1.., value_delimiter = ',')]
    datanodes: Vec<Address>,
}

impl Init {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let Self { dir, namenodes, datanodes } = &self;
        check_group_size(namenodes.len())?;
        let addresses = || namenodes.iter().chain(datanodes).map(|address| &address.public);
        let mut seen = HashSet::new();
        for address in addresses() {
            ensure!(seen.insert(address), "two nodes have the address {address}");
        }
        let folder = Folder::new(dir)?;
        folder.expect_no_cluster()?;
        config::save(&folder.client_config(), &folder.create(namenodes, datanodes)?)?;

        for (node, address) in Node::all(namenodes.len(), datanodes.len()).zip(addresses()) {
            let (role, config) = (node.role.as_str(), folder.node_config(node));
            let config = config.display().to_string();
            cx.out.row(
                || json!({ "role": role, "address": address, "config": config }),
                format_args!("{address}: phdfs {role} --config {config}"),
            )?;
        }
        let config = folder.client_config().display().to_string();
        let json = || json!({ "role": "client", "config": config });
        cx.out.row(json, format_args!("clients: phdfs status --config {config}"))?;
        note("Copy each node's directory to its machine, and client.toml with tls/ to clients.");
        note(format_args!("Keep {:?} private: it signs certificates.", folder.authority_dir()));
        Ok(())
    }
}
