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

use derive_setters::Setters;
pub use phdfs_common::wire::slot_states::{Accelerator, Slot, SlotState};
use phdfs_common::{
    path::Label,
    stored::{Change, NewDataset, NewSlot, Schema, SlotChange},
};

use crate::{
    Error, Fields, Layout, Result, external::Address, paths::dataset_name, write::check_replication,
};

/// How to make a slot.
#[derive(Clone, Debug, Setters)]
#[setters(strip_option)]
pub struct SlotOptions {
    #[setters(skip)]
    accelerator: String,
    /// Sets its name.
    #[setters(into)]
    name: Option<String>,
    /// Sets the most file bytes that it holds.
    capacity_bytes: Option<u64>,
    /// Sets where `phdfs mount --slot` mounts it: an absolute path.
    #[setters(into)]
    mount: Option<PathBuf>,
}

impl SlotOptions {
    /// A slot on `accelerator` that is named as its dataset is, and takes all the room left there.
    pub fn new(accelerator: impl Into<String>) -> Self {
        Self { accelerator: accelerator.into(), name: None, capacity_bytes: None, mount: None }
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
#[derive(Clone, Debug, Default, Setters)]
#[setters(strip_option)]
pub struct DatasetOptions {
    /// Sets the replicas of each block of a stored dataset.
    replication: Option<u8>,
    /// Gives it a slot from the start.
    slot: Option<SlotOptions>,
    /// Makes it a read-only view of an `s3://`, `hdfs://` or `file://` URL, which the datanodes of
    /// its slot read with their own credentials.
    #[setters(into)]
    source: Option<String>,
    /// Sets which of a source's files share a pile: [`Layout::Dir`], or [`Layout::Mixed`] with the
    /// seed 0.
    layout: Layout,
    /// Declares the samples of a source, by patterns that start from its top.
    fields: Option<Fields>,
}

impl DatasetOptions {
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
