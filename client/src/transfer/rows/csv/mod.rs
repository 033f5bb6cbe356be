//! CSV, as programs and spreadsheets save it.
//!
//! The top of the file gives its [`dialect`]. One pass then finds what each column holds, and a
//! second writes the rows. A column is numbers only if all its cells are, as they are written, so
//! `007` stays text.

mod column;
mod dialect;
mod records;

use std::{
    collections::HashMap,
    io::{self, Read},
};

use self::{
    column::{Column, Kind},
    dialect::Dialect,
    records::Records,
};
use super::at;
use crate::row_file::RowWriter;

/// What the columns of an import's earlier tables hold, by name.
pub(super) type Earlier = HashMap<String, &'static str>;

/// Hands `visit` each row below the header, and its line. The result is a warning.
fn each_row(
    text: impl Read,
    dialect: &Dialect,
    mut visit: impl FnMut(&csv::StringRecord, u64) -> io::Result<()>,
) -> io::Result<Option<String>> {
    let mut records = Records::new(text, dialect.separator, dialect.has_quotes);
    let (names, mut last) = (&dialect.names, 0);
    while let Some((line, record)) = records.next()? {
        let cells = || record.iter().map(dialect::name);
        // Tables that were joined repeat their header.
        if line <= dialect.header_line || (names.len() > 1 && cells().eq(names)) {
            continue;
        }
        if record.len() < dialect.width || cells().skip(names.len()).any(|cell| !cell.is_empty()) {
            let (found, wanted, header) = (record.len(), dialect.width, dialect.header_line);
            let why = format!("it has {found} cells, and the header in line {header} has {wanted}");
            return Err(at("line", line, why));
        }
        visit(record, line).map_err(|cause| at("line", line, cause))?;
        last = line;
    }
    let left_out = records.first_blank.filter(|line| *line < last);
    Ok(left_out.map(|line| format!("rows of empty cells were left out, first in line {line}")))
}

/// What each column holds, and warnings.
fn survey(text: impl Read, dialect: &Dialect) -> io::Result<(Vec<Column>, Vec<String>)> {
    let (mut columns, mut swallowed) = (vec![Column::default(); dialect.names.len()], None);
    let blank = each_row(text, dialect, |record, line| {
        for (column, cell) in columns.iter_mut().zip(record) {
            column.note(cell, dialect.separator, line);
            if dialect.separator == b'\t' && cell.contains('\n') && cell.contains('\t') {
                swallowed.get_or_insert(line);
            }
        }
        Ok(())
    })?;
    let swallowed = swallowed.map(|line| {
        format!("a quoted cell in line {line} has tabs and line breaks, and so may hold other rows")
    });
    Ok((columns, blank.into_iter().chain(swallowed).collect()))
}

/// `open` gives the text from its start. The result is warnings.
pub(super) fn read<R: Read>(
    open: impl Fn() -> io::Result<R>,
    rows: &mut RowWriter,
    earlier: &mut Earlier,
) -> io::Result<Vec<String>> {
    let Some(mut dialect) = Dialect::of(open()?)? else { return Ok(Vec::new()) };
    let (seen, mut remarks) = match survey(open()?, &dialect) {
        // Many programs that write tabs never quote, so their quotes are plain text.
        Err(cause) if dialect.separator == b'\t' && dialect.has_quotes => {
            dialect.has_quotes = false;
            survey(open()?, &dialect).map_err(|_| cause)?
        }
        found => found?,
    };
    let (mut columns, mut warnings) = (Vec::new(), std::mem::take(&mut dialect.warnings));
    for (at_cell, (name, column)) in dialect.names.iter().zip(&seen).enumerate() {
        let kind = column.kind;
        if name.is_empty() && kind == Kind::Missing {
            continue;
        }
        // What pandas calls it, which writes its index with no name.
        let name = if name.is_empty() { &format!("Unnamed: {at_cell}") } else { name };
        if rows.column(name)? != columns.len() {
            return Err(at("line", dialect.header_line, format!("two columns are named {name:?}")));
        }
        let named = Kind::of(name, dialect.separator);
        if warnings.is_empty() && named != Kind::Text && kind.with(named) == kind {
            let line = dialect.header_line;
            warnings
                .push(format!("line {line} was taken as the header, though it looks like a row"));
        }
        if let Some(cell) = column.odd_one() {
            remarks.push(format!("the column {name:?} is text because of {cell}"));
        }
        if let Some(here) = kind.name()
            && let there = *earlier.entry(name.clone()).or_insert(here)
            && there != here
        {
            remarks
                .push(format!("the column {name:?} has {here}, and {there} in an earlier table"));
        }
        columns.push((at_cell, kind));
    }
    each_row(open()?, &dialect, |record, _| {
        for (column, &(at_cell, kind)) in columns.iter().enumerate() {
            let cell = record.get(at_cell).unwrap_or_default();
            rows.cell(column, |bytes| kind.write(cell, dialect.separator, bytes))?;
        }
        rows.end_row()
    })?;
    Ok([warnings, remarks].concat())
}
