//! What the leader does unasked: sweeping, expiry, repair, and finding jobs for the workers.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use phdfs_common::{
    ids::RequestId,
    path::InnerPath,
    wire::{job::Job, manifest::ManifestId},
};
use tokio::time::sleep;

use crate::{
    compaction::WasteScanner,
    service::Service,
    state::{self, Action, Command, Result},
};

/// The manifest of a smaller dataset is built in a second or two, when it is first opened.
const MIN_PREBUILT_FILES: u64 = 2_000_000;
/// About twice what listing a file takes.
const QUIET_PER_FILE: Duration = Duration::from_micros(2);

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
        schedule_compactions(&service),
        schedule_manifests(&service)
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

/// Has the manifest of a large dataset built once that has stopped changing, so that no reader waits
/// for it. A change ends such a build, and the pause keeps those from taking much of the time.
async fn schedule_manifests(service: &Service) {
    // Each version, and when it is due unless it has been offered.
    let mut due = HashMap::<ManifestId, Option<Instant>>::new();
    loop {
        sleep(4 * service.config.timing.heartbeat).await;
        if service.consensus.leadership().is_none() || !service.has_heard_all() {
            continue;
        }
        let (mut before, now) = (std::mem::take(&mut due), Instant::now());
        for (version, files) in service.piles.lock().versions_of_at_least(MIN_PREBUILT_FILES) {
            let id = ManifestId::new(&version, vec![InnerPath::default()]);
            let at = before.remove(&id).unwrap_or(Some(now + QUIET_PER_FILE.mul_f64(files as f64)));
            due.insert(id, at);
        }
        for (id, at) in &mut due {
            if at.take_if(|at| *at <= now).is_some() {
                service.jobs.lock().offer(Job::BuildManifest(id.clone()));
            }
        }
    }
}

async fn schedule_encoding(service: &Service) -> Result<()> {
    let (piles, liveness) = (service.piles.clone(), service.liveness());
    let (settle, under_way) = (service.config.timing.encode_after, service.jobs.lock().stripes());
    let plan = service.read(move |view| {
        // Blocks that look loose may be in stripes that the recovery has yet to take in.
        if state::is_recovering(view)? {
            return Ok(Default::default());
        }
        Ok(piles.lock().plan_encoding(liveness, settle, &under_way, &mut fastrand::Rng::new()))
    });
    let plan = plan.await?;
    plan.new.into_iter().for_each(|stripe| service.jobs.lock().offer(Job::Encode(stripe)));
    if !plan.to_retire.is_empty() {
        service.consensus.propose(command(service, Action::Retire(plan.to_retire))).await?;
    }
    Ok(())
}

/// Proposes `action` if it would change anything, so that an idle cluster writes nothing to its log.
async fn propose_if_needed(service: &Service, action: Action) -> Result<()> {
    let trial = command(service, action.clone());
    if !service.read(move |view| state::execute(view, &trial)).await?.1.is_empty() {
        service.consensus.propose(command(service, action)).await?;
    }
    Ok(())
}

async fn housekeeping(service: &Service) {
    let timing = &service.config.timing;
    // Nobody could renew while there was no leader, so a new one first gives them time to.
    let renewal_grace = timing.lease.max(timing.pin_idle_after) / 2;
    let expire_every = timing.lease.min(timing.pin_idle_after) / 4;
    let mut led: Option<(u64, Instant)> = None;
    let mut round_took = Duration::ZERO;
    loop {
        let is_repairing = !service.piles.lock().busy_datanodes().is_empty();
        // Planning holds the pile manager, so hurrying gets no more than a tenth of the time.
        let hurried = (round_took * 10).clamp(timing.hurried_heartbeat(), timing.heartbeat);
        sleep(if is_repairing { hurried } else { timing.heartbeat }).await;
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
        let started = Instant::now();
        if let Err(refusal) = round(service, is_expiry_due).await {
            tracing::debug!("chores were interrupted: {refusal}");
        }
        round_took = started.elapsed();
    }
}

async fn round(service: &Service, is_expiry_due: bool) -> Result<()> {
    let (consensus, timing) = (&service.consensus, &service.config.timing);
    consensus.catch_up().await?;
    if is_expiry_due {
        propose_if_needed(service, Action::Expire).await?;
    }
    if service.has_heard_all() {
        let (piles, liveness, after) =
            (service.piles.clone(), service.liveness(), timing.repair_after);
        let plan = move |_: &dyn state::View| {
            Ok(piles.lock().plan_repairs(liveness, after, &mut fastrand::Rng::new()))
        };
        for decision in service.read(plan).await? {
            consensus.propose(command(service, decision)).await?;
        }
        schedule_encoding(service).await?;
    }
    // A long sweep takes turns with repair.
    let until = Instant::now() + 4 * timing.heartbeat;
    while Instant::now() < until && service.read(state::has_chores).await? {
        consensus.propose(command(service, Action::Sweep)).await?;
    }
    if is_expiry_due {
        propose_if_needed(service, Action::ForgetDeleted).await?;
    }
    Ok(())
}
