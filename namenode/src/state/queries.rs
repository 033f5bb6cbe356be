//! Answers from layer 2.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    time::Duration,
};

use phdfs_common::{
    ids::DatasetId,
    limits::MAX_REQUEST_ITEMS,
    path::Label,
    stored::{DatasetRecord, NO_BLOCK, Node},
    wire::{
        Refusal, RowPacker, Rows,
        history::Unfinished,
        namenode::{
            BlockContents, Describe, Description, Inspect, ListDatasets, Lookup, Members, Page,
            PileFacts, PileMembers, Scope, Walk,
        },
    },
};

use super::{
    Result, View, datasets, holds, keys, operations,
    rows::{BlockRow, DatasetRow, DirId, History, Hold, Member, OperationRow, PileRow, ROOT_DIR},
    tree::{PRESENT, TreeReader},
};

/// A reply ends at the row that takes it past about this size.
const REPLY_BYTES: usize = 4 << 20;
const DATASETS_PER_PAGE: usize = 256;
const UNFINISHED_LISTED: usize = 64;

fn reply_bytes(node: &Node) -> usize {
    match node {
        Node::File(file) => {
            48 + 24 * file.pieces().len()
                + 40 * file.compression().len()
                + file.object().map_or(0, |object| object.max_bytes())
        }
        Node::Dir(_) => 16,
    }
}

fn open<'a>(view: &'a dyn View, scope: &Scope) -> Result<(DatasetRecord, TreeReader<'a>)> {
    let (row, version): (DatasetRow, _) = match *scope {
        Scope::Named(ref tree) => {
            let row = datasets::named(view, &tree.dataset)?;
            let snapshot = holds::snapshot_of(view, row.record.current.dataset, tree)?;
            (row, snapshot.map_or(PRESENT, |snapshot| snapshot.version))
        }
        Scope::Pinned { dataset, version } => {
            view.get_raw(&keys::hold(dataset, version))?.ok_or(Refusal::VersionGone(version))?;
            (view.require(&keys::dataset(dataset))?, version)
        }
        Scope::Stamped { dataset, version, stamp } => {
            let held = view.get::<Hold>(&keys::hold(dataset, version))?.map(|hold| hold.version);
            let is_there = |row: &DatasetRow| {
                let found = held.as_ref().or((!row.is_deleted).then_some(&row.record.current));
                found.is_some_and(|found| (found.number, found.stamp) == (version, stamp))
            };
            let row = view.get(&keys::dataset(dataset))?.filter(is_there);
            (row.ok_or(Refusal::VersionGone(version))?, version)
        }
        Scope::Draft(dataset) | Scope::Stage { dataset, .. } => {
            (datasets::by_id(view, dataset)?, PRESENT)
        }
    };
    let current = &row.record.current;
    let version = match scope {
        Scope::Draft(_) | Scope::Stage { .. } => PRESENT,
        _ if row.has_draft() || view.contains(&keys::draft(current.dataset))? => {
            version.min(current.number)
        }
        _ if version == current.number => PRESENT,
        _ => version,
    };
    let root = match *scope {
        Scope::Stage { dataset, operation } => {
            let row = view.get::<OperationRow>(&keys::operation(dataset, operation))?;
            row.and_then(|row| row.stage).ok_or(Refusal::OperationEnded)?
        }
        _ => ROOT_DIR,
    };
    let tree = TreeReader { view, dataset: current.dataset, version, root };
    Ok((row.record, tree))
}

/// Whether a stage is being made the dataset's next version.
pub fn is_publishing(view: &dyn View, name: &Label) -> Result<bool> {
    view.get(&keys::name(name))?.map_or(Ok(false), |id| view.contains(&keys::draft(id)))
}

pub fn lookup(view: &dyn View, Lookup { scope, paths }: Lookup) -> Result<Vec<Option<Node>>> {
    Refusal::check_range("a lookup's paths", paths.len(), 1..=MAX_REQUEST_ITEMS)?;
    let (dataset, tree) = open(view, &scope)?;
    let mut dirs = HashMap::new();
    let (mut nodes, mut bytes) = (Vec::with_capacity(paths.len()), 0);
    for path in paths.iter() {
        let node = match path.split() {
            None => Some(Node::Dir(dataset.attributes)),
            Some((parent, name)) => {
                let parent = match dirs.entry(parent) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(new) => *new.insert(tree.dir(parent)?),
                };
                let row = parent.map(|parent| tree.child(parent, name)).transpose()?;
                row.flatten().map(|row| row.body.into())
            }
        };
        bytes += node.as_ref().map_or(0, reply_bytes);
        nodes.push(node);
        if bytes >= REPLY_BYTES {
            break;
        }
    }
    Ok(nodes)
}

pub fn walk(view: &dyn View, walk: Walk) -> Result<Rows> {
    Refusal::check_range("a page's rows", walk.max_rows as usize, 1..=MAX_REQUEST_ITEMS)?;
    let (dataset, tree) = open(view, &walk.scope)?;
    let missing = || Refusal::NotFound(format!("/{}/{}", dataset.name, walk.dir.as_str()));
    let dir = tree.dir(walk.dir.as_str())?.ok_or_else(missing)?;
    let (mut page, mut is_past_end) = (RowPacker::default(), false);
    let is_last = tree.walk(dir, walk.recursive, &walk.after, &mut |path, node| {
        is_past_end = walk.until.as_deref().is_some_and(|until| path > until);
        if is_past_end {
            return Ok(false);
        }
        let (rows, bytes) = page.push(path, node);
        Ok(rows < walk.max_rows as usize && bytes < REPLY_BYTES)
    })?;
    Ok(page.finish(is_last || is_past_end))
}

