//! Accelerators and slots: who may cache how much, and where. What is cached is not recorded.

use std::collections::HashSet;

use phdfs_common::{
    checksum::crc32c,
    codec,
    ids::{DatasetId, NodeId, PileId},
    limits::MAX_PATH_BYTES,
    path::Label,
    stored::{AcceleratorRecord, NewDataset, NewSlot, SlotChange, SlotRecord},
    wire::{
        Refusal,
        namenode::Page,
        slots::{Amount, Duty, PileLoad, SlotOf, SlotPiles, SlotStatus, SourceDuty},
    },
};

use super::{
    Result, View, datasets, ensure, keys,
    rows::{DatasetRow, PileRow, SourceRow},
    txn::Txn,
};

/// Of each. Workers and `list` are told of all of them in one message.
const MAX_ACCELERATORS_OR_SLOTS: usize = 1024;
const MAX_ACCELERATOR_NODES: usize = 1024;
const PILES_PER_PAGE: usize = 16_384;

pub fn accelerators(view: &dyn View) -> Result<Vec<AcceleratorRecord>> {
    view.values(&[keys::ACCELERATORS])
}

fn accelerator(view: &dyn View, name: &Label) -> Result<AcceleratorRecord> {
    let found = view.get(&keys::accelerator(name))?;
    found.ok_or_else(|| Refusal::NotFound(format!("the accelerator {name}")))
}

fn node_ids(accelerator: &AcceleratorRecord) -> Vec<NodeId> {
    accelerator.nodes.iter().map(|(node, _)| *node).collect()
}

fn slots(view: &dyn View) -> Result<Vec<(DatasetId, SlotRecord)>> {
    let rows = view.list_all(&[keys::SLOTS])?.into_iter();
    Ok(rows.map(|(key, slot)| (DatasetId(keys::number(&key, 0)), slot)).collect())
}

fn slots_on(view: &dyn View, accelerator: &Label) -> Result<Vec<(DatasetId, SlotRecord)>> {
    Ok(slots(view)?.into_iter().filter(|(_, slot)| slot.accelerator == *accelerator).collect())
}

fn slot(view: &dyn View, name: &Label) -> Result<(DatasetId, SlotRecord)> {
    let found = slots(view)?.into_iter().find(|(_, slot)| slot.name == *name);
    found.ok_or_else(|| Refusal::NotFound(format!("the slot {name}")))
}

fn allotted_bytes(view: &dyn View, accelerator: &Label) -> Result<u64> {
    Ok(slots_on(view, accelerator)?.iter().map(|(_, slot)| slot.capacity_bytes).sum())
}

fn check_capacity(bytes: u64) -> Result<()> {
    Refusal::check_range("a capacity in bytes", bytes as usize, 1..=1 << 60)
}

/// Changes what a dataset knows of its source, if it has one.
fn edit_source(txn: &mut Txn, id: DatasetId, edit: impl FnOnce(&mut SourceRow)) -> Result<()> {
    let mut dataset = datasets::by_id(txn.view(), id)?;
    if let Some(source) = &mut dataset.source {
        edit(source);
        txn.put(keys::dataset(id), &dataset);
    }
    Ok(())
}

