//! Read leases, which let a client trust the paths that it has cached without asking again.
//!
//! A lease promises that for a short time no path of a dataset will stop naming the bytes that it
//! names now. A change that could break the promise, such as a delete or an overwrite, first waits
//! until the dataset's leases have run out. For a while afterwards none is granted, so a steady
//! writer waits only once, and readers look each path up instead.
//!
//! Leases that follow one another with no such change between them have the same *generation*. So
//! a path that was listed under one lease stays good under the next.
//!
//! Only the leader's memory holds leases. A new leader waits out any that the last one may have
//! granted, and grants none itself until it has confirmed with a majority that it leads.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use phdfs_common::{
    ids::random_u64,
    path::Label,
    stored::{Change, Condition, HistoryChange, Listing, ListingStep, ObjectChange},
    wire::namenode::ReadLease,
};

use crate::{
    service::Service,
    state::{Result, keys, queries, rows::DatasetRow},
};

const LEASE: Duration = Duration::from_secs(1);
/// How long after a change a dataset has no leases.
const COOL_DOWN: Duration = Duration::from_secs(5);
/// Datasets that nobody reads are forgotten once there are this many.
const MIN_DATASETS_TO_PRUNE: usize = 1024;

/// The leases that this member has granted in its present term.
#[derive(Default)]
pub(crate) struct ReadLeases {
    term: u64,
    /// When the leases of earlier terms have run out.
    inherited_until: Option<Instant>,
    /// The end of the log when a change was last given up on. It may still be applied until then.
    unsettled_until: u64,
    datasets: HashMap<Label, Leased>,
    prune_at: usize,
}

struct Leased {
    generation: u64,
    expires: Instant,
    /// The changes that are waiting or being applied.
    changes: usize,
    cools_down_until: Instant,
}

impl ReadLeases {
    /// Notes that this member leads in `term`.
    pub fn enter_term(&mut self, term: u64, now: Instant) {
        if term > self.term {
            // Nobody led before the first term.
            self.unsettled_until = 0;
            (self.term, self.inherited_until) = (term, (term > 1).then(|| now + LEASE));
            self.datasets.values_mut().for_each(|dataset| dataset.generation = random_u64());
        }
    }

    fn dataset(&mut self, name: &Label, now: Instant) -> &mut Leased {
        if self.datasets.len() >= self.prune_at {
            self.datasets.retain(|_, d| d.changes > 0 || now < d.expires.max(d.cools_down_until));
            self.prune_at = MIN_DATASETS_TO_PRUNE.max(2 * self.datasets.len());
        }
        let new =
            || Leased { generation: random_u64(), expires: now, changes: 0, cools_down_until: now };
        self.datasets.entry(name.clone()).or_insert_with(new)
    }

    fn grant(&mut self, name: &Label, now: Instant) -> Option<ReadLease> {
        let dataset = self.dataset(name, now);
        (dataset.changes == 0 && now >= dataset.cools_down_until).then(|| {
            dataset.expires = now + LEASE;
            ReadLease { generation: dataset.generation, lasts: LEASE }
        })
    }

    /// Stops granting leases on a dataset, and says when the change may be applied.
    fn begin_change(&mut self, name: &Label, now: Instant) -> Instant {
        let inherited_until = self.inherited_until.unwrap_or(now);
        let dataset = self.dataset(name, now);
        (dataset.generation, dataset.changes) = (random_u64(), dataset.changes + 1);
        dataset.expires.max(inherited_until)
    }

    fn end_change(&mut self, name: &Label, now: Instant) {
        let dataset = self.dataset(name, now);
        (dataset.cools_down_until, dataset.changes) = (now + COOL_DOWN, dataset.changes - 1);
    }
}

/// Keeps leases off some datasets until it is dropped.
pub(crate) struct ChangeGuard<'a> {
    service: &'a Service,
    datasets: Vec<Label>,
}

impl ChangeGuard<'_> {
    /// For a change that was proposed with no known outcome.
    pub fn keep_until_settled(self) {
        self.service.read_leases.lock().unsettled_until = self.service.consensus.last_log_index();
    }
}

impl Drop for ChangeGuard<'_> {
    fn drop(&mut self) {
        let mut leases = self.service.read_leases.lock();
        self.datasets.iter().for_each(|name| leases.end_change(name, Instant::now()));
    }
}

