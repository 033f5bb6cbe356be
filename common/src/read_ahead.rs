//! Telling the kernel of reads to come.

use std::{
    fs::File,
    io::{self, IoSliceMut},
    num::NonZeroU64,
    ops::Range,
    os::fd::AsRawFd,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
    time::{Duration, Instant},
};

use memmap2::MmapOptions;
use rustix::{
    fs::{Advice, fadvise},
    io::{Errno, ReadWriteFlags, preadv2},
};

use crate::buffers::HUGE_PAGE_BYTES;

/// Linux may cut a longer piece of advice short.
const STEP_BYTES: u64 = 128 << 10;
const HUGE: u64 = HUGE_PAGE_BYTES as u64;
/// For a span of 4 MiB, these read 3% and 38% more bytes on average.
const MOSTLY_WANTED_BYTES: u64 = HUGE / 4 * 3;
const PARTLY_WANTED_BYTES: u64 = HUGE / 8;
/// A disk that gives a huge page in this time, at 2 GB/s, is fast and has no queue. It need do so
/// only once in this many spans, since a busy processor delays many a thread that waits for it.
const FAST_PAGE: Duration = Duration::from_millis(1);
const FAST_SPANS: u8 = 16;
/// The unit of the page cache, and of reads that go past it.
pub const SMALL_PAGE_BYTES: u64 = 4 << 10;

/// Has the kernel start on a read, without waiting for it.
pub fn announce(file: &File, span: Range<u64>) {
    let advise = |start, len| _ = fadvise(file, start, NonZeroU64::new(len), Advice::WillNeed);
    // As much as the kernel takes of it is one request to the disk, where each step would be one.
    if span.end > span.start + STEP_BYTES {
        advise(span.start, span.end - span.start);
    }
    for start in span.clone().step_by(STEP_BYTES as usize) {
        advise(start, STEP_BYTES.min(span.end - start));
    }
}

/// The huge pages of which `span` has at least `least_bytes`. If there are none, it is an empty range
/// within `span`.
fn huge_part(span: &Range<u64>, least_bytes: u64) -> Range<u64> {
    let wanted = |page: &u64| span.end.min(page + HUGE) - span.start.max(*page);
    let touched = (span.start - span.start % HUGE..span.end).step_by(HUGE_PAGE_BYTES);
    let mut pages = touched.filter(|page| wanted(page) >= least_bytes);
    pages.next().map_or(span.end..span.end, |first| first..pages.last().unwrap_or(first) + HUGE)
}

/// Reads long spans into the page cache, in huge pages where it can.
///
/// What is [announced](announce) lands in pages of 4 KiB, which cost the processor several times as
/// much to fill, and more at each later read. But a huge page at a span's edge brings bytes that are
/// not wanted. So it is taken only if it is mostly wanted, or if the disk has time to spare.
#[derive(Default)]
pub struct Loader {
    /// For how many more spans the disk counts as having time to spare.
    fast_spans: AtomicU8,
}

impl Loader {
    /// Has the kernel read `span`, and waits for the part of it that is in huge pages.
    pub fn load(&self, file: &File, span: Range<u64>) {
        let inner = huge_part(&span, self.least_wanted_bytes(&span));
        announce(file, span.start..inner.start);
        announce(file, inner.end..span.end);
        // One small page keeps a huge one out. A neighbour, a pile's table or a probe may have left some.
        let leftovers = [0..span.start, probe_of(&span)..probe_of(&span) + 1, span.end..u64::MAX];
        for start in inner.step_by(HUGE_PAGE_BYTES) {
            let page = start..start + HUGE;
            leftovers.iter().for_each(|at| evict(file, at.start.max(start)..at.end.min(page.end)));
            let (began, faults) = (Instant::now(), disk_faults());
            // An older kernel reads only the one small page.
            if fault_in(file, start).is_err() || !is_cached(file, page.clone()) {
                announce(file, page);
            } else if began.elapsed() < FAST_PAGE && disk_faults() > faults {
                self.fast_spans.store(FAST_SPANS, Relaxed);
            }
        }
    }

    fn least_wanted_bytes(&self, span: &Range<u64>) -> u64 {
        let is_fast =
            self.fast_spans.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        if is_fast && span.end - span.start >= HUGE {
            PARTLY_WANTED_BYTES
        } else {
            MOSTLY_WANTED_BYTES
        }
    }
}

/// How many of this thread's page faults have had to read the disk.
fn disk_faults() -> libc::c_long {
    // SAFETY: all zeros are a valid `rusage`, and the call writes only to that.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_majflt
    }
}

