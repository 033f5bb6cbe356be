//! Copying between stored paths. Within a dataset only names are added.

use std::collections::{BTreeMap, HashMap, HashSet};

use derive_setters::Setters;
use phdfs_common::{
    path::{InnerPath, Label, StorePath, Tree, is_within},
    stored::{Node, Schema, SchemaEdit},
    wire::Refusal,
};

use super::{
    compare::Differences,
    side::{Item, Stored, in_present},
    update::Update,
};
use crate::{
    Dataset, Error, Filter, OpenOptions, Progress, Report, Result, WriteOptions,
    connection::Connection, local_files::below, transfer::plan::moved_fields,
};

/// How to copy stored files.
#[derive(Clone, Debug, Default, Setters)]
#[setters(strip_option)]
pub struct CopyOptions {
    /// Copies only some files, by patterns that start from each source.
    filter: Filter,
    /// Copies only the files of these samples of each source.
    keys: Option<Vec<String>>,
    /// Sets the replication of a new dataset, and the size of piles. Files are always overwritten.
    write: WriteOptions,
    /// Keeps `progress` up to date.
    progress: Progress,
}

/// What gives a copy of the directory `from` at `to` the fields that it had. A dataset takes the
/// source's layout if it has none.
pub(super) fn carried_schema(
    source: &Schema,
    from: &InnerPath,
    target: &Schema,
    to: &InnerPath,
) -> SchemaEdit {
    let update = Schema {
        fields: moved_fields(&source.fields, from, to),
        layout: target.layout.or(source.layout),
    };
    SchemaEdit { cleared: None, update }
}

/// The paths, from `source` on, of the files of the samples with these keys.
async fn files_of(
    connection: &Connection,
    source: &StorePath,
    version: u64,
    keys: &[String],
) -> Result<HashSet<String>> {
    let options = OpenOptions::default().version(version).keys(keys).brief(true);
    let dataset = Dataset::open(connection, &in_present(source).to_string(), options).await?;
    let files = (0..dataset.len()).flat_map(|sample| dataset.sample_files(sample));
    let relative = |(_, file)| match dataset.manifest().path(file) {
        path if is_within(path, source.inner.as_str()) => Ok(below(&source.inner, path).to_owned()),
        path => Err(Error::invalid(
            format!("source {source}"),
            format!("{path:?} belongs to a sample and lies outside it; copy a directory above"),
        )),
    };
    files.map(relative).collect()
}

type Pairs = Vec<(InnerPath, InnerPath)>;

/// Adds to `update` the copies from one tree. They stay pinned for as long as the result lives.
async fn plan(
    connection: &Connection,
    tree: Tree,
    pairs: Pairs,
    present: Option<&Stored>,
    update: &mut Update,
    options: &CopyOptions,
) -> Result<Stored> {
    let whole = |inner: &InnerPath| StorePath { tree: tree.clone(), inner: inner.clone() };
    let top = if let [(only, _)] = &pairs[..] { only.clone() } else { InnerPath::default() };
    let source = Stored::pin(connection, &whole(&top), None, true).await?;
    let mut chosen = Vec::new();
    if let Some(keys) = &options.keys {
        for (from, _) in &pairs {
            chosen.push(files_of(connection, &whole(from), source.version.number, keys).await?);
        }
    }
    let choice = |item: &Item, at: usize| {
        let to = &pairs[at].1;
        item.is_taken(&options.filter, to)
            && chosen.get(at).is_none_or(|files| files.contains(below(to, item.path())))
    };
    let mut found = Differences::default();
    let nodes = found.compare_paths(connection, &source, present, &pairs, &choice).await?;
    found.extra.clear();
    let known = present.map(|tree| tree.version.schema.clone()).unwrap_or_default();
    for ((from, to), node) in pairs.iter().zip(nodes) {
        if let Node::Dir(_) = node.ok_or_else(|| Refusal::NotFound(whole(from).to_string()))? {
            let carried = carried_schema(&source.version.schema, from, &known, to);
            match &mut update.schema {
                Some(edit) => edit.update.update(&carried.update),
                none => *none = Some(carried),
            }
        }
    }
    if found.source_files == 0 && found.report.excluded > 0 {
        return Err(Error::invalid(
            "choice of files",
            format!("it takes none of those in {}", whole(&top)),
        ));
    }
    update.add(found, present.is_some_and(|own| own.version.dataset == source.version.dataset))?;
    Ok(source)
}

pub(crate) async fn copy(
    connection: &Connection,
    pairs: Vec<(StorePath, StorePath)>,
    options: CopyOptions,
) -> Result<Report> {
    let mut by_target = BTreeMap::<Label, Vec<(StorePath, StorePath)>>::new();
    let mut taken = HashMap::new();
    for (from, to) in pairs {
        let refuse = |why: String| Err(Error::invalid(format!("copy of {from}"), why));
        if to.tree.snapshot.is_some() {
            return Err(Refusal::ReadOnly(to.tree.to_string()).into());
        } else if from.tree == to.tree && to.inner.starts_with(&from.inner) {
            return refuse(format!("{to} is itself, or inside it"));
        }
        match taken.insert(to.clone(), from.clone()) {
            Some(other) if other != from => {
                return refuse(format!("{other} would be copied to {to} too"));
            }
            Some(_) => {}
            None => by_target.entry(to.tree.dataset.clone()).or_default().push((from, to)),
        }
    }
    let mut report = Report::default();
    for (name, pairs) in by_target {
        let (present, mut update) = (
            Stored::present(connection, &name).await?,
            Update::new("cp", &pairs[0].0, &pairs[0].1),
        );
        let (mut by_source, mut pins) = (HashMap::<Tree, Pairs>::new(), Vec::new());
        for (from, to) in pairs {
            by_source.entry(from.tree).or_default().push((from.inner, to.inner));
        }
        for (tree, pairs) in by_source {
            pins.push(
                plan(connection, tree, pairs, present.as_ref(), &mut update, &options).await?,
            );
        }
        report.merge(
            update.publish(connection, options.write.clone(), options.progress.clone()).await?,
        );
    }
    Ok(report)
}
