//! One disk's directory. Everything here blocks.
//!
//! ```text
//! identity             the cluster and datanode that the disk belongs to
//! lock                 held while a datanode runs
//! authority            on the first disk: the newest term and log position seen from a leader
//! audit.log            on the first disk: the callers that were refused
//! worker/              on the first disk: the worker's scratch files
//! slots/               cached piles, which are the shelf's
//! incoming/ID.part     a block being received; never acknowledged, so removed at start
//! blocks/XX/ID.blk     a replica, where XX is the first two digits of ID
//! damaged/ID           empty; says that the replica is known to be damaged
//! trash/ID.trash       a deleted replica; its mtime is the time of deletion
//! ```

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use phdfs_common::{
    codec, durable,
    ids::{BlockId, ClusterId, NodeId},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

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
    _lock: File,
}

impl Disk {
    pub fn open(dir: &Path) -> io::Result<Self> {
        let disk = Self { _lock: durable::lock_dir(dir)?, dir: dir.to_owned() };
        for part in ["incoming", "blocks", "damaged", "trash", "slots"] {
            durable::create_private_dir(&dir.join(part))?;
        }
        for draft in fs::read_dir(dir.join("incoming"))? {
            fs::remove_file(draft?.path())?;
        }
        Ok(disk)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Reads one of the small records at the top of the directory.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        match fs::read(self.dir.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => codec::decode(&bytes?)
                .map(Some)
                .map_err(|cause| io::Error::other(format!("its file `{name}`: {cause}"))),
        }
    }

    pub fn save<T: Serialize>(&self, name: &str, record: &T) -> io::Result<()> {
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

    pub fn damaged_blocks(&self) -> io::Result<Vec<BlockId>> {
        let marks = fs::read_dir(self.dir.join("damaged"))?.flatten();
        Ok(marks.filter_map(|mark| mark.file_name().to_str()?.parse().ok()).collect())
    }

    /// The replicas on this disk. Files that are not named and placed as blocks are left alone.
    pub fn blocks(&self) -> io::Result<Vec<BlockId>> {
        let mut blocks = Vec::new();
        for shard in fs::read_dir(self.dir.join("blocks"))? {
            let shard = shard?.path();
            if !shard.is_dir() {
                continue;
            }
            for file in fs::read_dir(shard)? {
                let path = file?.path();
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
        fs::create_dir_all(shard)?;
        durable::publish(draft, &self.draft_path(block), &path)?;
        // Each time, because another thread may have made the shard and not yet synced it.
        durable::sync_parent(shard)
    }

    pub fn move_to_trash(&self, block: BlockId) -> io::Result<()> {
        let path = self.block_path(block);
        File::open(&path)?.set_modified(SystemTime::now())?;
        let _ = fs::remove_file(self.damage_mark(block));
        fs::rename(path, self.dir.join(format!("trash/{block}.trash")))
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

    /// Fails unless the disk can take blocks. One that was unmounted leaves a directory on another
    /// filesystem behind, but no `identity`.
    pub fn space(&self) -> io::Result<DiskSpace> {
        let stats = rustix::fs::statvfs(self.dir.join("identity"))?;
        if stats.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        let (capacity, free) = (stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize);
        Ok(DiskSpace { filesystem: rustix::fs::stat(&self.dir)?.st_dev, capacity, free })
    }
}
