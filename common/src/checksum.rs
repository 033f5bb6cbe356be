//! CRC32C, the checksum with which every format finds damage. It cannot tell whether two files are
//! the same: that takes a [content hash](crate::content_hash).

use crc_fast::{CrcAlgorithm, Digest};

/// The checksum of `bytes`.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The checksum of parts laid end to end, from the checksum and length of each.
pub fn crc32c_joined(parts: impl Iterator<Item = (u32, u32)>) -> u32 {
    let join = |a, b, len| crc_fast::checksum_combine(CrcAlgorithm::Crc32Iscsi, a, b, len);
    let parts = parts.map(|(crc, len)| (u64::from(crc), u64::from(len)));
    parts.reduce(|(a, _), (b, len)| (join(a, b, len), 0)).map_or(0, |(crc, _)| crc as u32)
}

/// A checksum of bytes that arrive in parts.
pub struct Crc32c(Digest);

impl Default for Crc32c {
    fn default() -> Self {
        Self(Digest::new(CrcAlgorithm::Crc32Iscsi))
    }
}

impl Crc32c {
    /// Adds the next part.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The checksum of the parts so far.
    pub fn value(&self) -> u32 {
        self.0.finalize() as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_standard_check_value_whole_and_in_parts() {
        assert_eq!(crc32c(b"123456789"), 0xE306_9283);
        let mut parts = Crc32c::default();
        parts.update(b"1234");
        parts.update(b"56789");
        assert_eq!(parts.value(), 0xE306_9283);
    }
}
