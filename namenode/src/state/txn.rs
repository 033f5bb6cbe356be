//! Reading the key space, and collecting one command's writes so that they apply whole or not at all.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    fmt::Display,
    ops::Range,
};

use phdfs_common::{codec, wire::Refusal};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Command, Result, keys,
    rows::{Chore, Task},
};

/// Takes a key and its value, and says whether to go on.
pub type Visit<'a> = dyn FnMut(&[u8], &[u8]) -> Result<bool> + 'a;

/// A key space that does not change while it is looked at.
pub trait View {
    fn get_raw(&self, key: &[u8]) -> Result<Option<Vec<u8>>>;
    /// Visits in order the keys that start with `prefix` and are not before `from`.
    fn scan(&self, prefix: &[u8], from: &[u8], visit: &mut Visit) -> Result<()>;
}

pub fn storage(cause: impl Display) -> Refusal {
    Refusal::Storage(cause.to_string())
}

pub fn decode<'a, T: Deserialize<'a>>(value: &'a [u8]) -> Result<T> {
    codec::decode(value).map_err(storage)
}

impl dyn View + '_ {
    pub fn get<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        self.get_raw(key)?.map(|value| decode(&value)).transpose()
    }

    pub fn contains(&self, key: &[u8]) -> Result<bool> {
        Ok(self.get_raw(key)?.is_some())
    }

    /// A row that another row refers to.
    pub fn require<T: DeserializeOwned>(&self, key: &[u8]) -> Result<T> {
        self.get(key)?.ok_or_else(|| storage(format!("row {} is missing", key.escape_ascii())))
    }

    /// The first `most` keys and values from `from` on.
    pub fn list<T: DeserializeOwned>(
        &self,
        prefix: &[u8],
        from: &[u8],
        most: usize,
    ) -> Result<Vec<(Vec<u8>, T)>> {
        let mut rows = Vec::new();
        self.scan(prefix, from, &mut |key, value| {
            rows.push((key.to_vec(), decode(value)?));
            Ok(rows.len() < most)
        })?;
        Ok(rows)
    }

    pub fn list_all<T: DeserializeOwned>(&self, prefix: &[u8]) -> Result<Vec<(Vec<u8>, T)>> {
        self.list(prefix, prefix, usize::MAX)
    }

    /// The values of all keys that start with `prefix`, in order of key.
    pub fn values<T: DeserializeOwned>(&self, prefix: &[u8]) -> Result<Vec<T>> {
        Ok(self.list_all(prefix)?.into_iter().map(|(_, value)| value).collect())
    }
}

/// New values by key. `None` deletes.
pub type Writes = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// A command being applied. Point reads see its writes. Scans do not.
pub struct Txn<'a> {
    base: &'a dyn View,
    free_ranges: RefCell<FreeKeyRanges>,
    pub command: &'a Command,
    /// They are sorted only at the end, since most keys are looked for before they are written.
    pub writes: HashMap<Vec<u8>, Option<Vec<u8>>>,
    chores_added: u64,
}

impl<'a> Txn<'a> {
    pub fn new(base: &'a dyn View, command: &'a Command) -> Self {
        Self {
            base,
            free_ranges: RefCell::default(),
            command,
            writes: HashMap::new(),
            chores_added: 0,
        }
    }

    pub fn view(&self) -> &dyn View {
        self
    }

    pub fn put<T: Serialize>(&mut self, key: Vec<u8>, value: &T) {
        self.writes.insert(key, Some(codec::encode(value)));
    }

    pub fn delete(&mut self, key: Vec<u8>) {
        self.writes.insert(key, None);
    }

    /// Notes a task, to be worked on from the key `resume_at`. Chores are done in the order noted.
    pub fn add_chore(&mut self, task: Task, resume_at: Vec<u8>) {
        self.chores_added += 1;
        let order = [self.command.now.0 as u64, self.command.fresh, self.chores_added];
        self.put(keys::key(keys::CHORES, &order), &Chore { task, resume_at });
    }
}

impl View for Txn<'_> {
    fn get_raw(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.writes.get(key) {
            Some(written) => Ok(written.clone()),
            None => self.free_ranges.borrow_mut().get(self.base, key),
        }
    }

    fn scan(&self, prefix: &[u8], from: &[u8], visit: &mut Visit) -> Result<()> {
        self.base.scan(prefix, from, visit)
    }
}

/// Spares a commit most of its checks for taken names, which grow dearer with the database.
///
/// New files mostly go into a new directory, or after the last name of one. So once several names
/// in a directory have proved free, one scan finds how far that goes on.
#[derive(Default)]
struct FreeKeyRanges(HashMap<[u8; DIR_KEY_BYTES], (u32, Range<Vec<u8>>)>);

const DIR_KEY_BYTES: usize = 17;
/// A scan costs about as much as this many point reads.
const MISSES_BEFORE_SCAN: u32 = 8;

impl FreeKeyRanges {
    fn get(&mut self, base: &dyn View, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let Some(dir) = key.first_chunk::<DIR_KEY_BYTES>().filter(|dir| dir[0] == keys::ROWS)
        else {
            return base.get_raw(key);
        };
        let (misses, vacant) = self.0.entry(*dir).or_default();
        if *vacant.start <= *key && *key < *vacant.end {
            return Ok(None);
        }
        let value = base.get_raw(key)?;
        *misses += u32::from(value.is_none());
        if value.is_none() && *misses == MISSES_BEFORE_SCAN {
            for start in [&dir[..], key] {
                // No name has this byte, since names are UTF-8.
                *vacant = start.to_vec()..[&dir[..], &[0xff]].concat();
                base.scan(dir, start, &mut |next, _| {
                    vacant.end = next.to_vec();
                    Ok(false)
                })?;
                if *key < *vacant.end {
                    break;
                }
            }
        }
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use phdfs_common::ids::DatasetId;

    use super::*;

    #[test]
    fn free_ranges_never_hide_a_row_and_span_a_new_directory() {
        let key = |dir, name: u8| keys::row(DatasetId(1), dir, &name.to_string(), name < 9);
        for seed in 0..200 {
            let (mut random, mut free_ranges) =
                (fastrand::Rng::with_seed(seed), FreeKeyRanges::default());
            let rows = (0..seed % 20).map(|_| (key(2 * random.u64(..2), random.u8(..40)), vec![1]));
            let base: BTreeMap<_, _> = rows.collect();
            for _ in 0..300 {
                let key = key(random.u64(..3), random.u8(..40));
                assert_eq!(free_ranges.get(&base, &key).unwrap().as_ref(), base.get(&key));
            }
            let (misses, _) = &free_ranges.0[&keys::dir(DatasetId(1), 1)[..]];
            assert_eq!(*misses, MISSES_BEFORE_SCAN, "seed {seed}");
        }
    }
}
