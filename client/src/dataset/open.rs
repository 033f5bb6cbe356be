//! Opening a dataset: pin its version, load its manifest, form its samples.

use std::sync::Arc;

use phdfs_common::{
    path::StorePath,
    transport::Role,
    wire::change::{Change, Outcome},
};

use super::{Dataset, Origin, View};
use crate::{
    Client, Fields, Filter, Result,
    error::Detail,
    manifest,
    staging::{CachedSource, SCHEME},
};

/// How to open a dataset.
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    pub(super) version: Option<u64>,
    pub(super) fields: Option<Option<Fields>>,
    pub(super) filter: Option<Filter>,
    pub(super) keys: Option<Vec<String>>,
    pub(super) drop_incomplete: bool,
    /// Samples with two files for one field count as incomplete.
    pub(super) drop_ambiguous: bool,
    is_brief: bool,
    is_uncached: bool,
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
    /// directory. Opening fails if there are files and it accepts none.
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
    /// is dropped, where it would last for days, and neither manifest nor files are cached.
    pub fn brief(self, is_brief: bool) -> Self {
        Self { is_brief, ..self }
    }

    /// Passes by the node cache.
    pub fn uncached(self, is_uncached: bool) -> Self {
        Self { is_uncached, ..self }
    }
}

impl Client {
    /// Opens a dataset, a snapshot, or a directory of either, or a staged copy as `file://DIR`.
    pub async fn open(&self, path: &str) -> Result<Dataset> {
        self.open_with(path, OpenOptions::default()).await
    }

    /// Opens a dataset with options.
    pub async fn open_with(&self, path: &str, options: OpenOptions) -> Result<Dataset> {
        if path.starts_with(SCHEME) {
            return Ok(Dataset::open_staged(path, options).await?.through(self));
        }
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

        if self.0.role == Role::User {
            self.0.source.grants.get(version.dataset).await?;
        }
        let manifest = manifest::load(self, &path, &version, resumable).await?;
        self.0.source.preload(&manifest.piles().collect::<Vec<_>>()).await?;
        let config = self.0.config.cache().filter(|_| resumable && !options.is_uncached);
        let mut fetcher = self.0.fetcher.clone();
        tokio::task::spawn_blocking(move || {
            let view = Arc::new(View::of_files(path, version, manifest).choose(&options)?);
            let cache = config.map(|config| CachedSource::open(config, &view.manifest, &fetcher));
            let cache = cache.transpose()?;
            if let Some(cache) = &cache {
                fetcher.source = cache.clone();
            }
            let origin = Origin::Cluster { _pin_renewal: pin_renewal, cache };
            Ok(Dataset { view, fetcher, origin, share: None })
        })
        .await?
    }
}
