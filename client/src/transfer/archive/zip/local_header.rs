//! The header before each member's data, which repeats what the directory says and so checks it.

use std::io::{self, Read};

use super::{
    Joined,
    directory::{self, Entry},
};

/// The flag of a member whose checksum and sizes follow its data.
const HAS_DESCRIPTOR: usize = 1 << 3;
const MAX_DESCRIPTOR_BYTES: u64 = 24;

/// The fixed part of the header that comes before each member's data.
pub(super) struct LocalHeader([u8; Self::BYTES]);

impl LocalHeader {
    pub const BYTES: usize = 30;
    pub const SIGNATURE: &[u8] = b"PK\x03\x04";

    pub fn read(mut input: impl Read) -> io::Result<Self> {
        let mut header = Self([0; Self::BYTES]);
        input.read_exact(&mut header.0)?;
        match header.0.starts_with(Self::SIGNATURE) {
            true => Ok(header),
            false => Err(io::Error::other("its header is not where the index says")),
        }
    }

    fn field(&self, at: usize) -> usize {
        u16::from_le_bytes([self.0[at], self.0[at + 1]]).into()
    }

    fn name_len(&self) -> usize {
        self.field(26)
    }

    fn extra_len(&self) -> usize {
        self.field(28)
    }

    /// Whether `bytes` start with a header. A program that unpacks zips holds the signature too.
    pub fn is_plausible(bytes: &[u8]) -> bool {
        Self::read(bytes).is_ok_and(|header| {
            let (version, method) = (header.0[4], header.field(8));
            let name = bytes.get(Self::BYTES..Self::BYTES + header.name_len()).unwrap_or_default();
            version < 100 && method < 100 && !name.is_empty() && !name.contains(&0)
        })
    }

    /// Reads the header of `entry` up to its data, and fails if the two disagree.
    pub fn skip(input: &mut impl Read, entry: &Entry) -> io::Result<()> {
        let header = Self::read(&mut *input)?;
        let mut rest = vec![0; header.name_len() + header.extra_len()];
        input.read_exact(&mut rest)?;
        let crc = (header.field(14) | header.field(16) << 16) as u32;
        let has_crc = header.field(6) & HAS_DESCRIPTOR == 0 && crc != 0;
        if rawzip::crc32(&rest[..header.name_len()]) != entry.raw_name_crc {
            Err(io::Error::other("its header has another name than the index"))
        } else if has_crc && crc != entry.crc {
            Err(io::Error::other("its header has another checksum than the index"))
        } else {
            Ok(())
        }
    }
}

/// The name of a member that lies right after `entry`, and is not in the directory.
pub(super) fn unlisted_after(file: &Joined, entry: &Entry) -> Option<Vec<u8>> {
    let header = LocalHeader::read(directory::range(file, entry.offset..entry.end)).ok()?;
    let gap = entry.least_end() + (header.name_len() + header.extra_len()) as u64..entry.end;
    if gap.end <= gap.start + LocalHeader::BYTES as u64 {
        return None;
    }
    let most = MAX_DESCRIPTOR_BYTES + LocalHeader::BYTES as u64 + u64::from(u16::MAX);
    let mut bytes = Vec::new();
    directory::range(file, gap).take(most).read_to_end(&mut bytes).ok()?;
    let mut starts = (0..=MAX_DESCRIPTOR_BYTES as usize).filter_map(|at| bytes.get(at..));
    let found = starts.find(|bytes| LocalHeader::is_plausible(bytes))?;
    Some(found[LocalHeader::BYTES..][..LocalHeader::read(found).ok()?.name_len()].to_vec())
}
