//! Storing the files of archives, without unpacking them to disk.
//!
//! Three threads overlap: one decompresses, one cuts the stream into members ([`feed`]), and the
//! caller's task packs them ([`store`]), with bounded queues between. Only names are kept to the
//! end, for duplicates ([`ledger`]) and links ([`links`]).
//!
//! A stream cannot be reordered, so members are packed as they come. If that is not the layout that
//! was asked for ([`fit`]), the import ends by repiling. That is judged by what is stored, not by
//! what this run sent, so a second run also finishes a repiling that was interrupted.

pub(super) mod feed;
mod fit;
mod ledger;
pub(super) mod links;
mod store;

use std::{collections::HashSet, sync::Arc};

use phdfs_common::{
    path::{InnerPath, StorePath},
    wire::change::Change,
};
use tokio::task::spawn_blocking;

use self::{
    feed::{Feed, Item},
    ledger::Ledger,
    links::Links,
    store::Store,
};
use super::{Archive, PutOptions, archive::LinkBudget, ingest::Ingest, plan::check_groups};
use crate::{
    Dataset, Error, ErrorKind, Filter, Layout, OpenOptions, RepileOptions, Report, Result,
    connection::Connection, repile::repile,
};

/// Reads the archives once for their names, so that a mistake in the groups stores nothing.
async fn check_groups_early(
    archives: Vec<Archive>,
    top: &InnerPath,
    filter: &Filter,
    layout: &Layout,
) -> Result<()> {
    let mut feed = Feed::start(archives, top.clone(), filter.clone())?;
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
    check_groups(layout, top, filter, |path| paths.contains(path)).map_err(|e| failure.unwrap_or(e))
}

/// Stores the members of `archives` below `target`.
pub(crate) async fn import(
    connection: &Connection,
    archives: Vec<Archive>,
    target: &str,
    options: PutOptions,
) -> Result<Report> {
    let PutOptions { write, layout, is_layout_chosen, fields, filter, progress } = options;
    let target: StorePath = target.parse()?;
    let names: Vec<_> = archives.iter().map(|archive| archive.name().to_owned()).collect();
    let (archives, copies) = spawn_blocking(move || {
        let copy = |one: &Archive| one.second_copy().map_err(|e| Error::local(one.name(), e));
        let copies: Result<Vec<_>> = archives.iter().map(copy).collect();
        copies.map(|copies| (archives, copies.into_iter().collect::<Option<Vec<_>>>()))
    })
    .await??;
    if let (Layout::Groups(_), Some(copies)) = (&layout, copies) {
        check_groups_early(copies, &target.inner, &filter, &layout).await?;
    }
    // What a damaged archive has stored can be taken back, but not what it has replaced.
    let archives: Vec<_> =
        archives.into_iter().map(|archive| archive.verified_first(write.overwrite)).collect();
    let link_budget = LinkBudget::new(&archives);
    let mut feed = Feed::start(archives, target.inner.clone(), filter.clone())?;
    // Naming something that is no archive leaves no empty dataset behind.
    if let ([_], [Item::Failed(error), Item::EndOfArchive]) = (&names[..], feed.peek().await?) {
        return Err(error.clone());
    }

    let ingest = Ingest::start(connection, &target, write.clone(), progress.clone()).await?;
    if !target.inner.is_root() {
        connection.namenodes.submit(Change::Mkdir { path: target.clone(), parents: true }).await?;
    }
    let declared_in = fields.is_some().then_some(target.inner.as_str());
    let fields = ingest.fields(&target.inner, fields.as_ref())?;
    let mut store = Store {
        connection: connection.clone(),
        target: target.clone(),
        ingest,
        fields: fields.clone(),
        filter,
        archives: names,
        ledger: Ledger::new(write.overwrite),
        links: Links::new(target.inner.clone()),
        link_budget,
        pending: Default::default(),
    };
    store.store_all(feed).await?;
    if let Some(fields) = &fields {
        store.ingest.report.warnings = fields.unmatched(declared_in, store.ledger.paths());
    }

    let mut must_repile = false;
    match is_in_place(connection, &mut store, &layout, write.pile_bytes).await? {
        Ok(is_in_place) => {
            must_repile = !is_in_place;
            let present = if is_in_place { &layout } else { &Layout::Dir };
            store
                .ingest
                .remember(fields.as_ref(), declared_in, is_layout_chosen.then_some(present))
                .await?;
        }
        Err(misfit) => store.ingest.fail(misfit),
    }
    let mut report = store.finish().await?;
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
    store: &mut Store,
    layout: &Layout,
    pile_bytes: usize,
) -> Result<Result<bool>> {
    if store.fields.is_none() && matches!(layout, Layout::Dir) {
        return Ok(Ok(true));
    }
    store.flush().await?;
    let Store { target, fields, filter, .. } = &*store;
    // The rest of a sample may lie in another directory.
    let opened = if fields.is_some() { target.tree.to_string() } else { target.to_string() };
    let options = OpenOptions::default().without_fields().brief(true);
    let dataset = Dataset::open(connection, &opened, options).await?;
    let (top, fields, filter) = (target.inner.clone(), fields.clone(), filter.clone());
    let layout = layout.clone();
    let check = move || {
        let manifest = dataset.manifest();
        check_groups(&layout, &top, &filter, |path| manifest.find(path).is_some())?;
        fit::is_in_place(manifest, &top, fields.as_ref(), &layout, pile_bytes as u64)
    };
    Ok(spawn_blocking(check).await?)
}