/// The present path of a directory, with a `/` after each name, unless it has been removed.
pub fn path_of(view: &dyn View, dataset: DatasetId, mut dir: DirId) -> Result<Option<String>> {
    let mut path = String::new();
    while dir != ROOT_DIR {
        let above: Option<(DirId, String)> = view.get(&keys::parent(dataset, dir))?;
        let Some((parent, name)) = above else { return Ok(None) };
        (dir, path) = (parent, format!("{name}/{path}"));
    }
    Ok(Some(path))
}

/// Each hint of the reverse index is checked against the tree, so what is given is exact, though in
/// a snapshot the files that have moved since are left out.
pub fn members(
    view: &dyn View,
    Members { tree, pile, entries, .. }: Members,
) -> Result<PileMembers> {
    let (_, tree) = open(view, &Scope::Named(tree))?;
    let row = view.get::<PileRow>(&keys::pile(pile))?.filter(|row| row.dataset == tree.dataset);
    let Some(row) = row else { return Ok(PileMembers::default()) };
    let next = view.get_raw(&keys::pile(row.next))?.map(|_| row.next);
    let mut found = PileMembers { files: Vec::new(), entries: row.entries, next, lease: None };
    let mut dirs = HashMap::new();
    let first = entries.start - entries.start % keys::MEMBERS_PER_ROW;
    let mut bytes = 0;
    for start in (first..entries.end.min(row.entries)).step_by(keys::MEMBERS_PER_ROW as usize) {
        let hints: Vec<Member> = view.get(&keys::members(pile, start))?.unwrap_or_default();
        for hint in hints.into_iter().filter(|hint| entries.contains(&hint.entry)) {
            let dir = match dirs.entry(hint.parent) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(match path_of(view, tree.dataset, hint.parent)? {
                    Some(path) => tree.dir(&path)?.map(|dir| (dir, path)),
                    None => None,
                }),
            };
            if let Some((dir, dir_path)) = dir
                && let Some(file) = tree.file(*dir, &hint.name)?
                && let Some(piece) = file.only_piece()
                && (piece.stored.pile, piece.stored.entry) == (pile, hint.entry)
                && bytes < REPLY_BYTES
            {
                bytes += dir_path.len() + hint.name.len();
                found.files.push((format!("{dir_path}{}", hint.name), piece));
            }
        }
    }
    Ok(found)
}

/// Piles that have been freed, or that no block holds, are left out.
pub fn inspect(view: &dyn View, Inspect { piles }: Inspect) -> Result<Vec<BlockContents>> {
    Refusal::check_range("the piles to inspect", piles.len(), 0..=Inspect::MAX_PILES)?;
    let (mut blocks, mut seen) = (Vec::new(), HashSet::new());
    for pile in piles {
        let row = view.get::<PileRow>(&keys::pile(pile))?;
        let Some(row) = row.filter(|row| row.block != NO_BLOCK && seen.insert(row.block)) else {
            continue;
        };
        let BlockRow { piles, data_bytes, .. } = view.require(&keys::block(row.block))?;
        let facts = |id| {
            let PileRow { entries, next, history_refs, .. } = view.require(&keys::pile(id))?;
            Ok(PileFacts { id, entries, next, is_held: history_refs > 0 })
        };
        let piles = piles.into_iter().map(facts).collect::<Result<_>>()?;
        blocks.push(BlockContents { data_bytes, piles });
    }
    Ok(blocks)
}

pub fn list_datasets(view: &dyn View, request: ListDatasets) -> Result<Page<DatasetRecord>> {
    let from = request.after.map_or(Vec::new(), |name| [keys::name(&name), vec![0]].concat());
    let ids = view.list::<DatasetId>(&[keys::NAMES], &from, DATASETS_PER_PAGE)?;
    let rows = ids.iter().map(|(_, id)| Ok(datasets::by_id(view, *id)?.record));
    Ok(Page { is_last: ids.len() < DATASETS_PER_PAGE, rows: rows.collect::<Result<_>>()? })
}

/// `undo` is the cluster's setting.
pub fn describe(view: &dyn View, request: Describe, undo: Duration) -> Result<Description> {
    let dataset = datasets::named(view, &request.dataset)?;
    let (history, DatasetRow { record, source, .. }) = (History::of(view, &dataset)?, dataset);
    let unfinished = operations::list(view, record.current.dataset, UNFINISHED_LISTED)?.into_iter();
    let unfinished = unfinished.map(|row| Unfinished {
        author: row.author,
        last_active: row.last_active,
        staged_bytes: row.stage.map_or(0, |_| row.bytes),
    });
    let id = [record.current.dataset.0];
    let snapshots = view.values(&keys::key(keys::SNAPSHOTS, &id))?;
    let holds = view.values::<Hold>(&keys::key(keys::HOLDS, &id))?;
    let pins = holds.iter().filter(|hold| hold.pin.is_some()).count() as u64;
    Ok(Description {
        undo: if source.is_some() { Duration::ZERO } else { history.own_undo.unwrap_or(undo) },
        kept_from: history.kept_from().unwrap_or(record.current.number),
        unfinished: unfinished.collect(),
        compresses: datasets::compresses(view, record.current.dataset)?,
        source: source.map(|source| source.url),
        record,
        snapshots,
        pins,
    })
}
