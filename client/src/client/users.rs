//! Users, their certificates, and what they may do with a dataset.

use std::path::{Path, PathBuf};

use phdfs_common::{
    clock::Timestamp,
    stored::{AccessChange, Change, Fingerprint, Revocation, UserChange},
    transport::Identity,
    wire::{
        Refusal,
        access::{FindAccessKeys, ListUsers, Proof, Token},
        revocation::ListRevocations,
    },
};
use tokio::task::spawn_blocking;

use crate::{
    AccessKey, Client, Error, NewUser, Result, RevokedCertificate, Right, User, admin,
    paths::dataset_name,
};

impl Client {
    /// Adds a user, or gives a revoked one a new key. Gives the path of their config.
    pub async fn add_user(&self, user: NewUser) -> Result<PathBuf> {
        admin::add_user(&self.connection, user).await
    }

    /// Ends a user's certificate, token and access keys, at the namenodes and at all datanodes that are up. Their
    /// datasets stay.
    pub async fn revoke_user(&self, name: &str) -> Result<()> {
        self.submit(Change::User(UserChange::Revoke { name: name.to_owned() })).await
    }

    /// Makes a key with which S3 clients act as `user`. One for `admin` has all rights, and ends
    /// if this client's certificate is revoked. It takes an admin.
    pub async fn add_access_key(&self, user: &str) -> Result<AccessKey> {
        let key = admin::random_access_key(user, self.connection.key);
        self.submit(Change::User(UserChange::AddKey(key.clone()))).await?;
        Ok(key.into())
    }

    /// A user's access keys, oldest first. It takes an admin.
    pub async fn access_keys(&self, user: &str) -> Result<Vec<AccessKey>> {
        let mut keys = self.connection.namenodes.call(FindAccessKeys::OfUser(user.into())).await?;
        keys.sort_by_key(|key| key.added);
        Ok(keys.into_iter().map(Into::into).collect())
    }

    /// Ends one of a user's access keys for good, at all gateways. It takes an admin.
    pub async fn revoke_access_key(&self, user: &str, id: &str) -> Result<()> {
        if !self.access_keys(user).await?.iter().any(|key| key.id == id) {
            // What was given may be the secret, by mistake.
            return Err(Refusal::NotFound(format!("such an access key of {user}")).into());
        }
        let (key, name) = (Fingerprint::of(id.as_bytes()), id.to_owned());
        self.submit(Change::Revoke(vec![Revocation { key, name, time: Timestamp::now() }])).await
    }

    /// Revokes the certificate in a PEM file, and all others for its key, for good. It may be an
    /// admin's, a node's or a user's, but not this client's own or that of the leading namenode.
    pub async fn revoke_certificate(&self, file: impl AsRef<Path>) -> Result<RevokedCertificate> {
        let path = file.as_ref().to_owned();
        let Identity { cluster, name, key, .. } =
            spawn_blocking(move || Identity::read(&path)).await??;
        if cluster != self.connection.cluster {
            let what = format!("certificate {:?}", file.as_ref());
            return Err(Error::invalid(what, "it is another cluster's"));
        }
        let revocation = Revocation { key, name, time: Timestamp::now() };
        self.submit(Change::Revoke(vec![revocation.clone()])).await?;
        Ok(revocation.into())
    }

    /// All revoked certificates, those of users too, oldest first.
    pub async fn revoked_certificates(&self) -> Result<Vec<RevokedCertificate>> {
        let mut revocations = self.connection.namenodes.call(ListRevocations).await?;
        revocations.sort_by_key(|revocation| revocation.time);
        Ok(revocations.into_iter().map(Into::into).collect())
    }

    /// All users, revoked ones too, by name.
    pub async fn users(&self) -> Result<Vec<User>> {
        let mut users: Vec<User> = Vec::new();
        loop {
            let after = users.last().map(|user| user.name.clone());
            let page = self.connection.namenodes.call(ListUsers { after }).await?;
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
        &self.connection.user
    }

    /// For a gateway, which must be an admin: a client with only the rights of the token's user.
    /// It shares this one's connections and caches no files, and the namenode checks the token
    /// with every call.
    pub async fn as_user(&self, token: &str) -> Result<Self> {
        Ok(Self::on(self.connection.as_user(Proof::Token(Token(token.trim().to_owned()))).await?))
    }

    /// Gives a user this right in place of any other, or with `None` takes theirs away. It takes
    /// the dataset's owner or an admin.
    pub async fn set_right(&self, dataset: &str, user: &str, right: Option<Right>) -> Result<()> {
        let right = right.map(|right| match right {
            Right::Read => phdfs_common::stored::Right::Read,
            Right::Write => phdfs_common::stored::Right::Write,
        });
        self.set_access(dataset, AccessChange::Right { user: user.to_owned(), right }).await
    }

    /// Changes a dataset's owner. It takes an admin.
    pub async fn set_owner(&self, dataset: &str, user: Option<&str>) -> Result<()> {
        self.set_access(dataset, AccessChange::Owner(user.map(String::from))).await
    }

    /// Limits the bytes that a dataset takes on one replica. It takes an admin.
    pub async fn set_quota_bytes(&self, dataset: &str, bytes: Option<u64>) -> Result<()> {
        self.set_access(dataset, AccessChange::QuotaBytes(bytes)).await
    }

    /// Limits a dataset's files. It takes an admin.
    pub async fn set_quota_files(&self, dataset: &str, files: Option<u64>) -> Result<()> {
        self.set_access(dataset, AccessChange::QuotaFiles(files)).await
    }

    async fn set_access(&self, dataset: &str, change: AccessChange) -> Result<()> {
        let dataset = dataset_name(dataset)?;
        self.submit(Change::SetAccess { dataset, change }).await
    }
}
