//! Putting a manifest together on disk, from new pages and those of an earlier one.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use phdfs_common::stored::{Attributes, FilePiece, Node};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Head, Manifest, PageBuilder, PageInfo, Record, Root, Stored};

/// A pack is shared for as long as no more than half of it, and this much, is of earlier versions.
const SPARE_PACK_BYTES: u64 = 1 << 20;
const MAX_LOCK_WAIT: Duration = Duration::from_secs(10);

/// Everything here blocks.
pub(crate) struct Builder {
    pack: File,
    pack_name: u64,
    base: Option<Arc<Stored>>,
    /// The base's pages, by digest and checksum.
    known: HashMap<(u64, u32), usize>,
    top: Option<Attributes>,
    pages: Vec<PageInfo>,
    offsets: Vec<[u64; 1]>,
    page: PageBuilder,
}

impl Builder {
    /// One whose pack has no name, and lies in `dir`.
    pub fn scratch(dir: &Path) -> io::Result<Self> {
        Self::new(None, || Ok((0, tempfile::tempfile_in(dir)?)))
    }

    /// One that adds to the pack of `base` if that is worth it, and otherwise starts a new one.
    pub fn new(
        base: Option<Arc<Stored>>,
        new_pack: impl FnOnce() -> io::Result<(u64, File)>,
    ) -> io::Result<Self> {
        let shared = base.as_deref().and_then(|base| {
            let (pack, most) =
                (base.writable_pack()?, 2 * base.head.root.page_bytes() + SPARE_PACK_BYTES);
            pack.metadata().ok().filter(|found| found.len() <= most)?;
            Some((base.head.pack_name, pack.try_clone().ok()?))
        });
        let (pack_name, pack) = shared.map_or_else(new_pack, Ok)?;
        let infos = base
            .iter()
            .flat_map(|base| (0..base.head.root.pages()).map(|at| base.head.root.info(at)));
        let known = infos.enumerate().map(|(at, info)| ((info.digest, info.crc), at)).collect();
        let (top, pages, offsets, page) = Default::default();
        Ok(Self { pack, pack_name, base, known, top, pages, offsets, page })
    }

    fn shared_base(&self) -> Option<&Stored> {
        self.base.as_deref().filter(|base| base.head.pack_name == self.pack_name)
    }

    /// Makes room at the end of the pack, where other processes may be doing the same.
    fn reserve(&self, bytes: u64) -> io::Result<u64> {
        let deadline = Instant::now() + MAX_LOCK_WAIT;
        while self.shared_base().is_some()
            && let Err(cause) = self.pack.try_lock()
        {
            if Instant::now() > deadline {
                return Err(cause.into());
            }
            thread::sleep(Duration::from_millis(1));
        }
        let start = self.pack.metadata().map(|found| found.len());
        let start = start.and_then(|start| self.pack.set_len(start + bytes).map(|()| start));
        let _ = self.pack.unlock();
        start
    }

    /// Adds whole pages. One that comes with no bytes has those of the base, if that has them.
    pub fn add_pages(&mut self, pages: Vec<(PageInfo, Option<Bytes>)>) -> io::Result<()> {
        let in_base = |info: &PageInfo| self.known.get(&(info.digest, info.crc)).copied();
        let shared = |info: &PageInfo| Some(self.shared_base()?.head.offset(in_base(info)?));
        let new = pages.iter().filter(|(info, _)| shared(info).is_none());
        let (mut end, mut offsets) =
            (self.reserve(new.map(|page| page.0.len as u64).sum())?, Vec::new());
        for (info, bytes) in &pages {
            let offset = shared(info).unwrap_or(end);
            if offset == end {
                end += info.len as u64;
            }
            let copy =
                || self.base.as_ref()?.page(in_base(info).filter(|_| shared(info).is_none())?);
            if let Some(bytes) = bytes.clone().or_else(copy) {
                self.pack.write_all_at(&bytes, offset)?;
            }
            offsets.push([offset]);
        }
        self.offsets.extend(offsets);
        self.pages.extend(pages.into_iter().map(|(info, _)| info));
        Ok(())
    }

    /// Ends the page that rows have been added to.
    pub fn end_page(&mut self) -> io::Result<()> {
        let page = self.page.take();
        page.map_or(Ok(()), |(info, bytes)| self.add_pages(vec![(info, Some(bytes))]))
    }

    fn end_full_page(&mut self) -> io::Result<()> {
        if self.page.is_full() { self.end_page() } else { Ok(()) }
    }

    /// Adds the next row. A directory's path ends in `/`, but for that of the dataset, which is empty.
    pub fn push(&mut self, path: &str, node: &Node) -> io::Result<()> {
        match node {
            Node::Dir(attributes) if path.is_empty() => self.top = Some(*attributes),
            node => self.page.push(path, node),
        }
        self.end_full_page()
    }

    pub fn finish(mut self) -> io::Result<Stored> {
        self.end_page()?;
        let root = Root::new(self.top, &self.pages);
        let root =
            root.ok_or_else(|| io::Error::other("2^32 files or more cannot be opened at once"))?;
        // If a crash took back what was reserved here, two heads could come to have the same place.
        if self.shared_base().is_some() {
            self.pack.sync_data()?;
        }
        let head = Head::new(root, self.pack_name, self.pack.metadata()?.len(), &self.offsets);
        Stored::new(head, self.pack)
    }
}

impl Manifest {
    /// A manifest of `rows`, in a nameless file in `dir`.
    pub fn of_rows(dir: &Path, rows: impl IntoIterator<Item = (String, Node)>) -> io::Result<Self> {
        let mut builder = Builder::scratch(dir)?;
        rows.into_iter().try_for_each(|(path, node)| builder.push(&path, &node))?;
        Self::whole(builder.finish()?)
    }

    /// The same for directories and files that are each in order, as a manifest gives them. It
    /// lies in memory, since a job that reads a staged copy may have no directory to write to.
    pub fn of_lists<'a>(
        dirs: impl Iterator<Item = (&'a str, Attributes)>,
        files: impl Iterator<Item = (&'a str, Record, Vec<FilePiece>)>,
    ) -> io::Result<Self> {
        let in_memory = || Ok((0, memfd_create("phdfs-manifest", MemfdFlags::CLOEXEC)?.into()));
        let mut builder = Builder::new(None, in_memory)?;
        let row = |(path, attributes): (&str, _)| (prefix_of(path), Node::Dir(attributes));
        let mut dirs = dirs.map(row).peekable();
        for (path, record, pieces) in files {
            while let Some((dir, node)) = dirs.next_if(|(dir, _)| dir.as_str() < path) {
                builder.push(&dir, &node)?;
            }
            builder.page.push_file(path, record, pieces.iter().copied());
            builder.end_full_page()?;
        }
        dirs.try_for_each(|(dir, node)| builder.push(&dir, &node))?;
        Self::whole(builder.finish()?)
    }
}

/// What the paths below `dir` start with, which is also its own place in their order.
pub(crate) fn prefix_of(dir: &str) -> String {
    if dir.is_empty() { String::new() } else { format!("{dir}/") }
}
