//! Writes that have not ended: uploads that readers must not take for complete, and stages.

use phdfs_common::{
    ids::DatasetId,
    limits::MAX_REQUEST_ITEMS,
    path::{InnerPath, Label, StorePath},
    stored::{Operation, OperationKind},
    wire::{Refusal, change::Outcome},
};

use super::{
    Result, View, datasets,
    edit::Edit,
    ensure, holds, keys, objects, recovery,
    rows::{Body, DatasetRow, DirId, History, OperationRow, ROOT_DIR},
    tree::TreeReader,
    txn::Txn,
    undo,
};

pub fn operation<'a>(txn: &Txn<'a>) -> Option<&'a Operation> {
    txn.command.logged()?.cause.operation.as_ref()
}

pub fn is_upload(txn: &Txn) -> bool {
    operation(txn).is_some_and(|operation| operation.kind == OperationKind::Upload)
}

/// The first `most` of a dataset's operations, but for those that this command has ended.
pub fn list(view: &dyn View, dataset: DatasetId, most: usize) -> Result<Vec<OperationRow>> {
    let rows = view.list::<OperationRow>(&keys::key(keys::OPERATIONS, &[dataset.0]), &[], most)?;
    rows.iter().filter_map(|(key, _)| view.get(key).transpose()).collect()
}

pub fn save(txn: &mut Txn, dataset: DatasetId, row: &OperationRow) {
    txn.put(keys::operation(dataset, row.operation.id), row);
}

/// The row of the command's operation, unless another run of the command has taken it over.
fn own(txn: &Txn, dataset: DatasetId) -> Result<Option<OperationRow>> {
    let Some(operation) = operation(txn) else { return Ok(None) };
    let row = txn.view().get::<OperationRow>(&keys::operation(dataset, operation.id))?;
    let command = txn.command.logged().map(|logged| logged.cause.command);
    Ok(row.filter(|row| Some(row.author.command) == command))
}

/// A row for the command's operation, if it has one, as if that began with the dataset.
fn new_row(txn: &Txn) -> Option<OperationRow> {
    Some(OperationRow {
        operation: operation(txn)?.clone(),
        author: txn.command.author()?,
        last_active: txn.command.now,
        base: 0,
        base_moves: 0,
        versions: 0,
        bytes: 0,
        replacements: 0,
        made_dataset: false,
        stage: None,
        upload: None,
    })
}

/// The command's operation, which has a stage, with that.
pub fn own_stage(txn: &Txn, dataset: DatasetId) -> Result<(OperationRow, DirId)> {
    let is_same_kind = |row: &OperationRow| row.upload.is_some() == objects::is_multipart(txn);
    let row = own(txn, dataset)?.filter(is_same_kind).ok_or(Refusal::OperationEnded)?;
    let stage = row.stage.ok_or(Refusal::OperationEnded)?;
    Ok((row, stage))
}

/// Begins the command's operation, if it has one, or takes over the one with the same id.
pub fn begin(txn: &mut Txn, name: &Label, is_new: bool) -> Result<()> {
    let Some(mut row) = new_row(txn) else { return Ok(()) };
    let mut dataset = datasets::named(txn.view(), name)?;
    let (id, current) = (dataset.record.current.dataset, dataset.record.current.number);
    let is_staged = row.operation.kind.has_stage();
    if let Some(earlier) = txn.view().get::<OperationRow>(&keys::operation(id, row.operation.id))? {
        ensure(earlier.stage.is_some() == is_staged, "the id is another kind of operation's")?;
        let OperationRow { operation, author, last_active, .. } = row;
        row = OperationRow { operation, author, last_active, ..earlier };
    } else {
        let is_unused = current == 0 && list(txn.view(), id, 1)?.iter().any(|row| row.made_dataset);
        (row.base, row.base_moves) = (current, History::of(txn.view(), &dataset)?.moves);
        dataset.last_dir += u64::from(is_staged);
        (row.stage, row.made_dataset) =
            (is_staged.then_some(dataset.last_dir), is_new || is_unused);
        txn.put(keys::dataset(id), &dataset);
    }
    save(txn, id, &row);
    Ok(())
}

/// Notes a commit of `bytes`, and has it go into the stage of its operation if that has one.
pub fn enter(edit: &mut Edit, bytes: u64) -> Result<()> {
    let (id, Some(new)) = (edit.id(), new_row(edit.txn)) else { return Ok(()) };
    let known = edit.txn.view().get::<OperationRow>(&keys::operation(id, new.operation.id))?;
    let kind = new.operation.kind;
    let mut row = match (kind, known) {
        _ if kind.has_stage() => own_stage(edit.txn, id)?.0,
        (_, Some(OperationRow { stage: Some(_), .. })) => return Ok(()),
        // The same upload may run on several machines at once, and the end of one is not that of all.
        (_, known) => OperationRow { author: new.author.clone(), ..known.unwrap_or(new) },
    };
    (row.last_active, row.bytes) = (edit.txn.command.now, row.bytes.saturating_add(bytes));
    edit.root = row.stage.filter(|_| kind.stages_files()).unwrap_or(ROOT_DIR);
    save(edit.txn, id, &row);
    Ok(())
}

