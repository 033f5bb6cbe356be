//! A dataset's log, and the paths that each version has changed.

use std::time::Duration;

use phdfs_common::{
    clock::Timestamp,
    ids::DatasetId,
    path::InnerPath,
    stored::{Author, ChangedPaths, LogRecord, Schema, Version},
    wire::{
        history::{Changes, Log, LogLine, Note},
        namenode::Page,
    },
};

use super::{
    Result, View, datasets, decode, keys, operations,
    rows::{DatasetRow, History, VersionKind},
    txn::Txn,
};

/// Older lines are dropped.
const MAX_LINES: u64 = 10_000;
/// So many commands can run at once, and each keep to one line.
const RECENT_COMMANDS: usize = 32;
const LINES_PER_PAGE: usize = 256;
const PAGE_BYTES: usize = 1 << 20;

impl History {
    pub fn of(view: &dyn View, dataset: &DatasetRow) -> Result<Self> {
        let current = &dataset.record.current;
        let new = || Self { changes_from: current.number, ..Self::default() };
        Ok(view.get(&keys::history_of(current.dataset))?.unwrap_or_else(new))
    }
}

/// What one command does to a dataset's history.
pub struct Journal {
    dataset: DatasetId,
    pub history: History,
    /// Absent for a command that keeps no history.
    pub author: Option<Author>,
    /// The number and schema of the version that the command has replaced.
    replaced: Option<(u64, Schema)>,
    /// Has a line in the log though it makes no version.
    pub is_notable: bool,
    is_move: bool,
    changed: Vec<InnerPath>,
    deleted: Vec<InnerPath>,
    /// The version whose kind was last asked for, with that.
    kind: Option<(u64, Option<VersionKind>)>,
}

impl Journal {
    pub fn open(txn: &Txn, dataset: &DatasetRow) -> Result<Self> {
        let mut history = History::of(txn.view(), dataset)?;
        // A view's earlier files are gone from its source, and so cannot be brought back.
        let logged = txn.command.logged().filter(|_| dataset.source.is_none());
        if let Some(logged) = logged {
            history.undo = history.own_undo.unwrap_or(logged.undo);
        }
        let (replaced, changed, deleted, kind) = Default::default();
        let (dataset, author) = (dataset.record.current.dataset, logged.and(txn.command.author()));
        Ok(Self {
            dataset,
            history,
            author,
            replaced,
            is_notable: false,
            is_move: false,
            changed,
            deleted,
            kind,
        })
    }

    /// Notes that `current` is about to be replaced.
    pub fn start_version(&mut self, current: &Version, now: Timestamp) {
        if self.author.is_some() {
            self.history.keep(current.number, now);
            self.replaced = Some((current.number, current.schema.clone()));
        }
    }

    pub fn note_change(&mut self, path: &InnerPath) {
        self.changed.extend(self.author.is_some().then(|| path.clone()));
    }

    pub fn note_deletion(&mut self, path: &InnerPath) {
        self.note_change(path);
        let is_kept = self.author.is_some() && self.history.undo > Duration::ZERO;
        self.deleted.extend(is_kept.then(|| path.clone()));
    }

    pub fn set_kind(&mut self, txn: &mut Txn, version: u64, kind: VersionKind) {
        self.is_move = kind == VersionKind::Move;
        if !self.history.periods.is_empty() {
            txn.put(keys::key(keys::VERSION_KINDS, &[self.dataset.0, version]), &kind);
            self.kind = None;
        }
    }

    pub fn kind_of(&mut self, view: &dyn View, version: u64) -> Result<Option<VersionKind>> {
        if self.kind.is_none_or(|(known, _)| known != version) {
            let kind = view.get(&keys::key(keys::VERSION_KINDS, &[self.dataset.0, version]))?;
            self.kind = Some((version, kind));
        }
        Ok(self.kind.and_then(|(_, kind)| kind))
    }

    /// Whether undo keeps what `version` has replaced or removed.
    pub fn keeps(&mut self, view: &dyn View, version: u64) -> Result<bool> {
        let is_recent = self.history.kept_from().is_some_and(|from| from < version);
        Ok(is_recent && self.kind_of(view, version)? != Some(VersionKind::Purge))
    }

