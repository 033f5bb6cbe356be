//! Sparse files in PAX archives. The `tar` crate knows only those of the GNU format.
//!
//! Such a member holds just the parts that are not holes. A map gives each part's offset and
//! length: in the PAX records (versions 0.0 and 0.1), or in lines of text before the parts (1.0).

use std::{
    io::{self, BufRead, BufReader, Read},
    ops::Range,
    vec,
};

const MAX_PARTS: u64 = 4 << 20;
/// The digits of any 64-bit number, and a newline.
const MAX_LINE_BYTES: u64 = 21;

/// What a member's `GNU.sparse.` records say.
#[derive(Default)]
pub(super) struct Sparse {
    pub name: Option<Vec<u8>>,
    /// Absent if the member is not sparse.
    pub real_size: Option<u64>,
    has_map_in_contents: bool,
    /// Offsets and lengths, by turns.
    map: Vec<u64>,
}

fn bad_map() -> io::Error {
    io::Error::other("a sparse file's map is malformed")
}

fn number(digits: &[u8]) -> io::Result<u64> {
    str::from_utf8(digits).ok().and_then(|text| text.trim_end().parse().ok()).ok_or_else(bad_map)
}

impl Sparse {
    pub fn note(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        match key {
            b"name" => self.name = Some(value.to_owned()),
            b"size" | b"realsize" => self.real_size = Some(number(value)?),
            b"major" => self.has_map_in_contents = number(value)? > 0,
            b"offset" | b"numbytes" | b"map" => {
                for digits in value.split(|&byte| byte == b',') {
                    if self.map.len() as u64 >= 2 * MAX_PARTS {
                        return Err(bad_map());
                    }
                    self.map.push(number(digits)?);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The whole file, from the member's `contents`.
    pub fn expand(mut self, contents: impl Read) -> io::Result<impl Read> {
        let mut contents = BufReader::new(contents);
        if self.has_map_in_contents {
            self.map = read_map(&mut contents)?;
        }
        let size = self.real_size.unwrap_or(0);
        let (mut parts, mut end) = (Vec::new(), 0);
        for part in self.map.chunks(2) {
            let &[offset, len] = part else { return Err(bad_map()) };
            if offset < end || offset.saturating_add(len) > size {
                return Err(bad_map());
            }
            end = offset + len;
            parts.push(offset..end);
        }
        parts.push(size..size);
        Ok(Expanded { contents, parts: parts.into_iter(), part: 0..0, position: 0 })
    }
}

fn read_map(contents: &mut impl BufRead) -> io::Result<Vec<u64>> {
    let mut bytes = 0;
    let mut next = || {
        let mut line = Vec::new();
        bytes += contents.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        number(&line)
    };
    let parts = Some(next()?).filter(|&parts| parts <= MAX_PARTS).ok_or_else(bad_map)?;
    let map = (0..2 * parts).map(|_| next()).collect::<io::Result<_>>()?;
    contents.read_exact(&mut vec![0; bytes.next_multiple_of(512) - bytes])?;
    Ok(map)
}

struct Expanded<R> {
    contents: R,
    parts: vec::IntoIter<Range<u64>>,
    part: Range<u64>,
    position: u64,
}

impl<R: Read> Read for Expanded<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.position == self.part.end {
            let Some(part) = self.parts.next() else { return Ok(0) };
            self.part = part;
        }
        let len = match self.part.start.saturating_sub(self.position) {
            0 => (&mut self.contents).take(self.part.end - self.position).read(into)?,
            hole => io::repeat(0).take(hole).read(into)?,
        };
        self.position += len as u64;
        Ok(len)
    }
}
