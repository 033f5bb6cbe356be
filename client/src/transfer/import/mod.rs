//! Storing the files of archives, without unpacking them to disk.
//!
//! Three threads overlap: one decompresses, one cuts the stream into members ([`feed`]), and the
//! caller's task packs them ([`unpack`]), with bounded queues between. Only names are kept to the
//! end, for duplicates and links ([`links`]).
//!
//! A stream cannot be reordered, so members are packed as they come. If that is not the layout that
//! was asked for ([`fit`]), the import ends by repiling. That is judged by what is stored, not by
//! what this run sent, so a second run also finishes a repiling that was interrupted.

mod feed;
mod fit;
mod links;
mod sources;
mod unpack;

use std::{collections::HashSet, sync::Arc};

use phdfs_common::{
    path::{InnerPath, StorePath},
    stored::{Change, Schema},
};
use tokio::task::spawn_blocking;

pub(super) use self::{feed::Feed, sources::names, unpack::Unpacker};
use self::{feed::Item, sources::gather};
use super::{
    Archive, PutOptions,
    plan::{all_fields, check_groups, moved_fields, remember, upload},
};
use crate::{
    Dataset, Error, ErrorKind, Fields, Layout, OpenOptions, RepileOptions, Report, Result,
    connection::Connection, repile::repile, write::Ingest,
};

/// Reads the archives once for their names, so that a mistake in the groups stores nothing.
async fn check_groups_early(
    archives: Vec<Archive>,
    top: &InnerPath,
    options: &PutOptions,
) -> Result<()> {
    let mut feed = Feed::start(archives, top.clone(), options.filter.clone())?;
    let (mut paths, mut failure) = (HashSet::<String>::new(), None);
    while let Some(item) = feed.next().await? {
        match item {
            Item::File { path, .. } | Item::Link(path, _) => drop(paths.insert(path.into())),
            Item::Failed(error) if error.kind() == ErrorKind::Io => {
                failure = failure.or(Some(error))
            }
            _ => {}
        }
    }
    // Where an archive broke off, that is why paths are missing.
    check_groups(options, top, |path| paths.contains(path)).map_err(|e| failure.unwrap_or(e))
}

/// Stores the members of `archives` below `target`.
pub(crate) async fn import(
    connection: &Connection,
    archives: Vec<Archive>,
    target: &str,
    options: PutOptions,
) -> Result<Report> {
    let target: StorePath = target.parse()?;
    let archives = gather(archives).await?;
    let upload = upload(connection, "import", names(&archives), &options, &target, true).await?;
    upload.run(Box::pin(import_all(&upload.connection, archives, target, options))).await
}

async fn import_all(
    connection: &Connection,
    archives: Vec<Archive>,
    target: StorePath,
    options: PutOptions,
) -> Result<Report> {
    let PutOptions { write, layout, is_layout_chosen, fields, filter, progress } = options.clone();
    let (mut archives, copies) = spawn_blocking(move || {
        let copy = |one: &Archive| one.second_copy().map_err(|e| Error::local(&one.name, e));
        let copies: Result<Vec<_>> = archives.iter().map(copy).collect();
        copies.map(|copies| (archives, copies.into_iter().collect::<Option<Vec<_>>>()))
    })
    .await??;
    if let (Layout::Groups(_), Some(copies)) = (&layout, copies) {
        check_groups_early(copies, &target.inner, &options).await?;
    }
    // Files stored from a damaged archive can be removed again, but overwritten ones are lost.
    archives.iter_mut().for_each(|archive| archive.verifies_first = write.overwrite);
    let count = archives.len();
    let mut feed = Feed::start(archives, target.inner.clone(), filter)?;
    // Naming something that is no archive leaves no empty dataset behind.
    if let (1, [Item::Failed(error), Item::EndOfArchive]) = (count, feed.peek().await?) {
        return Err(error.clone());
    }

    let (ingest, mut dataset) =
        Ingest::start(connection, &target, write.clone(), progress.clone()).await?;
    if let (None, [Item::Fields(exported), ..]) = (&fields, feed.peek().await?) {
        let (schema, mut own) = (
            &mut dataset.current.schema,
            moved_fields(exported, &InnerPath::default(), &target.inner),
        );
        own.retain(|new| schema.fields.iter().all(|known| known.root != new.root));
        if !own.is_empty() {
            let update = Schema { fields: own, layout: schema.layout };
            schema.update(&update);
            Fields::from_records(schema.fields.clone())?;
            connection
                .namenodes
                .submit(Change::SetSchema { dataset: dataset.current.dataset, schema: update })
                .await?;
        }
    }
    if !target.inner.is_root() {
        connection.namenodes.submit(Change::Mkdir { path: target.clone(), parents: true }).await?;
    }
    let declared_in = fields.is_some().then_some(target.inner.as_str());
    let fields = all_fields(&dataset.current.schema, &target.inner, fields.as_ref())?;
    let cluster = Some((connection.clone(), target.tree.clone()));
    let mut unpacker = Unpacker::run(feed, ingest, fields.clone(), cluster).await?;
    let ingest = &mut unpacker.ingest;
    if let Some(fields) = &fields {
        ingest.report.warnings = fields.unmatched(declared_in, ingest.ledger.paths());
    }

    let mut fits = Ok(true);
    if fields.is_some() || !matches!(layout, Layout::Dir) {
        ingest.flush().await?;
        fits = is_in_place(connection, &target, fields.clone(), options).await?;
    }
    let must_repile = matches!(fits, Ok(false));
    match fits {
        Ok(_) => {
            let present = if must_repile { &Layout::Dir } else { &layout };
            let present = is_layout_chosen.then_some(present);
            remember(connection, &dataset.current, fields.as_ref(), declared_in, present).await?;
        }
        Err(misfit) => ingest.fail(misfit),
    }
    let mut report = unpacker.finish().await?;
    if must_repile {
        let layout = match layout {
            // Its paths have been checked, and a repiling would miss those that were excluded.
            Layout::Groups(own) => Layout::Groups(Arc::new(move |path: &str| own.group(path))),
            other => other,
        };
        let options = RepileOptions::default().layout(layout).write(write).progress(progress);
        report.failures.extend(repile(connection, &target.to_string(), options).await?.failures);
    }
    Ok(report)
}

/// The inner error says that the fields or groups do not fit the files.
async fn is_in_place(
    connection: &Connection,
    target: &StorePath,
    fields: Option<Fields>,
    options: PutOptions,
) -> Result<Result<bool>> {
    // The rest of a sample may lie in another directory.
    let opened = if fields.is_some() { target.tree.to_string() } else { target.to_string() };
    let brief = OpenOptions::default().without_fields().brief(true);
    let dataset = Dataset::open(connection, &opened, brief).await?;
    let top = target.inner.clone();
    let check = move || {
        let manifest = dataset.manifest();
        check_groups(&options, &top, |path| manifest.find(path).is_some())?;
        fit::is_in_place(manifest, &top, fields.as_ref(), &options)
    };
    Ok(spawn_blocking(check).await?)
}