pub fn apply(txn: &mut Txn, change: &SlotChange) -> Result<()> {
    match change {
        SlotChange::CreateAccelerator(record) => {
            let others = accelerators(txn.view())?;
            if others.iter().any(|other| other.name == record.name) {
                return Err(Refusal::Exists(format!("the accelerator {}", record.name)));
            }
            let count = others.len() + 1;
            Refusal::check_range("the accelerators", count, 0..=MAX_ACCELERATORS_OR_SLOTS)?;
            save_accelerator(txn, record)?;
        }
        SlotChange::ResizeAccelerator { name, capacity_bytes, nodes } => {
            let mut record = accelerator(txn.view(), name)?;
            record.capacity_bytes = capacity_bytes.unwrap_or(record.capacity_bytes);
            record.nodes = nodes.clone().unwrap_or(record.nodes);
            save_accelerator(txn, &record)?;
        }
        SlotChange::DeleteAccelerator(name) => {
            accelerator(txn.view(), name)?;
            if let Some((_, slot)) = slots_on(txn.view(), name)?.pop() {
                let (accelerator, slot) = (name.to_string(), slot.name.to_string());
                return Err(Refusal::HasSlots { accelerator, slot });
            }
            txn.delete(keys::accelerator(name));
        }
        SlotChange::CreateSlot(new) => create_slot(txn, new)?,
        SlotChange::Reload(name) | SlotChange::Stop(name) => {
            let (dataset, record) = slot(txn.view(), name)?;
            let is_stopped = matches!(change, SlotChange::Stop(_));
            txn.put(keys::slot(dataset), &SlotRecord { is_stopped, ..record });
            edit_source(txn, dataset, |source| source.listings_asked += u64::from(!is_stopped))?;
        }
        SlotChange::DeleteSlot(name) => txn.delete(keys::slot(slot(txn.view(), name)?.0)),
    }
    Ok(())
}

fn save_accelerator(txn: &mut Txn, record: &AcceleratorRecord) -> Result<()> {
    check_capacity(record.capacity_bytes)?;
    let nodes = node_ids(record);
    Refusal::check_range("an accelerator's datanodes", nodes.len(), 1..=MAX_ACCELERATOR_NODES)?;
    ensure(nodes.iter().collect::<HashSet<_>>().len() == nodes.len(), "a datanode is named twice")?;
    check_room(record, allotted_bytes(txn.view(), &record.name)?)?;
    txn.put(keys::accelerator(&record.name), record);
    for (dataset, _) in slots_on(txn.view(), &record.name)? {
        edit_source(txn, dataset, |source| source.workers.clone_from(&nodes))?;
    }
    Ok(())
}

fn check_room(accelerator: &AcceleratorRecord, slot_bytes: u64) -> Result<()> {
    let AcceleratorRecord { name, capacity_bytes, .. } = accelerator;
    (slot_bytes <= *capacity_bytes).then_some(()).ok_or_else(|| Refusal::Overbooked {
        accelerator: name.to_string(),
        capacity_bytes: *capacity_bytes,
        slot_bytes,
    })
}

fn create_slot(txn: &mut Txn, new: &NewSlot) -> Result<()> {
    let others = slots(txn.view())?;
    let dataset = match &new.creates {
        Some(dataset) => create_dataset(txn, &new.dataset, dataset)?,
        None => datasets::named(txn.view(), &new.dataset)?.record.current.dataset,
    };
    for (other_dataset, other) in &others {
        if *other_dataset == dataset {
            return Err(Refusal::Exists(format!("a slot of /{}, {},", new.dataset, other.name)));
        } else if other.name == new.name {
            return Err(Refusal::Exists(format!("the slot {}", new.name)));
        }
    }
    Refusal::check_range("the slots", others.len() + 1, 0..=MAX_ACCELERATORS_OR_SLOTS)?;
    let mount_bytes = new.mount.as_ref().map_or(0, String::len);
    Refusal::check_range("the bytes of a mount target", mount_bytes, 0..=MAX_PATH_BYTES)?;

    let accelerator = accelerator(txn.view(), &new.accelerator)?;
    let allotted = allotted_bytes(txn.view(), &accelerator.name)?;
    let left = accelerator.capacity_bytes.saturating_sub(allotted);
    if left == 0 {
        return Err(Refusal::AllAllotted(accelerator.name.to_string()));
    }
    let capacity_bytes = new.capacity_bytes.unwrap_or(left);
    check_capacity(capacity_bytes)?;
    check_room(&accelerator, allotted + capacity_bytes)?;
    edit_source(txn, dataset, |source| source.workers = node_ids(&accelerator))?;
    let (name, accelerator, mount) = (new.name.clone(), accelerator.name, new.mount.clone());
    let record = SlotRecord { name, accelerator, capacity_bytes, mount, is_stopped: false };
    txn.put(keys::slot(dataset), &record);
    Ok(())
}

