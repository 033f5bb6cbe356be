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

use super::{
    batches::Batches,
    call::{Call, split_dataset},
    exception::{Exception, Result},
};

/// A dataset's settings go into every status, and are asked for again after this long.
const SETTINGS_LIFETIME: Duration = Duration::from_secs(5);
const MAX_DATASETS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

pub(super) struct Access(Arc<User>);

/// What the requests of one user share.
pub(super) struct User {
    pub client: Client,
    pub batches: Arc<Batches>,
    datasets: Mutex<LruCache<String, (Instant, Arc<DatasetInfo>)>>,
}

impl Access {
    /// Lets every program of this machine act as `client`.
    pub fn local(client: Client) -> Self {
        Self(User::new(client))
    }

    pub async fn admit(&self, head: &Parts, call: &Call) -> Result<Arc<User>> {
        refuse_web_pages(head, call)?;
        Ok(self.0.clone())
    }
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
    fn new(client: Client) -> Arc<Self> {
        let batches = Arc::new(Batches::new(client.clone()));
        Arc::new(Self { client, batches, datasets: Mutex::new(LruCache::new(MAX_DATASETS)) })
    }

    /// Where Hadoop's clients start relative paths.
    pub fn home(&self, call: &Call) -> String {
        format!("/user/{}", call.text("user.name").unwrap_or("phdfs"))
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
