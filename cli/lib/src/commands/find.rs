//! `find`.

use std::{cmp::Ordering, str::FromStr};

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use globset::{Glob, GlobMatcher};
use phdfs_client::Entry;
use phdfs_common::path::split_name;

use super::browse::as_json;
use crate::context::Context;

/// How a file's size is to compare with a number of bytes.
#[derive(Clone)]
struct SizeTest(Ordering, u64);

impl FromStr for SizeTest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (order, size) = match text.split_at_checked(1) {
            Some(("+", size)) => (Ordering::Greater, size),
            Some(("-", size)) => (Ordering::Less, size),
            _ => (Ordering::Equal, text),
        };
        // As in `find`, `c` is bytes, and a letter alone is a power of 1024.
        let size = size.strip_suffix('c').unwrap_or(size);
        let is_binary = size.ends_with(['k', 'K', 'M', 'G', 'T']);
        let size: ByteSize = format!("{size}{}", if is_binary { "iB" } else { "" }).parse()?;
        Ok(Self(order, size.as_u64()))
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    #[value(name = "f", alias = "file")]
    File,
    #[value(name = "d", alias = "dir")]
    Dir,
}

fn matcher(pattern: &str) -> Result<GlobMatcher, globset::Error> {
    Ok(Glob::new(pattern)?.compile_matcher())
}

/// Print the paths below a directory that pass all tests
#[derive(Args)]
pub struct Find {
    /// Directories or files
    #[arg(required = true)]
    paths: Vec<String>,
    /// The last name matches, such as '*.jpg'
    #[arg(long, value_name = "GLOB", value_parser = matcher)]
    name: Option<GlobMatcher>,
    /// A file of more than (+N), less than (-N) or just N bytes, such as +1M; it may be given twice
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    size: Vec<SizeTest>,
    /// A file or a directory
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<Kind>,
}

impl Find {
    fn takes(&self, entry: &Entry) -> bool {
        self.name.as_ref().is_none_or(|name| name.is_match(split_name(&entry.path).1))
            && self.kind.is_none_or(|kind| (kind == Kind::Dir) == entry.is_dir)
            && self
                .size
                .iter()
                .all(|SizeTest(order, size)| !entry.is_dir && entry.size.cmp(size) == *order)
    }

    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        for path in &self.paths {
            let Some(mut listing) = cx.out.attempt(client.walk(path).await)? else { continue };
            while let Some(entry) = cx.out.attempt(listing.next().await.transpose())?.flatten() {
                if self.takes(&entry) {
                    cx.out.row(|| as_json(&entry), &entry.path)?;
                }
            }
        }
        Ok(())
    }
}
