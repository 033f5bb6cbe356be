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

/// Has the kernel start on a read, without waiting for it.
pub fn announce(file: &File, span: Range<u64>) {
    for start in span.clone().step_by(STEP_BYTES as usize) {
        let len = NonZeroU64::new(STEP_BYTES.min(span.end - start));
        let _ = fadvise(file, start, len, Advice::WillNeed);
    }
}

/// Has the kernel read `span`, and waits for the part of it that fills huge pages.
///
/// What is [announced](announce) lands in pages of 4 KiB, which cost the processor twice as much to
/// fill, and more at each later read. Only a fault in a mapping brings a huge page.
pub fn load(file: &File, span: Range<u64>) {
    let huge = HUGE_PAGE_BYTES as u64;
    let start = span.start.next_multiple_of(huge).min(span.end);
    let inner = start..(span.end - span.end % huge).max(start);
    announce(file, span.start..inner.start);
    announce(file, inner.end..span.end);
    for start in inner.step_by(HUGE_PAGE_BYTES) {
        // An older kernel reads only the one small page.
        let _ = fault_in(file, start);
        announce(file, start..start + huge);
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

/// Whether `span` seems to be in the page cache, going by the byte 128 KiB into it, or by its middle
/// if that comes first. Asking loads a small page, which further in would keep [`load`] from a huge one.
pub fn is_cached(file: &File, span: Range<u64>) -> bool {
    let mut byte = [0];
    let (into, at) = (
        &mut [IoSliceMut::new(&mut byte)],
        span.start.midpoint(span.end).min(span.start + STEP_BYTES),
    );
    preadv2(file, into, at, ReadWriteFlags::NOWAIT) != Err(Errno::AGAIN)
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
