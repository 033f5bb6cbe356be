//! Ways of writing that only the gateway needs. They may change in any version.

use std::{iter, pin::pin};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use phdfs_common::{
    limits::MAX_PILE_DATA_BYTES,
    path::StorePath,
    wire::{Refusal, change::Condition},
};

use super::{Metadata, WriteOptions, Writer};
use crate::{Client, Error, Result, StoredFile, error::Detail};

impl Writer {
    /// Has the writer remember what becomes of each file, for [`Writer::finish_each`].
    #[doc(hidden)]
    pub fn track_each_file(&mut self) {
        self.outcomes = Some(Vec::new());
    }

    /// Like [`Writer::finish`], but it tells of each file in the order they were added: `true` if it
    /// was stored, and `false` if it was already there. If the write failed, that failure is given
    /// for every file after the last commit.
    #[doc(hidden)]
    pub async fn finish_each(mut self) -> impl Iterator<Item = Result<bool>> {
        let failure = self.drain(true).await.err();
        self.session.end().await;
        let uncommitted = failure.into_iter().flat_map(|error| iter::repeat(Err(error)));
        self.outcomes.unwrap_or_default().into_iter().chain(uncommitted)
    }
}

impl Client {
    /// Stores the file `old`, which is at `path`, again with `more` after it. It gives `false`, and
    /// changes nothing, if another file has taken its place.
    #[doc(hidden)]
    pub async fn append<E: From<Error>>(
        &self,
        path: &str,
        old: &StoredFile,
        options: WriteOptions,
        more: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<bool, E> {
        let StorePath { tree, inner } = path.parse().map_err(Error::from)?;
        let mut writer = self.writer(&tree.to_string(), options).await?;
        let (dataset, record) = (writer.dataset().clone(), old.record());
        let first = record.pieces().first().ok_or_else(|| Error::from(Detail::Unexpected))?;
        writer.condition = Condition::Replaces { pile: first.pile, entry: first.entry };

        let metadata = Metadata::default().mode(record.attributes.mode);
        let mut file = writer.create(inner.as_str(), metadata)?;
        let step = u64::from(MAX_PILE_DATA_BYTES);
        for start in (0..record.size).step_by(step as usize) {
            file.write(&old.read_range(start..start + step).await?).await?;
        }
        let (mut more, mut would_have) = (pin!(more), dataset.space.pile_bytes);
        while let Some(bytes) = more.try_next().await? {
            would_have += bytes.len() as u64;
            // The namenode lets such a replacement pass the quota, since compaction must.
            if let Some(quota) = dataset.access.quota.bytes.filter(|&quota| would_have > quota) {
                let (dataset, unit) = (tree.to_string(), "bytes".into());
                Err(Error::from(Refusal::OverQuota { dataset, unit, would_have, quota }))?;
            }
            file.write(&bytes).await?;
        }
        file.finish().await?;
        match writer.finish().await?.into_result() {
            Ok(_) => Ok(true),
            Err(error) if matches!(error.refusal(), Some(Refusal::Moved(_))) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}
