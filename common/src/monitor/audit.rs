//! The audit log: a line of JSON for each admin action and each refused caller.
//!
//! The file is opened for each line, so it can be rotated by renaming it.

use std::{
    collections::HashMap,
    io::{self, Write},
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use serde_json::json;

use crate::{
    durable,
    transport::{Identity, Role},
    wire::Refusal,
};

/// A caller's further refusals within the window are only counted, so that it cannot fill the disk.
const REFUSALS_PER_WINDOW: u64 = 100;
const WINDOW: Duration = Duration::from_secs(60);

/// Whom a line is about.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Actor<'a> {
    pub role: Role,
    pub name: &'a str,
    /// The id of the key that signed the S3 request.
    pub access_key: Option<&'a str>,
}

impl<'a> From<&'a Identity> for Actor<'a> {
    fn from(identity: &'a Identity) -> Self {
        Self { role: identity.role, name: &identity.name, access_key: None }
    }
}

/// A node's `audit.log`.
pub struct AuditLog {
    path: Arc<Path>,
    /// Each caller's window: when it began, and the refusals in it.
    windows: Mutex<HashMap<String, (Instant, u64)>>,
}

impl AuditLog {
    /// The log in `dir`.
    pub fn new(dir: &Path) -> Self {
        Self { path: dir.join("audit.log").into(), windows: Mutex::default() }
    }

    /// Notes an action, with the reason if it failed. The line is on disk when this returns.
    pub async fn action(&self, who: Actor<'_>, action: &str, failure: Option<&Refusal>) {
        let mut line = json!({ "event": "action", "action": action });
        if let Some(failure) = failure {
            line["failed"] = failure.to_string().into();
        }
        self.append(who, line, true).await;
    }

    /// Notes that a caller was not allowed to make a request.
    pub async fn refusal(&self, who: Actor<'_>, refusal: &Refusal) {
        let Some(unlogged) = self.admit(who.name, Instant::now()) else { return };
        let mut line = json!({ "event": "refusal", "reason": refusal.to_string() });
        if unlogged > 0 {
            line["earlier_unlogged"] = unlogged.into();
        }
        self.append(who, line, false).await;
    }

    /// If this refusal gets a line, the number before it that did not.
    fn admit(&self, name: &str, now: Instant) -> Option<u64> {
        let mut windows = self.windows.lock();
        let (began, refusals) = windows.entry(name.to_owned()).or_insert((now, 0));
        let mut unlogged = 0;
        if now.duration_since(*began) >= WINDOW {
            unlogged = refusals.saturating_sub(REFUSALS_PER_WINDOW);
            (*began, *refusals) = (now, 0);
        }
        *refusals += 1;
        (*refusals <= REFUSALS_PER_WINDOW).then_some(unlogged)
    }

    async fn append(&self, who: Actor<'_>, mut line: serde_json::Value, sync: bool) {
        line["time"] = humantime::format_rfc3339_millis(SystemTime::now()).to_string().into();
        (line["role"], line["name"]) = (who.role.as_str().into(), who.name.into());
        if let Some(id) = who.access_key {
            line["access_key"] = id.into();
        }
        let (path, line) = (self.path.clone(), format!("{line}\n"));
        let write = move || -> io::Result<()> {
            let mut file = durable::private_file().append(true).create(true).open(&path)?;
            file.write_all(line.as_bytes())?;
            if sync { file.sync_data() } else { Ok(()) }
        };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(write).await {
            tracing::error!("cannot write the audit log {:?}: {error}", self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_refusals_is_counted_and_silences_nobody_else() {
        let (log, now) = (AuditLog::new(Path::new("")), Instant::now());
        assert_eq!((0..250).filter_map(|_| log.admit("mallory", now)).count(), 100);
        assert_eq!(log.admit("alice", now), Some(0));
        assert_eq!(log.admit("mallory", now + WINDOW), Some(150));
    }
}
