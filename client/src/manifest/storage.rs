//! How a manifest lies on a machine's disk: a *head*, and a *pack* of pages.
//!
//! ```text
//! head:   "PHDFSMAN", format u32, sections: pack | root | offsets, crc of the sections u32
//! pack:   its name u64 and its length u64. The name 0 stands for the rest of the head's own file.
//! offsets: columns: where each page starts in the pack
//! ```
//!
//! A head never changes. A pack only grows, and the heads of several versions may share one. Each
//! page has its place there from the start, as a hole that any process may fill. A page is believed
//! only if it matches its checksum, so nothing needs a journal.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
};

use bytes::{Buf, Bytes};
use memmap2::Mmap;
use phdfs_common::checksum::crc32c;
use rustix::fs::{Advice, OFlags, fadvise, fcntl_getfl};

use super::{
    columns::{Columns, join_sections, split_sections},
    root::Root,
};

const MAGIC: &[u8; 8] = b"PHDFSMAN";
const FORMAT: u32 = 2;

pub(crate) fn unknown_format(format: u64) -> io::Error {
    let why = format!("its format version {format} is unknown to this build of phdfs");
    io::Error::new(io::ErrorKind::InvalidData, why)
}

pub(crate) fn damaged() -> io::Error {
    io::Error::other("it is damaged")
}

pub(crate) fn map(file: &File) -> io::Result<Bytes> {
    // SAFETY: no byte of these files changes once it has matched a checksum, and they never shrink.
    // Eviction unlinks them, which leaves a mapping intact.
    Ok(Bytes::from_owner(unsafe { Mmap::map(file)? }))
}

/// Takes the magic and the format off the front of a manifest's file.
pub(super) fn take_format(bytes: &mut Bytes) -> io::Result<u32> {
    let format = bytes.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk).ok_or_else(damaged)?;
    let format = u32::from_le_bytes(*format);
    bytes.advance(MAGIC.len() + 4);
    Ok(format)
}

pub(crate) struct Head {
    pub root: Root,
    pub pack_name: u64,
    pub pack_len: u64,
    offsets: Columns<1>,
}

impl Head {
    pub fn new(root: Root, pack_name: u64, pack_len: u64, offsets: &[[u64; 1]]) -> Self {
        let offsets =
            Columns::decode(Columns::encode(offsets).into()).expect("it was just encoded");
        Self { root, pack_name, pack_len, offsets }
    }

    /// The same root, with its pages end to end in a pack of their own.
    pub fn compacted(&self, pack_name: u64) -> Self {
        let root = Root::decode(self.root.bytes.clone()).expect("it was decoded before");
        let (mut offsets, mut end) = (Vec::new(), 0);
        for page in 0..root.pages() {
            offsets.push([end]);
            end += root.info(page).len as u64;
        }
        Self::new(root, pack_name, end, &offsets)
    }

    pub fn offset(&self, page: usize) -> u64 {
        self.offsets.cell(page, 0)
    }

    pub fn write(&self, output: &mut impl Write) -> io::Result<()> {
        let pack = [self.pack_name, self.pack_len].map(u64::to_le_bytes);
        let offsets: Vec<_> = (0..self.offsets.len()).map(|page| self.offsets.row(page)).collect();
        let body =
            join_sections([pack.as_flattened(), &self.root.bytes, &Columns::encode(&offsets)]);
        output.write_all(
            &[MAGIC, &FORMAT.to_le_bytes()[..], &body, &crc32c(&body).to_le_bytes()].concat(),
        )
    }

    /// Takes a head off the front of `bytes`.
    pub fn take(bytes: &mut Bytes) -> io::Result<Self> {
        match take_format(bytes)? {
            FORMAT => Self::take_body(bytes).ok_or_else(damaged),
            other => Err(unknown_format(other.into())),
        }
    }

    fn take_body(bytes: &mut Bytes) -> Option<Self> {
        let all = bytes.clone();
        let [mut pack, root, offsets] = split_sections(bytes)?;
        (crc32c(&all[..all.len() - bytes.len()]) == bytes.try_get_u32_le().ok()?).then_some(())?;
        let (pack_name, pack_len) = (pack.try_get_u64_le().ok()?, pack.try_get_u64_le().ok()?);
        let (root, offsets) = (Root::decode(root)?, Columns::decode(offsets)?);
        (offsets.len() == root.pages()).then_some(Self { root, pack_name, pack_len, offsets })
    }
}

/// A head with its pack.
pub(crate) struct Stored {
    pub head: Head,
    /// Absent if the pages follow the head, in which case there are no holes.
    pub pack_file: Option<File>,
    pack: Bytes,
}

impl Stored {
    pub fn new(head: Head, pack_file: File) -> io::Result<Self> {
        // Reading ahead in a hole would fill the page cache with zeros.
        let _ = fadvise(&pack_file, 0, None, Advice::Random);
        let pack = Some(map(&pack_file)?).filter(|pack| pack.len() as u64 >= head.pack_len);
        Ok(Self { pack: pack.ok_or_else(damaged)?, head, pack_file: Some(pack_file) })
    }

    pub fn writable_pack(&self) -> Option<&File> {
        self.pack_file
            .as_ref()
            .filter(|pack| fcntl_getfl(pack).is_ok_and(|f| f.contains(OFlags::RDWR)))
    }

    /// What [`Stored::write_whole`] wrote.
    pub fn whole(mut bytes: Bytes) -> io::Result<Self> {
        Ok(Self { head: Head::take(&mut bytes)?, pack_file: None, pack: bytes })
    }

    /// Writes one file with all pages.
    pub fn write_whole(&self, output: &mut impl Write) -> io::Result<()> {
        self.head.compacted(0).write(output)?;
        (0..self.head.root.pages())
            .try_for_each(|page| output.write_all(&self.page(page).ok_or_else(damaged)?))
    }

    /// A page's bytes, if they are there and sound.
    pub fn page(&self, page: usize) -> Option<Bytes> {
        let (offset, info, mut start) = (self.head.offset(page), self.head.root.info(page), [0; 4]);
        if let Some(file) = &self.pack_file {
            file.read_exact_at(&mut start, offset).ok().filter(|()| start != [0; 4])?;
        }
        let bytes = self.pack.get(offset as usize..)?.get(..info.len)?;
        (crc32c(bytes) == info.crc).then(|| self.pack.slice_ref(bytes))
    }

    /// Fills a page's place.
    pub fn put(&self, page: usize, bytes: &[u8]) -> io::Result<()> {
        debug_assert_eq!(bytes.len(), self.head.root.info(page).len);
        self.pack_file.as_ref().ok_or_else(damaged)?.write_all_at(bytes, self.head.offset(page))
    }
}
