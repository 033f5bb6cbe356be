//! A backup of the namenode's state.
//!
//! ```text
//! backup:  "PHDFSBAK", format u32 | part ... | an empty part
//! part:    length u32, bytes, crc of both u32
//! ```
//!
//! Only the namenode knows what is in the parts.

use std::io::{self, Read, Write};

use super::{Fields, FormatError, seal};
use crate::limits::MAX_FRAME_BYTES;

const MAGIC: [u8; 8] = *b"PHDFSBAK";
const FORMAT: u32 = 1;

/// Writes a backup.
pub struct BackupWriter<W>(pub W);

impl<W: Write> BackupWriter<W> {
    /// Writes the header.
    pub fn start(mut output: W) -> io::Result<Self> {
        output.write_all(&[&MAGIC[..], &FORMAT.to_le_bytes()].concat())?;
        Ok(Self(output))
    }

    /// Writes the next part. An empty one ends the backup.
    pub fn push(&mut self, part: &[u8]) -> io::Result<()> {
        let mut bytes = [&(part.len() as u32).to_le_bytes(), part].concat();
        seal(&mut bytes);
        self.0.write_all(&bytes)
    }
}

/// Reads a backup.
pub struct BackupReader<R>(R);

impl<R: Read> BackupReader<R> {
    /// Reads the header.
    pub fn start(input: R) -> Result<Self, FormatError> {
        let (mut reader, mut bytes) = (Self(input), Vec::new());
        reader.append(12, &mut bytes)?;
        let mut header = Fields { rest: &bytes, part: "header" };
        if header.array().ok() != Some(MAGIC) {
            return Err(FormatError::NotABackup);
        }
        match header.u32()? {
            FORMAT => Ok(reader),
            other => Err(FormatError::UnknownVersion(other)),
        }
    }

    fn append(&mut self, len: usize, bytes: &mut Vec<u8>) -> io::Result<usize> {
        (&mut self.0).take(len as u64).read_to_end(bytes)
    }

    /// The next part, or `None` at the end of a backup that is whole.
    pub fn next_part(&mut self) -> Result<Option<Vec<u8>>, FormatError> {
        let mut bytes = Vec::new();
        self.append(4, &mut bytes)?;
        let len = Fields { rest: &bytes, part: "data" }.u32()? as usize;
        let read = self.append(len.min(MAX_FRAME_BYTES) + 4, &mut bytes)?;
        let mut part = Fields::sealed(&bytes, "data")?;
        part.ensure(read == len + 4)?;
        part.u32()?;
        Ok((len > 0).then(|| part.rest.to_vec()))
    }
}
