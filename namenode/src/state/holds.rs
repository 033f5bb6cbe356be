//! Snapshots, pins and backups: the reasons to keep a version.

use phdfs_common::{
    ids::DatasetId,
    limits::MAX_SNAPSHOTS,
    path::{Label, Tree},
    stored::{SnapshotRecord, Version},
    wire::{Refusal, change::Outcome},
};

use super::{
    Command, Policy, Result, View, datasets, decode, execute, keys, listing, operations,
    rows::{DatasetRow, History, Hold, Pin, Task},
    txn::Txn,
    undo,
};

/// The hold on a version. The current version can be given one, and any other must have one.
fn hold_on(view: &dyn View, dataset: &DatasetRow, number: u64) -> Result<Hold> {
    let current = &dataset.record.current;
    let new = || Hold { version: current.clone(), snapshots: 0, pin: None, backup: None };
    let held = view.get(&keys::hold(current.dataset, number))?;
    held.or_else(|| (number == current.number).then(new)).ok_or(Refusal::VersionGone(number))
}

/// Stores a hold. One that has no reason left is deleted, and its history is queued for pruning.
fn save(txn: &mut Txn, hold: &Hold) {
    let (dataset, number) = (hold.version.dataset, hold.version.number);
    if hold.snapshots > 0 || hold.pin.is_some() || hold.backup.is_some() {
        return txn.put(keys::hold(dataset, number), hold);
    }
    txn.delete(keys::hold(dataset, number));
    txn.add_chore(Task::Prune { dataset }, keys::key(keys::HISTORY, &[dataset.0, number + 1]));
}

/// The snapshot that a tree names, if it names one.
pub fn snapshot_of(view: &dyn View, id: DatasetId, tree: &Tree) -> Result<Option<SnapshotRecord>> {
    let Some(name) = &tree.snapshot else { return Ok(None) };
    let snapshot = view.get(&keys::snapshot(id, name))?;
    snapshot.ok_or_else(|| Refusal::NotFound(tree.to_string())).map(Some)
}

pub fn snapshot(txn: &mut Txn, dataset: &Label, name: &Label) -> Result<Outcome> {
    let row = datasets::named(txn.view(), dataset)?;
    listing::check_listed(&row)?;
    operations::check_complete(txn.view(), &row)?;
    let (id, number) = (row.record.current.dataset, row.record.current.number);
    if txn.view().contains(&keys::snapshot(id, name))? {
        return Err(Refusal::Exists(format!("/{dataset}@{name}")));
    }
    let others = txn.view().values::<SnapshotRecord>(&keys::key(keys::SNAPSHOTS, &[id.0]))?;
    Refusal::check_range("a dataset's snapshots", others.len() + 1, 0..=MAX_SNAPSHOTS)?;
    let record = SnapshotRecord { name: name.clone(), version: number, created: txn.command.now };
    txn.put(keys::snapshot(id, name), &record);
    let mut hold = hold_on(txn.view(), &row, number)?;
    hold.snapshots += 1;
    save(txn, &hold);
    Ok(Outcome::Version { version: hold.version, renew_every_ms: 0, caveat: None })
}

pub fn delete_snapshot(txn: &mut Txn, dataset: &Label, name: &Label) -> Result<()> {
    let id = datasets::named(txn.view(), dataset)?.record.current.dataset;
    let snapshot: Option<SnapshotRecord> = txn.view().get(&keys::snapshot(id, name))?;
    let snapshot = snapshot.ok_or_else(|| Refusal::NotFound(format!("/{dataset}@{name}")))?;
    txn.delete(keys::snapshot(id, name));
    let mut hold: Hold = txn.view().require(&keys::hold(id, snapshot.version))?;
    hold.snapshots -= 1;
    save(txn, &hold);
    Ok(())
}

fn extend_pin(txn: &mut Txn, hold: &mut Hold, resumable: bool) {
    let (now, policy) = (txn.command.now, &txn.command.policy);
    let idle_at = now.after(policy.pin_idle_after);
    let ends_at = if resumable { now.after(policy.pin_retention).max(idle_at) } else { idle_at };
    let ends_at = hold.pin.map_or(ends_at, |earlier| earlier.ends_at.max(ends_at));
    hold.pin = Some(Pin { idle_at, ends_at });
    save(txn, hold);
}

