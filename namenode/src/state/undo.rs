//! Undo: every version that was replaced a short while ago is kept, and so is a deleted dataset.
//!
//! The kept versions are all those from one on, so what that costs does not grow with their number.
//! Two things change such a version while no pin or snapshot is on it. Files that were purged go
//! from it, and files that were moved to other piles move in it too, so that undo keeps no second
//! copy of them. So it gets a new stamp whenever it is opened.

use std::time::Duration;

use phdfs_common::{
    clock::Timestamp,
    ids::DatasetId,
    limits::MAX_DURATION,
    path::{Label, StorePath},
    stored::{Schema, Version},
    wire::{Refusal, history::Deleted},
};

use super::{
    Result, View, datasets,
    edit::Edit,
    keys, namespace, operations,
    rows::{DatasetRow, History, Hold, Period, Task},
    stripes,
    txn::Txn,
};

/// Versions are given up in so many steps, and so are kept this fraction longer than promised.
const PERIODS: u32 = 24;

impl History {
    pub fn kept_from(&self) -> Option<u64> {
        self.periods.first().map(|period| period.from)
    }

    /// Keeps the version that is being replaced.
    pub fn keep(&mut self, version: u64, now: Timestamp) {
        match self.periods.last_mut() {
            Some(period)
                if now < period.first.after(self.undo / PERIODS) || self.undo.is_zero() =>
            {
                period.last = now;
            }
            None if self.undo.is_zero() => {}
            _ => self.periods.push(Period { from: version, first: now, last: now }),
        }
    }
}

/// A version before the current one, if undo keeps it. Its stamp is for the caller to give.
pub fn kept_version(view: &dyn View, dataset: &DatasetRow, number: u64) -> Result<Option<Version>> {
    let (current, kept_from) = (&dataset.record.current, History::of(view, dataset)?.kept_from());
    if kept_from.is_none_or(|from| !(from..current.number).contains(&number)) {
        return Ok(None);
    }
    let key = |more: &[u64]| keys::key(keys::SCHEMAS, &[&[current.dataset.0], more].concat());
    let replaced = view.list::<Schema>(&key(&[]), &key(&[number + 1]), 1)?.pop();
    let schema = replaced.map_or_else(|| current.schema.clone(), |(_, schema)| schema);
    Ok(Some(Version { number, schema, ..*current }))
}

fn forget(txn: &mut Txn, dataset: DatasetId, tables: &[u8], last: u64) {
    for &table in tables {
        txn.add_chore(Task::Forget { table, dataset, last }, Vec::new());
    }
}

/// Gives up the periods that ended by `by`, and the changed paths that no kept version needs.
fn give_up(txn: &mut Txn, id: DatasetId, mut history: History, by: Timestamp) -> Result<()> {
    let dataset: DatasetRow = txn.view().require(&keys::dataset(id))?;
    // A draft's versions and notes lie beyond these.
    let (current, was_from) = (dataset.record.current.number, history.kept_from());
    let ended = history.periods.iter().take_while(|period| period.last <= by).count();
    history.periods.drain(..ended);
    let until = history.kept_from().unwrap_or(current);
    if let Some(from) = was_from.filter(|_| ended > 0) {
        let start = keys::key(keys::HISTORY, &[id.0, from + 1]);
        txn.add_chore(Task::PruneUpTo { dataset: id, until }, start);
        forget(txn, id, &[keys::DELETED, keys::SCHEMAS, keys::VERSION_KINDS], until);
    }
    let held = txn.view().list::<Hold>(&keys::key(keys::HOLDS, &[id.0]), &[], 1)?.pop();
    let oldest = held.map_or(until, |(_, hold)| hold.version.number.min(until));
    let has_unneeded = oldest > history.changes_from;
    if has_unneeded {
        history.changes_from = oldest;
        forget(txn, id, &[keys::CHANGED], oldest);
    }
    if ended > 0 || has_unneeded {
        txn.put(keys::history_of(id), &history);
    }
    Ok(())
}

pub fn expire(txn: &mut Txn) -> Result<()> {
    for (key, _) in txn.view().list_all::<History>(&[keys::HISTORIES])? {
        // This command may have dropped it, with a dataset that was left empty.
        let Some(history) = txn.view().get::<History>(&key)? else { continue };
        let id = DatasetId(keys::number(&key, 0));
        let by = Timestamp(txn.command.now.0.saturating_sub(history.undo.as_nanos() as i64));
        match history.deleted {
            Some(at) if at <= by => datasets::free(txn, txn.view().require(&keys::dataset(id))?)?,
            _ => give_up(txn, id, history, by)?,
        }
    }
    Ok(())
}