fn create_dataset(txn: &mut Txn, name: &Label, new: &NewDataset) -> Result<DatasetId> {
    if datasets::find(txn.view(), name)?.is_some() {
        return Err(Refusal::Exists(format!("/{name}")));
    }
    datasets::check_fields(&new.schema.fields)?;
    let url_bytes = new.source.as_ref().map_or(0, String::len);
    Refusal::check_range("the bytes of a source's URL", url_bytes, 0..=MAX_PATH_BYTES)?;
    let mut dataset = datasets::create(txn, name, new.replication)?;
    dataset.record.current.schema = new.schema.clone();
    dataset.source =
        new.source.clone().map(|url| SourceRow { url, listings_asked: 1, ..SourceRow::default() });
    let id = dataset.record.current.dataset;
    txn.put(keys::dataset(id), &dataset);
    Ok(id)
}

/// Every slot, as far as the replicated state knows of it.
pub fn statuses(view: &dyn View) -> Result<Vec<SlotStatus>> {
    let status = |(dataset, record): (DatasetId, SlotRecord)| {
        let DatasetRow { record: own, source, .. } = datasets::by_id(view, dataset)?;
        let nodes = node_ids(&accelerator(view, &record.accelerator)?);
        let listings = source.as_ref().map(|source| (source.listings_asked, source.listings_done));
        let inputs = (own.current.stamp, own.space, &record, &nodes, listings);
        let duty = Duty {
            dataset,
            dataset_name: own.name,
            stamp: crc32c(&codec::encode(&inputs)),
            capacity_bytes: record.capacity_bytes,
            nodes,
            source: source.as_ref().map(|source| SourceDuty {
                url: source.url.clone(),
                schema: own.current.schema,
                due: Some(source.listings_asked).filter(|&asked| asked > source.listings_done),
                is_lister: false,
            }),
        };
        let left_out = source.map(|source| source.left_out).unwrap_or_default();
        Ok(SlotStatus { record, duty, left_out, reports: Vec::new() })
    };
    slots(view)?.into_iter().map(status).collect()
}

pub fn piles(view: &dyn View, SlotPiles { dataset, after }: SlotPiles) -> Result<Page<PileLoad>> {
    let from = after.map_or(Vec::new(), |pile| [keys::pile_of(dataset, pile), vec![0]].concat());
    let listed =
        view.list::<()>(&keys::key(keys::PILES_OF, &[dataset.0]), &from, PILES_PER_PAGE)?;
    let load = |(key, ()): &(Vec<u8>, ())| {
        let id = PileId(keys::number(key, 1));
        let pile: PileRow = view.require(&keys::pile(id))?;
        let live = Amount { files: pile.live_files.into(), bytes: pile.live_bytes.into() };
        Ok(PileLoad { id, entries: pile.entries, data_bytes: pile.data_len, live })
    };
    let rows = listed.iter().map(load).collect::<Result<_>>()?;
    Ok(Page { rows, is_last: listed.len() < PILES_PER_PAGE })
}

/// The datanodes that a dataset's readers ask first, or with an outside source, alone.
pub fn route(view: &dyn View, dataset: DatasetId) -> Result<Option<(SlotOf, Vec<NodeId>)>> {
    if let Some(source) = view.require::<DatasetRow>(&keys::dataset(dataset))?.source {
        return Ok(Some((SlotOf { dataset, is_outside: true }, source.workers)));
    }
    let slot = view.get::<SlotRecord>(&keys::slot(dataset))?.filter(|slot| !slot.is_stopped);
    let accelerator = slot.map(|slot| accelerator(view, &slot.accelerator)).transpose()?;
    Ok(accelerator.map(|found| (SlotOf { dataset, is_outside: false }, node_ids(&found))))
}
