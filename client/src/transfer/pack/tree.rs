//! Packing a folder. Everything here blocks.

use std::{io, ops::Range, sync::mpsc, thread};

use phdfs_common::{content_hash::ContentHasher, limits::MAX_PILE_DATA_BYTES, wire::Attributes};

use super::{Job, keep_runs_together, text_digest, with_file};
use crate::{
    Error, Result,
    layout::Placed,
    local_copy::Packer,
    local_files::{LocalFile, Scan},
    order::derive,
};

/// Files are read in batches by several threads, which hides a shared filesystem's latency.
const READERS: usize = 8;
const BATCH_FILES: usize = 256;
const BATCH_BYTES: u64 = 2 << 20;
/// A file is read in parts of this size.
const PART_BYTES: usize = MAX_PILE_DATA_BYTES as usize;
/// What the manifest and the index take for a file, beside its path.
const TABLE_BYTES: u64 = 80;

/// A file's attributes and first bytes, and the file if it has more.
type Opened = (Attributes, Vec<u8>, Option<LocalFile>);

/// Differs if the files, their order or the directories do.
pub(super) fn digest(settings: u64, scan: &Scan, placed: &[Placed]) -> Option<u64> {
    let dirs = scan.dirs.iter().map(|(path, _)| text_digest(path.as_str())).sum();
    let paths = placed.iter().map(|placed| &scan.files[placed.file as usize].0);
    Some(paths.fold(derive(settings, dirs), |digest, path| {
        let digest = derive(digest, text_digest(path.as_str()));
        with_file(digest, &scan.local_path(path)).unwrap_or(digest)
    }))
}

impl Job {
    pub(super) fn pack_tree(
        &mut self,
        packer: &mut Packer,
        mut scan: Scan,
        placed: &[Placed],
    ) -> Result<()> {
        let needs = scan.files.iter().map(|(path, size)| size + path.as_str().len() as u64);
        self.folder.check_space(needs.map(|bytes| bytes + TABLE_BYTES).sum(), false)?;
        if scan.dirs.is_empty() && !scan.failures.is_empty() {
            return Err(scan.failures.remove(0));
        }
        self.report.excluded = scan.excluded;
        self.report.failures.append(&mut scan.failures);
        for (path, attributes) in &scan.dirs {
            let added = packer.add_dir(path.as_str(), Some(*attributes));
            added.map_err(|why| Error::local(scan.local_path(path), io::Error::other(why)))?;
        }

        let (scan, file) = (&scan, |turn: usize| &scan.files[placed[turn].file as usize]);
        let (mut batches, mut bytes) = (Vec::<Range<usize>>::new(), 0);
        for turn in 0..placed.len() {
            bytes += file(turn).1;
            if let Some(batch) =
                batches.last_mut().filter(|b| b.len() < BATCH_FILES && bytes <= BATCH_BYTES)
            {
                batch.end += 1;
            } else {
                batches.push(turn..turn + 1);
                bytes = file(turn).1;
            }
        }
        let open = |turn| -> io::Result<Opened> {
            let mut source = LocalFile::open(&scan.local_path(&file(turn).0))?;
            let first = source.read(PART_BYTES)?;
            Ok((source.attributes(), first, (!source.is_finished()).then_some(source)))
        };
        thread::scope(|scope| {
            let read = |reader| {
                let (sender, receiver) = mpsc::sync_channel(0);
                let own = batches.iter().skip(reader).step_by(READERS).cloned();
                let mut opened = own.map(|turns| turns.map(open).collect::<Vec<_>>());
                scope.spawn(move || opened.try_for_each(|batch| sender.send(batch).ok()));
                receiver
            };
            let readers: Vec<_> = (0..READERS).map(read).collect();
            for (turns, reader) in batches.iter().zip(readers.iter().cycle()) {
                for (turn, opened) in turns.clone().zip(reader.recv().unwrap_or_default()) {
                    keep_runs_together(packer, &placed[turn..], |file| scan.files[file].1);
                    let path = &file(turn).0;
                    if let Err(cause) = self.pack_file(packer, path.as_str(), opened)? {
                        self.report.failures.push(Error::local(scan.local_path(path), cause));
                    }
                    self.options.progress.done(1, 0);
                }
            }
            Ok(())
        })
    }

    /// The inner error is the source's, and ends only this file.
    fn pack_file(
        &self,
        packer: &mut Packer,
        path: &str,
        opened: io::Result<Opened>,
    ) -> Result<io::Result<()>> {
        let (attributes, mut part, mut rest) = match opened {
            Ok(opened) => opened,
            Err(cause) => return Ok(Err(cause)),
        };
        let (mut pieces, mut hasher) = (Vec::with_capacity(1), ContentHasher::default());
        loop {
            self.check_stop()?;
            hasher.update(&part);
            packer.write(&part, &mut pieces).map_err(|cause| self.folder.failed(cause))?;
            self.options.progress.done(0, part.len() as u64);
            match rest.as_mut().filter(|rest| !rest.is_finished()).map(|r| r.read(PART_BYTES)) {
                Some(Ok(next)) => part = next,
                Some(Err(cause)) => return Ok(Err(cause)),
                None => {
                    let added = packer.add_file(path, attributes, pieces, Some(hasher.finish()));
                    return Ok(added.map_err(io::Error::other));
                }
            }
        }
    }
}
