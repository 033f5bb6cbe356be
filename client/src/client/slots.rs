//! Accelerators and their slots.

use std::time::Duration;

use bytesize::ByteSize;
use phdfs_common::{
    ids::NodeId,
    stored::{AcceleratorRecord, Change, SlotChange},
    wire::{
        Refusal,
        change::Outcome,
        namenode::{DatanodeStatus, Status},
        slot_states,
        slots::ListSlots,
    },
};

use crate::{
    Client, Error, Result,
    acceleration::{Accelerator, DatasetOptions, Slot, SlotOptions, SlotState, label},
    error::Detail,
    paths::dataset_name,
};

const POLL_EVERY: Duration = Duration::from_millis(100);

impl Client {
    /// The datanodes with these names or addresses, or with none, all that are live. They must
    /// have disks of `capacity_bytes` between them.
    async fn choose_datanodes(
        &self,
        names: &[impl AsRef<str>],
        capacity_bytes: u64,
    ) -> Result<Vec<(NodeId, String)>> {
        let all = self.connection.namenodes.call(Status).await?.datanodes;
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
        self.submit(Change::Slots(SlotChange::CreateAccelerator(record))).await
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
        self.submit(Change::Slots(SlotChange::ResizeAccelerator { name, capacity_bytes, nodes }))
            .await
    }

    /// Deletes an accelerator that has no slots.
    pub async fn delete_accelerator(&self, name: &str) -> Result<()> {
        self.submit(Change::Slots(SlotChange::DeleteAccelerator(label(name)?))).await
    }

    /// Every accelerator with its slots, in order of name.
    pub async fn accelerators(&self) -> Result<Vec<Accelerator>> {
        Ok(slot_states::describe(&self.connection.namenodes.call(ListSlots).await?))
    }

    /// Describes an accelerator.
    pub async fn accelerator(&self, name: &str) -> Result<Accelerator> {
        let found = self.accelerators().await?.into_iter().find(|one| one.name == name);
        Ok(found.ok_or_else(|| Refusal::NotFound(format!("the accelerator {name}")))?)
    }

    /// Creates an empty dataset, or a view of an outside source, which is listed in the background.
    pub async fn create_dataset(&self, dataset: &str, options: DatasetOptions) -> Result<()> {
        match self.connection.namenodes.submit(options.into_change(dataset)?).await? {
            Outcome::Dataset { record, is_new: false, .. } => {
                Err(Refusal::Exists(format!("/{}", record.name)).into())
            }
            _ => Ok(()),
        }
    }

    /// Gives a dataset that exists a slot, which loads in the background.
    pub async fn create_slot(&self, dataset: &str, options: SlotOptions) -> Result<()> {
        self.submit(Change::Slots(options.into_change(dataset_name(dataset)?, None)?)).await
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
                    return Err(Detail::Slot { slot, state, problem }.into());
                }
            }
        }
    }

    /// Starts a slot that is stopped, and has its source, if it has one, listed again. Readers
    /// that have the dataset open keep their version.
    pub async fn reload_slot(&self, name: &str) -> Result<()> {
        self.submit(Change::Slots(SlotChange::Reload(label(name)?))).await
    }

    /// Drops a slot's copies and keeps its name and capacity. The dataset can still be read.
    pub async fn stop_slot(&self, name: &str) -> Result<()> {
        self.submit(Change::Slots(SlotChange::Stop(label(name)?))).await
    }

    /// Drops a slot's copies and frees its capacity. The dataset can still be read.
    pub async fn delete_slot(&self, name: &str) -> Result<()> {
        self.submit(Change::Slots(SlotChange::DeleteSlot(label(name)?))).await
    }
}
