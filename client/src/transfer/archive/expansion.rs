//! The limit on how much an archive may unpack to.
//!
//! By default that is a fixed allowance plus a multiple of the archive's own bytes. It holds at
//! every point of a tar, for the bytes read so far, so a bomb is stopped early however long it is.
//! A size that a header declares is checked before any of it is unpacked. Names count as well as
//! contents, because an import keeps them in memory.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytesize::ByteSize;
use phdfs_common::limits::MAX_PATH_BYTES;

const ALLOWANCE_BYTES: u64 = 512 << 20;
/// Text and tables shrink up to about 30 times. Zeros shrink 229 times even with `gzip -1`.
const MAX_RATIO: u64 = 100;
/// About what is kept for each member, apart from its name.
const MEMBER_BYTES: u64 = 256;
/// A probe judges an archive once it has unpacked this much.
const PROBE_BYTES: u64 = 1 << 20;

/// Counts what one archive has unpacked to. Clones share the counts.
#[derive(Clone, Default)]
pub(super) struct Expansion {
    /// The user's limit, in place of the default one.
    pub limit: Option<u64>,
    is_probe: bool,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    /// The size of the archive's file, or 0 for a pipe.
    size: AtomicU64,
    read: AtomicU64,
    unpacked: AtomicU64,
}

/// An error that says that the archive is past a limit, and not that it is damaged.
pub(super) fn past_limit(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::QuotaExceeded, why.into())
}

pub(super) fn is_past_limit(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::QuotaExceeded
}

impl Expansion {
    /// The same limit, with nothing counted.
    pub fn restarted(&self) -> Self {
        Self { limit: self.limit, ..Self::default() }
    }

    /// For a trial reading, which ends with an error as soon as the archive looks ordinary.
    pub fn probe(&self) -> Self {
        Self { is_probe: true, ..self.restarted() }
    }

    pub fn set_size(&self, bytes: u64) {
        self.counts.size.store(bytes, Relaxed);
    }

    /// Notes that more of the archive's own bytes have been read.
    pub fn add_read(&self, bytes: u64) {
        self.counts.read.fetch_add(bytes, Relaxed);
    }

    fn allowed(&self, archive_bytes: u64) -> u64 {
        let by_ratio = archive_bytes.saturating_mul(MAX_RATIO).saturating_add(ALLOWANCE_BYTES);
        self.limit.unwrap_or(by_ratio)
    }

    fn check(&self, unpacked: u64, archive_bytes: u64) -> io::Result<()> {
        if unpacked <= self.allowed(archive_bytes) {
            return Ok(());
        }
        let limit = match self.limit {
            Some(limit) => ByteSize(limit).to_string(),
            None => format!("{} plus {MAX_RATIO} times its own bytes", ByteSize(ALLOWANCE_BYTES)),
        };
        Err(past_limit(format!(
            "{} of it would unpack to {} or more, and the limit is {limit}; if that is as it \
             should be, give its whole unpacked size or more as --max-unpacked",
            ByteSize(archive_bytes),
            ByteSize(unpacked),
        )))
    }

    /// Counts bytes that have been unpacked, or are certain to be.
    pub fn add(&self, bytes: u64) -> io::Result<()> {
        // Only the thread that reads the archive writes this.
        let unpacked = self.counts.unpacked.load(Relaxed).saturating_add(bytes);
        self.counts.unpacked.store(unpacked, Relaxed);
        let read = self.counts.read.load(Relaxed);
        if self.is_probe && unpacked >= PROBE_BYTES && unpacked / MAX_RATIO <= read {
            return Err(io::Error::other("the probe has seen enough"));
        }
        self.check(unpacked, read)
    }

    /// Checks that the whole archive is large enough to hold `bytes` more, without counting them.
    pub fn expect(&self, bytes: u64) -> io::Result<()> {
        match self.counts.size.load(Relaxed) {
            0 if self.limit.is_none() => Ok(()),
            size => self.check(self.counts.unpacked.load(Relaxed).saturating_add(bytes), size),
        }
    }

    /// Counts the holes of a sparse file of `size` bytes, less the allowance that its data brings.
    pub fn add_holes(&self, size: u64, data_bytes: u64) -> io::Result<()> {
        let ratio = if self.limit.is_some() { 1 } else { MAX_RATIO };
        self.add(size.saturating_sub(data_bytes.saturating_mul(ratio)))
    }

    /// Counts a member's path, and those of its directories that the member before did not have.
    pub fn add_member(&self, name: &[u8], name_before: &[u8]) -> io::Result<()> {
        // A longer one is never stored, and so has no directories.
        let path = if name.len() <= MAX_PATH_BYTES { name } else { &[] };
        let shared = path.iter().zip(name_before).take_while(|(a, b)| a == b).count();
        let new_dirs: usize = (shared..path.len()).filter(|&at| path[at] == b'/').sum();
        self.add(MEMBER_BYTES + (name.len() + new_dirs) as u64)
    }

    fn unused(&self) -> u64 {
        let Counts { size, read, unpacked } = &*self.counts;
        let allowed = self.allowed(size.load(Relaxed).max(read.load(Relaxed)));
        allowed.saturating_sub(unpacked.load(Relaxed))
    }
}

/// What the copies that links become may add up to. A link can lead into another archive, so they
/// share what all the archives have left of their limits.
pub(in crate::transfer) struct LinkBudget {
    archives: Vec<Expansion>,
    spent: u64,
}

impl LinkBudget {
    pub fn new(archives: &[super::Archive]) -> Self {
        Self { archives: archives.iter().map(|one| one.expansion.clone()).collect(), spent: 0 }
    }

    /// Takes all of `sizes`, or none.
    pub fn spend(&mut self, sizes: impl Iterator<Item = u64>) -> io::Result<()> {
        let total = sizes.fold(self.spent, u64::saturating_add);
        let unused = self.archives.iter().map(Expansion::unused).fold(0, u64::saturating_add);
        if total > self.spent && total > unused {
            return Err(past_limit(format!(
                "its links would be stored as {} of copies, and its limit leaves {}; if that is \
                 as it should be, give its whole unpacked size or more as --max-unpacked",
                ByteSize(total),
                ByteSize(unused),
            )));
        }
        self.spent = total;
        Ok(())
    }
}
