//! A table's records, each with its line.
//!
//! The `csv` crate's reader accepts any text: after a stray quote, the rows that follow become one
//! cell with no error. This one keeps to RFC 4180, and refuses that.

use std::io::{self, BufRead, BufReader, Read};

use csv::StringRecord;

use crate::{row_file::MAX_ROW_BYTES, transfer::rows::at};

/// More than any table has. Each takes memory, even if it is empty.
const MAX_CELLS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
enum State {
    CellStart,
    Bare,
    Quoted,
    /// After a quote that closes its cell, unless another follows at once.
    Closing,
    Closed,
}

pub(super) struct Records<R> {
    text: BufReader<R>,
    separator: u8,
    has_quotes: bool,
    /// The line that comes next.
    line: u64,
    follows_return: bool,
    cell: Vec<u8>,
    record: StringRecord,
    /// The first line that was passed over though it has cells, all empty.
    pub first_blank: Option<u64>,
    is_quoted: bool,
}

fn end_cell(cell: &mut Vec<u8>, record: &mut StringRecord) -> io::Result<()> {
    let not_text = |_| io::Error::other("it is not UTF-8 text; save the file as \"CSV UTF-8\"");
    record.push_field(str::from_utf8(cell).map_err(not_text)?);
    cell.clear();
    Ok(())
}

impl<R: Read> Records<R> {
    pub fn new(text: R, separator: u8, has_quotes: bool) -> Self {
        let (text, cell, record) = (BufReader::new(text), Vec::new(), StringRecord::new());
        Self {
            text,
            separator,
            has_quotes,
            line: 1,
            follows_return: false,
            cell,
            record,
            first_blank: None,
            is_quoted: false,
        }
    }

    /// The next record that has anything in it, and the line on which it starts.
    pub fn next(&mut self) -> io::Result<Option<(u64, &StringRecord)>> {
        loop {
            let line = self.line;
            let has_more = self.read_record().map_err(|cause| at("line", line, cause))?;
            if self.record.iter().any(|cell| !cell.trim().is_empty()) {
                return Ok(Some((line, &self.record)));
            } else if !has_more {
                return Ok(None);
            } else if self.record.len() > 1 || self.is_quoted {
                self.first_blank.get_or_insert(line);
            }
        }
    }

    /// Says whether a line break ended the record. Spaces around a quoted cell are left out, and any
    /// line break inside one becomes `\n`.
    fn read_record(&mut self) -> io::Result<bool> {
        let Self { text, cell, record, .. } = self;
        let (mut state, refuse) = (State::CellStart, |why: &str| Err(io::Error::other(why)));
        record.clear();
        self.is_quoted = false;
        loop {
            let bytes = text.fill_buf()?;
            match bytes {
                [] if state == State::Quoted => return refuse("a quote is never closed"),
                [] => return end_cell(cell, record).map(|()| false),
                _ => {}
            }
            for (at, &byte) in bytes.iter().enumerate() {
                if std::mem::replace(&mut self.follows_return, byte == b'\r') && byte == b'\n' {
                    continue;
                }
                let byte = if byte == b'\r' { b'\n' } else { byte };
                self.line += u64::from(byte == b'\n');
                match (state, byte) {
                    (State::Quoted, b'"') => state = State::Closing,
                    (State::Quoted, _) | (State::Closing, b'"') => {
                        cell.push(byte);
                        state = State::Quoted;
                    }
                    (_, b'\n') => {
                        text.consume(at + 1);
                        return end_cell(cell, record).map(|()| true);
                    }
                    _ if byte == self.separator => {
                        end_cell(cell, record)?;
                        state = State::CellStart;
                    }
                    (State::CellStart, b'"') if self.has_quotes => {
                        cell.clear();
                        (state, self.is_quoted) = (State::Quoted, true);
                    }
                    (State::CellStart, b' ') => cell.push(byte),
                    (State::CellStart | State::Bare, _) => {
                        cell.push(byte);
                        state = State::Bare;
                    }
                    (_, b' ') => state = State::Closed,
                    _ => {
                        return refuse(
                            "text follows a closing quote; write a quote in a cell twice",
                        );
                    }
                }
            }
            if record.as_slice().len() + cell.len() > MAX_ROW_BYTES || record.len() > MAX_CELLS {
                return refuse(
                    "the row has over 256 MiB or 65,536 cells; a quote may not be closed",
                );
            }
            let len = bytes.len();
            text.consume(len);
        }
    }
}
