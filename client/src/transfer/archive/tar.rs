//! Tar: ustar, GNU and PAX.
//!
//! The `tar` crate takes the end of its input for the end of the archive. Here an archive is whole
//! only if its last member is followed by the two blocks of zeros that every writer ends with.
//! More zeros than fill up its last record are a hole, as a download that stopped leaves one.

use std::{
    cell::{Cell, RefCell},
    io::{self, Read},
};

use phdfs_common::{clock::Timestamp, limits::MAX_FILE_BYTES, stored::Attributes};
use tar::{Entry, EntryType, Header};

use super::{
    DamagedStream, Kind, Member, Visit,
    expansion::{Expansion, is_past_limit, past_limit},
    explain,
    names::TarNames,
    pax::Pax,
    peek, taints_members,
};

pub(super) const BLOCK_BYTES: u64 = 512;
const TYPE_OFFSET: usize = 156;
/// The most that may lie between two members' contents. Long names and PAX records are held whole.
const MAX_HEADER_BYTES: u64 = 64 << 20;
/// Headers up to this size are usual, and do not count as expansion.
const USUAL_HEADER_BYTES: u64 = 4096;
/// A longer name ends the archive. One that is merely too long for a path fails only its member.
const MAX_NAME_BYTES: usize = 64 << 10;
/// About 86,000 parts. The time that the crate takes to read them grows with their square.
const MAX_GNU_SPARSE_MAP_BYTES: u64 = 2 << 20;
/// The blocks in a record, as nearly all writers have it.
pub(super) const USUAL_BLOCKING_FACTOR: u32 = 20;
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
struct ReadState {
    position: Cell<u64>,
    /// Where the last member's contents end, with their padding.
    contents_end: Cell<u64>,
    has_ended: Cell<bool>,
    /// What has been read since `contents_end`.
    headers: RefCell<Vec<u8>>,
}

struct Tracked<'a, R>(R, &'a ReadState, &'a Expansion);

impl<R: Read> Read for Tracked<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let Self(input, ReadState { position, contents_end, has_ended, headers }, expansion) = self;
        let len = input.read(into)?;
        // The crate never reads across the end of a member.
        match position.get().checked_sub(contents_end.get()) {
            None => expansion.add(len as u64)?,
            Some(MAX_HEADER_BYTES..) => {
                return Err(past_limit(
                    "over 64 MiB of headers or zeros follow each other in it, as in a download \
                     that never finished; run this again on a sound copy",
                ));
            }
            Some(_) => headers.borrow_mut().extend_from_slice(&into[..len]),
        }
        position.set(position.get() + len as u64);
        has_ended.set(has_ended.get() || (len == 0 && !into.is_empty()));
        Ok(len)
    }
}

pub(super) fn read(
    input: impl Read,
    blocking_factor: u32,
    expansion: &Expansion,
    names: &mut TarNames,
    visit: Visit,
) -> io::Result<()> {
    let (head, mut input) = peek(input, BLOCK_BYTES).map_err(explain)?;
    // A volume label has no size, without which the crate takes its header for a broken one.
    if head.get(TYPE_OFFSET) == Some(&b'V') {
        input.read_exact(&mut [0; BLOCK_BYTES as usize]).map_err(explain)?;
    }
    let state = ReadState::default();
    let input = Tracked(input, &state, expansion);
    read_members(input, blocking_factor, names, visit).map_err(|cause| {
        if taints_members(&cause) {
            return cause;
        }
        let is_cut = state.has_ended.get() && !is_past_limit(&cause);
        explain(if is_cut { io::ErrorKind::UnexpectedEof.into() } else { cause })
    })
}

