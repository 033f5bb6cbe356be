//! Opening a staged copy.

use std::{io, ops::Range, path::Path, sync::Arc};

use phdfs_common::{
    clock::Timestamp,
    path::StorePath,
    wire::{Content, FileRecord, Node, Refusal},
};
use tokio::runtime::Handle;

use super::{Dataset, OpenOptions, Origin, View};
use crate::{
    Error, Fields, Result,
    config::default_memory_budget,
    manifest::{Builder, Manifest},
    prefetch::Fetcher,
    staging::{Copy, Owners, SCHEME},
};

impl Dataset {
    /// Opens the copy that [`Client::stage`](crate::Client::stage) or
    /// [`pack`](crate::staging::pack) made in `DIR`, as `file://DIR` or `file://DIR/directory`. It
    /// needs no cluster. Its [path](Dataset::path) is the one that was staged.
    pub async fn open_staged(url: &str, options: OpenOptions) -> Result<Self> {
        let Some(dir) = url.strip_prefix(SCHEME).filter(|dir| !dir.is_empty()) else {
            return Err(Error::invalid(format!("address {url:?}"), "write it as file://DIR"));
        };
        let (dir, runtime) = (Path::new(dir).to_owned(), Handle::current());
        tokio::task::spawn_blocking(move || Self::open_dir(&dir, &options, runtime)).await?
    }

    /// The files that [`pack`](crate::staging::pack) could not read, and that this copy therefore
    /// lacks. Tell the user if there are any.
    pub fn missing_files(&self) -> u64 {
        match self.origin {
            Origin::Staged { missing_files, .. } => missing_files,
            Origin::Cluster { .. } => 0,
        }
    }

    fn open_dir(dir: &Path, options: &OpenOptions, runtime: Handle) -> Result<Self> {
        let (Copy { label, mut manifest, source }, below) = Copy::find(dir)?;
        let mut path: StorePath = label.path.parse()?;
        if let Some(other) = options.version.filter(|&asked| asked != label.version.number) {
            let why = format!("{dir:?} holds version {} of {path}", label.version.number);
            return Err(Error::invalid(format!("version {other}"), why));
        }
        let fields = Fields::from_records(label.version.schema.fields.clone())?;
        let owners = label.partition.map(|own| Owners::new(own, &manifest, fields.as_ref()));
        let mut owners = owners.transpose()?;
        if !below.is_root() {
            path.inner = path.inner.join(below.as_str())?;
            let scratch = std::env::temp_dir();
            let narrowed = narrow(&manifest, path.inner.as_str(), &scratch);
            let files;
            (manifest, files) = (narrowed.map_err(|cause| Error::local(scratch, cause))?)
                .ok_or_else(|| Refusal::NotFound(format!("{SCHEME}{}", dir.display())))?;
            owners = owners.map(|owners| owners.narrow(files));
        }
        let fetcher = Fetcher {
            source,
            runtime,
            budget_bytes: default_memory_budget().as_u64() as usize,
            // The kernel reads ahead.
            guess_bytes: 0,
            counters: Arc::default(),
            trace: None,
        };
        let view = Arc::new(View::of_files(path, label.version, manifest).choose(options)?);
        let origin = Origin::Staged { owners: owners.map(Arc::new), missing_files: label.failures };
        Self { view, fetcher, origin, share: None }.of_own_node()
    }
}

/// The manifest of what is at and below `top`, if anything is, and the numbers its files had.
fn narrow(
    whole: &Manifest,
    top: &str,
    scratch: &Path,
) -> io::Result<Option<(Manifest, Range<usize>)>> {
    let prefix = format!("{top}/");
    let is_inside = |path: &str| path == top || path.starts_with(&prefix);
    let mut builder = Builder::new(scratch)?;
    let mut dirs = whole.dirs().filter(|(path, _)| is_inside(path)).peekable();
    let first = (0..whole.len()).find(|&file| is_inside(whole.path(file)));
    if first.is_none() && dirs.peek().is_none() {
        return Ok(None);
    }
    dirs.try_for_each(|(path, own)| builder.extend("", &[(path.to_owned(), Node::Dir(own))]))?;
    let mut files = first.map_or(0..0, |first| first..first);
    while first.is_some() && files.end < whole.len() && is_inside(whole.path(files.end)) {
        let record = whole.file(files.end);
        let (pieces, hash) = (whole.pieces(&record).collect(), whole.hash(files.end));
        let content = Content::Piled { pieces, group: 0..1, hash };
        let (size, crc, attributes) = (record.size, record.crc, record.attributes);
        let file = FileRecord { size, crc, attributes, written: Timestamp(0), content };
        builder.extend("", &[(whole.path(files.end).to_owned(), Node::File(file))])?;
        files.end += 1;
    }
    let mut file = tempfile::tempfile_in(scratch)?;
    builder.finish(&mut file)?;
    Ok(Some((Manifest::open(&file)?, files)))
}
