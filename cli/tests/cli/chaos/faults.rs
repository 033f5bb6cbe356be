//! The faults, and when they come. Every seed has every kind, in its own order, and they overlap.
//!
//! Any number of nodes may be down or cut off, since that must cost nothing but time. Damage is
//! kept to what a cluster promises to survive: it is done on two datanodes at most.

use std::{
    collections::HashMap,
    fs::{self, File},
    os::unix::fs::FileExt,
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use rustix::process::Signal;

use super::site::{CLIENTS, DATANODES, GATEWAY, NAMENODES, NODES, Site, name};

/// From less than it takes to notice a fault to more than it takes to start repairing.
const FAULT_LASTS_MS: std::ops::Range<u64> = 500..3500;
const FAULTS_IN_A_WAVE: usize = 4;
const REPLICAS_DAMAGED_AT_ONCE: usize = 12;

#[derive(Clone, Copy, Debug)]
enum Kind {
    KillLeader,
    KillDatanode,
    KillGateway,
    KillAll,
    PauseLeader,
    PauseDatanode,
    /// From the other namenodes only, so that clients and datanodes go on asking it.
    CutOffLeader,
    /// Into two random sides, in one direction or both.
    Partition,
    FlipBits,
    Truncate,
    FillDatanode,
    FillNamenode,
}

impl Kind {
    /// The time until the next fault. Without room for an election, clients would get nothing done.
    fn gap_ms(self) -> u64 {
        match self {
            Self::KillAll | Self::CutOffLeader => 3500,
            Self::KillLeader | Self::PauseLeader => 2000,
            _ => 500,
        }
    }
}

#[derive(Debug)]
enum Fault {
    Kill(Vec<usize>),
    Pause(usize),
    Cut(Vec<(usize, usize)>),
    Damage { node: usize, truncates: bool },
    Fill(usize),
}

pub struct Faults<'a> {
    site: &'a mut Site,
    random: Rng,
    damaged_replicas: usize,
    /// The namenodes that have a reason to stop.
    were_full: Vec<usize>,
}

impl<'a> Faults<'a> {
    pub fn new(site: &'a mut Site, random: Rng) -> Self {
        Self { site, random, damaged_replicas: 0, were_full: Vec::new() }
    }

    /// Returns when the last fault is over and all nodes run. `leader` gives the last one known.
    /// `progress` waits until the clients have got on, which on a busy machine takes its time.
    pub fn inflict(mut self, leader: impl Fn() -> usize, progress: impl Fn()) {
        use Kind::*;
        let mut kinds = [
            KillLeader,
            KillDatanode,
            KillGateway,
            KillAll,
            PauseLeader,
            PauseDatanode,
            CutOffLeader,
            Partition,
            FlipBits,
            Truncate,
            FillDatanode,
            FillNamenode,
        ];
        self.random.shuffle(&mut kinds);
        for wave in kinds.chunks(FAULTS_IN_A_WAVE) {
            progress();
            self.wave(wave, &leader);
        }
        assert!(self.damaged_replicas > 0, "no replica was damaged");
    }

    fn wave(&mut self, kinds: &[Kind], leader: &impl Fn() -> usize) {
        let (mut events, mut start_ms) = (Vec::new(), 0);
        for (number, &kind) in kinds.iter().enumerate() {
            let lasts_ms = match kind {
                Kind::KillAll => self.random.u64(100..1000),
                // Until it has a successor that has changed something.
                Kind::CutOffLeader => kind.gap_ms(),
                _ => self.random.u64(FAULT_LASTS_MS),
            };
            events.extend([(start_ms, number), (start_ms + lasts_ms, number)]);
            start_ms += kind.gap_ms();
        }
        events.sort_unstable();
        let (start, mut active) = (Instant::now(), HashMap::new());
        for (ms, number) in events {
            thread::sleep(Duration::from_millis(ms).saturating_sub(start.elapsed()));
            self.restart_the_stopped();
            if let Some(fault) = active.remove(&number) {
                println!("{ms:>6} ms: the end of {:?}", kinds[number]);
                self.lift(number, &fault);
            } else {
                let fault = self.aim(kinds[number], leader());
                println!("{ms:>6} ms: {:?}, {fault:?}", kinds[number]);
                self.strike(number, &fault);
                active.insert(number, fault);
            }
        }
    }

