//! The handle that everything else hangs from.

use std::{fmt, sync::Arc};

use phdfs_common::{
    ids::ClusterId,
    path::Label,
    transport::{Credentials, Dialer, Identity, Role},
    wire::change::{Change, Outcome},
};
use tokio::runtime::Handle;

use crate::{
    Config, Result, Stats,
    namenodes::Namenodes,
    prefetch::{Fetcher, GuessCache},
    source::ClusterSource,
    stats::Counters,
    trace::Recorder,
};

/// A connection to a cluster. Clones share connections, caches and statistics.
#[derive(Clone)]
pub struct Client(pub(crate) Arc<Shared>);

#[derive(Clone)]
pub(crate) struct Shared {
    pub config: Config,
    pub cluster: ClusterId,
    /// That of the certificate.
    pub role: Role,
    /// The name in the certificate, or in the token that it acts for.
    pub user: String,
    pub dialer: Arc<Dialer>,
    pub namenodes: Arc<Namenodes>,
    pub source: Arc<ClusterSource>,
    pub fetcher: Fetcher,
    pub guesses: Arc<GuessCache>,
    pub counters: Arc<Counters>,
}

impl Client {
    /// Loads the certificates. Nodes are contacted when they are first needed.
    pub async fn connect(config: Config) -> Result<Self> {
        let tls = config.tls.clone();
        let credentials = tokio::task::spawn_blocking(move || Credentials::load(&tls)).await??;
        let trace = config.trace.clone();
        let trace = tokio::task::spawn_blocking(|| trace.map(Recorder::open).transpose()).await??;
        let Identity { cluster, role, name: user, .. } = credentials.identity().clone();
        let counters = Arc::<Counters>::default();
        let dialer = Arc::new(Dialer::new(credentials));
        let addresses = config.namenodes.clone();
        let namenodes =
            Arc::new(Namenodes::new(dialer.clone(), addresses, config.timeout, counters.clone()));
        let source =
            ClusterSource::new(dialer.clone(), namenodes.clone(), &config, counters.clone());
        let fetcher = Fetcher {
            source: source.clone(),
            runtime: Handle::current(),
            budget_bytes: config.memory_budget.as_u64() as usize,
            guess_bytes: config.guess_cache_size.as_u64() as usize,
            counters: counters.clone(),
            trace,
        };
        let guesses = GuessCache::new(&config, namenodes.clone(), fetcher.clone());
        let shared = Shared {
            config,
            cluster,
            role,
            user,
            dialer,
            namenodes,
            source,
            fetcher,
            guesses,
            counters,
        };
        Ok(Self(Arc::new(shared)))
    }

    /// What this client and its clones have done so far.
    pub fn stats(&self) -> Stats {
        self.0.counters.read()
    }

    /// Makes a change that may alter what the paths in `dataset` name.
    pub(crate) async fn change(&self, dataset: &Label, change: Change) -> Result<Outcome> {
        // Also when the call fails or is cancelled, since it may have been applied all the same.
        let _outdate = self.0.guesses.outdate_on_drop(dataset);
        self.0.namenodes.submit(change).await
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("namenodes", &self.0.config.namenodes).finish()
    }
}
