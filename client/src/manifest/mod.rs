//! A version's files in bytewise order of path, in about 20 bytes each.
//!
//! A manifest is a [`root`] that lists [pages](page). They lie in a file that a machine's processes
//! map and share ([`storage`]), and are read where they lie. Opening one reads only its root. A page
//! is checked when a process first uses it, and need not be on the machine before that.
//!
//! Whoever can wait asks for the [missing](Manifest::missing) pages and has them fetched. For the
//! rest, using a missing page is a *fault*, which blocks until it has come.

mod build;
mod columns;
mod format1;
mod page;
mod root;
mod storage;

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

pub(crate) use build::{Builder, prefix_of};
// Unlike `OnceLock`, it has no lock that a forked child could find taken.
use once_cell::race::OnceBox;
use page::Page;
pub(crate) use page::{PageBuilder, Record};
use phdfs_common::{
    ids::PileId,
    stored::{Attributes, FilePiece, Piece},
};
pub(crate) use root::{PageInfo, Root};
pub(crate) use storage::{Head, Stored, damaged, map, unknown_format};

use crate::Result;

/// Brings a page to the machine, and blocks meanwhile.
pub(crate) type OnFault = Box<dyn Fn(&Manifest, usize) -> Result<()> + Send + Sync>;

/// Files are known by their numbers. Clones share the pages, but not the [paths](Manifest::path).
pub(crate) struct Manifest {
    shared: Arc<Shared>,
    texts: OnceBox<Vec<OnceBox<PageText>>>,
    dirs: OnceBox<Vec<(String, Attributes)>>,
}

struct Shared {
    stored: Stored,
    pages: Vec<OnceBox<Page>>,
    open_pages: AtomicUsize,
    on_fault: Option<OnFault>,
    piles: OnceBox<Piles>,
}

/// A page's paths, decoded.
struct PageText {
    files: String,
    ends: Vec<u32>,
}

struct Piles {
    /// In the order in which the files first reach them.
    ids: Vec<PileId>,
    /// For each page, the positions among those of its own piles.
    numbers: Vec<Vec<u32>>,
}

impl Clone for Manifest {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), texts: OnceBox::new(), dirs: OnceBox::new() }
    }
}

fn empty_cells<T>(len: usize) -> Vec<OnceBox<T>> {
    std::iter::repeat_with(OnceBox::new).take(len).collect()
}

impl Manifest {
    pub fn new(stored: Stored, on_fault: Option<OnFault>) -> Self {
        let (pages, open_pages) = (empty_cells(stored.head.root.pages()), AtomicUsize::new(0));
        let shared = Shared { stored, pages, open_pages, on_fault, piles: OnceBox::new() };
        Self { shared: shared.into(), texts: OnceBox::new(), dirs: OnceBox::new() }
    }

    /// One that has nowhere to fetch pages from, so all are checked now.
    fn whole(stored: Stored) -> io::Result<Self> {
        let manifest = Self::new(stored, None);
        let is_sound = manifest.missing(0..manifest.root().pages()).is_empty();
        is_sound.then_some(manifest).ok_or_else(damaged)
    }

    /// Opens a file that has all of a manifest, and gives the digest by which a copy's label names it.
    pub fn open(file: &File) -> io::Result<(Self, u64)> {
        let bytes = map(file)?;
        if storage::take_format(&mut bytes.clone())? == 1 {
            return format1::convert(&bytes);
        }
        let manifest = Self::whole(Stored::whole(bytes)?)?;
        let digest = manifest.root().layout();
        Ok((manifest, digest))
    }

    pub fn stored(&self) -> &Stored {
        &self.shared.stored
    }

    pub fn root(&self) -> &Root {
        &self.stored().head.root
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        self.root().bytes.len() as u64 + self.root().page_bytes()
    }

    /// Whether this process has checked every page.
    pub fn is_loaded(&self) -> bool {
        self.shared.open_pages.load(Relaxed) == self.shared.pages.len()
    }

