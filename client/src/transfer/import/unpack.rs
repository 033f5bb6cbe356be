//! Storing members in the order they come, and then links as copies.

use std::{collections::HashSet, io};

use futures::{StreamExt, stream};
use phdfs_common::{
    limits::{MAX_PILE_DATA_BYTES, MAX_PILE_ENTRIES},
    path::{InnerPath, StorePath, Tree, split_name},
    stored::{Change, FileRecord},
};

use super::{
    feed::{Feed, Item, member_error},
    links::Links,
};
use crate::{
    Error, ErrorKind, Fields, Report, Result,
    connection::Connection,
    error::Detail,
    layout::{Placed, stem},
    local_files::below,
    write::{Header, Hints, Ingest, Parts, Whole},
};

/// Small files wait until this much has gathered, so that the runs among them can be seen.
const PENDING_BYTES: usize = MAX_PILE_DATA_BYTES as usize;
const PENDING_FILES: usize = MAX_PILE_ENTRIES as usize;
const LINKS_AT_ONCE: usize = 4096;
const REMOVALS_AT_ONCE: usize = 32;

/// Turns the members of archives into files for the ingest loop.
pub(in crate::transfer) struct Unpacker {
    feed: Feed,
    /// Absent for `pack`. There a damaged archive is fatal, or a partial copy would look complete.
    cluster: Option<(Connection, Tree)>,
    pub ingest: Ingest,
    fields: Option<Fields>,
    links: Links,
    pending: Pending,
}

#[derive(Default)]
struct Pending {
    /// The number of the archive being read.
    archive: usize,
    /// The number of the first tar in the same file, if several were joined.
    first_in_file: usize,
    files: Vec<Whole>,
    bytes: usize,
    /// The directory of the last file that was packed.
    last_dir: Option<String>,
}

fn dir_of(path: &InnerPath) -> &str {
    split_name(path.as_str()).0
}

/// What the files that stay side by side have in common, and whether they are a sample.
fn unit<'a>(fields: Option<&'a Fields>, path: &'a InnerPath) -> ((&'a str, &'a str), bool) {
    let key = fields.and_then(|fields| fields.key(path.as_str()));
    (key.unwrap_or_else(|| stem(path.as_str())), key.is_some())
}

impl Unpacker {
    /// Hands all members to `ingest`.
    pub async fn run(
        feed: Feed,
        mut ingest: Ingest,
        fields: Option<Fields>,
        cluster: Option<(Connection, Tree)>,
    ) -> Result<Self> {
        ingest.ledger.has_repeats = true;
        let links = Links::new(feed.top.clone());
        let mut unpacker =
            Self { feed, cluster, ingest, fields, links, pending: Pending::default() };
        unpacker.store_all().await?;
        Ok(unpacker)
    }

    fn fail(&mut self, error: Error) -> Result<()> {
        if self.cluster.is_none() && error.kind() == ErrorKind::Io {
            return Err(error);
        }
        self.ingest.report.is_cut_short |= error.kind() == ErrorKind::Io;
        self.ingest.fail(error);
        Ok(())
    }

    async fn store_all(&mut self) -> Result<()> {
        while let Some(item) = self.feed.next().await? {
            match item {
                Item::File { path, attributes, size, first } => {
                    self.make_way(&path).await?;
                    self.ingest.progress.found(1, size);
                    let header =
                        Header { archive: self.pending.archive, ..Header::new(path, attributes) };
                    if first.len() as u64 == size {
                        self.hold(Whole::new(header, first)).await?;
                        continue;
                    }
                    self.pack_pending().await?;
                    let file = Parts { header, size, parts: self.feed.parts(first, size) };
                    // If it breaks off, the feed gives it again or says why.
                    self.ingest.store_large(Hints::default(), file, None).await?;
                }
                Item::Dir(path, attributes) => {
                    self.links.note_dir(path.as_str());
                    self.ingest.add_dir(path, attributes).await?;
                }
                Item::Link(path, link) if self.links.is_to_itself(&path, &link) => {}
                Item::Link(path, link) => {
                    self.make_way(&path).await?;
                    self.links.insert(path, link);
                }
                Item::Fields(_) => {}
                Item::Excluded => self.ingest.report.excluded += 1,
                Item::Litter => self.ingest.report.litter += 1,
                Item::Failed(error) => self.fail(error)?,
                Item::NextTar => {
                    self.pack_pending().await?;
                    let current = self.pending.archive;
                    self.feed.archives.insert(current, self.feed.archives[current].clone());
                    self.pending.archive += 1;
                }
                Item::Retracted => self.retract().await?,
                Item::EndOfArchive => {
                    self.pack_pending().await?;
                    self.pending.archive += 1;
                    self.pending.first_in_file = self.pending.archive;
                }
                Item::Part(_) | Item::Abandoned => return Err(Detail::Cancelled.into()),
            }
        }
        self.copy_links(self.links.wanted()).await
    }

