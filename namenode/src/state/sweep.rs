//! Working off chores, a bounded batch for each command.

use phdfs_common::ids::{BlockId, DatasetId, PileId};
use serde::de::DeserializeOwned;

use super::{
    Result, View, commit, decode,
    edit::Edit,
    keys, publish,
    rows::{Body, Chore, Claim, Row, Task, VersionKind},
    txn::Txn,
};

/// Tiny in unit tests, so that they split nearly every chore.
pub const BATCH_ROWS: usize = if cfg!(test) { 5 } else { 4096 };
const BATCH_CHORES: usize = 256;

pub fn has_chores(view: &dyn View) -> Result<bool> {
    Ok(!view.list::<Chore>(&[keys::CHORES], &[], 1)?.is_empty())
}

/// The rows that one command may still look at, and where the current chore is to go on.
struct Batch {
    rows_left: usize,
    resume_at: Option<Vec<u8>>,
}

impl Batch {
    /// The next rows whose key's second number is at most `last`. Scans do not see what earlier chores
    /// of this command wrote, so that is put in here.
    fn take_raw(&mut self, txn: &Txn, prefix: &[u8], last: u64) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let (from, mut rows) = (self.resume_at.take().unwrap_or_default(), Vec::new());
        txn.scan(prefix, &from, &mut |key, value| {
            if keys::number(key, 1) > last {
                return Ok(false);
            } else if self.rows_left == 0 {
                self.resume_at = Some(key.to_vec());
                return Ok(false);
            }
            self.rows_left -= 1;
            let value = txn.writes.get(key).cloned().unwrap_or_else(|| Some(value.to_vec()));
            rows.extend(value.map(|value| (key.to_vec(), value)));
            Ok(true)
        })?;
        Ok(rows)
    }

    fn take<T: DeserializeOwned>(&mut self, txn: &Txn, prefix: &[u8]) -> Result<Vec<(Vec<u8>, T)>> {
        let rows = self.take_raw(txn, prefix, u64::MAX)?.into_iter();
        rows.map(|(key, value)| Ok((key, decode(&value)?))).collect()
    }
}

pub fn sweep(txn: &mut Txn) -> Result<()> {
    let mut batch = Batch { rows_left: BATCH_ROWS, resume_at: None };
    for (key, Chore { task, resume_at }) in txn.view().list(&[keys::CHORES], &[], BATCH_CHORES)? {
        batch.resume_at = Some(resume_at);
        work(txn, task, &mut batch)?;
        if let Some(resume_at) = batch.resume_at.take() {
            txn.put(key, &Chore { task, resume_at });
            break;
        }
        txn.delete(key);
    }
    Ok(())
}

fn work(txn: &mut Txn, task: Task, batch: &mut Batch) -> Result<()> {
    match task {
        Task::Empty { dataset, dir, until } => {
            let rows = batch.take::<Row>(txn, &keys::dir(dataset, dir))?;
            let mut edit = Edit::by_id(txn, dataset)?;
            let is_purge =
                edit.journal.kind_of(edit.txn.view(), until)? == Some(VersionKind::Purge);
            for (key, row) in rows {
                if row.until.is_some() {
                    is_purge.then(|| edit.purge_history(key, &row)).transpose()?;
                    continue;
                }
                if let Body::Dir(subdir, _) = row.body {
                    edit.abandon(subdir, until);
                }
                edit.retire(key, row, until)?;
            }
            edit.finish()
        }
        Task::Prune { dataset } => prune(txn, dataset, u64::MAX, batch),
        Task::PruneUpTo { dataset, until } => prune(txn, dataset, until, batch),
        Task::Forget { table, dataset, last } => {
            let rows = batch.take_raw(txn, &keys::key(table, &[dataset.0]), last)?;
            rows.into_iter().for_each(|(key, _)| txn.delete(key));
            Ok(())
        }
        Task::Publish { dataset } => {
            let is_done = publish::proceed(txn, dataset, &mut batch.rows_left)?;
            batch.resume_at = (!is_done).then(Vec::new);
            Ok(())
        }
        Task::Release { lease } => {
            for (key, claim) in batch.take(txn, &keys::key(keys::CLAIMS, &[lease.0]))? {
                let id = keys::number(&key, 1);
                match claim {
                    Claim::Block { .. } => txn.put(keys::doomed(BlockId(id)), &()),
                    Claim::Dataset => {}
                    Claim::Pile { dataset } => {
                        let mut edit = Edit::by_id(txn, dataset)?;
                        edit.pile(PileId(id))?.live_refs -= 1;
                        edit.finish()?;
                    }
                }
                txn.delete(key);
            }
            Ok(())
        }
    }
}

fn prune(txn: &mut Txn, dataset: DatasetId, last: u64, batch: &mut Batch) -> Result<()> {
    let rows = batch.take_raw(txn, &keys::key(keys::HISTORY, &[dataset.0]), last)?;
    let mut left: Vec<_> = rows.into_iter().rev().map(|(index_key, _)| index_key).collect();
    let mut edit = Edit::by_id(txn, dataset)?;
    while let Some(index_key) = left.pop() {
        let (since, until, row_key) = keys::history_parts(&index_key);
        let is_gone = matches!(edit.txn.writes.get(&index_key), Some(None));
        if is_gone || edit.is_held(since, until)? {
            continue;
        }
        let is_undoable = edit.is_undoable(since, until)?;
        if is_undoable && edit.journal.kind_of(edit.txn.view(), until)? != Some(VersionKind::Move) {
            continue;
        }
        let row = edit.txn.view().require::<Row>(row_key)?;
        if is_undoable && !hand_over(edit.txn, row_key, &row, until, &mut left)? {
            continue;
        }
        if let Body::File(file) = row.body {
            for piece in file.held_pieces() {
                edit.pile(piece.pile)?.history_refs -= 1;
            }
        }
        // The row that took over may have its key.
        if edit.txn.view().require::<Row>(row_key)?.until == Some(until) {
            edit.txn.delete(row_key.to_vec());
        }
        edit.txn.delete(index_key);
    }
    edit.finish()
}

/// If the file of a history row was only moved to other piles at `until`, has the row that followed
/// stand for it in the earlier versions too. If that is history itself, it is added to `changed`.
fn hand_over(
    txn: &mut Txn,
    row_key: &[u8],
    row: &Row,
    until: u64,
    changed: &mut Vec<Vec<u8>>,
) -> Result<bool> {
    let live_key = keys::live_key(row_key);
    let live = txn.view().get::<Row>(live_key)?.filter(|live| live.since == until);
    let later = txn.view().get::<Row>(&keys::history(live_key, until, 0).0)?;
    let Some(next) = live.or(later) else { return Ok(false) };
    if !matches!((&row.body, &next.body), (Body::File(old), Body::File(new)) if commit::is_moved(old, new))
    {
        return Ok(false);
    }
    let longer = Row { since: row.since, ..next };
    let Some(end) = longer.until else {
        txn.put(live_key.to_vec(), &longer);
        return Ok(true);
    };
    let (old, new) = (keys::history(live_key, until, end), keys::history(live_key, row.since, end));
    txn.delete(old.0);
    txn.delete(old.1);
    txn.put(new.0, &longer);
    txn.put(new.1.clone(), &());
    changed.push(new.1);
    Ok(true)
}
