//! Storing members in the order they come, and then links as copies.

use std::{collections::HashSet, path::PathBuf};

use bytes::Bytes;
use futures::{StreamExt, stream};
use phdfs_common::{
    content_hash::{ContentHash, ContentHasher},
    limits::{MAX_PILE_DATA_BYTES, MAX_PILE_ENTRIES},
    path::{InnerPath, StorePath, split_name},
    wire::{
        Attributes, Node, Refusal,
        change::{Change, Condition},
    },
};

use super::{
    feed::{Feed, Item, member_error},
    ledger::{Ledger, Place, Summary},
    links::Links,
};
use crate::{
    Chunks, Error, ErrorKind, Fields, Filter, Report, Result,
    connection::Connection,
    error::Detail,
    layout::stem,
    local_files::below,
    transfer::{archive::LinkBudget, ingest::Ingest},
    write::Incoming,
};

/// Small files wait until this much has gathered, so that the runs among them can be seen.
const PENDING_BYTES: usize = MAX_PILE_DATA_BYTES as usize;
const PENDING_FILES: usize = MAX_PILE_ENTRIES as usize;
const LINKS_AT_ONCE: usize = 4096;
const REMOVALS_AT_ONCE: usize = 32;

struct Small {
    path: InnerPath,
    attributes: Attributes,
    contents: Bytes,
}

/// Where the rest of a large file comes from.
enum Rest<'a> {
    Archive(&'a mut Feed),
    Cluster(&'a mut Chunks),
}

impl Rest<'_> {
    /// Nothing if the archive has abandoned the file. The inner error ends only this file.
    async fn next(&mut self) -> Result<Option<Result<Bytes>>> {
        match self {
            Self::Archive(feed) => match feed.next().await? {
                Some(Item::Part(part)) => Ok(Some(Ok(part))),
                Some(Item::Abandoned) => Ok(None),
                _ => Err(Detail::Cancelled.into()),
            },
            Self::Cluster(chunks) => {
                Ok(Some(chunks.next().await.ok_or(Detail::Cancelled)?.map(|chunk| chunk.data)))
            }
        }
    }
}

pub(super) struct Store {
    pub connection: Connection,
    pub target: StorePath,
    pub ingest: Ingest,
    pub fields: Option<Fields>,
    pub filter: Filter,
    pub archives: Vec<PathBuf>,
    pub ledger: Ledger,
    pub links: Links,
    pub link_budget: LinkBudget,
    pub pending: Pending,
}

#[derive(Default)]
pub(super) struct Pending {
    /// The number of the archive being read.
    archive: usize,
    /// That of the first tar in the same file.
    first_in_file: usize,
    files: Vec<Small>,
    bytes: usize,
    /// The directory of the last file that was packed.
    last_dir: Option<String>,
}

fn dir_of(path: &InnerPath) -> &str {
    split_name(path.as_str()).0
}

fn summary(node: Option<Node>) -> Option<Summary> {
    let Some(Node::File(file)) = node else { return None };
    Some(Summary { size: file.size, hash: file.hash(), attributes: file.attributes })
}

/// What the files that stay side by side have in common, and whether they are a sample.
fn unit<'a>(fields: Option<&'a Fields>, path: &'a InnerPath) -> ((&'a str, &'a str), bool) {
    let key = fields.and_then(|fields| fields.key(path.as_str()));
    (key.unwrap_or_else(|| stem(path.as_str())), key.is_some())
}

