//! Shuffled epochs and single reads, beside HDFS, SeaweedFS and the machine's limits.

use anyhow::Result;
use tempfile::TempDir;

use super::{Cache, Files, MAX_MEMORY_MIB, Turn, alternate, alternate_all};
use crate::{
    Options,
    contestants::{
        disk,
        hdfs::{Hdfs, HdfsClient},
        phdfs::{Phdfs, Task},
        seaweedfs::Seaweedfs,
        tls::BareTls,
    },
    job::Measured,
    network::{Link, Network},
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
    workload::Workload,
};

const READERS: [&str; 5] = [
    "phdfs, piles order",
    "phdfs, global order",
    "HDFS",
    "SeaweedFS",
    "HDFS SequenceFile, unshuffled",
];

/// The servers. Those that a turn does not use are idle.
struct Stage<'a> {
    options: &'a Options,
    phdfs: Phdfs,
    seaweedfs: Seaweedfs,
    tls: BareTls,
    cubic_tls: BareTls,
    ends: Vec<End>,
    _hdfs: Hdfs,
    disk_dir: TempDir,
    network: Network,
}

/// What is particular to one link.
struct End {
    link: Link,
    hdfs: HdfsClient,
}

/// A workload that every server holds.
struct Stored {
    files: Files,
    all: Workload,
    /// What the peers hold that keep a file for each sample.
    some: Workload,
    dir: String,
    packed_dir: String,
    /// With no cached manifest.
    first_open_seconds: f64,
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (work_dir, network) = (&options.work_dir, Network::enter(1)?);
    let host = network.address(0);
    let hdfs = Hdfs::start(work_dir, host)?;
    let end = |&link: &Link| Ok(End { link, hdfs: network.over(link, || hdfs.client())? });
    let stage = Stage {
        options,
        ends: options.links.iter().map(end).collect::<Result<_>>()?,
        phdfs: Phdfs::start_at(&options.phdfs, work_dir, &[host], 0)?,
        seaweedfs: Seaweedfs::start(&options.weed, work_dir, host)?,
        tls: BareTls::start(work_dir, host, false)?,
        cubic_tls: BareTls::start(work_dir, host, true)?,
        _hdfs: hdfs,
        disk_dir: TempDir::new_in(work_dir)?,
        network,
    };
    if options.caches.contains(&Cache::Cold) {
        disk::write(stage.disk_dir.path())?;
    }
    for &files in &options.files {
        let stored = stage.store(files, report)?;
        for &cache in &options.caches {
            for end in &stage.ends {
                stage.network.over(end.link, || stage.epochs(&stored, end, cache, report))?;
                if (files, cache) == (Files::Small, Cache::Warm) {
                    stage.network.over(end.link, || stage.latency(&stored, end, report))?;
                }
            }
        }
    }
    Ok(())
}

