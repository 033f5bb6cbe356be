//! Who may ask, and with whose rights.

use std::{
    net::IpAddr,
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::http::{header, request::Parts};
use lru::LruCache;
use parking_lot::Mutex;
use phdfs_client::{Client, DatasetInfo};
use serde_json::{Value, json};

use super::{
    batches::Batches,
    call::Call,
    delegation,
    exception::{Exception, Result},
    path::split_dataset,
};

/// A dataset's settings go into every status, and are asked for again after this long.
const SETTINGS_LIFETIME: Duration = Duration::from_secs(5);
const MAX_DATASETS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const MAX_USERS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub(super) enum Access {
    /// Every program of this machine acts as the gateway's own client.
    Local(Arc<User>),
    /// The namenode checks a user's token with each call, so keeping a user delays no revocation.
    ByToken { gateway: Client, users: Mutex<LruCache<String, Arc<User>>> },
}

/// What the requests of one user share.
pub(super) struct User {
    pub client: Client,
    pub batches: Arc<Batches>,
    token: Option<String>,
    datasets: Mutex<LruCache<String, (Instant, Arc<DatasetInfo>)>>,
}

impl Access {
    pub fn local(client: Client) -> Self {
        Self::Local(User::new(client, None))
    }

    pub fn by_token(gateway: Client) -> Self {
        Self::ByToken { gateway, users: Mutex::new(LruCache::new(MAX_USERS)) }
    }

    pub fn scheme(&self) -> &'static str {
        if matches!(self, Self::Local(_)) { "http" } else { "https" }
    }

    pub async fn admit(&self, head: &Parts, call: &Call) -> Result<Arc<User>> {
        let (gateway, users) = match self {
            Self::Local(user) => return refuse_web_pages(head, call).map(|()| user.clone()),
            Self::ByToken { gateway, users } => (gateway, users),
        };
        let token = token(head, call).ok_or_else(|| {
            let why = "give a user's token as `Authorization: Bearer` or as `delegation=`";
            Exception::Security(why.into())
        })?;
        if let Some(user) = users.lock().get(&token) {
            return Ok(user.clone());
        }
        let user = User::new(gateway.as_user(&token).await?, Some(token.clone()));
        Ok(users.lock().get_or_insert(token, || user).clone())
    }

    /// Where Hadoop's clients start relative paths.
    pub fn home(&self, user: &User, call: &Call) -> String {
        let claimed = call.text("user.name").filter(|_| matches!(self, Self::Local(_)));
        format!("/user/{}", claimed.unwrap_or(user.client.user()))
    }
}

fn token(head: &Parts, call: &Call) -> Option<String> {
    let bearer = || {
        let (scheme, token) =
            head.headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then_some(token)
    };
    let given = bearer().or(call.text("delegation"))?.trim();
    Some(delegation::unwrap(given).unwrap_or_else(|| given.to_owned()))
}

/// A page in this machine's browser can reach loopback too. The browser then says where the request
/// comes from, unless the page's own name was made to point here, which shows in the host.
fn refuse_web_pages(head: &Parts, call: &Call) -> Result<()> {
    // Some HTTP libraries name the URL that redirected them.
    let own = format!("http://{}/", call.host);
    let is_from_page = head.headers.contains_key(header::ORIGIN)
        || head
            .headers
            .get(header::REFERER)
            .is_some_and(|r| !r.as_bytes().starts_with(own.as_bytes()))
        || head.headers.get("sec-fetch-site").is_some_and(|site| site != "none");
    if is_from_page {
        return Err(Exception::AccessControl("web pages may not use this gateway".into()));
    }
    let host = call.host.host();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    if address.is_ok_and(|ip| ip.to_canonical().is_loopback())
        || host.eq_ignore_ascii_case("localhost")
    {
        return Ok(());
    }
    let why = format!("call this gateway localhost or by its loopback address, not {host}");
    Err(Exception::AccessControl(why))
}

impl User {
    fn new(client: Client, token: Option<String>) -> Arc<Self> {
        let (batches, datasets) = (Batches::new(client.clone()), LruCache::new(MAX_DATASETS));
        Arc::new(Self { client, batches: Arc::new(batches), token, datasets: Mutex::new(datasets) })
    }

    /// The user's token in Hadoop's form. Without one there is none, as in HDFS without security.
    pub fn delegation(&self, call: &Call) -> Option<Value> {
        let service = call.text("service").unwrap_or(call.host.as_str());
        let wrapped = delegation::wrap(self.client.user(), self.token.as_ref()?, service);
        Some(json!({ "urlString": wrapped }))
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
