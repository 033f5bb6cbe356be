//! Validated paths: `/dataset[@snapshot]/inner/path`.

use std::{fmt, str::FromStr};

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_NAME_BYTES, MAX_PATH_BYTES};

/// May stand for a path's first `/`.
pub const SCHEME: &str = "phdfs://";
/// The name of a dataset, and of a directory in any, for files that cannot have their own paths.
pub const LOST_AND_FOUND: &str = "lost+found";

/// A path that phdfs cannot hold.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("invalid path {shown:?}: {flaw}")]
pub struct PathError {
    shown: String,
    flaw: Flaw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
enum Flaw {
    #[error("it must start with `/`, as in /dataset/file")]
    Relative,
    #[error("it must name a dataset, as in /dataset")]
    Root,
    #[error("it is longer than {MAX_PATH_BYTES} bytes")]
    LongPath,
    #[error("a name in it is longer than {MAX_NAME_BYTES} bytes")]
    LongName,
    #[error("`..` is not allowed")]
    Parent,
    #[error("it holds a NUL character")]
    Nul,
    #[error("a dataset's or snapshot's name cannot be empty or `.`, or hold `@` or `/`")]
    Label,
}

impl Flaw {
    fn of(self, path: &str) -> PathError {
        let shown = match path.char_indices().nth(300) {
            Some((cut, _)) => format!("{}…", &path[..cut]),
            None => path.to_owned(),
        };
        PathError { shown, flaw: self }
    }
}

fn check_name(name: &str) -> Result<(), Flaw> {
    match name {
        ".." => Err(Flaw::Parent),
        _ if name.len() > MAX_NAME_BYTES => Err(Flaw::LongName),
        _ if name.contains('\0') => Err(Flaw::Nul),
        _ => Ok(()),
    }
}

/// Says nothing about where the path leads, as in `a//b` and `a/./b`.
fn is_filler(name: &str) -> bool {
    name.is_empty() || name == "."
}

/// Whether a path is written so that only a directory will do: `a/` or `a/.`.
pub fn names_dir(typed: &str) -> bool {
    is_filler(split_name(typed).1)
}

/// The name of a dataset or of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display)]
#[serde(try_from = "String")]
pub struct Label(String);

impl Label {
    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Label {
    type Error = PathError;

    fn try_from(name: String) -> Result<Self, PathError> {
        if is_filler(&name) || name.contains(['@', '/']) {
            return Err(Flaw::Label.of(&name));
        }
        check_name(&name).map_err(|flaw| flaw.of(&name))?;
        Ok(Self(name))
    }
}

/// A path below a dataset, with no leading or trailing `/`. The dataset's own is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct InnerPath(String);

impl InnerPath {
    /// The path.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is the dataset itself.
    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// The parent's path and the last name, unless this is the dataset itself.
    pub fn split(&self) -> Option<(&str, &str)> {
        (!self.is_root()).then(|| split_name(&self.0))
    }

    /// This path followed by `relative`.
    pub fn join(&self, relative: &str) -> Result<Self, PathError> {
        if self.is_root() { relative.to_owned() } else { format!("{}/{relative}", self.0) }
            .try_into()
    }

