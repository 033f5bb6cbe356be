//! Rebuilding the namespace from the indexes that blocks carry.
//!
//! Each block that the namenode does not know is read for its names, and its files are linked. Of
//! two writes of one path the namenode sets the earlier aside, so the order of blocks does not matter.
//! A file of several pieces waits for the end. Whatever cannot take its path is kept under another,
//! and only then does the namenode go back to deleting.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use phdfs_common::{
    checksum::crc32c_joined,
    format::{BlockHeader, EntryName, PlacedPile, ReadAt, Salvage},
    ids::{BlockId, DatasetId, FileId, PileId},
    path::{InnerPath, LOST_AND_FOUND, Label, StorePath, split_name},
    stored::{
        Adoption, Attributes, Change, Commit, CompletedUpload, Condition, Content, FilePiece,
        FileRecord, NewFile, NewPile, Node, ObjectChange, ObjectKey, part_path,
    },
    transport::RemoteBlock,
    wire::{
        Refusal,
        change::{Committed, Outcome},
        namenode::Scope,
    },
};

use super::{check, status, strays};
use crate::{
    DatanodeStatus, Error, ErrorKind, Metadata, Progress, Result, WriteOptions, Writer,
    connection::Connection, error::Detail,
};

/// What a recovery found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use = "what could not be recovered is named only here"]
pub struct Recovered {
    /// The blocks that were taken in.
    pub blocks: u64,
    /// The datasets that they went to.
    pub datasets: BTreeSet<String>,
    /// The blocks and piles that could not be read, and the files that are not at their own paths.
    pub failures: Vec<Error>,
    /// The earlier writes of paths that were written more than once. They are kept in their
    /// dataset's `lost+found/earlier/`.
    pub earlier_writes: u64,
    /// Why the recovery was left open, if it was. It can be run again.
    pub unfinished: Option<String>,
}

/// What a block says of itself.
struct BlockIndex {
    header: BlockHeader,
    has_sound_header: bool,
    piles: Vec<(NewPile, Vec<(EntryName, FilePiece)>)>,
    failures: Vec<Error>,
}

/// Takes each part from the first of `replicas` on which it is sound. They read `remotes`. Blocks.
fn read_index(
    block: BlockId,
    replicas: &[&dyn ReadAt],
    remotes: &[RemoteBlock],
    is_forced: bool,
) -> Result<BlockIndex> {
    let bad = |cause: String| Error::from(Refusal::BadBlock { block, cause });
    let salvage = Salvage::of(replicas, block).map_err(|cause| bad(cause.to_string()))?;
    let (directory, mut piles, mut failures) = (&salvage.directory, Vec::new(), Vec::new());
    if let Some(damage) = &salvage.damage {
        if directory.piles.is_empty() {
            return Err(bad(damage.to_string()));
        }
        failures.push(bad(format!(
            "{damage}, so some of its files may be lost or in {LOST_AND_FOUND}"
        )));
    }
    for (number, placed @ PlacedPile { shape, .. }) in directory.piles.iter().enumerate() {
        let table = match salvage.table(replicas, placed) {
            Ok(table) => table,
            Err(cause) => {
                failures.push(bad(format!("pile {}: {cause}", shape.id)));
                continue;
            }
        };
        let (id, data_len, entries) = (shape.id, shape.data_len, shape.entries);
        let (names, damage) = salvage.names(replicas, placed, &table);
        let unnamed =
            |cause| bad(format!("pile {id}: {cause}; its files are in {LOST_AND_FOUND}/{id}"));
        failures.extend(damage.map(unnamed));
        let next = directory.piles.get(number + 1).map_or(PileId(0), |next| next.shape.id);
        let pile = NewPile { id, data_len, entries, next, is_awaited: true };
        piles.push((pile, table.file_pieces(id, names)));
    }
    // A block is taken in only once, and a datanode that did not answer may have what is missing.
    let outage = remotes.iter().find_map(RemoteBlock::outage);
    if let Some(outage) = outage.filter(|_| !failures.is_empty() && !is_forced) {
        return Err(bad(outage.to_owned()));
    }
    let (header, has_sound_header) = (directory.header.clone(), salvage.has_sound_header);
    Ok(BlockIndex { header, has_sound_header, piles, failures })
}

