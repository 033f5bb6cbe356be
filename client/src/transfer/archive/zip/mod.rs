//! Zip and zip64: naming and unpacking the members that the [`directory`] lists.
//!
//! What concerns the whole archive is checked before the first member is given. After that each
//! member stands alone, with a checksum of its own, so one that is bad does not stop the others.

mod directory;
mod local_header;

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Cursor, Read},
};

use liblzma::{bufread::XzDecoder, stream::Stream};
use phdfs_common::{
    content_hash::{ContentHash, ContentHasher},
    limits::{MAX_FILE_BYTES, MAX_PATH_BYTES},
    stored::Attributes,
};

use self::{
    directory::Entry,
    local_header::{LocalHeader, unlisted_after},
};
use super::{
    Archive, Kind, Member, Visit,
    decompress::{Compression, Window},
    expansion::{Expansion, is_past_limit},
    names::{ASK_FOR_ENCODING, NameEncoding},
    split::Joined,
};

/// The most that may come before the first member, such as the program of a self-extracting zip.
pub(super) const MAX_STUB_BYTES: u64 = 16 << 20;
/// A zip that was written to be split starts with a marker.
const MARKER_BYTES: u64 = 4;
/// Without zip64 records, offsets and sizes are kept modulo this.
const WRAP: u64 = 1 << 32;
const BUFFER_BYTES: u64 = 256 << 10;

const STORED: u16 = 0;
const DEFLATE: u16 = 8;
const DEFLATE64: u16 = 9;
const BZIP2: u16 = 12;
const LZMA: u16 = 14;
const OLD_ZSTD: u16 = 20;
const ZSTD: u16 = 93;
const XZ: u16 = 95;
/// The flag of an LZMA member whose data ends with a marker.
const HAS_END_MARKER: u16 = 1 << 1;

/// Whether `head` is that of a zip with nothing in front, which may be empty.
pub(super) fn starts(head: &[u8]) -> bool {
    head.starts_with(LocalHeader::SIGNATURE) || head.starts_with(b"PK\x05\x06")
}

/// Where the first member lies, in the first bytes of a file that starts with something else.
pub(super) fn first_member(head: &[u8]) -> Option<u64> {
    let is_member = |&at: &usize| {
        head[at] == b'P'
            && head[at..].starts_with(LocalHeader::SIGNATURE)
            && LocalHeader::is_plausible(&head[at..])
    };
    (0..head.len()).find(is_member).map(|at| at as u64)
}

/// Reads `file`, whose first member lies at `first`.
pub(super) fn read(file: &Joined, first: u64, archive: &Archive, visit: Visit) -> io::Result<()> {
    let entries = directory::read(file, first)?;
    check_expansion(&entries, file.len(), &archive.expansion)?;
    let encoding = archive.encoding.map_or_else(|| implied_encoding(&entries), Ok)?;
    let encoding_of = |e: &Entry| if e.is_name_utf8 { NameEncoding::utf8() } else { encoding };
    // After decoding, since a `\` can be the second byte of a character in Shift JIS or GBK.
    let name_of = |entry: &Entry| {
        let name = encoding_of(entry).decode(&entry.name)?;
        Ok(if entry.is_from_windows { name.replace('\\', "/") } else { name })
    };
    let names: Vec<Result<String, String>> = entries.iter().map(name_of).collect();
    let replaced = replaced_members(&entries, &names, |entry| hash(file, entry, archive.window));
    for ((entry, name), is_replaced) in entries.iter().zip(names).zip(replaced) {
        if let Some(raw) = unlisted_after(file, entry) {
            let kind = Kind::Unusable("it is in the archive, but not in its index".into());
            let member = Member::new(&raw, encoding.decode(&raw), kind, entry.attributes);
            visit(member, &mut io::empty())?;
        }
        let ends_as_dir = name.as_ref().is_ok_and(|name| name.ends_with('/'));
        let is_dir = ends_as_dir || entry.is_dir;
        let mode = match entry.attributes.mode {
            0 if is_dir => 0o755,
            0 => 0o644,
            mode => mode,
        };
        let attributes = Attributes { mode, ..entry.attributes };
        let member = |kind| Member::new(&entry.name, name.clone(), kind, attributes);
        let open = || Contents::open(file, entry, archive.window);
        let kind = if is_dir {
            Kind::dir(entry.size)
        } else if is_replaced {
            Kind::Unusable("a later member has the same name and other contents".into())
        } else if entry.is_encrypted {
            Kind::Unusable("it is encrypted".into())
        } else if entry.is_symlink {
            let mut target = Vec::new();
            match open().and_then(|c| c.take(MAX_PATH_BYTES as u64 + 1).read_to_end(&mut target)) {
                Ok(_) => Kind::link(Kind::Symlink, encoding_of(entry).decode(&target)),
                Err(cause) => unusable(cause),
            }
        } else {
            let mut give = |contents: &mut Contents| {
                visit(member(Kind::File { size: contents.size }), contents)
            };
            match give_file(open, &mut give, &archive.expansion)? {
                Ok(()) => continue,
                Err(cause) => unusable(cause),
            }
        };
        visit(member(kind), &mut io::empty())?;
    }
    Ok(())
}