fn read_members(
    input: Tracked<impl Read>,
    blocking_factor: u32,
    names: &mut TarNames,
    visit: Visit,
) -> io::Result<()> {
    let Tracked(_, state, expansion) = input;
    let mut archive = tar::Archive::new(input);
    // Reads on into archives that were joined with `cat`, and so to the compressor's checksum.
    archive.set_ignore_zeros(true);
    let (mut global_mtime, mut starts_next_tar, mut name_before) = (None, false, Vec::new());
    for entry in archive.entries()? {
        let mut entry = entry?;
        if starts_with_end_marker(&state.headers.borrow(), blocking_factor)? {
            (global_mtime, starts_next_tar) = (None, true);
        }
        if entry.header().entry_type() == EntryType::XGlobalHeader {
            let mut records = Vec::new();
            entry.read_to_end(&mut records)?;
            let Pax { mtime, comment, .. } = Pax::parse(&records)?;
            global_mtime = mtime.or(global_mtime);
            if let Some(comment) = comment {
                let attributes = attributes(entry.header(), None);
                visit(
                    Member::new(b"", Ok(String::new()), Kind::Comment(comment), attributes),
                    &mut io::empty(),
                )?;
            }
            expansion.add(state.headers.take().len() as u64)?;
            state.contents_end.set(state.position.get().next_multiple_of(BLOCK_BYTES));
            continue;
        }
        let headers = state.headers.take();
        expansion.add((headers.len() as u64).saturating_sub(USUAL_HEADER_BYTES))?;
        let pax = Pax::among(&headers)?;
        let is_gnu_sparse = entry.header().entry_type().is_gnu_sparse();
        let data_bytes = if is_gnu_sparse { entry.header().entry_size()? } else { entry.size() };
        // The crate misses a size after a newline, and would take the contents for headers.
        if pax.size.is_some_and(|size| size != data_bytes) {
            return Err(io::Error::other("a member's PAX size cannot be followed"));
        }
        // The crate has checked that this does not overflow. It skips what `visit` leaves unread.
        state.contents_end.set(state.position.get() + data_bytes.next_multiple_of(BLOCK_BYTES));

        let pax_name = pax.sparse.name.clone().or_else(|| pax.name.clone());
        let is_from_pax = pax_name.is_some();
        let name = pax_name.unwrap_or_else(|| entry.path_bytes().into_owned());
        if name.len() > MAX_NAME_BYTES {
            let (len, start) = (name.len(), name[..40].escape_ascii());
            return Err(past_limit(format!(
                "the name that starts \"{start}\" has {len} bytes, and a path has 4096 at most"
            )));
        }
        expansion.add_member(&name, &name_before)?;
        let size = pax.sparse.real_size.unwrap_or(entry.size());
        // A file that is too large is refused by name, and its holes are never read.
        if size > MAX_FILE_BYTES {
            expansion.expect(data_bytes)?;
        } else {
            expansion.expect(size)?;
            expansion.add_holes(size, data_bytes)?;
        }

        let kind = if is_gnu_sparse && headers.len() as u64 > MAX_GNU_SPARSE_MAP_BYTES {
            Kind::Unusable("it has too many holes for GNU's format; use tar --format=pax".into())
        } else {
            kind(&entry, &pax, &name, size, names)
        };
        let attributes = attributes(entry.header(), pax.mtime.or(global_mtime));
        let mut member = Member::new(&name, names.decode(&name, is_from_pax), kind, attributes);
        member.starts_next_tar = std::mem::take(&mut starts_next_tar);
        match pax.sparse.real_size {
            Some(_) => visit(member, &mut pax.sparse.expand(&mut entry)?)?,
            None => visit(member, &mut entry)?,
        }
        name_before = name;
    }
    if state.position.get().saturating_sub(state.contents_end.get()) < 2 * BLOCK_BYTES {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    starts_with_end_marker(&state.headers.borrow(), blocking_factor).map(drop)
}

/// Whether the `bytes` after a member's contents start with the blocks of zeros that end a tar.
fn starts_with_end_marker(bytes: &[u8], blocking_factor: u32) -> io::Result<bool> {
    let blocks = bytes.chunks(BLOCK_BYTES as usize);
    match blocks.take_while(|block| block.iter().all(|&byte| byte == 0)).count() {
        1 => Err(io::Error::other("a member's header has been wiped")),
        zeros if zeros < 2 + blocking_factor as usize => Ok(zeros > 0),
        zeros => Err(io::Error::other(DamagedStream(io::Error::other(format!(
            "it has {zeros} blocks of zeros in a row, as a download that never finished does; run \
             this again on a sound copy, or if `tar -b N` wrote it, give --blocking-factor N"
        ))))),
    }
}

fn kind(entry: &Entry<impl Read>, pax: &Pax, name: &[u8], size: u64, names: &mut TarNames) -> Kind {
    let mut target = || match &pax.link_target {
        Some(target) => names.decode(target, true),
        None => names.decode(&entry.link_name_bytes().unwrap_or_default(), false),
    };
    match entry.header().entry_type() {
        EntryType::Directory => Kind::Dir,
        // How the oldest tars, and incremental ones, write a directory.
        EntryType::Regular if name.ends_with(b"/") => Kind::dir(size),
        other if other.as_byte() == b'D' => Kind::Dir,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Kind::File { size },
        EntryType::Symlink => Kind::link(Kind::Symlink, target()),
        EntryType::Link => Kind::link(Kind::HardLink, target()),
        EntryType::Char | EntryType::Block | EntryType::Fifo => {
            Kind::Unusable("it is a device or pipe, not a regular file".into())
        }
        other => Kind::Unusable(format!("its type {:?} is unknown", other.as_byte() as char)),
    }
}

fn attributes(header: &Header, pax_mtime: Option<Timestamp>) -> Attributes {
    // A time before 1970 is in two's complement.
    let seconds = header.mtime().unwrap_or(0) as i64;
    let mtime = pax_mtime.unwrap_or(Timestamp(seconds.saturating_mul(NANOS)));
    Attributes { mtime, mode: header.mode().unwrap_or(0o644) & 0o777 }
}
