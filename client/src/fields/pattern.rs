//! One pattern of a field: which paths it matches, and where the files of a key can lie.

use phdfs_common::path::split_name;
use regex::Regex;

use super::Field;
use crate::Result;

#[derive(Debug)]
pub(super) struct Pattern {
    /// The number of its field.
    pub field: usize,
    /// How much of a path it spells out.
    pub literal_bytes: usize,
    /// The directory that declared it, with which its samples' keys start.
    root: String,
    /// The literal text before the first wildcard, root included, and after the last.
    prefix: String,
    suffix: String,
    /// Where the extension starts in `suffix`: at the first dot of the last name.
    extension_start: usize,
    /// What lies between prefix and suffix, if it is more than `{}`.
    middle: Option<Regex>,
    has_star_before_key: bool,
    /// All of the pattern that follows `{}`.
    after_key: String,
}

/// Some whole keys, which start below the dataset.
pub(super) enum Keys {
    StartingWith(String),
    Only(String),
}

/// `path` below the directory `root`, which is empty for the dataset itself.
pub(super) fn in_root(root: &str, path: &str) -> String {
    if root.is_empty() { path.to_owned() } else { format!("{root}/{path}") }
}

impl Pattern {
    pub fn new(number: usize, field: &Field, text: &str) -> Result<Self> {
        let text = text.trim_start_matches("./");
        let Some((before, after_key)) = text.split_once("{}").filter(|p| !p.1.contains("{}"))
        else {
            return Err(field.invalid("a pattern needs exactly one `{}`, for the sample's key"));
        };
        let mut braced = text.split('{').skip(1).filter_map(|rest| rest.split_once('}'));
        if braced.any(|(inside, _)| inside.contains(',')) {
            return Err(field.invalid("write alternatives as whole patterns: {}.jpg|{}.png"));
        }
        if text.starts_with('/') {
            return Err(field.invalid("a pattern is relative, and cannot start with `/`"));
        }
        let (prefix, before) = before.split_at(before.find('*').unwrap_or(before.len()));
        let (after, suffix) = after_key.split_at(after_key.rfind('*').map_or(0, |star| star + 1));
        let stars = |text: &str| regex::escape(text).replace(r"\*", "[^/]*");
        let middle = (text.contains('*'))
            .then(|| Regex::new(&format!("(?s)^{}(.+){}$", stars(before), stars(after))))
            .transpose()
            .map_err(|cause| field.invalid(cause))?;
        let (root, name) = (&field.0.root, split_name(suffix).1);
        Ok(Self {
            field: number,
            literal_bytes: root.len() + text.replace('*', "").len(),
            root: root.clone(),
            prefix: in_root(root, prefix),
            suffix: suffix.to_owned(),
            extension_start: suffix.len() - name.find('.').map_or(0, |dot| name.len() - dot),
            middle,
            has_star_before_key: !before.is_empty(),
            after_key: after_key.to_owned(),
        })
    }

    /// What `{}` stands for in `path`, if that matches with its extension in any letter case.
    pub fn key<'a>(&self, path: &'a str) -> Option<&'a str> {
        let (stem_end, extension) = self.suffix.split_at(self.extension_start);
        let rest = path.strip_prefix(&self.prefix)?;
        let (stem, found) = rest.split_at_checked(rest.len().checked_sub(extension.len())?)?;
        let middle =
            found.eq_ignore_ascii_case(extension).then(|| stem.strip_suffix(stem_end))??;
        match &self.middle {
            None => Some(middle).filter(|key| !key.is_empty()),
            Some(regex) => Some(regex.captures(middle)?.get(1)?.as_str()),
        }
    }

    /// Whether a path that matches also has the letter case of the pattern's extension.
    pub fn has_case_of(&self, path: &str) -> bool {
        path.ends_with(&self.suffix)
    }

    /// At least all the keys of the files that can match at or below `top`, which is not the root.
    pub fn keys_within(&self, top: &str) -> Vec<Keys> {
        let (dir, whole) = (format!("{top}/"), |key: &str| in_root(&self.root, key));
        let mut keys = Vec::from_iter(self.key(top).map(|key| Keys::Only(whole(key))));
        match dir.strip_prefix(&self.prefix) {
            Some(start) if !self.has_star_before_key => {
                keys.push(Keys::StartingWith(whole(start)));
                // In `{}/*.jpg` or `{}_left/a.jpg` the key ends before the directory does.
                if let Some((name_end, _)) = self.after_key.split_once('/') {
                    let ends = start.rmatch_indices('/').take(self.after_key.matches('/').count());
                    for dir in ends.map(|(end, _)| &start[..end]) {
                        keys.extend(match name_end.contains('*') {
                            true => Some(Keys::StartingWith(whole(split_name(dir).0))),
                            false => dir.strip_suffix(name_end).map(|key| Keys::Only(whole(key))),
                        });
                    }
                }
            }
            Some(_) => keys.push(Keys::StartingWith(whole(""))),
            None if self.prefix.starts_with(&dir) => keys.push(Keys::StartingWith(whole(""))),
            None => {}
        }
        keys
    }

    /// A directory that holds every matching file with one of `keys`, unless there can be none.
    pub fn dir_of(&self, keys: &Keys) -> Option<String> {
        let root = in_root(&self.root, "");
        let start = match keys {
            Keys::StartingWith(start) if root.starts_with(start) => String::new(),
            Keys::StartingWith(start) => start.strip_prefix(&root)?.to_owned(),
            Keys::Only(key) => {
                [key.strip_prefix(&root)?, self.after_key.split('*').next()?].concat()
            }
        };
        let known = if self.has_star_before_key { "" } else { &start };
        Some(split_name(&format!("{}{known}", self.prefix)).0.to_owned())
    }
}
