//! Opening a dataset: pin its version, load its manifest, form its samples.

use std::sync::{Arc, OnceLock};

use phdfs_common::{
    path::StorePath,
    wire::change::{Change, Outcome},
};

use super::{Dataset, View};
use crate::{
    Client, Fields, Result,
    error::Detail,
    fields::SampleTable,
    manifest::{self, Manifest},
};

/// How to open a dataset.
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    version: Option<u64>,
    fields: Option<Option<Fields>>,
    drop_incomplete: bool,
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

    /// Leaves out the samples that lack a required field, where that would be an error.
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
        let fields = match options.fields {
            Some(own) => {
                own.map(|own| own.declared_in(path.inner.as_str(), Vec::new())).transpose()?
            }
            None => Fields::from_records(version.schema.fields.clone())?,
        };
        let view = tokio::task::spawn_blocking(move || {
            let (mut samples, mut dropped_samples) = (None, 0);
            if let Some(fields) = fields {
                let (table, dropped) =
                    complete_samples(&manifest, &fields, options.drop_incomplete)?;
                (samples, dropped_samples) = (Some((fields, table)), dropped);
            }
            let by_pile = OnceLock::new();
            Result::Ok(View { path, version, manifest, samples, dropped_samples, by_pile })
        });
        let view: Result<View> = view.await?;
        Ok(Dataset {
            view: Arc::new(view?),
            fetcher: self.0.fetcher.clone(),
            _pin_renewal: pin_renewal,
        })
    }
}

/// The samples that have all their required fields, and the number that do not.
fn complete_samples(
    manifest: &Manifest,
    fields: &Fields,
    drop_incomplete: bool,
) -> Result<(SampleTable, usize)> {
    let all = fields.samples(manifest.len(), |file| manifest.path(file))?;
    let mut complete = SampleTable::default();
    for (key, members) in (0..all.len()).map(|sample| all.get(sample)) {
        match fields.missing(members) {
            None => complete.push(key, members.iter().copied()),
            Some(_) if drop_incomplete => {}
            Some(field) => {
                return Err(
                    Detail::MissingField { key: key.into(), field: field.name().into() }.into()
                );
            }
        }
    }
    let dropped = all.len() - complete.len();
    Ok((complete, dropped))
}
