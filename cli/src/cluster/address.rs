//! A node's address, as an admin writes it.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, bail};
use phdfs_common::transport::Role;

const NAMENODE_PORT: u16 = 7700;
const DATANODE_PORT: u16 = 7701;
const HINT: &str = "write it as host or host:port, such as node1, 10.0.0.1:7700 or [fd00::1]:7700";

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

impl Address {
    /// Reads `HOST[:PORT][=IP[:PORT]]`, where what follows `=` is the address to bind. Without that,
    /// an IP address is bound as it is. A name may resolve otherwise on the node's own machine, or
    /// to either family, so that node binds all its addresses.
    pub fn parse(text: &str, role: Role) -> Result<Self> {
        let usual_port = if role == Role::Namenode { NAMENODE_PORT } else { DATANODE_PORT };
        Self::parse_with(&text.to_ascii_lowercase(), usual_port)
            .with_context(|| format!("{text:?} is not the address of a {}", role.as_str()))
    }

    fn parse_with(text: &str, usual_port: u16) -> Result<Self> {
        let (public, bound) = text.split_once('=').map_or((text, None), |(a, b)| (a, Some(b)));
        let mut address = host_and_port(public, usual_port)?;
        if address.as_ip().is_some_and(|at| at.ip().is_unspecified()) {
            bail!("give the address at which others reach it");
        }
        if let Some(bound) = bound {
            let bound = host_and_port(bound, address.listen.port())?;
            address.listen = bound.as_ip().context("what follows `=` is the IP address to bind")?;
        }
        Ok(address)
    }

    /// The public address, unless its host is a name.
    fn as_ip(&self) -> Option<SocketAddr> {
        self.public.parse().ok()
    }

    /// The public address without its port.
    pub fn host(&self) -> &str {
        self.public.rsplit_once(':').map_or(self.public.as_str(), |(host, _)| host)
    }

    /// Whether only its own machine can reach it.
    pub fn is_loopback(&self) -> bool {
        self.as_ip().is_some_and(|at| at.ip().is_loopback())
    }

    /// The node's `http_listen`.
    pub fn http(&self, is_remote: bool) -> Option<SocketAddr> {
        is_remote.then_some((Ipv6Addr::UNSPECIFIED, self.listen.port()).into())
    }

    /// The address that a datanode must state, because it is not the one that it binds.
    pub fn advertised(&self) -> Option<String> {
        (self.public != self.listen.to_string()).then(|| self.public.clone())
    }
}

fn host_and_port(text: &str, usual_port: u16) -> Result<Address> {
    let (text, is_ipv6) = (text.trim(), |text: &str| text.parse::<Ipv6Addr>().is_ok());
    let (host, port) = match text.rsplit_once(':') {
        Some((before, _)) if is_ipv6(before) => {
            bail!("its end could be a port; put the IPv6 address in brackets, as in [fd00::1]:7700")
        }
        Some((host, port)) if !text.ends_with(']') && !is_ipv6(text) => {
            (host, port.parse().ok().filter(|&port| port != 0).context(HINT)?)
        }
        _ => (text, usual_port),
    };
    let is_name_char = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    // With only digits, it is a mistyped IP address.
    let is_name =
        host.chars().all(is_name_char) && host.contains(|c: char| c.is_ascii_alphabetic());
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    match bare.parse() {
        Ok(ip) => Ok(SocketAddr::new(ip, port).into()),
        Err(_) if host == "localhost" => Ok(SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()),
        Err(_) if is_name => {
            let listen = (Ipv6Addr::UNSPECIFIED, port).into();
            Ok(Address { public: format!("{host}:{port}"), listen })
        }
        Err(_) => bail!(HINT),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_binds_what_it_is_told_or_its_ip_address_or_for_a_name_all_addresses() {
        for (text, public, listen) in [
            ("10.0.0.7:80", "10.0.0.7:80", "10.0.0.7:80"),
            ("10.0.0.7", "10.0.0.7:7701", "10.0.0.7:7701"),
            ("[FD00::1]:80", "[fd00::1]:80", "[fd00::1]:80"),
            ("[fd00::1:80]", "[fd00::1:80]:7701", "[fd00::1:80]:7701"),
            ("fd00::1", "[fd00::1]:7701", "[fd00::1]:7701"),
            (" localhost:80 ", "127.0.0.1:80", "127.0.0.1:80"),
            ("Node-1.example:80", "node-1.example:80", "[::]:80"),
            ("node1", "node1:7701", "[::]:7701"),
            ("node1:80=10.0.0.7", "node1:80", "10.0.0.7:80"),
            ("192.0.2.1=0.0.0.0:80", "192.0.2.1:7701", "0.0.0.0:80"),
            ("node1=[::]", "node1:7701", "[::]:7701"),
        ] {
            let address = Address::parse(text, Role::Datanode).unwrap();
            assert_eq!((&*address.public, &*address.listen.to_string()), (public, listen));
            assert_eq!(address.advertised().as_deref(), (public != listen).then_some(public));
        }
    }

    #[test]
    fn an_address_that_nobody_could_dial_or_that_reads_two_ways_is_refused() {
        let texts = "node: :1 node:0 node:70000 0.0.0.0:1 [::] udp://a:1 10.0.0.256 7700 a:1:2 \
                     fd00::1:7700 [fd00::1 [node]:1 a=b a= =10.0.0.1";
        for text in texts.split(' ') {
            assert!(Address::parse(text, Role::Namenode).is_err(), "{text}");
        }
    }
}
