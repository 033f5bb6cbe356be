//! Making a target like its source, and deleting only what the source has really lost.

use std::{
    collections::BTreeMap,
    fs::DirEntry,
    io,
    path::{Path, PathBuf},
};

use derive_setters::Setters;
use phdfs_common::{
    path::{InnerPath, StorePath, split_name},
    stored::{Node, SchemaEdit},
    wire::Refusal,
};
use tokio::task::spawn_blocking;

use super::{
    compare::{Differences, Reading},
    copy::carried_schema,
    download::sync_to_folder,
    location::{Location, locate},
    side::{Item, Place, Side, Stored},
    update::{NOTHING_DELETED, Update},
};
use crate::{
    Error, Filter, PutOptions, Report, Result,
    connection::Connection,
    local_copy::StagedCopy,
    local_files::{below, join_below},
    transfer::{
        folder::on_file,
        plan::{all_fields, resolve_target, schema_update},
    },
};

/// How to sync.
#[derive(Clone, Debug, Default, Setters)]
pub struct SyncOptions {
    /// Also deletes what the source does not have.
    pub(super) delete: bool,
    /// Compares the contents of files of the same size, whatever their mtimes.
    checksum: bool,
    /// Changes nothing, and gives what would change as [`Report::planned`].
    #[setters(rename = "dry_run")]
    pub(super) is_dry_run: bool,
    /// Sets the filter and the progress, and how a stored target's new files are packed.
    pub(super) put: PutOptions,
}

impl SyncOptions {
    /// Reading a local file to compare it costs less than sending it. An object would be read twice.
    pub(super) fn reading(&self, source: &Place) -> Reading {
        match source {
            _ if self.checksum => Reading::Always,
            Place::Url(..) => Reading::Never,
            _ => Reading::IfMtimesDiffer,
        }
    }

    /// Pins a stored source. Nothing is deleted for being absent from a version that may lack files.
    pub(super) async fn pin(&self, connection: &Connection, source: &StorePath) -> Result<Stored> {
        let tree = Stored::pin(connection, source, None, true).await?;
        match tree.caveat.as_ref().filter(|_| self.delete) {
            Some(why) => {
                Err(Error::invalid(format!("source {source} for a sync that deletes"), why))
            }
            None => Ok(tree),
        }
    }

    /// Compares two sides, and keeps as extra only what is to be deleted.
    pub(super) async fn compare(
        &self,
        connection: &Connection,
        name: &str,
        source: Side,
        target: Side,
        top: &InnerPath,
    ) -> Result<Differences> {
        let (mut found, place) = (Differences::default(), source.place.clone());
        let choice = |item: &Item| item.is_taken(&self.put.filter, top);
        found.compare(connection, source, target, &choice, self.reading(&place)).await?;
        let loses_files = self.delete && found.extra.iter().any(|item| !item.is_dir());
        if loses_files && !found.report.failures.is_empty() {
            found.report.warnings.push(NOTHING_DELETED.into());
        } else if loses_files && found.source_files == 0 {
            let why = "it has no files, as if it were not mounted; `rm -r` deletes them all";
            return Err(Error::invalid(format!("source {name:?}"), why));
        }
        if !self.delete || !found.report.failures.is_empty() {
            found.extra.clear();
        }
        let Place::Folder(root, top) = place else { return Ok(found) };
        let filter = self.put.filter.clone();
        Ok(spawn_blocking(move || spare_empty_dirs(found, &root, &top, &filter)).await?)
    }
}

/// Whether `dir`, which `filter` knows as `path`, is a directory with no file below it that is taken.
fn looks_empty(dir: &Path, path: &str, filter: &Filter) -> bool {
    let is_left_out = |entry: io::Result<DirEntry>| {
        entry.is_ok_and(|entry| {
            let path = format!("{path}/{}", entry.file_name().to_string_lossy());
            match entry.path().is_dir() {
                true => !filter.accepts_dir(&path) || looks_empty(&entry.path(), &path, filter),
                false => !filter.accepts(&path),
            }
        })
    };
    dir.read_dir().is_ok_and(|mut entries| entries.all(is_left_out))
}

/// Keeps the files of a directory that is empty in the source, which is how a mount point looks
/// with nothing mounted.
fn spare_empty_dirs(
    mut found: Differences,
    root: &Path,
    top: &InnerPath,
    filter: &Filter,
) -> Differences {
    let mut losses = BTreeMap::<&str, u64>::new();
    for file in found.extra.iter().filter(|item| !item.is_dir()) {
        let dirs = file.key.match_indices('/').map(|(at, _)| &file.key[..at]);
        dirs.filter(|dir| dir.len() > top.as_str().len())
            .for_each(|dir| *losses.entry(dir).or_default() += 1);
    }
    let mut empty = Vec::new();
    for (dir, files) in losses {
        let local = join_below(root, top, dir);
        if looks_empty(&local, below(top, dir), filter) {
            let why = format!(
                "it has no files, as if it were not mounted, so the stored ones stay ({files}); remove it to delete them"
            );
            found.report.warnings.push(Error::local(local, io::Error::other(why)).to_string());
            empty.push(format!("{dir}/"));
        }
    }
    empty.sort_unstable();
    empty.dedup_by(|dir, above| dir.starts_with(above.as_str()));
    found.extra.retain(|item| {
        let before = empty[..empty.partition_point(|dir| *dir <= item.key)].last();
        before.is_none_or(|dir| !item.key.starts_with(dir))
    });
    found
}

