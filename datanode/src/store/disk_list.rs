//! The record, kept apart from the disks, of which disks a datanode has formatted.
//!
//! A disk that is not mounted looks just like a new one: an empty directory. Formatting it would put
//! blocks on the filesystem underneath, where they are hidden once the disk is mounted again. So a
//! directory is formatted unasked only the first time that it appears in the config.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    io,
    path::{Path, PathBuf},
};

use phdfs_common::{
    codec, durable,
    ids::{ClusterId, NodeId},
    transport::Identity,
};
use serde::{Deserialize, Serialize};

use super::disk::{Disk, DiskIdentity, load_record};
use crate::Config;

/// The contents of the file `NAME.disks` in the state directory.
#[derive(Serialize, Deserialize)]
struct Record {
    cluster: ClusterId,
    /// Kept here too, so that the datanode stays the same one whichever of its disks are down.
    node: Option<NodeId>,
    /// Relative to the state directory where they lie below it, so that it can be moved with them.
    formatted: BTreeSet<OsString>,
}

pub(crate) struct DiskList {
    state_dir: PathBuf,
    path: PathBuf,
    record: Record,
    is_saved: bool,
    /// This process has written the list, which shows that it can.
    has_written: bool,
    pub identity: DiskIdentity,
}

impl DiskList {
    /// Reads the list, or makes one from what is on the disks. Blocks.
    pub fn open(config: &Config, certified: &Identity, disks: &[Disk]) -> Self {
        let (state_dir, cluster) = (config.state_dir().to_owned(), certified.cluster);
        let path = state_dir.join(format!("{}.disks", certified.name));
        let loaded = load_record::<Record>(&path);
        if let Err(error) = &loaded {
            tracing::warn!("cannot read the list of formatted disks: {error}");
        }
        let is_unreadable = loaded.is_err();
        let saved = loaded.ok().flatten().filter(|record| record.cluster == cluster);
        let is_saved = saved.is_some();
        let record = saved.unwrap_or(Record { cluster, node: None, formatted: BTreeSet::new() });

        let owners = disks.iter().filter_map(|disk| disk.owner().ok().flatten());
        let on_disks = { owners }.find(|owner| owner.cluster == cluster).map(|owner| owner.node);
        let node = record.node.or(on_disks).unwrap_or_else(NodeId::random);
        let identity = DiskIdentity { cluster, node };
        let mut list = Self { state_dir, path, record, is_saved, has_written: false, identity };
        // The datanode has run before and there is no list, so any of its disks may have been in use.
        if !is_saved && (is_unreadable || on_disks.is_some()) {
            list.record.formatted = disks.iter().map(|disk| list.key(disk.dir())).collect();
        }
        list
    }

    fn key(&self, dir: &Path) -> OsString {
        let dir = dir.strip_prefix(&self.state_dir).unwrap_or(dir);
        dir.components().collect::<PathBuf>().into()
    }

    /// Whether `dir` is new to this datanode, and may be formatted without being asked.
    pub fn is_new(&self, dir: &Path) -> bool {
        !self.record.formatted.contains(&self.key(dir))
    }

    /// Puts `dir` on the list, and saves the list if its file is behind. Blocks.
    pub fn note_formatted(&mut self, dir: &Path) -> io::Result<()> {
        self.is_saved &= self.record.node.is_some() && !self.is_new(dir);
        self.record.node = Some(self.identity.node);
        self.record.formatted.insert(self.key(dir));
        if self.is_saved { Ok(()) } else { self.save() }
    }

    /// Blocks.
    pub fn save(&mut self) -> io::Result<()> {
        if self.has_written && self.is_saved {
            return Ok(());
        }
        let written = durable::create_dir_all(&self.state_dir)
            .and_then(|()| durable::write(&self.path, &codec::encode(&self.record)));
        written.map_err(|cause| {
            io::Error::other(format!(
                "cannot write the list of formatted disks, {:?}: {cause}; set `state_dir` to a \
                 directory that the datanode can write, on none of its disks",
                self.path
            ))
        })?;
        (self.is_saved, self.has_written) = (true, true);
        Ok(())
    }
}