pub fn pin(txn: &mut Txn, tree: &Tree, version: Option<u64>, resumable: bool) -> Result<Outcome> {
    let dataset = datasets::named(txn.view(), &tree.dataset)?;
    listing::check_listed(&dataset)?;
    let current = &dataset.record.current;
    let snapshot = snapshot_of(txn.view(), current.dataset, tree)?.map(|s| s.version);
    if let (Some(kept), Some(asked)) = (snapshot, version)
        && kept != asked
    {
        return Err(Refusal::NotFound(format!("version {asked} of {tree}")));
    }
    let number = version.or(snapshot).unwrap_or(current.number);
    let mut caveat = None;
    let mut hold = match hold_on(txn.view(), &dataset, number) {
        Err(gone @ Refusal::VersionGone(_)) => {
            let kept = undo::kept_version(txn.view(), &dataset, number)?.ok_or(gone)?;
            let is_changed = number < History::of(txn.view(), &dataset)?.last_purge;
            caveat = is_changed.then(|| "it lacks any files that have been purged since".into());
            let version = Version { stamp: txn.command.fresh, ..kept };
            Hold { version, snapshots: 0, pin: None, backup: None }
        }
        hold => hold?,
    };
    // A snapshot is itself the promise that its version can be opened again.
    extend_pin(txn, &mut hold, resumable && snapshot.is_none());
    let renew_every_ms = Policy::renew_every_ms(txn.command.policy.pin_idle_after);
    Ok(Outcome::Version { version: hold.version, renew_every_ms, caveat })
}

pub fn renew_pin(txn: &mut Txn, id: DatasetId, version: u64, resumable: bool) -> Result<()> {
    let dataset: DatasetRow = txn.view().get(&keys::dataset(id))?.ok_or(Refusal::DatasetGone)?;
    let mut hold = hold_on(txn.view(), &dataset, version)?;
    extend_pin(txn, &mut hold, resumable && !dataset.is_deleted);
    Ok(())
}

/// For a deleted dataset, also has the other pins end as soon as they are idle.
pub fn drop_idle_pins(txn: &mut Txn, dataset: &DatasetRow) -> Result<()> {
    let prefix = keys::key(keys::HOLDS, &[dataset.record.current.dataset.0]);
    for mut hold in txn.view().values::<Hold>(&prefix)? {
        match &mut hold.pin {
            Some(pin) if pin.idle_at <= txn.command.now => hold.pin = None,
            Some(pin) if dataset.is_deleted => pin.ends_at = pin.idle_at,
            _ => continue,
        }
        save(txn, &hold);
    }
    Ok(())
}

/// Keeps every version that there is for `span`, even if its dataset is deleted.
pub fn keep_for_backup(txn: &mut Txn, span: std::time::Duration) -> Result<()> {
    let mut holds = txn.view().values::<Hold>(&[keys::HOLDS])?;
    for dataset in txn.view().values::<DatasetRow>(&[keys::DATASETS])? {
        if !dataset.is_deleted {
            holds.push(hold_on(txn.view(), &dataset, dataset.record.current.number)?);
        }
    }
    // Skip old versions that only earlier backups keep, or they would be kept for ever.
    let current =
        |hold: &Hold| datasets::by_id(txn.view(), hold.version.dataset).map(|d| d.record.current);
    holds
        .retain(|h| h.snapshots > 0 || h.pin.is_some() || current(h).is_ok_and(|c| c == h.version));
    for mut hold in holds {
        hold.backup = hold.backup.max(Some(txn.command.now.after(span)));
        save(txn, &hold);
    }
    Ok(())
}

pub fn expire(txn: &mut Txn) -> Result<()> {
    let now = txn.command.now;
    for mut hold in txn.view().values::<Hold>(&[keys::HOLDS])? {
        let pin_ended = hold.pin.take_if(|pin| pin.ends_at <= now).is_some();
        if hold.backup.take_if(|until| *until <= now).is_some() || pin_ended {
            save(txn, &hold);
        }
    }
    Ok(())
}

/// The outcome of a command that pins a version, if that has just been pinned for long enough. The
/// thousands of processes of a job then need no entry in the log.
pub fn pinned_already(view: &dyn View, command: &Command) -> Result<Option<Outcome>> {
    let Ok((outcome, writes)) = execute(view, command) else { return Ok(None) };
    let slack = command.policy.pin_idle_after / 8;
    let Some((key, Some(new))) = writes.range(vec![keys::HOLDS]..vec![keys::HOLDS + 1]).next()
    else {
        return Ok(None);
    };
    let pins = view.get::<Hold>(key)?.and_then(|old| old.pin).zip(decode::<Hold>(new)?.pin);
    let is_enough = |(old, new): &(Pin, Pin)| {
        new.idle_at <= old.idle_at.after(slack) && new.ends_at <= old.ends_at.after(slack)
    };
    Ok(pins.filter(is_enough).map(|_| outcome))
}
