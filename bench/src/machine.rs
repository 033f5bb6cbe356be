//! What the whole machine does during a turn, and its page cache.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};

use crate::{job::Measured, process};

/// The unit of `/proc/stat` on every architecture that Linux still supports.
const TICKS_PER_SECOND: f64 = 100.0;

/// Times a turn. It counts the processor time of the whole machine, so that no server's threads
/// and none of the kernel's work for a contestant are missed.
pub struct Clock {
    start: Instant,
    cpu_seconds: f64,
    disk_bytes: u64,
}

fn cpu_seconds() -> Result<f64> {
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks = stat.split_whitespace().skip(1).take(7).map(str::parse);
    let ticks = ticks.collect::<Result<Vec<f64>, _>>()?.try_into().ok();
    let [user, nice, system, _idle, _waiting, irq, soft_irq] =
        ticks.context("a short /proc/stat")?;
    Ok((user + nice + system + irq + soft_irq) / TICKS_PER_SECOND)
}

fn disk_bytes() -> Result<u64> {
    let stat = fs::read_to_string("/proc/vmstat")?;
    let kib = stat.lines().find_map(|line| line.strip_prefix("pgpgin ")).context("no pgpgin")?;
    Ok(kib.parse::<u64>()? << 10)
}

impl Clock {
    pub fn start() -> Result<Self> {
        Ok(Self { cpu_seconds: cpu_seconds()?, disk_bytes: disk_bytes()?, start: Instant::now() })
    }

    pub fn seconds(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    pub fn stop(&self, files: usize, bytes: u64) -> Result<Measured> {
        Ok(Measured {
            seconds: self.seconds(),
            cpu_seconds: cpu_seconds()? - self.cpu_seconds,
            disk_bytes: disk_bytes()? - self.disk_bytes,
            files: files as u64,
            bytes,
            ..Measured::default()
        })
    }
}

/// Empties the page cache, and the kernel's caches of directories and inodes. A turn must start at once.
///
/// A virtual machine may hand free memory to its host, 2 s after any was freed, and filling that again
/// can be five times slower than the disk. So the memory that a turn will fill is touched first, and
/// is held until no such hand-over is due.
pub fn drop_caches(work_dir: &Path) -> Result<()> {
    process::settle(work_dir)?;
    let (start, mut memory) = (Instant::now(), MmapMut::map_anon(3 << 30)?);
    // Not every kernel has huge pages.
    let _ = memory.advise(Advice::HugePage);
    memory.chunks_mut(4096).for_each(|page| page[0] = 1);
    std::thread::sleep(Duration::from_millis(2500).saturating_sub(start.elapsed()));
    fs::write("/proc/sys/vm/drop_caches", "3").context("dropping the page cache takes root")
}