/// Where the files of one original dataset go.
#[derive(Clone)]
struct Home {
    /// The dataset that their blocks name.
    origin: DatasetId,
    dataset: DatasetId,
    name: Label,
    dir: InnerPath,
    /// The dataset's writers are to compress.
    compresses: bool,
}

/// A file, or as many of its pieces as have been found.
#[derive(Clone)]
struct FoundFile {
    name: EntryName,
    pieces: BTreeMap<u64, FilePiece>,
    group: std::ops::Range<u32>,
}

impl FoundFile {
    fn is_whole(&self) -> bool {
        let end = self.pieces.iter().try_fold(0, |end, (&offset, piece)| {
            (offset == end).then_some(end + u64::from(piece.size()))
        });
        end.is_some() && end == self.name.file_size
    }

    /// The upload whose parts have this file's bytes, unless it has been written whole since.
    fn upload(&self) -> Option<&CompletedUpload> {
        let is_only_named = self.pieces.values().all(|piece| piece.size() == 0);
        self.name.object.as_ref()?.upload.as_ref().filter(|_| is_only_named)
    }

    fn file(&self, path: InnerPath, pieces: Vec<FilePiece>) -> NewFile {
        let hash = self.name.hash.filter(|_| self.is_whole());
        let object = self.name.object.clone().filter(|_| self.is_whole());
        let record = FileRecord {
            size: pieces.iter().map(|piece| u64::from(piece.size())).sum(),
            crc: crc32c_joined(pieces.iter().map(|piece| (piece.crc(), piece.size()))),
            attributes: self.name.attributes,
            written: self.name.written,
            content: Content::piled(&pieces, self.group.clone(), hash, object),
        };
        NewFile { path, record, condition: Condition::Newer }
    }

    fn at_own_path(&self, home: &Home) -> Option<NewFile> {
        let path = home.dir.join(self.name.path.as_str()).ok().filter(|_| self.is_whole())?;
        Some(self.file(path, self.pieces.values().copied().collect()))
    }
}

struct Recovery<'a> {
    connection: &'a Connection,
    homes: HashMap<DatasetId, Home>,
    /// The files that span blocks, or were refused their paths.
    waiting: HashMap<FileId, (Home, FoundFile)>,
    /// Pieces in blocks that belong to a restored dataset. A file that was half written when the
    /// backup was taken has its start there.
    starts: HashMap<FileId, BTreeMap<u64, FilePiece>>,
    recovered: Recovered,
}

