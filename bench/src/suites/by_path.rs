//! Readers that give no plan, with prefetch on and off.

use anyhow::Result;

use super::alternate;
use crate::{
    Options,
    contestants::phdfs::{Phdfs, Task},
    job::Measured,
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
    workload::Workload,
};

const DATASET: &str = "/files";
const FOLDERS_READ: usize = 64;
const RANDOM_READS: usize = 15_000;

/// A cluster that holds one workload.
struct Stored<'a> {
    options: &'a Options,
    phdfs: Phdfs,
    workload: Workload,
}

impl<'a> Stored<'a> {
    fn new(options: &'a Options, workload: Workload) -> Result<Self> {
        let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
        phdfs.measure(DATASET, &workload, Task::Put)?;
        Ok(Self { options, phdfs, workload })
    }

    /// Makes the same reads with prefetch on and off. Gives the turns with it on, and its gain.
    fn compare(
        &self,
        report: &mut Report,
        cache_bytes: Option<u64>,
        readers: impl Fn(&mut fastrand::Rng) -> Vec<Vec<usize>>,
    ) -> Result<(Vec<Measured>, Series)> {
        let read = |run, cache_bytes| {
            let readers = readers(&mut fastrand::Rng::with_seed(run));
            self.phdfs.measure(DATASET, &self.workload, Task::ReadByPath { readers, cache_bytes })
        };
        self.phdfs.warm(DATASET, &self.workload)?;
        let [on, off] =
            alternate(self.options, [&|run| read(run, cache_bytes), &|run| read(run, Some(0))])?;
        let speed = |runs| Series::of(runs, Measured::files_per_second);
        report.figure("prefetch off, files/s", &speed(&off));
        report.figure("prefetch on, files/s", &speed(&on));
        let gain = speed(&on).over(&speed(&off));
        Ok((on, gain))
    }
}

pub fn folders(options: &Options, report: &mut Report) -> Result<()> {
    let stored = Stored::new(options, Workload::small(&options.work_dir)?)?;
    let Workload { classes, files_per_class, .. } = stored.workload;
    let files_of = |class: usize| class * files_per_class..(class + 1) * files_per_class;
    // Each reader goes through neighbouring folders, far from the other readers.
    let neighbours = |readers: usize, random: &mut fastrand::Rng| {
        let (stretch, folders) = (classes / readers, FOLDERS_READ / readers);
        let firsts =
            (0..readers).map(|reader| reader * stretch + random.usize(..stretch - folders));
        firsts.map(|first| (first..first + folders).flat_map(files_of).collect()).collect()
    };
    let scattered = |random: &mut fastrand::Rng| {
        let mut folders: Vec<_> = (0..classes).collect();
        random.shuffle(&mut folders);
        vec![folders.into_iter().take(FOLDERS_READ).flat_map(files_of).collect()]
    };
    let title = format!("read(path), 4 KiB, {FOLDERS_READ} folders of {files_per_class} files");

    report.section(format!("{title}, in listing order"));
    let (on, gain) = stored.compare(report, None, |random| neighbours(1, random))?;
    report.target("on over off", &gain, AtLeast(15.0));
    report.target("share of hits", &Series::of(&on, Measured::hit_share), AtLeast(0.95));
    report.figure("bytes fetched over asked for", &Series::of(&on, Measured::fetched_share));

    report.section(format!("{title}, picked at random"));
    let (on, gain) = stored.compare(report, None, scattered)?;
    report.target("on over off", &gain, AtLeast(15.0));
    report.target("share of hits", &Series::of(&on, Measured::hit_share), AtLeast(0.95));
    report.figure("bytes fetched over asked for", &Series::of(&on, Measured::fetched_share));

    report.section(format!("{title}, eight readers on one client"));
    let (on, gain) = stored.compare(report, None, |random| neighbours(8, random))?;
    report.figure("on over off", &gain);
    report.target("share of hits", &Series::of(&on, Measured::hit_share), AtLeast(0.9));
    report.figure("bytes fetched over asked for", &Series::of(&on, Measured::fetched_share));
    Ok(())
}

pub fn random(options: &Options, report: &mut Report) -> Result<()> {
    for workload in [Workload::small, Workload::large] {
        let stored = Stored::new(options, workload(&options.work_dir)?)?;
        let (files, kib) = (stored.workload.files(), stored.workload.file_bytes >> 10);
        let reads = RANDOM_READS.min(files);
        report.section(format!("read(path), {kib} KiB, {reads} at random from 10 times the cache"));
        let uniform = |random: &mut fastrand::Rng| {
            vec![std::iter::repeat_with(|| random.usize(..files)).take(reads).collect()]
        };
        let (on, gain) = stored.compare(report, Some(stored.workload.bytes() / 10), uniform)?;
        report.target("on over off", &gain, AtLeast(0.91));
        let fetched = Series::of(&on, Measured::fetched_share);
        report.target("bytes fetched over asked for", &fetched, AtMost(1.2));
    }
    Ok(())
}
