//! Who may ask, and with whose rights.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use axum::http::header;
use phdfs_client::{Client, ErrorKind};
use serde_json::{Value, json};

use super::{
    call::Call,
    delegation,
    exception::{Exception, Result},
};
use crate::shared::{
    peer_uid::peer_uid,
    users::{User, Users},
};

const GIVE_A_TOKEN: &str = "give a user's token as `Authorization: Bearer` or as `delegation=`";

pub(super) struct Access {
    users: Users,
    /// Present if the gateway listens on loopback with no TLS.
    local: Option<Local>,
}

struct Local {
    address: SocketAddr,
    /// Programs of the account that runs the gateway act as its own client. They could read its
    /// config anyway.
    owner: Arc<User>,
}

impl Access {
    /// `loopback` is the gateway's address if it has no TLS.
    pub fn new(gateway: Client, loopback: Option<SocketAddr>) -> Self {
        let local =
            loopback.map(|address| Local { address, owner: User::new(gateway.clone(), None) });
        Self { users: Users::new(gateway), local }
    }

    pub fn scheme(&self) -> &'static str {
        if self.local.is_some() { "http" } else { "https" }
    }

    pub async fn admit(&self, call: &Call, peer: SocketAddr) -> Result<Arc<User>> {
        if self.local.is_some() {
            refuse_web_pages(call)?;
        }
        let token = match (token(call), &self.local) {
            (Some(token), _) => token,
            (None, Some(local)) => return local.admit(peer),
            (None, None) => return Err(Exception::Security(GIVE_A_TOKEN.into())),
        };
        self.users.with_token(token).await.map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied if self.local.is_some() => Exception::AccessControl(
                format!("{error} (a gateway takes tokens only if it runs with an admin's config)"),
            ),
            _ => error.into(),
        })
    }
}

impl Local {
    /// Lets in a caller that has no token, if it is of the gateway's own account.
    fn admit(&self, peer: SocketAddr) -> Result<Arc<User>> {
        let own = rustix::process::geteuid().as_raw();
        let why = match peer_uid(peer, self.address) {
            Ok(uid) if uid == own => return Ok(self.owner.clone()),
            Ok(uid) => format!("the gateway runs as uid {own}, and the caller as uid {uid}"),
            Err(cause) => format!("the kernel does not tell which account is calling ({cause})"),
        };
        Err(Exception::Security(format!("{why}, so {GIVE_A_TOKEN}")))
    }
}

fn token(call: &Call) -> Option<String> {
    let bearer = || {
        let (scheme, token) =
            call.headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then_some(token)
    };
    let given = bearer().or(call.text("delegation"))?.trim();
    Some(delegation::unwrap(given).unwrap_or_else(|| given.to_owned()))
}

/// A page in this machine's browser can reach loopback too. The browser then says where the request
/// comes from, unless the page's own name was made to point here, which shows in the host.
fn refuse_web_pages(Call { host, headers, .. }: &Call) -> Result<()> {
    // Some HTTP libraries name the URL that redirected them.
    let own = format!("http://{host}/");
    let is_from_page = headers.contains_key(header::ORIGIN)
        || headers.get(header::REFERER).is_some_and(|r| !r.as_bytes().starts_with(own.as_bytes()))
        || headers.get("sec-fetch-site").is_some_and(|site| site != "none");
    if is_from_page {
        return Err(Exception::AccessControl("web pages may not use this gateway".into()));
    }
    let host = host.host();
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
    /// Where Hadoop's clients start relative paths.
    pub(super) fn home(&self, call: &Call) -> String {
        let claimed = call.text("user.name").filter(|_| self.token.is_none());
        format!("/user/{}", claimed.unwrap_or(self.client.user()))
    }

    /// The user's token in Hadoop's form. Without one there is none, as in HDFS without security.
    pub(super) fn delegation(&self, call: &Call) -> Option<Value> {
        let service = call.text("service").unwrap_or(call.host.as_str());
        let (token, has_tls) = (self.token.as_ref()?, call.scheme == "https");
        let wrapped = delegation::wrap(self.client.user(), token, service, has_tls);
        Some(json!({ "urlString": wrapped }))
    }
}
