//! Accelerators and slots: caching a dataset on chosen datanodes.
//!
//! An [`Accelerator`] is named cache capacity, and a [`Slot`] is one dataset's share of it. For a
//! stored dataset the slot holds extra copies. For one whose files lie in S3, HDFS or a shared
//! filesystem it holds them packed into piles. Readers need no change.
//!
//! ```no_run
//! use phdfs_client::acceleration::{DatasetOptions, SlotOptions};
//!
//! # async fn example(client: phdfs_client::Client) -> phdfs_client::Result<()> {
//! client.create_accelerator("nvme", 2 << 40, &["datanode-1", "datanode-2"]).await?;
//! let slot = SlotOptions::new("nvme").capacity_bytes(200 << 30);
//! let options = DatasetOptions::default().source("s3://corpus/imagenet").slot(slot);
//! client.create_dataset("/imagenet", options).await?;
//! client.wait_for_slot("imagenet", |slot| slot.is_listed).await?;
//! let dataset = client.open("/imagenet").await?;
//! # Ok(()) }
//! ```

mod keeper;
mod listing;
mod load;
mod outline;
mod plan;
mod supply;

use std::{path::PathBuf, time::Duration};

use bytesize::ByteSize;
pub(crate) use keeper::keep;
pub use phdfs_common::wire::slot_states::{Accelerator, Slot, SlotState};
use phdfs_common::{
    ids::NodeId,
    path::Label,
    wire::{
        Refusal, Schema,
        change::{Change, Outcome},
        namenode::{DatanodeStatus, Status},
        slot_states,
        slots::{AcceleratorRecord, ListSlots, NewDataset, NewSlot, SlotChange},
    },
};
pub(crate) use plan::distance;

use crate::{
    Client, Error, Fields, Layout, Result,
    namespace::{check_replication, dataset_name},
    outside::Address,
};

const POLL_EVERY: Duration = Duration::from_millis(100);

/// How to make a slot.
#[derive(Clone, Debug)]
pub struct SlotOptions {
    accelerator: String,
    name: Option<String>,
    capacity_bytes: Option<u64>,
    mount: Option<PathBuf>,
}

impl SlotOptions {
    /// A slot on `accelerator` that is named as its dataset is, and takes all the room left there.
    pub fn new(accelerator: impl Into<String>) -> Self {
        Self { accelerator: accelerator.into(), name: None, capacity_bytes: None, mount: None }
    }

    /// Sets its name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets the most file bytes that it holds.
    pub fn capacity_bytes(self, capacity_bytes: u64) -> Self {
        Self { capacity_bytes: Some(capacity_bytes), ..self }
    }

    /// Sets where `phdfs mount --slot` mounts it: an absolute path.
    pub fn mount(self, target: impl Into<PathBuf>) -> Self {
        Self { mount: Some(target.into()), ..self }
    }

    fn into_change(self, dataset: Label, creates: Option<NewDataset>) -> Result<SlotChange> {
        let mount = self.mount.map(|path| match path.to_str().filter(|_| path.is_absolute()) {
            Some(text) => Ok(text.to_owned()),
            None => Err(Error::invalid(format!("mount target {path:?}"), "it must be absolute")),
        });
        Ok(SlotChange::CreateSlot(NewSlot {
            name: self.name.map_or(Ok(dataset.clone()), |name| label(&name))?,
            accelerator: label(&self.accelerator)?,
            capacity_bytes: self.capacity_bytes,
            mount: mount.transpose()?,
            dataset,
            creates,
        }))
    }
}

/// How to make a dataset.
#[derive(Clone, Debug, Default)]
pub struct DatasetOptions {
    replication: Option<u8>,
    slot: Option<SlotOptions>,
    source: Option<String>,
    layout: Layout,
    fields: Option<Fields>,
}

impl DatasetOptions {
    /// Sets the replicas of each block of a stored dataset.
    pub fn replication(self, replication: u8) -> Self {
        Self { replication: Some(replication), ..self }
    }

    /// Gives it a slot from the start.
    pub fn slot(self, slot: SlotOptions) -> Self {
        Self { slot: Some(slot), ..self }
    }

    /// Makes it a read-only view of an `s3://`, `hdfs://` or `file://` URL, which the datanodes of
    /// its slot read with their own credentials.
    pub fn source(self, url: impl Into<String>) -> Self {
        Self { source: Some(url.into()), ..self }
    }

