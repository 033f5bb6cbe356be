//! Changing one dataset: linking and retiring rows, and keeping the counts of its piles true.

use std::collections::{BTreeMap, btree_map::Entry};

use phdfs_common::{
    ids::{BlockId, DatasetId, PileId},
    limits::MAX_REQUEST_ITEMS,
    path::{InnerPath, split_name},
    stored::{Attributes, FileRecord, NO_BLOCK, NewPile, Piece, Space},
    wire::Refusal,
};

use super::{
    Result,
    journal::Journal,
    keys,
    rows::{BlockRow, Body, DatasetRow, DirId, Hold, Member, PileRow, ROOT_DIR, Row, Task},
    stripes,
    tree::{PRESENT, TreeReader},
    txn::Txn,
};

const DEFAULT_DIR_MODE: u32 = 0o755;
/// The `since` of a staged directory whose attributes are not to replace those of a live one.
pub const IMPLIED: u64 = 0;

/// Nothing is written for piles or the dataset itself until [`Edit::finish`].
pub struct Edit<'t, 'a> {
    pub txn: &'t mut Txn<'a>,
    pub dataset: DatasetRow,
    pub journal: Journal,
    /// Where paths start. What is changed in a stage makes no version, and leaves no history.
    pub root: DirId,
    /// Its live rows are ahead of its current version, and only the draft's maker may change them.
    has_draft: bool,
    pub makes_draft: bool,
    is_new_version: bool,
    /// The held versions, in order, once they have been needed.
    holds: Option<Vec<u64>>,
    /// Each pile touched, with the space that it counted for before.
    piles: BTreeMap<PileId, (Space, PileRow)>,
    members: BTreeMap<Vec<u8>, Vec<Member>>,
}

fn space_of(pile: &PileRow) -> Space {
    let bytes = u64::from(pile.data_len);
    match (pile.live_refs, pile.history_refs) {
        (0, 0) => Space::default(),
        (0, _) => Space { piles: 1, files: 0, pile_bytes: bytes, held_bytes: bytes },
        _ => Space { piles: 1, files: pile.live_files.into(), pile_bytes: bytes, held_bytes: 0 },
    }
}

pub fn new_dir_attributes(txn: &Txn) -> Attributes {
    Attributes { mtime: txn.command.now, mode: DEFAULT_DIR_MODE }
}

impl<'t, 'a> Edit<'t, 'a> {
    pub fn new(txn: &'t mut Txn<'a>, dataset: DatasetRow) -> Result<Self> {
        let makes_draft = dataset.has_draft();
        let draft = keys::draft(dataset.record.current.dataset);
        let (holds, piles, members) = Default::default();
        Ok(Self {
            journal: Journal::open(txn, &dataset)?,
            root: ROOT_DIR,
            has_draft: makes_draft || txn.view().contains(&draft)?,
            makes_draft,
            is_new_version: false,
            txn,
            dataset,
            holds,
            piles,
            members,
        })
    }

    /// Edits a dataset that may have been deleted.
    pub fn by_id(txn: &'t mut Txn<'a>, dataset: DatasetId) -> Result<Self> {
        let dataset = txn.view().require(&keys::dataset(dataset))?;
        Self::new(txn, dataset)
    }

    pub fn id(&self) -> DatasetId {
        self.dataset.record.current.dataset
    }

