//! Saving the namenode's state to a file.

use std::{path::Path, time::Duration};

use bytes::Bytes;
use phdfs_common::{
    durable,
    format::BackupWriter,
    transport::Role,
    wire::{
        Refusal,
        namenode::{Backup, Request, Status},
    },
};
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use crate::{Error, Result, connection::Connection, error::Detail, local_files::resolve};

/// Saves the namespace to `file`, and gives that file's size.
pub(crate) async fn backup(
    connection: &Connection,
    file: impl AsRef<Path>,
    keep: Duration,
) -> Result<u64> {
    let path = resolve(file.as_ref())?;
    let unwritable = |cause| Error::local(file.as_ref(), cause);
    let dir = path.parent().unwrap_or(&path).to_owned();
    let start = move || BackupWriter::start(NamedTempFile::with_prefix_in(".phdfs-", dir)?);
    let mut writer = spawn_blocking(start).await?.map_err(unwritable)?;

    let address = connection.namenodes.call(Status).await?.leader;
    let lost = |cause| Detail::Namenode { address: address.clone(), cause };
    let mut stream = connection.dialer.open(Role::Namenode, &address).await.map_err(lost)?;
    let keep_ms = keep.as_millis().try_into().unwrap_or(u64::MAX);
    stream.send_last(&Request::from(Backup { keep_ms })).await.map_err(lost)?;
    loop {
        let part = stream.receive::<Result<Bytes, Refusal>>().await.map_err(lost)??;
        let is_last = part.is_empty();
        let push = move || writer.push(&part).map(|()| writer);
        writer = spawn_blocking(push).await?.map_err(unwritable)?;
        if is_last {
            break;
        }
    }
    let publish = move || {
        let draft = writer.0;
        durable::publish(draft.as_file(), draft.path(), &path)?;
        Ok(draft.keep()?.0.metadata()?.len())
    };
    spawn_blocking(publish).await?.map_err(unwritable)
}
