//! Opening a dataset: pin its version, load its manifest, form its samples.

use std::sync::{Arc, OnceLock};

use phdfs_common::{
    path::StorePath,
    wire::change::{Change, Outcome},
};

use super::{Dataset, View};
use crate::{Client, Fields, Filter, Result, error::Detail, manifest};

/// How to open a dataset.
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    version: Option<u64>,
    fields: Option<Option<Fields>>,
    pub(super) filter: Option<Filter>,
    pub(super) keys: Option<Vec<String>>,
    pub(super) drop_incomplete: bool,
    is_brief: bool,
}

impl OpenOptions {
    /// Opens an earlier version, which a pin or snapshot must still keep.
    pub fn version(self, version: u64) -> Self {
        Self { version: Some(version), ..self }
    }

    /// Forms samples by these fields, in place of those that the dataset remembers. Their patterns
    /// start from the opened directory.
    pub fn fields(self, fields: Fields) -> Self {
        Self { fields: Some(Some(fields)), ..self }
    }

    /// Makes each file a sample, whatever fields the dataset remembers.
    pub fn without_fields(self) -> Self {
        Self { fields: Some(None), ..self }
    }

    /// Forms samples only of the files that `filter` accepts. Its patterns start from the opened
    /// directory.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter: Some(filter), ..self }
    }

    /// Takes only the samples with these keys, in this order. A key may come more than once.
    pub fn keys(self, keys: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { keys: Some(keys.into_iter().map(Into::into).collect()), ..self }
    }

    /// Leaves out the samples that lack a required field, and the listed keys that name no sample,
    /// where that would be an error.
    pub fn drop_incomplete(self, drop_incomplete: bool) -> Self {
        Self { drop_incomplete, ..self }
    }

    /// For a reader that will not want this version again. The pin ends minutes after the dataset
    /// is dropped, where it would last for days, and the manifest is not cached.
    pub fn brief(self, is_brief: bool) -> Self {
        Self { is_brief, ..self }
    }
}

impl Client {
    /// Opens a dataset, a snapshot, or a directory of either.
    pub async fn open(&self, path: &str) -> Result<Dataset> {
        self.open_with(path, OpenOptions::default()).await
    }

    /// Opens a dataset with options.
    pub async fn open_with(&self, path: &str, options: OpenOptions) -> Result<Dataset> {
        let path: StorePath = path.parse()?;
        let resumable = !options.is_brief;
        let pin = Change::Pin { tree: path.tree.clone(), version: options.version, resumable };
        let Outcome::Version { version, renew_every_ms } = self.0.namenodes.submit(pin).await?
        else {
            return Err(Detail::Unexpected.into());
        };
        let renew =
            Change::RenewPin { dataset: version.dataset, version: version.number, resumable };
        let pin_renewal = Arc::new(self.0.namenodes.keep_renewing(renew, renew_every_ms));

        let manifest = manifest::load(self, &path, &version, resumable).await?;
        self.0.source.preload(&manifest.piles().collect::<Vec<_>>()).await?;
        let fields = match &options.fields {
            Some(own) => own
                .as_ref()
                .map(|own| own.declared_in(path.inner.as_str(), Vec::new()))
                .transpose()?,
            None => Fields::from_records(version.schema.fields.clone())?,
        };
        let view = tokio::task::spawn_blocking(move || {
            let (manifest, by_pile) = (Arc::new(manifest), OnceLock::new());
            let (samples, selection, dropped_samples) = (None, None, 0);
            View { path, version, manifest, samples, selection, dropped_samples, by_pile }
                .choose(fields, &options)
        });
        let view: Result<View> = view.await?;
        Ok(Dataset {
            view: Arc::new(view?),
            fetcher: self.0.fetcher.clone(),
            _pin_renewal: pin_renewal,
        })
    }
}
