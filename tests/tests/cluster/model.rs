//! Random operations against a cluster and against a map in memory, which must agree.

use std::{collections::BTreeMap, fs, time::Duration};

use fastrand::Rng;
use phdfs_client::{
    Client, Dataset, ErrorKind, ErrorKind::*, FileChange, SyncOptions, WriteOptions,
};
use phdfs_namenode::Timing;
use phdfs_tests::{Cluster, contents, quick_timing, wait_until};

/// Chosen so that bytewise order of paths differs from order of names: `a-` < `a/` < `a0`.
const NAMES: [&str; 4] = ["a", "a-", "a0", "é"];
const SNAPSHOTS: [&str; 3] = ["s1", "s2", "s3"];
const PILE_BYTES: usize = 4096;

/// Paths below the dataset. A directory has no contents.
#[derive(Clone, Default)]
struct Tree(BTreeMap<String, Option<Vec<u8>>>);

type Outcome = Result<(), ErrorKind>;

fn is_within(path: &str, dir: &str) -> bool {
    path.strip_prefix(dir).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Tree {
    fn is_file(&self, path: &str) -> bool {
        matches!(self.0.get(path), Some(Some(_)))
    }

    fn make_dirs(&mut self, path: &str) -> Outcome {
        let ends = path.match_indices('/').map(|(end, _)| end).chain([path.len()]);
        for dir in ends.map(|end| &path[..end]).filter(|dir| !dir.is_empty()) {
            if self.0.entry(dir.into()).or_default().is_some() {
                return Err(NotDirectory);
            }
        }
        Ok(())
    }

    fn write(&mut self, path: &str, bytes: &[u8], overwrite: bool) -> Outcome {
        self.make_dirs(path.rsplit_once('/').map_or("", |(parent, _)| parent))?;
        match self.0.get(path) {
            Some(None) => return Err(IsDirectory),
            Some(Some(old)) if !overwrite && old != bytes => return Err(AlreadyExists),
            _ => self.0.insert(path.into(), Some(bytes.into())),
        };
        Ok(())
    }

    fn check_vacant(&self, path: &str) -> Outcome {
        match path.rsplit_once('/') {
            Some((parent, _)) if self.is_file(parent) => Err(NotDirectory),
            Some((parent, _)) if !self.0.contains_key(parent) => Err(NotFound),
            _ if self.0.contains_key(path) => Err(AlreadyExists),
            _ => Ok(()),
        }
    }

    fn rename(&mut self, from: &str, to: &str) -> Outcome {
        self.0.get(from).ok_or(NotFound)?;
        self.check_vacant(to)?;
        if is_within(to, from) {
            return Err(InvalidInput);
        }
        let moved: Vec<_> = self.0.extract_if(.., |path, _| is_within(path, from)).collect();
        self.0.extend(moved.into_iter().map(|(path, node)| (path.replacen(from, to, 1), node)));
        Ok(())
    }

    fn remove(&mut self, path: &str, recursive: bool) -> Outcome {
        if self.0.get(path).ok_or(NotFound)?.is_none() && !recursive {
            return Err(IsDirectory);
        }
        self.0.retain(|other, _| !is_within(other, path));
        Ok(())
    }

    /// What is at or below `from`, as if that were at `to`.
    fn part(&self, from: &str, to: &str) -> Vec<(String, Option<Vec<u8>>)> {
        let within = self.0.iter().filter(|(path, _)| is_within(path, from));
        within.map(|(path, node)| (path.replacen(from, to, 1), node.clone())).collect()
    }

    /// Adds each of `items` that no file or directory is in the way of, and says whether all were.
    fn add_all(&mut self, items: Vec<(String, Option<Vec<u8>>)>) -> bool {
        let add = |(path, node): (String, Option<Vec<u8>>)| match node {
            Some(bytes) => self.write(&path, &bytes, true),
            None => self.make_dirs(&path),
        };
        items.into_iter().map(add).filter(Result::is_err).count() == 0
    }

    fn changes_to(&self, later: &Self) -> Vec<(String, FileChange)> {
        let (old, new): (BTreeMap<_, _>, BTreeMap<_, _>) =
            (self.files().collect(), later.files().collect());
        let change = |path| match (old.get(path), new.get(path)) {
            (None, _) => Some(FileChange::Added),
            (_, None) => Some(FileChange::Removed),
            (a, b) => (a != b).then_some(FileChange::Changed),
        };
        let paths =
            old.keys().chain(new.keys()).filter_map(|path| Some(((*path).clone(), change(path)?)));
        paths.collect::<BTreeMap<_, _>>().into_iter().collect()
    }

    fn files(&self) -> impl Iterator<Item = (&String, &Vec<u8>)> {
        self.0.iter().filter_map(|(path, node)| Some((path, node.as_ref()?)))
    }

    async fn assert_is_at(&self, client: &Client, root: &str) {
        let mark = |path: &str, is_dir| format!("{path}{}", if is_dir { "/" } else { "" });
        let mut expected: Vec<_> = self
            .0
            .iter()
            .map(|(path, node)| mark(&format!("{root}/{path}"), node.is_none()))
            .collect();
        expected.sort();
        let listed = client.walk(root).await.unwrap().collect().await.unwrap();
        let listed: Vec<_> = listed.iter().map(|entry| mark(&entry.path, entry.is_dir)).collect();
        assert_eq!(listed, expected);
        for (path, bytes) in self.files() {
            assert!(
                client.read(&format!("{root}/{path}")).await.unwrap() == *bytes,
                "{root}/{path}"
            );
        }
    }

    async fn assert_is_in(&self, dataset: &Dataset) {
        let read = dataset.read_files(0..dataset.len()).collect().await.unwrap();
        assert!((0..dataset.len()).map(|n| dataset.key(n)).eq(self.files().map(|(path, _)| path)));
        assert!(read.iter().eq(self.files().map(|(_, bytes)| bytes)));
    }
}

struct Run {
    client: Client,
    random: Rng,
    root: String,
    tree: Tree,
    snapshots: BTreeMap<&'static str, Tree>,
    open: Vec<(Dataset, Tree)>,
    versions: BTreeMap<u64, Tree>,
}

impl Run {
    fn new_path(&mut self) -> String {
        let names = (0..self.random.usize(1..=3)).map(|_| NAMES[self.random.usize(..NAMES.len())]);
        names.collect::<Vec<_>>().join("/")
    }

    /// Usually a path that exists.
    fn old_path(&mut self) -> String {
        let known = self.tree.0.keys().nth(self.random.usize(..=self.tree.0.len())).cloned();
        known.unwrap_or_else(|| self.new_path())
    }

    async fn write_batch(&mut self) {
        let overwrite = self.random.bool();
        let options = WriteOptions::default().pile_bytes(PILE_BYTES).block_bytes(3 * PILE_BYTES);
        let mut writer =
            self.client.writer(&self.root, options.overwrite(overwrite)).await.unwrap();
        let mut refusals = Vec::new();
        for _ in 0..self.random.usize(1..6) {
            let len = [0, 10, 1500, PILE_BYTES, 4 * PILE_BYTES + 1][self.random.usize(..5)];
            let (path, bytes) = (self.new_path(), contents(self.random.u64(..2), len));
            writer.add(&path, &bytes).await.unwrap();
            refusals.extend(self.tree.write(&path, &bytes, overwrite).err());
        }
        let failures = writer.finish().await.unwrap().failures;
        assert!(failures.iter().map(|error| error.kind()).eq(refusals), "{failures:?}");
    }

    /// Makes the dataset a few random files, through a local folder.
    async fn sync(&mut self) {
        let (dir, mut tree) = (tempfile::tempdir().unwrap(), Tree::default());
        for _ in 0..self.random.usize(1..12) {
            let (path, bytes) = (self.old_path(), contents(self.random.u64(..2), 1500));
            if tree.write(&path, &bytes, true).is_ok() {
                fs::create_dir_all(dir.path().join(&path).parent().unwrap()).unwrap();
                fs::write(dir.path().join(path), bytes).unwrap();
            }
        }
        let options = SyncOptions::default().delete(true).checksum(true);
        let synced = self.client.sync(dir.path().to_str().unwrap(), &self.root, options).await;
        synced.unwrap().into_result().unwrap();
        self.tree = tree;
    }

    async fn history_step(&mut self) {
        let (old, new, client) = (self.old_path(), self.new_path(), self.client.clone());
        let (root, kind) = (self.root.clone(), self.random.usize(..10));
        let (&version, then) = self.random.choice(&self.versions).unwrap();
        let (then, whole) = (then.clone(), |path: &str| format!("{root}/{path}"));
        match kind {
            0 | 1 => self.sync().await,
            2 | 3 if self.tree.0.contains_key(&old) && !is_within(&new, &old) => {
                let copied = client.copy([(whole(&old), whole(&new))], Default::default()).await;
                let is_whole = self.tree.add_all(self.tree.part(&old, &new));
                assert_eq!(copied.unwrap().failures.is_empty(), is_whole, "{old} {new}");
            }
            4 => {
                client.restore(&root, Some(version)).await.unwrap().into_result().unwrap();
                self.tree = then;
            }
            5 if self.tree.0.contains_key(&old) => {
                client.remove_all(&whole(&old)).await.unwrap();
                client.undelete(&whole(&old)).await.unwrap().into_result().unwrap();
            }
            6 if self.snapshots.is_empty() && self.tree.files().next().is_some() => {
                client.remove_all(&root).await.unwrap();
                client.undelete(&root).await.unwrap().into_result().unwrap();
            }
            7 => drop(client.compact(&root, Default::default()).await.unwrap()),
            _ => {
                let found = client.diff(&format!("{root}@{version}"), &root, false).await.unwrap();
                let found: Vec<_> = found.into_iter().map(|one| (one.path, one.change)).collect();
                assert_eq!(found, then.changes_to(&self.tree));
            }
        }
    }

    async fn step(&mut self) {
        let version = self.client.dataset_info(&self.root).await.unwrap().version;
        self.versions.insert(version, self.tree.clone());
        if self.random.usize(..3) == 0 {
            return self.history_step().await;
        }
        let (old, new) = (self.old_path(), self.new_path());
        let (old_whole, new_whole) =
            (format!("{}/{old}", self.root), format!("{}/{new}", self.root));
        let name = SNAPSHOTS[self.random.usize(..SNAPSHOTS.len())];
        let client = self.client.clone();
        let (actual, expected) = match self.random.usize(..12) {
            0..=2 => return self.write_batch().await,
            3 => (client.create_dir_all(&new_whole).await, self.tree.make_dirs(&new)),
            4 => {
                let expected =
                    self.tree.check_vacant(&new).and_then(|()| self.tree.make_dirs(&new));
                (client.create_dir(&new_whole).await, expected)
            }
            5 | 6 => (client.rename(&old_whole, &new_whole).await, self.tree.rename(&old, &new)),
            7 => (client.remove(&old_whole).await, self.tree.remove(&old, false)),
            8 => (client.remove_all(&old_whole).await, self.tree.remove(&old, true)),
            9 => {
                let expected = self.snapshots.get(name).map_or(Ok(()), |_| Err(AlreadyExists));
                self.snapshots.entry(name).or_insert_with(|| self.tree.clone());
                (client.create_snapshot(&self.root, name).await.map(drop), expected)
            }
            10 => {
                let expected = self.snapshots.remove(name).map(drop).ok_or(NotFound);
                (client.delete_snapshot(&self.root, name).await, expected)
            }
            _ => {
                let (path, tree) = match self.snapshots.get(name) {
                    Some(tree) => (format!("{}@{name}", self.root), tree),
                    None => (self.root.clone(), &self.tree),
                };
                self.open.truncate(2);
                return self.open.insert(0, (client.open(&path).await.unwrap(), tree.clone()));
            }
        };
        assert_eq!(actual.map_err(|error| error.kind()), expected, "{old} {new} {name}");
    }

    async fn check(&self) {
        self.tree.assert_is_at(&self.client, &self.root).await;
        for (name, tree) in &self.snapshots {
            tree.assert_is_at(&self.client, &format!("{}@{name}", self.root)).await;
        }
        for (dataset, tree) in &self.open {
            tree.assert_is_in(dataset).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn random_operations_agree_with_the_model_and_deleting_everything_frees_every_block() {
    let mut cluster =
        Cluster::start_with(1, 1, Timing { undo: Duration::from_secs(3600), ..quick_timing() })
            .await;
    for seed in 0..4 {
        println!("seed {seed}");
        let (client, root) = (cluster.client().await, format!("/seed-{seed}"));
        client.create_dir(&root).await.unwrap();
        let (tree, snapshots, open, versions) = Default::default();
        let mut run =
            Run { client, random: Rng::with_seed(seed), root, tree, snapshots, open, versions };
        for step in 1..=150 {
            run.step().await;
            if (seed, step) == (0, 100) {
                cluster.stop_all().await;
                cluster.start_all().await;
            }
            if step % 10 == 0 {
                run.check().await;
            }
        }
        for name in run.snapshots.keys() {
            run.client.delete_snapshot(&run.root, name).await.unwrap();
        }
        run.client.set_undo(&run.root, Some(Duration::from_secs(1))).await.unwrap();
        run.client.remove_all(&run.root).await.unwrap();
        for (dataset, tree) in &run.open {
            tree.assert_is_in(dataset).await;
        }
    }
    let client = cluster.client().await;
    wait_until("every block is gone", async || cluster.replicas() == 0).await;
    assert_eq!(client.status().await.unwrap().piles, 0);
}
