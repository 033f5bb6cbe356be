//! The worker that runs beside each datanode: a client that does the leader's jobs and keeps slots.
//!
//! This is for the `phdfs` binary, and may change in any version.

mod slots;

use std::{collections::HashMap, path::Path, sync::Arc, time::Duration};

use phdfs_client::{Client, CompactOptions, Config, Error, Result};
use phdfs_common::{
    slot_store::SlotStore,
    transport::TlsFiles,
    wire::job::{Assignment, Job, NextJob},
};
use tokio_util::task::AbortOnDropHandle;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A running worker. Dropping it stops it, and its jobs go to others.
pub struct Worker {
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Worker {
    /// Starts one with a datanode's namenodes and certificate. It keeps scratch files in `dir`.
    pub async fn start(
        namenodes: &[String],
        tls: &TlsFiles,
        dir: &Path,
        slot_store: Arc<dyn SlotStore>,
    ) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| Error::invalid("worker config", cause);
        let tls = toml::Value::try_from(tls).map_err(|cause| invalid(&cause))?;
        let keys = [("namenodes".into(), namenodes.to_vec().into()), ("tls".into(), tls)];
        let config: Config =
            toml::Table::from_iter(keys).try_into().map_err(|cause| invalid(&cause))?;
        let client = Client::connect(config.manifest_dir(dir).guess_cache_size(0)).await?;
        let slots = tokio::spawn(slots::keep(client.connection().clone(), slot_store));
        Ok(Self { _tasks: [slots, tokio::spawn(take_jobs(client))].map(AbortOnDropHandle::new) })
    }
}

async fn take_jobs(client: Client) {
    let mut tasks = HashMap::<Job, AbortOnDropHandle<()>>::new();
    loop {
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

async fn perform(client: Client, Job::Compact { dataset }: Job) {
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
