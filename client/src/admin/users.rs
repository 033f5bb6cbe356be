//! Users, and the files that a new one is given.

use std::{
    fs, io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use phdfs_common::{
    clock::Timestamp,
    config, durable,
    ids::random_u64,
    stored::{AccessKeyRecord, Change, Fingerprint, Revocation, UserChange},
    transport::{CertificateAuthority, Credentials, Role, TlsFiles},
    wire::{
        Refusal,
        access::{Token, check_user_name},
    },
};
use serde::Serialize;
use tokio::task::spawn_blocking;

use crate::{Error, ErrorKind, Result, connection::Connection};

/// A user to add.
#[derive(Clone, Debug)]
pub struct NewUser {
    name: String,
    authority: PathBuf,
    dir: PathBuf,
    may_create: Option<bool>,
}

impl NewUser {
    /// `authority` is the directory that holds the cluster's `ca-key.pem`. `dir`, which must not
    /// exist, gets all that the user needs: `client.toml`, `tls/`, and a `token` for gateways.
    pub fn new(name: &str, authority: impl Into<PathBuf>, dir: impl Into<PathBuf>) -> Self {
        Self { name: name.into(), authority: authority.into(), dir: dir.into(), may_create: None }
    }

    /// Whether the user may create datasets, which then have no quota. The default is yes, or
    /// for a revoked user as before.
    pub fn may_create(self, may_create: bool) -> Self {
        Self { may_create: Some(may_create), ..self }
    }
}

/// A key that signs S3 requests.
#[derive(Clone, derive_more::Debug)]
#[non_exhaustive]
pub struct AccessKey {
    /// What S3 clients call the access key id.
    pub id: String,
    /// What they call the secret access key.
    #[debug(skip)]
    pub secret: String,
    /// When it was made.
    pub added: SystemTime,
}

impl From<AccessKeyRecord> for AccessKey {
    fn from(key: AccessKeyRecord) -> Self {
        Self { id: key.id, secret: key.secret, added: key.added.into() }
    }
}

/// Its id and secret have the lengths of Amazon's, which some clients insist on.
pub(crate) fn random_access_key(user: &str, holder: Fingerprint) -> AccessKeyRecord {
    let id = format!("PHDF{:016X}", random_u64());
    let secret = format!("{:016x}{:016x}{:08x}", random_u64(), random_u64(), random_u64() >> 32);
    AccessKeyRecord { id, secret, user: user.into(), holder, added: Timestamp::now() }
}

/// A user.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct User {
    /// The name.
    pub name: String,
    /// Whether they may create datasets.
    pub may_create: bool,
    /// When they were last added.
    pub added: SystemTime,
    /// When they were revoked, if they are.
    pub revoked: Option<SystemTime>,
}

/// A key that no node accepts, whichever certificate it comes with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RevokedCertificate {
    /// The name in the certificate.
    pub name: String,
    /// The SHA-256 of its public key, in hex.
    pub key: String,
    /// When it was revoked.
    pub revoked: SystemTime,
}

impl From<Revocation> for RevokedCertificate {
    fn from(Revocation { key, name, time }: Revocation) -> Self {
        Self { name, key: key.to_string(), revoked: time.into() }
    }
}

#[derive(Serialize)]
struct UserConfig {
    namenodes: Vec<String>,
    tls: TlsFiles,
}

/// Fills the user's directory, and gives what the namenodes must know of it.
fn write_files(
    user: &NewUser,
    authority: &CertificateAuthority,
    namenodes: Vec<String>,
) -> Result<UserChange> {
    let NewUser { name, dir, may_create, .. } = user.clone();
    let files = TlsFiles::in_dir(&dir.join("tls"));
    authority.issue(Role::User, &name, &files)?;
    let (token, token_path) = (Token::random(&name), dir.join("token"));
    let saved = durable::write(&token_path, format!("{}\n", token.0).as_bytes());
    saved.map_err(|cause| Error::local(token_path, cause))?;
    let tls = TlsFiles::in_dir(Path::new("tls"));
    config::save(&dir.join("client.toml"), &UserConfig { namenodes, tls })?;
    let key = Credentials::load(&files)?.identity().key;
    Ok(UserChange::Add { name, key, token: token.fingerprint(), may_create })
}

/// Writes a user's files, registers them, and gives the path of their config.
pub(crate) async fn add_user(connection: &Connection, user: NewUser) -> Result<PathBuf> {
    check_user_name(&user.name)?;
    if connection.role != Role::Admin {
        let what = "add users; it takes an admin".into();
        return Err(Refusal::Denied { user: connection.user.to_string(), what }.into());
    }
    let (cluster, namenodes) = (connection.cluster, connection.config.namenodes.clone());
    let dir = user.dir.clone();
    let change = spawn_blocking(move || {
        let authority = CertificateAuthority::open(&user.authority)?;
        if authority.cluster() != cluster {
            let what = format!("authority {:?}", user.authority);
            return Err(Error::invalid(what, "it is another cluster's"));
        }
        if user.dir.exists() {
            let what = format!("directory {:?}", user.dir);
            return Err(Error::invalid(
                what,
                "it exists, and is never overwritten; name a new one",
            ));
        }
        let parent = user.dir.parent().filter(|parent| !parent.as_os_str().is_empty());
        let made: io::Result<()> = parent.map_or(Ok(()), durable::create_dir_all);
        made.and_then(|()| fs::DirBuilder::new().mode(0o700).create(&user.dir))
            .map_err(|cause| Error::local(&user.dir, cause))?;
        write_files(&user, &authority, namenodes)
    });
    match connection.namenodes.submit(Change::User(change.await??)).await {
        Ok(_) => Ok(dir.join("client.toml")),
        // The user may have been added all the same, so the files are kept.
        Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
        Err(error) => {
            let _ = spawn_blocking(move || fs::remove_dir_all(dir)).await;
            Err(error)
        }
    }
}
