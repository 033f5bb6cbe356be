//! The links of an archive, and where they lead. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};

use phdfs_common::path::{InnerPath, split_name};

use crate::local_files::below;

/// As in Linux.
const MAX_HOPS: usize = 40;

#[derive(Clone)]
pub(super) struct Link {
    /// As the archive spells it.
    pub target: String,
    pub is_hard: bool,
    pub is_wanted: bool,
    pub archive: usize,
}

/// The links that have not been turned into copies yet. Paths start below the dataset.
#[derive(Default)]
pub(super) struct Links {
    /// Where the top of the archives lands.
    top: InnerPath,
    links: BTreeMap<InnerPath, Link>,
    hard_links_by_target: HashMap<InnerPath, Vec<InnerPath>>,
    dirs: HashSet<String>,
}

impl Links {
    pub fn new(top: InnerPath) -> Self {
        Self { dirs: [top.as_str().to_owned()].into(), top, ..Self::default() }
    }

    /// Notes that the archives have a directory at `path`, and so at its ancestors.
    pub fn note_dir(&mut self, mut path: &str) {
        while !self.dirs.contains(path) {
            self.dirs.insert(path.to_owned());
            path = split_name(path).0;
        }
    }

    pub fn is_dir(&self, path: &InnerPath) -> bool {
        self.dirs.contains(path.as_str())
    }

    /// Whether `link` is how tar writes a file that was named twice.
    pub fn is_to_itself(&self, path: &InnerPath, link: &Link) -> bool {
        link.is_hard && self.top.join(&link.target).is_ok_and(|target| target == *path)
    }

    pub fn insert(&mut self, path: InnerPath, mut link: Link) {
        if let Some(target) = self.top.join(&link.target).ok().filter(|_| link.is_hard) {
            match self.links.get(&target).filter(|other| !other.is_hard) {
                Some(symlink) => (link.target, link.is_hard) = (symlink.target.clone(), false),
                None => self.hard_links_by_target.entry(target).or_default().push(path.clone()),
            }
        }
        self.links.insert(path, link);
    }

    pub fn get(&self, path: &InnerPath) -> Option<&Link> {
        self.links.get(path)
    }

    pub fn remove(&mut self, path: &InnerPath) {
        self.links.remove(path);
    }

    /// Forgets the links of the archive `first` and of later ones.
    pub fn retract_from(&mut self, first: usize) {
        self.links.retain(|_, link| link.archive < first);
    }

    pub fn has_hard_links_to(&self, target: &InnerPath) -> bool {
        self.hard_links_by_target.contains_key(target)
    }

    /// The wanted hard links to `target`, each given once.
    pub fn take_hard_links_to(&mut self, target: &InnerPath) -> Vec<InnerPath> {
        let mut paths = self.hard_links_by_target.remove(target).unwrap_or_default();
        paths.retain(|path| self.get(path).is_some_and(|link| link.is_hard && link.is_wanted));
        paths
    }

    pub fn wanted(&self) -> Vec<InnerPath> {
        self.links.iter().filter(|(_, link)| link.is_wanted).map(|(path, _)| path.clone()).collect()
    }

    /// Where `path` leads once every link in it is followed, or how that fails.
    pub fn resolve(&self, path: &InnerPath) -> Result<InnerPath, &'static str> {
        const OUTSIDE: &str = "leads outside the archive";
        let mut ahead: Vec<&str> = below(&self.top, path.as_str()).rsplit('/').collect();
        let mut behind = Vec::new();
        let whole = |names: &[&str]| self.top.join(&names.join("/")).map_err(|_| "is not a path");
        let mut hops = 0;
        while let Some(name) = ahead.pop() {
            match name {
                "" | "." => continue,
                ".." => {
                    behind.pop().ok_or(OUTSIDE)?;
                    continue;
                }
                _ => behind.push(name),
            }
            let Some(link) = self.links.get(&whole(&behind)?) else { continue };
            hops += 1;
            if hops > MAX_HOPS {
                return Err("leads into a loop");
            }
            if !link.is_hard && link.target.starts_with('/') {
                return Err(OUTSIDE);
            }
            behind.truncate(if link.is_hard { 0 } else { behind.len() - 1 });
            ahead.extend(link.target.rsplit('/'));
        }
        whole(&behind)
    }
}
