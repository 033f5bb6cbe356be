//! The worker that runs beside each datanode: a client that does the leader's jobs, and keeps slots
//! and manifests.
//!
//! This is for the `phdfs` binary, and may change in any version.

mod encode;
mod manifests;
mod slots;

use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use phdfs_client::{Client, CompactOptions, Config, Error, Result, internal::ManifestCache};
use phdfs_common::{
    path::Label,
    slot_store::SlotStore,
    transport::TlsFiles,
    wire::{
        job::{Assignment, Job, NextJob},
        manifest::ManifestKeeper,
    },
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::AbortOnDropHandle,
};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Enough for the manifests of over a billion files.
const MANIFEST_CACHE_BYTES: u64 = 32 << 30;
/// Manifests are collected each time it has asked for a job this often.
const COLLECT_EVERY: u32 = 120;

/// A running worker. Dropping it stops it, and its jobs go to others.
pub struct Worker {
    keeper: Arc<dyn ManifestKeeper>,
    _tasks: [AbortOnDropHandle<()>; 2],
    _stop: DropGuard,
}

impl Worker {
    /// Starts one with a datanode's namenodes and certificate. It keeps manifests in `dir`.
    pub fn start<'a>(
        namenodes: &'a [String],
        tls: &'a TlsFiles,
        dir: &'a Path,
        slot_store: Arc<dyn SlotStore>,
    ) -> BoxFuture<'a, Result<Self>> {
        Box::pin(async move {
            let invalid = |cause: &dyn std::fmt::Display| Error::invalid("worker config", cause);
            let tls = toml::Value::try_from(tls).map_err(|cause| invalid(&cause))?;
            let keys = [("namenodes".into(), namenodes.to_vec().into()), ("tls".into(), tls)];
            let config: Config =
                toml::Table::from_iter(keys).try_into().map_err(|cause| invalid(&cause))?;
            let config = config.manifest_dir(dir).manifest_cache_size(MANIFEST_CACHE_BYTES);
            let (cache, stop) = (ManifestCache::new(&config), CancellationToken::new());
            let client = Client::connect(config.guess_cache_size(0)).await?;
            let keeper = manifests::Keeper::new(
                client.connection().clone(),
                slot_store.node(),
                stop.clone(),
            );
            let slots = tokio::spawn(slots::keep(client.connection().clone(), slot_store));
            let _tasks =
                [slots, tokio::spawn(take_jobs(client, cache))].map(AbortOnDropHandle::new);
            Ok(Self { keeper: Arc::new(keeper), _tasks, _stop: stop.drop_guard() })
        })
    }

    /// For its datanode to serve manifests from.
    pub fn keeper(&self) -> &Arc<dyn ManifestKeeper> {
        &self.keeper
    }
}

async fn take_jobs(client: Client, cache: ManifestCache) {
    let mut tasks = HashMap::<Job, AbortOnDropHandle<()>>::new();
    for turn in (0..COLLECT_EVERY).rev().cycle() {
        if turn == 0
            && let Err(error) = manifests::collect(client.connection(), &cache).await
        {
            tracing::debug!("manifests were not collected: {error}");
        }
        tasks.retain(|_, task| !task.is_finished());
        let running = tasks.keys().cloned().collect();
        // The datanode says so when the namenodes cannot be reached.
        let Ok(Assignment { job, next_in_ms }) =
            client.connection().namenodes.call(NextJob { running }).await
        else {
            tokio::time::sleep(RETRY_PAUSE).await;
            continue;
        };
        if let Some(job) = job {
            let task = tokio::spawn(perform(client.clone(), job.clone()));
            tasks.insert(job, AbortOnDropHandle::new(task));
        }
        tokio::time::sleep(Duration::from_millis(next_in_ms)).await;
    }
}

async fn perform(client: Client, job: Job) {
    match job {
        Job::Compact { dataset } => compact(client, dataset).await,
        // If this fails, the first reader has it built.
        Job::BuildManifest(id) => drop(manifests::build(client.connection(), id).await),
        Job::Encode(plan) => {
            let (dataset, blocks) = (plan.dataset_name.clone(), plan.data.len());
            match encode::encode(client.connection(), plan).await {
                Ok(()) => tracing::info!("made a stripe of {blocks} blocks of /{dataset}"),
                // The leader plans again what is left undone.
                Err(error) => tracing::warn!("cannot make a stripe of /{dataset}: {error}"),
            }
        }
    }
}

async fn compact(client: Client, dataset: Label) {
    let path = format!("/{dataset}");
    match client.compact(&path, CompactOptions::default().spare_held()).await {
        Ok(done) => {
            done.failures.iter().for_each(|error| tracing::warn!("{error}"));
            let (files, blocks) = (done.files, done.emptied.blocks);
            tracing::info!("compacted {path}: moved {files} files out of {blocks} blocks");
        }
        Err(error) => tracing::warn!("cannot compact {path}: {error}"),
    }
}
