//! A manifest's root, which lists its pages.
//!
//! ```text
//! root:   sections: top | pages | the last path of each page
//! top:    columns: mtime, mode. It has a row if the dataset's own directory is listed. That is in no
//!         page, since it can change within a version.
//! pages:  columns: files, length, crc, digest, contents, layout
//! ```

use bytes::Bytes;
use phdfs_common::stored::Attributes;

use super::{
    columns::{Columns, Paths, PathsBuilder, join_sections, split_sections},
    page::{from_cells, to_cells},
};
use crate::order::derive;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PageInfo {
    pub files: usize,
    pub len: usize,
    pub crc: u32,
    /// 64 bits of the hash of its bytes, by which versions know a page that they share.
    pub digest: u64,
    /// The sum of a digest of each file's path, size and checksum, and the same for all that its
    /// rows say. Being sums, they do not depend on where pages end.
    pub contents: u64,
    pub layout: u64,
    /// It has the rows after the last path of the page before it, up to this one.
    pub last: String,
}

pub(crate) struct Root {
    pub bytes: Bytes,
    pub top: Option<Attributes>,
    pages: Columns<6>,
    lasts: Paths,
    /// The files before each page, and then all.
    starts: Vec<u32>,
}

impl Root {
    /// There is none for 2³² files or more.
    pub fn new(top: Option<Attributes>, pages: &[PageInfo]) -> Option<Self> {
        let (mut rows, mut lasts) = (Vec::new(), PathsBuilder::default());
        for page in pages {
            let &PageInfo { files, len, crc, digest, contents, layout, .. } = page;
            rows.push([files as u64, len as u64, crc.into(), digest, contents, layout]);
            lasts.push(&page.last);
        }
        let top = Columns::encode(top.map(to_cells).as_slice());
        Self::decode(join_sections([&top, &Columns::encode(&rows), &lasts.encode()]).into())
    }

    pub fn decode(bytes: Bytes) -> Option<Self> {
        let [top, pages, lasts] = split_sections(&mut bytes.clone())?;
        let (top, pages, lasts) =
            (Columns::decode(top)?, Columns::decode(pages)?, Paths::decode(lasts)?);
        let mut starts = vec![0u32];
        for page in 0..pages.len() {
            starts.push(starts[page].checked_add(pages.cell(page, 0).try_into().ok()?)?);
        }
        let top = (top.len() > 0).then(|| from_cells(top.row(0)));
        (lasts.len() == pages.len()).then_some(Self { bytes, top, pages, lasts, starts })
    }

    pub fn pages(&self) -> usize {
        self.pages.len()
    }

    pub fn files(&self) -> usize {
        self.first_file(self.pages())
    }

    pub fn first_file(&self, page: usize) -> usize {
        self.starts[page] as usize
    }

    pub fn info(&self, page: usize) -> PageInfo {
        let [files, len, crc, digest, contents, layout] = self.pages.row(page);
        let (files, len, crc, last) =
            (files as usize, len as usize, crc as u32, self.lasts.get(page));
        PageInfo { files, len, crc, digest, contents, layout, last }
    }

    /// The path that a page's rows come after.
    pub fn before(&self, page: usize) -> String {
        page.checked_sub(1).map_or_else(String::new, |before| self.lasts.get(before))
    }

    /// A file's page, and its row there.
    #[inline]
    pub fn place_of(&self, file: usize) -> (usize, usize) {
        assert!(file < self.files(), "there is no file {file} among {}", self.files());
        let page = self.starts.partition_point(|&start| start as usize <= file) - 1;
        (page, file - self.first_file(page))
    }

    /// The one page that may have `path`.
    pub fn page_for(&self, path: &str) -> Option<usize> {
        Some(self.lasts.count_before(path)).filter(|&page| page < self.pages())
    }

    fn sum(&self, column: usize) -> u64 {
        (0..self.pages()).fold(0, |sum, page| sum.wrapping_add(self.pages.cell(page, column)))
    }

    /// Those of all pages.
    pub fn page_bytes(&self) -> u64 {
        self.sum(1)
    }

    /// A digest of the files' paths, sizes and checksums.
    pub fn contents(&self) -> u64 {
        self.sum(4)
    }

    /// A digest of all that the manifest says.
    pub fn layout(&self) -> u64 {
        self.top.into_iter().flat_map(to_cells).fold(self.sum(5), derive)
    }
}
