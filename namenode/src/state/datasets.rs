//! Datasets as wholes.

use phdfs_common::{
    codec,
    ids::DatasetId,
    limits::{MAX_REPLICATION, MAX_SCHEMA_BYTES},
    path::{Label, Tree},
    stored::{Access, DatasetRecord, FieldRecord, Schema, SnapshotRecord, Space, Version},
    wire::{Refusal, change::Outcome},
};

use super::{
    Result, View,
    edit::{Edit, new_dir_attributes},
    holds, keys, listing, operations, recovery,
    rows::{DatasetRow, Hold, ROOT_DIR},
    stripes, sweep,
    txn::Txn,
    undo,
};

pub fn find(view: &dyn View, name: &Label) -> Result<Option<DatasetRow>> {
    view.get(&keys::name(name))?.map(|id| view.require(&keys::dataset(id))).transpose()
}

pub fn named(view: &dyn View, name: &Label) -> Result<DatasetRow> {
    find(view, name)?.ok_or_else(|| Refusal::NotFound(format!("/{name}")))
}

/// A dataset that has not been deleted.
pub fn by_id(view: &dyn View, id: DatasetId) -> Result<DatasetRow> {
    let dataset = view.get::<DatasetRow>(&keys::dataset(id))?;
    dataset.filter(|dataset| !dataset.is_deleted).ok_or(Refusal::DatasetGone)
}

/// The name of a tree that can be changed.
pub fn writable(tree: &Tree) -> Result<&Label> {
    match tree.snapshot {
        Some(_) => Err(Refusal::ReadOnly(tree.to_string())),
        None => Ok(&tree.dataset),
    }
}

fn check_replication(replication: u8) -> Result<()> {
    Refusal::check_range("replication", replication.into(), 1..=MAX_REPLICATION.into())
}

pub fn create(txn: &mut Txn, name: &Label, replication: Option<u8>) -> Result<DatasetRow> {
    create_as(txn, DatasetId(txn.command.fresh), name, replication)
}

pub fn create_as(
    txn: &mut Txn,
    id: DatasetId,
    name: &Label,
    replication: Option<u8>,
) -> Result<DatasetRow> {
    let replication = replication.unwrap_or(txn.command.policy.default_replication);
    check_replication(replication)?;

    let record = DatasetRecord {
        name: name.clone(),
        current: Version { dataset: id, number: 0, stamp: 0, schema: Schema::default() },
        replication,
        attributes: new_dir_attributes(txn),
        space: Space::default(),
        access: Access { owner: txn.command.user().map(String::from), ..Access::default() },
    };
    let dataset = DatasetRow { record, last_dir: ROOT_DIR, is_deleted: false, source: None };
    txn.put(keys::name(name), &id);
    txn.put(keys::dataset(id), &dataset);
    Ok(dataset)
}

pub fn ensure(txn: &mut Txn, name: &Label, replication: Option<u8>) -> Result<Outcome> {
    let Some(DatasetRow { record, .. }) = find(txn.view(), name)? else {
        let record = create(txn, name, replication)?.record;
        return Ok(Outcome::Dataset { record, is_new: true, compresses: false });
    };
    match (record.replication, replication) {
        (has, Some(asked)) if has != asked => {
            Err(Refusal::OtherReplication { dataset: format!("/{name}"), has, asked })
        }
        _ => {
            let compresses = compresses(txn.view(), record.current.dataset)?;
            Ok(Outcome::Dataset { record, is_new: false, compresses })
        }
    }
}

pub fn set_replication(txn: &mut Txn, name: &Label, replication: u8) -> Result<()> {
    check_replication(replication)?;
    let mut dataset = named(txn.view(), name)?;
    dataset.record.replication = replication;
    stripes::drop_code(txn, dataset.record.current.dataset)?;
    Edit::new(txn, dataset)?.finish()
}

/// Whether the dataset's writers are to compress.
pub fn compresses(view: &dyn View, id: DatasetId) -> Result<bool> {
    view.contains(&keys::compressing(id))
}

pub fn set_compression(txn: &mut Txn, id: DatasetId, is_on: bool) -> Result<()> {
    by_id(txn.view(), id)?;
    match is_on {
        true => txn.put(keys::compressing(id), &()),
        false => txn.delete(keys::compressing(id)),
    }
    Ok(())
}

