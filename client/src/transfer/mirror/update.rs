//! Changing a dataset in one step: staging what differs, and publishing that.

use std::collections::{HashMap, HashSet};

use phdfs_common::{
    ids::DatasetId,
    path::{InnerPath, StorePath},
    stored::{
        Change, Commit, Condition, DatasetRecord, FileRecord, NewFile, OperationKind, SchemaEdit,
    },
    wire::{change::Outcome, namenode::Scope},
};
use tokio::task::spawn_blocking;

use super::{
    compare::{Differences, Reading},
    side::{Item, Place, Side},
};
use crate::{
    Error, Fields, Layout, Progress, Report, Result, WriteOptions, Writer,
    cluster::Pages,
    connection::{Connection, Operation},
    error::Detail,
    layout::{Placed, arrange, in_packed_order},
    transfer::plan::field_warnings,
    write::Ingest,
};

/// A commit of files that are in piles already ends at about this size.
const COMMIT_BYTES: usize = 1 << 20;

/// What is to be done to one dataset.
pub(super) struct Update {
    /// For the log.
    summary: String,
    /// That of the source. A run with the same one and the same target goes on from an earlier one.
    identity: String,
    pub target: StorePath,
    /// The files whose contents are at `place`, and directories.
    pub sends: Vec<Item>,
    pub place: Place,
    /// The files whose contents are in the dataset's own piles, and whether each counts as copied.
    pub links: Vec<(Item, bool)>,
    pub removals: Vec<InnerPath>,
    pub schema: Option<SchemaEdit>,
    /// How to pack files that are in no piles yet.
    pub packing: (Option<Fields>, Layout),
    pub reading: Reading,
    pub may_displace: bool,
    /// It counts the files that `removals` take.
    pub report: Report,
}

impl Update {
    pub fn new(verb: &str, source: impl ToString, target: &StorePath) -> Self {
        let (sends, links, removals, schema, packing, reading, report) = Default::default();
        let identity = format!("{verb} {}", source.to_string());
        let (summary, target, place) =
            (format!("{identity} {target}"), target.clone(), Place::Cluster);
        Self {
            summary,
            identity,
            target,
            sends,
            place,
            links,
            removals,
            schema,
            packing,
            reading,
            may_displace: false,
            report,
        }
    }

    /// Names the source in a way that does not depend on how it was typed.
    pub fn resuming(self, identity: String) -> Self {
        Self { identity, ..self }
    }

    /// Takes in what is added, changed and extra. With `is_own`, the source is the same dataset.
    pub fn add(&mut self, mut found: Differences, is_own: bool) -> Result<()> {
        self.removals.extend(found.removals()?);
        self.report.deleted += found.extra.iter().filter(|item| !item.is_dir()).count() as u64;
        self.report.merge(found.report);
        self.links.extend(found.retouched.into_iter().map(|file| (file, false)));
        for item in found.added.into_iter().chain(found.changed) {
            match is_own && !item.is_dir() {
                true => self.links.push((item, true)),
                false => self.sends.push(item),
            }
        }
        Ok(())
    }

    pub async fn publish(
        self,
        connection: &Connection,
        write: WriteOptions,
        progress: Progress,
    ) -> Result<Report> {
        let kind = OperationKind::Staged { may_displace: self.may_displace };
        let operation =
            Operation::new(connection, &self.summary, Some(&self.identity), &self.target, kind);
        let tree = self.target.tree.to_string();
        let (writer, dataset) =
            Writer::start(&operation.connection, &tree, write.overwrite(true)).await?;
        let published = self.run(&operation, Ingest::new(writer, progress), dataset).await;
        if published.is_err() {
            operation.give_up(true).await;
        }
        published
    }

    async fn run(
        mut self,
        operation: &Operation,
        mut ingest: Ingest,
        dataset: DatasetRecord,
    ) -> Result<Report> {
        let (connection, id) = (&operation.connection, dataset.current.dataset);
        self.resume(operation, id).await?;
        let (dirs, files): (Vec<_>, Vec<_>) = self.sends.into_iter().partition(Item::is_dir);
        for dir in dirs {
            ingest.add_dir(dir.inner()?, dir.attributes).await?;
        }
        ingest.progress.found(files.len() as u64, files.iter().map(|file| file.size).sum());
        let (list, (fields, layout)) = (self.place.list(connection, files.iter())?, self.packing);
        let is_piled = matches!(self.place, Place::Cluster);
        let order = move || {
            if is_piled {
                return Ok((as_packed(&files), Vec::new()));
            }
            let path = |file: usize| files[file].key.as_str();
            let placed = arrange(files.len(), path, fields.as_ref(), &layout)?;
            // A change to one of a sample's files leaves the others where they are.
            let is_new = dataset.space.files == 0;
            let warn = |fields| field_warnings(&fields, None, &placed, path);
            let warnings = fields.filter(|_| is_new).map(warn).unwrap_or_default();
            Result::<_>::Ok((placed, warnings))
        };
        let (placed, warnings) = spawn_blocking(order).await??;
        ingest.store(list, placed).await?;
        let mut report = self.report;
        report.warnings.extend(warnings);
        report.merge(ingest.finish().await?);
        report.merge(link(connection, id, self.links).await?);
        if !report.failures.is_empty() && report.deleted > 0 {
            report.warnings.push(NOTHING_DELETED.into());
            (report.deleted, self.removals) = (0, Vec::new());
        }
        operation.publish(&self.removals, self.schema).await.map(|()| report)
    }

