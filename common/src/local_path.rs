//! Paths on this machine, as users type them.
//!
//! A shell expands `~` only at the start of a word, so not in `--dir=~/data`, and nothing expands it
//! in a config or in Python. Taken as it is, such a path makes a directory called `~`, and a URL
//! makes one called `s3:`.

use std::{
    env,
    io::{self, ErrorKind::InvalidInput},
    path::{Path, PathBuf},
};

/// The scheme of `typed` and what follows `://`, if it is a URL.
pub fn split_url(typed: &str) -> Option<(&str, &str)> {
    let is_of_scheme = |c: char| c.is_ascii_alphanumeric() || c == '+' || c == '-';
    typed
        .split_once("://")
        .filter(|(scheme, _)| !scheme.is_empty() && scheme.chars().all(is_of_scheme))
}

/// The path that `typed` means: `~` is the home directory, and `file://` is dropped. Any other URL
/// is an error. A path that exists is taken as it is.
pub fn resolve(typed: &Path) -> io::Result<PathBuf> {
    resolve_from(Path::new(""), typed, |text| Ok(text.to_owned()))
}

/// The same for a path in a config, which starts from `dir` and may name `$VARIABLES`.
pub(crate) fn resolve_in_config(dir: &Path, typed: &Path) -> io::Result<PathBuf> {
    resolve_from(dir, typed, |text| match shellexpand::env(text) {
        Ok(expanded) => Ok(expanded.into_owned()),
        Err(unset) => Err(format!("the variable {} is not set", unset.var_name)),
    })
}

fn resolve_from(
    dir: &Path,
    typed: &Path,
    expand_variables: impl FnOnce(&str) -> Result<String, String>,
) -> io::Result<PathBuf> {
    let refuse = |why: String| io::Error::new(InvalidInput, why);
    let Some(text) = typed.to_str() else { return Ok(dir.join(typed)) };
    let text = match split_url(text) {
        Some((scheme, path)) if scheme.eq_ignore_ascii_case("file") => {
            path.strip_prefix("localhost").filter(|path| path.starts_with('/')).unwrap_or(path)
        }
        Some(_) => return Err(refuse("it is a URL, and this takes a path on this machine".into())),
        None => text,
    };
    if dir.join(text).exists() {
        return Ok(dir.join(text));
    }
    // As `scp` takes it, and as Python's `Path` leaves a URL.
    if let Some((first, _)) = text.split_once('/')
        && first.ends_with(':')
        && !dir.join(first).exists()
    {
        return Err(refuse(
            "it names a URL or a host, and this takes a path on this machine".into(),
        ));
    }
    let text = expand_variables(text).map_err(refuse)?;
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let text = shellexpand::tilde_with_context(&text, home);
    if text.starts_with('~') {
        let why = "that home directory is not known; write it in full, or start with `./`";
        return Err(refuse(why.into()));
    }
    Ok(dir.join(&*text))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_config(dir: &Path, typed: &str) -> Result<PathBuf, String> {
        resolve_in_config(dir, typed.as_ref()).map_err(|cause| cause.to_string())
    }

    #[test]
    fn a_home_or_variable_is_expanded_and_never_becomes_a_directory_name() {
        let (dir, home) = (Path::new("/etc/phdfs"), env::home_dir().unwrap());
        for typed in ["~/cache", "$HOME/cache", "${HOME}/cache", "file://~/cache"] {
            assert_eq!(in_config(dir, typed).unwrap(), home.join("cache"), "{typed}");
        }
        assert_eq!(in_config(dir, "./~/a~b").unwrap(), dir.join("~/a~b"));
        assert_eq!(in_config(dir, "file://localhost/a").unwrap(), Path::new("/a"));
        assert_eq!(resolve("a$b".as_ref()).unwrap(), Path::new("a$b"));
        for (typed, why) in [
            ("/scratch/$PHDFS_UNSET/cache", "PHDFS_UNSET is not set"),
            ("~somebody/cache", "home directory"),
            ("s3://bucket/cache", "URL"),
            ("s3:/bucket/cache", "URL"),
            ("host:/cache", "host"),
        ] {
            assert!(in_config(dir, typed).unwrap_err().contains(why), "{typed}");
        }
    }

    /// A node may have its data there.
    #[test]
    fn a_directory_that_really_is_called_tilde_wins() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("~/data")).unwrap();
        assert_eq!(in_config(dir.path(), "~/data").unwrap(), dir.path().join("~/data"));
    }
}