impl Recovery<'_> {
    async fn home(&mut self, header: BlockHeader) -> Result<Home> {
        if let Some(home) = self.homes.get(&header.dataset) {
            return Ok(home.clone());
        }
        let change =
            Change::RecoverDataset { id: header.dataset, name: header.dataset_name.clone() };
        let Outcome::Dataset { record, compresses, .. } =
            self.connection.namenodes.submit(change).await?
        else {
            return Err(Detail::Unexpected.into());
        };
        let dataset = record.current.dataset;
        let dir = if dataset == header.dataset { "" } else { header.dataset_name.as_str() };
        self.recovered.datasets.insert(format!("/{}", record.name));
        let home = Home {
            origin: header.dataset,
            dataset,
            name: record.name,
            dir: dir.to_owned().try_into()?,
            compresses,
        };
        Ok(self.homes.entry(header.dataset).or_insert(home).clone())
    }

    /// Has a dataset go on compressing. Only its blocks tell that it did.
    async fn resume_compression(&mut self, home: &Home) -> Result<()> {
        if !home.compresses && home.dataset == home.origin {
            let change = Change::SetCompression { dataset: home.dataset, is_on: true };
            self.connection.namenodes.submit(change).await?;
            self.homes.insert(home.origin, Home { compresses: true, ..home.clone() });
        }
        Ok(())
    }

    async fn commit(&mut self, home: &Home, change: Change) -> Result<Committed> {
        match self.connection.change(&home.name, change).await? {
            Outcome::Committed(committed) => {
                self.recovered.earlier_writes += u64::from(committed.set_aside);
                Ok(committed)
            }
            _ => Err(Detail::Unexpected.into()),
        }
    }

    async fn adopt(&mut self, block: BlockId, replicas: u8, index: BlockIndex) -> Result<()> {
        self.recovered.failures.extend(index.failures);
        if index.piles.is_empty() {
            return Ok(());
        }
        let home = self.home(index.header).await?;
        let mut pieces = index.piles.iter().flat_map(|(_, entries)| entries);
        if pieces.any(|(_, piece)| piece.compression.is_some()) {
            self.resume_compression(&home).await?;
        }
        let (mut piles, mut files) = (Vec::new(), Vec::new());
        // `linked` runs parallel to `files`. What is in `later` waits for the end of the recovery.
        let (mut linked, mut later) = (Vec::new(), Vec::new());
        for (pile, entries) in index.piles {
            piles.push(pile);
            for run in entries.chunk_by(|a, b| a.0.group == b.0.group) {
                let group = run[0].1.stored.entry..run[run.len() - 1].1.stored.entry + 1;
                for (name, piece) in run {
                    let pieces = BTreeMap::from([(name.piece_offset, *piece)]);
                    let found = FoundFile { name: name.clone(), pieces, group: group.clone() };
                    let file = found.at_own_path(&home);
                    if file.is_some() { &mut linked } else { &mut later }.push(found);
                    files.extend(file);
                }
            }
        }
        let adoption = Adoption { dataset: home.dataset, block, piles, replicas, files };
        let committed = match self.commit(&home, Change::Adopt(adoption)).await {
            // Another block has the same piles, and this one is left as it is. Or it was deleted,
            // and only a leftover stripe names it.
            Err(error)
                if matches!(error.refusal(), Some(Refusal::Exists(_) | Refusal::NotFound(_))) =>
            {
                return Ok(());
            }
            Err(error) if matches!(error.refusal(), Some(Refusal::Moved(_))) => {
                for found in later {
                    self.starts.entry(found.name.file).or_default().extend(found.pieces);
                }
                return Ok(());
            }
            committed => committed?,
        };
        self.recovered.blocks += 1;
        let refused = committed.refused_files.iter().map(|(at, _)| *at as usize);
        later.extend(refused.filter_map(|at| linked.get(at).cloned()));
        for mut found in later {
            if let Some((_, known)) = self.waiting.remove(&found.name.file) {
                found.name.file_size = found.name.file_size.or(known.name.file_size);
                found.name.hash = found.name.hash.or(known.name.hash);
                found.name.object = found.name.object.or(known.name.object);
                found.pieces.extend(known.pieces);
                found.group = 0..1;
            }
            self.waiting.insert(found.name.file, (home.clone(), found));
        }
        Ok(())
    }

    /// Links files, and says whether all were taken.
    async fn link(&mut self, home: &Home, files: Vec<NewFile>) -> Result<Result<(), Refusal>> {
        let commit = Commit { dataset: home.dataset, block: None, dirs: Vec::new(), files };
        let refused = self.commit(home, Change::Commit(commit)).await?.refused_files;
        Ok(refused.into_iter().next().map_or(Ok(()), |(_, refusal)| Err(refusal)))
    }

    /// Writes a file anew, since a dataset cannot point into another's piles.
    async fn copy(&self, home: &Home, found: &FoundFile) -> Result<()> {
        let own = home.dir.join(found.name.path.as_str())?;
        let dataset = format!("/{}", home.name);
        let stored = StorePath { tree: home.name.clone().into(), inner: own.clone() };
        let path = match self.connection.node(&stored).await {
            Err(error) if error.kind() == ErrorKind::NotFound => own.as_str().to_owned(),
            _ => format!("{LOST_AND_FOUND}/{}/{}", found.name.file, split_name(own.as_str()).1),
        };
        let Attributes { mtime, mode } = found.name.attributes;
        let (mut writer, _) =
            Writer::start(self.connection, &dataset, WriteOptions::default()).await?;
        let mut file = writer.create(&path, Metadata::default().mtime(mtime.into()).mode(mode))?;
        found.name.object.clone().into_iter().for_each(|object| file.set_object(object));
        for &piece in found.pieces.values() {
            file.write(&self.connection.fetcher.read_range([piece], &..).await?).await?;
        }
        file.finish().await?;
        writer.finish().await?.into_result().map(drop)
    }

    /// The file of each of an upload's parts, as far as `scope` has them below `dir`.
    async fn find_parts(
        &self,
        upload: &CompletedUpload,
        scope: Scope,
        dir: &InnerPath,
    ) -> Result<Vec<(InnerPath, Option<FileRecord>)>> {
        let paths = upload.parts.iter().map(|part| dir.join(&part_path(upload.id, part.number)));
        let paths = paths.collect::<Result<Vec<_>, _>>()?;
        let nodes = match self.connection.namenodes.lookup(&scope, &paths).await {
            Err(error)
                if matches!(
                    error.refusal(),
                    Some(Refusal::OperationEnded | Refusal::DatasetGone)
                ) =>
            {
                vec![None; paths.len()]
            }
            nodes => nodes?,
        };
        let files = nodes.into_iter().zip(&upload.parts).map(|(node, part)| match node {
            Some(Node::File(file)) if (file.size, file.crc) == (part.size, part.crc) => Some(file),
            _ => None,
        });
        Ok(paths.into_iter().zip(files).collect())
    }

    /// Links a file that was joined from uploaded parts, and gives the parts that it replaces.
    async fn link_joined(
        &mut self,
        home: &Home,
        found: &FoundFile,
        upload: &CompletedUpload,
    ) -> Result<Vec<ObjectKey>> {
        let recovered =
            self.find_parts(upload, Scope::Named(home.name.clone().into()), &home.dir).await?;
        // Parts that came before a backup are still in the upload's stage, in the restored dataset.
        let stage = Scope::Stage { dataset: home.origin, operation: upload.id };
        let needs_copy = recovered.iter().any(|(_, part)| part.is_none());
        let staged = match needs_copy && home.origin != home.dataset {
            true => self.find_parts(upload, stage, &InnerPath::default()).await?,
            false => Vec::new(),
        };
        let (mut joined, mut end) = (found.clone(), 0);
        for (at, (_, part)) in recovered.iter().enumerate() {
            let Some(part) = part.as_ref().or_else(|| staged.get(at)?.1.as_ref()) else {
                return self.link_waiting(home, found).await.map(|()| Vec::new());
            };
            for piece in part.file_pieces().filter(|piece| piece.size() > 0) {
                joined.pieces.insert(end, piece);
                end += u64::from(piece.size());
            }
        }
        match needs_copy {
            true => self.copy(home, &joined).await?,
            false => self.link_waiting(home, &joined).await?,
        }
        Ok(recovered.into_iter().map(|(path, _)| ObjectKey { path, is_marker: false }).collect())
    }

    /// Gives a waiting file its own path if it can have it, and otherwise one in `lost+found`.
    async fn link_waiting(&mut self, home: &Home, found: &FoundFile) -> Result<()> {
        if let Some(mut pieces) = self.starts.remove(&found.name.file) {
            pieces.extend(&found.pieces);
            let joined = FoundFile { name: found.name.clone(), pieces, group: 0..1 };
            if joined.is_whole() {
                return self.copy(home, &joined).await;
            }
        }
        let why = match found.at_own_path(home) {
            Some(file) => match self.link(home, vec![file]).await? {
                Ok(()) => return Ok(()),
                Err(refusal) => refusal.to_string(),
            },
            None if found.is_whole() => "its path is too long".to_owned(),
            None => "it was never finished, or some of its pieces are missing".to_owned(),
        };
        let dir = InnerPath::default().join(&format!("{LOST_AND_FOUND}/{}", found.name.file))?;
        if found.is_whole() {
            let path = dir.join(split_name(found.name.path.as_str()).1)?;
            self.link(home, vec![found.file(path, found.pieces.values().copied().collect())])
                .await??;
        } else {
            let pieces: Vec<_> = found.pieces.iter().collect();
            for batch in pieces.chunks(phdfs_common::limits::BLOCK_ENTRIES) {
                let file = |&(offset, piece): &(&u64, &FilePiece)| {
                    Ok(found.file(dir.join(&format!("from-byte-{offset:013}"))?, vec![*piece]))
                };
                self.link(home, batch.iter().map(file).collect::<Result<_>>()?).await??;
            }
        }
        let (path, kept_in) =
            (found.name.path.as_str().into(), format!("/{}/{}", home.name, dir.as_str()));
        self.recovered.failures.push(Detail::Displaced { path, kept_in, why }.into());
        Ok(())
    }
}

