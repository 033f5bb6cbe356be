//! Users, their rights to datasets, and the grants that prove those to datanodes.

use std::{collections::BTreeMap, fmt};

use bytes::Bytes;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::{Peer, Refusal};
use crate::{
    clock::Timestamp,
    ids::{BlockId, DatasetId, random_u64},
};

/// Stands for every user in [`Access::rights`].
pub const EVERYONE: &str = "*";
const MAX_USER_NAME_BYTES: usize = 64;

/// Refuses what cannot be a user's name. Capitals are out, so that no two names look alike.
pub fn check_user_name(name: &str) -> Result<(), Refusal> {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    // Those of nodes and admins, and what stands for no owner.
    let is_taken = ["admin", "none"].contains(&name)
        || ["namenode-", "datanode-"].iter().any(|role| name.starts_with(role));
    let is_valid = !is_taken
        && name.bytes().next().is_some_and(is_plain)
        && name.len() <= MAX_USER_NAME_BYTES
        && name.bytes().all(|byte| is_plain(byte) || b"._-".contains(&byte));
    is_valid.then_some(()).ok_or_else(|| Refusal::BadUserName(format!("{name:.80}")))
}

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

/// What a user shows to a gateway: the name, a dot, and a random secret.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Token(pub String);

impl Token {
    pub fn random(user: &str) -> Self {
        Self(format!("{user}.{:016x}{:016x}", random_u64(), random_u64()))
    }

    pub fn user(&self) -> &str {
        self.0.rsplit_once('.').map_or("", |(user, _)| user)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(self.0.as_bytes())
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token")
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
}

/// Comes before another request on the same stream, which then has only this user's rights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AsUser(pub Token);

/// Answered with the caller's name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WhoAmI;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListUsers {
    pub after: Option<String>,
}

/// Asks for a grant to read a dataset's blocks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantRead(pub DatasetId);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Granted {
    pub grant: Grant,
    pub renew_every_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Permit {
    Read(DatasetId),
    Write { dataset: DatasetId, block: BlockId, pipeline: Vec<Peer> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    /// The only key that it is good for.
    pub holder: Fingerprint,
    pub permit: Permit,
    pub expires: Timestamp,
}

/// A namenode's word, which a datanode can check with nothing but the cluster's authority.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub terms: Terms,
    /// The namenode's certificate.
    pub signer: Bytes,
    pub signature: Bytes,
}
