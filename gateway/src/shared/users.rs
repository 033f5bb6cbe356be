//! The users whom a gateway acts for.

use std::{
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_client::{Client, DatasetInfo, Result};

use super::{
    batches::{Batches, IfMissing},
    path::split_dataset,
};

/// A dataset's settings go into every status, and are asked for again after this long.
const SETTINGS_LIFETIME: Duration = Duration::from_secs(5);
const MAX_DATASETS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
pub(crate) const MAX_USERS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub(crate) struct Users {
    gateway: Client,
    /// The namenode checks a user's token with each call, so keeping a user delays no revocation.
    by_token: Mutex<LruCache<String, Arc<User>>>,
}

impl Users {
    pub fn new(gateway: Client) -> Self {
        Self { gateway, by_token: Mutex::new(LruCache::new(MAX_USERS)) }
    }

    pub async fn with_token(&self, token: String) -> Result<Arc<User>> {
        if let Some(user) = self.by_token.lock().get(&token) {
            return Ok(user.clone());
        }
        let user = User::new(self.gateway.as_user(&token).await?, Some(token.clone()));
        Ok(self.by_token.lock().get_or_insert(token, || user).clone())
    }
}

/// What the requests of one user share.
pub(crate) struct User {
    pub client: Client,
    pub batches: Arc<Batches>,
    pub token: Option<String>,
    datasets: Mutex<LruCache<String, (Instant, Arc<DatasetInfo>)>>,
}

impl User {
    pub fn new(client: Client, token: Option<String>) -> Arc<Self> {
        let (batches, datasets) =
            (Batches::new(client.clone(), IfMissing::Create), LruCache::new(MAX_DATASETS));
        Arc::new(Self { client, batches, token, datasets: Mutex::new(datasets) })
    }

    /// The dataset that holds `path`, as it was a few seconds ago at most.
    pub async fn dataset_of(&self, path: &str) -> Result<Arc<DatasetInfo>> {
        let tree = split_dataset(path).0;
        let dataset = tree.split_once('@').map_or(tree, |(dataset, _)| dataset);
        if let Some((since, info)) = self.datasets.lock().get(dataset)
            && since.elapsed() < SETTINGS_LIFETIME
        {
            return Ok(info.clone());
        }
        let info = Arc::new(self.client.dataset_info(dataset).await?);
        self.datasets.lock().put(dataset.into(), (Instant::now(), info.clone()));
        Ok(info)
    }
}
