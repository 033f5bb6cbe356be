//! Training a zstd dictionary, and loading one.
//!
//! A dictionary is stored as one zstd frame, in every pile that has a file which needs it.

use std::sync::Arc;

use phdfs_common::{
    content_hash::ContentHash,
    limits::{MAX_DICTIONARY_BYTES, MAX_PILE_ENTRIES},
};
use zstd::zstd_safe::{CDict, DDict};

use super::{
    Encoder, LEVEL,
    frames::{decompress_at_most, undecodable},
};
use crate::Result;

const USUAL_BYTES: usize = 64 << 10;
/// A dictionary is at most one part in this many of its samples, and of a pile.
const MIN_SAMPLE_PARTS: usize = 16;
const MIN_PILE_PARTS: usize = 32;
/// One sample in this many is kept out of the training, to judge the result by.
const SAMPLES_PER_TEST: usize = 7;
/// Readers must fetch and keep each dictionary, so a new one must save this share of the bytes.
const MIN_GAIN: f64 = 0.02;

/// A dictionary to compress with.
pub(crate) struct Dictionary {
    pub stored: Vec<u8>,
    /// Of the stored bytes.
    pub hash: ContentHash,
    pub(super) prepared: CDict<'static>,
}

/// Some small files, and what is known of the piles that they will fill.
pub(crate) struct Training<'a> {
    pub samples: Vec<&'a [u8]>,
    /// Those of the larger files among them.
    pub other_bytes: usize,
    pub pile_bytes: usize,
    /// No more files will share their last pile.
    pub is_last: bool,
}

impl Training<'_> {
    /// Whichever would store the samples in the least space, its own copies included: a new
    /// dictionary, the `present` one, or none.
    pub fn choose(&self, present: Option<Arc<Dictionary>>) -> Option<Arc<Dictionary>> {
        let (mut best, mut least) = (None, self.space(None));
        for (candidate, gain) in [(present, 0.0), (self.train().map(Arc::new), MIN_GAIN)] {
            let space = candidate.as_deref().map_or(f64::MAX, |own| self.space(Some(own)));
            if space < least * (1.0 - gain) {
                (best, least) = (candidate, space);
            }
        }
        best
    }

    /// zstd refuses samples that are too few or too short.
    fn train(&self) -> Option<Dictionary> {
        let taught = self.samples.chunks(SAMPLES_PER_TEST).flat_map(|samples| &samples[1..]);
        let sizes: Vec<_> = taught.clone().map(|sample| sample.len()).collect();
        let joined = taught.copied().collect::<Vec<_>>().concat();
        let most = (joined.len() / MIN_SAMPLE_PARTS).min(self.pile_bytes / MIN_PILE_PARTS);
        let trained = zstd::dict::from_continuous(&joined, &sizes, most.min(USUAL_BYTES)).ok()?;
        let stored = Encoder::default().one_frame(&trained, None)?.to_vec();
        let prepared = CDict::try_create(&trained, LEVEL)?;
        Some(Dictionary { hash: ContentHash::of(&stored), stored, prepared })
    }

    /// An estimate of the bytes that the samples would take.
    fn space(&self, dictionary: Option<&Dictionary>) -> f64 {
        let (mut encoder, tests) = (Encoder::default(), self.samples.iter());
        let stored = tests.step_by(SAMPLES_PER_TEST).map(|sample| {
            encoder.compress(sample, dictionary).map_or(sample.len(), |stored| stored.len())
        });
        let bytes = stored.sum::<usize>() * SAMPLES_PER_TEST;
        let by_bytes = (bytes + self.other_bytes) as f64 / self.pile_bytes as f64;
        let piles = by_bytes.max(self.samples.len() as f64 / f64::from(MAX_PILE_ENTRIES));
        let piles = if self.is_last { piles.ceil() } else { piles };
        bytes as f64 + piles * dictionary.map_or(0, |own| own.stored.len()) as f64
    }
}

/// A dictionary to decompress with.
pub(crate) struct DecodingDictionary(pub(super) DDict<'static>);

impl DecodingDictionary {
    /// Loads the `stored` bytes of the dictionary `id`. Readers share dictionaries by id, so it
    /// must be theirs.
    pub fn load(stored: &[u8], id: u64) -> Result<Self> {
        if ContentHash::of(stored).short() != id {
            return Err(undecodable("they are not the dictionary that the file names"));
        }
        let trained = decompress_at_most(stored, MAX_DICTIONARY_BYTES as usize, None)?;
        DDict::try_create(&trained).map(Self).ok_or_else(|| undecodable("they are no dictionary"))
    }
}
