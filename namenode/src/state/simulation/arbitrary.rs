//! Commands that no client of ours would send, applied among those that one would.
//!
//! A change starts as a specimen of any variant, or as one that is valid in the present state. Some
//! or all of its values are then replaced, mostly by ids and names that the state has, so that it
//! gets past the first checks. Whatever still decodes is applied, with none of the leader's checks.

use std::collections::BTreeSet;

use phdfs_common::stored::{
    AcceleratorRecord, LeftOut, ListingStep, NewDataset, NewSlot, SlotChange,
};
use serde_json::Value;

use super::*;
use crate::encodings::specimen::Maker;

const NAMES: [&str; 9] = ["ds", "ds", "ds", "view", "s1", "lost+found", "a", "", "a/b"];
const EXTREMES: [u64; 6] = [255, 8192, 4 << 20, u32::MAX as u64, i64::MAX as u64, u64::MAX];

impl World {
    /// The `position`th number in the key of any row of `table`, or else a small number.
    fn any_id(&mut self, table: u8, position: usize) -> u64 {
        let rows = self.memory.range(vec![table]..vec![table + 1]);
        let ids: Vec<_> = rows.map(|(key, _)| keys::number(key, position)).collect();
        self.random.choice(ids).unwrap_or_else(|| self.random.u64(..3))
    }

    fn any_number(&mut self, field: &str) -> u64 {
        let tables = [(keys::CLAIMS, 1), (keys::PILES, 0), (keys::BLOCKS, 0), (keys::DATASETS, 0)];
        let (table, position) = match field {
            _ if self.random.u8(..12) == 0 => return self.random.choice(EXTREMES).unwrap(),
            _ if self.random.u8(..8) == 0 => return self.random.u64(..3),
            "dataset" => (keys::DATASETS, 0),
            "lease" | "RenewLease" | "EndLease" => (keys::CLAIMS, 0),
            "pile" => (keys::PILES, 0),
            "id" | "block" => self.random.choice(tables).unwrap(),
            "version" => (keys::HOLDS, 1),
            _ => return self.random.u64(..4),
        };
        self.any_id(table, position)
    }

    /// Replaces one in `odds` of the values in `value`, and empties or lengthens some lists.
    fn mutate(&mut self, field: &str, value: &mut Value, odds: u8) {
        let is_hit = self.random.u8(..odds) == 0;
        match value {
            Value::Object(_) if field == "block" && self.random.u8(..4) == 0 => {
                *value = Value::Null
            }
            Value::String(_) if field == "snapshot" && self.random.bool() => *value = Value::Null,
            Value::Object(fields) => {
                fields.iter_mut().for_each(|(field, value)| self.mutate(field, value, odds));
            }
            Value::Array(items) => {
                if is_hit && ["files", "piles", "pieces", "replicas"].contains(&field) {
                    let len = self.random.usize(..4) * items.len();
                    *items = items.iter().cycle().take(len).cloned().collect();
                }
                items.iter_mut().for_each(|item| self.mutate(field, item, odds));
            }
            // The bytes of a fingerprint, and variants with no fields.
            Value::Number(_) if ["key", "token", "hash"].contains(&field) => *value = 0.into(),
            Value::String(text) if text.starts_with(char::is_uppercase) => {}
            Value::Number(_) if is_hit => *value = self.any_number(field).into(),
            Value::String(_) if is_hit => *value = self.random.choice(NAMES).unwrap().into(),
            Value::Bool(_) if is_hit => *value = self.random.bool().into(),
            _ => {}
        }
    }

    /// A change that writes files, and is valid or nearly so.
    fn write_of_files(&mut self) -> Change {
        let (piles, mut files) = self.new_piles();
        for file in &mut files {
            let Piece { pile, entry, .. } = file.record.pieces()[0];
            let conditions =
                [file.condition, Condition::Newer, Condition::Replaces { pile, entry }];
            file.condition = self.random.choice(conditions).unwrap();
        }
        let dataset = DatasetId(self.any_id(keys::DATASETS, 0));
        if let Some((dataset, lease, id)) = self.uploads.pop().filter(|_| self.random.bool()) {
            let replicas = vec![NodeId(1), NodeId(2)];
            let block = Some(StoredBlock { id, lease, ends_lease: false, piles, replicas });
            return Change::Commit(Commit { dataset, block, dirs: Vec::new(), files });
        }
        let row = (&self.memory as &dyn View).get::<DatasetRow>(&keys::dataset(dataset)).unwrap();
        let Some(source) = row.and_then(|row| row.source) else {
            let ids = [self.random.u64(..), self.any_id(keys::CLAIMS, 1), self.any_number("block")];
            let block = BlockId(self.random.choice(ids).unwrap());
            return Change::Adopt(Adoption { dataset, block, piles, replicas: 1, files });
        };
        for (number, file) in files.iter_mut().enumerate() {
            let (pieces, group) = (file.record.pieces().to_vec(), file.record.group());
            file.record.content = Content::Outside { pieces, group, tag: String::new() };
            file.path = format!("a/{number}").try_into().unwrap();
            file.condition = Condition::Overwrite;
        }
        let step = match self.random.u8(..6) {
            0 => ListingStep::Remove(vec![self.inner_path()]),
            1 => ListingStep::Publish(LeftOut::default()),
            _ => ListingStep::Add { dirs: Vec::new(), piles, files },
        };
        let (lister, number) = (source.lister, source.listings_asked);
        Change::Listing(phdfs_common::stored::Listing { dataset, lister, number, step })
    }

