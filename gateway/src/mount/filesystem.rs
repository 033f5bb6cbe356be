//! Answers to the kernel. It refuses writes by itself, because the mount is read-only.

use std::{
    ffi::OsStr,
    io,
    sync::OnceLock,
    task::{Context, Waker},
    time::Duration,
};

use fuser::{
    AccessFlags, Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyDirectoryPlus,
    ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, Request,
};
use phdfs_client::{ErrorKind, Reader};
use tokio::runtime::Handle;

use super::tree::{Node, Tree};

const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);
/// Inode numbers are never used twice.
const GENERATION: Generation = Generation(0);
/// Programs size their buffers by this.
const PREFERRED_READ_BYTES: u32 = 128 << 10;
const SECTOR_BYTES: u32 = 512;
const MAX_NAME_BYTES: u32 = 255;
/// Reads count as background requests, and the kernel's default allows only 12 at once.
const MAX_READS_IN_FLIGHT: u16 = 256;

pub(super) struct Filesystem {
    tree: Tree,
    reader: Reader,
    runtime: Handle,
    owner: (u32, u32),
    sectors: OnceLock<u64>,
    capabilities: InitFlags,
}

impl Filesystem {
    pub fn new(tree: Tree, runtime: Handle) -> Self {
        Self {
            reader: tree.dataset.reader(),
            tree,
            runtime,
            owner: (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw()),
            sectors: OnceLock::new(),
            capabilities: InitFlags::empty(),
        }
    }

    fn attributes(&self, node: Node) -> FileAttr {
        let (kind, size, mtime, mode, links) = match node {
            Node::File(file) => {
                let file = self.tree.dataset.file(file);
                (FileType::RegularFile, file.size, file.mtime, file.mode, 1)
            }
            Node::Dir(dir) => {
                let dir = &self.tree.dirs[dir];
                (FileType::Directory, 0, dir.mtime, dir.mode, 2 + dir.subdirs.len())
            }
        };
        FileAttr {
            ino: INodeNo(self.tree.inode(node)),
            size,
            blocks: size.div_ceil(SECTOR_BYTES.into()),
            atime: mtime,
            mtime,
            ctime: mtime,
            crtime: mtime,
            kind,
            perm: mode as u16,
            nlink: links as u32,
            uid: self.owner.0,
            gid: self.owner.1,
            rdev: 0,
            blksize: PREFERRED_READ_BYTES,
            flags: 0,
        }
    }

    /// Offers entries to `add` until it says that its reply is full.
    fn list(
        &self,
        inode: INodeNo,
        offset: u64,
        mut add: impl FnMut(u64, &str, &FileAttr) -> bool,
    ) -> Result<(), Errno> {
        let Some(Node::Dir(dir)) = self.tree.node(inode.0) else { return Err(Errno::ENOTDIR) };
        for (next_offset, name, node) in self.tree.children(dir, offset) {
            if add(next_offset, name, &self.attributes(node)) {
                break;
            }
        }
        Ok(())
    }

    /// A kernel that has `skips_opens` takes ENOSYS as leave to stop asking, and to cache.
    fn open_with(&self, skips_opens: InitFlags, caching: FopenFlags, reply: ReplyOpen) {
        if self.capabilities.contains(skips_opens) {
            reply.error(Errno::ENOSYS);
        } else {
            reply.opened(FileHandle(0), caching | FopenFlags::FOPEN_KEEP_CACHE);
        }
    }
}

impl fuser::Filesystem for Filesystem {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        self.capabilities = config.capabilities();
        // These only add speed, so a kernel may decline them.
        let wanted = InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_PARALLEL_DIROPS;
        let _ = config.add_capabilities(wanted & self.capabilities);
        let _ = config.set_max_background(MAX_READS_IN_FLIGHT);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let Some(Node::Dir(dir)) = self.tree.node(parent.0) else {
            return reply.error(Errno::ENOTDIR);
        };
        match name.to_str().and_then(|name| self.tree.child(dir, name)) {
            Some(node) => reply.entry(&FOREVER, &self.attributes(node), GENERATION),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.tree.node(inode.0) {
            Some(node) => reply.attr(&FOREVER, &self.attributes(node)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        self.open_with(InitFlags::FUSE_NO_OPEN_SUPPORT, FopenFlags::empty(), reply);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.open_with(InitFlags::FUSE_NO_OPENDIR_SUPPORT, FopenFlags::FOPEN_CACHE_DIR, reply);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(Node::File(file)) = self.tree.node(inode.0) else {
            return reply.error(Errno::EISDIR);
        };
        let reader = self.reader.clone();
        let mut answer = Box::pin(async move {
            match reader.read_range(file, offset..offset.saturating_add(size.into())).await {
                Ok(bytes) => reply.data(&bytes),
                Err(error) => {
                    // An errno cannot name the file or the cause.
                    tracing::error!("{error}");
                    let is_denied = error.kind() == ErrorKind::PermissionDenied;
                    reply.error(if is_denied { Errno::EACCES } else { Errno::EIO });
                }
            }
        });
        // A file that was fetched ahead is answered here, which saves waking another thread.
        let _runtime = self.runtime.enter();
        if answer.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.runtime.spawn(answer);
        }
    }

    fn readdir(
        &self,
        _: &Request,
        dir: INodeNo,
        _: FileHandle,
        at: u64,
        mut reply: ReplyDirectory,
    ) {
        match self.list(dir, at, |next, name, attr| reply.add(attr.ino, next, attr.kind, name)) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn readdirplus(
        &self,
        _: &Request,
        dir: INodeNo,
        _: FileHandle,
        at: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let add = |next, name: &str, attr: &FileAttr| {
            reply.add(attr.ino, next, name, &FOREVER, attr, GENERATION)
        };
        match self.list(dir, at, add) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    /// Modes are shown and not enforced. ENOSYS makes the kernel allow this and stop asking.
    fn access(&self, _: &Request, _: INodeNo, _: AccessFlags, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let dataset = &self.tree.dataset;
        let sectors_of = |file| dataset.file(file).size.div_ceil(SECTOR_BYTES.into());
        let files = (0..dataset.file_count()).filter(|&file| dataset.holds(file));
        let used = self.sectors.get_or_init(|| files.map(sectors_of).sum());
        let inodes = self.tree.inodes();
        reply.statfs(*used, 0, 0, inodes, 0, PREFERRED_READ_BYTES, MAX_NAME_BYTES, SECTOR_BYTES);
    }
}