    /// Sets which of a source's files share a pile: [`Layout::Dir`], or [`Layout::Mixed`] with the
    /// seed 0.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Declares the samples of a source, by patterns that start from its top.
    pub fn fields(self, fields: Fields) -> Self {
        Self { fields: Some(fields), ..self }
    }
}

fn label(name: &str) -> Result<Label> {
    let why = "it must be 1 to 255 bytes, not `.` or `..`, with no `/` or `@`";
    name.to_owned().try_into().map_err(|_| Error::invalid(format!("name {name:?}"), why))
}

impl Client {
    async fn change_slots(&self, change: SlotChange) -> Result<()> {
        self.0.namenodes.submit(Change::Slots(change)).await.map(drop)
    }

    /// The datanodes with these names or addresses, or with none, all that are live. They must
    /// have disks of `capacity_bytes` between them.
    async fn choose_datanodes(
        &self,
        names: &[impl AsRef<str>],
        capacity_bytes: u64,
    ) -> Result<Vec<(NodeId, String)>> {
        let all = self.0.namenodes.call(Status).await?.datanodes;
        let is_called =
            |node: &DatanodeStatus, name: &str| node.name == name || node.peer.address == name;
        let names = names.iter().map(AsRef::as_ref);
        if let Some(name) = names.clone().find(|name| !all.iter().any(|node| is_called(node, name)))
        {
            let why = "`phdfs status` lists the names and addresses";
            return Err(Error::invalid(format!("datanode {name:?}"), why));
        }
        let is_chosen = |node: &&DatanodeStatus| match names.len() {
            0 => node.is_live,
            _ => names.clone().any(|name| is_called(node, name)),
        };
        let chosen: Vec<_> = all.iter().filter(is_chosen).collect();
        let disk_bytes: u64 = chosen.iter().map(|node| node.capacity_bytes).sum();
        if capacity_bytes > disk_bytes && !chosen.is_empty() {
            let why = format!("the datanodes' disks hold {} in all", ByteSize(disk_bytes));
            return Err(Error::invalid(format!("capacity {}", ByteSize(capacity_bytes)), why));
        }
        Ok(chosen.into_iter().map(|node| (node.peer.node, node.name.clone())).collect())
    }

    /// Sets aside `capacity_bytes` for slots, spread over the datanodes with these names or
    /// addresses. With none, it takes all that are live.
    pub async fn create_accelerator(
        &self,
        name: &str,
        capacity_bytes: u64,
        datanodes: &[&str],
    ) -> Result<()> {
        let (name, nodes) = (label(name)?, self.choose_datanodes(datanodes, capacity_bytes).await?);
        let record = AcceleratorRecord { name, capacity_bytes, nodes };
        self.change_slots(SlotChange::CreateAccelerator(record)).await
    }

    /// Changes an accelerator's capacity, its datanodes unless none is named, or both. Only the
    /// piles whose datanode changes are loaded again.
    pub async fn resize_accelerator(
        &self,
        name: &str,
        capacity_bytes: Option<u64>,
        datanodes: &[&str],
    ) -> Result<()> {
        let old = self.accelerator(name).await?;
        let capacity = capacity_bytes.unwrap_or(old.capacity_bytes);
        let mut nodes = None;
        if !datanodes.is_empty() {
            nodes = Some(self.choose_datanodes(datanodes, capacity).await?);
        } else if capacity > old.capacity_bytes && old.dead_datanodes.is_empty() {
            self.choose_datanodes(&old.datanodes, capacity).await?;
        }
        let name = label(name)?;
        self.change_slots(SlotChange::ResizeAccelerator { name, capacity_bytes, nodes }).await
    }

    /// Deletes an accelerator that has no slots.
    pub async fn delete_accelerator(&self, name: &str) -> Result<()> {
        self.change_slots(SlotChange::DeleteAccelerator(label(name)?)).await
    }

    /// Every accelerator with its slots, in order of name.
    pub async fn accelerators(&self) -> Result<Vec<Accelerator>> {
        Ok(slot_states::describe(&self.0.namenodes.call(ListSlots).await?))
    }

    /// Describes an accelerator.
    pub async fn accelerator(&self, name: &str) -> Result<Accelerator> {
        let found = self.accelerators().await?.into_iter().find(|one| one.name == name);
        Ok(found.ok_or_else(|| Refusal::NotFound(format!("the accelerator {name}")))?)
    }

