//! Telling damage in RocksDB's write-ahead logs and manifest from a write that a crash cut short.
//!
//! RocksDB stops reading at the first bad record and opens without a word, which would drop changes
//! that were acknowledged. None of its recovery modes helps: the stricter ones either refuse a torn
//! write, or take a damaged length for one. A damaged record type even sends its reader into an
//! endless loop. So these files are checked here before RocksDB sees them.
//!
//! ```text
//! file:    blocks of 32 KiB, of which the last may be shorter
//! block:   record ... | up to 6 bytes of padding
//! record:  masked CRC32C of type and payload u32 | payload length u16 | type u8 | payload
//! ```
//!
//! A crash tears only the end of a file. So a bad record is *damage* if a sound one follows it, or if
//! flipping one of its bits makes it sound. Otherwise it looks like a *torn tail*. So does a log that
//! has lost its end, or had it overwritten, and the [`SyncMark`] tells those apart.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use phdfs_common::checksum::crc32c;

const BLOCK_BYTES: u64 = 32 << 10;
const HEADER_BYTES: usize = 7;
/// RocksDB stores a checksum rotated right by 15 bits, plus this.
const CRC_MASK: u32 = 0xa282_ead8;
/// That of CRC32C, with its bits reversed.
const CRC_POLYNOMIAL: u32 = 0x82f6_3b78;

/// The first bad record of a file.
#[derive(Debug, PartialEq)]
pub(crate) struct BadRecord {
    pub offset: u64,
    /// Otherwise it is a torn tail.
    pub is_damage: bool,
}

/// The sequence number up to which the database is known to have been synced.
///
/// It is written after each sync and is not synced itself. A power cut may leave it behind the log,
/// but never ahead, so a log that ends before it has lost acknowledged changes.
pub(crate) struct SyncMark(File);

impl SyncMark {
    /// In RocksDB's directory. It holds the number and its CRC32C, little-endian.
    pub const NAME: &str = "synced";

    pub fn open(dir: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).open(dir.join(Self::NAME)).map(Self)
    }

    /// It is 0 if none was written, or if it is torn.
    pub fn get(&self) -> u64 {
        let (mut number, mut crc) = ([0; 8], [0; 4]);
        let read = self.0.read_exact_at(&mut number, 0).and(self.0.read_exact_at(&mut crc, 8));
        let is_sound = read.is_ok() && crc32c(&number) == u32::from_le_bytes(crc);
        if is_sound { u64::from_le_bytes(number) } else { 0 }
    }

    pub fn set(&self, number: u64) -> io::Result<()> {
        let number = number.to_le_bytes();
        self.0.write_all_at(&[&number[..], &crc32c(&number).to_le_bytes()].concat(), 0)
    }
}

/// The manifests in `dir`, and then its write-ahead logs from the oldest on.
pub(crate) fn files(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let log_number = name.strip_suffix(".log").and_then(|number| number.parse::<u64>().ok());
        if log_number.is_some() || name.starts_with("MANIFEST-") {
            found.push((log_number, path));
        }
    }
    found.sort();
    Ok(found.into_iter().map(|(_, path)| path).collect())
}

/// Reads the whole file at `path`.
pub(crate) fn first_bad_record(path: &Path) -> io::Result<Option<BadRecord>> {
    let (mut file, mut block, mut bad) = (File::open(path)?, Vec::new(), None);
    for block_offset in (0..).step_by(BLOCK_BYTES as usize) {
        block.clear();
        if (&mut file).take(BLOCK_BYTES).read_to_end(&mut block)? == 0 {
            break;
        }
        let mut rest = &block[..];
        if bad.is_none() {
            while let Some(len) = sound_record_len(rest) {
                rest = &rest[len..];
            }
            // This is padding, or a torn header that RocksDB passes over.
            if rest.len() < HEADER_BYTES {
                continue;
            }
            let offset = block_offset + (block.len() - rest.len()) as u64;
            bad = Some(BadRecord { offset, is_damage: is_one_bit_from_sound(rest) });
        }
        if let Some(bad) = &mut bad
            && (bad.is_damage || (0..rest.len()).any(|at| sound_record_len(&rest[at..]).is_some()))
        {
            bad.is_damage = true;
            break;
        }
    }
    Ok(bad)
}

/// Drops the end of the file at `path`, from `offset` on.
pub(crate) fn truncate(path: &Path, offset: u64) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    file.set_len(offset)?;
    file.sync_all()
}

/// The length of the record that `bytes` start with, and the bits in which its stored checksum
/// differs from the true one. There is none if the record would end after `bytes` do.
fn read_record(bytes: &[u8]) -> Option<(usize, u32)> {
    let &[a, b, c, d, low, high, _] = bytes.first_chunk::<HEADER_BYTES>()?;
    let len = HEADER_BYTES + usize::from(u16::from_le_bytes([low, high]));
    let stored = u32::from_le_bytes([a, b, c, d]).wrapping_sub(CRC_MASK).rotate_left(15);
    Some((len, stored ^ crc32c(bytes.get(HEADER_BYTES - 1..len)?)))
}

fn sound_record_len(bytes: &[u8]) -> Option<usize> {
    read_record(bytes).filter(|&(_, difference)| difference == 0).map(|(len, _)| len)
}

