//! From samples to files, and from files to the steps of a plan.

use std::sync::{Arc, OnceLock};

use phdfs_common::{path::StorePath, stored::Version};

use super::selection::Selection;
use crate::{
    Field, Fields,
    fetch::Step,
    fields::{Member, SampleTable},
    manifest::{self, Manifest},
    order::PileSamples,
};

/// Samples are looked up this many at a time.
const RUN_SAMPLES: usize = 32;

/// The part of a dataset that needs no cluster.
pub(super) struct Catalog {
    pub path: StorePath,
    pub version: Version,
    pub manifest: Arc<Manifest>,
    /// Absent when each file is a sample.
    pub samples: Option<Arc<(Fields, SampleTable)>>,
    /// Absent when all of those samples are taken, in key order.
    pub selection: Option<Selection>,
    pub dropped_samples: usize,
    pub by_pile: OnceLock<Arc<PileSamples>>,
}

impl Catalog {
    /// A sample's *row* is the number that it would have with no selection.
    pub fn row(&self, sample: usize) -> usize {
        self.selection.as_ref().map_or(sample, |selection| selection.rows[sample] as usize)
    }

    pub fn row_count(&self) -> usize {
        self.samples.as_deref().map_or(self.manifest.len(), |(_, table)| table.len())
    }

    pub fn key_of_row(&self, row: usize) -> &str {
        match self.samples.as_deref() {
            Some((_, table)) => table.get(row).0,
            None => self.manifest.path(row),
        }
    }

    pub fn find_row(&self, key: &str) -> Option<usize> {
        manifest::search(self.row_count(), |row| self.key_of_row(row), key)
    }

    pub fn members(&self, sample: usize) -> impl ExactSizeIterator<Item = Member> + Clone {
        let row = self.row(sample);
        let listed = self.samples.as_deref().map(|(_, table)| table.get(row).1);
        let own = Member { field: 0, file: row as u32 };
        (0..listed.map_or(1, <[_]>::len)).map(move |at| listed.map_or(own, |members| members[at]))
    }

    pub fn sample_files(
        &self,
        sample: usize,
    ) -> impl ExactSizeIterator<Item = (Option<&Field>, usize)> {
        self.members(sample).map(|Member { field, file }| {
            (self.samples.as_deref().map(|(fields, _)| fields.get(field as usize)), file as usize)
        })
    }

    pub fn steps(&self, file: usize) -> impl Iterator<Item = Step> + Send + use<> {
        let record = self.manifest.file(file);
        Step::of_file(file, record.size, self.manifest.pieces(&record))
    }

    /// See [`Manifest::preload`].
    pub fn preload(&self, samples: impl Iterator<Item = usize> + Clone, with_keys: bool) {
        let files =
            samples.flat_map(|sample| self.members(sample)).map(|member| member.file as usize);
        self.manifest.preload(files, with_keys && self.samples.is_none());
    }

    /// The steps that read `samples`, each of which comes with whether it starts a window of piles.
    /// `reached` is told of them, a run at a time, before their steps are given.
    pub fn plan(
        self: Arc<Self>,
        mut samples: impl Iterator<Item = (usize, bool)> + Send,
        mut reached: impl FnMut(&[(usize, bool)]) + Send,
    ) -> impl Iterator<Item = Step> + Send {
        let next_run = move || {
            let run: Vec<_> = samples.by_ref().take(RUN_SAMPLES).collect();
            self.preload(run.iter().map(|(sample, _)| *sample), false);
            reached(&run);
            let mut steps = Vec::with_capacity(run.len());
            for (sample, starts_window) in run {
                let first = steps.len();
                self.members(sample)
                    .for_each(|member| steps.extend(self.steps(member.file as usize)));
                steps[first].is_boundary = starts_window;
            }
            (!steps.is_empty()).then_some(steps)
        };
        std::iter::from_fn(next_run).flatten()
    }

    pub fn whole_path(&self, file: usize) -> String {
        self.path.tree.path_of(self.manifest.path(file))
    }
}
