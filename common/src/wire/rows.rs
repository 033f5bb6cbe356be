//! A page of a listing.
//!
//! Opening a dataset lists every file, so the namenode passes on each record as it is stored, and
//! only the client decodes it. A row is its path and then its [`Node`], each after its length as a
//! little-endian `u32`.

use bytes::{BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::namenode::ReadLease;
use crate::{
    codec::{self, DecodeError},
    stored::Node,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rows {
    packed: Bytes,
    /// The path to go on after, unless this is the last page.
    pub resume_after: Option<String>,
    pub lease: Option<ReadLease>,
}

/// A page being filled.
#[derive(Default)]
pub struct RowPacker {
    packed: Vec<u8>,
    rows: usize,
    last_path: String,
}

impl RowPacker {
    /// Adds a path and the encoding of its node. Gives the rows and bytes so far.
    pub fn push(&mut self, path: &str, node: &[u8]) -> (usize, usize) {
        for part in [path.as_bytes(), node] {
            self.packed.put_u32_le(part.len() as u32);
            self.packed.extend_from_slice(part);
        }
        path.clone_into(&mut self.last_path);
        self.rows += 1;
        (self.rows, self.packed.len())
    }

    pub fn finish(self, is_last: bool) -> Rows {
        Rows {
            packed: self.packed.into(),
            resume_after: (!is_last).then_some(self.last_path),
            lease: None,
        }
    }
}

fn split_part(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(*len) as usize)
}

impl Rows {
    /// Ends after the first error.
    pub fn iter(&self) -> impl Iterator<Item = Result<(&str, Node), DecodeError>> {
        let mut rest = &self.packed[..];
        std::iter::from_fn(move || {
            let row = Some(std::mem::take(&mut rest)).filter(|row| !row.is_empty())?;
            let parts = split_part(row)
                .and_then(|(path, node)| Some((str::from_utf8(path).ok()?, split_part(node)?)));
            let Some((path, (node, after))) = parts else {
                return Some(Err(DecodeError::Damaged("a row of a listing is not whole".into())));
            };
            Some(codec::decode(node).map(|node| (path, node)).inspect(|_| rest = after))
        })
    }

    pub fn decode(&self) -> Result<Vec<(String, Node)>, DecodeError> {
        self.iter().map(|row| row.map(|(path, node)| (path.into(), node))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{clock::Timestamp, stored::Attributes};

    #[test]
    fn rows_come_back_and_a_cut_one_is_an_error() {
        let node = Node::Dir(Attributes { mtime: Timestamp(7), mode: 1 });
        let mut packer = RowPacker::default();
        packer.push("é/", &codec::encode(&node));
        let rows = packer.finish(false);
        assert_eq!(rows.resume_after.as_deref(), Some("é/"));
        assert_eq!(rows.decode().unwrap(), [("é/".to_owned(), node)]);
        assert_eq!(
            &rows.packed[..],
            b"\x03\0\0\0\xc3\xa9/\x04\0\0\0\x01\x01\x0e\x01",
            "released bytes"
        );
        for len in 1..rows.packed.len() {
            assert!(Rows { packed: rows.packed.slice(..len), ..rows.clone() }.decode().is_err());
        }
    }
}
