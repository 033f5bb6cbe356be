//! A table's rows as one stored file, of which any row can be fetched alone. No I/O.
//!
//! ```text
//! file:     group ... | index | footer | trailer
//! group:    row ...
//! row:      segment ...        the same segments in all rows of a group
//! segment:  cell ...           one for each of its columns
//! cell:     its length as a MessagePack integer, and a MessagePack value. Length 0 is no value.
//! index:    for each segment of each row: where it ends, from the start of its group, u32
//! footer:   JSON: see `Footer`
//! trailer:  index bytes u64, footer bytes u64, format u32, "PHDFSROW"
//! ```
//!
//! Integers are little-endian. A large column has a segment to itself, so a reader that does not want
//! it does not fetch it. The index, footer and trailer are the file's *tail*.

mod write;

use std::ops::Range;

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};
pub(crate) use write::{MAX_ROW_BYTES, RowWriter};

use crate::manifest::unknown_format;

/// What the name of such a file ends in.
pub(crate) const EXTENSION: &str = ".rows";
pub(crate) const TRAILER_BYTES: u64 = 28;
const MAGIC: &[u8; 8] = b"PHDFSROW";
const FORMAT: u32 = 1;

/// The columns of each of a row's segments, by their numbers.
pub(crate) type Segments = Vec<Vec<usize>>;

#[derive(Default, Serialize, Deserialize)]
struct Footer {
    columns: Vec<String>,
    layouts: Vec<Segments>,
    /// For each group: its rows, its bytes, and the number of its layout.
    groups: Vec<(u32, u32, usize)>,
}

struct Group {
    first_row: usize,
    span: Range<u64>,
    /// Where its rows start in the index, counted in entries.
    first_entry: usize,
    layout: usize,
}

/// All that is needed to find a row in its file.
pub(crate) struct Tail {
    pub columns: Vec<String>,
    pub layouts: Vec<Segments>,
    pub rows: usize,
    groups: Vec<Group>,
    index: Bytes,
}

/// Where one row lies.
pub(crate) struct RowPlace<'a> {
    pub layout: usize,
    group: &'a Range<u64>,
    start: u32,
    ends: &'a [[u8; 4]],
}

fn damaged() -> String {
    "it is not a whole file of rows; `phdfs import --rows` makes those".into()
}

/// The lengths of the index and of the whole tail, from bytes that end with a file's trailer.
pub(crate) fn tail_lengths(bytes: &[u8]) -> Result<(u64, u64), String> {
    let trailer = bytes.last_chunk::<{ TRAILER_BYTES as usize }>();
    let mut fields = trailer.and_then(|trailer| trailer.strip_suffix(MAGIC)).ok_or_else(damaged)?;
    let (index, footer) = (fields.get_u64_le(), fields.get_u64_le());
    match fields.get_u32_le() {
        FORMAT => Ok((index, index.saturating_add(footer).saturating_add(TRAILER_BYTES))),
        format => Err(unknown_format(format.into()).to_string()),
    }
}

impl Tail {
    /// Reads the tail of a file of `file_bytes`.
    pub fn parse(mut footer: Bytes, file_bytes: u64) -> Result<Self, String> {
        let (index_bytes, tail_bytes) = tail_lengths(&footer)?;
        if tail_bytes != footer.len() as u64 {
            return Err(damaged());
        }
        let index = footer.split_to(index_bytes as usize);
        let footer = &footer[..footer.len() - TRAILER_BYTES as usize];
        let Footer { columns, layouts, groups } =
            serde_json::from_slice(footer).map_err(|_| damaged())?;

        let (mut rows, mut end, mut entries, mut placed) = (0, 0, 0, Vec::new());
        for (count, len, layout) in groups {
            let span = end..end + u64::from(len);
            end = span.end;
            placed.push(Group { first_row: rows, span, first_entry: entries, layout });
            rows += count as usize;
            entries += count as usize * layouts.get(layout).ok_or_else(damaged)?.len();
        }
        let is_sound = entries * 4 == index.len()
            && end + tail_bytes == file_bytes
            && layouts.iter().flatten().flatten().all(|&column| column < columns.len());
        is_sound
            .then_some(Self { columns, layouts, rows, groups: placed, index })
            .ok_or_else(damaged)
    }

