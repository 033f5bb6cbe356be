//! The measurements, and their targets.

mod by_path;
mod class_mix;
mod failover;
mod import;
mod mount;
mod repile;
mod scale;
mod slot;
mod staging;
mod throughput;

use anyhow::Result;
use clap::ValueEnum;

use crate::{Options, process, report::Report, workload::Workload};

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// Ingest and epochs of 4 KiB files, beside SeaweedFS, bare quinn and the disk
    Small,
    /// The same with 110 KiB files
    Large,
    /// One read(path) at a time, folder by folder, with prefetch on and off
    Folders,
    /// One read(path) at a time, at random, with prefetch on and off
    Random,
    /// Groups of files that only a trace shows, before and after repile
    Repile,
    /// The classes in a batch, for each layout and order
    ClassMix,
    /// A tar.xz archive, beside xz alone
    Import,
    /// Stalls when a datanode or the leader is killed
    Failover,
    /// Ten million tiny files, beside one million
    Scale,
    /// Epochs through a slot, beside its S3 source
    Slot,
    /// Staging beside tar, and the node cache
    Staging,
    /// tar over a fresh mount, beside SeaweedFS's mount
    Mount,
}

impl Suite {
    pub fn run(self, options: &Options, report: &mut Report) -> Result<()> {
        let work_dir = &options.work_dir;
        match self {
            Self::Small => throughput::run(options, report, &Workload::small(work_dir)?, SMALL),
            Self::Large => throughput::run(options, report, &Workload::large(work_dir)?, LARGE),
            Self::Folders => by_path::folders(options, report),
            Self::Random => by_path::random(options, report),
            Self::Repile => repile::run(options, report),
            Self::ClassMix => class_mix::run(options, report),
            Self::Import => import::run(options, report),
            Self::Failover => failover::run(options, report),
            Self::Scale => scale::run(options, report),
            Self::Slot => slot::run(options, report),
            Self::Staging => staging::run(options, report),
            Self::Mount => mount::run(options, report),
        }
    }
}

const SMALL: throughput::Match =
    throughput::Match { peer_classes: 32, ingest: 12.0, piles: 25.0, global: 15.0 };
const LARGE: throughput::Match =
    throughput::Match { peer_classes: 25, ingest: 2.5, piles: 2.5, global: 2.5 };

/// One contestant's turn, given the number of the run.
type Turn<'a, T> = &'a dyn Fn(u64) -> Result<T>;

/// Gives each contestant one turn in each run, with another going first each time.
fn alternate<T, const N: usize>(options: &Options, turns: [Turn<T>; N]) -> Result<[Vec<T>; N]> {
    let mut outcomes = [(); N].map(|()| Vec::new());
    for run in 0..options.runs.into() {
        for contestant in (run..run + N).map(|place| place % N) {
            process::settle(&options.work_dir)?;
            outcomes[contestant].push(turns[contestant](run as u64)?);
        }
    }
    Ok(outcomes)
}
