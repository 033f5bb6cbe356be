//! Storing a pinned version's files again, in a new order.

use std::sync::Arc;

use phdfs_common::wire::{Refusal, change::Condition};

use super::{Repiled, inventory::Inventory};
use crate::{
    Chunk, Chunks, Error, Progress, Result, WriteOptions, Writer,
    connection::Connection,
    error::Detail,
    layout::Placed,
    write::{Hints, Incoming},
};

impl Inventory {
    /// A file as it is to be stored again: unchanged, and only if it is still where it was.
    fn incoming(&self, file: usize) -> Result<Incoming> {
        let record = self.manifest().file(file);
        let first = self.manifest().pieces(&record).next().ok_or(Detail::Unexpected)?;
        Ok(Incoming {
            path: self.manifest().path(file).to_owned().try_into()?,
            attributes: record.attributes,
            written: self.facts[file].written,
            condition: Condition::Replaces { pile: first.pile, entry: first.entry },
        })
    }

    /// What moving `placed` would report if nothing got in its way.
    pub fn forecast(&self, placed: &[Placed]) -> Repiled {
        let bytes = placed.iter().map(|turn| self.size(turn.file as usize)).sum();
        Repiled { files: placed.len() as u64, bytes, ..Repiled::default() }
    }

    /// Moves the files of `placed` to new piles, in that order.
    pub async fn relocate(
        &self,
        connection: &Connection,
        placed: Vec<Placed>,
        write: &WriteOptions,
        progress: &Progress,
    ) -> Result<Repiled> {
        let Repiled { files, bytes, .. } = self.forecast(&placed);
        progress.found(files, bytes);
        let mut write = write.clone();
        write.needs_all_replicas = true;
        let mut writer = Writer::new(connection, self.record.clone(), Default::default(), &write);

        let placed = Arc::new(placed);
        let plan = placed.clone();
        let mut chunks =
            self.dataset.stream_files((0..plan.len()).map(move |at| plan[at].file as usize));
        let mut failures = Vec::new();
        for turn in 0..placed.len() {
            let file = self.incoming(placed[turn].file as usize)?;
            Hints::new(&placed[turn..], |file| self.size(file)).apply(&mut writer);
            failures.extend(copy(&mut chunks, &mut writer, file, progress).await?);
            progress.done(1, 0);
        }

        let report = writer.finish().await?;
        let is_lost_race = |error: &Error| matches!(error.refusal(), Some(Refusal::Moved(_)));
        let (changed, refused): (Vec<_>, _) = report.failures.into_iter().partition(is_lost_race);
        failures.extend(refused);
        let (files, bytes, changed) = (report.files, report.bytes, changed.len() as u64);
        Ok(Repiled { files, bytes, changed, failures, ..Repiled::default() })
    }
}

/// Passes the next file of `chunks` to `writer`. Gives the cause if it could not be read, which
/// leaves it where it was. A failure to write ends the whole job.
async fn copy(
    chunks: &mut Chunks,
    writer: &mut Writer,
    file: Incoming,
    progress: &Progress,
) -> Result<Option<Error>> {
    let mut chunk = match next(chunks, progress).await {
        Ok(whole @ Chunk { bytes_after: 0, .. }) => {
            return writer.add_incoming(file, &whole.data, None).await.map(|()| None);
        }
        Ok(first) => first,
        Err(error) => return Ok(Some(error)),
    };
    let mut file = writer.create_incoming(file);
    loop {
        file.write(&chunk.data).await?;
        if chunk.bytes_after == 0 {
            return file.finish().await.map(|()| None);
        }
        chunk = match next(chunks, progress).await {
            Ok(chunk) => chunk,
            Err(error) => return Ok(Some(error)),
        };
    }
}

async fn next(chunks: &mut Chunks, progress: &Progress) -> Result<Chunk> {
    let chunk = chunks.next().await.ok_or(Detail::Cancelled)??;
    progress.done(0, chunk.data.len() as u64);
    Ok(chunk)
}
