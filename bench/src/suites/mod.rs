//! The measurements, and their targets.

mod by_path;
mod changes;
mod class_mix;
mod compression;
mod datanodes;
mod epochs;
mod erasure;
mod failover;
mod import;
mod ingest;
mod mechanisms;
mod mount;
mod piles;
mod python;
mod readers;
mod repile;
mod s3;
mod scale;
mod slot;
mod staging;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;

use crate::{
    Options,
    job::Measured,
    machine, process,
    report::Report,
    workload::{IMAGE_COPIES, Workload},
};

/// The client's default budget, and the allowance on top of it.
const MAX_MEMORY_MIB: f64 = 256.0 + 100.0;

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// Epochs and single reads, beside HDFS, SeaweedFS, bare TLS and the disk
    Epochs,
    /// Ingest, beside SeaweedFS and the disk
    Ingest,
    /// 1, 8 and 64 readers at once
    Readers,
    /// An epoch over more than 100,000 piles, beside one over 260
    Piles,
    /// 1, 2 and 4 datanodes behind capped links
    Datanodes,
    /// Without piles, correlation or prefetch, and with a small index cache
    Mechanisms,
    /// A first epoch into Python, beside bare TLS, and WebDataset, LitData and Streaming on S3
    Loaders,
    /// Rows, token windows and a mix into Python, beside LitData and Streaming on S3
    Rows,
    /// The Fashion-MNIST example, beside HDFS and local files
    Training,
    /// Emulated accelerators kept busy, beside HDFS
    Accelerators,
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
    /// The Linux source and PNGs with --compress, beside the same without
    Compression,
    /// Space, epochs and rebuilding with a 4+2 code, beside three replicas
    Erasure,
    /// sync, diff, cp and phdfs.Writer on a million files, beside rsync, ls and put
    Changes,
    /// Stalls when a datanode or the leader is killed
    Failover,
    /// A hundred million tiny files, and 4,096 ranks on one datanode
    Scale,
    /// Epochs through a slot, beside its S3 source
    Slot,
    /// Staging beside tar, the node cache, and a staged epoch in Python
    Staging,
    /// tar over a fresh mount, beside SeaweedFS's mount
    Mount,
    /// Small and large objects through the S3 gateway, beside MinIO and SeaweedFS
    S3,
    /// Listing a million keys, beside the same
    S3Listing,
}

impl Suite {
    pub fn run(self, options: &Options, report: &mut Report) -> Result<()> {
        match self {
            Self::Epochs => epochs::run(options, report),
            Self::Ingest => ingest::run(options, report),
            Self::Readers => readers::run(options, report),
            Self::Piles => piles::run(options, report),
            Self::Datanodes => datanodes::run(options, report),
            Self::Mechanisms => mechanisms::run(options, report),
            Self::Loaders => python::loaders(options, report),
            Self::Rows => python::rows(options, report),
            Self::Training => python::training(options, report),
            Self::Accelerators => python::accelerators(options, report),
            Self::Folders => by_path::folders(options, report),
            Self::Random => by_path::random(options, report),
            Self::Repile => repile::run(options, report),
            Self::ClassMix => class_mix::run(options, report),
            Self::Import => import::run(options, report),
            Self::Compression => compression::run(options, report),
            Self::Erasure => erasure::run(options, report),
            Self::Changes => changes::run(options, report),
            Self::Failover => failover::run(options, report),
            Self::Scale => scale::run(options, report),
            Self::Slot => slot::run(options, report),
            Self::Staging => staging::run(options, report),
            Self::Mount => mount::run(options, report),
            Self::S3 => s3::objects(options, report),
            Self::S3Listing => s3::listing(options, report),
        }
    }
}

/// The workloads on which phdfs meets its peers.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Files {
    /// 4 KiB
    Small,
    /// 110 KiB
    Large,
    /// Real images
    Images,
}

impl Files {
    /// Also gives the part for peers that ingest too slowly for all of it.
    fn prepare(self, work_dir: &Path) -> Result<(Workload, Workload)> {
        let all = match self {
            Self::Small => Workload::small(work_dir)?,
            Self::Large => Workload::large(work_dir)?,
            Self::Images => Workload::images(work_dir)?,
        };
        let some = all.first_classes(match self {
            Self::Small => 32,
            Self::Large => 50,
            Self::Images => all.classes / IMAGE_COPIES,
        });
        Ok((all, some))
    }
}

/// The page cache at the start of a turn.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Cache {
    Warm,
    Cold,
}

impl Cache {
    fn name(self) -> &'static str {
        if self == Self::Warm { "warm" } else { "cold" }
    }

    /// Gives a turn that really was so, by what it read from disk.
    fn turn(self, work_dir: &Path, turn: &dyn Fn() -> Result<Measured>) -> Result<Measured> {
        if self == Self::Cold {
            machine::drop_caches(work_dir)?;
        }
        self.checked(turn)
    }

    /// The same for a turn that drops the caches itself, if it is to be cold.
    fn checked(self, turn: &dyn Fn() -> Result<Measured>) -> Result<Measured> {
        const WARM_ATTEMPTS: usize = 6;
        if self == Self::Cold {
            let measured = turn()?;
            ensure!(
                measured.disk_bytes > measured.bytes / 10 * 9,
                "a cold turn found its bytes cached"
            );
            return Ok(measured);
        }
        for _ in 0..WARM_ATTEMPTS {
            let measured = turn()?;
            if measured.disk_bytes < (measured.bytes / 100).max(1 << 20) {
                return Ok(measured);
            }
        }
        bail!("the page cache does not stay warm; is something else using the disk or the memory?")
    }
}

/// One contestant's turn, given the number of the run.
type Turn<'a, T> = &'a dyn Fn(u64) -> Result<T>;

/// Gives each contestant one turn in each run, with another going first each time.
fn alternate_all<T>(options: &Options, turns: &[Turn<T>]) -> Result<Vec<Vec<T>>> {
    let mut outcomes: Vec<_> = turns.iter().map(|_| Vec::new()).collect();
    for run in 0..options.runs.into() {
        for contestant in (run..run + turns.len()).map(|place| place % turns.len()) {
            process::settle(&options.work_dir)?;
            outcomes[contestant].push(turns[contestant](run as u64)?);
        }
    }
    Ok(outcomes)
}

/// The same for a fixed number of contestants.
fn alternate<T, const N: usize>(options: &Options, turns: [Turn<T>; N]) -> Result<[Vec<T>; N]> {
    let mut outcomes = alternate_all(options, &turns)?.into_iter();
    Ok([(); N].map(|()| outcomes.next().unwrap_or_default()))
}
