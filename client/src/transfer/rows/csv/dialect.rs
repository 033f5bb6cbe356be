//! Telling from the top of a table what separates its cells, and which line is its header.

use std::io::{self, Read};

use csv::StringRecord;

use super::records::Records;
use crate::{error::Excerpt, transfer::rows::at};

const SEPARATORS: [u8; 4] = *b",;\t|";
const TOP_BYTES: u64 = 1 << 20;
const TOP_RECORDS: usize = 200;
/// The most lines of a title above the header.
const TITLE_LINES: usize = 10;

pub(super) struct Dialect {
    pub separator: u8,
    pub has_quotes: bool,
    pub header_line: u64,
    pub names: Vec<String>,
    /// The cells up to the last that has a name.
    pub width: usize,
    pub warnings: Vec<String>,
}

/// A cell as the name of a column.
pub(super) fn name(cell: &str) -> &str {
    cell.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

fn filled(record: &StringRecord) -> usize {
    record.iter().filter(|cell| !name(cell).is_empty()).count()
}

/// How well a table's top reads with one separator.
struct Reading {
    dialect: Dialect,
    /// The rows below the header that have as many cells as it, and that have not.
    fitting: usize,
    others: usize,
}

impl Reading {
    /// With `is_single`, the header is the first line. Otherwise it is the first that names several
    /// columns and is not set off from a wider one by an empty line.
    fn new(top: &[u8], separator: u8, has_quotes: bool, is_single: bool) -> Option<Self> {
        let (mut reader, mut records) = (Records::new(top, separator, has_quotes), Vec::new());
        // The full reading reports an error, which here may be only where `top` was cut.
        while records.len() < TOP_RECORDS
            && let Ok(Some((line, record))) = reader.next()
        {
            records.push((line, record.clone()));
        }
        let is_title = |at: usize| {
            let ((line, record), rest) = (&records[at], &records[at + 1..]);
            let is_set_off = rest.first().is_some_and(|(next, _)| *next > line + 1)
                && !record.as_slice().contains('\n')
                && rest.iter().all(|(_, row)| row.len() > record.len());
            // Pandas leaves the name of its index empty.
            let has_index = record.len() == 2 && name(&record[0]).is_empty();
            (filled(record) < 2 && !has_index) || is_set_off
        };
        let header =
            (0..records.len().min(TITLE_LINES + 1)).find(|&at| is_single || !is_title(at))?;
        let (title, [(header_line, header), rows @ ..]) = records.split_at(header) else {
            return None;
        };
        let names: Vec<_> = header.iter().map(|cell| name(cell).to_owned()).collect();
        let width = names.iter().rposition(|name| !name.is_empty())? + 1;
        let fits = |row: &&(u64, StringRecord)| (width..=names.len()).contains(&row.1.len());
        let fitting = rows.iter().filter(fits).count();
        let warning = title.first().map(|(_, first)| {
            let first = Excerpt(first.as_slice());
            format!("line {header_line} was taken as the header, and {first} above it as a title")
        });
        let (header_line, warnings) = (*header_line, Vec::from_iter(warning));
        let dialect = Dialect { separator, has_quotes, header_line, names, width, warnings };
        Some(Self { dialect, fitting, others: rows.len() - fitting })
    }

    /// A header that is on the first line is believed, so that a row which does not fit it is named.
    fn is_plausible(&self) -> bool {
        self.dialect.warnings.is_empty() || self.fitting > 4 * self.others
    }

    fn merit(&self) -> (bool, bool, usize) {
        (self.fitting >= self.others, self.dialect.warnings.is_empty(), self.fitting)
    }
}

impl Dialect {
    /// There is none if `text` is empty.
    pub fn of(text: impl Read) -> io::Result<Option<Self>> {
        let mut top = Vec::new();
        text.take(TOP_BYTES).read_to_end(&mut top)?;
        let ways = SEPARATORS.map(|separator| (separator, true)).into_iter();
        let read = |(separator, has_quotes)| Reading::new(&top, separator, has_quotes, false);
        let mut readings: Vec<_> = ways.filter_map(read).filter(Reading::is_plausible).collect();
        readings.sort_by_key(|one| std::cmp::Reverse((one.merit(), one.dialect.width)));
        if let [best, next, ..] = &readings[..]
            && (best.merit(), best.dialect.width) == (next.merit(), next.dialect.width)
        {
            let [a, b] = [best, next].map(|one| char::from(one.dialect.separator));
            let why = format!("either {a:?} or {b:?} could separate its cells; put each in quotes");
            return Err(at("line", best.dialect.header_line, why));
        }
        if let Some(best) = readings.into_iter().next() {
            return Ok(Some(best.dialect));
        }
        // One column, whose text keeps any commas. If its first line cannot be read, this says why.
        Records::new(&top[..], b'\t', true).next()?;
        Ok(Reading::new(&top, b'\t', true, true).map(|single| single.dialect))
    }
}
