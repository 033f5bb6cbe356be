//! Working off chores, a bounded batch for each command.

use phdfs_common::ids::{BlockId, PileId};
use serde::de::DeserializeOwned;

use super::{
    Result, View,
    edit::Edit,
    keys,
    rows::{Body, Chore, Claim, Row, Task},
    txn::Txn,
};

/// Tiny in unit tests, so that they split nearly every chore.
const BATCH_ROWS: usize = if cfg!(test) { 5 } else { 4096 };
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
    /// Scans do not see what earlier chores of this command removed, so such rows are left out here.
    fn take<T: DeserializeOwned>(&mut self, txn: &Txn, prefix: &[u8]) -> Result<Vec<(Vec<u8>, T)>> {
        let from = self.resume_at.take().unwrap_or_default();
        let mut rows = txn.view().list(prefix, &from, self.rows_left + 1)?;
        if rows.len() > self.rows_left {
            self.resume_at = rows.pop().map(|(key, _)| key);
        }
        self.rows_left -= rows.len();
        rows.retain(|(key, _)| !txn.writes.contains_key(key));
        Ok(rows)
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
            for (key, row) in rows.into_iter().filter(|(_, row)| row.until.is_none()) {
                if let Body::Dir(subdir, _) = row.body {
                    edit.abandon(subdir, until);
                }
                edit.retire(key, row, until)?;
            }
            edit.finish()
        }
        Task::Prune { dataset } => {
            let rows = batch.take::<()>(txn, &keys::key(keys::HISTORY, &[dataset.0]))?;
            let mut edit = Edit::by_id(txn, dataset)?;
            for (index_key, ()) in rows {
                let (since, until, row_key) = keys::history_parts(&index_key);
                if edit.is_held(since, until)? {
                    continue;
                }
                if let Body::File(file) = edit.txn.view().require::<Row>(row_key)?.body {
                    for piece in file.pieces() {
                        edit.pile(piece.pile)?.history_refs -= 1;
                    }
                }
                edit.txn.delete(row_key.to_vec());
                edit.txn.delete(index_key);
            }
            edit.finish()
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