    pub fn place(&self, row: usize) -> RowPlace<'_> {
        let group = &self.groups[self.groups.partition_point(|group| group.first_row <= row) - 1];
        let segments = self.layouts[group.layout].len();
        let entries = &self.index.as_chunks().0[group.first_entry..];
        let (before, own) = entries.split_at((row - group.first_row) * segments);
        let start = before.last().map_or(0, |end| u32::from_le_bytes(*end));
        RowPlace { layout: group.layout, group: &group.span, start, ends: &own[..segments] }
    }
}

impl RowPlace<'_> {
    /// Where a run of its segments lies in the file. That is inside its group, whatever the index says.
    pub fn span(&self, segments: &Range<usize>) -> Range<u64> {
        let edge = |segment: usize| {
            let end = segment.checked_sub(1).map(|before| u32::from_le_bytes(self.ends[before]));
            (self.group.start + u64::from(end.unwrap_or(self.start))).min(self.group.end)
        };
        edge(segments.start)..edge(segments.end)
    }
}

/// Takes the first cell off `bytes`, and gives its value, which is empty if it has none.
pub(crate) fn split_cell(bytes: &mut Bytes) -> Result<Bytes, String> {
    let mut rest = &bytes[..];
    let len = rmp::decode::read_int::<usize, _>(&mut rest).ok().filter(|&len| len <= rest.len());
    bytes.advance(bytes.len() - rest.len());
    Ok(bytes.split_to(len.ok_or_else(damaged)?))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// Rows of random cells, of which those of column 1 are large.
    fn written(seed: u64, rows: usize) -> (Vec<Vec<Vec<u8>>>, Bytes) {
        let (mut random, mut file, mut table) =
            (fastrand::Rng::with_seed(seed), Vec::new(), vec![]);
        let mut output = |bytes: Bytes| file.write_all(&bytes);
        let mut writer = RowWriter::new(&mut output);
        for _ in 0..rows {
            let lens = [3, 9000, 40].map(|most| random.usize(..most));
            let cells = lens.map(|len| vec![random.u8(..); len]);
            for (name, cell) in ["a", "b", "c"].iter().zip(&cells) {
                let column = writer.column(name).unwrap();
                writer.cell(column, |bytes| bytes.write_all(cell)).unwrap();
            }
            writer.end_row().unwrap();
            table.push(cells.to_vec());
        }
        assert_eq!(writer.finish().unwrap(), rows as u64);
        (table, file.into())
    }

    fn tail_of(file: Bytes) -> Result<Tail, String> {
        let start = (file.len() as u64).saturating_sub(tail_lengths(&file)?.1);
        Tail::parse(file.slice(start as usize..), file.len() as u64)
    }

    #[test]
    fn each_cell_is_found_in_its_segment_over_several_groups() {
        let (table, file) = written(1, 3000);
        let tail = tail_of(file.clone()).unwrap();
        assert_eq!((tail.rows, &tail.layouts[..]), (3000, &[vec![vec![0, 2], vec![1]]][..]));
        assert!(tail.groups.len() > 2);
        for (row, cells) in table.iter().enumerate() {
            for (segment, columns) in tail.layouts[0].iter().enumerate() {
                let span = tail.place(row).span(&(segment..segment + 1));
                let mut bytes = file.slice(span.start as usize..span.end as usize);
                columns
                    .iter()
                    .for_each(|&at| assert_eq!(split_cell(&mut bytes).unwrap(), cells[at]));
                assert!(bytes.is_empty());
            }
        }
    }

    #[test]
    fn a_tail_with_any_byte_changed_is_refused_or_leads_nowhere_outside_the_file() {
        let (_, file) = written(2, 5);
        let (size, tail_bytes) = (file.len(), tail_lengths(&file).unwrap().1 as usize);
        for (at, change) in (size - tail_bytes..size).flat_map(|at| [(at, 1), (at, 0x80)]) {
            let mut changed = file.to_vec();
            changed[at] ^= change;
            let Ok(tail) = tail_of(changed.into()) else { continue };
            assert!((0..tail.rows).all(|row| tail.place(row).span(&(0..2)).end <= size as u64));
        }
        assert!(tail_of(file.slice(1..)).is_err());
    }
}
