//! Samples whose parts lie in several datasets.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;

use crate::{Dataset, Error, Field, Result};

/// What a dataset without fields calls its samples' contents.
const DATA: &str = "data";

/// Named datasets, joined by key. The first decides which samples there are, and their order.
///
/// A sample is made of named *items*. A source with at most one field gives one item, named as the
/// source is. One with more gives an item `source.field` for each. A single dataset converts into
/// a join whose items are its fields, or `data`.
#[derive(Clone, derive_more::Debug)]
#[debug("Join({:?})", self.sources())]
pub struct Join(Arc<Joined>);

struct Joined {
    /// A sample has the same number in all of them.
    sources: Vec<Dataset>,
    items: Vec<Item>,
    dropped_samples: usize,
}

/// One named part of a [`Join`]'s samples.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Item {
    /// Its name.
    pub name: String,
    /// Whether a sample can have several files in it.
    pub is_list: bool,
    source: usize,
    field: Option<String>,
}

/// One item for each name among the dataset's fields.
fn items_of(dataset: &Dataset, source: usize) -> Vec<Item> {
    let Some(fields) = dataset.fields() else {
        return vec![Item { name: DATA.into(), is_list: false, source, field: None }];
    };
    let mut items = Vec::<Item>::new();
    for field in fields.iter() {
        let (name, is_list) = (field.name().to_owned(), field.is_list());
        match items.iter_mut().find(|item| item.name == name) {
            Some(item) => item.is_list |= is_list,
            None => items.push(Item { field: Some(name.clone()), name, is_list, source }),
        }
    }
    items
}

impl From<Dataset> for Join {
    fn from(dataset: Dataset) -> Self {
        let (items, dropped_samples) = (items_of(&dataset, 0), dataset.dropped_samples());
        Self(Arc::new(Joined { sources: vec![dataset], items, dropped_samples }))
    }
}

impl Join {
    /// A key of the first source that another lacks is an error, unless `drop_incomplete` is set.
    pub fn new<N: Into<String>>(
        sources: impl IntoIterator<Item = (N, Dataset)>,
        drop_incomplete: bool,
    ) -> Result<Self> {
        let sources: Vec<(String, _)> = sources.into_iter().map(|(n, d)| (n.into(), d)).collect();
        let Some((_, first)) = sources.first() else {
            return Err(Error::invalid("join", "it has no sources"));
        };
        let mut items = Vec::new();
        for (number, (name, dataset)) in sources.iter().enumerate() {
            let is_taken = name == "key" || sources[..number].iter().any(|other| other.0 == *name);
            if is_taken || name.is_empty() || name.contains('.') {
                let why = "it needs a name of its own, other than `key` and with no `.`";
                return Err(Error::invalid(format!("source {name:?}"), why));
            }
            let own = items_of(dataset, number);
            let is_alone = own.len() == 1;
            items.extend(own.into_iter().map(|item| Item {
                name: if is_alone { name.clone() } else { format!("{name}.{}", item.name) },
                ..item
            }));
        }

        let mut chosen = vec![Vec::new(); sources.len()];
        for key in (0..first.len()).map(|sample| first.key(sample)) {
            let found = sources.iter().map(|source| source.1.find_sample(key).ok_or(source));
            match found.collect::<Result<Vec<_>, _>>() {
                Ok(found) => chosen.iter_mut().zip(found).for_each(|(all, one)| all.push(one)),
                Err(_) if drop_incomplete => {}
                Err((name, dataset)) => {
                    let hint = "fields such as `{}.txt` keep extensions out of keys";
                    let why = format!("{name} ({}) has no sample {key:?}; {hint}", dataset.path());
                    return Err(Error::invalid("join", why));
                }
            }
        }
        let dropped_samples = first.dropped_samples() + first.len() - chosen[0].len();
        let sources =
            sources.iter().zip(chosen).map(|(source, own)| source.1.subset(own)).collect();
        Ok(Self(Arc::new(Joined { sources, items, dropped_samples })))
    }

    /// The sources, cut down to the joined samples and numbered as those are.
    pub fn sources(&self) -> &[Dataset] {
        &self.0.sources
    }

