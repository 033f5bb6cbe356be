//! Reading the [files of rows](crate::row_file) that an import has made.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::{
    Join, Row,
    slices::{Cut, Slices, files_of},
};
use crate::{
    Dataset, Error, Result,
    error::Excerpt,
    row_file::{EXTENSION, Segments, TRAILER_BYTES, Tail, split_cell, tail_lengths},
};

/// Each file's tail, and a choice for each of its layouts.
pub(super) struct RowFiles(Vec<(Tail, Vec<Choice>)>);

/// What to fetch of a row for the wanted columns.
struct Choice {
    /// Runs of segments.
    runs: Vec<Range<usize>>,
    /// The item that each cell in them is, if it is wanted.
    items: Vec<Option<usize>>,
}

impl Choice {
    /// `item_of` has the item of each of the file's columns.
    fn new(layout: &Segments, item_of: &[Option<usize>]) -> Self {
        let (mut runs, mut items) = (Vec::<Range<usize>>::new(), Vec::new());
        for (segment, columns) in layout.iter().enumerate() {
            if columns.iter().any(|&column| item_of[column].is_some()) {
                match runs.last_mut() {
                    Some(run) if run.end == segment => run.end += 1,
                    _ => runs.push(segment..segment + 1),
                }
                items.extend(columns.iter().map(|&column| item_of[column]));
            }
        }
        Self { runs, items }
    }
}

impl RowFiles {
    pub fn ranges(&self, file: usize, row: usize) -> impl Iterator<Item = Range<u64>> {
        let (tail, choices) = &self.0[file];
        let place = tail.place(row);
        choices[place.layout].runs.iter().map(move |run| place.span(run))
    }

    /// Hands `each` the item and value of a row's wanted cells, from the bytes of its ranges.
    pub fn cells(
        &self,
        (file, row): (usize, usize),
        fetched: impl Iterator<Item = Bytes>,
        mut each: impl FnMut(usize, Bytes),
    ) -> Result<()> {
        let (tail, choices) = &self.0[file];
        let mut items = choices[tail.place(row).layout].items.iter();
        let damaged = |why| Error::invalid("row", why);
        for mut bytes in fetched {
            while !bytes.is_empty() {
                let value = split_cell(&mut bytes).map_err(damaged)?;
                if let Some(&Some(item)) = items.next().filter(|_| !value.is_empty()) {
                    each(item, value);
                }
            }
        }
        Ok(())
    }
}

async fn tails(dataset: &Dataset, files: &[usize]) -> Result<Vec<Tail>> {
    let size = |file: usize| dataset.file(file).size;
    let invalid = |file: usize| move |why| Error::invalid(dataset.whole_path(file), why);
    let end = |file: usize, len: u64| (file, size(file).saturating_sub(len)..size(file));
    if let Some(&empty) = files.iter().find(|&&file| size(file) == 0) {
        return Err(invalid(empty)("it is empty".into()));
    }
    let trailers = files.iter().map(|&file| end(file, TRAILER_BYTES)).collect();
    let ranges = files
        .iter()
        .zip(dataset.read_ranges(trailers).await?)
        .map(|(&file, trailer)| Ok(end(file, tail_lengths(&trailer).map_err(invalid(file))?.1)));
    let tails = dataset.map_ranges(ranges.collect::<Result<_>>()?).await?;
    let parse = |(&file, tail)| Tail::parse(tail, size(file)).map_err(invalid(file));
    files.iter().zip(tails).map(parse).collect()
}

/// The columns that are `wanted`, or else those of all files in the order they first come.
fn columns(tails: &[Tail], wanted: Option<Vec<String>>) -> Result<Vec<String>> {
    let (mut all, mut known) = (Vec::new(), HashSet::new());
    let names = tails.iter().flat_map(|tail| &tail.columns);
    all.extend(names.filter(|name| known.insert(*name)).cloned());
    let Some(wanted) = wanted else { return Ok(all) };
    let mut met = HashSet::new();
    for name in &wanted {
        let why = match (known.contains(name), met.insert(name)) {
            (true, true) => continue,
            (true, false) => "it is named twice".to_owned(),
            (false, _) => format!("the rows have {:?}", &all[..all.len().min(100)]),
        };
        return Err(Error::invalid(format!("column {}", Excerpt(name)), why));
    }
    Ok(wanted)
}

impl Join {
    /// The rows that [`Client::import_rows`](crate::Client::import_rows) stored in `dataset`, in the
    /// order of its files. The items are `columns`, or else all, and a large column is fetched only
    /// if it is one of them. [`Row::value`] decodes a cell.
    ///
    /// ```no_run
    /// use phdfs_client::training::Join;
    ///
    /// # async fn example(client: phdfs_client::Client) -> phdfs_client::Result<()> {
    /// let reviews = Join::rows(&client.open("/reviews").await?, None).await?;
    /// let text: String = reviews.read(41).await?.value("text")?;
    /// # Ok(()) }
    /// ```
    pub async fn rows(dataset: &Dataset, columns: Option<Vec<String>>) -> Result<Self> {
        let mut files = files_of(dataset)?;
        files.retain(|&file| dataset.file(file).path.ends_with(EXTENSION));
        if files.is_empty() {
            let why = "it holds no rows; `phdfs import --rows` stores those";
            return Err(Error::invalid(format!("dataset {}", dataset.path()), why));
        }
        let tails = tails(dataset, &files).await?;
        let names = self::columns(&tails, columns)?;
        let items: HashMap<_, _> = names.iter().zip(0..).collect();
        let counts: Vec<_> = tails.iter().map(|tail| tail.rows).collect();
        let choose = |tail: Tail| {
            let item_of: Vec<_> =
                tail.columns.iter().map(|name| items.get(name).copied()).collect();
            let choices = tail.layouts.iter().map(|layout| Choice::new(layout, &item_of)).collect();
            (tail, choices)
        };
        let cut = Cut::Rows(RowFiles(tails.into_iter().map(choose).collect()));
        Ok(Self::sliced(dataset, Slices::new(dataset, &files, counts.into_iter(), cut), names))
    }
}

impl Row {
    /// Decodes a cell of one of [`Join::rows`]. One that the row lacks is `None` in an `Option`.
    pub fn value<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        let nil = &[rmp::Marker::Null.to_u8()][..];
        let value = rmp_serde::from_slice(self.item(column).next().map_or(nil, |bytes| bytes));
        value.map_err(|why| Error::invalid(format!("{column:?} of row {}", self.index()), why))
    }
}
