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

use std::path::PathBuf;

pub use phdfs_common::wire::slot_states::{Accelerator, Slot, SlotState};
use phdfs_common::{
    path::Label,
    stored::{Change, NewDataset, NewSlot, Schema, SlotChange},
};

use crate::{
    Error, Fields, Layout, Result, external::Address, paths::dataset_name, write::check_replication,
};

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

    pub(crate) fn into_change(
        self,
        dataset: Label,
        creates: Option<NewDataset>,
    ) -> Result<SlotChange> {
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

    pub(crate) fn into_change(self, dataset: &str) -> Result<Change> {
        let Self { replication, slot, source, layout, fields } = self;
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
        let Some(slot) = slot else { return Ok(Change::EnsureDataset { name, replication }) };
        let new = NewDataset { replication, source: source.map(|url| url.to_string()), schema };
        slot.into_change(name, Some(new)).map(Change::Slots)
    }
}

pub(crate) fn label(name: &str) -> Result<Label> {
    let why = "it must be 1 to 255 bytes, not `.` or `..`, with no `/` or `@`";
    name.to_owned().try_into().map_err(|_| Error::invalid(format!("name {name:?}"), why))
}
