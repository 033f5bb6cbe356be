//! Windows of a fixed length over files of tokens.

use std::{ops::Range, sync::LazyLock};

use derive_setters::Setters;
use regex::bytes::Regex;

use super::{
    Join,
    join::DATA,
    slices::{Cut, Slices, files_of},
};
use crate::{Dataset, Error, Result, order::derive};

const NPY_MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy pads a header to 64 bytes, and that of a plain array takes 128.
const NPY_HEADER_BYTES: u64 = 256;

/// How to cut files of tokens into windows.
#[derive(Clone, Debug, Setters)]
pub struct WindowOptions {
    #[setters(skip)]
    length: usize,
    #[setters(skip)]
    dtype: String,
    /// The tokens from the start of one window to that of the next. By default, their length.
    stride: usize,
    /// The bytes to pass over at the start of each file that is not a `.npy`.
    header_bytes: u64,
    /// Takes all files, and not only those whose names end in `.bin` or `.npy`.
    any_name: bool,
}

impl WindowOptions {
    /// Windows of `length` tokens of a type as NumPy writes it, such as `<u2` or `|u1`.
    pub fn new(length: usize, dtype: &str) -> Self {
        Self { length, dtype: dtype.into(), stride: length, header_bytes: 0, any_name: false }
    }

    fn token_bytes(&self) -> Result<u64> {
        for (name, tokens) in [("length", self.length), ("stride", self.stride)] {
            if !(1..=u32::MAX as usize).contains(&tokens) {
                let why = "it must be positive and fit 32 bits";
                return Err(Error::invalid(format!("{name} {tokens}"), why));
            }
        }
        match *self.dtype.as_bytes() {
            [b'<' | b'>' | b'|', b'b' | b'i' | b'u' | b'f', size @ (b'1' | b'2' | b'4' | b'8')] => {
                Ok((size - b'0').into())
            }
            _ => Err(Error::invalid(format!("dtype {:?}", self.dtype), "tokens are plain numbers")),
        }
    }
}

pub(super) struct WindowFiles {
    /// Where each file's tokens start.
    starts: Vec<u64>,
    pub stride: usize,
    length: usize,
    token_bytes: u64,
}

impl WindowFiles {
    pub fn range(&self, file: usize, window: usize) -> Range<u64> {
        let start = self.starts[file] + (window * self.stride) as u64 * self.token_bytes;
        start..start + self.length as u64 * self.token_bytes
    }

    pub fn digest(&self, key: u64) -> u64 {
        let settings = [self.stride as u64, self.length as u64, self.token_bytes];
        self.starts.iter().chain(&settings).fold(key, |key, number| derive(key, *number))
    }
}

/// Where the array of a `.npy` file starts and how many items it has, from the file's first bytes.
fn npy_array(head: &[u8], dtype: &str) -> Result<(u64, u64), String> {
    static HEADER: LazyLock<Regex> = LazyLock::new(|| {
        let entries = r"'descr': *'([^']*)', *'fortran_order': *(\w+), *'shape': *\(([0-9L, ]*)\)";
        Regex::new(&format!("(?-u){entries}")).expect("the pattern is valid")
    });
    let unreadable = || "it does not start as a .npy file of plain numbers does".to_owned();
    let start = match *head.strip_prefix(NPY_MAGIC).ok_or_else(unreadable)? {
        [1, _, a, b, ..] => 10 + u64::from(u16::from_le_bytes([a, b])),
        [2 | 3, _, a, b, c, d, ..] => 12 + u64::from(u32::from_le_bytes([a, b, c, d])),
        _ => return Err(unreadable()),
    };
    let (_, [own, order, shape]) = HEADER.captures(head).ok_or_else(unreadable)?.extract();
    if own != dtype.as_bytes() {
        return Err(format!("its dtype is {}, and not {dtype}", own.escape_ascii()));
    }
    let shape = String::from_utf8_lossy(shape);
    let lengths: Vec<_> = shape.split([',', ' ', 'L']).filter(|one| !one.is_empty()).collect();
    if order == b"True" && lengths.iter().filter(|length| **length != "1").count() > 1 {
        return Err("it is in Fortran order; save numpy.ascontiguousarray of it".into());
    }
    let items = lengths.iter().try_fold(1u64, |items, one| items.checked_mul(one.parse().ok()?));
    Ok((start, items.ok_or_else(unreadable)?))
}

/// Where the tokens of a file of `size` bytes start, and how many there are.
fn tokens(
    path: &str,
    size: u64,
    head: &[u8],
    options: &WindowOptions,
) -> Result<(u64, u64), String> {
    let token_bytes = options.token_bytes().map_err(|error| error.to_string())?;
    if head.starts_with(NPY_MAGIC) || has_extension(path, ".npy") {
        let (start, items) = npy_array(head, &options.dtype)?;
        let is_whole = items.saturating_mul(token_bytes).saturating_add(start) == size;
        return is_whole
            .then_some((start, items))
            .ok_or("its size is not that in its header".into());
    }
    match size.checked_sub(options.header_bytes) {
        Some(bytes) if bytes % token_bytes == 0 => Ok((options.header_bytes, bytes / token_bytes)),
        _ => Err(format!("its {size} bytes are not a whole number of {} tokens", options.dtype)),
    }
}

fn has_extension(path: &str, extension: &str) -> bool {
    path.to_ascii_lowercase().ends_with(extension)
}

impl Join {
    /// The windows over the `.bin` and `.npy` files of `dataset`, or over its only file. Each is the
    /// one item `data`. A window lies within one file, so the end of a file may be in none.
    pub async fn windows(dataset: &Dataset, options: WindowOptions) -> Result<Self> {
        let (token_bytes, mut files) = (options.token_bytes()?, files_of(dataset)?);
        let is_single = files.len() == 1;
        files.retain(|&file| {
            let info = dataset.file(file);
            let is_named = [".bin", ".npy"].iter().any(|end| has_extension(info.path, end));
            info.size > 0 && (is_named || is_single || options.any_name)
        });
        let head = |&file: &usize| (file, 0..dataset.file(file).size.min(NPY_HEADER_BYTES));
        let (mut starts, mut counts) = (Vec::new(), Vec::new());
        let heads = dataset.read_ranges(files.iter().map(head).collect()).await?;
        for (&file, head) in files.iter().zip(heads) {
            let info = dataset.file(file);
            let (start, tokens) = tokens(info.path, info.size, &head, &options)
                .map_err(|why| Error::invalid(dataset.whole_path(file), why))?;
            let spare = (tokens as usize).checked_sub(options.length);
            starts.push(start);
            counts.push(spare.map_or(0, |spare| spare / options.stride + 1));
        }
        let WindowOptions { length, stride, .. } = options;
        if counts.iter().all(|&count| count == 0) {
            let why = format!("it has no .bin or .npy file of {length} tokens or more");
            return Err(Error::invalid(format!("dataset {}", dataset.path()), why));
        }
        let cut = Cut::Windows(WindowFiles { starts, stride, length, token_bytes });
        let slices = Slices::new(dataset, &files, counts.into_iter(), cut);
        Ok(Self::sliced(dataset, slices, vec![DATA.into()]))
    }
}
