//! Backups of the state, and starting over from one.
//!
//! A backup's first part is a [`Header`], and the others are the state's rows. It holds no file
//! bytes. Instead the versions in it are kept for a time, so that their blocks stay on the datanodes.

use std::{
    fs::{self, File},
    io::{self, BufReader},
    os::unix::fs::{MetadataExt, lchown},
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use phdfs_common::{
    clock::Timestamp,
    codec, durable,
    format::{BackupReader, BackupWriter},
    ids::{ClusterId, RequestId, random_u64},
    transport::{Credentials, Role, Stream, TransportError},
    wire::{
        Refusal,
        namenode::{Backup, Check},
    },
};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::{
    Config, StartError,
    admission::Caller,
    consensus,
    database::{DATABASE_DIR, Database, KEY_SPACE_FORMAT},
    service::Service,
    state::{
        self, Action, RECOVERY_LEASE, Result, Writes, decode, keys,
        rows::{Claim, Lineage},
        storage,
    },
    wal,
};

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    cluster: ClusterId,
    id: u64,
    /// After this, blocks that only the backup names may have been deleted.
    kept_until: Option<Timestamp>,
}

impl Header {
    fn encoded(cluster: ClusterId, kept_until: Option<Timestamp>) -> Bytes {
        codec::encode(&Self { format: KEY_SPACE_FORMAT, cluster, id: random_u64(), kept_until })
            .into()
    }
}

/// A backup of a lost namespace would replace a good one just when that is needed.
async fn check_namespace_is_whole(service: &Service) -> Result<()> {
    let health = service.check(Check { dataset: None }).await?;
    if health.lacks_files {
        Err(Refusal::AwaitsRecovery)
    } else if health.blocks == 0 && health.has_no_live_datanode {
        Err(storage("it has no blocks, and no datanode is live to show that none was forgotten"))
    } else {
        Ok(())
    }
}

/// Answers with each part in turn.
pub(crate) async fn serve(
    service: &Service,
    caller: &Caller,
    Backup { keep_ms }: Backup,
    mut stream: Stream,
) -> Result<(), TransportError> {
    if let Err(refusal) = check_namespace_is_whole(service).await {
        return stream.refuse(refusal).await;
    }
    let span = Duration::from_millis(keep_ms);
    let keep = service.command(caller.name(), RequestId::random(), Action::KeepForBackup(span));
    let header = Header::encoded(service.cluster, Some(keep.now.after(span)));
    let parts = service.consensus.propose_and_dump(keep, service.database.clone()).await;
    let mut parts = match service.record(caller, Some("back up".into()), parts).await {
        Ok(parts) => parts,
        Err(refusal) => return stream.refuse(refusal).await,
    };
    stream.send(&Ok::<_, Refusal>(header)).await?;
    while let Some(part) = parts.recv().await {
        stream.send(&part).await?;
    }
    Ok(())
}

fn cause_of(refusal: Refusal) -> String {
    match refusal {
        Refusal::Storage(cause) => cause,
        other => other.to_string(),
    }
}

/// Makes a backup from the disk of a stopped namenode, for when its group has lost its majority.
/// It lacks whatever that member had not applied, and all that follows damage in its write-ahead
/// log. The member's own files stay as they are. This blocks.
pub fn salvage(config: &Config, backup: &Path) -> Result<(), StartError> {
    let cluster = Credentials::load_as(Role::Namenode, &config.tls)?.identity().cluster;
    let dir = &config.data_dir;
    let save = || -> Result<()> {
        if !dir.join(DATABASE_DIR).exists() {
            return Err(storage("it holds no namespace"));
        }
        let _lock = durable::lock_dir(dir).map_err(storage)?;
        chown_from_root(service_account(config), &[dir.join("lock")]).map_err(storage)?;
        let copy = tempfile::tempdir_in(dir).map_err(storage)?;
        copy_what_is_sound(dir, copy.path()).map_err(storage)?;
        let database = Database::open(copy.path(), config.cache_size.as_u64() as usize)?;
        database.claim(cluster, config.id, 0)?;
        consensus::install_spooled(&database, copy.path())?;
        let unwritable = |cause| storage(format!("cannot write {backup:?}: {cause}"));
        let draft = NamedTempFile::with_prefix_in(".phdfs-", backup.parent().unwrap_or(backup));
        let mut writer = draft.and_then(BackupWriter::start).map_err(unwritable)?;
        writer.push(&Header::encoded(cluster, None)).map_err(unwritable)?;
        consensus::each_part(&database.view(), |part| writer.push(&part).map_err(unwritable))?;
        durable::publish(writer.0.as_file(), writer.0.path(), backup).map_err(unwritable)
    };
    save().map_err(|refusal| StartError::Data { dir: dir.clone(), cause: cause_of(refusal) })
}

/// Copies a data directory, since opening a database changes it, and ends the copy's write-ahead
/// logs at their first damage. Files that never change are only linked.
fn copy_what_is_sound(from: &Path, to: &Path) -> io::Result<()> {
    let spool = from.join(consensus::SPOOL_NAME);
    if spool.exists() {
        fs::hard_link(spool, to.join(consensus::SPOOL_NAME))?;
    }
    let database = to.join(DATABASE_DIR);
    fs::create_dir(&database)?;
    for entry in fs::read_dir(from.join(DATABASE_DIR))? {
        let entry = entry?;
        let (original, copy) = (entry.path(), database.join(entry.file_name()));
        if has_extension(&original, "sst") {
            fs::hard_link(original, copy)?;
        } else if original.is_file() && entry.file_name() != wal::SyncMark::NAME {
            fs::copy(original, copy)?;
        }
    }
    let mut logs = wal::files(&database)?.into_iter().filter(|path| has_extension(path, "log"));
    for log in logs.by_ref() {
        if let Some(wal::BadRecord { offset, is_damage: true }) = wal::first_bad_record(&log)? {
            tracing::warn!(
                "the write-ahead log is damaged, so the backup lacks the changes that came after; \
                 `phdfs admin recover` will put their files in /lost+found"
            );
            wal::truncate(&log, offset)?;
            break;
        }
    }
    // Later changes make no sense without those that are lost.
    logs.try_for_each(fs::remove_file)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own == extension)
}

