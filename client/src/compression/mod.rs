//! Compressing pieces with zstd, and getting them back. No I/O.
//!
//! Each piece is compressed by itself, so any file is read alone. [`frames`] has the form of a
//! compressed piece. Small files share a [`dictionary`], which makes up for how little each has to
//! refer back to.

mod dictionary;
mod frames;

pub(crate) use dictionary::{DecodingDictionary, Dictionary, Training};
pub(crate) use frames::{
    Encoder, FRAME_BYTES, FrameTable, MIN_SAVING_PARTS, decompress, whole_frames,
};

const LEVEL: i32 = 3;