    /// Those of `pages` that this process has not checked yet, in order and each once.
    pub fn unchecked(&self, pages: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let is_unchecked = |&page: &usize| self.shared.pages[page].get().is_none();
        let mut pages: Vec<_> = pages.into_iter().filter(is_unchecked).collect();
        pages.sort_unstable();
        pages.dedup();
        pages
    }

    /// Checks `pages`, and gives those that are not on this machine, or are damaged.
    pub fn missing(&self, pages: impl IntoIterator<Item = usize>) -> Vec<usize> {
        pages.into_iter().filter(|&page| self.page_if_here(page).is_none()).collect()
    }

    #[inline]
    fn page_if_here(&self, number: usize) -> Option<&Page> {
        let cell = &self.shared.pages[number];
        if cell.get().is_none()
            && cell.set(Page::decode(self.stored().page(number)?)?.into()).is_ok()
        {
            self.shared.open_pages.fetch_add(1, Relaxed);
        }
        cell.get()
    }

    #[inline]
    fn page(&self, number: usize) -> &Page {
        self.page_if_here(number).unwrap_or_else(|| self.fault(number))
    }

    #[cold]
    fn fault(&self, number: usize) -> &Page {
        let on_fault = self.shared.on_fault.as_ref().expect("a whole manifest has been checked");
        if let Err(error) = on_fault(self, number) {
            panic!("cannot fetch a page of the manifest: {error}");
        }
        self.page_if_here(number).expect("the page has just been fetched")
    }

    /// A file's page, and its row there.
    #[inline]
    fn row(&self, file: usize) -> (&Page, usize) {
        let (page, row) = self.root().place_of(file);
        (self.page(page), row)
    }

    /// Whether a file can be looked up with no fault.
    pub fn has(&self, file: usize) -> bool {
        self.page_if_here(self.root().place_of(file).0).is_some()
    }

    /// The number of files.
    pub fn len(&self) -> usize {
        self.root().files()
    }

    pub fn file(&self, file: usize) -> Record {
        let (page, row) = self.row(file);
        page.record(row)
    }

    pub fn size(&self, file: usize) -> u64 {
        let (page, row) = self.row(file);
        page.size(row)
    }

    /// A file's path below the dataset.
    pub fn copy_path(&self, file: usize) -> String {
        let (page, row) = self.row(file);
        page.file_paths.get(row)
    }

    fn text(&self, number: usize) -> &PageText {
        let texts = self.texts.get_or_init(|| empty_cells(self.root().pages()).into());
        texts[number].get_or_init(|| {
            let (page, mut files, mut ends) = (self.page(number), String::new(), vec![0]);
            for row in 0..page.file_paths.len() {
                files += &page.file_paths.get(row);
                ends.push(files.len() as u32);
            }
            files.shrink_to_fit();
            PageText { files, ends }.into()
        })
    }

    /// The same, for those who go through all files. The paths of its page stay decoded, in this
    /// process's own memory.
    pub fn path(&self, file: usize) -> &str {
        let (page, row) = self.root().place_of(file);
        let PageText { files, ends } = self.text(page);
        &files[ends[row] as usize..ends[row + 1] as usize]
    }

    /// Brings the records of `files` into the processor's cache, and their paths too if wanted. In a
    /// shuffled order each is a miss, and only here do the misses overlap.
    pub fn preload(&self, files: impl Iterator<Item = usize>, with_paths: bool) {
        let rows = files.filter_map(|file| {
            let (page, row) = self.root().place_of(file);
            Some((self.shared.pages[page].get()?, row))
        });
        // The second round reads what the first has brought.
        let rows: Vec<(&Page, usize)> = rows.collect();
        if with_paths {
            rows.iter().for_each(|(page, row)| page.file_paths.prefetch_places(*row));
            rows.iter().for_each(|(page, row)| page.file_paths.prefetch_parts(*row));
        } else {
            rows.iter().for_each(|(page, row)| page.prefetch_row(*row));
            rows.iter().for_each(|(page, row)| page.prefetch_pile(*row));
        }
    }

