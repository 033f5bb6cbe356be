//! Making a manifest, or a page that is lost, from what the namenode lists.
//!
//! Given an earlier manifest, only the pages that a change has touched are listed again.

use std::{io, ops::Range};

use bytes::Bytes;
use phdfs_common::{
    path::InnerPath,
    stored::Node,
    wire::{
        Refusal,
        manifest::{ChangedRanges, ManifestId},
        namenode::Scope,
    },
};
use tokio::task::spawn_blocking;

use super::{ManifestSource, cache::Base};
use crate::{
    Result,
    cluster::Pages,
    error::Detail,
    manifest::{Builder, PageBuilder, Root, Stored, prefix_of},
};

/// One of a manifest's tops that exists and lies in no other.
pub(super) struct Top {
    path: InnerPath,
    node: Node,
    /// Its own row's path.
    row: String,
}

/// Takes the rows of a listing.
trait Sink: Send + 'static {
    fn push(&mut self, path: &str, node: &Node) -> io::Result<()>;
}

impl Sink for Builder {
    fn push(&mut self, path: &str, node: &Node) -> io::Result<()> {
        Builder::push(self, path, node)
    }
}

impl Sink for PageBuilder {
    fn push(&mut self, path: &str, node: &Node) -> io::Result<()> {
        PageBuilder::push(self, path, node);
        Ok(())
    }
}

/// The runs of the pages of `base` that a manifest of `tops` has too. No path in them is in one of
/// the `changed` ranges, which are in order of their starts.
fn unchanged_runs(base: &Base, tops: &[Top], changed: &[(String, String)]) -> Vec<Range<usize>> {
    let (root, mut changed) = (&base.stored.head.root, changed.iter().peekable());
    let (mut runs, mut changed_until) = (Vec::<Range<usize>>::new(), "");
    for page in 0..root.pages() {
        let (before, last) = (root.before(page), root.info(page).last);
        // The last page stands for all later paths too, so that what is added there fills it up.
        while let Some((_, end)) =
            changed.next_if(|(start, _)| *start <= last || page + 1 == root.pages())
        {
            changed_until = changed_until.max(end);
        }
        let covers = |top: &Top| {
            top.row.ends_with('/') && before.starts_with(&top.row) && last.starts_with(&top.row)
        };
        if changed_until <= before.as_str() && (base.has_same_tops || tops.iter().any(covers)) {
            match runs.last_mut() {
                Some(run) if run.end == page => run.end += 1,
                _ => runs.push(page..page + 1),
            }
        }
    }
    runs
}

impl ManifestSource {
    fn scope(&self) -> Scope {
        let ManifestId { dataset, version, stamp, .. } = self.id;
        Scope::Stamped { dataset, version, stamp }
    }

    /// In the order of their rows.
    pub(super) async fn tops(&self) -> Result<Vec<Top>> {
        let nodes = self.connection.namenodes.lookup(&self.scope(), &self.id.tops).await?;
        if nodes[0].is_none() {
            return Err(Refusal::NotFound(self.id.tops[0].as_str().into()).into());
        }
        let top = |(path, node): (&InnerPath, Option<Node>)| {
            let is_dir = matches!(node, Some(Node::Dir(_)));
            let row = if is_dir { prefix_of(path.as_str()) } else { path.as_str().into() };
            Some(Top { path: path.clone(), node: node?, row })
        };
        let mut tops: Vec<_> = self.id.tops.iter().zip(nodes).filter_map(top).collect();
        tops.sort_by(|a, b| a.row.cmp(&b.row));
        tops.dedup_by(|later, earlier| later.path.starts_with(&earlier.path));
        Ok(tops)
    }

