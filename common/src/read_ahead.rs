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
/// A huge page is read whole if no more than this of it is unwanted. On average, 3% more is then
/// read for a full pile.
const SLACK_BYTES: u64 = HUGE_PAGE_BYTES as u64 / 4;
const SMALL_PAGE_BYTES: u64 = 4 << 10;

/// Has the kernel start on a read, without waiting for it.
pub fn announce(file: &File, span: Range<u64>) {
    for start in span.clone().step_by(STEP_BYTES as usize) {
        let len = NonZeroU64::new(STEP_BYTES.min(span.end - start));
        let _ = fadvise(file, start, len, Advice::WillNeed);
    }
}

/// Has the kernel read `span`, and waits for the part of it that fills huge pages.
///
/// What is [announced](announce) lands in pages of 4 KiB, which cost the processor several times as much to
/// fill, and more at each later read. Only a fault in a mapping brings a huge page.
pub fn load(file: &File, span: Range<u64>) {
    let huge = HUGE_PAGE_BYTES as u64;
    let start = span.start.saturating_sub(SLACK_BYTES).next_multiple_of(huge);
    let inner = start..((span.end + SLACK_BYTES) / huge * huge).max(start);
    announce(file, span.start..inner.start.min(span.end));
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
