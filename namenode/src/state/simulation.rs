//! Random commands in virtual time, against a key space in memory. After each one, every count is
//! worked out again from the rows, and every held version is compared with what it was.

mod arbitrary;
mod changes;
mod history;

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use phdfs_common::{
    clock::Timestamp,
    content_hash::ContentHash,
    ids::*,
    path::{InnerPath, Label, StorePath},
    stored::*,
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
    recent: parking_lot::Mutex<crate::recent_changes::RecentChanges>,
    random: Rng,
    now: Timestamp,
    /// Allocated and not yet committed.
    uploads: Vec<(DatasetId, LeaseId, BlockId)>,
    /// By dataset, version and stamp.
    held: BTreeMap<(DatasetId, u64, u64), Listing>,
    /// What each version had when it was current.
    past: BTreeMap<(DatasetId, u64), Listing>,
    /// With none, changes are made as 0.1.0 logged them.
    undo: Option<Duration>,
    operation: Option<Operation>,
}

fn label(name: &str) -> Label {
    name.to_owned().try_into().unwrap()
}

/// `PHDFS_SEEDS=10000` runs more than `usual`, and `PHDFS_FIRST_SEED` others.
fn seeds(usual: u64) -> impl Iterator<Item = u64> {
    let setting = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    (setting("PHDFS_FIRST_SEED", 0)..).take(setting("PHDFS_SEEDS", usual) as usize)
}

impl World {
    fn new(seed: u64) -> Self {
        let (memory, recent, now, uploads, held, past, operation) = Default::default();
        let undo = [None, Some(0), Some(40), Some(400)][seed as usize % 4].map(Duration::from_secs);
        Self {
            memory,
            recent,
            random: Rng::with_seed(seed),
            now,
            uploads,
            held,
            past,
            undo,
            operation,
        }
    }

    fn rows<T: serde::de::DeserializeOwned>(&self, table: u8) -> Vec<(Vec<u8>, T)> {
        (&self.memory as &dyn View).list_all(&[table]).unwrap()
    }

    /// Applies a command that is well formed.
    fn run(&mut self, action: Action) -> Result<Outcome> {
        let outcome = self.run_any(action);
        assert!(!matches!(outcome, Err(Refusal::Malformed(_))), "{outcome:?}");
        outcome
    }

    fn run_any(&mut self, action: Action) -> Result<Outcome> {
        let seconds = Duration::from_secs;
        self.now = self.now.after(seconds(self.random.u64(..3)));
        let (lease, pin_idle_after, pin_retention) = (seconds(10), seconds(10), seconds(30));
        let policy = Policy { default_replication: 1, lease, pin_idle_after, pin_retention };
        let (id, fresh) = (RequestId(self.random.u64(..)), self.random.u64(..));
        let command = Command { caller: String::new(), id, now: self.now, fresh, policy, action };
        let executed = execute(&self.memory, &command);
        assert!(!matches!(executed, Err(Refusal::Storage(_))), "{executed:?} from {command:?}");
        let (outcome, writes) = executed?;
        self.recent.lock().follow(&self.memory, &writes).unwrap();
        for (key, value) in writes {
            match value {
                Some(value) => self.memory.insert(key, value),
                None => self.memory.remove(&key),
            };
        }
        Ok(outcome)
    }

    fn change(&mut self, change: Change) -> Result<Outcome> {
        self.run(self.action(change))
    }

