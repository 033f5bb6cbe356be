//! From traces to a layout, and what it would gain.

use std::{collections::HashMap, path::PathBuf};

use phdfs_common::wire::namenode::BlockContents;
use serde::Serialize;

use super::{
    RepileOptions,
    inventory::Inventory,
    learn::{Learned, learn},
    predict::Model,
};
use crate::{Error, Layout, Result, fetch::Reads, layout::Placed};

/// What traces showed about a dataset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Lesson {
    /// The reads of the files being repiled.
    pub reads: u64,
    /// The lines that name anything else, such as another dataset's file or a deleted one.
    pub other_lines: u64,
    /// The groups of files that were read together more than once.
    pub groups: u64,
    /// The files in them.
    pub grouped_files: u64,
    /// The files that showed no group, and are packed in the order they were read in. They gain
    /// only if that order comes again.
    pub sequenced_files: u64,
    /// The datanode requests that the traced reads would take in the present layout, if made with
    /// [`Client::read`](crate::Client::read) and this client's cache size.
    pub requests_before: u64,
    /// The same in the new layout.
    pub requests_after: u64,
}

/// Orders the files by the traces, and by the layout where they say nothing. `blocks` and
/// `cache_bytes` serve to predict the traces' requests. This blocks.
pub(super) fn plan(
    inventory: &Inventory,
    options: &RepileOptions,
    blocks: &[BlockContents],
    cache_bytes: usize,
) -> Result<(Vec<Placed>, Option<Lesson>)> {
    let RepileOptions { layout, traces, write, .. } = options;
    if let Layout::Groups(grouping) = layout {
        grouping.check(&|path| inventory.manifest().find(path).is_some())?;
    }
    let files = inventory.selected()?;
    let arranged = match options.keeps_order {
        true => inventory.as_packed(&files),
        false => inventory.arrange(&files, layout)?,
    };
    if traces.is_empty() {
        return Ok((arranged, None));
    }
    let reads = load(traces, inventory, &files)?;
    let learned = learn(&reads.files, inventory.details.len());
    let placed = regroup(&arranged, &learned);

    let groups = files.iter().filter_map(|&file| learned.place(file)).map(|(group, _)| group);
    let grouped_files = groups.clone().filter(|group| *group < learned.groups).count() as u64;
    let pile_bytes = write.pile_bytes as u64;
    let mut model = Model::present(inventory, blocks);
    let requests_before = model.requests(&reads, cache_bytes, pile_bytes);
    model.pack(&placed, pile_bytes);
    let lesson = Lesson {
        reads: reads.files.len() as u64,
        other_lines: reads.unknown,
        groups: learned.groups.into(),
        grouped_files,
        sequenced_files: groups.count() as u64 - grouped_files,
        requests_before,
        requests_after: model.requests(&reads, cache_bytes, pile_bytes),
    };
    Ok((placed, Some(lesson)))
}

fn load(traces: &[PathBuf], inventory: &Inventory, files: &[u32]) -> Result<Reads> {
    let numbers: HashMap<_, _> =
        files.iter().map(|&file| (inventory.manifest().path(file as usize), file)).collect();
    let number = |path: &str| {
        let (tree, inner) = path.strip_prefix('/')?.split_once('/')?;
        let dataset = tree.split_once('@').map_or(tree, |(dataset, _)| dataset);
        numbers.get(inner).copied().filter(|_| dataset == inventory.record.name.as_str())
    };
    let reads = Reads::load(traces, number)?;
    if reads.files.is_empty() {
        let why = format!(
            "none of its {} lines is the whole path of a file to be repiled, such as /{}/{}",
            reads.unknown,
            inventory.record.name,
            files.first().map_or("…", |&file| inventory.manifest().path(file as usize)),
        );
        return Err(Error::invalid(format!("trace {traces:?}"), why));
    }
    Ok(reads)
}

/// Takes the units that have a learned place out of `placed`, and puts them first. A unit, such as
/// a sample, goes with whichever of its files is in the earliest group.
fn regroup(placed: &[Placed], learned: &Learned) -> Vec<Placed> {
    let starts_no_unit = |_: &Placed, next: &Placed| next.runs[1] == 0;
    let place = |unit: &[Placed]| unit.iter().filter_map(|turn| learned.place(turn.file)).min();
    let units = placed.chunk_by(starts_no_unit);
    let mut units: Vec<_> = units.filter_map(|unit| Some((place(unit)?, unit))).collect();
    units.sort_unstable_by_key(|(place, _)| *place);

    let mut regrouped: Vec<Placed> = Vec::with_capacity(placed.len());
    let mut add_run = |run: &mut dyn Iterator<Item = Placed>| {
        let start = regrouped.len();
        regrouped.extend(run.map(|turn| Placed { runs: [0, turn.runs[1]], ..turn }));
        let len = (regrouped.len() - start) as u32;
        if let Some(first) = regrouped.get_mut(start) {
            (first.starts_group, first.runs[0]) = (true, len);
        }
    };
    for group in units.chunk_by(|(a, _), (b, _)| a.0 == b.0) {
        let files = group.iter().flat_map(|(_, unit)| *unit);
        add_run(&mut files.map(|&turn| Placed { starts_group: false, ..turn }));
    }
    for run in placed.chunk_by(|_, next| next.runs[0] == 0) {
        let units = run.chunk_by(starts_no_unit).filter(|unit| place(unit).is_none());
        add_run(&mut units.flatten().copied());
    }
    regrouped
}
