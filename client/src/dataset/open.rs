//! Opening a dataset: pin its version, load its manifest, form its samples.

use std::sync::Arc;

use derive_setters::Setters;
use futures::future::BoxFuture;
use phdfs_common::{
    path::{InnerPath, StorePath},
    stored::{Change, Version},
    transport::Role,
    wire::{
        Refusal,
        manifest::{FindKeepers, ManifestId},
    },
};

use super::{
    Catalog, Dataset, ManifestSource, Origin, Routes, extent,
    handover::{Handover, Opened},
};
use crate::{
    Fields, Filter, Result,
    cluster::Located,
    connection::{Connection, Pinned},
    local_copy::{CachedSource, SCHEME},
};

/// How to open a dataset.
#[derive(Clone, Debug, Default, Setters)]
#[setters(strip_option)]
pub struct OpenOptions {
    /// Opens an earlier version, which undo, a pin or a snapshot must still keep.
    pub(super) version: Option<u64>,
    #[setters(skip)]
    pub(super) fields: Option<Option<Fields>>,
    /// Forms samples only of the files that `filter` accepts. Its patterns start from the opened
    /// directory. Opening fails if there are files and it accepts none.
    pub(super) filter: Option<Filter>,
    #[setters(skip)]
    pub(super) keys: Option<Vec<String>>,
    /// Leaves out the samples that lack a required field, and the listed keys that name no sample,
    /// where that would be an error.
    pub(super) drop_incomplete: bool,
    /// Samples with two files for one field count as incomplete.
    #[setters(skip)]
    pub(super) drop_ambiguous: bool,
    /// Fails if there are files and the fields match none. By default that is an error only at or
    /// above a directory that declared fields, and any other opens as empty.
    #[setters(rename = "require_samples")]
    pub(super) requires_samples: bool,
    /// Extensions match only in their own letter case.
    #[setters(skip)]
    pub(super) is_case_sensitive: bool,
    /// Without fields, a directory still brings the files that the remembered fields would.
    #[setters(skip)]
    keeps_samples_whole: bool,
    #[setters(skip)]
    handover: Option<Arc<[u8]>>,
    /// For a reader that will not want this version again. The pin ends minutes after the dataset
    /// is dropped, where it would last for days, and neither manifest nor files are cached.
    #[setters(rename = "brief")]
    is_brief: bool,
    /// Bypasses the node cache.
    #[setters(rename = "uncached")]
    is_uncached: bool,
}

impl OpenOptions {
    /// Forms samples by these fields, in place of those that the dataset remembers. Their patterns
    /// start from the opened directory.
    pub fn fields(self, fields: Fields) -> Self {
        Self { fields: Some(Some(fields)), ..self }
    }

    /// Makes each file a sample, whatever fields the dataset remembers.
    pub fn without_fields(self) -> Self {
        Self { fields: Some(None), ..self }
    }

    /// Takes only the samples with these keys, in this order. A key may come more than once.
    pub fn keys(self, keys: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { keys: Some(keys.into_iter().map(Into::into).collect()), ..self }
    }

    /// Opens the [version](OpenOptions::version) that another process of this machine has open,
    /// from its [`Dataset::handover`], and so waits for no namenode. A handover that is old, or is
    /// of something else, is ignored.
    #[doc(hidden)]
    pub fn handover(self, handover: &[u8]) -> Self {
        Self { handover: Some(handover.into()), ..self }
    }

    pub(crate) fn keep_samples_whole(self, keeps_samples_whole: bool) -> Self {
        Self { keeps_samples_whole, ..self }
    }

    /// Whether forming the samples of `version` takes the path of every file.
    fn looks_at_all_files(&self, version: &Version) -> bool {
        let has_fields =
            self.fields.as_ref().map_or(!version.schema.fields.is_empty(), Option::is_some);
        has_fields || self.filter.is_some() || self.keys.is_some()
    }

    /// The fields by which a directory of `version` brings files that lie outside it. A caller's
    /// own fields start from that directory, and so bring none.
    pub(super) fn fields_to_follow(&self, version: &Version) -> Result<Option<Fields>> {
        if self.fields.is_some() && !self.keeps_samples_whole {
            return Ok(None);
        }
        let fields = Fields::from_records(version.schema.fields.clone())?;
        Ok(fields.map(|fields| fields.case_sensitive(self.is_case_sensitive)))
    }
}