    pub fn tree(&self) -> TreeReader<'_> {
        TreeReader { view: self.txn.view(), dataset: self.id(), version: PRESENT, root: self.root }
    }

    pub fn is_staged(&self) -> bool {
        self.root != ROOT_DIR
    }

    /// Refuses while another command's draft is being made the next version.
    pub fn check_no_draft(&self) -> Result<()> {
        match self.has_draft && !self.makes_draft {
            true => Err(Refusal::Publishing(format!("/{}", self.dataset.record.name))),
            false => Ok(()),
        }
    }

    /// Makes the draft the current version.
    pub fn end_draft(&mut self) {
        (self.has_draft, self.is_new_version) = (false, false);
        let (dataset, version) = (self.id(), self.new_version());
        self.txn.delete(keys::draft(dataset));
        self.txn
            .add_chore(Task::Prune { dataset }, keys::key(keys::HISTORY, &[dataset.0, version]));
    }

    /// The whole path of `inner`, for a message.
    pub fn show(&self, inner: &str) -> String {
        format!("/{}/{inner}", self.dataset.record.name)
    }

    /// Makes this command a new version, and gives its number. A draft has its number already.
    pub fn new_version(&mut self) -> u64 {
        let current = &mut self.dataset.record.current;
        let is_first = !std::mem::replace(&mut self.is_new_version, true);
        if self.has_draft {
            return current.number + 1;
        } else if is_first {
            self.journal.start_version(current, self.txn.command.now);
            (current.number, current.stamp) = (current.number + 1, self.txn.command.fresh);
        }
        current.number
    }

    /// The version at which a row ends that this command unlinks. No version sees a staged one.
    fn until(&mut self) -> u64 {
        if self.is_staged() { 0 } else { self.new_version() }
    }

    /// Whether undo keeps a row that was live from `since` until `until`.
    pub fn is_undoable(&mut self, since: u64, until: u64) -> Result<bool> {
        Ok(since < until && self.journal.keeps(self.txn.view(), until)?)
    }

    /// Whether a snapshot or pin sees such a row.
    pub fn is_held(&mut self, since: u64, until: u64) -> Result<bool> {
        if self.has_draft && (since..until).contains(&self.dataset.record.current.number) {
            return Ok(true);
        }
        let prefix = keys::key(keys::HOLDS, &[self.id().0]);
        let holds = match &mut self.holds {
            Some(holds) => holds,
            unread => {
                let holds = self.txn.view().values::<Hold>(&prefix)?;
                unread.insert(holds.iter().map(|hold| hold.version.number).collect())
            }
        };
        Ok(holds.get(holds.partition_point(|&held| held < since)).is_some_and(|&held| held < until))
    }

    /// Adds a pile of `block` that nothing refers to yet.
    pub fn add_pile(&mut self, block: BlockId, new: &NewPile) {
        let pile = PileRow {
            dataset: self.id(),
            block,
            data_len: new.data_len,
            entries: new.entries,
            next: new.next,
            live_refs: 0,
            live_bytes: 0,
            live_files: 0,
            history_refs: 0,
        };
        self.txn.put(keys::pile_of(pile.dataset, new.id), &());
        self.piles.insert(new.id, (Space::default(), pile));
        let rows = (0..new.entries).step_by(keys::MEMBERS_PER_ROW as usize);
        self.members.extend(rows.map(|entry| (keys::members(new.id, entry), Vec::new())));
    }

    /// One of this dataset's piles.
    pub fn find_pile(&mut self, id: PileId) -> Result<Option<&mut PileRow>> {
        let dataset = self.id();
        Ok(match self.piles.entry(id) {
            Entry::Occupied(known) => Some(&mut known.into_mut().1),
            Entry::Vacant(unread) => (self.txn.view().get::<PileRow>(&keys::pile(id))?)
                .filter(|pile| pile.dataset == dataset)
                .map(|pile| &mut unread.insert((space_of(&pile), pile)).1),
        })
    }

    /// A pile that a row or lease refers to.
    pub fn pile(&mut self, id: PileId) -> Result<&mut PileRow> {
        self.find_pile(id)?.ok_or_else(|| super::storage(format!("pile {id} is missing")))
    }

    /// Puts a file at a name that is free.
    pub fn link_file(&mut self, parent: DirId, name: &str, file: FileRecord) -> Result<()> {
        for (number, piece) in file.held_pieces().iter().enumerate() {
            let pile = self.pile(piece.pile)?;
            // Retiring a row moves its references from one count to the other, so their sum must fit.
            if pile.live_refs.saturating_add(pile.history_refs) == u32::MAX {
                let why = format!("too many pieces refer to pile {}", piece.pile);
                return Err(Refusal::Malformed(why));
            }
            pile.live_refs += 1;
            pile.live_files += u32::from(number == 0);
            pile.live_bytes = pile.live_bytes.wrapping_add(piece.len);
        }
        if let [piece] = file.pieces() {
            self.note_member(piece, parent, name)?;
        }
        self.link(parent, name, Body::File(file));
        Ok(())
    }

    /// Puts a directory at a name that is free.
    pub fn link_dir(&mut self, parent: DirId, name: &str, dir: DirId, attributes: Attributes) {
        self.txn.put(keys::parent(self.id(), dir), &(parent, name));
        self.link(parent, name, Body::Dir(dir, attributes));
    }

    fn link(&mut self, parent: DirId, name: &str, body: Body) {
        let key = keys::row(self.id(), parent, name, matches!(body, Body::Dir(..)));
        let next = self.dataset.record.current.number + 1;
        let since = if self.is_staged() { next } else { self.new_version() };
        let row = Row { since, until: None, body };
        self.txn.put(key, &row);
    }

    fn note_member(&mut self, piece: &Piece, parent: DirId, name: &str) -> Result<()> {
        let members = match self.members.entry(keys::members(piece.pile, piece.entry)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unread) => {
                let stored = self.txn.view().get(unread.key())?;
                unread.insert(stored.unwrap_or_default())
            }
        };
        let member = Member { entry: piece.entry, parent, name: name.to_owned() };
        match members.binary_search_by_key(&piece.entry, |member| member.entry) {
            Ok(at) => members[at] = member,
            Err(at) => members.insert(at, member),
        }
        Ok(())
    }

    /// Takes a live row out of the next version. A directory's contents are left as they are.
    pub fn unlink(&mut self, parent: DirId, name: &str, row: Row) -> Result<()> {
        let key = keys::row(self.id(), parent, name, matches!(row.body, Body::Dir(..)));
        let until = self.until();
        self.retire(key, row, until)
    }

    /// Unlinks a row, and leaves the contents of a directory to be swept.
    pub fn remove(&mut self, parent: DirId, name: &str, row: Row) -> Result<()> {
        if let Body::Dir(dir, _) = row.body {
            let until = self.until();
            self.abandon(dir, until);
        }
        self.unlink(parent, name, row)
    }

    /// Removes those of `paths` that exist.
    pub fn remove_all(&mut self, paths: &[InnerPath]) -> Result<()> {
        Refusal::check_range("the paths to remove", paths.len(), 0..=MAX_REQUEST_ITEMS)?;
        for path in paths {
            let Some((_, name)) = path.split() else { continue };
            // It may have gone with its directory.
            let Some((parent, row)) = self.tree().find(path.as_str())? else { continue };
            self.remove(parent, name, row)?;
            if !self.is_staged() {
                self.journal.note_deletion(path);
            }
        }
        Ok(())
    }

    /// Ends the live row at `key` as of the version `until`.
    pub fn retire(&mut self, key: Vec<u8>, mut row: Row, until: u64) -> Result<()> {
        let is_kept = self.is_undoable(row.since, until)? || self.is_held(row.since, until)?;
        if let Body::File(file) = &row.body {
            for (number, piece) in file.held_pieces().iter().enumerate() {
                let pile = self.pile(piece.pile)?;
                pile.live_refs -= 1;
                pile.live_files -= u32::from(number == 0);
                pile.live_bytes = pile.live_bytes.wrapping_sub(piece.len);
                pile.history_refs += u32::from(is_kept);
            }
        }
        if is_kept {
            let (history_key, index_key) = keys::history(&key, row.since, until);
            row.until = Some(until);
            self.txn.put(history_key, &row);
            self.txn.put(index_key, &());
        }
        self.txn.delete(key);
        Ok(())
    }

    /// Drops the history row at `key` if it is a file's that no snapshot or pin sees.
    pub fn purge_history(&mut self, key: Vec<u8>, row: &Row) -> Result<()> {
        let (Body::File(file), Some(until)) = (&row.body, row.until) else { return Ok(()) };
        if !self.is_held(row.since, until)? {
            for piece in file.held_pieces() {
                self.pile(piece.pile)?.history_refs -= 1;
            }
            self.txn.delete(keys::history(keys::live_key(&key), row.since, until).1);
            self.txn.delete(key);
        }
        Ok(())
    }

    /// Leaves the contents of a directory that ended at the version `until` to be swept.
    pub fn abandon(&mut self, dir: DirId, until: u64) {
        let dataset = self.id();
        self.txn.delete(keys::parent(dataset, dir));
        self.txn.add_chore(Task::Empty { dataset, dir, until }, Vec::new());
    }

    /// The directory at `path`. Those that are missing on the way are made.
    pub fn make_dirs(&mut self, path: &str) -> Result<DirId> {
        let (mut dir, mut walked) = (self.root, 0);
        for name in path.split_terminator('/') {
            walked += name.len() + 1;
            dir = match self.tree().subdir(dir, name)? {
                Some(subdir) => subdir,
                None => self.imply_dir(dir, &path[..walked - 1])?,
            };
        }
        Ok(dir)
    }

    /// Makes a directory that is only on the way to something.
    fn imply_dir(&mut self, parent: DirId, path: &str) -> Result<DirId> {
        let attributes = new_dir_attributes(self.txn);
        let dir = self.make_dir(parent, path, attributes)?;
        if self.is_staged() {
            let row = Row { since: IMPLIED, until: None, body: Body::Dir(dir, attributes) };
            self.txn.put(keys::row(self.id(), parent, split_name(path).1, true), &row);
        }
        Ok(dir)
    }

    /// Makes the directory `path` in `parent`, where there is none.
    pub fn make_dir(&mut self, parent: DirId, path: &str, attributes: Attributes) -> Result<DirId> {
        let name = split_name(path).1;
        if self.tree().file(parent, name)?.is_some() {
            return Err(Refusal::NotDirectory(self.show(path)));
        }
        self.dataset.last_dir += 1;
        self.link_dir(parent, name, self.dataset.last_dir, attributes);
        Ok(self.dataset.last_dir)
    }

    /// Writes the dataset and its piles, and frees the piles that nothing refers to.
    pub fn finish(self) -> Result<()> {
        if self.is_new_version {
            self.check_no_draft()?;
        }
        let Self { txn, mut dataset, journal, piles, members, .. } = self;
        journal.finish(txn, &dataset.record.current, self.has_draft)?;
        members.into_iter().for_each(|(key, members)| txn.put(key, &members));
        let total = &mut dataset.record.space;
        for (id, (before, pile)) in piles {
            let after = space_of(&pile);
            total.piles = total.piles + after.piles - before.piles;
            total.files = total.files + after.files - before.files;
            total.pile_bytes = total.pile_bytes + after.pile_bytes - before.pile_bytes;
            total.held_bytes = total.held_bytes + after.held_bytes - before.held_bytes;
            match after.piles {
                0 => free(txn, id, &pile)?,
                _ => txn.put(keys::pile(id), &pile),
            }
        }
        txn.put(keys::dataset(dataset.record.current.dataset), &dataset);
        Ok(())
    }
}

fn free(txn: &mut Txn, id: PileId, pile: &PileRow) -> Result<()> {
    txn.delete(keys::pile(id));
    for entry in (0..pile.entries).step_by(keys::MEMBERS_PER_ROW as usize) {
        txn.delete(keys::members(id, entry));
        if pile.block == NO_BLOCK {
            txn.delete(keys::origins(id, entry));
        }
    }
    txn.delete(keys::pile_of(pile.dataset, id));
    if pile.block == NO_BLOCK {
        return Ok(());
    }
    let mut block: BlockRow = txn.view().require(&keys::block(pile.block))?;
    block.piles.retain(|other| *other != id);
    txn.put(keys::block(pile.block), &block);
    if block.piles.is_empty() {
        stripes::free_block(txn, pile.block)?;
    }
    Ok(())
}
