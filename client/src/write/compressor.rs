//! Compressing what a writer is given, on the way to its packer.
//!
//! Items gather in batches. Several batches are compressed at once, on the blocking pool, and come
//! out in order. A dictionary is trained on the first batch that has enough small files, and again
//! each time that the bytes of small files have doubled. So it follows files that change in kind,
//! and yet a write of any size leaves readers only a few dictionaries to fetch.
//!
//! Among files that hardly shrink as a whole, such as images, the odd one that shrinks a little saves
//! next to no space and would slow every epoch. There, a piece is compressed only if that halves it.

use std::{collections::VecDeque, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use phdfs_common::{checksum::crc32c, limits::MAX_PILE_ENTRIES};
use tokio::{sync::oneshot, task::spawn_blocking};
use tokio_util::task::AbortOnDropHandle;

use super::packer::{Data, Item, Original};
use crate::{
    Error, Result,
    compression::{Dictionary, Encoder, FRAME_BYTES, MIN_SAVING_PARTS, Training},
};

const BATCH_BYTES: usize = 4 << 20;
const BATCH_ITEMS: usize = MAX_PILE_ENTRIES as usize;
const MAX_BATCHES_AT_ONCE: usize = 8;
/// Training on less would not pay for the dictionary.
const MIN_SAMPLES: usize = 64;
const MIN_SAMPLE_BYTES: usize = 32 << 10;
/// What the files are like is judged by about this many of the latest bytes.
const RECENT_BYTES: usize = 32 << 20;

type Batch = Vec<Item<'static>>;

/// What would have been saved if no piece had to halve.
#[derive(Clone, Copy, Default)]
struct Gain {
    bytes: usize,
    saved: usize,
}

impl Gain {
    fn add(&mut self, newer: Self) {
        let fade = if self.bytes > RECENT_BYTES { 2 } else { 1 };
        *self =
            Self { bytes: self.bytes / fade + newer.bytes, saved: self.saved / fade + newer.saved };
    }

    fn is_poor(&self) -> bool {
        self.saved * MIN_SAVING_PARTS < self.bytes
    }
}

pub(super) struct Compressor {
    pile_bytes: usize,
    batches_at_once: usize,
    open: Batch,
    open_bytes: usize,
    running: VecDeque<AbortOnDropHandle<Result<(Batch, Gain)>>>,
    /// That of the batches which have come out.
    gain: Gain,
    /// The one for the next batch, which may still be in training.
    dictionary: Shared<BoxFuture<'static, Option<Arc<Dictionary>>>>,
    /// The bytes of small files so far, and those at the last training.
    sample_bytes: u64,
    trained_at: u64,
}

impl Compressor {
    /// One that holds about a block's bytes at most.
    pub fn new(pile_bytes: usize, block_bytes: usize) -> Self {
        Self {
            pile_bytes,
            batches_at_once: (block_bytes / BATCH_BYTES / 2).clamp(1, MAX_BATCHES_AT_ONCE),
            open: Vec::new(),
            open_bytes: 0,
            running: VecDeque::new(),
            gain: Gain::default(),
            dictionary: async { None }.boxed().shared(),
            sample_bytes: 0,
            trained_at: 0,
        }
    }

    pub fn push(&mut self, item: Item) {
        let mut item = item.into_owned();
        self.open_bytes += data_of(&mut item).map_or(0, |data| data.bytes.len());
        self.open.push(item);
    }

    /// The oldest batch, if too many are under way, or if `is_flush` and any is left. Dropping the
    /// future before it is ready loses nothing.
    pub async fn next(&mut self, is_flush: bool) -> Option<Result<Batch>> {
        let is_full = self.open_bytes >= BATCH_BYTES || self.open.len() >= BATCH_ITEMS;
        if is_full || (is_flush && !self.open.is_empty()) {
            self.start_batch(is_flush);
        }
        let must_wait = is_flush || self.running.len() > self.batches_at_once;
        let batch = self.running.front_mut().filter(|_| must_wait)?.await;
        self.running.pop_front();
        Some(batch.map_err(Error::from).flatten().map(|(batch, gain)| {
            self.gain.add(gain);
            batch
        }))
    }

    fn start_batch(&mut self, is_last: bool) {
        let (batch, bytes) = (std::mem::take(&mut self.open), std::mem::take(&mut self.open_bytes));
        let sample_bytes: usize = samples(&batch).map(<[_]>::len).sum();
        self.sample_bytes += sample_bytes as u64;
        let (present, mut on_trained) = (self.dictionary.clone(), None);
        if samples(&batch).count() >= MIN_SAMPLES
            && sample_bytes >= MIN_SAMPLE_BYTES
            && self.sample_bytes >= 2 * self.trained_at
        {
            let (sender, trained) = oneshot::channel();
            (on_trained, self.trained_at) = (Some(sender), self.sample_bytes);
            self.dictionary = trained.map(Result::unwrap_or_default).boxed().shared();
        }
        let (pile_bytes, other_bytes) = (self.pile_bytes, bytes - sample_bytes);
        let must_halve = self.gain.is_poor();
        let work = move |mut dictionary| {
            if let Some(on_trained) = on_trained {
                let samples = samples(&batch).collect();
                dictionary =
                    Training { samples, other_bytes, pile_bytes, is_last }.choose(dictionary);
                let _ = on_trained.send(dictionary.clone());
            }
            compress(batch, dictionary, must_halve)
        };
        self.running.push_back(AbortOnDropHandle::new(tokio::spawn(async move {
            let present = present.await;
            Ok(spawn_blocking(move || work(present)).await?)
        })));
    }
}

fn data_of<'a>(item: &'a mut Item<'static>) -> Option<&'a mut Data<'static>> {
    match item {
        Item::File(_, data, _) | Item::Piece { data, .. } | Item::LastPiece(_, data, _) => {
            Some(data)
        }
        Item::StartGroup | Item::KeepTogether { .. } | Item::Dir(..) => None,
    }
}

