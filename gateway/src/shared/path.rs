//! Absolute paths. A *normal* one has no empty or `.` name, and only `/` ends in a slash.

/// Drops the parts of an absolute path that lead nowhere.
pub(crate) fn normal(path: &str) -> String {
    let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    format!("/{}", names.join("/"))
}

/// The directory and the name of a normal path.
pub(crate) fn split(path: &str) -> (&str, &str) {
    let (parent, name) = path.rsplit_once('/').unwrap_or_default();
    (if parent.is_empty() { "/" } else { parent }, name)
}

/// The path of a name in a directory.
pub(crate) fn join(dir: &str, name: &str) -> String {
    format!("{}/{name}", dir.trim_end_matches('/'))
}

/// The dataset or snapshot that a normal path starts with, and what follows it.
pub(crate) fn split_dataset(path: &str) -> (&str, &str) {
    path[1..].find('/').map_or((path, ""), |slash| (&path[..=slash], &path[slash + 2..]))
}
