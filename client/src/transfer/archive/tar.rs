//! Tar: ustar, GNU and PAX.
//!
//! The `tar` crate takes the end of its input for the end of the archive. Here an archive is whole
//! only if its last member is followed by the two blocks of zeros that every writer ends with.

use std::{
    cell::Cell,
    io::{self, Read},
};

use phdfs_common::{clock::Timestamp, wire::Attributes};
use tar::{Entry, EntryType, Header};

use super::{Kind, Member, Visit, explain, peek, sparse::Sparse};

const BLOCK_BYTES: u64 = 512;
const TYPE_OFFSET: usize = 156;
/// The most that may lie between two members' contents. Long names and PAX records are held whole.
const MAX_HEADER_BYTES: u64 = 64 << 20;
const NANOS: i64 = 1_000_000_000;

pub(super) fn starts(head: &[u8]) -> bool {
    let is_old_header = || {
        let mut header = Header::from_byte_slice(head).clone();
        let stated = header.cksum().ok();
        header.set_cksum();
        stated == header.cksum().ok()
    };
    head.get(257..262) == Some(b"ustar")
        || (head.len() == BLOCK_BYTES as usize && (head.iter().all(|&b| b == 0) || is_old_header()))
}

/// How far the input has been read.
#[derive(Default)]
struct Gauge {
    position: Cell<u64>,
    /// Reading beyond this is an error.
    limit: Cell<u64>,
    has_ended: Cell<bool>,
}

struct Gauged<'a, R>(R, &'a Gauge);

impl<R: Read> Read for Gauged<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Self(input, Gauge { position, limit, has_ended }) = self;
        if position.get() > limit.get() {
            return Err(io::Error::other("a member's headers are longer than 64 MiB"));
        }
        let len = input.read(into)?;
        position.set(position.get() + len as u64);
        has_ended.set(has_ended.get() || (len == 0 && !into.is_empty()));
        Ok(len)
    }
}

pub(super) fn read(input: impl Read, visit: Visit) -> io::Result<()> {
    let (head, mut input) = peek(input).map_err(explain)?;
    // A volume label has no size, without which the crate takes its header for a broken one.
    if head.get(TYPE_OFFSET) == Some(&b'V') {
        input.read_exact(&mut [0; BLOCK_BYTES as usize]).map_err(explain)?;
    }
    let gauge = Gauge::default();
    read_members(Gauged(input, &gauge), &gauge, visit).map_err(|cause| {
        explain(if gauge.has_ended.get() { io::ErrorKind::UnexpectedEof.into() } else { cause })
    })
}

fn read_members(input: impl Read, gauge: &Gauge, visit: Visit) -> io::Result<()> {
    let mut archive = tar::Archive::new(input);
    // Reads on into archives that were joined with `cat`, and so to the compressor's checksum.
    archive.set_ignore_zeros(true);
    let mut last_end = 0;
    let mut global_mtime = None;
    gauge.limit.set(MAX_HEADER_BYTES);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let pax = Pax::of(&mut entry)?;
        gauge.limit.set(u64::MAX);
        match entry.header().entry_type() {
            EntryType::XGlobalHeader => global_mtime = pax.mtime.or(global_mtime),
            _ => {
                let mut member = describe(&entry, pax.mtime.or(global_mtime));
                match pax.sparse.real_size() {
                    Some(size) => {
                        member.kind = Kind::File { size };
                        member.name = pax.sparse.name().unwrap_or(member.name);
                        visit(member, &mut pax.sparse.expand(&mut entry)?)?;
                    }
                    None => visit(member, &mut entry)?,
                }
            }
        }
        io::copy(&mut entry, &mut io::sink())?;
        last_end = gauge.position.get().next_multiple_of(BLOCK_BYTES);
        gauge.limit.set(last_end + MAX_HEADER_BYTES);
    }
    if gauge.position.get() < last_end + 2 * BLOCK_BYTES {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

fn describe(entry: &Entry<impl Read>, mtime: Option<Timestamp>) -> Member {
    let (header, name) = (entry.header(), entry.path_bytes().into_owned());
    let target = || entry.link_name_bytes().unwrap_or_default().into_owned();
    let kind = match header.entry_type() {
        EntryType::Directory => Kind::Dir,
        // How the oldest tars, and incremental ones, write a directory.
        EntryType::Regular if name.ends_with(b"/") => Kind::Dir,
        other if other.as_byte() == b'D' => Kind::Dir,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Kind::File { size: entry.size() }
        }
        EntryType::Symlink => Kind::Symlink(target()),
        EntryType::Link => Kind::HardLink(target()),
        EntryType::Char | EntryType::Block | EntryType::Fifo => {
            Kind::Unusable("it is a device or pipe, not a regular file".into())
        }
        other => Kind::Unusable(format!("its type {:?} is unknown", other.as_byte() as char)),
    };
    // A time before 1970 is in two's complement.
    let seconds = header.mtime().unwrap_or(0) as i64;
    let mtime = mtime.unwrap_or(Timestamp(seconds.saturating_mul(NANOS)));
    let mode = header.mode().unwrap_or(0o644) & 0o777;
    Member { name, kind, attributes: Attributes { mtime, mode } }
}

/// The PAX records that the `tar` crate leaves to its caller.
#[derive(Default)]
struct Pax {
    mtime: Option<Timestamp>,
    sparse: Sparse,
}

impl Pax {
    fn of(entry: &mut Entry<impl Read>) -> io::Result<Self> {
        let mut pax = Self::default();
        // Extended attributes are binary, and the crate takes a newline in one for a broken record.
        for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
            if record.key_bytes() == b"mtime" {
                pax.mtime = record.value().ok().and_then(parse_time);
            } else if let Some(key) = record.key_bytes().strip_prefix(b"GNU.sparse.") {
                pax.sparse.note(key, record.value_bytes())?;
            }
        }
        Ok(pax)
    }
}

/// Reads decimal seconds exactly, which a float would not.
fn parse_time(text: &str) -> Option<Timestamp> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: i128 = format!("{seconds}{fraction:0<9.9}").parse().ok()?;
    Some(Timestamp(nanos.clamp(i64::MIN.into(), i64::MAX.into()) as i64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pax_times_keep_their_nanoseconds_and_sign() {
        let times = ["7", "1700000000.123456789987", "-0.5", "soon"].map(parse_time);
        let nanos = [Some(7 * NANOS), Some(1_700_000_000_123_456_789), Some(-NANOS / 2), None];
        assert_eq!(times, nanos.map(|nanos| nanos.map(Timestamp)));
    }
}
