//! Where in their trees the latest commands have changed datasets, so that a new version's manifest
//! can keep the pages of an earlier one.
//!
//! It follows the rows that are written, whatever command writes them, and so misses no kind of
//! change. It is in memory, and bounded. For what it has forgotten or never saw, it says so, and
//! the whole manifest is listed again.

use std::collections::{HashMap, VecDeque};

use phdfs_common::{ids::DatasetId, wire::manifest::ChangedRanges};

use crate::state::{
    Result, View, Writes, decode, keys, queries,
    rows::{Body, DatasetRow, DirId, Row},
};

/// Those of all datasets together. It keeps the list of one dataset's ranges within a message.
const MAX_BYTES: usize = 12 << 20;
/// A command that writes more rows of a dataset is noted with one span for each directory.
const MAX_SINGLE_ROWS: usize = 256;

/// The names from `first` to `last` in a directory.
#[derive(Clone)]
struct Span {
    dir: DirId,
    first: String,
    last: String,
}

struct Change {
    dataset: DatasetId,
    /// The number and stamp of the version that was current before it.
    before: (u64, u64),
    spans: Vec<Span>,
}

impl Change {
    fn bytes(&self) -> usize {
        let each = |span: &Span| 2 * size_of::<Span>() + span.first.len() + span.last.len();
        size_of::<Self>() + self.spans.iter().map(each).sum::<usize>()
    }
}

#[derive(Default)]
pub(crate) struct RecentChanges {
    /// The oldest first.
    changes: VecDeque<Change>,
    bytes: usize,
    /// For each dataset that has changed, the first version after which all changes are here.
    known_from: HashMap<DatasetId, u64>,
}

fn dir_id(row: Option<Row>) -> Option<DirId> {
    if let Body::Dir(dir, _) = row?.body { Some(dir) } else { None }
}

/// What `writes` change in a dataset's tree, which is still as it was in `view`.
fn spans(view: &dyn View, dataset: DatasetId, writes: &Writes) -> Result<Vec<Span>> {
    let prefix = keys::key(keys::ROWS, &[dataset.0]);
    let rows = writes.range(prefix.clone()..).take_while(|(key, _)| key.starts_with(&prefix));
    let is_large = rows.clone().nth(MAX_SINGLE_ROWS).is_some();
    let mut spans = Vec::<Span>::new();
    for (key, value) in rows.filter(|(key, _)| keys::is_live(key)) {
        let (dir, name) = (keys::number(key, 1), String::from_utf8_lossy(keys::row_name(key)));
        if !(is_large && spans.last().is_some_and(|span| span.dir == dir)) {
            spans.push(Span { dir, first: name.to_string(), last: String::new() });
        }
        let is_other_dir = name.ends_with('/')
            && dir_id(view.get(key)?) != dir_id(value.as_deref().map(decode).transpose()?);
        if let Some(Span { last, .. }) = spans.last_mut() {
            name.as_ref().clone_into(last);
            // `0` follows `/`, so the span then covers all that is below the directory.
            if is_other_dir {
                last.replace_range(last.len() - 1.., "0");
            }
        }
    }
    Ok(spans)
}

impl RecentChanges {
    /// Notes a command's `writes` before they are applied to `view`. So any view that is taken
    /// before [`RecentChanges::between`] is called has no change that is not noted.
    pub fn follow(&mut self, view: &dyn View, writes: &Writes) -> Result<()> {
        for (key, value) in writes.range(vec![keys::DATASETS]..vec![keys::DATASETS + 1]) {
            let dataset = DatasetId(keys::number(key, 0));
            let Some(row) = view.get::<DatasetRow>(key)?.filter(|_| value.is_some()) else {
                self.known_from.remove(&dataset);
                continue;
            };
            let current = &row.record.current;
            // Some of a draft's rows may have been written before this process started.
            let has_draft = row.has_draft() || view.contains(&keys::draft(dataset))?;
            self.known_from.entry(dataset).or_insert(current.number + u64::from(has_draft));
            let before = (current.number, current.stamp);
            let change = Change { dataset, before, spans: spans(view, dataset, writes)? };
            self.bytes += change.bytes();
            self.changes.push_back(change);
        }
        while let Some(oldest) = self.changes.pop_front_if(|_| self.bytes > MAX_BYTES) {
            self.bytes -= oldest.bytes();
            let forgotten = |from: &mut u64| *from = (*from).max(oldest.before.0 + 1);
            self.known_from.entry(oldest.dataset).and_modify(forgotten);
        }
        Ok(())
    }

    /// All that has changed since the earlier of the two versions, if that is known. A base with
    /// another stamp is of another history.
    fn between(&self, call: &ChangedRanges, current: (u64, u64)) -> Option<Vec<Span>> {
        let from = call.base.0.min(call.version);
        let own = self.changes.iter().filter(|change| change.dataset == call.dataset);
        let is_known = *self.known_from.get(&call.dataset).unwrap_or(&current.0) <= from
            && (call.base == current || own.clone().any(|change| change.before == call.base));
        let later = own.filter(|change| change.before.0 >= from);
        is_known.then(|| later.flat_map(|change| change.spans.iter().cloned()).collect())
    }
}

/// Spans are given the paths that their directories have now. Where one had another path in either
/// version, or has none now, a directory above it was moved or removed, and that span covers it.
pub(crate) fn changed_ranges(
    view: &dyn View,
    recent: &parking_lot::Mutex<RecentChanges>,
    call: ChangedRanges,
) -> Result<Option<Vec<(String, String)>>> {
    let Some(row) = view.get::<DatasetRow>(&keys::dataset(call.dataset))? else { return Ok(None) };
    let current = (row.record.current.number, row.record.current.stamp);
    let Some(spans) = recent.lock().between(&call, current) else { return Ok(None) };
    let (mut ranges, mut bytes) = (Vec::new(), 0);
    for Span { dir, first, last } in spans {
        let Some(path) = queries::path_of(view, call.dataset, dir)? else { continue };
        bytes += 2 * path.len() + first.len() + last.len();
        if bytes > MAX_BYTES {
            return Ok(None);
        }
        ranges.push((format!("{path}{first}"), format!("{path}{last}")));
    }
    ranges.sort_unstable();
    Ok(Some(ranges))
}