/// Whether flipping one bit would make the record that `bytes` start with sound.
fn is_one_bit_from_sound(bytes: &[u8]) -> bool {
    let mut trial = bytes.to_vec();
    let is_in_header = (0..8 * HEADER_BYTES).any(|bit| {
        trial[bit / 8] ^= 1 << (bit % 8);
        let is_sound = sound_record_len(&trial).is_some();
        trial[bit / 8] ^= 1 << (bit % 8);
        is_sound
    });
    // How a flipped bit changes a CRC depends only on its distance from the end. Each bit further
    // back is one more step of the CRC's shift register, so no payload has to be summed again.
    let step = |change: &u32| Some((change >> 1) ^ ((change & 1) * CRC_POLYNOMIAL));
    let changes = std::iter::successors(Some(CRC_POLYNOMIAL), step);
    is_in_header
        || read_record(bytes).is_some_and(|(len, difference)| {
            changes.take(8 * (len - HEADER_BYTES)).any(|change| change == difference)
        })
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use fastrand::Rng;
    use tempfile::TempDir;

    use super::*;
    use crate::{
        database::{DATABASE_DIR, Database},
        state::{View, Writes},
    };

    const VALUE_BYTES: [usize; 6] = [30, 70_000, 0, 500, 40, 20];

    /// A closed database with a row for each of [`VALUE_BYTES`], its log, and where each row is in that.
    fn written() -> (TempDir, PathBuf, Vec<Range<usize>>) {
        let dir = TempDir::new().unwrap();
        let database = Database::open(dir.path(), 8 << 20).unwrap();
        let log = files(&dir.path().join(DATABASE_DIR)).unwrap().pop().unwrap();
        let end = || log.metadata().unwrap().len() as usize;
        let write = |(len, key): (usize, u8)| {
            let (start, mut value) = (end(), vec![0; len]);
            Rng::with_seed(key.into()).fill(&mut value);
            database.write(&Writes::from([(vec![key], Some(value))])).unwrap();
            database.sync().unwrap();
            start..end()
        };
        let spans = VALUE_BYTES.into_iter().zip(1..).map(write).collect();
        (dir, log, spans)
    }

    fn flip(path: &Path, bit: usize) {
        let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
        file.read_exact_at(&mut byte, bit as u64 / 8).unwrap();
        file.write_all_at(&[byte[0] ^ (1 << (bit % 8))], bit as u64 / 8).unwrap();
    }

    fn rows(dir: &TempDir) -> usize {
        let database = Database::open(dir.path(), 8 << 20).unwrap();
        (1..=6).filter(|&key| database.view().get_raw(&[key]).unwrap().is_some()).count()
    }

    #[test]
    fn any_flipped_bit_is_refused_and_leaves_the_log_as_it_was() {
        let (dir, log, spans) = written();
        let starts = spans.iter().map(|span| span.start).chain([32 << 10, 64 << 10]);
        let headers = starts.flat_map(|start| 8 * start..8 * (start + HEADER_BYTES));
        let last_record = 8 * spans[5].start..8 * spans[5].end;
        for bit in headers.chain(last_record).chain((0..8 * spans[5].end).step_by(8191)) {
            flip(&log, bit);
            let error = Database::open(dir.path(), 8 << 20).err().map(|error| error.to_string());
            assert!(error.is_some_and(|error| error.contains("is damaged")), "bit {bit}");
            flip(&log, bit);
        }
        assert_eq!(rows(&dir), 6);
    }

    #[test]
    fn a_flipped_bit_before_a_torn_tail_a_lost_sector_and_a_damaged_manifest_are_damage() {
        let (dir, log, spans) = written();
        let is_damage = |path| first_bad_record(path).unwrap().is_some_and(|bad| bad.is_damage);
        let sound = fs::read(&log).unwrap();
        truncate(&log, spans[5].end as u64 - 9).unwrap();
        flip(&log, 8 * spans[4].end - 20);
        assert!(is_damage(&log));
        fs::write(&log, [&[0; 4096], &sound[4096..]].concat()).unwrap();
        assert!(is_damage(&log));

        let manifest = files(&dir.path().join(DATABASE_DIR)).unwrap().remove(0);
        assert!(manifest != log && !is_damage(&manifest));
        flip(&manifest, 8 * manifest.metadata().unwrap().len() as usize - 1);
        assert!(is_damage(&manifest));
    }

    #[test]
    fn a_torn_tail_is_dropped_unless_it_had_been_synced() {
        // The type 5 in the garbage is one that RocksDB would loop on.
        let fillings: [&[u8]; 3] = [&[], &[0; 5000], &[5; 3000]];
        for (row, kept_bytes) in [(5, 3), (5, 20), (5, 0), (1, 40_000)] {
            for filling in fillings {
                let (dir, log, spans) = written();
                let sound = fs::read(&log).unwrap();
                fs::write(&log, [&sound[..spans[row].start + kept_bytes], filling].concat())
                    .unwrap();
                let error = Database::open(dir.path(), 8 << 20).err().unwrap();
                assert!(error.to_string().contains("is damaged"), "{error}");
                SyncMark::open(log.parent().unwrap()).unwrap().set(row as u64).unwrap();
                assert_eq!(rows(&dir), row, "{kept_bytes} bytes of row {row}");
            }
        }
    }
}
