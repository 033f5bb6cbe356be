//! What the floors above need of a cluster: its namenodes, and a read engine over its datanodes.

mod changes;
mod lookup;
mod operation;

use std::sync::Arc;

pub(crate) use changes::OwnChanges;
pub(crate) use lookup::Pinned;
pub(crate) use operation::Operation;
use phdfs_common::{
    ids::ClusterId,
    path::Label,
    stored::{Change, Fingerprint},
    transport::{Credentials, Dialer, Identity, Role},
    wire::{
        access::{Proof, WhoAmI},
        change::Outcome,
    },
};
use tokio::runtime::Handle;

use crate::{
    Config, Result,
    cluster::Namenodes,
    fetch::{ClusterSource, Fetcher, Recorder},
    stats::Counters,
};

/// One user's link to one cluster. Clones share everything.
#[derive(Clone)]
pub struct Connection {
    /// The cluster's id.
    pub cluster: ClusterId,
    /// Opens streams to its nodes.
    pub dialer: Arc<Dialer>,
    /// Its namenodes.
    pub namenodes: Arc<Namenodes>,
    pub(crate) config: Arc<Config>,
    /// That of the certificate.
    pub(crate) role: Role,
    /// The certificate's key.
    pub(crate) key: Fingerprint,
    /// The name in the certificate, or in the token that it acts for.
    pub(crate) user: Arc<str>,
    pub(crate) source: Arc<ClusterSource>,
    pub(crate) fetcher: Fetcher,
    pub(crate) counters: Arc<Counters>,
    pub(crate) changes: Arc<OwnChanges>,
}

impl Connection {
    pub(crate) async fn new(config: Config) -> Result<Self> {
        let tls = config.tls.clone();
        let credentials = tokio::task::spawn_blocking(move || Credentials::load(&tls)).await??;
        let trace = config.trace.clone();
        let trace = tokio::task::spawn_blocking(|| trace.map(Recorder::open).transpose()).await??;
        let Identity { cluster, role, name: user, key, .. } = credentials.identity().clone();
        let counters = Arc::<Counters>::default();
        let dialer = Arc::new(Dialer::new(credentials));
        let addresses = config.namenodes.clone();
        let namenodes =
            Arc::new(Namenodes::new(dialer.clone(), addresses, config.timeout, counters.clone()));
        let source =
            ClusterSource::new(dialer.clone(), namenodes.clone(), &config, counters.clone());
        let fetcher = Fetcher {
            source: source.clone(),
            decoder_cache: Arc::default(),
            runtime: Handle::current(),
            budget_bytes: config.memory_budget.as_u64() as usize,
            guess_bytes: config.guess_cache_size.as_u64() as usize,
            counters: counters.clone(),
            trace,
        };
        let (config, user, changes) = (Arc::new(config), user.into(), Arc::new(OwnChanges::new()));
        Ok(Self {
            config,
            cluster,
            role,
            key,
            user,
            dialer,
            namenodes,
            source,
            fetcher,
            counters,
            changes,
        })
    }

    /// The same connection with only the rights of a gateway's user, and no cache of guesses.
    pub(crate) async fn as_user(&self, proof: Proof) -> Result<Self> {
        let namenodes = Arc::new(self.namenodes.as_user(proof));
        let user = namenodes.call(WhoAmI).await?.into();
        let config = Arc::new(Config::clone(&self.config).guess_cache_size(0));
        Ok(Self { config, user, namenodes, ..self.clone() })
    }

    /// Makes a change that may alter what the paths in `dataset` name.
    pub async fn change(&self, dataset: &Label, change: Change) -> Result<Outcome> {
        // Also when the call fails or is cancelled, since it may have been applied all the same.
        let _change = self.changes.count_on_drop(dataset);
        self.namenodes.submit(change).await
    }
}