/// Why more blocks may exist than the recovery could read, if anything suggests so.
async fn reason_to_wait(connection: &Connection, unread_blocks: u64) -> Result<Option<String>> {
    let (datanodes, health) = (status(connection).await?.datanodes, check(connection, "/").await?);
    let is_missed = |node: &&DatanodeStatus| !node.is_live && node.blocks_to_copy.is_none();
    Ok(match datanodes.iter().find(is_missed) {
        Some(node) => Some(format!("{} is down", node.name)),
        None if datanodes.is_empty() => Some("no datanode is up".into()),
        None if health.missing > 0 => Some(format!("{} blocks are missing", health.missing)),
        None => (unread_blocks > 0).then(|| format!("{unread_blocks} blocks could not be read")),
    })
}

/// Takes in every unknown block. With `is_forced`, it finishes whatever is out of reach.
pub(crate) async fn recover(
    connection: &Connection,
    progress: Progress,
    is_forced: bool,
) -> Result<Recovered> {
    let (homes, waiting, starts, recovered) = Default::default();
    let mut recovery = Recovery { connection, homes, waiting, starts, recovered };
    let (mut unread_blocks, mut bad_headers) = (0, Vec::new());
    let (blocks, stripes) = strays::find(connection).await?;
    progress.found(blocks.len() as u64, 0);
    for stray in blocks {
        // The replicas of a stripe's member are on their way out, and say nothing of replication.
        let replicas = if stray.stripe.is_some() { 1 } else { stray.replicas.len() as u8 };
        let (block, dialer) = (stray.block, connection.dialer.clone());
        let read = move || {
            stray.with_replicas(&dialer, |all, remotes| read_index(block, all, remotes, is_forced))
        };
        match tokio::task::spawn_blocking(read).await? {
            Ok(index) if !index.has_sound_header => bad_headers.push((block, replicas, index)),
            Ok(index) => recovery.adopt(block, replicas, index).await?,
            Err(error) => {
                unread_blocks += 1;
                recovery.recovered.failures.push(error);
            }
        }
        progress.done(1, 0);
    }
    // Last, so that a dataset is never named by a damaged header if a sound one names it.
    for (block, replicas, index) in bad_headers {
        recovery.adopt(block, replicas, index).await?;
    }
    let mut taken = Default::default();
    for stripe in stripes {
        recovery.recovered.failures.extend(stripe.adopt(connection, &mut taken).await?);
    }
    if !is_forced && let unfinished @ Some(_) = reason_to_wait(connection, unread_blocks).await? {
        return Ok(Recovered { unfinished, ..recovery.recovered });
    }
    let mut waiting = Vec::from_iter(std::mem::take(&mut recovery.waiting).into_values());
    // Parts must be linked before the files that were joined from them.
    waiting.sort_by_key(|(_, found)| found.upload().is_some());
    let mut used_parts = Vec::new();
    for (home, found) in waiting {
        match found.upload() {
            Some(upload) => {
                let keys = recovery.link_joined(&home, &found, upload).await?;
                used_parts.push((home.name, keys));
            }
            None => recovery.link_waiting(&home, &found).await?,
        }
    }
    connection.namenodes.submit(Change::Reconcile).await?;
    for (name, keys) in used_parts {
        let delete = ObjectChange::Delete { dataset: name.clone(), keys };
        connection.change(&name, Change::Object(delete)).await?;
    }
    Ok(recovery.recovered)
}
