//! The changes that only S3 makes: multipart uploads, and deletes that leave no empty directory.
//!
//! An upload is an operation whose stage holds its parts as files. Completing it commits one file
//! with the parts' pieces, and drops the stage. It expires as any other stage does.

use phdfs_common::{
    ids::DatasetId,
    limits::{MAX_REQUEST_ITEMS, MAX_UPLOADS},
    path::{InnerPath, Label, split_name},
    stored::{Attributes, Headers, MARKER_BIT, ObjectChange, ObjectKey, OperationKind},
    wire::{
        Refusal,
        history::{ListUploads, Upload, Uploads},
    },
};

use super::{
    Result, View, datasets, decode,
    edit::Edit,
    keys, operations,
    rows::{Body, DirId, OperationRow, Row},
    txn::Txn,
};

/// How many rows are looked at in one place, before a search for a live one tries another.
const GLANCE_ROWS: usize = 64;

pub fn apply(txn: &mut Txn, change: &ObjectChange) -> Result<()> {
    match change {
        ObjectChange::StartUpload { dataset, headers } => start_upload(txn, dataset, headers),
        ObjectChange::Delete { dataset, keys } => delete(txn, dataset, keys),
    }
}

/// Whether the command is part of a multipart upload.
pub fn is_multipart(txn: &Txn) -> bool {
    operations::operation(txn)
        .is_some_and(|own| matches!(own.kind, OperationKind::Multipart { .. }))
}

fn start_upload(txn: &mut Txn, name: &Label, headers: &Headers) -> Result<()> {
    let operation = operations::operation(txn).filter(|_| is_multipart(txn));
    let operation = operation.ok_or_else(|| Refusal::Malformed("no upload is named".into()))?;
    let dataset = datasets::named(txn.view(), name)?.record.current.dataset;
    let key = keys::operation(dataset, operation.id);
    if txn.view().contains(&key)? {
        return Err(Refusal::Exists(format!("the upload {:016x}", operation.id)));
    }
    let mut count = 1;
    txn.scan(&keys::key(keys::OPERATIONS, &[dataset.0]), &[], &mut |_, _| {
        count += 1;
        Ok(true)
    })?;
    Refusal::check_range("a dataset's unfinished uploads", count, 0..=MAX_UPLOADS)?;
    operations::begin(txn, name, false)?;
    let upload = Some((txn.command.now, headers.clone()));
    let row = OperationRow { upload, made_dataset: false, ..txn.view().require(&key)? };
    operations::save(txn, dataset, &row);
    Ok(())
}

/// Drops the parts of an upload whose whole file this command has linked.
pub fn end_if_completed(txn: &mut Txn, dataset: DatasetId) -> Result<()> {
    let completion = OperationKind::Multipart { is_completion: true };
    if operations::operation(txn).is_none_or(|own| own.kind != completion) {
        return Ok(());
    }
    let (row, _) = operations::own_stage(txn, dataset)?;
    operations::discard(txn, dataset, &row)
}

pub fn list_uploads(view: &dyn View, ListUploads { dataset, id }: ListUploads) -> Result<Uploads> {
    let dataset = datasets::named(view, &dataset)?.record;
    let numbers = Vec::from_iter([dataset.current.dataset.0].into_iter().chain(id));
    let mut uploads = Vec::new();
    view.scan(&keys::key(keys::OPERATIONS, &numbers), &[], &mut |_, value| {
        let OperationRow { operation, author, upload, .. } = decode(value)?;
        uploads.extend(upload.map(|(started, headers)| Upload {
            id: operation.id,
            path: operation.target,
            user: author.user,
            started,
            headers: if id.is_some() { headers } else { Vec::new() },
        }));
        Ok(true)
    })?;
    let compresses = datasets::compresses(view, dataset.current.dataset)?;
    Ok(Uploads { dataset, compresses, uploads })
}

fn delete(txn: &mut Txn, name: &Label, keys: &[ObjectKey]) -> Result<()> {
    Refusal::check_range("the keys to delete", keys.len(), 0..=MAX_REQUEST_ITEMS)?;
    let dataset = datasets::named(txn.view(), name)?;
    let mut edit = Edit::new(txn, dataset)?;
    // The deepest first, so that a marker is reached after what was in it.
    let mut keys = Vec::from_iter(keys);
    keys.sort_unstable_by(|a, b| b.path.cmp(&a.path));
    let mut emptied = Vec::new();
    for ObjectKey { path, is_marker } in keys.into_iter().filter(|key| !key.path.is_root()) {
        let Some((parent, row)) = edit.tree().find(path.as_str())? else { continue };
        let name = split_name(path.as_str()).1;
        match row.body {
            Body::File(_) if !is_marker => {}
            Body::Dir(dir, _) if *is_marker && is_empty(&edit, dir, "")? => {}
            Body::Dir(dir, old) if *is_marker && old.mode & MARKER_BIT != 0 => {
                edit.unlink(parent, name, row)?;
                edit.link_dir(
                    parent,
                    name,
                    dir,
                    Attributes { mode: old.mode & !MARKER_BIT, ..old },
                );
                emptied.push(format!("{}/", path.as_str()));
                continue;
            }
            _ => continue,
        }
        remove(&mut edit, parent, path, row)?;
        emptied.push(path.as_str().to_owned());
    }
    emptied.dedup_by(|a, b| split_name(a).0 == split_name(b).0);
    emptied.iter().try_for_each(|path| remove_empty_parents(&mut edit, path))?;
    edit.finish()
}

fn remove(edit: &mut Edit, parent: DirId, path: &InnerPath, row: Row) -> Result<()> {
    edit.journal.note_deletion(path);
    // A directory is empty by now, and a sweep would only meet the rows that undo keeps.
    if let Body::Dir(dir, _) = row.body {
        edit.txn.delete(keys::parent(edit.id(), dir));
    }
    edit.unlink(parent, split_name(path.as_str()).1, row)
}

fn remove_empty_parents(edit: &mut Edit, mut gone: &str) -> Result<()> {
    while let Some((path, name)) = gone.rsplit_once('/')
        && let Some((parent, row)) = edit.tree().find(path)?
        && let Body::Dir(dir, Attributes { mode, .. }) = row.body
        && mode & MARKER_BIT == 0
        && is_empty(edit, dir, name)?
    {
        remove(edit, parent, &path.to_owned().try_into().map_err(Refusal::BadPath)?, row)?;
        gone = path;
    }
    Ok(())
}

/// Whether `dir` is empty after what this command has done. The rows that undo keeps lie among the
/// live ones, so the search starts where a tool that deletes in order has left some: at `near`.
fn is_empty(edit: &Edit, dir: DirId, near: &str) -> Result<bool> {
    let (view, prefix) = (edit.txn.view(), keys::dir(edit.id(), dir));
    let near = [&prefix, near.as_bytes()].concat();
    let all = usize::MAX;
    for (from, mut rows_left) in
        [(&near, GLANCE_ROWS), (&prefix, GLANCE_ROWS), (&near, all), (&prefix, all)]
    {
        let mut has_live = false;
        view.scan(&prefix, from, &mut |key, _| {
            (has_live, rows_left) = (keys::is_live(key) && view.contains(key)?, rows_left - 1);
            Ok(!has_live && rows_left > 0)
        })?;
        if has_live {
            return Ok(false);
        }
    }
    Ok(true)
}
