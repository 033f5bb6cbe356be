//! Opening a staged copy.

use std::{path::Path, sync::Arc};

use phdfs_common::{path::StorePath, wire::Refusal};

use super::{Catalog, Dataset, OpenOptions, Origin, extent};
use crate::{
    Error, Fields, Result,
    fetch::Fetcher,
    local_copy::{Owners, SCHEME, StagedCopy},
};

impl Dataset {
    /// Opens the copy that [`Client::stage`](crate::Client::stage) or
    /// [`pack`](crate::staging::pack) made in `DIR`, as `file://DIR` or `file://DIR/directory`. It
    /// needs no cluster. Its [path](Dataset::path) is the one that was staged.
    pub async fn open_staged(url: &str, options: OpenOptions) -> Result<Self> {
        let Some(dir) = url.strip_prefix(SCHEME).filter(|dir| !dir.is_empty()) else {
            return Err(Error::invalid(format!("address {url:?}"), "write it as file://DIR"));
        };
        let dir = Path::new(dir).to_owned();
        tokio::task::spawn_blocking(move || Self::open_dir(&dir, options)).await?
    }

    /// The files that [`pack`](crate::staging::pack) could not read, and that this copy therefore
    /// lacks. Tell the user if there are any.
    pub fn missing_files(&self) -> u64 {
        match self.origin {
            Origin::Staged { missing_files, .. } => missing_files,
            Origin::Cluster { .. } => 0,
        }
    }

    fn open_dir(dir: &Path, mut options: OpenOptions) -> Result<Self> {
        let (StagedCopy { label, mut manifest, source }, below) = StagedCopy::find(dir)?;
        let mut path: StorePath = label.path.parse()?;
        if let Some(other) = options.version.filter(|&asked| asked != label.version.number) {
            let why = format!("{dir:?} holds version {} of {path}", label.version.number);
            return Err(Error::invalid(format!("version {other}"), why));
        }
        // A partition in runs was divided by such fields, and has only the files that they matched.
        options.is_case_sensitive = label.partition.as_ref().is_some_and(|own| !own.is_dealt());
        let fields = Fields::from_records(label.version.schema.fields.clone())?;
        let fields = fields.map(|fields| fields.case_sensitive(options.is_case_sensitive));
        let owners = label.partition.map(|own| Owners::new(own, &manifest, fields.as_ref()));
        let mut owners = owners.transpose()?;
        if !below.is_root() {
            path.inner = path.inner.join(below.as_str())?;
        }
        let (top, followed) = (path.inner.as_str(), options.fields_to_follow(&label.version)?);
        if !below.is_root() || (followed.is_none() && !extent::is_all_within(&manifest, top)) {
            let files;
            (manifest, files) = extent::narrow(&manifest, top, followed.as_ref())?
                .ok_or_else(|| Refusal::NotFound(format!("{SCHEME}{}", dir.display())))?;
            owners = owners.map(|owners| owners.narrow(&files));
        }
        let catalog =
            Arc::new(Catalog::of_files(path, label.version, manifest.into()).choose(&options)?);
        let origin = Origin::Staged { owners: owners.map(Arc::new), missing_files: label.failures };
        Self { catalog, fetcher: Fetcher::local(source), origin, share: None, splits: 0 }
            .of_own_node()
    }
}
