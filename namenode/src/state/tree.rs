//! Reading one version of a dataset's tree.

use phdfs_common::{
    codec,
    ids::DatasetId,
    path::split_name,
    stored::{FileRecord, Node},
};

use super::{
    Result, View, decode, keys,
    rows::{Body, DirId, Row},
    storage,
};

/// The version that sees exactly the live rows.
pub const PRESENT: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub struct TreeReader<'a> {
    pub view: &'a dyn View,
    pub dataset: DatasetId,
    pub version: u64,
    /// Where paths start: the dataset's top, or a stage.
    pub root: DirId,
}

/// A directory being walked: its id, the length of its path, and the last name taken from it.
type Frame = (DirId, usize, String);

type VisitNode<'a> = dyn FnMut(&str, &[u8]) -> Result<bool> + 'a;

impl TreeReader<'_> {
    fn row(&self, parent: DirId, name: &str, is_dir: bool) -> Result<Option<Row>> {
        let key = keys::row(self.dataset, parent, name, is_dir);
        if self.version == PRESENT {
            return self.view.get(&key);
        }
        let mut found = None;
        self.view.scan(&key, &key, &mut |_, value| {
            found = Some(decode::<Row>(value)?).filter(|row| row.is_in(self.version));
            Ok(found.is_none())
        })?;
        Ok(found)
    }

    pub fn file(&self, parent: DirId, name: &str) -> Result<Option<FileRecord>> {
        Ok(match self.row(parent, name, false)? {
            Some(Row { body: Body::File(file), .. }) => Some(file),
            _ => None,
        })
    }

    pub fn subdir(&self, parent: DirId, name: &str) -> Result<Option<DirId>> {
        Ok(match self.row(parent, name, true)? {
            Some(Row { body: Body::Dir(dir, _), .. }) => Some(dir),
            _ => None,
        })
    }

    /// The file or directory called `name`.
    pub fn child(&self, parent: DirId, name: &str) -> Result<Option<Row>> {
        self.row(parent, name, false)?.map_or_else(|| self.row(parent, name, true), |r| Ok(Some(r)))
    }

    pub fn dir(&self, path: &str) -> Result<Option<DirId>> {
        let mut dir = self.root;
        for name in path.split_terminator('/') {
            let Some(subdir) = self.subdir(dir, name)? else { return Ok(None) };
            dir = subdir;
        }
        Ok(Some(dir))
    }

    /// The parent and row of a path that is not the root.
    pub fn find(&self, path: &str) -> Result<Option<(DirId, Row)>> {
        let (parent, name) = split_name(path);
        let Some(parent) = self.dir(parent)? else { return Ok(None) };
        Ok(self.child(parent, name)?.map(|row| (parent, row)))
    }

    pub fn is_empty(&self, dir: DirId) -> Result<bool> {
        // The walk stops at the first row, so it reaches the end only if there is none.
        self.walk(dir, false, "", &mut |_, _| Ok(false))
    }

    /// Visits what is in `dir` in bytewise order of relative paths, starting after the path `after`,
    /// for as long as `visit` asks for more. Says whether it reached the end.
    ///
    /// Each [`Node`] is given encoded. A file's encoding is that of its [`Body`], as stored.
    pub fn walk(
        &self,
        dir: DirId,
        recursive: bool,
        after: &str,
        visit: &mut VisitNode,
    ) -> Result<bool> {
        let mut stack = self.frames_down_to(dir, recursive, after)?;
        let (mut path, mut node) = (after.to_owned(), Vec::new());
        while let Some((dir, path_len, last)) = stack.last_mut() {
            let prefix = keys::dir(self.dataset, *dir);
            // A name's rows all go on with NUL, so this is the first key after them.
            let from = [&prefix, last.as_bytes(), b"\x01"].concat();
            let (mut wants_more, mut entered) = (true, None);
            self.view.scan(&prefix, &from, &mut |key, value| {
                let (since, until): (u64, Option<u64>) =
                    codec::split_last_field(value, &mut node).map_err(storage)?;
                if self.version < since || until.is_some_and(|until| until <= self.version) {
                    return Ok(true);
                }
                let name = str::from_utf8(keys::row_name(key)).map_err(storage)?;
                if name.ends_with('/')
                    && let Body::Dir(subdir, attributes) = decode(&node)?
                {
                    node = codec::encode(&Node::Dir(attributes));
                    entered = recursive.then_some(subdir);
                    name.clone_into(last);
                }
                path.truncate(*path_len);
                path.push_str(name);
                wants_more = visit(&path, &node)?;
                Ok(wants_more && entered.is_none())
            })?;
            match entered {
                _ if !wants_more => return Ok(false),
                Some(subdir) => stack.push((subdir, path.len(), String::new())),
                None => drop(stack.pop()),
            }
        }
        Ok(true)
    }

    /// The state that a walk was in when it gave `after`, as far as those directories still exist.
    fn frames_down_to(&self, dir: DirId, recursive: bool, after: &str) -> Result<Vec<Frame>> {
        let mut stack = Vec::new();
        let (mut dir, mut path_len) = (dir, 0);
        loop {
            let name = after[path_len..].split_inclusive('/').next().unwrap_or_default();
            stack.push((dir, path_len, name.to_owned()));
            let inner = name.strip_suffix('/').filter(|_| recursive);
            match inner.map(|inner| self.subdir(dir, inner)).transpose()?.flatten() {
                Some(subdir) => (dir, path_len) = (subdir, path_len + name.len()),
                None => return Ok(stack),
            }
        }
    }
}
