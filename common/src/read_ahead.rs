//! Telling the kernel of reads to come.

use std::{fs::File, io::IoSliceMut, num::NonZeroU64, ops::Range};

use rustix::{
    fs::{Advice, fadvise},
    io::{Errno, ReadWriteFlags, preadv2},
};

/// Linux may cut a longer piece of advice short.
const STEP_BYTES: u64 = 128 << 10;

/// Has the kernel start on a read, without waiting for it.
pub fn announce(file: &File, span: Range<u64>) {
    for start in span.clone().step_by(STEP_BYTES as usize) {
        let len = NonZeroU64::new(STEP_BYTES.min(span.end - start));
        let _ = fadvise(file, start, len, Advice::WillNeed);
    }
}

/// Whether `span` seems to be in the page cache, going by one byte in its middle.
pub fn is_cached(file: &File, span: Range<u64>) -> bool {
    let mut byte = [0];
    let (into, at) = (&mut [IoSliceMut::new(&mut byte)], span.start.midpoint(span.end));
    preadv2(file, into, at, ReadWriteFlags::NOWAIT) != Err(Errno::AGAIN)
}
