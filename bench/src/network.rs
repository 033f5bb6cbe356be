//! Two network namespaces, one for servers and one for clients, joined by veth links at MTU 1500.
//!
//! A namespace belongs to a thread and passes to what it starts. Neither has a name, so both end
//! with their last process. A client in the servers' namespace reaches them over loopback.

use std::{
    fs::File,
    net::Ipv4Addr,
    os::fd::{AsFd, AsRawFd},
    process::Command,
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::{Deserialize, Serialize};

use crate::process;

/// What lies between a client and its servers.
#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Link {
    Loopback,
    /// A veth pair between two network namespaces
    Mtu1500,
}

impl Link {
    pub fn name(self) -> &'static str {
        match self {
            Self::Loopback => "loopback",
            Self::Mtu1500 => "MTU 1500",
        }
    }
}

/// While it lives, its thread is in the servers' namespace.
pub struct Network {
    outside: File,
    servers: File,
    clients: File,
}

fn current() -> Result<File> {
    Ok(File::open("/proc/thread-self/ns/net")?)
}

fn enter(namespace: &File) -> Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}

fn enter_new() -> Result<File> {
    // SAFETY: only unsharing the table of open files can break what other threads rely on.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context("network namespaces take root")?;
    run("ip link set lo up")?;
    current()
}

fn run(line: &str) -> Result<()> {
    let mut words = line.split(' ');
    process::run(Command::new(words.next().unwrap_or_default()).args(words)).map(drop)
}

impl Network {
    pub fn enter(links: u8) -> Result<Self> {
        let network = Self { outside: current()?, clients: enter_new()?, servers: enter_new()? };
        (0..links).try_for_each(|link| network.connect(link, &network.clients))?;
        Ok(network)
    }

    /// Joins a namespace to that of the servers, and leaves this thread in the latter.
    fn connect(&self, link: u8, clients: &File) -> Result<()> {
        let path = format!("/proc/{}/fd/{}", std::process::id(), clients.as_raw_fd());
        enter(&self.servers)?;
        run(&format!("ip link add veth{link} type veth peer name veth{link} netns {path}"))?;
        for (namespace, end) in [(clients, 2), (&self.servers, 1)] {
            enter(namespace)?;
            run(&format!("ip address add 10.77.{link}.{end}/24 dev veth{link}"))?;
            run(&format!("ip link set veth{link} mtu 1500 up"))?;
        }
        Ok(())
    }

    /// The servers' end of a link.
    pub fn address(&self, link: u8) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, link, 1)
    }

    /// Moves this thread for good to a client's machine of its own, at the far end of a new `link`.
    pub fn enter_new_machine(&self, link: u8) -> Result<()> {
        let machine = enter_new()?;
        self.connect(link, &machine)?;
        enter(&machine)?;
        run(&format!("ip route add default via {}", self.address(link)))
    }

    /// Limits what servers send over a link.
    pub fn cap(&self, link: u8, megabits: u32) -> Result<()> {
        run(&format!(
            "tc qdisc add dev veth{link} root tbf rate {megabits}mbit burst 256kb latency 20ms"
        ))
    }

    /// Runs `work`, and whatever it starts, as a client at the far end of `link`.
    pub fn over<T>(&self, link: Link, work: impl FnOnce() -> Result<T>) -> Result<T> {
        enter(if link == Link::Loopback { &self.servers } else { &self.clients })?;
        let outcome = work();
        enter(&self.servers).and(outcome)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = enter(&self.outside);
    }
}
