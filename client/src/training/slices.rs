//! Samples that are ranges of files: rows, and windows of tokens.

use std::ops::Range;

use super::{rows::RowFiles, windows::WindowFiles};
use crate::{Dataset, Error, Result, fetch::PieceMap, order::derive};

pub(super) struct Slices {
    files: Vec<SlicedFile>,
    /// The samples before each file, and then those of all.
    starts: Vec<usize>,
    pub cut: Cut,
}

pub(super) struct SlicedFile {
    /// Its number in the dataset.
    pub number: usize,
    pub pieces: PieceMap,
    pieces_before: usize,
}

/// How files are cut into samples.
pub(super) enum Cut {
    Rows(RowFiles),
    Windows(WindowFiles),
}

/// The number of each sample's file, which must be its only one.
pub(super) fn files_of(dataset: &Dataset) -> Result<Vec<usize>> {
    let why = if dataset.fields().is_some() {
        "rows and windows are cut from single files, so open it without fields"
    } else if dataset.partition().is_some() {
        "a partition is divided by files, not by rows or windows, so stage all of it"
    } else {
        let files = (0..dataset.len()).flat_map(|sample| dataset.sample_files(sample));
        return Ok(files.map(|(_, file)| file).collect());
    };
    Err(Error::invalid(format!("dataset {}", dataset.path()), why))
}

impl Slices {
    /// `counts` has the samples in each of `files`.
    pub fn new(
        dataset: &Dataset,
        files: &[usize],
        counts: impl Iterator<Item = usize>,
        cut: Cut,
    ) -> Self {
        let (mut starts, mut sliced, mut pieces_before) = (vec![0], Vec::new(), 0);
        for (&number, count) in files.iter().zip(counts) {
            starts.push(starts[sliced.len()] + count);
            let file = SlicedFile { number, pieces: dataset.piece_map(number), pieces_before };
            pieces_before += file.pieces.pieces().len();
            sliced.push(file);
        }
        Self { files: sliced, starts, cut }
    }

    pub fn len(&self) -> usize {
        self.starts[self.files.len()]
    }

    /// The position of a sample's file, and its own number in that.
    pub fn locate(&self, sample: usize) -> (usize, usize) {
        assert!(sample < self.len(), "sample {sample} is past the end");
        let position = self.starts.partition_point(|&start| start <= sample) - 1;
        (position, sample - self.starts[position])
    }

    pub fn file(&self, position: usize) -> &SlicedFile {
        &self.files[position]
    }

    /// Hands `each` a sample's ranges, none of which is empty, with the position of their file.
    pub fn ranges(&self, sample: usize, mut each: impl FnMut(usize, Range<u64>)) {
        let (position, number) = self.locate(sample);
        match &self.cut {
            Cut::Rows(rows) => {
                let ranges = rows.ranges(position, number).filter(|range| !range.is_empty());
                ranges.for_each(|range| each(position, range));
            }
            Cut::Windows(windows) => each(position, windows.range(position, number)),
        }
    }

    /// What a key counts after its file's path: rows, or the tokens before a window.
    fn key_step(&self) -> usize {
        if let Cut::Windows(windows) = &self.cut { windows.stride } else { 1 }
    }

    pub fn key(&self, dataset: &Dataset, sample: usize) -> String {
        let (position, number) = self.locate(sample);
        let path = dataset.manifest().path(self.files[position].number);
        format!("{path}:{}", number * self.key_step())
    }

    pub fn find(&self, dataset: &Dataset, key: &str) -> Option<usize> {
        let (path, counted) = key.rsplit_once(':')?;
        let (file, counted) = (dataset.manifest().find(path)?, counted.parse::<usize>().ok()?);
        // Only a key list puts files out of order.
        let position = (self.files.binary_search_by_key(&file, |own| own.number).ok())
            .or_else(|| self.files.iter().position(|own| own.number == file))?;
        let sample = self.starts[position].checked_add(counted / self.key_step())?;
        (counted % self.key_step() == 0 && sample < self.starts[position + 1]).then_some(sample)
    }

    /// A number for the piece in which a sample starts. A large file's pieces have a pile each.
    pub fn pile(&self, sample: usize) -> usize {
        let mut first = None;
        self.ranges(sample, |_, range| _ = first.get_or_insert(range.start));
        let file = &self.files[self.locate(sample).0];
        file.pieces_before + file.pieces.piece_at(first.unwrap_or(0))
    }

    /// Differs if the same files are cut into other samples.
    pub fn digest(&self) -> u64 {
        let files = self.files.iter().fold(0, |digest, file| derive(digest, file.pieces.size()));
        match &self.cut {
            Cut::Rows(_) => files,
            Cut::Windows(windows) => windows.digest(files),
        }
    }
}
