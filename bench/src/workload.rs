//! Trees of incompressible files in class folders, and the check that a reader got exactly them.

use std::{
    fs, iter,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Context, Result, ensure};
use phdfs_common::checksum::crc32c;
use serde::{Deserialize, Serialize};

use crate::process;

const WARMING_THREADS: usize = 16;

/// Files of one size, numbered from 0 through the folders.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workload {
    dir: PathBuf,
    pub classes: usize,
    pub files_per_class: usize,
    pub file_bytes: usize,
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

    /// Writes the files, unless an earlier run did.
    pub fn prepare(
        work_dir: &Path,
        classes: usize,
        files_per_class: usize,
        file_bytes: usize,
    ) -> Result<Self> {
        let dir = work_dir.join(format!("{classes}x{files_per_class}x{file_bytes}"));
        let workload = Self { dir, classes, files_per_class, file_bytes };
        if workload.checksums_path().exists() {
            return Ok(workload);
        }
        eprintln!("Writing {} files to {}", workload.files(), workload.dir.display());
        (0..classes).try_for_each(|class| fs::create_dir_all(workload.folder(class)))?;
        let mut random = fastrand::Rng::with_seed(file_bytes as u64);
        let (mut contents, mut checksums) = (vec![0; file_bytes], Vec::new());
        for file in 0..workload.files() {
            random.fill(&mut contents);
            checksums.extend(crc32c(&contents).to_le_bytes());
            fs::write(workload.local(file), &contents)?;
        }
        phdfs_common::durable::write(&workload.checksums_path(), &checksums)?;
        Ok(workload)
    }

    /// Brings the files into the page cache. It does not last: some systems drop idle pages.
    pub fn warm(&self) -> Result<&Self> {
        let next = AtomicUsize::new(0);
        let files = || iter::repeat_with(|| next.fetch_add(1, Relaxed));
        process::on_threads(WARMING_THREADS, || {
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
        (self.files() * self.file_bytes) as u64
    }

    pub fn tree(&self) -> PathBuf {
        self.dir.join("tree")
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

    fn checksums_path(&self) -> PathBuf {
        self.dir.join("checksums")
    }

    pub fn checker(&self) -> Result<Checker> {
        let checksums = fs::read(self.checksums_path())?;
        let expected = checksums.as_chunks().0.iter().take(self.files());
        let files = expected.map(|&sum| (u32::from_le_bytes(sum), AtomicU32::new(0))).collect();
        Ok(Checker { files, file_bytes: self.file_bytes })
    }
}

/// Checks every byte that a contestant delivers, inside the timed part.
pub struct Checker {
    /// Each file's checksum when it was generated, and how often it has been delivered.
    files: Vec<(u32, AtomicU32)>,
    file_bytes: usize,
}

impl Checker {
    pub fn check(&self, file: usize, contents: &[u8]) -> Result<()> {
        let (checksum, deliveries) = self.files.get(file).context("an unknown file arrived")?;
        ensure!(
            contents.len() == self.file_bytes && crc32c(contents) == *checksum,
            "file {file} arrived with the wrong bytes"
        );
        deliveries.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Fails unless every file was delivered exactly `times` times.
    pub fn expect_each(&self, times: u32) -> Result<()> {
        for (file, (_, deliveries)) in self.files.iter().enumerate() {
            let deliveries = deliveries.load(Relaxed);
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