/// Drops all that is known of a dataset's past.
pub fn end_history(txn: &mut Txn, id: DatasetId) -> Result<()> {
    use keys::{CHANGED, DELETED, LOG, SCHEMAS, VERSION_KINDS};
    let Some(history) = txn.view().get::<History>(&keys::history_of(id))? else { return Ok(()) };
    txn.delete(keys::history_of(id));
    if let Some(from) = history.kept_from() {
        txn.add_chore(Task::Prune { dataset: id }, keys::key(keys::HISTORY, &[id.0, from + 1]));
    }
    forget(txn, id, &[CHANGED, DELETED, LOG, SCHEMAS, VERSION_KINDS], u64::MAX);
    Ok(())
}

pub fn purge_versions(txn: &mut Txn, name: &Label) -> Result<()> {
    let dataset = datasets::named(txn.view(), name)?;
    let (id, history) = (dataset.record.current.dataset, History::of(txn.view(), &dataset)?);
    give_up(txn, id, history, Timestamp(i64::MAX))?;
    operations::drop_idle_stages(txn, id)
}

pub fn set(txn: &mut Txn, name: &Label, undo: Option<Duration>) -> Result<()> {
    let seconds = undo.unwrap_or_default().as_secs() as usize;
    Refusal::check_range("the seconds of undo", seconds, 0..=MAX_DURATION.as_secs() as usize)?;
    let dataset = datasets::named(txn.view(), name)?;
    let clusters = txn.command.logged().map(|logged| logged.undo).unwrap_or_default();
    let mut edit = Edit::new(txn, dataset)?;
    let journal = &mut edit.journal;
    (journal.history.own_undo, journal.history.undo) = (undo, undo.unwrap_or(clusters));
    journal.is_notable = true;
    edit.finish()
}

/// The deleted datasets that can be brought back, the earliest first.
pub fn deleted(view: &dyn View) -> Result<Vec<Deleted>> {
    let mut found = Vec::new();
    for (key, history) in view.list_all::<History>(&[keys::HISTORIES])? {
        if let Some(at) = history.deleted {
            let id = DatasetId(keys::number(&key, 0));
            let DatasetRow { record, .. } = view.require(&keys::dataset(id))?;
            let code = stripes::code(view, id)?;
            found.push(Deleted { record, at, kept_until: at.after(history.undo), code });
        }
    }
    found.sort_by_key(|one| one.at);
    Ok(found)
}

/// Those of them with this name that are the caller's.
fn own_deleted(txn: &Txn, name: &Label) -> Result<Vec<DatasetRow>> {
    let owner = txn.command.user();
    let records = deleted(txn.view())?.into_iter().map(|one| one.record);
    let own = records.filter(|record| {
        record.name == *name && (owner.is_none() || record.access.owner.as_deref() == owner)
    });
    own.map(|record| txn.view().require(&keys::dataset(record.current.dataset))).collect()
}

pub fn undelete(txn: &mut Txn, name: &Label) -> Result<()> {
    let missing = || Refusal::NotFound(format!("a deleted /{name} that you can bring back"));
    let mut dataset = own_deleted(txn, name)?.pop().ok_or_else(missing)?;
    if datasets::find(txn.view(), name)?.is_some() {
        return Err(Refusal::Exists(format!("/{name}")));
    }
    dataset.is_deleted = false;
    txn.put(keys::name(name), &dataset.record.current.dataset);
    let mut edit = Edit::new(txn, dataset)?;
    super::ensure(edit.journal.author.is_some(), "the command keeps no history")?;
    (edit.journal.history.deleted, edit.journal.is_notable) = (None, true);
    edit.finish()
}

pub fn purge(txn: &mut Txn, path: &StorePath, recursive: bool) -> Result<()> {
    let name = datasets::writable(&path.tree)?;
    let is_whole = path.inner.is_root() && recursive;
    let earlier = if is_whole { own_deleted(txn, name)? } else { Vec::new() };
    if earlier.is_empty() || datasets::find(txn.view(), name)?.is_some() {
        namespace::delete(txn, path, recursive, false)?;
    }
    earlier.into_iter().try_for_each(|dataset| datasets::free(txn, dataset))
}