    /// Creates an empty dataset, or a view of an outside source, which is listed in the background.
    pub async fn create_dataset(&self, dataset: &str, options: DatasetOptions) -> Result<()> {
        let DatasetOptions { replication, slot, source, layout, fields } = options;
        let name = dataset_name(dataset)?;
        let replication = replication.map(check_replication).transpose()?;
        let source = source.map(|url| url.parse::<Address>()).transpose()?;
        let refuse = |why| Err(Error::invalid(format!("dataset {dataset:?}"), why));
        let mut schema = Schema::default();
        match source {
            Some(_) if slot.is_none() => return refuse("a source needs an accelerator"),
            Some(_) if replication.is_some() => return refuse("a source has no replicas"),
            Some(_) if !matches!(layout, Layout::Dir | Layout::Mixed { seed: 0 }) => {
                return refuse("a source is laid out by directory, or mixed with the seed 0");
            }
            Some(_) => {
                let fields = fields.map(|own| own.declared_in("", Vec::new())).transpose()?;
                schema.fields = fields.map(|fields| fields.records()).unwrap_or_default();
                schema.layout = Some(layout.record());
            }
            None if fields.is_some() || !matches!(layout, Layout::Dir) => {
                return refuse("without a source, it gets its fields and layout from `put`");
            }
            None => {}
        }
        let Some(slot) = slot else {
            return match self
                .0
                .namenodes
                .submit(Change::EnsureDataset { name, replication })
                .await?
            {
                Outcome::Dataset { record, is_new: false } => {
                    Err(Refusal::Exists(format!("/{}", record.name)).into())
                }
                _ => Ok(()),
            };
        };
        let new = NewDataset { replication, source: source.map(|url| url.to_string()), schema };
        self.change_slots(slot.into_change(name, Some(new))?).await
    }

    /// Gives a dataset that exists a slot, which loads in the background.
    pub async fn create_slot(&self, dataset: &str, options: SlotOptions) -> Result<()> {
        self.change_slots(options.into_change(dataset_name(dataset)?, None)?).await
    }

    /// Every slot, in order of accelerator and name.
    pub async fn slots(&self) -> Result<Vec<Slot>> {
        Ok(self.accelerators().await?.into_iter().flat_map(|one| one.slots).collect())
    }

    /// Describes a slot.
    pub async fn slot(&self, name: &str) -> Result<Slot> {
        let found = self.slots().await?.into_iter().find(|slot| slot.name == name);
        Ok(found.ok_or_else(|| Refusal::NotFound(format!("the slot {name}")))?)
    }

    /// Watches a slot until `is_ready` says so or it has nothing left to do. A
    /// [`problem`](Slot::problem) ends the wait with an error, though the slot keeps trying.
    pub async fn wait_for_slot(
        &self,
        name: &str,
        mut is_ready: impl FnMut(&Slot) -> bool,
    ) -> Result<Slot> {
        loop {
            let slot = self.slot(name).await?;
            if is_ready(&slot) {
                return Ok(slot);
            }
            match (slot.state, &slot.problem) {
                (SlotState::Listing | SlotState::Loading, _) => {
                    tokio::time::sleep(POLL_EVERY).await
                }
                (_, None) => return Ok(slot),
                (state, Some(problem)) => {
                    let (slot, problem) = (name.to_owned(), problem.clone());
                    return Err(crate::error::Detail::Slot { slot, state, problem }.into());
                }
            }
        }
    }

    /// Starts a slot that is stopped, and has its source, if it has one, listed again. Readers
    /// that have the dataset open keep their version.
    pub async fn reload_slot(&self, name: &str) -> Result<()> {
        self.change_slots(SlotChange::Reload(label(name)?)).await
    }

    /// Drops a slot's copies and keeps its name and capacity. The dataset can still be read.
    pub async fn stop_slot(&self, name: &str) -> Result<()> {
        self.change_slots(SlotChange::Stop(label(name)?)).await
    }

    /// Drops a slot's copies and frees its capacity. The dataset can still be read.
    pub async fn delete_slot(&self, name: &str) -> Result<()> {
        self.change_slots(SlotChange::DeleteSlot(label(name)?)).await
    }
}
