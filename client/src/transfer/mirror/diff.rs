//! Listing the files in which two trees differ.

use std::ops::RangeInclusive;

use phdfs_common::{
    ids::DatasetId,
    path::{InnerPath, StorePath},
    stored::ChangedPaths,
    wire::history::Changes,
};

use super::{
    compare::{Differences, Reading, pairs_within},
    location::{Location, locate},
    side::{Side, Stored},
};
use crate::{Difference, Filter, Result, connection::Connection, transfer::folder::on_file};

/// Looking up more paths than this would take longer than listing most datasets.
const MAX_CHANGED_PATHS: usize = 1 << 18;

/// What each of `versions` has changed or deleted, unless that is not known or is over `most` paths.
pub(super) async fn changes(
    connection: &Connection,
    dataset: DatasetId,
    versions: RangeInclusive<u64>,
    are_deletions: bool,
    most: usize,
) -> Result<Option<Vec<(u64, ChangedPaths)>>> {
    let mut call =
        Changes { dataset, from: (*versions.start(), 0), until: *versions.end(), are_deletions };
    let (mut all, mut paths) = (Vec::new(), 0);
    while let Some(page) = connection.namenodes.call(call.clone()).await?.filter(|_| paths <= most)
    {
        for ((version, note), changed) in page.rows {
            (call.from, paths) = ((version, note + 1), paths + changed.paths.len());
            all.push((version, changed));
        }
        if page.is_last {
            return Ok(Some(all));
        }
    }
    Ok(None)
}

/// The paths outside of which two versions of a dataset are the same, if they are known.
async fn changed_paths(
    connection: &Connection,
    a: &Stored,
    b: &Stored,
) -> Result<Option<Vec<InnerPath>>> {
    let (a, b) = (&a.version, &b.version);
    if a.dataset != b.dataset {
        return Ok(None);
    }
    let versions = a.number.min(b.number) + 1..=a.number.max(b.number);
    let found = changes(connection, a.dataset, versions, false, MAX_CHANGED_PATHS).await?;
    Ok(found.map(|notes| notes.into_iter().flat_map(|(_, note)| note.paths).collect()))
}

/// The side at `location`, with keys from `top` on. A stored one comes with its pin.
async fn open(
    connection: &Connection,
    location: Location,
    top: &InnerPath,
) -> Result<(Side, Option<Stored>)> {
    Ok(match location {
        Location::Stored(path) => {
            let tree = Stored::pin(connection, &path, None, false).await?;
            let node = tree.node(connection, &path).await?;
            (Side::stored(&tree.scope, &path.inner, Some(node), top), Some(tree))
        }
        Location::Local(root) => {
            on_file(root.clone(), |root| root.metadata()).await?;
            (Side::folder(root, top.clone(), Filter::default(), false).await?, None)
        }
        Location::Url(address) => {
            (Side::url(Side::list_url(&address, false).await?, top, &Filter::default())?, None)
        }
    })
}

pub(crate) async fn diff(
    connection: &Connection,
    earlier: &str,
    later: &str,
    checksum: bool,
) -> Result<Vec<Difference>> {
    let (earlier, later) = locate(connection, earlier, later).await?;
    let inner = |location: &Location| match location {
        Location::Stored(StorePath { inner, .. }) => Some(inner.clone()),
        _ => None,
    };
    let (old_top, new_top) = (inner(&earlier), inner(&later));
    let top = old_top.clone().or(new_top.clone()).unwrap_or_default();
    let ((old, old_tree), (new, new_tree)) =
        (open(connection, earlier, &top).await?, open(connection, later, &top).await?);
    let mut found = Differences::default();
    if let (Some(old), Some(new), true) = (&old_tree, &new_tree, old_top == new_top)
        && let Some(paths) = changed_paths(connection, old, new).await?
    {
        found
            .compare_paths(connection, new, Some(old), &pairs_within(paths, &top), &|_, _| true)
            .await?;
    } else {
        let reading = if checksum { Reading::Always } else { Reading::IfMtimesDiffer };
        found.compare(connection, new, old, &|_| true, reading).await?;
    }
    std::mem::take(&mut found.report).into_result()?;
    Ok(found.list(&top))
}
