//! Hosts on one machine: a network namespace for each, joined by a router that can drop packets.
//!
//! No namespace has a name. The kernel removes each with its last process, so runs cannot meet and
//! nothing is left behind, however a test ends.

use std::{
    fs::{self, File},
    io::Write,
    os::{
        fd::{AsFd, AsRawFd},
        unix::process::CommandExt,
    },
    process::{Command, Stdio},
    thread,
};

use rustix::{
    mount::{MountPropagationFlags, mount_change},
    process::{Signal, set_parent_process_death_signal},
    thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

/// Hosts are numbered from 0, and the test's own is the last.
pub struct Network {
    router: File,
    hosts: Vec<File>,
}

fn unshare(flags: UnshareFlags) {
    // SAFETY: only `FILES` is unsafe to unshare, and no caller asks for it.
    unsafe { unshare_unsafe(flags) }.expect("this test needs root, or `unshare --map-root-user`");
}

/// Runs `work` on a thread whose mounts and network, and those of all that it starts, are its own.
pub fn isolated<T: Send>(work: impl FnOnce() -> T + Send) -> thread::Result<T> {
    let isolate = || {
        unshare(UnshareFlags::NEWNS | UnshareFlags::NEWNET);
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(isolate).join())
}

/// Moves this thread to a new, empty network.
fn next_namespace() -> File {
    unshare(UnshareFlags::NEWNET);
    File::open("/proc/thread-self/ns/net").unwrap()
}

fn spawn_in(namespace: &File, command: &mut Command) {
    let namespace = namespace.try_clone().unwrap();
    let enter = move || {
        // Unlike closing its input, this also ends a process that is paused.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        Ok(move_into_link_name_space(namespace.as_fd(), None)?)
    };
    // SAFETY: the closure makes two system calls, and neither locks nor allocates.
    unsafe { command.pre_exec(enter) };
}

fn ip(namespace: &File, script: &str) {
    let mut command = Command::new("ip");
    spawn_in(namespace, command.args(["-batch", "-"]).stdin(Stdio::piped()));
    let mut ip = command.spawn().expect("this test needs iproute2");
    ip.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
    assert!(ip.wait().unwrap().success(), "ip failed at\n{script}");
}

pub fn address(host: usize) -> String {
    format!("10.0.{host}.2")
}

impl Network {
    /// Makes `others` hosts and one for this thread, which must be [`isolated`].
    pub fn new(others: usize) -> Self {
        let router = next_namespace();
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
        let hosts: Vec<_> = (0..=others).map(|_| next_namespace()).collect();
        for (host, namespace) in hosts.iter().enumerate() {
            let path = format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd());
            let (own, gateway) = (address(host), format!("10.0.{host}.1"));
            let routers_end = format!(
                "link add port{host} type veth peer name eth0 netns {path}
                 address add {gateway}/24 dev port{host}
                 link set port{host} up\n"
            );
            let hosts_end = format!(
                "address add {own}/24 dev eth0
                 link set eth0 up
                 link set lo up
                 route add default via {gateway}\n"
            );
            ip(&router, &routers_end);
            ip(namespace, &hosts_end);
        }
        Self { router, hosts }
    }

    /// Makes `command` run on a host, and end with this thread.
    pub fn place(&self, host: usize, command: &mut Command) {
        spawn_in(&self.hosts[host], command);
    }

    /// Starts or stops dropping, without a word, what goes from the first of each pair to the
    /// second. Cuts with different numbers may overlap.
    pub fn set_cut(&self, number: usize, links: &[(usize, usize)], is_cut: bool) {
        let verb = if is_cut { "add" } else { "delete" };
        let rule = |&(from, to): &(usize, usize)| {
            format!(
                "rule {verb} priority {} iif port{from} to {} blackhole\n",
                number + 1,
                address(to)
            )
        };
        ip(&self.router, &links.iter().map(rule).collect::<String>());
    }
}
