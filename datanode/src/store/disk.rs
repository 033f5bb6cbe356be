//! One disk's directory. Everything here blocks.
//!
//! A disk is *attached* while the datanode holds its lock and finds its own `identity` there. One
//! that is not attached is left alone: its directory may be an empty mount point.
//!
//! ```text
//! identity             the cluster and datanode that the disk belongs to
//! lock                 held while a datanode runs
//! new-disk             made by an admin, to have the disk formatted; removed once it is
//! authority            on the first two disks: the newest term and log position seen from a leader
//! audit.log            on the first disk: the callers that were refused
//! worker/              on the first disk: the manifests that the worker keeps
//! slots/               cached piles, which are the slot store's
//! incoming/ID.part     a block being received; never acknowledged, so removed at start
//! blocks/XX/ID.blk     a replica, where XX is the first two digits of ID
//! damaged/ID           empty; says that the replica is known to be damaged
//! trash/ID.trash       a deleted replica; its mtime is the time of deletion
//! ```

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use phdfs_common::{
    codec, durable,
    ids::{BlockId, ClusterId, NodeId},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const IDENTITY: &str = "identity";
const NEW_DISK_MARKER: &str = "new-disk";

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DiskIdentity {
    pub cluster: ClusterId,
    pub node: NodeId,
}

/// In bytes.
#[derive(Clone, Copy)]
pub(crate) struct DiskSpace {
    pub filesystem: u64,
    pub capacity: u64,
    pub free: u64,
}

pub(crate) struct Disk {
    dir: PathBuf,
    attachment: Mutex<Option<Attachment>>,
    /// Why it is down, as that was last logged.
    complaint: Mutex<Option<String>>,
}

struct Attachment {
    /// The device and inode of `identity`, which change if the disk is unmounted or swapped.
    identity_file: (u64, u64),
    /// A filesystem that is read-only cannot be locked, and need not be.
    _lock: Option<File>,
}

/// Reads a small record, if its file exists.
pub(crate) fn load_record<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let named = |cause: &dyn std::fmt::Display| io::Error::other(format!("{path:?}: {cause}"));
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(named(&cause)),
        Ok(bytes) => codec::decode(&bytes).map(Some).map_err(|cause| named(&cause)),
    }
}

