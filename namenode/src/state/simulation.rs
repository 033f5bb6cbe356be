//! Random commands in virtual time, against a key space in memory. After each one, every count is
//! worked out again from the rows, and every held version is compared with what it was.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use phdfs_common::{
    clock::Timestamp,
    content_hash::ContentHash,
    ids::*,
    path::{InnerPath, Label, StorePath},
    wire::{change::*, *},
};

use super::{rows::*, tree::TreeReader, *};

type Memory = BTreeMap<Vec<u8>, Vec<u8>>;

impl View for Memory {
    fn get_raw(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.get(key).cloned())
    }

    fn scan(&self, prefix: &[u8], from: &[u8], visit: &mut Visit) -> Result<()> {
        for (key, value) in self.range(from.max(prefix).to_vec()..) {
            if !key.starts_with(prefix) || !visit(key, value)? {
                break;
            }
        }
        Ok(())
    }
}

type Listing = Vec<(String, Node)>;

struct World {
    memory: Memory,
    random: Rng,
    now: Timestamp,
    /// Allocated and not yet committed.
    uploads: Vec<(DatasetId, LeaseId, BlockId)>,
    held: BTreeMap<(DatasetId, u64), Listing>,
}

fn label(name: &str) -> Label {
    name.to_owned().try_into().unwrap()
}

impl World {
    fn rows<T: serde::de::DeserializeOwned>(&self, table: u8) -> Vec<(Vec<u8>, T)> {
        (&self.memory as &dyn View).list_all(&[table]).unwrap()
    }

    fn run(&mut self, action: Action) -> Result<Outcome> {
        let seconds = Duration::from_secs;
        self.now = self.now.after(seconds(self.random.u64(..3)));
        let (lease, pin_idle_after, pin_retention) = (seconds(10), seconds(10), seconds(30));
        let policy = Policy { default_replication: 1, lease, pin_idle_after, pin_retention };
        let (id, fresh) = (RequestId(self.random.u64(..)), self.random.u64(..));
        let command = Command { caller: String::new(), id, now: self.now, fresh, policy, action };
        let executed = execute(&self.memory, &command);
        assert!(
            !matches!(executed, Err(Refusal::Storage(_) | Refusal::Malformed(_))),
            "{executed:?}"
        );
        let (outcome, writes) = executed?;
        for (key, value) in writes {
            match value {
                Some(value) => self.memory.insert(key, value),
                None => self.memory.remove(&key),
            };
        }
        Ok(outcome)
    }

    fn change(&mut self, change: Change) -> Result<Outcome> {
        self.run(Action::Client(change))
    }

    fn inner_path(&mut self) -> InnerPath {
        let names = (0..self.random.usize(1..4)).map(|_| ["a", "a-", "b"][self.random.usize(..3)]);
        names.collect::<Vec<_>>().join("/").try_into().unwrap()
    }

    fn path(&mut self) -> StorePath {
        StorePath { tree: label("ds").into(), inner: self.inner_path() }
    }

    fn allocate(&mut self) -> Result<Outcome> {
        let ensured =
            self.change(Change::EnsureDataset { name: label("ds"), replication: None })?;
        let Outcome::Dataset { record, .. } = ensured else { panic!("{ensured:?}") };
        let (dataset, lease) = (record.current.dataset, LeaseId(self.random.u64(..)));
        let allocated =
            self.change(Change::Allocate { dataset, lease, starts_lease: true, avoid: vec![] })?;
        let Outcome::Allocated(Allocated { block, .. }) = allocated else {
            panic!("{allocated:?}")
        };
        self.uploads.push((dataset, lease, block));
        Ok(Outcome::Done)
    }

    fn commit(&mut self) -> Result<Outcome> {
        let (dataset, lease, id) = self.uploads.pop().ok_or(Refusal::Stopping)?;
        let (mut piles, mut files) = (Vec::new(), Vec::new());
        for _ in 0..2 {
            let (pile, is_awaited) = (PileId(self.random.u64(..)), self.random.u8(..4) == 0);
            piles.push(NewPile { id: pile, data_len: 30, entries: 3, next: pile, is_awaited });
            for entry in 0..3 {
                let (crc, written) = (self.random.u32(..2), self.now);
                let content = Content::Piled {
                    hash: Some(ContentHash::of(&crc.to_le_bytes())),
                    pieces: vec![Piece { pile, entry, len: 10, crc }],
                    group: 0..3,
                };
                let attributes = Attributes { mtime: written, mode: 0 };
                let record = FileRecord { size: 10, crc, attributes, written, content };
                let condition = [Condition::Absent, Condition::Overwrite][self.random.usize(..2)];
                files.push(NewFile { path: self.inner_path(), record, condition });
            }
        }
        let dirs = vec![(self.inner_path(), files[0].record.attributes)];
        let block = StoredBlock {
            id,
            lease,
            ends_lease: self.random.bool(),
            piles,
            replicas: vec![NodeId(1)],
        };
        let is_late = !self.memory.contains_key(&keys::lease(lease));
        let outcome =
            self.change(Change::Commit(Commit { dataset, block: Some(block), dirs, files }));
        assert!(!is_late || outcome.is_err());
        outcome
    }