    fn action(&self, change: Change) -> Action {
        let Some(undo) = self.undo else { return Action::Client(change) };
        let cause = Cause { command: 1, summary: String::new(), operation: self.operation.clone() };
        Action::Logged(Logged { change, is_user: false, cause, undo }.into())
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

    /// The piles of a block, and files that fill them.
    fn new_piles(&mut self) -> (Vec<NewPile>, Vec<NewFile>) {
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
                    object: None,
                    compression: Vec::new(),
                };
                let attributes = Attributes { mtime: written, mode: 0 };
                let record = FileRecord { size: 10, crc, attributes, written, content };
                let condition = [Condition::Absent, Condition::Overwrite][self.random.usize(..2)];
                files.push(NewFile { path: self.inner_path(), record, condition });
            }
        }
        (piles, files)
    }

    fn commit(&mut self) -> Result<Outcome> {
        let (dataset, lease, id) = self.uploads.pop().ok_or(Refusal::Stopping)?;
        let (piles, files) = self.new_piles();
        let dirs = vec![(self.inner_path(), files[0].record.attributes)];
        let block = StoredBlock {
            id,
            lease,
            ends_lease: self.random.bool(),
            piles,
            replicas: vec![NodeId(1), NodeId(2)],
        };
        let is_late = !self.memory.contains_key(&keys::lease(lease));
        let outcome =
            self.change(Change::Commit(Commit { dataset, block: Some(block), dirs, files }));
        assert!(!is_late || outcome.is_err());
        outcome
    }

    fn step(&mut self) -> Result<Outcome> {
        let (dataset, name) = (label("ds"), label(["s1", "s2"][self.random.usize(..2)]));
        if self.undo.is_some() && self.random.u8(..3) == 0 {
            return self.history_step();
        }
        let change = match self.random.u8(..41) {
            0..7 => return self.allocate(),
            7..14 => return self.commit(),
            14..20 => return self.run(Action::Sweep).and(self.run(Action::ForgetDeleted)),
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
        let tree = TreeReader { view: &self.memory, dataset, version, root: ROOT_DIR };
        let mut rows = Listing::new();
        loop {
            let after = rows.last().map_or(String::new(), |(path, _)| path.clone());
            let mut visit = |path: &str, node: &[u8]| {
                rows.push((path.to_owned(), decode(node)?));
                Ok(!rows.len().is_multiple_of(page))
            };
            if tree.walk(ROOT_DIR, true, &after, &mut visit).unwrap() {
                assert!(rows.is_sorted_by(|a, b| a.0 < b.0));
                return rows;
            }
        }
    }

    /// Lets every lease and pin run out, and sweeps up.
    fn finish_chores(&mut self) {
        // The end of a pin or a draft lets more expire.
        for _ in 0..2 {
            self.now = self.now.after(Duration::from_secs(7200));
            self.run(Action::Expire).unwrap();
            self.sweep_up();
        }
    }

    fn sweep_up(&mut self) {
        while has_chores(&self.memory).unwrap() {
            self.run(Action::Sweep).unwrap();
        }
    }

    fn check(&mut self) {
        self.check_held_versions();
        self.check_references();
        self.check_blocks();
        self.check_datasets();
    }

    fn check_held_versions(&mut self) {
        for (_, Hold { version: Version { dataset, number, stamp, .. }, .. }) in
            self.rows(keys::HOLDS)
        {
            let row: DatasetRow =
                (&self.memory as &dyn View).require(&keys::dataset(dataset)).unwrap();
            // The version that a deletion makes has no files, only rows that wait for the sweep.
            if row.is_deleted && number == row.record.current.number {
                continue;
            }
            let page = self.random.usize(1..20);
            let rows = self.list(dataset, number, page);
            assert_eq!(
                self.held.entry((dataset, number, stamp)).or_insert_with(|| rows.clone()),
                &rows
            );
        }
    }

    /// Each pile counts exactly its live references, those of history, and the files that start in it.
    fn check_references(&self) {
        let mut refs = BTreeMap::<u64, (u32, u32, u32)>::new();
        for (_, row) in self.rows::<Row>(keys::ROWS) {
            let Body::File(file) = row.body else { continue };
            for (number, piece) in file.held_pieces().iter().enumerate() {
                let (live, history, files) = refs.entry(piece.pile.0).or_default();
                *(if row.until.is_none() { live } else { history }) += 1;
                *files += u32::from(row.until.is_none() && number == 0);
            }
        }
        for (key, claim) in self.rows(keys::CLAIMS) {
            if let Claim::Pile { .. } = claim {
                refs.entry(keys::number(&key, 1)).or_default().0 += 1;
            }
        }
        let piles = self.rows::<PileRow>(keys::PILES).into_iter();
        let counted = piles
            .map(|(key, p)| (keys::number(&key, 0), (p.live_refs, p.history_refs, p.live_files)));
        assert_eq!(counted.collect::<BTreeMap<_, _>>(), refs);
    }

    /// Blocks and piles name each other, and no block that is in use is doomed or could become so.
    fn check_blocks(&self) {
        let mut listed = BTreeMap::new();
        for (key, block) in self.rows::<BlockRow>(keys::BLOCKS) {
            let id = BlockId(keys::number(&key, 0));
            assert!(!block.piles.is_empty() && !self.memory.contains_key(&keys::doomed(id)));
            listed.extend(block.piles.iter().map(|pile| (pile.0, (id, block.dataset))));
        }
        let piles = self.rows::<PileRow>(keys::PILES).into_iter();
        let stored = piles.filter(|(_, pile)| pile.block != phdfs_common::stored::NO_BLOCK);
        let named = stored.map(|(key, pile)| (keys::number(&key, 0), (pile.block, pile.dataset)));
        assert_eq!(named.collect::<BTreeMap<_, _>>(), listed);
        for (key, claim) in self.rows(keys::CLAIMS) {
            let is_committed =
                self.memory.contains_key(&keys::block(BlockId(keys::number(&key, 1))));
            assert!(!(is_committed && matches!(claim, Claim::Block { .. })));
        }
    }

    /// Each dataset has its name to itself, and counts exactly the space of its piles.
    fn check_datasets(&self) {
        let piles = self.rows::<PileRow>(keys::PILES);
        for (_, DatasetRow { record, is_deleted, .. }) in self.rows(keys::DATASETS) {
            let id = record.current.dataset;
            let named = (&self.memory as &dyn View).get(&keys::name(&record.name)).unwrap();
            assert_eq!(named == Some(id), !is_deleted);
            let mut space = Space::default();
            for (_, pile) in piles.iter().filter(|(_, pile)| pile.dataset == id) {
                space.piles += 1;
                space.files += u64::from(pile.live_files);
                space.pile_bytes += u64::from(pile.data_len);
                space.held_bytes += if pile.live_refs == 0 { pile.data_len.into() } else { 0 };
            }
            assert_eq!(record.space, space);
        }
    }
}

#[test]
fn held_versions_never_change_counts_stay_true_and_nothing_is_left_behind() {
    for seed in seeds(60) {
        println!("seed {seed}");
        let mut world = World::new(seed);
        for _ in 0..150 {
            let _ = world.step();
            world.check();
            world.check_undo();
        }
        world.sweep_up();
        for name in ["s1", "s2"] {
            let _ =
                world.change(Change::DeleteSnapshot { dataset: label("ds"), name: label(name) });
        }
        let _ = world.change(Change::Delete { path: "/ds".parse().unwrap(), recursive: true });
        world.finish_chores();
        world.run(Action::ForgetDeleted).unwrap();
        let left = world.memory.keys().find(|key| key[0] != keys::DOOMED);
        assert_eq!(left.map(|key| key.escape_ascii().to_string()), None);
    }
}

#[test]
fn a_snapshot_a_rename_and_a_removal_write_a_few_rows_however_many_files_there_are() {
    let mut world = World::new(0);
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
