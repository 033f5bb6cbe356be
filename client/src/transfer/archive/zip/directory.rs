//! A zip's central directory, and where each member really lies.
//!
//! `rawzip` parses the records, and reads to the directory's end whatever the count says. Some
//! writers, such as macOS's, use no zip64 records and let counts, offsets and sizes wrap around.
//! Their members follow each other in the directory's order, from which the true values are found.
//!
//! A directory is believed only if it covers the file: its first member is the file's first, no two
//! overlap, and no other archive follows. Otherwise it may be that of a zip inside a truncated one,
//! or of the last of several joined ones, and the rest would be lost without a word.

use std::io;

use phdfs_common::{clock::Timestamp, limits::MAX_PATH_BYTES, stored::Attributes};
use rawzip::{
    CreatorSystem, RangeReader, ReaderAt, ZipFileHeaderRecord, ZipLocator,
    extra_fields::ExtraFieldId, time::UtcDateTime,
};

use super::{
    super::{HEAD_BYTES, decompress::Compression, is_other_archive, split::Joined, tar},
    LocalHeader, WRAP,
};
use crate::error::Excerpt;

const UNIX_TYPE_MASK: u32 = 0o170_000;
const UNIX_DIR: u32 = 0o040_000;
const UNIX_SYMLINK: u32 = 0o120_000;
const DOS_DIR: u32 = 0x10;
const PART_NUMBER_AT: u64 = 34;

/// What the directory says of a member.
pub(super) struct Entry {
    /// Cut short once it is too long to be a path.
    pub name: Vec<u8>,
    /// Of the name as the local header has it too.
    pub raw_name_crc: u32,
    pub is_name_utf8: bool,
    /// Windows writes names in the machine's code page, and may separate them with `\`.
    pub is_from_windows: bool,
    pub is_dir: bool,
    pub is_symlink: bool,
    pub is_encrypted: bool,
    pub flags: u16,
    pub method: u16,
    pub crc: u32,
    pub attributes: Attributes,
    pub size: u64,
    pub compressed_size: u64,
    /// Of its local header, in the file.
    pub offset: u64,
    /// Where the next member or the directory starts.
    pub end: u64,
}

/// A file from `start` on.
struct Tail<'a> {
    file: &'a Joined,
    start: u64,
}

impl ReaderAt for Tail<'_> {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read_at(into, self.start.saturating_add(offset))
    }
}

pub(super) fn range(file: &Joined, range: std::ops::Range<u64>) -> impl io::Read {
    RangeReader::new(Tail { file, start: 0 }, range)
}

fn unsound(why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!(
        "the archive is truncated or damaged ({why}); if it is a part of a split zip, put all \
         parts in one directory, or join them with `zip -s0`"
    ))
}

/// The members in the directory's order. `first` is where the file's first local header lies.
pub(super) fn read(file: &Joined, first: u64) -> io::Result<Vec<Entry>> {
    // In a zip that spans files, offsets start from the file that they point into.
    let starts = (0..file.parts()).rev().filter_map(|part| file.start_of(part));
    let spanned = starts.filter(|_| first == super::MARKER_BYTES && file.parts() > 1);
    if let Some(entries) =
        spanned.map(|start| read_from(file, start, first, true)).find_map(Result::ok)
    {
        return Ok(entries);
    }
    // Behind a stub, they start either from the file's first byte or from the stub's end.
    read_from(file, 0, first, false).or_else(|error| match first {
        0 => Err(error),
        _ => read_from(file, first, first, false).map_err(|_| error),
    })
}

fn read_from(file: &Joined, start: u64, first: u64, is_spanned: bool) -> io::Result<Vec<Entry>> {
    let len = file.len();
    let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
    let archive = ZipLocator::new()
        .locate_in_reader(Tail { file, start }, &mut buffer, len.saturating_sub(start))
        .map_err(|(_, cause)| unsound(cause))?;
    let (mut records, mut entries) = (archive.entries(&mut buffer), Vec::new());
    while let Some(record) = records.next_entry().map_err(unsound)? {
        let mut own_start = start;
        if is_spanned {
            // `rawzip` does not give the number of a member's file.
            let (mut part, at) =
                ([0; 2], start + record.central_directory_offset() + PART_NUMBER_AT);
            io::Read::read_exact(&mut range(file, at..at + 2), &mut part)?;
            own_start = file
                .start_of(u16::from_le_bytes(part).into())
                .ok_or_else(|| unsound("a part is missing"))?;
        }
        entries.push(describe(&record, own_start));
    }
    let (stated, found) = (archive.entries_hint(), entries.len() as u64);
    let is_too_many = found > 0xffff && [found % 0x1_0000, 0xffff].contains(&stated);
    if stated != found && !is_too_many {
        return Err(unsound(format!("its index has {found} members, and says it has {stated}")));
    }
    check_nothing_follows(file, start + archive.end_offset(), first)?;

    let directory = start + archive.directory_offset();
    let as_stated = lay_out(&mut entries, first, directory);
    if as_stated.is_err() && directory - start >= WRAP {
        unwrap_offsets(file, &mut entries, first, directory)?;
        lay_out(&mut entries, first, directory)?;
    } else {
        as_stated?;
    }
    Ok(entries)
}

