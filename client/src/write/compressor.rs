//! Compressing what a writer is given, on the way to its packer.
//!
//! Items gather in batches. Several batches are compressed at once, on the blocking pool, and come
//! out in order. A dictionary is trained on the first batch that has enough small files, and again
//! each time that the bytes of small files have doubled. So it follows files that change in kind,
//! and yet a write of any size leaves readers only a few dictionaries to fetch.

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
    compression::{Dictionary, Encoder, FRAME_BYTES, Training},
};

const BATCH_BYTES: usize = 4 << 20;
const BATCH_ITEMS: usize = MAX_PILE_ENTRIES as usize;
const MAX_BATCHES_AT_ONCE: usize = 8;
/// Training on less would not pay for the dictionary.
const MIN_SAMPLES: usize = 64;
const MIN_SAMPLE_BYTES: usize = 32 << 10;

type Batch = Vec<Item<'static>>;

pub(super) struct Compressor {
    pile_bytes: usize,
    batches_at_once: usize,
    open: Batch,
    open_bytes: usize,
    running: VecDeque<AbortOnDropHandle<Result<Batch>>>,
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
        Some(batch.map_err(Error::from).flatten())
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
        let work = move |mut dictionary| {
            if let Some(on_trained) = on_trained {
                let samples = samples(&batch).collect();
                dictionary =
                    Training { samples, other_bytes, pile_bytes, is_last }.choose(dictionary);
                let _ = on_trained.send(dictionary.clone());
            }
            compress(batch, dictionary)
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

fn compress(mut batch: Batch, dictionary: Option<Arc<Dictionary>>) -> Batch {
    let mut encoder = Encoder::default();
    for item in &mut batch {
        if let (Item::KeepTogether { files, bytes }, Some(own)) = (&mut *item, &dictionary) {
            // The run may be the first in its pile to need the dictionary.
            (*files, *bytes) =
                (files.saturating_add(1), bytes.saturating_add(own.stored.len() as u64));
        }
        let dictionary = sample(item).and(dictionary.as_ref());
        if let Some(data) = data_of(item)
            && let Some(stored) = encoder.compress(&data.bytes, dictionary.map(Arc::as_ref))
        {
            let (size, crc) = (data.bytes.len() as u32, crc32c(&data.bytes));
            let original = Original { size, crc, dictionary: dictionary.cloned() };
            *data = Data { bytes: stored.into(), original: Some(original) };
        }
    }
    batch
}
