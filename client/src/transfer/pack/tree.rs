//! Packing a folder. Everything here blocks.

use std::{io, sync::Arc};

use futures::TryStreamExt;
use phdfs_common::{
    content_hash::{ContentHash, ContentHasher},
    wire::{Attributes, Piece},
};

use super::{Job, keep_runs_together, text_digest, with_file};
use crate::{
    Error, Result,
    layout::Placed,
    local_copy::Packer,
    local_files::Scan,
    order::derive,
    transfer::read_ahead::{Batch, FileList, Parts, Turn, Whole, read_ahead},
};

/// What the manifest and the index take for a file, beside its path.
const TABLE_BYTES: u64 = 80;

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
        placed: Vec<Placed>,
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

        let scan = Arc::new(scan);
        let mut batches = read_ahead(scan.clone(), placed);
        while let Some(batch) = self.runtime.block_on(batches.try_next())? {
            self.check_stop()?;
            let files = match batch {
                Batch::Small(files) => {
                    Vec::from_iter(files.into_iter().map(|(turn, read)| (turn, Some(read))))
                }
                Batch::Large(turn) => vec![(turn, None)],
            };
            for (Turn { file, hints }, read) in files {
                keep_runs_together(packer, hints);
                let mut pieces = Vec::with_capacity(1);
                let written = match read {
                    Some(Ok(Whole { attributes, contents, hash })) => {
                        self.write(packer, &contents, &mut pieces)?;
                        Ok((attributes, hash))
                    }
                    Some(Err(error)) => Err(error),
                    None => self.write_large(packer, scan.clone().open(file), &mut pieces)?,
                };
                let path = &scan.files[file].0;
                let added = written.and_then(|(attributes, hash)| {
                    let added = packer.add_file(path.as_str(), attributes, pieces, Some(hash));
                    added.map_err(|why| Error::local(scan.local_path(path), io::Error::other(why)))
                });
                self.report.failures.extend(added.err());
                self.options.progress.done(1, 0);
            }
        }
        Ok(())
    }

    fn write(&self, packer: &mut Packer, part: &[u8], pieces: &mut Vec<Piece>) -> Result<()> {
        self.options.progress.done(0, part.len() as u64);
        packer.write(part, pieces).map_err(|cause| self.folder.failed(cause))
    }

    /// The inner error is the source's, and ends only this file.
    fn write_large(
        &self,
        packer: &mut Packer,
        open: impl Future<Output = Result<Parts>>,
        pieces: &mut Vec<Piece>,
    ) -> Result<Result<(Attributes, ContentHash)>> {
        let Parts { attributes, mut parts, .. } = match self.runtime.block_on(open) {
            Ok(opened) => opened,
            Err(error) => return Ok(Err(error)),
        };
        let mut hasher = ContentHasher::default();
        loop {
            self.check_stop()?;
            match self.runtime.block_on(parts.try_next()) {
                Ok(Some(part)) => {
                    hasher.update(&part);
                    self.write(packer, &part, pieces)?;
                }
                // A file that has become empty still needs its one piece.
                Ok(None) => {
                    return self
                        .write(packer, &[], pieces)
                        .map(|()| Ok((attributes, hasher.finish())));
                }
                Err(error) => return Ok(Err(error)),
            }
        }
    }
}
