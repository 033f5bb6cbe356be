//! A user's grouping, from a table as a spreadsheet saves it.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use csv::{ReaderBuilder, StringRecord};
use phdfs_common::path::{InnerPath, StorePath};
use unicode_normalization::UnicodeNormalization;

use crate::{Error, Grouping, Result};

const SEPARATORS: [u8; 4] = *b",;\t|";
const COLUMNS: [&str; 2] = ["path", "group"];
/// Room for the longest path, and for many other columns.
const MAX_ROW_BYTES: u64 = 1 << 20;
/// How far down the header is looked for.
const MAX_HEADER_ROW: usize = 10_000;
/// A spreadsheet may save all of its million rows.
const MAX_EMPTY_ROWS: usize = 2 << 20;

/// Which files belong together, from a CSV file with the columns `path` and `group`.
///
/// ```no_run
/// use phdfs_client::{Groups, Layout, PutOptions};
///
/// let groups = Groups::load("patients.csv", "/scans")?;
/// let options = PutOptions::default().layout(Layout::Groups(std::sync::Arc::new(groups)));
/// # Ok::<(), phdfs_client::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Groups({file:?}, {} paths)", rows.len())]
pub struct Groups {
    file: PathBuf,
    /// By path below the dataset, with accents composed, as macOS often does not store them.
    rows: HashMap<String, Row>,
}

struct Row {
    /// As a spreadsheet numbers it.
    number: usize,
    written: Box<str>,
    /// Below the dataset, with its accents as written.
    path: InnerPath,
    group: Box<str>,
}

impl Groups {
    /// Reads `file`, whose paths start from the stored directory `dir`: the target of a put.
    ///
    /// Cells may be separated by commas, semicolons, tabs or bars. Other columns, empty rows and
    /// rows above the header are ignored, and `\` in a path stands for `/`.
    pub fn load(file: impl AsRef<Path>, dir: &str) -> Result<Self> {
        let file = file.as_ref().to_owned();
        let bytes =
            File::open(&file).and_then(read_lines).map_err(|cause| Error::local(&file, cause))?;
        match parse(&bytes, &dir.parse()?) {
            Ok(rows) => Ok(Self { file, rows }),
            Err(why) => Err(invalid(&file, why)),
        }
    }
}

/// Reads all of `input`, but stops inside a line that is too long for a row and may never end.
fn read_lines(mut input: impl Read) -> io::Result<Vec<u8>> {
    // Twice a row's limit, since UTF-16 takes up to twice the bytes.
    let step = 2 * MAX_ROW_BYTES + 2;
    let mut bytes = Vec::new();
    loop {
        let start = bytes.len();
        let len = input.by_ref().take(step).read_to_end(&mut bytes)?;
        if len < step as usize || !bytes[start..].iter().any(|byte| b"\n\r".contains(byte)) {
            return Ok(bytes);
        }
    }
}

impl Grouping for Groups {
    fn group(&self, path: &str) -> Option<String> {
        self.rows.get(&composed(path)).map(|row| row.group.to_string())
    }

    fn check(&self, is_known: &dyn Fn(&str) -> bool) -> Result<()> {
        let is_known = |(composed, row): &(&String, &Row)| {
            is_known(row.path.as_str())
                || is_known(composed)
                || is_known(&composed.nfd().collect::<String>())
        };
        let unknown: Vec<_> = self.rows.iter().filter(|row| !is_known(row)).collect();
        let Some((_, Row { number, written, .. })) = unknown.iter().min_by_key(|(_, r)| r.number)
        else {
            return Ok(());
        };
        let others = match unknown.len() - 1 {
            0 => String::new(),
            others => format!(" (nor for {others} more of the {} rows)", self.rows.len()),
        };
        let why = format!(
            "row {number}: there is no file {written:?}{others}; a path starts inside the \
             directory or archive being packed"
        );
        Err(invalid(&self.file, why))
    }
}

