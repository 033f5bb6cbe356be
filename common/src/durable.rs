//! Files that survive a power cut, and directories that one process owns.

use std::{
    fs::{self, File, OpenOptions, Permissions, TryLockError},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
};

/// Gives the finished `file` at `from` the name `to`, so that after a crash `to` is whole or absent.
pub fn publish(file: &File, from: &Path, to: &Path) -> io::Result<()> {
    file.sync_all()?;
    fs::rename(from, to)?;
    sync_parent(to)
}

/// Replaces the file at `path` with `contents`, readable by its owner only.
pub fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(parent(path))?;
    draft.write_all(contents)?;
    publish(draft.as_file(), draft.path(), path)
}

/// Options with which a new file is readable by its owner only.
pub fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.mode(0o600);
    options
}

/// Creates `dir` and any missing parents.
pub fn create_dir_all(dir: &Path) -> io::Result<()> {
    if dir.is_dir() {
        return Ok(());
    }
    create_dir_all(parent(dir))?;
    fs::create_dir_all(dir)?;
    sync_parent(dir)
}

/// Creates `dir` if it is missing, and closes it to other users.
pub fn create_private_dir(dir: &Path) -> io::Result<()> {
    create_dir_all(dir)?;
    if dir.metadata()?.permissions().mode() & 0o077 != 0 {
        fs::set_permissions(dir, Permissions::from_mode(0o700))?;
    }
    Ok(())
}

/// Makes the creation or removal of `path` durable.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Creates `dir` and claims it until the returned file is closed or the process dies.
pub fn lock_dir(dir: &Path) -> io::Result<File> {
    create_dir_all(dir)?;
    let lock = File::create(dir.join("lock"))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => {
            Err(io::Error::new(io::ErrorKind::ResourceBusy, "another phdfs process is using it"))
        }
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_leaves_no_draft_whether_it_succeeds_or_fails() {
        let dir = tempfile::tempdir().unwrap();
        let (file, taken) = (dir.path().join("file"), dir.path().join("taken"));
        fs::create_dir(&taken).unwrap();
        write(&file, b"new").unwrap();
        write(&taken, b"new").unwrap_err();
        assert_eq!(fs::read(file).unwrap(), b"new");
        assert_eq!(dir.path().read_dir().unwrap().count(), 2);
    }
}
