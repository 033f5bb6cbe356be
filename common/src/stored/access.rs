//! Users, their rights, and revoked keys.

use std::{collections::BTreeMap, fmt};

use bytes::Bytes;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::clock::Timestamp;

/// Stands for every user in [`Access::rights`].
pub const EVERYONE: &str = "*";

/// Stands for the admins as the user of an access key.
pub const ADMIN: &str = "admin";

/// The SHA-256 of a public key, a token or a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        let mut hash = [0; 32];
        hash.copy_from_slice(digest(&SHA256, bytes).as_ref());
        Self(hash)
    }

    /// The first 64 bits.
    pub fn short(self) -> u64 {
        self.0[..8].iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UserRecord {
    pub name: String,
    /// Of the certificate's key, which stays when the certificate is renewed.
    pub key: Fingerprint,
    pub token: Fingerprint,
    pub may_create: bool,
    pub added: Timestamp,
    pub revoked: Option<Timestamp>,
}

/// A key that signs S3 requests. To check a signature takes the secret itself, and not its hash.
#[derive(Clone, PartialEq, Serialize, Deserialize, derive_more::Debug)]
pub struct AccessKeyRecord {
    pub id: String,
    #[debug(skip)]
    pub secret: String,
    pub user: String,
    /// The certificate key of the user, or of the admin who made it. It ends when that is revoked.
    pub holder: Fingerprint,
    pub added: Timestamp,
}

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Right {
    Read,
    Write,
    Own,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    /// Of [`Space::pile_bytes`](super::Space::pile_bytes).
    pub bytes: Option<u64>,
    pub files: Option<u64>,
}

/// Who may use a dataset besides admins, and how much it may hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub owner: Option<String>,
    /// Its readers and writers.
    pub rights: BTreeMap<String, Right>,
    pub quota: Quota,
}

impl Access {
    pub fn allows(&self, user: &str, right: Right) -> bool {
        self.owner.as_deref() == Some(user)
            || self.rights.get(user).max(self.rights.get(EVERYONE)) >= Some(&right)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AccessChange {
    Owner(Option<String>),
    Right { user: String, right: Option<Right> },
    QuotaBytes(Option<u64>),
    QuotaFiles(Option<u64>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum UserChange {
    /// A revoked user's name can be given again, with the rights that it had.
    Add {
        name: String,
        key: Fingerprint,
        token: Fingerprint,
        may_create: Option<bool>,
    },
    Revoke {
        name: String,
    },
    /// A user's own certificate key takes the place of its `holder`.
    AddKey(AccessKeyRecord),
}

/// A key that no node accepts any more, whichever certificate it comes with. It is never undone.
/// An access key is revoked in the same way, by the fingerprint of its id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revocation {
    pub key: Fingerprint,
    /// The name in the key's certificate.
    pub name: String,
    pub time: Timestamp,
}

impl Revocation {
    /// Sums up the keys of `sorted`, so that two nodes can compare lists without sending them.
    pub fn digest<'a>(sorted: impl IntoIterator<Item = &'a Self>) -> Fingerprint {
        let keys: Vec<_> = sorted.into_iter().map(|revocation| revocation.key).collect();
        Fingerprint::of(&crate::codec::encode(&keys))
    }
}

/// All that one namenode knew to be revoked at one time. It is signed so that a datanode can hand
/// it back to namenodes that have lost it, and cannot add to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RevocationList {
    /// In order of key.
    pub revocations: Vec<Revocation>,
    pub signed_at: Timestamp,
    /// The namenode's certificate.
    pub signer: Bytes,
    pub signature: Bytes,
}
