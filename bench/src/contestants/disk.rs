//! The disk's speed at synced writes.

use std::{fs::File, io::Write, path::Path, time::Instant};

use anyhow::Result;

use crate::{job::Measured, process};

const WRITERS: usize = 2;
const FILES_EACH: usize = 8;
const FILE_MIB: usize = 64;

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
    let start = Instant::now();
    process::on_threads(WRITERS, || (0..FILES_EACH).try_for_each(write_file))?;
    let files = WRITERS * FILES_EACH;
    Ok(Measured::since(start, files, (files * FILE_MIB) as u64 * (1 << 20)))
}