/// What a dry run reports.
pub(super) fn forecast(found: Differences, top: &InnerPath) -> Report {
    let mut report = Report { planned: found.list(top), ..found.report };
    let sent = found.added.iter().chain(&found.changed).filter(|item| !item.is_dir());
    sent.for_each(|file| report.count_file(file.size));
    report.deleted = found.extra.iter().filter(|item| !item.is_dir()).count() as u64;
    report
}

/// A source that has been listed, and the stored path that it is to have.
struct Opened {
    side: Side,
    target: StorePath,
    is_dir: bool,
    stored: Option<(Stored, InnerPath)>,
}

async fn open(
    connection: &Connection,
    source: Location,
    target: &str,
    options: &SyncOptions,
) -> Result<Opened> {
    let put = &options.put;
    let land =
        async |name: PathBuf, is_dir| resolve_target(connection, &name, is_dir, target).await;
    Ok(match source {
        Location::Local(root) => {
            let own = root.clone();
            spawn_blocking(move || StagedCopy::refuse_as_folder(&own)).await??;
            let is_dir = on_file(root.clone(), |root| Ok(root.metadata()?.is_dir())).await?;
            let target = land(root.clone(), is_dir).await?;
            let side = Side::folder(root, target.inner.clone(), put.filter.clone(), false).await?;
            Opened { side, target, is_dir, stored: None }
        }
        Location::Url(address) => {
            let listed = Side::list_url(&address, false).await?;
            let is_dir = !listed.1.is_single();
            let target = land(address.path.into(), is_dir).await?;
            Opened {
                side: Side::url(listed, &target.inner, &put.filter)?,
                target,
                is_dir,
                stored: None,
            }
        }
        Location::Stored(path) => {
            let tree = options.pin(connection, &path).await?;
            let node = tree.node(connection, &path).await?;
            let is_dir = matches!(node, Node::Dir(_));
            let target = land(path.inner.as_str().into(), is_dir).await?;
            let side = Side::stored(&tree.scope, &path.inner, Some(node), &target.inner);
            Opened { side, target, is_dir, stored: Some((tree, path.inner)) }
        }
    })
}

pub(crate) async fn sync(
    connection: &Connection,
    source: &str,
    target: &str,
    options: SyncOptions,
) -> Result<Report> {
    let from = match locate(connection, source, target).await? {
        (Location::Stored(path), Location::Local(root)) => {
            return sync_to_folder(connection, &path, root, options).await;
        }
        (from, Location::Stored(path)) if path.tree.snapshot.is_none() => from,
        (_, Location::Stored(path)) => return Err(Refusal::ReadOnly(path.tree.to_string()).into()),
        _ => {
            return Err(Error::invalid(
                "target",
                "a sync writes to a dataset or a folder; `get` writes to S3",
            ));
        }
    };
    let PutOptions { write, layout, is_layout_chosen, fields, filter, progress } =
        options.put.clone();
    let identity = match &from {
        Location::Local(root) => {
            on_file(root.clone(), Path::canonicalize).await?.display().to_string()
        }
        Location::Url(address) => address.to_string(),
        Location::Stored(path) => path.to_string(),
    };
    let Opened { side, target, is_dir, stored } = open(connection, from, target, &options).await?;
    let present = Stored::present(connection, &target.tree.dataset).await?;
    let mut update = Update::new("sync", source, &target).resuming(identity);
    (update.reading, update.place) = (options.reading(&side.place), side.place.clone());
    let there = Side::at(connection, present.as_ref(), &target.inner).await?;
    let found = options.compare(connection, source, side, there, &target.inner).await?;
    if options.is_dry_run {
        return Ok(forecast(found, &target.inner));
    }
    update.may_displace = options.delete && filter.takes_all() && found.report.failures.is_empty();
    let known = present.as_ref().map(|tree| tree.version.schema.clone()).unwrap_or_default();
    let is_own = present
        .zip(stored.as_ref())
        .is_some_and(|(a, (b, _))| a.version.dataset == b.version.dataset);
    let has_files = found.source_files > 0;
    update.add(found, is_own)?;
    if let Some((tree, top)) = &stored {
        update.schema =
            is_dir.then(|| carried_schema(&tree.version.schema, top, &known, &target.inner));
    } else if has_files {
        let root = if is_dir { target.inner.as_str() } else { split_name(target.inner.as_str()).0 };
        let all = all_fields(&known, &root.to_owned().try_into()?, fields.as_ref())?;
        let (declared_in, chosen) =
            (fields.is_some().then_some(root), is_layout_chosen.then_some(&layout));
        let edit = |update| SchemaEdit { cleared: None, update };
        update.schema = schema_update(&known, all.as_ref(), declared_in, chosen).map(edit);
        update.packing = (all, layout);
    }
    update.publish(connection, write, progress).await
}