    fn step(&mut self) -> Result<Outcome> {
        let (dataset, name) = (label("ds"), label(["s1", "s2"][self.random.usize(..2)]));
        let change = match self.random.u8(..41) {
            0..7 => return self.allocate(),
            7..14 => return self.commit(),
            14..20 => return self.run(Action::Sweep),
            20..23 => return self.run(Action::Expire),
            23..28 => Change::Rename { from: self.path(), to: self.path() },
            28..32 => Change::Delete { path: self.path(), recursive: true },
            32..34 => Change::CreateSnapshot { dataset, name },
            34..37 => Change::DeleteSnapshot { dataset, name },
            37..39 => {
                Change::Pin { tree: dataset.into(), version: None, resumable: self.random.bool() }
            }
            39 => Change::DropIdlePins { dataset },
            _ => Change::Delete { path: "/ds".parse().unwrap(), recursive: true },
        };
        self.change(change)
    }

    /// Walks in pages of `page` rows.
    fn list(&self, dataset: DatasetId, version: u64, page: usize) -> Listing {
        let tree = TreeReader { view: &self.memory, dataset, version };
        let mut rows = Listing::new();
        loop {
            let after = rows.last().map_or(String::new(), |(path, _)| path.clone());
            let mut visit = |path, node| {
                rows.push((path, node));
                !rows.len().is_multiple_of(page)
            };
            if tree.walk(ROOT_DIR, true, &after, &mut visit).unwrap() {
                assert!(rows.is_sorted_by(|a, b| a.0 < b.0));
                return rows;
            }
        }
    }

    fn check(&mut self) {
        for (_, Hold { version: Version { dataset, number, .. }, .. }) in self.rows(keys::HOLDS) {
            let page = self.random.usize(1..20);
            let rows = self.list(dataset, number, page);
            assert_eq!(self.held.entry((dataset, number)).or_insert_with(|| rows.clone()), &rows);
        }
        let mut refs = BTreeMap::<u64, (u32, u32)>::new();
        for (_, row) in self.rows::<Row>(keys::ROWS) {
            if let Body::File(file) = row.body {
                let (live, history) = refs.entry(file.pieces()[0].pile.0).or_default();
                *(if row.until.is_none() { live } else { history }) += 1;
            }
        }
        for (key, claim) in self.rows(keys::CLAIMS) {
            if let Claim::Pile { .. } = claim {
                refs.entry(keys::number(&key, 1)).or_default().0 += 1;
            }
        }
        let piles = self.rows::<PileRow>(keys::PILES);
        let counted =
            piles.iter().map(|(key, p)| (keys::number(key, 0), (p.live_refs, p.history_refs)));
        assert_eq!(counted.collect::<BTreeMap<_, _>>(), refs);
        for (_, pile) in &piles {
            assert!(self.memory.contains_key(&keys::block(pile.block)));
            assert!(!self.memory.contains_key(&keys::doomed(pile.block)));
        }
        let spaces: Vec<_> =
            self.rows::<DatasetRow>(keys::DATASETS).iter().map(|d| d.1.record.space).collect();
        let held = piles.iter().filter(|(_, pile)| pile.live_refs == 0).count() as u64;
        assert_eq!(spaces.iter().map(|space| space.piles).sum::<u64>(), piles.len() as u64);
        assert_eq!(spaces.iter().map(|space| space.held_bytes).sum::<u64>(), 30 * held);
    }
}

/// `PHDFS_SEEDS=10000` runs more, and `PHDFS_FIRST_SEED` others.
#[test]
fn held_versions_never_change_counts_stay_true_and_nothing_is_left_behind() {
    let setting = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    for seed in (setting("PHDFS_FIRST_SEED", 0)..).take(setting("PHDFS_SEEDS", 60) as usize) {
        println!("seed {seed}");
        let (memory, now, uploads, held) = Default::default();
        let mut world = World { memory, random: Rng::with_seed(seed), now, uploads, held };
        for _ in 0..100 {
            let _ = world.step();
            world.check();
        }
        for name in ["s1", "s2"] {
            let _ =
                world.change(Change::DeleteSnapshot { dataset: label("ds"), name: label(name) });
        }
        let _ = world.change(Change::Delete { path: "/ds".parse().unwrap(), recursive: true });
        world.now = world.now.after(Duration::from_secs(7200));
        world.run(Action::Expire).unwrap();
        while has_chores(&world.memory).unwrap() {
            world.run(Action::Sweep).unwrap();
        }
        let left =
            world.memory.keys().find(|key| ![keys::DATASETS, keys::DOOMED].contains(&key[0]));
        assert_eq!(left.map(|key| key.escape_ascii().to_string()), None);
    }
}

#[test]
fn a_snapshot_a_rename_and_a_removal_write_a_few_rows_however_many_files_there_are() {
    let (memory, now, uploads, held) = Default::default();
    let mut world = World { memory, random: Rng::with_seed(0), now, uploads, held };
    for n in 0..500 {
        let path = format!("/ds/top/{n}").parse().unwrap();
        world.change(Change::Mkdir { path, parents: true }).unwrap();
    }
    let path = |path: &str| path.parse().unwrap();
    for change in [
        Change::CreateSnapshot { dataset: label("ds"), name: label("v1") },
        Change::Rename { from: path("/ds/top"), to: path("/ds/moved") },
        Change::Delete { path: path("/ds/moved"), recursive: true },
    ] {
        let before = world.memory.clone();
        world.change(change).unwrap();
        let written = world.memory.iter().filter(|(key, value)| before.get(*key) != Some(value));
        assert!(written.count() < 10 && world.memory.len() + 10 > before.len());
    }
}