pub fn check_fields(fields: &[FieldRecord]) -> Result<()> {
    let bytes = codec::encode(&fields).len();
    Refusal::check_range("the bytes of all field patterns", bytes, 0..=MAX_SCHEMA_BYTES)
}

/// Fields are merged here, so that writers to different directories keep each other's.
pub fn set_schema(txn: &mut Txn, id: DatasetId, schema: &Schema) -> Result<()> {
    check_fields(&schema.fields)?;
    let dataset = by_id(txn.view(), id)?;
    let mut edit = Edit::new(txn, dataset)?;
    edit.new_version();
    let known = &mut edit.dataset.record.current.schema;
    known.update(schema);
    check_fields(&known.fields)?;
    edit.finish()
}

pub fn rename(txn: &mut Txn, mut dataset: DatasetRow, name: &Label) -> Result<()> {
    if find(txn.view(), name)?.is_some() {
        return Err(Refusal::Exists(format!("/{name}")));
    }
    txn.delete(keys::name(&std::mem::replace(&mut dataset.record.name, name.clone())));
    txn.put(keys::name(name), &dataset.record.current.dataset);
    let mut edit = Edit::new(txn, dataset)?;
    edit.journal.is_notable = true;
    edit.finish()
}

pub fn has_snapshots(view: &dyn View, id: DatasetId) -> Result<bool> {
    Ok(!view.list::<SnapshotRecord>(&keys::key(keys::SNAPSHOTS, &[id.0]), &[], 1)?.is_empty())
}

/// Frees the name at once, and the rest once that can no longer be undone.
pub fn delete(txn: &mut Txn, mut dataset: DatasetRow, is_undoable: bool) -> Result<()> {
    if has_snapshots(txn.view(), dataset.record.current.dataset)? {
        return Err(Refusal::HasSnapshots(format!("/{}", dataset.record.name)));
    }
    dataset.is_deleted = true;
    txn.delete(keys::name(&dataset.record.name));
    txn.delete(keys::slot(dataset.record.current.dataset));
    let mut edit = Edit::new(txn, dataset)?;
    edit.check_no_draft()?;
    let has_undo = edit.journal.author.is_some() && !edit.journal.history.undo.is_zero();
    if !(is_undoable && has_undo && edit.dataset.record.space.piles > 0) {
        let dataset = edit.dataset;
        return free(txn, dataset);
    }
    (edit.journal.history.deleted, edit.journal.is_notable) = (Some(edit.txn.command.now), true);
    edit.finish()
}

/// Frees a dataset that has lost its name, as `rm -r` of the root would. Versions that are being
/// read are kept until their readers are done.
pub fn free(txn: &mut Txn, mut dataset: DatasetRow) -> Result<()> {
    let id = dataset.record.current.dataset;
    for operation in operations::list(txn.view(), id, usize::MAX)? {
        operations::discard(txn, id, &operation)?;
    }
    undo::end_history(txn, id)?;
    txn.delete(keys::compressing(id));
    listing::end_draft(txn, &mut dataset);
    holds::drop_idle_pins(txn, &dataset)?;
    let mut edit = Edit::new(txn, dataset)?;
    edit.journal.author = None;
    let until = edit.new_version();
    edit.abandon(ROOT_DIR, until);
    edit.finish()
}

/// See [`Action::ForgetDeleted`](super::Action::ForgetDeleted).
pub fn forget_deleted(txn: &mut Txn) -> Result<()> {
    // A chore may be of such a dataset, and a recovery asks what became of one.
    if sweep::has_chores(txn.view())? || recovery::is_under_way(txn.view())? {
        return Ok(());
    }
    for (key, dataset) in txn.view().list_all::<DatasetRow>(&[keys::DATASETS])? {
        let (id, view) = (dataset.record.current.dataset, txn.view());
        if dataset.is_deleted
            && dataset.record.space.piles == 0
            && !view.contains(&keys::history_of(id))?
            && view.list::<Hold>(&keys::key(keys::HOLDS, &[id.0]), &[], 1)?.is_empty()
        {
            txn.delete(key);
            stripes::drop_code(txn, id)?;
        }
    }
    Ok(())
}
