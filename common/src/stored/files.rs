//! Files, directories and datasets.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Compression, FilePiece, ObjectMetadata};
use crate::{
    clock::Timestamp,
    content_hash::ContentHash,
    ids::{DatasetId, PileId},
    path::Label,
};

/// What is kept of a file or directory beside its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub mtime: Timestamp,
    /// The Unix permission bits. They are given back, never enforced.
    pub mode: u32,
}

/// A run of a file's bytes that is one entry of a pile. Its length and checksum are of what is
/// stored, which may be compressed: see [`FilePiece`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Piece {
    pub pile: PileId,
    pub entry: u32,
    pub len: u32,
    pub crc: u32,
}

/// Where a file's bytes are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// [`Content::Piled`] as format 1 stored it, with no hash.
    #[serde(rename = "Piled")]
    PiledV1 { pieces: Vec<Piece>, group: Range<u32> },
    /// In piles that no block holds. The file is listed before it is read, so its checksum and
    /// those of its pieces are unknown, and 0.
    Outside {
        pieces: Vec<Piece>,
        group: Range<u32>,
        /// Changes when the object does.
        tag: String,
    },
    /// In the cluster's own blocks.
    #[serde(rename = "PiledV2")]
    Piled {
        /// In order. Even an empty file has one, so that its block names it. For the same reason,
        /// a file that was joined from uploaded parts has an empty one after theirs.
        pieces: Vec<Piece>,
        /// The entries of the first piece's pile that are likely to be read with this file.
        group: Range<u32>,
        /// Absent for an uploaded part and a file joined from such, and for one
        /// recovered from a block of format 1.
        hash: Option<ContentHash>,
        object: Option<Arc<ObjectMetadata>>,
        /// That of each piece. It is empty if none is compressed.
        compression: Vec<Option<Compression>>,
    },
}

impl Content {
    /// That of a file in the cluster's own blocks.
    pub fn piled(
        pieces: &[FilePiece],
        group: Range<u32>,
        hash: Option<ContentHash>,
        object: Option<Arc<ObjectMetadata>>,
    ) -> Self {
        let compression = pieces.iter().map(|piece| piece.compression);
        let is_compressed = compression.clone().any(|own| own.is_some());
        let compression = if is_compressed { compression.collect() } else { Vec::new() };
        let pieces = pieces.iter().map(|piece| piece.stored).collect();
        Self::Piled { pieces, group, hash, object, compression }
    }
}

/// A file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRecord {
    pub size: u64,
    /// Of the whole file.
    pub crc: u32,
    pub attributes: Attributes,
    /// The file's place in write order. Moving it to another pile keeps this.
    pub written: Timestamp,
    pub content: Content,
}

impl FileRecord {
    /// The entries that have its bytes. Only an empty file has an empty one.
    pub fn pieces(&self) -> &[Piece] {
        match self.held_pieces() {
            [data @ .., Piece { len: 0, .. }] if !data.is_empty() => data,
            all => all,
        }
    }

    /// The pieces that the file keeps from being freed.
    pub fn held_pieces(&self) -> &[Piece] {
        let (Content::Piled { pieces, .. }
        | Content::PiledV1 { pieces, .. }
        | Content::Outside { pieces, .. }) = &self.content;
        pieces
    }

    /// That of each of its [held pieces](Self::held_pieces). It is empty if none is compressed.
    pub fn compression(&self) -> &[Option<Compression>] {
        if let Content::Piled { compression, .. } = &self.content { compression } else { &[] }
    }

    /// Its [pieces](Self::pieces), as a reader needs them.
    pub fn file_pieces(&self) -> impl Iterator<Item = FilePiece> + Clone {
        (0..).map_while(|number| self.piece(number))
    }

    /// One of those.
    pub fn piece(&self, number: usize) -> Option<FilePiece> {
        let compression = self.compression().get(number).copied().flatten();
        Some(FilePiece { stored: *self.pieces().get(number)?, compression })
    }

    /// Its only piece, unless it has several.
    pub fn only_piece(&self) -> Option<FilePiece> {
        self.piece(0).filter(|_| self.pieces().len() == 1)
    }

