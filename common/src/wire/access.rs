//! Users' tokens, and the grants that prove their rights to datanodes.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Peer, Refusal};
use crate::{
    clock::Timestamp,
    ids::{BlockId, DatasetId, random_u64},
    stored::{ADMIN, Fingerprint},
};

const MAX_USER_NAME_BYTES: usize = 64;

/// Refuses what cannot be a user's name. Capitals are out, so that no two names look alike.
pub fn check_user_name(name: &str) -> Result<(), Refusal> {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    // Those of nodes and admins, and what stands for no owner.
    let is_taken = [ADMIN, "none"].contains(&name)
        || ["namenode-", "datanode-"].iter().any(|role| name.starts_with(role));
    let is_valid = !is_taken
        && name.bytes().next().is_some_and(is_plain)
        && name.len() <= MAX_USER_NAME_BYTES
        && name.bytes().all(|byte| is_plain(byte) || b"._-".contains(&byte));
    is_valid.then_some(()).ok_or_else(|| Refusal::BadUserName(format!("{name:.80}")))
}

/// What a user shows to a gateway: the name, a dot, and a random secret.
#[derive(Clone, PartialEq, Serialize, Deserialize, derive_more::Debug)]
#[debug("Token")]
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

/// Comes before another request on the same stream, which then has only this user's rights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AsUser(pub Proof);

/// What a gateway was shown by the user whom it acts for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Proof {
    Token(Token),
    /// The gateway has checked a signature made with its secret.
    AccessKey {
        id: String,
        user: String,
    },
}

impl Proof {
    pub fn user(&self) -> &str {
        match self {
            Self::Token(token) => token.user(),
            Self::AccessKey { user, .. } => user,
        }
    }
}

/// Answered with those that are valid, secrets included.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FindAccessKeys {
    WithId(String),
    OfUser(String),
}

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
