//! Ingest, beside SeaweedFS and the disk.

use std::cell::RefCell;

use anyhow::Result;
use tempfile::TempDir;

use super::{Cache, Files, MAX_MEMORY_MIB, alternate};
use crate::{
    Options,
    contestants::{
        disk,
        phdfs::{Phdfs, Task},
        seaweedfs::Seaweedfs,
    },
    job::Measured,
    network::{Link, Network},
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
};

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let network = Network::enter(1)?;
    let host = network.address(0);
    for (files, times, share) in [(Files::Small, 20.0, 0.55), (Files::Large, 2.5, 0.8)] {
        let (own, theirs) = &files.prepare(&options.work_dir)?;
        let phdfs = Phdfs::start_at(&options.phdfs, &options.work_dir, &[host], 0)?;
        let seaweedfs = Seaweedfs::start(&options.weed, &options.work_dir, host)?;
        let disk_dir = TempDir::new_in(&options.work_dir)?;
        // A turn that found its source out of the page cache is repeated, into a new dataset.
        let stored: [RefCell<Vec<String>>; 2] = Default::default();
        let turn = |contestant: usize, ingest: &(dyn Fn(&str) -> Result<Measured> + Sync)| {
            Cache::Warm.turn(&options.work_dir, &|| {
                let mut datasets = stored[contestant].borrow_mut();
                let dataset = format!("/run{}", datasets.len());
                datasets.push(dataset.clone());
                network.over(Link::Mtu1500, || ingest(&dataset))
            })
        };

        report.section(format!("Ingest, {}", own.name));
        let [put, peer, disk] = alternate(
            options,
            [
                &|_| turn(0, &|dataset| phdfs.measure(dataset, own.warm()?, Task::Put)),
                &|_| turn(1, &|dataset| seaweedfs.ingest(dataset, theirs.warm()?)),
                &|_| disk::write(disk_dir.path()),
            ],
        )?;
        for dataset in stored[0].take() {
            phdfs.warm(&dataset, own)?;
        }
        for dataset in stored[1].take() {
            seaweedfs.read(&dataset, theirs, 0)?;
        }
        let rate = |runs| Series::of(runs, Measured::files_per_second);
        let megabytes = |runs| Series::of(runs, Measured::megabytes_per_second);
        report.bars("ingest", "files/s", [("phdfs", rate(&put)), ("SeaweedFS", rate(&peer))]);
        report.figure("the disk, MB/s", &megabytes(&disk));
        for (name, runs) in [("phdfs", &put), ("SeaweedFS", &peer)] {
            let cpu = Series::of(runs, Measured::cpu_seconds_per_gigabyte);
            report.figure(&format!("{name}, CPU s/GB"), &cpu);
        }
        report.target("times SeaweedFS", &rate(&put).over(&rate(&peer)), AtLeast(times));
        report.target(
            "share of the disk",
            &megabytes(&put).over(&megabytes(&disk)),
            AtLeast(share),
        );
        let memory = Series::of(&put, |run| run.peak_memory_mib);
        report.target("client's peak memory, MiB", &memory, AtMost(MAX_MEMORY_MIB));
        report.figure("namenode calls", &Series::of(&put, |run| run.namenode_calls as f64));
    }
    Ok(())
}
