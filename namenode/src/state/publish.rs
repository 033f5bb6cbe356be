//! Making a stage the next version.
//!
//! That may take many commands, so they write a *draft*, as a [listing](super::listing) does:
//! readers get the current version until the last of them, and other writers wait. Once it has
//! begun it cannot fail, and a chore ends it if its client has gone.

use phdfs_common::{
    ids::DatasetId,
    path::{InnerPath, Label},
    stored::SchemaEdit,
    wire::{Refusal, change::Outcome},
};

use super::{
    Result, datasets,
    edit::{Edit, IMPLIED},
    ensure, keys, operations,
    rows::{Body, Draft, Merge, ROOT_DIR, Row, Task},
    storage,
    sweep::BATCH_ROWS,
    txn::Txn,
};

pub fn start(
    txn: &mut Txn,
    name: &Label,
    removals: u32,
    schema: Option<&SchemaEdit>,
) -> Result<Outcome> {
    let dataset = datasets::named(txn.view(), name)?;
    let current = dataset.record.current.clone();
    let (row, stage) = operations::own_stage(txn, current.dataset)?;
    let mut edited = current.schema.clone();
    schema.inspect(|schema| schema.apply(&mut edited));
    datasets::check_fields(&edited.fields)?;
    for number in 0..removals {
        let key = keys::key(keys::STAGED_REMOVALS, &[current.dataset.0, stage, number.into()]);
        ensure(txn.view().contains(&key)?, "a list of removals has not been staged")?;
    }
    if operations::may_displace(txn) {
        operations::supersede_uploads(txn, current.dataset, &row.operation.target)?;
    }
    let edit = Edit::new(txn, dataset)?;
    edit.check_no_draft()?;
    if removals == 0 && edited == current.schema && edit.tree().is_empty(stage)? {
        return operations::close(txn, current.dataset, &row).map(|()| Outcome::Done);
    }
    let top =
        Merge { staged: stage, live: ROOT_DIR, path: InnerPath::default(), resume_at: Vec::new() };
    let (author, schema) = (row.author, schema.cloned());
    let draft = Draft { author, stage, removals: 0..removals, schema, merges: vec![top] };
    txn.delete(keys::operation(current.dataset, row.operation.id));
    txn.put(keys::draft(current.dataset), &draft);
    let outcome = proceed_to(txn, current.dataset, current.number + 1)?;
    if outcome != Outcome::Done {
        txn.add_chore(Task::Publish { dataset: current.dataset }, Vec::new());
    }
    Ok(outcome)
}

pub fn proceed_to(txn: &mut Txn, dataset: DatasetId, version: u64) -> Result<Outcome> {
    let is_due = datasets::by_id(txn.view(), dataset)?.record.current.number < version;
    match !is_due || proceed(txn, dataset, &mut { BATCH_ROWS })? {
        true => Ok(Outcome::Done),
        false => Ok(Outcome::Publishing { dataset, version }),
    }
}

/// Works on the dataset's draft for about `rows_left` rows, and says whether it has none left.
pub fn proceed(txn: &mut Txn, id: DatasetId, rows_left: &mut usize) -> Result<bool> {
    let Some(mut draft) = txn.view().get::<Draft>(&keys::draft(id))? else { return Ok(true) };
    let mut edit = Edit::by_id(txn, id)?;
    (edit.makes_draft, edit.journal.author) = (true, Some(draft.author.clone()));
    while *rows_left > 0
        && let Some(number) = draft.removals.next()
    {
        let key = keys::key(keys::STAGED_REMOVALS, &[id.0, draft.stage, number.into()]);
        let paths: Vec<InnerPath> = edit.txn.view().require(&key)?;
        *rows_left = rows_left.saturating_sub(paths.len());
        edit.remove_all(&paths)?;
        edit.txn.delete(key);
    }
    while *rows_left > 0
        && let Some(next) = draft.merges.pop()
    {
        merge_some(&mut edit, next, &mut draft.merges, rows_left)?;
    }
    let is_done = draft.merges.is_empty();
    if is_done {
        operations::drop_removals(edit.txn, id, draft.stage)?;
        edit.end_draft();
        draft.schema.inspect(|schema| schema.apply(&mut edit.dataset.record.current.schema));
    } else {
        // So that the history's row has the setting when a chore ends the draft.
        edit.txn.put(keys::history_of(id), &edit.journal.history);
        edit.txn.put(keys::draft(id), &draft);
    }
    edit.finish().map(|()| is_done)
}

/// Moves rows out of a staged directory, up to the first directory that has to be merged itself.
fn merge_some(
    edit: &mut Edit,
    mut merge: Merge,
    later: &mut Vec<Merge>,
    rows_left: &mut usize,
) -> Result<()> {
    let (mut rows, mut is_cut) = (Vec::new(), false);
    edit.txn.view().scan(
        &keys::dir(edit.id(), merge.staged),
        &merge.resume_at,
        &mut |key, value| {
            let row: Row = super::decode(value)?;
            is_cut = matches!(row.body, Body::Dir(..)) || rows.len() + 1 >= *rows_left;
            rows.push((key.to_vec(), row));
            Ok(!is_cut)
        },
    )?;
    *rows_left = rows_left.saturating_sub(rows.len().max(1));
    let mut inner = None;
    for (key, row) in rows {
        merge.resume_at = [&key[..], &[0]].concat();
        inner = move_row(edit, &merge, key, row)?;
    }
    match is_cut {
        true => later.push(merge),
        false => edit.txn.delete(keys::parent(edit.id(), merge.staged)),
    }
    later.extend(inner);
    Ok(())
}

/// Moves one staged row into the tree. A directory whose name is free moves with all that is in it.
fn move_row(edit: &mut Edit, merge: &Merge, key: Vec<u8>, row: Row) -> Result<Option<Merge>> {
    let name =
        str::from_utf8(keys::row_name(&key)).map_err(storage)?.trim_end_matches('/').to_owned();
    let path = merge.path.join(&name).map_err(Refusal::BadPath)?;
    let old = edit.tree().child(merge.live, &name)?;
    edit.retire(key, row.clone(), 0)?;
    match (row.body, old) {
        (Body::Dir(staged, attributes), Some(old @ Row { body: Body::Dir(live, had), .. })) => {
            if row.since != IMPLIED && attributes.over(had) != had {
                edit.unlink(merge.live, &name, old)?;
                edit.link_dir(merge.live, &name, live, attributes.over(had));
            }
            return Ok(Some(Merge { staged, live, path, resume_at: Vec::new() }));
        }
        (body, old) => {
            old.map(|old| edit.remove(merge.live, &name, old)).transpose()?;
            match body {
                Body::File(file) => edit.link_file(merge.live, &name, file)?,
                Body::Dir(dir, attributes) => edit.link_dir(merge.live, &name, dir, attributes),
            }
        }
    }
    edit.journal.note_change(&path);
    Ok(None)
}
