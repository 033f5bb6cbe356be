//! From a list of files that are to be put, to where they land and the order they are packed in.

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
};

use phdfs_common::{
    path::{InnerPath, StorePath, is_within, names_dir, split_name},
    stored::{Change, FieldRecord, Node, OperationKind, Schema, Version},
    wire::Refusal,
};
use tokio::task::spawn_blocking;

use super::PutOptions;
use crate::{
    Error, ErrorKind, Fields, Layout, Result,
    connection::{Connection, Operation},
    layout::{Placed, arrange},
    local_files::below,
    write::Ingest,
};

/// A put whose dataset exists, and knows of its fields and layout.
pub(super) struct Plan<T> {
    pub ingest: Ingest,
    /// By their paths below the dataset, each with what its source needs to read it.
    pub files: Vec<(InnerPath, T)>,
    pub placed: Vec<Placed>,
}

/// Warnings about files that do not fit `fields`. Those `declared_in` a directory are new.
pub(super) fn field_warnings<'a>(
    fields: &Fields,
    declared_in: Option<&str>,
    placed: &[Placed],
    path: impl Fn(usize) -> &'a str + Copy,
) -> Vec<String> {
    let path = |turn: &Placed| path(turn.file as usize);
    let mut warnings = fields.unmatched(declared_in, placed.iter().map(path));
    let units = placed.chunk_by(|_, next| next.runs[1] == 0);
    let mut partial = units
        .filter_map(|unit| Some((path(&unit[0]), fields.missing_among(unit.iter().map(path))?)));
    if let Some((path, field)) = partial.next() {
        warnings.push(format!(
            "{path:?} came without its {:?} (incomplete samples here: {}); if the rest is \
                 stored separately, `repile` brings them together",
            field.name(),
            partial.count() + 1
        ));
    }
    warnings
}

/// Fails if the layout names a file that neither `exists` nor was filtered out below `top`.
pub(super) fn check_groups(
    options: &PutOptions,
    top: &InnerPath,
    exists: impl Fn(&str) -> bool,
) -> Result<()> {
    let Layout::Groups(grouping) = &options.layout else { return Ok(()) };
    let is_excluded =
        |path: &str| path.starts_with(top.as_str()) && !options.filter.accepts(below(top, path));
    grouping.check(&|path| exists(path) || is_excluded(path))
}

/// The dataset's fields once `own`, which start from the directory `root`, are added to them.
pub(super) fn all_fields(
    schema: &Schema,
    root: &InnerPath,
    own: Option<&Fields>,
) -> Result<Option<Fields>> {
    let known = schema.fields.clone();
    match own {
        Some(own) => own.declared_in(root.as_str(), known).map(Some),
        None => Fields::from_records(known),
    }
}

/// What has the dataset remember a layout that was asked for, and those of `fields` that were
/// `declared_in` a directory. The others may have changed since they were read.
pub(super) fn schema_update(
    known: &Schema,
    fields: Option<&Fields>,
    declared_in: Option<&str>,
    layout: Option<&Layout>,
) -> Option<Schema> {
    let mut fields = fields.map(Fields::records).unwrap_or_default();
    fields.retain(|field| Some(field.root.as_str()) == declared_in);
    let layout = layout.map(Layout::record).or(known.layout);
    let schema = Schema { fields, layout: layout.or(Some(Layout::default().record())) };
    let mut updated = known.clone();
    updated.update(&schema);
    (updated != *known).then_some(schema)
}

/// Makes the [`schema_update`].
pub(super) async fn remember(
    connection: &Connection,
    current: &Version,
    fields: Option<&Fields>,
    declared_in: Option<&str>,
    layout: Option<&Layout>,
) -> Result<()> {
    if let Some(schema) = schema_update(&current.schema, fields, declared_in, layout) {
        let change = Change::SetSchema { dataset: current.dataset, schema };
        connection.namenodes.submit(change).await?;
    }
    Ok(())
}

/// Those of `fields` that were declared at or below `from`, as they are when that lands at `to`.
pub(super) fn moved_fields(
    fields: &[FieldRecord],
    from: &InnerPath,
    to: &InnerPath,
) -> Vec<FieldRecord> {
    let within = fields.iter().filter(|field| is_within(&field.root, from.as_str()));
    let moved = |field: &FieldRecord| {
        Some(FieldRecord { root: to.join(below(from, &field.root)).ok()?.into(), ..field.clone() })
    };
    within.filter_map(moved).collect()
}

