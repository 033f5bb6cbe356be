//! Listing a directory a page at a time.

use phdfs_common::{
    path::InnerPath,
    stored::Node,
    wire::{
        Rows,
        namenode::{Scope, Walk},
    },
};

use super::Namenodes;
use crate::{Result, error::Detail};

/// A small first page shows the start of a huge directory at once.
const FIRST_PAGE_ROWS: u32 = 1024;
const PAGE_ROWS: u32 = 16_384;

/// The pages of one directory's listing.
pub struct Pages {
    next: Option<Walk>,
}

impl Pages {
    /// Lists `dir`, or with `recursive` all that is below it.
    pub fn new(scope: Scope, dir: InnerPath, recursive: bool) -> Self {
        let first = Walk {
            scope,
            dir,
            recursive,
            after: String::new(),
            until: None,
            max_rows: FIRST_PAGE_ROWS,
            wants_lease: false,
        };
        Self { next: Some(first) }
    }

    /// Starts after `path`. Call it before the first page is taken.
    pub fn skip_to(&mut self, path: &str) {
        if let Some(walk) = &mut self.next {
            walk.after = path.to_owned();
        }
    }

    /// Ends with `path`, if there is one. Call it before the first page is taken.
    pub fn end_at(&mut self, path: Option<&str>) {
        if let Some((walk, path)) = self.next.as_mut().zip(path) {
            (walk.until, walk.max_rows) = (Some(path.to_owned()), PAGE_ROWS);
        }
    }

    /// The next rows. Their paths are relative to the directory, and end in `/` for directories.
    pub async fn next(&mut self, namenodes: &Namenodes) -> Result<Option<Vec<(String, Node)>>> {
        let page = self.next_packed(namenodes).await?;
        Ok(page.map(|page| page.decode()).transpose().map_err(|_| Detail::Unexpected)?)
    }

    /// The same, for a caller that decodes one page while it fetches the next.
    pub async fn next_packed(&mut self, namenodes: &Namenodes) -> Result<Option<Rows>> {
        let Some(walk) = &mut self.next else { return Ok(None) };
        let page = namenodes.call(walk.clone()).await?;
        match &page.resume_after {
            Some(last) => (walk.after, walk.max_rows) = (last.clone(), PAGE_ROWS),
            None => self.next = None,
        }
        Ok(Some(page))
    }
}