    /// Leaves out of `sends` what an earlier run has staged, and unstages all that is not wanted now.
    async fn resume(&mut self, operation: &Operation, dataset: DatasetId) -> Result<()> {
        let (connection, top) = (&operation.connection, InnerPath::default());
        let scope = Scope::Stage { dataset, operation: operation.id };
        let mut first = Pages::new(scope.clone(), top.clone(), false);
        if first.next(&connection.namenodes).await?.is_none_or(|rows| rows.is_empty()) {
            return Ok(());
        }
        let staged =
            Side::stored(&scope, &top, connection.namenodes.find(&scope, &top).await?, &top);
        let (dirs, files): (Vec<_>, _) =
            std::mem::take(&mut self.sends).into_iter().partition(Item::is_dir);
        let above = |file: &Item| {
            file.key
                .match_indices('/')
                .map(|(at, _)| file.key[..=at].to_owned())
                .collect::<Vec<_>>()
        };
        let needed_dirs: HashSet<_> = files.iter().flat_map(above).chain([String::new()]).collect();
        let (mut left, wanted) = (Differences::default(), Side::again(self.place.clone(), files));
        left.compare(
            connection,
            wanted,
            staged,
            &|item| !needed_dirs.contains(&item.key),
            self.reading,
        )
        .await?;
        let mut stale = left.removals()?;
        stale.extend(left.changed.iter().map(Item::inner).collect::<Result<Vec<_>>>()?);
        operation.unstage(&stale).await?;
        self.report.already_there += left.report.already_there;
        self.links.extend(left.retouched.into_iter().map(|file| (file, false)));
        self.sends = [dirs, left.added, left.changed].into_iter().flatten().collect();
        Ok(())
    }
}

pub(super) const NOTHING_DELETED: &str = "nothing was deleted, because some files failed";

/// Keeps stored files in the order and the groups in which they were packed, whatever the layout.
fn as_packed(files: &[Item]) -> Vec<Placed> {
    let mut piles = HashMap::new();
    let place = |(file, item): (usize, &Item)| {
        let (record, next) = (item.record()?, piles.len());
        let first = record.pieces().first()?;
        let pile = *piles.entry(first.pile).or_insert(next);
        Some(((pile, record.group().start), first.entry, file as u32))
    };
    in_packed_order(files.iter().enumerate().filter_map(place).collect())
}

/// Stages more names for contents that the dataset has.
async fn link(
    connection: &Connection,
    dataset: DatasetId,
    links: Vec<(Item, bool)>,
) -> Result<Report> {
    let (mut report, mut links) = (Report::default(), links.into_iter().peekable());
    while links.peek().is_some() {
        let (mut files, mut sizes, mut bytes) = (Vec::new(), Vec::new(), 0);
        while let Some((item, is_counted)) = links.next_if(|_| bytes < COMMIT_BYTES) {
            let record = item.record().ok_or(Detail::Unexpected)?;
            bytes += 128 + item.key.len() + size_of_val(record.pieces());
            bytes += size_of_val(record.compression());
            sizes.push(is_counted.then_some(item.size));
            let record = FileRecord { attributes: item.attributes, ..record.clone() };
            files.push(NewFile { path: item.inner()?, record, condition: Condition::Overwrite });
        }
        let commit = Change::Commit(Commit { dataset, block: None, dirs: Vec::new(), files });
        let Outcome::Committed(committed) = connection.namenodes.submit(commit).await? else {
            return Err(Detail::Unexpected.into());
        };
        for (at, refusal) in committed.refused_files {
            sizes.get_mut(at as usize).ok_or(Detail::Unexpected)?.take();
            report.failures.push(Error::from(refusal));
        }
        sizes.into_iter().flatten().for_each(|size| report.count_file(size));
    }
    Ok(report)
}
