//! Importing tables. Each becomes one [file of rows](crate::row_file), which appears whole or not at
//! all. A thread parses and encodes, while the caller's task stores what that has made.

mod csv;
mod jsonl;
#[cfg(feature = "parquet")]
mod parquet;

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Read},
};

use bytes::Bytes;
use encoding_rs_io::DecodeReaderBytesBuilder;
use futures::{StreamExt, stream};
use phdfs_common::path::StorePath;
use tokio::{sync::mpsc, task::spawn_blocking};

use super::{Archive, PutOptions, import::names, plan::upload};
use crate::{
    Error, Report, Result,
    connection::Connection,
    local_files::attributes,
    row_file::{EXTENSION, RowWriter},
    write::{Header, Hints, Ingest, Parts},
};

const PARTS_AHEAD: usize = 4;

/// A table's text, decompressed and in UTF-8.
fn text_of(table: &Archive) -> io::Result<impl BufRead + use<>> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    let text = decoder.utf8_passthru(true).strip_bom(true).build(table.decompressed()?);
    Ok(BufReader::with_capacity(256 << 10, text))
}

/// Says where in a table something is wrong.
fn at(unit: &str, number: u64, why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{unit} {number}: {why}"))
}

/// Writes the rows of `table`, and gives warnings.
fn read(
    table: &Archive,
    rows: &mut RowWriter,
    earlier: &mut csv::Earlier,
) -> io::Result<Vec<String>> {
    let name = table.name.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_named = |kinds: &[&str]| name.split('.').skip(1).any(|part| kinds.contains(&part));
    let mut head = Vec::new();
    text_of(table)?.take(512).read_to_end(&mut head)?;
    if head.starts_with(b"PAR1") || name.ends_with(".parquet") {
        #[cfg(feature = "parquet")]
        return parquet::read(&table.name, rows);
        #[cfg(not(feature = "parquet"))]
        return Err(io::Error::other("phdfs-client was built without its feature `parquet`"));
    }
    if is_named(&["csv", "tsv"]) {
        csv::read(|| text_of(table), rows, earlier)
    } else if is_named(&["jsonl", "ndjson", "json"]) || head.trim_ascii().starts_with(b"{") {
        jsonl::read(text_of(table)?, rows).map(|()| Vec::new())
    } else {
        Err(io::Error::other("it is not JSONL or Parquet; if it is CSV, name it .csv or .tsv"))
    }
}

/// What each table will be stored as. Nothing has been written if this fails.
fn headers(tables: &[Archive], target: &StorePath) -> Result<Vec<(Header, u64)>> {
    let mut taken = HashMap::new();
    let header = |table: &Archive| {
        let failed = |why: &str| Error::local(&table.name, io::Error::other(why));
        let found = (!table.is_stream()).then(|| table.name.metadata()).transpose();
        let metadata = found.map_err(|cause| Error::local(&table.name, cause))?;
        let metadata = metadata.filter(|own| own.is_file());
        let metadata =
            metadata.ok_or_else(|| failed("rows are imported from files, each by name"))?;
        let name = table.name.file_name().and_then(|name| name.to_str());
        let name = name.ok_or_else(|| failed("its name is not UTF-8"))?;
        if let Some(other) = taken.insert(name.to_owned(), table.name.clone()) {
            return Err(failed(&format!(
                "{other:?} has the same name; import each into a directory of its own"
            )));
        }
        let path = target.inner.join(&format!("{name}{EXTENSION}"))?;
        Ok((Header::new(path, attributes(&metadata)), metadata.len()))
    };
    tables.iter().map(header).collect()
}

/// Stores the rows of each of `tables` below `target`.
pub(crate) async fn import_rows(
    connection: &Connection,
    tables: Vec<Archive>,
    target: &str,
    options: PutOptions,
) -> Result<Report> {
    if options.fields.is_some() || options.is_layout_chosen || !options.filter.takes_all() {
        return Err(Error::invalid("options", "rows take no fields, layout or filter"));
    }
    let target: StorePath = target.parse()?;
    let upload =
        upload(connection, "import", names(&tables), &options, &target, tables.len() > 1).await?;
    upload.run(Box::pin(store(&upload.connection, tables, target, options))).await
}

async fn store(
    connection: &Connection,
    tables: Vec<Archive>,
    target: StorePath,
    options: PutOptions,
) -> Result<Report> {
    let top = target.clone();
    let checked = spawn_blocking(move || headers(&tables, &top).map(|headers| (tables, headers)));
    let (tables, headers) = checked.await??;
    let progress = options.progress.clone();
    progress.found(tables.len() as u64, headers.iter().map(|(_, size)| size).sum());
    // The rows' bytes are not those of their source, so progress is counted here.
    let (mut ingest, _) =
        Ingest::start(connection, &target, options.write, Default::default()).await?;

    let mut earlier = csv::Earlier::new();
    for (table, (header, size)) in tables.into_iter().zip(headers) {
        let mut columns = earlier.clone();
        let (name, (sender, mut receiver)) = (table.name.clone(), mpsc::channel(PARTS_AHEAD));
        let mut reading = spawn_blocking(move || {
            let mut send = |part: Bytes| {
                sender.blocking_send(part).map_err(|_| io::ErrorKind::BrokenPipe.into())
            };
            let mut rows = RowWriter::new(&mut send);
            let warnings = read(&table, &mut rows, &mut columns)?;
            io::Result::Ok((rows.finish()?, warnings, columns))
        });
        let mut outcome = None;
        // The file ends well only if the reading does.
        let end = async {
            let failed = |cause| Error::local(&name, cause);
            let read = (&mut reading).await.map_err(Error::from).and_then(|r| r.map_err(failed));
            read.map(|read| outcome = Some(read)).map(|()| Bytes::new())
        };
        let parts = stream::poll_fn(|context| receiver.poll_recv(context)).map(Ok);
        let parts = Parts { header, size: 0, parts: parts.chain(stream::once(end)).boxed() };
        let failure = ingest.store_large(Hints::default(), parts, None).await?;
        ingest.report.failures.extend(failure);
        if let Some((rows, mut warnings, columns)) = outcome {
            earlier = columns;
            warnings.extend((rows == 0).then(|| "it holds no rows".to_owned()));
            ingest.report.rows += rows;
            ingest.report.warnings.extend(warnings.iter().map(|text| format!("{name:?}: {text}")));
        }
        progress.done(1, size);
    }
    ingest.finish().await
}