/// The directory states every size, so a zip that unpacks to too much is refused unread.
fn check_expansion(entries: &[Entry], file_bytes: u64, expansion: &Expansion) -> io::Result<()> {
    expansion.add_read(file_bytes);
    let sizes = entries.iter().map(|entry| entry.size).filter(|&size| size <= MAX_FILE_BYTES);
    expansion.add(sizes.fold(0, u64::saturating_add))?;
    let mut name_before: &[u8] = &[];
    for entry in entries {
        expansion.add_member(&entry.name, name_before)?;
        name_before = &entry.name;
    }
    Ok(())
}

/// Tools on Unix write UTF-8 without saying so, and those on Windows write the machine's code page.
/// Many of its names are valid UTF-8 by chance, so one doubtful name leaves all in doubt.
fn implied_encoding(entries: &[Entry]) -> io::Result<NameEncoding> {
    let is_in_doubt = |entry: &&Entry| {
        let is_known = entry.is_name_utf8 || entry.name.is_ascii();
        !is_known && (entry.is_from_windows || str::from_utf8(&entry.name).is_err())
    };
    match entries.iter().find(is_in_doubt) {
        None => Ok(NameEncoding::utf8()),
        Some(entry) => Err(io::Error::other(format!(
            "it does not say how names such as \"{:.300}\" are encoded; {ASK_FOR_ENCODING}",
            entry.name.escape_ascii().to_string()
        ))),
    }
}

/// For each member, whether the last one of its path has other contents.
fn replaced_members(
    entries: &[Entry],
    names: &[Result<String, String>],
    hash: impl Fn(&Entry) -> Option<ContentHash>,
) -> Vec<bool> {
    let mut lasts = HashMap::with_capacity(entries.len());
    let mut replaced = vec![false; entries.len()];
    for (index, (entry, name)) in entries.iter().zip(names).enumerate().rev() {
        let Ok(name) = name else { continue };
        let last: &Entry = lasts.entry(super::plain_path(name)).or_insert(entry);
        replaced[index] = last.offset != entry.offset
            && ((last.size, last.crc) != (entry.size, entry.crc) || hash(last) != hash(entry));
    }
    replaced
}

/// The hash of as many bytes as a member says it has, if they can be read.
fn hash(file: &Joined, entry: &Entry, window: Window) -> Option<ContentHash> {
    let contents =
        Contents::open(file, entry, window).ok().filter(|_| entry.size <= MAX_FILE_BYTES)?;
    let mut hasher = ContentHasher::default();
    io::copy(&mut contents.take(entry.size), &mut hasher).ok()?;
    Some(hasher.finish())
}

/// Hands a file's contents to `give`. If they run past a size that has wrapped around, it measures
/// them and gives them again. The inner error concerns only this member.
fn give_file<'a>(
    open: impl Fn() -> io::Result<Contents<'a>>,
    give: &mut impl FnMut(&mut Contents) -> io::Result<()>,
    expansion: &Expansion,
) -> io::Result<io::Result<()>> {
    let mut contents = match open() {
        Ok(contents) => contents,
        Err(cause) => return Ok(Err(cause)),
    };
    let outcome = give(&mut contents);
    if contents.len <= contents.size {
        return Ok(outcome);
    }
    let mut buffer = vec![0; BUFFER_BYTES as usize];
    loop {
        match contents.read(&mut buffer) {
            Ok(0) => break,
            Ok(len) => expansion.add(len as u64)?,
            Err(cause) => return Ok(Err(cause)),
        }
    }
    Ok(open().and_then(|again| give(&mut Contents { size: contents.len, ..again })))
}

fn unusable(cause: io::Error) -> Kind {
    let cause = Window::explain(cause);
    Kind::Unusable(match cause.kind() {
        _ if is_past_limit(&cause) => cause.to_string(),
        io::ErrorKind::Unsupported => format!("it cannot be unpacked ({cause})"),
        _ => format!("it is damaged ({cause})"),
    })
}

/// A member's bytes. Their end is an error unless they match its checksum, and its size up to a wrap.
struct Contents<'a> {
    decoder: Box<dyn Read + 'a>,
    size: u64,
    crc: u32,
    /// Of what has been read.
    len: u64,
    sum: flate2::Crc,
}