/// The operation of a put or an import. A run with the same sources and filter takes over from it,
/// however their paths are spelt.
pub(super) async fn upload(
    connection: &Connection,
    verb: &str,
    sources: Vec<PathBuf>,
    options: &PutOptions,
    target: &StorePath,
    has_many: bool,
) -> Result<Operation> {
    let first = sources.first().map(|first| first.display().to_string()).unwrap_or_default();
    let more =
        if sources.len() > 1 { format!(" and {} more", sources.len() - 1) } else { String::new() };
    let real = |source: PathBuf| source.canonicalize().unwrap_or(source);
    let sources = spawn_blocking(move || sources.into_iter().map(real).collect::<Vec<_>>()).await?;
    let identity = format!("{sources:?} {}", options.filter.describe());
    let kind = if has_many { OperationKind::Upload } else { OperationKind::File };
    Ok(Operation::new(
        connection,
        &format!("{verb} {first}{more} {target}"),
        Some(&identity),
        target,
        kind,
    ))
}

async fn find(connection: &Connection, path: &StorePath) -> Result<Option<Node>> {
    match connection.node(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

/// The stored path that `source` itself will have, by the rules of `cp`.
pub(super) async fn resolve_target(
    connection: &Connection,
    source: &Path,
    is_dir: bool,
    target: &str,
) -> Result<StorePath> {
    let mut path: StorePath = target.parse()?;
    let stored = find(connection, &path).await?;
    // The nearest ancestor that exists must be a directory.
    let (mut nearest, mut found) = (path.clone(), stored.clone());
    while found.is_none()
        && let Some((parent, _)) = nearest.inner.split()
    {
        nearest.inner = parent.to_owned().try_into()?;
        found = find(connection, &nearest).await?;
    }
    if matches!(found, Some(Node::File(_))) && (is_dir || stored.is_none()) {
        return Err(Refusal::NotDirectory(nearest.to_string()).into());
    }
    let is_container = matches!(stored, Some(Node::Dir(_))) || names_dir(target);
    if !is_dir && (is_container || path.inner.is_root()) {
        let name = source.file_name().and_then(|name| name.to_str());
        let unnamed = || Error::local(source, io::Error::other("its name is not UTF-8"));
        path.inner = path.inner.join(name.ok_or_else(unnamed)?)?;
    }
    Ok(path)
}

/// Creates the dataset and orders `files`. Groups or fields that do not fit them fail before that.
pub(super) async fn plan<T: Send + 'static>(
    connection: &Connection,
    files: Vec<(InnerPath, T)>,
    is_dir: bool,
    target: &StorePath,
    options: PutOptions,
) -> Result<Plan<T>> {
    let PutOptions { write, layout, is_layout_chosen, fields, progress, .. } = options.clone();
    let root = if is_dir { target.inner.as_str() } else { split_name(target.inner.as_str()).0 };
    let declared = fields.as_ref().map(|own| own.declared_in(root, Vec::new())).transpose()?;
    let top = target.inner.clone();
    let checked = spawn_blocking(move || {
        if let Layout::Groups(_) = options.layout {
            let paths: HashSet<_> = files.iter().map(|(path, _)| path.as_str()).collect();
            check_groups(&options, &top, |path| paths.contains(path))?;
        }
        if let Some(fields) = declared {
            fields.samples(files.len(), |file| files[file].0.as_str())?;
        }
        Result::<_>::Ok(files)
    });
    let files = checked.await??;

    let (mut ingest, dataset) = Ingest::start(connection, target, write, progress).await?;
    let declared_in = fields.is_some().then_some(root);
    let fields =
        all_fields(&dataset.current.schema, &root.to_owned().try_into()?, fields.as_ref())?;
    let own = (fields.clone(), layout.clone(), declared_in.map(str::to_owned));
    let arranged = spawn_blocking(move || {
        let (fields, layout, declared_in) = own;
        let path = |file: usize| files[file].0.as_str();
        let placed = arrange(files.len(), path, fields.as_ref(), &layout)?;
        let warn = |fields| field_warnings(&fields, declared_in.as_deref(), &placed, path);
        let warnings = fields.filter(|_| is_dir).map(warn).unwrap_or_default();
        Result::<_>::Ok((files, placed, warnings))
    });
    let (files, placed, warnings) = arranged.await??;
    ingest.report.warnings = warnings;
    // Putting a single file does not change the layout that a dataset remembers.
    if is_dir || dataset.current.schema.layout.is_none() {
        let layout = is_layout_chosen.then_some(&layout);
        remember(connection, &dataset.current, fields.as_ref(), declared_in, layout).await?;
    }
    Ok(Plan { ingest, files, placed })
}
