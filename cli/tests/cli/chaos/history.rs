//! Datasets that are synced, copied, compacted, deleted and brought back. Wherever a fault stops
//! that, each must be wholly as it was before its last step or after it.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use fastrand::Rng;
use phdfs_client::{Client, ErrorKind, Report, Result, SyncOptions};

use super::eventually;
use crate::harness::{contents, write_tree};

type Files = BTreeMap<String, Vec<u8>>;

/// Each dataset, with the states that it may be in.
#[derive(Default)]
pub struct Histories(Mutex<BTreeMap<String, [Files; 2]>>);

async fn read(client: &Client, dataset: &str) -> Result<Files> {
    let entries = match client.walk(dataset).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Files::new()),
        listing => listing?.collect().await?,
    };
    let mut files = Files::new();
    for file in entries.into_iter().filter(|entry| !entry.is_dir) {
        files.insert(file.path[dataset.len() + 1..].into(), client.read(&file.path).await?.into());
    }
    Ok(files)
}

impl Histories {
    async fn step(
        &self,
        dataset: &str,
        after: &Files,
        change: impl Future<Output = Result<Report>>,
    ) -> Result<()> {
        self.0.lock().unwrap().entry(dataset.into()).or_default()[1] = after.clone();
        change.await?.into_result()?;
        self.0.lock().unwrap().insert(dataset.into(), [after.clone(), after.clone()]);
        Ok(())
    }

    pub async fn play(&self, client: &Client, random: &mut Rng) -> Result<bool> {
        let dataset = &format!("/history-{:x}", random.u64(..));
        let mut files = |names: std::ops::Range<u64>| -> Files {
            names
                .map(|name| {
                    (
                        format!("d{}/{name}", name % 2),
                        contents(random.u64(..), 900 + random.usize(..900)),
                    )
                })
                .collect()
        };
        let (first, second) = (files(0..6), files(3..9));
        let sync = async |files: &Files| {
            let dir = tempfile::tempdir().unwrap();
            write_tree(dir.path(), files);
            let options = SyncOptions::default().delete(true).checksum(true);
            client.sync(dir.path().to_str().unwrap(), dataset, options).await
        };
        let remove = async |path: &str| client.remove_all(path).await.map(|()| Report::default());
        let steps = async {
            self.step(dataset, &first, sync(&first)).await?;
            client.set_undo(dataset, Some(Duration::from_secs(3600))).await?;
            let version = client.dataset_info(dataset).await?.version;
            self.step(dataset, &second, sync(&second)).await?;
            client.create_snapshot(dataset, "second").await?;
            let _ = client.compact(dataset, Default::default()).await?;
            self.step(dataset, &first, client.restore(dataset, Some(version))).await?;
            let mut both = first.clone();
            both.extend(second.iter().map(|(path, bytes)| (format!("copy/{path}"), bytes.clone())));
            let pair = (format!("{dataset}@second"), format!("{dataset}/copy"));
            self.step(dataset, &both, client.copy([pair.clone()], Default::default())).await?;
            client.delete_snapshot(dataset, "second").await?;
            self.step(dataset, &first, remove(&pair.1)).await?;
            self.step(dataset, &both, client.undelete(&pair.1)).await?;
            self.step(dataset, &Files::new(), remove(dataset)).await?;
            self.step(dataset, &both, client.undelete(dataset)).await
        };
        match steps.await {
            // A pin may run out while the namenodes are away, and a replica may be damaged.
            Err(error)
                if error.to_string().contains("has no version")
                    || error.kind() == ErrorKind::Corrupt =>
            {
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    /// Checks every dataset, deletes it, and waits until undo has let all of them go.
    pub async fn check_and_free(&self, client: &Client) {
        let all = self.0.lock().unwrap().clone();
        for (dataset, states) in all {
            let found = eventually(async || Ok(read(client, &dataset).await?)).await;
            assert!(states.contains(&found), "{dataset} has {:?}", found.keys());
            eventually(async || {
                let _ = client.undelete(&dataset).await;
                let _ = client.delete_snapshot(&dataset, "second").await;
                let _ = client.set_undo(&dataset, None).await;
                let _ = client.remove_all(&dataset).await;
                let is_gone = client
                    .stat(&dataset)
                    .await
                    .is_err_and(|error| error.kind() == ErrorKind::NotFound);
                anyhow::ensure!(is_gone, "{dataset} is still there");
                Ok(())
            })
            .await;
        }
        eventually(async || {
            anyhow::ensure!(client.deleted_datasets().await?.is_empty(), "undo has not ended");
            Ok(())
        })
        .await;
    }
}
