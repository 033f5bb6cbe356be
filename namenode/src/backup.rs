//! Backups of the state, and starting over from one.
//!
//! A backup's first part is a [`Heading`], and the others are the state's rows. It holds no file
//! bytes. Instead the versions in it are kept for a time, so that their blocks stay on the datanodes.

use std::{
    fs::{self, File},
    io::BufReader,
    path::Path,
    time::Duration,
};

use bytes::Bytes;
use phdfs_common::{
    codec, durable,
    format::BackupReader,
    ids::{ClusterId, RequestId, random_u64},
    transport::{Credentials, Role, Stream, TransportError},
    wire::{Refusal, namenode::Backup},
};
use serde::{Deserialize, Serialize};

use crate::{
    Config, StartError,
    admission::Caller,
    database::{Database, KEY_SPACE_FORMAT},
    service::Service,
    state::{
        self, Action, Result, Writes, decode, keys,
        rows::{Claim, Lineage},
        storage,
    },
};

#[derive(Serialize, Deserialize)]
struct Heading {
    format: u32,
    cluster: ClusterId,
    id: u64,
}

/// Answers with each part in turn.
pub(crate) async fn serve(
    service: &Service,
    caller: &Caller,
    Backup { keep_ms }: Backup,
    mut stream: Stream,
) -> Result<(), TransportError> {
    let keep = Action::KeepForBackup(Duration::from_millis(keep_ms));
    let keep = service.command(caller.name(), RequestId::random(), keep);
    let parts = service.consensus.propose_and_dump(keep, service.database.clone()).await;
    let mut parts = match service.record(caller, Some("back up".into()), parts).await {
        Ok(parts) => parts,
        Err(refusal) => return stream.refuse(refusal).await,
    };
    let heading = Heading { format: KEY_SPACE_FORMAT, cluster: service.cluster, id: random_u64() };
    stream.send(&Ok::<_, Refusal>(Bytes::from(codec::encode(&heading)))).await?;
    while let Some(part) = parts.recv().await {
        stream.send(&part).await?;
    }
    Ok(())
}

/// Fills a stopped namenode's data directory, which must be missing or empty, from a backup.
/// Every member of a group must be restored from the same one. This blocks.
pub fn restore(config: &Config, backup: &Path) -> Result<(), StartError> {
    let cluster = Credentials::load_as(Role::Namenode, &config.tls)?.identity().cluster;
    let dir = &config.data_dir;
    let unusable = |cause: String| StartError::Data { dir: dir.clone(), cause };
    if fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(unusable("it is not empty; stop the namenode and move it aside".into()));
    }
    // Filled under another name, so that a namenode never starts on half a backup.
    let parent = dir.parent().unwrap_or(dir);
    let draft = durable::create_dir_all(parent).and_then(|()| tempfile::tempdir_in(parent));
    let draft = draft.map_err(|cause| unusable(cause.to_string()))?;
    load(config, cluster, backup, draft.path()).map_err(|refusal| StartError::Backup {
        path: backup.to_owned(),
        cause: match refusal {
            Refusal::Storage(cause) => cause,
            other => other.to_string(),
        },
    })?;
    (fs::rename(draft.keep(), dir).and_then(|()| durable::sync_parent(dir)))
        .map_err(|cause| unusable(cause.to_string()))
}

fn load(config: &Config, cluster: ClusterId, backup: &Path, dir: &Path) -> Result<()> {
    let file = BufReader::new(File::open(backup).map_err(storage)?);
    let mut parts = BackupReader::start(file).map_err(storage)?;
    let heading: Heading = decode(&parts.next_part().map_err(storage)?.unwrap_or_default())?;
    if heading.format != KEY_SPACE_FORMAT {
        return Err(storage(format!("its format version {} is unknown", heading.format)));
    } else if heading.cluster != cluster {
        return Err(storage(format!("it is of cluster {}, not {cluster}", heading.cluster)));
    }
    let database = Database::open(dir, config.cache_size.as_u64() as usize)?;
    while let Some(part) = parts.next_part().map_err(storage)? {
        let mut rows: Writes = decode(&part)?;
        // A block that was being written may have been committed since, and is not for deleting.
        rows.retain(|key, value| match (key.first(), value) {
            (Some(&keys::CLAIMS), Some(claim)) => !matches!(decode(claim), Ok(Claim::Block { .. })),
            _ => key != keys::APPLIED,
        });
        database.write(&rows)?;
    }
    let lineage = Lineage { is_restored: true, ..state::lineage(&database.view())? };
    database.write(&Writes::from([(keys::LINEAGE.to_vec(), Some(codec::encode(&lineage)))]))?;
    database.claim(cluster, config.id, heading.id).map(drop)
}
