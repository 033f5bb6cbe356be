//! Datasets whose files lie in an outside source: publishing a listing, and keeping others out.
//!
//! A listing is too large for one command, and must appear as one version. So its commands all
//! write rows of the *draft*, the version after the current one, without making it current. While
//! there is a draft, the current version counts as held and is read as history is. A lister that
//! dies leaves its draft, and the next goes on from there.

use std::collections::HashMap;

use phdfs_common::{
    ids::PileId,
    limits::{MAX_PILE_DATA_BYTES, MAX_PILE_ENTRIES},
    path::{Label, StorePath},
    stored::{
        Change, Content, FileRecord, HistoryChange, Listing, ListingStep, NO_BLOCK, NewFile,
        NewPile, ObjectChange, Origin, StripeChange,
    },
    wire::{
        Refusal,
        slots::{FoundOrigins, Origins},
    },
};

use super::{
    Result, View, commit, datasets, decode,
    edit::Edit,
    keys,
    rows::{DatasetRow, Task},
    storage,
    txn::Txn,
};

/// Refuses what would change the files of a dataset that has a source.
pub fn check_writable(view: &dyn View, change: &Change) -> Result<()> {
    let inside = |path: &StorePath| match path.inner.is_root() {
        true => Ok(None),
        false => datasets::find(view, &path.tree.dataset),
    };
    let dataset = match change {
        Change::History(HistoryChange::SetUndo { dataset: name, .. })
        | Change::Object(
            ObjectChange::StartUpload { dataset: name, .. }
            | ObjectChange::Delete { dataset: name, .. },
        )
        | Change::EnsureDataset { name, .. }
        | Change::Stripe(StripeChange::SetCode { dataset: name, .. })
        | Change::SetReplication { dataset: name, .. } => datasets::find(view, name)?,
        Change::History(HistoryChange::Purge { path, .. })
        | Change::Mkdir { path, .. }
        | Change::Delete { path, .. }
        | Change::RemoveDir { path } => inside(path)?,
        Change::Rename { from, .. } => inside(from)?,
        Change::Commit(commit) => view.get(&keys::dataset(commit.dataset))?,
        Change::Adopt(adoption) => view.get(&keys::dataset(adoption.dataset))?,
        Change::Allocate { dataset, .. }
        | Change::SetSchema { dataset, .. }
        | Change::SetCompression { dataset, .. } => view.get(&keys::dataset(*dataset))?,
        _ => None,
    };
    refuse_view(dataset)
}

/// Refuses a snapshot of a dataset that has a source. It could keep the listing, but not the bytes.
pub fn check_keeps_bytes(view: &dyn View, dataset: &Label) -> Result<()> {
    refuse_view(datasets::find(view, dataset)?)
}

fn refuse_view(dataset: Option<DatasetRow>) -> Result<()> {
    match dataset {
        Some(DatasetRow { record, source: Some(source), .. }) => {
            Err(Refusal::Outside { dataset: format!("/{}", record.name), url: source.url })
        }
        _ => Ok(()),
    }
}

/// Refuses to open a dataset that would look empty only because its source has not been listed.
pub fn check_listed(dataset: &DatasetRow) -> Result<()> {
    match &dataset.source {
        Some(source) if source.listings_done == 0 => {
            Err(Refusal::NotListed(format!("/{}", dataset.record.name)))
        }
        _ => Ok(()),
    }
}

/// Ends the draft, if there is one, and queues the pruning of the history that it kept. The caller
/// makes the next version.
pub fn end_draft(txn: &mut Txn, dataset: &mut DatasetRow) -> bool {
    let had_draft = dataset.source.as_mut().is_some_and(|s| std::mem::take(&mut s.has_draft));
    if had_draft {
        let current = &dataset.record.current;
        let from = keys::key(keys::HISTORY, &[current.dataset.0, current.number + 1]);
        txn.add_chore(Task::Prune { dataset: current.dataset }, from);
    }
    had_draft
}

