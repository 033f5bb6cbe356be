//! Committing a block: all its files in one command.
//!
//! A commit that is malformed or late is refused whole. A file whose path is taken is refused alone.

use std::collections::{HashMap, HashSet};

use phdfs_common::{
    ids::{BlockId, LeaseId},
    limits::{MAX_BLOCK_PILES, MAX_PILE_DATA_BYTES, MAX_PILE_ENTRIES, MAX_REQUEST_ITEMS},
    path::{InnerPath, LOST_AND_FOUND, split_name},
    stored::{Attributes, Commit, Condition, Content, FileRecord, NewFile, NewPile, StoredBlock},
    wire::{Refusal, change::Committed},
};

use super::{
    Result, datasets,
    edit::Edit,
    keys, leases, objects, operations, quota,
    rows::{BlockRow, Body, Claim, DirId, ROOT_DIR, Row, VersionKind},
    tree::TreeReader,
    txn::Txn,
};

pub fn commit(txn: &mut Txn, commit: &Commit) -> Result<Committed> {
    let dataset = datasets::by_id(txn.view(), commit.dataset)?;
    let before = dataset.record.clone();
    let mut edit = Edit::new(txn, dataset)?;
    let piles = commit.block.iter().flat_map(|block| &block.piles);
    let bytes: u64 = piles.map(|pile| u64::from(pile.data_len)).sum();
    operations::enter(&mut edit, bytes.max((!commit.files.is_empty()).into()))?;
    if let Some(block) = &commit.block {
        add_block(&mut edit, block)?;
    }
    let committed = link(edit, &commit.dirs, &commit.files)?;
    quota::check(txn, commit, &before)?;
    if committed == Committed::default() {
        objects::end_if_completed(txn, commit.dataset)?;
    }
    Ok(committed)
}

/// Links directories and then files, and finishes the edit.
pub fn link(edit: Edit, dirs: &[(InnerPath, Attributes)], files: &[NewFile]) -> Result<Committed> {
    Refusal::check_range("a commit's files", dirs.len() + files.len(), 0..=MAX_REQUEST_ITEMS)?;
    let mut linker =
        Linker { edit, dirs: HashMap::new(), live_dirs: HashMap::new(), replacements: 0 };
    let mut committed = Committed::default();
    let note = |refused: &mut Vec<_>, position, refusal| match refusal {
        Refusal::Storage(_) | Refusal::Malformed(_) => Err(refusal),
        _ => {
            refused.push((position, refusal));
            Ok(())
        }
    };
    for ((path, attributes), position) in dirs.iter().zip(0..) {
        if let Err(refusal) = linker.add_dir(path, *attributes) {
            note(&mut committed.refused_dirs, position, refusal)?;
        }
    }
    for (file, position) in files.iter().zip(0..) {
        match linker.add_file(file) {
            Ok(Added::New) => {}
            Ok(Added::OneSetAside) => committed.set_aside += 1,
            Ok(Added::AlreadyStored) => committed.already_stored.push(position),
            Err(refusal) => note(&mut committed.refused_files, position, refusal)?,
        }
    }
    let dataset = linker.edit.id();
    operations::add_replacements(linker.edit.txn, dataset, linker.replacements)?;
    linker.edit.finish()?;
    Ok(committed)
}

/// Refuses the change as malformed unless the condition holds.
pub fn ensure(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Refusal::Malformed(otherwise.to_owned())) }
}

fn add_block(edit: &mut Edit, block: &StoredBlock) -> Result<()> {
    let dataset = edit.id();
    leases::renew(edit.txn, block.lease)?;
    let claim_key = keys::claim(block.lease, block.id.0);
    let is_allocated = matches!(
        edit.txn.view().get(&claim_key)?,
        Some(Claim::Block { dataset: owner, min_replicas })
            if owner == dataset && block.replicas.len() >= min_replicas.into()
    );
    ensure(is_allocated, "the block was not allocated to this writer, or has too few replicas")?;
    edit.txn.delete(claim_key);
    add_piles(edit, block.id, block.lease, &block.piles)?;
    if block.ends_lease {
        leases::end(edit.txn, block.lease);
    }
    Ok(())
}

