//! Telling the kernel of reads to come.

use std::{fs::File, num::NonZeroU64, ops::Range};

use rustix::fs::{Advice, fadvise};

/// Linux may cut a longer piece of advice short.
const STEP_BYTES: u64 = 128 << 10;

/// Has the kernel start on a read, without waiting for it.
pub fn announce(file: &File, span: Range<u64>) {
    for start in span.clone().step_by(STEP_BYTES as usize) {
        let len = NonZeroU64::new(STEP_BYTES.min(span.end - start));
        let _ = fadvise(file, start, len, Advice::WillNeed);
    }
}
