//! What accelerators and slots look like to users, from what the leader knows. No I/O.

use std::{fmt, path::PathBuf};

use crate::{
    ids::NodeId,
    stored::AcceleratorRecord,
    wire::slots::{Accelerators, Amount, SlotReport, SlotStatus, SourceFault},
};

/// Cache capacity on chosen datanodes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Accelerator {
    /// Its name.
    pub name: String,
    /// The most file bytes that its slots may hold between them.
    pub capacity_bytes: u64,
    /// The sum of its slots' capacities.
    pub allotted_bytes: u64,
    /// The names of its datanodes.
    pub datanodes: Vec<String>,
    /// Those of them that are not live.
    pub dead_datanodes: Vec<String>,
    /// Its slots, in order of name.
    pub slots: Vec<Slot>,
}

/// One dataset's share of an accelerator.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Slot {
    /// Its name.
    pub name: String,
    /// The name of its accelerator.
    pub accelerator: String,
    /// `/dataset`.
    pub dataset: String,
    /// The URL of the dataset's outside source, if it has one.
    pub source: Option<String>,
    /// Where `phdfs mount --slot` mounts it.
    pub mount: Option<PathBuf>,
    /// The most file bytes that it holds.
    pub capacity_bytes: u64,
    /// What it is doing.
    pub state: SlotState,
    /// What is wrong, in a state that is not as it should be.
    pub problem: Option<String>,
    /// The files of the dataset.
    pub files: u64,
    /// The bytes in them.
    pub bytes: u64,
    /// The files that it holds. A large file counts with its first piece.
    pub loaded_files: u64,
    /// The bytes that it holds.
    pub loaded_bytes: u64,
    /// The bytes that it has served from its own copies, since it or each datanode started.
    pub hit_bytes: u64,
    /// The bytes that readers asked it for and it did not have.
    pub missed_bytes: u64,
    /// How many objects the last listing left out, as they cannot be files of a dataset.
    pub left_out: u64,
    /// The first few of those, each with the reason.
    pub left_out_examples: Vec<String>,
    /// The last listing that was asked for has been published, or there is no source.
    pub is_listed: bool,
}

/// What a slot is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SlotState {
    /// Its source is being listed. Readers see the listing before, if there is one.
    Listing,
    /// It can be read meanwhile.
    Loading,
    /// It holds the whole dataset.
    Loaded,
    /// It holds as much as fits.
    Full,
    /// Objects changed before they were loaded, and cannot be read until it is reloaded.
    Stale,
    /// Its source does not answer, or has nothing at the URL. It keeps trying.
    Unreachable,
    /// Its source denies access. It keeps trying.
    Denied,
    /// A datanode is down or cannot load. It keeps trying.
    Degraded,
    /// It holds nothing until it is reloaded.
    Stopped,
}

impl fmt::Display for SlotState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Slot {
    /// The share of the bytes asked for that it had, from 0 to 1, once any have been.
    pub fn hit_rate(&self) -> Option<f64> {
        let asked = self.hit_bytes + self.missed_bytes;
        (asked > 0).then(|| self.hit_bytes as f64 / asked as f64)
    }

    fn new(status: &SlotStatus, accelerator: &AcceleratorRecord, down: &[String]) -> Self {
        let SlotStatus { record, duty, left_out, reports } = status;
        let sum = |of: fn(&SlotReport) -> Amount| {
            reports.iter().fold(Amount::default(), |sum, (_, report)| sum + of(report))
        };
        let (loaded, planned) = (sum(|report| report.loaded), sum(|report| report.planned));
        let current = || reports.iter().filter(|(_, report)| report.stamp == duty.stamp);
        let newest = current().chain(reports).next();
        let total = newest.map(|(_, report)| report.total).unwrap_or_default();
        let is_listed = duty.source.as_ref().is_none_or(|source| source.due.is_none());
        let is_settled =
            current().filter(|(_, report)| report.is_settled).count() == duty.nodes.len();
        let problem = current().find_map(|(node, report)| Some((*node, report.problem.as_ref()?)));

        let (state, problem) = match (problem, down) {
            _ if record.is_stopped => (SlotState::Stopped, None),
            (Some((node, problem)), _) => {
                let state = match problem.fault {
                    Some(SourceFault::Denied) => SlotState::Denied,
                    Some(_) => SlotState::Unreachable,
                    None => SlotState::Degraded,
                };
                (state, Some(format!("{}: {}", name_of(accelerator, node), problem.message)))
            }
            _ if !is_listed && down.len() < duty.nodes.len() => (SlotState::Listing, None),
            (_, [name, ..]) => (SlotState::Degraded, Some(format!("{name} is down"))),
            _ if !is_settled => (SlotState::Loading, None),
            _ if loaded != planned => {
                let why = "objects have changed since they were listed; `phdfs slot reload` lists them again";
                (SlotState::Stale, Some(why.into()))
            }
            _ if loaded == total => (SlotState::Loaded, None),
            _ => (SlotState::Full, None),
        };
        Self {
            name: record.name.to_string(),
            accelerator: record.accelerator.to_string(),
            dataset: format!("/{}", duty.dataset_name),
            source: duty.source.as_ref().map(|source| source.url.clone()),
            mount: record.mount.as_ref().map(PathBuf::from),
            capacity_bytes: record.capacity_bytes,
            state,
            problem,
            files: total.files,
            bytes: total.bytes,
            loaded_files: loaded.files,
            loaded_bytes: loaded.bytes,
            hit_bytes: reports.iter().map(|(_, report)| report.hit_bytes).sum(),
            missed_bytes: reports.iter().map(|(_, report)| report.missed_bytes).sum(),
            left_out: left_out.count,
            left_out_examples: left_out.examples.clone(),
            is_listed,
        }
    }
}

fn name_of(accelerator: &AcceleratorRecord, node: NodeId) -> &str {
    accelerator.nodes.iter().find(|(id, _)| *id == node).map_or("a datanode", |(_, name)| name)
}

/// For the command line and the status page alike.
pub fn describe(all: &Accelerators) -> Vec<Accelerator> {
    let describe = |record: &AcceleratorRecord| {
        let down = record.nodes.iter().filter(|(node, _)| all.down.contains(node));
        let down: Vec<_> = down.map(|(_, name)| name.clone()).collect();
        let own = all.slots.iter().filter(|slot| slot.record.accelerator == record.name);
        let mut slots: Vec<_> = own.map(|slot| Slot::new(slot, record, &down)).collect();
        slots.sort_by(|a, b| a.name.cmp(&b.name));
        Accelerator {
            name: record.name.to_string(),
            capacity_bytes: record.capacity_bytes,
            allotted_bytes: slots.iter().map(|slot| slot.capacity_bytes).sum(),
            datanodes: record.nodes.iter().map(|(_, name)| name.clone()).collect(),
            dead_datanodes: down,
            slots,
        }
    };
    all.accelerators.iter().map(describe).collect()
}
