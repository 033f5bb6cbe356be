//! CRC32C, the checksum with which every format finds damage. It cannot tell whether two files are
//! the same: that takes a [content hash](crate::content_hash).

use crc_fast::{CrcAlgorithm, Digest};

/// The checksum of `bytes`.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The checksum of parts laid end to end, from the checksum and length of each.
///
/// `crc_fast::checksum_combine` does the same, but takes longer than checking a small part again.
pub fn crc32c_joined(mut parts: impl Iterator<Item = (u32, u32)>) -> u32 {
    let first = parts.next().map_or(0, |(crc, _)| crc);
    let mut shift = (0, ONE);
    parts.fold(first, |joined, (crc, len)| {
        if len != shift.0 {
            let bits = (0..32).filter(|bit| len >> bit & 1 == 1);
            shift = (len, bits.map(|bit| SHIFTS[bit]).reduce(multiply).unwrap_or(ONE));
        }
        multiply(joined, shift.1) ^ crc
    })
}

/// A checksum is a polynomial over GF(2), with the lowest power of x in the highest bit.
const ONE: u32 = 1 << 31;
const MODULUS: u32 = 0x82F6_3B78;
/// Appending 2ⁿ bytes multiplies a checksum by the nth of these, which is x to the power 8·2ⁿ.
const SHIFTS: [u32; 32] = {
    let (mut shifts, mut n) = ([ONE >> 8; 32], 1);
    while n < 32 {
        shifts[n] = multiply(shifts[n - 1], shifts[n - 1]);
        n += 1;
    }
    shifts
};

const fn multiply(a: u32, mut b: u32) -> u32 {
    let (mut product, mut power) = (0, 0);
    while power < 32 {
        product ^= b & (a >> (31 - power) & 1).wrapping_neg();
        b = b >> 1 ^ MODULUS & (b & 1).wrapping_neg();
        power += 1;
    }
    product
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

    #[test]
    fn joined_checksums_are_that_of_the_whole() {
        let bytes: Vec<u8> = (0..300_000u32).map(|at| (at.wrapping_mul(at) >> 7) as u8).collect();
        for lens in [&[][..], &[7], &[0, 1, 0, 2], &[4096, 4096, 4096, 5], &[3, 262_143, 30_001]] {
            let mut rest = &bytes[..];
            let mut part = |&len: &u32| (crc32c(rest.split_off(..len as usize).unwrap()), len);
            let joined = crc32c_joined(lens.iter().map(&mut part));
            assert_eq!(joined, crc32c(&bytes[..bytes.len() - rest.len()]), "{lens:?}");
        }
        let by_crate = crc_fast::checksum_combine(CrcAlgorithm::Crc32Iscsi, 5, 9, u32::MAX.into());
        assert_eq!(u64::from(crc32c_joined([(5, 1), (9, u32::MAX)].into_iter())), by_crate);
    }
}
