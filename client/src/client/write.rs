//! Writing files from memory.

use std::pin::pin;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use phdfs_common::{limits::MAX_PILE_DATA_BYTES, path::StorePath, wire::Refusal};

use crate::{Client, Error, Metadata, Result, StoredFile, WriteOptions, Writer, error::Detail};

impl Client {
    /// Starts writing files below the directory `dir`. Its dataset is created if it is missing.
    pub async fn writer(&self, dir: &str, options: WriteOptions) -> Result<Writer> {
        Ok(Writer::start(&self.connection, dir, options).await?.0)
    }

    /// Starts a writer whose files all appear in one version when it finishes, or not at all. Any
    /// number may run at once. Of two that have a file of the same name, the later to finish wins.
    pub async fn atomic_writer(&self, dir: &str, options: WriteOptions) -> Result<Writer> {
        Writer::start_atomic(&self.connection, dir, options).await
    }

    /// Stores one file, in place of any at its path. For many files a [`Writer`] is far faster.
    pub async fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let StorePath { tree, inner } = path.parse()?;
        if inner.is_root() {
            return Err(Error::invalid(
                format!("path {path:?}"),
                "a file must be inside a dataset",
            ));
        }
        let options = WriteOptions::default().overwrite(true);
        let client = self.as_command(&format!("write {path}"));
        let mut writer = client.writer(&tree.to_string(), options).await?;
        writer.add(inner.as_str(), contents).await?;
        writer.finish().await?.into_result().map(drop)
    }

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
        let (mut writer, dataset) =
            Writer::start(&self.connection, &tree.to_string(), options).await?;
        let record = old.record();
        let first = record.pieces().first().ok_or_else(|| Error::from(Detail::Unexpected))?;
        writer.replace_only(first);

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
