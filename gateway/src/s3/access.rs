//! Who is calling: the holder of the access key that signed the request.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_client::{
    Client,
    internal::{KeyHolder, KeyHolders},
};
use phdfs_common::wire::namenode::Call;
use s3s::{
    S3Result,
    auth::{Credentials, S3Auth, SecretKey},
    dto::Owner,
    s3_error,
};

use super::{budget::Budgets, error::to_s3, lookups::Lookups};
use crate::shared::{
    batches::{Batches, IfMissing},
    users::MAX_USERS,
};

#[derive(Clone)]
pub(super) struct Callers {
    holders: Arc<KeyHolders>,
    /// The namenode checks the key with each call, so keeping a caller delays no revocation.
    by_key: Arc<Mutex<LruCache<String, Arc<Caller>>>>,
    budgets: Arc<Budgets>,
}

/// What the requests that are signed with one key share.
pub(super) struct Caller {
    pub holder: KeyHolder,
    pub batches: Arc<Batches>,
    pub lookups: Arc<Lookups>,
    pub budgets: Budgets,
}

impl Callers {
    pub fn new(holders: Arc<KeyHolders>, budgets: Budgets) -> Self {
        let by_key = Mutex::new(LruCache::new(MAX_USERS)).into();
        Self { holders, by_key, budgets: budgets.into() }
    }

    async fn with_key(&self, id: &str) -> S3Result<Arc<Caller>> {
        if let Some(caller) = self.by_key.lock().get(id) {
            return Ok(caller.clone());
        }
        let holder = self.holders.find(id).await.map_err(to_s3)?;
        let caller = Caller {
            batches: Batches::new(holder.client.clone(), IfMissing::Fail),
            lookups: Lookups::new(holder.client.clone()),
            budgets: self.budgets.share(),
            holder,
        };
        Ok(self.by_key.lock().get_or_insert(id.into(), || caller.into()).clone())
    }

    /// The caller of a request whose signature has been checked.
    pub async fn of(
        &self,
        key: Option<&Credentials>,
        service: Option<&str>,
    ) -> S3Result<Arc<Caller>> {
        match (key, service) {
            (Some(key), Some("s3")) => self.with_key(&key.access_key).await,
            _ => Err(s3_error!(AccessDenied, "the request must be signed for the service s3")),
        }
    }
}

#[async_trait::async_trait]
impl S3Auth for Callers {
    async fn get_secret_key(&self, id: &str) -> S3Result<SecretKey> {
        Ok(self.with_key(id).await?.holder.secret.as_str().into())
    }
}

impl Caller {
    pub fn client(&self) -> &Client {
        &self.holder.client
    }

    /// Asks the namenode, with this caller's rights.
    pub async fn ask<C: Call>(&self, call: C) -> phdfs_client::Result<C::Reply> {
        self.client().connection().namenodes.call(call).await
    }
}

pub(super) fn owner(user: &str) -> Owner {
    Owner { id: Some(user.into()), display_name: Some(user.into()) }
}
