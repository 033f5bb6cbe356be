//! Reading whole samples.

use std::{
    sync::{Arc, OnceLock, mpsc},
    vec,
};

use bytes::Bytes;

use super::{Catalog, Dataset};
use crate::{Field, Files, Result, fetch::Locality};

/// The reader is told of this many samples at a time.
const RUN_SAMPLES: usize = 32;

/// The files that one training example needs.
#[derive(Clone, derive_more::Debug)]
#[debug("Sample({:?}, {} files)", self.key(), self.others.len() + 1)]
pub struct Sample {
    catalog: Arc<Catalog>,
    index: usize,
    /// Its file's path, once it has been asked for, where that is its key.
    path: OnceLock<String>,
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
        match self.catalog.samples {
            Some(_) => self.catalog.key_of_row(self.catalog.row(self.index)),
            None => self.path.get_or_init(|| self.catalog.key_text(self.index).into_owned()),
        }
    }

    /// The contents of its first file, which without fields is its only one.
    pub fn data(&self) -> &Bytes {
        &self.first
    }

    /// The contents of its files in the field `name`: none, one, or a list in natural order.
    pub fn field(&self, name: &str) -> impl Iterator<Item = &Bytes> {
        let files = self.catalog.sample_files(self.index).enumerate();
        let own =
            files.filter(move |(_, (field, _))| field.is_some_and(|field| field.name() == name));
        own.map(|(at, _)| self.contents(at))
    }

    fn contents(&self, at: usize) -> &Bytes {
        at.checked_sub(1).map_or(&self.first, |at| &self.others[at])
    }

    /// Each of its files: the field, the path below the dataset, and the contents.
    pub fn files(&self) -> impl ExactSizeIterator<Item = (Option<&Field>, &str, &Bytes)> {
        self.catalog.sample_files(self.index).enumerate().map(|(at, (field, file))| {
            let path = if field.is_some() { self.catalog.manifest.path(file) } else { self.key() };
            (field, path, self.contents(at))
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
    pub(super) fn new(
        dataset: &Dataset,
        mut samples: impl Iterator<Item = usize> + Send + 'static,
        locality: Locality,
    ) -> Self {
        let (reached, planned) = mpsc::channel();
        let runs = std::iter::from_fn(move || {
            let run: Vec<_> = samples.by_ref().take(RUN_SAMPLES).collect();
            // The receiver outlives the plan.
            _ = reached.send(run.clone());
            (!run.is_empty()).then_some(run)
        });
        let plan = dataset.plan_of(dataset.catalog.clone().files(runs.flatten()));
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
                    let sample = |first| Sample {
                        catalog,
                        index,
                        path: OnceLock::new(),
                        first,
                        others: Vec::new(),
                    };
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
