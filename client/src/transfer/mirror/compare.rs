//! Finding how a target differs from its source. Only the differences are held.

use std::cmp::Ordering;

use phdfs_common::{
    path::{InnerPath, split_name},
    stored::Node,
};

use super::side::{Item, Kind, Place, Side, Stored};
use crate::{Difference, FileChange, Report, Result, connection::Connection, local_files::below};

/// So many pairs of files are hashed together.
const DOUBTS_AT_ONCE: usize = 1 << 16;

/// When two files of one size are read, to see whether they differ. Hashes on record always count.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Reading {
    /// Their mtimes decide.
    Never,
    #[default]
    IfMtimesDiffer,
    Always,
}

/// Whether to take an item.
pub(super) type Choice<'a> = &'a (dyn Fn(&Item) -> bool + Sync);

#[derive(Default)]
pub(super) struct Differences {
    /// The source's items that the target lacks.
    pub added: Vec<Item>,
    /// The source's files whose contents differ, and directories whose attributes do.
    pub changed: Vec<Item>,
    /// The target's files that differ only in their attributes, with those of the source.
    pub retouched: Vec<Item>,
    /// The target's items that the source lacks.
    pub extra: Vec<Item>,
    /// The keys of the target's items that were not chosen.
    pub spared: Vec<String>,
    pub source_files: u64,
    /// Has what was the same, left out, or could not be listed.
    pub report: Report,
}

/// Whether two files have the same contents, if that is known without reading them.
fn are_same(a: &Item, b: &Item, reading: Reading) -> Option<bool> {
    if a.size != b.size {
        return Some(false);
    }
    if let (Some(a), Some(b)) = (a.record(), b.record()) {
        let crcs_differ = a.checksum().zip(b.checksum()).is_some_and(|(a, b)| a != b);
        // A file is copied with its S3 metadata, so other metadata makes it another file.
        if crcs_differ || a.object() != b.object() {
            return Some(false);
        } else if a.has_same_contents(b) || (a.hash().is_some() && b.hash().is_some()) {
            return Some(a.has_same_contents(b));
        }
    }
    match (reading, a.attributes.mtime == b.attributes.mtime) {
        (Reading::Always, _) | (Reading::IfMtimesDiffer, false) => None,
        (_, is_same) => Some(is_same),
    }
}

impl Differences {
    /// Adds the differences of two sides, among the items that `choice` takes.
    pub async fn compare(
        &mut self,
        connection: &Connection,
        mut source: Side,
        mut target: Side,
        choice: Choice<'_>,
        reading: Reading,
    ) -> Result<()> {
        let (mut doubts, places) = (Vec::new(), [source.place.clone(), target.place.clone()]);
        // Any other source was filtered as it was listed, and has the directories that it needs.
        let is_filtered = !matches!(source.place, Place::Cluster);
        let (mut a, mut b) = (source.next(connection).await?, target.next(connection).await?);
        loop {
            let order = match (&a, &b) {
                (Some(a), Some(b)) => (&a.key, a.is_dir()).cmp(&(&b.key, b.is_dir())),
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
                (None, None) => break,
            };
            let (mut from, mut to) = (None, None);
            if order.is_le() {
                from = std::mem::replace(&mut a, source.next(connection).await?);
            }
            if order.is_ge() {
                to = std::mem::replace(&mut b, target.next(connection).await?);
            }
            let left_out = from.take_if(|item| !is_filtered && !choice(item));
            self.report.excluded += u64::from(left_out.is_some_and(|item| !item.is_dir()));
            self.source_files += u64::from(from.as_ref().is_some_and(|item| !item.is_dir()));
            match (from, to) {
                (Some(Item { kind: Kind::ImpliedDir, .. }), _) | (None, None) => {}
                (Some(new), None) => self.added.push(new),
                (None, Some(old)) if choice(&old) => self.extra.push(old),
                (None, Some(old)) => self.spared.push(old.key),
                (Some(new), Some(old)) if new.is_dir() => {
                    let differs = new.attributes.over(old.attributes) != old.attributes;
                    self.changed.extend(differs.then_some(new));
                }
                (Some(new), Some(old)) => match are_same(&new, &old, reading) {
                    Some(is_same) => self.note(new, old, is_same),
                    None => doubts.push((new, old)),
                },
            }
            if doubts.len() == DOUBTS_AT_ONCE {
                self.settle(connection, std::mem::take(&mut doubts), &places).await?;
            }
        }
        target.report.excluded = 0;
        self.report.merge(source.report);
        self.report.merge(target.report);
        self.settle(connection, doubts, &places).await
    }

