//! From samples to files, and from files to the steps of a plan.

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
};

use phdfs_common::{path::StorePath, stored::Version};
use smallvec::SmallVec;

use super::selection::Selection;
use crate::{
    Field, Fields,
    fetch::Step,
    fields::{Member, SampleTable},
    manifest::{self, Manifest},
    order::PileSamples,
};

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

    /// The same, with nothing kept in this process's memory.
    pub fn key_text(&self, sample: usize) -> Cow<'_, str> {
        match self.samples.as_deref() {
            Some((_, table)) => table.get(self.row(sample)).0.into(),
            None => self.manifest.copy_path(self.row(sample)).into(),
        }
    }

    pub fn find_row(&self, key: &str) -> Option<usize> {
        match self.samples.as_deref() {
            Some((_, table)) => manifest::search(table.len(), |row| table.get(row).0, key),
            None => self.manifest.find(key),
        }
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
        let pieces = self.manifest.pieces(file);
        Step::of_file(file, pieces.clone().map(|piece| u64::from(piece.size())).sum(), pieces)
    }

    /// See [`Manifest::preload`].
    pub fn preload(&self, samples: impl Iterator<Item = usize>, with_keys: bool) {
        let files =
            samples.flat_map(|sample| self.members(sample)).map(|member| member.file as usize);
        self.manifest.preload(files, with_keys && self.samples.is_none());
    }

    /// The files of `samples`.
    pub fn files(
        self: Arc<Self>,
        samples: impl Iterator<Item = usize> + Send,
    ) -> impl Iterator<Item = usize> + Send {
        samples.flat_map(move |sample| {
            self.members(sample).map(|member| member.file as usize).collect::<SmallVec<[_; 2]>>()
        })
    }

    /// For a message. It never waits for the file's page, which may be what could not be read.
    pub fn whole_path(&self, file: usize) -> String {
        match self.manifest.has(file) {
            true => self.path.tree.path_of(&self.manifest.copy_path(file)),
            false => format!("file {file} of {}", self.path),
        }
    }
}