/// Records a block and its piles. Those that are awaited are claimed for `lease`.
pub fn add_piles(edit: &mut Edit, block: BlockId, lease: LeaseId, piles: &[NewPile]) -> Result<()> {
    let dataset = edit.id();
    ensure((1..=MAX_BLOCK_PILES as usize).contains(&piles.len()), "no piles, or too many")?;

    let mut seen = HashSet::new();
    for new in piles {
        let is_unused = !edit.txn.view().contains(&keys::pile(new.id))?;
        ensure(is_unused && seen.insert(new.id), "a pile's id is already in use")?;
        let is_in_limits = new.entries <= MAX_PILE_ENTRIES && new.data_len <= MAX_PILE_DATA_BYTES;
        ensure(is_in_limits, "a pile is too large")?;
        edit.add_pile(block, new);
        if new.is_awaited {
            // A lease's claims on blocks and on piles share one space of ids.
            let claim = keys::claim(lease, new.id.0);
            ensure(!edit.txn.view().contains(&claim)?, "a pile's id is already in use")?;
            edit.txn.put(claim, &Claim::Pile { dataset });
            edit.pile(new.id)?.live_refs += 1;
        }
    }
    let data_bytes = piles.iter().map(|pile| u64::from(pile.data_len)).sum();
    let piles = piles.iter().map(|pile| pile.id).collect();
    edit.txn.put(keys::block(block), &BlockRow { dataset, piles, data_bytes, trim: None });
    Ok(())
}

/// Whether `new` is known to have the contents of `old`. Where `old` has no hash, the writer is told
/// that the two differ, and compares the bytes itself.
fn is_same(old: &FileRecord, new: &FileRecord) -> bool {
    match new.content {
        // A log entry of format 1 must replay as it was first applied.
        Content::PiledV1 { .. } => (old.size, old.crc) == (new.size, new.crc),
        _ => old.has_same_contents(new),
    }
}

/// Whether `new` is `old` in other piles.
pub fn is_moved(old: &FileRecord, new: &FileRecord) -> bool {
    (old.written, old.attributes) == (new.written, new.attributes) && old.has_same_contents(new)
}

/// Whether `new` is `old` in other piles, but as it was before it got other attributes or metadata.
fn is_outdated(old: &FileRecord, new: &FileRecord) -> bool {
    matches!(new.content, Content::Piled { .. })
        && (old.size, old.crc) == (new.size, new.crc)
        && new.written <= old.written
        && (old.written, old.attributes) != (new.written, new.attributes)
}

enum Added {
    New,
    AlreadyStored,
    OneSetAside,
}

/// Links many paths, resolving each directory once. A commit never removes a directory.
struct Linker<'t, 'a, 'c> {
    edit: Edit<'t, 'a>,
    dirs: HashMap<&'c str, DirId>,
    /// For a stage: the directories that are at its paths now.
    live_dirs: HashMap<&'c str, Option<DirId>>,
    /// The staged files that a quota is not to count, since they will add none to the dataset.
    replacements: u64,
}

impl<'c> Linker<'_, '_, 'c> {
    fn dir(&mut self, path: &'c str) -> Result<DirId> {
        if let Some(&dir) = self.dirs.get(path) {
            return Ok(dir);
        }
        let dir = self.edit.make_dirs(path)?;
        self.dirs.insert(path, dir);
        Ok(dir)
    }

    /// What is now at a path that is being staged. It is refused if publishing would have to put a
    /// directory in place of a file, or the reverse.
    fn live(&mut self, path: &'c str, is_dir: bool) -> Result<Option<Body>> {
        let (above, name) = split_name(path);
        let parent = match self.live_dirs.get(above) {
            _ if above.is_empty() => Some(ROOT_DIR),
            Some(&known) => known,
            None => {
                let dir = if let Some(Body::Dir(dir, _)) = self.live(above, true)? {
                    Some(dir)
                } else {
                    None
                };
                *self.live_dirs.entry(above).or_insert(dir)
            }
        };
        let tree = TreeReader { root: ROOT_DIR, ..self.edit.tree() };
        match parent.map(|dir| tree.child(dir, name)).transpose()?.flatten().map(|row| row.body) {
            Some(body) if matches!(body, Body::Dir(..)) == is_dir => Ok(Some(body)),
            Some(_) if operations::may_displace(self.edit.txn) => Ok(None),
            Some(Body::Dir(..)) => Err(Refusal::IsDirectory(self.edit.show(path))),
            Some(Body::File(_)) => Err(Refusal::NotDirectory(self.edit.show(path))),
            None => Ok(None),
        }
    }

    fn add_dir(&mut self, path: &'c InnerPath, attributes: Attributes) -> Result<()> {
        let Some((parent, name)) = path.split() else {
            self.edit.dataset.record.attributes = attributes;
            return Ok(());
        };
        if self.edit.is_staged() {
            self.live(path.as_str(), true)?;
        }
        let parent = self.dir(parent)?;
        let dir = match self.edit.tree().child(parent, name)? {
            Some(Row { body: Body::Dir(dir, old), .. }) if old == attributes.over(old) => dir,
            Some(row @ Row { body: Body::Dir(dir, old), .. }) => {
                self.edit.unlink(parent, name, row)?;
                self.edit.link_dir(parent, name, dir, attributes.over(old));
                dir
            }
            _ => self.edit.make_dir(parent, path.as_str(), attributes)?,
        };
        self.dirs.insert(path.as_str(), dir);
        Ok(())
    }

