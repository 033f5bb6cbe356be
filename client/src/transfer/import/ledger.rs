//! What an import has met at each path, and so which members it must send. No I/O.
//!
//! Of an archive's members with one name, the last wins. To make that hold on a second run too, an
//! archive *owns* a path once the file there is known to equal one of its members, and may replace
//! what it owns. A member that differs from a file of anyone else's is a conflict, unless a later
//! member of the same name settles it.

use std::collections::{BTreeSet, HashMap};

use phdfs_common::{content_hash::ContentHash, path::InnerPath, wire::Attributes};

/// Enough to tell one file from another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Summary {
    pub size: u64,
    /// Absent for a stored file whose contents are not known.
    pub hash: Option<ContentHash>,
    pub attributes: Attributes,
}

impl Summary {
    pub fn has_contents_of(&self, other: &Self) -> bool {
        self.hash.is_some() && self.hash == other.hash
    }
}

/// A path, as a member of one archive finds it.
#[derive(Clone, Copy)]
pub(super) struct Place {
    archive: usize,
    /// What is there once everything sent so far is committed.
    holds: Option<Summary>,
    pub may_replace: bool,
}

impl Place {
    /// Whether some contents would be sent here.
    pub fn is_open(&self) -> bool {
        self.holds.is_none() || self.may_replace
    }

    pub fn needs(&self, member: &Summary) -> bool {
        self.is_open() && self.holds != Some(*member)
    }
}

struct Known {
    holds: Option<Summary>,
    owner: Option<usize>,
    last_member: Summary,
    /// The last archive to have put other contents there.
    changed_by: Option<usize>,
}

#[derive(Default)]
pub(super) struct Ledger {
    overwrite: bool,
    known: HashMap<InnerPath, Known>,
    /// By archive.
    conflicts: BTreeSet<(usize, InnerPath)>,
}

impl Ledger {
    pub fn new(overwrite: bool) -> Self {
        Self { overwrite, ..Self::default() }
    }

    /// `stored` is what the namenode says is at `path`, which may lag behind what was sent.
    pub fn place(&self, archive: usize, path: &InnerPath, stored: Option<Summary>) -> Place {
        let (holds, owner) = self.known.get(path).map_or((stored, None), |k| (k.holds, k.owner));
        Place { archive, holds, may_replace: self.overwrite || owner == Some(archive) }
    }

    /// Notes what became of a member, and says whether it was already stored.
    pub fn record(&mut self, path: InnerPath, place: Place, member: Summary, sent: bool) -> bool {
        let holds = if sent { Some(member) } else { place.holds };
        let is_there = holds.is_some_and(|holds| holds.has_contents_of(&member));
        if !is_there {
            self.conflicts.insert((place.archive, path.clone()));
        } else if !self.conflicts.is_empty() {
            self.conflicts.remove(&(place.archive, path.clone()));
        }
        let owner = is_there.then_some(place.archive);
        let changed_by = match sent && !place.holds.is_some_and(|old| old.has_contents_of(&member))
        {
            true => Some(place.archive),
            false => self.known.get(&path).and_then(|known| known.changed_by),
        };
        self.known.insert(path, Known { holds, owner, last_member: member, changed_by });
        is_there && !sent
    }

    /// Forgets the files whose contents came from the archive `first` or a later one, and gives
    /// each with its size.
    pub fn retract_from(&mut self, first: usize) -> Vec<(InnerPath, u64)> {
        self.conflicts.retain(|(archive, _)| *archive < first);
        let retracted = self.known.extract_if(|_, known| known.changed_by >= Some(first));
        retracted.map(|(path, known)| (path, known.last_member.size)).collect()
    }

    /// The last file at `path` in the archives so far.
    pub fn member(&self, path: &InnerPath) -> Option<Summary> {
        self.known.get(path).map(|known| known.last_member)
    }

    /// The paths of the files in the archives so far.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.known.keys().map(InnerPath::as_str)
    }

    pub fn conflicts(&self) -> impl Iterator<Item = &(usize, InnerPath)> {
        self.conflicts.iter()
    }
}
