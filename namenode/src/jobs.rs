//! Which worker has which job. Only the leader knows, and a new one learns it from the workers.

use std::collections::HashMap;

use phdfs_common::wire::{job::Job, stripes::StripePlan};

use crate::pile_manager::Liveness;

const JOBS_PER_WORKER: usize = 2;

#[derive(Default)]
pub(crate) struct Jobs {
    /// Each with its worker and when that was last heard, or with none while it waits.
    holders: HashMap<Job, Option<(String, std::time::Instant)>>,
}

impl Jobs {
    /// Has the job done, unless it is waiting or running already.
    pub fn offer(&mut self, job: Job) {
        self.holders.entry(job).or_default();
    }

    /// The stripes that wait for a worker or are being made.
    pub fn stripes(&self) -> Vec<StripePlan> {
        let plan = |job: &Job| if let Job::Encode(plan) = job { Some(plan.clone()) } else { None };
        self.holders.keys().filter_map(plan).collect()
    }

    /// Takes in what `worker` is running, and perhaps gives it one more.
    pub fn next(&mut self, worker: &str, running: Vec<Job>, liveness: Liveness) -> Option<Job> {
        let holder = || Some((worker.to_owned(), liveness.now));
        let has_room = running.len() < JOBS_PER_WORKER;
        self.holders.retain(|_, held| held.as_ref().is_none_or(|(name, _)| name != worker));
        self.holders.extend(running.into_iter().map(|job| (job, holder())));
        let is_silent = |heard_at| liveness.now.duration_since(heard_at) >= liveness.dead_after;
        let mut jobs = self.holders.iter_mut().filter(|_| has_room);
        let (job, held) = jobs.find(|(_, held)| held.as_ref().is_none_or(|h| is_silent(h.1)))?;
        *held = holder();
        Some(job.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_job_has_one_worker_until_it_ends_or_that_worker_falls_silent() {
        let (start, dead_after) = (Instant::now(), Duration::from_secs(5));
        let at = |seconds| Liveness { now: start + Duration::from_secs(seconds), dead_after };
        let job = Job::Compact { dataset: "ds".to_owned().try_into().unwrap() };
        let mut jobs = Jobs::default();
        jobs.offer(job.clone());
        assert_eq!(jobs.next("a", vec![], at(0)), Some(job.clone()));
        jobs.offer(job.clone());
        assert_eq!(jobs.next("a", vec![job.clone()], at(4)), None);
        assert_eq!(jobs.next("b", vec![], at(8)), None);
        assert_eq!(jobs.next("b", vec![], at(9)), Some(job));
        assert_eq!(jobs.next("b", vec![], at(10)), None);
        assert_eq!(jobs.next("a", vec![], at(99)), None);
    }
}