impl Stage<'_> {
    fn store(&self, files: Files, report: &mut Report) -> Result<Stored> {
        let (all, some) = files.prepare(&self.options.work_dir)?;
        let (dir, packed_dir) = (format!("/{files:?}"), format!("/{files:?}-packed"));
        eprintln!("Storing the files of {}, and warming HDFS up", all.name);
        self.phdfs.measure(&dir, all.warm()?, Task::Put)?;
        self.seaweedfs.ingest(&dir, &some)?;
        self.ends[0].hdfs.store(&dir, &some)?;
        self.ends[0].hdfs.pack(&packed_dir, &all)?;
        for End { hdfs, .. } in &self.ends {
            hdfs.warm_up(&dir, &some)?;
            (0..3).try_for_each(|_| hdfs.read_packed(&packed_dir, &all).map(drop))?;
        }

        report.section(format!(
            "{}: {} files and {} MB, of which HDFS and SeaweedFS get {} files; once each",
            all.name,
            all.files(),
            all.bytes() / 1_000_000,
            some.files()
        ));
        let once = |figure: f64| Series::from_iter([figure]);
        let open = self.phdfs.measure(&dir, &all, Task::Open)?;
        report.figure("phdfs, first open, ms", &once(open.seconds * 1e3));
        self.phdfs.warm(&dir, &all)?;
        let slow = Task::Epoch { shuffle: "global".into(), number: 0, is_slow: true };
        let memory = once(self.phdfs.measure(&dir, &all, slow)?.peak_memory_mib);
        report.target("phdfs, peak memory of a slow reader, MiB", &memory, AtMost(MAX_MEMORY_MIB));
        Ok(Stored { files, all, some, dir, packed_dir, first_open_seconds: open.seconds })
    }

    fn epochs(&self, stored: &Stored, end: &End, cache: Cache, report: &mut Report) -> Result<()> {
        let (Stored { files, all, some, dir, packed_dir, first_open_seconds }, options) =
            (stored, self.options);
        let read = |turn: &dyn Fn() -> Result<Measured>| cache.turn(&options.work_dir, turn);
        // The peers look each file up as they go, so opening counts.
        let epoch = |order, run| {
            let measured = read(&|| self.phdfs.measure(dir, all, Task::epoch(order, run)))?;
            Ok(measured.longer_by(measured.open_seconds))
        };
        let turns: [Turn<Measured>; 8] = [
            &|run| epoch("piles", run),
            &|run| epoch("global", run),
            &|run| self.tls.read(all, run),
            &|run| self.cubic_tls.read(all, run),
            &|run| read(&|| end.hdfs.read(dir, some, run)),
            &|run| read(&|| self.seaweedfs.read(dir, some, run)),
            &|_| read(&|| end.hdfs.read_packed(packed_dir, all)),
            &|_| read(&|| disk::read(self.disk_dir.path())),
        ];
        let condition = format!("{}, {}", cache.name(), end.link.name());
        report.section(format!("Epoch, {}, {condition}", all.name));
        let mut readers = alternate_all(options, &turns[..7 + usize::from(cache == Cache::Cold)])?;
        let (tls, cubic_tls) = (readers.remove(2), readers.remove(2));

        let rate = |runs: &[Measured]| Series::of(runs, Measured::files_per_second);
        let megabytes = |runs: &[Measured]| Series::of(runs, Measured::megabytes_per_second);
        let chart = format!("epochs-{}", condition.replace(", ", "-").replace(' ', ""));
        let rates = READERS.iter().zip(&readers).map(|(name, runs)| (name, rate(runs)));
        report.bars(&chart.to_lowercase(), "files/s", rates);
        report.figure("bare TLS, MB/s", &megabytes(&tls));
        report.figure("bare TLS with Cubic, MB/s", &megabytes(&cubic_tls));
        let mut limit = ("bare TLS", megabytes(&tls));
        if let Some(disk) = readers.get(READERS.len()) {
            report.figure("the disk, MB/s", &megabytes(disk));
            limit = ("the lower limit", limit.1.min(&megabytes(disk)));
        }
        for (name, runs) in READERS.iter().zip(&readers).chain([(&"bare TLS", &tls)]) {
            let cpu = Series::of(runs, Measured::cpu_seconds_per_gigabyte);
            report.figure(&format!("{name}, CPU s/GB"), &cpu);
        }

        let [piles, global, hdfs, seaweedfs, packed, ..] = &readers[..] else { unreachable!() };
        for (order, own) in [("piles", piles), ("global", global)] {
            let times = (format!("{order}: times HDFS"), rate(own).over(&rate(hdfs)));
            let share = (format!("{order}: share of {}", limit.0), megabytes(own).over(&limit.1));
            report.figure(&times.0, &times.1);
            let first = Series::of(own, |run| {
                run.longer_by(first_open_seconds - run.open_seconds).files_per_second()
            });
            report.figure(
                &format!("{order}: times HDFS with the first open"),
                &first.over(&rate(hdfs)),
            );
            match target_share(*files, cache, end.link, order) {
                Some(least) => report.target(&share.0, &share.1, AtLeast(least)),
                None => report.figure(&share.0, &share.1),
            }
            report.figure(
                &format!("{order}: share of bare TLS with Cubic"),
                &megabytes(own).over(&megabytes(&cubic_tls)),
            );
            for (peer, runs) in [("SeaweedFS", seaweedfs), ("SequenceFile", packed)] {
                report.figure(&format!("{order}: times {peer}"), &rate(own).over(&rate(runs)));
            }
            let fetched = Series::of(own, Measured::fetched_share);
            report.target(
                &format!("{order}: bytes fetched over delivered"),
                &fetched,
                AtMost(1.05),
            );
            let memory = Series::of(own, |run| run.peak_memory_mib);
            report.target(&format!("{order}: peak memory, MiB"), &memory, AtMost(MAX_MEMORY_MIB));
        }
        Ok(())
    }

    fn latency(&self, stored: &Stored, end: &End, report: &mut Report) -> Result<()> {
        let Stored { all, some, dir, .. } = stored;
        let warm =
            |turn: &dyn Fn() -> Result<Measured>| Cache::Warm.turn(&self.options.work_dir, turn);
        let own = |seed, is_open, is_threaded| {
            let mut files: Vec<_> = (0..all.files()).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut files);
            files.truncate(some.files());
            warm(&|| {
                let task = Task::ReadOneByOne { files: files.clone(), is_open, is_threaded };
                self.phdfs.measure(dir, all, task)
            })
        };
        report.section(format!(
            "One random read of {} at a time, warm, {}",
            all.name,
            end.link.name()
        ));
        self.phdfs.warm(dir, all)?;
        let medians = alternate(
            self.options,
            [
                &|run| own(run, false, false),
                &|run| own(run, true, false),
                &|run| own(run, false, true),
                &|run| own(run, true, true),
                &|run| warm(&|| end.hdfs.read_one_by_one(dir, some, run)),
            ],
        )?
        .map(|runs| Series::of(&runs, |run| run.median_micros));
        let names = [
            "phdfs, by path",
            "phdfs, open dataset",
            "phdfs, by path, threaded",
            "phdfs, open dataset, threaded",
            "HDFS",
        ];
        report.bars("latency", "median µs", names.iter().zip(medians.clone()));
        let [own @ .., hdfs] = &medians;
        for ((name, own), most) in names.iter().zip(own).zip([0.5, 0.35, 0.5, 0.35]) {
            report.target(&format!("{name}, over HDFS"), &own.over(hdfs), AtMost(most));
        }
        Ok(())
    }
}

/// The share of the limit that phdfs is held to.
fn target_share(files: Files, cache: Cache, link: Link, order: &str) -> Option<f64> {
    match (files, cache, link, order) {
        (Files::Images, ..) | (_, _, Link::Loopback, _) => None,
        (_, Cache::Warm, ..) => Some(0.85),
        (_, Cache::Cold, _, order) => (order == "piles").then_some(0.8),
    }
}
