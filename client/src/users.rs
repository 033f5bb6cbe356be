//! Adding and revoking users, acting for one, and revoking certificates.

use std::{
    fs, io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use phdfs_common::{
    clock::Timestamp,
    config, durable,
    transport::{CertificateAuthority, Credentials, Identity, Role, TlsFiles},
    wire::{
        Refusal,
        access::{ListUsers, Token, UserChange, WhoAmI, check_user_name},
        change::Change,
        revocation::{ListRevocations, Revocation},
    },
};
use serde::Serialize;
use tokio::task::spawn_blocking;

use crate::{Client, Error, ErrorKind, Result, client::Shared, prefetch::GuessCache};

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

impl Client {
    /// Adds a user, or gives a revoked one a new key. Gives the path of their config.
    pub async fn add_user(&self, user: NewUser) -> Result<PathBuf> {
        check_user_name(&user.name)?;
        if self.0.role != Role::Admin {
            let what = "add users; it takes an admin".into();
            return Err(Refusal::Denied { user: self.user().into(), what }.into());
        }
        let (cluster, namenodes) = (self.0.cluster, self.0.config.namenodes.clone());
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
        match self.0.namenodes.submit(Change::User(change.await??)).await {
            Ok(_) => Ok(dir.join("client.toml")),
            // The user may have been added all the same, so the files are kept.
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
            Err(error) => {
                let _ = spawn_blocking(move || fs::remove_dir_all(dir)).await;
                Err(error)
            }
        }
    }

    /// Ends a user's certificate and token, at the namenodes and at all datanodes that are up. Their
    /// datasets stay.
    pub async fn revoke_user(&self, name: &str) -> Result<()> {
        let change = Change::User(UserChange::Revoke { name: name.to_owned() });
        self.0.namenodes.submit(change).await.map(drop)
    }

    /// Revokes the certificate in a PEM file, and all others for its key, for good. It may be an
    /// admin's, a node's or a user's, but not this client's own or that of the leading namenode.
    pub async fn revoke_certificate(&self, file: impl AsRef<Path>) -> Result<RevokedCertificate> {
        let path = file.as_ref().to_owned();
        let Identity { cluster, name, key, .. } =
            spawn_blocking(move || Identity::read(&path)).await??;
        if cluster != self.0.cluster {
            let what = format!("certificate {:?}", file.as_ref());
            return Err(Error::invalid(what, "it is another cluster's"));
        }
        let revocation = Revocation { key, name, time: Timestamp::now() };
        self.0.namenodes.submit(Change::Revoke(vec![revocation.clone()])).await?;
        Ok(revocation.into())
    }

    /// All revoked certificates, those of users too, oldest first.
    pub async fn revoked_certificates(&self) -> Result<Vec<RevokedCertificate>> {
        let mut revocations = self.0.namenodes.call(ListRevocations).await?;
        revocations.sort_by_key(|revocation| revocation.time);
        Ok(revocations.into_iter().map(Into::into).collect())
    }

    /// All users, revoked ones too, by name.
    pub async fn users(&self) -> Result<Vec<User>> {
        let mut users: Vec<User> = Vec::new();
        loop {
            let after = users.last().map(|user| user.name.clone());
            let page = self.0.namenodes.call(ListUsers { after }).await?;
            users.extend(page.rows.into_iter().map(|user| User {
                name: user.name,
                may_create: user.may_create,
                added: user.added.into(),
                revoked: user.revoked.map(Into::into),
            }));
            if page.is_last {
                return Ok(users);
            }
        }
    }

    /// The name in the client's certificate, or that of the user for whom it acts.
    pub fn user(&self) -> &str {
        &self.0.user
    }

    /// For a gateway, which must be an admin: a client with only the rights of the token's user.
    /// It shares this one's connections and caches no files, and the namenode checks the token
    /// with every call.
    pub async fn as_user(&self, token: &str) -> Result<Self> {
        let own = &*self.0;
        let namenodes = Arc::new(own.namenodes.as_user(Token(token.trim().to_owned())));
        let user = namenodes.call(WhoAmI).await?;
        let config = own.config.clone().guess_cache_size(0);
        let guesses = GuessCache::new(&config, namenodes.clone(), own.fetcher.clone());
        Ok(Self(Arc::new(Shared { config, user, namenodes, guesses, ..own.clone() })))
    }
}
