//! Tar: ustar, GNU and PAX.
//!
//! The `tar` crate takes the end of its input for the end of the archive. Here an archive is whole
//! only if its last member is followed by the two blocks of zeros that every writer ends with.

use std::{
    cell::{Cell, RefCell},
    io::{self, Read},
};

use phdfs_common::{clock::Timestamp, wire::Attributes};
use tar::{Entry, EntryType, Header};

use super::{Kind, Member, Visit, explain, pax::Pax, peek};

pub(super) const BLOCK_BYTES: u64 = 512;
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
    /// What has been read under a limit, which is all but the contents of members.
    headers: RefCell<Vec<u8>>,
}

struct Gauged<'a, R>(R, &'a Gauge);

impl<R: Read> Read for Gauged<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Self(input, Gauge { position, limit, has_ended, headers }) = self;
        if position.get() > limit.get() {
            return Err(io::Error::other("a member's headers are longer than 64 MiB"));
        }
        let len = input.read(into)?;
        if limit.get() != u64::MAX {
            headers.borrow_mut().extend_from_slice(&into[..len]);
        }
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
        if entry.header().entry_type() == EntryType::XGlobalHeader {
            let mut records = Vec::new();
            entry.read_to_end(&mut records)?;
            global_mtime = Pax::parse(&records)?.mtime.or(global_mtime);
        } else {
            let headers = gauge.headers.borrow();
            // They start with the padding of the member before.
            let pax = Pax::among(&headers[headers.len() % BLOCK_BYTES as usize..])?;
            drop(headers);
            gauge.limit.set(u64::MAX);
            // The crate misses a size after a newline, and would take the contents for headers.
            if pax.size.is_some_and(|size| size != entry.size()) {
                return Err(io::Error::other("a member's PAX size cannot be followed"));
            }
            let mut member = describe(&entry, &pax, global_mtime);
            match pax.sparse.real_size() {
                Some(size) => {
                    member.kind = Kind::File { size };
                    member.name = pax.sparse.name().unwrap_or(member.name);
                    visit(member, &mut pax.sparse.expand(&mut entry)?)?;
                }
                None => visit(member, &mut entry)?,
            }
        }
        gauge.headers.borrow_mut().clear();
        io::copy(&mut entry, &mut io::sink())?;
        last_end = gauge.position.get().next_multiple_of(BLOCK_BYTES);
        gauge.limit.set(last_end + MAX_HEADER_BYTES);
    }
    if gauge.position.get() < last_end + 2 * BLOCK_BYTES {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

fn describe(entry: &Entry<impl Read>, pax: &Pax, global_mtime: Option<Timestamp>) -> Member {
    let header = entry.header();
    let name = pax.name.clone().unwrap_or_else(|| entry.path_bytes().into_owned());
    let plain_target = || entry.link_name_bytes().unwrap_or_default().into_owned();
    let target = || pax.link_target.clone().unwrap_or_else(plain_target);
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
    let mtime = pax.mtime.or(global_mtime).unwrap_or(Timestamp(seconds.saturating_mul(NANOS)));
    let mode = header.mode().unwrap_or(0o644) & 0o777;
    Member { name, kind, attributes: Attributes { mtime, mode } }
}