/// How many of the files that the command's operation has staged will not add to the dataset's.
pub fn replacements(txn: &Txn, dataset: DatasetId) -> Result<u64> {
    Ok(own(txn, dataset)?.map_or(0, |row| row.replacements))
}

pub fn add_replacements(txn: &mut Txn, dataset: DatasetId, more: u64) -> Result<()> {
    if let Some(row) = own(txn, dataset)?.filter(|_| more > 0) {
        save(txn, dataset, &OperationRow { replacements: row.replacements + more, ..row });
    }
    Ok(())
}

/// Ends the uploads at or below `dir`, which is being made a whole copy of something.
pub fn supersede_uploads(txn: &mut Txn, dataset: DatasetId, dir: &InnerPath) -> Result<()> {
    let mut rows = list(txn.view(), dataset, usize::MAX)?;
    rows.retain(|row| row.stage.is_none() && row.operation.target.starts_with(dir));
    rows.iter().try_for_each(|row| discard(txn, dataset, row))
}

pub fn may_displace(txn: &Txn) -> bool {
    operation(txn).is_some_and(|own| own.kind == OperationKind::Staged { may_displace: true })
}

pub fn count_version(txn: &mut Txn, dataset: DatasetId) -> Result<()> {
    if let Some(row) = own(txn, dataset)? {
        save(txn, dataset, &OperationRow { versions: row.versions + 1, ..row });
    }
    Ok(())
}

pub fn unstage(txn: &mut Txn, name: &Label, paths: &[InnerPath]) -> Result<()> {
    let dataset = datasets::named(txn.view(), name)?;
    let (_, stage) = own_stage(txn, dataset.record.current.dataset)?;
    let mut edit = Edit::new(txn, dataset)?;
    edit.root = stage;
    edit.remove_all(paths)?;
    edit.finish()
}

pub fn stage_removals(txn: &mut Txn, name: &Label, number: u32, paths: &[InnerPath]) -> Result<()> {
    Refusal::check_range("the paths to remove", paths.len(), 0..=MAX_REQUEST_ITEMS)?;
    let id = datasets::named(txn.view(), name)?.record.current.dataset;
    let (_, stage) = own_stage(txn, id)?;
    txn.put(keys::key(keys::STAGED_REMOVALS, &[id.0, stage, number.into()]), &paths);
    Ok(())
}

pub fn drop_removals(txn: &mut Txn, dataset: DatasetId, stage: DirId) -> Result<()> {
    let mut found = Vec::new();
    txn.scan(&keys::key(keys::STAGED_REMOVALS, &[dataset.0, stage]), &[], &mut |key, _| {
        found.push(key.to_vec());
        Ok(true)
    })?;
    found.into_iter().for_each(|key| txn.delete(key));
    Ok(())
}

/// Forgets an operation, and leaves its stage to be swept.
pub fn discard(txn: &mut Txn, dataset: DatasetId, row: &OperationRow) -> Result<()> {
    txn.delete(keys::operation(dataset, row.operation.id));
    let Some(stage) = row.stage else { return Ok(()) };
    drop_removals(txn, dataset, stage)?;
    let mut edit = Edit::by_id(txn, dataset)?;
    edit.abandon(stage, 0);
    edit.finish()
}

/// Discards an operation, and the dataset too if that was made for it and has stayed empty.
pub fn close(txn: &mut Txn, id: DatasetId, row: &OperationRow) -> Result<()> {
    discard(txn, id, row)?;
    let dataset: DatasetRow = txn.view().require(&keys::dataset(id))?;
    // What is in a stage that was never published is only waiting to be swept.
    let is_empty = dataset.record.space.piles == 0 || dataset.record.current.number == 0;
    let is_own = row.made_dataset && row.versions == dataset.record.current.number;
    let is_unused = is_empty
        && is_own
        && !dataset.is_deleted
        && !datasets::has_snapshots(txn.view(), id)?
        && !txn.view().contains(&keys::draft(id))?
        && list(txn.view(), id, usize::MAX)?.is_empty();
    if is_unused { datasets::delete(txn, dataset, false) } else { Ok(()) }
}

pub fn end(txn: &mut Txn, name: &Label, is_to_resume: bool) -> Result<()> {
    let Some(dataset) = datasets::find(txn.view(), name)? else { return Ok(()) };
    let id = dataset.record.current.dataset;
    match own(txn, id)? {
        Some(row) if !(is_to_resume && row.bytes > 0) => close(txn, id, &row),
        _ => Ok(()),
    }
}

pub fn accept(txn: &mut Txn, name: &Label) -> Result<()> {
    let id = datasets::named(txn.view(), name)?.record.current.dataset;
    for row in list(txn.view(), id, usize::MAX)? {
        match row.stage {
            Some(_) => save(txn, id, &OperationRow { made_dataset: false, ..row }),
            None => discard(txn, id, &row)?,
        }
    }
    Ok(())
}