    /// Removes what the archive being read has stored. A file that it left as it was stays.
    async fn retract(&mut self) -> Result<()> {
        use ErrorKind::{IsDirectory, NotDirectory, NotFound};
        let Some((connection, tree)) = &self.cluster else { return Ok(()) };
        (self.pending.files, self.pending.bytes) = (Vec::new(), 0);
        self.links.retract_from(self.pending.first_in_file);
        self.ingest.flush().await?;
        let remove = |(inner, size): (InnerPath, u64)| async move {
            let path = StorePath { tree: tree.clone(), inner };
            let delete = Change::Delete { path, recursive: false };
            connection.change(&tree.dataset, delete).await.map(|_| size)
        };
        let files = stream::iter(self.ingest.ledger.retract_from(self.pending.first_in_file));
        let mut removals = files.map(remove).buffer_unordered(REMOVALS_AT_ONCE).boxed();
        while let Some(removal) = removals.next().await {
            let report = &mut self.ingest.report;
            match removal {
                Ok(size) => {
                    report.files = report.files.saturating_sub(1);
                    report.bytes = report.bytes.saturating_sub(size);
                }
                // The commit refused this file, so there is nothing to remove.
                Err(error) if matches!(error.kind(), NotFound | IsDirectory | NotDirectory) => {}
                Err(error) => {
                    let why = format!(
                        "it is damaged, and the files stored from it, which may be wrong, could not \
                         all be removed ({error}); import a sound copy with --overwrite"
                    );
                    let archive = &self.feed.archives[self.pending.archive];
                    return Err(Error::local(archive, io::Error::other(why)));
                }
            }
        }
        Ok(())
    }

    /// Prepares for a member at `path`. Hard links to an earlier one keep the earlier contents.
    async fn make_way(&mut self, path: &InnerPath) -> Result<()> {
        if self.links.has_hard_links_to(path) {
            self.pack_pending().await?;
            if self.ingest.ledger.member(path).is_some() || self.links.get(path).is_some() {
                let links = self.links.take_hard_links_to(path);
                self.copy_links(links).await?;
            }
        }
        self.links.remove(path);
        self.links.note_dir(dir_of(path));
        Ok(())
    }

    /// Adds to the pending files. They are cut between directories if possible, else between units.
    async fn hold(&mut self, file: Whole) -> Result<()> {
        if let Some(last) = self.pending.files.last() {
            let (fields, last, next) = (self.fields.as_ref(), &last.header.path, &file.header.path);
            let piles =
                (self.pending.bytes / PENDING_BYTES).max(self.pending.files.len() / PENDING_FILES);
            let splits_no_unit = || unit(fields, last) != unit(fields, next);
            let is_due = match piles {
                0 => false,
                1 => dir_of(last) != dir_of(next) && splits_no_unit(),
                2 => splits_no_unit(),
                _ => true,
            };
            if is_due {
                self.pack_pending().await?;
            }
        }
        self.pending.bytes += file.contents.len();
        self.pending.files.push(file);
        Ok(())
    }

    /// Stores the pending files, with each directory and each unit as a run.
    async fn pack_pending(&mut self) -> Result<()> {
        let files = std::mem::take(&mut self.pending.files);
        self.pending.bytes = 0;
        let units: Vec<_> =
            files.iter().map(|f| (f, unit(self.fields.as_ref(), &f.header.path))).collect();
        let units: Vec<_> = units.chunk_by(|a, b| a.1 == b.1).collect();
        let bytes = |unit: &[(&Whole, _)]| unit.iter().map(|f| f.0.contents.len() as u64).sum();
        let mut hints = Vec::with_capacity(files.len());
        for run in units.chunk_by(|a, b| dir_of(&a[0].0.header.path) == dir_of(&b[0].0.header.path))
        {
            let (dir, first) = (dir_of(&run[0][0].0.header.path), hints.len());
            for unit in run {
                let (_, (_, is_sample)) = unit[0];
                let runs = [(0, 0), (unit.len(), bytes(unit))];
                hints.push(Hints { starts_group: is_sample, runs });
                hints.resize(hints.len() + unit.len() - 1, Hints::default());
            }
            if self.pending.last_dir.replace(dir.to_owned()).as_deref() != Some(dir) {
                hints[first].starts_group = true;
                hints[first].runs[0] =
                    (hints.len() - first, run.iter().map(|unit| bytes(unit)).sum());
            }
        }
        self.ingest.store_small(hints.into_iter().zip(files).collect()).await
    }

