//! CSV, as programs and spreadsheets save it.
//!
//! The top of the file gives its [`dialect`]. One pass then finds what each column holds, and a
//! second writes the rows. A column is numbers only if all its cells are, as they are written, so
//! `007` stays text.

mod dialect;
mod records;

use std::io::{self, Read};

use rmp::encode;

use self::{dialect::Dialect, records::Records};
use super::at;
use crate::row_file::RowWriter;

/// What all the cells of a column are, apart from the empty ones.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Unknown,
    Integer,
    Float,
    Bool,
    Text,
}

/// The number in a cell. Where semicolons separate cells, a comma is the decimal point.
fn float(cell: &str, separator: u8) -> Option<f64> {
    let digits = cell.strip_prefix('-').unwrap_or(cell).as_bytes();
    let is_plain = !matches!(digits, [b'0', b'0'..=b'9', ..] | [b'+', ..]);
    // A longer run of digits is some kind of id, which a float would round.
    let is_long_id = digits.len() > 15 && digits.iter().all(u8::is_ascii_digit);
    let is_number = is_plain && !is_long_id && digits.iter().any(u8::is_ascii_digit);
    let number = match separator == b';' && is_number {
        true => cell.replace(',', ".").parse::<f64>(),
        false => cell.parse(),
    };
    number.ok().filter(|number| is_number && number.is_finite())
}

impl Kind {
    fn of(cell: &str, separator: u8) -> Self {
        let is = |word: &str| cell.eq_ignore_ascii_case(word);
        if cell.is_empty() || is("nan") {
            Self::Unknown
        } else if cell.parse::<i64>().is_ok_and(|number| number.to_string() == cell) {
            Self::Integer
        } else if is("true") || is("false") {
            Self::Bool
        } else {
            float(cell, separator).map_or(Self::Text, |_| Self::Float)
        }
    }

    fn with(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unknown, kind) | (kind, Self::Unknown) => kind,
            (Self::Integer, Self::Float) | (Self::Float, Self::Integer) => Self::Float,
            _ if self == other => self,
            _ => Self::Text,
        }
    }

    fn write(self, cell: &str, separator: u8, bytes: &mut Vec<u8>) -> io::Result<()> {
        let trimmed = cell.trim();
        let changed = || io::Error::other("the file changed while it was being read");
        match self {
            Self::Text | Self::Unknown => encode::write_str(bytes, cell)?,
            _ if Self::of(trimmed, separator) == Self::Unknown => encode::write_nil(bytes)?,
            Self::Bool => encode::write_bool(bytes, trimmed.eq_ignore_ascii_case("true"))?,
            Self::Integer => {
                _ = encode::write_sint(bytes, trimmed.parse().map_err(|_| changed())?)?
            }
            Self::Float => {
                let number = float(trimmed, separator).or_else(|| trimmed.parse().ok());
                encode::write_f64(bytes, number.ok_or_else(changed)?)?;
            }
        }
        Ok(())
    }
}

/// Hands `visit` the cells of each row below the header.
fn each_row(
    text: impl Read,
    dialect: &Dialect,
    mut visit: impl FnMut(&csv::StringRecord) -> io::Result<()>,
) -> io::Result<()> {
    let mut records = Records::new(text, dialect.separator, dialect.has_quotes);
    let names = &dialect.names;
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
        visit(record).map_err(|cause| at("line", line, cause))?;
    }
    Ok(())
}

/// What each column holds.
fn kinds(text: impl Read, dialect: &Dialect) -> io::Result<Vec<Kind>> {
    let mut kinds = vec![Kind::Unknown; dialect.names.len()];
    each_row(text, dialect, |record| {
        for (kind, cell) in kinds.iter_mut().zip(record).filter(|(kind, _)| **kind != Kind::Text) {
            *kind = kind.with(Kind::of(cell.trim(), dialect.separator));
        }
        Ok(())
    })?;
    Ok(kinds)
}

/// `open` gives the text from its start. The result is warnings.
pub(super) fn read<R: Read>(
    open: impl Fn() -> io::Result<R>,
    rows: &mut RowWriter,
) -> io::Result<Vec<String>> {
    let Some(mut dialect) = Dialect::of(open()?)? else { return Ok(Vec::new()) };
    let kinds = match kinds(open()?, &dialect) {
        // Many programs that write tabs never quote, so their quotes are plain text.
        Err(cause) if dialect.separator == b'\t' && dialect.has_quotes => {
            dialect.has_quotes = false;
            kinds(open()?, &dialect).map_err(|_| cause)?
        }
        kinds => kinds?,
    };
    let (mut columns, mut warnings) = (Vec::new(), std::mem::take(&mut dialect.warnings));
    for (at_cell, (name, &kind)) in dialect.names.iter().zip(&kinds).enumerate() {
        if name.is_empty() && kind == Kind::Unknown {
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
        columns.push((at_cell, kind));
    }
    each_row(open()?, &dialect, |record| {
        for (column, &(at_cell, kind)) in columns.iter().enumerate() {
            let cell = record.get(at_cell).unwrap_or_default();
            rows.cell(column, |bytes| kind.write(cell, dialect.separator, bytes))?;
        }
        rows.end_row()
    })?;
    Ok(warnings)
}