fn composed(path: &str) -> String {
    if path.is_ascii() { path.to_owned() } else { path.nfc().collect() }
}

/// One spelling for all names that look alike in a spreadsheet.
fn group_name(cell: &str) -> Box<str> {
    let name: String = cell.nfkc().collect();
    let words = name.split(|c: char| c.is_whitespace() || c.is_control());
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ").into()
}

fn invalid(file: &Path, why: String) -> Error {
    Error::invalid(format!("groups file {file:?}"), why)
}

/// The rows of `text`, each with its number. A row that is too long is the last, as an error.
fn records(
    text: &str,
    separator: u8,
) -> impl Iterator<Item = Result<(usize, StringRecord), String>> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true);
    let (mut reader, mut number) = (builder.from_reader(text.as_bytes().take(0)), 0);
    std::iter::from_fn(move || {
        // A record takes eight bytes for each cell, so the reader is given only so much for one.
        reader.get_mut().set_limit(2 * MAX_ROW_BYTES);
        let (start, mut record) = (reader.position().byte(), StringRecord::new());
        // Text in memory, read flexibly, gives an error only where the limit cuts a character.
        let has_ended = matches!(reader.read_record(&mut record), Ok(false));
        // The reader passes over empty lines, which a spreadsheet shows as rows.
        let rest = text.as_bytes()[start as usize..].iter().take(MAX_ROW_BYTES as usize);
        number += 1 + rest.take_while(|&&byte| byte == b'\n').count();
        if reader.position().byte() - start > MAX_ROW_BYTES {
            return Some(Err(format!(
                "row {number} is longer than 1 MiB; a quote may not be closed"
            )));
        }
        (!has_ended).then_some(Ok((number, record)))
    })
}

/// The reader leaves the quotes of a cell that starts with a space.
fn cell(text: &str) -> &str {
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(text)
}

fn columns_named(record: &StringRecord, name: &str) -> Vec<usize> {
    (0..record.len()).filter(|&at| cell(&record[at]).eq_ignore_ascii_case(name)).collect()
}

fn is_header(record: &StringRecord) -> bool {
    COLUMNS.iter().all(|name| !columns_named(record, name).is_empty())
}

fn parse(bytes: &[u8], dir: &StorePath) -> Result<HashMap<String, Row>, String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // The last newline makes a quote that is never closed show in its cell.
    let text = match text.contains('\r') {
        true => text.replace("\r\n", "\n").replace('\r', "\n") + "\n",
        false => [&text, "\n"].concat(),
    };
    let check_lines = |count| {
        let long = text.lines().take(count).position(|line| line.len() as u64 > MAX_ROW_BYTES);
        long.map_or(Ok(()), |at| Err(format!("row {} is longer than 1 MiB", at + 1)))
    };
    if is_malformed {
        // Reading may have stopped inside a character of a line that is too long.
        check_lines(usize::MAX)?;
        let row = text.lines().take_while(|line| !line.contains('\u{fffd}')).count() + 1;
        return Err(format!("row {row} is not UTF-8 text; save the file as \"CSV UTF-8\""));
    }
    let find_header = |&separator: &u8| {
        let mut records = records(&text, separator);
        let top = records.by_ref().map_while(Result::ok).take_while(|row| row.0 <= MAX_HEADER_ROW);
        let header = { top }.find(|(_, record)| is_header(record))?;
        Some((header, records))
    };
    let Some(((header_row, mut header), records)) = SEPARATORS.iter().find_map(find_header) else {
        check_lines(MAX_HEADER_ROW)?;
        let first = text.lines().zip(1..).find(|(line, _)| !line.trim().is_empty());
        let (line, row) = first.ok_or("it is empty")?;
        let line: String = line.chars().take(80).collect();
        return Err(format!("no row names the columns `path` and `group`; row {row} is {line:?}"));
    };
    let mut columns = find_columns(&header, header_row)?;
    let (mut rows, mut last, mut empty_rows) = (HashMap::new(), None, 0);
    for numbered in records {
        let (number, record) = numbered?;
        if record.iter().all(|text| cell(text).is_empty()) {
            empty_rows += 1;
            if empty_rows > MAX_EMPTY_ROWS {
                return Err(format!("row {number}: over {MAX_EMPTY_ROWS} rows are empty"));
            }
            continue;
        }
        // Tables that were joined repeat their header.
        if is_header(&record) {
            (columns, header) = (find_columns(&record, number)?, record);
            continue;
        }
        let row = parse_row(&record, number, columns, header.len(), dir)
            .map_err(|why| format!("row {number}: {why}"))?;
        match rows.entry(composed(row.path.as_str())) {
            Entry::Vacant(free) => drop(free.insert(row)),
            Entry::Occupied(known) if known.get().group == row.group => {}
            Entry::Occupied(known) => {
                let (Row { written, group, .. }, first) = (row, known.get());
                return Err(format!(
                    "row {number}: {written:?} is in the group {group:?}, but in {:?} by row {}",
                    first.group, first.number
                ));
            }
        }
        last = Some((number, record));
    }
    match last {
        None => Err(format!("there are no rows below the header in row {header_row}")),
        Some((number, record)) if is_unclosed(&record, &text) => {
            Err(format!("row {number}: a quote is never closed"))
        }
        Some(_) => Ok(rows),
    }
}