/// Drops the stages to which nothing has been committed for as long as a lease lasts.
pub fn drop_idle_stages(txn: &mut Txn, dataset: DatasetId) -> Result<()> {
    let (now, lease) = (txn.command.now, txn.command.policy.lease);
    let is_idle = |row: &&OperationRow| row.stage.is_some() && row.last_active.after(lease) <= now;
    let rows = list(txn.view(), dataset, usize::MAX)?;
    rows.iter().filter(is_idle).try_for_each(|row| discard(txn, dataset, row))
}

/// Discards the operations of all datasets that `is_over` picks.
fn close_all(txn: &mut Txn, is_over: impl Fn(&OperationRow) -> bool) -> Result<()> {
    for (key, row) in txn.view().list_all::<OperationRow>(&[keys::OPERATIONS])? {
        if is_over(&row) {
            close(txn, DatasetId(keys::number(&key, 0)), &row)?;
        }
    }
    Ok(())
}

/// An interrupted upload that has stored files stays so until someone deals with it.
pub fn expire(txn: &mut Txn) -> Result<()> {
    // A recovery may still find that an upload was completed after the backup.
    if recovery::lineage(txn.view())?.is_restored {
        return Ok(());
    }
    let (now, span) = (txn.command.now, txn.command.policy.pin_retention);
    let stays = |row: &OperationRow| row.operation.kind == OperationKind::Upload && row.bytes > 0;
    close_all(txn, |row| !stays(row) && row.last_active.after(span) <= now)
}

/// After a restore from a backup, the blocks of what was staged may be gone.
pub fn drop_all_stages(txn: &mut Txn) -> Result<()> {
    close_all(txn, |row| row.stage.is_some())
}

/// The operations because of which the current version has only a part of what is to be at `path`.
fn unfinished(
    view: &dyn View,
    dataset: &DatasetRow,
    path: &InnerPath,
) -> Result<Vec<OperationRow>> {
    let current = &dataset.record.current;
    let mut rows = list(view, current.dataset, usize::MAX)?;
    rows.retain(
        |OperationRow {
             operation: Operation { target, kind, .. }, versions, made_dataset, ..
         }| {
            let overlaps = target.starts_with(path) || path.starts_with(target);
            (*made_dataset && current.number == 0)
                || (*kind == OperationKind::Upload && *versions > 0 && overlaps)
        },
    );
    Ok(rows)
}

fn incomplete(name: &Label, path: &InnerPath, row: &OperationRow) -> Refusal {
    let path = StorePath { tree: name.clone().into(), inner: path.clone() }.to_string();
    let (user, summary) = (row.author.user.clone(), row.author.summary.clone());
    Refusal::Incomplete { path, dataset: name.to_string(), user, summary }
}

pub fn check_complete(view: &dyn View, dataset: &DatasetRow) -> Result<()> {
    let top = InnerPath::default();
    let rows = unfinished(view, dataset, &top)?;
    rows.first().map_or(Ok(()), |row| Err(incomplete(&dataset.record.name, &top, row)))
}

/// Whether the version before an upload can stand for the dataset: it is kept, has something at
/// `path`, and lacks no one else's changes.
fn is_base_fit(
    view: &dyn View,
    dataset: &DatasetRow,
    row: &OperationRow,
    path: &InnerPath,
) -> Result<bool> {
    let current = &dataset.record.current;
    let is_kept = view.contains(&keys::hold(current.dataset, row.base))?
        || undo::kept_version(view, dataset, row.base)?.is_some();
    let moves = History::of(view, dataset)?.moves.saturating_sub(row.base_moves);
    if !is_kept || row.base + row.versions + moves != current.number {
        return Ok(false);
    }
    let tree = TreeReader { view, dataset: current.dataset, version: row.base, root: ROOT_DIR };
    Ok(match tree.dir(path.as_str())? {
        Some(dir) => !tree.is_empty(dir)?,
        None => {
            matches!(tree.find(path.as_str())?, Some((_, row)) if matches!(row.body, Body::File(_)))
        }
    })
}

pub fn open(
    txn: &mut Txn,
    StorePath { tree, inner }: &StorePath,
    resumable: bool,
) -> Result<Outcome> {
    let dataset = datasets::named(txn.view(), &tree.dataset)?;
    let rows = unfinished(txn.view(), &dataset, inner)?;
    let Some(row) = rows.first().filter(|_| tree.snapshot.is_none()) else {
        return holds::pin(txn, tree, None, resumable);
    };
    if !is_base_fit(txn.view(), &dataset, row, inner)? {
        return Err(incomplete(&tree.dataset, inner, row));
    }
    let mut outcome = holds::pin(txn, tree, Some(row.base), resumable)?;
    if let Outcome::Version { caveat, .. } = &mut outcome {
        *caveat = Some(format!("{:?} has not finished", row.author.summary));
    }
    Ok(outcome)
}
