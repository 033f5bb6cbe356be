//! Reading the manifest of a copy that 0.1.0 staged.
//!
//! ```text
//! manifest: header | files | file paths | directories | directory paths | pieces | piles
//! header:   "PHDFSMAN", format u32, (length u64, crc u32) of each section, crc of the header u32
//! file:     end of its path u64, size u64, mtime i64, crc u32, pile u32, entry u32, mode u16,
//!           flags u16. With the flag MANY_PIECES, "entry" is where its list of pieces starts.
//! piece:    pile u32, entry u32, length u32, crc u32
//! pile:     id u64. Files and pieces name a pile by its position here.
//! ```
//!
//! A directory is a file record that uses only path, mtime and mode.

use std::io;

use bytes::Buf;
use phdfs_common::{
    checksum::crc32c,
    clock::Timestamp,
    ids::PileId,
    stored::{Attributes, FilePiece, Piece},
};

use super::{Manifest, Record, damaged};
use crate::order::derive;

const START_BYTES: usize = 12;
const HEADER_BYTES: usize = START_BYTES + 6 * 12 + 4;
const RECORD_BYTES: usize = 40;
const PIECE_BYTES: usize = 16;
const MANY_PIECES: u16 = 1;

fn sections(bytes: &[u8]) -> Option<[&[u8]; 6]> {
    let (header, mut rest) = bytes.split_at_checked(HEADER_BYTES)?;
    let (header, crc) = header.split_last_chunk()?;
    let (mut fields, mut sections) = (&header[START_BYTES..], [&[][..]; 6]);
    (crc32c(header) == u32::from_le_bytes(*crc)).then_some(())?;
    for section in &mut sections {
        *section = rest.split_off(..fields.get_u64_le() as usize)?;
        (crc32c(section) == fields.get_u32_le()).then_some(())?;
    }
    Some(sections)
}

/// Each with its path, and its pile, entry and flags.
fn records<'a>(
    records: &'a [u8],
    paths: &'a str,
) -> impl Iterator<Item = (&'a str, Record, (u32, u32, u16))> {
    records.chunks_exact(RECORD_BYTES).scan(0, |start, mut fields| {
        let end = fields.get_u64_le() as usize;
        let (size, mtime) = (fields.get_u64_le(), Timestamp(fields.get_i64_le()));
        let (crc, pile, entry) = (fields.get_u32_le(), fields.get_u32_le(), fields.get_u32_le());
        let attributes = Attributes { mtime, mode: fields.get_u16_le().into() };
        let path = &paths[std::mem::replace(start, end)..end];
        Some((path, Record { size, crc, tag: 0, attributes }, (pile, entry, fields.get_u16_le())))
    })
}

/// The same manifest in the present format, and the digest by which a copy's label names the old.
pub(super) fn convert(bytes: &[u8]) -> io::Result<(Manifest, u64)> {
    let [files, file_paths, dirs, dir_paths, pieces, piles] =
        sections(bytes).ok_or_else(damaged)?;
    let text = |paths| str::from_utf8(paths).map_err(|_| damaged());
    let piece = |pile: u32, entry, len, crc| {
        FilePiece::plain(Piece {
            pile: PileId((&piles[pile as usize * 8..]).get_u64_le()),
            entry,
            len,
            crc,
        })
    };
    let files = records(files, text(file_paths)?).map(|(path, record, (pile, entry, flags))| {
        if flags & MANY_PIECES == 0 {
            return (path, record, vec![piece(pile, entry, record.size as u32, record.crc)]);
        }
        let (mut list, mut own, mut bytes) =
            (&pieces[entry as usize * PIECE_BYTES..], Vec::new(), 0);
        while bytes < record.size {
            let [pile, entry, len, crc] = [(); 4].map(|()| list.get_u32_le());
            own.push(piece(pile, entry, len, crc));
            bytes += u64::from(len);
        }
        (path, record, own)
    });
    let dirs = records(dirs, text(dir_paths)?).map(|(path, record, _)| (path, record.attributes));
    let digest = bytes.iter().take(256).fold(0, |digest, &byte| derive(digest, byte.into()));
    Ok((Manifest::of_lists(dirs, files)?, digest))
}