/// Whether the last `record` of `text` has taken in all that follows a stray quote.
fn is_unclosed(record: &StringRecord, text: &str) -> bool {
    let cell = record.iter().next_back().unwrap_or_default();
    cell.ends_with('\n') && !text.trim_end().ends_with("\n\"")
}

fn find_columns(header: &StringRecord, number: usize) -> Result<[usize; 2], String> {
    let [path, group] = COLUMNS.map(|name| match columns_named(header, name)[..] {
        [only] => Ok(only),
        _ => Err(format!("row {number}: several columns are named `{name}`; rename all but one")),
    });
    Ok([path?, group?])
}

fn parse_row(
    record: &StringRecord,
    number: usize,
    columns: [usize; 2],
    width: usize,
    dir: &StorePath,
) -> Result<Row, String> {
    if record.iter().skip(width).any(|text| !cell(text).is_empty()) {
        return Err("it has more cells than the header; quote a cell that holds a separator".into());
    }
    let [written, group] = columns.map(|at| cell(record.get(at).unwrap_or_default()));
    match [written, group] {
        ["", _] => return Err("it has no path".into()),
        [_, ""] => return Err(format!("{written:?} has no group; give it one or delete the row")),
        [_, "#N/A" | "#REF!" | "#VALUE!" | "#NAME?" | "#DIV/0!" | "#NUM!" | "#NULL!"] => {
            return Err(format!("the group of {written:?} is {group}, the error of a formula"));
        }
        cells if cells.iter().any(|cell| cell.contains('\n')) => {
            return Err("a cell runs over several lines; a quote may not be closed".into());
        }
        _ => {}
    }
    let path = written.replace('\\', "/");
    // A whole stored path, as `ls` prints it.
    let path = path.strip_prefix(&format!("{dir}/")).unwrap_or(&path);
    let path = dir.inner.join(path).map_err(|cause| cause.to_string())?;
    Ok(Row { number, written: written.into(), path, group: group_name(group) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: impl AsRef<[u8]>) -> Result<String, String> {
        let rows = parse(bytes.as_ref(), &"/ds/in".parse().unwrap())?;
        let mut rows: Vec<_> = rows.iter().map(|(path, r)| format!("{path}={}", r.group)).collect();
        rows.sort();
        Ok(rows.join(" "))
    }

    #[test]
    fn every_way_of_saving_a_table_gives_the_same_groups() {
        let clean = "path,group\nd/é.jpg,007\n\"a,b.jpg\",x y\n";
        let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            clean,
            "path,group\nd/e\u{301}.jpg,００７\n\"a,b.jpg\",x\u{a0} y\0\n",
            "\u{feff}path,group\r\nd/é.jpg,007\r\n\"a,b.jpg\",x y",
            "path,group\rd/é.jpg,007\r\"a,b.jpg\",x y\r",
            "sep=;\nPath;GROUP\nd\\é.jpg;007\na,b.jpg;x y\n",
            "My groups, v2\t\t\n\n\tgroup\tnote\tpath\n\t007\t\"two\nlines\"\t./d/é.jpg\n\t\t\n\tx y\t\ta,b.jpg\n",
            " path | \"group\" \n /ds/in/d/é.jpg | 007 |\n a,b.jpg | \"x y\"\n",
            "path,group\nd/é.jpg,007\nd/é.jpg,007\n\u{feff}group,path\nx y,\"a,b.jpg\"\n,\n",
        ];
        for bytes in texts.map(Vec::from).into_iter().chain([utf16]) {
            assert_eq!(read(&bytes).unwrap(), "in/a,b.jpg=x y in/d/é.jpg=007", "{bytes:?}");
        }
    }

    #[test]
    fn an_accent_matches_a_stored_one_whether_composed_or_not() {
        let spellings = ["é", "e\u{301}"];
        for written in spellings {
            let rows =
                parse(format!("path,group\n{written},1").as_bytes(), &"/ds".parse().unwrap());
            let groups = Groups { file: PathBuf::new(), rows: rows.unwrap() };
            for stored in spellings {
                groups.check(&|path| path == stored).unwrap();
                assert_eq!(groups.group(stored).unwrap(), "1");
            }
            assert!(groups.check(&|path| path == "e").is_err());
        }
    }

    #[test]
    fn a_row_that_is_too_long_is_refused_even_if_it_never_ends() {
        let endless = read_lines(b"path,group\na,1\n".chain(io::repeat(b','))).unwrap();
        let over_many_lines = format!("path,group\na,1\n{}\nb,2\n", "\"é\n\",".repeat(1 << 20));
        for bytes in [endless, over_many_lines.into()] {
            assert!(read(bytes).unwrap_err().starts_with("row 3 is longer than 1 MiB"));
        }
        let wide = ",".repeat(MAX_ROW_BYTES as usize - 10);
        let table = format!("path,group\na,1{wide}\nb,2{wide}\nc,3{wide}\n");
        assert_eq!(read(read_lines(table.as_bytes()).unwrap()).unwrap(), "in/a=1 in/b=2 in/c=3");
    }

    #[test]
    fn a_table_that_is_ambiguous_is_refused_with_its_row() {
        for (bytes, start) in [
            (
                &b"path,group\r\n\r\na,1\r\n./a,2\r\n"[..],
                "row 4: \"./a\" is in the group \"2\", but in \"1\" by row 3",
            ),
            (b"title\npath,group,Group\n", "row 2: several columns are named `group`"),
            (b"path,group,note\na,1,\"x\ny\"\nb,c,2,3\n", "row 3: it has more cells"),
            (b"path,group\na,1\nb,\n", "row 3: \"b\" has no group"),
            (b"path,group\na,#N/A\n", "row 2: the group of \"a\" is #N/A"),
            (b"path,group\n,1\n", "row 2: it has no path"),
            (b"path,group\na,\"1\nb,2\n", "row 2: a cell runs over several lines"),
            (b"path,group,note\na,1,\"5 inch\nb,2,\n", "row 2: a quote is never closed"),
            (b"path,group\n../a,1\n", "row 2: invalid path"),
            (b"path,group\ncaf\xe9,1\n", "row 2 is not UTF-8"),
            (b"\na.jpg,1\n", "no row names the columns `path` and `group`; row 2 is \"a.jpg,1\""),
            (b"path,group\n", "there are no rows below the header"),
            (b"", "it is empty"),
        ] {
            let message = read(bytes).unwrap_err();
            assert!(message.starts_with(start), "{message}");
        }
    }
}