    /// Hands `sink` the rows after the path `after`, up to `until` or to the end. One answer of the
    /// namenode is decoded and written while the next is fetched.
    async fn list<S: Sink>(
        &self,
        tops: &[Top],
        after: &str,
        until: Option<&str>,
        sink: S,
    ) -> Result<S> {
        let failed = |cause| self.cache.failed(cause);
        let mut writing = spawn_blocking(|| Ok(sink));
        for Top { path, node, row } in
            tops.iter().filter(|top| until.is_none_or(|until| *top.row <= *until))
        {
            if **row > *after {
                let (mut sink, row, node) =
                    (writing.await?.map_err(failed)?, row.clone(), node.clone());
                writing = spawn_blocking(move || sink.push(&row, &node).map(|()| sink));
            }
            if matches!(node, Node::File(_)) || (**row < *after && !after.starts_with(row)) {
                continue;
            }
            let mut pages = Pages::new(self.scope(), path.clone(), true);
            pages.skip_to(after.strip_prefix(row).unwrap_or_default());
            pages.end_at(until.and_then(|until| until.strip_prefix(row)));
            while let Some(rows) = pages.next_packed(&self.connection.namenodes).await? {
                let (mut sink, mut path) = (writing.await?.map_err(failed)?, row.clone());
                writing = spawn_blocking(move || {
                    let top_len = path.len();
                    for row in rows.iter() {
                        let (below, node) = row.map_err(io::Error::other)?;
                        path.replace_range(top_len.., below);
                        sink.push(&path, &node)?;
                    }
                    Ok(sink)
                });
            }
        }
        writing.await?.map_err(failed)
    }

    /// The one of `bases` that has most pages to give, with those.
    async fn best_base(
        &self,
        bases: Vec<Base>,
        tops: &[Top],
    ) -> Result<Option<(Base, Vec<Range<usize>>)>> {
        let mut found = Vec::new();
        for base in bases {
            let call = ChangedRanges {
                dataset: self.id.dataset,
                base: base.version,
                version: self.id.version,
            };
            let changed = self.connection.namenodes.call(call).await?;
            let runs =
                changed.map_or_else(Vec::new, |changed| unchanged_runs(&base, tops, &changed));
            found.push((base, runs));
        }
        Ok(found.into_iter().max_by_key(|(_, runs)| runs.iter().map(Range::len).sum::<usize>()))
    }

    /// Lists the manifest, but for what one of `bases` has.
    pub(super) async fn build(&self, bases: Vec<Base>) -> Result<Stored> {
        let tops = self.tops().await?;
        let best = self.best_base(bases, &tops).await?;
        let base = best.as_ref().map(|(base, _)| base.clone());
        let own_dir = tops[0].path.is_root().then(|| tops[0].node.clone());
        let start = move |source: &Self| {
            let mut builder = source.builder(base.as_ref())?;
            own_dir.map(|node| builder.push("", &node)).transpose()?;
            Ok(builder)
        };
        // The path up to which the builder has all rows, unless it has all that there are.
        let (mut builder, mut done_until) = (self.on_disk(start).await?, Some(String::new()));
        if let Some((base, runs)) = best {
            let root = &base.stored.head.root;
            for run in runs {
                if let Some(after) = done_until.filter(|_| run.start > 0) {
                    builder =
                        self.list(&tops, &after, Some(&root.before(run.start)), builder).await?;
                }
                let is_all = run.end == root.pages() && base.has_same_tops;
                done_until = (!is_all).then(|| root.before(run.end));
                let pages = run.map(|page| (root.info(page), None)).collect();
                let share = move |_: &Self| {
                    builder.end_page()?;
                    builder.add_pages(pages)?;
                    Ok(builder)
                };
                builder = self.on_disk(share).await?;
            }
        }
        if let Some(after) = done_until {
            builder = self.list(&tops, &after, None, builder).await?;
        }
        self.on_disk(|_| builder.finish()).await
    }

    /// Makes a page of `root` again.
    pub(super) async fn rebuild_page(
        &self,
        tops: &[Top],
        root: &Root,
        page: usize,
    ) -> Result<Bytes> {
        let (before, info) = (root.before(page), root.info(page));
        let mut builder =
            self.list(tops, &before, Some(&info.last), PageBuilder::default()).await?;
        let rebuilt = builder.take().filter(|(own, _)| *own == info);
        Ok(rebuilt.ok_or(Detail::Unexpected)?.1)
    }
}