/// The user and group that the namenode runs as, unless that is root: whoever owns its data
/// directory, or else its key, or else the directory above its data.
fn service_account(config: &Config) -> Option<(u32, u32)> {
    let paths = [Some(&*config.data_dir), Some(&*config.tls.key), config.data_dir.parent()];
    let mut found = paths.into_iter().flatten().filter_map(|path| path.metadata().ok());
    found.find(|owned| owned.uid() != 0).map(|owned| (owned.uid(), owned.gid()))
}

/// Hands over those of `paths` that root has made.
fn chown_from_root(account: Option<(u32, u32)>, paths: &[PathBuf]) -> io::Result<()> {
    let Some((user, group)) = account else { return Ok(()) };
    for path in paths {
        if path.symlink_metadata()?.uid() == 0 {
            lchown(path, Some(user), Some(group))?;
        }
    }
    Ok(())
}

/// Fills a stopped namenode's data directory, which must be missing or empty, from a backup.
/// Every member of a group must be restored from the same one. Run as root, it leaves the files to
/// the account that owns the directory or the namenode's key. This blocks.
pub fn restore(config: &Config, backup: &Path) -> Result<(), StartError> {
    let cluster = Credentials::load_as(Role::Namenode, &config.tls)?.identity().cluster;
    let dir = &config.data_dir;
    let unusable = |cause: String| StartError::Data { dir: dir.clone(), cause };
    // A directory that is a disk of its own has a `lost+found`.
    let mut entries = fs::read_dir(dir).into_iter().flatten().flatten();
    if entries.any(|entry| entry.file_name() != "lost+found") {
        return Err(unusable("it is not empty; stop the namenode and move it aside".into()));
    }
    let account = service_account(config);
    let is_missing = |above: &&Path| !above.as_os_str().is_empty() && !above.exists();
    let mut new_dirs: Vec<_> =
        dir.ancestors().skip(1).take_while(is_missing).map(Into::into).collect();
    new_dirs.push(dir.clone());
    // Filled under another name, so that a namenode never starts on half a backup.
    let draft = durable::create_dir_all(dir).and_then(|()| tempfile::tempdir_in(dir));
    let draft = draft.map_err(|cause| unusable(cause.to_string()))?;
    load(config, cluster, backup, draft.path()).map_err(|refusal| StartError::Backup {
        path: backup.to_owned(),
        cause: cause_of(refusal),
    })?;
    let (filled, place) = (draft.path().join(DATABASE_DIR), dir.join(DATABASE_DIR));
    let publish = || {
        let files = fs::read_dir(&filled)?.map(|entry| Ok(entry?.path()));
        chown_from_root(account, &files.collect::<io::Result<Vec<_>>>()?)?;
        chown_from_root(account, std::slice::from_ref(&filled))?;
        fs::rename(&filled, &place)?;
        chown_from_root(account, &new_dirs)?;
        durable::sync_parent(&place)
    };
    publish().map_err(|cause| unusable(cause.to_string()))
}

fn load(config: &Config, cluster: ClusterId, backup: &Path, dir: &Path) -> Result<()> {
    let file = BufReader::new(File::open(backup).map_err(storage)?);
    let mut parts = BackupReader::start(file).map_err(storage)?;
    let header: Header = decode(&parts.next_part().map_err(storage)?.unwrap_or_default())?;
    if header.format != KEY_SPACE_FORMAT {
        return Err(storage(format!("its format version {} is unknown", header.format)));
    } else if header.cluster != cluster {
        return Err(storage(format!("it is of cluster {}, not {cluster}", header.cluster)));
    }
    if header.kept_until.is_some_and(|until| until < Timestamp::now()) {
        tracing::warn!(
            "the backup's --keep has run out, so files that were deleted since may be gone"
        );
    }
    let database = Database::open(dir, config.cache_size.as_u64() as usize)?;
    while let Some(part) = parts.next_part().map_err(storage)? {
        let mut rows = Writes::new();
        for (key, value) in decode::<Writes>(&part)? {
            // A write that was under way may have finished since, so its claims must not expire. A
            // block's claim is dropped, for the recovery to find it; a pile's goes to the recovery.
            let claim = value.as_ref().filter(|_| key.first() == Some(&keys::CLAIMS));
            let key = match claim.map(|claim| decode(claim)).transpose()? {
                Some(Claim::Block { .. }) => continue,
                Some(_) => keys::claim(RECOVERY_LEASE, keys::number(&key, 1)),
                None if key == keys::APPLIED => continue,
                None => key,
            };
            rows.insert(key, value);
        }
        database.write(&rows)?;
    }
    let lineage = Lineage { is_restored: true, ..state::lineage(&database.view())? };
    database.write(&Writes::from([(keys::LINEAGE.to_vec(), Some(codec::encode(&lineage)))]))?;
    database.claim(cluster, config.id, header.id).map(drop)
}