    /// The items, in order of source and field.
    pub fn items(&self) -> &[Item] {
        &self.0.items
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.0.sources[0].len()
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The samples of the first source that were left out as incomplete.
    pub fn dropped_samples(&self) -> usize {
        self.0.dropped_samples
    }

    /// A sample's key.
    pub fn key(&self, sample: usize) -> &str {
        self.0.sources[0].key(sample)
    }

    /// The bytes in all of a sample's files.
    pub fn sample_size(&self, sample: usize) -> u64 {
        self.0.sources.iter().map(|source| source.sample_size(sample)).sum()
    }

    /// The same join, with each source replaced by what [`Dataset::through`] or
    /// [`Dataset::on_current_runtime`] made of it.
    ///
    /// # Panics
    /// If `sources` are not as many, and as long, as its own.
    #[doc(hidden)]
    pub fn with_sources(&self, sources: Vec<Dataset>) -> Self {
        let Joined { sources: own, items, dropped_samples } = &*self.0;
        assert!(sources.iter().map(Dataset::len).eq(own.iter().map(Dataset::len)), "other sources");
        let (items, dropped_samples) = (items.clone(), *dropped_samples);
        Self(Arc::new(Joined { sources, items, dropped_samples }))
    }

    /// The numbers of the items with these names. A source's name stands for all its items.
    pub fn find_items(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<usize>> {
        let known: Vec<_> = self.items().iter().map(|item| item.name.as_str()).collect();
        let mut found = Vec::new();
        for name in names {
            let (name, before) = (name.as_ref(), found.len());
            let is_named = |item: &str| item == name || item.split('.').next() == Some(name);
            found.extend((0..known.len()).filter(|&item| is_named(known[item])));
            if found.len() == before {
                return Err(Error::invalid(format!("field {name:?}"), format!("use {known:?}")));
            }
        }
        Ok(found)
    }

    /// Asks for all of a sample's files.
    pub fn request(&self, sample: usize) -> Request {
        let mut files = Vec::with_capacity(self.items().len());
        for (number, item) in self.items().iter().enumerate() {
            let all = self.0.sources[item.source].sample_files(sample);
            let own = all.filter(|(field, _)| field.map(Field::name) == item.field.as_deref());
            files.extend(own.map(|(_, file)| (number, file)));
        }
        Request { join: self.clone(), sample, files }
    }

    fn source_of(&self, item: usize) -> &Dataset {
        &self.0.sources[self.0.items[item].source]
    }
}

/// The files to fetch for one sample.
#[derive(Clone, Debug)]
pub struct Request {
    join: Join,
    sample: usize,
    /// Each with the number of its item.
    files: Vec<(usize, usize)>,
}

impl Request {
    fn files_of(&self, item: usize) -> impl Iterator<Item = usize> {
        self.files.iter().filter(move |file| file.0 == item).map(|file| file.1)
    }

    /// The paths of an item's files, below their dataset.
    pub fn paths(&self, item: usize) -> impl Iterator<Item = &str> {
        self.files_of(item).map(move |file| self.join.source_of(item).manifest().path(file))
    }

    /// Asks for only these of an item's [paths](Request::paths), in this order.
    pub fn pick(&mut self, item: usize, paths: impl IntoIterator<Item: AsRef<str>>) -> Result<()> {
        let own: HashMap<_, _> = self.paths(item).zip(self.files_of(item)).collect();
        let picked = paths.into_iter().map(|path| {
            let (path, key) = (path.as_ref(), self.join.key(self.sample));
            own.get(path).map(|&file| (item, file)).ok_or_else(|| {
                let why =
                    format!("it is not among the {} of {key:?}", self.join.items()[item].name);
                Error::invalid(format!("choice {path:?}"), why)
            })
        });
        let picked = picked.collect::<Result<Vec<_>>>()?;
        self.files.retain(|file| file.0 != item);
        self.files.extend(picked);
        Ok(())
    }

    /// Asks for only these items.
    pub fn retain(&mut self, items: &[usize]) {
        self.files.retain(|file| items.contains(&file.0));
    }

    pub(super) fn files(&self) -> impl ExactSizeIterator<Item = (&Dataset, usize)> {
        self.files.iter().map(|&(item, file)| (self.join.source_of(item), file))
    }

    /// Makes a row of `contents`, which are those of [`Request::files`]. A file that failed matters
    /// only if its item is wanted.
    pub(super) fn row(
        &self,
        contents: &[Result<Bytes>],
        is_wanted: impl Fn(usize) -> bool,
    ) -> Result<Row> {
        let wanted = self.files.iter().zip(contents).filter(|((item, _), _)| is_wanted(*item));
        let contents = wanted.map(|(&(item, file), outcome)| match outcome {
            Ok(bytes) => Ok((item, bytes.clone())),
            Err(error) => Err(error.clone().reading(self.join.source_of(item).whole_path(file))),
        });
        let contents = contents.collect::<Result<_>>()?;
        Ok(Row { join: self.join.clone(), sample: self.sample, contents })
    }
}

/// Makes looking up the requests' samples in their first sources cheap for the next moment.
pub(super) fn preload(requests: &[Request], with_keys: bool) {
    for run in requests.chunk_by(|a, b| Arc::ptr_eq(&a.join.0, &b.join.0)) {
        run[0].join.sources()[0].preload(run.iter().map(|request| request.sample), with_keys);
    }
}

/// A sample of a [`Join`], with the files that were asked for.
#[derive(Clone, Debug)]
pub struct Row {
    join: Join,
    sample: usize,
    contents: Vec<(usize, Bytes)>,
}

impl Row {
    /// Its number in the join.
    pub fn index(&self) -> usize {
        self.sample
    }

    /// Its key.
    pub fn key(&self) -> &str {
        self.join.key(self.sample)
    }

    /// The contents of its files in the item `name`: none, one, or a list.
    pub fn item(&self, name: &str) -> impl Iterator<Item = &Bytes> {
        let is_named = move |item: usize| self.join.items()[item].name == name;
        self.contents.iter().filter(move |(item, _)| is_named(*item)).map(|(_, bytes)| bytes)
    }
}