    /// The file that the link at `path` leads to, and its size.
    fn source(&self, path: &InnerPath) -> Result<(InnerPath, u64), &'static str> {
        let source = self.links.resolve(path)?;
        match self.ingest.ledger.member(&source) {
            Some(member) => Ok((source, member.size)),
            None if self.links.is_dir(&source) => Err("is a directory"),
            None if self.feed.filter.accepts(below(&self.feed.top, source.as_str())) => {
                Err("is not in the archive")
            }
            None => Err("is not among the included files"),
        }
    }

    fn fail_link(&mut self, path: &InnerPath, why: &str) {
        if let Some(link) = self.links.get(path) {
            let why = format!("it is a link to {:?}, which {why}", link.target);
            self.ingest.fail(self.member_error(link.archive, path, why));
        }
    }

    fn member_error(&self, archive: usize, path: &InnerPath, why: String) -> Error {
        member_error(self.feed.archives[archive].clone(), below(&self.feed.top, path.as_str()), why)
    }

    /// Stores each link as a copy of its file, which by now is only at the destination.
    async fn copy_links(&mut self, paths: Vec<InnerPath>) -> Result<()> {
        let mut copies = Vec::new();
        let mut met = HashSet::new();
        for path in paths.into_iter().filter(|path| met.insert(path.clone())) {
            match self.source(&path) {
                Ok((source, size)) => copies.push((path, source, size)),
                Err(why) => self.fail_link(&path, why),
            }
        }
        if let Err(cause) = self.feed.link_budget.spend(copies.iter().map(|copy| copy.2)) {
            let archive = self.links.get(&copies[0].0).map_or(0, |link| link.archive);
            self.fail(Error::local(&self.feed.archives[archive], cause))?;
            copies.drain(..).for_each(|(path, ..)| self.links.remove(&path));
        }
        if !copies.is_empty() {
            self.ingest.flush().await?;
        }
        for copies in copies.chunks(LINKS_AT_ONCE) {
            self.copy(copies).await?;
        }
        Ok(())
    }

    async fn copy(&mut self, copies: &[(InnerPath, InnerPath, u64)]) -> Result<()> {
        let both: Vec<_> =
            copies.iter().flat_map(|copy| [copy.0.clone(), copy.1.clone()]).collect();
        let stored = self.ingest.committed(&both).await?;
        let (mut files, mut placed, mut last_dir) = (Vec::new(), Vec::new(), None);
        for ((path, source, size), stored) in copies.iter().zip(stored.chunks(2)) {
            // On a second run the copy is there, and a later member may have replaced its source.
            let member = self.ingest.ledger.member(source);
            let is_right =
                |file: &&FileRecord| member.is_some_and(|own| own.has_contents_of(&(*file).into()));
            match (self.links.get(path), member, stored.iter().flatten().find(is_right).cloned()) {
                (Some(link), Some(member), Some(stored)) => {
                    let starts_group = last_dir.replace(dir_of(path)) != Some(dir_of(path));
                    let file = files.len() as u32;
                    placed.push(Placed { file, starts_group, runs: [0; 2] });
                    let header = Header::new(path.clone(), member.attributes);
                    files.push((Header { archive: link.archive, ..header }, stored));
                    self.ingest.progress.found(1, *size);
                }
                _ => self.fail_link(path, "could not be stored"),
            }
            self.links.remove(path);
        }
        self.pending.last_dir = None;
        self.ingest.copy(files, placed).await
    }

    pub async fn finish(mut self) -> Result<Report> {
        for (archive, path) in self.ingest.ledger.take_conflicts() {
            let name = self.feed.archives[archive].clone();
            let error = match self.ingest.ledger.source_of(&path) {
                Some(first) if self.cluster.is_none() => {
                    let why = format!("{:?} has it too", self.feed.archives[first]);
                    self.member_error(archive, &path, why)
                }
                _ => Detail::Importing { archive: name, cause: self.ingest.conflict(&path) }.into(),
            };
            self.ingest.fail(error);
        }
        self.ingest.finish().await
    }
}
