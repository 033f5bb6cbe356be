//! How well an order mixes a dataset's classes.

use std::collections::HashSet;

use phdfs_common::path::split_name;

use super::Dataset;
use crate::{Epoch, Error, Result, Shuffle};

/// About this many samples are looked at, whatever the size of the dataset.
const SAMPLES_LOOKED_AT: usize = 8192;
const MAX_BATCHES: usize = 512;
const STARVED_BELOW: f64 = 0.9;

/// The distinct classes in a batch, where a sample's class is the directory of its key.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ClassMix {
    /// The order that was measured.
    pub shuffle: Shuffle,
    /// The samples in a batch.
    pub batch_size: usize,
    /// The mean number of classes in a batch.
    pub classes: f64,
    /// The same under a uniform shuffle.
    pub uniform_classes: f64,
}

impl ClassMix {
    /// The batch size to measure by when the real one is not known.
    pub const USUAL_BATCH_SIZE: usize = 256;

    /// The share of a uniform shuffle's classes that a batch has.
    pub fn ratio(&self) -> f64 {
        if self.uniform_classes > 0.0 { self.classes / self.uniform_classes } else { 1.0 }
    }

    /// What to tell the user, if `piles` order gives batches under 90% of a uniform shuffle's
    /// classes.
    pub fn warning(&self) -> Option<String> {
        let Self { shuffle, batch_size, classes, uniform_classes } = self;
        (shuffle.keeps_piles_together() && self.ratio() < STARVED_BELOW).then(|| {
            format!(
                "in `{shuffle}` order this layout gives a batch of {batch_size} about {classes:.1} \
                 classes (directories), where a uniform shuffle gives {uniform_classes:.1}; use \
                 `global` order, or run `phdfs repile --pile-by mixed` on the dataset"
            )
        })
    }
}

impl Dataset {
    /// Measures how well `epoch` mixes classes in one rank's batches. It reads no file, and looks
    /// at an even spread of batches only, so it takes milliseconds.
    pub fn class_mix(&self, epoch: &Epoch, batch_size: usize) -> Result<ClassMix> {
        if batch_size == 0 {
            return Err(Error::invalid("batch size", "a batch needs at least one sample"));
        }
        let epoch = epoch.start_at(0);
        Ok(ClassMix {
            shuffle: epoch.shuffle,
            batch_size,
            classes: self.classes_per_batch(epoch, batch_size)?,
            uniform_classes: self.classes_per_batch(epoch.shuffle(Shuffle::Global), batch_size)?,
        })
    }

    fn classes_per_batch(&self, mut epoch: Epoch, batch_size: usize) -> Result<f64> {
        let wanted = (SAMPLES_LOOKED_AT / batch_size).clamp(1, MAX_BATCHES);
        let (mut batches, mut total) = (0, 0);
        // A small dataset is followed into its next epochs, so that chance evens out.
        while batches < wanted {
            let order = self.order(&epoch)?;
            let whole = (order.len() / batch_size).max(1);
            let taken = whole.min(wanted - batches);
            for start in (0..taken).map(|number| number * whole / taken * batch_size) {
                let steps = start..order.len().min(start + batch_size);
                let class = |sample| split_name(&self.key_text(sample)).0.to_owned();
                let classes = order.get_all(steps).into_iter().map(class);
                total += classes.collect::<HashSet<_>>().len();
            }
            batches += taken;
            epoch.number = epoch.number.wrapping_add(1);
        }
        Ok(total as f64 / batches as f64)
    }
}