    /// Whether this path is `ancestor` or lies below it.
    pub fn starts_with(&self, ancestor: &Self) -> bool {
        is_within(&self.0, &ancestor.0)
    }
}

/// Whether `path` is `top` or lies below it. The dataset itself has the empty path.
pub fn is_within(path: &str, top: &str) -> bool {
    let is_whole_name = |rest: &str| rest.is_empty() || rest.starts_with('/');
    top.is_empty() || path.strip_prefix(top).is_some_and(is_whole_name)
}

/// The parent's path, which is empty at the top, and the last name.
pub fn split_name(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

impl TryFrom<String> for InnerPath {
    type Error = PathError;

    fn try_from(path: String) -> Result<Self, PathError> {
        if path.len() > MAX_PATH_BYTES {
            return Err(Flaw::LongPath.of(&path));
        }
        let mut is_clean = true;
        for name in path.split('/') {
            check_name(name).map_err(|flaw| flaw.of(&path))?;
            is_clean &= !is_filler(name);
        }
        if is_clean {
            return Ok(Self(path));
        }
        Ok(Self(path.split('/').filter(|name| !is_filler(name)).collect::<Vec<_>>().join("/")))
    }
}

impl From<InnerPath> for String {
    fn from(path: InnerPath) -> Self {
        path.0
    }
}

/// A dataset as it is now, or one of its snapshots.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tree {
    /// The dataset's name.
    pub dataset: Label,
    /// The snapshot's name.
    pub snapshot: Option<Label>,
}

impl Tree {
    /// The whole path of `inner` in this tree, for showing to a user.
    pub fn path_of(&self, inner: &str) -> String {
        if inner.is_empty() { self.to_string() } else { format!("{self}/{inner}") }
    }
}

impl From<Label> for Tree {
    fn from(dataset: Label) -> Self {
        Self { dataset, snapshot: None }
    }
}

impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.snapshot {
            Some(snapshot) => write!(f, "/{}@{snapshot}", self.dataset),
            None => write!(f, "/{}", self.dataset),
        }
    }
}

/// A whole path to a dataset or to something in one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display)]
#[display("{}", tree.path_of(inner.as_str()))]
pub struct StorePath {
    /// The first name.
    pub tree: Tree,
    /// The rest.
    pub inner: InnerPath,
}

impl StorePath {
    /// Parses a path that may be `/`, which gives `None`.
    pub fn parse_or_root(path: &str) -> Result<Option<Self>, PathError> {
        let rest = path.strip_prefix(SCHEME).or(path.strip_prefix('/'));
        let mut rest = rest.ok_or_else(|| Flaw::Relative.of(path))?;
        let in_whole = |error: PathError| error.flaw.of(path);
        while let Some((_, after)) = rest.split_once('/').filter(|(name, _)| is_filler(name)) {
            rest = after;
        }
        if is_filler(rest) {
            return Ok(None);
        }
        let (first, inner) = rest.split_once('/').unwrap_or((rest, ""));
        let label = |name: &str| Label::try_from(name.to_owned()).map_err(in_whole);
        let tree = match first.split_once('@') {
            Some((dataset, name)) => {
                Tree { dataset: label(dataset)?, snapshot: Some(label(name)?) }
            }
            None => label(first)?.into(),
        };
        Ok(Some(Self { tree, inner: inner.to_owned().try_into().map_err(in_whole)? }))
    }
}

impl FromStr for StorePath {
    type Err = PathError;

    fn from_str(path: &str) -> Result<Self, PathError> {
        Self::parse_or_root(path)?.ok_or_else(|| Flaw::Root.of(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_path_agree() {
        for spelling in ["/ds@v1/a/b@2.png", "//.//ds@v1//a/./b@2.png/"] {
            assert_eq!(spelling.parse::<StorePath>().unwrap().to_string(), "/ds@v1/a/b@2.png");
        }
        for root in ["/", "//", "/.", "/./"] {
            assert_eq!(StorePath::parse_or_root(root), Ok(None), "{root}");
        }
    }

    #[test]
    fn each_flaw_is_named() {
        for (path, flaw) in [
            ("ds/a".to_owned(), Flaw::Relative),
            ("/".to_owned(), Flaw::Root),
            ("/ds/../a".to_owned(), Flaw::Parent),
            ("/ds/a\0".to_owned(), Flaw::Nul),
            ("/ds@".to_owned(), Flaw::Label),
            ("/ds@a@b".to_owned(), Flaw::Label),
            (format!("/ds/{}", "é".repeat(128)), Flaw::LongName),
            (format!("/ds/{}", "a/".repeat(2049)), Flaw::LongPath),
        ] {
            assert_eq!(path.parse::<StorePath>().unwrap_err().flaw, flaw, "{path}");
        }
    }

    #[test]
    fn ancestry_goes_by_whole_names() {
        let path = |text: &str| InnerPath::try_from(text.to_owned()).unwrap();
        assert!(path("a/b").starts_with(&path("a")));
        assert!(path("a").starts_with(&path("")));
        assert!(!path("ab").starts_with(&path("a")));
    }
}
