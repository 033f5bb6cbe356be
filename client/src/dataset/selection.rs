//! Taking some of a dataset's samples, in any order.

use std::sync::{Arc, OnceLock};

use phdfs_common::{path::StorePath, stored::Version};

use super::{Catalog, Dataset, OpenOptions};
use crate::{Error, Fields, Result, Split, error::Detail, manifest::Manifest, paths::is_within};

/// Four bytes a sample, in one array that forked workers can share.
pub(super) struct Selection {
    pub rows: Vec<u32>,
    /// The samples in order of row.
    by_row: OnceLock<Vec<u32>>,
}

impl Selection {
    fn new(rows: Vec<u32>) -> Self {
        Self { rows, by_row: OnceLock::new() }
    }

    pub fn sample_of(&self, row: usize) -> Option<usize> {
        let row_of = |sample: u32| self.rows[sample as usize] as usize;
        let by_row = self.by_row.get_or_init(|| {
            let mut samples: Vec<_> = (0..self.rows.len() as u32).collect();
            samples.sort_by_key(|&sample| row_of(sample));
            samples
        });
        let first = *by_row.get(by_row.partition_point(|&sample| row_of(sample) < row))?;
        (row_of(first) == row).then_some(first as usize)
    }
}

impl Catalog {
    /// Each file is a sample.
    pub(super) fn of_files(path: StorePath, version: Version, manifest: Arc<Manifest>) -> Self {
        let (samples, selection, dropped_samples, by_pile) = Default::default();
        Self { path, version, manifest, samples, selection, dropped_samples, by_pile }
    }

    /// Applies the fields, filter and keys of `options`. Only chosen samples must be complete.
    pub(super) fn choose(mut self, options: &OpenOptions) -> Result<Self> {
        let fields = match &options.fields {
            Some(own) => (own.as_ref())
                .map(|own| own.declared_in(self.path.inner.as_str(), Vec::new()))
                .transpose()?,
            None => Fields::from_records(self.version.schema.fields.clone())?,
        };
        let fields = fields.map(|fields| fields.case_sensitive(options.is_case_sensitive));
        if fields.is_none() && options.filter.is_none() && options.keys.is_none() {
            return Ok(self);
        }
        // The paths that it decodes go with it.
        let manifest = Manifest::clone(&self.manifest);
        let root = self.path.inner.as_str();
        let below_root = |file| manifest.path(file)[root.len()..].trim_start_matches('/');
        // A filter chooses among the files inside. Those outside go where their samples go.
        let is_inside = |file: usize| is_within(manifest.path(file), root);
        let accepted = options.filter.as_ref().map(|filter| {
            let accepts = |file| !is_inside(file) || filter.accepts(below_root(file));
            (0..manifest.len()).map(accepts).collect::<Vec<_>>()
        });
        let is_accepted = |file: usize| accepted.as_ref().is_none_or(|accepted| accepted[file]);
        let inside = (0..manifest.len()).filter(|&file| is_inside(file));
        let example = inside.clone().find(|&file| is_accepted(file));
        if let Some(first) = inside.clone().next().filter(|_| example.is_none()) {
            let (opened, first) = (&self.path, below_root(first));
            let why = format!("it takes none of the files of {opened}, such as {first:?}");
            return Err(Error::invalid("filter", why));
        }
        if let Some(fields) = fields {
            // No pattern matches the empty path.
            let path = |file| if is_accepted(file) { manifest.path(file) } else { "" };
            let mut table = fields.unchecked_samples(manifest.len(), path);
            if accepted.is_some() {
                table = table.having(is_inside);
            }
            if !options.drop_ambiguous {
                fields.check_all_rivals(&table, path)?;
            }
            // A directory below the one that declared the fields may be meant to have no samples.
            // A survey describes whatever is there.
            let is_wanted = (options.requires_samples || fields.are_declared_within(root))
                && !options.drop_ambiguous
                && fields.iter().any(|field| !field.is_optional());
            if let Some(example) = example.filter(|_| is_wanted && table.len() == 0) {
                let (opened, example) = (&self.path, below_root(example));
                let names: Vec<_> = fields.iter().map(ToString::to_string).collect();
                let why = format!(
                    "they match none of the files of {opened}, such as {example:?}; open it with \
                     other fields, or with none"
                );
                return Err(Error::invalid(format!("fields {}", names.join(", ")), why));
            }
            self.samples = Some(Arc::new((fields, table)));
        }

        let exists = |row: &usize| self.samples.is_some() || is_accepted(*row);
        let complete = |row: usize| {
            let Some((fields, table)) = self.samples.as_deref() else { return Ok(row) };
            let (key, members) = table.get(row);
            if options.drop_ambiguous {
                fields.check_rivals(key, members, |file| manifest.path(file))?;
            }
            fields.missing(members).map_or(Ok(row), |field| {
                Err(Detail::MissingField { key: key.into(), field: field.name().into() })
            })
        };
        let find = |key: &String| {
            let unknown = || Detail::NoSuchKey { dataset: self.path.to_string(), key: key.clone() };
            self.find_row(key).filter(exists).ok_or_else(unknown).and_then(complete)
        };
        let (mut rows, mut dropped, mut first_error) = (Vec::new(), 0, None);
        let take = |row| {
            match row {
                Ok(row) => rows.push(row as u32),
                Err(error) if options.drop_incomplete => {
                    dropped += 1;
                    first_error.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
            Ok(())
        };
        match &options.keys {
            Some(keys) => keys.iter().map(find).try_for_each(take)?,
            None => (0..self.row_count()).filter(exists).map(complete).try_for_each(take)?,
        }
        // A survey describes whatever is there.
        if let Some(error) = first_error.filter(|_| rows.is_empty() && !options.drop_ambiguous) {
            return Err(Error::invalid("choice of samples", format!("none is left: {error}")));
        }
        let is_whole = options.keys.is_none() && rows.len() == self.row_count();
        self.selection = (!is_whole).then(|| Selection::new(rows));
        self.dropped_samples = dropped;
        Ok(self)
    }
}

impl Dataset {
    /// A dataset for each side of `split`.
    pub fn split(&self, split: &Split) -> Vec<Self> {
        let (split, splits) = (split.nested(self.splits), self.splits + 1);
        let mut sides = vec![Vec::new(); split.sides()];
        (0..self.len()).for_each(|sample| sides[split.side(&self.key_text(sample))].push(sample));
        sides.into_iter().map(|samples| Self { splits, ..self.subset(samples) }).collect()
    }

    /// A dataset of these samples, numbered in the order given.
    pub fn subset(&self, samples: impl IntoIterator<Item = usize>) -> Self {
        let catalog = &self.catalog;
        let rows = samples.into_iter().map(|sample| {
            assert!(sample < self.len(), "sample {sample} is past the end");
            catalog.row(sample) as u32
        });
        let rows: Vec<_> = rows.collect();
        let is_all =
            || (0..self.len()).map(|sample| catalog.row(sample) as u32).eq(rows.iter().copied());
        let share = self.share.clone().map(|own| if is_all() { own } else { own.uncounted() });
        let catalog = Catalog {
            path: catalog.path.clone(),
            version: catalog.version.clone(),
            manifest: catalog.manifest.clone(),
            samples: catalog.samples.clone(),
            selection: Some(Selection::new(rows)),
            dropped_samples: catalog.dropped_samples,
            by_pile: OnceLock::new(),
        };
        Self { catalog: Arc::new(catalog), share, ..self.clone() }
    }
}
