//! Reading ranges of an open dataset's files, to learn what is in them.

use std::{
    fs::File,
    io::{self, Write},
    ops::Range,
};

use bytes::Bytes;
use phdfs_common::checksum::{Crc32c, crc32c};
use tokio::task::spawn_blocking;

use super::{Dataset, ManifestCache, Origin};
use crate::{
    Chunks, Result,
    fetch::{Locality, PieceMap},
    manifest::map,
    order::derive,
};

/// A file's number, and a part of it that is not empty.
pub(crate) type FileRange = (usize, Range<u64>);

/// What a cached file holds before its checksum, if that matches.
fn map_checked(file: &File) -> io::Result<Bytes> {
    let bytes = map(file)?;
    let sound = bytes.split_last_chunk().filter(|(rest, crc)| crc32c(rest).to_le_bytes() == **crc);
    Ok(bytes.slice(..sound.ok_or(io::ErrorKind::InvalidData)?.0.len()))
}

impl Dataset {
    pub(crate) fn piece_map(&self, file: usize) -> PieceMap {
        PieceMap::new(self.manifest().pieces(file))
    }

    fn stream_ranges(&self, ranges: Vec<FileRange>) -> Chunks {
        let own = self.clone();
        let steps = ranges.into_iter().flat_map(move |(file, range)| {
            own.piece_map(file).steps(file, range).collect::<Vec<_>>()
        });
        self.run(steps, Locality::Any)
    }

    pub(crate) async fn read_ranges(&self, ranges: Vec<FileRange>) -> Result<Vec<Bytes>> {
        let (mut fetched, mut all) = (self.stream_ranges(ranges).into_files(), Vec::new());
        while let Some(bytes) = fetched.next().await {
            all.push(bytes?);
        }
        Ok(all)
    }

    /// The same in memory that the machine's processes share, and that is fetched once for all.
    pub(crate) async fn map_ranges(&self, ranges: Vec<FileRange>) -> Result<Vec<Bytes>> {
        // A staged copy is mapped already.
        let Origin::Cluster { routes, .. } = &self.origin else {
            return self.read_ranges(ranges).await;
        };
        let cache = routes.source().cache().clone();
        // Entries never change, so they decide the contents.
        let name = ranges.iter().fold(0, |name, (file, range)| {
            self.piece_map(*file).wants(range.clone()).fold(name, |name, want| {
                let (piece, Range { start, end }) = (want.piece, want.range);
                let name = derive(derive(name, piece.pile.0), piece.entry.into());
                derive(name, u64::from(start) << 32 | u64::from(end))
            })
        });
        let name = format!("{}-{name:016x}.ranges", self.catalog.version.dataset);
        let lens: Vec<_> = ranges.iter().map(|(_, range)| range.end - range.start).collect();
        let (own, found) = (cache.clone(), name.clone());
        let mut all = match spawn_blocking(move || map_checked(&own.reopen(&found)?)).await? {
            Ok(all) if all.len() as u64 == lens.iter().sum::<u64>() => all,
            _ => self.keep_ranges(ranges, &cache, name).await?,
        };
        Ok(lens.into_iter().map(|len| all.split_to(len as usize)).collect())
    }

    async fn keep_ranges(
        &self,
        ranges: Vec<FileRange>,
        cache: &ManifestCache,
        name: String,
    ) -> Result<Bytes> {
        let (failed, own) = (|cause| cache.failed(cause), cache.clone());
        let mut draft = spawn_blocking(move || own.draft()).await?.map_err(failed)?;
        let (mut chunks, mut crc) = (self.stream_ranges(ranges), Crc32c::default());
        while let Some(chunk) = chunks.next().await.transpose()? {
            crc.update(&chunk.data);
            let write = move || draft.write_all(&chunk.data).map(|()| draft);
            draft = spawn_blocking(write).await?.map_err(failed)?;
        }
        let own = cache.clone();
        let finish = move || {
            draft.write_all(&crc.value().to_le_bytes())?;
            let bytes = map_checked(&draft.persist(own.dir.join(name))?)?;
            own.evict();
            Ok(bytes)
        };
        spawn_blocking(finish).await?.map_err(failed)
    }
}