impl Dataset {
    /// Opens a stored path, or a staged copy as `file://DIR`.
    pub(crate) fn open<'a>(
        connection: &'a Connection,
        path: &'a str,
        options: OpenOptions,
    ) -> BoxFuture<'a, Result<Self>> {
        Box::pin(async move {
            if path.starts_with(SCHEME) {
                return Ok(Self::open_staged(path, options).await?.through_connection(connection));
            }
            let path: StorePath = path.parse()?;
            let resumable = !options.is_brief;
            let handover = (options.handover.as_deref().zip(options.version))
                .and_then(|(bytes, version)| Handover::accept(bytes, connection, &path, version));
            let is_handed = handover.is_some();
            let (version, renew_every_ms, keepers) = match handover {
                Some(Handover { version, renew_every_ms, keepers, grant, .. }) => {
                    if let Some(grant) = grant {
                        connection.source.grants.adopt(version.dataset, grant);
                    }
                    (version, renew_every_ms, keepers)
                }
                None => {
                    let Pinned { version, renew_every_ms, .. } =
                        connection.pin(&path, options.version, resumable, resumable).await?;
                    let keepers = connection.namenodes.call(FindKeepers(version.dataset)).await?;
                    (version, renew_every_ms, keepers)
                }
            };
            let dataset = version.dataset;
            let renew = Change::RenewPin { dataset, version: version.number, resumable };
            let _pin_renewal = connection.namenodes.keep_renewing(renew, renew_every_ms);
            if connection.role == Role::User {
                connection.source.grants.get(dataset).await?;
            }

            let fields = options.fields_to_follow(&version)?;
            let beside = fields.iter().flat_map(|fields| fields.dirs_beside(path.inner.as_str()));
            // A directory that no valid path can name holds nothing.
            let beside = beside.filter_map(|dir| InnerPath::try_from(dir).ok());
            let id =
                ManifestId::new(&version, [path.inner.clone()].into_iter().chain(beside).collect());
            let is_wider = id.tops.len() > 1;
            let source = match resumable {
                true => ManifestSource::new(connection, id, &keepers.nodes),
                false => ManifestSource::brief(connection, id),
            };
            let missing = || Refusal::NotFound(path.to_string());
            let loaded = source.manifest().await.map_err(|error| match error.refusal() {
                Some(Refusal::NotFound(_)) => missing().into(),
                _ => error,
            })?;
            // The process that handed it over has kept this machine's table up to date.
            let table = match if is_handed { source.cached_places(None).await } else { None } {
                Some(table) => table,
                None => source.places(&loaded, keepers.placement).await?,
            };
            let routes = Routes::start(
                connection,
                &source,
                &loaded,
                Located::new(keepers, table),
                is_handed,
            );

            let config = connection.config.cache().filter(|_| resumable && !options.is_uncached);
            if is_wider || config.is_some() || options.looks_at_all_files(&version) {
                source.load_all(&loaded).await?;
            }
            let mut manifest = Arc::new(loaded.clone());
            if is_wider {
                let top = path.inner.clone();
                let narrow = move || extent::narrow(&manifest, top.as_str(), fields.as_ref());
                manifest =
                    Arc::new(tokio::task::spawn_blocking(narrow).await??.ok_or_else(missing)?.0);
            }
            let opened = Arc::new(Opened { _pin_renewal, renew_every_ms, loaded });
            let mut fetcher = connection.fetcher.clone();
            tokio::task::spawn_blocking(move || {
                let catalog =
                    Arc::new(Catalog::of_files(path, version, manifest).choose(&options)?);
                let open_cache = |config| CachedSource::open(config, &catalog.manifest, &fetcher);
                let cache = config.map(open_cache).transpose()?;
                if let Some(cache) = &cache {
                    fetcher.source = cache.clone();
                }
                let origin = Origin::Cluster { opened, routes, cache };
                Ok(Self { catalog, fetcher, origin, share: None, splits: 0 })
            })
            .await?
        })
    }
}