    /// Makes `/view` show a source, or has it listed again.
    fn load_view(&mut self) {
        let (name, nodes) = (label("view"), vec![(NodeId(1), String::new())]);
        let source = Some("file:///".into());
        let accelerator = AcceleratorRecord { name: name.clone(), capacity_bytes: 9, nodes };
        let slot = NewSlot {
            name: name.clone(),
            accelerator: name.clone(),
            capacity_bytes: Some(1),
            mount: None,
            dataset: name.clone(),
            creates: Some(NewDataset { replication: None, source, schema: Schema::default() }),
        };
        let (accelerator, slot) =
            (SlotChange::CreateAccelerator(accelerator), SlotChange::CreateSlot(slot));
        for change in [accelerator, slot, SlotChange::Reload(name)] {
            let _ = self.change(Change::Slots(change));
        }
    }

    /// Gives the name of the change's variant, if it was applied.
    fn arbitrary_step(&mut self, specimens: &[Change]) -> Option<String> {
        let (change, odds) = match self.random.bool() {
            true => (self.random.choice(specimens).unwrap().clone(), 1),
            false => (self.write_of_files(), self.random.u8(20..)),
        };
        let mut value = serde_json::to_value(change).unwrap();
        self.mutate("", &mut value, odds);
        let change: Change = serde_json::from_value(value).ok()?;
        let variant = format!("{change:?}").chars().take_while(char::is_ascii_alphabetic).collect();
        self.run_any(self.action(change)).ok().map(|_| variant)
    }
}

#[test]
fn no_decodable_command_panics_stops_the_namenode_or_breaks_an_invariant() {
    let specimens = Maker::default().specimens::<Change>();
    let mut applied = BTreeSet::new();
    for seed in seeds(40) {
        println!("seed {seed}");
        let mut world = World::new(seed);
        for _ in 0..150 {
            match world.random.u8(..20) {
                0 => world.load_view(),
                1..3 => drop(world.allocate()),
                3..8 => {
                    // Its uploads may have been spoilt, and then its commits would be malformed.
                    let uploads = std::mem::take(&mut world.uploads);
                    let _ = world.step();
                    world.uploads.extend(uploads);
                }
                _ => applied.extend(world.arbitrary_step(&specimens)),
            }
            world.check();
        }
        world.finish_chores();
        world.check();
    }
    for variant in ["Commit", "Adopt", "Listing", "RecoverDataset", "Allocate", "EndLease", "Pin"] {
        assert!(applied.contains(variant), "no {variant} got through, only {applied:?}");
    }
}

#[test]
fn the_count_of_references_to_a_pile_never_wraps() {
    let mut world = World::new(0);
    world.allocate().unwrap();
    let dataset = world.uploads[0].0;
    world.commit().unwrap();
    let (key, pile) = world.rows::<PileRow>(keys::PILES).remove(0);
    // What a few hundred commits of millions of empty pieces would leave.
    let crowded = PileRow { live_refs: u32::MAX - 5, history_refs: 2, ..pile };
    world.memory.insert(key.clone(), phdfs_common::codec::encode(&crowded));

    let mut link = |name: &str, pieces| {
        let mut file = world.new_piles().1.remove(0);
        let piece = Piece { pile: PileId(keys::number(&key, 0)), entry: 0, len: 0, crc: 0 };
        file.record.content = Content::PiledV1 { pieces: vec![piece; pieces], group: 0..1 };
        (file.record.size, file.path) = (0, name.to_owned().try_into().unwrap());
        let commit = Commit { dataset, block: None, dirs: Vec::new(), files: vec![file] };
        world.run_any(Action::Client(Change::Commit(commit)))
    };
    assert!(link("four", 4).unwrap_err().to_string().contains("too many pieces"));
    link("three", 3).unwrap();
    assert!(link("one more", 1).unwrap_err().to_string().contains("too many pieces"));
}
