//! The identity of a file's contents: the first 128 bits of their BLAKE3 hash.
//!
//! A CRC will not do, because it is linear. All files of one size that end in their own CRC32C, as
//! every Zarr v3 chunk does, have the same CRC32C.

use std::io;

use serde::{Deserialize, Serialize};

/// The hash of a file's contents. Two files with the same one are the same.
///
/// It prints as `b3sum --length 16` does.
#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    derive_more::Debug,
    derive_more::Display,
)]
#[display("{:032x}", u128::from_be_bytes(self.0))]
#[debug("{self}")]
pub struct ContentHash([u8; Self::BYTES]);

impl ContentHash {
    /// The length of a hash.
    pub const BYTES: usize = 16;

    /// Hashes `contents`.
    pub fn of(contents: &[u8]) -> Self {
        Self::truncated(blake3::hash(contents))
    }

    fn truncated(hash: blake3::Hash) -> Self {
        Self(std::array::from_fn(|at| hash.as_bytes()[at]))
    }

    /// Its first 64 bits, as a little-endian number.
    #[doc(hidden)]
    pub fn short(self) -> u64 {
        u128::from_le_bytes(self.0) as u64
    }

    /// Reads a hash from a stored format, where all zeros stand for one that is not known.
    #[doc(hidden)]
    pub fn from_stored(bytes: [u8; Self::BYTES]) -> Option<Self> {
        (bytes != [0; Self::BYTES]).then_some(Self(bytes))
    }

    /// The inverse of [`ContentHash::from_stored`].
    #[doc(hidden)]
    pub fn to_stored(hash: Option<Self>) -> [u8; Self::BYTES] {
        hash.map_or([0; Self::BYTES], |hash| hash.0)
    }
}

/// Hashes contents that arrive in parts.
#[derive(Default)]
pub struct ContentHasher(Box<blake3::Hasher>);

impl ContentHasher {
    /// Adds the next part.
    pub fn update(&mut self, part: &[u8]) {
        self.0.update(part);
    }

    /// The hash of the parts so far.
    pub fn finish(&self) -> ContentHash {
        ContentHash::truncated(self.0.finalize())
    }
}

impl io::Write for ContentHasher {
    fn write(&mut self, part: &[u8]) -> io::Result<usize> {
        self.update(part);
        Ok(part.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_the_start_of_the_standard_hash_whole_and_in_parts() {
        assert_eq!(ContentHash::of(b"").to_string(), "af1349b9f5f9a1a6a0404dea36dcc949");
        let mut parts = ContentHasher::default();
        parts.update(b"1234");
        parts.update(b"56789");
        assert_eq!(parts.finish(), ContentHash::of(b"123456789"));
    }
}
