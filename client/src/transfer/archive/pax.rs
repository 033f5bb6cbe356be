//! PAX records.
//!
//! Each record states its length, and its value may hold any byte. The `tar` crate cuts them at
//! newlines instead, and so loses a name that has one, or that follows a binary attribute.

use std::io;

use phdfs_common::clock::Timestamp;
use tar::Header;

use super::{sparse::Sparse, tar::BLOCK_BYTES};

/// What the records say of a member.
#[derive(Default)]
pub(super) struct Pax {
    pub name: Option<Vec<u8>>,
    pub link_target: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub mtime: Option<Timestamp>,
    pub comment: Option<String>,
    pub sparse: Sparse,
}

impl Pax {
    /// Finds the records among `headers`: the blocks between one member's contents and the next's.
    pub fn among(mut headers: &[u8]) -> io::Result<Self> {
        while let Some((block, rest)) = headers.split_at_checked(BLOCK_BYTES as usize) {
            let header = Header::from_byte_slice(block);
            let len = match header.entry_type().as_byte() {
                b'x' | b'L' | b'K' => header.entry_size()? as usize,
                _ if block.iter().all(|&byte| byte == 0) => 0,
                _ => break,
            };
            if header.entry_type().is_pax_local_extensions() {
                return Self::parse(rest.get(..len).ok_or_else(malformed)?);
            }
            headers = rest.get(len..).ok_or_else(malformed)?;
            headers = &headers[headers.len() % BLOCK_BYTES as usize..];
        }
        Ok(Self::default())
    }

    pub fn parse(mut records: &[u8]) -> io::Result<Self> {
        let mut pax = Self::default();
        while records.first().is_some_and(|&byte| byte != 0) {
            let (key, value) = take_record(&mut records).ok_or_else(malformed)?;
            let text = str::from_utf8(value).ok();
            match key {
                b"path" if !value.is_empty() => pax.name = Some(value.to_owned()),
                b"linkpath" if !value.is_empty() => pax.link_target = Some(value.to_owned()),
                b"size" => pax.size = text.and_then(|text| text.parse().ok()),
                b"comment" => pax.comment = text.map(Into::into),
                b"mtime" => pax.mtime = text.and_then(parse_time),
                _ => {
                    if let Some(key) = key.strip_prefix(b"GNU.sparse.") {
                        pax.sparse.note(key, value)?;
                    }
                }
            }
        }
        Ok(pax)
    }
}

fn malformed() -> io::Error {
    io::Error::other("a PAX record is malformed")
}

/// Takes `LENGTH KEY=VALUE\n` from the front of `records`.
fn take_record<'a>(records: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let space = records.iter().position(|&byte| byte == b' ')?;
    let len = str::from_utf8(&records[..space]).ok()?.parse().ok()?;
    let record = records.split_off(..len)?.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = record.iter().position(|&byte| byte == b'=')?;
    Some((&record[..equals], &record[equals + 1..]))
}

/// Reads decimal seconds exactly, which a float would not.
fn parse_time(text: &str) -> Option<Timestamp> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos: i128 = format!("{seconds}{fraction:0<9.9}").parse().ok()?;
    Some(Timestamp(nanos.clamp(i64::MIN.into(), i64::MAX.into()) as i64))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NANOS: i64 = 1_000_000_000;

    #[test]
    fn a_record_is_as_long_as_it_says_whatever_it_holds() {
        let pax = Pax::parse(b"21 SCHILY.xattr.a=\n\n\n12 path=a\nb\n10 size=7\n").unwrap();
        assert_eq!((pax.name.unwrap(), pax.size), (b"a\nb".to_vec(), Some(7)));
        for records in ["0 a=b\n", "99 a=b\n", "5 ab\n", "path"] {
            assert!(Pax::parse(records.as_bytes()).is_err(), "{records}");
        }
    }

    #[test]
    fn pax_times_keep_their_nanoseconds_and_sign() {
        let times = ["7", "1700000000.123456789987", "-0.5", "soon"].map(parse_time);
        let nanos = [Some(7 * NANOS), Some(1_700_000_000_123_456_789), Some(-NANOS / 2), None];
        assert_eq!(times, nanos.map(|nanos| nanos.map(Timestamp)));
    }
}