/// Bytes after the directory are harmless, unless they show that the zip is only a part of the file.
fn check_nothing_follows(file: &Joined, end: u64, first: u64) -> io::Result<()> {
    // The directory is looked for only near the file's end, so this is short.
    let mut rest = Vec::new();
    io::Read::read_to_end(&mut range(file, end..file.len().max(end)), &mut rest)?;
    let Some(at) = rest.iter().position(|&byte| byte != 0 && !byte.is_ascii_whitespace()) else {
        return Ok(());
    };
    let head = &rest[at..rest.len().min(at + HEAD_BYTES as usize)];
    let has_stub = first > super::MARKER_BYTES;
    let is_archive = head.starts_with(b"PK") || tar::starts(head) || is_other_archive(head);
    if has_stub || is_archive || Compression::of(head).is_some() {
        return Err(io::Error::other(
            "a zip is only a part of it, so it is truncated, or several archives joined, or of \
             another format; give each archive whole and on its own",
        ));
    }
    Ok(())
}

/// Sets each member's `end`, and checks that together they cover the file.
fn lay_out(entries: &mut [Entry], first: u64, directory: u64) -> io::Result<()> {
    let mut by_offset: Vec<_> = entries.iter_mut().collect();
    by_offset.sort_by_key(|entry| entry.offset);
    if by_offset.first().map_or(directory, |entry| entry.offset) != first {
        return Err(io::Error::other(
            "its index does not start at its first member, so it is truncated, or a part of a \
             split zip, or several zips joined; give each archive whole and on its own",
        ));
    }
    let mut end = directory;
    for entry in by_offset.into_iter().rev() {
        match end.checked_sub(entry.least_end()) {
            None => {
                return Err(io::Error::other(format!(
                    "its member {} overlaps what follows it, so the archive is damaged or a \
                     zip bomb",
                    Excerpt(&String::from_utf8_lossy(&entry.name))
                )));
            }
            Some(WRAP..) => return Err(unsound("its index leaves a gap of 4 GiB or more")),
            Some(_) => (entry.end, end) = (end, entry.offset),
        }
    }
    Ok(())
}

/// Restores the high bits of offsets and compressed sizes. Each member lies at the first place
/// after the one before that has its offset's low bits and a local header.
fn unwrap_offsets(file: &Joined, entries: &mut [Entry], first: u64, end: u64) -> io::Result<()> {
    let mut earliest = first;
    for entry in entries.iter_mut() {
        let nearest = earliest.saturating_add(entry.offset.wrapping_sub(earliest) % WRAP);
        let mut places = (nearest..end).step_by(WRAP as usize);
        let place = places.find(|&at| LocalHeader::read(range(file, at..end)).is_ok());
        entry.offset = place.ok_or_else(|| unsound("a member is not where its index says"))?;
        earliest = entry.least_end();
    }
    let mut next = end;
    for entry in entries.iter_mut().rev() {
        let lost = next.saturating_sub(entry.least_end()) / WRAP * WRAP;
        entry.compressed_size += lost;
        if entry.method == super::STORED {
            entry.size = entry.size.saturating_add(lost);
        }
        next = entry.offset;
    }
    Ok(())
}

impl Entry {
    /// Where it would end if its local header had no name and no extra fields.
    pub fn least_end(&self) -> u64 {
        self.offset.saturating_add(LocalHeader::BYTES as u64).saturating_add(self.compressed_size)
    }
}

fn describe(record: &ZipFileHeaderRecord, start: u64) -> Entry {
    use CreatorSystem as System;
    let path = record.file_path();
    let raw_name: &[u8] = path.as_ref();
    let unicode_name = unicode_name(record, raw_name);
    let name = unicode_name.unwrap_or(raw_name);
    let says_utf8 = unicode_name.is_some() || record.flags().is_utf8();
    let system = record.version_made_by().creator_system();
    let is_from_windows = [System::FAT, System::NTFS, System::MVS, System::VFAT].contains(&system);
    let unix_mode = if is_from_windows { 0 } else { record.external_attributes() >> 16 };
    let is_marked_dir = unix_mode & UNIX_TYPE_MASK == UNIX_DIR
        || (is_from_windows && record.external_attributes() & DOS_DIR != 0);
    let size = record.uncompressed_size_hint();
    Entry {
        name: name[..name.len().min(MAX_PATH_BYTES + 1)].to_owned(),
        raw_name_crc: rawzip::crc32(raw_name),
        is_name_utf8: says_utf8 && str::from_utf8(name).is_ok(),
        is_from_windows,
        is_dir: is_marked_dir && size == 0,
        is_symlink: unix_mode & UNIX_TYPE_MASK == UNIX_SYMLINK,
        is_encrypted: record.flags().is_encrypted(),
        flags: record.flags().bits(),
        method: record.compression_method().as_u16(),
        crc: record.crc32(),
        attributes: Attributes { mtime: mtime(record), mode: unix_mode & 0o777 },
        size,
        compressed_size: record.compressed_size_hint(),
        offset: record.local_header_offset().saturating_add(start),
        end: 0,
    }
}

/// The name in Info-ZIP's extra field. It counts only while its checksum fits the plain name.
fn unicode_name<'a>(record: &'a ZipFileHeaderRecord, plain_name: &[u8]) -> Option<&'a [u8]> {
    let (_, field) =
        record.extra_fields().find(|(id, _)| *id == ExtraFieldId::INFO_ZIP_UNICODE_PATH)?;
    let (crc, name) = field.strip_prefix(&[1])?.split_first_chunk()?;
    (u32::from_le_bytes(*crc) == rawzip::crc32(plain_name) && !name.is_empty()).then_some(name)
}

/// A member with no time in UTC has one in an unknown zone, which is taken for UTC.
fn mtime(record: &ZipFileHeaderRecord) -> Timestamp {
    let time = record.last_modified();
    let (year, month, day) = (time.year(), time.month(), time.day());
    let (hour, minute, second) = (time.hour(), time.minute(), time.second());
    let utc = UtcDateTime::from_components(year, month, day, hour, minute, second, 0);
    Timestamp(utc.map_or(0, |utc| utc.to_unix().saturating_mul(1_000_000_000)))
}
