//! Wildcards in stored paths, which a shell cannot expand.

use globset::GlobBuilder;
use phdfs_client::{Client, ErrorKind, Result};

/// The stored paths that `pattern` matches, as a shell would find them: a wildcard stands for part
/// of one name. There are none if it has no wildcard.
pub async fn matches(client: &Client, pattern: &str) -> Result<Vec<String>> {
    let has_wildcard = |text: &str| text.contains(['*', '?', '[', '{']);
    let mut paths: Vec<_> = has_wildcard(pattern).then(String::new).into_iter().collect();
    for name in pattern.split('/').filter(|name| !name.is_empty()) {
        let glob = GlobBuilder::new(name).build().ok().filter(|_| has_wildcard(name));
        let glob = glob.map(|glob| glob.compile_matcher());
        for dir in std::mem::take(&mut paths) {
            let Some(glob) = &glob else {
                let path = format!("{dir}/{name}");
                paths.extend(if_found(client.stat(&path).await)?.map(|_| path));
                continue;
            };
            let Some(mut entries) = if_found(client.list(&format!("{dir}/")).await)? else {
                continue;
            };
            while let Some(entry) = entries.next().await.transpose()? {
                // A file lists as itself, and so has no name below `dir`.
                let name = entry.path.strip_prefix(&dir).and_then(|rest| rest.strip_prefix('/'));
                if name.is_some_and(|name| glob.is_match(name)) {
                    paths.push(entry.path);
                }
            }
        }
    }
    Ok(paths)
}

/// Whether `pattern` has `**` or a range such as `{0..9}`, so that [`matches()`] may miss some paths.
pub fn may_match_more(pattern: &str) -> bool {
    pattern.contains("**") || pattern.split_once('{').is_some_and(|(_, rest)| rest.contains(".."))
}

fn if_found<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotDirectory) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}
