//! The disk's speed at synced writes and at reads.

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
    sync::Mutex,
};

use anyhow::Result;

use crate::{job::Measured, machine::Clock, process};

const WRITERS: usize = 2;
const READERS: usize = 4;
const FILES: usize = 16;
const FILE_MIB: usize = 64;
const BYTES: u64 = (FILES * FILE_MIB) as u64 * (1 << 20);

/// Writes 1 GiB in files as large as blocks, so that one writer's copying overlaps another's fsync.
/// The files stay in `dir`, as a datanode's do.
pub fn write(dir: &Path) -> Result<Measured> {
    let mut mebibyte = vec![0; 1 << 20];
    fastrand::fill(&mut mebibyte);
    let write_file = |_| -> Result<()> {
        let (mut file, _): (File, _) = tempfile::NamedTempFile::new_in(dir)?.keep()?;
        (0..FILE_MIB).try_for_each(|_| file.write_all(&mebibyte))?;
        Ok(file.sync_all()?)
    };
    let clock = Clock::start()?;
    process::on_threads(0..WRITERS, |_| (0..FILES / WRITERS).try_for_each(write_file))?;
    clock.stop(FILES, BYTES)
}

/// Reads what one [`write`] left in `dir`, several files at once and each from start to end.
pub fn read(dir: &Path) -> Result<Measured> {
    let (files, clock) = (Mutex::new(dir.read_dir()?), Clock::start()?);
    let next = || files.lock().expect("a thread panicked").next();
    process::on_threads(0..READERS, |_| {
        let mut mebibyte = vec![0; 1 << 20];
        while let Some(file) = next() {
            let mut file = File::open(file?.path())?;
            (0..FILE_MIB).try_for_each(|_| file.read_exact(&mut mebibyte))?;
        }
        Ok(())
    })?;
    clock.stop(FILES, BYTES)
}
