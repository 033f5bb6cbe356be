//! One pinned version of a dataset, with all that it takes to store its files again.

use std::{ops::Range, sync::Arc};

use phdfs_common::{
    clock::Timestamp,
    path::{InnerPath, StorePath},
    stored::{DatasetRecord, Node, ObjectMetadata},
    wire::{
        Refusal,
        namenode::{Describe, Description, Scope},
    },
};

use crate::{
    Dataset, Error, Fields, Layout, OpenOptions, Result,
    cluster::Pages,
    connection::Connection,
    error::Detail,
    layout::{Placed, arrange, in_packed_order},
    manifest::Manifest,
};

pub(super) struct Inventory {
    pub record: DatasetRecord,
    /// The dataset's writers are to compress.
    pub compresses: bool,
    pub dataset: Dataset,
    pub fields: Option<Fields>,
    /// What a manifest leaves out, by file number.
    pub details: Vec<FileDetails>,
    /// The directory that was asked for. With fields, `dataset` holds more than that.
    dir: InnerPath,
}

pub(super) struct FileDetails {
    pub written: Timestamp,
    pub group: Range<u32>,
    pub object: Option<Arc<ObjectMetadata>>,
}

impl Inventory {
    pub async fn take(connection: &Connection, path: &StorePath) -> Result<Self> {
        if path.tree.snapshot.is_some() {
            return Err(Refusal::ReadOnly(path.tree.to_string()).into());
        }
        let describe = Describe { dataset: path.tree.dataset.clone() };
        let Description { record, compresses, .. } = connection.namenodes.call(describe).await?;
        if let Node::File(_) = connection.node(path).await? {
            let why = "it is a file; name a dataset or a directory";
            return Err(Error::invalid(format!("path {:?}", path.to_string()), why));
        }
        // The rest of a sample may lie in another directory.
        let fields = Fields::from_records(record.current.schema.fields.clone())?;
        let root = if fields.is_some() { InnerPath::default() } else { path.inner.clone() };
        let options = OpenOptions::default().without_fields().brief(true);
        let dataset = Dataset::open(connection, &path.tree.path_of(root.as_str()), options).await?;

        let scope = Scope::Pinned { dataset: record.current.dataset, version: dataset.version() };
        let mut pages = Pages::new(scope, root, true);
        let mut details = Vec::with_capacity(dataset.file_count());
        while let Some(rows) = pages.next(&connection.namenodes).await? {
            details.extend(rows.iter().filter_map(|(_, node)| match node {
                Node::File(file) => Some(FileDetails {
                    written: file.written,
                    group: file.group(),
                    object: file.object().cloned(),
                }),
                Node::Dir(_) => None,
            }));
        }
        if details.len() != dataset.file_count() {
            return Err(Detail::Unexpected.into());
        }
        Ok(Self { record, compresses, dataset, fields, details, dir: path.inner.clone() })
    }

    pub fn manifest(&self) -> &Manifest {
        self.dataset.manifest()
    }

    pub fn size(&self, file: usize) -> u64 {
        self.manifest().size(file)
    }

    /// The files below the directory that was asked for, and the others of their samples.
    pub fn selected(&self) -> Result<Vec<u32>> {
        let manifest = self.manifest();
        let Some(fields) = self.fields.as_ref().filter(|_| !self.dir.is_root()) else {
            return Ok((0..manifest.len() as u32).collect());
        };
        let prefix = format!("{}/", self.dir.as_str());
        let samples = fields.samples(manifest.len(), |file| manifest.path(file))?;
        let files = samples.widen(manifest.len(), |file| manifest.path(file).starts_with(&prefix));
        Ok(files.into_iter().map(|file| file as u32).collect())
    }

    /// Orders some of the files as they lie now, in the same groups.
    pub fn as_packed(&self, files: &[u32]) -> Vec<Placed> {
        let place = |&file: &u32| {
            let (manifest, at) = (self.manifest(), file as usize);
            let entry = manifest.pieces(at).next().map_or(0, |first| first.stored.entry);
            ((manifest.pile_number(at), self.details[at].group.start), entry, file)
        };
        in_packed_order(files.iter().map(place).collect())
    }

    /// Orders some of the files, as `put` would.
    pub fn arrange(&self, files: &[u32], layout: &Layout) -> Result<Vec<Placed>> {
        let path = |at: usize| self.manifest().path(files[at] as usize);
        let mut placed = arrange(files.len(), path, self.fields.as_ref(), layout)?;
        placed.iter_mut().for_each(|turn| turn.file = files[turn.file as usize]);
        Ok(placed)
    }
}