/// The contents of `item`, if it is a file that is small enough to use a dictionary.
fn sample<'a>(item: &'a Item) -> Option<&'a [u8]> {
    let Item::File(_, data, _) = item else { return None };
    Some(&data.bytes[..]).filter(|bytes| (1..=FRAME_BYTES as usize).contains(&bytes.len()))
}

fn samples(batch: &Batch) -> impl Iterator<Item = &[u8]> {
    batch.iter().filter_map(sample)
}

fn compress(
    mut batch: Batch,
    dictionary: Option<Arc<Dictionary>>,
    must_halve: bool,
) -> (Batch, Gain) {
    let (mut encoder, mut gain) = (Encoder::default(), Gain::default());
    for item in &mut batch {
        if let (Item::KeepTogether { files, bytes }, Some(own)) = (&mut *item, &dictionary) {
            // The run may be the first in its pile to need the dictionary.
            (*files, *bytes) =
                (files.saturating_add(1), bytes.saturating_add(own.stored.len() as u64));
        }
        let dictionary = sample(item).and(dictionary.as_ref());
        let Some(data) = data_of(item) else { continue };
        let stored = encoder.compress(&data.bytes, dictionary.map(Arc::as_ref));
        gain.bytes += data.bytes.len();
        gain.saved += stored.as_ref().map_or(0, |stored| data.bytes.len() - stored.len());
        if let Some(stored) =
            stored.filter(|stored| !must_halve || 2 * stored.len() <= data.bytes.len())
        {
            let (size, crc) = (data.bytes.len() as u32, crc32c(&data.bytes));
            let original = Original { size, crc, dictionary: dictionary.cloned() };
            *data = Data { bytes: stored.into(), original: Some(original) };
        }
    }
    (batch, gain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gain_follows_files_that_change_in_kind() {
        let (mut gain, batches) = (Gain::default(), RECENT_BYTES / BATCH_BYTES);
        assert!(!gain.is_poor());
        for (saved, is_poor) in [(BATCH_BYTES / 20, true), (BATCH_BYTES / 3, false), (0, true)] {
            (0..2 * batches).for_each(|_| gain.add(Gain { bytes: BATCH_BYTES, saved }));
            assert_eq!(gain.is_poor(), is_poor);
            (0..100 * batches).for_each(|_| gain.add(Gain { bytes: BATCH_BYTES, saved }));
        }
    }
}
