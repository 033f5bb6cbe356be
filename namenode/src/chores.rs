//! What the leader does unasked: sweeping, expiry, repair, and finding jobs for the workers.

use std::{sync::Arc, time::Instant};

use phdfs_common::{ids::RequestId, wire::job::Job};
use tokio::time::sleep;

use crate::{
    compaction::WasteScanner,
    service::Service,
    state::{self, Action, Command, Result},
};

/// Trims are proposed in batches of this many.
const TRIMS_PER_COMMAND: usize = 4096;

fn command(service: &Service, action: Action) -> Command {
    service.command("namenode", RequestId::random(), action)
}

pub(crate) async fn run(service: Arc<Service>) {
    let consensus = &service.consensus;
    tokio::join!(
        consensus.form(),
        consensus.purge_log(),
        housekeeping(&service),
        log_revocations(&service),
        schedule_compactions(&service)
    );
}

async fn log_revocations(service: &Service) {
    let mut logged = None;
    loop {
        sleep(service.config.timing.heartbeat).await;
        let known = Some(service.credentials.revocations().digest());
        if known != logged
            && service.consensus.leadership().is_some()
            && service.log_revocations().await.is_ok()
        {
            logged = known;
        }
    }
}

async fn schedule_compactions(service: &Service) {
    let mut scanner = WasteScanner::default();
    loop {
        sleep(service.config.timing.compact_after.max(service.config.timing.heartbeat)).await;
        // After a restore nothing is freed, so a compaction would only take more space.
        if service.consensus.leadership().is_none() || service.piles.lock().lineage.is_restored {
            continue;
        }
        let scan = service.read(move |view| Ok((scanner.scan(view)?, scanner)));
        let datasets;
        (datasets, scanner) = scan.await.unwrap_or_default();
        let mut jobs = service.jobs.lock();
        datasets.into_iter().for_each(|dataset| jobs.offer(Job::Compact { dataset }));
    }
}

async fn housekeeping(service: &Service) {
    let timing = &service.config.timing;
    // Nobody could renew while there was no leader, so a new one first gives them time to.
    let renewal_grace = timing.lease.max(timing.pin_idle_after) / 2;
    let expire_every = timing.lease.min(timing.pin_idle_after) / 4;
    let mut led: Option<(u64, Instant)> = None;
    loop {
        sleep(timing.heartbeat).await;
        let term = service.consensus.leadership().map(|(term, _)| term);
        if term != led.map(|(term, _)| term) {
            service.piles.lock().step_down();
            *service.jobs.lock() = Default::default();
            led = term.map(|term| (term, Instant::now() + renewal_grace));
        }
        let Some((term, expire_at)) = &mut led else { continue };
        service.read_leases.lock().enter_term(*term, Instant::now());
        let is_expiry_due = *expire_at <= Instant::now();
        if is_expiry_due {
            *expire_at = Instant::now() + expire_every;
        }
        if let Err(refusal) = round(service, is_expiry_due).await {
            tracing::debug!("chores were interrupted: {refusal}");
        }
    }
}

async fn round(service: &Service, is_expiry_due: bool) -> Result<()> {
    let (consensus, timing) = (&service.consensus, &service.config.timing);
    consensus.catch_up().await?;
    if is_expiry_due {
        // Tried here first, so that an idle cluster writes nothing to its log.
        let trial = command(service, Action::Expire);
        if !service.read(move |view| state::execute(view, &trial)).await?.1.is_empty() {
            consensus.propose(command(service, Action::Expire)).await?;
        }
    }
    if service.has_heard_all() {
        let (piles, liveness, after) =
            (service.piles.clone(), service.liveness(), timing.repair_after);
        let plan = move |_: &dyn state::View| {
            Ok(piles.lock().plan_repairs(liveness, after, &mut fastrand::Rng::new()))
        };
        for trims in service.read(plan).await?.chunks(TRIMS_PER_COMMAND) {
            consensus.propose(command(service, Action::Trim(trims.to_vec()))).await?;
        }
    }
    // A long sweep takes turns with repair.
    let until = Instant::now() + 4 * timing.heartbeat;
    while Instant::now() < until && service.read(state::has_chores).await? {
        consensus.propose(command(service, Action::Sweep)).await?;
    }
    Ok(())
}