    fn add_file(&mut self, NewFile { path, record, condition }: &'c NewFile) -> Result<Added> {
        for piece in record.held_pieces() {
            let pile = self.edit.find_pile(piece.pile)?;
            ensure(pile.is_some_and(|pile| piece.entry < pile.entries), "a piece is in no pile")?;
        }
        let size: u64 = record.file_pieces().map(|piece| u64::from(piece.size())).sum();
        ensure(size == record.size && !record.pieces().is_empty(), "pieces do not add up")?;

        let Some((parent_path, name)) = path.split() else {
            return Err(Refusal::IsDirectory(self.edit.show("")));
        };
        // A part of an upload is never published, so it meets no file.
        let is_part = self.edit.is_staged() && objects::is_multipart(self.edit.txn);
        let mut replaces = false;
        if self.edit.is_staged() && !is_part {
            let is_plain = matches!(condition, Condition::Absent | Condition::Overwrite);
            ensure(is_plain, "a staged file has a condition that publishing cannot keep")?;
            match (self.live(path.as_str(), false)?, condition) {
                (Some(Body::File(old)), Condition::Absent) if is_same(&old, record) => {
                    return Ok(Added::AlreadyStored);
                }
                (Some(_), Condition::Absent) => {
                    return Err(Refusal::Differs(self.edit.show(path.as_str())));
                }
                (live, _) => replaces = live.is_some(),
            }
        }
        let is_relocation = matches!(condition, Condition::Replaces { .. });
        // A replacement must not bring back a directory that was removed meanwhile.
        if (is_relocation || matches!(condition, Condition::Unchanged { .. }))
            && !self.dirs.contains_key(parent_path)
            && self.edit.tree().dir(parent_path)?.is_none()
        {
            return Err(Refusal::Moved(self.edit.show(path.as_str())));
        }
        let parent = self.dir(parent_path)?;
        let old = self.edit.tree().child(parent, name)?;
        self.replacements += u64::from((replaces || is_part) && old.is_none());
        let mut added = Added::New;
        if let (Some(Row { body: Body::File(old), .. }), Condition::Newer) = (&old, condition)
            && !is_same(old, record)
        {
            let is_stale = old.written >= record.written;
            self.set_aside(path, if is_stale { record } else { old })?;
            added = Added::OneSetAside;
            if is_stale {
                return Ok(added);
            }
        }
        let shown = || self.edit.show(path.as_str());
        match (old.as_ref().map(|row| &row.body), condition) {
            (Some(Body::File(old)), &Condition::Replaces { pile, entry })
                if old.pieces().first().is_some_and(|p| (p.pile, p.entry) == (pile, entry))
                    && !is_outdated(old, record) => {}
            (Some(Body::File(old)), &Condition::Unchanged { written })
                if old.written == written => {}
            (_, Condition::Replaces { .. } | Condition::Unchanged { .. }) => {
                return Err(Refusal::Moved(shown()));
            }
            (Some(Body::Dir(..)), _) => return Err(Refusal::IsDirectory(shown())),
            (Some(Body::File(old)), Condition::Newer) if old.written >= record.written => {
                return Ok(Added::AlreadyStored);
            }
            (None, _) | (_, Condition::Overwrite | Condition::Newer) => {}
            (Some(Body::File(old)), _) if is_same(old, record) => return Ok(Added::AlreadyStored),
            (Some(Body::File(_)), Condition::Absent) => return Err(Refusal::Differs(shown())),
        }
        let is_move = matches!(&old, Some(Row { body: Body::File(old), .. }) if is_relocation && is_moved(old, record));
        if is_move {
            let version = self.edit.new_version();
            self.edit.journal.set_kind(self.edit.txn, version, VersionKind::Move);
        } else if !self.edit.is_staged() {
            self.edit.journal.note_change(path);
        }
        if let Some(old) = old {
            self.edit.unlink(parent, name, old)?;
        }
        self.edit.link_file(parent, name, record.clone())?;
        Ok(added)
    }

    /// Keeps the earlier of two writes of `path`. It may have been renamed, and not replaced.
    fn set_aside(&mut self, path: &InnerPath, file: &FileRecord) -> Result<()> {
        let dir = self.edit.make_dirs(&format!("{LOST_AND_FOUND}/earlier/{}", path.as_str()))?;
        self.edit
            .journal
            .note_change(&LOST_AND_FOUND.to_owned().try_into().map_err(Refusal::BadPath)?);
        let name = format!("{}-{:08x}", file.written.0, file.crc);
        match self.edit.tree().child(dir, &name)? {
            Some(_) => Ok(()),
            None => self.edit.link_file(dir, &name, file.clone()),
        }
    }
}
