//! Archives in several files: `a.tar.gz.aa`, `a.zip.001`, or `a.z01` up to `a.zip`.

use std::{
    fs::File,
    io::{self, Read},
    iter,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use super::{HEAD_BYTES, decompress::Compression, peek, tar, zip};

const EXTENSIONS: [&str; 8] = ["tar", "tgz", "gz", "zst", "xz", "bz2", "zip", "txz"];

/// Files that are read as one.
pub(super) struct Joined {
    files: Vec<File>,
    /// Where each starts, and where the last ends.
    starts: Vec<u64>,
    position: u64,
}

impl Joined {
    pub fn new(files: Vec<File>) -> io::Result<Self> {
        let mut starts = vec![0];
        for file in &files {
            starts.push(starts[starts.len() - 1] + file.metadata()?.len());
        }
        Ok(Self { files, starts, position: 0 })
    }

    pub fn len(&self) -> u64 {
        self.starts[self.files.len()]
    }

    pub fn parts(&self) -> usize {
        self.files.len()
    }

    pub fn start_of(&self, part: usize) -> Option<u64> {
        self.starts[..self.files.len()].get(part).copied()
    }

    pub fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        let part =
            (self.starts.partition_point(|&start| start <= offset) - 1).min(self.files.len() - 1);
        self.files[part].read_at(into, offset - self.starts[part])
    }
}

impl Read for Joined {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_at(into, self.position).inspect(|&len| self.position += len as u64)
    }
}

/// The start of a part's name, and the counter at its end: `a.tar.part` and `ab`.
fn counter(name: &str) -> Option<(&str, &str)> {
    let (stem, suffix) = name.rsplit_once('.')?;
    let counter = suffix.trim_start_matches("part").trim_start_matches(['-', '_']);
    let is_counter = counter.bytes().all(|c| c.is_ascii_digit())
        || counter.bytes().all(|c| c.is_ascii_lowercase());
    let is_archive = EXTENSIONS.contains(&stem.rsplit_once('.')?.1.to_ascii_lowercase().as_str());
    (is_archive && is_counter && counter.len() >= 2)
        .then(|| name.split_at(name.len() - counter.len()))
}

fn next_name(name: &str) -> Option<String> {
    let (start, counter) = counter(name)?;
    let at = counter.rfind(|c| c != '9' && c != 'z')?;
    let reset = counter[at + 1..].replace('9', "0").replace('z', "a");
    Some(format!("{start}{}{}{reset}", &counter[..at], char::from(counter.as_bytes()[at] + 1)))
}

/// The names that a first part could have, if `name` is that of any part.
fn first_names(name: &str) -> Vec<String> {
    let Some((start, counter)) = counter(name) else { return Vec::new() };
    let firsts =
        if counter.starts_with(|c: char| c.is_ascii_digit()) { &["00", "01"][..] } else { &["aa"] };
    firsts
        .iter()
        .map(|first| format!("{start}{}{first}", first[..1].repeat(counter.len() - 2)))
        .collect()
}

/// The names that would follow `name`, if that is a first part's.
pub(in crate::transfer) fn later_parts(name: &str) -> impl Iterator<Item = String> {
    let second = first_names(name).iter().any(|first| first == name).then(|| next_name(name));
    iter::successors(second.flatten(), |name| next_name(name))
}

fn starts_archive(path: &Path) -> bool {
    let head = File::open(path).and_then(|file| peek(file, HEAD_BYTES)).map(|(head, _)| head);
    let is_start = |head: Vec<u8>| {
        tar::starts(&head) || zip::starts(&head) || Compression::of(&head).is_some()
    };
    head.is_ok_and(|head| head.iter().any(|&byte| byte != 0) && is_start(head))
}

/// All parts of the split archive of which `path` is one. Numbered files that are each an archive are
/// not parts.
pub(super) fn parts(path: &Path) -> Option<Vec<PathBuf>> {
    let name = path.file_name()?.to_str()?;
    let spanned = (1..).map(|number| path.with_extension(format!("z{number:02}")));
    let last = path.with_extension("zip");
    let mut parts: Vec<_> =
        spanned.take_while(|part| part.is_file()).chain([last.clone()]).collect();
    if parts.len() == 1 || !last.is_file() || !parts.iter().any(|part| part == path) {
        let first =
            first_names(name).into_iter().find(|first| path.with_file_name(first).is_file())?;
        let all = iter::once(first.clone())
            .chain(later_parts(&first))
            .map(|name| path.with_file_name(name));
        parts = all.take_while(|part| part.is_file()).collect();
    }
    let is_split = parts.iter().any(|part| part == path)
        && !parts[1..].iter().all(|part| starts_archive(part));
    is_split.then_some(parts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_counted_as_split_and_7_zip_do() {
        let nth = |name, n| later_parts(name).nth(n);
        assert_eq!(nth("a.tar.gz.aa", 25).unwrap(), "a.tar.gz.ba");
        assert_eq!(nth("a.zip.001", 8).unwrap(), "a.zip.010");
        assert_eq!(nth("a.tar.part-00", 0).unwrap(), "a.tar.part-01");
        for whole in ["a.tar.gz", "a.tar.ab", "notes.aa", "a.tar"] {
            assert_eq!(nth(whole, 0), None);
        }
    }
}
