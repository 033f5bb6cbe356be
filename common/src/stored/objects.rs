//! What S3 keeps of a file beyond a filesystem's attributes, and the changes that only S3 makes.

use serde::{Deserialize, Serialize};

use super::Attributes;
use crate::path::{InnerPath, LOST_AND_FOUND, Label};

/// The mode bit of a directory that was made as a folder marker, and so stays when it is emptied.
/// Unix calls it the sticky bit.
pub const MARKER_BIT: u32 = 0o1000;

impl Attributes {
    /// What a directory has once these replace its `old` ones. Only a delete removes a marker.
    pub fn over(self, old: Self) -> Self {
        Self { mode: self.mode | old.mode & MARKER_BIT, ..self }
    }
}

/// HTTP headers, with their names in lower case.
pub type Headers = Vec<(String, String)>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectMetadata {
    /// Of the contents, or with an `upload` of its parts' MD5s. A copy of a plain file has none.
    pub md5: Option<[u8; 16]>,
    /// The content type, user metadata, checksum and the like.
    pub headers: Headers,
    pub upload: Option<CompletedUpload>,
}

impl ObjectMetadata {
    /// No less than the length of its encoding.
    pub fn max_bytes(&self) -> usize {
        let headers = self.headers.iter().map(|(name, value)| 10 + name.len() + value.len());
        let parts = self.upload.as_ref().map_or(0, |upload| upload.parts.len());
        48 + headers.sum::<usize>() + 17 * parts
    }
}

/// The multipart upload that made a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CompletedUpload {
    pub id: u64,
    /// In order.
    pub parts: Vec<UploadedPart>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UploadedPart {
    pub number: u16,
    pub size: u64,
    pub crc: u32,
}

/// Where the parts of an upload lie in its stage. Their blocks give the same path, so that is also
/// where a recovery puts them.
pub fn parts_dir(upload: u64) -> String {
    format!("{LOST_AND_FOUND}/upload-{upload:016x}")
}

/// Parts' names sort as their numbers do.
pub fn part_path(upload: u64, number: u16) -> String {
    format!("{}/{number:05}", parts_dir(upload))
}

/// A file, or a directory as a folder marker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectKey {
    pub path: InnerPath,
    pub is_marker: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ObjectChange {
    /// Begins the operation of its [`Cause`](super::Cause), as a multipart upload.
    StartUpload { dataset: Label, headers: Headers },
    /// Deletes those that exist, and the directories that were there only for them.
    Delete { dataset: Label, keys: Vec<ObjectKey> },
}
