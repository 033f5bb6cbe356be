//! Wildcards in stored paths, which a shell cannot expand.

use anyhow::{Result, ensure};
use globset::GlobBuilder;
use phdfs_client::{Client, Entry, ErrorKind};
use phdfs_common::path::{SCHEME, names_dir};

pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '[', '{'])
}

/// What `typed` names, or else what it matches, as a shell would find it: a wildcard stands for part
/// of one name, and `**` for any number of directories. A name that exists always wins.
pub async fn expand(client: &Client, typed: &str) -> Result<Vec<Entry>> {
    if let Some(entry) = if_found(client.stat(typed).await)? {
        return Ok(vec![entry]);
    } else if !has_wildcard(typed) {
        return Ok(Vec::new());
    }
    let has_range = typed.split_once('{').is_some_and(|(_, rest)| rest.contains(".."));
    ensure!(!has_range, "{typed} has a range, which only a shell expands; leave it unquoted");
    let mut found = vec![client.stat("/").await?];
    let mut names = typed
        .trim_start_matches(SCHEME)
        .split('/')
        .filter(|name| !["", "."].contains(name))
        .peekable();
    while let Some(name) = names.next() {
        let glob = GlobBuilder::new(name).build().ok().filter(|_| has_wildcard(name));
        let glob = glob.map(|glob| glob.compile_matcher());
        for dir in std::mem::take(&mut found).into_iter().filter(|entry| entry.is_dir) {
            let start = format!("{}/", dir.path.trim_end_matches('/'));
            let literal = if_found(client.stat(&format!("{start}{name}")).await)?;
            let (None, Some(glob)) = (&literal, &glob) else {
                found.extend(literal);
                continue;
            };
            let is_deep = name == "**";
            let mut entries =
                if is_deep { client.walk(&start).await } else { client.list(&start).await }?;
            found.extend((is_deep && names.peek().is_some()).then_some(dir));
            while let Some(entry) = entries.next().await.transpose()? {
                found.extend(glob.is_match(&entry.path[start.len()..]).then_some(entry));
            }
        }
    }
    found.retain(|entry| entry.is_dir || !names_dir(typed));
    found.sort_by(|a, b| a.path.cmp(&b.path));
    found.dedup();
    Ok(found)
}

/// The paths that `typed` stands for. One that matches nothing stays, for the command to report.
pub async fn paths(client: &Client, typed: &[String]) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for typed in typed {
        let found = if has_wildcard(typed) { expand(client, typed).await? } else { Vec::new() };
        // As it was typed, since a `/` at its end may matter.
        let is_itself = matches!(&found[..], [only] if only.path == typed.trim_end_matches('/'));
        match found.is_empty() || is_itself {
            true => paths.push(typed.clone()),
            false => paths.extend(found.into_iter().map(|entry| entry.path)),
        }
    }
    Ok(paths)
}

pub fn if_found<T>(outcome: phdfs_client::Result<T>) -> phdfs_client::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotDirectory) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}