    pub fn finish(self, txn: &mut Txn, current: &Version, has_draft: bool) -> Result<()> {
        let Self { dataset, mut history, replaced, is_notable, changed, deleted, .. } = self;
        let has_line = replaced.is_some() || is_notable;
        let Some(author) = self.author.filter(|_| has_line || !changed.is_empty()) else {
            return Ok(());
        };
        let version = current.number + u64::from(has_draft);
        let has_no_changes = changed.is_empty();
        for (table, paths) in [(keys::CHANGED, changed), (keys::DELETED, deleted)] {
            if !paths.is_empty() {
                history.notes += 1;
                let note = ChangedPaths { command: author.command, paths };
                txn.put(keys::key(table, &[dataset.0, version, history.notes]), &note);
            }
        }
        if let Some((_, schema)) = &replaced {
            match self.is_move && has_no_changes {
                true => history.moves += 1,
                false => operations::count_version(txn, dataset)?,
            }
            if *schema != current.schema && !history.periods.is_empty() {
                txn.put(keys::key(keys::SCHEMAS, &[dataset.0, version]), schema);
            }
        }
        if has_line {
            let before = replaced.map_or(current.number, |(number, _)| number);
            let record =
                LogRecord { author, before, version: current.number, time: txn.command.now };
            add_line(txn, dataset, &mut history, record)?;
        }
        txn.put(keys::history_of(dataset), &history);
        Ok(())
    }
}

/// Adds a line to the log, or extends the one that its command has.
fn add_line(
    txn: &mut Txn,
    dataset: DatasetId,
    history: &mut History,
    mut new: LogRecord,
) -> Result<()> {
    let key = |line| keys::key(keys::LOG, &[dataset.0, line]);
    let own = history.recent.iter().position(|(command, _)| *command == new.author.command);
    let line = own.map_or(history.lines, |at| history.recent.remove(at).1);
    if own.is_none() {
        history.lines += 1;
        if let Some(oldest) = line.checked_sub(MAX_LINES) {
            txn.delete(key(oldest));
        }
    } else if let Some(earlier) = txn.view().get::<LogRecord>(&key(line))? {
        new.before = earlier.before;
    }
    history.recent.insert(0, (new.author.command, line));
    history.recent.truncate(RECENT_COMMANDS);
    txn.put(key(line), &new);
    Ok(())
}

pub fn log(view: &dyn View, Log { dataset, before }: Log) -> Result<Page<LogLine>> {
    let dataset = datasets::named(view, &dataset)?;
    let (history, current) = (History::of(view, &dataset)?, &dataset.record.current);
    let kept_from = history.kept_from().unwrap_or(current.number);
    let numbers =
        history.lines.saturating_sub(MAX_LINES)..history.lines.min(before.unwrap_or(u64::MAX));
    let line = |number| {
        let record: LogRecord =
            view.require(&keys::key(keys::LOG, &[current.dataset.0, number]))?;
        let is_held = view.contains(&keys::hold(current.dataset, record.version))?;
        let is_whole = is_held || record.version >= history.last_purge;
        Ok(LogLine { number, is_whole, is_kept: is_held || record.version >= kept_from, record })
    };
    let rows = numbers.rev().take(LINES_PER_PAGE).map(line).collect::<Result<Vec<_>>>()?;
    Ok(Page { is_last: rows.len() < LINES_PER_PAGE, rows })
}

pub fn changes(view: &dyn View, call: Changes) -> Result<Option<Page<Note>>> {
    let Changes { dataset: id, from: (version, note), until, are_deletions } = call;
    let dataset = datasets::by_id(view, id)?;
    if dataset.source.is_some() || version <= History::of(view, &dataset)?.changes_from {
        return Ok(None);
    }
    let table = if are_deletions { keys::DELETED } else { keys::CHANGED };
    let (mut rows, mut bytes) = (Vec::new(), 0);
    let from = keys::key(table, &[id.0, version, note]);
    view.scan(&keys::key(table, &[id.0]), &from, &mut |key, value| {
        let place = (keys::number(key, 1), keys::number(key, 2));
        if place.0 > until.min(dataset.record.current.number) {
            return Ok(false);
        }
        rows.push((place, decode(value)?));
        bytes += key.len() + value.len();
        Ok(bytes < PAGE_BYTES)
    })?;
    Ok(Some(Page { rows, is_last: bytes < PAGE_BYTES }))
}