impl Disk {
    /// A disk that is not attached yet.
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), attachment: Mutex::default(), complaint: Mutex::default() }
    }

    /// The datanode that the disk says it belongs to.
    pub fn owner(&self) -> io::Result<Option<DiskIdentity>> {
        self.load(IDENTITY)
    }

    /// Takes the disk into use. One that has no identity is formatted only if `may_format` agrees,
    /// or an admin has marked it as new. Formatting removes nothing. Gives its replicas.
    pub fn attach(
        &self,
        own: DiskIdentity,
        may_format: impl FnOnce() -> io::Result<bool>,
    ) -> io::Result<Vec<BlockId>> {
        let marker = self.dir.join(NEW_DISK_MARKER);
        let is_marked = marker.exists();
        if !is_marked && !self.dir.join(IDENTITY).try_exists()? && !may_format()? {
            return Err(io::Error::other(format!(
                "it is not formatted, so its disk may not be mounted; mount it or, if the disk is \
                 new, create the file {marker:?}"
            )));
        }
        let lock = match durable::lock_dir(&self.dir) {
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => None,
            lock => Some(lock?),
        };
        let refuse = |why: String| Err(io::Error::other(why));
        match self.owner() {
            Ok(Some(owner)) if owner == own => {}
            Ok(Some(DiskIdentity { cluster, .. })) if cluster != own.cluster => {
                return refuse(format!("it belongs to cluster {cluster}, not {}", own.cluster));
            }
            Ok(Some(_)) => return refuse("it belongs to another datanode".into()),
            Err(cause) if !is_marked => {
                return refuse(format!(
                    "cannot read {cause}; if only that file is damaged, create the file \
                     {marker:?} to have it written again"
                ));
            }
            Ok(None) | Err(_) => durable::write(&self.dir.join(IDENTITY), &codec::encode(&own))?,
        }
        if lock.is_some() {
            self.prepare_for_writing(is_marked.then_some(&marker))?;
        }
        let blocks = self.blocks()?;
        let identity_file = self.identity_file()?;
        *self.attachment.lock() = Some(Attachment { identity_file, _lock: lock });
        *self.complaint.lock() = None;
        Ok(blocks)
    }

    /// Logs why the disk cannot be attached, unless that is the same as last time.
    pub fn complain(&self, cause: &io::Error) {
        let cause = cause.to_string();
        if self.complaint.lock().replace(cause.clone()).as_ref() != Some(&cause) {
            tracing::error!("going on without the disk {:?}: {cause}", self.dir);
        }
    }

    fn prepare_for_writing(&self, marker: Option<&Path>) -> io::Result<()> {
        for part in ["incoming", "blocks", "damaged", "trash", "slots"] {
            durable::create_private_dir(&self.dir.join(part))?;
        }
        for draft in fs::read_dir(self.dir.join("incoming"))?.flatten() {
            // One that stays only takes up space.
            let _ = fs::remove_file(draft.path());
        }
        if let Some(marker) = marker {
            fs::remove_file(marker)?;
            durable::sync_parent(marker)?;
        }
        Ok(())
    }

    fn identity_file(&self) -> io::Result<(u64, u64)> {
        fs::metadata(self.dir.join(IDENTITY)).map(|file| (file.dev(), file.ino()))
    }

    /// Whether the disk is attached, and is still the one in its directory.
    pub fn is_up(&self) -> bool {
        let attached = self.attachment.lock().as_ref().map(|attached| attached.identity_file);
        attached.is_some() && attached == self.identity_file().ok()
    }

    /// Lets go of the disk, and says whether it was attached.
    pub fn detach(&self) -> bool {
        self.attachment.lock().take().is_some()
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Reads one of the small records at the top of the directory.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        load_record(&self.dir.join(name))
    }

    pub fn save<T: Serialize>(&self, name: &str, record: &T) -> io::Result<()> {
        self.space()?;
        durable::write(&self.dir.join(name), &codec::encode(record))
    }

    pub fn block_path(&self, block: BlockId) -> PathBuf {
        self.dir.join(format!("blocks/{:02x}/{block}.blk", block.0 >> 56))
    }

    pub fn draft_path(&self, block: BlockId) -> PathBuf {
        self.dir.join(format!("incoming/{block}.part"))
    }

    pub fn damage_mark(&self, block: BlockId) -> PathBuf {
        self.dir.join(format!("damaged/{block}"))
    }

    /// Marks that cannot be listed only mean that the damage is found anew.
    pub fn damaged_blocks(&self) -> HashSet<BlockId> {
        let marks = fs::read_dir(self.dir.join("damaged")).into_iter().flatten().flatten();
        marks.filter_map(|mark| mark.file_name().to_str()?.parse().ok()).collect()
    }

    /// The replicas on this disk. Files that are not named and placed as blocks are left alone.
    pub fn blocks(&self) -> io::Result<Vec<BlockId>> {
        let mut blocks = Vec::new();
        for shard in fs::read_dir(self.dir.join("blocks"))? {
            // A shard that cannot be listed costs only its own replicas, which are then made again.
            for file in fs::read_dir(shard?.path()).into_iter().flatten().map_while(Result::ok) {
                let path = file.path();
                let block = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
                blocks.extend(block.filter(|&block| self.block_path(block) == path));
            }
        }
        Ok(blocks)
    }

    /// Makes a complete draft a replica that survives a power cut.
    pub fn publish(&self, block: BlockId, draft: &File) -> io::Result<()> {
        let path = self.block_path(block);
        let shard = path.parent().unwrap_or(&self.dir);
        // Without its parents, which are missing if the disk has been unmounted.
        match fs::create_dir(shard) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => created?,
        }
        durable::publish(draft, &self.draft_path(block), &path)?;
        // Each time, because another thread may have made the shard and not yet synced it.
        durable::sync_parent(shard)
    }

    pub fn move_to_trash(&self, block: BlockId) -> io::Result<()> {
        let path = self.block_path(block);
        File::open(&path)?.set_modified(SystemTime::now())?;
        let _ = fs::remove_file(self.damage_mark(block));
        // Renaming a file onto another name of itself would leave both.
        let _ = fs::remove_file(self.trash_path(block));
        fs::rename(path, self.trash_path(block))
    }

    /// Gives a replica that is about to be replaced a second name, in the trash.
    pub fn keep_in_trash(&self, block: BlockId) -> io::Result<()> {
        let path = self.block_path(block);
        File::open(&path)?.set_modified(SystemTime::now())?;
        fs::hard_link(path, self.trash_path(block))
    }

    fn trash_path(&self, block: BlockId) -> PathBuf {
        self.dir.join(format!("trash/{block}.trash"))
    }

    /// Removes what has waited for `retention`, and then the oldest until `wanted_bytes` are free.
    pub fn empty_trash(&self, retention: Duration, wanted_bytes: u64) -> io::Result<()> {
        let mut files = Vec::new();
        for file in fs::read_dir(self.dir.join("trash"))? {
            let file = file?;
            files.push((file.metadata()?.modified()?, file.path()));
        }
        files.sort_unstable();
        for (deleted_at, path) in files {
            let has_waited = deleted_at.elapsed().is_ok_and(|age| age >= retention);
            if !has_waited && self.space()?.free >= wanted_bytes {
                break;
            }
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Fails unless the disk can be written to.
    pub fn space(&self) -> io::Result<DiskSpace> {
        if !self.is_up() {
            return Err(io::Error::other(format!("the disk {:?} is down", self.dir)));
        }
        let stats = rustix::fs::statvfs(self.dir.join(IDENTITY))?;
        if stats.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        let (capacity, free) = (stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize);
        Ok(DiskSpace { filesystem: rustix::fs::stat(&self.dir)?.st_dev, capacity, free })
    }
}
