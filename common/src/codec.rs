//! The encoding of messages and namenode records: one version byte, then bincode.
//!
//! bincode does not describe itself. So a struct that a release has stored never changes, and such
//! an enum only gains variants at its end. `docs/reference/formats.md` says how to extend them.

use bincode::{
    config::standard,
    enc::write::{SizeWriter, Writer},
    error::EncodeError,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::limits::MAX_FRAME_BYTES;

const VERSION: u8 = 1;

/// bincode allocates whatever length a string claims, up to a limit that is fixed at compile time
/// and counts a one-byte integer as eight. Two limits keep a small input from claiming much.
const SMALL_INPUT_BYTES: usize = 128 << 10;

/// Why bytes could not be decoded.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum DecodeError {
    #[error("encoding version {0} is unknown to this build of phdfs, which reads {VERSION}")]
    UnknownVersion(u8),
    #[error("the encoding is damaged, or is that of a newer phdfs: {0}")]
    Damaged(String),
}

/// Encodes `value`.
pub fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(96);
    encode_into(value, &mut bytes);
    bytes
}

/// Appends the encoding of `value` to `bytes`.
pub(crate) fn encode_into<T: Serialize>(value: &T, bytes: &mut Vec<u8>) {
    bytes.push(VERSION);
    write_to(value, Appender(bytes));
}

/// The length of the encoding of `value`.
pub fn encoded_len<T: Serialize>(value: &T) -> usize {
    let mut counter = SizeWriter::default();
    write_to(value, &mut counter);
    size_of_val(&VERSION) + counter.bytes_written
}

fn write_to<T: Serialize>(value: &T, writer: impl Writer) {
    bincode::serde::encode_into_writer(value, writer, standard())
        .expect("plain data always encodes into memory");
}

/// Most writes are of one byte. Through `io::Write`, each would be a call to `memcpy`.
struct Appender<'a>(&'a mut Vec<u8>);

impl Writer for Appender<'_> {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }
}

/// Decodes a value that fills `bytes` exactly.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    match decode_start(bytes)? {
        (value, []) => Ok(value),
        _ => Err(DecodeError::Damaged("bytes follow its end".into())),
    }
}

/// Decodes all fields of a struct but the last as the tuple `T`, and makes `last` the encoding of
/// that one, without looking into it.
pub fn split_last_field<T: DeserializeOwned>(
    bytes: &[u8],
    last: &mut Vec<u8>,
) -> Result<T, DecodeError> {
    let (fields, rest) = decode_start(bytes)?;
    last.clear();
    last.push(VERSION);
    last.extend_from_slice(rest);
    Ok(fields)
}

fn decode_start<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, &'a [u8]), DecodeError> {
    let payload = match bytes.split_first() {
        Some((&VERSION, payload)) => payload,
        Some((&other, _)) => return Err(DecodeError::UnknownVersion(other)),
        None => return Err(DecodeError::Damaged("it is empty".into())),
    };
    let decoded = if payload.len() <= SMALL_INPUT_BYTES {
        let config = standard().with_limit::<{ 8 * SMALL_INPUT_BYTES }>();
        bincode::serde::borrow_decode_from_slice(payload, config)
    } else {
        let config = standard().with_limit::<{ 8 * MAX_FRAME_BYTES }>();
        bincode::serde::borrow_decode_from_slice(payload, config)
    };
    match decoded {
        Ok((value, used)) => Ok((value, &payload[used..])),
        Err(cause) => Err(DecodeError::Damaged(cause.to_string())),
    }
}
