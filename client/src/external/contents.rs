//! What a listing found, made into a tree. No I/O.

use std::collections::BTreeMap;

use phdfs_common::{
    limits::MAX_FILE_BYTES,
    path::{InnerPath, split_name},
    stored::Attributes,
};

/// A file in a source, as it was listed.
#[derive(Clone, Debug)]
pub struct Object {
    /// Below the source.
    pub path: InnerPath,
    /// In bytes.
    pub size: u64,
    /// Changes when the object does.
    pub tag: String,
    /// Its time and mode.
    pub attributes: Attributes,
}

/// All that a source holds.
#[derive(Default)]
pub struct Contents {
    /// In bytewise order.
    pub objects: Vec<Object>,
    /// Every directory but the top one. Those that keys only imply have no attributes.
    pub dirs: BTreeMap<String, Option<Attributes>>,
    /// What cannot be a file of a dataset, each with the reason.
    pub left_out: Vec<String>,
}

impl Contents {
    pub(super) fn leave_out(&mut self, path: &str, why: impl std::fmt::Display) {
        self.left_out.push(format!("{path:?}: {why}"));
    }

    /// Takes only a path that a dataset would keep as it is, so that no two objects get one path.
    fn check(&mut self, path: &str) -> Option<InnerPath> {
        match InnerPath::try_from(path.to_owned()) {
            Ok(checked) if checked.as_str() == path => return Some(checked),
            Ok(_) => self.leave_out(path, "a name in it is empty or `.`"),
            Err(cause) => self.left_out.push(cause.to_string()),
        }
        None
    }

    fn add_parents(&mut self, path: &str) {
        let mut dir = split_name(path).0;
        while !dir.is_empty() && !self.dirs.contains_key(dir) {
            self.dirs.insert(dir.to_owned(), None);
            dir = split_name(dir).0;
        }
    }

    pub(super) fn add_dir(&mut self, path: &str, attributes: Attributes) {
        if !path.is_empty() && self.check(path).is_some() {
            self.add_parents(path);
            self.dirs.insert(path.to_owned(), Some(attributes));
        }
    }

    pub(super) fn add_file(&mut self, path: &str, size: u64, tag: String, attributes: Attributes) {
        if size > MAX_FILE_BYTES {
            self.leave_out(path, "it is larger than 1 TiB");
        } else if let Some(path) = self.check(path) {
            self.add_parents(path.as_str());
            self.objects.push(Object { path, size, tag, attributes });
        }
    }

    /// Sorts the objects. A key that is also a directory's gives way: silently, if it is empty, as
    /// that is how some tools mark a folder.
    pub(super) fn normalized(mut self) -> Self {
        self.objects.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        self.objects.dedup_by(|a, b| a.path == b.path);
        let is_dir = |object: &mut Object| self.dirs.contains_key(object.path.as_str());
        let clashes: Vec<_> = self.objects.extract_if(.., is_dir).collect();
        for object in clashes.iter().filter(|object| object.size > 0) {
            self.leave_out(object.path.as_str(), "it is also a directory");
        }
        self
    }

    /// The source's URL names one object.
    pub fn is_single(&self) -> bool {
        self.objects.first().is_some_and(|object| object.path.is_root())
    }
}

#[cfg(test)]
mod tests {
    use phdfs_common::clock::Timestamp;

    use super::*;

    #[test]
    fn keys_that_no_tree_can_hold_are_named_and_folder_markers_are_not() {
        let attributes = Attributes { mtime: Timestamp(0), mode: 0 };
        let mut contents = Contents::default();
        let keys = ["z", "a/b/c", "a/b", "a", "a//d", "/e", "f/../g", "./h"];
        for (key, size) in keys.into_iter().zip([1, 1, 0, 1, 1, 1, 1, 1]) {
            contents.add_file(key, size, String::new(), attributes);
        }
        contents.add_dir("empty/too", attributes);
        let Contents { objects, dirs, left_out } = contents.normalized();
        assert!(objects.iter().map(|object| object.path.as_str()).eq(["a/b/c", "z"]));
        assert!(dirs.keys().eq(["a", "a/b", "empty", "empty/too"]));
        assert_eq!(left_out.len(), 5);
        for (why, key) in left_out.iter().zip(["a//d", "/e", "f/../g", "./h", "\"a\""]) {
            assert!(why.contains(key), "{why}");
        }
    }
}
