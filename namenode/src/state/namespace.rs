//! Making, moving and removing single paths. Each writes a few rows, whatever lies below the path.

use phdfs_common::{
    path::{InnerPath, StorePath},
    stored::FieldRecord,
    wire::Refusal,
};

use super::{
    Result, datasets,
    edit::{Edit, new_dir_attributes},
    keys, operations,
    rows::{Body, DirId, Row, VersionKind},
    txn::Txn,
};

/// The directory that `path` is to be made in. It must exist, and `path` must not.
fn free_name<'p>(edit: &Edit, path: &'p StorePath) -> Result<(DirId, &'p str)> {
    let exists = || Refusal::Exists(path.to_string());
    let (parent_path, name) = path.inner.split().ok_or_else(exists)?;
    let Some(parent) = edit.tree().dir(parent_path)? else {
        let is_file = edit.tree().find(parent_path)?.is_some();
        let refusal = if is_file { Refusal::NotDirectory } else { Refusal::NotFound };
        return Err(refusal(edit.show(parent_path)));
    };
    edit.tree().child(parent, name)?.map_or(Ok((parent, name)), |_| Err(exists()))
}

fn existing(edit: &Edit, path: &StorePath) -> Result<(DirId, Row)> {
    edit.tree().find(path.inner.as_str())?.ok_or_else(|| Refusal::NotFound(path.to_string()))
}

pub fn mkdir(txn: &mut Txn, path: &StorePath, parents: bool) -> Result<()> {
    let name = datasets::writable(&path.tree)?;
    let dataset = match datasets::find(txn.view(), name)? {
        Some(dataset) => dataset,
        None if path.inner.is_root() => return datasets::create(txn, name, None).map(drop),
        None if parents => datasets::create(txn, name, None)?,
        None => return Err(Refusal::NotFound(path.tree.to_string())),
    };
    let mut edit = Edit::new(txn, dataset)?;
    if parents {
        edit.make_dirs(path.inner.as_str())?;
    } else {
        let (parent, _) = free_name(&edit, path)?;
        edit.make_dir(parent, path.inner.as_str(), new_dir_attributes(edit.txn))?;
    }
    edit.finish()
}

pub fn rename(txn: &mut Txn, from: &StorePath, to: &StorePath) -> Result<()> {
    let (source, target) = (datasets::writable(&from.tree)?, datasets::writable(&to.tree)?);
    let dataset = datasets::named(txn.view(), source)?;
    if from.inner.is_root() && to.inner.is_root() {
        return datasets::rename(txn, dataset, target);
    }
    if source != target {
        return Err(Refusal::AcrossDatasets { from: from.to_string(), to: to.to_string() });
    }
    let into_itself = || Refusal::IntoItself { from: from.to_string(), to: to.to_string() };
    let (_, old_name) = from.inner.split().ok_or_else(into_itself)?;
    let mut edit = Edit::new(txn, dataset)?;
    let (old_parent, row) = existing(&edit, from)?;
    let (parent, name) = free_name(&edit, to)?;
    if to.inner.starts_with(&from.inner) {
        return Err(into_itself());
    }
    edit.unlink(old_parent, old_name, row.clone())?;
    edit.journal.note_change(&from.inner);
    edit.journal.note_change(&to.inner);
    match row.body {
        Body::File(file) => edit.link_file(parent, name, file)?,
        Body::Dir(dir, attributes) => {
            edit.link_dir(parent, name, dir, attributes);
            let fields = &mut edit.dataset.record.current.schema.fields;
            move_fields(fields, &from.inner, &to.inner);
            datasets::check_fields(fields)?;
        }
    }
    edit.finish()
}

/// Fields go with the directory that declared them, in place of any that a deleted one left there.
fn move_fields(fields: &mut Vec<FieldRecord>, from: &InnerPath, to: &InnerPath) {
    let moved = |field: &FieldRecord| {
        let rest = field.root.strip_prefix(from.as_str())?;
        (rest.is_empty() || rest.starts_with('/')).then(|| format!("{}{rest}", to.as_str()))
    };
    let roots: Vec<_> = fields.iter().filter_map(moved).collect();
    fields.retain(|field| !roots.contains(&field.root));
    for field in fields {
        if let Some(root) = moved(field) {
            field.root = root;
        }
    }
}

pub fn remove_dir(txn: &mut Txn, path: &StorePath) -> Result<()> {
    let dataset = datasets::named(txn.view(), datasets::writable(&path.tree)?)?;
    let edit = Edit::new(txn, dataset)?;
    let Some(dir) = edit.tree().dir(path.inner.as_str())? else {
        return existing(&edit, path).and(Err(Refusal::NotDirectory(path.to_string())));
    };
    match edit.tree().is_empty(dir)? {
        true => delete(txn, path, true, true),
        false => Err(Refusal::NotEmpty(path.to_string())),
    }
}

pub fn delete(txn: &mut Txn, path: &StorePath, recursive: bool, is_undoable: bool) -> Result<()> {
    let dataset = datasets::named(txn.view(), datasets::writable(&path.tree)?)?;
    let allow_dir =
        || recursive.then_some(()).ok_or_else(|| Refusal::IsDirectory(path.to_string()));
    let Some((_, name)) = path.inner.split() else {
        return allow_dir().and_then(|()| datasets::delete(txn, dataset, is_undoable));
    };
    let mut edit = Edit::new(txn, dataset)?;
    let (parent, row) = existing(&edit, path)?;
    if let Body::Dir(..) = row.body {
        allow_dir()?;
    }
    // An upload deletes only what it has stored from an archive that proved to be damaged.
    if is_undoable && !operations::is_upload(edit.txn) {
        edit.journal.note_deletion(&path.inner);
    } else {
        let version = edit.new_version();
        edit.journal.set_kind(edit.txn, version, VersionKind::Purge);
        edit.journal.note_change(&path.inner);
    }
    if !is_undoable {
        edit.journal.history.last_purge = edit.new_version();
        let earlier = edit.txn.view().list_all(&keys::row(edit.id(), parent, name, false))?;
        earlier.into_iter().try_for_each(|(key, row)| edit.purge_history(key, &row))?;
    }
    edit.remove(parent, name, row)?;
    edit.finish()
}