    /// The bytes that it takes on one replica.
    pub fn stored_size(&self) -> u64 {
        self.pieces().iter().map(|piece| u64::from(piece.len)).sum()
    }

    /// Its content with another hash and other S3 metadata, in the same pieces.
    pub fn content_with(
        &self,
        hash: Option<ContentHash>,
        object: Option<Arc<ObjectMetadata>>,
    ) -> Content {
        let (pieces, compression) = (self.held_pieces().to_vec(), self.compression().to_vec());
        Content::Piled { pieces, group: self.group(), hash, object, compression }
    }

    pub fn group(&self) -> Range<u32> {
        let (Content::Piled { group, .. }
        | Content::PiledV1 { group, .. }
        | Content::Outside { group, .. }) = &self.content;
        group.clone()
    }

    /// The checksum, if it is known.
    pub fn checksum(&self) -> Option<u32> {
        (!matches!(self.content, Content::Outside { .. })).then_some(self.crc)
    }

    /// The hash of the contents, if it is known. Otherwise only the bytes can tell what they are.
    pub fn hash(&self) -> Option<ContentHash> {
        match self.content {
            Content::Piled { hash, .. } => hash,
            Content::PiledV1 { .. } | Content::Outside { .. } => None,
        }
    }

    /// What S3 keeps of the file, if it was stored that way.
    pub fn object(&self) -> Option<&Arc<ObjectMetadata>> {
        if let Content::Piled { object, .. } = &self.content { object.as_ref() } else { None }
    }

    /// Whether the two records alone prove that the contents are the same: by their hashes, or
    /// because one is the other after a move to another pile.
    pub fn has_same_contents(&self, other: &Self) -> bool {
        if let (Some(own), Some(other)) = (self.hash(), other.hash()) {
            return own == other;
        }
        let write = |file: &Self| Some((file.written, file.size, file.checksum()?));
        write(self).is_some_and(|own| Some(own) == write(other))
    }
}

/// What a path names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Node {
    File(FileRecord),
    Dir(Attributes),
}

/// One of the files that make up a sample.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FieldRecord {
    pub name: String,
    /// The directory that the patterns are relative to. It starts the keys of their samples.
    pub root: String,
    /// Alternatives.
    pub patterns: Vec<String>,
    pub optional: bool,
}

/// How files were chosen for each pile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LayoutRecord {
    Dir,
    Mixed,
    Groups,
    Learned,
}

/// What a dataset remembers of its samples and layout. Snapshots and pins keep theirs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    pub fields: Vec<FieldRecord>,
    /// The layout last asked for.
    pub layout: Option<LayoutRecord>,
}

impl Schema {
    /// Takes the layout of `new`, and its fields in place of those of the same directories.
    pub fn update(&mut self, new: &Self) {
        let is_replaced = |old: &FieldRecord| new.fields.iter().any(|own| own.root == old.root);
        let place = self.fields.iter().position(is_replaced).unwrap_or(self.fields.len());
        self.fields.retain(|field| !is_replaced(field));
        self.fields.splice(place..place, new.fields.iter().cloned());
        self.layout = new.layout;
    }
}

/// One state of a dataset.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub dataset: DatasetId,
    pub number: u64,
    /// Random. A namenode restored from a backup reuses numbers, but never with the same stamp.
    pub stamp: u64,
    pub schema: Schema,
}

/// The space that a dataset's piles take, counting one replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub piles: u64,
    /// The files that are live. Those of a removed directory count until they are swept.
    pub files: u64,
    /// The file bytes in those piles, wanted or not.
    pub pile_bytes: u64,
    /// The part of them in piles that only undo, snapshots and pins reach.
    pub held_bytes: u64,
}

/// A dataset.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DatasetRecord {
    pub name: Label,
    pub current: Version,
    pub replication: u8,
    pub attributes: Attributes,
    pub space: Space,
    pub access: super::Access,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotRecord {
    pub name: Label,
    pub version: u64,
    pub created: Timestamp,
}