impl<'a> Contents<'a> {
    fn open(file: &'a Joined, entry: &Entry, window: Window) -> io::Result<Self> {
        let capacity = BUFFER_BYTES.min(entry.end - entry.offset) as usize;
        let range = directory::range(file, entry.offset..entry.end);
        let mut input = BufReader::with_capacity(capacity, range);
        LocalHeader::skip(&mut input, entry)?;
        let data = input.take(entry.compressed_size);
        let decoder: Box<dyn Read> = match entry.method {
            // Some writers give an empty file a method, and no data at all.
            _ if entry.compressed_size == 0 => Box::new(io::empty()),
            STORED => Box::new(data),
            DEFLATE => Box::new(flate2::bufread::DeflateDecoder::new(data)),
            DEFLATE64 => Box::new(deflate64::Deflate64Decoder::with_buffer(data)),
            BZIP2 => Compression::Bzip2.decoder(data, window)?,
            XZ => Compression::Xz.decoder(data, window)?,
            ZSTD | OLD_ZSTD => Box::new(window.zstd_decoder(data)?),
            LZMA => Box::new(lzma_decoder(data, entry, window)?),
            other => {
                let method = rawzip::CompressionMethod::new(other);
                let why = format!("its compression method is {method}");
                return Err(io::Error::new(io::ErrorKind::Unsupported, why));
            }
        };
        Ok(Self { decoder, size: entry.size, crc: entry.crc, len: 0, sum: flate2::Crc::new() })
    }
}

impl Read for Contents<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.decoder.read(into)?;
        self.sum.update(&into[..len]);
        self.len += len as u64;
        if len == 0 && !into.is_empty() {
            if self.len != self.size && self.len % WRAP != self.size {
                return Err(io::Error::other("its size is not what the index says"));
            }
            if self.sum.sum() != self.crc {
                return Err(io::Error::other("it does not match its checksum"));
            }
        }
        Ok(len)
    }
}

/// A zip puts four bytes before LZMA's five of properties. A `.lzma` file has the size after them.
fn lzma_decoder<R: BufRead>(
    mut data: R,
    entry: &Entry,
    window: Window,
) -> io::Result<impl Read + use<R>> {
    let mut start = [0; 9];
    data.read_exact(&mut start)?;
    let size = if entry.flags & HAS_END_MARKER == 0 { entry.size } else { u64::MAX };
    let header = [&start[4..], &size.to_le_bytes()].concat();
    let stream = Stream::new_lzma_decoder(window.lzma_memory())?;
    Ok(XzDecoder::new_stream(Cursor::new(header).chain(data), stream))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::{Crc, write::DeflateEncoder};

    use super::*;

    #[test]
    fn a_member_whose_size_has_wrapped_is_measured_and_given_again() {
        const MIBS: usize = 4097;
        // A flushed run of blocks ends on a byte and needs nothing before it, so it can be repeated.
        let (mib, mut encoder) =
            (vec![7; 1 << 20], DeflateEncoder::new(vec![], Default::default()));
        encoder.write_all(&mib).and_then(|()| encoder.flush()).unwrap();
        let (mut one, mut crc) = (Crc::new(), Crc::new());
        one.update(&mib);
        (0..MIBS).for_each(|_| crc.combine(&one));
        let empty_last_block = vec![3, 0];
        let data = [encoder.get_ref().repeat(MIBS), empty_last_block].concat();

        let words = |words: &[u32]| words.iter().flat_map(|w| w.to_le_bytes()).collect::<Vec<_>>();
        let sums = words(&[crc.sum(), data.len() as u32, 1 << 20, 1]);
        let fields = [&[20, 0, 0, 0, DEFLATE as u8, 0, 0, 0, 33, 0], &sums[..]].concat();
        let member = [LocalHeader::SIGNATURE, &fields, b"a", &data].concat();
        let index = [&b"PK\x01\x02\x14\x03"[..], &fields, &[0; 14], b"a"].concat();
        let counts = words(&[0, 0x1_0001, index.len() as u32, member.len() as u32]);
        let zip = [&member[..], &index, b"PK\x05\x06", &counts, &[0; 2]].concat();

        let mut sizes = Vec::new();
        let mut visit = |member: Member, contents: &mut dyn Read| {
            let Kind::File { size } = member.kind else { panic!("it was refused") };
            let (mut buffer, mut len) = (vec![0; 1 << 18], 0);
            while let (true, read @ 1..) = (len <= size, contents.read(&mut buffer)?) {
                len += read as u64;
            }
            sizes.push((size, len == size));
            Ok(())
        };
        let archive = Archive::stream("zip", Cursor::new(zip)).max_unpacked_bytes(5 << 30);
        archive.read(&mut visit).unwrap();
        assert_eq!(sizes, [(1 << 20, false), ((MIBS as u64) << 20, true)]);
    }
}
