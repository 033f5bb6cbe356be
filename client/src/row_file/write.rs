//! Making a file of rows, a group at a time.

use std::{
    collections::HashMap,
    io::{self, Read, Seek, Write},
    ops::Range,
};

use bytes::{BufMut, Bytes};
use tempfile::SpooledTempFile;

use super::{FORMAT, Footer, MAGIC, Segments};

pub(crate) const MAX_ROW_BYTES: usize = 256 << 20;
const MAX_COLUMNS: usize = 16_384;
/// A group closes at this many bytes, or this many cells with or without values.
const GROUP_BYTES: usize = 4 << 20;
const GROUP_CELLS: usize = 1 << 18;
/// A column whose cells have this much on average costs more to fetch unwanted than to index.
const LARGE_CELL_BYTES: usize = 256;
/// A larger index waits in a temporary file.
const INDEX_MEMORY_BYTES: usize = 16 << 20;

pub(crate) struct RowWriter<'a> {
    output: &'a mut dyn FnMut(Bytes) -> io::Result<()>,
    footer: Footer,
    numbers: HashMap<String, usize>,
    layouts: HashMap<Segments, usize>,
    index: SpooledTempFile,
    rows: u64,
    /// The open group: its values, the column and span of each, and the values before each row's end.
    values: Vec<u8>,
    cells: Vec<(usize, Range<usize>)>,
    row_ends: Vec<usize>,
    row_start: usize,
}

impl<'a> RowWriter<'a> {
    /// A writer that hands the file to `output` in parts.
    pub fn new(output: &'a mut dyn FnMut(Bytes) -> io::Result<()>) -> Self {
        let (footer, numbers, layouts, values, cells, row_ends) = Default::default();
        let index = SpooledTempFile::new(INDEX_MEMORY_BYTES);
        Self {
            output,
            footer,
            numbers,
            layouts,
            index,
            rows: 0,
            values,
            cells,
            row_ends,
            row_start: 0,
        }
    }

    /// The number of the column `name`, which is added if it is new.
    pub fn column(&mut self, name: &str) -> io::Result<usize> {
        if let Some(&number) = self.numbers.get(name) {
            return Ok(number);
        }
        if self.numbers.len() == MAX_COLUMNS {
            return Err(io::Error::other(format!("there are more than {MAX_COLUMNS} columns")));
        }
        self.numbers.insert(name.to_owned(), self.footer.columns.len());
        self.footer.columns.push(name.to_owned());
        Ok(self.footer.columns.len() - 1)
    }

    /// Gives the open row the MessagePack value that `encode` appends. Of two, the later counts.
    pub fn cell(
        &mut self,
        column: usize,
        encode: impl FnOnce(&mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        let start = self.values.len();
        encode(&mut self.values)?;
        self.cells.push((column, start..self.values.len()));
        if self.values.len() - self.row_start > MAX_ROW_BYTES {
            return Err(io::Error::other("the row has more than 256 MiB"));
        }
        Ok(())
    }

    pub fn end_row(&mut self) -> io::Result<()> {
        self.row_ends.push(self.cells.len());
        (self.rows, self.row_start) = (self.rows + 1, self.values.len());
        let cells = self.row_ends.len() * self.footer.columns.len().max(1);
        if self.values.len() >= GROUP_BYTES || cells >= GROUP_CELLS {
            self.close_group()?;
        }
        Ok(())
    }

    /// The small columns together, and then each large one. One with no values is left out.
    fn segments(&self) -> Segments {
        let mut bytes = vec![0; self.footer.columns.len()];
        self.cells.iter().for_each(|(column, span)| bytes[*column] += span.len());
        let used = (0..bytes.len()).filter(|&column| bytes[column] > 0);
        let (small, large): (Vec<_>, _) =
            used.partition(|&column| bytes[column] < LARGE_CELL_BYTES * self.row_ends.len());
        let segments = [small].into_iter().chain(large.into_iter().map(|column| vec![column]));
        segments.filter(|columns| !columns.is_empty()).collect()
    }

    fn close_group(&mut self) -> io::Result<()> {
        let segments = self.segments();
        let mut group = Vec::with_capacity(self.values.len() + 3 * self.cells.len());
        let (mut index, mut spans) = (Vec::new(), vec![0..0; self.footer.columns.len()]);
        let mut first_cell = 0;
        for &end in &self.row_ends {
            self.cells[first_cell..end].iter().for_each(|(at, span)| spans[*at] = span.clone());
            first_cell = end;
            for columns in &segments {
                for &column in columns {
                    let value = &self.values[std::mem::take(&mut spans[column])];
                    rmp::encode::write_uint(&mut group, value.len() as u64)?;
                    group.extend_from_slice(value);
                }
                index.put_u32_le(group.len() as u32);
            }
        }
        let layouts = &mut self.footer.layouts;
        let layout = *self.layouts.entry(segments).or_insert_with_key(|segments| {
            layouts.push(segments.clone());
            layouts.len() - 1
        });
        self.footer.groups.push((self.row_ends.len() as u32, group.len() as u32, layout));
        self.index.write_all(&index)?;
        self.values.clear();
        self.cells.clear();
        self.row_ends.clear();
        self.row_start = 0;
        (self.output)(group.into())
    }

    /// Ends the file, and gives the number of its rows.
    pub fn finish(mut self) -> io::Result<u64> {
        if !self.row_ends.is_empty() {
            self.close_group()?;
        }
        let index_bytes = self.index.stream_position()?;
        self.index.rewind()?;
        for _ in (0..index_bytes).step_by(GROUP_BYTES) {
            let mut part = Vec::new();
            Read::by_ref(&mut self.index).take(GROUP_BYTES as u64).read_to_end(&mut part)?;
            (self.output)(part.into())?;
        }
        let mut end = serde_json::to_vec(&self.footer)?;
        let footer_bytes = end.len() as u64;
        end.put_u64_le(index_bytes);
        end.put_u64_le(footer_bytes);
        end.put_u32_le(FORMAT);
        end.extend(MAGIC);
        (self.output)(end.into()).map(|()| self.rows)
    }
}
