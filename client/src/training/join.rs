//! The samples of a training job, and their named parts.

use std::{borrow::Cow, sync::Arc};

use super::{Lookahead, Row, slices::Slices};
use crate::{Dataset, Error, Result, error::Detail, order::derive};

/// What a dataset without fields calls its samples' contents.
pub(super) const DATA: &str = "data";

/// Named datasets, joined by key. The first decides which samples there are, and their order.
///
/// A sample is made of named *items*. A source with at most one field gives one item, named as the
/// source is. One with more gives an item `source.field` for each. A single dataset converts into
/// a join whose items are its fields, or `data`. [`Join::rows`] and [`Join::windows`] cut a single
/// dataset's files into samples.
#[derive(Clone, derive_more::Debug)]
#[debug("Join({:?})", self.sources())]
pub struct Join(Arc<Joined>);

struct Joined {
    /// A sample has the same number in all of them.
    sources: Vec<Dataset>,
    items: Vec<Item>,
    dropped_samples: usize,
    /// Present when the samples are ranges of the only source's files.
    slices: Option<Arc<Slices>>,
}

/// One named part of a [`Join`]'s samples.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Item {
    /// Its name.
    pub name: String,
    /// Whether a sample can have several files in it.
    pub is_list: bool,
    pub(super) source: usize,
    pub(super) field: Option<String>,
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
        Self(Arc::new(Joined { sources: vec![dataset], items, dropped_samples, slices: None }))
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
        Ok(Self(Arc::new(Joined { sources, items, dropped_samples, slices: None })))
    }

    pub(super) fn sliced(dataset: &Dataset, slices: Slices, names: Vec<String>) -> Self {
        let item = |name| Item { name, is_list: false, source: 0, field: None };
        let (sources, items) = (vec![dataset.clone()], names.into_iter().map(item).collect());
        Self(Arc::new(Joined { sources, items, dropped_samples: 0, slices: Some(slices.into()) }))
    }

    pub(super) fn slices(&self) -> Option<&Slices> {
        self.0.slices.as_deref()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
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
        self.slices().map_or(self.0.sources[0].len(), Slices::len)
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The samples of the first source that were left out as incomplete.
    pub fn dropped_samples(&self) -> usize {
        self.0.dropped_samples
    }

    /// A sample's key. For a row or a window, that of its file.
    pub fn key(&self, sample: usize) -> &str {
        let first = &self.0.sources[0];
        let file_key =
            |slices: &Slices| first.manifest().path(slices.file(slices.locate(sample).0).number);
        self.slices().map_or_else(|| first.key(sample), file_key)
    }

    /// The same, but a row's or a window's goes on with `:` and the rows or tokens before it.
    pub fn full_key(&self, sample: usize) -> Cow<'_, str> {
        match self.slices() {
            Some(slices) => slices.key(&self.0.sources[0], sample).into(),
            None => self.0.sources[0].key_text(sample),
        }
    }

    /// The first sample with this [full key](Join::full_key).
    pub fn find_sample(&self, key: &str) -> Option<usize> {
        let first = &self.0.sources[0];
        self.slices().map_or_else(|| first.find_sample(key), |slices| slices.find(first, key))
    }

    /// The bytes that are fetched for a sample.
    pub fn sample_size(&self, sample: usize) -> u64 {
        let Some(slices) = self.slices() else {
            return self.0.sources.iter().map(|source| source.sample_size(sample)).sum();
        };
        let mut size = 0;
        slices.ranges(sample, |_, range| size += range.end - range.start);
        size
    }

    /// A number for the pile in which a sample starts.
    pub fn sample_pile(&self, sample: usize) -> usize {
        let first = &self.0.sources[0];
        self.slices().map_or_else(|| first.sample_pile(sample), |slices| slices.pile(sample))
    }

    /// Each source's [fingerprint](Dataset::fingerprint), over all nodes of a partitioned job. It
    /// also covers how files are cut into samples.
    pub fn fingerprints(&self) -> Vec<u64> {
        self.digests(Dataset::fingerprint)
    }

    /// The same from [`Dataset::quick_fingerprint`].
    #[doc(hidden)]
    pub fn quick_fingerprints(&self) -> Vec<u64> {
        self.digests(Dataset::quick_fingerprint)
    }

    fn digests(&self, digest: impl Fn(&Dataset) -> u64) -> Vec<u64> {
        let cut = |own| self.slices().map_or(own, |slices| derive(own, slices.digest()));
        self.0.sources.iter().map(|source| cut(digest(&source.of_all_nodes()))).collect()
    }

    /// See [`Dataset::load_samples`]. Joining datasets or cutting their files has loaded them.
    #[doc(hidden)]
    pub fn load_samples(
        &self,
        samples: impl Iterator<Item = usize>,
    ) -> Option<impl Future<Output = Result<()>> + Send + 'static> {
        self.0.sources[0].load_samples(samples.filter(|_| self.slices().is_none()))
    }

    /// Fetches one sample. A [`Lookahead`] is far faster for many.
    pub async fn read(&self, sample: usize) -> Result<Row> {
        if let Some(loading) = self.load_samples([sample].into_iter()) {
            loading.await?;
        }
        let mut plan = Lookahead::new(self.0.sources[0].memory_budget());
        plan.push(vec![self.request(sample)]);
        plan.next().await.and_then(|mut rows| rows.pop()).ok_or(Detail::Cancelled)?
    }

    /// The same join, with each source replaced by what [`Dataset::through`] or
    /// [`Dataset::on_current_runtime`] made of it.
    ///
    /// # Panics
    /// If `sources` are not as many, and as long, as its own.
    #[doc(hidden)]
    pub fn with_sources(&self, sources: Vec<Dataset>) -> Self {
        let Joined { sources: own, items, dropped_samples, slices } = &*self.0;
        assert!(sources.iter().map(Dataset::len).eq(own.iter().map(Dataset::len)), "other sources");
        let (items, dropped_samples) = (items.clone(), *dropped_samples);
        Self(Arc::new(Joined { sources, items, dropped_samples, slices: slices.clone() }))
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

    pub(super) fn source_of(&self, item: usize) -> &Dataset {
        &self.0.sources[self.0.items[item].source]
    }
}