    pub fn find(&self, path: &str) -> Option<usize> {
        let number = self.root().page_for(path)?;
        let paths = &self.page(number).file_paths;
        let row = paths.count_before(path);
        (row < paths.len() && paths.get(row) == path).then(|| self.root().first_file(number) + row)
    }

    /// The directories with their paths below the dataset, each before those inside it.
    pub fn dirs(&self) -> impl DoubleEndedIterator<Item = (&str, Attributes)> {
        let dirs = self.dirs.get_or_init(|| {
            let top = self.root().top.map(|attributes| (String::new(), attributes));
            let listed = (0..self.root().pages()).flat_map(|page| self.page(page).dirs());
            Box::new(top.into_iter().chain(listed).collect())
        });
        dirs.iter().map(|(path, attributes)| (path.as_str(), *attributes))
    }

    fn numbered_piles(&self) -> &Piles {
        self.shared.piles.get_or_init(|| {
            let (mut ids, mut known) = (Vec::new(), HashMap::new());
            let mut number = |pile| {
                *known.entry(pile).or_insert_with(|| {
                    ids.push(pile);
                    ids.len() as u32 - 1
                })
            };
            let pages = (0..self.root().pages()).map(|page| self.page(page));
            let numbers = pages.map(|page| page.piles().map(&mut number).collect()).collect();
            Piles { ids, numbers }.into()
        })
    }

    /// The piles, in the order in which the files first reach them.
    pub fn piles(&self) -> &[PileId] {
        &self.numbered_piles().ids
    }

    /// The position in [`Manifest::piles`] of the pile in which a file starts.
    pub fn pile_number(&self, file: usize) -> u32 {
        let (page, row) = self.root().place_of(file);
        self.numbered_piles().numbers[page][self.page(page).pile_row(row)]
    }

    /// A file's only piece, unless it has several.
    pub fn only_piece(&self, file: usize) -> Option<FilePiece> {
        let (page, row) = self.row(file);
        page.pieces(row).ok()
    }

    /// A file's pieces, in order. Nearly all files have one, and for them nothing is allocated.
    pub fn pieces(&self, file: usize) -> impl Iterator<Item = FilePiece> + Clone + Send + use<> {
        let (page, row) = self.row(file);
        let (only, many) =
            page.pieces(row).map_or_else(|many| (None, many), |only| (Some(only), Vec::new()));
        only.into_iter().chain(many)
    }

    /// The bytes that a file takes where it is stored.
    pub fn stored_size(&self, file: usize) -> u64 {
        self.pieces(file).map(|piece| u64::from(piece.stored.len)).sum()
    }

    /// The dictionaries that the files need, each once for each pile that has it.
    pub fn dictionaries(&self) -> HashSet<Piece> {
        let pieces = (0..self.len()).flat_map(|file| self.pieces(file));
        pieces.filter_map(|piece| piece.dictionary()).collect()
    }

    /// The files in the order that reads each pile once, from start to end.
    pub fn in_pile_order(&self) -> Vec<u32> {
        let mut files: Vec<_> = (0..self.len() as u32).collect();
        files.sort_by_cached_key(|&file| {
            let entry = self.only_piece(file as usize).map_or(0, |piece| piece.stored.entry);
            (self.pile_number(file as usize), entry)
        });
        files
    }
}

/// The first number below `len` that `is_before` does not hold for, or else `len`.
fn partition_point(len: usize, is_before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low.midpoint(high);
        if is_before(middle) { low = middle + 1 } else { high = middle }
    }
    low
}

/// Finds `wanted` among `len` texts that are in bytewise order.
pub(crate) fn search<'a>(
    len: usize,
    text: impl Fn(usize) -> &'a str,
    wanted: &str,
) -> Option<usize> {
    Some(partition_point(len, |at| text(at) < wanted)).filter(|&at| at < len && text(at) == wanted)
}