    /// As a supervisor would. Only a namenode whose disk has been full may stop by itself.
    fn restart_the_stopped(&mut self) {
        for node in NODES {
            if self.site.has_exited(node) {
                assert!(self.were_full.contains(&node), "{} stopped by itself", name(node));
                self.site.kill(node);
                self.site.revive(node);
            }
        }
    }

    fn aim(&mut self, kind: Kind, leader: usize) -> Fault {
        let datanode = self.random.usize(DATANODES);
        match kind {
            Kind::KillLeader => Fault::Kill(vec![leader]),
            Kind::KillDatanode => Fault::Kill(vec![datanode]),
            Kind::KillGateway => Fault::Kill(vec![GATEWAY]),
            Kind::KillAll => Fault::Kill((0..=GATEWAY).collect()),
            Kind::PauseLeader => Fault::Pause(leader),
            Kind::PauseDatanode => Fault::Pause(datanode),
            Kind::CutOffLeader => {
                let others = NAMENODES.filter(|&other| other != leader);
                Fault::Cut(others.flat_map(|other| [(leader, other), (other, leader)]).collect())
            }
            Kind::Partition => {
                let mut hosts: Vec<_> = (0..=CLIENTS).collect();
                self.random.shuffle(&mut hosts);
                let (left, right) = hosts.split_at(self.random.usize(1..=hosts.len() / 2));
                let mut links: Vec<_> =
                    left.iter().flat_map(|&a| right.iter().map(move |&b| (a, b))).collect();
                if self.random.bool() {
                    links.extend(links.clone().into_iter().map(|(a, b)| (b, a)));
                }
                Fault::Cut(links)
            }
            Kind::FlipBits => Fault::Damage { node: datanode, truncates: false },
            Kind::Truncate => Fault::Damage { node: datanode, truncates: true },
            Kind::FillDatanode => Fault::Fill(datanode),
            Kind::FillNamenode => Fault::Fill(self.random.usize(NAMENODES)),
        }
    }

    fn strike(&mut self, number: usize, fault: &Fault) {
        match *fault {
            Fault::Kill(ref nodes) => nodes.iter().for_each(|&node| self.site.kill(node)),
            Fault::Pause(node) => self.site.signal(node, Signal::STOP),
            Fault::Cut(ref links) => self.site.network.set_cut(number, links, true),
            Fault::Damage { node, truncates } => self.damage(node, truncates),
            Fault::Fill(node) => {
                self.were_full.extend(NAMENODES.contains(&node).then_some(node));
                self.site.fill_disk(node);
            }
        }
    }

    fn lift(&mut self, number: usize, fault: &Fault) {
        match *fault {
            Fault::Kill(ref nodes) => nodes.iter().for_each(|&node| self.site.revive(node)),
            Fault::Pause(node) => self.site.signal(node, Signal::CONT),
            Fault::Cut(ref links) => self.site.network.set_cut(number, links, false),
            Fault::Damage { .. } => {}
            Fault::Fill(node) => {
                self.site.free_disk(node);
                // It may be just about to stop, after the last look.
                if NAMENODES.contains(&node) {
                    self.site.kill(node);
                    self.site.revive(node);
                }
            }
        }
    }

    fn damage(&mut self, node: usize, truncates: bool) {
        // The number of draws depends on the blocks, and must not change the faults that follow.
        let mut random = self.random.fork();
        let disk = self.site.path(node, "data");
        let files = self.site.replicas().into_values().flatten();
        let files: Vec<_> = files.filter(|file| file.starts_with(&disk)).collect();
        for _ in 0..REPLICAS_DAMAGED_AT_ONCE {
            let Some(path) = random.choice(&files) else { return };
            // Its datanode may have just deleted it.
            let (Ok(bytes), Ok(file)) = (fs::read(path), File::options().write(true).open(path))
            else {
                continue;
            };
            if bytes.is_empty() {
                continue;
            }
            self.damaged_replicas += 1;
            let at = random.usize(..bytes.len());
            if truncates {
                file.set_len(at as u64).unwrap();
            } else {
                file.write_all_at(&[bytes[at] ^ (1 << random.u8(..8))], at as u64).unwrap();
            }
        }
    }
}