impl Service {
    /// A lease on `dataset`, unless it is being changed. The caller has just caught up, and reads
    /// the paths after this.
    pub async fn grant_read_lease(&self, dataset: &Label) -> Result<Option<ReadLease>> {
        let Some(lease) = self.note_read_lease(dataset) else { return Ok(None) };
        // A draft becomes the current version with no wait. One that starts after this does wait.
        let dataset = dataset.clone();
        let is_publishing = self.read_small(move |view| queries::is_publishing(view, &dataset));
        Ok((!is_publishing.await?).then_some(lease))
    }

    fn note_read_lease(&self, dataset: &Label) -> Option<ReadLease> {
        let ((term, applied), mut leases) = (self.consensus.leadership()?, self.read_leases.lock());
        leases.enter_term(term, Instant::now());
        (applied >= leases.unsettled_until).then_some(())?;
        leases.grant(dataset, Instant::now())
    }

    /// Waits until no client holds a lease that `change` would break.
    pub async fn wait_out_read_leases(&self, change: &Change) -> Result<Option<ChangeGuard<'_>>> {
        let datasets = self.datasets_invalidated_by(change).await?;
        if datasets.is_empty() {
            return Ok(None);
        }
        let (term, _) = self.consensus.leadership().ok_or_else(|| self.consensus.not_leader())?;
        let ready_at = {
            let (mut leases, now) = (self.read_leases.lock(), Instant::now());
            leases.enter_term(term, now);
            datasets.iter().map(|name| leases.begin_change(name, now)).fold(now, Instant::max)
        };
        let guard = ChangeGuard { service: self, datasets };
        if ready_at > Instant::now() {
            tokio::time::sleep_until(ready_at.into()).await;
        }
        // Another member may have led meanwhile, and granted more.
        match self.consensus.leadership() {
            Some((now, _)) if now == term => Ok(Some(guard)),
            _ => Err(self.consensus.not_leader()),
        }
    }

    /// The datasets in which `change` could make a path name other bytes, or none. Adding a file
    /// does not, since clients cache no absence. Moving one to another pile counts, because an append
    /// looks the same here.
    async fn datasets_invalidated_by(&self, change: &Change) -> Result<Vec<Label>> {
        let id = match change {
            Change::Delete { path, .. } | Change::History(HistoryChange::Purge { path, .. }) => {
                return Ok(vec![path.tree.dataset.clone()]);
            }
            Change::DeleteSnapshot { dataset, .. }
            | Change::Object(ObjectChange::Delete { dataset, .. })
            | Change::History(HistoryChange::Publish { dataset, .. }) => {
                return Ok(vec![dataset.clone()]);
            }
            Change::Rename { from, to } => {
                return Ok(vec![from.tree.dataset.clone(), to.tree.dataset.clone()]);
            }
            Change::Commit(commit)
                if commit.files.iter().any(|f| f.condition != Condition::Absent) =>
            {
                commit.dataset
            }
            Change::Adopt(adoption) => adoption.dataset,
            Change::Listing(Listing { dataset, step: ListingStep::Publish(_), .. }) => *dataset,
            _ => return Ok(Vec::new()),
        };
        self.consensus.catch_up_rows().await?;
        let row = self.read_small(move |view| view.get::<DatasetRow>(&keys::dataset(id))).await?;
        Ok(row.into_iter().map(|row| row.record.name).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> Label {
        text.to_owned().try_into().unwrap()
    }

    #[test]
    fn a_change_waits_for_the_last_lease_and_ends_its_generation() {
        let (mut leases, start, ds) = (ReadLeases::default(), Instant::now(), name("ds"));
        leases.enter_term(1, start);
        let first = leases.grant(&ds, start).unwrap();
        let later = start + 10 * LEASE;
        assert_eq!(leases.grant(&ds, later), Some(first));

        assert_eq!(leases.begin_change(&ds, later), later + LEASE);
        assert_eq!(leases.begin_change(&name("other"), later), later);
        let applied = later + 2 * COOL_DOWN;
        assert_eq!(leases.grant(&ds, applied), None);
        leases.end_change(&ds, applied);
        assert_eq!(leases.grant(&ds, applied + LEASE), None);
        assert_ne!(leases.grant(&ds, applied + COOL_DOWN).unwrap().generation, first.generation);
    }

    #[test]
    fn a_new_leader_waits_out_the_leases_of_the_last() {
        let (mut leases, now, ds) = (ReadLeases::default(), Instant::now(), name("ds"));
        leases.enter_term(1, now);
        let old = leases.grant(&ds, now).unwrap();
        leases.enter_term(3, now);
        assert_ne!(leases.grant(&ds, now).unwrap().generation, old.generation);
        assert_eq!(leases.begin_change(&name("unread"), now), now + LEASE);
    }
}