    fn note(&mut self, new: Item, old: Item, is_same: bool) {
        self.report.already_there += u64::from(is_same);
        if !is_same {
            self.changed.push(new);
        } else if new.attributes != old.attributes {
            self.retouched.push(Item { attributes: new.attributes, ..old });
        }
    }

    async fn settle(
        &mut self,
        connection: &Connection,
        doubts: Vec<(Item, Item)>,
        [source, target]: &[Place; 2],
    ) -> Result<()> {
        if doubts.is_empty() {
            return Ok(());
        }
        let new = source.hashes(connection, doubts.iter().map(|pair| &pair.0).collect()).await?;
        let old = target.hashes(connection, doubts.iter().map(|pair| &pair.1).collect()).await?;
        for ((a, b), (new, old)) in doubts.into_iter().zip(new.into_iter().zip(old)) {
            self.note(a, b, new.is_some() && new == old);
        }
        Ok(())
    }

    /// Compares what `source` has at the first path of each pair with what `target` has at the
    /// second. It gives what was at the first paths.
    pub async fn compare_paths(
        &mut self,
        connection: &Connection,
        source: &Stored,
        target: Option<&Stored>,
        pairs: &[(InnerPath, InnerPath)],
        choice: &(dyn Fn(&Item, usize) -> bool + Sync),
    ) -> Result<Vec<Option<Node>>> {
        let (from, to): (Vec<_>, Vec<_>) = pairs.iter().cloned().unzip();
        let found = connection.namenodes.lookup(&source.scope, &from).await?;
        let there = match target {
            Some(target) => connection.namenodes.lookup(&target.scope, &to).await?,
            None => vec![None; to.len()],
        };
        for (at, there) in there.into_iter().enumerate() {
            let new = Side::stored(&source.scope, &from[at], found[at].clone(), &to[at]);
            let old = target.map_or_else(Side::empty, |target| {
                Side::stored(&target.scope, &to[at], there, &to[at])
            });
            self.compare(connection, new, old, &|item| choice(item, at), Reading::default())
                .await?;
        }
        Ok(found)
    }

    /// The files that differ, by their paths from `top`.
    pub fn list(&self, top: &InnerPath) -> Vec<Difference> {
        let kinds = [
            (&self.added, FileChange::Added),
            (&self.extra, FileChange::Removed),
            (&self.changed, FileChange::Changed),
        ];
        let describe = |file: &Item, change| match below(top, &file.key) {
            "" => Difference { path: split_name(&file.key).1.into(), change },
            path => Difference { path: path.into(), change },
        };
        let mut all = Vec::new();
        for (items, change) in kinds {
            all.extend(
                items.iter().filter(|item| !item.is_dir()).map(|file| describe(file, change)),
            );
        }
        all.sort_unstable();
        all
    }

    /// The fewest paths whose removal takes all that is extra and nothing that is spared.
    pub fn removals(&mut self) -> Result<Vec<InnerPath>> {
        self.spared.sort_unstable();
        let (mut paths, mut removed_dir) = (Vec::new(), None);
        for item in &self.extra {
            let next = self.spared.get(self.spared.partition_point(|key| *key < item.key));
            let holds_spared = item.is_dir() && next.is_some_and(|key| key.starts_with(&item.key));
            if !holds_spared && removed_dir.is_none_or(|dir| !item.key.starts_with(dir)) {
                removed_dir = item.is_dir().then_some(&item.key);
                paths.push(item.inner()?);
            }
        }
        Ok(paths)
    }
}

/// Each of `paths` that lies at or below `top`, or else `top` if it lies below one, with itself. None
/// lies below another.
pub(super) fn pairs_within(paths: Vec<InnerPath>, top: &InnerPath) -> Vec<(InnerPath, InnerPath)> {
    let narrow = |path: InnerPath| match path.starts_with(top) {
        true => Some(path),
        false => top.starts_with(&path).then(|| top.clone()),
    };
    let mut paths: Vec<_> = paths.into_iter().filter_map(narrow).collect();
    paths.sort_unstable_by(|a, b| {
        a.as_str().split_terminator('/').cmp(b.as_str().split_terminator('/'))
    });
    paths.dedup_by(|path, above| path.starts_with(above));
    paths.into_iter().map(|path| (path.clone(), path)).collect()
}
