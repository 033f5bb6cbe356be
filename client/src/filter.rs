//! Choosing files by glob.

use globset::{GlobBuilder, GlobSet};

use crate::{Error, Result};

/// Which files of a tree to take. By default, all.
///
/// Patterns are written as in `.gitignore`. One without a `/` matches a name at any depth, any
/// other starts at the top of the tree, and a `/` at the end matches only directories. `*`, `?`,
/// `[a-z]` and `{jpg,png}` stay within a name, and `**` spans directories. A pattern that matches a
/// directory matches everything below it.
///
/// ```
/// let filter = phdfs_client::Filter::new(["*.{jpg,png}"], ["thumbnails/"])?;
/// assert!(filter.accepts("train/cat/1.jpg"));
/// assert!(!filter.accepts("train/thumbnails/1.jpg") && !filter.accepts("README"));
/// # Ok::<(), phdfs_client::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Filter {
    include: Patterns,
    exclude: Patterns,
}

#[derive(Clone, Debug, Default)]
struct Patterns {
    files: GlobSet,
    dirs: GlobSet,
    texts: Vec<String>,
}

impl Patterns {
    fn new(patterns: impl IntoIterator<Item: AsRef<str>>) -> Result<Self> {
        let (mut files, mut dirs) = (GlobSet::builder(), GlobSet::builder());
        let texts: Vec<_> = patterns.into_iter().map(|text| text.as_ref().to_owned()).collect();
        for pattern in &texts {
            let invalid = |why: &dyn ToString| {
                Error::invalid(format!("pattern {pattern:?}"), why.to_string())
            };
            let glob = |text: &str| {
                let glob = GlobBuilder::new(text).literal_separator(true).build();
                glob.map_err(|cause| invalid(cause.kind()))
            };
            if pattern.starts_with('!') {
                return Err(invalid(&r"`!` cannot negate here; for a name with it, write `\!`"));
            }
            let path = pattern.trim_end_matches('/');
            let path = match path.trim_start_matches("./").trim_start_matches('/') {
                "" | "." => return Err(invalid(&"it names no file")),
                anchored if path.contains('/') => anchored.to_owned(),
                name => format!("**/{name}"),
            };
            let (itself, below) = (glob(&path)?, glob(&format!("{path}/**"))?);
            if !pattern.ends_with('/') {
                files.add(itself.clone());
            }
            files.add(below.clone());
            dirs.add(itself).add(below);
        }
        let invalid = |cause| Error::invalid("patterns", cause);
        Ok(Self {
            files: files.build().map_err(invalid)?,
            dirs: dirs.build().map_err(invalid)?,
            texts,
        })
    }
}

impl Filter {
    /// Differs if the patterns do.
    pub(crate) fn describe(&self) -> String {
        format!("{:?} but not {:?}", self.include.texts, self.exclude.texts)
    }

    pub(crate) fn takes_all(&self) -> bool {
        self.include.texts.is_empty() && self.exclude.texts.is_empty()
    }

    /// Takes the files that match any of `include`, or all if there is none, less those that match
    /// any of `exclude`.
    pub fn new(
        include: impl IntoIterator<Item: AsRef<str>>,
        exclude: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Self> {
        Ok(Self { include: Patterns::new(include)?, exclude: Patterns::new(exclude)? })
    }

    /// Whether to take the file at `path`, which starts from the top of the tree.
    pub fn accepts(&self, path: &str) -> bool {
        (!self.has_includes() || self.include.files.is_match(path))
            && !self.exclude.files.is_match(path)
    }

    pub(crate) fn has_includes(&self) -> bool {
        !self.include.files.is_empty()
    }

    /// Whether nothing below the directory at `path` can be taken.
    pub(crate) fn excludes_dir(&self, path: &str) -> bool {
        self.exclude.dirs.is_match(path)
    }

    /// Whether to take the directory at `path` even if it stays empty.
    pub(crate) fn accepts_dir(&self, path: &str) -> bool {
        (!self.has_includes() || self.include.dirs.is_match(path)) && !self.excludes_dir(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_in_gitignore() {
        let paths = ["a.jpg", "raw", "d/raw/b.jpg", "d/c.jpg", "d/c.jpg.txt", "e/d/c.jpg"];
        for (pattern, matched) in [
            ("*.jpg", "a.jpg d/raw/b.jpg d/c.jpg e/d/c.jpg"),
            ("/*.jpg", "a.jpg"),
            ("./*.jpg", "a.jpg"),
            ("d/*.jpg", "d/c.jpg"),
            ("d/**/*.jpg", "d/raw/b.jpg d/c.jpg"),
            ("**/d/*.jpg", "d/c.jpg e/d/c.jpg"),
            ("d/**", "d/raw/b.jpg d/c.jpg d/c.jpg.txt"),
            ("raw", "raw d/raw/b.jpg"),
            ("raw/", "d/raw/b.jpg"),
            ("[ab].{jpg,png}", "a.jpg d/raw/b.jpg"),
        ] {
            let included = Filter::new([pattern], [""; 0]).unwrap();
            let excluded = Filter::new([""; 0], [pattern]).unwrap();
            let taken: Vec<_> = paths.into_iter().filter(|path| included.accepts(path)).collect();
            assert_eq!(taken.join(" "), matched, "{pattern}");
            assert!(paths.iter().all(|path| included.accepts(path) != excluded.accepts(path)));
        }
    }

    #[test]
    fn an_escaped_exclamation_mark_is_part_of_the_name() {
        assert!(Filter::new([r"\!*"], [""; 0]).unwrap().accepts("d/!a"));
    }

    #[test]
    fn a_bad_pattern_is_named() {
        for pattern in ["[a", "{a", "", "./", "!*.jpg"] {
            let message = Filter::new([pattern], [""; 0]).unwrap_err().to_string();
            assert!(message.starts_with(&format!("invalid pattern {pattern:?}: ")), "{message}");
        }
    }
}
