//! Trees of files in class folders, and the check that a reader got exactly them.
//!
//! A workload's directory has the files below `tree`, and lists them in `files.tsv` for readers in
//! any language: path, size and CRC32C. A file is named for its line.

use std::{
    fmt::Write,
    fs, iter,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Context, Result, ensure};
use phdfs_common::checksum::crc32c;
use serde::{Deserialize, Serialize};

use crate::process;

const WARMING_THREADS: usize = 16;
/// From Debian's `openclipart-png`.
const IMAGES_DIR: &str = "/usr/share/openclipart/png";
const IMAGES_PER_CLASS: usize = 100;
const COPIES_PER_CLASS: usize = 100;
/// Of all the images, which makes just over 1 GiB.
pub const IMAGE_COPIES: usize = 7;

/// Files numbered from 0 through the folders.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workload {
    dir: PathBuf,
    pub name: String,
    pub classes: usize,
    pub files_per_class: usize,
    /// Of the largest file.
    pub file_bytes: usize,
    class_bytes: Vec<u64>,
}

impl Workload {
    /// 4 KiB files in 1,000 folders: just over 1 GiB, four times the client's memory budget.
    pub fn small(work_dir: &Path) -> Result<Self> {
        Self::prepare(work_dir, 1000, 263, 4 << 10)
    }

    /// As many bytes in files of 110 KiB, the mean of ImageNet.
    pub fn large(work_dir: &Path) -> Result<Self> {
        Self::prepare(work_dir, 100, 96, 110 << 10)
    }

    /// As many bytes in real images of very mixed sizes.
    pub fn images(work_dir: &Path) -> Result<Self> {
        let mut find = Command::new("find");
        let found = process::run(find.args([IMAGES_DIR, "-type", "f", "-name", "*.png"]))?.stdout;
        let mut images: Vec<_> = str::from_utf8(&found)?.lines().collect();
        images.sort_unstable();
        let classes = images.len() / IMAGES_PER_CLASS;
        let shape = (classes * IMAGE_COPIES, IMAGES_PER_CLASS);
        Self::of(work_dir.join("images"), "real images".into(), shape, |file| {
            Ok(fs::read(images[file % (classes * IMAGES_PER_CLASS)])?)
        })
    }

    /// The regular files below `tree` in order of path, but for the last few of a partial folder.
    pub fn copy_of(work_dir: &Path, name: &str, tree: &Path) -> Result<Self> {
        let found = process::run(Command::new("find").arg(tree).args(["-type", "f", "-print0"]))?;
        let mut files: Vec<_> = str::from_utf8(&found.stdout)?.split_terminator('\0').collect();
        files.sort_unstable();
        let shape = (files.len() / COPIES_PER_CLASS, COPIES_PER_CLASS);
        let dir = work_dir.join(format!("{name}-{}", files.len()));
        Self::of(dir, name.into(), shape, |file| Ok(fs::read(files[file])?))
    }

    /// Incompressible files of one size.
    pub fn prepare(
        work_dir: &Path,
        classes: usize,
        files_per_class: usize,
        file_bytes: usize,
    ) -> Result<Self> {
        let dir = work_dir.join(format!("{classes}x{files_per_class}x{file_bytes}"));
        let mut random = fastrand::Rng::with_seed(file_bytes as u64);
        Self::of(dir, format!("{} KiB", file_bytes >> 10), (classes, files_per_class), |_| {
            let mut contents = vec![0; file_bytes];
            random.fill(&mut contents);
            Ok(contents)
        })
    }

    /// Writes the files, unless an earlier run did.
    fn of(
        dir: PathBuf,
        name: String,
        (classes, files_per_class): (usize, usize),
        mut contents: impl FnMut(usize) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let own = Self { dir, name, classes, files_per_class, file_bytes: 0, class_bytes: vec![] };
        if !own.list().exists() {
            eprintln!("Writing {} files to {}", own.files(), own.dir.display());
            (0..classes).try_for_each(|class| fs::create_dir_all(own.folder(class)))?;
            let mut list = String::new();
            for file in 0..own.files() {
                let contents = contents(file)?;
                writeln!(list, "{}\t{}\t{}", own.path(file), contents.len(), crc32c(&contents))?;
                fs::write(own.local(file), &contents)?;
            }
            process::settle(&own.dir)?;
            phdfs_common::durable::write(&own.list(), list.as_bytes())?;
        }
        let files = own.checker()?.files;
        let bytes = |class: &[Expected]| class.iter().map(|file| file.len as u64).sum();
        let file_bytes = files.iter().map(|file| file.len).max().unwrap_or(0);
        Ok(Self {
            file_bytes,
            class_bytes: files.chunks(files_per_class).map(bytes).collect(),
            ..own
        })
    }