/// Drops the small pages that `span` touches from the page cache.
fn evict(file: &File, span: Range<u64>) {
    if !span.is_empty() {
        let start = span.start - span.start % SMALL_PAGE_BYTES;
        let len = NonZeroU64::new(span.end.next_multiple_of(SMALL_PAGE_BYTES) - start);
        let _ = fadvise(file, start, len, Advice::DontNeed);
    }
}

fn fault_in(file: &File, offset: u64) -> io::Result<()> {
    use memmap2::Advice::{HugePage, PopulateRead, Random};
    // After 100 such faults through one open file, Linux takes it for a waste and reads small pages.
    let file = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    // SAFETY: the mapping is never read. If the disk fails, the advice gives an error and no signal.
    let page = unsafe { MmapOptions::new().offset(offset).len(HUGE_PAGE_BYTES).map(&file)? };
    // Without `Random`, the next huge page would be read too.
    [HugePage, Random].into_iter().try_for_each(|advice| page.advise(advice))?;
    page.advise_range(PopulateRead, 0, 1)
}

fn probe_of(span: &Range<u64>) -> u64 {
    span.start.midpoint(span.end)
}

/// Whether `span` seems to be in the page cache, going by one byte. Asking loads that byte's page.
pub fn is_cached(file: &File, span: Range<u64>) -> bool {
    let (mut byte, at) = ([0], probe_of(&span));
    preadv2(file, &mut [IoSliceMut::new(&mut byte)], at, ReadWriteFlags::NOWAIT)
        != Err(Errno::AGAIN)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn only_a_huge_page_that_is_mostly_wanted_is_read_whole() {
        let in_kib = |span: Range<u64>| span.start << 10..span.end << 10;
        for (span, expected) in [
            (2448..2498, 2498..2498),
            (512..1536, 1536..1536),
            (512..2048, 0..2048),
            (513..5632, 2048..6144),
            (2000..5631, 2048..4096),
        ] {
            assert_eq!(huge_part(&in_kib(span), MOSTLY_WANTED_BYTES), in_kib(expected));
        }
    }

    #[test]
    fn a_disk_soon_stops_counting_as_fast_and_short_spans_never_gain_by_it() {
        let (loader, long) = (Loader { fast_spans: FAST_SPANS.into() }, 0..2 * HUGE);
        assert_eq!(loader.least_wanted_bytes(&(0..HUGE / 2)), MOSTLY_WANTED_BYTES);
        (1..FAST_SPANS)
            .for_each(|_| assert_eq!(loader.least_wanted_bytes(&long), PARTLY_WANTED_BYTES));
        assert_eq!(loader.least_wanted_bytes(&long), MOSTLY_WANTED_BYTES);
    }

    #[test]
    fn pages_that_were_cached_say_nothing_of_the_disk() {
        let in_memory = memfd_create("block", MemfdFlags::CLOEXEC).unwrap();
        let (mut file, loader) = (File::from(in_memory), Loader::default());
        file.write_all(&vec![1; 2 * HUGE_PAGE_BYTES]).unwrap();
        loader.load(&file, 0..2 * HUGE);
        assert_eq!(loader.fast_spans.into_inner(), 0);
    }

    #[test]
    fn a_huge_page_is_loaded_and_one_past_the_end_is_an_error_and_no_signal() {
        let (mut file, huge) = (tempfile::tempfile().unwrap(), HUGE_PAGE_BYTES as u64);
        file.write_all(&vec![1; 2 * HUGE_PAGE_BYTES]).unwrap();
        file.sync_all().unwrap();
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        Loader::default().load(&file, 5..9 * huge);
        assert!(is_cached(&file, huge..huge + 1));
        assert!(fault_in(&file, 2 * huge).is_err());
    }

    #[test]
    fn a_file_that_has_long_been_open_is_loaded_as_it_was_at_first() {
        let (mut file, huge) = (tempfile::tempfile().unwrap(), HUGE_PAGE_BYTES as u64);
        file.write_all(&vec![1; HUGE_PAGE_BYTES]).unwrap();
        file.sync_all().unwrap();
        let comes_whole = || {
            evict(&file, 0..huge);
            fault_in(&file, 0).is_ok() && is_cached(&file, 0..huge)
        };
        let at_first = comes_whole();
        let alike = (0..200).filter(|_| comes_whole() == at_first).count();
        assert!(alike > 150, "{alike}");
    }
}
