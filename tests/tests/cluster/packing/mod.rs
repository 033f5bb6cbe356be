//! Filters, layouts and archives. The archives are made and read by the system's own tools.

mod damage;
mod export;
mod import;
mod layouts;
mod limits;
mod names;
mod zips;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use phdfs_client::{
    Archive, BlockFile, Client, Dataset, ErrorKind, Filter, PutOptions, Report, WriteOptions,
    staging::pack,
};
use phdfs_tests::{Cluster, contents};
use tempfile::TempDir;

/// Larger than a pile, and than what an import holds whole.
const LARGE: usize = (4 << 20) + 1000;

/// Contents by path. A directory's path ends in `/`.
type Tree = BTreeMap<String, Vec<u8>>;

/// A cluster, and a directory to run commands in.
struct Desk {
    client: Client,
    cluster: Cluster,
    dir: TempDir,
}

fn options() -> PutOptions {
    PutOptions::default().write(WriteOptions::default().replication(1))
}

fn overwriting() -> PutOptions {
    options().write(WriteOptions::default().replication(1).overwrite(true))
}

fn failures(report: &Report) -> Vec<String> {
    report.failures.iter().map(ToString::to_string).collect()
}

/// Expects one failure for each of `messages`.
#[track_caller]
fn assert_failures(report: &Report, messages: &[&str]) {
    let failures = failures(report);
    assert_eq!(failures.len(), messages.len(), "{failures:#?}");
    for message in messages {
        assert!(failures.iter().any(|f| f.contains(message)), "{message} in {failures:#?}");
    }
}

/// Each file's path, with its text after a `=`.
async fn files(dataset: &Dataset) -> String {
    let mut files = Vec::new();
    for path in (0..dataset.len()).map(|sample| dataset.key(sample)) {
        let text = String::from_utf8_lossy(&dataset.read(path).await.unwrap()).trim().to_owned();
        files.push(if text.is_empty() { path.to_owned() } else { format!("{path}={text}") });
    }
    files.join(" ")
}

/// Everything below `dir`, through symlinks.
fn walk(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| [walk(&path), vec![path]].concat()).collect()
}

impl Desk {
    async fn new() -> Self {
        let cluster = Cluster::start(1).await;
        Self { client: cluster.client().await, cluster, dir: tempfile::tempdir().unwrap() }
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.dir.path().join(relative)
    }

    fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), contents).unwrap();
    }

    /// Gives what `script` prints.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let mut bash = Command::new("bash");
        bash.args(["-euo", "pipefail", "-c", script]).current_dir(&self.dir);
        let output = bash.env("LC_ALL", "C.UTF-8").output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs `script` with the functions of `makers.py`.
    #[track_caller]
    fn python(&self, script: &str) {
        self.write("script.py", [include_str!("makers.py"), script].join("\n"));
        self.sh("python3 script.py");
    }

    /// Imports an archive and packs it, and expects the same of both. Gives the import's report
    /// and each file as `path=text`, or the message of a refusal, after which nothing may be left.
    async fn unpack(
        &self,
        archive: impl Fn() -> Archive,
        options: PutOptions,
    ) -> Result<(Report, String), String> {
        let name = format!("ds{}", fastrand::u64(..));
        let (target, dir) = (format!("/{name}"), self.path(&name));
        let url = format!("file://{}", dir.display());
        let imported = self.client.import([archive()], &target, options.clone()).await;
        let packed = pack([archive()], &dir, options.write(WriteOptions::default())).await;
        let copy = Dataset::open_staged(&url, Default::default()).await;
        let report = match imported {
            Ok(report) => report,
            Err(refusal) => {
                assert_eq!(packed.unwrap_err().to_string(), refusal.to_string());
                assert_eq!(
                    self.client.stat(&target).await.unwrap_err().kind(),
                    ErrorKind::NotFound
                );
                assert!(copy.is_err());
                return Err(refusal.to_string());
            }
        };
        assert_eq!(packed.unwrap().report.failures.len(), report.failures.len());
        let listing = files(&self.client.open(&target).await.unwrap()).await;
        assert_eq!(files(&copy.unwrap()).await, listing);
        Ok((report, listing))
    }

    /// The files of an archive that must be stored whole.
    async fn listing_of(&self, archive: &str) -> String {
        let (report, listing) = self.unpack(|| self.path(archive).into(), options()).await.unwrap();
        assert_failures(&report, &[]);
        listing
    }

    async fn refusal(&self, archive: &str) -> String {
        self.unpack(|| self.path(archive).into(), options()).await.expect_err(archive)
    }

    /// Fills `src` with awkward names and sizes.
    fn write_awkward_tree(&self) {
        let long = format!("{}/{}.jpg", "d".repeat(120), "é".repeat(100));
        for (seed, name) in (0..).zip(["a b/ c ", "日本/画像.png", ".hidden", "BZh", "a@b", &long])
        {
            self.write(&format!("src/{name}"), contents(seed, 511 + seed as usize));
        }
        self.sh("mkdir -p src/hollow/inside; touch src/empty; chmod 751 src/BZh");
    }

    async fn import(&self, archives: &[&str], target: &str, options: PutOptions) -> Report {
        let archives = archives.iter().map(|name| self.path(name));
        self.client.import(archives, target, options).await.unwrap()
    }

    fn local(&self, dir: &str) -> Tree {
        let entry = |path: PathBuf| {
            let name = path.strip_prefix(self.path(dir)).unwrap().to_str().unwrap();
            match path.is_dir() {
                true => (format!("{name}/"), Vec::new()),
                false => (name.to_owned(), fs::read(&path).unwrap()),
            }
        };
        walk(&self.path(dir)).into_iter().map(entry).collect()
    }

    async fn stored(&self, dir: &str) -> Tree {
        let mut tree = Tree::new();
        for entry in self.client.walk(dir).await.unwrap().collect().await.unwrap() {
            let name = &entry.path[dir.len() + 1..];
            match entry.is_dir {
                true => tree.insert(format!("{name}/"), Vec::new()),
                false => {
                    let contents = self.client.read_range(&entry.path, ..).await.unwrap();
                    tree.insert(name.to_owned(), contents.into())
                }
            };
        }
        tree
    }

    /// Each path below `dir`, with a file's text after a `=`.
    async fn listing(&self, dir: &str) -> String {
        let show = |(path, text): (String, Vec<u8>)| match text.is_empty() {
            true => path,
            false => format!("{path}={}", String::from_utf8_lossy(&text).trim()),
        };
        self.stored(dir).await.into_iter().map(show).collect::<Vec<_>>().join(" ")
    }

    async fn assert_stored(&self, dir: &str, local: &str) {
        let (stored, local) = (self.stored(dir).await, self.local(local));
        assert_eq!(Vec::from_iter(stored.keys()), Vec::from_iter(local.keys()), "in {dir}");
        local.iter().for_each(|(path, bytes)| assert!(stored[path] == *bytes, "{dir}/{path}"));
    }

    /// The paths in each pile of each block that was ever written for `dataset`.
    fn blocks(&self, dataset: &str) -> Vec<Vec<Vec<String>>> {
        let files = walk(self.cluster.dir()).into_iter();
        let files = files.filter(|path| path.extension().is_some_and(|e| e == "blk"));
        let blocks = files.map(|path| BlockFile::open(path).unwrap());
        let piles = |block: BlockFile| {
            block.piles().map(|pile| pile.unwrap().into_iter().map(|e| e.path).collect()).collect()
        };
        blocks.filter(|block| block.dataset() == dataset).map(piles).collect()
    }
}