    /// Brings the files into the page cache. It does not last: some systems drop idle pages.
    pub fn warm(&self) -> Result<&Self> {
        let next = AtomicUsize::new(0);
        let files = || iter::repeat_with(|| next.fetch_add(1, Relaxed));
        process::on_threads(0..WARMING_THREADS, |_| {
            let mut files = files().take_while(|&file| file < self.files());
            Ok(files.try_for_each(|file| fs::read(self.local(file)).map(drop))?)
        })?;
        Ok(self)
    }

    /// The same files, but only those of the first folders.
    pub fn first_classes(&self, classes: usize) -> Self {
        Self { classes, ..self.clone() }
    }

    pub fn files(&self) -> usize {
        self.classes * self.files_per_class
    }

    pub fn bytes(&self) -> u64 {
        self.class_bytes[..self.classes].iter().sum()
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn tree(&self) -> PathBuf {
        self.dir.join("tree")
    }

    fn list(&self) -> PathBuf {
        self.dir.join("files.tsv")
    }

    pub fn folder(&self, class: usize) -> PathBuf {
        self.tree().join(format!("class{class:04}"))
    }

    /// Named as images, so that no contestant spends time trying to compress them.
    pub fn path(&self, file: usize) -> String {
        format!("class{:04}/{file:07}.jpg", file / self.files_per_class)
    }

    fn local(&self, file: usize) -> PathBuf {
        self.tree().join(self.path(file))
    }

    /// The number of the file at `path`.
    pub fn number(path: &str) -> Result<usize> {
        let digits = path.rsplit('/').next().and_then(|name| name.strip_suffix(".jpg"));
        let number = digits.and_then(|digits| digits.parse().ok());
        number.with_context(|| format!("{path} is no file of the workload"))
    }

    pub fn checker(&self) -> Result<Checker> {
        let expected = |line: &str| {
            let mut fields = line.split('\t').skip(1);
            let (len, crc) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            Some(Expected { len, crc, deliveries: AtomicU32::new(0) })
        };
        let list = fs::read_to_string(self.list())?;
        let files = list.lines().take(self.files()).map(expected).collect::<Option<_>>();
        Ok(Checker { files: files.with_context(|| format!("{:?} is damaged", self.list()))? })
    }
}

/// Checks every byte that a contestant delivers, inside the timed part.
pub struct Checker {
    files: Vec<Expected>,
}

struct Expected {
    len: usize,
    crc: u32,
    deliveries: AtomicU32,
}

impl Checker {
    pub fn check(&self, file: usize, contents: &[u8]) -> Result<()> {
        let expected = self.files.get(file).context("an unknown file arrived")?;
        ensure!(
            contents.len() == expected.len && crc32c(contents) == expected.crc,
            "file {file} arrived with the wrong bytes"
        );
        expected.deliveries.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Fails unless every file was delivered exactly `times` times.
    pub fn expect_each(&self, times: u32) -> Result<()> {
        for (file, expected) in self.files.iter().enumerate() {
            let deliveries = expected.deliveries.load(Relaxed);
            ensure!(deliveries == times, "file {file} arrived {deliveries} times, not {times}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_swapped_missing_and_repeated_files_fail_the_check() {
        let dir = tempfile::tempdir().unwrap();
        let workload = Workload::prepare(dir.path(), 2, 1, 64).unwrap();
        let read = |file| fs::read(workload.local(file)).unwrap();
        assert_eq!(Workload::number(&workload.path(1)).unwrap(), 1);

        let checker = workload.checker().unwrap();
        let mut damaged = read(0);
        damaged[63] ^= 1;
        assert!(checker.check(0, &damaged).is_err());
        assert!(checker.check(0, &read(1)).is_err());
        checker.check(0, &read(0)).unwrap();
        assert!(checker.expect_each(1).is_err());
        checker.check(1, &read(1)).unwrap();
        checker.expect_each(1).unwrap();
        checker.check(1, &read(1)).unwrap();
        assert!(checker.expect_each(1).is_err());
    }
}
