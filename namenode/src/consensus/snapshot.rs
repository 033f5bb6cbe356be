//! Snapshots of the state, for a member that is further behind than the log reaches.
//!
//! The state is already on disk, so a snapshot is only a view of it, streamed on demand. The
//! receiver spools the stream to a file, gives that file its name once it is whole, and then
//! replaces its state from it. After a crash in between, the file is still there and it starts over.

use std::{
    fs::{self, File},
    io::{self, BufReader},
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use phdfs_common::{
    codec, durable,
    format::{BackupReader, BackupWriter},
};
use tempfile::NamedTempFile;
use tokio::sync::{mpsc, oneshot};

use super::machine::{Applied, applied};
use crate::{
    database::Database,
    state::{Result, View, Writes, decode, storage},
};

const PART_BYTES: usize = 1 << 20;
const DRAFT_PREFIX: &str = "snapshot-arriving-";
pub(crate) const SPOOL_NAME: &str = "snapshot-to-install";

/// The whole state, as parts that each decode to [`Writes`], ended by an empty part.
pub(crate) type Parts = mpsc::Receiver<Result<Bytes>>;

pub(crate) enum Dump {
    Streamed(Parts),
    Spooled(Spool),
}

/// Passes each of the [`Parts`] to `send`, until that fails.
pub(crate) fn each_part(
    view: &dyn View,
    mut send: impl FnMut(Vec<u8>) -> Result<()>,
) -> Result<()> {
    let (mut rows, mut bytes) = (Writes::new(), 0);
    view.scan(&[], &[], &mut |key, value| {
        rows.insert(key.to_vec(), Some(value.to_vec()));
        bytes += key.len() + value.len();
        if bytes >= PART_BYTES {
            send(codec::encode(&std::mem::take(&mut rows)))?;
            bytes = 0;
        }
        Ok(true)
    })?;
    send(codec::encode(&rows))?;
    send(Vec::new())
}

/// Starts reading the state as it is now. The reading stops when the dump is dropped.
pub(super) async fn dump(database: Arc<Database>) -> io::Result<(Applied, Parts)> {
    let (position, position_known) = oneshot::channel();
    let (parts, receiver) = mpsc::channel(1);
    tokio::task::spawn_blocking(move || {
        let view = database.view();
        let _ = position.send(applied(&view));
        let send = |part: Vec<u8>| parts.blocking_send(Ok(part.into())).map_err(storage);
        if let Err(refusal) = each_part(&view, send) {
            let _ = parts.blocking_send(Err(refusal));
        }
    });
    let position = position_known.await.map_err(io::Error::other)?.map_err(io::Error::other)?;
    Ok((position, receiver))
}

/// A dump in a file: a backup with no header part.
pub(crate) type Spool = BackupWriter<NamedTempFile>;

/// Blocks.
pub(super) fn new_spool(dir: &Path) -> io::Result<Spool> {
    BackupWriter::start(NamedTempFile::with_prefix_in(DRAFT_PREFIX, dir)?)
}

/// Removes what a member that was killed while it received a dump left in `dir`. Blocks.
pub(super) fn remove_abandoned_spools(dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(DRAFT_PREFIX.as_bytes()) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// Blocks.
pub(super) fn spool_for_install(dump: Dump, dir: &Path) -> Result<()> {
    let BackupWriter(draft) = match dump {
        Dump::Spooled(spool) => spool,
        Dump::Streamed(mut parts) => {
            let mut spool = new_spool(dir).map_err(storage)?;
            while let Some(part) = parts.blocking_recv() {
                spool.push(&part?).map_err(storage)?;
            }
            spool
        }
    };
    durable::publish(draft.as_file(), draft.path(), &dir.join(SPOOL_NAME)).map_err(storage)
}

/// Replaces the state with the spooled one, if there is one. Blocks.
pub(crate) fn install_spooled(database: &Database, dir: &Path) -> Result<()> {
    let path = dir.join(SPOOL_NAME);
    let file = match File::open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        file => BufReader::new(file.map_err(storage)?),
    };
    let unusable = |cause| storage(format!("its file `{SPOOL_NAME}`: {cause}"));
    let mut parts = BackupReader::start(file).map_err(unusable)?;
    let mut clear = rocksdb::WriteBatch::default();
    clear.delete_range([0x00], [0xFF]);
    database.db.write(clear).map_err(storage)?;
    while let Some(part) = parts.next_part().map_err(unusable)? {
        database.write(&decode(&part)?)?;
    }
    database.sync()?;
    fs::remove_file(&path).and_then(|()| durable::sync_parent(&path)).map_err(storage)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spooled_state_is_installed_only_if_it_is_as_it_arrived() {
        let dir = tempfile::tempdir().unwrap();
        let database = Database::open(dir.path(), 8 << 20).unwrap();
        let mut spool = new_spool(dir.path()).unwrap();
        let rows = Writes::from([(b"key".to_vec(), Some(b"value".to_vec()))]);
        spool.push(&codec::encode(&rows)).unwrap();
        spool.push(&[]).unwrap();
        spool_for_install(Dump::Spooled(spool), dir.path()).unwrap();

        let path = dir.path().join(SPOOL_NAME);
        let sound = fs::read(&path).unwrap();
        let mut damaged = sound.clone();
        damaged[sound.windows(5).position(|bytes| bytes == b"value").unwrap()] ^= 1;
        fs::write(&path, damaged).unwrap();
        let error = install_spooled(&database, dir.path()).unwrap_err().to_string();
        assert!(error.contains(SPOOL_NAME) && error.contains("damaged"), "{error}");

        fs::write(&path, sound).unwrap();
        install_spooled(&database, dir.path()).unwrap();
        assert_eq!(database.view().get_raw(b"key").unwrap().unwrap(), b"value");
        assert!(!path.exists());
    }
}
