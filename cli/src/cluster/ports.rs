//! Loopback ports for a local cluster: those in its configs if they are free, and otherwise others.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    ops::Range,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use phdfs_cli::output::Excerpt;
use phdfs_common::{config, transport::Role};
use serde::{Serialize, de::DeserializeOwned};

use super::{Address, Folder, Node};

/// Below the ports that the system hands to outgoing connections, so that no client takes one
/// before its node has started, or while it is down.
const PORTS: Range<u16> = 10_000..32_000;
const ATTEMPTS: usize = 1000;

/// A config as it is written, with its relative paths left so.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<T> {
    Ok(config::load(path).map_err(Excerpt::new)?.0)
}

/// Finds a free address for each node.
pub fn choose(folder: &Folder, nodes: &[Node]) -> Result<Vec<Address>> {
    let kept = nodes.iter().map(|&node| {
        let address = configured(folder, node)?;
        Ok(address.and_then(bind))
    });
    // All stay bound until the last is found, so no two are the same.
    let kept: Vec<Option<UdpSocket>> = kept.collect::<Result<_>>()?;
    let sockets = kept.into_iter().map(|socket| socket.map_or_else(bind_any, Ok));
    let sockets: Vec<UdpSocket> = sockets.collect::<Result<_>>()?;
    sockets.iter().map(|socket| Ok(socket.local_addr()?.into())).collect()
}

fn configured(folder: &Folder, node: Node) -> Result<Option<SocketAddr>> {
    let path = folder.node_config(node);
    let listen = match node.role {
        _ if !path.exists() => return Ok(None),
        Role::Namenode => load::<phdfs_namenode::Config>(&path)?.listen,
        _ => load::<phdfs_datanode::Config>(&path)?.listen,
    };
    ensure!(
        listen.ip().is_loopback(),
        "{path:?} listens on {listen}, and `dev` runs only loopback clusters; \
         start that node with `phdfs {} --config`",
        node.role.as_str()
    );
    Ok(Some(listen))
}

/// A namenode needs both kinds of port, since it also serves HTTP.
fn bind(address: SocketAddr) -> Option<UdpSocket> {
    TcpListener::bind(address).and_then(|_| UdpSocket::bind(address)).ok()
}

fn bind_any() -> Result<UdpSocket> {
    let bind = |_| bind((Ipv4Addr::LOCALHOST, fastrand::u16(PORTS)).into());
    (0..ATTEMPTS).find_map(bind).context("found no free port on 127.0.0.1")
}

/// Puts the addresses in a node's config, and keeps its other settings.
pub fn assign(folder: &Folder, node: Node, own: &Address, namenodes: &[Address]) -> Result<()> {
    let path = folder.node_config(node);
    let namenodes = namenodes.iter().map(|address| address.public.clone());
    if node.role == Role::Namenode {
        return edit(&path, |config: &mut phdfs_namenode::Config| {
            config.listen = own.listen;
            config.members.iter_mut().zip(namenodes).for_each(|(member, at)| member.address = at);
        });
    }
    edit(&path, |config: &mut phdfs_datanode::Config| {
        (config.listen, config.namenodes) = (own.listen, namenodes.collect());
    })
}

/// Rewrites a config only if `change` alters it, since rewriting loses its comments.
pub fn edit<T>(path: &Path, change: impl FnOnce(&mut T)) -> Result<()>
where
    T: Serialize + DeserializeOwned,
{
    let mut config: T = load(path)?;
    let before = toml::to_string(&config)?;
    change(&mut config);
    if toml::to_string(&config)? != before {
        config::save(path, &config)?;
    }
    Ok(())
}