impl Store {
    pub async fn store_all(&mut self, mut feed: Feed) -> Result<()> {
        while let Some(item) = feed.next().await? {
            match item {
                Item::File { path, attributes, size, first } => {
                    self.make_way(&path).await?;
                    self.ingest.progress.found(1, size);
                    if first.len() as u64 == size {
                        self.hold(Small { path, attributes, contents: first }).await?;
                    } else {
                        self.pack_pending().await?;
                        let stored = self.ingest.stored(std::slice::from_ref(&path), |_, _| true);
                        let stored = stored.await?.pop().flatten();
                        let place = self.ledger.place(self.pending.archive, &path, summary(stored));
                        let rest = Rest::Archive(&mut feed);
                        self.store_parts(path, place, attributes, size, first, rest).await?;
                    }
                }
                Item::Dir(path, attributes) => {
                    self.links.note_dir(path.as_str());
                    self.ingest.writer.add_inner_dir(path, attributes).await?;
                }
                Item::Link(path, link) if self.links.is_to_itself(&path, &link) => {}
                Item::Link(path, link) => {
                    self.make_way(&path).await?;
                    self.links.insert(path, link);
                }
                Item::Excluded => self.ingest.report.excluded += 1,
                Item::Litter => self.ingest.report.litter += 1,
                Item::Failed(error) => self.ingest.fail(error),
                Item::NextTar => {
                    self.pack_pending().await?;
                    let current = self.pending.archive;
                    self.archives.insert(current, self.archives[current].clone());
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
        (self.pending.files, self.pending.bytes) = (Vec::new(), 0);
        self.links.retract_from(self.pending.first_in_file);
        self.flush().await?;
        let (connection, tree) = (&self.connection, &self.target.tree);
        let remove = |(path, size): (InnerPath, u64)| async move {
            let path = StorePath { tree: tree.clone(), inner: path };
            connection
                .change(&tree.dataset, Change::Delete { path, recursive: false })
                .await
                .map(|_| size)
        };
        let files = stream::iter(self.ledger.retract_from(self.pending.first_in_file));
        let mut removals = files.map(remove).buffer_unordered(REMOVALS_AT_ONCE).boxed();
        while let Some(removal) = removals.next().await {
            let report = &mut self.ingest.report;
            match removal.map_err(|error| (error.kind(), error)) {
                Ok(size) => {
                    report.files = report.files.saturating_sub(1);
                    report.bytes = report.bytes.saturating_sub(size);
                }
                // It was refused its path in the first place.
                Err((
                    ErrorKind::NotFound | ErrorKind::IsDirectory | ErrorKind::NotDirectory,
                    _,
                )) => {}
                Err((_, error)) => {
                    let why = format!(
                        "it is damaged, and the files stored from it, which may be wrong, could not \
                         all be removed ({error}); import a sound copy with --overwrite"
                    );
                    return Err(Error::local(
                        &self.archives[self.pending.archive],
                        std::io::Error::other(why),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Prepares for a member at `path`. Hard links to an earlier one keep the earlier contents.
    async fn make_way(&mut self, path: &InnerPath) -> Result<()> {
        if self.links.has_hard_links_to(path) {
            self.pack_pending().await?;
            if self.ledger.member(path).is_some() || self.links.get(path).is_some() {
                let links = self.links.take_hard_links_to(path);
                self.copy_links(links).await?;
            }
        }
        self.links.remove(path);
        self.links.note_dir(dir_of(path));
        Ok(())
    }

    /// Adds to the pending files. They are cut between directories if possible, else between units.
    async fn hold(&mut self, file: Small) -> Result<()> {
        if let Some(last) = self.pending.files.last() {
            let fields = self.fields.as_ref();
            let piles =
                (self.pending.bytes / PENDING_BYTES).max(self.pending.files.len() / PENDING_FILES);
            let splits_no_unit = || unit(fields, &last.path) != unit(fields, &file.path);
            let is_due = match piles {
                0 => false,
                1 => dir_of(&last.path) != dir_of(&file.path) && splits_no_unit(),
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

    async fn pack_pending(&mut self) -> Result<()> {
        let (files, fields) = (std::mem::take(&mut self.pending.files), self.fields.clone());
        self.pending.bytes = 0;
        let paths: Vec<_> = files.iter().map(|file| file.path.clone()).collect();
        let mut stored = self.ingest.stored(&paths, |_, _| true).await?.into_iter();
        let unit_of = |file| unit(fields.as_ref(), file);
        let units: Vec<_> = files.iter().map(|file| (file, unit_of(&file.path))).collect();
        let units: Vec<_> = units.chunk_by(|a, b| a.1 == b.1).collect();
        let bytes = |unit: &[(&Small, _)]| unit.iter().map(|f| f.0.contents.len() as u64).sum();
        for run in units.chunk_by(|a, b| dir_of(&a[0].0.path) == dir_of(&b[0].0.path)) {
            let dir = dir_of(&run[0][0].0.path);
            if self.pending.last_dir.as_deref() != Some(dir) {
                self.pending.last_dir = Some(dir.to_owned());
                self.ingest.writer.start_group();
                let files = run.iter().map(|unit| unit.len()).sum();
                self.ingest.writer.keep_together(files, run.iter().map(|unit| bytes(unit)).sum());
            }
            for unit in run {
                let (_, (_, is_sample)) = unit[0];
                if is_sample {
                    self.ingest.writer.start_group();
                }
                if unit.len() > 1 {
                    self.ingest.writer.keep_together(unit.len(), bytes(unit));
                }
                for (file, _) in *unit {
                    self.store_small(file, summary(stored.next().flatten())).await?;
                }
            }
        }
        Ok(())
    }

    fn incoming(&mut self, path: InnerPath, place: Place, attributes: Attributes) -> Incoming {
        let condition = if place.may_replace { Condition::Overwrite } else { Condition::Absent };
        Incoming { condition, ..self.ingest.writer.incoming(path, attributes) }
    }

    fn record(&mut self, path: InnerPath, place: Place, member: Summary, sent: bool) {
        self.ingest.report.already_there +=
            u64::from(self.ledger.record(path, place, member, sent));
    }

    async fn store_small(&mut self, file: &Small, stored: Option<Summary>) -> Result<()> {
        let Small { ref path, attributes, ref contents } = *file;
        let (size, hash) = (contents.len() as u64, Some(ContentHash::of(contents)));
        let member = Summary { size, hash, attributes };
        let place = self.ledger.place(self.pending.archive, path, stored);
        if place.needs(&member) {
            let file = self.incoming(path.clone(), place, attributes);
            self.ingest.writer.add_incoming(file, contents, hash).await?;
        }
        self.record(path.clone(), place, member, place.needs(&member));
        self.ingest.progress.done(1, member.size);
        Ok(())
    }

    /// Its hash is known only afterwards, so it is sent wherever it could be needed.
    async fn store_parts(
        &mut self,
        path: InnerPath,
        place: Place,
        attributes: Attributes,
        size: u64,
        mut part: Bytes,
        mut rest: Rest<'_>,
    ) -> Result<()> {
        let file = self.incoming(path.clone(), place, attributes);
        let mut file = place.is_open().then(|| self.ingest.writer.create_incoming(file));
        let (mut hasher, mut unread) = (ContentHasher::default(), size);
        loop {
            hasher.update(&part);
            if let Some(file) = &mut file {
                file.write(&part).await?;
            }
            unread = unread.saturating_sub(part.len() as u64);
            self.ingest.progress.done(u64::from(unread == 0), part.len() as u64);
            if unread == 0 {
                break;
            }
            match rest.next().await? {
                Some(Ok(next)) => part = next,
                broken => {
                    self.ingest.progress.done(1, unread);
                    if let Some(Err(error)) = broken {
                        self.ingest.fail(error);
                    }
                    return Ok(());
                }
            }
        }
        if let Some(file) = file {
            file.finish().await?;
        }
        let member = Summary { size, hash: Some(hasher.finish()), attributes };
        self.record(path, place, member, place.is_open());
        Ok(())
    }

    /// The file that the link at `path` leads to.
    fn source(&self, path: &InnerPath) -> Result<(InnerPath, Summary), &'static str> {
        let source = self.links.resolve(path)?;
        match self.ledger.member(&source) {
            Some(member) => Ok((source, member)),
            None if self.links.is_dir(&source) => Err("is a directory"),
            None if self.filter.accepts(below(&self.target.inner, source.as_str())) => {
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
        member_error(self.archives[archive].clone(), below(&self.target.inner, path.as_str()), why)
    }

    /// Stores each link as a copy of its file, which by now is only in the cluster.
    async fn copy_links(&mut self, paths: Vec<InnerPath>) -> Result<()> {
        let mut copies = Vec::new();
        let mut met = HashSet::new();
        for path in paths.into_iter().filter(|path| met.insert(path.clone())) {
            match self.source(&path) {
                Ok((source, member)) => copies.push((path, source, member)),
                Err(why) => self.fail_link(&path, why),
            }
        }
        if let Err(cause) = self.link_budget.spend(copies.iter().map(|copy| copy.2.size)) {
            let archive = self.links.get(&copies[0].0).map_or(0, |link| link.archive);
            self.ingest.fail(Error::local(&self.archives[archive], cause));
            copies.drain(..).for_each(|(path, ..)| self.links.remove(&path));
        }
        if !copies.is_empty() {
            self.flush().await?;
        }
        for copies in copies.chunks(LINKS_AT_ONCE) {
            self.copy(copies).await?;
        }
        Ok(())
    }

    async fn copy(&mut self, copies: &[(InnerPath, InnerPath, Summary)]) -> Result<()> {
        let both = copies.iter().flat_map(|(path, source, _)| [path.clone(), source.clone()]);
        let (tree, both) = (&self.target.tree, both.collect::<Vec<_>>());
        let mut stored =
            self.connection.look_up_with_hashes(tree, &both, |_, _| true).await?.into_iter();
        let (mut needed, mut sources) = (Vec::new(), Vec::new());
        for (path, source, member) in copies {
            let [at_path, at_source] = [(); 2].map(|()| summary(stored.next().flatten()));
            let Some(link) = self.links.get(path) else { continue };
            let place = self.ledger.place(link.archive, path, at_path);
            if !place.needs(member) {
                self.record(path.clone(), place, *member, false);
            } else if at_source.is_some_and(|stored| stored.has_contents_of(member)) {
                self.ingest.progress.found(1, member.size);
                needed.push((path.clone(), place, *member));
                sources.push(self.target.tree.path_of(source.as_str()));
            } else {
                self.fail_link(path, "could not be stored");
            }
            self.links.remove(path);
        }
        let mut chunks = self.connection.stream_many(sources).await?;
        self.pending.last_dir = None;
        for (path, place, Summary { size, attributes, .. }) in needed {
            if self.pending.last_dir.as_deref() != Some(dir_of(&path)) {
                self.pending.last_dir = Some(dir_of(&path).to_owned());
                self.ingest.writer.start_group();
            }
            let mut rest = Rest::Cluster(&mut chunks);
            let first = rest.next().await?.ok_or(Detail::Cancelled)??;
            self.store_parts(path, place, attributes, size, first, rest).await?;
        }
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<()> {
        let flushed = self.ingest.writer.flush().await?;
        self.ingest.report.merge(flushed);
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Report> {
        for (archive, path) in self.ledger.conflicts() {
            let cause = Refusal::Differs(self.target.tree.path_of(path.as_str())).into();
            let archive = self.archives[*archive].clone();
            self.ingest.fail(Detail::Importing { archive, cause }.into());
        }
        self.ingest.finish().await
    }
}
