//! Looking at and changing the tree: everything that moves no file bytes.

use phdfs_common::{
    clock::Timestamp,
    path::{Label, StorePath, names_dir},
    stored::{Attributes, Change, HistoryChange, Node},
    wire::{Refusal, change::Outcome},
};

use crate::{
    Client, DatasetInfo, Entry, Listing, Result, Usage, error::Detail, paths::dataset_name,
    write::check_replication,
};

impl Client {
    /// Makes a change after which this client must look up the paths in `dataset` again.
    async fn change_paths(&self, dataset: Label, change: Change) -> Result<()> {
        self.connection.change(&dataset, change).await.map(drop)
    }

    /// Describes a file or directory.
    pub async fn stat(&self, path: &str) -> Result<Entry> {
        let Some(path) = StorePath::parse_or_root(path)? else {
            let root = Node::Dir(Attributes { mtime: Timestamp(0), mode: 0o755 });
            return Ok(Entry::new("/".into(), &root));
        };
        Ok(Entry::new(path.to_string(), &self.connection.node(&path).await?))
    }

    /// Lists what is in a directory. A file lists as itself, and `/` as the datasets.
    pub async fn list(&self, path: &str) -> Result<Listing> {
        Listing::start(&self.connection, path, false).await
    }

    /// Lists everything below a directory.
    pub async fn walk(&self, path: &str) -> Result<Listing> {
        Listing::start(&self.connection, path, true).await
    }

    /// Counts what lies below a path.
    pub async fn usage(&self, path: &str) -> Result<Usage> {
        let mut usage = Usage::default();
        let mut entries = self.walk(path).await?;
        while let Some(entry) = entries.next().await.transpose()? {
            *(if entry.is_dir { &mut usage.dirs } else { &mut usage.files }) += 1;
            usage.bytes += entry.size;
            usage.stored_bytes += entry.stored_size;
        }
        Ok(usage)
    }

    /// Makes a directory, or at the top a dataset. Its parent must exist, and it must not.
    pub async fn create_dir(&self, path: &str) -> Result<()> {
        self.submit(Change::Mkdir { path: path.parse()?, parents: false }).await
    }

    /// Makes a directory and its parents, where they are missing.
    pub async fn create_dir_all(&self, path: &str) -> Result<()> {
        self.submit(Change::Mkdir { path: path.parse()?, parents: true }).await
    }

    /// Moves a file or directory within its dataset, or renames a dataset, in one step whatever
    /// its size. `to` must not exist.
    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        let (from, to): (StorePath, StorePath) = (from.parse()?, to.parse()?);
        let _change = self.connection.changes.count_on_drop(&to.tree.dataset);
        self.change_paths(from.tree.dataset.clone(), Change::Rename { from, to }).await
    }

    /// Deletes a file.
    pub async fn remove(&self, path: &str) -> Result<()> {
        self.delete(path, false, false).await
    }

    /// Removes a directory or a dataset, unless there is something in it.
    pub async fn remove_dir(&self, path: &str) -> Result<()> {
        let path: StorePath = path.parse()?;
        self.change_paths(path.tree.dataset.clone(), Change::RemoveDir { path }).await
    }

    /// Deletes a file, or a directory or dataset with everything in it, in one step. A path that
    /// ends in `/` deletes no file of that name.
    pub async fn remove_all(&self, path: &str) -> Result<()> {
        self.delete(path, true, false).await
    }

    /// Deletes a file, or with `recursive` anything, with no way back. What a snapshot or pin has
    /// stays for that. At the top it also frees the deleted datasets of that name.
    pub async fn purge(&self, path: &str, recursive: bool) -> Result<()> {
        self.delete(path, recursive, true).await
    }

    async fn delete(&self, typed: &str, recursive: bool, purges: bool) -> Result<()> {
        let path: StorePath = typed.parse()?;
        if names_dir(typed) && matches!(self.connection.node(&path).await, Ok(Node::File(_))) {
            return Err(Refusal::NotDirectory(path.to_string()).into());
        }
        let dataset = path.tree.dataset.clone();
        let change = match purges {
            true => Change::History(HistoryChange::Purge { path, recursive }),
            false => Change::Delete { path, recursive },
        };
        self.change_paths(dataset, change).await
    }

    /// Sets how many replicas a dataset's blocks have. The copying goes on in the background.
    pub async fn set_replication(&self, dataset: &str, replication: u8) -> Result<()> {
        let (dataset, replication) = (dataset_name(dataset)?, check_replication(replication)?);
        self.submit(Change::SetReplication { dataset, replication }).await
    }

    /// Keeps the dataset as it is now, to be read as `/dataset@name`, and gives that version.
    pub async fn create_snapshot(&self, dataset: &str, name: &str) -> Result<u64> {
        let (dataset, name) = (dataset_name(dataset)?, name.to_owned().try_into()?);
        match self.connection.namenodes.submit(Change::CreateSnapshot { dataset, name }).await? {
            Outcome::Version { version, .. } => Ok(version.number),
            _ => Err(Detail::Unexpected.into()),
        }
    }

    /// Deletes a snapshot. Readers that have it open are not disturbed.
    pub async fn delete_snapshot(&self, dataset: &str, name: &str) -> Result<()> {
        let (dataset, name) = (dataset_name(dataset)?, name.to_owned().try_into()?);
        self.change_paths(dataset.clone(), Change::DeleteSnapshot { dataset, name }).await
    }

    /// Ends the pins of versions that nobody is reading, so that their space can be freed.
    pub async fn drop_idle_pins(&self, dataset: &str) -> Result<()> {
        self.submit(Change::DropIdlePins { dataset: dataset_name(dataset)? }).await
    }

    /// Describes a dataset.
    pub async fn dataset_info(&self, dataset: &str) -> Result<DatasetInfo> {
        DatasetInfo::fetch(&self.connection, dataset).await
    }
}
