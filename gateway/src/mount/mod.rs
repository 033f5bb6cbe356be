//! A read-only FUSE view of an open dataset.
//!
//! An open dataset never changes, so the kernel may keep names, attributes, listings and contents
//! for as long as it likes, and need not report opens and closes. A listing hands it the attributes
//! too. That leaves one request for each small file, its read, and none that reaches a namenode.

mod filesystem;
mod tree;

use std::{
    fs, io,
    num::NonZero,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use filesystem::Filesystem;
use fuser::{MountOption, Session, SessionACL, SessionUnmounter};
use phdfs_client::Dataset;
use rustix::{
    io::Errno,
    mount::{UnmountFlags, unmount},
};
use tokio::{runtime::Handle, sync::oneshot};
use tree::Tree;

/// These threads never wait for the network, so a few keep up with many readers.
const MAX_THREADS: usize = 8;

/// How to mount.
#[derive(Clone, Debug, Default)]
pub struct MountOptions {
    allow_other: bool,
}

impl MountOptions {
    /// Lets every user of this machine read the files, and not only the one who mounts them.
    pub fn allow_other(self, allow_other: bool) -> Self {
        Self { allow_other }
    }
}

/// A mount that could not be made, served or removed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {dir:?}: {cause}")]
pub struct MountError {
    action: &'static str,
    dir: PathBuf,
    cause: io::Error,
}

/// A mounted dataset. Dropping this unmounts it.
pub struct Mount {
    dir: PathBuf,
    device: u64,
    unmounter: SessionUnmounter,
    ended: oneshot::Receiver<io::Result<()>>,
}

impl Mount {
    /// Shows the files of `dataset` in `dir`, which must be empty or missing. What a killed mount
    /// left there is cleared away first.
    pub async fn new(
        dataset: Dataset,
        dir: impl Into<PathBuf>,
        options: MountOptions,
    ) -> Result<Self, MountError> {
        let (dir, runtime) = (dir.into(), Handle::current());
        let target = dir.clone();
        let start = move || Self::start(dataset, target, &options, runtime);
        let started = tokio::task::spawn_blocking(start).await.map_err(io::Error::other);
        started.flatten().map_err(|cause| MountError { action: "mount at", dir, cause })
    }

    fn start(
        dataset: Dataset,
        dir: PathBuf,
        options: &MountOptions,
        runtime: Handle,
    ) -> io::Result<Self> {
        let is_file = || io::Error::other(format!("{} is a file, not a directory", dataset.path()));
        let tree = Tree::new(dataset.clone()).ok_or_else(is_file)?;
        prepare(&dir)?;
        // A link on the way there may be gone by the time of unmounting.
        let dir = dir.canonicalize()?;
        let mut config = fuser::Config::default();
        config.mount_options = vec![
            MountOption::RO,
            MountOption::NoAtime,
            MountOption::FSName(format!("phdfs:{}", dataset.path())),
        ];
        config.acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        config.n_threads = Some(cores.min(MAX_THREADS));
        let mut session = Session::new(Filesystem::new(tree, runtime), &dir, &config)?;
        let (unmounter, (end, ended)) = (session.unmount_callable(), oneshot::channel());
        thread::Builder::new().name("mount".into()).spawn(move || end.send(session.run()))?;
        Ok(Self { device: fs::metadata(&dir)?.dev(), dir, unmounter, ended })
    }

    /// Serves the files until `stop` is ready, or until something else unmounts them.
    ///
    /// The directory is freed at once, even while it is in use. Programs that have files open in
    /// it can go on reading them until this process ends.
    pub async fn serve(mut self, stop: impl Future<Output = ()>) -> Result<(), MountError> {
        let (action, outcome) = tokio::select! {
            () = stop => ("unmount", self.unmount()),
            ended = &mut self.ended => ("serve", ended.map_err(io::Error::other).flatten()),
        };
        outcome.map_err(|cause| MountError { action, dir: self.dir.clone(), cause })
    }

    /// Unmounting goes by path, and after a lazy unmount another mount may be there.
    fn unmount(&mut self) -> io::Result<()> {
        let is_ours = fs::metadata(&self.dir).is_ok_and(|dir| dir.dev() == self.device);
        if is_ours { self.unmounter.unmount() } else { Ok(()) }
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        // `serve` is the way to hear of a failure.
        let _ = self.unmount();
    }
}

/// Makes `dir` an empty directory that can be mounted on.
fn prepare(dir: &Path) -> io::Result<()> {
    // Unlike `stat`, this is never answered from the kernel's cache.
    if let Err(Errno::NOTCONN | Errno::CONNABORTED) = rustix::fs::statfs(dir) {
        detach(dir)?;
    }
    if !dir.try_exists()? {
        fs::create_dir_all(dir)?;
    }
    match fs::read_dir(dir)?.next() {
        Some(_) => {
            Err(io::Error::other("it is not empty; unmount it, or choose an empty directory"))
        }
        None => Ok(()),
    }
}

/// Removes a mount whose process is gone.
fn detach(dir: &Path) -> io::Result<()> {
    match unmount(dir, UnmountFlags::DETACH) {
        Err(Errno::PERM) => {}
        outcome => return Ok(outcome?),
    }
    let helper = Command::new("fusermount3").args(["-u", "-z", "--"]).arg(dir).output();
    let why = match helper {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(cause) => format!("fusermount3: {cause}"),
    };
    Err(io::Error::other(format!("a dead mount is there, which cannot be removed: {why}")))
}
