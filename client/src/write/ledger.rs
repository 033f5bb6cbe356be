//! Which files an ingest must send, given what is stored and what it has met so far. No I/O.
//!
//! Of an archive's members with one name, the last wins. To make that hold on a second run too, an
//! archive *owns* a path once the file there is known to equal one of its members, and may replace
//! what it owns. A member that differs from a file of anyone else's is a conflict, unless a later
//! member of the same name settles it.

use std::collections::{BTreeSet, HashMap};

use phdfs_common::{
    content_hash::ContentHash,
    path::InnerPath,
    stored::{Attributes, FileRecord},
};

/// Enough to tell one file from another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Summary {
    pub size: u64,
    /// Absent for a stored file whose contents are not known.
    pub hash: Option<ContentHash>,
    pub attributes: Attributes,
}

impl From<&FileRecord> for Summary {
    fn from(file: &FileRecord) -> Self {
        Self { size: file.size, hash: file.hash(), attributes: file.attributes }
    }
}

impl Summary {
    pub fn has_contents_of(&self, other: &Self) -> bool {
        self.hash.is_some() && self.hash == other.hash
    }
}

/// What a file finds at its path.
#[derive(Clone, Copy)]
pub(crate) struct Occupant {
    archive: usize,
    /// What is there once everything sent so far is committed.
    holds: Option<Summary>,
    pub may_replace: bool,
}

impl Occupant {
    /// Whether a file may be written here: the path is free, or its file may be replaced.
    pub fn is_open(&self) -> bool {
        self.holds.is_none() || self.may_replace
    }

    /// Whether a file with this size and attributes may equal the one here, so hashes must decide.
    pub fn could_match(&self, size: u64, attributes: Attributes) -> bool {
        self.holds.is_some_and(|own| {
            own.size == size && (!self.may_replace || own.attributes == attributes)
        })
    }

    pub fn needs(&self, member: &Summary) -> bool {
        self.is_open() && self.holds != Some(*member)
    }
}

struct PathState {
    holds: Option<Summary>,
    owner: Option<usize>,
    last_member: Summary,
    /// The last archive to have put other contents there.
    changed_by: Option<usize>,
}

#[derive(Default)]
pub(crate) struct Ledger {
    overwrite: bool,
    /// Paths may come more than once, as in archives. Only then is each of them remembered.
    pub has_repeats: bool,
    known: HashMap<InnerPath, PathState>,
    /// By archive.
    conflicts: BTreeSet<(usize, InnerPath)>,
}

impl Ledger {
    pub fn new(overwrite: bool) -> Self {
        Self { overwrite, ..Self::default() }
    }

    /// Whether the hash of a `stored` file can matter, when a file like this comes for its path.
    pub fn needs_hash(&self, stored: &Summary, size: u64, attributes: Attributes) -> bool {
        let occupant = Occupant { archive: 0, holds: Some(*stored), may_replace: self.overwrite };
        self.has_repeats || occupant.could_match(size, attributes)
    }

    /// `stored` is what the namenode says is at `path`, which may lag behind what was sent.
    pub fn occupant(&self, archive: usize, path: &InnerPath, stored: Option<Summary>) -> Occupant {
        let (holds, owner) = self.known.get(path).map_or((stored, None), |k| (k.holds, k.owner));
        Occupant { archive, holds, may_replace: self.overwrite || owner == Some(archive) }
    }

    /// Notes what became of a member, and says whether it was already stored.
    pub fn record(
        &mut self,
        path: InnerPath,
        occupant: Occupant,
        member: Summary,
        sent: bool,
    ) -> bool {
        let holds = if sent { Some(member) } else { occupant.holds };
        let is_there = holds.is_some_and(|holds| holds.has_contents_of(&member));
        if !is_there {
            self.conflicts.insert((occupant.archive, path.clone()));
        } else if !self.conflicts.is_empty() {
            self.conflicts.remove(&(occupant.archive, path.clone()));
        }
        let owner = is_there.then_some(occupant.archive);
        let changed_by =
            match sent && !occupant.holds.is_some_and(|old| old.has_contents_of(&member)) {
                true => Some(occupant.archive),
                false => self.known.get(&path).and_then(|known| known.changed_by),
            };
        if self.has_repeats {
            self.known.insert(path, PathState { holds, owner, last_member: member, changed_by });
        }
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

    /// The archive whose member is at `path`, if any is.
    pub fn source_of(&self, path: &InnerPath) -> Option<usize> {
        self.known.get(path)?.changed_by
    }

    /// The files that were left out because others are at their paths, each after its archive.
    pub fn take_conflicts(&mut self) -> BTreeSet<(usize, InnerPath)> {
        std::mem::take(&mut self.conflicts)
    }
}
