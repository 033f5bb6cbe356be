//! Inode numbers, names and listings, from a dataset's sorted paths.
//!
//! Only directories take memory here. The files below a directory are one run of the dataset's, so
//! they are found by binary search. Directories have the first inode numbers, and files the rest.

use std::{collections::HashMap, iter, time::SystemTime};

use phdfs_client::Dataset;
use phdfs_common::path::split_name;

#[derive(Clone, Copy)]
pub(super) enum Node {
    /// By its place in the tree's list, where the root comes first.
    Dir(usize),
    /// By its number in the dataset.
    File(usize),
}

pub(super) struct Dir {
    /// How the paths of the files below it start.
    prefix: Box<str>,
    parent: usize,
    /// In order of name.
    pub subdirs: Vec<usize>,
    pub mtime: SystemTime,
    pub mode: u32,
}

impl Dir {
    fn name(&self) -> &str {
        split_name(self.prefix.trim_end_matches('/')).1
    }
}

pub(super) struct Tree {
    pub dataset: Dataset,
    pub dirs: Vec<Dir>,
}

impl Tree {
    /// Gives nothing if a single file was opened.
    pub fn new(dataset: Dataset) -> Option<Self> {
        let (mut dirs, mut places) = (Vec::<Dir>::new(), HashMap::<&str, usize>::new());
        for info in dataset.dirs() {
            let (parent, place) = (places.get(split_name(info.path).0).copied(), dirs.len());
            if let Some(parent) = parent {
                dirs[parent].subdirs.push(place);
            }
            places.insert(info.path, place);
            let slash = if info.path.is_empty() { "" } else { "/" };
            dirs.push(Dir {
                prefix: [info.path, slash].concat().into(),
                parent: parent.unwrap_or(0),
                subdirs: Vec::new(),
                mtime: info.mtime,
                mode: info.mode,
            });
        }
        for dir in 0..dirs.len() {
            let mut subdirs = std::mem::take(&mut dirs[dir].subdirs);
            subdirs.sort_by_key(|&subdir| dirs[subdir].name());
            dirs[dir].subdirs = subdirs;
        }
        drop(places);
        (!dirs.is_empty()).then_some(Self { dataset, dirs })
    }

    pub fn inodes(&self) -> u64 {
        (self.dirs.len() + self.dataset.file_count()) as u64
    }

    pub fn inode(&self, node: Node) -> u64 {
        1 + match node {
            Node::Dir(dir) => dir as u64,
            Node::File(file) => (self.dirs.len() + file) as u64,
        }
    }

    pub fn node(&self, inode: u64) -> Option<Node> {
        let place = (1..=self.inodes()).contains(&inode).then(|| inode as usize - 1)?;
        Some(place.checked_sub(self.dirs.len()).map_or(Node::Dir(place), Node::File))
    }

    pub fn child(&self, dir: usize, name: &str) -> Option<Node> {
        let Dir { prefix, subdirs, .. } = &self.dirs[dir];
        match subdirs.binary_search_by_key(&name, |&subdir| self.dirs[subdir].name()) {
            Ok(found) => Some(Node::Dir(subdirs[found])),
            Err(_) => {
                let file = self.dataset.find_file(&[prefix, name].concat()).ok()?;
                self.dataset.holds(file).then_some(Node::File(file))
            }
        }
    }

    /// A directory's entries from `offset` on, each with the offset of what follows it. Offsets
    /// number `.` and `..`, then all the dataset's files, then the subdirectories.
    pub fn children(&self, dir: usize, offset: u64) -> impl Iterator<Item = (u64, &str, Node)> {
        let Dir { prefix, parent, subdirs, .. } = &self.dirs[dir];
        let dots = [(1, ".", Node::Dir(dir)), (2, "..", Node::Dir(*parent))];
        let (offset, first_file) = (offset as usize, dots.len());
        let first_subdir = first_file + self.dataset.file_count();
        let files = self.files_in(prefix, offset.saturating_sub(first_file));
        let files = files.filter(|&(file, _)| self.dataset.holds(file));
        let files = files.map(move |(file, name)| (first_file + file + 1, name, Node::File(file)));
        let subdirs = subdirs.iter().enumerate().skip(offset.saturating_sub(first_subdir));
        let subdirs = subdirs.map(move |(place, &subdir)| {
            (first_subdir + place + 1, self.dirs[subdir].name(), Node::Dir(subdir))
        });
        let entries = dots.into_iter().skip(offset).chain(files).chain(subdirs);
        entries.map(|(next, name, node)| (next as u64, name, node))
    }

    /// The files that lie directly in a directory, with their names, from the number `first` on.
    fn files_in<'a>(
        &'a self,
        prefix: &'a str,
        first: usize,
    ) -> impl Iterator<Item = (usize, &'a str)> {
        let mut next = self.first_file(first, |path| path < prefix);
        iter::from_fn(move || {
            while next < self.dataset.file_count() {
                let path = self.dataset.file(next).path;
                let name = path.strip_prefix(prefix)?;
                let Some(slash) = name.find('/') else {
                    next += 1;
                    return Some((next - 1, name));
                };
                let subdir = &path[..=prefix.len() + slash];
                next = self.first_file(next, |path| path.starts_with(subdir));
            }
            None
        })
    }

    /// The first file from `low` on that comes after all those for which `is_before` holds.
    fn first_file(&self, mut low: usize, is_before: impl Fn(&str) -> bool) -> usize {
        let mut high = self.dataset.file_count();
        while low < high {
            let middle = low.midpoint(high);
            if is_before(self.dataset.file(middle).path) { low = middle + 1 } else { high = middle }
        }
        low
    }
}
