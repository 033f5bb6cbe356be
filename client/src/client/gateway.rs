//! What only the S3 gateway needs. It may change in any version.

use std::sync::Arc;

use phdfs_common::{
    path::StorePath,
    stored::{Cause, DatasetRecord, FileRecord},
    transport::Role,
    wire::{
        Refusal,
        access::{FindAccessKeys, Proof},
    },
};

use crate::{
    Client, Result, StoredFile, WriteOptions, Writer, connection::Connection, prefetch::GuessCache,
};

/// The users of one gateway's access keys.
///
/// They share one cache of guesses. It gives out bytes only by pile and entry, which a user learns
/// from a lookup that the namenode has checked, so it shows nobody another's files.
pub struct KeyHolders {
    gateway: Connection,
    guesses: Arc<GuessCache>,
}

/// The user of one access key.
pub struct KeyHolder {
    /// It has only that user's rights, and the namenode checks the key with every call.
    pub client: Client,
    /// The key's secret.
    pub secret: String,
    guesses: Arc<GuessCache>,
}

impl KeyHolders {
    /// There are none unless `gateway` is an admin's.
    pub fn new(gateway: &Client) -> Option<Self> {
        let gateway = Some(gateway.connection.clone()).filter(|own| own.role == Role::Admin)?;
        Some(Self { guesses: GuessCache::new(&gateway, false), gateway })
    }

    /// The holder of the key with this id.
    pub async fn find(&self, id: &str) -> Result<KeyHolder> {
        let key = self.gateway.namenodes.call(FindAccessKeys::WithId(id.into())).await?.pop();
        let key = key.ok_or_else(|| Refusal::BadAccessKey(format!("{id:.80}")))?;
        let proof = Proof::AccessKey { id: key.id, user: key.user };
        let client = Client::on(self.gateway.as_user(proof).await?);
        Ok(KeyHolder { client, secret: key.secret, guesses: self.guesses.clone() })
    }
}

impl KeyHolder {
    /// The file whose `record` this user has just looked up at `path`.
    pub fn open(&self, path: StorePath, record: FileRecord) -> StoredFile {
        self.client.connection.fetcher.record(&path.tree, path.inner.as_str());
        let client = Client { guesses: self.guesses.clone(), ..self.client.clone() };
        StoredFile::new(client, path, record)
    }
}

#[doc(hidden)]
impl Client {
    /// The same client, all of whose changes have this cause.
    pub fn with_cause(&self, cause: Cause) -> Self {
        Self { connection: self.connection.with_cause(cause), ..self.clone() }
    }

    /// A writer to a dataset that is known to exist. It compresses only if `options` say so.
    pub fn writer_to(&self, dataset: DatasetRecord, options: &WriteOptions) -> Writer {
        let connection = self.connection.for_command(format!("write /{}", dataset.name));
        Writer::to_dataset(&connection, dataset, options)
    }
}