pub fn apply(txn: &mut Txn, Listing { dataset, lister, number, step }: &Listing) -> Result<()> {
    let mut dataset = datasets::by_id(txn.view(), *dataset)?;
    let source = dataset.source.as_mut().filter(|source| {
        (source.listings_done + 1..=source.listings_asked).contains(number)
            && (source.lister == *lister || *step == ListingStep::Begin)
    });
    let source = source.ok_or(Refusal::Superseded)?;
    match step {
        ListingStep::Begin => {
            source.lister = *lister;
            Edit::new(txn, dataset)?.finish()
        }
        ListingStep::Remove(paths) => {
            source.has_draft = true;
            let mut edit = Edit::new(txn, dataset)?;
            edit.remove_all(paths)?;
            edit.finish()
        }
        ListingStep::Add { dirs, piles, files } => {
            source.has_draft = true;
            let mut edit = Edit::new(txn, dataset)?;
            add_piles(&mut edit, piles, files)?;
            let committed = commit::link(edit, dirs, files)?;
            let refused = committed.refused_dirs.into_iter().chain(committed.refused_files).next();
            refused.map_or(Ok(()), |(_, refusal)| Err(refusal))
        }
        ListingStep::Publish(left_out) => {
            (source.listings_done, source.left_out) = (*number, left_out.clone());
            let has_changes = end_draft(txn, &mut dataset);
            let mut edit = Edit::new(txn, dataset)?;
            if has_changes {
                edit.new_version();
            }
            edit.finish()
        }
    }
}

/// Records piles that no block holds, and what each of their entries stands for.
fn add_piles(edit: &mut Edit, piles: &[NewPile], files: &[NewFile]) -> Result<()> {
    const MISFIT: &str = "a listing's files do not fill its piles";
    let misfit = || Refusal::Malformed(MISFIT.into());
    let mut origins = HashMap::<PileId, Vec<Origin>>::new();
    for NewFile { path, record, .. } in files {
        let Content::Outside { pieces, tag, .. } = &record.content else { return Err(misfit()) };
        let mut offset = 0;
        for piece in pieces {
            let entries = origins.entry(piece.pile).or_default();
            commit::ensure(entries.len() == piece.entry as usize, MISFIT)?;
            let (path, tag) = (path.clone(), tag.clone());
            let FileRecord { size, attributes, .. } = *record;
            entries.push(Origin { path, size, tag, attributes, offset, len: piece.len });
            offset += u64::from(piece.len);
        }
    }
    for pile in piles {
        let NewPile { id, data_len, entries, .. } = *pile;
        let origins = origins.remove(&id).ok_or_else(misfit)?;
        let is_sound = origins.len() == entries as usize
            && origins.iter().map(|origin| u64::from(origin.len)).sum::<u64>()
                == u64::from(data_len)
            && entries <= MAX_PILE_ENTRIES
            && data_len <= MAX_PILE_DATA_BYTES
            && !edit.txn.view().contains(&keys::pile(id))?;
        commit::ensure(is_sound, MISFIT)?;
        let per_row = keys::MEMBERS_PER_ROW as usize;
        for (row, first) in origins.chunks(per_row).zip((0..).step_by(per_row)) {
            edit.txn.put(keys::origins(id, first), &row);
        }
        edit.add_pile(NO_BLOCK, pile);
    }
    commit::ensure(origins.is_empty(), MISFIT)
}

pub fn origins(view: &dyn View, Origins { dataset, entries }: Origins) -> Result<FoundOrigins> {
    Refusal::check_range("the entries to trace", entries.len(), 0..=Origins::MAX_ENTRIES)?;
    // Also that of a deleted dataset, which may still be open.
    let source = view.get::<DatasetRow>(&keys::dataset(dataset))?.and_then(|row| row.source);
    let url = source.ok_or(Refusal::DatasetGone)?.url;
    let mut origins = Vec::with_capacity(entries.len());
    let row_of = |&(pile, entry): &(PileId, u32)| (pile, entry / keys::MEMBERS_PER_ROW);
    for run in entries.chunk_by(|a, b| row_of(a) == row_of(b)) {
        let (pile, first) = run[0];
        let is_own = view.contains(&keys::pile_of(dataset, pile))?;
        let bytes = view.get_raw(&keys::origins(pile, first))?.filter(|_| is_own);
        // A shuffled reader wants few of a row's entries, so only those are copied.
        let row: Vec<Origin<&str, &str>> = bytes.as_deref().map_or(Ok(Vec::new()), decode)?;
        for (_, entry) in run {
            let found = row.get((entry % keys::MEMBERS_PER_ROW) as usize);
            origins.push(found.map(Origin::owned).transpose().map_err(storage)?);
        }
    }
    Ok(FoundOrigins { url, origins })
}
