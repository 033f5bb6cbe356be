//! Storing a pinned version's files again, in a new order.

use std::sync::Arc;

use futures::future::BoxFuture;
use phdfs_common::{stored::FilePiece, wire::Refusal};

use super::{Repiled, inventory::Inventory};
use crate::{
    Error, Progress, Result, WriteOptions, Writer,
    connection::Connection,
    error::Detail,
    fetch::Fetcher,
    layout::Placed,
    write::{Header, Ingest, PiledFiles},
};

impl PiledFiles for Inventory {
    fn fetcher(&self) -> &Fetcher {
        self.dataset.fetcher()
    }

    fn size_of(&self, file: usize) -> u64 {
        self.size(file)
    }

    /// A file is stored again unchanged, and only if it is still where it was.
    fn describe(&self, file: usize) -> Result<(Header, Vec<FilePiece>)> {
        let record = self.manifest().file(file);
        let pieces: Vec<_> = self.manifest().pieces(file).collect();
        let moved_from =
            Some((self.details[file].written, pieces.first().ok_or(Detail::Unexpected)?.stored));
        let path = self.manifest().path(file).to_owned().try_into()?;
        let object = self.details[file].object.clone();
        Ok((Header { moved_from, object, ..Header::new(path, record.attributes) }, pieces))
    }

    fn whole_path(&self, file: usize) -> String {
        self.dataset.whole_path(file)
    }
}

impl Inventory {
    /// What moving `placed` would report if nothing got in its way.
    pub fn forecast(&self, placed: &[Placed]) -> Repiled {
        let bytes = placed.iter().map(|turn| self.size(turn.file as usize)).sum();
        Repiled { files: placed.len() as u64, bytes, ..Repiled::default() }
    }

    /// Moves the files of `placed` to new piles, in that order. One that cannot be read stays.
    pub fn relocate<'a>(
        self,
        connection: &'a Connection,
        placed: Vec<Placed>,
        write: &'a WriteOptions,
        progress: &'a Progress,
    ) -> BoxFuture<'a, Result<Repiled>> {
        Box::pin(async move {
            let Repiled { files, bytes, .. } = self.forecast(&placed);
            progress.found(files, bytes);
            let mut write = write.clone();
            write.needs_all_replicas = true;
            write.settle_compression(connection, &self.record, self.compresses).await?;
            let writer = Writer::to_dataset(connection, self.record.clone(), &write);
            let mut ingest = Ingest::new(writer, progress.clone());
            ingest.store(Arc::new(self), placed).await?;

            let report = ingest.finish().await?;
            let is_lost_race = |error: &Error| matches!(error.refusal(), Some(Refusal::Moved(_)));
            let (changed, failures): (Vec<_>, _) =
                report.failures.into_iter().partition(is_lost_race);
            let (files, bytes, changed) = (report.files, report.bytes, changed.len() as u64);
            Ok(Repiled { files, bytes, changed, failures, ..Repiled::default() })
        })
    }
}
