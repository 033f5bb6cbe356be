//! A directory as a source. A file's tag is its mtime.
//!
//! A link that leads out of it is not followed. Otherwise whoever can write there could have the
//! datanode serve any file that it can read, such as its own key.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use bytes::Bytes;
use phdfs_common::wire::slots::SourceFault;
use tokio::{sync::Semaphore, task::spawn_blocking};

use super::{Contents, Failure, Object};
use crate::{
    Filter,
    local_files::{Scan, attributes},
};

/// A filesystem that hangs takes no more of the process's threads than this.
static THREADS: Semaphore = Semaphore::const_new(64);

pub(super) async fn list(root: PathBuf) -> Result<Contents, Failure> {
    on_thread(move || list_blocking(&root)).await
}

pub(super) async fn read(
    root: PathBuf,
    object: Object,
    span: Range<u64>,
) -> Result<Bytes, Failure> {
    on_thread(move || read_blocking(&root, &object, span)).await
}

fn failure(cause: &io::Error, said: String) -> Failure {
    let fault = match cause.kind() {
        io::ErrorKind::PermissionDenied => SourceFault::Denied,
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => SourceFault::Missing,
        _ => SourceFault::Unreachable,
    };
    Failure(fault, said)
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        failure(&cause, cause.to_string())
    }
}

async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let turn = THREADS.acquire().await;
    spawn_blocking(move || (work(), turn).0).await.map_err(Failure::unreachable)?
}

/// The mtime, and then the ctime, which shows a change that has kept the mtime.
fn tag(metadata: &fs::Metadata) -> String {
    format!("{} {}.{}", attributes(metadata).mtime.0, metadata.ctime(), metadata.ctime_nsec())
}

fn list_blocking(root: &Path) -> Result<Contents, Failure> {
    let root = root.canonicalize()?;
    // Many volumes have this directory at their top, and only root can read it.
    let filter = Filter::new([""; 0], ["/lost+found/"]).map_err(Failure::unreachable)?;
    let scan = Scan::whole(root.clone(), filter, Default::default());
    let mut contents = Contents::default();
    for error in &scan.failures {
        // An error of the system may be temporary. Leaving the file out would make it look deleted.
        match error.os_error().map(|cause| failure(cause, error.to_string())) {
            Some(Failure(SourceFault::Missing, _)) | None => {
                contents.left_out.push(error.to_string())
            }
            Some(failure) => return Err(failure),
        }
    }
    for (path, attributes) in &scan.dirs {
        if scan.local_path(path).canonicalize().is_ok_and(|real| real.starts_with(&root)) {
            contents.add_dir(path.as_str(), *attributes);
        }
    }
    for (path, _) in &scan.files {
        let real = scan.local_path(path).canonicalize();
        match real.and_then(|real| Ok((real.starts_with(&root), real.metadata()?))) {
            Ok((false, _)) => contents.leave_out(path.as_str(), "a link leads out of the source"),
            Ok((_, file)) => {
                contents.add_file(path.as_str(), file.len(), tag(&file), attributes(&file))
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(failure(&cause, format!("{:?}: {cause}", path.as_str()))),
        }
    }
    Ok(contents)
}

fn read_blocking(root: &Path, object: &Object, span: Range<u64>) -> Result<Bytes, Failure> {
    let is_listed = |now: fs::Metadata| {
        // A `chmod` or a new hard link moves the ctime too, and must not stop a running job.
        let has_same_mtime = tag(&now).split(' ').next() == object.tag.split(' ').next();
        let is_same = now.is_file() && now.len() == object.size && has_same_mtime;
        is_same.then_some(()).ok_or_else(Failure::changed)
    };
    let path = root.join(object.path.as_str());
    let read = || {
        // First, since opening what has become a pipe would hang.
        is_listed(fs::metadata(&path)?)?;
        let file = File::open(&path)?;
        // On Linux, check the open descriptor's path, so that swapping a link cannot race this.
        let opened = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
        let real = if cfg!(target_os = "linux") { opened.read_link() } else { path.canonicalize() };
        if !real?.starts_with(root.canonicalize()?) {
            return Err(Failure::changed());
        }
        let mut bytes = vec![0; (span.end - span.start) as usize];
        let read = file.read_exact_at(&mut bytes, span.start);
        is_listed(file.metadata()?)?;
        Ok(read.map(|()| bytes.into())?)
    };
    match read() {
        // With everything else gone too, the filesystem is more likely not mounted.
        Err(Failure(SourceFault::Missing, _)) if fs::read_dir(root)?.next().is_some() => {
            Err(Failure::changed())
        }
        outcome => outcome,
    }
}
