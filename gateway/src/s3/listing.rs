//! One page of a bucket's keys, from walks of its tree.
//!
//! A walk gives whole paths in bytewise order, which is S3's order of keys. With the delimiter `/`
//! it stays in one directory. With any other it goes through all below, and jumps over the rest of
//! each common prefix. A directory is an object only if it is empty or was made as a marker.

use phdfs_common::{
    path::InnerPath,
    stored::{MARKER_BIT, Node},
    wire::Refusal,
};
use s3s::{S3Error, S3Result};

use super::{
    bucket::{Bucket, parse_key},
    error::to_s3,
    object::Object,
};

pub(super) struct Query<'a> {
    pub prefix: &'a str,
    /// Empty for none.
    pub delimiter: &'a str,
    /// Only later keys and prefixes are listed.
    pub after: &'a str,
    pub max_keys: usize,
}

impl Query<'_> {
    fn is_recursive(&self) -> bool {
        self.delimiter != "/"
    }

    /// The common prefix that `key` is listed as, if it has one.
    pub fn common_prefix<'k>(&self, key: &'k str) -> Option<&'k str> {
        let rest = key.strip_prefix(self.prefix).filter(|_| !self.delimiter.is_empty())?;
        Some(&key[..self.prefix.len() + rest.find(self.delimiter)? + self.delimiter.len()])
    }
}

#[derive(Default)]
pub(super) struct Page {
    pub objects: Vec<(String, Object)>,
    pub prefixes: Vec<String>,
    pub is_truncated: bool,
}

impl Page {
    /// The key or prefix that the next page starts after.
    pub fn resume_after(&self) -> Option<&str> {
        let last = self.objects.last().map(|(key, _)| key).max(self.prefixes.last());
        last.filter(|_| self.is_truncated).map(String::as_str)
    }

    /// Takes the next key in order.
    fn add(&mut self, query: &Query, key: String, node: Node) {
        let prefix = query.common_prefix(&key);
        let is_known = prefix.is_some() && prefix == self.prefixes.last().map(String::as_str);
        if is_known || !key.starts_with(query.prefix) || prefix.unwrap_or(&key) <= query.after {
            return;
        }
        match prefix {
            _ if self.objects.len() + self.prefixes.len() == query.max_keys => {
                self.is_truncated = true
            }
            Some(prefix) => self.prefixes.push(prefix.into()),
            None => self.objects.push((key, Object(node))),
        }
    }
}

/// Fills a page from the rows of a walk.
struct PageFiller<'a> {
    query: &'a Query<'a>,
    page: Page,
    /// The last directory, until the next row shows whether it is empty.
    undecided: Option<(String, Node)>,
}

impl PageFiller<'_> {
    /// `next` is the key that follows that directory, if any does.
    fn decide(&mut self, next: Option<&str>) {
        if let Some((key, node @ Node::Dir(dir))) = self.undecided.take()
            && (dir.mode & MARKER_BIT != 0 || next.is_none_or(|next| !next.starts_with(&key)))
        {
            self.page.add(self.query, key, node);
        }
    }

    fn add(&mut self, key: String, node: Node) {
        self.decide(Some(&key));
        match node {
            Node::Dir(_) if self.query.is_recursive() => self.undecided = Some((key, node)),
            _ => self.page.add(self.query, key, node),
        }
    }
}

/// A text that sorts before `text`, with hardly any name between the two.
fn just_before(text: &str) -> String {
    let mut before = text.to_owned();
    if let Some(last) = before.pop().and_then(|last| ('\u{1}'..last).next_back()) {
        before.extend([last, char::MAX]);
    }
    before
}

impl Bucket<'_> {
    pub async fn list(&self, query: &Query<'_>) -> S3Result<Page> {
        // The directory to walk, and what the paths in it must start with.
        let (top, start) = query.prefix.split_at(query.prefix.rfind('/').map_or(0, |at| at + 1));
        let dir = if top.is_empty() {
            Ok(InnerPath::default())
        } else {
            parse_key(top).map(|key| key.path)
        };
        let marker = query.after.strip_prefix(top).or((query.after < top).then_some(""));
        let (Ok(dir), Some(marker), 1..) = (dir, marker, query.max_keys) else {
            return self.check().await.map(|()| Page::default());
        };
        let mut filler = PageFiller { query, page: Page::default(), undecided: None };
        if start.is_empty() && query.after < top {
            filler.undecided = self.node(dir.clone()).await?.map(|node| (top.to_owned(), node));
        }
        // Directories take rows too, and one more key shows that the page is not the last.
        let max_rows = (query.max_keys + query.max_keys / 16 + 4) as u32;
        let mut position = Some(just_before(start).max(marker.to_owned()));
        while let Some(after) = position.take().filter(|_| !filler.page.is_truncated) {
            let walk = self.walk(dir.clone(), query.is_recursive(), after, max_rows);
            let rows = match self.caller.ask(walk).await {
                Err(error) if matches!(error.refusal(), Some(Refusal::NotFound(_))) => {
                    return self.check().await.map(|()| filler.page);
                }
                rows => rows.map_err(to_s3)?,
            };
            for (path, node) in rows.decode().map_err(S3Error::internal_error)? {
                let is_past = path.as_str() > start && !path.starts_with(start);
                filler.add([top, &path].concat(), node);
                if is_past {
                    return Ok(filler.page);
                }
            }
            position = rows.resume_after.map(|last| {
                let key = [top, &last].concat();
                match query.common_prefix(&key).filter(|_| query.is_recursive()) {
                    Some(prefix) => format!("{}{}", &prefix[top.len()..], char::MAX).max(last),
                    None => last,
                }
            });
        }
        filler.decide(None);
        Ok(filler.page)
    }
}
