//! Telling the kernel of reads to come.

use std::{
    fs::File,
    io::{self, IoSliceMut},
    num::NonZeroU64,
    ops::Range,
};

use memmap2::MmapOptions;
use rustix::{
    fs::{Advice, fadvise},
    io::{Errno, ReadWriteFlags, preadv2},
};

use crate::buffers::HUGE_PAGE_BYTES;

/// Linux may cut a longer piece of advice short.
const STEP_BYTES: u64 = 128 << 10;
/// A huge page is read whole if this much of it is wanted. For a span of 4 MiB, that reads 3% more
/// bytes on average.
const LEAST_WANTED_BYTES: u64 = HUGE_PAGE_BYTES as u64 / 4 * 3;
const SMALL_PAGE_BYTES: u64 = 4 << 10;

/// Has the kernel start on a read, without waiting for it.
pub fn announce(file: &File, span: Range<u64>) {
    for start in span.clone().step_by(STEP_BYTES as usize) {
        let len = NonZeroU64::new(STEP_BYTES.min(span.end - start));
        let _ = fadvise(file, start, len, Advice::WillNeed);
    }
}

/// The huge pages to read whole for `span`. If there are none, it is an empty range within `span`.
fn huge_part(span: &Range<u64>) -> Range<u64> {
    let huge = HUGE_PAGE_BYTES as u64;
    let wanted = |page: &u64| span.end.min(page + huge) - span.start.max(*page);
    let touched = (span.start - span.start % huge..span.end).step_by(HUGE_PAGE_BYTES);
    let mut pages = touched.filter(|page| wanted(page) >= LEAST_WANTED_BYTES);
    pages.next().map_or(span.end..span.end, |first| first..pages.last().unwrap_or(first) + huge)
}

/// Has the kernel read `span`, and waits for the part of it that fills huge pages.
///
/// What is [announced](announce) lands in pages of 4 KiB, which cost the processor several times as
/// much to fill, and more at each later read. Only a fault in a mapping brings a huge page.
pub fn load(file: &File, span: Range<u64>) {
    let (huge, inner) = (HUGE_PAGE_BYTES as u64, huge_part(&span));
    announce(file, span.start..inner.start);
    announce(file, inner.end..span.end);
    // One small page keeps a huge one out. A neighbour, a pile's table or a probe may have left some.
    let leftovers = [0..span.start, probe_of(&span)..probe_of(&span) + 1, span.end..u64::MAX];
    for start in inner.step_by(HUGE_PAGE_BYTES) {
        let page = start..start + huge;
        leftovers.iter().for_each(|at| evict(file, at.start.max(start)..at.end.min(page.end)));
        // An older kernel reads only the one small page.
        if fault_in(file, start).is_err() || !is_cached(file, page.clone()) {
            announce(file, page);
        }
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
    // SAFETY: the mapping is never read. If the disk fails, the advice gives an error and no signal.
    let page = unsafe { MmapOptions::new().offset(offset).len(HUGE_PAGE_BYTES).map(file)? };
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
            assert_eq!(huge_part(&in_kib(span)), in_kib(expected));
        }
    }

    #[test]
    fn a_huge_page_is_loaded_and_one_past_the_end_is_an_error_and_no_signal() {
        let (mut file, huge) = (tempfile::tempfile().unwrap(), HUGE_PAGE_BYTES as u64);
        file.write_all(&vec![1; 2 * HUGE_PAGE_BYTES]).unwrap();
        file.sync_all().unwrap();
        fadvise(&file, 0, None, Advice::DontNeed).unwrap();
        load(&file, 5..9 * huge);
        assert!(is_cached(&file, huge..huge + 1));
        assert!(fault_in(&file, 2 * huge).is_err());
    }
}
