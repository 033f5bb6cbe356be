//! Making what a source holds now the next version of its dataset.
//!
//! Only the difference is sent. An object that has not changed keeps its entry, so what the slot
//! has loaded of it stays loaded.

use std::collections::HashMap;

use phdfs_client::{
    Fields, Layout, Result,
    internal::{Connection, Contents, Object, Pages, arrange, outline},
};
use phdfs_common::{
    clock::Timestamp,
    ids::{PileId, random_u64},
    limits::MAX_PILE_DATA_BYTES,
    path::InnerPath,
    stored::{Attributes, Change, Content, LayoutRecord, LeftOut, Listing, ListingStep, Node},
    wire::{
        Refusal,
        namenode::Scope,
        slots::{Duty, SourceDuty, SourceFault},
    },
};
use tokio::task::spawn_blocking;

use super::{keeper::all_piles, supply::Sources};

const PATHS_PER_STEP: usize = 2048;
const LEFT_OUT_EXAMPLES: usize = 10;
/// A slot holds whole piles, so a small one gets small piles, and is still filled well.
const PILES_PER_SMALL_SLOT: u64 = 64;
const MIN_PILE_BYTES: u64 = 64 << 10;

/// What turns the draft into the source's contents.
struct Difference {
    removed: Vec<InnerPath>,
    dirs: Vec<(InnerPath, Attributes)>,
    objects: Vec<Object>,
}

pub(super) async fn publish(
    sources: &Sources,
    duty: &Duty,
    source: &SourceDuty,
    number: u64,
) -> Result<()> {
    let contents = sources.with(&source.url, |source| async move { source.list().await }).await?;
    if contents.is_single() {
        let (url, cause) = (source.url.clone(), "it is one file, not a directory".into());
        return Err(Refusal::Source { fault: SourceFault::Missing, url, cause }.into());
    }
    let left_out = LeftOut {
        count: contents.left_out.len() as u64,
        examples: contents.left_out.iter().take(LEFT_OUT_EXAMPLES).cloned().collect(),
    };
    let (connection, dataset, lister) = (&sources.connection, duty.dataset, random_u64());
    let submit = |step| {
        connection.namenodes.submit(Change::Listing(Listing { dataset, lister, number, step }))
    };
    submit(ListingStep::Begin).await?;
    let Difference { removed, dirs, objects } = compare(connection, duty, contents).await?;
    for paths in removed.chunks(PATHS_PER_STEP) {
        submit(ListingStep::Remove(paths.into())).await?;
    }
    for dirs in dirs.chunks(PATHS_PER_STEP) {
        submit(ListingStep::Add { dirs: dirs.into(), piles: Vec::new(), files: Vec::new() })
            .await?;
    }

    let fields = Fields::from_records(source.schema.fields.clone())?;
    let is_mixed = source.schema.layout == Some(LayoutRecord::Mixed);
    let layout = if is_mixed { Layout::Mixed { seed: 0 } } else { Layout::Dir };
    let arranged = spawn_blocking(move || {
        let placed =
            arrange(objects.len(), |at| objects[at].path.as_str(), fields.as_ref(), &layout);
        placed.map(|placed| (objects, placed))
    });
    let (objects, placed) = arranged.await??;
    let pile_bytes = duty.capacity_bytes / PILES_PER_SMALL_SLOT;
    let pile_bytes = pile_bytes.clamp(MIN_PILE_BYTES, MAX_PILE_DATA_BYTES.into());
    for step in outline(&objects, &placed, pile_bytes) {
        submit(step).await?;
    }
    submit(ListingStep::Publish(left_out)).await.map(drop)
}

async fn compare(connection: &Connection, duty: &Duty, contents: Contents) -> Result<Difference> {
    let Contents { objects, mut dirs, .. } = contents;
    let mut removed = Vec::new();
    // The first pile of each object that the draft has as it is now.
    let mut homes: Vec<Option<PileId>> = vec![None; objects.len()];
    let mut unchanged_bytes = HashMap::<PileId, u64>::new();
    let mut pages = Pages::new(Scope::Draft(duty.dataset), InnerPath::default(), true);
    while let Some(rows) = pages.next(&connection.namenodes).await? {
        for (path, node) in rows {
            let path = path.trim_end_matches('/');
            match (node, objects.binary_search_by(|object| object.path.as_str().cmp(path))) {
                (Node::Dir(stored), _) if dirs.contains_key(path) => {
                    if dirs[path].is_none_or(|found| found == stored) {
                        dirs.remove(path);
                    }
                }
                (Node::File(file), Ok(at)) => {
                    let Object { size, tag: found, attributes, .. } = &objects[at];
                    if let Content::Outside { pieces, tag, .. } = &file.content
                        && (file.size, tag, file.attributes) == (*size, found, *attributes)
                        && let Some(first) = pieces.first()
                    {
                        homes[at] = Some(first.pile);
                        *unchanged_bytes.entry(first.pile).or_default() += u64::from(first.len);
                    }
                }
                _ => removed.push(path.to_owned().try_into()?),
            }
        }
    }
    // What is left in a pile that is now mostly dead is packed anew, to free the slot's room.
    for pile in all_piles(connection, duty.dataset).await? {
        if unchanged_bytes.get(&pile.id).is_some_and(|&bytes| 2 * bytes < pile.data_bytes.into()) {
            unchanged_bytes.remove(&pile.id);
        }
    }
    let is_kept =
        |home: Option<PileId>| home.is_some_and(|pile| unchanged_bytes.contains_key(&pile));
    let objects = objects.into_iter().zip(homes).filter(|(_, home)| !is_kept(*home));
    let implied = Attributes { mtime: Timestamp::now(), mode: 0o755 };
    let dirs =
        dirs.into_iter().map(|(path, found)| Ok((path.try_into()?, found.unwrap_or(implied))));
    let dirs = dirs.collect::<Result<_>>()?;
    Ok(Difference { removed, dirs, objects: objects.map(|(object, _)| object).collect() })
}
