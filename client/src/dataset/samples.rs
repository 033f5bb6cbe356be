//! Reading whole samples.

use std::{
    sync::{Arc, mpsc},
    vec,
};

use bytes::Bytes;

use super::{Catalog, Dataset};
use crate::{Field, Files, Result, fetch::Locality};

/// The files that one training example needs.
#[derive(Clone, derive_more::Debug)]
#[debug("Sample({:?}, {} files)", self.key(), self.files().len())]
pub struct Sample {
    catalog: Arc<Catalog>,
    index: usize,
    /// Apart from the others, so that a sample of one file allocates nothing.
    first: Bytes,
    others: Vec<Bytes>,
}

impl Sample {
    /// Its number in the dataset.
    pub fn index(&self) -> usize {
        self.index
    }

    /// What `{}` stands for in its fields, or without fields its file's path.
    pub fn key(&self) -> &str {
        self.catalog.key_of_row(self.catalog.row(self.index))
    }

    /// The contents of its first file, which without fields is its only one.
    pub fn data(&self) -> &Bytes {
        &self.first
    }

    /// The contents of its files in the field `name`: none, one, or a list in natural order.
    pub fn field(&self, name: &str) -> impl Iterator<Item = &Bytes> {
        let files = self.files().filter(move |(field, ..)| field.is_some_and(|f| f.name() == name));
        files.map(|(.., contents)| contents)
    }

    /// Each of its files: the field, the path below the dataset, and the contents.
    pub fn files(&self) -> impl ExactSizeIterator<Item = (Option<&Field>, &str, &Bytes)> {
        self.catalog.sample_files(self.index).enumerate().map(|(at, (field, file))| {
            let contents = at.checked_sub(1).map_or(&self.first, |at| &self.others[at]);
            (field, self.catalog.manifest.path(file), contents)
        })
    }
}

/// Samples in the order asked for.
pub struct Samples {
    catalog: Arc<Catalog>,
    files: Files,
    /// The samples that the plan has reached and the reader has not.
    planned: mpsc::Receiver<Vec<usize>>,
    run: vec::IntoIter<usize>,
    /// The sample being put together, or the first error among its files, and the files it lacks.
    partial: Option<(Result<Sample>, usize)>,
}

impl Samples {
    /// `samples` gives each number with whether it starts a window of piles.
    pub(super) fn new(
        dataset: &Dataset,
        samples: impl Iterator<Item = (usize, bool)> + Send + 'static,
        locality: Locality,
    ) -> Self {
        let (reached, planned) = mpsc::channel();
        // The receiver outlives the plan.
        let tell =
            move |run: &[(usize, bool)]| _ = reached.send(run.iter().map(|at| at.0).collect());
        let plan = dataset.catalog.clone().plan(samples, tell);
        let (catalog, files) = (dataset.catalog.clone(), dataset.run(plan, locality).into_files());
        Self { catalog, files, planned, run: vec::IntoIter::default(), partial: None }
    }

    fn next_index(&mut self) -> Option<usize> {
        if self.run.len() == 0 {
            self.run = self.planned.try_recv().ok()?.into_iter();
            self.catalog.preload(self.run.clone(), true);
        }
        self.run.next()
    }

    /// The next sample. An error names the file that could not be read, and the next sample
    /// follows.
    ///
    /// Dropping the future before it is ready loses nothing.
    pub async fn next(&mut self) -> Option<Result<Sample>> {
        loop {
            let contents = self.files.next().await?;
            let (sample, lacking) = match self.partial.take() {
                Some((sample, lacking)) => {
                    let longer = sample.and_then(|mut sample: Sample| {
                        sample.others.push(contents?);
                        Ok(sample)
                    });
                    (longer, lacking - 1)
                }
                None => {
                    let (index, catalog) = (self.next_index()?, self.catalog.clone());
                    let lacking = catalog.members(index).len() - 1;
                    let sample = |first| Sample { catalog, index, first, others: Vec::new() };
                    (contents.map(sample), lacking)
                }
            };
            if lacking == 0 {
                return Some(sample);
            }
            self.partial = Some((sample, lacking));
        }
    }
}
