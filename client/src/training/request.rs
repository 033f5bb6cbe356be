//! What is fetched for one sample, and the sample that comes of it.

use std::{collections::HashMap, ops::Range};

use bytes::Bytes;
use phdfs_common::buffers::prefetch;
use smallvec::SmallVec;

use super::{Join, slices::Cut};
use crate::{Error, Field, Result, fetch::AddStep};

/// The files to fetch for one sample.
#[derive(Clone, Debug)]
pub struct Request {
    join: Join,
    sample: usize,
    parts: SmallVec<[Part; 1]>,
}

#[derive(Clone, Debug)]
enum Part {
    File {
        item: usize,
        file: usize,
    },
    /// Of the file at this position among the join's slices.
    Range(usize, Range<u64>),
}

impl Join {
    /// Asks for all of a sample's files.
    pub fn request(&self, sample: usize) -> Request {
        let mut parts = SmallVec::new();
        if let Some(slices) = self.slices() {
            slices.ranges(sample, |position, range| parts.push(Part::Range(position, range)));
        } else {
            for (number, item) in self.items().iter().enumerate() {
                let all = self.source_of(number).sample_files(sample);
                let own = all.filter(|(field, _)| field.map(Field::name) == item.field.as_deref());
                own.for_each(|(_, file)| parts.push(Part::File { item: number, file }));
            }
        }
        Request { join: self.clone(), sample, parts }
    }
}

impl Request {
    fn files_of(&self, wanted: usize) -> impl Iterator<Item = usize> {
        self.parts.iter().filter_map(move |part| match *part {
            Part::File { item, file } if item == wanted => Some(file),
            _ => None,
        })
    }

    /// The paths of an item's files, below their dataset.
    pub fn paths(&self, item: usize) -> impl Iterator<Item = &str> {
        self.files_of(item).map(move |file| self.join.source_of(item).manifest().path(file))
    }

    /// The same, with nothing kept in this process's memory.
    #[doc(hidden)]
    pub fn copy_paths(&self, item: usize) -> impl Iterator<Item = String> {
        self.files_of(item).map(move |file| self.join.source_of(item).manifest().copy_path(file))
    }

    /// Asks for only these of an item's [paths](Request::paths), in this order.
    pub fn pick(&mut self, item: usize, paths: impl IntoIterator<Item: AsRef<str>>) -> Result<()> {
        let own: HashMap<_, _> = self.copy_paths(item).zip(self.files_of(item)).collect();
        let picked = paths.into_iter().map(|path| {
            let path = path.as_ref();
            own.get(path).map(|&file| Part::File { item, file }).ok_or_else(|| {
                let key = self.join.key(self.sample);
                let why =
                    format!("it is not among the {} of {key:?}", self.join.items()[item].name);
                Error::invalid(format!("choice {path:?}"), why)
            })
        });
        let picked = picked.collect::<Result<Vec<_>>>()?;
        self.retain_files(|other| other != item);
        self.parts.extend(picked);
        Ok(())
    }

    /// Asks for only the files of these items.
    pub fn retain(&mut self, items: &[usize]) {
        self.retain_files(|item| items.contains(&item));
    }

    fn retain_files(&mut self, is_kept: impl Fn(usize) -> bool) {
        self.parts.retain(|part| !matches!(*part, Part::File { item, .. } if !is_kept(item)));
    }

    /// How many files or ranges it asks for.
    pub(super) fn len(&self) -> usize {
        self.parts.len()
    }

    /// Hands `each` the steps that read them, with the fetcher that has each.
    pub(super) fn steps(&self, each: AddStep) {
        for part in &self.parts {
            match (part, self.join.slices()) {
                (&Part::File { item, file }, _) => {
                    let dataset = self.join.source_of(item);
                    dataset.steps(file).for_each(|step| each(dataset.fetcher(), step));
                }
                (Part::Range(position, range), Some(slices)) => {
                    let (file, fetcher) =
                        (slices.file(*position), self.join.sources()[0].fetcher());
                    let steps = file.pieces.steps(file.number, range.clone());
                    steps.for_each(|step| each(fetcher, step));
                }
                (Part::Range(..), None) => unreachable!("only slices have ranges"),
            }
        }
    }

    /// Makes a row of the outcome of each of its parts. A file that failed matters only if its item
    /// is wanted.
    pub(super) fn into_row(
        self,
        fetched: impl Iterator<Item = Result<Bytes>>,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Result<Row> {
        let Self { join, sample, parts } = self;
        let (mut contents, mut failure) = (SmallVec::<[_; 1]>::new(), None);
        let name_range = |error: Error| {
            error.reading(format!("{} in {}", join.full_key(sample), join.sources()[0].path()))
        };
        for (part, outcome) in parts.into_iter().zip(fetched) {
            match (part, outcome) {
                (Part::File { item, .. }, _) if !is_wanted(item) => {}
                (Part::File { item, .. }, Ok(bytes)) => contents.push((item, bytes)),
                (Part::Range(..), Ok(bytes)) => contents.push((0, bytes)),
                (Part::File { item, file }, Err(error)) => {
                    failure =
                        failure.or(Some(error.reading(join.source_of(item).whole_path(file))));
                }
                (Part::Range(..), Err(error)) => failure = failure.or(Some(name_range(error))),
            }
        }
        failure.map_or(Ok(()), Err)?;
        if let Some(slices) = join.slices()
            && let Cut::Rows(rows) = &slices.cut
        {
            let ranges = std::mem::take(&mut contents).into_iter().map(|(_, bytes)| bytes);
            let keep = |item, value| contents.extend(is_wanted(item).then_some((item, value)));
            rows.cells(slices.locate(sample), ranges, keep).map_err(name_range)?;
        }
        Ok(Row { join, sample, contents })
    }
}

/// Makes looking up the requests' samples in their first sources cheap for the next moment.
pub(super) fn preload(requests: &[Request], with_keys: bool) {
    let runs = requests.chunk_by(|a, b| a.join.is(&b.join));
    for run in runs.filter(|run| run[0].join.slices().is_none()) {
        run[0].join.sources()[0].preload(run.iter().map(|request| request.sample), with_keys);
    }
}

/// A sample of a [`Join`], with the files that were asked for.
#[derive(Clone, Debug)]
pub struct Row {
    join: Join,
    sample: usize,
    contents: SmallVec<[(usize, Bytes); 1]>,
}

impl Row {
    /// Its number in the join.
    pub fn index(&self) -> usize {
        self.sample
    }

    /// Its [key](Join::key).
    pub fn key(&self) -> &str {
        self.join.key(self.sample)
    }

    /// The join that it is from.
    pub fn join(&self) -> &Join {
        &self.join
    }

    /// The contents of its files in the item `name`: none, one, or a list. A cell of
    /// [`Join::rows`] is in MessagePack.
    pub fn item(&self, name: &str) -> impl Iterator<Item = &Bytes> {
        let is_named = move |item: usize| self.join.items()[item].name == name;
        self.contents.iter().filter(move |(item, _)| is_named(*item)).map(|(_, bytes)| bytes)
    }

    /// The contents of all its files, each with the number of its item.
    pub fn contents(&self) -> &[(usize, Bytes)] {
        &self.contents
    }

    /// Has the processor start to bring its contents into its cache.
    #[doc(hidden)]
    pub fn prefetch(&self) {
        self.contents.iter().for_each(|(_, bytes)| prefetch(bytes));
    }
}
